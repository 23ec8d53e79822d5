"""Extraction of the images that the labelling page shows, within a size limit per question."""

import base64
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np

from pathal.campaign.state import Location
from pathal.common.parallel import map_in_threads
from pathal.common.types import UInt8Array
from pathal.datasets.base import Entry
from pathal.datasets.wsi.slide import CorruptRegionError, Slide, read_thumbnail

Crops = dict[str, Any]  # the images of one slide and their geometry, as viewer.js reads them

_MAX_BYTES_PER_QUESTION = 73_000  # with base64 and the geometry, 1,000 questions fit in 100 MB
_MAX_OVERVIEW_BYTES_PER_QUESTION = 10_000
_POINT_JPEG_QUALITY, _PATCH_JPEG_QUALITY = 80, 90
# Fields of view, in pixels at the resolution of the tiles.
_MIN_CLOSE_FIELD, _MAX_CLOSE_FIELD, _MAX_WIDE_FIELD, _REGION_FIELD = 48, 160, 768, 3072
# Maximum edge lengths of the encoded images, in pixels.
_DETAIL_SIZE, _CLOSE_SIZE, _WIDE_SIZE, _REGION_SIZE = 256, 320, 400, 256
_MIN_OVERVIEW_SIZE, _MAX_OVERVIEW_SIZE, _PATCH_SIZE = 256, 768, 512
# A view is omitted if it would decode more pixels than this, as on a large slide without a pyramid.
_MAX_REGION_READ_PIXELS, _MAX_OVERVIEW_READ_PIXELS = 2048**2, 8192**2
_PADDING_COLOR = (71, 76, 85)  # white padding would be mistaken for glass


def extract_point_crops(
    points: Sequence[Location], entries: Sequence[Entry], mpp: float | None
) -> dict[str, Crops]:
    """Return the crops around `points` by slide, for tiles of resolution `mpp`.

    Each point has views of increasing field of view, keyed by "x,y". A view's `box` is
    (x, y, width, height) in level-0 pixels. A slide that exceeds its views has an `overview`.
    """
    points_by_slide: dict[str, list[Location]] = defaultdict(list)
    for point in points:
        points_by_slide[point.slide].append(point)

    def extract_slide_crops(entry: Entry) -> tuple[str, Crops]:
        slide_points = points_by_slide[entry.slide]
        with Slide(entry.image, entry.mpp) as slide:
            scale, overview = slide.get_scale(mpp), None
            max_bytes = float(_MAX_BYTES_PER_QUESTION)
            if _get_extent(slide) > _MAX_WIDE_FIELD * scale:
                overview = _extract_overview(slide, len(slide_points))
                max_bytes -= len(overview["image"]) * 3 / 4 / len(slide_points)
            views = {
                f"{point.x},{point.y}": _extract_views(slide, point, scale, max_bytes)
                for point in slide_points
            }
            geometry = {"mpp": slide.known_mpp, "aspect": slide.aspect}
        return entry.slide, {"views": views, "overview": overview} | geometry

    entries = [entry for entry in entries if entry.slide in points_by_slide]
    return dict(map_in_threads(extract_slide_crops, entries, "Extracting crops"))


def extract_patch_crops(patches: Sequence[Location], entries: Sequence[Entry]) -> dict[str, Crops]:
    """Return the JPEG data URL of each of `patches` by name, preserving the aspect ratio."""

    def extract_patch_crop(entry: Entry) -> tuple[str, Crops]:
        with Slide(entry.image, entry.mpp) as slide:
            pixels = _read_whole_image(slide, _PATCH_SIZE)
        [image] = _encode_data_urls([pixels], _PATCH_JPEG_QUALITY, _MAX_BYTES_PER_QUESTION)
        return entry.slide, {"patch": image}

    names = {patch.slide for patch in patches}
    entries = [entry for entry in entries if entry.slide in names]
    return dict(map_in_threads(extract_patch_crop, entries, "Extracting crops"))


def _get_extent(slide: Slide) -> float:
    """Return the longer edge length of `slide.bounds`, in level-0 pixel widths."""
    return max(slide.bounds[2], slide.bounds[3] * slide.aspect)


def _count_read_pixels(slide: Slide, area: float, scale: float) -> float:
    """Return how many pixels are decoded to read `area` level-0 pixels downsampled by `scale`."""
    return area / slide.downsamples[slide.select_level(scale)] ** 2


def _read_whole_image(slide: Slide, max_size: int) -> UInt8Array:
    scale = max(1, _get_extent(slide) / max_size)
    width, height = slide.bounds[2] / scale, slide.bounds[3] * slide.aspect / scale
    return read_thumbnail(slide, max(1, round(width)), max(1, round(height)), scale)


