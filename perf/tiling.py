"""Times reading tiles from a slide file."""

import imagecodecs
import numpy as np
from inputs import write_slide
from timing import Comparison, create_tolerance_check, measure_time

MPP = 0.2527


def prepare_slide(directory):
    write_slide(directory / "big.tif", 32_768, MPP)


def prepare_profiled_slide(directory):
    profile = bytes(imagecodecs.cms_profile("adobergb"))
    write_slide(directory / "big.tif", 32_768, MPP, icc_profile=profile)


def _time_tiling(read_tiles, directory):
    """Time `read_tiles` on 512-pixel tiles at 1.0 µm per pixel, on one core."""
    import cv2

    cv2.setNumThreads(1)
    starts = np.arange(15) * 512 / MPP
    corners = [(x, y) for y in starts for x in starts]
    return measure_time(
        lambda: [
            tile[200:232, 200:232].mean() for tile in read_tiles(directory / "big.tif", corners)
        ],
        len(corners),
        5,
    )


def measure_pathal_tiling(directory):
    from pathal.datasets.wsi.color_profile import get_srgb_converter
    from pathal.datasets.wsi.slide import Slide

    def read_tiles(path, corners):
        get_srgb_converter.cache_clear()  # each repetition starts with an empty color table
        with Slide(path) as slide:
            yield from (slide.read_region(x, y, 512, 512, slide.get_scale(1.0)) for x, y in corners)

    return _time_tiling(read_tiles, directory)


def measure_tiffslide_tiling(directory):
    import cv2
    from PIL import Image, ImageCms
    from tiffslide import TiffSlide

    def read_tiles(path, corners):
        size = round(512 / MPP / 4)
        with TiffSlide(path) as slide:
            transform = slide.color_profile and ImageCms.buildTransform(
                slide.color_profile, ImageCms.createProfile("sRGB"), "RGB", "RGB"
            )
            for corner in corners:
                aligned_corner = [4 * round(value / 4) for value in corner]
                tile = cv2.resize(
                    slide.read_region(aligned_corner, 1, (size, size), as_array=True), (512, 512)
                )
                yield np.asarray(transform.apply(Image.fromarray(tile))) if transform else tile

    return _time_tiling(read_tiles, directory)


COMPARISONS = [
    Comparison(
        name,
        description,
        measure_pathal_tiling,
        baseline_name,
        measure_tiffslide_tiling,
        2,
        create_tolerance_check(),
        prepare,
    )
    for name, description, baseline_name, prepare in [
        ("tiles", "Slide to tiles, a tile", "tiffslide", prepare_slide),
        (
            "tiles-icc",
            "The same with an ICC profile",
            "tiffslide and Pillow",
            prepare_profiled_slide,
        ),
    ]
]
