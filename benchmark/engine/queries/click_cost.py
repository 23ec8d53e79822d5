"""Computes an optimistic estimate of the click count for annotating a mask with polygons."""

import numpy as np
import shapely

from pathal.common.array_cache import get_or_compute_rows
from pathal.common.hashing import hash_values
from pathal.common.types import FloatArray, IndexArray, UInt8Array
from pathal.datasets.label_map import MAX_CLASSES
from pathal.datasets.tile_store import TileStore

# metric -> the maximum distance, in tile pixels, between a simplified border and the true border
CLICK_TOLERANCES = {"clicks": 4, "clicks_2px": 2, "clicks_8px": 8}
_CACHE_VERSION = 1  # increment it when the count of any mask changes
_MIN_BORDER_LENGTH = 16  # pixels; annotators do not draw shorter borders
_MIN_RING_VERTICES = 3


def count_polygon_clicks(label_ids: UInt8Array) -> list[int]:
    """Count the vertices of a tile's Douglas-Peucker simplified borders, for each tolerance.

    A border between two classes counts once, and so does a junction of three. The tile's edge is
    not a border, and a line has no vertex where it ends on that edge.
    """
    # Glass, unannotated tissue and ignored areas form one region, as nobody drew their borders.
    borders = _extract_borders(np.minimum(label_ids, MAX_CLASSES))
    borders = borders[shapely.length(borders) >= _MIN_BORDER_LENGTH]
    is_ring, (height, width) = shapely.is_closed(borders), label_ids.shape
    counts = []
    for tolerance in CLICK_TOLERANCES.values():
        lines = shapely.simplify(borders, tolerance, preserve_topology=False)
        ring_vertices = np.maximum(shapely.get_num_points(lines[is_ring]) - 1, _MIN_RING_VERTICES)
        x, y = np.unique(shapely.get_coordinates(lines[~is_ring]), axis=0).T
        is_interior = (x > 0) & (x < width) & (y > 0) & (y < height)
        counts.append(int(ring_vertices.sum() + is_interior.sum()))
    return counts


def count_clicks_per_tile(store: TileStore) -> FloatArray:
    """Return the cached click counts of all tiles of `store`, shape (tiles, tolerances)."""
    table = store.tiles
    has_borders = (store.counts.max(1) < store.tile_size**2) & table.annotated.to_numpy(bool)

    def count_clicks(tiles: IndexArray) -> dict[str, FloatArray]:
        counts = np.zeros((len(tiles), len(CLICK_TOLERANCES)), np.float32)
        for row, tile in enumerate(tiles):
            if has_borders[tile]:
                height, width = table.height.iloc[tile], table.width.iloc[tile]
                counts[row] = count_polygon_clicks(store.read_label_ids(tile)[:height, :width])
        return {"clicks": counts}

    masks = table[["label_hash", "annotated", "width", "height"]].itertuples(index=False)
    key, row_keys = hash_values("clicks", _CACHE_VERSION), [hash_values(*mask) for mask in masks]
    arrays = get_or_compute_rows(key, row_keys, 64, count_clicks, "Counting clicks")
    return np.asarray(arrays["clicks"].take(np.arange(len(table))))


def _extract_borders(regions: UInt8Array) -> np.ndarray:
    """Return the boundary lines between different values of `regions`, split at junctions."""
    rows, columns = np.nonzero(regions[:, 1:] != regions[:, :-1])
    vertical = np.column_stack([columns + 1, rows, columns + 1, rows + 1])
    rows, columns = np.nonzero(regions[1:] != regions[:-1])
    horizontal = np.column_stack([columns, rows + 1, columns + 1, rows + 1])
    segments = np.asarray(shapely.linestrings(np.vstack([vertical, horizontal]).reshape(-1, 2, 2)))
    return shapely.get_parts(shapely.line_merge(shapely.multilinestrings(segments)))
