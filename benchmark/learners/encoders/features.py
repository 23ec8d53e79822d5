"""Computes the features of a frozen encoder for images in memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.device import use_torch_threads
from pathal.benchmark.learners.encoders.backends import EncoderOutput, normalize_images
from pathal.benchmark.learners.encoders.color_features import (
    compute_color_features,
    stack_color_features,
)
from pathal.benchmark.learners.encoders.pca import PcaProjection, apply_pca
from pathal.benchmark.learners.encoders.registry import find_encoder_spec
from pathal.benchmark.learners.encoders.weights import create_encoder_backend
from pathal.benchmark.learners.sources import (
    ArrayImages,
    FeatureName,
    PcaFeatureName,
    copy_to_device,
)
from pathal.common.array_cache import RowArray
from pathal.common.errors import StudyError
from pathal.common.parallel import get_cpu_count, map_with_prefetch
from pathal.common.types import FloatArray, IndexArray, UInt8Array

_PIXELS_PER_BATCH = {"cpu": 8 * 224**2, "gpu": 128 * 224**2}
_MAX_FLOAT16 = 6e4


@dataclass(frozen=True)
class Features:
    """A `FeatureSource` for a fixed set of tiles, whose arrays can also be read with NumPy.

    Attributes:
        pooled: The encoder's pooled output, of shape (tile, channel).
        context: The PCA of the class and mean tokens at four depths, of shape (tile, component).
        tokens: The PCA of the middle and the last layer's tokens, of shape
            (tile, token, component). It is None unless the task is segmentation.
        reduction: The PCA means and axes, which `safetensors.torch.save_file` accepts.
    """

    pooled: RowArray
    context: RowArray
    tokens: RowArray | None
    reduction: PcaProjection
    # Takes `token_grid_size`. It is called on first use, since few consumers need color features.
    _compute_colors: Callable[[int], Mapping[str, RowArray]] = field(repr=False)

    @property
    def token_grid_size(self) -> int:
        """The edge length of a tile's token grid."""
        return math.isqrt(self.get_array("tokens").shape[1])

    def get_component_count(self, name: PcaFeatureName) -> int:
        """Return the number of principal components of feature `name`."""
        return self.get_array(name).shape[-1]

    def get_array(self, name: FeatureName) -> RowArray:
        """Return feature `name`, with a row for each tile."""
        array = self._colors[name] if name.endswith("_colors") else getattr(self, name)
        if array is None:
            raise StudyError("token features exist for segmentation only")
        return array

    def load(
        self,
        name: FeatureName,
        tiles: IndexArray,
        columns: IndexArray | None = None,
        device: str = "cpu",
    ) -> Tensor:
        """Return feature `name` of `tiles` on `device`, as `FeatureSource.load` specifies."""
        return copy_to_device(torch.from_numpy(self.get_array(name).take(tiles, columns)), device)

    @cached_property
    def _colors(self) -> Mapping[str, RowArray]:
        return self._compute_colors(self.token_grid_size)


