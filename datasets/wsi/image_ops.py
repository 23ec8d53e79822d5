"""Array operations on images: RGB conversion, resizing, cropping and EXIF orientation."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pathal.common.types import UInt8Array

UPRIGHT = 1  # the EXIF orientation of an image that is stored as it is displayed

_CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16)
# EXIF orientation -> (row step, column step, whether the flipped array is then transposed)
_ORIENTATION_TRANSFORMS = {
    2: (1, -1, False),
    3: (-1, -1, False),
    4: (-1, 1, False),
    5: (1, 1, True),
    6: (-1, 1, True),
    7: (-1, -1, True),
    8: (1, -1, True),
}
_IDENTITY_TRANSFORM = (1, 1, False)


def estimate_white_level(samples: NDArray[Any]) -> float:
    """Estimate the sample value that represents white.

    Cameras store 10, 12 or 14 bits in 16, and files seldom record the bit depth. A brightfield
    image always reaches the upper part of its range, so the range is inferred from `samples`.
    """
    if samples.dtype == np.uint8:
        return 255
    brightest = np.nanquantile(samples, 0.999)  # the quantile excludes hot pixels
    if samples.dtype.kind == "f" and brightest < 2:
        return 1
    max_values = [2**bit_depth - 1 for bit_depth in _CAMERA_BIT_DEPTHS]
    return next((value for value in max_values if brightest <= value), float(brightest))


def to_rgb(samples: NDArray[Any], white_level: float, has_alpha: bool) -> UInt8Array:
    """Convert grayscale or color samples of any dtype to 8-bit RGB.

    Args:
        samples: Array of shape (height, width, channels).
        white_level: The sample value that maps to 255.
        has_alpha: Whether the last channel is alpha. If so, the image is composited on white.

    Returns:
        Array of shape (height, width, 3).
    """
    if samples.dtype != np.uint8:
        scaled = np.nan_to_num(samples * np.float32(255 / white_level), nan=255)
        samples = scaled.clip(0, 255).round().astype(np.uint8)
    if has_alpha:
        return composite_on_white(Image.fromarray(samples))
    if samples.shape[2] < 3:
        return samples[..., :1].repeat(3, 2)
    return np.ascontiguousarray(samples[..., :3])


def composite_on_white(image: Image.Image) -> UInt8Array:
    """Alpha-composite `image` on a white background and return it as an RGB array."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def resize_image(pixels: UInt8Array, width: int, height: int) -> UInt8Array:
    """Resize `pixels`, with area interpolation to downsample and bilinear to upsample."""
    if pixels.shape[:2] == (height, width):
        return pixels
    is_downsampling = width < pixels.shape[1] or height < pixels.shape[0]
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=interpolation))


def crop_with_padding(
    image: NDArray[Any], fill_value: float, x: int, y: int, width: int, height: int
) -> NDArray[Any]:
    """Copy a region of `image`, padded with `fill_value` beyond the right and bottom edges."""
    region = np.full((height, width, image.shape[2]), fill_value, image.dtype)
    crop = image[y : y + height, x : x + width]
    region[: crop.shape[0], : crop.shape[1]] = crop
    return region


def iter_windows(width: int, height: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (x, y, width, height) windows of at most `size` pixels that tile an image by rows."""
    for y, x in product(range(0, height, size), range(0, width, size)):
        yield x, y, min(size, width - x), min(size, height - y)


def to_display_orientation(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply the EXIF `orientation` to a stored `image`, as image viewers do."""
    row_step, column_step, transpose = _ORIENTATION_TRANSFORMS.get(orientation, _IDENTITY_TRANSFORM)
    flipped = image[::row_step, ::column_step]
    return flipped.swapaxes(0, 1) if transpose else flipped


def to_stored_orientation(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Invert `to_display_orientation` for the same EXIF `orientation`."""
    row_step, column_step, transpose = _ORIENTATION_TRANSFORMS.get(orientation, _IDENTITY_TRANSFORM)
    flipped = image.swapaxes(0, 1) if transpose else image
    return flipped[::row_step, ::column_step]
