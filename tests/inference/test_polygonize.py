"""Tests of the conversion from class maps to polygons."""

import io

import numpy as np
import pytest
import shapely
from models import generate_class_ids
from scipy import ndimage

from pathal.inference import polygonize
from pathal.inference.sliding_window import ClassMap


def polygonize_array(class_ids):
    class_map = ClassMap(*(np.array([0, size]) for size in class_ids.shape), io.BytesIO())
    class_map.write_block(0, 0, class_ids)
    chunks = polygonize.polygonize_class_map(class_map, "Polygonizing")
    return [(class_id, polygon) for class_id, polygons in chunks for polygon in polygons]


def rasterize_regions(regions, shape):
    rows, columns = np.indices(shape) + 0.5001  # a split may pass through the pixel centres
    class_ids = np.zeros(shape, np.uint8)
    for class_id, polygon in regions:
        class_ids[shapely.contains_xy(polygon, columns, rows)] = class_id
    return class_ids


@pytest.mark.parametrize(("seed", "block_size"), [(104, 16), (105, 37), (106, 50), (107, 1024)])
def test_polygonize_returns_one_valid_polygon_per_component(monkeypatch, seed, block_size):
    monkeypatch.setattr(polygonize, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(polygonize, "MIN_AREA", 0)
    expected = generate_class_ids(100, 149, seed, sigma=4)
    regions = polygonize_array(expected)
    assert all(polygon.is_valid for _, polygon in regions)
    for class_id in (1, 2):
        polygons = [polygon for region_class, polygon in regions if region_class == class_id]
        assert len(polygons) == ndimage.label(expected == class_id)[1]
        assert sum(shapely.area(polygons)) == pytest.approx((expected == class_id).sum(), rel=0.04)
    assert (rasterize_regions(regions, expected.shape) == expected).mean() > 0.985


def test_polygonize_splits_polygons_above_vertex_limit(monkeypatch):
    monkeypatch.setattr(polygonize, "MAX_VERTEX_COUNT", 60)
    monkeypatch.setattr(polygonize, "BLOCK_SIZE", 64)
    expected = (generate_class_ids(200, 200, 108, class_count=5, sigma=4) > 0).astype(np.uint8)
    regions = polygonize_array(expected)
    polygons = [polygon for _, polygon in regions]
    assert shapely.is_valid(polygons).all() and shapely.get_num_coordinates(polygons).max() <= 60
    assert (rasterize_regions(regions, expected.shape) == expected).mean() > 0.985


def test_polygonize_drops_small_polygons_and_holes():
    class_ids = np.zeros((60, 60), np.uint8)
    class_ids[:40, :40] = class_ids[50:53, 50:53] = 1
    class_ids[5:7, 5:7] = class_ids[20:30, 20:30] = 0
    ((_, polygon),) = polygonize_array(class_ids)
    assert len(polygon.interiors) == 1 and polygon.bounds == (0, 0, 40, 40)
