"""The DICOM metadata that OpenSlide does not report: a series' files and each level's spacing."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

lazy from pydicom import filereader

from pathal.common.cache import get_stat_signature

_PREAMBLE_BYTES = 128
_SHARED_FUNCTIONAL_GROUPS_TAG = 0x52009229  # only the large per-frame elements follow it


@dataclass(frozen=True)
class DicomHeader:
    """The metadata of one DICOM file.

    Attributes:
        series: The SeriesInstanceUID.
        level_size: Width and height in pixels, or None if the file is not a pyramid level.
        spacing: The width of a pixel in mm, or 0 if it is not recorded.
    """

    series: str
    level_size: tuple[int, int] | None
    spacing: float


def has_dicom_signature(path: Path) -> bool:
    """Return whether `path` is a readable file that starts like a DICOM file."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"
    return False


def read_dicom_header(path: Path) -> DicomHeader | None:
    """Return the header of `path`, or None if it is not a readable member of a DICOM series."""
    is_dicom = path.is_file() and has_dicom_signature(path)
    return _parse_header(path, get_stat_signature(path)) if is_dicom else None


def read_dicom_series(path: Path) -> dict[Path, DicomHeader]:
    """Return the sorted files of the series of `path`, which OpenSlide reads as one slide."""
    if not (header := read_dicom_header(path)):
        return {}
    headers = {file: read_dicom_header(file) for file in sorted(path.parent.iterdir())}
    return {file: item for file, item in headers.items() if item and item.series == header.series}


@lru_cache(1 << 16)
def _parse_header(path: Path, _stat_signature: str) -> DicomHeader | None:
    try:
        with path.open("rb") as file:
            dataset = filereader.read_partial(
                file, lambda tag, _vr, _length: tag > _SHARED_FUNCTIONAL_GROUPS_TAG
            )
        series, level_size, spacing = str(dataset.SeriesInstanceUID), None, 0.0
        with suppress(AttributeError, IndexError, TypeError):  # the elements are optional
            if "VOLUME" in dataset.ImageType:
                level_size = (dataset.TotalPixelMatrixColumns, dataset.TotalPixelMatrixRows)
            measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            spacing = float(measures.PixelSpacing[1])
    except AttributeError, EOFError, OSError, RuntimeError, ValueError, struct.error:
        return None  # OpenSlide reports the error if the file is opened as a slide
    return DicomHeader(series, level_size, spacing)
