"""Tests that bare glass is excluded from candidate points and labelled at no cost."""

import numpy as np
import pytest
from files import DATASET_TOML, build_test_store, create_textured_image, save_image

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.queries.glass import PixelSubset, add_glass_points
from pathal.benchmark.engine.queries.points import PointQuerySpace
from pathal.benchmark.engine.tasks import MaskOracle
from pathal.benchmark.learners.labels import Points

TILE_SIZE, TISSUE_WIDTH = 200, 500  # TILE_SIZE is not a multiple of the grid size


def build_biopsy_store(directory, class_id=1):
    """Build the tile store of one slide: tissue on the left, and glass on the right.

    The tissue has an enclosed lumen and a lumen at the image border.
    """
    pixels = np.full((590, 900, 3), 245, np.uint8)
    pixels[:, :TISSUE_WIDTH] = create_textured_image(TISSUE_WIDTH, 590, 100)
    pixels[50:350, 100:400] = pixels[450:, 100:250] = 245
    save_image(directory / "a.png", pixels)
    save_image(directory / "mask.png", np.full(pixels.shape[:2], class_id, np.uint8))
    dataset_toml = DATASET_TOML.replace("64", str(TILE_SIZE))
    return build_test_store(directory, "image,annotation,mpp\na.png,mask.png,2", dataset_toml)


def get_coordinates(store, points):
    tiles = store.tiles.iloc[points.tiles]
    return tiles.x.to_numpy() + points.columns, tiles.y.to_numpy() + points.rows


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return build_biopsy_store(tmp_path_factory.mktemp("biopsy"))


def create_space(store):
    pool = np.arange(len(store.tiles))
    return PointQuerySpace(pool, store, MaskOracle(store, "ignore"), Config(), 100)


def test_point_candidates_include_lumina_and_exclude_bare_glass(store, tmp_path):
    units = create_space(store).create_view([], 1, np.random.default_rng(100)).units
    x, y = get_coordinates(store, create_space(store).get_points(units))
    assert TISSUE_WIDTH - 5 <= x.max() < TISSUE_WIDTH + 13
    assert np.mean((abs(x - 250) < 150) & (abs(y - 200) < 150)) == pytest.approx(0.29, abs=0.03)
    assert np.mean((abs(x - 175) < 75) & (y >= 450)) == pytest.approx(0.07, abs=0.015)
    assert np.array_equal(build_biopsy_store(tmp_path, class_id=2).bare_glass, store.bare_glass)


@pytest.mark.parametrize("is_glass", [False, True])
def test_pixel_subset_enumerates_pixels_in_row_major_order(store, is_glass):
    tiles, to_grid = np.array([8, 0, 2]), np.arange(TILE_SIZE) * 16 // TILE_SIZE
    subset = PixelSubset(store, tiles, is_glass)
    for index, tile in enumerate(tiles):
        height, width = store.tiles.loc[tile, ["height", "width"]]
        mask = store.bare_glass[tile][to_grid][:, to_grid][:height, :width] == is_glass
        points = subset.get_points(np.full(mask.sum(), index), np.arange(subset.areas[index]))
        assert np.array_equal([points.rows, points.columns], np.nonzero(mask))


def test_glass_points_default_to_background_unless_annotated(store):
    points = Points(np.array([0, *[2] * 10]), np.arange(11), np.full(11, 5))
    labels = create_space(store).get_labels(points.to_flat_indices(TILE_SIZE).tolist())
    glass = labels.points[labels.point_classes == 0]
    assert labels.tiles.tolist() == [0, 2] and glass.tiles.tolist() == [2] * 5  # half of 10
    assert get_coordinates(store, glass)[0].min() >= TISSUE_WIDTH
    disputed = labels.replace_points(Points(*np.array([[2], [9], [190]])), np.array([1]))
    assert len(add_glass_points(disputed, store).points) == 1
