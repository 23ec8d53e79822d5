"""Parsing QuPath's GeoJSON, and formatting suggested regions in it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import shapely

from pathal.datasets.annotations.polygons import PolygonAnnotations
from pathal.datasets.annotations.unsupported_formats import create_json_format_error

SUGGESTION = "pathal suggestion"  # marks the regions that pathal exported
_MAX_CONTAINER_COUNT = 20_000_000  # each JSON array or object takes 100 to 200 bytes when parsed
_NON_POLYGON_TYPES = ("Point", "MultiPoint", "LineString", "MultiLineString")


def parse_geojson(content: bytes) -> PolygonAnnotations:
    """Parse the classified polygons and points in `content`.

    Detections and unclassified suggested regions are skipped.
    """
    if content.count(b"[") + content.count(b"{") > _MAX_CONTAINER_COUNT:
        raise ValueError(
            f"has more than the limit of {_MAX_CONTAINER_COUNT:,} vertices and objects; export "
            "only the annotations, without cells and detections"
        )
    annotations = PolygonAnnotations(is_relative_to_bounds=True)
    for feature in _iter_features(json.loads(content)):
        properties = feature.get("properties") or {}
        # QuPath releases before 0.4 store the object type as the id.
        object_type = str(
            properties.get("objectType") or properties.get("object_type") or feature.get("id")
        ).lower()
        class_name = _parse_class_name(properties.get("classification"))
        markers = str([properties.get(key) for key in ("classification", "name", "metadata")])
        if "root" in object_type or feature["geometry"] is None:
            continue
        label_count = len(annotations.shapes) + len(annotations.points)
        if SUGGESTION in markers and not class_name:
            annotations.record_skipped("regions that pathal suggested")
        elif any(word in object_type for word in ("cell", "detection", "tile", "tma")):
            annotations.record_skipped("cells and detections")
        elif class_name and feature["geometry"]["type"] == "Point":
            annotations.add_points([feature["geometry"]["coordinates"]], class_name)
        elif class_name and feature["geometry"]["type"] == "MultiPoint":
            annotations.add_points(feature["geometry"]["coordinates"], class_name)
        elif polygons := _parse_geometry(feature["geometry"], annotations):
            annotations.add_polygons(polygons, class_name)
        if len(annotations.shapes) + len(annotations.points) > label_count:
            plane = feature["geometry"].get("plane") or {}  # QuPath omits z = 0, t = 0
            annotations.planes.add((int(plane.get("z", 0)), int(plane.get("t", 0))))
    return annotations


def format_suggestion_geojson(
    squares: Iterable[Sequence[float]],
    bounds: tuple[int, int, int, int],
    aspect: float = 1,
    focus_plane: int | None = None,
) -> str:
    """Format suggested regions as locked QuPath annotations.

    A region is read back as a label only after an annotator has assigned it a class.

    Args:
        squares: The level-0 (x, y, width) of each region, in rank order.
        bounds: The slide's scanned (x, y, width, height), to which the regions are clipped.
        aspect: The slide's pixel aspect ratio.
        focus_plane: The z index of the regions, if the slide is a z-stack.
    """
    left, top, width, height = bounds
    relative_squares = [(x - left, y - top, size) for x, y, size in squares]
    boxes = [
        shapely.box(x, y, min(x + size, width), min(y + size / aspect, height))
        for x, y, size in relative_squares
    ]
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(box) | format_plane(focus_plane),
            "properties": {
                "objectType": "annotation",
                "name": f"{SUGGESTION} {rank}",
                "classification": {"name": SUGGESTION, "color": [0, 158, 115]},
                "metadata": {"source": SUGGESTION},
                "isLocked": True,
            },
        }
        for rank, box in enumerate(boxes, 1)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def format_plane(focus_plane: int | None) -> dict[str, Any]:
    """Return the member of a GeoJSON geometry that makes QuPath show it on `focus_plane`."""
    return {"plane": {"c": -1, "z": focus_plane, "t": 0}} if focus_plane else {}


def _iter_features(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the features in `node` (a list, a collection or one feature), depth first."""
    if isinstance(node, list):
        for child in node:
            yield from _iter_features(child)
    elif "features" in node:
        yield from _iter_features(node["features"])
    elif "geometry" in node or node.get("type") == "Feature":
        yield {"geometry": None} | node
        yield from _iter_features((node.get("properties") or {}).get("childObjects", []))
    elif "coordinates" in node and "type" in node:  # a geometry without a feature has no class
        yield {"geometry": node}
    else:
        raise create_json_format_error(node)


def _parse_geometry(
    geometry: dict[str, Any], annotations: PolygonAnnotations
) -> list[shapely.Polygon]:
    geometry_type = geometry["type"]
    if geometry_type in _NON_POLYGON_TYPES:
        annotations.record_skipped("points and lines")
        return []
    if geometry_type == "Polygon":
        return annotations.create_polygons(*geometry["coordinates"])
    if geometry_type == "MultiPolygon":
        parts = [annotations.create_polygons(*rings) for rings in geometry["coordinates"]]
    elif geometry_type == "GeometryCollection":
        parts = [_parse_geometry(part, annotations) for part in geometry["geometries"]]
    else:
        raise ValueError(f"cannot read a geometry of type {geometry_type}")
    return [polygon for part in parts for polygon in part]


def _parse_class_name(classification: Any) -> str:
    """Return the class name in `classification`, with any `SUGGESTION` component removed.

    QuPath may retain `SUGGESTION` as a parent class.
    """
    if isinstance(classification, dict):
        name = classification.get("name") or ": ".join(classification.get("names", []))
    else:
        name = "" if classification is None else str(classification)
    return ": ".join(part for part in name.split(": ") if part != SUGGESTION)
