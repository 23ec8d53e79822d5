"""Tests of the removal of pen marks, black fill and padding, in the tiler and in prediction."""

import io

import numpy as np
import pytest
from files import save_image
from models import CLASS_COLORS, create_predictor, generate_class_ids, render_image

from pathal.datasets import Catalog, Entry, Tiling
from pathal.datasets.tile_store import build_store
from pathal.datasets.wsi.slide import Slide
from pathal.inference.sliding_window import SlidingWindowInferer

TISSUE_WIDTH, GLASS = 150, CLASS_COLORS[0]
ARTIFACTS = {
    "blue pen": (np.s_[20:300, 156:200], (20, 60, 170)),
    "wide blue pen": (np.s_[20:300, 156:250], (20, 60, 170)),
    "gray pen": (np.s_[20:300, 160:180], (45, 45, 50)),
    "green pen": (np.s_[20:300, 156:200], (30, 140, 70)),
    "black fill": (np.s_[:, TISSUE_WIDTH:210], 0),
    "narrow black fill": (np.s_[:, TISSUE_WIDTH:165], 0),
}


def render_slide(artifact=None):
    """Return tissue to the left of `TISSUE_WIDTH`, and glass with `artifact` to its right."""
    class_ids = generate_class_ids(300, 300, 100, 2) + 1
    class_ids[:, TISSUE_WIDTH:] = 0
    pixels = render_image(class_ids)
    if artifact:
        region, color = ARTIFACTS[artifact]
        pixels[region] = color
    return pixels


def read_tiles(path, pixels):
    entry = Entry("a", "a", save_image(path, pixels))
    catalog = Catalog([entry], {"tumor": [1]}, Tiling(tile_size=256, min_tissue=0))
    images = build_store(catalog, "segmentation", keep_unannotated=True).images
    return np.stack([images[tile] for tile in range(len(images))]).astype(int)


def count_predicted_pixels(path, pixels, erases_artifacts, **tiling):
    predictor = create_predictor(context_weight=0.5, tile_size=256, **tiling)
    predictor.erases_artifacts = erases_artifacts
    with Slide(save_image(path, pixels)) as slide:
        return SlidingWindowInferer(predictor, slide).predict_class_map(io.BytesIO()).pixel_counts


@pytest.mark.parametrize("artifact", ARTIFACTS)
def test_erase_artifacts_reproduces_clean_tiles(tmp_path, artifact):
    expected = read_tiles(tmp_path / "clean.png", render_slide())
    actual = read_tiles(tmp_path / "marked.png", render_slide(artifact))
    assert (np.abs(actual - expected).max(3) > 20).mean() < 0.005


def test_tile_padding_has_color_of_glass(tmp_path):
    assert np.abs(read_tiles(tmp_path / "a.png", render_slide())[-1] - GLASS).max() <= 1


def test_erase_artifacts_preserves_small_black_region_in_tissue(tmp_path):
    pixels = render_slide()
    pixels[100:108, 60:68] = 0
    assert read_tiles(tmp_path / "a.png", pixels)[0, 102:106, 62:66].max() < 15


@pytest.mark.parametrize(
    ("background", "nucleus"),
    [((90, 200, 130), (40, 110, 80)), ((0, 0, 0), (20, 40, 220)), ((0, 0, 0), (220, 10, 120))],
    ids=["green stain", "blue fluorescence", "red fluorescence"],
)
def test_artifact_removal_preserves_pixels_and_labels_of_artifact_like_specimen(
    tmp_path, background, nucleus
):
    is_nucleus = np.kron(np.random.default_rng(100).random((32, 32)) < 0.3, np.ones((8, 8), bool))
    is_nucleus[:32] = False
    pixels = np.where(is_nucleus[..., None], nucleus, background).astype(np.uint8)
    image_path = save_image(tmp_path / "a.png", pixels)
    mask_path = save_image(tmp_path / "mask.png", is_nucleus.astype(np.uint8))
    entry = Entry("a", "a", image_path, mask_path)
    catalog = Catalog([entry], {"nucleus": [1]}, Tiling(tile_size=256, min_tissue=0))
    store = build_store(catalog, "segmentation")
    np.testing.assert_array_equal(store.images[0], pixels)
    assert store.counts[0, 1] == is_nucleus.sum()
    pixel_counts = count_predicted_pixels(image_path, pixels, True, min_tissue=0)
    assert pixel_counts[:3].sum() == is_nucleus.size


@pytest.mark.parametrize("artifact", ARTIFACTS)
def test_predicted_areas_ignore_artifact_unless_model_has_format_1(tmp_path, artifact):
    expected = count_predicted_pixels(tmp_path / "clean.png", render_slide(), True)[1:3]
    actual, format_1 = (
        count_predicted_pixels(tmp_path / "marked.png", render_slide(artifact), erases)[1:3]
        for erases in (True, False)
    )
    assert actual == pytest.approx(expected, rel=0.02)
    assert format_1 != pytest.approx(expected, rel=0.02)
