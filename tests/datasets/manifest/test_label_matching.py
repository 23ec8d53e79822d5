"""Tests of the classification of files as images or labels, and of label-to-image matching."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from files import (
    DATASET_TOML,
    create_feature,
    create_square_ring,
    create_textured_image,
    save_image,
    write_geojson,
)

from pathal.common.csv_io import read_table
from pathal.common.errors import PathalError
from pathal.datasets.annotations.geojson import format_suggestion_geojson
from pathal.datasets.file_search import find_files, match_labels
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.manifest.generation import write_manifest
from pathal.datasets.manifest.validation import validate_dataset


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*names):
    for seed, name in enumerate(names):
        save_image(Path(name), create_textured_image(64, 64, seed))


def write_mask(name, rows, value=255):
    values = np.zeros((64, 64), np.uint8)
    values[rows] = value
    save_image(Path(name), values)


def write_polygon_file(name, size=10, class_name="Tumor"):
    return write_geojson(Path(name), create_feature(class_name, create_square_ring(0, 0, size)))


def write_dataset_files(manifest, annotations="drawn"):
    Path("manifest.csv").write_text(manifest)
    Path("dataset.toml").write_text(f'annotations = "{annotations}"\n{DATASET_TOML}')


def run_init(directory=".", annotations=None, output_directory="."):
    """Generate the manifest, and return its notes as text."""
    annotation_directory = annotations and Path(annotations)
    result = write_manifest([Path(directory)], annotation_directory, None, Path(output_directory))
    return "\n".join(result.notes)


def read_column(name, path="manifest.csv"):
    return [row[name] for row in read_table(Path(path), [name]).rows]


def run_check(directory="."):
    """Validate the dataset; return its notes as text, and `areas.csv` by slide and class."""
    report = validate_dataset(Path(directory), Path("out"))
    if report.errors:
        raise PathalError("\n".join(report.errors))
    rows = read_table(Path("out/areas.csv"), ["slide"]).rows
    areas = {(row["slide"], row["class"]): int(row["pixels"]) for row in rows}
    return "\n".join(report.notes), areas


def test_init_does_not_treat_same_name_images_as_masks():
    write_images("slides/a.png", "slides/x/b.png", "slides/y/b.png")
    run_init("slides", output_directory="lab")
    assert run_check("lab")[1] == {}
    lines = Path("lab/manifest.csv").read_text().splitlines()
    Path("lab/manifest.csv").write_text("\n".join(lines[:-1]))
    assert run_check("lab")[1] == {}


def test_init_ignores_check_outputs():
    write_images("a.png")
    run_init()
    assert run_check() == run_check()
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    Path("out/areas.csv").unlink()
    run_init(output_directory="second")
    assert read_column("image", "second/manifest.csv") == ["../a.png"]
    assert read_column("annotation", "second/manifest.csv") == [""]


def test_check_replaces_and_removes_only_unmodified_outputs():
    write_images("a.png", "b.png", "c.png")
    write_dataset_files("image\na.png\nb.png\nc.png", annotations=".")
    run_check()
    Path("out/overlays/c.png").write_text("modified")
    write_dataset_files("image\na.png", annotations=".")
    run_check()
    assert sorted(path.name for path in Path("out/overlays").iterdir()) == ["a.png", "c.png"]
    for name in ("out/overlays/a.png", "out/areas.csv"):
        Path(name).write_text("user content")
        with pytest.raises(PathalError, match=f"{name}.*another --out"):
            run_check()
        assert Path(name).read_text() == "user content"


@pytest.mark.parametrize("name", ["a_anno.bmp", "a-GT.png", "mask_a.png", "a.tif", "gt/a.png"])
def test_init_does_not_list_masks_as_slides(name):
    write_images("a.png", "a_b.png")
    write_mask(name, slice(8))
    run_init()
    assert list(zip(read_column("slide"), read_column("annotation"), strict=True)) == [
        ("a", name),
        ("a_b", ""),
    ]
    assert run_check()[1] == {("a", "foreground"): 512}


@pytest.mark.parametrize("pattern", ["a_{}.png", "a_{}_mask.png", "masks/{}/a.png"])
def test_label_matching_combines_class_masks_with_smaller_area_on_top(pattern):
    write_images("a.png")
    write_mask(pattern.format("stroma"), slice(8))
    write_mask(pattern.format("tumor"), slice(32), value=1)
    expected = {("a", "stroma"): 8 * 64, ("a", "tumor"): 24 * 64}
    run_init()
    assert run_check()[1] == expected
    write_dataset_files("image\na.png", annotations=".")
    assert run_check()[1] == expected
    Path("dataset.toml").write_text(Path("dataset.toml").read_text() + "background = [0]")
    assert run_check()[1] == expected | {("a", "background"): 32 * 64}


def test_label_file_matches_only_one_same_name_image():
    write_images("slides/caseA/HE.png", "slides/caseB/HE.png")
    write_mask("drawn/caseA/HE.png", slice(8), value=1)
    run_init("slides", "drawn")
    assert read_column("annotation") == ["drawn/caseA/HE.png", ""]
    assert len(run_check()[1]) == 1
    write_dataset_files("image\nslides/caseB/HE.png")
    assert run_check()[1] == {}
    assert match_labels([Path("slides/caseB/HE.png")], [Path("drawn/caseA/HE.png")]) == {}
    Path("drawn/caseA/HE.png").rename("drawn/HE.png")
    write_dataset_files("slide,image\nA,slides/caseA/HE.png\nB,slides/caseB/HE.png")
    with pytest.raises(PathalError, match=r"HE\.png could be for any of"):
        run_check()


def test_label_matching_distinguishes_same_name_images_by_all_directories():
    directories = [f"{case}/{block}" for case in "ABC" for block in ("s1", "s2")]
    write_images(*(f"slides/{directory}/HE.png" for directory in directories))
    for directory in directories[1:]:
        write_polygon_file(f"drawn/{directory}/HE.geojson")
    run_init("slides", "drawn")
    assert read_column("annotation") == [
        "",
        *(f"drawn/{directory}/HE.geojson" for directory in directories[1:]),
    ]


def test_check_reports_missing_annotation_directory():
    write_images("a.png")
    write_dataset_files("image\na.png", annotations="drwan")
    with pytest.raises(PathalError, match="no directory drwan"):
        run_check()
    assert "no directory drwan" in Folder(root=Path()).catalog().notes[-1]


def test_label_matching_reads_or_reports_annotation_files():
    write_images("slides/a.png", "slides/b.png")
    compressed = gzip.compress(write_polygon_file("drawn/typo.geojson").read_bytes())
    Path("drawn/a.geojson.gz").write_bytes(compressed)
    Path("drawn/b.qpdata").write_text("data")
    write_polygon_file("slides/b (1).geojson")
    init_notes = run_init("slides", "drawn")
    check_notes, areas = run_check()
    assert areas == {("a", "Tumor"): 100}
    for name in ("typo.geojson", "b.qpdata", "b (1).geojson"):
        assert name in init_notes
        assert name in check_notes


def test_label_matching_adds_suggestion_files_to_listed_labels():
    write_images("x.png", "y.png")
    write_polygon_file("drawn/x.geojson", 30, "Stroma")
    write_dataset_files("slide,image,annotation\n007,x.png,drawn/x.geojson\nother,y.png,")
    suggestions = format_suggestion_geojson([(40, 40, 20)], (0, 0, 64, 64))
    Path("drawn/other.suggested.geojson").write_text(suggestions)
    annotated = json.loads(suggestions)
    annotated["features"][0]["properties"]["classification"] = {"name": "Tumor"}
    Path("drawn/7.suggested.geojson").write_text(json.dumps(annotated))
    write_polygon_file("batch-2/007.suggested (1).geojson")
    assert run_check()[1] == {("007", "tumor"): 500, ("007", "stroma"): 800}
    assert Folder(root=Path()).catalog().entries[1].label_files == ()


def test_label_matching_accepts_predictions_only_if_listed_in_manifest():
    write_images("a.png")
    write_polygon_file("a.predicted.geojson")
    write_mask("a.predicted.png", slice(8), value=1)
    assert "Predictions" in run_init()
    check_notes, areas = run_check()
    assert (read_column("slide"), areas) == (["a"], {})
    assert "a.predicted.geojson" in check_notes
    write_dataset_files("image,annotation\na.png,a.predicted.geojson", annotations=".")
    assert run_check()[1] == {("a", "tumor"): 100}


def test_init_generates_no_class_for_reserved_names():
    write_images("a.png")
    shapes = {
        "Region*": (0, 0, 60),
        "Tumor": (0, 0, 20),
        "Ignore*": (0, 0, 5),
        "Exclusion": (10, 10, 50),
    }
    write_geojson(
        Path("a.geojson"),
        *(create_feature(name, create_square_ring(*box)) for name, box in shapes.items()),
    )
    run_init()
    assert run_check()[1] == {("a", "Tumor"): 400 - 25 - 100}


def test_find_files_lists_symlinked_images_once():
    write_images("slides/a.png", "outside/b.png", "unrelated/c.png")
    for link, target in {"loop": ".", "up": "..", "one": "../outside", "two": "../outside"}.items():
        Path("slides", link).symlink_to(target)
    Path("outside/back").symlink_to("../slides")
    assert [path.name for path in find_files(Path("slides"), {".png"})] == ["a.png", "b.png"]
    Path("slides/alias.png").symlink_to("a.png")
    run_init("slides")
    assert read_column("slide") == ["a", "b"]


def test_check_reports_annotations_outside_tiles():
    pixels = np.full((128, 256, 3), 245, np.uint8)
    pixels[:, :60] = create_textured_image(60, 128, 0)
    save_image(Path("a.png"), pixels)
    write_geojson(
        Path("drawn/a.geojson"),
        *(create_feature("Tumor", create_square_ring(x, 0, 20)) for x in (0, 25, 200)),
    )
    write_dataset_files("image\na.png")
    assert "a: annotated outside all tiles: tumor 33.3% (about 400 pixels)" in run_check()[0]


def test_label_matching_does_not_report_state_files_as_unused():
    write_images("a.png")
    shutil.copy(Path(__file__).parents[2] / "stored/campaign-2.json", "campaign.json")
    Path("coco.json").write_text('{"images": []}')
    for notes in (run_init(), run_check()[0]):
        assert "(1): coco.json" in notes
        assert "campaign.json" not in notes
