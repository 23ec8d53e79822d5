"""Parsing the annotation XML of ASAP and of Aperio ImageScope, including HALO's dialect."""

from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from numpy.typing import NDArray

from pathal.datasets.annotations.polygons import PolygonAnnotations, extract_polygons
from pathal.datasets.annotations.unsupported_formats import create_xml_format_error

# Aperio identifies region types by number, HALO by name. Other types enclose no area.
_REGION_TYPES = {"0": "Polygon", "1": "Rectangle", "2": "Ellipse"}


def parse_xml(content: bytes) -> PolygonAnnotations:
    """Parse the classified polygons in `content`.

    Raises:
        ValueError: If the XML declares entities or has an unsupported root element.
    """
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise ValueError("XML entities are not allowed") from error
    if root.tag == "ASAP_Annotations":
        return _parse_asap(root)
    if root.tag == "Annotations":
        return _parse_aperio(root)
    raise create_xml_format_error(root)


def _parse_asap(root: Element) -> PolygonAnnotations:
    annotations = PolygonAnnotations()
    for element in root.iter("Annotation"):
        if element.get("Type", "").lower() not in ("polygon", "spline", "rectangle"):
            annotations.record_skipped("points and lines")
            continue
        vertices = sorted(element.iter("Coordinate"), key=lambda item: int(item.get("Order", 0)))
        polygons = annotations.create_polygons(_parse_vertices(vertices))
        annotations.add_polygons(polygons, _parse_name(element.get("PartOfGroup")))
    return annotations


def _parse_aperio(root: Element) -> PolygonAnnotations:
    annotations = PolygonAnnotations()
    for layer in root.iter("Annotation"):
        regions, holes = [], []
        for region in layer.iter("Region"):
            polygons = annotations.create_polygons(_parse_region_ring(region))
            if region.get("NegativeROA") == "1":
                holes += polygons
            elif polygons:
                regions.append((region, polygons))
        layer_names = [*_list_attribute_values(layer), layer.get("Name")]
        for region, polygons in regions:
            parts = [part for polygon in polygons for part in _subtract_holes(polygon, holes)]
            names = [region.get("Text"), *_list_attribute_values(region), *layer_names]
            annotations.add_polygons(parts, *map(_parse_name, names))
    return annotations


def _subtract_holes(
    polygon: shapely.Polygon, holes: list[shapely.Polygon]
) -> list[shapely.Polygon]:
    """Subtract `holes` from `polygon`, ignoring any hole that contains the entire polygon."""
    holes = [hole for hole in holes if hole.intersects(polygon) and not hole.covers(polygon)]
    return extract_polygons(polygon.difference(shapely.union_all(holes))) if holes else [polygon]


def _parse_region_ring(region: Element) -> NDArray[np.float64]:
    """Return the boundary vertices of `region`; the array is empty if it encloses no area."""
    points = _parse_vertices([*region.iter("Vertex"), *region.iter("V")])
    type_attribute = region.get("Type", "0")
    region_type = _REGION_TYPES.get(type_attribute, type_attribute)
    if region_type not in _REGION_TYPES.values() or region.get("GeoShape") == "Points":
        return points[:0]
    if region_type == "Polygon" or len(points) != 2:
        return points
    if region_type == "Rectangle":
        return shapely.get_coordinates(shapely.box(*points[0], *points[1]))
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    radii = (points[1] - points[0]) / 2
    return np.asarray(points.mean(0) + radii * np.column_stack([np.cos(angles), np.sin(angles)]))


def _list_attribute_values(element: Element) -> list[str | None]:
    # ImageScope adds an empty "Description"; some labs store the class in an attribute's name.
    return [
        attribute.get("Value") or attribute.get("Name", "").removeprefix("Description")
        for attribute in element.findall("Attributes/Attribute")
    ]


def _parse_vertices(vertices: list[Element]) -> NDArray[np.float64]:
    points = [[float(item.attrib[axis].replace(",", ".")) for axis in "XY"] for item in vertices]
    return np.array(points).reshape(-1, 2)


def _parse_name(text: str | None) -> str | None:
    return None if text in ("None", "null") else text
