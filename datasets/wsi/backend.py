"""The interface between `Slide` and the reader of each file format."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import openslide

from pathal.common.types import UInt8Array
from pathal.datasets.wsi.image_ops import UPRIGHT

PixelSize = tuple[float, float]  # width and height in µm

# The exceptions that the libraries raise for a corrupt file. Codec errors are RuntimeErrors; those
# of the XML parser and of Pillow's PNG reader are SyntaxErrors.
DECODE_ERRORS = (
    openslide.OpenSlideError,
    RuntimeError,
    ValueError,
    IndexError,
    struct.error,
    SyntaxError,
)
_SPACING_TOLERANCE = 0.01  # files record the pixel spacing with as few as three digits


@dataclass(frozen=True)
class Level:
    """One resolution level of an image pyramid.

    Attributes:
        size: Width and height in pixels.
        downsample: Downsampling factor relative to level 0.
        read_region: Reads (x, y, width, height), in this level's pixels, as an RGB array.
    """

    size: tuple[int, int]
    downsample: float
    read_region: Callable[[int, int, int, int], UInt8Array]


@dataclass(frozen=True)
class SlideBackend:
    """The levels and metadata of an open image file.

    Attributes:
        levels: Pyramid levels, from the highest resolution to the lowest.
        pixel_size: Size of a level-0 pixel, if the file records it.
        bounds: The scanned (x, y, width, height), if only part of the slide was scanned.
        orientation: The EXIF orientation tag.
        icc_profile: The embedded color profile, if there is one.
        focus_plane: The index of the plane that `levels` read, if the image is a z-stack.
    """

    levels: Sequence[Level]
    pixel_size: PixelSize | None = None
    bounds: tuple[int, int, int, int] | None = None
    orientation: int = UPRIGHT
    icc_profile: bytes | None = None
    focus_plane: int | None = None


def compute_downsample(
    base_size: tuple[int, int], size: tuple[int, int], spacing_ratio: float, tile_size: int
) -> float | None:
    """Return the downsampling factor of a level, or None if its metadata does not determine one.

    Some scanners pad every level to whole tiles, and the ratio of the sizes is then too small.

    Args:
        base_size: Width and height of level 0.
        size: Width and height of the level.
        spacing_ratio: The level's recorded pixel size divided by that of level 0; 0 if unknown.
        tile_size: The larger edge of a stored tile, which bounds the padding.
    """
    if abs(spacing_ratio - round(spacing_ratio)) <= _SPACING_TOLERANCE * spacing_ratio:
        spacing_ratio = round(spacing_ratio)
    if spacing_ratio > 1:
        paddings = [size[axis] - base_size[axis] / spacing_ratio for axis in (0, 1)]
        is_consistent = -tile_size / spacing_ratio <= min(paddings) and max(paddings) <= tile_size
        if is_consistent and max(map(abs, paddings)) > 1:
            return float(spacing_ratio)
    slope = base_size[1] / base_size[0]
    is_proportional = abs(size[1] - size[0] * slope) <= 1 + slope
    return (base_size[0] / size[0] + base_size[1] / size[1]) / 2 if is_proportional else None
