"""Tests that `init` and `check` read or report every possible slide or label file."""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from files import (
    DATASET_TOML,
    create_feature,
    create_square_ring,
    create_textured_image,
    read_labels,
    save_image,
    write_geojson,
)
from slide_files import write_dicom_level, write_scenes, write_sparse_tiff, write_tiff

from pathal.datasets import DatasetError
from pathal.datasets.annotations.geojson import format_suggestion_geojson
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.manifest.generation import write_manifest
from pathal.datasets.manifest.reader import read_manifest
from pathal.datasets.manifest.slide_search import find_images_and_labels
from pathal.datasets.manifest.validation import validate_dataset
from pathal.datasets.tile_store import NEGATIVE_SLIDE_HINT, build_store

IMAGES = [create_textured_image(64, 64, seed) for seed in range(100, 108)]
SQUARE = create_feature("Tumor", create_square_ring(0, 0, 10))


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def run_init():
    return "\n".join(write_manifest([Path("raw")], None, None, Path("lab")).notes)


def run_check():
    return validate_dataset(Path("lab"), Path("checked"))


def list_slides():
    return [entry.slide for entry in read_manifest(Path("lab/manifest.csv"))[0]]


def test_init_reads_or_reports_every_slide_format():
    write_tiff(Path("raw/b.qptiff"), IMAGES[0])
    write_dicom_level(Path("raw/e/IM000001"), IMAGES[1])
    write_tiff(Path("raw/GT/g.tif"), IMAGES[2])
    write_tiff(Path("raw/GT/h.tif"), IMAGES[3], compression="jpeg")
    write_tiff(Path("raw/AT2/h.tif"), IMAGES[4])
    save_image(Path("raw/GT/orphan.jpg"), np.tri(64, dtype=np.uint8) * 255)
    write_tiff(Path("raw/c.vsi"), IMAGES[5]), write_tiff(Path("raw/i.raw"), IMAGES[6], tile=None)
    for name in ("d.isyntax", "f.ome.zarr/0/0.0.0", "j/zarr.json", "_c_/a.ets", "notes.docx"):
        write_text(f"raw/{name}", "{}")
    notes = run_init()
    assert list_slides() == ["../raw/AT2/h.tif", "g", "../raw/GT/h.tif", "b", "IM000001"]
    skipped = [line.split(": ")[1] for line in notes.splitlines() if line.startswith("Left out")]
    assert [Path(p).name for p in skipped] == ["c.vsi", "d.isyntax", "f.ome.zarr", "i.raw", "j"]
    assert "isyntax2raw" in notes and "orphan.jpg" in notes
    assert run_check().errors == []


def test_find_images_and_labels_classifies_label_directory_by_metadata_not_texture():
    noise = np.random.default_rng(100).integers(1, 5, (64, 64, 1), np.uint8)
    speckled_mask = noise * np.uint8([50, 0, 0])
    images = [write_tiff(Path(f"raw/{name}.tif"), IMAGES[0]) for name in ("GT/b", "a")]
    write_tiff(Path("raw/GT/a.tif"), speckled_mask)
    write_tiff(Path("raw/GT/c_mask.tif"), speckled_mask)
    write_tiff(Path("raw/GT/d.tif"), noise[..., 0])
    assert find_images_and_labels([Path("raw")], None).images == [p.resolve() for p in images]


def test_find_images_and_labels_raises_on_ambiguous_images_in_label_directory():
    image = save_image(Path("raw/GT/a.png"), IMAGES[0]).resolve()
    with pytest.raises(DatasetError, match=r"GT/a\.png.*pass that directory itself"):
        find_images_and_labels([Path("raw")], None)
    assert find_images_and_labels([Path("raw"), Path("raw/GT")], None).images == [image]


def test_find_images_and_labels_reports_slide_archives():
    write_tiff(Path("raw/a.tif"), IMAGES[0])
    for name, member in {"a": "a.geojson", "b": "b/b.mrxs", "c.ome.zarr": ".zattrs"}.items():
        with ZipFile(f"raw/{name}.zip", "w") as archive:
            archive.writestr(member, "{}")
    for name in ("d.svs.gz", "e.tar.gz", "f.geojson.gz"):
        write_text(f"raw/{name}", "")
    result = find_images_and_labels([Path("raw")], None)
    names = [Path(error.partition(": an archive")[0]).name for error in result.errors]
    assert names == ["b.zip", "c.ome.zarr.zip", "d.svs.gz", "e.tar.gz"]
    assert {path.name for path in result.labels} == {"a.zip", "f.geojson.gz"}


def test_init_lists_scenes_as_slides_of_one_patient():
    write_scenes(Path("raw/a.ome.tif"), ("Scene #1", IMAGES[0], 1), ("Scene #2", IMAGES[1], 1))
    write_geojson(Path("raw/a.ome.tif - Scene #2.geojson"), SQUARE)
    assert "Scenes, each listed as a slide (2)" in run_init()
    assert run_check().areas == [("a.ome#2", "Tumor", 100)]
    write_text("lab/manifest.csv", "image\n../raw/a.ome.tif#1\n../raw/a.ome.tif#2")
    store = build_store(Folder(root=Path("lab")).catalog(), "segmentation", keep_unannotated=True)
    assert store.tiles.slide.tolist() == ["a.ome#1", "a.ome#2"]
    assert store.tiles.patient.nunique() == 1 and store.tiles.image_hash.nunique() == 2


