"""Batched inference of a saved model on a stream of in-memory tiles."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, compress, count

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.contract import (
    Learner,
    build_model,
    check_finite_logits,
    compute_reduction_key,
)
from pathal.benchmark.learners.device import use_torch_threads
from pathal.benchmark.learners.encoders.features import FeatureBuffer
from pathal.benchmark.learners.encoders.pca import PcaProjection
from pathal.benchmark.learners.networks.layers import fuse_batch_norms
from pathal.benchmark.learners.sources import ArrayImages
from pathal.common.errors import StudyError
from pathal.common.parallel import map_with_prefetch
from pathal.common.types import IndexArray, UInt8Array
from pathal.inference.model_file import ModelMetadata, SavedModel
from pathal.inference.novelty import detect_novel_tiles

_MAX_PIXELS_PER_GROUP = 16 * 512**2  # exceeded only if the encoder needs more to use all cores

type _KeyedTiles[K] = tuple[list[K], IndexArray]  # the caller's keys, and their tile indices


class InMemoryInputs:
    """`ModelInputs` that hold each tile in memory from `add_tiles` until `remove_tiles`."""

    def __init__(
        self, task: str, size: int, encoder: EncoderConfig, runtime: Runtime, pca: PcaProjection
    ) -> None:
        self.task, self.encoder, self.runtime, self.reduction = task, encoder, runtime, pca
        self._pixels: dict[int, UInt8Array] = {}
        self._index_counter = count()
        self.pool: IndexArray = np.empty(0, np.intp)
        self.images = ArrayImages(size, self._pixels)
        self.features = FeatureBuffer(encoder, runtime, size, pca)

    @property
    def reduction_key(self) -> str:
        return compute_reduction_key(self)

    def add_tiles(self, images: list[UInt8Array]) -> IndexArray:
        """Store and encode `images`, and return their new tile indices."""
        tile_indices = np.fromiter(self._index_counter, np.intp, len(images))
        self.features.add(tile_indices, images)
        self._pixels.update(zip(tile_indices.tolist(), images, strict=True))
        return tile_indices

    def remove_tiles(self, tile_indices: IndexArray) -> None:
        self.features.remove(tile_indices)
        for index in tile_indices.tolist():
            del self._pixels[index]

    def clear_tiles(self) -> None:
        self.features.clear()
        self._pixels.clear()


def get_logit_offsets(metadata: ModelMetadata) -> Tensor:
    """Return `metadata.logit_offsets`, which broadcast to logits of shape (class, row, column)."""
    return torch.tensor(metadata.logit_offsets or (0.0,))[:, None, None]


class Predictor:
    """A saved model, rebuilt by its learner and ready for inference."""

    def __init__(
        self, saved_model: SavedModel, learner: Learner, encoder: EncoderConfig, runtime: Runtime
    ) -> None:
        metadata = saved_model.metadata
        self.task, self.classes, self.tiling = metadata.task, metadata.classes, metadata.tiling
        self.checksum, self.slide_mpp_range = saved_model.checksum, metadata.slide_mpp_range
        self.applies_icc_profiles = metadata.applies_icc_profiles
        self.erases_artifacts, self.novelty = metadata.erases_artifacts, saved_model.novelty
        self._logit_offsets, tile_size = get_logit_offsets(metadata), self.tiling.tile_size
        self._inputs = InMemoryInputs(self.task, tile_size, encoder, runtime, saved_model.pca)
        self._model = build_model(learner, self._inputs, len(self.classes)).eval()
        self._thread_count = max(1, (runtime.threads or 1) // self._model.inference_thread_count)
        try:
            self._model.load_state_dict(saved_model.state_dict)
        except RuntimeError as error:
            raise StudyError(
                f"the saved weights do not match the model that {metadata.learner} builds; use the "
                f"pathal version that trained it, or train again ({str(error)[:300]})"
            ) from error
        fuse_batch_norms(self._model)

    def predict_logits[K](
        self,
        tiles: Iterable[tuple[K, UInt8Array]],
        on_novel_tiles: Callable[[Iterable[K]], None] | None = None,
    ) -> Generator[tuple[K, Tensor]]:
        """Run the model on `tiles`, which are consumed lazily, a few batches at a time.

        Args:
            tiles: Pairs of a key and RGB pixels with shape (tile_size, tile_size, 3).
            on_novel_tiles: Receives the keys of tiles that are unlike the training tiles, if the
                model has a `novelty` reference.

        Yields:
            Each key with its logits of shape (class, row, column), in input order.
        """
        max_tile_count = max(1, _MAX_PIXELS_PER_GROUP // self.tiling.tile_size**2)
        encoder_batch_size = self._inputs.features.batch_size
        batch_count = max(1, min(self._model.batch_size, max_tile_count) // encoder_batch_size)
        groups = batched(tiles, batch_count * encoder_batch_size, strict=False)
        self._inputs.clear_tiles()  # a call that raised may have left tiles in memory
        with use_torch_threads(self._thread_count):
            encode_group = partial(self._encode_group, on_novel_tiles=on_novel_tiles)
            batches = self._regroup_tiles(
                map_with_prefetch(encode_group, groups, 1), max_tile_count
            )
            buffer_size = self._model.inference_thread_count
            for predictions in map_with_prefetch(self._predict_batch, batches, buffer_size):
                yield from predictions

    def _encode_group[K](
        self,
        group: Sequence[tuple[K, UInt8Array]],
        on_novel_tiles: Callable[[Iterable[K]], None] | None,
    ) -> _KeyedTiles[K]:
        keys = [key for key, _ in group]
        tile_indices = self._inputs.add_tiles([pixels for _, pixels in group])
        if on_novel_tiles and self.novelty:
            pooled = self._inputs.features.load("pooled", tile_indices)
            on_novel_tiles(compress(keys, detect_novel_tiles(pooled, self.novelty).tolist()))
        return keys, tile_indices

    def _regroup_tiles[K](
        self, groups: Iterable[_KeyedTiles[K]], max_tile_count: int
    ) -> Iterator[_KeyedTiles[K]]:
        """Regroup `groups` into model batches, whose size is independent of the CPU count."""
        pairs = (pair for group in groups for pair in zip(*group, strict=True))
        for batch in batched(pairs, min(self._model.batch_size, max_tile_count), strict=False):
            yield [key for key, _ in batch], np.array([index for _, index in batch])

    def _predict_batch[K](self, batch: _KeyedTiles[K]) -> list[tuple[K, Tensor]]:
        keys, tile_indices = batch
        with torch.no_grad():
            logits = self._model(self._model.load(tile_indices)).float()
        logits = logits + self._logit_offsets.to(logits.device)
        self._inputs.remove_tiles(tile_indices)
        return list(zip(keys, check_finite_logits(logits), strict=True))
