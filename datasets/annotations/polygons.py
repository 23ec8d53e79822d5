"""Polygon annotations: their format-independent representation, and their rasterization."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely import Polygon

from pathal.common.errors import format_truncated_list
from pathal.common.types import UInt8Array
from pathal.datasets.label_map import (
    SKIPPED,
    UNANNOTATED,
    LabelEncoder,
    create_unknown_classes_error,
)
from pathal.datasets.wsi.formats import TIFF_SUFFIXES
from pathal.datasets.wsi.image_ops import UPRIGHT
from pathal.datasets.wsi.slide import Slide

MAX_COORDINATE = 1e7

ClassifiedPoint = tuple[float, float, str]  # x, y and the class name
LabelledPolygon = tuple[Polygon, int]  # a polygon in level-0 coordinates, and its label ID


@dataclass(frozen=True)
class Shape:
    """A polygon and its candidate class `names`, ordered from most to least specific."""

    polygon: Polygon
    names: tuple[str, ...]


@dataclass
class PolygonAnnotations:
    """The parsed content of a polygon annotation file.

    Attributes:
        shapes: The classified polygons.
        points: The classified points, which are answers in a campaign and are never rasterized.
        warning_counts: The number of skipped or repaired objects of each type.
        is_relative_to_bounds: Whether the origin is the corner of the scanned area, not of level 0.
        planes: The (z, t) indices that `shapes` and `points` were drawn on, if recorded.
    """

    shapes: list[Shape] = field(default_factory=list)
    points: list[ClassifiedPoint] = field(default_factory=list)
    warning_counts: Counter[str] = field(default_factory=Counter)
    is_relative_to_bounds: bool = False
    planes: set[tuple[int, int]] = field(default_factory=set)

    def record_skipped(self, object_type: str) -> None:
        """Increment the number of skipped objects of `object_type`."""
        self.warning_counts[f"skipped {object_type}"] += 1

    def add_polygons(self, polygons: Sequence[Polygon], *names: str | None) -> None:
        """Add `polygons` with the candidate class `names`, or skip them if all names are blank."""
        if class_names := tuple(name.strip() for name in names if name and name.strip()):
            self.shapes += [Shape(polygon, class_names) for polygon in polygons]
        else:
            self.record_skipped("unclassified objects")

    def add_points(self, positions: Sequence[Sequence[float]], name: str) -> None:
        """Add a point of the class `name` at each of `positions`."""
        self.points += [(float(x), float(y), name) for x, y, *_ in positions]
        self.warning_counts["classified points, which only a campaign reads"] += len(positions)

    def create_polygons(self, shell: ArrayLike, *holes: ArrayLike) -> list[Polygon]:
        """Create valid polygons from the rings `shell` and `holes`, repairing self-intersections.

        Raises:
            ValueError: If a coordinate is NaN or its magnitude is at least `MAX_COORDINATE`.
        """
        rings = [np.asarray(ring, float) for ring in (shell, *holes)]
        if not all((np.abs(ring) < MAX_COORDINATE).all() for ring in rings):
            raise ValueError(f"a coordinate is not a number below {MAX_COORDINATE:,.0f}")
        if len(rings[0]) < 3:
            self.record_skipped("points and lines")
            return []
        polygon = Polygon(rings[0][:, :2], [ring[:, :2] for ring in rings[1:] if len(ring) > 2])
        if polygon.is_valid:
            return [polygon]
        self.warning_counts["repaired self-crossing outlines"] += 1
        return extract_polygons(shapely.make_valid(polygon, method="structure"))


class PolygonLabels:
    """Labelled polygons, rasterized on demand by descending area, with erase polygons last."""

    def __init__(
        self, labelled_polygons: list[LabelledPolygon], slide: Slide, warning_counts: Counter[str]
    ) -> None:
        self.warning_counts = warning_counts
        self._bounds, self._aspect = _get_bounds_polygon(slide), slide.aspect
        polygons = np.array([polygon for polygon, _ in labelled_polygons], object)
        label_ids = np.array([label_id for _, label_id in labelled_polygons], int)
        order = np.lexsort((label_ids, -shapely.area(polygons), label_ids == UNANNOTATED))
        self._polygons, self._label_ids = polygons[order], label_ids[order]
        self._tree = shapely.STRtree(self._polygons)
        self._edges = [_get_edges(polygon) for polygon in self._polygons]

    def read_region(self, x: float, y: float, width: int, height: int, scale: float) -> UInt8Array:
        """Return label IDs of shape (height, width); the arguments match `Slide.read_region`."""
        label_ids = np.full((height, width), UNANNOTATED, np.uint8)
        self.rasterize_into(label_ids, x, y, scale)
        return label_ids

    def rasterize_into(self, canvas: UInt8Array, x: float, y: float, scale: float) -> None:
        """Write the label ID at each pixel center into `canvas`, whose origin is (`x`, `y`)."""
        height, width = canvas.shape
        scale_y = scale / self._aspect
        window = shapely.box(x, y, x + width * scale, y + height * scale_y)
        for index in np.sort(self._tree.query(window)):
            edges = (self._edges[index] - (x, y, x, y)) / (scale, scale_y, scale, scale_y)
            _fill_polygon(canvas, edges - 0.5, self._label_ids[index])

    def compute_areas(self) -> dict[int, float]:
        """Return the area of each label ID in level-0 pixels, excluding holes and overlaps."""
        areas: Counter[int] = Counter()
        for index, polygon in enumerate(self._polygons):
            later_indices = [other for other in self._tree.query(polygon) if other > index]
            visible = polygon.intersection(self._bounds)
            if later_indices:
                visible = visible.difference(shapely.union_all(self._polygons[later_indices]))
            areas[int(self._label_ids[index])] += visible.area
        return dict(areas)


def encode_polygons(
    annotations: PolygonAnnotations, encoder: LabelEncoder, slide: Slide
) -> list[LabelledPolygon]:
    """Return the polygons of `annotations` in level-0 coordinates, each with its label ID.

    Raises:
        ValueError: If a polygon has no known class name, lies entirely outside `slide`, or is on
            another plane than the one that is read.
    """
    _check_planes(annotations.planes, slide)
    shapes = annotations.shapes
    label_ids = [_encode_shape_class(shape, encoder) for shape in shapes]
    pairs = zip(shapes, label_ids, strict=True)
    if unknown := {shape.names[-1] for shape, label_id in pairs if label_id is None}:
        raise create_unknown_classes_error(unknown)
    polygons = np.array([shape.polygon for shape in shapes], object)
    if annotations.is_relative_to_bounds:
        polygons = shapely.transform(polygons, lambda points: points + slide.bounds[:2])
    if outside_count := int((~shapely.intersects(polygons, _get_bounds_polygon(slide))).sum()):
        raise ValueError(
            f"{outside_count} of {len(polygons)} regions lie outside {slide.path.name} "
            f"({slide.bounds[2]} x {slide.bounds[3]} pixels); "
            "were they drawn on another slide or level?"
        )
    is_cropped_tiff = any(slide.bounds[:2]) and slide.path.suffix.lower() in TIFF_SUFFIXES
    if shapes and annotations.is_relative_to_bounds and is_cropped_tiff:
        warning = "drawings measured from the first stored tile of a sparse TIFF (see the overlay)"
        annotations.warning_counts[warning] += 1
    if shapes and slide.orientation != UPRIGHT:
        warning = "drawings read without the image's EXIF rotation (see the overlay)"
        annotations.warning_counts[warning] += 1
    return [
        (polygon, label_id)
        for polygon, label_id in zip(polygons, label_ids, strict=True)
        if label_id is not None and label_id != SKIPPED
    ]


def extract_polygons(geometry: shapely.Geometry) -> list[Polygon]:
    """Return the non-empty polygons in `geometry`, discarding points and lines."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, Polygon) and not part.is_empty]


