"""Tests that `verify_study` accepts an unmodified study, or else reports the first difference."""

import shutil

import numpy as np
import pytest
from files import save_image, write_dataset
from light_study import run_light_study
from PIL import Image
from studies import run_small_study
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.study.agreement import compare_studies
from pathal.benchmark.study.directory import Study
from pathal.benchmark.verification import VerificationResult, verify_study
from pathal.cli.benchmark import verify
from pathal.common.errors import PathalError
from pathal.datasets.tile_store import TileImages


def test_verify_study_detects_edited_tables_runs_and_data(tmp_path):
    directory = run_light_study(write_dataset(tmp_path / "data"), tmp_path / "study")
    results_path = directory / "results.csv"
    assert verify_study(directory, None, {"workers": 1}, None) == VerificationResult(4, 4, None, [])

    results_path.write_text(results_path.read_text()[:-1] + "1\n")
    mismatch = verify_study(directory, 1, {"workers": 1}, None).mismatch
    assert (mismatch.kind, mismatch.path) == ("stale_table", results_path)
    assert "shal,1,3" in mismatch.stored_line
    assert mismatch.stored_line == f"{mismatch.computed_line}1"

    # The run file and the table are edited consistently, so only retraining detects it.
    results_path.unlink()
    study = Study(directory)
    history = study.read_history("shal", 0)
    history[-1]["scores"][0][3] += 0.01
    study.get_run_path("shal", 0).unlink()
    for record in history:
        study.append_round("shal", 0, record)
    study.write_tables()
    mismatch = verify_study(directory, None, {"workers": 1}, None).mismatch
    assert (mismatch.kind, mismatch.path) == ("rerun", results_path)
    assert "shal,0,3" in mismatch.stored_line

    image_path = tmp_path / "data/images/p05-1.png"
    pixels = np.array(Image.open(image_path))
    pixels[20, 20] ^= 3
    save_image(image_path, pixels)
    mismatch = verify_study(directory, 1, {"workers": 1}, None).mismatch
    assert mismatch.kind == "data" and "p05-1" in mismatch.computed_line


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verified")
    return run_light_study(write_dataset(directory / "data"), directory / "study", first_seed=100)


def copy_with_edit(directory, copy_directory, edit_record, seeds=(100,)):
    """Copy the study, and edit shal's last round consistently in its run files and tables."""
    study = Study(shutil.copytree(directory, copy_directory))
    for seed in seeds:
        history = study.read_history("shal", seed)
        edit_record(history[-1])
        study.get_run_path("shal", seed).unlink()
        for record in history:
            study.append_round("shal", seed, record)
    study.write_tables()
    return study


def add_to_scores(amount, cohort="test"):
    def edit_record(record):
        for row in record["scores"]:
            row[3] += amount if row[0] == cohort else 0

    return edit_record


def add_rounding_errors(record):
    add_to_scores(3e-5)(record)
    record["picks"] = {name: score + 3e-5 for name, score in reversed(record["picks"].items())}


def test_verify_study_accepts_rounding_errors_unless_exact(finished_study, tmp_path):
    directory = copy_with_edit(finished_study, tmp_path / "copy", add_rounding_errors).directory
    agreement = verify_study(directory, None, {"workers": 1}, 0.001).agreement
    assert agreement.is_accepted and agreement.overall_difference.value == pytest.approx(3e-5)
    assert agreement.round_count == 12 and agreement.verdicts.keys() == {"shal"}
    assert (
        verify_study(directory, 1, {"workers": 1}, 0.001).agreement.verdicts == agreement.verdicts
    )
    assert verify_study(directory, None, {"workers": 1}, None).mismatch.kind == "rerun"


def test_verify_command_rejects_edit_above_default_tolerance(finished_study, tmp_path):
    directory = copy_with_edit(finished_study, tmp_path / "copy", add_to_scores(0.006)).directory
    with pytest.raises(PathalError, match=r"(?s)NOT verified.*0\.006 .*shal, seed 100, round 3"):
        verify(directory, workers=1)


@pytest.mark.parametrize(
    ("edit_record", "do_selections_agree", "do_curves_agree"),
    [
        (add_to_scores(0.002), True, False),
        (
            lambda record: record.update(scores=[x for x in record["scores"] if x[1] != "tumor"]),
            True,
            False,
        ),
        (add_to_scores(1, "query"), False, True),
        (lambda record: record["scores"].pop(0), True, False),
        (lambda record: record["patient_scores"]["test"].popitem(), True, False),
        (lambda record: record["picks"].popitem(), False, True),
        (lambda record: record.update(tiles=1), False, True),
    ],
)
def test_compare_studies_rejects_edited_round(
    finished_study, tmp_path, edit_record, do_selections_agree, do_curves_agree
):
    edited = copy_with_edit(finished_study, tmp_path / "copy", edit_record)
    agreement = compare_studies(edited, Study(finished_study), edited.list_runs(), 0.001)
    assert not agreement.is_accepted and agreement.do_curves_agree == do_curves_agree
    assert agreement.differing_rounds == (
        [] if do_selections_agree else ["shal, seed 100, round 3"]
    )


def test_compare_studies_rejects_changed_verdict(finished_study, tmp_path):
    edited = copy_with_edit(finished_study, tmp_path / "copy", add_to_scores(100), (100, 101))
    agreement = compare_studies(edited, Study(finished_study), edited.list_runs(), 1000)
    assert agreement.do_curves_agree and not agreement.is_accepted
    assert agreement.changed_verdicts == {"shal": ("better", "no evidence")}


def test_verify_study_recomputes_cached_features(tmp_path, monkeypatch):
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    settings = {"data": write_dataset(tmp_path / "data"), "encoder": create_tiny_encoder(tmp_path)}
    settings |= {"seeds": 1, "strategies": "random", "ceiling": False}
    with monkeypatch.context() as patch:  # caches wrong features under valid checksums
        patch.setattr(TileImages, "__getitem__", lambda *_: np.zeros((64, 64, 3), np.uint8))
        patch.setattr("pathal.datasets.tile_store.find_duplicate_slides", lambda *_: [])
        directory = run_small_study(tmp_path / "study", "lab", **settings)
    mismatch = verify_study(directory, None, {"workers": 1}, None).mismatch
    assert (mismatch.kind, mismatch.path.name) == ("rerun", "results.csv")
