"""Tests that slides are read as their metadata specifies, or are rejected with the cause."""

from io import BytesIO

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from files import create_textured_image, save_image
from PIL import Image, ImageCms
from slide_files import (
    LINEAR_PROFILE,
    pad_to_tiles,
    to_linear,
    write_dicom_level,
    write_scenes,
    write_sparse_tiff,
    write_tiff,
)

from pathal.datasets import DatasetError
from pathal.datasets.wsi.color_profile import get_srgb_converter
from pathal.datasets.wsi.formats import list_scenes
from pathal.datasets.wsi.openslide_backend import is_fluorescence_scan
from pathal.datasets.wsi.pillow_backend import decode_rgb
from pathal.datasets.wsi.slide import Slide, hash_slides

IMAGE = np.random.default_rng(100).integers(110, 250, (9, 10, 3), np.uint8)
IMAGE = IMAGE.repeat(32, 0).repeat(32, 1)  # padded to 320 x 320, and its half to 192 x 192


def read_image(path, scale=1, **options):
    with Slide(path, **options) as slide:
        return slide.read_region(0, 0, 320 // scale, 288 // scale, scale).astype(int)


@pytest.mark.parametrize("level_mpp", [0.5, 0.502])
def test_slide_derives_downsample_of_padded_dicom_level_from_spacing(tmp_path, level_mpp):
    write_dicom_level(tmp_path / "1.dcm", IMAGE, mpp=0.25)
    path = write_dicom_level(tmp_path / "2.dcm", 255 - IMAGE[::2, ::2], mpp=level_mpp)
    assert np.abs(read_image(path, 2) - (255 - IMAGE[::2, ::2])).max() == 0


def test_slide_skips_padded_dicom_level_without_spacing(tmp_path):
    write_dicom_level(tmp_path / "1.dcm", IMAGE[:256], mpp=0.25)
    with Slide(write_dicom_level(tmp_path / "2.dcm", IMAGE[:256:2, ::2])) as slide:
        assert slide.downsamples == (1,)


def test_slide_derives_downsample_of_padded_tiff_level_from_resolution(tmp_path):
    path = write_tiff(tmp_path / "a.tif", pad_to_tiles(IMAGE), 0.25)
    write_tiff(path, pad_to_tiles(255 - IMAGE[::2, ::2]), 0.5, append=True, subfiletype=1)
    assert np.array_equal(read_image(path, 2), 255 - IMAGE[::2, ::2])


def test_hash_slides_includes_only_files_of_dicom_series(tmp_path):
    path = write_dicom_level(tmp_path / "IM1", IMAGE)
    write_dicom_level(tmp_path / "IM2", IMAGE[::2, ::2])
    original_hashes = hash_slides([path])
    write_dicom_level(tmp_path / "IM3", IMAGE, series="2.25.2")
    assert hash_slides([path]) == original_hashes
    write_dicom_level(tmp_path / "IM2", 255 - IMAGE[::2, ::2])
    assert hash_slides([path]) != original_hashes


def test_hash_slides_includes_images_of_vms_file(tmp_path):
    path = tmp_path / "a.vms"
    path.write_bytes(b"[Virtual Microscope Specimen]\r\nImageFile(1,0)=a 1.jpg\r\n")
    save_image(tmp_path / "a 1.jpg", IMAGE)
    original_hashes = hash_slides([path])
    save_image(tmp_path / "a 1.jpg", 255 - IMAGE)
    assert hash_slides([path]) != original_hashes


@pytest.mark.parametrize("stored_indices", [(7, 13), (0, 24), (19, 24), range(25)])
def test_slide_bounds_of_sparse_tiff_match_openslide(tmp_path, stored_indices):
    path = write_sparse_tiff(tmp_path / "a.tif", IMAGE[:, :300], stored_indices)
    properties = openslide.OpenSlide(path).properties
    defaults = {"x": 0, "y": 0, "width": 300, "height": 288}
    expected = [int(properties.get(f"openslide.bounds-{key}", defaults[key])) for key in defaults]
    with Slide(path) as slide:
        assert list(slide.bounds) == expected


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.svs", "a.dcm", "a.png", "a.webp"])
def test_slide_converts_icc_profile_to_srgb(tmp_path, name):
    path, stored = tmp_path / name, to_linear(IMAGE)
    if name == "a.dcm":
        write_dicom_level(path, stored, icc_profile=LINEAR_PROFILE)
    elif name in ("a.png", "a.webp"):
        save_image(path, stored, icc_profile=LINEAR_PROFILE, lossless=True)
        with Image.open(path) as image:  # the code path of patches
            assert np.abs(decode_rgb(image).astype(int) - IMAGE).max() <= 1
    else:
        description = "Aperio Image Library|MPP = 0.5" if name == "a.svs" else None
        write_tiff(path, stored, iccprofile=LINEAR_PROFILE, description=description)
    assert np.abs(read_image(path) - IMAGE).max() <= 1
    assert np.array_equal(read_image(path, apply_icc_profile=False), stored)


def test_srgb_converter_matches_littlecms_for_new_and_memoized_colors():
    profile = bytes(imagecodecs.cms_profile("adobergb"))
    pixels = np.random.default_rng(101).integers(0, 256, (40, 50, 3), np.uint8)
    pixels[0, 0] = 0
    image = Image.fromarray(pixels)
    expected = ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"))
    converter = get_srgb_converter(profile)
    for view in (np.s_[::2, 10:], np.s_[:], np.s_[:]):
        assert np.array_equal(converter.convert_pixels(pixels[view]), np.asarray(expected)[view])


def test_slide_ignores_srgb_profile_and_rejects_corrupt_profile(tmp_path):
    assert get_srgb_converter(bytes(imagecodecs.cms_profile("srgb"))) is None
    with pytest.raises(DatasetError, match=r"a\.tif: its ICC profile is corrupt"):
        Slide(write_tiff(tmp_path / "a.tif", IMAGE, iccprofile=LINEAR_PROFILE[:150]))


def test_slide_reads_pixels_and_mpp_per_scene(tmp_path):
    path = write_scenes(
        tmp_path / "a.ome.tif",
        ("macro image", create_textured_image(400, 400, 100), 15),
        ("left", IMAGE, 0.5),
        ("left, reduced", IMAGE[::4, ::4], 2),
        ("right", 255 - IMAGE, 0.25),
    )
    scenes = list_scenes(path)
    assert scenes == {tmp_path / "a.ome.tif#1": "left", tmp_path / "a.ome.tif#2": "right"}
    for scene, expected, mpp in zip(scenes, (IMAGE, 255 - IMAGE), (0.5, 0.25), strict=True):
        with Slide(scene) as slide:
            assert slide.mpp == mpp and np.array_equal(read_image(scene), expected)
    assert len(set(hash_slides(list(scenes)).values())) == 2
    for invalid_path in (path, tmp_path / "a.ome.tif#3", tmp_path / "a.ome.tif#0"):
        with pytest.raises(DatasetError, match=r"a\.ome\.tif#1 to a\.ome\.tif#2"):
            Slide(invalid_path)


def write_channels(path, channels, count=3):
    metadata = {"axes": "CYX", "Channel": channels}
    values = np.moveaxis(IMAGE, 2, 0)[:count]
    tifffile.imwrite(path, values, photometric="minisblack", metadata=metadata)
    return path


@pytest.mark.parametrize(
    ("channels", "count"),
    [
        ({"ContrastMethod": ["Fluorescence"] * 3}, 3),
        ({"IlluminationType": ["Epifluorescence"] * 3}, 3),
        ({"EmissionWavelength": [461, 519, 665]}, 3),
        ({"Name": ["Hoechst", "FITC", "Cy5"], "Color": [65535, 16711935, -16776961]}, 3),
        ({"Name": ["CD3", "CD8", "CD20"]}, 3),
        ({"Name": ["405", "488", "647"]}, 3),
        ({"Name": ["DAPI"]}, 1),
    ],
)
def test_slide_rejects_channels_that_are_not_brightfield(tmp_path, channels, count):
    with pytest.raises(DatasetError, match="reads brightfield images"):
        Slide(write_channels(tmp_path / "a.ome.tif", channels, count))


@pytest.mark.parametrize(
    "names", [["C1", "C2", "C3"], ["Channel:0:0", "Channel:0:1", "Channel:0:2"], ["TL Bright"] * 3]
)
def test_slide_reads_numbered_channels_as_rgb(tmp_path, names):
    path = write_channels(tmp_path / "a.ome.tif", {"Name": names})
    assert np.array_equal(read_image(path), IMAGE)


@pytest.mark.parametrize(
    "channel",
    [
        {"Fluor": "TL Brightfield"},
        {"ContrastMethod": "Brightfield", "IlluminationType": "Epifluorescence"},
        {"IlluminationType": "Transmitted", "EmissionWavelength": 550},
    ],
)
def test_slide_reads_channel_that_is_declared_brightfield(tmp_path, channel):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", IMAGE, metadata={"Channel": channel})
    assert np.array_equal(read_image(path), IMAGE)


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        (["Blue", "Green", "Red"], [2, 1, 0]),
        ([f"c:{number}/3 - a.czi #1" for number in (1, 2, 3)], [0, 1, 2]),
        (["DAPI", "FITC", "Cy5"], None),
        (["CD3", "CD8", "CD20"], None),
        (["DAPI"], None),
    ],
)
def test_slide_uses_imagej_channel_labels(tmp_path, labels, order):
    values, metadata = np.moveaxis(IMAGE, 2, 0)[: len(labels)], {"axes": "CYX", "Labels": labels}
    tifffile.imwrite(path := tmp_path / "a.tif", values, imagej=True, metadata=metadata)
    if order:
        assert np.array_equal(read_image(path), IMAGE[..., order])
    else:
        with pytest.raises(DatasetError, match=f"{labels[0]}.*reads brightfield images"):
            Slide(path)


