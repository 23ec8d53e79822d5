"""Tests that an exported study runs and verifies, and contains no image, secret or local path."""

import shutil
import sys
from pathlib import Path

import pytest
from files import write_dataset
from light_study import LIGHT_LEARNER, read_directory_contents, run_light_study
from studies import read_study_csv, read_table_bytes

from pathal.benchmark.export import export_study
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.provenance import list_installed_packages
from pathal.benchmark.verification import verify_study
from pathal.common.errors import PathalError

STRATEGY_SOURCE = """
from export_helpers import scale

from pathal.strategies import Ranking, Strategy


class Mine(Strategy):
    api_token: str = ""
    server: str = ""
    others: dict = {}

    def rank(self, pool):
        return Ranking.by_score(pool, scale * pool.top_mean(pool.evidence.uncertainty().entropy, 2))
"""


def unload_helpers():
    for name in ("export_helpers", "export_helpers.values"):
        sys.modules.pop(name, None)


@pytest.fixture
def original(tmp_path, monkeypatch):
    """Yield a directory with a dataset, a study, and strategy and learner files named my.py."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(list_installed_packages(), "local-build", "2.0+cpu")
    directory, loaded_modules = tmp_path / "original", sys.modules.copy()
    (directory / "a/export_helpers").mkdir(parents=True)
    (directory / "a/my.py").write_text(STRATEGY_SOURCE)
    (directory / "a/unrelated.py").write_text("")
    (directory / "a/export_helpers/__init__.py").write_text("from .values import scale")
    (directory / "a/export_helpers/values.py").write_text("scale = -1")
    shutil.copy(LIGHT_LEARNER.rpartition(":")[0], directory / "my.py")
    data = write_dataset(directory / "data")
    settings = {
        "learner": f"{directory}/my.py:Light",
        "first_seed": 100,
        "split": {"per_seed": True},
    }
    secrets = {"Mine": {"api_token": "hunter2", "server": "https://me:hunter2@example.invalid"}}
    secrets["Mine"]["others"] = {
        "apiKey": "hunter2",
        "database": "host=db password=hunter2",
        "log": f"sqlite:///{directory}/log.db",
        "name_pattern": r"/case(\d+)/",
        "source": "https://example.invalid/a/b",
    }
    strategies = f"{directory}/a/my.py:Mine"
    run_light_study(data, directory / "study", strategies=strategies, strategy=secrets, **settings)
    run_light_study(data, directory / "study", strategies="random", **settings)
    yield directory
    unload_helpers()
    sys.modules.update(loaded_modules)  # a new user's module makes `run_study` unload the others


def test_export_study_runs_and_verifies_without_original(original, tmp_path):
    expected_tables = read_table_bytes(original / "study")
    result = export_study(original / "study", tmp_path / "export", {})
    assert {key.removeprefix("strategy.Mine.") for key in result.withheld_keys} == {
        "api_token",
        "server",
        *(f"others.{key}" for key in ("apiKey", "database", "log")),
    }
    assert result.code_files == [
        f"code/{name}.py"
        for name in ("export_helpers/__init__", "export_helpers/values", "my", "my_")
    ]
    directory = (tmp_path / "export").rename(tmp_path / "received")
    for name, content in read_directory_contents(directory).items():
        text = content.decode()  # fails for an image or a model
        for private in ("hunter2", str(tmp_path), str(Path(__file__).parents[2])):
            assert private not in text, name
    assert "`inputs/data`" in (directory / "README.md").read_text()
    assert "\nlocal-build==2.0\n" in (directory / "requirements.lock").read_text()
    keys = ["seed", "cohort", "patient"]
    splits = read_study_csv(directory, "splits.csv").set_index(keys)
    patients = read_study_csv(directory, "patient_results.csv").set_index(keys)
    assert set(patients.index) == {key for key in splits.index if key[1] == "test"}

    (directory / "inputs").mkdir()
    (original / "data").rename(directory / "inputs/data")
    shutil.rmtree(original)
    unload_helpers()
    verification = verify_study(directory, None, {"workers": 1}, None)
    assert (verification.repeated_run_count, verification.mismatch) == (4, None)
    config = resolve(directory / "study.toml", workers=1, tracking={"enabled": False})
    assert config.strategy["Mine"]["others"]["name_pattern"] == r"/case(\d+)/"
    run_study(config, tmp_path / "rerun", report=False)
    assert read_table_bytes(tmp_path / "rerun") == read_table_bytes(directory) == expected_tables


def test_export_study_includes_replayed_selections(original, tmp_path):
    settings = {"replay": original / "study", "strategies": "Mine", "first_seed": 100}
    replay = run_light_study(original / "data", tmp_path / "replay", **settings)
    export_study(replay, tmp_path / "export", {})
    data = (original / "data").rename(tmp_path / "data")
    shutil.rmtree(original)
    unload_helpers()
    assert not verify_study(tmp_path / "export", None, {"workers": 1, "data": data}, None).mismatch


def test_export_study_rejects_conflicts_and_changed_inputs(original, tmp_path):
    study = original / "study"
    with pytest.raises(PathalError, match=r"study\.json.*not written by pathal"):
        export_study(study, study, {})
    with pytest.raises(PathalError, match="data changed"):
        export_study(study, tmp_path / "export", {"data": write_dataset(tmp_path / "other", 9)})
    for path in (original / "my.py", original / "a/export_helpers/values.py"):
        source = path.read_text()
        path.write_text(source + "\nedited = True")
        with pytest.raises(PathalError, match=f"{path.name} changed since"):
            export_study(study, tmp_path / "export", {})
        path.write_text(source)
    assert not (tmp_path / "export").exists()
