"""Tests of the labelling page's images."""

import base64
import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from files import create_flat_image, save_image, write_leica_slide

from pathal.campaign import crops as crops_module
from pathal.campaign.crops import extract_point_crops
from pathal.campaign.state import Location
from pathal.datasets import Entry


def decode_view(view):
    return imagecodecs.jpeg8_decode(base64.b64decode(view["image"].partition(",")[2]))


def extract_crops(image, x, y, mpp=0.5):
    point = Location(patient="a", slide="a", x=x, y=y)
    crops = extract_point_crops([point], [Entry("a", "a", image, mpp=0.5)], mpp)["a"]
    return crops["views"][f"{x},{y}"], crops["overview"]


@pytest.mark.parametrize("offset", [None, (1000, 600)])
@pytest.mark.parametrize(("x", "y"), [(24, 26), (1700, 200), (3975, 375)])
def test_extract_point_crops_aligns_every_view_with_point(tmp_path, offset, x, y):
    pixels = create_flat_image(4000, 400)
    pixels[y - 20 : y + 21, x - 20 : x + 21] = 0
    if offset:
        image = write_leica_slide(tmp_path / "a.scn", pixels, offset, (5200, 1200))
        x, y = x + offset[0], y + offset[1]
    else:
        image = save_image(tmp_path / "a.bmp", pixels)
    views, overview = extract_crops(image, x, y)
    assert [view["box"][2] for view in [*views, overview]] == [81, 160, 768, 3072, 4000]
    for view in [*views, overview]:
        left, top, width, height = view["box"]
        is_dark = decode_view(view).max(2) < 60
        rows, columns = np.nonzero(is_dark)
        step_x, step_y = width / is_dark.shape[1], height / is_dark.shape[0]
        actual = left + (columns.mean() + 0.5) * step_x, top + (rows.mean() + 0.5) * step_y
        assert actual == pytest.approx((x + 0.5, y + 0.5), abs=step_x * 0.99)


def test_extract_point_crops_resolves_single_level_0_pixels(tmp_path):
    pixels = create_flat_image(1500, 1500, (0, 0, 0))
    pixels[:, ::2] = 255
    views, _ = extract_crops(save_image(tmp_path / "a.bmp", pixels), 700, 700, mpp=2.0)
    expected = pixels[575:826, 575:826]
    assert np.abs(decode_view(views[0]).astype(int) - expected).max() < 20


def test_extract_point_crops_limits_incompressible_images_to_100_kb(tmp_path):
    blocks = np.random.default_rng(100).integers(0, 256, (700, 700, 3), np.uint8)
    image = save_image(tmp_path / "a.bmp", blocks.repeat(3, 0).repeat(3, 1))
    assert 70_000 < len(json.dumps(extract_crops(image, 900, 900, mpp=1.0))) < 99_000


@pytest.mark.parametrize("has_pyramid", [True, False])
def test_extract_point_crops_omits_views_that_are_slow_to_read(tmp_path, monkeypatch, has_pyramid):
    monkeypatch.setattr(crops_module, "_MAX_REGION_READ_PIXELS", 500_000)
    monkeypatch.setattr(crops_module, "_MAX_OVERVIEW_READ_PIXELS", 500_000)
    pixels = create_flat_image(4096, 256)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(pixels, tile=(256, 256))
        if has_pyramid:
            writer.write(pixels[::4, ::4], tile=(256, 256), subfiletype=1)
    views, overview = extract_crops(tmp_path / "a.tif", 900, 100)
    assert (len(views), bool(overview["image"])) == (3 + has_pyramid, has_pyramid)
    assert overview["box"] == (0, 0, 4096, 256)
