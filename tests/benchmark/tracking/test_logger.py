"""Tests that MLflow logs match the study and cannot affect it, on servers that the tests start."""

import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from files import DATASET_TOML, write_dataset
from light_study import make_light_config, read_directory_contents, run_light_study
from scipy import stats
from studies import read_study_csv

from pathal.benchmark.config.schema import TrackingConfig
from pathal.benchmark.study.directory import Study
from pathal.benchmark.tracking import logger, store
from pathal.benchmark.tracking.logger import MlflowLogger
from pathal.benchmark.tracking.metrics import escape_key
from pathal.benchmark.tuning import SEED_OFFSET, tune_strategy
from pathal.common.errors import StudyError

ENABLED = {"enabled": True}
LONG_CLASS_NAME = "Опухоль (" + "низкодифференцированная, " * 9 + "инвазивная)"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write a dataset whose class names have characters, or a length, that MLflow rejects."""
    directory = write_dataset(tmp_path_factory.mktemp("data"))
    text = DATASET_TOML.replace("tumor =", f'"{LONG_CLASS_NAME}" =')
    text = text.replace("stroma =", '"a_b & 50%" =')
    (directory / "dataset.toml").write_text(f'annotations = "masks"\n{text}', "utf-8")
    return directory


@pytest.fixture(scope="module")
def tracked_study(data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracked") / "a study & 100%"
    run_light_study(data_directory, directory)  # untracked, so the next command must backfill
    return run_light_study(data_directory, directory, report=True, tracking=ENABLED)


@pytest.fixture
def log_study(caplog):
    def log_and_return_warnings(directory, **settings):
        caplog.clear()
        with MlflowLogger(Study(directory), TrackingConfig(**settings)) as mlflow_logger:
            mlflow_logger.log_study()
        return "".join(r.getMessage() for r in caplog.records if r.name == logger.__name__)

    return log_and_return_warnings


def create_client(directory):
    uri = store.TrackingStore.from_config(directory, TrackingConfig()).uri
    return store.import_client_class()(uri)


def fetch_runs(directory, statuses=("FINISHED",)):
    """Return the MLflow runs by name, after asserting unique names and the given `statuses`."""
    client = create_client(directory)
    runs = client.search_runs([client.get_experiment_by_name("pathal folder").experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    assert {run.info.status for run in runs} == set(statuses)
    return {run.info.run_name: run for run in runs}


def list_report_figures(directory):
    run_id = fetch_runs(directory)["report"].info.run_id
    return {file.path for file in create_client(directory).list_artifacts(run_id, "report/figures")}


def list_children(runs, name):
    parent_ids = {key: run.data.tags.get("mlflow.parentRunId") for key, run in runs.items()}
    return sorted(key for key in runs if parent_ids[key] == runs[name].info.run_id)


def test_logger_logs_mean_curve_area_and_verdict_to_parent_run(tracked_study):
    runs, client = fetch_runs(tracked_study), create_client(tracked_study)
    rows = read_study_csv(tracked_study).query("cohort == 'test' and `class` == 'all'")
    curves = rows.query("metric == 'dice'").pivot(
        index=["strategy", "seed"], columns="budget", values="value"
    )
    areas = curves.apply(np.trapezoid, axis=1, x=curves.columns) / np.ptp(curves.columns)
    parent = runs["shal"]
    assert list_children(runs, "shal") == ["shal seed 0", "shal seed 1"]
    history = client.get_metric_history(parent.info.run_id, "test/dice")
    assert [point.value for point in history] == pytest.approx(curves.loc["shal"].mean().tolist())
    assert runs["shal seed 1"].data.metrics["test/area"] == pytest.approx(areas["shal", 1])
    assert parent.data.metrics["test/area"] == pytest.approx(areas["shal"].mean())
    p_value = stats.ttest_rel(areas["shal"], areas["random"]).pvalue
    assert parent.data.metrics["test/area_gain_p"] == pytest.approx(p_value) and p_value > 0.05
    assert parent.data.tags["verdict"] == "undecided against random"
    assert parent.data.tags["version.torch"] in torch.__version__
    [environment] = Study(tracked_study).read_metadata().environments
    assert parent.data.tags.get("mlflow.source.git.commit") == environment.get("git_commit")


def test_logger_logs_timestamps_and_losses_of_rounds(tracked_study):
    run, client = fetch_runs(tracked_study)["shal seed 1"], create_client(tracked_study)
    history = Study(tracked_study).read_history("shal", 1)
    assert run.info.start_time == round(1000 * history[0]["times"][0])
    assert run.info.end_time == round(1000 * history[-1]["times"][1])
    modified_time = Study(tracked_study).get_run_path("shal", 1).stat().st_mtime
    assert run.info.start_time < run.info.end_time == pytest.approx(1000 * modified_time, abs=5000)
    points = client.get_metric_history(run.info.run_id, "train/loss_by_step")
    losses = [loss for record in history for _, loss in record["losses"]]
    assert [(point.step, point.value) for point in points] == list(enumerate(losses, 1))
    assert len(losses) == 3 * 2 and run.data.metrics["train/loss"] == losses[-1] > 0


@pytest.mark.parametrize(
    ("error", "status"), [(StudyError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_logger_terminates_and_resumes_unfinished_run(
    data_directory, tracked_study, tmp_path, monkeypatch, error, status
):
    directory, append_round = shutil.copytree(tracked_study, tmp_path / "copy"), Study.append_round
    settings = {"strategies": "entropy", "seeds": 1, "workers": 1, "tracking": ENABLED}

    def stop_after_round(*arguments):
        append_round(*arguments)
        raise error("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Study, "append_round", stop_after_round)
        with pytest.raises(error):
            run_light_study(data_directory, directory, **settings)
    if error is KeyboardInterrupt:  # it drops pending writes, so interrupt after the round's
        is_logged = threading.Event()
        with pytest.raises(error), MlflowLogger(Study(directory), TrackingConfig()) as interrupted:
            interrupted.log_runs([("entropy", 0)])
            interrupted._queue.put(lambda _: is_logged.set())
            is_logged.wait(60)
            raise error
    stopped_runs = fetch_runs(directory, [status])
    assert stopped_runs.keys() == {"entropy", "entropy seed 0"}
    run_light_study(data_directory, directory, **settings)
    runs = fetch_runs(directory)
    assert all(runs[name].info.run_id == run.info.run_id for name, run in stopped_runs.items())


def test_logger_nests_seed_runs_under_trial_runs(data_directory, tmp_path):
    config = make_light_config(data_directory, strategies="shal", tracking=ENABLED)
    tune_strategy(config, tmp_path, 2, [])
    runs, client = fetch_runs(tmp_path / "trials"), create_client(tmp_path / "trials")
    children = list_children(runs, "trial 1")
    assert children == [f"trial 1 seed {SEED_OFFSET + seed}" for seed in (0, 1)]
    areas = [runs[name].data.metrics["validation/area"] for name in ("trial 1", *children)]
    expected = read_study_csv(tmp_path, "trials.csv").area[1]
    assert [areas[0], np.mean(areas[1:])] == pytest.approx([expected] * 2)
    artifacts = client.list_artifacts(runs["report"].info.run_id)
    assert "sensitivity.png" in [file.path for file in artifacts]


def test_logger_logs_each_run_once(tracked_study, log_study):
    runs, client = fetch_runs(tracked_study), create_client(tracked_study)
    assert len(runs) == 2 * 3 + 1 and not log_study(tracked_study)
    run_ids = [run.info.run_id for run in runs.values()]
    assert [run.info.run_id for run in fetch_runs(tracked_study).values()] == run_ids
    run = runs["shal seed 1"]
    rows = read_study_csv(tracked_study).query("strategy == 'shal' and seed == 1")
    expected = rows.query("cohort == 'test' and `class` == 'a_b & 50%' and metric == 'dice'").value
    history = client.get_metric_history(run.info.run_id, f"test/dice/{escape_key('a_b & 50%')}")
    assert [metric.step for metric in history] == [1, 2, 3]
    assert [metric.value for metric in history] == pytest.approx(expected.tolist())
    assert run.data.params["parameters.alpha"] == "1.0"
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["selections.csv"]


def test_logger_syncs_copied_recomputed_and_deleted_runs(data_directory, tracked_study, tmp_path):
    original_figures = list_report_figures(tracked_study)
    original_artifacts = read_directory_contents(tracked_study / "mlflow-artifacts")
    directory = shutil.copytree(tracked_study, tmp_path / "copy")
    run_light_study(data_directory, directory, report=True, tracking=ENABLED)

    shutil.rmtree(directory / "runs/shal")
    definitions = {"shal": {"alpha": 2}}
    run_light_study(data_directory, directory, seeds=1, strategy=definitions, tracking=ENABLED)
    runs = fetch_runs(directory)
    assert runs.keys() == {
        "report",
        "random",
        "random seed 0",
        "random seed 1",
        "shal",
        "shal seed 0",
    }
    assert (
        list_children(runs, "shal") == ["shal seed 0"] and "verdict" not in runs["shal"].data.tags
    )
    assert all(run.info.artifact_uri.startswith(directory.as_uri()) for run in runs.values())
    assert runs["shal seed 0"].data.params["parameters.alpha"] == "2.0"
    assert list_report_figures(directory) == original_figures

    shutil.rmtree(directory / "runs/shal")
    (directory / "report/figures/private.txt").write_text("user data")
    run_light_study(data_directory, directory, report=True, strategies="random", tracking=ENABLED)
    assert list_report_figures(directory) < original_figures
    assert read_directory_contents(tracked_study / "mlflow-artifacts") == original_artifacts


def test_logger_suggests_fix_for_each_local_store_failure(
    tracked_study, tmp_path, log_study, monkeypatch
):
    directory = shutil.copytree(tracked_study, tmp_path / "study")
    database_path = directory / "mlflow.db"
    valid = database_path.read_bytes()
    foreign = valid.replace(b"pathal.store", b"another.tool")  # without pathal's owner tag
    for content in (foreign, b"", bytes(len(valid)), valid[: len(valid) // 2]):
        database_path.write_bytes(content)
        assert "away" in log_study(directory) and database_path.read_bytes() == content
    database_path.unlink()

    def simulate_full_disk(uri):
        Path(unquote(uri.removeprefix("sqlite:///"))).write_bytes(valid[:5000])
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "import_client_class", lambda: simulate_full_disk)
        assert "No space left" in log_study(directory) and not list(directory.glob("*.db"))
    assert not log_study(directory) and len(fetch_runs(directory)) == 6

    client = create_client(directory)
    client.delete_experiment(client.get_experiment_by_name("pathal folder").experiment_id)
    assert "tracking.experiment=NAME" in log_study(directory)
    assert not log_study(directory, experiment="another")
    assert "sqlite:///FILE" in log_study(directory, uri=(tmp_path / "mlruns").as_uri())


def test_logger_omits_password_from_warnings(tracked_study, log_study, capsys, caplog):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"me:sesame@127.0.0.1:{server.server_port}"
        for uri in (f"http://{address}", f"nonsense://{address}"):
            assert "MLflow failed" in log_study(tracked_study, uri=uri)
            assert "sesame" not in caplog.text + capsys.readouterr().err
        server.shutdown()


def test_logger_times_out_without_blocking_runs(data_directory, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logger, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:  # listens, and never responds
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        run_light_study(data_directory, tmp_path, tracking=ENABLED | {"uri": uri})
        connection, _ = server.accept()
        connection.close()
    assert len(Study(tmp_path).list_runs()) == 4 and "no response" in caplog.text
