"""Conversion between level-0 slide coordinates and the tile store's tile and pixel indices."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from pathal.benchmark.learners.labels import Points
from pathal.campaign.state import Location
from pathal.common.types import IndexArray

INVALID_INDEX = -1


class SlidePoint(Protocol):
    """A position on a slide, in level-0 pixels."""

    @property
    def slide(self) -> str: ...
    @property
    def x(self) -> float: ...
    @property
    def y(self) -> float: ...
    @property
    def image_hash(self) -> str: ...


class TileWindow(NamedTuple):
    """A rectangular region of `tile`, given by the pixel slices `rows` and `columns`."""

    tile: int
    rows: slice
    columns: slice


class CoordinateMapper:
    """Converts between level-0 locations and tile indices or flat pixel indices.

    `Points.to_flat_indices` defines the flat indices. A patch has the index of its first pixel.
    A location is on no tile if `is_current_image(slide, image_hash)` is false.
    """

    def __init__(
        self, tiles: pd.DataFrame, tile_size: int, is_current_image: Callable[[str, str], bool]
    ) -> None:
        self._tiles, self.tile_size, self._is_current_image = tiles, tile_size, is_current_image
        self._x, self._y, self._extent, aspect = (
            tiles[column].to_numpy(float) for column in ("x", "y", "extent", "aspect")
        )
        self._widths, self._heights = tiles.width.to_numpy(), tiles.height.to_numpy()
        self._scale_x = self._extent / tile_size  # level-0 pixels per tile pixel
        self._scale_y = self._scale_x / aspect

    def get_point_locations(self, flat_indices: Sequence[int]) -> list[Location]:
        """Return the level-0 location of the centre of each pixel in `flat_indices`."""
        points = Points.from_flat_indices(np.array(flat_indices, np.intp), self.tile_size)
        tiles, rows = points.tiles, self._tiles.iloc[points.tiles]
        xs = self._x[tiles] + (points.columns + 0.5) * self._scale_x[tiles]
        ys = self._y[tiles] + (points.rows + 0.5) * self._scale_y[tiles]
        return [
            Location(patient=patient, slide=slide, x=int(x), y=int(y))
            for patient, slide, x, y in zip(rows.patient, rows.slide, xs, ys, strict=True)
        ]

    def get_tile_locations(self, tile_indices: Sequence[int] | IndexArray) -> list[Location]:
        """Return the square ROI of each tile in `tile_indices`."""
        columns = ["patient", "slide", "x", "y", "extent", "outlined"]
        rows = self._tiles.iloc[list(tile_indices)][columns].itertuples(index=False)
        return [
            Location(
                patient=patient, slide=slide, x=round(x), y=round(y), side=round(size), outlined=n
            )
            for patient, slide, x, y, size, n in rows
        ]

    def find_point_indices(self, points: Sequence[SlidePoint]) -> IndexArray:
        """Return the flat index of each of `points`, or INVALID_INDEX if it is on no tile."""
        flat_indices = np.full(len(points), INVALID_INDEX)
        for index, point in enumerate(points):
            tiles = self._get_slide_tiles(point)
            columns = np.floor((int(point.x) + 0.5 - self._x[tiles]) / self._scale_x[tiles])
            rows = np.floor((int(point.y) + 0.5 - self._y[tiles]) / self._scale_y[tiles])
            is_inside = (columns >= 0) & (columns < self._widths[tiles])
            is_inside &= (rows >= 0) & (rows < self._heights[tiles])
            if is_inside.any() and min(point.x, point.y) >= 0:
                matches = Points(tiles, rows.astype(np.intp), columns.astype(np.intp))[is_inside]
                flat_indices[index] = matches.to_flat_indices(self.tile_size)[0]
        return flat_indices

    def find_tile_indices(self, rois: Sequence[Location]) -> IndexArray:
        """Return the tile index of each of `rois`, or INVALID_INDEX if the tiling has changed."""
        tile_indices = np.full(len(rois), INVALID_INDEX)
        for index, roi in enumerate(rois):
            tiles = self._get_slide_tiles(roi)
            is_match = (self._x[tiles].round() == roi.x) & (self._y[tiles].round() == roi.y)
            is_match &= self._extent[tiles].round() == roi.side
            if is_match.any():
                tile_indices[index] = tiles[is_match][0]
        return tile_indices

    def find_roi_windows(self, roi: Location) -> list[TileWindow]:
        """Return the part of each tile that `roi` covers, even if the tiling has changed."""
        if (tile := self.find_tile_indices([roi])[0]) != INVALID_INDEX:
            return [TileWindow(tile, slice(0, self._heights[tile]), slice(0, self._widths[tile]))]
        tiles = self._get_slide_tiles(roi)
        size = roi.side / self._scale_x[tiles]
        left = (roi.x - self._x[tiles]) / self._scale_x[tiles]
        top = (roi.y - self._y[tiles]) / self._scale_y[tiles]
        columns = np.round([left, left + size]).clip(0, self._widths[tiles]).astype(int)
        rows = np.round([top, top + size]).clip(0, self._heights[tiles]).astype(int)
        return [
            TileWindow(tiles[index], slice(*rows[:, index]), slice(*columns[:, index]))
            for index in np.flatnonzero((rows[0] < rows[1]) & (columns[0] < columns[1]))
        ]

    def find_overlapping_tiles(self, rois: Sequence[Location]) -> IndexArray:
        """Return the indices of the tiles that any of `rois` overlaps."""
        return np.array([w.tile for roi in rois for w in self.find_roi_windows(roi)], np.intp)

    def _get_slide_tiles(self, point: SlidePoint) -> IndexArray:
        is_current = self._is_current_image(point.slide, point.image_hash)
        return np.asarray(self._tiles_by_slide.get(point.slide, ()) if is_current else (), np.intp)

    @cached_property
    def _tiles_by_slide(self) -> dict[Any, Any]:
        return self._tiles.groupby("slide").indices
