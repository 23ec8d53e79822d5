"""Tests of catalog loading and of the patient-disjoint split into cohorts."""

import re

import pytest
from files import write_dataset

from pathal.benchmark.engine.data import load_catalog
from pathal.benchmark.settings import resolve


@pytest.mark.parametrize(("per_seed", "expected_count"), [(True, 4), (False, 1)])
def test_create_split_is_patient_disjoint_and_varies_only_with_per_seed(
    create_context, per_seed, expected_count
):
    context, distinct_splits = create_context(split={"per_seed": per_seed}), set()
    for seed in range(4):
        split, patients = context.get_seed_context(seed).split, context.data.store.tiles.patient
        cohorts = [frozenset(patients[tiles]) for tiles in (split.pool, *split.held_out.values())]
        assert sum(map(len, cohorts)) == len(frozenset.union(*cohorts)) == 16
        distinct_splits.add(tuple(cohorts))
    assert len(distinct_splits) == expected_count


@pytest.mark.parametrize(
    ("mpp", "settings", "expected_mpp", "noted_mpp"),
    [
        ('"auto"', {}, 1.0, None),
        ('"auto"', {"encoder": {"name": "phikon"}}, 0.5, None),
        ('"auto"', {"encoder": {"name": "uni", "size": 224}}, 0.5, 1.1),
        ('"auto"', {"encoder": {"name": "uni"}, "tiling": {"mpp": 2}}, 2.0, 2),
        ("1.0", {"encoder": {"name": "uni"}}, 1.0, 1),
    ],
)
def test_load_catalog_uses_resolution_of_foundation_model(
    tmp_path, mpp, settings, expected_mpp, noted_mpp
):
    write_dataset(tmp_path, 1)
    (tmp_path / "dataset.toml").write_text(f"mpp = {mpp}\n[classes]\ntumor = [1]")
    catalog = load_catalog(resolve(dataset="folder", data=tmp_path, **settings))
    assert catalog.tiling.mpp == expected_mpp
    noted_mpps = re.findall(r"but receives ([\d.]+)", " ".join(catalog.notes))
    assert list(map(float, noted_mpps)) == ([noted_mpp] if noted_mpp else [])
