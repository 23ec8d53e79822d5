"""Tests that every storage format of one image yields the same pixels and the same mpp."""

import io

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from files import (
    PINK,
    PURPLE,
    build_test_store,
    create_flat_image,
    create_textured_image,
    save_image,
    write_leica_slide,
)
from PIL import ExifTags, Image, ImageOps

from pathal.datasets import DatasetError
from pathal.datasets.adapters.synthetic import write_pyramid
from pathal.datasets.wsi.image_ops import to_display_orientation, to_stored_orientation
from pathal.datasets.wsi.pillow_backend import decode_rgb, open_image
from pathal.datasets.wsi.slide import Slide, hash_slides

IMAGE = np.random.default_rng(100).integers(30, 250, (6, 10, 3), np.uint8)
IMAGE = IMAGE.repeat(32, 0).repeat(32, 1)
PLANES = np.moveaxis(IMAGE, 2, 0)
HALF_MPP_METADATA = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def read_full_image(path, scale=1):
    with Slide(path) as slide:
        width, height = (length // scale for length in slide.size)
        return slide.read_region(0, 0, width, height, scale).astype(int)


def write_ome_pyramid(path, values, axes, metadata=HALF_MPP_METADATA, **options):
    """Write two levels and a label image. Level 1 is inverted, to identify the level of a read."""
    downsampled = values[tuple(slice(None, None, 4 if axis in "YX" else 1) for axis in axes)]
    options = {"photometric": "rgb" if "S" in axes else "minisblack", "tile": (64, 64)} | options
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(values, subifds=1, metadata={"axes": axes} | metadata, **options)
        file.write(255 - downsampled, subfiletype=1, **options)
        file.write(create_flat_image(80, 48), photometric="rgb", metadata={"Name": "label"})
    return path


@pytest.mark.parametrize(
    ("values", "axes", "options"),
    [
        (IMAGE, "YXS", {"compression": "zlib"}),
        (IMAGE, "YXS", {"compression": "jpeg"}),
        (IMAGE, "YXS", {"compression": "jpeg2000"}),
        (IMAGE, "YXS", {"compression": 33003}),  # the tag value for JPEG 2000 in Bio-Formats
        (IMAGE, "YXS", {"tile": None}),
        (PLANES, "SYX", {"planarconfig": "separate"}),
        (PLANES, "SYX", {"planarconfig": "separate", "tile": None}),
        (PLANES, "CYX", {"compression": "lzw"}),
        (PLANES, "CYX", {"compression": "jpeg2000"}),
        (np.stack([PLANES // 2, PLANES, PLANES // 3]), "ZCYX", {}),
    ],
)
def test_slide_reads_ome_tiff_pixels_levels_and_mpp(tmp_path, values, axes, options):
    path = write_ome_pyramid(tmp_path / "a.ome.tif", values, axes, **options)
    with Slide(path) as slide:
        assert (slide.size, slide.downsamples, slide.mpp) == ((320, 192), (1, 4), 0.5)
    is_lossy = options.get("compression") == "jpeg"
    level_1 = 255 - IMAGE[::4, ::4]
    assert np.abs(read_full_image(path) - IMAGE).mean() <= (3 if is_lossy else 0)
    assert np.abs(read_full_image(path, 4) - level_1).mean() <= (12 if is_lossy else 0)


@pytest.mark.parametrize(
    "channels", [{"Name": ["Blue", "Green", "Red"]}, {"Color": [65535, 16711935, -16776961]}]
)
def test_slide_reorders_ome_channels_to_rgb(tmp_path, channels):
    path = write_ome_pyramid(tmp_path / "a.ome.tif", PLANES[::-1], "CYX", {"Channel": channels})
    assert np.array_equal(read_full_image(path), IMAGE)


@pytest.mark.parametrize("names", [["DAPI", "CD3", "CD8"], list("abcde")])
def test_slide_rejects_fluorescence_image(tmp_path, names):
    values = np.zeros((len(names), 64, 64), np.uint8)
    path = write_ome_pyramid(tmp_path / "a.ome.tif", values, "CYX", {"Channel": {"Name": names}})
    with pytest.raises(DatasetError, match=r"a\.ome\.tif.*channels.*export it as RGB"):
        Slide(path)


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}, 0.5),
        ({"resolution": (50_800, 50_800), "resolutionunit": "INCH"}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "um"}}, 0.5),
        ({"ome": True, "metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}}, 0.5),
        ({"ome": True, "metadata": HALF_MPP_METADATA, "resolution": (72, 72)}, 0.5),
        ({"description": "Aperio Image Library|AppMag = 20|MPP = 0.5", "metadata": None}, 0.5),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, None),
        ({"resolution": (2, 2), "resolutionunit": "NONE"}, None),
    ],
)
def test_slide_reads_mpp_of_stripped_tiff(tmp_path, options, mpp):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, **options)
    with Slide(tmp_path / "a.tif") as slide:
        assert (slide.known_mpp, slide.aspect) == (mpp, 1)


def test_slide_reads_colors_and_mpp_of_palette_tiff(tmp_path):
    colors, indices = np.unique(IMAGE.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(IMAGE.shape[:2]).astype(np.uint8))
    image.putpalette(colors.tobytes())
    image.save(tmp_path / "a.tif", dpi=(50_800, 50_800))
    with Slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == 0.5
    assert np.array_equal(read_full_image(tmp_path / "a.tif"), IMAGE)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("layout", ["strips", "tiles", "pages", "png", "gray.png"])
