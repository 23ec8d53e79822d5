"""Computes the features of a tile store, and caches them by each tile's content hash."""

import copy
import math
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.device import use_torch_threads
from pathal.benchmark.learners.encoders.color_features import load_color_features
from pathal.benchmark.learners.encoders.features import (
    FeatureExtractor,
    Features,
    get_encoder_batch_size,
    get_encoder_thread_count,
    to_float16_array,
)
from pathal.benchmark.learners.encoders.hub import list_local_config_files
from pathal.benchmark.learners.encoders.pca import PcaProjection, apply_pca, fit_pca
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.benchmark.learners.sources import ArrayImages
from pathal.common.array_cache import (
    NamedArrays,
    RowArray,
    get_cached_row_mask,
    get_or_compute_rows,
)
from pathal.common.cache import hash_files
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.types import IndexArray
from pathal.datasets.tile_store import TileImages

_CACHE_VERSION = 3  # increment it whenever the features of the same input change
_CONTEXT_COMPONENT_COUNT = 256
_TOKEN_PCA_TOKEN_COUNT, _TOKEN_PCA_TILE_COUNT, _CONTEXT_PCA_TILE_COUNT = 32_768, 128, 4096
_VALUES_PER_PCA_BATCH = 1 << 21
# Up to this many pixels, the tokens are also cached before PCA (6 bytes per pixel for a ViT-S/16),
# so that refitting the PCA to a changed pool does not run the encoder again.
_MAX_RAW_TOKEN_CACHE_PIXELS = 400_000_000
_EMBEDDING_ARRAY = "summary"  # the cached class and mean tokens of four depths, before PCA


def is_raw_token_cache_enabled(tile_count: float, size: int) -> bool:
    """Return whether the tokens of `tile_count` tiles of `size` pixels are cached before PCA."""
    return tile_count * size**2 <= _MAX_RAW_TOKEN_CACHE_PIXELS


def hash_encoder(encoder: EncoderConfig, tile_size: int) -> str:
    """Hash the weights, config files and settings that determine the encoder's output."""
    paths = [fetch_weights(encoder), *list_local_config_files(encoder)]
    settings = encoder.model_dump(exclude={"weights", "token_dims"})
    return hash_values(*hash_files(paths).values(), settings, tile_size)


