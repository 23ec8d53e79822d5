"""Tests of the query spaces of patients and patches."""

import numpy as np
from studies import make_settings

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.queries.tiles import PatientQuerySpace
from pathal.benchmark.settings import resolve


def test_patient_query_space_splits_partly_available_patient(create_context):
    context = create_context(budget={"unit": "tile"})
    store, oracle = context.data.store, context.data.oracle
    pool = np.flatnonzero(store.tiles.patient.isin(["p01", "p02"]))
    is_available = np.arange(len(store.tiles)) != pool[0]
    query_space = PatientQuerySpace(pool, store, oracle, context.config, 100, is_available)
    view = query_space.create_view([], 1, np.random.default_rng(100))
    assert sorted(query_space.get_unit_names(view.units)) == ["p01", "p01", "p02"]
    assert view.tiles[view.is_labelled[view.unit_of_row]].tolist() == [pool[0]]
    assert view.costs[~view.is_labelled].sum() == len(pool) - 1


def test_patch_noise_affects_neither_fully_supervised_labels_nor_ground_truth():
    context = ExperimentContext(resolve(**make_settings("openset", oracle={"noise": 1})))
    seed_context, full_space = context.get_seed_context(0), context.create_full_query_space(0)
    true_ids = context.data.oracle.get_ground_truth(np.sort(seed_context.split.pool)).class_ids
    assert (seed_context.query_space.get_labels(full_space.all_units).class_ids != true_ids).all()
    assert (full_space.get_labels(full_space.all_units).class_ids == true_ids).all()
