"""Conversion of a class map to polygons, traced block by block and merged across blocks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import contourpy
import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from pathal.common.parallel import get_cpu_count, map_with_prefetch, track_progress
from pathal.common.types import BoolArray, FloatArray, IndexArray, UInt8Array
from pathal.datasets.label_map import BACKGROUND, UNANNOTATED
from pathal.inference.sliding_window import ClassMap, count_class_pixels

BLOCK_SIZE = 1024
MAX_VERTEX_COUNT = 5000  # per polygon, holes included; a larger polygon is split
MIN_AREA = 16  # of a polygon or a hole, in pixels
_SIMPLIFY_TOLERANCE = 0.5  # in pixels
_MAX_THREAD_COUNT = 4

PolygonArray = NDArray[Any]
_NO_POLYGONS: PolygonArray = np.empty(0, object)


class _Block(NamedTuple):
    class_ids: UInt8Array
    xs: FloatArray  # coordinates of the pixel centres
    ys: FloatArray


def polygonize_class_map(
    class_map: ClassMap, progress_label: str
) -> Iterator[tuple[int, PolygonArray]]:
    """Yield (class ID, polygons in map pixels) in chunks, for every class except background."""
    # Polygons that may continue in a block that has not been traced yet.
    incomplete: dict[int, PolygonArray] = defaultdict(lambda: _NO_POLYGONS)
    blocks = _iter_blocks(class_map, progress_label)
    thread_count = min(get_cpu_count(), _MAX_THREAD_COUNT)
    for (_, xs, ys), polygons_by_class in map_with_prefetch(
        _polygonize_block, blocks, thread_count
    ):
        for class_id, polygons in polygons_by_class.items():
            incomplete[class_id] = _merge_polygons(incomplete[class_id], polygons, xs, ys)
        for class_id, polygons in incomplete.items():
            *_, right, bottom = shapely.bounds(polygons).T
            may_continue = (bottom >= ys[-1]) | ((right >= xs[-1]) & (bottom >= ys[0]))
            may_continue &= shapely.get_num_coordinates(polygons) <= MAX_VERTEX_COUNT
            incomplete[class_id] = polygons[may_continue]
            yield class_id, _finalize_polygons(polygons[~may_continue])
    for class_id, polygons in incomplete.items():
        yield class_id, _finalize_polygons(polygons)


def _iter_blocks(class_map: ClassMap, progress_label: str) -> Iterator[_Block]:
    """Yield the non-empty blocks, overlapping by one pixel so that their contours meet exactly."""
    height, width = class_map.height, class_map.width
    origins = list(product(range(-1, height, BLOCK_SIZE), range(-1, width, BLOCK_SIZE)))
    for top, left in track_progress(origins, progress_label, transient=True):
        rows = np.arange(top, min(top + BLOCK_SIZE, height) + 1)
        columns = np.arange(left, min(left + BLOCK_SIZE, width) + 1)
        class_ids = class_map.read_pixels(rows, columns)
        if class_ids.min() != UNANNOTATED:
            yield _Block(class_ids, (columns + 0.5).clip(0, width), (rows + 0.5).clip(0, height))


def _polygonize_block(block: _Block) -> tuple[_Block, dict[int, PolygonArray]]:
    return block, {
        class_id: polygonize_mask((block.class_ids == class_id).view(np.uint8), block.xs, block.ys)
        for class_id in np.flatnonzero(count_class_pixels(block.class_ids)).tolist()
        if class_id not in (BACKGROUND, UNANNOTATED)
    }


def _merge_polygons(
    previous: PolygonArray, current: PolygonArray, xs: FloatArray, ys: FloatArray
) -> PolygonArray:
    """Merge `previous` with the `current` polygons that touch their block's left or top border."""
    left, top, right, bottom = shapely.bounds(previous).T
    is_adjacent = (right >= xs[0]) & (left <= xs[-1]) & (bottom >= ys[0]) & (top <= ys[-1])
    if not is_adjacent.any():
        return np.concatenate([previous, current])
    left, top, *_ = shapely.bounds(current).T
    on_border = (left == xs[0]) | (top == ys[0])
    merged = shapely.get_parts(shapely.union_all([*previous[is_adjacent], *current[on_border]]))
    return np.concatenate([previous[~is_adjacent], merged, current[~on_border]])


def _finalize_polygons(polygons: PolygonArray) -> PolygonArray:
    """Drop polygons and holes below `MIN_AREA`, and split polygons above `MAX_VERTEX_COUNT`.

    The area of a ring that spans two blocks is known only after merging.
    """
    polygons = polygons[shapely.area(polygons) >= MIN_AREA]
    if not len(polygons):
        return _NO_POLYGONS
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    keep_mask = shapely.area(shapely.polygons(rings)) >= MIN_AREA
    polygons = np.asarray(shapely.polygons(rings[keep_mask], indices=polygon_indices[keep_mask]))
    is_large = shapely.get_num_coordinates(polygons) > MAX_VERTEX_COUNT
    parts = [part for polygon in polygons[is_large] for part in _split_geometry(polygon)]
    return np.concatenate([polygons[~is_large], np.array(parts, object)])


