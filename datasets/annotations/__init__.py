"""A common interface to a slide's label files: polygon annotations, masks, or both."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from pathal.common.errors import DatasetError
from pathal.common.types import UInt8Array
from pathal.datasets.annotations.masks import BLOCK_SIZE, MASK_SUFFIXES, MaskLabels
from pathal.datasets.annotations.polygons import PolygonLabels, encode_polygons
from pathal.datasets.annotations.readers import POLYGON_SUFFIXES, read_polygon_file
from pathal.datasets.annotations.unsupported_formats import check_supported_suffix
from pathal.datasets.base import Entry
from pathal.datasets.label_map import BACKGROUND, SKIPPED, UNANNOTATED, LabelEncoder
from pathal.datasets.wsi.image_ops import iter_windows
from pathal.datasets.wsi.slide import Slide

__all__ = [
    "MASK_SUFFIXES",
    "POLYGON_SUFFIXES",
    "SlideLabels",
    "is_empty_label_file",
    "is_polygon_file",
    "open_labels",
    "read_polygon_file",
]

_MAX_AREA_GRID_SIZE = 16_384  # areas of a larger slide are measured at a lower resolution


class CompositeLabels:
    """Layered label files: `base_label_id` at the bottom, then `masks`, then `polygons`."""

    def __init__(
        self, masks: list[MaskLabels], polygons: PolygonLabels, base_label_id: int, slide: Slide
    ) -> None:
        self.warning_counts = sum((mask.warning_counts for mask in masks), polygons.warning_counts)
        self._masks = sorted(masks, key=_get_layer_sort_key) if len(masks) > 1 else masks
        self._polygons, self._base_label_id = polygons, base_label_id
        self._bounds, self._aspect = slide.bounds, slide.aspect

    def read_region(self, x: float, y: float, width: int, height: int, scale: float) -> UInt8Array:
        """Return label IDs of shape (height, width); the arguments match `Slide.read_region`."""
        label_ids = np.full((height, width), self._base_label_id, np.uint8)
        for mask in self._masks:
            layer = mask.read_region(x, y, width, height, scale)
            transparent_id = SKIPPED if mask.is_binary else UNANNOTATED
            np.copyto(label_ids, layer, where=layer != transparent_id)
        self._polygons.rasterize_into(label_ids, x, y, scale)
        return label_ids

    def compute_areas(self) -> dict[int, float]:
        """Return the area of each label ID in level-0 pixels."""
        left, top, *size = self._bounds
        scale_x = max(1, max(size) / _MAX_AREA_GRID_SIZE)
        scale_y = scale_x / self._aspect
        columns, rows = round(size[0] / scale_x), round(size[1] / scale_y)
        counts = np.zeros(256)
        for x, y, width, height in iter_windows(columns, rows, BLOCK_SIZE):
            block = self.read_region(left + x * scale_x, top + y * scale_y, width, height, scale_x)
            counts += np.bincount(block.ravel(), minlength=256)
        areas = counts * scale_x * scale_y
        return {int(label_id): areas[label_id] for label_id in np.flatnonzero(counts)}


SlideLabels = PolygonLabels | MaskLabels | CompositeLabels


@contextmanager
def open_labels(entry: Entry, encoder: LabelEncoder, slide: Slide) -> Iterator[SlideLabels]:
    """Open the label files of `entry` in the coordinate system of `slide`.

    An entry with no label file, or with only empty ones, is entirely unannotated.

    Raises:
        DatasetError: If a label file is unreadable, has an unknown class or does not fit `slide`.
    """
    files = entry.label_files
    with ExitStack() as exit_stack:
        masks, polygons, warning_counts = [], [], Counter[str]()
        for file in files:
            with DatasetError.wrap_file_errors(file.path):
                check_supported_suffix(file.path)
                if is_polygon_file(file.path):
                    annotations = read_polygon_file(file.path)
                    polygons += encode_polygons(annotations, encoder, slide)
                    warning_counts += annotations.warning_counts
                elif file.path.stat().st_size:
                    masks.append(MaskLabels(file, encoder, slide, exit_stack))
        polygon_labels = PolygonLabels(polygons, slide, warning_counts)
        has_binary_masks = any(mask.is_binary for mask in masks)
        if entry.negative:
            yield CompositeLabels(masks, polygon_labels, BACKGROUND, slide)
        elif not masks:
            yield polygon_labels
        elif len(files) == 1 and not has_binary_masks:
            yield masks[0]
        else:
            base_label_id = encoder.zero_label_id if has_binary_masks else UNANNOTATED
            yield CompositeLabels(masks, polygon_labels, base_label_id, slide)


def is_polygon_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a polygon annotation file or of an archive."""
    return path.suffix.lower() in POLYGON_SUFFIXES


def is_empty_label_file(path: Path) -> bool:
    """Return whether `path` has no bytes or no polygons. An all-zero mask is not empty."""
    with DatasetError.wrap_file_errors(path):
        if not path.stat().st_size:
            return True
        return is_polygon_file(path) and not read_polygon_file(path).shapes


def _get_layer_sort_key(mask: MaskLabels) -> tuple[bool, bool, float]:
    """Return the sort key that sets the layer order of `mask`.

    Multi-class masks sort first, then binary masks by descending area, then erase masks.
    """
    if not mask.is_binary:
        return False, False, 0
    areas = Counter(mask.compute_areas())
    return True, UNANNOTATED in areas, areas[SKIPPED] - areas.total()
