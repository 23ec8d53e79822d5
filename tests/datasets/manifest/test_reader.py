"""Tests of the parsing of `manifest.csv` and `dataset.toml`."""

import pytest
from files import DATASET_TOML, create_flat_image, save_image

from pathal.datasets import DatasetError
from pathal.datasets.manifest.dataset import Folder

MANIFEST = "slide,patient,image,split,mpp\na,007,in/a.png,test,0.5\nb,007,in/b.png,,\nc,Zoë,in/c.png,,0.25\n"


@pytest.fixture
def read_entries(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"in/{name}.png", create_flat_image(8, 8))

    def write_and_read(text, encoding="utf-8", dataset_toml=DATASET_TOML):
        (tmp_path / "manifest.csv").write_bytes(text.encode(encoding))
        (tmp_path / "dataset.toml").write_text(dataset_toml)
        return Folder(root=tmp_path).catalog().entries

    return write_and_read


def test_manifest_keeps_ids_as_text_and_applies_split_to_whole_patient(read_entries):
    assert [(entry.patient, entry.split, entry.mpp) for entry in read_entries(MANIFEST)] == [
        ("007", "test", 0.5),
        ("007", "test", None),
        ("Zoë", "", 0.25),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MANIFEST,
        MANIFEST.replace(",", ";").replace("0.", "0,"),
        MANIFEST.replace(",", "\t"),
        MANIFEST.replace(",", " , "),
        MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace("\n", "\r"),
        MANIFEST.replace("\n", ",,\n,,,,\n\n"),
        MANIFEST.replace("slide,patient,image", "Slide,PATIENT,Image").replace("test", "Test"),
        MANIFEST.replace("/", "\\"),
        MANIFEST.replace("ë", "e\u0308").replace("0.5", "5E-01"),
        *(MANIFEST.replace("patient", name) for name in ("case_id", "Case ID", "subject", "pid")),
        MANIFEST.replace("split", "Set"),
        MANIFEST.replace("split,mpp", "set,mpp,split"),
        MANIFEST.replace("mpp", "mpp,notes").replace("0.25", "0.25,faded"),
        MANIFEST.replace("b,007", "b,7"),
        MANIFEST.replace("b,007", "b,00\u200b7").replace("b.png,", "b.png,auto"),
        "Our cohort, 2026,,,\n" + MANIFEST,
        "sep=;\n" + MANIFEST.replace(",", ";"),
    ],
)
def test_manifest_accepts_spreadsheet_variants(read_entries, text):
    assert read_entries(text) == read_entries(MANIFEST)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MANIFEST.replace("b.png,,", "b.png,pool,"), "patient 007 is in more than one split"),
        (MANIFEST.replace("c.png", "a.png"), r"a\.png is listed more than once"),
        (MANIFEST.replace("patient", "Patinet"), "rename the column"),
        (MANIFEST.replace("patient", "who"), "no patient column.*'who'"),
        (MANIFEST.replace("split", "fold"), "no split column.*'fold'"),
        (MANIFEST.replace("slide,patient", "case,subject"), "any of case, subject"),
        ("patient,case_id,image,split\na,7,in/a.png,\nb,07,in/b.png,\n", "'case id' groups rows"),
        (MANIFEST.replace("b,007", "b,"), "no patient on line 3"),
        ("image,split\nin/a.png,train\nin/b.png,\nin/c.png,test\nin/d.png,\n", "Merged cells"),
        (MANIFEST.replace("Zoë", "1.23457E+11"), "line 4.*rounded"),
        ("image,split,cohort\nin/a.png,external,X\nin/b.png,,X\n", "line 3 names an external"),
        (MANIFEST.replace("Zoë", "#N/A"), "line 4.*not a patient ID"),
        (MANIFEST.replace("b,007,in/b.png,", "b,7,in/b.png,pool"), "more than one split"),
        (MANIFEST.replace("image", "file"), "no header"),
        (MANIFEST.replace("0.25", "0,25"), "more cells"),
        (MANIFEST.replace("0.25", "1000"), "line 4: mpp"),
        (MANIFEST.replace("c.png", "e.png").replace("test", "tset"), r"(?s:tset.*e\.png)"),
    ],
)
def test_manifest_error_includes_file_name_and_cause(read_entries, text, cause):
    with pytest.raises(DatasetError, match=rf"manifest\.csv.*{cause}"):
        read_entries(text)


def test_manifest_accepts_windows_encoding(read_entries):
    assert read_entries(MANIFEST, "cp1252") == read_entries(MANIFEST)


@pytest.mark.parametrize(
    ("dataset_toml", "cause"),
    [
        ("tilesize = 3\n" + DATASET_TOML, "tilesize"),
        (DATASET_TOML + "other = [1]", "two classes"),
        ("tile_size = ", "Invalid"),
        (DATASET_TOML + "all = [3]", "`all`"),
    ],
)
def test_dataset_config_error_includes_file_name_and_cause(read_entries, dataset_toml, cause):
    with pytest.raises(DatasetError, match=rf"dataset\.toml.*{cause}"):
        read_entries(MANIFEST, dataset_toml=dataset_toml)
