"""Tests of the files that `predict_slides` writes, and of repeated calls on one directory."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from files import read_labels, save_image, write_leica_slide
from models import CLASS_COLORS, create_predictor, render_image
from PIL import Image

from pathal.cli.messages import format_slide_predictions
from pathal.common.errors import PathalError
from pathal.datasets.file_search import find_files
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES
from pathal.inference.slides import _WRITERS, predict_slides


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def create_class_ids(height=192, width=256):
    """Return stroma with a tumour rectangle from x = 40 to 120 and y = 80 to 140."""
    class_ids = np.full((height, width), 2, np.uint8)
    class_ids[80:140, 40:120] = 1
    return class_ids


def write_slide(path, has_tumor=True):
    class_ids = create_class_ids() if has_tumor else np.full((100, 100), 2)
    return save_image(path, render_image(class_ids))


def read_tumor_polygons(path):
    features = json.loads(path.read_text())["features"]
    assert all(feature["properties"]["objectType"] == "annotation" for feature in features)
    return [
        shapely.geometry.shape(feature["geometry"])
        for feature in features
        if feature["properties"]["classification"]["name"] == "tumor"
    ]


def read_tumor_areas(output_directory, column="pixels"):
    table = pd.read_csv(output_directory / "areas.csv")
    return table[table["class"] == "tumor"].set_index("slide")[column].to_dict()


def write_offset_slide(directory):
    """Return the slide's path, the origin of its bounds and its pixel area in µm²."""
    pixels = render_image(create_class_ids())
    return (
        write_leica_slide(directory / "a.scn", pixels, (1000, 640), (2048, 1024)),
        1000,
        640,
        0.25,
    )


def write_anisotropic_slide(directory):
    """Return the slide's path, the origin of its bounds and its pixel area in µm²."""
    options = {"resolution": (2e4, 1e4), "resolutionunit": "CENTIMETER", "metadata": None}
    pixels = render_image(create_class_ids())
    tifffile.imwrite(directory / "a.tif", pixels, tile=(64, 64), **options)
    return directory / "a.tif", 0, 0, 0.5


@pytest.mark.parametrize("writer", [write_offset_slide, write_anisotropic_slide])
def test_predict_slides_aligns_all_outputs_with_slide(tmp_path, output_directory, writer):
    slide, left, top, pixel_area = writer(tmp_path)
    assert predict_slides(create_predictor(mpp=1.0), [slide], output_directory).errors == []
    (tumor,) = read_tumor_polygons(output_directory / "a.predicted.geojson")
    assert tumor.bounds == pytest.approx((40, 80, 120, 140), abs=1.1)  # relative to the bounds
    assert read_tumor_areas(output_directory) == {"a": 80 * 60}
    area_mm2 = read_tumor_areas(output_directory, "mm2")["a"]
    assert area_mm2 == pytest.approx(80 * 60 * pixel_area / 1e6)
    expected = create_class_ids().repeat(int(pixel_area * 4), 0)[:192]  # in square pixels
    for name, min_agreement in (("a.predicted.tif", 1), ("a.predicted.geojson", 0.99)):
        actual = read_labels(output_directory / name, slide)[0][top : top + 192, left : left + 256]
        assert (actual == expected).mean() >= min_agreement
    overlay = np.asarray(Image.open(output_directory / "a.overlay.jpg"), float)
    assert np.abs(overlay[int(110 * pixel_area * 4), 80] - CLASS_COLORS[1]).max() > 30


def test_predict_slides_mask_round_trips_with_exif_rotation(tmp_path, output_directory):
    exif = Image.Exif()
    exif[274] = 6
    image = save_image(tmp_path / "a.png", render_image(create_class_ids()), exif=exif)
    predict_slides(create_predictor(), [image], output_directory)
    assert (read_labels(output_directory / "a.predicted.tif", image)[0] == create_class_ids()).all()


def test_predict_slides_recomputes_only_outdated_slides(tmp_path):
    slide_directory, output_directory = tmp_path / "slides", tmp_path / "slides/out"
    write_slide(slide_directory / "a.png"), write_slide(slide_directory / "b.png")

    def count_slides(checksum="a" * 20, directory=slide_directory, **options):
        """Run the prediction, and return the numbers of predicted and of up-to-date slides."""
        predictor = create_predictor(checksum=checksum)
        result = predict_slides(predictor, [directory], output_directory, **options)
        assert not result.errors
        return result.predicted_count, len(result.records) - result.predicted_count

    assert count_slides() == (2, 0)
    assert count_slides() == (0, 2)  # the output files are not treated as slides
    write_slide(slide_directory / "b.png", has_tumor=False)
    assert count_slides() == (1, 1) and read_tumor_areas(output_directory) == {"a": 4800, "b": 0}
    (output_directory / "a.predicted.tif").unlink()
    assert count_slides() == (1, 1) and (output_directory / "a.predicted.tif").exists()
    assert count_slides(mpp=2) == (2, 0)
    assert read_tumor_areas(output_directory, "mm2")["a"] == pytest.approx(4800 * 4e-6)
    assert count_slides("b" * 20, mpp=2) == (2, 0)
    (tmp_path / "moved").mkdir()
    shutil.move(slide_directory / "a.png", tmp_path / "moved")
    assert count_slides("b" * 20, tmp_path / "moved", mpp=2) == (0, 1)
    assert sorted(read_tumor_areas(output_directory)) == ["a", "b"]
    assert find_files(slide_directory, IMAGE_SUFFIXES) == [slide_directory / "b.png"]


