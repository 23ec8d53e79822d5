"""Tests of MLflow's metric keys and of the mean curves of a parent run."""

from pathal.benchmark.tracking.metrics import escape_key, list_mean_points, shorten_key


def test_escape_key_is_injective():
    names = ["CD8+", "CD8_2b_", "CD8_", "CD8/", "a b", "a_b", "a.b", "é"]
    assert len({escape_key(name) for name in names}) == len(names)
    assert escape_key("Строма CD8+") == "Строма CD8_2b_"


def test_shorten_key_keeps_long_keys_distinct():
    keys = {shorten_key("я" * length) for length in (250, 251, 252)}
    assert len(keys) == 3 and "я" * 250 in keys and set(map(len, keys)) == {250}


def test_list_mean_points_keeps_last_value_of_shorter_run():
    histories = [
        [
            {"budget": 1, "units": 1, "tiles": 1, "scores": [("test", "all", "dice", x)]}
            for x in curve
        ]
        for curve in ([0.25, 1.0], [0.5])
    ]
    points = [point[1:3] for point in list_mean_points(histories) if point.key == "test/dice"]
    assert points == [(0.375, 1), (0.75, 2)]
