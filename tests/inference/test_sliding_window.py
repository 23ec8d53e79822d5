"""Tests of window layout, logit stitching and the prediction mask."""

import io
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from files import save_image
from models import CLASS_COLORS, create_predictor, generate_class_ids, render_image
from scipy import ndimage
from scipy.interpolate import RegularGridInterpolator

from pathal.datasets.wsi.slide import Slide
from pathal.inference import sliding_window
from pathal.inference.sliding_window import SlidingWindowInferer, create_window_axis, stitch_span


def predict_image(path, pixels, predictor):
    with Slide(save_image(path, pixels)) as slide:
        class_map = SlidingWindowInferer(predictor, slide).predict_class_map(io.BytesIO())
    return class_map.read_pixels(np.arange(class_map.height), np.arange(class_map.width))


@pytest.mark.parametrize(
    "shape", [(1, 1), (20, 200), (64, 64), (65, 63), (128, 125), (190, 430), (300, 70)]
)
@pytest.mark.parametrize("logit_bytes", [1, 1 << 30])
def test_inferer_stitches_pixelwise_model_exactly(tmp_path, monkeypatch, shape, logit_bytes):
    monkeypatch.setattr(sliding_window, "MAX_LOGIT_BYTES", logit_bytes)
    expected, predictor = generate_class_ids(*shape, seed=101), create_predictor(min_tissue=0)
    assert (predict_image(tmp_path / "a.png", render_image(expected), predictor) == expected).all()


def test_stitch_span_interpolates_logit_offsets_between_window_centers():
    y_axis, x_axis = create_window_axis(200, 64), create_window_axis(310, 64)
    offsets = np.random.default_rng(102).normal(size=(len(y_axis.starts), len(x_axis.starts), 4))
    logits = {
        window: torch.tensor(offsets[window]).float()[:, None, None].expand(4, 64, 64)
        for window in np.ndindex(offsets.shape[:2])
    }
    rows, columns = range(1, len(y_axis.starts)), range(1, len(x_axis.starts))
    spans = [[stitch_span(logits, (r, c), y_axis, x_axis) for c in columns] for r in rows]
    centers = [axis.starts + 32 for axis in (y_axis, x_axis)]
    pixels = np.meshgrid(*(np.arange(c[0], c[-1]) + 0.5 for c in centers), indexing="ij")
    expected = RegularGridInterpolator(centers, offsets)(tuple(pixels)).argmax(-1)
    assert (np.block(spans) != expected).mean() < 1e-4


def test_inferer_produces_no_seams_with_context_dependent_model(tmp_path):
    """Check that class boundaries are no more frequent in the window overlaps than elsewhere."""
    noise = np.random.default_rng(103).normal(size=(600, 600))
    alpha = (ndimage.gaussian_filter(noise, 12)[..., None] * 6 + 0.5).clip(0, 1)
    pixels = (alpha * CLASS_COLORS[1] + (1 - alpha) * CLASS_COLORS[2]).astype(np.uint8)
    predictor = create_predictor(context_weight=3, min_tissue=0)
    actual = predict_image(tmp_path / "a.png", pixels, predictor)
    boundaries = (actual[:, 1:] != actual[:, :-1]).sum(0) + (actual[1:] != actual[:-1]).sum(1)
    in_overlap = np.zeros(599, bool)
    for first, second in pairwise(create_window_axis(600, 64).starts):
        in_overlap[second - 1 : first + 64] = True
    assert 0 < boundaries[in_overlap].mean() < 1.3 * boundaries[~in_overlap].mean()


def test_inferer_predicts_all_tissue_and_skips_distant_glass(tmp_path):
    rows, columns = np.ogrid[:640, :640]
    radius = np.hypot(rows - 300, columns - 280)
    expected = (radius < 140).astype(np.uint8)
    actual = predict_image(tmp_path / "a.png", render_image(expected), create_predictor())
    assert ((actual == 1) == (expected == 1)).all()
    assert (actual[radius > 165] == 255).all()


def test_inferer_skips_pen_marks_on_tissue(tmp_path):
    pixels = render_image(np.ones((320, 320), np.uint8))
    pixels[:, :60] = CLASS_COLORS[0]
    pixels[140:190, 160:210] = (20, 60, 170)
    actual = predict_image(tmp_path / "a.png", pixels, create_predictor())
    assert (actual[145:185, 165:205] == 255).all() and (actual[:100, 60:] == 1).all()


def test_inferer_bounds_number_of_windows_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sliding_window, "MAX_LOGIT_BYTES", 6 * 4 * 3 * 64**2)  # six windows
    predictor, live_storages, window_counts = create_predictor(), weakref.WeakSet(), []
    upsample_logits = SlidingWindowInferer._upsample_logits

    def track_logits(self, logits):
        upsampled = upsample_logits(self, logits).clone()
        live_storages.add(upsampled.untyped_storage())
        window_counts.append(max(len(live_storages), len(predictor._inputs._pixels)))
        return upsampled

    monkeypatch.setattr(SlidingWindowInferer, "_upsample_logits", track_logits)
    pixels = render_image(np.ones((400, 2400), np.uint8))
    assert (predict_image(tmp_path / "a.png", pixels, predictor) == 1).all()
    assert len(window_counts) > 7 * 40
    assert 6 < max(window_counts) <= 16
