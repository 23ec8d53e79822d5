"""Hand-crafted color and texture features, at a finer resolution than an encoder's tokens."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pathal.common.array_cache import NamedArrays, RowArray, get_or_compute_rows
from pathal.common.hashing import hash_values
from pathal.common.types import FloatArray, IndexArray, UInt8Array
from pathal.datasets.tile_store import TileImages

FINE_CHANNEL_COUNT, COARSE_CHANNEL_COUNT = 8, 7
_CACHE_VERSION = 3  # increment it whenever the cached arrays change for the same pixels
_FINE_GRID_STRIDE = 4  # pixels
_QUANTIZATION_SCALE = 100  # features are stored as uint8, in hundredths of optical density
_MAX_GLASS_DENSITY = 0.03
_DENSITY_LOOKUP = -np.log((np.arange(256, dtype=np.float32) + 8) / 263)  # finite for black
_DISKS = {size: cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size)) for size in (9, 11)}


def get_fine_grid_size(tile_size: int) -> int:
    """Return the edge length of the fine color feature grid for `tile_size` pixels."""
    return -(-tile_size // _FINE_GRID_STRIDE)


def load_color_features(images: TileImages, token_grid_size: int) -> dict[str, RowArray]:
    """Return the color features of all `images`, computing those that are not cached."""

    def compute_batch(tiles: IndexArray) -> NamedArrays:
        return stack_color_features(
            compute_color_features(images[tile], token_grid_size) for tile in tiles
        )

    key = hash_values("colours", _CACHE_VERSION, images.size, token_grid_size)
    row_keys = images.get_cache_keys(range(len(images)))
    return get_or_compute_rows(key, row_keys, 32, compute_batch, "Computing color features")


def stack_color_features(features: Iterable[tuple[UInt8Array, UInt8Array]]) -> NamedArrays:
    """Stack results of `compute_color_features` as "fine_colors" and "coarse_colors"."""
    fine, coarse = zip(*features, strict=True)
    return {"fine_colors": np.stack(fine), "coarse_colors": np.stack(coarse)}


def compute_color_features(
    image: UInt8Array, token_grid_size: int
) -> tuple[UInt8Array, UInt8Array]:
    """Return a square RGB image's fine (grid element, 8) and coarse (token, 7) features."""
    grid_size = get_fine_grid_size(len(image))
    density = cv2.LUT(image, _DENSITY_LOOKUP)
    grid_density = _downsample_image(density, grid_size)
    tissue = grid_density[grid_density.mean(2) > _MAX_GLASS_DENSITY]
    if not len(tissue):
        tissue = np.zeros((1, 3), np.float32)

    # Hematoxylin absorbs red light, so the red channel's density indicates nuclei.
    red, max_red = grid_density[..., 0], np.quantile(tissue[:, 0], 0.98)
    blob_maps = _detect_blobs(_downsample_image(density[..., 0], 2 * grid_size))
    fine = [
        red,
        _blur_image(red, 0.7) / (max_red + 0.05),
        _downsample_image(cv2.LUT(cv2.medianBlur(image, 11), _DENSITY_LOOKUP), grid_size),
        *(_downsample_image(blob_map, grid_size) for blob_map in blob_maps),
        _detect_ridges(red),
    ]
    roughness = np.abs(cv2.Laplacian(density @ np.full(3, 1 / 3, np.float32), cv2.CV_32F))
    coarse = [
        _downsample_image(_blur_image(grid_density, 3), token_grid_size),
        np.broadcast_to(tissue.mean(0), (token_grid_size, token_grid_size, 3)),
        _downsample_image(roughness, token_grid_size),
    ]
    return _quantize_features(fine), _quantize_features(coarse)


def _detect_blobs(density: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return morphological openings of `density` with a disk, without and after a closing."""
    closed = cv2.morphologyEx(density, cv2.MORPH_CLOSE, _DISKS[9])
    return (
        np.asarray(cv2.morphologyEx(density, cv2.MORPH_OPEN, _DISKS[9])),
        np.asarray(cv2.morphologyEx(closed, cv2.MORPH_OPEN, _DISKS[11])),
    )


def _detect_ridges(density: FloatArray) -> FloatArray:
    """Return the Hessian eigenvalue difference of `density`, which is large on fibers and edges."""
    blurred = _blur_image(density, 1)
    xx, yy, xy = (cv2.Sobel(blurred, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
    return np.asarray(np.hypot(xx - yy, 2 * xy))


def _blur_image(image: NDArray[Any], sigma: float) -> FloatArray:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def _downsample_image(image: NDArray[Any], size: int) -> FloatArray:
    return np.asarray(cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA))


def _quantize_features(maps: list[NDArray[Any]]) -> UInt8Array:
    quantized = (np.dstack(maps) * _QUANTIZATION_SCALE).round().clip(0, 255)
    return np.asarray(quantized.reshape(-1, quantized.shape[2]), np.uint8)
