"""Backend for vendor-neutral TIFF files: OME-TIFF, generic pyramids and stripped images.

Pages are decoded directly with tifffile, which gives the same pixels as OpenSlide and is several
times faster.
"""

import math
import os
import re
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    PLANARCONFIG,
    TiffFile,
    TiffPage,
    TiffPageSeries,
)

from pathal.common.types import UInt8Array
from pathal.datasets.wsi.backend import Level, PixelSize, SlideBackend, compute_downsample
from pathal.datasets.wsi.image_ops import UPRIGHT, crop_with_padding, estimate_white_level, to_rgb
from pathal.datasets.wsi.ome import (
    MICRONS_BY_UNIT_NAME,
    TiffImage,
    check_brightfield,
    create_channel_error,
    read_rgb_order,
)
from pathal.datasets.wsi.pillow_backend import check_pixel_count

_TILE_CACHE_SAMPLE_COUNT = 64 << 20
_WHITE_LEVEL_TILE_COUNT, _WHITE_LEVEL_SAMPLES_PER_ROW = 64, 64
_MICRONS_BY_UNIT_TAG = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # by the value of ResolutionUnit

LevelPages = list[TiffPage]  # a single page, or one each for red, green and blue


def open_tiff_backend(image: TiffImage) -> SlideBackend | None:
    """Open `image`, one scene of a TIFF file, as a backend.

    Returns:
        The backend, or None if the image's photometric interpretation needs another library.

    Raises:
        ValueError: If `image` has missing pages or is not a brightfield image.
    """
    check_brightfield(image)
    series, base_page = image.series, image.series.keyframe
    if not is_gray_or_rgb(base_page):
        return None
    pyramid = _find_pyramid_levels(image)
    white_level = 255.0
    if base_page.dtype != np.uint8:
        samples = np.concatenate([_sample_page_values(page) for page in pyramid[max(pyramid)]])
        white_level = estimate_white_level(samples)
    return SlideBackend(
        [_create_level(pyramid[factor], factor, white_level) for factor in sorted(pyramid)],
        image.pixel_size or read_pixel_size(base_page),
        _find_stored_bounds(base_page),
        base_page.tags.valueof("Orientation", UPRIGHT),
        base_page.iccprofile,
        series.shape[series.axes.index("Z")] // 2 if "Z" in series.axes else None,
    )


def read_pixel_size(page: TiffPage) -> PixelSize | None:
    """Return the pixel width and height of `page` in µm, or None if the page records neither.

    The image description takes precedence over the resolution tags, which often hold a printer's
    default.
    """
    return _read_aperio_pixel_size(page) or _read_tag_pixel_size(page)


def list_tiled_pages(file: TiffFile) -> list[TiffPage]:
    """Return the pages of `file` that are tiled and have interleaved samples."""
    pages = [page.aspage() for page in file.pages]
    return [page for page in pages if page.is_tiled and page.planarconfig == PLANARCONFIG.CONTIG]


