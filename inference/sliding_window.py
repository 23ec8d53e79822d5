"""Sliding-window inference over a slide, in memory that is independent of the slide's size.

Adjacent windows overlap narrowly, and their logits differ in two ways. They differ locally near
the window borders, which a linear blend over the overlap removes. They also differ by a per-class
offset, because the model's receptive field is the whole tile, and blending alone would leave that
offset as a straight seam. The mean logit difference is therefore measured in the overlap and
interpolated linearly between the window centres. Logits on which the windows agree are unchanged.

A span is the region between adjacent window centres, and is the unit of stitching and storage.
"""

import io
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import IO

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pathal.common.parallel import track_progress
from pathal.common.types import BoolArray, IndexArray, UInt8Array
from pathal.datasets.label_map import BACKGROUND, UNANNOTATED
from pathal.datasets.tiling import check_corrupt_tile_count, detect_tissue
from pathal.datasets.wsi.artifacts import erase_artifacts
from pathal.datasets.wsi.slide import CorruptRegionError, Slide
from pathal.inference.prediction_mask import PredictionMask
from pathal.inference.predictor import Predictor

# The logits of one row of windows are buffered until the next row is predicted. If a row needs
# more than this, the slide is processed in vertical bands, whose shared column is predicted twice.
MAX_LOGIT_BYTES = 512 << 20
_MIN_OVERLAP = 16  # in pixels; windows below 256 pixels overlap by 1/16 of their size
_Y_DIM, _X_DIM = 1, 2  # of logits with shape (class, y, x)

GridIndex = tuple[int, int]  # (row, column) of a window or a span


class ClassMap:
    """Per-pixel class IDs, stored in `file` as compressed blocks. Unset blocks are UNANNOTATED."""

    def __init__(self, row_edges: IndexArray, column_edges: IndexArray, file: IO[bytes]) -> None:
        self.height, self.width = int(row_edges[-1]), int(column_edges[-1])
        self.pixel_counts = np.zeros(256, np.int64)  # indexed by class ID
        self._row_edges, self._column_edges, self._file = row_edges, column_edges, file
        # The (offset, length) of each block in `file`.
        self._byte_ranges = np.zeros((len(row_edges) - 1, len(column_edges) - 1, 2), np.int64)

    def write_block(self, row: int, column: int, class_ids: UInt8Array) -> None:
        compressed = zlib.compress(class_ids.tobytes(), 1)
        self._byte_ranges[row, column] = self._file.seek(0, io.SEEK_END), len(compressed)
        self._file.write(compressed)
        self.pixel_counts += count_class_pixels(class_ids)

    def read_pixels(self, rows: IndexArray, columns: IndexArray) -> UInt8Array:
        """Return the class IDs on the grid of sorted `rows` and `columns`, clamped to the map."""
        class_ids = np.full((len(rows), len(columns)), UNANNOTATED, np.uint8)
        for (row, row_slice, block_rows), (column, column_slice, block_columns) in product(
            _group_by_block(rows, self._row_edges), _group_by_block(columns, self._column_edges)
        ):
            offset, length = self._byte_ranges[row, column].tolist()
            if length:
                self._file.seek(offset)
                values = np.frombuffer(zlib.decompress(self._file.read(length)), np.uint8)
                block = values.reshape(self._row_edges[row + 1] - self._row_edges[row], -1)
                selection = block.take(block_rows, 0).take(block_columns, 1)
                class_ids[row_slice, column_slice] = selection
        return class_ids


def count_class_pixels(class_ids: UInt8Array) -> IndexArray:
    """Return the histogram of `class_ids`, with shape (256,)."""
    return np.asarray(cv2.calcHist([class_ids], [0], None, [256], [0, 256]), np.intp).ravel()


def _group_by_block(
    positions: IndexArray, edges: IndexArray
) -> Iterator[tuple[int, slice, IndexArray]]:
    """Yield (block index, slice of `positions`, offsets within the block) for each block hit."""
    positions = positions.clip(0, edges[-1] - 1)
    starts = np.searchsorted(positions, edges)
    for block in np.flatnonzero(np.diff(starts)).tolist():
        group = slice(starts[block], starts[block + 1])
        yield block, group, positions[group] - edges[block]


