"""The CRAG gland segmentation dataset."""

from pathal.datasets.base import Catalog, Dataset, Entry, Tiling
from pathal.datasets.file_search import find_files, match_labels

_SPLIT_BY_DIRECTORY = {"train": "", "valid": "test", "test": "test"}
_LABEL_MAP: dict[str, list[str | int]] = {"background": [0], "gland": ["1..65535"]}


class Crag(Dataset):
    """CRAG: 213 colorectal images with gland masks."""

    source = (
        "Graham et al., Medical Image Analysis 52, 2019. "
        "From the Tissue Image Analytics Centre, University of Warwick."
    )
    layout = "DIR/{train,valid or test}/{Images,Annotation or Annotations}/*.png"

    def catalog(self) -> Catalog:
        entries = []
        for directory_name, split in _SPLIT_BY_DIRECTORY.items():
            paths = find_files(self.folder / directory_name)
            images = [path for path in paths if path.parent.name.lower() == "images"]
            masks = [path for path in paths if path.parent.name.lower().startswith("annotation")]
            mask_by_image = match_labels(images, masks)
            for image in images:
                name = f"{directory_name}/{image.stem}"
                entries.append(Entry(name, name, image, mask_by_image.get(image), split, mpp=0.55))
        if not entries:
            raise self.missing()
        note = "CRAG has no patient IDs: each image counts as one patient."
        return Catalog(entries, _LABEL_MAP, Tiling(tile_size=512, mpp=1.0), notes=(note,))
