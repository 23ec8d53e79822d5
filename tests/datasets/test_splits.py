"""Tests of patient-disjoint splits."""

import numpy as np
import pytest
from files import build_test_store, write_dataset

from pathal.benchmark.engine.data import load_catalog
from pathal.benchmark.settings import resolve
from pathal.datasets import DatasetError
from pathal.datasets.splits import assign_cohorts, compute_split_sizes


@pytest.mark.parametrize("seed", range(5))
def test_assign_cohorts_is_patient_disjoint_and_keeps_declared_splits(tmp_path, seed):
    store = build_test_store(write_dataset(tmp_path, splits=["test", "pool"]))
    cohorts = assign_cohorts(store, 0.3, 0.5, np.random.default_rng(seed))
    by_patient = store.tiles.assign(cohort=cohorts).groupby("patient").cohort
    assert by_patient.nunique().max() == 1
    assert by_patient.first().value_counts().to_dict() == {"pool": 3, "validation": 3, "test": 6}
    assert by_patient.first()[["p00", "p01"]].tolist() == ["test", "pool"]


def test_compute_split_sizes_extends_declared_split_only_with_fill_declared():
    declared_splits = ["test"] * 2 + ["elsewhere"] * 50 + [""] * 18
    assert compute_split_sizes(declared_splits, 0, 0.25, fill_declared=True) == {
        "validation": 0,
        "test": 3,
        "pool": 15,
    }
    assert compute_split_sizes(declared_splits, 0, 0, fill_declared=True) == {
        "validation": 0,
        "test": 0,
        "pool": 18,
    }
    assert compute_split_sizes(declared_splits, 0, 0.25) == {"validation": 0, "pool": 18}


def test_assign_cohorts_raises_on_too_few_patients(tmp_path):
    with pytest.raises(DatasetError, match="too few"):
        assign_cohorts(
            build_test_store(write_dataset(tmp_path, 2)), 0.2, 0.2, np.random.default_rng(0)
        )


@pytest.mark.parametrize(("size", "note_count"), [(0.25, 1), (0, 0)])
def test_load_catalog_reports_partial_split_only_if_patients_may_be_added(
    tmp_path, size, note_count
):
    write_dataset(tmp_path, 4, splits=["test"])
    config = resolve(dataset="folder", data=tmp_path, split={"validation": 0, "test": size})
    assert sum("names for test: 1" in note for note in load_catalog(config).notes) == note_count