def _check_planes(planes: set[tuple[int, int]], slide: Slide) -> None:
    is_stack = slide.focus_plane is not None
    if len(planes) > 1 or (is_stack and planes - {(slide.focus_plane, 0)}):
        names = format_truncated_list(f"z={z} t={t}" for z, t in sorted(planes))
        expected = f"z={slide.focus_plane} t=0" if is_stack else "one plane"
        raise ValueError(
            f"its regions are on the focus planes {names}, but pathal reads only {expected} of "
            f"{slide.path.name}. Move them to that plane, or export each plane as its own image"
        )


def _encode_shape_class(shape: Shape, encoder: LabelEncoder) -> int | None:
    """Return the label ID of the first name of `shape` that `encoder` recognizes."""
    label_ids = map(encoder.encode_name, shape.names)
    return next((label_id for label_id in label_ids if label_id is not None), None)


def _get_bounds_polygon(slide: Slide) -> Polygon:
    x, y, width, height = slide.bounds
    return shapely.box(x, y, x + width, y + height)


def _get_edges(polygon: Polygon) -> NDArray[np.float64]:
    """Return the (x0, y0, x1, y1) of every edge of the shell and holes of `polygon`."""
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(polygon)]
    return np.concatenate([np.hstack([ring[:-1], ring[1:]]) for ring in rings])


def _fill_polygon(canvas: UInt8Array, edges: NDArray[np.float64], label_id: int) -> None:
    """Fill the interior of `edges` with `label_id`, using the even-odd scanline rule.

    Graphics libraries also fill the boundary pixels, which inflates small polygons.
    """
    height, width = canvas.shape
    start_rows, stop_rows = np.ceil(np.sort(edges[:, 1::2])).clip(0, height).astype(int).T
    spans = stop_rows - start_rows
    if not spans.any():
        return
    rows = np.arange(spans.sum()) + np.repeat(start_rows - (spans.cumsum() - spans), spans)
    x0, y0, x1, y1 = np.repeat(edges, spans, axis=0).T
    columns = np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)).clip(0, width).astype(int)
    top, left = rows.min(), columns.min()
    crossings = np.zeros((rows.max() - top + 1, columns.max() - left + 1), np.uint8)
    np.add.at(crossings, (rows - top, columns - left), 1)
    is_inside = (crossings.cumsum(1, np.uint8) & 1).view(bool)[:, :-1]
    canvas[top : top + is_inside.shape[0], left : left + is_inside.shape[1]][is_inside] = label_id