def _extract_overview(slide: Slide, point_count: int) -> dict[str, Any]:
    """Return a thumbnail of the scanned area of `slide`, whose size grows with `point_count`."""
    size = min(_MAX_OVERVIEW_SIZE, round(_MIN_OVERVIEW_SIZE * math.sqrt(point_count)))
    area, image = slide.bounds[2] * slide.bounds[3], ""
    if _count_read_pixels(slide, area, _get_extent(slide) / size) <= _MAX_OVERVIEW_READ_PIXELS:
        max_bytes = _MAX_OVERVIEW_BYTES_PER_QUESTION * point_count
        pixels = _read_whole_image(slide, size)
        [image] = _encode_data_urls([pixels], _POINT_JPEG_QUALITY, max_bytes)
    return {"image": image, "box": slide.bounds}


def _extract_views(
    slide: Slide, point: Location, scale: float, max_bytes: float
) -> list[dict[str, Any]]:
    """Return the encoded square crops around `point`, in order of increasing field of view."""
    left, top, width, height = slide.bounds
    x, y = point.x + 0.5, point.y + 0.5
    wide_width = min(_MAX_WIDE_FIELD * scale, _get_extent(slide))
    close_width = float(np.clip(wide_width / 3, _MIN_CLOSE_FIELD * scale, _MAX_CLOSE_FIELD * scale))
    close_width, region_width = min(wide_width, close_width), _REGION_FIELD * scale
    # An odd width centres the detail on the point's pixel, so that it is read without resampling.
    detail_width = min(_DETAIL_SIZE - 1, int(close_width / 2) | 1)

    def center_box(size: float) -> list[float]:
        return [x - size / 2, y - size / slide.aspect / 2, size, size / slide.aspect]

    def fit_box(size: float) -> list[float]:
        box_x = _compute_crop_start(x, size, left, width)
        box_y = _compute_crop_start(y, size / slide.aspect, top, height)
        return [box_x, box_y, size, size / slide.aspect]

    views = [
        (center_box(detail_width), _DETAIL_SIZE),
        (center_box(close_width), _CLOSE_SIZE),
        (fit_box(wide_width), _WIDE_SIZE),
    ]
    region_area = min(region_width, slide.size[0]) * min(region_width, slide.size[1])
    read_pixel_count = _count_read_pixels(slide, region_area, region_width / _REGION_SIZE)
    if region_width < _get_extent(slide) and read_pixel_count <= _MAX_REGION_READ_PIXELS:
        views.append((fit_box(region_width), _REGION_SIZE))
    crops = [_read_crop(slide, box[0], box[1], box[2], size) for box, size in views]
    images = _encode_data_urls(crops, _POINT_JPEG_QUALITY, max_bytes)
    return [
        {"image": image, "box": [round(value, 1) for value in box]}
        for image, (box, _) in zip(images, views, strict=True)
    ]


def _compute_crop_start(center: float, length: float, origin: float, extent: float) -> float:
    """Return the start of a crop of `length` around `center`, maximizing overlap with the slide."""
    if length >= extent:
        return origin + (extent - length) / 2
    return float(np.clip(center - length / 2, origin, origin + extent - length))


def _read_crop(slide: Slide, x: float, y: float, extent: float, max_size: int) -> UInt8Array:
    """Read a padded square of `extent` level-0 pixels, downsampled to at most `max_size`."""
    size = max(1, min(max_size, round(extent)))
    scale_x, scale_y = extent / size, extent / size / slide.aspect
    columns = _get_valid_slice(x, scale_x, size, slide.size[0])
    rows = _get_valid_slice(y, scale_y, size, slide.size[1])
    crop = np.full((size, size, 3), _PADDING_COLOR, np.uint8)
    origin = max(0, x + columns.start * scale_x), max(0, y + rows.start * scale_y)
    height, width, _ = crop[rows, columns].shape
    with suppress(CorruptRegionError):  # the question may be answerable from the other crops
        crop[rows, columns] = slide.read_region(*origin, width, height, scale_x)
    return crop


def _get_valid_slice(start: float, step: float, size: int, image_length: int) -> slice:
    """Return the slice of the `size` crop pixels that lie within `image_length` level-0 pixels."""
    first = max(0, round(-start / step))
    return slice(first, min(size, max(first + 1, round((image_length - start) / step))))


def _encode_data_urls(images: Sequence[UInt8Array], quality: int, max_bytes: float) -> list[str]:
    """Encode `images` as JPEG, and lower `quality` until together they fit in `max_bytes`."""
    while quality > 0:
        jpegs = [
            imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=quality, optimize=True)
            for pixels in images
        ]
        if (byte_count := sum(map(len, jpegs))) <= max_bytes:
            break
        # The size is roughly proportional to the quality; the margin usually saves a third pass.
        quality = int(0.95 * quality * max_bytes / byte_count)
    return ["data:image/jpeg;base64," + base64.b64encode(jpeg).decode() for jpeg in jpegs]
