"""Tests of study directories that contain a user's files, or are copied, edited or corrupted."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from damage import CORRUPTIONS
from files import write_dataset
from light_study import read_directory_contents, run_light_study
from studies import read_study_csv, read_table_bytes

from pathal.benchmark import run
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.study.directory import Study
from pathal.common.errors import PathalError
from pathal.common.study_format import FORMAT_VERSION


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished_study(data_directory, tmp_path_factory):
    return run_light_study(data_directory, tmp_path_factory.mktemp("finished"), seeds=1)


@pytest.fixture
def study_copy(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "copy")


@pytest.fixture(scope="module")
def interrupted_study(data_directory, tmp_path_factory):
    """Return the directory of a study with every file type, interrupted after shal's round 2."""
    directory, append_round = tmp_path_factory.mktemp("interrupted"), Study.append_round

    def append_and_interrupt(study, name, seed, record):
        append_round(study, name, seed, record)
        if name == "shal" and len(study.read_history(name, seed)) == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Study, "append_round", append_and_interrupt)
        run_light_study(data_directory, directory, seeds=1)
    return directory


def write_user_file(path, text="user data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def duplicate_file(path, rng):
    shutil.copy(path, path.with_name(f"{path.stem} (1){path.suffix}"))


@pytest.mark.parametrize("is_symlink", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("data.csv", "study.json", "results.csv", "selections.csv", "models", "runs"),
        *("runs/shal/seed-1.json", "diagnostics/shal/examples.npz"),
        "diagnostics/random/seed-1-round-2.parquet",
    ],
)
def test_run_study_detects_conflicting_file_before_training(
    data_directory, tmp_path, monkeypatch, name, is_symlink
):
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("training started"))
    if "/" not in name:
        monkeypatch.setattr(run, "create_study_context", lambda _: pytest.fail("tiling started"))
    path = write_user_file(tmp_path / "study" / name, '{"format": 1}')
    if is_symlink:
        path.symlink_to(path.rename(tmp_path / "target"))
    with pytest.raises(PathalError, match=re.escape(str(path))):
        run_light_study(data_directory, tmp_path / "study")
    assert path.read_text() == '{"format": 1}' and path.is_symlink() == is_symlink


def test_run_study_preserves_user_files_in_shared_models_directory(
    data_directory, finished_study, tmp_path
):
    names = ("shared/best.pt", "shared/old/a.lock", "b/.lock", "b/runs/notes/seed-0.json")
    user_paths = [write_user_file(tmp_path / name) for name in names]
    for name in "ab":
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "models").symlink_to(tmp_path / "shared")
    other = run_light_study(data_directory, tmp_path / "a", seeds=1, training={"steps": 9})
    same = run_light_study(data_directory, tmp_path / "b", seeds=1)
    assert read_table_bytes(same) == read_table_bytes(finished_study) != read_table_bytes(other)
    assert {path.read_text() for path in user_paths} == {"user data"}


@pytest.mark.parametrize("name", ["data.csv", "results.csv", "selections.csv", "study.json"])
def test_run_study_preserves_edited_output_file(data_directory, finished_study, study_copy, name):
    path = study_copy / name
    text = path.read_text()
    edited = json.dumps(json.loads(text) | {"note": "x"}) if name == "study.json" else text + "x\n"
    path.write_text(edited)
    with pytest.raises(PathalError, match=f"{name}.*Move it away"):
        run_light_study(data_directory, study_copy)
    assert path.read_text() == edited
    path.rename(study_copy / "moved")
    run_light_study(data_directory, study_copy, seeds=1)
    assert read_table_bytes(study_copy) == read_table_bytes(finished_study)


def test_run_study_extends_copy_without_hidden_files(data_directory, study_copy):
    for path in [*study_copy.rglob(".pathal-files"), *study_copy.glob(".study*")]:
        path.unlink()
    assert set(read_study_csv(run_light_study(data_directory, study_copy)).seed) == {0, 1}


def test_run_study_removes_outputs_of_deleted_runs(data_directory, finished_study, tmp_path):
    directory = run_light_study(data_directory, tmp_path, strategy={"shal": {"alpha": 3}})
    (directory / "runs/shal").rename(directory / "runs/shal-old")
    user_path = write_user_file(directory / "diagnostics/shal/notes.txt")
    run_light_study(data_directory, directory, seeds=1, strategies="shal")
    assert b"shal,1," not in read_table_bytes(directory)[0]
    user_path.unlink()
    shutil.rmtree(directory / "runs/random")
    run_light_study(data_directory, directory, seeds=1)
    assert read_table_bytes(directory) == read_table_bytes(finished_study)
    expected = read_directory_contents(finished_study / "diagnostics/shal")
    assert read_directory_contents(directory / "diagnostics/shal").keys() == expected.keys()
    assert Study(directory).read_metadata().config["strategy"] == {}


FILE_PATTERNS = [
    *("study.json", ".study-spare.json", "data.csv", "results.csv", "selections.csv"),
    *(".pathal-files", "runs/random/*.json", "runs/shal/*.json", "diagnostics/*/*.parquet"),
    *("diagnostics/shal/*.npy", "diagnostics/shal/.pathal-files"),
    *("models/*/*round-2*/*.safetensors", "models/*/*/*scores.json"),
]


@pytest.mark.parametrize("pattern", FILE_PATTERNS)
def test_run_study_recovers_identical_tables_after_corruption(
    data_directory, finished_study, interrupted_study, tmp_path, pattern
):
    rng = np.random.default_rng([100, FILE_PATTERNS.index(pattern)])
    for name, corrupt_file in (CORRUPTIONS | {"duplicate": duplicate_file}).items():
        directory = shutil.copytree(interrupted_study, tmp_path / name.replace(" ", "-"))
        corrupt_file(rng.choice(sorted(directory.glob(pattern))), rng)
        try:
            run_light_study(data_directory, directory, seeds=1)
        except PathalError as error:  # following the error's hint must repair the study
            assert name not in ("missing", "duplicate") and "Move it away" in str(error)
            Path(str(error).partition(":")[0]).rename(directory / "moved away")
            run_light_study(data_directory, directory, seeds=1)
        for table in ("results.csv", "selections.csv", "data.csv"):
            expected = (finished_study / table).read_bytes()
            assert (directory / table).read_bytes() == expected, (name, table)
        assert json.loads((directory / "study.json").read_text())["format"] == FORMAT_VERSION
