"""The EBHI-Seg colorectal biopsy dataset."""

import re
from typing import Any, ClassVar

from pathal.common.errors import DatasetError
from pathal.datasets.base import Catalog, Dataset, Entry, Tiling
from pathal.datasets.file_search import find_files, match_labels

CLASSES = ("Normal", "Polyp", "Low-grade IN", "High-grade IN", "Serrated adenoma", "Adenocarcinoma")


class EbhiSeg(Dataset):
    """EBHI-Seg: 2,228 colorectal biopsy images with masks, six classes."""

    source = (
        "Shi et al., Frontiers in Medicine 10:1114673, 2023, CC BY 4.0. "
        "A RAR archive, item 21540159 on figshare."
    )
    layout = "DIR/<class>/{image,label}/GT2001837-1-400-001.png"
    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 50 / 340, "test": 100 / 340},
        "segmentation": {"targets": ["Normal", "Serrated adenoma"]},
    }

    def catalog(self) -> Catalog:
        entries = []
        for name in CLASSES:
            images = find_files(self.folder / name / "image")
            if not images:
                raise self.missing(f"{self.folder / name / 'image'}: no images")
            masks = match_labels(images, find_files(self.folder / name / "label"))
            # The masks are grayscale with anti-aliased edges, so they are thresholded.
            label_map = {"background": ["0..127"], name: ["128..255"]}
            for image in images:
                if not (match := re.search(r"\d{7}", image.stem)):
                    raise DatasetError(f"{image}: no seven-digit patient number in the name")
                slide = f"{name}/{image.stem}"
                entries.append(Entry(slide, match[0], image, masks.get(image), legend=label_map))
        note = "Patients are inferred from the seven digits in the file names."
        tiling = Tiling(tile_size=224, min_tissue=0)
        return Catalog(entries, {name: [] for name in CLASSES}, tiling, notes=(note,))
