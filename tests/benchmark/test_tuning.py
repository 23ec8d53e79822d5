"""Tests of `tune_strategy`: resumption, isolation from the test split, and the tuned config."""

import numpy as np
import pytest
from files import save_image, write_dataset
from light_study import make_light_config, read_directory_contents
from PIL import Image
from studies import read_study_csv

from pathal.benchmark import tuning
from pathal.benchmark.config.factories import create_strategy
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.execution.job import RunJob
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.directory import Study
from pathal.benchmark.tuning import SEED_OFFSET, tune_strategy
from pathal.common.errors import PathalError, StudyError


@pytest.fixture
def config(tmp_path):
    splits = ["test", "test", "validation", "validation"]
    return make_light_config(write_dataset(tmp_path / "data", splits=splits), strategies="shal")


def get_cohort_patients(config, seed=0):
    context = ExperimentContext(config)
    split, patients = context.get_seed_context(seed).split, context.data.store.tiles.patient
    cohorts = {"pool": split.pool, **split.held_out}
    return {name: set(patients[tiles]) for name, tiles in cohorts.items()}


def test_tune_strategy_resumes_without_repeats_and_ignores_test_split(
    config, tmp_path, monkeypatch
):
    trainings, fit = [], Trainer.fit

    def record_and_fit(trainer, labels, *arguments, **options):
        trainings.append((trainer.seed, *labels.tiles))
        return fit(trainer, labels, *arguments, **options)

    monkeypatch.setattr(Trainer, "fit", record_and_fit)
    tune_strategy(config, tmp_path / "reference", 7, [])
    trials = read_study_csv(tmp_path / "reference", "trials.csv")
    assert trials.alpha[:2].tolist() == [1, 0] and trials.alpha.nunique() == 7
    assert len(trainings) == len(set(trainings)) < 7 * 2 * 2
    study = Study(tmp_path / "reference/trials")
    records = [record for run in study.list_runs() for record in study.read_history(*run)]
    assert {row[0] for record in records for row in record["scores"]} == {"validation", "query"}
    assert min(seed for _, seed in study.list_runs()) >= SEED_OFFSET

    for path in config.data.glob("*/p0[01]-*.png"):  # the test patients' images and masks
        save_image(path, np.array(Image.open(path))[::-1].copy())
    calls, run_rounds = [], RunJob.run_rounds

    def interrupt_eighth_job(job, *arguments):
        calls.append((job.name, job.seed))
        if len(calls) == 8:
            raise KeyboardInterrupt
        run_rounds(job, *arguments)

    monkeypatch.setattr(RunJob, "run_rounds", interrupt_eighth_job)
    directory = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        tune_strategy(config, directory, 7, [])
    tune_strategy(config, directory, 7, [])
    assert len(calls) == len(set(calls)) + 1
    assert read_study_csv(directory, "trials.csv").equals(trials)
    tune_strategy(config, directory, 3, [])
    assert read_study_csv(directory, "trials.csv").equals(trials)
    with pytest.raises(StudyError, match="another strategy, range or seeds"):
        tune_strategy(config, directory, 7, ["alpha=0:2"])


def test_tuned_config_compares_tuned_and_untuned_strategy(config, tmp_path):
    tune_strategy(config, tmp_path / "tuning", 4, ["alpha=2:3", "top_k=1,2", "targets"])
    tuned_config = resolve(tmp_path / "tuning/tuned.toml")
    assert create_strategy(tuned_config, "shal").top_k == 20
    run_study(tuned_config, tmp_path / "study", report=False)
    assert set(read_study_csv(tmp_path / "study").strategy) == {"random", "shal", "shal-tuned"}
    assert (tmp_path / "tuning/sensitivity.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("name", ["tuned.toml", "trials.csv", "sensitivity.pdf", "trials"])
def test_tune_strategy_detects_conflicting_file_before_tiling(config, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tuning, "ExperimentContext", lambda _: pytest.fail("tiling started"))
    (tmp_path / name).write_text("user data")
    with pytest.raises(PathalError, match=f"{name}: not .*Move it away"):
        tune_strategy(config, tmp_path, 2, [])
    assert (tmp_path / name).read_text() == "user data"


def test_tuned_config_fixes_split_and_omits_password(tmp_path):
    data_directory, path = write_dataset(tmp_path / "data"), tmp_path / "tuning/tuned.toml"
    tracking = {"uri": "http://me:sesame@127.0.0.1:1"}  # tracking stays disabled
    config = make_light_config(data_directory, strategies="shal", seeds=1, tracking=tracking)
    tune_strategy(config, path.parent, 2, [])
    contents = read_directory_contents(path.parent)
    assert not [name for name, content in contents.items() if b"sesame" in content]
    original_split = get_cohort_patients(config)
    assert get_cohort_patients(resolve(path)) == original_split

    write_dataset(data_directory, 14)
    assert (
        get_cohort_patients(config)["test"] & original_split["pool"]
    )  # a resampled split would leak
    expected = original_split | {"pool": original_split["pool"] | {"p12", "p13"}}
    assert get_cohort_patients(resolve(path)) == expected
    assert get_cohort_patients(resolve(path, split={"per_seed": True}), 3) == expected

    pool_patient = min(original_split["pool"])
    write_dataset(data_directory, 14, splits=[""] * int(pool_patient[1:]) + ["test"])
    with pytest.raises(StudyError, match=f"now tests on {pool_patient}"):
        get_cohort_patients(resolve(path))
