"""Tests of tile extraction, through the tile store."""

from collections import Counter

import numpy as np
import pytest
import tifffile
from files import (
    DATASET_TOML,
    PINK,
    PURPLE,
    build_test_store,
    create_feature,
    create_flat_image,
    create_square_ring,
    save_image,
    write_geojson,
    write_leica_slide,
)

from pathal.datasets import DatasetError, Entry, Tiling
from pathal.datasets.adapters.synthetic import write_pyramid
from pathal.datasets.adapters.tcga import TcgaCrc
from pathal.datasets.label_map import GLASS, IGNORED, UNANNOTATED, LabelEncoder
from pathal.datasets.tile_store import build_store
from pathal.datasets.tiling import extract_tiles
from pathal.datasets.wsi.slide import Slide

ONE_MPP_TOML = "mpp = 1.0\n" + DATASET_TOML
GLASS_COLOR = (245, 245, 245)


def is_purple(pixels):
    return pixels[..., 0] < (PINK[0] + PURPLE[0]) / 2


def write_square_annotation(path, x, y, size, class_name="Tumor"):
    write_geojson(path, create_feature(class_name, create_square_ring(x, y, size)))


def corrupt_tiff_tiles(path, tile_indices):
    with tifffile.TiffFile(path) as file:
        offsets = file.pages.first.dataoffsets
    with path.open("r+b") as file:
        for index in tile_indices:
            file.seek(offsets[index])
            file.write(bytes(200))


@pytest.mark.parametrize("mpp", [1000, None])
def test_tiling_requires_manifest_mpp_if_file_mpp_is_implausible_or_missing(tmp_path, mpp):
    if mpp:
        write_pyramid(tmp_path / "a.tif", create_flat_image(256, 256), mpp)
    else:
        tifffile.imwrite(tmp_path / "a.tif", create_flat_image(256, 256), tile=(64, 64))
    with pytest.raises(DatasetError, match=r"a\.tif.*mpp"):
        build_test_store(tmp_path, "image\na.tif", ONE_MPP_TOML)
    assert len(build_test_store(tmp_path, "image,mpp\na.tif,0.5", ONE_MPP_TOML).tiles) == 4


def test_tiling_aligns_labels_with_pixels_for_fractional_downsample(tmp_path):
    pixels = create_flat_image(6001, 1201)
    pixels[800:1100, 5500:5800] = PURPLE
    write_pyramid(tmp_path / "a.tif", pixels, 0.263, (1, 4, 16))
    write_square_annotation(tmp_path / "a.geojson", 5500, 800, 300)
    with Slide(tmp_path / "a.tif") as slide:
        assert slide.downsamples[1] != 4
    store = build_test_store(tmp_path, "image,annotation\na.tif,a.geojson", ONE_MPP_TOML)
    assert store.tiles.extent[0] == pytest.approx(64 / 0.263)
    assert store.counts[:, 1].sum() == pytest.approx((300 * 0.263) ** 2, rel=0.02)
    tumor_tiles = np.flatnonzero(store.counts[:, 1])
    image_mask = np.array([is_purple(store.images[tile]) for tile in tumor_tiles])
    label_mask = np.array([store.read_label_ids(tile) == 1 for tile in tumor_tiles])
    assert (image_mask & label_mask).sum() / (image_mask | label_mask).sum() > 0.96


def test_tiling_offsets_qupath_coordinates_by_slide_bounds(tmp_path):
    pixels = create_flat_image(256, 256)
    pixels[64:128, 128:192] = PURPLE
    write_leica_slide(tmp_path / "a.scn", pixels, offset=(1000, 600), canvas=(2000, 1500))
    write_square_annotation(tmp_path / "a.geojson", 128, 64, 64)
    store = build_test_store(tmp_path, "image,annotation\na.scn,a.geojson")
    [tile] = np.flatnonzero(store.counts[:, 1])
    assert (store.tiles.x[tile], store.tiles.y[tile], len(store.tiles)) == (1128, 664, 16)
    assert is_purple(store.images[tile]).all() and (store.read_label_ids(tile) == 1).all()


@pytest.mark.parametrize(("mpp_x", "mpp_y"), [(0.25, 0.5), (0.5, 0.25)])
@pytest.mark.parametrize("annotation", ["a.geojson", "mask.png"])
def test_tiling_resamples_non_square_pixels_to_square_tiles(tmp_path, mpp_x, mpp_y, annotation):
    pixels, mask = create_flat_image(512, 512), np.zeros((512, 512), np.uint8)
    pixels[320:384, 320:384], mask[320:384, 320:384] = PURPLE, 1
    resolution = (1e4 / mpp_x, 1e4 / mpp_y)
    tifffile.imwrite(tmp_path / "a.tif", pixels, resolution=resolution, resolutionunit="CENTIMETER")
    write_square_annotation(tmp_path / "a.geojson", 320, 320, 64)
    save_image(tmp_path / "mask.png", mask)
    store = build_test_store(tmp_path, f"image,annotation\na.tif,{annotation}", ONE_MPP_TOML)
    assert len(store.tiles) == 8  # 128 by 256 µm
    [tile] = np.flatnonzero(store.counts[:, 1])
    assert (store.tiles.x[tile], store.tiles.y[tile]) == (256, 256)
    assert store.counts[tile, 1] == 16 * 32
    assert np.array_equal(store.read_label_ids(tile) == 1, is_purple(store.images[tile]))


def test_tiling_excludes_transparent_pixels(tmp_path):
    alpha = np.repeat([[255, 0]], 64, 1).repeat(64, 0).astype(np.uint8)
    save_image(tmp_path / "a.png", np.dstack([create_flat_image(128, 64), alpha]))
    assert build_test_store(tmp_path, "image\na.png").tiles.x.tolist() == [0]