def get_encoder_batch_size(runtime: Runtime, size: int) -> int:
    """Return the number of images of `size` pixels in one encoder batch."""
    return max(1, _PIXELS_PER_BATCH[runtime.device_kind] // size**2)


def get_encoder_thread_count(runtime: Runtime) -> int:
    """Return the number of batches that are encoded concurrently."""
    return get_cpu_count() if runtime.device == "cpu" else min(get_cpu_count(), 8)


def to_float16_array(values: Tensor) -> FloatArray:
    """Convert `values` to the storage format, clamping them to the range of float16."""
    return _to_float16(values).cpu().numpy()


def _to_float16(values: Tensor) -> Tensor:
    return values.clamp(-_MAX_FLOAT16, _MAX_FLOAT16).half()


class FeatureExtractor:
    """Extracts features at several depths of a frozen encoder from images of `size` pixels."""

    def __init__(self, encoder: EncoderConfig, runtime: Runtime, size: int) -> None:
        self._name, self.batch_size = encoder.name, get_encoder_batch_size(runtime, size)
        self._dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
        self._device, self._backend = runtime.device, create_encoder_backend(encoder, size)
        self._backend.network.eval().to(self._device, self._dtype)
        spec = find_encoder_spec(encoder.name)
        self._pools_mean_token = spec is not None and spec.pools_mean_token

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Encode uint8 `images` of shape (tile, 3, size, size).

        Returns:
            The pooled output (tile, channel), the concatenated class and mean tokens of four depths
            (tile, channel), and the tokens (tile, token, channel), all in float32.

        Raises:
            StudyError: If the encoder rejects the image size, or its output is not finite.
        """
        output = self._run_backend(images)
        maps = [feature_map.float() for feature_map in output.feature_maps]
        mean_tokens = [feature_map.mean((2, 3)) for feature_map in maps]
        embedding = torch.cat([*(token.float() for token in output.class_tokens), *mean_tokens], 1)
        pooled = output.pooled.float()
        if self._pools_mean_token:
            pooled = torch.cat([pooled, mean_tokens[-1]], 1)
        # A non-finite token makes the mean token non-finite, so this covers the tokens too.
        if not (embedding.isfinite().all() and pooled.isfinite().all()):
            raise StudyError(
                f"{self._name} returned features that are not finite; check that encoder.weights "
                "is a complete file from a training that did not diverge"
            )
        return pooled, embedding, _concatenate_tokens(maps)

    def encode_batch(self, images: Tensor, pad_batch: bool = True) -> list[Tensor]:
        """Return the outputs for at most `batch_size` images, rounded to float16.

        With `pad_batch`, a short batch is padded by repetition, because another batch size would
        select kernels that round differently.
        """
        batch = images[torch.arange(self.batch_size) % len(images)] if pad_batch else images
        outputs = self(batch.contiguous(memory_format=torch.channels_last))
        return [_to_float16(values[: len(images)]) for values in outputs]

    def _run_backend(self, images: Tensor) -> EncoderOutput:
        images = normalize_images(images.to(self._device), self._backend.normalization)
        size = self._backend.input_size
        if images.shape[-1] != size:
            images = functional.interpolate(images, size, mode="bilinear")
        try:
            return self._backend(images.to(self._dtype))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise StudyError(
                f"{self._name} cannot encode images of {size} pixels: {error}\n"
                "Set encoder.size to the size that it was trained at, or use another encoder.name"
            ) from error


def _concatenate_tokens(maps: list[Tensor]) -> Tensor:
    """Concatenate the middle and the last of `maps` by channel, on the penultimate map's grid."""
    rows, columns = maps[max(len(maps) - 2, 0)].shape[2:]
    shape = rows, columns
    aligned_maps = [
        x if x.shape[2:] == shape else functional.adaptive_avg_pool2d(x, shape)
        for x in maps[1::2] or maps
    ]
    return torch.cat([x.flatten(2).transpose(1, 2) for x in aligned_maps], 2)


class TileEncoder:
    """Computes the same features as the feature cache for images in memory, and stores nothing.

    Args:
        encoder: The `[encoder]` settings, such as `inputs.encoder`.
        runtime: The resolved runtime settings, such as `inputs.runtime`.
        tile_size: The edge length of the images in pixels.
        reduction: The PCA to apply, such as `inputs.features.reduction`.

    Attributes:
        batch_size: The encoder's batch size. A multiple of it needs no batch padding.
    """

    def __init__(
        self, encoder: EncoderConfig, runtime: Runtime, tile_size: int, reduction: PcaProjection
    ) -> None:
        self._size, self._reduction = encoder.size or tile_size, reduction
        self._extractor = FeatureExtractor(encoder, runtime, self._size)
        self._thread_count = get_encoder_thread_count(runtime)
        self.batch_size = self._extractor.batch_size

    def __call__(self, tiles: UInt8Array | Sequence[UInt8Array], exact: bool = True) -> Features:
        """Compute the encoder's features for the images `tiles`.

        Args:
            tiles: RGB images, as uint8 of shape (N, tile_size, tile_size, 3).
            exact: Whether the features must be bit-identical to the cached ones. If False, a short
                batch is not padded, which is faster.

        Returns:
            The features, with the tile indices 0 to N - 1.

        Raises:
            StudyError: If `reduction` was fitted to another encoder, or a feature is not finite.
        """
        size, tile_count = self.batch_size, len(tiles)
        groups = np.split(np.arange(tile_count), range(size, tile_count, size))
        images = ArrayImages(len(tiles[0]), dict(enumerate(tiles)))
        encode = partial(self._encode_batch, images, pad_batch=exact)
        with use_torch_threads(1):
            batches = list(map_with_prefetch(encode, groups, self._thread_count))
        arrays = {name: RowArray(np.concatenate([x[name] for x in batches])) for name in batches[0]}

        def compute_colors(token_grid_size: int) -> dict[str, RowArray]:
            compute = partial(compute_color_features, token_grid_size=token_grid_size)
            colors = stack_color_features(map_with_prefetch(compute, tiles, get_cpu_count()))
            return {name: RowArray(array) for name, array in colors.items()}

        return Features(
            arrays["pooled"],
            arrays["context"],
            arrays.get("tokens"),
            self._reduction,
            compute_colors,
        )

    def _encode_batch(
        self, images: ArrayImages, tiles: IndexArray, pad_batch: bool
    ) -> dict[str, FloatArray]:
        batch = images.load(tiles, self._size)
        pooled, embedding, tokens = self._extractor.encode_batch(batch, pad_batch)
        context = apply_pca("context", embedding.cpu(), self._reduction)
        features = {"pooled": pooled, "context": context}
        if "tokens.axes" in self._reduction:
            features["tokens"] = apply_pca("tokens", tokens, self._reduction)
        return {name: to_float16_array(values) for name, values in features.items()}


class FeatureBuffer:
    """A `FeatureSource` that holds the features of each tile from `add` until `remove`.

    It takes the arguments of `TileEncoder`. If `reduction` is empty, it loads no encoder and holds
    no features.

    Attributes:
        batch_size: The number of images in one call of `add` that keeps all threads busy.
    """

    def __init__(
        self, encoder: EncoderConfig, runtime: Runtime, tile_size: int, reduction: PcaProjection
    ) -> None:
        self.reduction, self.token_grid_size = reduction, 0
        self._encoder = TileEncoder(encoder, runtime, tile_size, reduction) if reduction else None
        thread_count = get_encoder_thread_count(runtime)
        self.batch_size = self._encoder.batch_size * thread_count if self._encoder else 1
        self._features_by_tile: dict[int, dict[str, NDArray[Any]]] = {}

    def add(self, tiles: IndexArray, images: Sequence[UInt8Array]) -> None:
        """Encode `images`, and store their features under the indices `tiles`."""
        if not self._encoder:
            return
        features = self._encoder(images, exact=False)
        names: list[FeatureName] = ["pooled", "context"]
        if features.tokens is not None:
            names += ["tokens", "fine_colors", "coarse_colors"]
            self.token_grid_size = features.token_grid_size
        arrays = {name: features.get_array(name).take(np.arange(len(tiles))) for name in names}
        for row, tile in enumerate(tiles.tolist()):
            self._features_by_tile[tile] = {name: array[row] for name, array in arrays.items()}

    def remove(self, tiles: IndexArray) -> None:
        """Release the features of `tiles`."""
        for tile in tiles.tolist():
            self._features_by_tile.pop(tile, None)

    def clear(self) -> None:
        """Release the features of all tiles."""
        self._features_by_tile.clear()

    def get_component_count(self, name: PcaFeatureName) -> int:
        """Return the number of principal components of feature `name`."""
        self._check_has_encoder()
        return self.reduction[f"{name}.axes"].shape[1]

    def load(
        self,
        name: FeatureName,
        tiles: IndexArray,
        columns: IndexArray | None = None,
        device: str = "cpu",
    ) -> Tensor:
        """Return feature `name` of `tiles` on `device`, as `FeatureSource.load` specifies."""
        self._check_has_encoder()
        array = np.stack([self._features_by_tile[int(tile)][name] for tile in tiles])
        if columns is not None:
            array = RowArray(array).take(np.arange(len(array)), columns)
        return copy_to_device(torch.from_numpy(array), device)

    def _check_has_encoder(self) -> None:
        if not self._encoder:
            raise StudyError("a learner that reads features must set uses_features = True")
