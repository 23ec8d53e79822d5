"""Generates synthetic inputs for timing; they are unsuitable for evaluating strategies."""

import json
from functools import cache

import imagecodecs
import numpy as np
import tifffile

from pathal.common.atomic_io import write_atomically
from pathal.datasets.adapters.synthetic import StainProfile, generate_smooth_noise, render_tissue
from pathal.datasets.wsi.image_ops import resize_image

CLASSES = [f"class {number}" for number in range(1, 11)]
PATCH_SIZE = 1024
# Tiles are cut at 1.0 µm. From this scale their grid never meets the patch's, so that they all
# differ: the cache would encode equal tiles only once.
SCAN_MPP, COHORT_MPP = 0.97, 0.2527
LIGHT_VIT = "vit_tiny_patch16_224"
LIGHT_SHAPE = {"depth": 4, "embed_dim": 64, "num_heads": 1, "mlp_ratio": 1}


@cache
def _render_patch():
    rng, shape = np.random.default_rng(0), (PATCH_SIZE, PATCH_SIZE)
    return render_tissue(
        np.argmax([generate_smooth_noise(rng, shape, 300, 300) for _ in range(6)], 0) + 1,
        StainProfile(),
        rng,
    )


def write_slide(path, size, mpp, factors=(1, 4, 16), seed=0, icc_profile=None):
    """Write a JPEG pyramid of `size` pixels per side that repeats one rendered tissue patch."""
    shift = np.random.default_rng(seed).integers(PATCH_SIZE, size=2)
    pixels = np.roll(_render_patch(), shift, (0, 1))
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for factor in factors:
            blocks, count = _encode_level(pixels, factor), -(-(size // factor) // 256)
            tiles = (blocks[row % 4][column % 4] for row, column in np.ndindex(count, count))
            _write_level(file, tiles, (size // factor,) * 2, mpp, factor, icc_profile)


def write_cohort(directory, slide_directory, slide_count):
    """Write unannotated slides of 80,000 x 60,000 pixels at 0.25 µm, with 40% tissue.

    The tissue consists of squares of 1 mm, which repeat one patch with a per-slide tint.
    Each stored tile has its own bytes, so the files are as large as a scanner's. Slides that
    exist in `slide_directory` are reused, and the manifest is written to `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    slide_directory.mkdir(parents=True, exist_ok=True)
    paths = [slide_directory / f"{index}.tif" for index in range(slide_count)]
    for index, path in enumerate(paths):
        if path.exists():
            continue
        rng, square_size = np.random.default_rng(index), 4096
        noise = generate_smooth_noise(rng, (15, 20), 5, 5)
        is_tissue = noise > np.quantile(noise, 0.6)
        pixels = (_render_patch() * rng.uniform(0.85, 1, 3)).astype(np.uint8)
        glass = _encode_jpeg(rng.normal(243, 1, (256, 256, 1)).repeat(3, 2).astype(np.uint8))
        with (
            write_atomically(path) as temporary_path,
            tifffile.TiffWriter(temporary_path, bigtiff=True) as file,
        ):
            for factor in (1, 4, 16):
                blocks, step = _encode_level(pixels, factor), square_size // factor // 256
                shape = 60_000 // factor, 80_000 // factor
                tiles = (
                    blocks[row % 4][column % 4] if is_tissue[row // step, column // step] else glass
                    for row, column in np.ndindex(-(-shape[0] // 256), -(-shape[1] // 256))
                )
                _write_level(file, tiles, shape, COHORT_MPP, factor)
    _write_manifest(directory, [f'"{path}",' for path in paths], 512)


def _encode_jpeg(pixels):
    return imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), 80, subsampling="420")


def _encode_level(pixels, factor):
    """Return the 4 x 4 JPEG tiles of one period of the tiled `pixels`, downsampled by `factor`."""
    size = PATCH_SIZE // factor
    level = np.tile(resize_image(pixels, size, size), (factor, factor, 1))
    return [[*map(_encode_jpeg, row)] for row in level.reshape(4, 256, 4, 256, 3).swapaxes(1, 2)]


def _write_level(file, tiles, shape, mpp, factor, icc_profile=None):
    file.write(
        tiles, shape=(*shape, 3), dtype=np.uint8, tile=(256, 256), compression="jpeg",
        photometric="ycbcr", subsampling=(2, 2), subfiletype=int(factor > 1), metadata=None,
        resolution=(1e4 / mpp / factor,) * 2, resolutionunit="CENTIMETER", iccprofile=icc_profile,
    )  # fmt: skip


def _write_manifest(directory, rows, tile_size):
    (directory / "manifest.csv").write_text("\n".join(["image,annotation", *rows]))
    classes = [f'"{name}" = []' for name in CLASSES]
    (directory / "dataset.toml").write_text(
        "\n".join([f"tile_size = {tile_size}", "mpp = 1.0", "[classes]", *classes])
    )


def write_polygons(path, size, count, seed=0):
    rng, angles = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 200, endpoint=False)
    polygon_features = []
    for index in range(count):
        radii = size / np.sqrt(count) * rng.uniform(0.2, 0.6) * (1 + 0.2 * np.sin(5 * angles))
        ring = rng.uniform(0, size, 2) + radii[:, None] * np.column_stack(
            [np.cos(angles), np.sin(angles)]
        )
        geometry = {"type": "Polygon", "coordinates": [ring.round(1).tolist()]}
        properties = {"classification": {"name": CLASSES[index % len(CLASSES)]}}
        polygon_features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    path.write_text(json.dumps(polygon_features))


def write_dataset(
    directory,
    slide_count,
    tiles_per_side,
    tile_size,
    polygon_count,
    mpp=SCAN_MPP,
    annotated_count=None,
):
    """Write square slides and a manifest; the first `annotated_count` (or all) get polygons."""
    directory.mkdir(parents=True, exist_ok=True)
    size, rows = int(tiles_per_side * tile_size / mpp), []
    factors = [factor for factor in (1, 4, 16, 64) if size // factor >= 256]
    for index in range(slide_count):
        write_slide(directory / f"{index}.tif", size, mpp, factors, index)
        if polygon_count and (annotated_count is None or index < annotated_count):
            write_polygons(directory / f"{index}.geojson", size, polygon_count, index)
            rows.append(f"{index}.tif,{index}.geojson")
        else:
            rows.append(f"{index}.tif,")
    _write_manifest(directory, rows, tile_size)
    return directory


def write_light_encoder(directory):
    """Write a small random ViT with the default encoder's token and feature counts."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    network = timm.create_model(LIGHT_VIT, num_classes=0, **LIGHT_SHAPE)
    save_file(network.state_dict(), directory / "light.safetensors")


def get_light_encoder_options(directory):
    """Return the command-line options that select the light encoder in `directory`."""
    settings = {"name": LIGHT_VIT, "weights": directory / "light.safetensors"}
    settings |= {f"options.{key}": value for key, value in LIGHT_SHAPE.items()}
    return [f"--set=encoder.{key}={value}" for key, value in settings.items()]


def generate_features(count, classes=9, seed=0):
    """Return 384-dimensional unit vectors around class centers, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    spectrum = (np.arange(1, 385) ** -0.5).astype(np.float32)
    vectors = rng.standard_normal((count, 384), np.float32) * spectrum
    vectors += (rng.standard_normal((classes, 384)) * 0.1 + rng.standard_normal(384) * 0.15).astype(
        np.float32
    )[labels]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels
