"""Tests of the patch datasets and their patient IDs."""

from dataclasses import replace

import numpy as np
import pytest
from files import create_flat_image, create_textured_image, save_image

from pathal.datasets import Catalog, DatasetError, Entry, Tiling
from pathal.datasets.adapters.idc import Idc
from pathal.datasets.adapters.patches import PATCH_SPLIT_NOTE, ClassFolders, Kather2016
from pathal.datasets.splits import assign_cohorts
from pathal.datasets.tile_store import build_store


def write_patches(directory, names, size=20):
    for name in names:
        save_image(directory / name, create_flat_image(size, size))


def list_patients(catalog):
    return [entry.patient for entry in catalog.entries]


def count_cohorts_per_patient(catalog):
    store = build_store(catalog, "openset")
    cohorts = assign_cohorts(store, 0.2, 0.2, np.random.default_rng(0))
    assert set(cohorts) == {"pool", "validation", "test"}
    return store.tiles.assign(assigned=cohorts).groupby("patient").assigned.nunique().tolist()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        (r"P\d+", ["a/P1_x.png", "a/P2_x.png", "b/p1_y.png"]),
        (r"/([^_]+)_", ["a/P1_x.png", "a/P2_x.png", "b/P1_y.png"]),
        (r"/(.+)/", ["a/P1/x.png", "a/P2/x.png", "b/P1/x.png"]),
    ],
)
def test_patient_pattern_extracts_patients(tmp_path, pattern, names):
    write_patches(tmp_path / "P9", names)  # directories above the dataset are not matched
    catalog = ClassFolders(root=tmp_path / "P9", patient_pattern=pattern).catalog()
    assert list_patients(catalog) == ["P1", "P2", "P1"]
    assert [entry.label for entry in catalog.entries] == ["a", "a", "b"]
    assert PATCH_SPLIT_NOTE not in catalog.notes


def test_patient_pattern_produces_patient_disjoint_split(tmp_path):
    write_patches(tmp_path, [f"{c}/P{p}_{i}.png" for c in "ab" for p in range(5) for i in range(3)])
    catalog = ClassFolders(root=tmp_path, patient_pattern=r"P\d").catalog()
    assert count_cohorts_per_patient(catalog) == [1] * 5


def test_patient_pattern_raises_if_unmatched_or_invalid(tmp_path):
    write_patches(tmp_path, ["a/P1.png", "a/stray.png"])
    with pytest.raises(DatasetError, match=r"stray\.png: .* finds no patient"):
        ClassFolders(root=tmp_path, patient_pattern=r"P\d").catalog()
    with pytest.raises(ValueError, match="regular expression"):
        ClassFolders(root=tmp_path, patient_pattern="P(")


def test_class_folders_uses_most_common_patch_size(tmp_path):
    write_patches(tmp_path, ["a/0.png"], size=9)
    write_patches(tmp_path, ["a/1.png", "b/2.png"], size=40)
    assert ClassFolders(root=tmp_path).catalog().tiling.tile_size == 40


def test_kather2016_splits_by_patient_only_if_by_patient_is_set(tmp_path):
    names = ["01_TUMOR/1A_CRC-Prim-HE-01_009.tif", "02_STROMA/2B_CRC-Prim-HE-01b.tif"]
    write_patches(tmp_path, names)
    by_patch = Kather2016(root=tmp_path).catalog()
    assert list_patients(by_patch) == names and by_patch.notes == (PATCH_SPLIT_NOTE,)
    assert (
        list_patients(Kather2016(root=tmp_path, by_patient=True).catalog())
        == ["CRC-PRIM-HE-01"] * 2
    )


@pytest.mark.parametrize("archive_name", ["", "IDC_regular_ps50_idx5"])
def test_idc_reads_patients_and_labels_from_directories(tmp_path, archive_name):
    names = [f"{p}/{c}/{p}_idx5_x1_y1_class{c}.png" for p in range(8863, 8868) for c in (0, 1)]
    write_patches(tmp_path / archive_name, names, size=50)
    save_image(tmp_path / archive_name / names[0], create_flat_image(50, 11))
    catalog = Idc(root=tmp_path).catalog()
    assert [(entry.patient, entry.label) for entry in catalog.entries[:2]] == [
        ("8863", "non-IDC"),
        ("8863", "IDC"),
    ]
    assert count_cohorts_per_patient(catalog) == [1] * 5
    assert build_store(catalog, "openset").images[0].shape == (50, 50, 3)


def test_idc_raises_on_unexpected_layout(tmp_path):
    write_patches(tmp_path, ["0/8863_idx5_x1_y1_class0.png"])
    with pytest.raises(DatasetError, match=r"(?s)class0\.png.*Expected layout"):
        Idc(root=tmp_path).catalog()


def test_real_datasets_have_published_patient_counts(real_data_directory):
    assert len(set(list_patients(Idc(root=real_data_directory / "idc").catalog()))) == 279
    kather = Kather2016(root=real_data_directory / "kather2016", by_patient=True).catalog()
    assert len(set(list_patients(kather))) == 10


def create_patch_catalog(directory, *rows):
    """Save one patch for each (pixels, label, split) row, and return their catalog."""
    entries = [
        Entry(str(i), f"p{i}", save_image(directory / f"{i}.png", pixels), split=split, label=label)
        for i, (pixels, label, split) in enumerate(rows)
    ]
    return Catalog(entries, tiling=Tiling(tile_size=16))


def test_build_store_keeps_held_out_duplicate_and_all_blank_patches(tmp_path):
    duplicate, blank = create_textured_image(16, 16, 0), create_flat_image(16, 16)
    rows = [(duplicate, "a", ""), (duplicate, "a", "test"), (blank, "b", ""), (blank, "b", "")]
    store = build_store(create_patch_catalog(tmp_path, *rows), "openset")
    assert store.tiles.slide.tolist() == ["1", "2", "3"]
    assert store.counts.tolist() == [[1, 0], [0, 1], [0, 1]]
    assert np.array_equal(store.images[0], duplicate)
    assert "copies" in store.warnings[-1]


def test_build_store_includes_unlabelled_patch_only_with_keep_unannotated(tmp_path):
    catalog = create_patch_catalog(
        tmp_path,
        (create_textured_image(16, 16, 0), "", ""),
        (create_textured_image(16, 16, 1), "a", ""),
    )
    store = build_store(catalog, "openset", keep_unannotated=True)
    assert (store.tiles.annotated.tolist(), store.counts.tolist()) == ([False, True], [[0], [1]])
    assert build_store(catalog, "openset").tiles.slide.tolist() == ["1"]
    unlabelled = replace(catalog, entries=catalog.entries[:1])
    assert build_store(unlabelled, "openset", keep_unannotated=True).counts.shape == (1, 0)