def write_qptiff(path, *pages):
    """Write full-resolution `pages`, a thumbnail, and `pages` at half resolution."""
    options = {"append": True, "software": "PerkinElmer-QPI"}
    for page in pages:
        write_tiff(path, page, **options)
    write_tiff(path, IMAGE[::8, ::8], tile=None, subfiletype=1, **options)
    for page in pages:
        write_tiff(path, page[::2, ::2], 1, subfiletype=1, **options)
    return path


def test_slide_reads_only_brightfield_qptiff(tmp_path):
    with Slide(path := write_qptiff(tmp_path / "a.qptiff", IMAGE)) as slide:
        assert (slide.mpp, slide.downsamples) == (0.5, (1, 2))
    assert np.array_equal(read_image(path), IMAGE)
    with pytest.raises(DatasetError, match="fluorescence channels"):
        Slide(write_qptiff(tmp_path / "b.qptiff", *np.moveaxis(IMAGE, 2, 0)))


def test_slide_rejects_fluorescence_in_scanner_formats(tmp_path):
    with pytest.raises(DatasetError, match="fluorescence channels"):
        Slide(write_tiff(tmp_path / "a.svs", IMAGE, description="Aperio Image Library|Dye = DAPI"))
    assert is_fluorescence_scan({"mirax.GENERAL.SLIDE_TYPE": "SLIDE_TYPE_FLUORESCENCE"})
    assert not is_fluorescence_scan({"mirax.GENERAL.SLIDE_TYPE": "SLIDE_TYPE_BRIGHTFIELD"})


@pytest.mark.parametrize(
    ("name", "image_format", "message"),
    [
        ("a.mrxs", "JPEG", "directory a/ with Slidedat.ini is missing"),
        ("a.vsi", "TIFF", "Olympus VSI.*OME-TIFF"),
        ("a.czi", "JPEG", "not a whole slide"),
    ],
)
def test_slide_rejects_preview_image(tmp_path, name, image_format, message):
    with pytest.raises(DatasetError, match=message):
        Slide(save_image(tmp_path / name, IMAGE, format=image_format), mpp=0.25)
