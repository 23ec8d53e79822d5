"""Tests that `predict_slides` computes the true areas of each slide format, or reports it."""

import json
from itertools import combinations

import numpy as np
import openslide
import pandas as pd
import pytest
import tifffile
from files import read_labels, save_image, write_dataset
from labs import CampaignDriver
from models import create_predictor, render_image
from PIL import Image, ImageCms
from slide_files import LINEAR_PROFILE, to_linear, write_dicom_level, write_scenes, write_tiff

from pathal.cli.campaign import train
from pathal.cli.messages import format_slide_predictions
from pathal.datasets.label_map import MAX_CLASSES
from pathal.datasets.overlay import get_class_color
from pathal.inference.model_file import read_model
from pathal.inference.patches import predict_patches
from pathal.inference.slides import predict_slides

CLASS_IDS = np.full((288, 320), 2, np.uint8)
CLASS_IDS[160:280, 200:300] = 1
IMAGE, TUMOR_AREA = render_image(CLASS_IDS), 120 * 100


def predict_areas(directory, predictor, **options):
    """Predict `directory`/raw, and return the result and the tumor's pixel count by slide."""
    result = predict_slides(predictor, [directory / "raw"], directory / "out", **options)
    if not result.records:
        return result, {}
    table = pd.read_csv(directory / "out/areas.csv")
    return result, table[table["class"] == "tumor"].set_index("slide").pixels.to_dict()


def test_predict_slides_reads_padded_dicom_level_and_detects_replacement(tmp_path):
    write_dicom_level(tmp_path / "raw/a/1.dcm", IMAGE, mpp=0.25)
    level_path = write_dicom_level(tmp_path / "raw/a/2.dcm", IMAGE[::2, ::2], mpp=0.5)
    assert predict_areas(tmp_path, create_predictor(mpp=0.5))[1] == {"a": TUMOR_AREA}
    write_dicom_level(level_path, render_image(np.full((144, 160), 2)), mpp=0.5)
    (tmp_path / "raw/a/1.dcm").rename(tmp_path / "raw/a/3.dcm")
    assert predict_areas(tmp_path, create_predictor(mpp=0.5))[1] == {"a": 0}


@pytest.mark.parametrize("applies_icc_profiles", [True, False])
def test_predict_applies_icc_profile_only_if_training_did(tmp_path, applies_icc_profiles):
    write_tiff(tmp_path / "raw/a.tif", to_linear(IMAGE), iccprofile=LINEAR_PROFILE)
    write_tiff(tmp_path / "raw/b.tif", IMAGE if applies_icc_profiles else to_linear(IMAGE))
    predictor, patch_predictor = create_predictor(), create_predictor("openset")
    assert not predictor.applies_icc_profiles  # the value for a model of format 1
    predictor.applies_icc_profiles = patch_predictor.applies_icc_profiles = applies_icc_profiles
    areas = predict_areas(tmp_path, predictor)[1]
    assert areas["a"] == areas["b"] and (areas["a"] == TUMOR_AREA) == applies_icc_profiles
    result = predict_patches(patch_predictor, [tmp_path / "raw"], tmp_path / "patches")
    classes = pd.read_csv(result.table_path)["class"].tolist()
    assert classes == ["stroma" if applies_icc_profiles else "tumor"] * 2


def test_predict_slides_predicts_every_scene_on_its_focus_plane(tmp_path):
    stack = np.stack([IMAGE[:, ::-1], IMAGE, IMAGE[::-1]])
    stroma = render_image(np.full((400, 400), 2))
    path = write_scenes(tmp_path / "raw/a.ome.tif", ("x", stack, 0.5), ("y", stroma, 0.5))
    assert predict_areas(tmp_path, create_predictor())[1] == {"a.ome#1": TUMOR_AREA, "a.ome#2": 0}
    geojson_path = tmp_path / "out/a.ome#1.predicted.geojson"
    features = json.loads(geojson_path.read_text())["features"]
    assert {feature["geometry"]["plane"]["z"] for feature in features} == {1}
    assert (read_labels(geojson_path, path.with_name("a.ome.tif#1"))[0] == CLASS_IDS).mean() > 0.99
    assert predict_areas(tmp_path, create_predictor())[0].predicted_count == 0


