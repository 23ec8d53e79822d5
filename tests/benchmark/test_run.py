"""Tests of `run_study`: replays, early validation, and studies of earlier formats."""

import shutil
from pathlib import Path

import pytest
from files import write_dataset
from light_study import LIGHT_SETTINGS, make_light_config, run_light_study
from studies import read_study_csv, read_table_bytes

from pathal.benchmark.engine.selection import compute_budget_schedule
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.execution.estimation import estimate_study
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.directory import Study
from pathal.benchmark.verification import verify_study
from pathal.common.errors import ReportError, StudyError
from pathal.common.study_format import FORMAT_VERSION
from pathal.reports.build import write_report

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
LOCAL_SETTINGS = {"workers": 1, "tracking": {"enabled": False}}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def test_replay_trains_on_source_selections(data_directory, tmp_path):
    source = run_light_study(data_directory, tmp_path / "source")

    def run_replay(name, **overrides):
        config = resolve(replay=source, **LOCAL_SETTINGS, **LIGHT_SETTINGS | overrides)
        run_study(config, tmp_path / name, report=False)
        return tmp_path / name

    assert read_study_csv(run_replay("same")).equals(read_study_csv(source))
    one_round = run_replay("one-round", strategies="shal", budget={"initial": 4, "rounds": 1})
    expected = read_study_csv(source, "selections.csv").query("strategy == 'shal' and round <= 2")
    assert read_study_csv(one_round, "selections.csv").unit.tolist() == expected.unit.tolist()
    assert verify_study(one_round, None, {"workers": 1}, None).mismatch is None
    config = resolve(replay=source, budget={"initial": 4, "rounds": 1})
    run_count = len(config.strategies) * config.seeds
    assert f"Trainings:  {run_count}, at budgets 4\n" in estimate_study(config, tmp_path / "new")
    with pytest.raises(StudyError, match=r"budgets are \[2, 4, 6\]"):
        run_replay("other-budget", budget={"initial": 5})


def test_replay_truncates_step_list_to_requested_rounds(data_directory, tmp_path):
    budget = {"initial": 2, "step": [1, 3], "rounds": 3}
    source = run_light_study(data_directory, tmp_path, budget=budget)
    for budget, expected in (({"initial": 3, "rounds": 1}, [3]), ({"rounds": 2}, [2, 3])):
        config = resolve(replay=source, budget=budget, **LOCAL_SETTINGS)
        assert compute_budget_schedule(config.budget, 100) == expected


def test_run_study_validates_report_settings_before_writing(data_directory, tmp_path):
    config = make_light_config(data_directory, report={"against": "shall"})
    with pytest.raises(ReportError, match="shall"):
        run_study(config, tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_stored_study_supports_tables_report_and_replay(format_version, tmp_path):
    sample = STORED_DIRECTORY / f"study-{format_version}"
    directory = shutil.copytree(sample, tmp_path / "study")
    assert Study(directory).read_metadata().format == format_version
    Study(directory).write_tables()
    for table in sample.glob("*.csv"):
        assert (directory / table.name).read_bytes() == table.read_bytes()
    assert "shal" in write_report(directory)
    config = resolve(replay=directory, **LOCAL_SETTINGS, **LIGHT_SETTINGS)
    run_study(config, tmp_path / "replay", report=False)
    assert read_table_bytes(tmp_path / "replay")[1] == read_table_bytes(sample)[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"passes": 1}, "shal compares dropout passes, but passes is 1"),
        ({"learner": "probe", "training": {"dropout": 0}}, "but training.dropout is 0"),
        (
            {"learner": f"{Path(__file__).parents[2]}/examples/learner.py:Colours"},
            "Colours has no dropout passes for shal.*--strategy random$",
        ),
    ],
)
def test_run_study_rejects_unsupported_strategy_before_training(
    tmp_path, monkeypatch, overrides, message
):
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("training started"))
    with pytest.raises(StudyError, match=message):
        run_light_study(write_dataset(tmp_path / "data"), tmp_path / "study", **overrides)


def test_replay_keeps_resolution_of_source(tmp_path):
    write_dataset(tmp_path / "data")
    source = run_light_study(tmp_path / "data", tmp_path / "source", seeds=1, strategies="random")
    metadata = Study(source).read_metadata()
    metadata.facts["tiling"]["mpp"] = 1.0  # as `mpp = "auto"` gives with the default encoder
    Study(source).write_metadata(metadata)
    assert resolve(replay=source, encoder={"name": "uni"}).tiling["mpp"] == 1.0
