"""Breast patches with and without invasive ductal carcinoma."""

from typing import Any, ClassVar

from pathal.datasets.adapters.patches import PatchDataset
from pathal.datasets.base import Catalog, Entry, Tiling
from pathal.datasets.file_search import find_files

_CLASS_BY_DIRECTORY = {"0": "non-IDC", "1": "IDC"}
_ARCHIVE_NAME = "IDC_regular_ps50_idx5"


class Idc(PatchDataset):
    """Breast patches of 279 patients, with or without invasive ductal carcinoma."""

    source = (
        "Cruz-Roa et al., 2014; Janowczyk and Madabhushi, 2016. CC0. "
        f"The archive is {_ARCHIVE_NAME}.zip."
    )
    layout = "DIR/<patient>/{0,1}/*.png, directly or as the zip unpacks"
    defaults: ClassVar[dict[str, Any]] = PatchDataset.defaults | {
        "openset": {"targets": list(_CLASS_BY_DIRECTORY.values())},
        # Absolute counts, because two classes need few labels at any pool size.
        "budget": {"initial": 40, "step": 80, "rounds": 8},
        # About twice the native patch size, at a fifth of the cost of 224 pixels.
        "encoder": {"size": 96},
    }

    def catalog(self) -> Catalog:
        directory, entries = self.get_extracted_directory(_ARCHIVE_NAME), []
        for image in find_files(directory):
            parts = image.parts[len(directory.parts) :]
            if len(parts) != 3 or parts[1] not in _CLASS_BY_DIRECTORY:
                raise self.missing(f"{image}: not in a patient's directory 0 or 1; move it away")
            label = _CLASS_BY_DIRECTORY[parts[1]]
            entries.append(Entry("/".join(parts), parts[0], image, label=label))
        if not entries:
            raise self.missing()
        return Catalog(entries, tiling=Tiling(tile_size=50))
