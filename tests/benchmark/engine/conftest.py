import shutil
from pathlib import Path

import pytest
from files import write_dataset
from studies import make_settings

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.settings import resolve


@pytest.fixture(scope="package")
def plugin_path(tmp_path_factory):
    source = Path(__file__).parents[2] / "support/stub_plugins.py"
    return shutil.copy(source, tmp_path_factory.mktemp("plugins"))


@pytest.fixture(scope="package")
def base_settings(tmp_path_factory, plugin_path):
    """Return the settings of a study of 16 patients with `CountingLearner`."""
    data = write_dataset(tmp_path_factory.mktemp("data"), 16)
    return {"data": data, "learner": f"{plugin_path}:CountingLearner", "strategies": "random"}


@pytest.fixture
def create_context(base_settings):
    return lambda **overrides: ExperimentContext(
        resolve(**make_settings("lab", **base_settings | overrides))
    )
