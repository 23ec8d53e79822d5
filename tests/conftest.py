import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Set PATHAL_CACHE to one temporary directory for all workers; unset MLFLOW_TRACKING_URI."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATHAL_CACHE", str(base_directory / "cache"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data_directory():
    default = Path(__file__).parents[2] / "shared/data"
    directory = Path(os.environ.get("PATHAL_REAL_DATA") or default)
    if not directory.is_dir():
        pytest.skip("needs the public data that docs/development.md lists, in PATHAL_REAL_DATA")
    return directory