class FeatureCache:
    """Loads the features of `images` from the array cache, and computes the missing rows."""

    def __init__(self, images: TileImages, encoder: EncoderConfig, runtime: Runtime) -> None:
        self._images, self._encoder, self._runtime = images, encoder, runtime
        self._size = encoder.size or images.size
        self._create_extractor = cache(partial(FeatureExtractor, encoder, runtime, self._size))
        self._extractor_lock = Lock()
        numerics = runtime.device, runtime.precision, torch.__version__, version("timm")
        self._key = hash_values(_CACHE_VERSION, hash_encoder(encoder, images.size), numerics)
        self._raw_token_key = hash_values(self._key, "unreduced")

    def replace_images(self, images: TileImages) -> FeatureCache:
        """Return a `FeatureCache` for same-sized `images` that shares the loaded encoder."""
        other = copy.copy(self)
        other._images = images
        return other

    @property
    def _tiles(self) -> IndexArray:
        return np.arange(len(self._images))

    def _get_row_keys(self, tiles: IndexArray) -> list[str]:
        return self._images.get_cache_keys(tiles.tolist())

    def load_features(
        self, pool: IndexArray, with_tokens: bool, frozen_pca: PcaProjection | None
    ) -> Features:
        """Return every tile's features. Without `frozen_pca`, the PCA is fitted to `pool` only."""
        projection = dict(frozen_pca or {})
        # Each batch runs on a single thread, so the result does not depend on the core count.
        with use_torch_threads(1):
            if with_tokens and not frozen_pca:
                if is_raw_token_cache_enabled(len(self._tiles), self._size):
                    self._load_raw_features(self._tiles)
                projection |= self._fit_token_pca(pool)
            if with_tokens:
                arrays = self._load_projected_features(projection)
            else:
                arrays = self._encode_tiles(hash_values(self._key, "no tokens"), self._tiles, None)
            if not frozen_pca:
                projection |= self._fit_context_pca(pool, arrays[_EMBEDDING_ARRAY])
            context = self._load_context(arrays[_EMBEDDING_ARRAY], projection)
        load_colors = partial(load_color_features, self._images)
        return Features(arrays["pooled"], context, arrays.get("tokens"), projection, load_colors)

    def _get_extractor(self) -> FeatureExtractor:
        """Load the encoder on first use, so that it is never loaded if all rows are cached."""
        with self._extractor_lock:
            return self._create_extractor()

    def _encode_tiles(
        self, key: str, tiles: IndexArray, transform_tokens: Callable[[Tensor], Tensor] | None
    ) -> dict[str, RowArray]:
        """Return the encoder's outputs for `tiles`, cached under `key`.

        Tokens are included only if `transform_tokens` is set, and are transformed by it.
        """
        images = ArrayImages(self._images.size, self._images)

        def encode_rows(rows: IndexArray) -> NamedArrays:
            batch = images.load(tiles[rows], self._size)
            pooled, embedding, tokens = self._get_extractor().encode_batch(batch)
            outputs = {"pooled": pooled, _EMBEDDING_ARRAY: embedding}
            if transform_tokens:
                outputs["tokens"] = transform_tokens(tokens)
            return {name: to_float16_array(values) for name, values in outputs.items()}

        batch_size = get_encoder_batch_size(self._runtime, self._size)
        row_keys, thread_count = (
            self._get_row_keys(tiles),
            get_encoder_thread_count(self._runtime),
        )
        return get_or_compute_rows(
            key, row_keys, batch_size, encode_rows, "Encoding tiles", thread_count
        )

    def _load_raw_features(self, tiles: IndexArray) -> dict[str, RowArray]:
        return self._encode_tiles(self._raw_token_key, tiles, lambda tokens: tokens)

    def _load_projected_features(self, projection: PcaProjection) -> dict[str, RowArray]:
        """Return the encoder's outputs with `projection` applied to the tokens.

        Tiles whose raw tokens are cached are not re-encoded.
        """
        key = hash_values(self._key, _hash_projection("tokens", projection))
        project_tokens = partial(apply_pca, "tokens", projection=projection)
        is_cached = get_cached_row_mask(self._raw_token_key, self._get_row_keys(self._tiles))
        tiles = self._tiles[is_cached]
        if len(tiles):
            raw_features = self._load_raw_features(tiles)

            def project_rows(rows: IndexArray) -> NamedArrays:
                arrays = {name: array.take(rows) for name, array in raw_features.items()}
                tokens = project_tokens(torch.from_numpy(arrays["tokens"]))
                return arrays | {"tokens": to_float16_array(tokens)}

            row_keys = self._get_row_keys(tiles)
            batch_size = _get_pca_batch_size(raw_features["tokens"])
            get_or_compute_rows(key, row_keys, batch_size, project_rows, "Reducing tokens")
        return self._encode_tiles(key, self._tiles, project_tokens)

    def _load_context(self, embeddings: RowArray, projection: PcaProjection) -> RowArray:
        def project_rows(rows: IndexArray) -> NamedArrays:
            context = apply_pca("context", torch.from_numpy(embeddings.take(rows)), projection)
            return {"context": to_float16_array(context)}

        key = hash_values(self._key, _hash_projection("context", projection))
        row_keys, batch_size = self._get_row_keys(self._tiles), _get_pca_batch_size(embeddings)
        arrays = get_or_compute_rows(key, row_keys, batch_size, project_rows, "Reducing features")
        return arrays["context"]

    def _fit_token_pca(self, pool: IndexArray) -> dict[str, Tensor]:
        tiles = self._sample_tiles(pool, _TOKEN_PCA_TILE_COUNT)

        def load_samples() -> Tensor:
            tokens = self._load_raw_features(tiles)["tokens"]
            # The stride is odd, so that the sample is not confined to a few columns of the grid.
            stride = max(1, tokens.shape[1] * _TOKEN_PCA_TILE_COUNT // _TOKEN_PCA_TOKEN_COUNT) | 1
            columns = np.arange(0, tokens.shape[1], stride)[None]
            return torch.from_numpy(tokens.take(np.arange(len(tiles)), columns)).flatten(0, 1)

        return self._load_or_fit_pca("tokens", tiles, load_samples, self._encoder.token_dims)

    def _fit_context_pca(self, pool: IndexArray, embeddings: RowArray) -> dict[str, Tensor]:
        tiles = self._sample_tiles(pool, _CONTEXT_PCA_TILE_COUNT)
        return self._load_or_fit_pca(
            "context",
            tiles,
            lambda: torch.from_numpy(embeddings.take(tiles)),
            _CONTEXT_COMPONENT_COUNT,
        )

    def _load_or_fit_pca(
        self, name: str, tiles: IndexArray, load_samples: Callable[[], Tensor], component_count: int
    ) -> dict[str, Tensor]:
        """Return the PCA `name` of `tiles`, which is cached as arrays with a single row."""

        def compute_row(_: IndexArray) -> NamedArrays:
            pca = fit_pca(name, load_samples(), component_count, standardize=name == "context")
            return {array_name: tensor.numpy()[None] for array_name, tensor in pca.items()}

        key = hash_values(self._key, name, component_count, self._get_row_keys(tiles))
        arrays = get_or_compute_rows(key, [name], 1, compute_row, "Fitting the reduction")
        return {
            array_name: torch.from_numpy(array.take(np.array([0]))[0])
            for array_name, array in arrays.items()
        }

    def _sample_tiles(self, pool: IndexArray, count: int) -> IndexArray:
        """Return up to `count` tiles of `pool` with the lowest content hashes, a stable sample."""
        hashes = [self._images.hashes[tile] for tile in pool]
        return pool[np.unique(hashes, return_index=True)[1][:count]]


def _get_pca_batch_size(array: RowArray) -> int:
    return max(1, _VALUES_PER_PCA_BATCH // math.prod(array.shape[1:]))


def _hash_projection(name: str, projection: PcaProjection) -> str:
    tensors = [projection[key] for key in sorted(projection) if key.startswith(name)]
    return hash_values(name, hash_bytes(b"".join(x.cpu().numpy().tobytes() for x in tensors)))
