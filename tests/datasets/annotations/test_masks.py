"""Tests of reading masks in the formats that image editors and export scripts produce."""

import json

import cv2
import numpy as np
import pytest
import tifffile
from files import LABEL_MAP, create_flat_image, read_labels, save_image, write_leica_slide
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from pathal.datasets import DatasetError
from pathal.datasets.annotations.masks import CLASSES_KEY, list_mask_values
from pathal.datasets.label_map import UNANNOTATED


@pytest.fixture
def small_slide_path(tmp_path):
    return save_image(tmp_path / "small.png", create_flat_image(96, 96))


def create_two_class_mask(left_value, right_value, dtype=np.uint8):
    return np.array([[left_value, right_value]], dtype).repeat(100, 0).repeat(50, 1)


def create_disk_mask(*colors):
    """Create a 96 x 96 mask with one disk of each of `colors`."""
    mask = np.zeros((96, 96, *np.shape(colors[0])), np.uint8)
    for index, color in enumerate(colors):
        cv2.circle(mask, (24 + 46 * index, 30 + 30 * index), 16, color, -1)
    return mask


def test_mask_labels_are_equal_for_palette_tiled_16_bit_and_rgb_files(tmp_path, slide_path):
    mask = create_two_class_mask(1, 2)
    palette_image = Image.fromarray(mask).convert("P")
    palette_image.putpalette([0, 0, 0, 200, 10, 10, 10, 200, 10])
    palette_image.save(tmp_path / "palette.png")
    tifffile.imwrite(tmp_path / "tiled.tif", mask, tile=(32, 32), compression="zlib")
    save_image(tmp_path / "uint16.png", create_two_class_mask(300, 60_000, np.uint16))
    save_image(tmp_path / "rgb.png", create_two_class_mask((200, 10, 10), (10, 200, 10)))
    color_map = {"tumor": ["#C80A0A"], "stroma": ["#0ac80a"]}
    for name, label_map in [
        ("palette.png", LABEL_MAP),
        ("palette.png", color_map),
        ("tiled.tif", LABEL_MAP),
        ("uint16.png", {"tumor": [300], "stroma": [60_000]}),
        ("rgb.png", color_map),
    ]:
        label_ids, areas, _ = read_labels(tmp_path / name, slide_path, label_map)
        assert np.array_equal(label_ids, mask.repeat(4, 0).repeat(4, 1)), name
        assert areas == {1: 80_000, 2: 80_000}


def test_mask_resampling_does_not_interpolate_values(tmp_path, slide_path):
    path = save_image(tmp_path / "m.png", np.tile(np.array([1, 3], np.uint8), (134, 67)))
    label_ids, _, _ = read_labels(path, slide_path, {"a": [1], "b": [2], "c": [3]})
    assert set(np.unique(label_ids)) == {1, 3}


def test_mask_value_zero_is_unannotated_unless_mapped_to_background(tmp_path, slide_path):
    path = save_image(tmp_path / "m.png", create_two_class_mask(0, 1))
    assert read_labels(path, slide_path)[0][0, 0] == UNANNOTATED
    assert read_labels(path, slide_path, LABEL_MAP | {"background": [0]})[0][0, 0] == 0


@pytest.mark.parametrize(
    ("name", "mask", "cause"),
    [
        ("m.png", create_two_class_mask(7, 9), "7, 9"),
        ("m.jpg", create_two_class_mask(1, 2), "JPEG"),
        ("m.png", create_two_class_mask(1, 2)[:50], "proportion"),
    ],
)
def test_open_labels_rejects_invalid_mask(tmp_path, slide_path, name, mask, cause):
    with pytest.raises(DatasetError, match=f"{name}.*{cause}"):
        read_labels(save_image(tmp_path / name, mask), slide_path)


@pytest.mark.parametrize("sigma", [0.6, 2])
def test_quantize_mask_thresholds_blurred_binary_mask_at_128(tmp_path, small_slide_path, sigma):
    blurred = cv2.GaussianBlur(create_disk_mask(255, 255), (0, 0), sigma)
    path = save_image(tmp_path / "m.png", blurred)
    assert list_mask_values(path) == {0, 255}
    quantized_ids = read_labels(path, small_slide_path, {"tumor": [255]})[0]
    assert np.array_equal(quantized_ids == 1, blurred >= 128)
    range_ids = read_labels(path, small_slide_path, {"tumor": ["1..255"]})[0]
    assert np.array_equal(range_ids == 1, blurred > 0)


