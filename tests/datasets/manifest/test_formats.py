"""Tests of workbook manifests, duplicate patches and invalid manifests."""

import pytest
from files import DATASET_TOML, build_test_store, create_textured_image, save_image
from workbooks import write_workbook

from pathal.common.errors import DatasetError
from pathal.datasets.base import Catalog, Entry
from pathal.datasets.tile_store import build_store


@pytest.fixture
def directory(tmp_path):
    for name in ("a.png", "a.tif"):
        save_image(tmp_path / name, create_textured_image(64, 64, 100))
    (tmp_path / "dataset.toml").write_text(DATASET_TOML)
    return tmp_path


def test_find_manifest_accepts_workbook_and_rejects_conflicting_csv(directory):
    write_workbook(directory / "manifest.xlsx", [["patient", "image"], [7, "a.png"]])
    assert build_test_store(directory).tiles.patient.tolist() == ["7"]
    assert len(build_test_store(directory, "patient,image\n7,a.png").tiles) == 1
    with pytest.raises(DatasetError, match=r"manifest\.xlsx differ"):
        build_test_store(directory, "patient,image\n8,a.png")


def test_build_store_deduplicates_patch_stored_in_two_formats(directory):
    save_image(directory / "b.png", create_textured_image(64, 64, 101))
    entries = [Entry(n, n, directory / n, label="tumor") for n in ("a.png", "a.tif", "b.png")]
    assert build_store(Catalog(entries), "openset").tiles.slide.tolist() == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("image,annotation\na.png,neg", "Write `negative`"),
        ('image,notes\na.png,"faded\na.tif,', "line 2 has an unclosed quote"),
        ("slide,image\na,a.png\nb,a.tif", "same image is listed under several patients"),
    ],
)
def test_build_store_raises_on_invalid_manifest(directory, manifest, message):
    with pytest.raises(DatasetError, match=message):
        build_test_store(directory, manifest)
