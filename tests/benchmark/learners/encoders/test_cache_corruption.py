"""Tests that results stay byte-identical when any file of the cache is corrupt."""

import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from damage import CORRUPTIONS, list_cache_files
from files import write_dataset
from studies import make_settings, read_table_bytes, run_small_study
from tiny_encoders import TINY_VIT_OPTIONS

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.encoders import feature_cache, weights
from pathal.benchmark.settings import resolve
from pathal.common import array_cache, cache

ENCODER = {"name": "vit_small_patch16_224", "options": TINY_VIT_OPTIONS}
FILE_PATTERNS = {
    "digests/*",
    "tiles/*.tiles",
    "tiles/*.seal",
    "weights/*.safetensors",
    "weights/*.seal",
    "rows/*/index",
    "rows/*/layout",
    "rows/*/*.rows",
}


@pytest.fixture(autouse=True)
def mock_download(monkeypatch, cache_directory):
    def create_random_model(encoder, config_key):
        torch.manual_seed(100)
        return timm.create_model(encoder.name, num_classes=0, **encoder.options)

    monkeypatch.setattr(weights, "_download_model", create_random_model)


@pytest.fixture
def settings(tmp_path):
    return {"data": write_dataset(tmp_path / "data", patient_count=8), "encoder": ENCODER}


def read_cached_values(settings):
    context = ExperimentContext(resolve(**make_settings("folder", **settings)))
    features, store = context.inputs.features, context.data.store
    tiles = np.arange(len(store.images))
    arrays = [array.take(tiles) for array in (features.pooled, features.context, features.tokens)]
    arrays += [tensor.numpy() for tensor in features.reduction.values()]
    arrays += [store.images[tile] for tile in tiles]
    arrays += [store.read_label_ids(tile) for tile in tiles]
    weights_path = weights.fetch_weights(context.config.encoder)
    return [store.fingerprint, weights_path.read_bytes(), *(array.tobytes() for array in arrays)]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_cache_rebuilds_each_type_of_corrupt_file(settings, cache_directory, corruption):
    rng, expected = np.random.default_rng(100), read_cached_values(settings)
    matched_paths = {path for pattern in FILE_PATTERNS for path in cache_directory.glob(pattern)}
    assert matched_paths == {*list_cache_files(cache_directory)}
    for pattern in sorted(FILE_PATTERNS):
        paths = [path for path in list_cache_files(cache_directory) if path.match(pattern)]
        for path in rng.permutation(paths)[: len(paths) * 2 // 3 + 1]:
            CORRUPTIONS[corruption](path, rng)
        assert read_cached_values(settings) == expected, pattern


def test_run_study_writes_identical_tables_with_corrupt_cache(settings, cache_directory, tmp_path):
    rng = np.random.default_rng(101)
    settings |= {"seeds": 1, "strategies": ["random"], "training": {"steps": 5}}
    expected = read_table_bytes(run_small_study(tmp_path / "valid", "folder", **settings))
    for path in list_cache_files(cache_directory):
        if path.suffix in (".rows", ".tiles", ".safetensors") or rng.random() < 0.2:
            CORRUPTIONS[rng.choice(list(CORRUPTIONS))](path, rng)
    assert read_table_bytes(run_small_study(tmp_path / "corrupt", "folder", **settings)) == expected


def test_cache_does_not_rehash_unmodified_files(settings, monkeypatch):
    expected = read_cached_values(settings)
    for module, name in ((cache, "_hash_components"), (array_cache, "_compute_row_checksum")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("a file was hashed again"))
    assert read_cached_values(settings) == expected


def test_use_empty_cache_ignores_wrong_values_with_valid_checksums(
    settings, cache_directory, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(feature_cache, "to_float16_array", lambda values: values.half().numpy() + 1)
        wrong_values = read_cached_values(settings)
    assert read_cached_values(settings) == wrong_values
    # Corrupt the weights too, and record their new stat signature, as after silent bit rot.
    [sidecar_path] = cache_directory.glob("weights/*.seal")
    weights_path = sidecar_path.with_suffix("")
    CORRUPTIONS["partly zeroed"](weights_path, np.random.default_rng(100))
    signature = {"stamp": cache.get_stat_signature(weights_path)}
    cache.write_checksummed_json(
        sidecar_path, cache.read_checksummed_json(sidecar_path) | signature
    )
    with cache.use_empty_cache():
        recomputed_values = read_cached_values(settings)
    monkeypatch.setenv("PATHAL_CACHE", str(cache_directory.with_name("cold")))
    assert recomputed_values == read_cached_values(settings) != wrong_values


def test_use_empty_cache_applies_to_subprocesses_and_cleans_up(cache_directory):
    code = "from pathal.common import cache; print(cache.get_cache_directory('rows'), end='')"
    environment = dict(os.environ)
    with cache.use_empty_cache():
        directory = cache.get_cache_directory("rows")
        subprocess_directory = subprocess.check_output([sys.executable, "-c", code], text=True)
        assert subprocess_directory == str(directory) != str(cache_directory / "rows")
    assert not directory.exists() and os.environ == environment
