"""The TNBC nuclei segmentation dataset."""

from typing import Any, ClassVar

from pathal.datasets.base import Catalog, Dataset, Entry, Tiling
from pathal.datasets.file_search import find_files, match_labels

_LABEL_MAP: dict[str, list[str | int]] = {"background": [0], "nucleus": ["1..255"]}


class Tnbc(Dataset):
    """TNBC: 50 breast cancer images of 11 patients, with masks of the nuclei."""

    source = (
        "Naylor et al., IEEE Transactions on Medical Imaging 38(2), 2019, CC BY 4.0. "
        "Zenodo record 1175282."
    )
    layout = "DIR/Slide_01/01_1.png with DIR/GT_01/01_1.png, and so on for each patient"
    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 1, "test": 3},
        "budget": {"initial": 1, "step": 1, "rounds": 5},
    }

    def catalog(self) -> Catalog:
        paths = find_files(self.folder)
        images = [path for path in paths if path.parent.name.lower().split("_")[0] == "slide"]
        if not images:
            raise self.missing()
        masks = [path for path in paths if path.parent.name.lower().startswith("gt_")]
        mask_by_image = match_labels(images, masks)
        entries = [
            Entry(image.stem, image.parent.name.partition("_")[2], image, mask_by_image.get(image))
            for image in images
        ]
        return Catalog(entries, _LABEL_MAP, Tiling(tile_size=256, min_tissue=0))
