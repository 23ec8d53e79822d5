"""Tests that a study is resumed only with the same config, data and results version."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from files import create_feature, create_square_ring, save_image, write_dataset, write_geojson
from light_study import read_directory_contents, run_light_study
from PIL import Image
from studies import read_study_csv, read_table_bytes

from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.benchmark.study import provenance
from pathal.benchmark.study.directory import Study
from pathal.benchmark.study.resume import list_differences
from pathal.common.errors import StudyError

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / "data")


def test_run_study_rejects_changed_config_or_data(data_directory, tmp_path):
    directory = run_light_study(data_directory, tmp_path / "study")
    expected = read_table_bytes(directory)
    for overrides, message in [
        ({"budget": {"step": 3}}, r"budget.step was \[2\] and is now \[3\]"),
        ({"training": {"steps": 31}}, "training.steps"),
        ({"runtime": {"threads": 2}}, "runtime.threads"),
        ({"strategy": {"shal": {"alpha": 2}}}, "parameters of strategy shal"),
    ]:
        with pytest.raises(StudyError, match=message):
            run_light_study(data_directory, directory, **overrides)
    moved_data = shutil.copytree(data_directory, tmp_path / "moved")
    assert read_table_bytes(run_light_study(moved_data, directory)) == expected

    mask_path = data_directory / "masks/p03-0.png"
    pixels = np.array(Image.open(mask_path))
    pixels[20, 20] ^= 3
    save_image(mask_path, pixels)
    with pytest.raises(StudyError, match="data changed"):
        run_light_study(data_directory, directory)
    assert read_table_bytes(directory) == expected


def test_run_study_rejects_other_results_version(data_directory, tmp_path, monkeypatch):
    directory = run_light_study(data_directory, tmp_path / "study", seeds=1)
    monkeypatch.setattr(provenance, "RESULTS_VERSION", provenance.RESULTS_VERSION + 1)
    with pytest.raises(StudyError, match="another version of pathal"):
        run_light_study(data_directory, directory)


@pytest.mark.parametrize("name", ["study-1", "study-2"])
def test_run_study_rejects_old_format_but_restores_its_tables(tmp_path, name):
    directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "study")
    (directory / "results.csv").unlink()  # as after a killed command; the report needs the file
    with pytest.raises(StudyError, match="another version of pathal"):
        run_study(resolve(**Study(directory).read_metadata().config | {"seeds": 2}), directory)
    expected = read_directory_contents(STORED_DIRECTORY / name)
    assert read_directory_contents(directory).items() >= expected.items()


def test_run_study_rejects_roi_annotations_if_unannotated_is_background(data_directory, tmp_path):
    (data_directory / "masks/p03-0.png").unlink()
    roi_path = data_directory / "batch-1/p03-0.suggested.geojson"
    roi_path.parent.mkdir()
    write_geojson(roi_path, create_feature("Tumor", create_square_ring(16, 0, 16)))
    background = {"unannotated": "background"}
    with pytest.raises(StudyError, match=r"p03-0\.suggested\.geojson.*unannotated=ignore"):
        run_light_study(data_directory, tmp_path / "study", segmentation=background)
    assert "p03-0" in (run_light_study(data_directory, tmp_path / "study") / "data.csv").read_text()
    roi_path.rename(data_directory / "masks/p03-0.geojson")
    reviewed = run_light_study(data_directory, tmp_path / "reviewed", segmentation=background)
    assert len(read_study_csv(reviewed))


def test_list_differences_uses_defaults_for_missing_keys(data_directory, tmp_path):
    study = Study(run_light_study(data_directory, tmp_path / "study", seeds=1))
    stored, current = study.read_metadata(), study.read_metadata()
    del stored.config["oracle"], stored.config["budget"]["candidates"]
    assert list_differences(stored, current) == []
    current.config["oracle"]["noise"] = 0.1
    assert list_differences(stored, current) == ["config: oracle.noise was 0.0 and is now 0.1"]
