import json

import numpy as np
import pytest
import shapely
from files import LABEL_MAP, create_feature, create_square_ring

from pathal.datasets import DatasetError
from pathal.datasets.label_map import UNANNOTATED


def test_encode_polygons_suggests_mapping_for_unknown_class(read_label_text):
    feature = create_feature("CD8+", create_square_ring(0, 0, 9))
    with pytest.raises(DatasetError, match=r'(?s)a\.geojson.*"CD8\+" = \["CD8\+"\]'):
        read_label_text("a.geojson", json.dumps(feature))


def test_encode_polygons_rejects_polygon_outside_slide(read_label_text):
    feature = create_feature("Tumor", create_square_ring(5000, 5000, 10))
    with pytest.raises(DatasetError, match="outside"):
        read_label_text("a.geojson", json.dumps(feature))


def test_encode_polygons_omits_skipped_class(read_label_text):
    features = [
        create_feature("Stroma", create_square_ring(0, 0, 99)),
        create_feature("Region*", create_square_ring(0, 0, 50)),
    ]
    label_map = LABEL_MAP | {"skip": ["Region*"]}
    assert read_label_text("a.geojson", json.dumps(features), label_map)[1] == {2: 9801}


@pytest.mark.parametrize("step", [1, -1])
def test_polygon_labels_render_smaller_polygon_on_top_with_transparent_hole(read_label_text, step):
    features = [
        create_feature("Stroma", create_square_ring(0, 0, 300)),
        create_feature("Tumor", create_square_ring(50, 50, 100), create_square_ring(80, 80, 20)),
    ]
    label_ids, areas, _ = read_label_text("a.geojson", json.dumps(features[::step]))
    assert label_ids.diagonal()[[10, 60, 90, 350]].tolist() == [2, 1, 2, UNANNOTATED]
    assert areas == {1: 9600, 2: 80_400} == {index: (label_ids == index).sum() for index in (1, 2)}


def test_create_polygons_keeps_both_parts_of_self_intersecting_ring(read_label_text):
    feature = create_feature("Tumor", [[0, 0], [100, 100], [100, 0], [0, 100]])
    _, areas, warning_counts = read_label_text("a.geojson", json.dumps(feature))
    assert (areas, warning_counts) == ({1: 5000}, {"repaired self-crossing outlines": 1})


@pytest.mark.parametrize("seed", range(10))
def test_rasterization_matches_shapely_at_pixel_centers(read_label_text, seed):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, 30))
    ring = 200 + rng.uniform(40, 190, (30, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    feature = create_feature("Tumor", ring.tolist())
    label_ids, _, _ = read_label_text("a.geojson", json.dumps(feature))
    y, x = np.mgrid[:400, :400] + 0.5
    assert np.array_equal(label_ids == 1, shapely.contains_xy(shapely.Polygon(ring), x, y))
