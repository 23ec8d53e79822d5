"""Tests that tissue detection accepts any stain, and excludes glass and pen marks."""

import cv2
import numpy as np
import pytest
from files import save_image
from PIL import Image

from pathal.datasets import Tiling
from pathal.datasets.adapters.synthetic import StainProfile, generate_smooth_noise, render_tissue
from pathal.datasets.tiling import compute_tissue_fractions, detect_tissue
from pathal.datasets.wsi import tissue_detection
from pathal.datasets.wsi.slide import Slide
from pathal.datasets.wsi.tissue_detection import CLEAR, INK, TISSUE

GLASS = 244
MUCOSA = render_tissue(np.full((384, 384), 3), StainProfile(), np.random.default_rng(100))
MUCOSA = MUCOSA.astype(float)
OPTICAL_DENSITY = -np.log(MUCOSA.clip(1, GLASS) / GLASS).mean(2, keepdims=True)


def restain_mucosa(*absorption):
    """Render `MUCOSA` in a stain with the red, green and blue coefficients `absorption`."""
    return GLASS * np.exp(-OPTICAL_DENSITY * absorption)


def render_fat():
    """Render fat cells about 100 pixels wide, separated by pale membranes 3 pixels thick."""
    centers = np.random.default_rng(101).uniform(0, 384, (16, 2))
    distances = np.sort(np.linalg.norm(np.indices((384, 384)).T[:, :, None] - centers, axis=3))
    is_membrane = distances[..., 1] - distances[..., 0] < 3
    return np.where(is_membrane[..., None], (215, 200, 220), GLASS)


def append_glass(pixels):
    return np.hstack([pixels, np.full_like(pixels, GLASS)])


def segment_file(path, tile_size=128):
    """Return the mask of tiles with enough tissue, and the label of each grid element."""
    tiling = Tiling(tile_size=tile_size)
    with Slide(path) as slide:
        mask = detect_tissue(slide, tiling)
    return compute_tissue_fractions(mask) >= tiling.min_tissue, mask.labels


def segment_noisy_image(directory, pixels, noise_std=1, tile_size=128):
    """Add Gaussian noise to `pixels`, save them as a.bmp and call `segment_file` on it."""
    noisy = pixels + np.random.default_rng(102).normal(0, noise_std, pixels.shape)
    path = save_image(directory / "a.bmp", noisy.clip(0, 255).astype(np.uint8))
    return segment_file(path, tile_size)


STAINS = {
    "H&E": MUCOSA,
    "faded": GLASS * (MUCOSA / GLASS) ** 0.1,
    "dark": GLASS * (MUCOSA / GLASS) ** 2.5,
    "blood": restain_mucosa(0.5, 3.5, 3.5),
    "strong eosin": restain_mucosa(0.3, 3, 2),
    "counterstain": restain_mucosa(0.8, 0.6, 0.2),
    "dense counterstain": restain_mucosa(2.6, 2, 0.7),
    "DAB": restain_mucosa(1.2, 1.8, 2.6),
    "grayscale": restain_mucosa(1.5, 1.5, 1.5),
    "fat": render_fat(),
}
COLOR_CASTS = {"none": 1, "lilac": (0.93, 0.87, 0.97), "yellow": (1, 0.95, 0.8), "dim": 0.65}


@pytest.mark.parametrize("color_cast", COLOR_CASTS)
@pytest.mark.parametrize("stain", STAINS)
def test_detect_tissue_separates_tissue_from_glass(tmp_path, stain, color_cast):
    pixels = append_glass(STAINS[stain]) * COLOR_CASTS[color_cast]
    has_tissue, labels = segment_noisy_image(tmp_path, pixels)
    assert has_tissue[:, :3].all() and not has_tissue[:, 3:].any()
    assert np.isin(labels[:, :48], (CLEAR, INK)).mean() < 0.05
    assert (labels[:, 64:] == CLEAR).all()


@pytest.mark.parametrize("stain", STAINS)
def test_detect_tissue_detects_tissue_in_image_without_glass_or_smaller_than_tile(tmp_path, stain):
    assert segment_noisy_image(tmp_path, STAINS[stain])[0].all()
    if stain != "fat":
        assert segment_noisy_image(tmp_path, STAINS[stain][:120, :120], tile_size=512)[0].all()


