"""Removal of pen marks, black scanner fill and padding from the pixels of a tile.

An encoder's receptive field is the whole tile, so these would change the features of its tissue.
They are painted in the color of the slide's glass.
"""

import cv2
import numpy as np

from pathal.common.types import BoolArray, UInt8Array
from pathal.datasets.wsi.tissue_detection import (
    INK,
    MAX_FILL_BRIGHTNESS,
    TissueMask,
    dilate_mask,
    erode_mask,
    open_mask,
)

_MIN_FILL_RADIUS = 6  # pixels; a smaller black region may be a nucleus or pigment
_MIN_GREEN_ABSORPTION = 0.03  # by which H&E transmits less green than red and than blue
_MAX_TISSUE_GAP_RADIUS = 3  # pixels
_MIN_STROKE_RADIUS, _MIN_STROKE_LENGTH = 3, 48  # pixels; a nucleus is shorter
_STROKE_MARGIN = 8  # pixels; the flat core of a stroke excludes its edge
_MAX_GLASS_DEVIATION, _STROKE_BLUR_WIDTH = 12, 2  # gray levels; pixels
_MAX_STROKE_ROUGHNESS = 10  # the range of gray levels in 3 x 3 pixels
_MIN_GLASS_BRIGHTNESS, _MIN_SURROUNDING_GLASS_FRACTION = 190, 0.3


def erase_artifacts(
    pixels: UInt8Array,
    tissue_mask: TissueMask,
    scale: float,
    origin: tuple[int, int],
    valid_shape: tuple[int, int],
) -> tuple[UInt8Array, BoolArray]:
    """Replace pen marks, black scanner fill and padding in `pixels` with the glass color.

    The INK elements of `tissue_mask` include a margin, in which H&E-colored pixels are preserved.
    With `tissue_mask.resembles_artifacts`, nothing is painted.

    Args:
        pixels: The region, of shape (height, width, 3).
        tissue_mask: The tissue mask of the slide.
        scale: The width of a pixel in level-0 pixels.
        origin: The region's first row and column, in its pixels from the origin of the bounds.
        valid_shape: The numbers of rows and columns that are not padding.

    Returns:
        The new pixels, which are `pixels` itself if nothing is painted, and the artifacts' mask.
    """
    if tissue_mask.resembles_artifacts:
        return pixels, np.zeros(pixels.shape[:2], bool)
    is_artifact = np.asarray(cv2.inRange(pixels, np.zeros(3), np.full(3, MAX_FILL_BRIGHTNESS)) > 0)
    if is_artifact.any():  # the dilation covers the edge, which resampling blends with the fill
        is_artifact = dilate_mask(open_mask(is_artifact, _MIN_FILL_RADIUS), 1)
    is_artifact[valid_shape[0] :] = is_artifact[:, valid_shape[1] :] = True
    rows, columns = (
        ((start + 0.5 + np.arange(length)) * scale / tissue_mask.scale).astype(np.intp)
        for start, length in zip(origin, is_artifact.shape, strict=True)
    )
    labels = tissue_mask.labels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    is_ink = (labels == INK) | _detect_narrow_strokes(pixels)
    if not (is_artifact.any() or is_ink.any()):
        return pixels, is_artifact
    glass_color = tissue_mask.glass_color
    if not is_ink.any():
        return np.where(is_artifact[..., None], glass_color, pixels), is_artifact
    # The brightness of glass varies over a slide, so the glass around a mark is kept and copied.
    deviation = np.abs(pixels.astype(np.int16) - glass_color).max(2)
    is_glass = erode_mask((deviation <= _MAX_GLASS_DEVIATION) & ~is_artifact, _STROKE_BLUR_WIDTH)
    is_artifact |= is_ink & ~_detect_stained_pixels(pixels, glass_color)
    if len(nearby_glass := pixels[is_glass & is_ink]):
        glass_color = np.median(nearby_glass, 0).astype(np.uint8)
    return np.where((is_artifact & ~is_glass)[..., None], glass_color, pixels), is_artifact


def _detect_narrow_strokes(pixels: UInt8Array) -> BoolArray:
    """Return a dilated mask of the pen strokes in `pixels` that are too narrow for the tissue mask.

    A stroke is dark, flat and long, is blue, green or gray, and lies partly on glass.
    """
    is_stroke = np.zeros(pixels.shape[:2], bool)
    red, green, blue = cv2.split(pixels)
    is_pen_color = (red < 150) & (cv2.subtract(red, green) < 8)  # H&E absorbs most green
    if not (is_pen_color.any() and erode_mask(is_pen_color, _MIN_STROKE_RADIUS).any()):
        return is_stroke
    roughness = cv2.morphologyEx(cv2.medianBlur(green, 3), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    cores = open_mask(is_pen_color & (roughness <= _MAX_STROKE_ROUGHNESS), _MIN_STROKE_RADIUS)
    _, component_ids, stats, _ = cv2.connectedComponentsWithStats(cores.view(np.uint8))
    starts, sizes = stats[1:, :2], stats[1:, 2:4]
    # A stroke that the region's border cuts off needs only half the length.
    is_cut = ((starts == 0) | (starts + sizes == red.shape[::-1])).any(1)
    lengths = sizes.max(1) * (1 + is_cut)
    is_glass = np.minimum(green, np.minimum(red, blue)) >= _MIN_GLASS_BRIGHTNESS
    for component_id in np.flatnonzero(lengths >= _MIN_STROKE_LENGTH) + 1:
        stroke = dilate_mask(component_ids == component_id, _STROKE_MARGIN)
        surroundings = dilate_mask(stroke, 2) & ~stroke
        if is_glass[surroundings].sum() > _MIN_SURROUNDING_GLASS_FRACTION * surroundings.sum():
            is_stroke |= stroke
    return is_stroke


def _detect_stained_pixels(pixels: UInt8Array, glass_color: UInt8Array) -> BoolArray:
    red, green, blue = np.moveaxis(pixels / np.maximum(glass_color, 1, dtype=np.float32), 2, 0)
    # The opening removes the color fringes that JPEG compression leaves along a mark.
    is_stained = open_mask(np.minimum(red, blue) - green > _MIN_GREEN_ABSORPTION, 1)
    return erode_mask(dilate_mask(is_stained, _MAX_TISSUE_GAP_RADIUS), _MAX_TISSUE_GAP_RADIUS)
