"""Tests of click counts, on shapes with a known number of vertices."""

import cv2
import numpy as np
import pytest
from files import create_textured_image, save_image, write_dataset
from studies import read_study_csv, run_small_study

from pathal.benchmark.engine.queries.click_cost import count_polygon_clicks
from pathal.datasets.label_map import GLASS, IGNORED, UNANNOTATED


def draw_rectangles(*rectangles, fill=UNANNOTATED):
    label_ids = np.full((200, 200), fill, np.uint8)
    for label_id, x, y, width, height in rectangles:
        label_ids[y : y + height, x : x + width] = label_id
    return label_ids


@pytest.mark.parametrize(
    ("label_ids", "expected_count"),
    [
        (draw_rectangles(), 0),
        (draw_rectangles(fill=1), 0),
        (draw_rectangles((1, 20, 20, 60, 60)), 4),
        (draw_rectangles((1, 20, 20, 60, 60), fill=0), 4),  # a border of two classes counts once
        (draw_rectangles((1, 20, 20, 60, 60), (2, 80, 20, 60, 60)), 6),  # two shared corners
        (draw_rectangles((1, 20, 20, 160, 160), (UNANNOTATED, 60, 60, 60, 60)), 8),  # a hole
        (draw_rectangles((1, 0, 0, 60, 60)), 1),  # three corners are on the tile's edge
        (draw_rectangles((1, 0, 0, 200, 60), fill=2), 0),
        (draw_rectangles((1, 20, 20, 3, 3)), 0),  # below the minimum border length
        (draw_rectangles((GLASS, 20, 20, 60, 60), (IGNORED, 100, 100, 60, 60)), 0),
    ],
)
def test_count_polygon_clicks_counts_rectangle_corners(label_ids, expected_count):
    assert count_polygon_clicks(label_ids) == [expected_count] * 3


def test_count_polygon_clicks_is_near_minimum_chord_count_for_disc():
    disc = cv2.circle(draw_rectangles(), (100, 100), 80, 1, -1)
    for count, tolerance in zip(count_polygon_clicks(disc), (4, 2, 8), strict=True):
        min_count = np.pi / np.arccos(1 - tolerance / 80)  # chords whose sagitta is the tolerance
        assert 0.9 * min_count <= count <= 2 * min_count


@pytest.mark.parametrize("query", ["patient", "tile", "point"])
def test_query_scores_match_selected_units(tmp_path, query):
    """Check the patient, tile and click counts when each tile has one four-vertex polygon."""
    data, mask = write_dataset(tmp_path / "data", 8), np.ones((64, 64), np.uint8)
    mask[16:48, 16:48] = 2
    for index, path in enumerate(sorted(data.glob("images/*"))):
        save_image(path, create_textured_image(128, 64, index))
        save_image(data / "masks" / path.name, np.tile(mask, 2))
    directory, budget = tmp_path / "study", {"query": query, "initial": 2, "step": 2, "rounds": 2}
    run_small_study(directory, "lab", data=data, budget=budget, strategies="random", seeds=1)
    names = read_study_csv(directory, "selections.csv").unit
    tile_count = 16 if query == "patient" else names.str.split("+").str[0].nunique()
    rows = read_study_csv(directory).query("cohort == 'query'")
    table = rows.pivot_table("value", ["strategy", "round"], "metric")
    costs, baseline = table.loc["random", 2], table.loc["full", 1]
    assert costs.patients_seen == names.str[:3].nunique() and costs.tiles_seen == tile_count
    assert costs.clicks == costs.clicks_2px == (4 if query == "point" else 4 * tile_count)
    assert baseline.clicks == 4 * baseline.tiles_seen == 16 * baseline.patients_seen
