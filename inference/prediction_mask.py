"""The region of a slide that is predicted, and the tissue within it."""

import math
from itertools import pairwise

import cv2
import numpy as np

from pathal.common.types import BoolArray, IndexArray
from pathal.datasets.wsi.tissue_detection import (
    AMBIGUOUS,
    GRID_ELEMENTS_PER_TILE,
    INK,
    TISSUE,
    TissueMask,
    close_mask,
    dilate_mask,
)

_INK_MARGIN = 2  # the grid elements along the edge of INK that can hold clean tissue


class PredictionMask:
    """The region of a slide that is predicted: tissue, gaps within it, and a margin of glass.

    `includes_ink_margin` adds the ink next to tissue, for callers that mask artifacts per pixel.
    """

    def __init__(
        self, tissue_mask: TissueMask, tile_size: int, min_tissue: float, includes_ink_margin: bool
    ) -> None:
        labels = tissue_mask.labels[: tissue_mask.valid_size[1], : tissue_mask.valid_size[0]]
        self._element_size = tile_size / GRID_ELEMENTS_PER_TILE
        self._tissue_mask = labels == TISSUE
        if min_tissue == 0:
            self._core_mask = self._dilated_mask = np.ones(labels.shape, bool)
            return
        # As in training, a fragment is included if a tile that contains it reaches `min_tissue`.
        kernel_size = [min(size, GRID_ELEMENTS_PER_TILE) for size in labels.shape[::-1]]
        tissue = self._tissue_mask * np.uint8(255)
        density = cv2.blur(tissue, kernel_size, borderType=cv2.BORDER_CONSTANT)
        radius = GRID_ELEMENTS_PER_TILE // 2
        is_included = dilate_mask(np.asarray(density >= 255 * min_tissue), radius)
        is_included = is_included & (self._tissue_mask | (labels == AMBIGUOUS))
        self._core_mask = close_mask(is_included, radius) & (labels != INK)
        self._dilated_mask = dilate_mask(self._core_mask, 1) & (labels != INK)
        if includes_ink_margin:
            self._dilated_mask |= dilate_mask(self._core_mask, _INK_MARGIN) & (labels == INK)

    def select_windows(self, row_edges: IndexArray, column_edges: IndexArray) -> BoolArray:
        """Return a (row, column) mask of the windows that overlap the undilated region."""
        return self._count_elements(self._core_mask, row_edges, column_edges) > 0

    def count_tissue_elements(self, row_edges: IndexArray, column_edges: IndexArray) -> IndexArray:
        """Return the number of tissue elements in each window, of shape (row, column)."""
        return self._count_elements(self._tissue_mask, row_edges, column_edges)

    def read_region(self, top: int, left: int, height: int, width: int) -> BoolArray:
        """Return the (height, width) mask of the predicted pixels."""
        return self._upsample_region(self._dilated_mask, top, left, height, width)

    def read_tissue_region(self, top: int, left: int, height: int, width: int) -> BoolArray:
        """Return the (height, width) mask of the detected tissue."""
        return self._upsample_region(self._tissue_mask, top, left, height, width)

    def _upsample_region(
        self, mask: BoolArray, top: int, left: int, height: int, width: int
    ) -> BoolArray:
        """Upsample `mask` bilinearly, which rounds the grid's corners."""
        row, column = (max(0, int(start / self._element_size) - 1) for start in (top, left))
        row_count, column_count = (int(size / self._element_size) + 4 for size in (height, width))
        elements = mask[row : row + row_count, column : column + column_count]
        if elements.all():
            return np.ones((height, width), bool)
        step = 1 / self._element_size
        x, y = (left + 0.5) * step - 0.5 - column, (top + 0.5) * step - 0.5 - row
        upsampled = cv2.warpAffine(
            elements * np.uint8(255),
            np.array([[step, 0, x], [0, step, y]]),
            (width, height),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return np.asarray(upsampled > 127)

    def _count_elements(
        self, mask: BoolArray, row_edges: IndexArray, column_edges: IndexArray
    ) -> IndexArray:
        rows = np.array([mask[part].sum(0) for part in self._get_grid_slices(row_edges)])
        return np.array([rows[:, part].sum(1) for part in self._get_grid_slices(column_edges)]).T

    def _get_grid_slices(self, edges: IndexArray) -> list[slice]:
        return [
            slice(int(start / self._element_size), math.ceil(stop / self._element_size))
            for start, stop in pairwise(edges)
        ]