def test_check_rejects_label_file_with_ambiguous_scene():
    write_scenes(Path("raw/a.ome.tif"), ("first", IMAGES[0], 1), ("second", IMAGES[1], 1))
    write_geojson(Path("raw/a.geojson"), SQUARE)
    assert "a.geojson could be for any of" in run_init()
    assert "could be for any of" in run_check().errors[0]
    write_text("lab/manifest.csv", "image\n../raw/a.ome.tif#2")
    assert "could be for any of" in run_check().errors[0]
    write_text("lab/manifest.csv", "image,annotation\n../raw/a.ome.tif#1,../raw/a.geojson")
    write_text("lab/dataset.toml", f'annotations = "../raw"\n{DATASET_TOML}')
    report = run_check()
    assert report.errors == [] and report.areas == [("a.ome#1", "tumor", 100)]


def write_plane_annotations(*planes):
    geometries = [SQUARE["geometry"] | ({"plane": {"z": z}} if z else {}) for z in planes]
    return write_geojson(Path("a.geojson"), *(SQUARE | {"geometry": item} for item in geometries))


def test_open_labels_accepts_only_selected_focus_plane():
    stack = write_scenes(Path("a.ome.tif"), ("a", np.stack(IMAGES[:3]), 1))
    single_plane = write_tiff(Path("b.tif"), IMAGES[0])
    assert read_labels(write_plane_annotations(1), stack)[1] == {1: 100}
    assert read_labels(write_plane_annotations(2), single_plane)[1] == {1: 100}
    for planes, image in (((0,), stack), ((1, 2), stack), ((0, 1), single_plane)):
        with pytest.raises(DatasetError, match=r"a\.geojson: .* focus planes z="):
            read_labels(write_plane_annotations(*planes), image)
    geojson = json.loads(format_suggestion_geojson([(0, 0, 8)], (0, 0, 64, 64), focus_plane=1))
    assert geojson["features"][0]["geometry"]["plane"] == {"c": -1, "z": 1, "t": 0}


def test_open_labels_offsets_geojson_by_sparse_tiff_bounds():
    image = write_sparse_tiff(Path("a.tif"), create_textured_image(128, 128, 100), [3])
    label_ids, _, warnings = read_labels(write_geojson(Path("a.geojson"), SQUARE), image)
    assert (label_ids[64:74, 64:74] == 1).all() and "sparse TIFF" in next(iter(warnings))


def test_open_labels_ignores_space_after_colon_in_class_name():
    path = write_geojson(Path("a.geojson"), create_feature("A: b", create_square_ring(0, 0, 10)))
    assert read_labels(path, write_tiff(Path("a.tif"), IMAGES[0]), {"A:b": [1]})[1] == {1: 100}


def create_color_mask():
    mask = np.full((64, 64, 3), (51, 221, 255), np.uint8)
    mask[:16] = 250, 50, 83
    return mask


@pytest.mark.parametrize(
    ("directory", "table_name", "table"),
    [
        ("SegmentationClass", "labelmap.txt", "# label\ntumour:250,50,83::\nstroma:51,221,255::"),
        ("defaultannot", "label_colors.txt", "0 0 0 void\n250 50 83 tumour\n51 221 255 stroma"),
    ],
)
def test_init_reads_cvat_masks_without_black_pixels(directory, table_name, table):
    save_image(Path("raw/JPEGImages/a.jpg"), IMAGES[0])
    save_image(Path(f"raw/{directory}/a.png"), create_color_mask())
    save_image(Path("raw/SegmentationObject/a.png"), create_color_mask()[::-1])
    write_text(f"raw/{table_name}", table)
    run_init()
    assert run_check().areas == [("a", "stroma", 48 * 64), ("a", "tumour", 16 * 64)]
    assert list_slides() == ["a"]


def test_init_reports_possible_color_mask():
    save_image(Path("raw/images/a.jpg"), IMAGES[0])
    save_image(Path("raw/painted/a.png"), create_color_mask())
    assert "if they are masks, move them to a directory named masks (1): a.png" in run_init()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("roi/a.csv", "ROI_Name,X_base,Y_base\nROI_0,0,0", "export GeoJSON (1): a.csv"),
        ("annotations/instances.json", '{"images": [], "categories": []}', "COCO JSON, which"),
        ("annotations.xml", "<annotations><image/></annotations>", "CVAT XML, which"),
    ],
)
def test_init_and_check_report_unsupported_label_file(name, content, expected):
    save_image(Path("raw/slides/a.png"), IMAGES[0])
    write_text(f"raw/{name}", content), write_text("raw/clinical.csv", "age\n50")
    for notes in (run_init(), "\n".join(run_check().notes)):
        assert expected in notes and "clinical" not in notes
        assert "list them in the manifest" not in notes and NEGATIVE_SLIDE_HINT not in notes


def test_check_warns_about_tenfold_upsampling():
    write_tiff(Path("raw/a.tif"), IMAGES[0], mpp=5), write_tiff(Path("raw/b.tif"), IMAGES[1])
    run_init()
    write_text("lab/dataset.toml", f"mpp = 0.5\n{DATASET_TOML}")
    assert [note for note in run_check().notes if "enlarged" in note] == [
        "a: enlarged 10.0 times; is its mpp 5 right?"
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [("tumor", None), ("1", None), ("test", "may contain it"), ("a.geojson", "to 'annotation'")],
)
def test_read_manifest_does_not_parse_label_column_as_split(value, message):
    save_image(Path("a.png"), IMAGES[0])
    write_text("manifest.csv", f"image,patient,label\na.png,p,{value}")
    if message:
        with pytest.raises(DatasetError, match=message):
            read_manifest(Path("manifest.csv"))
    else:
        entries, errors, _ = read_manifest(Path("manifest.csv"))
        assert [(entry.patient, entry.split) for entry in entries] == [("p", "")] and not errors