@dataclass(frozen=True)
class WindowAxis:
    """The layout of windows along one image axis, in pixels."""

    length: int
    window_size: int
    starts: IndexArray

    @cached_property
    def span_edges(self) -> IndexArray:
        """The window centres, preceded by 0 and followed by `length`."""
        centers = self.starts + min(self.window_size, self.length) // 2
        return np.array([0, *centers, self.length])

    @cached_property
    def window_boundaries(self) -> IndexArray:
        """The midpoints of the overlaps, which assign each pixel to one window, and both ends."""
        midpoints = (self.starts[:-1] + self.window_size + self.starts[1:]) // 2
        return np.array([0, *midpoints, self.length])

    def get_span_windows(self, span: int) -> tuple[int, int]:
        """Return the indices of the two windows over `span`; equal for the first and last span."""
        return max(span - 1, 0), min(span, len(self.starts) - 1)

    def get_span_length(self, span: int) -> int:
        return int(self.span_edges[span + 1] - self.span_edges[span])

    def get_stride(self, span: int) -> int:
        """Return the distance between the two windows that cover `span`."""
        first, second = self.get_span_windows(span)
        return int(self.starts[second] - self.starts[first])

    def get_window_slices(self, span: int) -> list[slice]:
        """Return the part of each of the two windows that lies in `span`, in window pixels."""
        begin, end = self.span_edges[span : span + 2]
        starts = [self.starts[window] for window in self.get_span_windows(span)]
        return [
            slice(max(0, begin - start), min(self.window_size, end - start)) for start in starts
        ]

    def get_assigned_slices(self, span: int) -> list[slice]:
        """Return the part of `span` that is assigned to each of its two windows, in span pixels."""
        boundary = self.window_boundaries[span] - self.span_edges[span]
        return [slice(0, boundary), slice(boundary, None)]


def create_window_axis(length: int, window_size: int) -> WindowAxis:
    """Return the fewest evenly spaced windows that cover `length` with the minimum overlap."""
    last_start = max(0, length - window_size)
    overlap = min(_MIN_OVERLAP, math.ceil(window_size / 16))
    step_count = math.ceil(last_start / (window_size - overlap))
    starts = np.linspace(0, last_start, step_count + 1).round().astype(np.intp)
    return WindowAxis(length, window_size, starts)