@pytest.mark.parametrize("noise_std", [0, 2, 6])
@pytest.mark.parametrize("color_cast", COLOR_CASTS)
def test_detect_tissue_ignores_dust_shading_and_unscanned_regions(tmp_path, color_cast, noise_std):
    shading = np.linspace(1, 0.92, 512)[:, None]
    pixels = np.full((512, 512, 3), GLASS) * shading * COLOR_CASTS[color_cast]
    for x, y in np.random.default_rng(103).integers(512, size=(20, 2)).tolist():
        cv2.circle(pixels, (x, y), 3, (150, 130, 160), -1)
    pixels[:200, :150] = 400  # clips to pure white at any noise level
    has_tissue, labels = segment_noisy_image(tmp_path, pixels, noise_std)
    assert not has_tissue.any()
    assert (labels == CLEAR).mean() > 0.9


@pytest.mark.parametrize("stain", ["H&E", "counterstain", "blood"])
@pytest.mark.parametrize(
    "transmittance",
    [(0.15, 0.3, 0.7), (0.55, 0.7, 0.9), (0.2, 0.6, 0.4), (0.9, 0.2, 0.25), (0.15, 0.15, 0.15)],
)
def test_detect_tissue_labels_pen_stroke_as_ink(tmp_path, stain, transmittance):
    stroke = np.zeros((384, 768), np.float32)
    cv2.line(stroke, (520, 0), (640, 384), 1, 90)
    streaks = 1 + 0.04 * generate_smooth_noise(np.random.default_rng(104), stroke.shape, 20, 60)
    thickness = cv2.GaussianBlur(stroke, (0, 0), 4) * streaks
    pixels = append_glass(STAINS[stain]) * transmittance ** thickness[..., None]
    has_tissue, labels = segment_noisy_image(tmp_path, pixels)
    assert has_tissue[:, :3].all() and not has_tissue[:, 3:].any()
    assert (labels[thickness[4::8, 4::8] > 0.8] == INK).mean() > 0.95


@pytest.mark.parametrize("line_width", [4, 16])
def test_detect_tissue_ignores_coverslip_edge(tmp_path, line_width):
    pixels = append_glass(MUCOSA)
    cv2.line(pixels, (560, 0), (700, 384), (190, 190, 192), line_width)
    has_tissue, _ = segment_noisy_image(tmp_path, pixels)
    assert has_tissue[:, :3].all() and not has_tissue[:, 3:].any()


def test_detect_tissue_is_independent_of_block_size(tmp_path, monkeypatch):
    pixels = np.tile(append_glass(np.vstack([STAINS["fat"], MUCOSA])), (2, 2, 1))
    _, expected = segment_noisy_image(tmp_path, pixels)
    monkeypatch.setattr(tissue_detection, "_BLOCK_SIZE", 40)
    assert np.array_equal(segment_file(tmp_path / "a.bmp")[1], expected)


@pytest.mark.parametrize("class_number", range(1, 9))
def test_detect_tissue_classifies_kather_2016_mosaics(real_data_directory, tmp_path, class_number):
    paths = sorted(real_data_directory.glob(f"kather2016/0{class_number}_*/*"))
    sampled_paths = np.random.default_rng(105).permutation(paths)[:256]
    patches = np.array([np.asarray(Image.open(path))[:128, :128] for path in sampled_paths])
    mosaic = patches.reshape(16, 16, 128, 128, 3).swapaxes(1, 2).reshape(2048, 2048, 3)
    mosaic_path = save_image(tmp_path / "a.bmp", mosaic)
    for tile_size in (128, 512):
        has_tissue, labels = segment_file(mosaic_path, tile_size)
        if "EMPTY" in str(paths[0]):
            assert has_tissue.mean() <= 0.05
        else:
            assert has_tissue.mean() >= 0.97 and (labels == CLEAR).mean() < 0.05


@pytest.mark.parametrize("tile_size", [64, 128, 256, 512])
def test_detect_tissue_labels_real_pen_mark_as_ink(real_data_directory, tile_size):
    path = real_data_directory / "slides/histoprep-slide_with_ink.jpeg"
    _, labels = segment_file(path, tile_size)

    def crop_labels(left, top, right, bottom):
        scale = tile_size // 16
        return labels[top // scale : bottom // scale, left // scale : right // scale]

    assert (crop_labels(3750, 800, 3920, 900) == INK).mean() > 0.95
    assert (crop_labels(3450, 540, 3700, 660) == TISSUE).mean() > 0.95