def test_predict_slides_reports_every_skipped_file(tmp_path):
    write_tiff(tmp_path / "raw/GT/a.tif", IMAGE), write_tiff(tmp_path / "raw/b.vsi", IMAGE)
    save_image(tmp_path / "raw/c.mrxs", IMAGE, format="JPEG")
    save_image(tmp_path / "raw/masks/a.png", CLASS_IDS)
    result, areas = predict_areas(tmp_path, create_predictor(), mpp=0.5)
    assert areas == {"a": TUMOR_AREA} and "predict it): a.png" in format_slide_predictions(result)
    assert ["b.vsi" in result.errors[0], "c.mrxs" in result.errors[1]] == [True, True]


@pytest.mark.parametrize(
    ("model_mpp", "slide_mpp_range", "file_mpp", "option_mpp", "is_accepted"),
    [
        (0.5, None, 5, None, False),
        (0.5, (0.25, 0.5), 5, None, False),
        (0.5, (0.25, 0.5), 5, 0.5, True),
        (0.5, (0.25, 0.5), 1, None, True),
        (0.5, (2, 2), 2, None, True),
        (1, (1, 1), 0.1, None, False),
        (1, (1, 1), 0.1, 0.1, True),
        (2, (0.25, 0.25), 0.25, None, True),
        (None, (0.5, 0.5), 0.25, None, False),
        (None, (0.5, 0.5), 1, None, False),
        (None, (0.5, 0.5), 0.46, None, True),
        (None, None, 5, None, True),
    ],
)
def test_predict_slides_rejects_large_mismatch_with_training_resolution(
    tmp_path, model_mpp, slide_mpp_range, file_mpp, option_mpp, is_accepted
):
    write_tiff(tmp_path / "raw/a.tif", IMAGE[:64, :64], file_mpp)
    predictor = create_predictor(mpp=model_mpp)
    predictor.slide_mpp_range = slide_mpp_range
    result, _ = predict_areas(tmp_path, predictor, mpp=option_mpp)
    expected = [] if is_accepted else [True]
    assert ["but the model learned from" in error for error in result.errors] == expected


def test_train_records_icc_conversion_and_mpp_of_labelled_slides(tmp_path, tmp_path_factory):
    lab = CampaignDriver(write_dataset(tmp_path, 3, range(2)), tmp_path_factory.getbasetemp())
    manifest = pd.read_csv(tmp_path / "manifest.csv").assign(mpp=[0.25, 0.3, 0.4, 0.5, 2, 2])
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    lab.run_suggest(1)
    train(tmp_path, tmp_path / "model.safetensors")
    metadata = read_model(tmp_path / "model.safetensors").metadata
    assert metadata.applies_icc_profiles and metadata.slide_mpp_range == (0.25, 0.5)


def test_write_mask_stores_pyramid_and_resolution(tmp_path):
    class_ids = np.zeros((128, 2200), np.uint8)
    class_ids[:, 2000:2120] = 1
    write_tiff(tmp_path / "raw/a.tif", render_image(class_ids))
    predict_areas(tmp_path, create_predictor(mpp=0.5))
    path = tmp_path / "out/a.predicted.tif"
    with openslide.OpenSlide(path) as mask:
        assert mask.level_dimensions == ((2200, 128), (550, 32), (137, 8))
        assert float(mask.properties["openslide.mpp-x"]) == pytest.approx(0.5)
        assert mask.read_region((2048, 0), 1, (1, 1)).getpixel((0, 0))[:3] == get_class_color(1)
    assert np.array_equal(tifffile.imread(path, level=1) == 1, class_ids[2::4, 2::4] == 1)


@pytest.mark.parametrize(("class_count", "min_distance"), [(10, 35), (MAX_CLASSES, 15)])
def test_get_class_color_separates_classes_in_cielab(class_count, min_distance):
    colors = np.array([[get_class_color(index) for index in range(class_count)]], np.uint8)
    profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
    image = ImageCms.profileToProfile(Image.fromarray(colors), *profiles, outputMode="LAB")
    lab = np.array([image.getpixel((x, 0)) for x in range(class_count)]) * (100 / 255, 1, 1)
    assert min(np.linalg.norm(a - b) for a, b in combinations(lab, 2)) > min_distance