def test_slide_scales_uint16_samples_by_inferred_bit_depth(tmp_path, bit_depth, layout):
    expected = IMAGE[..., :1].repeat(3, 2) if layout == "gray.png" else IMAGE
    values = np.round(expected / 255 * (2**bit_depth - 1)).astype(np.uint16)
    path = tmp_path / ("a.png" if "png" in layout else "a.tif")
    if "png" in layout:
        samples = values if layout == "png" else values[..., 0].copy()
        path.write_bytes(imagecodecs.png_encode(samples))
    elif layout == "pages":
        tifffile.imwrite(path, np.moveaxis(values, 2, 0), photometric="minisblack")
    else:
        tifffile.imwrite(path, values, tile=(64, 64) if layout == "tiles" else None)
    assert np.array_equal(read_full_image(path), expected)
    if layout != "pages":  # the code path of patch datasets
        assert np.array_equal(decode_rgb(open_image(io.BytesIO(path.read_bytes()))), expected)


def test_slide_reads_floating_point_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE / np.float32(255), photometric="rgb")
    assert np.array_equal(read_full_image(tmp_path / "a.tif"), IMAGE)


def test_slide_composites_transparent_tiff_on_white(tmp_path):
    alpha = np.full((192, 320), 255, np.uint8)
    alpha[:, 100:] = 0
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([IMAGE, alpha]), tile=(64, 64))
    expected = np.where(alpha[..., None], IMAGE, 255)
    assert np.array_equal(read_full_image(tmp_path / "a.tif"), expected)


def test_build_store_stores_single_tile_tiff_losslessly(tmp_path):
    image = create_textured_image(64, 64, seed=100)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(image, 2, 0), photometric="minisblack")
    assert np.array_equal(build_test_store(tmp_path, "image\na.tif").images[0], image)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_transforms_match_pillow(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / name, IMAGE, exif=exif)
    with Slide(path) as slide, Image.open(io.BytesIO(path.read_bytes())) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
        displayed = to_display_orientation(read_full_image(path), slide.orientation)
        assert np.array_equal(displayed, expected)
        assert np.array_equal(to_stored_orientation(expected, slide.orientation), IMAGE)


def test_slide_renders_empty_aperio_tile_from_finer_level(tmp_path):
    path = tmp_path / "a.svs"
    options = {"tile": (64, 64), "description": "Aperio Image Library|MPP = 0.5", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(create_flat_image(512, 512, PURPLE), compression="jpeg", **options)
        tiles = [create_flat_image(64, 64, PURPLE)] * 3 + [None]
        file.write(iter(tiles), shape=(128, 128, 3), dtype=np.uint8, compression="jpeg", **options)
    expected = openslide.OpenSlide(path).read_region((0, 0), 1, (128, 128))
    assert np.array_equal(read_full_image(path, 4), np.asarray(expected)[..., :3])
    assert np.abs(read_full_image(path, 4) - PURPLE).max() <= 2


@pytest.mark.parametrize("byte_count", [0, 4, 8, 100, "half"])
@pytest.mark.parametrize("tile", [None, (64, 64)])
def test_build_store_reports_path_of_truncated_tiff(tmp_path, byte_count, tile):
    content = write_ome_pyramid(tmp_path / "a.tif", IMAGE, "YXS", tile=tile).read_bytes()
    length = len(content) // 2 if byte_count == "half" else byte_count
    (tmp_path / "a.tif").write_bytes(content[:length])
    with pytest.raises(DatasetError, match=r"a\.tif"):
        build_test_store(tmp_path, "image\na.tif")


def test_select_level_accepts_downsample_within_tolerance(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(create_flat_image(1024, 1024, PINK), tile=(64, 64), metadata=None)
        file.write(create_flat_image(256, 256, PURPLE), tile=(64, 64), subfiletype=1, metadata=None)
    with Slide(tmp_path / "a.tif", mpp=0.263) as slide:
        assert (slide.read_region(0, 0, 64, 64, slide.get_scale(1.0)) == PURPLE).all()
        assert (slide.read_region(0, 0, 64, 64, slide.get_scale(0.9)) == PINK).all()


def test_tiff_backend_pixels_match_openslide(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (70, 90, 3), np.uint8)
    write_pyramid(tmp_path / "a.tif", pixels.repeat(8, 0).repeat(8, 1), 0.5)
    expected = openslide.OpenSlide(tmp_path / "a.tif").read_region((200, 130), 0, (400, 300))
    with Slide(tmp_path / "a.tif") as slide:
        actual = slide.read_region(200, 130, 400, 300, 1)
    assert np.array_equal(actual, np.asarray(expected)[..., :3])


def test_slide_reports_bounds_and_reads_unscanned_area_as_white(tmp_path):
    pixels = create_flat_image(256, 256)
    write_leica_slide(tmp_path / "a.scn", pixels, offset=(1000, 600), canvas=(2000, 1500))
    with Slide(tmp_path / "a.scn") as slide:
        assert slide.bounds == (1000, 600, 256, 256)
        assert (slide.read_region(0, 0, 64, 64, 1) == 255).all()


def test_slide_rejects_oversized_image_before_decoding(tmp_path):
    Image.new("1", (30_000, 30_000)).save(tmp_path / "huge.png", compress_level=1)
    with pytest.raises(DatasetError, match=r"huge\.png.*limit"):
        Slide(tmp_path / "huge.png")


@pytest.mark.parametrize(("name", "includes_directory"), [("a.mrxs", True), ("a.svs", False)])
def test_hash_slides_includes_data_directory_only_for_mirax(tmp_path, name, includes_directory):
    path, data_path = tmp_path / name, tmp_path / "a/Data0000.dat"
    path.write_bytes(b"header")
    data_path.parent.mkdir()
    data_path.write_bytes(b"pixels")
    original_hashes = hash_slides([path])
    data_path.write_bytes(b"modified pixels")
    assert (hash_slides([path]) != original_hashes) == includes_directory