def is_gray_or_rgb(page: TiffPage) -> bool:
    """Return whether `page` decodes to grayscale or RGB values, unlike a palette image."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK) and page.bitspersample >= 8


class TiledPage:
    """Random access to a tiled TIFF page. Pixels that are not stored read as `fill_value`."""

    def __init__(self, page: TiffPage, fill_value: float) -> None:
        check_pixel_count(page.tilewidth, page.tilelength)
        self._page, self._fill_value = page, fill_value
        self.size = (page.imagewidth, page.imagelength)
        # Adjacent regions overlap the same stored tiles, including those of the previous row.
        samples_per_tile = page.tilewidth * page.tilelength * page.samplesperpixel
        cache_size = max(2, _TILE_CACHE_SAMPLE_COUNT // samples_per_tile)
        self._decode_tile = lru_cache(cache_size)(partial(_decode_tile, page, fill_value))

    def read_region(self, x: int, y: int, width: int, height: int) -> NDArray[Any]:
        """Return the region at (`x`, `y`) as an array of shape (height, width, samples)."""
        page = self._page
        tile_width, tile_height = page.tilewidth, page.tilelength
        right, bottom = min(x + width, self.size[0]), min(y + height, self.size[1])
        region = np.empty((height, width, page.samplesperpixel), page.dtype)
        if (right, bottom) != (x + width, y + height):
            region[:] = self._fill_value
        if x >= right or y >= bottom:
            return region
        tiles_per_row = math.ceil(self.size[0] / tile_width)
        for top in range(y - y % tile_height, bottom, tile_height):
            for left in range(x - x % tile_width, right, tile_width):
                tile = self._decode_tile(top // tile_height * tiles_per_row + left // tile_width)
                x0, x1 = max(x, left), min(right, left + tile_width)
                y0, y1 = max(y, top), min(bottom, top + tile_height)
                overlap = tile[y0 - top : y1 - top, x0 - left : x1 - left]
                region[y0 - y : y1 - y, x0 - x : x1 - x] = overlap
        return region


def _decode_tile(page: TiffPage, fill_value: float, tile_index: int) -> NDArray[Any]:
    """Decode tile `tile_index` of `page`, stacking channels that are stored in separate planes."""
    segment_indices = range(tile_index, len(page.dataoffsets), _count_tiles_per_plane(page))
    return _stack_channels([_decode_segment(page, fill_value, index) for index in segment_indices])


def _decode_segment(page: TiffPage, fill_value: float, index: int) -> NDArray[Any]:
    if not page.databytecounts[index]:  # the tile was not scanned
        return np.full((page.tilelength, page.tilewidth, page.shaped[-1]), fill_value, page.dtype)
    file = page.parent.filehandle
    file.seek(page.dataoffsets[index], os.SEEK_SET)
    # Read before accessing other attributes: loading a lazy one moves the file position.
    encoded = file.read(page.databytecounts[index])
    if len(encoded) < page.databytecounts[index]:
        raise ValueError(f"the file is truncated at TIFF segment {index}")
    segment, _, _ = page.decode(encoded, index, jpegtables=page.jpegtables)
    return np.asarray(np.asarray(segment).squeeze(0))


def _decode_stripped_page(page: TiffPage) -> NDArray[Any]:
    """Decode an entire untiled `page` to an array of shape (height, width, samples)."""
    check_pixel_count(page.imagewidth, page.imagelength)
    return _stack_channels(list(page.asarray(squeeze=False, maxworkers=1)[:, 0]))


def _stack_channels(planes: list[NDArray[Any]]) -> NDArray[Any]:
    return planes[0] if len(planes) == 1 else np.dstack(planes)


def _count_tiles_per_plane(page: TiffPage) -> int:
    return len(page.dataoffsets) // page.shaped[0]


def _sample_page_values(page: TiffPage) -> NDArray[Any]:
    """Return a flat array of values sampled evenly from `page`, excluding the alpha channel."""
    channel_count = 3 if page.samplesperpixel >= 3 else 1
    if not page.is_tiled:
        image = _decode_stripped_page(page)
        step = max(1, min(image.shape[:2]) // 1024)
        return image[::step, ::step, :channel_count].ravel()
    stored_indices = np.flatnonzero(page.databytecounts[: _count_tiles_per_plane(page)])
    step = max(1, page.tilewidth // _WHITE_LEVEL_SAMPLES_PER_ROW)
    samples = [
        _decode_tile(page, 0, int(index))[::step, ::step, :channel_count].ravel()
        for index in stored_indices[:: 1 + len(stored_indices) // _WHITE_LEVEL_TILE_COUNT]
    ]
    return np.concatenate([np.zeros(1, page.dtype), *samples])


def _find_stored_bounds(page: TiffPage) -> tuple[int, int, int, int] | None:
    """Return the bounding box of the stored tiles of `page`, as OpenSlide reports it.

    The result is None for an untiled page, an empty page or an OME-TIFF.

    QuPath opens an OME-TIFF with Bio-Formats, which does not crop it.
    """
    if not page.is_tiled or page.parent.is_ome:
        return None
    indices = np.flatnonzero(page.databytecounts[: _count_tiles_per_plane(page)])
    if not len(indices):
        return None
    rows, columns = np.divmod(indices, math.ceil(page.imagewidth / page.tilewidth))
    left, top = int(columns.min()) * page.tilewidth, int(rows.min()) * page.tilelength
    right = min(page.imagewidth, (int(columns.max()) + 1) * page.tilewidth)
    bottom = min(page.imagelength, (int(rows.max()) + 1) * page.tilelength)
    return left, top, right - left, bottom - top


def _find_pyramid_levels(image: TiffImage) -> dict[float, LevelPages]:
    """Return the levels of `image` by downsampling factor, excluding label and macro images."""
    file, candidates = image.series.keyframe.parent, list(image.series.levels)
    if not file.is_ome:
        # tifffile groups only levels that are 2 to 4 times apart; the others are separate series.
        candidates += [
            level
            for other_series in file.series
            for level in other_series.levels
            if level.keyframe.is_reduced and level.keyframe.is_tiled
        ]
    levels: dict[float, LevelPages] = {}
    base_spacing = _read_tag_pixel_size(image.series.keyframe)
    for level in candidates:
        page = level.keyframe
        spacing = _read_tag_pixel_size(page)
        downsample = compute_downsample(
            image.size,
            (page.imagewidth, page.imagelength),
            spacing[0] / base_spacing[0] if spacing and base_spacing else 0,
            max(page.tilewidth, page.tilelength),
        )
        if downsample and downsample not in levels and is_gray_or_rgb(page):
            levels[downsample] = _select_pages(level, image)
    return levels


def _select_pages(level: TiffPageSeries, image: TiffImage) -> LevelPages:
    """Return the pages of `level` that contain the grayscale or RGB channels to read.

    The middle plane of a z-stack is selected, and the first plane of any other stack.
    """
    keyframe = level.keyframe
    is_gray = keyframe.samplesperpixel == 1
    if keyframe.samplesperpixel > 4:
        raise create_channel_error(f"{keyframe.samplesperpixel} channels")
    indices, stride = [0], len(level)
    for axis, length in zip(level.axes, level.shape, strict=True):
        if axis in "YXS":
            continue
        stride //= length
        if is_gray and length == 3 and axis in "CIQ" and len(indices) == 1:  # I, Q: unnamed axes
            indices = [indices[0] + channel * stride for channel in read_rgb_order(image)]
        elif is_gray and length > 1 and axis == "C":
            raise create_channel_error(f"{length} channels")
        elif axis == "Z":
            indices = [index + length // 2 * stride for index in indices]
    frames = [level[index] for index in indices]
    pages = [page.aspage() for page in frames if page is not None and page.parent is level.parent]
    if len(pages) < len(indices):
        raise ValueError("some of its pages are missing or in other files; export it as one file")
    return pages


def _create_level(pages: LevelPages, downsample: float, white_level: float) -> Level:
    readers = [
        TiledPage(page, white_level).read_region
        if page.is_tiled
        else partial(crop_with_padding, _decode_stripped_page(page), white_level)
        for page in pages
    ]
    page = pages[0]
    has_alpha = bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & {*page.extrasamples})
    has_alpha &= page.samplesperpixel in (2, 4)

    def read_region(x: int, y: int, width: int, height: int) -> UInt8Array:
        samples = _stack_channels([reader(x, y, width, height) for reader in readers])
        return to_rgb(samples, white_level, has_alpha)

    return Level((page.imagewidth, page.imagelength), downsample, read_region)


def _read_aperio_pixel_size(page: TiffPage) -> PixelSize | None:
    match = re.match(r"(?s)Aperio.*?\|MPP = (\d*[.,]?\d+)", page.description)
    if not match:
        return None
    mpp = float(match[1].replace(",", "."))
    return mpp, mpp


def _read_tag_pixel_size(page: TiffPage) -> PixelSize | None:
    unit_name = (page.parent.imagej_metadata or {}).get("unit", "")
    microns = MICRONS_BY_UNIT_NAME.get(unit_name) or _MICRONS_BY_UNIT_TAG.get(page.resolutionunit)
    resolution_x = page.tags.valueof("XResolution", (0, 0))  # the rational (pixels, units)
    resolution_y = page.tags.valueof("YResolution", resolution_x)
    if not (microns and all(resolution_x) and all(resolution_y)):
        return None
    return microns * resolution_x[1] / resolution_x[0], microns * resolution_y[1] / resolution_y[0]
