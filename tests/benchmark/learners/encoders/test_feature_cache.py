"""Tests of the feature cache and its in-memory equivalents, with a small random encoder."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from files import write_dataset
from studies import make_settings
from tiny_encoders import REQUIRES_GPU, RUNTIME, create_tiny_encoder

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import feature_cache
from pathal.benchmark.learners.encoders.features import FeatureBuffer, FeatureExtractor, TileEncoder
from pathal.benchmark.learners.encoders.pca import fit_pca
from pathal.benchmark.learners.sources import ArrayImages
from pathal.benchmark.settings import resolve
from pathal.common.errors import StudyError
from pathal.datasets.tile_store import build_store
from pathal.inference.predictor import InMemoryInputs

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def encoded_hashes(monkeypatch):
    """Record the hashes of the tiles that the feature cache passes to the encoder."""
    hashes = []

    class RecordingImages(ArrayImages):
        def load(self, tiles, size):
            hashes.extend(self._arrays.hashes[tile] for tile in tiles)
            return super().load(tiles, size)

    monkeypatch.setattr(feature_cache, "ArrayImages", RecordingImages)
    return hashes


@pytest.fixture(params=["with raw tokens", "without raw tokens"])
def cache_mode(request, monkeypatch):
    if request.param == "without raw tokens":
        monkeypatch.setattr(feature_cache, "_MAX_RAW_TOKEN_CACHE_PIXELS", 0)
        monkeypatch.setattr(feature_cache, "_TOKEN_PCA_TILE_COUNT", 4)


@pytest.fixture
def context(tmp_path):
    data = write_dataset(tmp_path / "data", patient_count=6)
    config = resolve(**make_settings("folder", data=data, encoder=create_tiny_encoder(tmp_path)))
    return ExperimentContext(config.model_copy(update={"runtime": RUNTIME}))


def create_inputs(context, slide_count, pool_slide_count, **overrides):
    catalog = context.data.catalog
    store = build_store(replace(catalog, entries=catalog.entries[:slide_count]), "segmentation")
    pool_slides = [entry.slide for entry in catalog.entries[:pool_slide_count]]
    pool = np.flatnonzero(store.tiles.slide.isin(pool_slides))
    return replace(context.inputs, stored_images=store.images, pool=pool, **overrides)


def read_feature_bytes(features, rows=slice(None)):
    rows = np.arange(features.pooled.shape[0])[rows]
    return [x.take(rows).tobytes() for x in (features.pooled, features.context, features.tokens)]


def test_feature_cache_encodes_only_external_cohort_and_keeps_other_features(
    context, encoded_hashes, cache_mode
):
    before, after = create_inputs(context, 8, 6), create_inputs(context, 12, 6)
    expected, tile_count = read_feature_bytes(before.features), len(before.images)
    encoded_hashes.clear()
    assert read_feature_bytes(after.features, slice(tile_count)) == expected
    assert encoded_hashes == after.stored_images.hashes[tile_count:]


def test_feature_cache_encodes_only_new_tiles_when_exceeding_raw_token_limit(
    context, encoded_hashes, monkeypatch
):
    before, after = create_inputs(context, 11, 11), create_inputs(context, 12, 12)
    tile_count = len(before.images)
    pixel_count = tile_count * before.images.size**2
    monkeypatch.setattr(feature_cache, "_MAX_RAW_TOKEN_CACHE_PIXELS", pixel_count)
    read_feature_bytes(before.features)
    encoded_hashes.clear()
    read_feature_bytes(after.features)
    assert sorted(encoded_hashes) == sorted(after.stored_images.hashes[tile_count:])


def test_feature_cache_encodes_only_new_pool_slide_and_matches_cold_cache(
    context, encoded_hashes, cache_directory
):
    before, after = create_inputs(context, 11, 11), create_inputs(context, 12, 12)
    old_bytes, tile_count = read_feature_bytes(before.features), len(before.images)
    encoded_hashes.clear()
    warm_bytes = read_feature_bytes(after.features)
    assert sorted(encoded_hashes) == sorted(after.stored_images.hashes[tile_count:])
    assert read_feature_bytes(after.features, slice(tile_count)) != old_bytes  # the PCA is refitted
    shutil.rmtree(cache_directory / "rows")
    assert read_feature_bytes(replace(after).features) == warm_bytes


def test_frozen_pca_keeps_features_constant_when_pool_grows(context, encoded_hashes, cache_mode):
    before = create_inputs(context, 8, 8)
    reduction = safetensors.torch.load(safetensors.torch.save(before.features.reduction))
    after, tile_count = create_inputs(context, 12, 12, reduction=reduction), len(before.images)
    encoded_hashes.clear()
    expected = read_feature_bytes(before.features)
    assert read_feature_bytes(after.features, slice(tile_count)) == expected
    assert encoded_hashes == after.stored_images.hashes[tile_count:]
    assert after.reduction_key == before.reduction_key
    resized = replace(after, encoder=after.encoder.model_copy(update={"size": 32}))
    assert resized.reduction_key != before.reduction_key


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_tile_encoder_matches_feature_cache_for_any_batch(
    context, tmp_path, monkeypatch, name, cache_mode
):
    # Real kernels depend on the batch size in their last bits. This mock amplifies the effect.
    encode = FeatureExtractor.__call__
    monkeypatch.setattr(FeatureExtractor, "__call__", lambda self, x: encode(self, x + len(x)))
    encoder = EncoderConfig(**create_tiny_encoder(tmp_path, name, {}))
    inputs = replace(context.inputs, encoder=encoder)
    tile_encoder = TileEncoder(encoder, RUNTIME, inputs.images.size, inputs.features.reduction)
    for tiles in ([5], [7, 2, 5]):
        features = tile_encoder(np.stack([inputs.images[tile] for tile in tiles]))
        assert read_feature_bytes(features) == read_feature_bytes(inputs.features, tiles)


def test_feature_buffer_matches_feature_cache_until_tiles_are_removed(context):
    inputs, tiles, columns = context.inputs, np.array([7, 2]), np.array([[0, 3], [2, 1]])
    cached = inputs.features
    buffer = FeatureBuffer(inputs.encoder, RUNTIME, inputs.images.size, cached.reduction)
    for name in ("context", "tokens"):
        assert buffer.get_component_count(name) == cached.get_component_count(name)
    buffer.add(tiles, [inputs.images[tile] for tile in tiles])
    assert buffer.token_grid_size == cached.token_grid_size
    for name in ("pooled", "context", "tokens", "fine_colors", "coarse_colors"):
        for selection in ((tiles,), (tiles, columns)):
            expected = cached.load(name, *selection)
            torch.testing.assert_close(buffer.load(name, *selection), expected, atol=0.02, rtol=0)
    buffer.remove(tiles[:1])
    with pytest.raises(KeyError):
        buffer.load("pooled", tiles[:1])


def test_in_memory_inputs_expose_the_reduction_and_key_of_stored_inputs(context):
    stored, reduction = context.inputs, context.inputs.features.reduction
    inputs = InMemoryInputs(stored.task, stored.images.size, stored.encoder, RUNTIME, reduction)
    assert inputs.reduction is inputs.features.reduction is reduction
    assert inputs.reduction_key == stored.reduction_key


def test_feature_cache_rejects_pca_of_another_encoder(context):
    reduction = fit_pca("tokens", torch.rand(9, 5), 2, standardize=False)
    with pytest.raises(StudyError, match="another encoder"):
        read_feature_bytes(replace(context.inputs, reduction=reduction).features)


def test_feature_cache_raises_on_non_finite_features(context):
    path = context.config.encoder.weights
    state_dict = safetensors.torch.load(path.read_bytes())
    state_dict["blocks.1.mlp.fc1.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(state_dict, path)
    with pytest.raises(StudyError, match="not finite"):
        read_feature_bytes(context.inputs.features)


@REQUIRES_GPU
def test_gpu_features_are_close_to_cpu_features():
    def load_pooled_features(device):
        config = resolve(**make_settings("segmentation", runtime={"device": device}))
        return ExperimentContext(config).inputs.features.load("pooled", np.arange(20)).float()

    assert torch.cosine_similarity(*map(load_pooled_features, ("cpu", "cuda"))).min() > 0.99
