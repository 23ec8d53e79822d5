"""Tests of duplicate, negative and multi-file slides in a `folder` dataset."""

import struct

import numpy as np
import pytest
from files import (
    DATASET_TOML,
    build_test_store,
    create_textured_image,
    save_image,
    write_dataset,
    write_geojson,
)
from PIL import Image

from pathal.cli.campaign import check
from pathal.datasets import DatasetError
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.manifest.generation import write_manifest
from pathal.datasets.tile_store import build_store


def test_folder_dataset_rejects_reencoded_duplicate_under_two_patients(tmp_path):
    save_image(tmp_path / "a.png", create_textured_image(128, 64, 0))
    save_image(tmp_path / "b.bmp", create_textured_image(128, 64, 0))
    with pytest.raises(DatasetError, match=r"same image.*a \(patient 1\), b \(patient 2\)"):
        build_test_store(tmp_path, "patient,image\n1,a.png\n2,b.bmp")
    with pytest.raises(DatasetError, match=r"same image.*a \(patient 1\), b \(patient 2\)"):
        check(tmp_path, tmp_path / "out")
    assert len(build_test_store(tmp_path, "patient,image\n1,a.png\n1,b.bmp").tiles) == 4


def build_study_store(directory):
    return build_store(Folder(root=directory).catalog(), "segmentation")


def test_folder_dataset_accepts_zero_mask_if_unannotated_is_background(tmp_path):
    write_dataset(tmp_path, 2)
    with Image.open(tmp_path / "masks/p00-0.png") as mask:
        save_image(tmp_path / "masks/p00-0.png", np.zeros_like(mask))
    assert build_study_store(tmp_path).tiles.slide.nunique() == 3
    dataset_toml = f'unannotated = "background"\nannotations = "masks"\n{DATASET_TOML}'
    (tmp_path / "dataset.toml").write_text(dataset_toml)
    tiles = build_study_store(tmp_path).tiles
    assert (tiles.slide.nunique(), tiles.annotated.all()) == (4, True)
    (tmp_path / "masks/p00-0.png").unlink()
    write_geojson(tmp_path / "masks/p00-0.geojson")
    with pytest.raises(DatasetError, match=r"p00-0\.geojson.*write `negative`"):
        build_study_store(tmp_path)


def test_folder_dataset_labels_negative_slide_as_background(tmp_path):
    save_image(tmp_path / "a.png", create_textured_image(128, 64, 0))
    assert not build_test_store(tmp_path, "image,annotation\na.png,").tiles.annotated.any()
    store = build_test_store(tmp_path, "image,annotation\na.png,Negative")
    assert store.tiles.annotated.all()
    assert store.counts.sum(0).tolist() == [128 * 64, 0, 0, 0, 0]


def write_dicom_level(path, pixels, series, instance):
    """Write a single-frame, uncompressed DICOM level with the elements that OpenSlide requires."""

    def encode_element(group, number, value_representation, value):
        if isinstance(value, str):
            value = value.encode() + (b"\0" if value_representation == "UI" else b" ") * (
                len(value) % 2
            )
        elif isinstance(value, int):
            value = struct.pack("<H" if value_representation == "US" else "<I", value)
        length = (
            struct.pack("<HI", 0, len(value))
            if value_representation == "OB"
            else struct.pack("<H", len(value))
        )
        return struct.pack("<HH", group, number) + value_representation.encode() + length + value

    sop_class_uid, size = "1.2.840.10008.5.1.4.1.1.77.1.6", len(pixels)
    meta = encode_element(2, 2, "UI", sop_class_uid) + encode_element(
        2, 0x10, "UI", "1.2.840.10008.1.2.1"
    )
    fields = [
        (8, 8, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"), (8, 0x16, "UI", sop_class_uid),
        (8, 0x18, "UI", f"{series}.{instance}"), (0x20, 0xE, "UI", series),
        (0x20, 0x9311, "CS", "TILED_FULL"), (0x28, 2, "US", 3), (0x28, 4, "CS", "RGB"),
        (0x28, 6, "US", 0), (0x28, 8, "IS", "1"), (0x28, 0x10, "US", size),
        (0x28, 0x11, "US", size), (0x28, 0x100, "US", 8), (0x28, 0x101, "US", 8),
        (0x28, 0x102, "US", 7), (0x28, 0x103, "US", 0), (0x48, 6, "UL", size),
        (0x48, 7, "UL", size), (0x7FE0, 0x10, "OB", pixels.tobytes()),
    ]  # fmt: skip
    body = b"".join(encode_element(*field) for field in fields)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(128) + b"DICM" + encode_element(2, 0, "UL", len(meta)) + meta + body)


def test_folder_dataset_reads_dicom_series_as_one_slide(tmp_path):
    for case in (7, 8):
        for level in (1, 2):
            pixels = create_textured_image(64, 64, case)[::level, ::level]
            write_dicom_level(tmp_path / f"case{case}/{level}.dcm", pixels, f"2.25.{case}", level)
    write_manifest([tmp_path], None, None, tmp_path)
    assert [entry.slide for entry in Folder(root=tmp_path).catalog().entries] == ["case7", "case8"]
    with pytest.raises(DatasetError, match=r"DICOM series 2\.25\.7 is listed more than once"):
        build_test_store(tmp_path, "image\ncase7/1.dcm\ncase7/2.dcm")
