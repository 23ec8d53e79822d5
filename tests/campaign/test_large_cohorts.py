"""Tests of campaigns that extract and encode only a sample of their tiles."""

import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import tifffile
from files import DATASET_TOML, create_textured_image
from labs import load_campaign

from pathal.benchmark.learners.contract import Inputs
from pathal.benchmark.learners.encoders.features import FeatureExtractor
from pathal.benchmark.learners.probe.stain_offsets import load_recolored_copies
from pathal.campaign import tile_sample
from pathal.campaign.suggest import SuggestRequest, prepare_next_batch, suggest_batch
from pathal.campaign.tile_sample import sample_tiles
from pathal.campaign.train import train_campaign
from pathal.common.errors import DatasetError
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.tile_store import build_store
from pathal.datasets.wsi import slide as slide_module

SAMPLE_SIZE, TILES_PER_SLIDE = 8, 48


def write_pyramid(path, seed, compression=None):
    pixels = create_textured_image(512, 384, seed)
    with tifffile.TiffWriter(path) as file:
        for factor in (1, 4):
            options = {"subfiletype": int(factor > 1), "compression": compression}
            file.write(pixels[::factor, ::factor], tile=(64, 64), metadata=None, **options)


def overwrite_tile_start(path, index):
    with tifffile.TiffFile(path) as file:
        offset = file.pages[0].dataoffsets[index]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(200))


@pytest.fixture
def large_lab(tmp_path, create_lab, monkeypatch):
    """Create a campaign on three slides that count as large, with an empty cache."""
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(slide_module, "_MIN_LARGE_SLIDE_BYTES", 100_000)
    monkeypatch.setattr(slide_module, "_HASHED_BLOCK_BYTES", 16)
    monkeypatch.setattr(tile_sample, "_SAMPLE_PIXEL_COUNT", 0)
    monkeypatch.setattr(tile_sample, "_MIN_SAMPLE_SIZE", SAMPLE_SIZE)
    directory = tmp_path / "lab"
    directory.mkdir()
    for seed, name in enumerate("abc", 100):
        write_pyramid(directory / f"{name}.tif", seed, "zlib" if name == "c" else None)
    (directory / "manifest.csv").write_text("image\na.tif\nb.tif\nc.tif")
    (directory / "dataset.toml").write_text(DATASET_TOML)
    return create_lab(directory)


@pytest.fixture
def encoded_counts(monkeypatch):
    counts, encode_batch = [], FeatureExtractor.encode_batch
    monkeypatch.setattr(
        FeatureExtractor,
        "encode_batch",
        lambda encoder, batch, *args: (
            counts.append(len(batch)) or encode_batch(encoder, batch, *args)
        ),
    )
    return counts


def suggest_points(lab, count):
    settings = lab.settings | {"budget": {"query": "point", "candidates": 200}}
    request = SuggestRequest(count, [], [], random_share=0.5)
    return suggest_batch(lab.directory, request, settings, lab.output_directory, lab.state_path)


def answer_points(lab, points):
    lines = [f"{p.slide},{p.x},{p.y},{'tumor' if p.x < 256 else 'stroma'}" for p in points]
    lab.write_answers(f"{len(lab.batches)}.csv", "slide,x,y,class", *lines)


def list_extracted_tiles(lab):
    return list((lab.directory.parent / "cache/tiles").glob("*.tile"))


def load_store(lab, defer_images):
    return build_store(Folder(root=lab.directory).catalog(), "segmentation", True, defer_images)


def test_sample_tiles_visits_each_tile_once_and_each_slide_in_proportion():
    shapes = {"a": (40, 30), "b": (20, 15), "c": (10, 10)}
    rows = [(s, 9 * x, 9 * y, 9, 1) for s, shape in shapes.items() for x, y in np.ndindex(shape)]
    tiles = pd.DataFrame(rows, columns=["slide", "x", "y", "extent", "aspect"])
    samples, cursor = [], 0
    for _ in range(11):
        sample = sample_tiles(tiles, np.ones(1600, bool), 160, 100, cursor)
        samples.append(sample.tiles.tolist())
        cursor = sample.next_cursor
        counts = Counter(tiles.slide[sample.tiles])
        assert np.allclose([counts[name] for name in shapes], [120, 30, 10], atol=4)
        # A random sample would miss about 5 of these 48 blocks of 5 x 5 tiles.
        blocks = tiles.loc[sample.tiles].query("slide == 'a'")[["x", "y"]] // 45
        assert len(blocks.drop_duplicates()) >= 47
    assert sorted(np.concatenate(samples[:10])) == list(range(1600)) and samples[10] == samples[0]
    assert sample_tiles(tiles, np.ones(1600, bool), 160, 101).tiles.tolist() != samples[0]


