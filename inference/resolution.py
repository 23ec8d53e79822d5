"""Validation of a slide's resolution against a model's training resolution."""

import pandas as pd

from pathal.common.errors import DatasetError
from pathal.datasets.wsi.slide import MAX_UPSAMPLING, Slide

_MAX_FINER_FACTOR = 5  # admits a 40x scan for a model of 10x scans, but not an error of one decimal
_MAX_NATIVE_FACTOR = 1.5  # scanners differ by less at one magnification, and magnifications by 2


def compute_mpp_range(tiles: pd.DataFrame) -> tuple[float, float] | None:
    """Return the minimum and maximum mpp of the slides of `tiles`, if any is known."""
    mpp = (1000 * tiles.mm2**0.5 / tiles.extent).dropna().round(4)
    return (float(mpp.min()), float(mpp.max())) if len(mpp) else None


def check_resolution(
    slide: Slide, mpp: float | None, slide_mpp_range: tuple[float, float] | None, is_confirmed: bool
) -> None:
    """Raise DatasetError if the mpp of `slide` is missing or outside the model's valid range.

    Args:
        slide: The slide to predict.
        mpp: The resolution of the model's tiles, or None if it reads each slide's own pixels.
        slide_mpp_range: The minimum and maximum mpp of the training slides, if they are known.
        is_confirmed: Whether the user specified the resolution of `slide`.
    """
    actual = slide.known_mpp
    if mpp and not actual:
        raise DatasetError(
            f"{slide.path}: has no plausible resolution, and the model requires {mpp:g} µm per "
            "pixel. Predict this image separately, with its pixel size in µm as --mpp"
        )
    if not actual:
        return
    finest, coarsest = slide_mpp_range or (0, 0)
    if mpp:
        min_mpp = 0 if is_confirmed else min(finest, mpp) / _MAX_FINER_FACTOR
        max_mpp = max(MAX_UPSAMPLING * mpp, _MAX_NATIVE_FACTOR * coarsest)
        hint = "the image is too coarse for this model" if actual > mpp else "pass it as --mpp too"
    elif slide_mpp_range:
        min_mpp, max_mpp = finest / _MAX_NATIVE_FACTOR, coarsest * _MAX_NATIVE_FACTOR
        hint = "set mpp in dataset.toml and train again, so that slides are resampled"
    else:
        return
    if not min_mpp <= actual <= max_mpp:
        learned = f"{finest:.3g}" + (f" to {coarsest:.3g}" if coarsest > finest else "")
        raise DatasetError(
            f"{slide.path}: has {actual:.3g} µm per pixel, but the model learned from "
            f"{mpp or learned}. If that scale is wrong, predict this image separately, with its "
            f"pixel size in µm as --mpp. If it is right, {hint}"
        )
