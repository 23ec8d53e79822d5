"""Recovery of masks whose edges were blurred by anti-aliasing, resizing or JPEG compression."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pathal.common.types import BoolArray, UInt8Array

_MIN_COLOR_DISTANCE = 24  # colors that differ by less in every channel are one palette entry
_MAX_JPEG_ERROR = 8
_MAX_NEAR_DUPLICATE_FRACTION = 0.02
_MAX_PALETTE_SIZE = 16
_MIN_BLENDED_COLORS = 3
_EDGE_WIDTH = 9
_MIN_EDGE_FRACTION = 0.8  # of the blended pixels
_MAX_PIXEL_COUNT = 100_000_000


def quantize_mask(mask: NDArray[Any]) -> NDArray[Any] | None:
    """Quantize `mask` to its palette, which consists of the colors of its uniform areas.

    Args:
        mask: Array of shape (height, width, channels).

    Returns:
        The quantized mask, or None unless the other colors are blends that lie along the edges
        between palette colors.
    """
    if mask.dtype != np.uint8 or mask[..., 0].size > _MAX_PIXEL_COUNT:
        return None
    palette = _estimate_palette(mask)
    if not 2 <= len(palette) <= _MAX_PALETTE_SIZE:
        return None
    indices, distances = _find_nearest_colors(mask, palette)
    is_blended = distances >= _MIN_COLOR_DISTANCE
    if len(np.unique_values(_pack_colors(mask[is_blended]))) < _MIN_BLENDED_COLORS:
        return None
    if len(palette) > 2:
        # A blend of two colors can equal a third, so copy the spatially nearest certain pixel.
        is_certain = ~is_blended & _is_uniform(np.where(is_blended, _MAX_PALETTE_SIZE, indices), 3)
        nearest_certain = ndimage.distance_transform_edt(
            ~is_certain, return_distances=False, return_indices=True
        )
        indices = indices[tuple(nearest_certain)]
    is_edge = ~_is_uniform(indices, _EDGE_WIDTH)
    is_edge[[0, -1]] = is_edge[:, [0, -1]] = True  # border pixels may blend with cropped content
    return palette[indices] if is_edge[is_blended].mean() >= _MIN_EDGE_FRACTION else None


def _estimate_palette(mask: UInt8Array) -> UInt8Array:
    """Return the colors of uniform areas in `mask`, most frequent first, without near duplicates.

    The palette is empty if a near duplicate fills a large area, because similar values, such as 1
    and 2, are then distinct classes.
    """
    pixels = mask[_is_uniform(mask, 3)]
    _, first_indices, counts = np.unique(
        _pack_colors(pixels), return_index=True, return_counts=True
    )
    order = np.argsort(-counts)
    colors = pixels[first_indices[order]].astype(np.int16)
    palette: list[NDArray[np.int16]] = []
    for color, count in zip(colors, counts[order], strict=True):
        if all(np.abs(color - entry).max() >= _MIN_COLOR_DISTANCE for entry in palette):
            palette.append(_snap_to_black_or_white(color))
        elif count > _MAX_NEAR_DUPLICATE_FRACTION * len(pixels):
            return np.empty(0, np.uint8)
        if len(palette) > _MAX_PALETTE_SIZE:
            break
    return np.array(palette, np.uint8)


def _snap_to_black_or_white(color: NDArray[np.int16]) -> NDArray[np.int16]:
    """Round `color` to black or white if it is within `_MAX_JPEG_ERROR` of either."""
    if color.max() < _MAX_JPEG_ERROR:
        return np.zeros_like(color)
    return np.full_like(color, 255) if color.min() > 255 - _MAX_JPEG_ERROR else color


def _find_nearest_colors(mask: UInt8Array, palette: UInt8Array) -> tuple[UInt8Array, UInt8Array]:
    """Return the index of each pixel's nearest `palette` color and its Chebyshev distance."""
    indices = np.zeros(mask.shape[:2], np.uint8)
    min_distances = np.full(mask.shape[:2], 255, np.uint8)
    for index, color in enumerate(palette):
        distances = (np.maximum(mask, color) - np.minimum(mask, color)).max(2)
        indices[distances < min_distances] = index
        min_distances = np.minimum(min_distances, distances)
    return indices, min_distances


def _is_uniform(image: UInt8Array, size: int) -> BoolArray:
    """Return whether the `size` x `size` neighborhood of each pixel has a single value."""
    kernel = np.ones((size, size), np.uint8)
    gradient = cv2.morphologyEx(np.ascontiguousarray(image), cv2.MORPH_GRADIENT, kernel)
    return np.asarray(~np.atleast_3d(gradient).any(2))


def _pack_colors(pixels: UInt8Array) -> NDArray[np.int64]:
    return np.asarray(pixels @ 256 ** np.arange(pixels.shape[1]))
