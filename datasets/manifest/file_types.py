"""Classification of files as images or label files, by name and if necessary by pixel content."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

import tifffile

from pathal.common.errors import DatasetError
from pathal.datasets.annotations.masks import MASK_SUFFIXES, MaskFile
from pathal.datasets.annotations.readers import POLYGON_SUFFIXES
from pathal.datasets.annotations.unsupported_formats import UNSUPPORTED_SUFFIXES
from pathal.datasets.file_search import LabelMatcher, find_files, has_label_word, is_prediction
from pathal.datasets.wsi.backend import DECODE_ERRORS
from pathal.datasets.wsi.dicom import read_dicom_header
from pathal.datasets.wsi.formats import PLAIN_SUFFIXES, TIFF_SUFFIXES, split_scene
from pathal.datasets.wsi.ome import list_tiff_scenes
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES, is_plausible_mpp
from pathal.datasets.wsi.tiff_backend import read_pixel_size

LABEL_SUFFIXES = frozenset({*POLYGON_SUFFIXES, *MASK_SUFFIXES, *UNSUPPORTED_SUFFIXES})

_LABEL_DIRECTORY = re.compile(
    r"(?i)(mask|label|annotation)s?|gt|ground[-_ ]?truths?"
    r"|segmentation(class|object)\w*|(default|train|val|test)annot|gtfine"  # CVAT's exports
)
_LABEL_NAME_ENDING = re.compile(r"(?i)[-_](labelled|labels|mask)(\.ome)?$")
_STATE_FILE_HEADER = re.compile(rb'\{\s*"format":\s*\d+\s*[,}]')
_MIN_UNIFORM_FRACTION = 0.7
_MAX_MASK_COLOR_COUNT = 256
_MIN_STAIN_INTENSITY = 24  # stained tissue is at least this bright in every channel


def find_candidate_files(directory: Path, suffixes: frozenset[str] | None) -> list[Path]:
    """Return the files below `directory`, including predictions but not pathal's state files."""
    paths = find_files(directory, suffixes, include_predictions=True)
    return [path for path in paths if not _is_state_file(path)]


def _is_state_file(path: Path) -> bool:
    """Return whether `path` is a pathal state file: a JSON object starting with `format`."""
    if path.suffix.lower() == ".json":
        with suppress(OSError), path.open("rb") as file:
            return bool(_STATE_FILE_HEADER.match(file.read(64)))
    return False


def has_label_name(path: Path, root: Path) -> bool:
    """Return whether the suffix, the name or a directory below `root` marks `path` as labels."""
    if is_prediction(path) or path.suffix.lower() not in IMAGE_SUFFIXES:
        return True
    in_label_directory = any(map(_LABEL_DIRECTORY.fullmatch, path.relative_to(root).parts[:-1]))
    has_label_ending = bool(_LABEL_NAME_ENDING.search(path.stem))
    return path.suffix.lower() in MASK_SUFFIXES and (in_label_directory or has_label_ending)


def is_mask_file(path: Path, matcher: LabelMatcher) -> bool:
    """Return whether `path`, which is stored among the images of `matcher`, is a mask.

    The pixels are read only if the file name suggests a mask without being conclusive.
    """
    if path.suffix.lower() not in MASK_SUFFIXES:
        return False
    images, qualifier = matcher.match_name(path)
    if images and not qualifier and has_label_word(path) and images[0].stem != path.stem:
        return True
    return (bool(images) or has_label_word(path)) and _has_mask_content(path)


def is_scanned_image(path: Path, matcher: LabelMatcher) -> bool:
    """Return whether the metadata of `path` identifies it as a scanned image rather than a mask.

    This applies to files in a label directory such as `GT/`.

    The file must be a color TIFF with a recorded resolution, and either be JPEG-compressed, which a
    mask cannot be, or be named after none of the images of `matcher`.
    """
    if path.suffix.lower() not in TIFF_SUFFIXES or is_prediction(path) or has_label_word(path):
        return False
    with suppress(OSError, *DECODE_ERRORS), tifffile.TiffFile(path) as file:
        image = list_tiff_scenes(file)[0]
        page = image.series.keyframe
        pixel_size = image.pixel_size or read_pixel_size(page)
        if page.samplesperpixel >= 3 and pixel_size and is_plausible_mpp(pixel_size[0]):
            return page.compression == tifffile.COMPRESSION.JPEG or not matcher.match_name(path)[0]
    return False


def _has_mask_content(path: Path) -> bool:
    """Return whether `path` has mostly uniform regions, in grayscale or a few non-stain colors."""
    with suppress(DatasetError), ExitStack() as stack, DatasetError.wrap_file_errors(path):
        mask = MaskFile(path, stack)
        if mask.is_tiled:
            return mask.read_region(0, 0, 1, 1).shape[2] == 1 and _is_mostly_uniform(mask)
        if not _is_mostly_uniform(mask):
            return False
        mask.quantize()
        pixels = mask.read_region(0, 0, *mask.size)
        return pixels.shape[2] == 1 or (
            pixels.min() < _MIN_STAIN_INTENSITY
            and len(mask.find_unique_values()) <= _MAX_MASK_COLOR_COUNT
        )
    return False


def _is_mostly_uniform(mask: MaskFile) -> bool:
    width, height = mask.size
    sample = mask.read_region(0, height // 4, min(width, 4096), min(height - height // 4, 2048))
    return width > 1 and (sample[:, 1:] == sample[:, :-1]).all(2).mean() > _MIN_UNIFORM_FRACTION


def get_dicom_series(image: Path) -> str:
    """Return the SeriesInstanceUID of `image`, or "" if it is not a DICOM file."""
    is_other_format = image.suffix.lower() in PLAIN_SUFFIXES | TIFF_SUFFIXES
    header = None if is_other_format else read_dicom_header(image)
    return header.series if header else ""


def identify_slide(image: Path) -> str:
    """Return an identifier of the slide at `image`, equal for all files of a DICOM series."""
    if series := get_dicom_series(image):
        return f"the DICOM series {series}"
    file, scene = split_scene(image)
    return str(file.resolve()) + ("" if scene is None else f"#{scene}")
