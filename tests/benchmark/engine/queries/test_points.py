"""Tests of point queries: candidates, labels, noise and settings."""

from pathlib import Path

import numpy as np
import pytest
from files import create_textured_image, save_image, write_dataset
from PIL import Image
from studies import make_settings, read_study_csv, run_small_study

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.settings import resolve
from pathal.common.errors import StudyError

EXAMPLES_DIRECTORY = Path(__file__).parents[4] / "examples"
POINT_BUDGET = {"query": "point", "initial": 30, "step": 30, "rounds": 2, "candidates": 300}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def create_point_space(directory, **overrides):
    """Return the tile table and the point query space of the dataset in `directory`."""
    settings = {"data": directory, "budget": POINT_BUDGET, "strategies": "random"} | overrides
    context = ExperimentContext(resolve(**make_settings("lab", **settings)))
    return context.data.store.tiles, context.get_seed_context(0).query_space


def test_point_label_equals_mask_value_at_point_coordinates(data_directory):
    _, query_space = create_point_space(data_directory)
    units = query_space.create_view([], 1, np.random.default_rng(0)).units.tolist()
    names, labels = query_space.get_unit_names(units), query_space.get_labels(units)
    assert query_space.get_unit_indices(names) == units
    labelled_units = labels.points.to_flat_indices(64).tolist()
    class_ids = dict(zip(labelled_units, labels.point_classes, strict=True))
    for unit, name in zip(units, names, strict=True):
        slide, offsets = name.split("@")
        x, y = np.array([offset.split(",") for offset in offsets.split("+")], int).sum(0)
        mask_value = np.array(Image.open(data_directory / f"masks/{slide}.png"))[y, x]
        # The value 0 is unannotated: background on glass, and without a label elsewhere.
        assert class_ids.get(unit, 0) == mask_value
    pixel_count = sum((labels.mask(index) != 255).sum() for index in range(len(labels)))
    assert labels.counts.sum() == len(class_ids) == pixel_count


def test_point_space_excludes_padding_and_counts_cost_of_unannotated_pixels(tmp_path):
    write_dataset(tmp_path, 4)
    for index, path in enumerate(sorted(tmp_path.glob("images/*"))):
        save_image(path, create_textured_image(100, 64, index))  # the second tile is 36 pixels wide
        save_image(tmp_path / "masks" / path.name, np.tile(np.uint8([1] * 50 + [0] * 50), (64, 1)))
    tiles, query_space = create_point_space(tmp_path)
    units = query_space.create_view([], 500, np.random.default_rng(0)).units.tolist()
    points, labelled_points = query_space.get_points(units), query_space.get_labels(units).points
    x = tiles.x.to_numpy()[points.tiles] + points.columns
    assert len(units) == 2000 and x.max() == 99 and abs(x.mean() - 49.5) < 2
    assert len(labelled_points) == (x < 50).sum() and query_space.compute_cost(units) == 2000


def test_label_noise_has_configured_rate_and_is_fixed_per_point(data_directory):
    settings = {"segmentation": {"unannotated": "background"}}
    _, exact_space = create_point_space(data_directory, **settings)
    _, noisy_space = create_point_space(data_directory, oracle={"noise": 0.2}, **settings)
    units = exact_space.create_view([], 500, np.random.default_rng(0)).units.tolist()
    noisy_ids = noisy_space.get_labels(units).point_classes
    error_rate = (noisy_ids != exact_space.get_labels(units).point_classes).mean()
    assert error_rate == pytest.approx(0.2, abs=0.03)
    assert noisy_space.get_labels(units[::-3]).point_classes.tolist() == noisy_ids[::-3].tolist()


@pytest.mark.parametrize(
    ("learner", "training"),
    [
        ("probe", {}),
        (f"{EXAMPLES_DIRECTORY}/learner.py:Colours", {"steps": 100}),
        # Resizing the tiles to half their size must not drop any point.
        ("unetpp", {"steps": 40, "size": 32, "checkpoints": 1, "encoder": "resnet18.a1_in1k"}),
    ],
    ids=["probe", "example", "unetpp"],
)
def test_learner_learns_from_point_labels(data_directory, tmp_path, learner, training):
    settings = {"learner": learner, "training": training, "runtime": {"threads": 1}}
    settings |= {"budget": POINT_BUDGET, "strategies": "margin", "seeds": 1, "ceiling": False}
    rows = read_study_csv(run_small_study(tmp_path, "lab", data=data_directory, **settings))
    dice = rows.query("cohort == 'test' and metric == 'dice' and `class` == 'all'")
    assert dice.value.iloc[-1] > 0.7


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("point", {"strategies": "shal"}, "shal cannot choose a point; these can: random, .*cover"),
        ("point", {"budget": {"step": "5%"}}, "counts points"),
        ("tile", {"oracle": {"noise": 0.1}}, "not to masks"),
        ("tile", {"budget": {"first": "entropy"}}, "entropy needs labels"),
        ("openset", {"budget": {"query": "point"}}, "is for segmentation"),
    ],
)
def test_resolve_rejects_settings_incompatible_with_query(task, overrides, message):
    with pytest.raises(StudyError, match=message):
        resolve(**make_settings(task, **overrides))


def test_resolve_adapts_default_steps_and_strategies_to_point_query():
    assert resolve(budget={"query": "point", "rounds": 3}).budget.step == [20, 30]
    strategies = resolve(budget={"query": "point"}).strategies
    assert {"random", "entropy", "margin", "coreset", "cover"} <= set(strategies)
