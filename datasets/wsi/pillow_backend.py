"""Backend for non-pyramidal images, such as PNG and JPEG, which are decoded into memory."""

from functools import partial
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from pathal.common.types import UInt8Array
from pathal.datasets.wsi.backend import Level, SlideBackend
from pathal.datasets.wsi.color_profile import get_srgb_converter
from pathal.datasets.wsi.image_ops import (
    UPRIGHT,
    composite_on_white,
    crop_with_padding,
    estimate_white_level,
    to_rgb,
)

MAX_PIXEL_COUNT = 400_000_000

Image.MAX_IMAGE_PIXELS = None  # check_pixel_count enforces the limit, with a clearer message


def open_pillow_backend(path: Path) -> SlideBackend:
    """Decode the image at `path` and return it as a single-level backend."""
    with open_image(path) as image:
        pixels, icc_profile = _decode_stored_rgb(image), image.info.get("icc_profile")
        orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    level = Level((pixels.shape[1], pixels.shape[0]), 1.0, partial(crop_with_padding, pixels, 255))
    return SlideBackend([level], orientation=orientation, icc_profile=icc_profile)


def open_image(file: Path | IO[bytes]) -> Image.Image:
    """Open `file` with Pillow and check its pixel count before anything is decoded."""
    image = Image.open(file)
    check_pixel_count(*image.size)
    return image


def check_pixel_count(width: int, height: int) -> None:
    """Raise ValueError if `width` * `height` exceeds `MAX_PIXEL_COUNT`."""
    if width * height > MAX_PIXEL_COUNT:
        raise ValueError(
            f"{width} x {height} pixels exceeds the limit of {MAX_PIXEL_COUNT:,} "
            "for an untiled image; save it as a tiled pyramidal TIFF"
        )


def decode_rgb(image: Image.Image, apply_icc_profile: bool = True) -> UInt8Array:
    """Decode an opened, not yet loaded `image` as 8-bit RGB, with transparent pixels white.

    If `apply_icc_profile` is true, the pixels are converted from any embedded profile to sRGB.
    """
    pixels = _decode_stored_rgb(image)
    converter = get_srgb_converter(image.info.get("icc_profile") if apply_icc_profile else None)
    return converter.convert_pixels(pixels) if converter else pixels


def _decode_stored_rgb(image: Image.Image) -> UInt8Array:
    if image.mode.startswith(("I", "F")):
        samples = np.atleast_3d(np.asarray(image))
    elif isinstance(image, ImageFile) and _has_16_bit_color(image):
        samples = _decode_16_bit_color(image)
    else:
        return composite_on_white(image)
    has_alpha = image.mode == "RGBA"
    white_level = estimate_white_level(samples[..., :-1] if has_alpha else samples)
    return to_rgb(samples, white_level, has_alpha)


def _has_16_bit_color(image: ImageFile) -> bool:
    return image.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_color(image: ImageFile) -> NDArray[Any]:
    """Decode `image` with all 16 bits per channel.

    Pillow keeps only the upper 8 bits, which makes a 12-bit image nearly black.
    """
    assert image.fp
    image.fp.seek(0)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    try:
        return np.asarray(decode(image.fp.read()))
    except RuntimeError as error:
        raise ValueError(f"corrupt image data ({error}); copy or export it again") from error
