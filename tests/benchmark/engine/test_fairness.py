"""Tests of label hiding, pairing and reproducibility, for both tasks and every unit type."""

import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from files import save_image, write_dataset
from light_study import LIGHT_SETTINGS
from PIL import Image
from studies import (
    PATHAL_EXECUTABLE,
    make_settings,
    read_study_csv,
    read_table_bytes,
    run_pathal,
    run_small_study,
    write_config_file,
)

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import assign_fixed_cohorts, load_data
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.selection import run_strategy
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.directory import Study
from pathal.common.errors import StudyError

EXAMPLE_METHODS = [
    f"{Path(__file__).parents[3]}/examples/{name}"
    for name in (
        "ensemble.py:Ensemble",
        "augmentation.py:Flips",
        "loss_prediction.py:LossPrediction",
    )
]


@pytest.fixture(scope="module", params=["segmentation", "tile", "point", "openset"])
def task(request):
    return request.param


@pytest.fixture(scope="module")
def finished_study(task, tmp_path_factory):
    return run_small_study(tmp_path_factory.mktemp("study"), task)


def run_all_strategies(context, cache_directory, labelled_count=3):
    """Return the unlabelled tiles, and each strategy's selected units with their scores."""
    config, seed_context = context.config, context.get_seed_context(0)
    query_space, classes = seed_context.query_space, context.data.oracle.classes
    view = query_space.create_view([], labelled_count, np.random.default_rng(0))
    labelled_units = view.units[:labelled_count].tolist()
    lazy_model = seed_context.create_lazy_model([labelled_units], ModelCache(cache_directory))
    view, selections = query_space.create_view(labelled_units, 4, np.random.default_rng(1)), {}
    for name in config.strategies:
        (indices, ranking), _ = run_strategy(name, view, lazy_model, config, classes, 4, 6, {})
        selections[name] = view.units[indices].tolist(), ranking.scores[indices].tolist()
    labelled_tiles = query_space.get_tile_indices(labelled_units)
    return np.setdiff1d(seed_context.split.pool, labelled_tiles), selections


def randomize_masks(directory, store, tiles):
    """Overwrite the mask files with random classes at `tiles`."""
    size = store.tile_size
    for slide, slide_tiles in store.tiles.iloc[tiles].groupby("slide"):
        mask = np.array(Image.open(path := directory / f"masks/{slide}.png"))
        rng = np.random.default_rng(int(slide[-1]))
        for x, y in slide_tiles[["x", "y"]].astype(int).to_numpy():
            probabilities = rng.permutation([0.8, 0.1, 0.1])
            mask[y : y + size, x : x + size] = rng.choice(3, (size, size), p=probabilities)
        save_image(path, mask)


@pytest.mark.parametrize(
    ("query", "labelled_count", "overrides"),
    [
        ("patient", 3, {"strategies": "all"}),
        ("tile", 12, {"strategies": "all"}),
        ("point", 12, {"strategies": ["all", EXAMPLE_METHODS[0]]}),
        pytest.param("patient", 3, LIGHT_SETTINGS | {"strategies": EXAMPLE_METHODS}, id="examples"),
    ],
)
def test_selections_do_not_depend_on_unlabelled_masks(tmp_path, query, labelled_count, overrides):
    write_dataset(tmp_path, 14, splits=["test", "validation"])
    budget = {"query": query, "candidates": 200}
    settings = make_settings("lab", data=tmp_path, budget=budget, **overrides)
    original = ExperimentContext(resolve(**settings))
    unlabelled_tiles, expected = run_all_strategies(original, tmp_path / "a", labelled_count)
    randomize_masks(tmp_path, original.data.store, unlabelled_tiles)
    randomized = ExperimentContext(resolve(**settings))
    assert randomized.data.store.label_fingerprint != original.data.store.label_fingerprint
    assert run_all_strategies(randomized, tmp_path / "b", labelled_count)[1] == expected