@pytest.mark.parametrize(
    ("colors", "values"),
    [((255, 128), (255, 128)), (((255, 0, 0), (0, 0, 255)), ("#ff0000", "#0000ff"))],
)
def test_quantize_mask_does_not_map_blend_to_third_class(
    tmp_path, small_slide_path, colors, values
):
    path = save_image(tmp_path / "m.png", cv2.GaussianBlur(create_disk_mask(*colors), (0, 0), 0.8))
    assert list_mask_values(path) == {0, *values}
    label_ids = read_labels(path, small_slide_path, {"a": [values[0]], "b": [values[1]]})[0]
    expected = create_disk_mask(1, 2)
    assert not (label_ids[:, :46] == 2).any()
    assert ((label_ids % UNANNOTATED) != expected).sum() < 0.06 * (expected > 0).sum()


def test_quantize_mask_preserves_instance_ids_and_thin_classes(tmp_path, small_slide_path):
    instance_ids = create_disk_mask(200)
    instance_ids[70::4, 2::4] = np.arange(1, 169).reshape(7, 24)
    assert list_mask_values(save_image(tmp_path / "ids.png", instance_ids)) == {*range(169), 200}
    blurred = cv2.GaussianBlur(create_disk_mask(255), (0, 0), 1)
    similar_values = np.maximum(blurred, create_disk_mask(0, 2))
    assert {0, 2, 255} < list_mask_values(save_image(tmp_path / "similar.png", similar_values))
    thin_ring = create_disk_mask(255)
    cv2.circle(thin_ring, (24, 30), 16, 100, 1)
    with pytest.raises(DatasetError, match="no class has: 100"):
        read_labels(save_image(tmp_path / "m.png", thin_ring), small_slide_path, {"tumor": [255]})


@pytest.mark.parametrize(
    ("foreground", "background", "alpha", "value"),
    [
        ((0, 0, 0), (0, 0, 0), 255, 255),
        ((0, 0, 0), (255, 255, 255), 255, 255),
        ((255, 0, 0), (255, 255, 255), 100, "#ff0000"),
        ((1,), (255,), 255, 1),
    ],
)
def test_mask_labels_read_transparent_pixels_as_unannotated(
    tmp_path, small_slide_path, foreground, background, alpha, value
):
    is_visible = create_disk_mask(1) > 0
    pixels = np.where(is_visible[..., None], (*foreground, alpha), (*background, 0))
    path = save_image(tmp_path / "m.png", pixels.astype(np.uint8))
    assert list_mask_values(path) == {0, value}
    label_ids = read_labels(path, small_slide_path, {"tumor": [value]})[0]
    assert np.array_equal(label_ids, np.where(is_visible, 1, UNANNOTATED))


def test_mask_labels_read_index_from_red_channel(tmp_path, small_slide_path):
    path = save_image(tmp_path / "m.png", create_disk_mask((1, 0, 0), (2, 0, 0)))
    assert list_mask_values(path) == {0, 1, 2}
    label_ids = read_labels(path, small_slide_path)[0]
    assert np.array_equal(label_ids % UNANNOTATED, create_disk_mask(1, 2))


def test_mask_labels_align_with_slide_bounds(tmp_path):
    slide = write_leica_slide(tmp_path / "a.scn", create_flat_image(96, 96), (96, 64), (192, 192))
    mask = create_disk_mask(1, 2)
    label_ids, areas, _ = read_labels(save_image(tmp_path / "m.png", mask), slide)
    assert np.array_equal(label_ids[64:160, 96:] % UNANNOTATED, mask)
    assert areas[1] == (label_ids == 1).sum()
    with pytest.raises(DatasetError, match="fits both"):
        read_labels(save_image(tmp_path / "half.png", mask[::2, ::2]), slide)


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_mask_labels_apply_exif_orientation_of_image(tmp_path, orientation):
    stored_mask, exif = create_disk_mask(1, 2)[:80], Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image_path = save_image(tmp_path / "a.jpg", create_flat_image(96, 80), exif=exif)
    tagged_path = save_image(tmp_path / "tagged.png", stored_mask, exif=exif)
    with Image.open(tagged_path) as image:
        displayed_mask = np.asarray(ImageOps.exif_transpose(image))
    for path in (save_image(tmp_path / "displayed.png", displayed_mask), tagged_path):
        assert np.array_equal(read_labels(path, image_path)[0] % UNANNOTATED, stored_mask)


def test_mask_labels_use_embedded_class_names(tmp_path, small_slide_path):
    names, png_info = ["background", "stroma", "tumor"], PngImagePlugin.PngInfo()
    png_info.add_text(CLASSES_KEY, json.dumps(names))
    mask = create_disk_mask(1, 2)
    mask[0, 0] = 255
    save_image(tmp_path / "m.png", mask, pnginfo=png_info)
    tifffile.imwrite(tmp_path / "m.tif", mask, tile=(32, 32), metadata={CLASSES_KEY: names})
    expected = create_disk_mask(2, 1)
    expected[0, 0] = UNANNOTATED
    for name in ("m.png", "m.tif"):
        assert np.array_equal(read_labels(tmp_path / name, small_slide_path)[0], expected)