@pytest.mark.parametrize("ink_color", [(20, 120, 60), (30, 60, 170), (25, 25, 25), (220, 30, 40)])
def test_tiling_excludes_pen_marks(tmp_path, ink_color):
    tiles = [create_flat_image(64, 64, color) for color in (PINK, GLASS_COLOR, ink_color)]
    save_image(tmp_path / "a.png", np.hstack(tiles))
    assert build_test_store(tmp_path, "image\na.png").tiles.x.tolist() == [0]


@pytest.mark.parametrize("backend", ["tifffile", "openslide"])
def test_tiling_skips_and_counts_corrupt_tiles_up_to_threshold(tmp_path, backend, monkeypatch):
    if backend == "openslide":  # its handle fails permanently after one error
        monkeypatch.setattr("pathal.datasets.wsi.slide.open_tiff_backend", lambda _: None)
    path = tmp_path / f"{backend}.tif"
    pixels = create_flat_image(640, 640 + 64 * (backend == "openslide"))
    tifffile.imwrite(path, pixels, tile=(64, 64), compression="jpeg")
    corrupt_tiff_tiles(path, [33])
    store = build_test_store(tmp_path, f"image\n{path.name}")
    assert len(store.tiles) == pixels.size // 3 // 64**2 - 1
    assert "skipped corrupt tiles: 1" in " ".join(store.warnings)
    corrupt_tiff_tiles(path, range(10, 30))
    with pytest.raises(DatasetError, match=f"{path.name}.*corrupt"):
        build_test_store(tmp_path)


def test_tiling_does_not_leak_file_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    names = [f"{index}.tif" for index in range(200)]
    for index, name in enumerate(names):
        pixels = create_flat_image(64, 64, (220, index // 2, 190))
        tifffile.imwrite(tmp_path / name, pixels, tile=(64, 64))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (150, limits[1]))
    try:
        store = build_test_store(tmp_path, "\n".join(["image", *names]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(store.tiles) == 200


def test_build_store_warns_about_slides_without_tissue(tmp_path):
    for name in ("a.png", "b.jpg", "c.tif"):
        save_image(tmp_path / name, create_flat_image(64, 64))
    save_image(tmp_path / "glass.png", create_flat_image(64, 64, (240, 240, 240)))
    store = build_test_store(tmp_path, "image\na.png\nb.jpg\nc.tif\nglass.png")
    assert store.tiles.slide.tolist() == ["a", "b", "c"]
    assert "no tissue (1): glass" in " ".join(store.warnings)


def test_label_ids_distinguish_glass_unannotated_tissue_and_padding(tmp_path):
    pixels = np.hstack([create_flat_image(32, 48), create_flat_image(32, 48, GLASS_COLOR)])
    save_image(tmp_path / "a.png", pixels)
    write_square_annotation(tmp_path / "a.geojson", 0, 0, 16)
    label_ids = build_test_store(tmp_path, "image,annotation\na.png,a.geojson").read_label_ids(0)
    assert label_ids[[8, 30, 8, 60], [8, 8, 56, 8]].tolist() == [1, UNANNOTATED, GLASS, IGNORED]


def test_tiling_preserves_grid_and_rebuilds_one_shard_after_annotation_change(tmp_path):
    for name, color in (("a", PINK), ("b", PURPLE)):
        save_image(tmp_path / f"{name}.png", create_flat_image(200, 130, color))
        write_square_annotation(tmp_path / f"{name}.geojson", 5, 5, 30)
    before = build_test_store(tmp_path, "image,annotation\na.png,a.geojson\nb.png,b.geojson")
    write_square_annotation(tmp_path / "b.geojson", 90, 70, 30, "Stroma")
    after = build_test_store(tmp_path)
    assert after.images.fingerprint == before.images.fingerprint
    assert after.fingerprint != before.fingerprint
    assert set(after.tiles.slide[after.tiles.file != before.tiles.file]) == {"b"}


def test_tiling_uses_mpp_option_for_tcga_slide_without_mpp(tmp_path):
    with_mpp, without_mpp = "TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0002-01Z-00-DX1"
    for barcode, metadata in ((with_mpp, "|MPP = 0.5"), (without_mpp, "|AppMag = 40")):
        path, pixels = tmp_path / f"{barcode}.0a1b.svs", create_flat_image(512, 512)
        tifffile.imwrite(path, pixels, tile=(64, 64), description=f"Aperio{metadata}")

    def get_tile_extents(**options):
        catalog = TcgaCrc(root=tmp_path, **options).catalog()
        tiles = build_store(catalog, "segmentation", keep_unannotated=True).tiles
        return tiles.groupby("slide").extent.first().tolist()

    pattern = rf"\(1\): {without_mpp}.*--set options\.mpp\.{without_mpp}="
    with pytest.raises(DatasetError, match=pattern):
        get_tile_extents()
    assert get_tile_extents(mpp=0.25) == [1024, 2048]
    assert get_tile_extents(mpp={without_mpp.lower(): 0.25}) == [1024, 2048]
    assert get_tile_extents(mpp={with_mpp: 1, without_mpp: 2}) == [512, 256]
    with pytest.raises(DatasetError, match=r"no slide .* is TCGA-XX"):
        get_tile_extents(mpp={"TCGA-XX": 1})


def test_extract_tiles_records_size_without_padding(tmp_path):
    entry = Entry("a", "a", save_image(tmp_path / "a.png", create_flat_image(100, 40)))
    tiles = extract_tiles(entry, Tiling(tile_size=64), LabelEncoder(["background"], {}), Counter())
    assert [(tile.width, tile.height) for tile in tiles] == [(64, 40), (36, 40)]
