"""TCGA colorectal slides, the training cohort of the SHAL paper."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar

import tifffile
from pydantic import Field

from pathal.common.errors import DatasetError, format_truncated_list
from pathal.datasets.annotations.readers import POLYGON_SUFFIXES, contains_polygon_file
from pathal.datasets.base import Catalog, Dataset, Entry, Tiling
from pathal.datasets.file_search import find_files, match_labels
from pathal.datasets.wsi.backend import DECODE_ERRORS
from pathal.datasets.wsi.slide import PLAUSIBLE_MPP_RANGE, is_plausible_mpp
from pathal.datasets.wsi.tiff_backend import read_pixel_size

_BARCODE_END = re.compile(r"(?i)[. _]|-(?:mask|labels|labelled)\.")

# Table 3 of the SHAL paper, with each class's other common names.
SHAL_CLASSES: dict[str, list[str | int]] = {
    "tumor": ["tumour"],
    "stroma": ["tumor stroma", "tumour stroma"],
    "benign": ["benign epithelium"],
    "mucosa": [],
    "lymphocytes": ["lymph", "immune cells"],
    "necrosis": [],
    "adipose": ["fat"],
    "debris": [],
    "muscle": [],
    "vessels": ["vessel"],
}
SHAL_TILING = Tiling(tile_size=512, mpp=1.0)

Mpp = Annotated[float, Field(ge=PLAUSIBLE_MPP_RANGE[0], le=PLAUSIBLE_MPP_RANGE[1])]


class TcgaCrc(Dataset):
    """TCGA colorectal slides with your annotations, in SHAL's ten classes."""

    source = (
        "The Cancer Genome Atlas, projects TCGA-COAD and TCGA-READ, from portal.gdc.cancer.gov. "
        "The SHAL paper names no source for its annotations: bring your own."
    )
    layout = (
        "DIR/**/TCGA-AA-3514-01Z-00-DX1.<uuid>.svs, and anywhere under DIR a .geojson, .xml "
        "or .png that starts with the same barcode"
    )
    defaults: ClassVar[dict[str, Any]] = {"split": {"validation": 30 / 245, "test": 25 / 245}}

    # One resolution for all slides whose metadata has none, or a resolution for each barcode.
    mpp: Mpp | dict[str, Mpp] | None = None

    def catalog(self) -> Catalog:
        barcodes = {path: _parse_barcode(path) for path in find_files(self.folder, {".svs"})}
        barcodes = {path: code for path, code in barcodes.items() if code.startswith("TCGA-")}
        if not barcodes:
            raise self.missing()
        slide_by_barcode = {barcode: path for path, barcode in barcodes.items()}
        candidates = [*find_polygon_files(self.folder), *find_files(self.folder, {".png"})]
        labels = [path for path in candidates if _parse_barcode(path) in slide_by_barcode]
        label_by_slide = match_labels(barcodes, labels, slide_by_barcode)
        mpps = self._resolve_mpp_overrides(barcodes)
        entries = [
            Entry(barcode, barcode[:12], path, label_by_slide.get(path), mpp=mpps.get(barcode))
            for path, barcode in barcodes.items()
        ]
        return Catalog(entries, SHAL_CLASSES, SHAL_TILING)

    def _resolve_mpp_overrides(self, barcodes: dict[Path, str]) -> dict[str, float]:
        """Return the mpp override for each of `barcodes` that `self.mpp` applies to.

        Raises DatasetError if `self.mpp` has an unknown barcode, or omits a slide whose metadata
        has no plausible mpp.
        """
        required_barcodes = [barcode for path, barcode in barcodes.items() if _is_mpp_missing(path)]
        if isinstance(self.mpp, float):
            return dict.fromkeys(required_barcodes, self.mpp)
        overrides = {barcode.upper(): mpp for barcode, mpp in (self.mpp or {}).items()}
        if unknown := sorted(overrides.keys() - set(barcodes.values())):
            raise DatasetError(
                f"options.mpp: no slide in {self.folder} is {format_truncated_list(unknown)}"
            )
        if missing := [barcode for barcode in required_barcodes if barcode not in overrides]:
            raise DatasetError(
                f"{self.folder}: these slides state no plausible scale ({len(missing)}): "
                f"{format_truncated_list(missing, 50)}. Set the µm per pixel of each, as in "
                f"--set options.mpp.{missing[0]}=0.25, or one value for all, as in "
                "--set options.mpp=0.25"
            )
        return overrides


def find_polygon_files(directory: Path) -> list[Path]:
    """Return the plain and compressed polygon annotation files below `directory`."""
    return list(filter(contains_polygon_file, find_files(directory, POLYGON_SUFFIXES)))


def _is_mpp_missing(path: Path) -> bool:
    try:
        with tifffile.TiffFile(path) as file:
            pixel_size = read_pixel_size(file.pages.first)
    except (OSError, *DECODE_ERRORS):
        return False  # tiling reports all unreadable slides together
    return pixel_size is None or not all(map(is_plausible_mpp, pixel_size))


def _parse_barcode(path: Path) -> str:
    return _BARCODE_END.split(path.name)[0].upper()