def test_predict_slides_recomputes_after_interrupted_write(tmp_path, output_directory, monkeypatch):
    slide = write_slide(tmp_path / "a.png")
    predict_slides(create_predictor(), [slide], output_directory)
    swapped = create_predictor(checksum="b" * 20, classes=("background", "stroma", "tumor"))

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(_WRITERS, ".predicted.tif", raise_interrupt)
        predict_slides(swapped, [slide], output_directory)
    assert read_tumor_areas(output_directory) == {}
    predict_slides(create_predictor(), [slide], output_directory)
    polygons = read_tumor_polygons(output_directory / "a.predicted.geojson")
    assert polygons[0].area == pytest.approx(4800, rel=0.03)


def test_predict_slides_merges_areas_of_concurrent_calls(tmp_path, output_directory, monkeypatch):
    first, second = write_slide(tmp_path / "a.png"), write_slide(tmp_path / "b.png")

    def predict_second_slide(prediction, path):
        monkeypatch.undo()
        predict_slides(create_predictor(), [second], output_directory)
        path.touch()

    monkeypatch.setitem(_WRITERS, ".overlay.jpg", predict_second_slide)
    assert predict_slides(create_predictor(), [first], output_directory).errors == []
    assert read_tumor_areas(output_directory) == {"a": 4800, "b": 4800}


def test_predict_slides_reserves_names_against_concurrent_calls(tmp_path, output_directory):
    first, second = (write_slide(tmp_path / name) for name in ("one/a.png", "two/a.png"))
    predictor = create_predictor()

    def predict_after_other_call(*arguments):
        predict_slides(create_predictor(), [second], output_directory)
        return type(predictor).predict_logits(predictor, *arguments)

    predictor.predict_logits = predict_after_other_call
    assert predict_slides(predictor, [first], output_directory).errors == []
    assert read_tumor_areas(output_directory) == {"a": 4800, "two_a": 4800}


def test_predict_slides_disambiguates_duplicate_file_names(tmp_path, output_directory):
    write_slide(tmp_path / "one/HE.png"), write_slide(tmp_path / "two/he.png", has_tumor=False)
    input_paths = [tmp_path / "one", tmp_path / "two", tmp_path / "one/HE.png"]
    predict_slides(create_predictor(), input_paths, output_directory)
    expected = {"one_HE": 4800, "two_he": 0}
    assert read_tumor_areas(output_directory) == expected
    for name, has_tumor in (("three/x.png", True), ("four/x.png", False)):
        slide = write_slide(tmp_path / name, has_tumor)
        predict_slides(create_predictor(), [slide], output_directory)
    assert read_tumor_areas(output_directory) == expected | {"x": 4800, "four_x": 0}


def test_predict_slides_continues_after_invalid_slides(tmp_path, output_directory):
    directory = tmp_path / "slides"
    write_slide(directory / "a-unscaled.png")
    (directory / "b-text.svs").write_text("no slide")
    (directory / "c-link.svs").symlink_to("nowhere")
    write_anisotropic_slide(directory)[0].rename(directory / "d-good.tif")
    input_paths = [tmp_path / "absent.svs", directory]
    errors = predict_slides(create_predictor(mpp=1.0), input_paths, output_directory).errors
    names = ["absent.svs", "a-unscaled", "b-text", "c-link"]
    assert all(name in error for name, error in zip(names, errors, strict=True))
    assert "--mpp" in errors[1] and read_tumor_areas(output_directory) == {"d-good": 4800}


def test_predict_slides_leaves_corrupt_tile_unannotated(tmp_path, output_directory):
    path, expected = tmp_path / "a.tif", create_class_ids(640, 640)
    tifffile.imwrite(path, render_image(expected), tile=(32, 32), compression="zlib", metadata=None)
    with tifffile.TiffFile(path) as file:
        offset = file.pages[0].dataoffsets[10 * 20 + 10]
    with path.open("r+b") as file:
        file.seek(offset), file.write(bytes(50))
    result = predict_slides(create_predictor(), [path], output_directory)
    mask = tifffile.imread(output_directory / "a.predicted.tif")
    assert "Corrupt tiles" in format_slide_predictions(result) and not result.errors
    assert (mask[320:352, 320:352] == 255).all() and (mask == expected).mean() > 0.95
    assert (mask == expected)[mask != 255].all()


def test_predict_slides_preserves_modified_files(tmp_path, output_directory):
    slides = [write_slide(tmp_path / "a.png"), write_slide(tmp_path / "b.png")]
    predict_slides(create_predictor(), slides, output_directory)
    (output_directory / "a.predicted.geojson").write_text("corrected")
    result = predict_slides(create_predictor(), slides, output_directory)
    assert "modified: a.predicted.geojson" in format_slide_predictions(result) and not result.errors
    (error,) = predict_slides(create_predictor(checksum="b" * 20), slides, output_directory).errors
    assert "a.predicted.geojson" in error
    assert (output_directory / "a.predicted.geojson").read_text() == "corrected"
    assert read_tumor_areas(output_directory, "model") == {"a": "a" * 8, "b": "b" * 8}
    (output_directory / "areas.csv").write_text("modified")
    with pytest.raises(PathalError, match=r"areas\.csv"):
        predict_slides(create_predictor(), slides, output_directory)


def test_predict_slides_uses_manifest_names_and_resolutions(tmp_path, output_directory):
    write_slide(tmp_path / "lab/images/1.png"), write_slide(tmp_path / "lab/unlisted.png")
    (tmp_path / "lab/manifest.csv").write_text("slide,image,mpp\n=case/1,images/1.png,0.5\n")
    (tmp_path / "lab/dataset.toml").write_text("mpp = 1.0")
    predict_slides(create_predictor(mpp=1.0), [tmp_path / "lab"], output_directory)
    assert read_tumor_areas(output_directory, "mm2") == {"'=case/1": pytest.approx(4800 * 0.25e-6)}
    assert (output_directory / "=case%2F1.predicted.geojson").exists()
