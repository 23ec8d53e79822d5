"""Backend for scanner vendors' formats, which are read with OpenSlide."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import tifffile

from pathal.common.types import UInt8Array
from pathal.datasets.wsi.backend import Level, SlideBackend, compute_downsample
from pathal.datasets.wsi.dicom import read_dicom_series
from pathal.datasets.wsi.image_ops import composite_on_white
from pathal.datasets.wsi.ome import create_channel_error
from pathal.datasets.wsi.tiff_backend import TiledPage, is_gray_or_rgb, list_tiled_pages

_APERIO_JPEG_2000_COMPRESSIONS = (33003, 33005)


def open_openslide_backend(path: Path, exit_stack: ExitStack) -> SlideBackend:
    """Open the slide at `path` and register its file handles with `exit_stack`.

    Aperio levels are decoded directly with tifffile where that gives the same pixels.
    """
    handle = _ReopeningHandle(path)
    exit_stack.callback(lambda: handle.slide.close())
    slide, properties = handle.slide, handle.slide.properties
    if is_fluorescence_scan(properties):
        raise create_channel_error("fluorescence channels")
    is_aperio = properties["openslide.vendor"] == "aperio"
    pages = _open_aperio_pages(path, exit_stack) if is_aperio else {}
    is_dicom = properties["openslide.vendor"] == "dicom"
    downsamples = _read_dicom_downsamples(path, slide) if is_dicom else slide.level_downsamples
    levels = []
    for index, size in enumerate(slide.level_dimensions):
        reader = pages[size].read_region if size in pages else partial(handle.read_region, index)
        if downsample := downsamples[index]:
            levels.append(Level(size, downsample, reader))
    default_bounds = {"x": 0, "y": 0, "width": slide.dimensions[0], "height": slide.dimensions[1]}
    x, y, width, height = (
        int(properties.get(f"openslide.bounds-{key}", default))
        for key, default in default_bounds.items()
    )
    mpp_x = float(properties.get("openslide.mpp-x", 0))
    mpp_y = float(properties.get("openslide.mpp-y", mpp_x))
    # Unlike `slide.color_profile`, an empty region provides the profile without parsing it.
    icc_profile = slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
    pixel_size = (mpp_x, mpp_y) if mpp_x else None
    return SlideBackend(levels, pixel_size, (x, y, width, height), icc_profile=icc_profile)


def is_fluorescence_scan(properties: Mapping[str, str]) -> bool:
    """Return whether OpenSlide's `properties` describe an Aperio or MRXS fluorescence scan."""
    slide_type = properties.get("mirax.GENERAL.SLIDE_TYPE", "")
    return "FLUORESCEN" in slide_type or bool(properties.get("aperio.Dye"))


def _read_dicom_downsamples(path: Path, slide: openslide.OpenSlide) -> list[float | None]:
    """Return the downsampling factor of each level of `slide`, from the DICOM pixel spacing.

    OpenSlide uses only the level sizes, which may include padding.
    """
    spacings = {header.level_size: header.spacing for header in read_dicom_series(path).values()}
    base_spacing = spacings.get(slide.dimensions)
    tile_size = max(int(value) for key, value in slide.properties.items() if "].tile-" in key)
    return [
        compute_downsample(
            slide.dimensions,
            size,
            spacings.get(size, 0) / base_spacing if base_spacing else 0,
            tile_size,
        )
        for size in slide.level_dimensions
    ]


def _open_aperio_pages(path: Path, exit_stack: ExitStack) -> dict[tuple[int, int], TiledPage]:
    """Return the pages of `path` that are decodable without OpenSlide, by (width, height)."""
    pages: dict[tuple[int, int], TiledPage] = {}
    for page in list_tiled_pages(exit_stack.enter_context(tifffile.TiffFile(path))):
        if not all(page.databytecounts):
            break  # OpenSlide renders an empty tile, here and in coarser levels, from a finer level
        # Aperio's JPEG 2000 uses vendor-specific color spaces, which OpenSlide converts.
        is_decodable = (
            is_gray_or_rgb(page) and page.compression not in _APERIO_JPEG_2000_COMPRESSIONS
        )
        if is_decodable and page.shape[2:] == (3,) and page.dtype == np.uint8:
            pages.setdefault((page.imagewidth, page.imagelength), TiledPage(page, fill_value=255))
    return pages


class _ReopeningHandle:
    """An OpenSlide handle that is reopened after an error, since all its later reads would fail."""

    def __init__(self, path: Path) -> None:
        self._path, self.slide = path, openslide.OpenSlide(path)

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> UInt8Array:
        downsample = self.slide.level_downsamples[level]
        location = (round(x * downsample), round(y * downsample))
        try:
            return composite_on_white(self.slide.read_region(location, level, (width, height)))
        except openslide.OpenSlideError:
            failed_slide, self.slide = self.slide, openslide.OpenSlide(self._path)
            failed_slide.close()
            raise
