import pytest

from pathal.benchmark.learners.device import use_torch_threads


@pytest.fixture(autouse=True)
def use_one_thread():
    with use_torch_threads(1):
        yield


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Return an empty cache directory for this test."""
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