def _split_geometry(geometry: shapely.Geometry) -> Iterator[shapely.Polygon]:
    """Bisect `geometry` recursively until no part has more than `MAX_VERTEX_COUNT` vertices."""
    for part in shapely.get_parts(geometry):
        if not isinstance(part, shapely.Polygon) or part.is_empty:
            continue
        if shapely.get_num_coordinates(part) <= MAX_VERTEX_COUNT:
            yield part
            continue
        left, top, right, bottom = part.bounds
        x, y = round((left + right) / 2), round((top + bottom) / 2)
        halves = [(left, top, x, bottom), (x, top, right, bottom)]
        if bottom - top > right - left:
            halves = [(left, top, right, y), (left, y, right, bottom)]
        for half in halves:
            yield from _split_geometry(part.intersection(shapely.box(*half)))


def polygonize_mask(mask: UInt8Array, xs: FloatArray, ys: FloatArray) -> PolygonArray:
    """Trace the binary `mask`, whose pixel centres are `xs` and `ys`, into simplified polygons.

    Vertices where a contour meets the border of `mask` are preserved exactly.
    """
    points, ring_offsets, polygon_offsets = _trace_contours(mask, xs, ys)
    ring_starts, ring_sizes = ring_offsets[:-1], np.diff(ring_offsets)
    x, y = points.T
    on_borders = np.column_stack([x == xs[0], x == xs[-1], y == ys[0], y == ys[-1]])
    ring_mask = _compute_ring_areas(points, ring_starts) >= MIN_AREA
    # A small ring on the border may be part of a larger ring in the adjacent block.
    ring_mask |= np.logical_or.reduceat(on_borders.any(1), ring_starts)
    if not ring_mask.any():
        return _NO_POLYGONS
    point_mask = ring_mask.repeat(ring_sizes)
    points, on_borders = points[point_mask], on_borders[point_mask]
    ring_indices = np.arange(ring_mask.sum()).repeat(ring_sizes[ring_mask])
    vertex_mask = _select_vertices(points, ring_indices, on_borders)
    rings: Any = shapely.linearrings(points[vertex_mask], indices=ring_indices[vertex_mask])
    polygon_indices = np.arange(len(polygon_offsets) - 1).repeat(np.diff(polygon_offsets))
    polygon_indices = np.unique(polygon_indices[ring_mask], return_inverse=True)[1]
    return repair_polygons(np.asarray(shapely.polygons(rings, indices=polygon_indices)))


def repair_polygons(polygons: PolygonArray) -> PolygonArray:
    """Remove the self-intersections that moving or dropping a vertex can introduce."""
    is_valid = shapely.is_valid(polygons)
    repaired = shapely.make_valid(polygons[~is_valid], method="structure", keep_collapsed=False)
    parts = shapely.get_parts(repaired)
    return np.concatenate([polygons[is_valid], parts[~shapely.is_empty(parts)]])


def _trace_contours(
    mask: UInt8Array, xs: FloatArray, ys: FloatArray
) -> tuple[FloatArray, IndexArray, IndexArray]:
    """Return the points, ring offsets and polygon offsets of the 0.5 contour of `mask`.

    OpenCV's contours are not used, because they pass through pixel centres and shrink the region.
    """
    x, y, width, height = cv2.boundingRect(mask)
    rows, columns = slice(max(0, y - 1), y + height + 1), slice(max(0, x - 1), x + width + 1)
    generator = contourpy.contour_generator(
        xs[columns], ys[rows], mask[rows, columns], fill_type="ChunkCombinedOffsetOffset"
    )
    contours: Any = generator.filled(0.5, 2)
    points, ring_offsets, polygon_offsets = (chunks[0] for chunks in contours)
    return points, ring_offsets.astype(np.intp), polygon_offsets.astype(np.intp)


def _compute_ring_areas(points: FloatArray, ring_starts: IndexArray) -> FloatArray:
    """Return the shoelace area of each closed ring that starts at `ring_starts` in `points`."""
    x, y = points.T
    cross_products = np.append(x[:-1] * y[1:] - x[1:] * y[:-1], 0)
    cross_products[ring_starts - 1] = 0  # these terms span two rings
    return np.asarray(np.abs(np.add.reduceat(cross_products, ring_starts)) / 2)


def _select_vertices(
    points: FloatArray, ring_indices: IndexArray, on_borders: BoolArray
) -> BoolArray:
    """Mark the `points` that Douglas-Peucker retains or where a ring enters or leaves a border."""
    is_within_run = np.roll(on_borders, 1, 0) & np.roll(on_borders, -1, 0)
    vertex_mask = np.asarray((on_borders & ~is_within_run).any(1))
    # The z coordinate carries each point's index through the simplification.
    indexed_points = np.column_stack([points, np.arange(len(points))])
    lines: Any = shapely.linestrings(indexed_points, indices=ring_indices)
    simplified = shapely.simplify(lines, _SIMPLIFY_TOLERANCE, preserve_topology=False)
    vertex_mask[shapely.get_coordinates(simplified, include_z=True)[:, 2].astype(np.intp)] = True
    is_degenerate = shapely.get_num_coordinates(simplified) < 4
    return np.asarray(vertex_mask | is_degenerate[ring_indices])
