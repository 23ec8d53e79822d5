import copy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from damage import CORRUPTIONS, list_cache_files

from pathal.common import array_cache
from pathal.common.array_cache import get_cached_row_mask, get_or_compute_rows


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compute_arrays(ids):
    ids = np.array(ids)
    return {"grid": ids[:, None, None] * 100 + np.arange(1, 13).reshape(4, 3), "scalar": -ids}


def load_rows(ids, computed_ids=None, failing_id=None):
    def compute_batch(indices):
        batch_ids = [ids[index] for index in indices]
        if failing_id in batch_ids:
            raise KeyboardInterrupt
        if computed_ids is not None:
            computed_ids.extend(batch_ids)
        return compute_arrays(batch_ids)

    return get_or_compute_rows("test", [f"tile {id_}" for id_ in ids], 3, compute_batch, "", 1)


def assert_expected_rows(arrays, ids):
    for name, expected in compute_arrays(ids).items():
        assert np.array_equal(arrays[name].take(np.arange(len(ids))), expected)


def test_cache_computes_each_missing_row_once():
    computed_ids, ids = [], [9, 2, 7, 7, 1]
    load_rows([1, 2, 3, 4])
    arrays = load_rows(ids, computed_ids)
    assert computed_ids == [9, 7]
    assert_expected_rows(arrays, ids)
    assert arrays["grid"].shape == (5, 4, 3)
    elements = copy.deepcopy(arrays["grid"]).take(np.array([1, 0]), np.array([[3], [0]]))
    assert elements.tolist() == [[[210, 211, 212]], [[901, 902, 903]]]


def test_cache_distinguishes_keys_of_any_length():
    keys = ["", "é" * 15, "a key longer than the index 1", "a key longer than the index 2"]
    assert_expected_rows(get_or_compute_rows("test", keys, 3, compute_arrays, ""), [0, 1, 2, 3])
    assert get_cached_row_mask("test", [keys[3], keys[3] + "0"]).tolist() == [True, False]


def test_cache_resumes_after_interrupt():
    computed_ids, ids = [], list(range(1, 10))
    with pytest.raises(KeyboardInterrupt):
        load_rows(ids, failing_id=8)
    assert_expected_rows(load_rows(ids, computed_ids), ids)
    assert computed_ids == [7, 8, 9]


def test_cache_skips_checksums_of_unmodified_files(monkeypatch):
    load_rows([1, 2, 3])
    monkeypatch.setattr(array_cache, "_compute_row_checksum", lambda *_: pytest.fail("recomputed"))
    assert_expected_rows(load_rows([3, 1]), [3, 1])


def test_cache_reuses_rows_of_copied_directory(cache_directory, monkeypatch):
    computed_ids = []
    load_rows([1, 2, 3])
    copy_directory = shutil.copytree(cache_directory, cache_directory.with_name("copy"))
    monkeypatch.setenv("PATHAL_CACHE", str(copy_directory))
    assert_expected_rows(load_rows([1, 2, 3], computed_ids), [1, 2, 3])
    assert not computed_ids


def test_cache_returns_correct_rows_after_random_corruption(cache_directory):
    rng = np.random.default_rng(100)
    for _ in range(80):
        ids = rng.integers(1, 40, 12).tolist()
        assert_expected_rows(load_rows(ids), ids)
        paths = list_cache_files(cache_directory)
        for path in rng.choice(paths, rng.integers(1, 3), replace=False):
            CORRUPTIONS[rng.choice(list(CORRUPTIONS))](path, rng)


def test_open_rows_stay_valid_after_cache_is_deleted_and_refilled(cache_directory):
    arrays = load_rows([1, 2, 3])
    shutil.rmtree(cache_directory)
    load_rows([3, 4, 1])
    assert_expected_rows(arrays, [1, 2, 3])


def test_cache_computes_each_row_once_for_concurrent_callers():
    computed_ids = []
    requests = [list(range(1, 30))] * 3 + [list(range(50, 80)), list(range(90, 99))]
    with ThreadPoolExecutor(len(requests)) as executor:
        results = list(executor.map(lambda ids: load_rows(ids, computed_ids), requests))
    for arrays, ids in zip(results, requests, strict=True):
        assert_expected_rows(arrays, ids)
    assert len(computed_ids) == len(set(computed_ids))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_cache_shares_rows_between_callers_and_computes_abandoned_rows(is_interrupted):
    ids, batches = list(range(100)), {"first": [], "second": []}
    first_started, second_reached_end = threading.Event(), threading.Event()

    def load_rows_as(caller):
        def compute_batch(indices):
            if caller == "first":
                first_started.set()
                assert second_reached_end.wait(30)
                if is_interrupted:
                    raise KeyboardInterrupt
            elif indices[-1] == ids[-1]:
                second_reached_end.set()
            batches[caller].append(indices.tolist())
            return compute_arrays(indices)

        return get_or_compute_rows("test", list(map(str, ids)), 3, compute_batch, "", 1)

    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(load_rows_as, "first")
        assert first_started.wait(30)
        assert_expected_rows(load_rows_as("second"), ids)
    assert bool(first.exception()) == is_interrupted == (not batches["first"])
    assert sorted(batches["first"] + batches["second"]) == [ids[i : i + 3] for i in ids[::3]]