def test_true_mask_filter_depends_on_unlabelled_masks(tmp_path):
    """Provide a positive control for `test_selections_do_not_depend_on_unlabelled_masks`."""
    settings = make_settings("lab", data=tmp_path, segmentation={"true_mask_filter": True})
    write_dataset(tmp_path, 14, splits=["test", "validation"])
    original = ExperimentContext(resolve(**settings))
    unlabelled_tiles, selections = run_all_strategies(original, tmp_path / "a")
    randomize_masks(tmp_path, original.data.store, unlabelled_tiles)
    randomized = ExperimentContext(resolve(**settings))
    assert run_all_strategies(randomized, tmp_path / "b")[1] != selections


def test_selections_do_not_depend_on_unlabelled_patch_classes(tmp_path):
    config = resolve(**make_settings("openset", strategies=["all", EXAMPLE_METHODS[0]]))
    data = load_data(config)
    cohorts = assign_fixed_cohorts(data.store, config.split).tolist()
    entries = [replace(e, split=s) for e, s in zip(data.catalog.entries, cohorts, strict=True)]

    def load_context():
        return ExperimentContext(config, load_data(config, replace(data.catalog, entries=entries)))

    tiles, expected = run_all_strategies(load_context(), tmp_path / "a", 20)
    for tile, source_tile in zip(tiles, np.random.default_rng(0).permutation(tiles), strict=True):
        entries[tile] = replace(entries[tile], label=data.catalog.entries[source_tile].label)
    assert load_context().data.store.label_fingerprint != data.store.label_fingerprint
    assert run_all_strategies(load_context(), tmp_path / "b", 20)[1] == expected


def test_strategies_share_first_round_and_spend_equal_budgets(finished_study):
    rows = read_study_csv(finished_study).query("strategy != 'full'")
    first_scores = rows[rows["round"] == 1].groupby(["seed", "cohort", "class", "metric"]).value
    assert first_scores.nunique().max() == 1
    assert (rows.units == rows.budget).all()
    selections = read_study_csv(finished_study, "selections.csv")
    assert not selections.duplicated(["strategy", "seed", "unit"]).any()
    initial_sets = selections[selections["round"] == 1].groupby(["strategy", "seed"]).unit
    assert len({frozenset(units) for _, units in initial_sets}) == 2  # one for each seed


def test_run_study_is_independent_of_other_strategies_and_their_order(
    task, finished_study, tmp_path
):
    *other_names, last_name = make_settings(task)["strategies"]
    expected_tables = read_table_bytes(finished_study)
    run_small_study(tmp_path, task, strategies=[last_name], seeds=1, first_seed=1, ceiling=False)
    for table, full_table in zip(read_table_bytes(tmp_path), expected_tables, strict=True):
        lines = table.splitlines()
        assert len(lines) > 5 and set(lines) < set(full_table.splitlines())
    run_small_study(tmp_path, task, strategies=[last_name, *reversed(other_names)])
    assert read_table_bytes(tmp_path) == expected_tables


def test_run_with_two_workers_resumes_identically_after_sigkill(task, finished_study, tmp_path):
    directory = tmp_path / "study"
    arguments = ["run", write_config_file(tmp_path, task, workers=2), "--out", directory]
    process = subprocess.Popen([PATHAL_EXECUTABLE, *arguments], start_new_session=True)
    while len(list(directory.glob("runs/*/*.json"))) < 3:
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL and not (directory / "results.csv").exists()
    result = run_pathal(*arguments)
    assert result.returncode == 0 and "index.html" in result.stdout, result.stderr
    assert read_table_bytes(directory) == read_table_bytes(finished_study)


def test_run_study_raises_if_study_is_locked(task, finished_study):
    with Study(finished_study).acquire_lock(), pytest.raises(StudyError, match="in use"):
        run_small_study(finished_study, task)


def test_run_study_does_not_retrain_finished_study(task, finished_study, monkeypatch):
    expected_tables = read_table_bytes(finished_study)
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("trained again"))
    assert read_table_bytes(run_small_study(finished_study, task)) == expected_tables
    assert len(list(finished_study.glob("models/*/*"))) == 2  # the first model of each seed