def test_suggest_defers_encoding_and_resamples_candidates_per_batch(large_lab, encoded_counts):
    lab, seen_candidates, random_tiles = large_lab, set(), set()
    result = suggest_points(lab, 10)
    assert not encoded_counts and not list_extracted_tiles(lab)
    for _ in range(2):
        prepare_next_batch(result)
        assert suggest_points(lab, 10).is_repeat
        answer_points(lab, result.batch.asked)
        prepared_tiles, encoded_count = set(result.next_tiles), sum(encoded_counts)
        result = suggest_points(lab, 10)
        assert sum(encoded_counts) == encoded_count
        mapper, batch = result.project.coordinate_mapper, result.batch
        tiles = dict(zip(batch.asked, mapper.find_point_indices(batch.asked) // 64**2, strict=True))
        labelled_tiles = set(result.project.training_annotation.tiles)
        candidates = prepared_tiles - labelled_tiles
        assert len(candidates) >= SAMPLE_SIZE / 2 and not candidates & seen_candidates
        assert {
            tiles[p] for p in batch.asked if p not in batch.sample
        } <= candidates | labelled_tiles
        seen_candidates |= candidates
        random_tiles |= {tiles[point] for point in batch.sample} - candidates - labelled_tiles
    assert len(random_tiles) >= 5  # random points are not limited to the candidates
    train_campaign(lab.directory, {"runtime": lab.settings["runtime"]})
    assert sum(encoded_counts) == encoded_count
    assert len(list_extracted_tiles(lab)) <= 2 * (10 + SAMPLE_SIZE)


def test_suggest_counts_all_tiles_of_a_sampled_patient(large_lab):
    budget = {"unit": "tile"}
    table = large_lab.run_suggest(2 * TILES_PER_SLIDE + 5, budget=budget)
    assert (
        table.tiles.tolist() == [TILES_PER_SLIDE] * 2 and len(set(large_lab.batches[0].asked)) == 40
    )
    assert len(large_lab.run_suggest(12, "tile")) == 12  # exceeds the sample size


def test_deferred_tiles_and_features_match_eager_extraction(large_lab):
    eager, deferred = load_store(large_lab, False), load_store(large_lab, True)
    assert deferred.tiles.deferred.notna().all() and eager.tiles.deferred.isna().all()
    columns = ["slide", "x", "y", "tissue", "label_hash", "bare_glass"]
    assert eager.tiles[columns].equals(deferred.tiles[columns])
    inputs, tiles = load_campaign(large_lab).inputs, np.array([143, 1, 60, 1])
    assert all(np.array_equal(eager.images[tile], deferred.images[tile]) for tile in tiles)
    arguments = inputs.pool, inputs.encoder, inputs.runtime, inputs.features.reduction
    expected = Inputs("segmentation", eager.images, *arguments).features
    for name in ("pooled", "context", "tokens", "fine_colors", "coarse_colors"):
        assert inputs.features.load(name, tiles).equal(expected.load(name, tiles))


def test_deferred_slide_is_reloaded_after_edit_with_unchanged_hash(large_lab):
    path, before = large_lab.directory / "a.tif", load_store(large_lab, True)
    assert before.images[1][0, 0].min() > 100
    overwrite_tile_start(path, 1)
    os.utime(path, (1, 1))
    after = load_store(large_lab, True)
    assert after.fingerprint == before.fingerprint and after.images[1][0, 0].max() < 100
    assert after.images.get_cache_keys([1]) != before.images.get_cache_keys([1])


def test_deferred_features_ignore_modification_times(large_lab):
    def load_copies():
        inputs = load_campaign(large_lab).inputs
        tiles, features = load_recolored_copies(inputs, np.arange(TILES_PER_SLIDE), 2)
        return tiles.tolist(), features.load("pooled", np.arange(2)).tolist()

    expected = load_copies()
    os.utime(large_lab.directory / "a.tif", (1, 1))
    assert load_copies() == expected


@pytest.mark.parametrize("min_large_bytes", [100_000, 500_000])  # the copy is deferred, or not
def test_deferred_slide_is_recognized_as_duplicate(large_lab, monkeypatch, min_large_bytes):
    monkeypatch.setattr(slide_module, "_MIN_LARGE_SLIDE_BYTES", min_large_bytes)
    write_pyramid(large_lab.directory / "c.tif", 100, "zlib")
    with pytest.raises(DatasetError, match=r"several patients: a \(patient a\), c \(patient c\)"):
        load_store(large_lab, True)


def test_campaign_excludes_labels_on_a_corrupt_deferred_tile(large_lab):
    overwrite_tile_start(large_lab.directory / "c.tif", 1)
    large_lab.write_answers("a.csv", "slide,x,y,class", "c,70,5,tumor", "c,5,5,tumor")
    project = load_campaign(large_lab)
    assert project.training_annotation.tiles.tolist() == [2 * TILES_PER_SLIDE]
    assert any("tiles are corrupt" in warning for warning in project.warnings)


@pytest.mark.parametrize("first_index", [0, 1])  # tile 0 is read when the slide is indexed
def test_campaign_rejects_deferred_slide_above_corrupt_tile_limit(large_lab, first_index):
    for index in range(first_index, 4):
        overwrite_tile_start(large_lab.directory / "c.tif", index)
    large_lab.write_answers("a.csv", "slide,x,y,class", "c,70,5,tumor")
    for _ in range(2):
        with pytest.raises(DatasetError, match=r"c\.tif: over 5% of its tiles are corrupt"):
            load_campaign(large_lab)