class SlidingWindowInferer:
    """Runs a predictor on overlapping windows over the tissue of one slide.

    Attributes:
        scale: The width of a predicted pixel in level-0 pixels.
        corrupt_windows: The windows that could not be read.
        glass_pixel_count: The number of pixels outside the tissue that are predicted as background.
    """

    def __init__(self, predictor: Predictor, slide: Slide) -> None:
        self._predictor, self._slide = predictor, slide
        tiling = predictor.tiling
        self._window_size, self.scale = tiling.tile_size, slide.get_scale(tiling.mpp)
        width, height = slide.bounds[2] / self.scale, slide.bounds[3] * slide.aspect / self.scale
        self._y_axis = create_window_axis(max(1, round(height)), tiling.tile_size)
        self._x_axis = create_window_axis(max(1, round(width)), tiling.tile_size)
        self._tissue_mask = detect_tissue(slide, tiling)
        self._mask = PredictionMask(
            self._tissue_mask, tiling.tile_size, tiling.min_tissue, predictor.erases_artifacts
        )
        self._window_edges = self._y_axis.window_boundaries, self._x_axis.window_boundaries
        self._window_mask = self._mask.select_windows(*self._window_edges)
        self._artifact_windows: set[GridIndex] = set()
        self._novel_windows: set[GridIndex] = set()
        self.corrupt_windows: set[GridIndex] = set()
        self.glass_pixel_count = 0

    def predict_class_map(self, file: IO[bytes]) -> ClassMap:
        """Predict the slide into a class map that stores its blocks in `file`."""
        class_map = ClassMap(self._y_axis.span_edges, self._x_axis.span_edges, file)
        bands = {band: self._list_band_windows(band) for band in self._list_bands()}
        windows = [window for band_windows in bands.values() for window in band_windows]
        tiles, on_novel_tiles = self._read_windows(windows), self._novel_windows.update
        with closing(self._predictor.predict_logits(tiles, on_novel_tiles)) as predictions:
            label = f"Predicting {self._slide.path.name}"
            remaining = iter(track_progress(predictions, label, len(windows)))
            for band, band_windows in bands.items():
                self._stitch_band(band, islice(remaining, len(band_windows)), class_map)
            next(remaining, None)  # completes the progress bar
        return class_map

    def compute_novel_fraction(self) -> float | None:
        """Return the out-of-distribution fraction of the tissue, or None if it is undefined."""
        areas = self._mask.count_tissue_elements(*self._window_edges) * self._window_mask
        if not (self._predictor.novelty and areas.any()):
            return None
        novel_area = sum(areas[window] for window in self._novel_windows - self.corrupt_windows)
        return float(novel_area / areas.sum())

    def _list_bands(self) -> list[range]:
        """Return the range of span columns of each vertical band."""
        window_bytes = 4 * len(self._predictor.classes) * self._window_size**2
        width, span_count = max(2, MAX_LOGIT_BYTES // window_bytes), len(self._x_axis.starts) + 1
        starts = range(0, span_count, width)
        return [range(start, min(start + width, span_count)) for start in starts]

    def _list_band_windows(self, band: range) -> list[GridIndex]:
        first_column = max(0, band.start - 1)
        indices = np.argwhere(self._window_mask[:, first_column : band.stop]).tolist()
        return [(row, first_column + column) for row, column in indices]

    def _read_windows(self, windows: list[GridIndex]) -> Iterator[tuple[GridIndex, UInt8Array]]:
        slide, size = self._slide, self._window_size
        for row, column in windows:
            top, left = self._y_axis.starts[row], self._x_axis.starts[column]
            try:
                pixels, is_artifact = self._read_region(top, left, size, size)
                if is_artifact.any():
                    self._artifact_windows.add((row, column))
            except CorruptRegionError as error:
                self.corrupt_windows.add((row, column))
                check_corrupt_tile_count(slide, len(self.corrupt_windows), len(windows), error)
                pixels = np.zeros((size, size, 3), np.uint8)  # preserves the band's window count
            yield (row, column), pixels

    def _read_region(
        self, top: int, left: int, height: int, width: int
    ) -> tuple[UInt8Array, BoolArray]:
        """Return the pixels that the model receives, and the mask of the erased artifacts."""
        slide, scale = self._slide, self.scale
        x, y = slide.bounds[0] + left * scale, slide.bounds[1] + top * scale / slide.aspect
        pixels = slide.read_region(x, y, width, height, scale)
        if not self._predictor.erases_artifacts:
            return pixels, np.zeros((height, width), bool)
        valid_shape = self._y_axis.length - top, self._x_axis.length - left
        return erase_artifacts(pixels, self._tissue_mask, scale, (top, left), valid_shape)

    def _stitch_band(
        self, band: range, predictions: Iterator[tuple[GridIndex, Tensor]], class_map: ClassMap
    ) -> None:
        """Write the spans of `band` to `class_map`, from `predictions` in row-major order."""
        buffer: dict[GridIndex, Tensor] = {}
        lookahead = next(predictions, None)
        for row, column in product(range(len(self._y_axis.starts) + 1), band):
            windows = list(
                product(self._y_axis.get_span_windows(row), self._x_axis.get_span_windows(column))
            )
            while lookahead and lookahead[0] <= windows[-1]:
                if lookahead[0] not in self.corrupt_windows:
                    buffer[lookahead[0]] = self._upsample_logits(lookahead[1])
                lookahead = next(predictions, None)
            if any(window in buffer for window in windows):
                has_artifacts = not self._artifact_windows.isdisjoint(windows)
                self._write_span(class_map, (row, column), buffer, has_artifacts)
            buffer.pop((row - 1, column - 1), None)  # no later span overlaps this window
            if column == band[-1]:
                buffer.pop((row - 1, column), None)

    def _upsample_logits(self, logits: Tensor) -> Tensor:
        size = self._window_size
        if logits.shape[-1] == size:
            return logits.contiguous()
        return functional.interpolate(logits[None].contiguous(), size, mode="bilinear")[0]

    def _write_span(
        self,
        class_map: ClassMap,
        span: GridIndex,
        logits: Mapping[GridIndex, Tensor],
        has_artifacts: bool,
    ) -> None:
        row, column = span
        if self._y_axis.get_span_length(row) > 0 and self._x_axis.get_span_length(column) > 0:
            class_ids = stitch_span(logits, span, self._y_axis, self._x_axis)
            top, left = self._y_axis.span_edges[row], self._x_axis.span_edges[column]
            region = top, left, *class_ids.shape
            class_ids[~self._mask.read_region(*region)] = UNANNOTATED
            if has_artifacts:
                with suppress(CorruptRegionError):  # `_read_windows` has counted it
                    class_ids[self._read_region(*region)[1]] = UNANNOTATED
            is_glass = (class_ids == BACKGROUND) & ~self._mask.read_tissue_region(*region)
            self.glass_pixel_count += int(np.count_nonzero(is_glass))
            class_map.write_block(row, column, class_ids)


def stitch_span(
    logits: Mapping[GridIndex, Tensor], span: GridIndex, y_axis: WindowAxis, x_axis: WindowAxis
) -> UInt8Array:
    """Return the class IDs of `span` from its four windows, of which `logits` has at least one."""
    row, column = span
    height, width = y_axis.get_span_length(row), x_axis.get_span_length(column)
    windows = [
        [logits.get((y_index, x_index)) for x_index in x_axis.get_span_windows(column)]
        for y_index in y_axis.get_span_windows(row)
    ]
    template = next(window for pair in windows for window in pair if window is not None)
    # Blending with the zeros of a missing window scales the logits and preserves their argmax.
    zeros = template.new_zeros(1).expand_as(template)

    halves = []
    left_columns, right_columns = x_axis.get_window_slices(column)
    for (left, right), rows in zip(windows, y_axis.get_window_slices(row), strict=True):
        offset = _compute_logit_offset(left, right, x_axis.get_stride(column), _X_DIM, template)
        first = (zeros if left is None else left)[:, rows, left_columns]
        second = (zeros if right is None else right)[:, rows, right_columns]
        halves.append(_blend_logits(first, second, offset, width, _X_DIM))
    left_offset, right_offset = (
        _compute_logit_offset(upper, lower, y_axis.get_stride(row), _Y_DIM, template)
        for upper, lower in zip(*windows, strict=True)
    )
    offset = torch.lerp(left_offset, right_offset, _create_ramp(width, _X_DIM, template.device))
    blended = _blend_logits(halves[0], halves[1], offset, height, _Y_DIM)
    class_ids = blended.max(0).indices.to(torch.uint8).cpu().numpy()

    for pair, rows in zip(windows, y_axis.get_assigned_slices(row), strict=True):
        for window, columns in zip(pair, x_axis.get_assigned_slices(column), strict=True):
            if window is None:
                class_ids[rows, columns] = UNANNOTATED
    return class_ids


def _compute_logit_offset(
    first: Tensor | None, second: Tensor | None, stride: int, dim: int, template: Tensor
) -> Tensor:
    """Return the mean of `second - first` over their overlap, with shape (class, 1, 1)."""
    if first is None or second is None or first is second:
        return template.new_zeros(len(template), 1, 1)
    overlap = first.shape[dim] - stride
    difference = second.narrow(dim, 0, overlap) - first.narrow(dim, stride, overlap)
    return difference.mean((1, 2), keepdim=True)


def _blend_logits(first: Tensor, second: Tensor, offset: Tensor, length: int, dim: int) -> Tensor:
    """Blend `first` and `second`, aligned to the start and the end of `length` pixels on `dim`."""
    begin, end = length - second.shape[dim], first.shape[dim]  # of the overlap
    shape = [length if index == dim else size for index, size in enumerate(first.shape)]
    blended = first.new_empty(shape)
    correction = offset * _create_ramp(length, dim, first.device)
    torch.add(first, correction.narrow(dim, 0, end), out=blended.narrow(dim, 0, end))
    overlap = blended.narrow(dim, begin, end - begin)
    first_overlap = overlap.clone()
    second_correction = (correction - offset).narrow(dim, begin, length - begin)
    torch.add(second, second_correction, out=blended.narrow(dim, begin, length - begin))
    overlap.lerp_(first_overlap, 1 - _create_ramp(end - begin, dim, first.device))
    return blended


def _create_ramp(length: int, dim: int, device: torch.device) -> Tensor:
    """Return `length` weights that increase linearly from 0 to 1 and broadcast along `dim`."""
    weights = (torch.arange(length, device=device) + 0.5) / length
    return weights[:, None] if dim == _Y_DIM else weights
