"""Tests of the initial set, the budget and the state that passes between rounds."""

import numpy as np
import pytest
import torch
from studies import read_study_csv, read_table_bytes, run_small_study

from pathal.benchmark.engine.loop import ActiveLearningLoop, StrategySelector
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.study.directory import Study
from pathal.common.errors import StrategyError


def test_loop_passes_only_memory_between_rounds_and_restores_it_on_resume(
    base_settings, plugin_path, tmp_path
):
    name = "StatefulStrategy"
    settings = base_settings | {"strategies": f"{plugin_path}:{name}", "seeds": 1}
    settings["budget"] = {"initial": 1, "step": 1, "rounds": 4}
    expected_tables = read_table_bytes(run_small_study(tmp_path, "lab", **settings))
    scores = read_study_csv(tmp_path, "selections.csv").score[1:].astype(float)
    assert scores.astype(int).tolist() == [110 + 1, 110 + 1 + 2, 110 + 1 + 2 + 3]
    study = Study(tmp_path)
    history = study.read_history(name, 0)
    study.get_run_path(name, 0).unlink()
    for record in history[:2]:
        study.append_round(name, 0, record)
    torch.rand(3), np.random.rand(3)  # noqa: NPY002
    assert read_table_bytes(run_small_study(tmp_path, "lab", **settings)) == expected_tables


def test_run_study_raises_on_nan_scores(base_settings, plugin_path, tmp_path):
    settings = base_settings | {"strategies": f"{plugin_path}:NanStrategy"}
    with pytest.raises(StrategyError, match="NaN scores for all 2 selected units"):
        run_small_study(tmp_path, "lab", **settings)


def test_loop_resamples_candidates_and_passes_labels_in_each_round(create_context, tmp_path):
    context = create_context(budget={"query": "point", "initial": 5, "step": 5, "candidates": 40})
    seed_context, classes, calls = context.get_seed_context(0), context.data.oracle.classes, []

    def record_selection(view, lazy_model, selection):
        calls.append((view, selection.ranking.scores, lazy_model.labels))

    query_space = seed_context.query_space
    selector = StrategySelector("random", context.config, query_space, classes, 3, record_selection)
    list(ActiveLearningLoop(seed_context, ModelCache(tmp_path)).run_rounds(selector, []))
    (first_view, first_scores, _), (view, scores, labels) = calls
    assert not {*first_scores} & {*scores}
    assert {*first_view.units} & {*view.units} == {*view.units[view.is_labelled]}
    row_labels = view.get_row_labels(labels)
    assert not row_labels[~view.is_labelled].any()
    assert row_labels.sum(0).tolist() == labels.counts.sum(0).tolist() and row_labels.any()


def test_initial_strategy_selects_same_set_for_all_runs(base_settings, create_context, tmp_path):
    budget = {"first": "largest", "rounds": 1}
    data = base_settings["data"]
    run_small_study(tmp_path, "lab", data=data, budget=budget, ceiling=False, seeds=1)
    context = create_context()
    pool_tiles = context.data.store.tiles.iloc[context.get_seed_context(0).split.pool]
    sizes = pool_tiles.patient.value_counts()
    patients = read_study_csv(tmp_path, "selections.csv").groupby("strategy").unit.agg(list)
    assert patients["random"] == patients["shal"]
    assert sizes[patients["random"]].tolist() == sizes.nlargest(2).tolist()


def test_tile_budget_is_cumulative_and_never_exceeded(tmp_path):
    budget = {"unit": "tile", "initial": 25, "step": 25}
    rows = read_study_csv(run_small_study(tmp_path, budget=budget, ceiling=False))
    assert sorted(set(rows.budget)) == [25, 50, 75]
    assert ((rows.budget - rows.tiles).between(0, 15)).all()
    assert rows.mm2.to_numpy() == pytest.approx(rows.tiles * 0.096**2)
