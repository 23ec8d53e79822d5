"""The WSSS4LUAD lung adenocarcinoma dataset."""

from typing import Any, ClassVar

from pathal.datasets.base import Catalog, Dataset, Entry, Tiling
from pathal.datasets.file_search import find_files, match_labels

# The challenge's directories that have masks, and their split if `challenge_split` is true.
_SPLIT_BY_DIRECTORY = {"2.validation": "", "3.testing": "test"}
_LABEL_MAP = {"background": [3], "tumour": [0], "stroma": [1], "normal": [2]}
_NOTE = (
    "WSSS4LUAD has no patient IDs, so each image counts as one patient. Images in one directory "
    "share slides, so a split within a directory is not patient-disjoint."
)


class Wsss4Luad(Dataset):
    """WSSS4LUAD: 120 lung adenocarcinoma images with masks of tumour, stroma and normal tissue."""

    source = "Han et al., arXiv:2204.06455, 2022, CC BY 4.0. From the WSSS4LUAD challenge."
    layout = "DIR/{2.validation,3.testing}/{img,mask}/00.png"
    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 0.1, "test": 0.3},
        "budget": {"initial": 3, "step": 4, "rounds": 6},
    }

    challenge_split: bool = False  # test on `3.testing` instead of a random fraction of the images

    def catalog(self) -> Catalog:
        entries = []
        for directory_name, declared_split in _SPLIT_BY_DIRECTORY.items():
            images = find_files(self.folder / directory_name / "img")
            masks = match_labels(images, find_files(self.folder / directory_name / "mask"))
            split = declared_split if self.challenge_split else ""
            for image in images:
                name = f"{directory_name}/{image.stem}"
                entries.append(Entry(name, name, image, masks.get(image), split))
        if not entries:
            raise self.missing()
        return Catalog(entries, _LABEL_MAP, Tiling(tile_size=256, min_tissue=0), notes=(_NOTE,))
