"""Locates bare glass pixels, which are never candidates and are labelled as background."""

import numpy as np

from pathal.benchmark.learners.labels import PixelLabels, Points
from pathal.common.types import IndexArray
from pathal.datasets.label_map import BACKGROUND
from pathal.datasets.tile_store import TileStore
from pathal.datasets.tiling import get_element_edges


class PixelSubset:
    """Enumerates the unpadded pixels of `tiles` that are bare glass, or those that are not.

    Attributes:
        areas: The number of such pixels in each of `tiles`.
    """

    def __init__(self, store: TileStore, tiles: IndexArray, is_glass: bool) -> None:
        self._tiles, self._edges = tiles, get_element_edges(store.tile_size)
        self._is_member = store.bare_glass[tiles] == is_glass
        self._heights, self._widths = (
            np.diff(np.minimum(self._edges, store.tiles[name].to_numpy(np.intp)[tiles, None]))
            for name in ("height", "width")
        )
        self._row_lengths = np.einsum("trc,tc->tr", self._is_member, self._widths)
        self.areas: IndexArray = (self._row_lengths * self._heights).sum(1)

    def get_flat_points(self, offsets: IndexArray) -> Points:
        """Return the pixels at `offsets` of the subset in all `tiles`, concatenated."""
        ends = self.areas.cumsum()
        indices = np.searchsorted(ends, offsets, side="right")
        return self.get_points(indices, offsets - (ends - self.areas)[indices])

    def get_points(self, indices: IndexArray, offsets: IndexArray) -> Points:
        """Return the pixels at the row-major `offsets` of the subset in `tiles[indices]`."""
        row_lengths = self._row_lengths[indices]
        grid_rows, offsets = _locate_offsets(row_lengths * self._heights[indices], offsets)
        rows, offsets = np.divmod(offsets, row_lengths[np.arange(len(indices)), grid_rows])
        widths = self._widths[indices] * self._is_member[indices, grid_rows]
        grid_columns, columns = _locate_offsets(widths, offsets)
        edges = self._edges
        return Points(self._tiles[indices], edges[grid_rows] + rows, edges[grid_columns] + columns)


def add_glass_points(labels: PixelLabels, store: TileStore) -> PixelLabels:
    """Add background points on the bare glass of each tile that has labelled points.

    A tile gets its point count times its glass fraction, rounded up, so no other tile needs
    features. A tile with a mask, or with a labelled point on its bare glass, gets none.
    """
    points = labels.points
    elements = (
        np.searchsorted(get_element_edges(labels.tile_size), [points.rows, points.columns], "right")
        - 1
    )
    is_on_glass = store.bare_glass[points.tiles, *elements]
    skipped_tiles = np.union1d(points.tiles[is_on_glass], labels.tiles[labels.has_mask])
    tiles, counts = np.unique(
        points.tiles[~np.isin(points.tiles, skipped_tiles)], return_counts=True
    )
    glass = PixelSubset(store, tiles, is_glass=True)
    counts = np.ceil(counts * glass.areas / labels.tile_size**2).astype(np.intp)
    indices = np.arange(len(tiles)).repeat(counts)
    ranks = np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
    added = glass.get_points(
        indices, (2 * ranks + 1) * glass.areas[indices] // (2 * counts[indices])
    )
    flat_indices = np.concatenate([p.to_flat_indices(labels.tile_size) for p in (points, added)])
    classes = np.concatenate([labels.point_classes, np.full(len(added), BACKGROUND)])
    return labels.replace_points(Points.from_flat_indices(flat_indices, labels.tile_size), classes)


def _locate_offsets(lengths: IndexArray, offsets: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the segment index and the offset within it, for each of `offsets`.

    Each row of `lengths` holds the segment lengths for one offset.
    """
    is_before = lengths.cumsum(1) <= offsets[:, None]
    return is_before.sum(1), offsets - (lengths * is_before).sum(1)
