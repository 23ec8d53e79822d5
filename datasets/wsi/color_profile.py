"""Conversion of pixels from an embedded ICC profile to sRGB."""

import io
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageCms

from pathal.common.types import UInt8Array

_WHITE = 0xFFFFFF
_ROUNDING_TOLERANCE = 1  # gray levels


class SrgbConverter:
    """Converts RGB pixels with LittleCMS, and memoizes the result for each color.

    A table lookup is several times faster than the transform. Threads may share an instance,
    because they write identical values.
    """

    def __init__(self, profile: ImageCms.ImageCmsProfile) -> None:
        self._transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
        self._table = np.zeros(_WHITE + 1, "<u4")  # packed RGBA; 0 if not yet computed
        self._table[_WHITE] = 0xFFFFFFFF  # padding and unscanned areas remain pure white

    def convert_pixels(self, pixels: UInt8Array) -> UInt8Array:
        """Return the sRGB values of `pixels`, which have shape (height, width, 3)."""
        colors = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)).view("<u4") & _WHITE
        packed = self._table.take(colors)
        if not packed.all():
            indices = np.flatnonzero(packed == 0)
            source = pixels.reshape(1, -1, 3).take(indices, 1)
            converted = self._transform.apply(Image.fromarray(source)).convert("RGBA")
            values = np.asarray(converted).view("<u4").ravel()
            packed.ravel()[indices] = self._table[colors.take(indices)] = values
        return np.asarray(cv2.cvtColor(packed.view(np.uint8), cv2.COLOR_RGBA2RGB))


@lru_cache(4)  # the slides of one scanner share a profile, and each table takes 64 MB
def get_srgb_converter(icc_profile: bytes | None) -> SrgbConverter | None:
    """Return the converter of `icc_profile`, or None if it is absent, not RGB, or equal to sRGB.

    Raises:
        ValueError: If `icc_profile` is corrupt.
    """
    if not icc_profile:
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if profile.profile.xcolor_space.strip() != "RGB":
            return None
        converter = SrgbConverter(profile)
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(f"its ICC profile is corrupt ({error}); export it again") from error
    grid = (np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * np.uint8(51)).copy()
    max_change = np.abs(converter.convert_pixels(grid).astype(int) - grid).max()
    return converter if max_change > _ROUNDING_TOLERANCE else None
