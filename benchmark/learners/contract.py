"""The public learner interface: `Learner`, `Model` and the arguments that they receive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.encoders.feature_cache import FeatureCache, hash_encoder
from pathal.benchmark.learners.encoders.features import Features
from pathal.benchmark.learners.encoders.pca import PcaProjection
from pathal.benchmark.learners.encoders.pixel_features import PixelFeatureReader
from pathal.benchmark.learners.encoders.recolored_images import RecoloredImages
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.benchmark.learners.labels import Labels, Points, get_resize_indices
from pathal.benchmark.learners.sources import (
    ArrayImages,
    FeatureSource,
    ImageSource,
    copy_to_device,
)
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.parallel import map_with_prefetch, track_progress
from pathal.common.types import FloatArray, IndexArray
from pathal.datasets.tile_store import TileImages


class ModelInputs(Protocol):
    """The unlabelled data and the settings that `Learner.build` receives.

    During prediction, a tile exists only while its batch is processed. A model must therefore read
    `images` and `features` in `Model.load`, and not when it is built.
    """

    @property
    def task(self) -> str:
        """The task name: "segmentation" or "openset"."""

    @property
    def images(self) -> ImageSource:
        """The RGB images of the tiles, addressed by tile index."""

    @property
    def features(self) -> FeatureSource:
        """The frozen encoder's features. A learner that reads them must set `uses_features`."""

    @property
    def pool(self) -> IndexArray:
        """The indices of the fixed split's pool tiles. The array is empty during prediction."""

    @property
    def encoder(self) -> EncoderConfig:
        """The frozen encoder's configuration, from the `[encoder]` table."""

    @property
    def runtime(self) -> Runtime:
        """The resolved device, precision and thread count."""

    @property
    def reduction(self) -> PcaProjection | None:
        """The saved PCA that `features` applies, or None if the PCA is fitted to `pool`."""

    @property
    def reduction_key(self) -> str:
        """A hash of the task and the encoder, used to check that a saved `reduction` is valid."""


def compute_reduction_key(inputs: ModelInputs) -> str:
    """Hash the settings of `inputs` that a saved PCA depends on."""
    encoder_hash = hash_encoder(inputs.encoder, inputs.images.size)
    return hash_values(inputs.task, encoder_hash, inputs.encoder.token_dims)


@dataclass(frozen=True)
class Inputs:
    """The `ModelInputs` of a tile store, which provide images and features but no labels.

    Attributes:
        task: "segmentation" or "openset".
        stored_images: The images of the tile store.
        pool: The indices of the fixed split's pool tiles. Unsupervised methods may be fitted to
            these tiles only.
        encoder: The `[encoder]` settings.
        runtime: The resolved device, precision and thread count.
        reduction: An earlier `features.reduction` to apply. If None, the PCA is fitted to `pool`.
    """

    task: str
    stored_images: TileImages
    pool: IndexArray
    encoder: EncoderConfig
    runtime: Runtime
    reduction: PcaProjection | None = None

    @property
    def images(self) -> ArrayImages:
        """The RGB images of the tiles, addressed by tile index."""
        return ArrayImages(self.stored_images.size, self.stored_images)

    @cached_property
    def features(self) -> Features:
        """The features of every tile. The first access computes any that are not cached."""
        with torch.random.fork_rng([]):  # a cache miss must not advance a run's random state
            cache = FeatureCache(self.stored_images, self.encoder, self.runtime)
            return cache.load_features(self.pool, self.task == "segmentation", self.reduction)

    @property
    def reduction_key(self) -> str:
        """A hash of the task and the encoder, used to check that a saved `reduction` is valid."""
        return compute_reduction_key(self)

    def load_recolored_features(self, tiles: IndexArray) -> Features:
        """Return the features of the `RecoloredImages` of `tiles`, indexed from 0."""
        self.stored_images.extract_tiles(tiles)
        images = RecoloredImages.from_tiles(self.stored_images, tiles)
        with torch.random.fork_rng([]):
            cache = self._shared_feature_cache.replace_images(images)
            return cache.load_features(tiles, self.task == "segmentation", self.features.reduction)

    @cached_property
    def _shared_feature_cache(self) -> FeatureCache:
        """A `FeatureCache` that keeps the encoder loaded for encoding uncached recolored tiles."""
        return FeatureCache(self.stored_images, self.encoder, self.runtime)

    def compute_point_features(self, points: Points) -> FloatArray:
        """Return an L2-normalized feature vector for each of `points`, shape (point, channel)."""
        return PixelFeatureReader(self.features, self.images.size).embed_points(points, self.pool)


class Model(nn.Module, ABC):
    """A trainable model that reads tiles by index. Only its `state_dict` is saved.

    A subclass implements `load`, `forward` and `embed`, and may override `sample` and `last_layer`.
    In the shapes below, N is the number of tiles in a batch and C the number of classes.

    Attributes:
        batch_size: The number of tiles in an inference batch.
        prefetch_count: The number of batches that background threads load in advance.
        inference_thread_count: The number of batches that are scored concurrently. A value above 1
            requires thread-safe `forward` and `sample` methods.
        loss_curve: Steps and their mean losses, which pathal sets after `Learner.fit`.
    """

    batch_size: int = 32
    prefetch_count: int = 0
    inference_thread_count: int = 1
    loss_curve: Sequence[tuple[int, float]] = ()

    @abstractmethod
    def load(self, tiles: IndexArray) -> Any:
        """Load the model inputs of `tiles` as one batch.

        Args:
            tiles: Indices into `inputs.images`, of shape (N,).

        Returns:
            An object of any type, which the other methods receive as `batch`.
        """

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """Compute the logits of a batch.

        Args:
            batch: A result of `load`.

        Returns:
            Logits of shape (N, C, S, S), on a square grid of any size S. For patches, S is 1.
        """

    @abstractmethod
    def embed(self, batch: Any) -> Tensor:
        """Compute an embedding for each tile of a batch.

        Args:
            batch: A result of `load`.

        Returns:
            Embeddings of shape (N, D), for any D.
        """

    def sample(self, batch: Any, passes: int, seed: int) -> Iterator[Tensor]:
        """Compute the logits of Monte Carlo dropout passes. The default is one pass of `forward`.

        Args:
            batch: A result of `load`.
            passes: The requested number of passes.
            seed: The seed of the dropout masks.

        Yields:
            Logits of shape (N, passes, C, P). The pixels of a square grid, in row-major order, are
            yielded at once or in consecutive chunks of P. The caller may overwrite the tensors.
        """
        yield self(batch).flatten(2)[:, None]

    def last_layer(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Compute the output and the input of the last layer. The default input is `embed`.

        Args:
            batch: A result of `load`.

        Returns:
            Logits of shape (N, C, S, S) and features of shape (N, D, G, G), for any S and G.
        """
        return self(batch), self.embed(batch)[..., None, None]

    def load_batches(self, tiles: IndexArray, description: str) -> Iterator[tuple[IndexArray, Any]]:
        """Yield each batch's tile indices and `load` result, under a progress bar `description`."""
        groups = [tiles[i : i + self.batch_size] for i in range(0, len(tiles), self.batch_size)]
        batches = (
            map_with_prefetch(self.load, groups, self.prefetch_count)
            if self.prefetch_count
            else map(self.load, groups)
        )
        progress = track_progress(batches, description, len(groups), transient=True)
        return zip(groups, progress, strict=True)

    @torch.no_grad()
    def predict_logits(self, tiles: IndexArray) -> Iterator[tuple[IndexArray, Tensor]]:
        """Yield each batch's tile indices and its float32 logits, of shape (N, C, S, S).

        Raises:
            StudyError: If a logit is not finite.
        """
        for batch_tiles, batch in self.load_batches(tiles, "Predicting"):
            yield batch_tiles, check_finite_logits(self(batch).float())

    @torch.no_grad()
    def compute_embeddings(self, tiles: IndexArray) -> FloatArray:
        """Return the embeddings of `tiles`, of shape (len(tiles), D)."""
        batches = self.load_batches(tiles, "Embedding")
        return torch.cat([self.embed(batch).float().cpu() for _, batch in batches]).numpy()

    @torch.no_grad()
    def compute_gradient_embeddings(self, tiles: IndexArray) -> FloatArray:
        """Return the last layer's cross-entropy gradients, with the predictions as labels.

        Returns:
            The mean gradient over each tile's pixels, of shape (len(tiles), C, D).
        """
        gradients = []
        for _, batch in self.load_batches(tiles, "Embedding gradients"):
            logits, features = (tensor.float() for tensor in self.last_layer(batch))
            one_hot = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
            residual = logits.softmax(1) - one_hot
            residual = nn.functional.adaptive_avg_pool2d(residual, features.shape[-1]).flatten(2)
            gradients.append((residual @ features.flatten(2).mT / residual.shape[2]).cpu())
        return torch.cat(gradients).numpy()

    @torch.no_grad()
    def predict_points(self, points: Points, tile_size: int) -> tuple[Tensor, Tensor]:
        """Evaluate `last_layer` at single pixels.

        Args:
            points: The pixels.
            tile_size: The edge length of the tiles that the coordinates of `points` refer to.

        Returns:
            Logits of shape (len(points), C) and features of shape (len(points), D), on the CPU.
        """
        order = np.argsort(points.tiles, kind="stable")
        logits: list[Tensor] = []
        features: list[Tensor] = []
        for tiles, batch in self.load_batches(np.unique(points.tiles), "Predicting"):
            batch_points = points[order[np.isin(points.tiles[order], tiles)]]
            indices = np.searchsorted(tiles, batch_points.tiles)
            for outputs, maps in zip((logits, features), self.last_layer(batch), strict=True):
                to_grid = get_resize_indices(maps.shape[-1], tile_size)
                rows, columns = to_grid[batch_points.rows], to_grid[batch_points.columns]
                outputs.append(maps[indices, :, rows, columns].float().cpu())
        inverse_order = np.argsort(order)
        return torch.cat(logits)[inverse_order], torch.cat(features)[inverse_order]


def check_finite_logits(logits: Tensor) -> Tensor:
    """Return `logits`, or raise StudyError if they contain NaN or infinity."""
    if not logits.sum().isfinite():
        raise StudyError("the model predicts logits that are not finite")
    return logits


class CheckpointStore(Protocol):
    """Stores the state of a long training, so that it can resume after an interruption."""

    def last(self) -> bytes | None:
        """Return the most recently saved checkpoint of this training, or None if there is none."""

    def save(self, content: bytes) -> None:
        """Replace this training's checkpoint with `content`, atomically."""


@dataclass(frozen=True)
class TrainingSet:
    """The data and the options of one call of `Learner.fit`.

    Attributes:
        labels: The labels of the training tiles.
        rng: A seeded NumPy generator. Torch's global generator is seeded too.
        validate: A function that returns a model's primary metric on the validation set, or None
            if there is no validation set.
        effort: The multiplier of the number of training steps.
        temperature: The divisor of the logits in the loss.
        snapshots: The checkpoint store, or None if this training is not resumable.
        log_loss: Takes a step's number, from 1, and its scalar loss, for MLflow. It does not wait
            for the GPU.
    """

    labels: Labels
    rng: np.random.Generator
    validate: Callable[[Model], float] | None
    effort: float = 1
    temperature: float = 1
    snapshots: CheckpointStore | None = None
    log_loss: Callable[[int, Tensor], None] = lambda step, loss: None


class Learner(BaseModel, ABC):
    """Builds and trains models. Its pydantic fields are the `[training]` settings of a config.

    Attributes:
        tasks: The supported tasks.
        uses_features: Whether the models read `inputs.features`.
        runs_on_device: Whether pathal moves each model, and the tensors of each batch that it
            loads, to `runtime.device`. Otherwise they stay where the learner creates them.
        needs_exclusive_device: Whether one run uses all CPU cores or a whole GPU.
        warm_start: Whether `fit` receives the previous round's weights.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tasks: ClassVar[tuple[str, ...]] = ("segmentation", "openset")
    uses_features: ClassVar[bool] = False
    runs_on_device: ClassVar[bool] = False
    needs_exclusive_device: ClassVar[bool] = False

    warm_start: bool = False

    @abstractmethod
    def build(self, inputs: ModelInputs, classes: int) -> Model:
        """Create an untrained model.

        Args:
            inputs: The tiles, without labels, and the encoder and runtime settings.
            classes: The number of output classes.

        Returns:
            A model that reads its tiles from `inputs` in `Model.load`.
        """

    @abstractmethod
    def fit(self, model: Any, training: TrainingSet) -> None:
        """Train a model in place.

        Args:
            model: A result of `build`. With `warm_start`, it has the previous round's weights.
            training: The labels, the random generator and the options of this training.
        """

    def fetch_pretrained_weights(self, encoder: EncoderConfig) -> Path | None:
        """Download the pretrained weights. A study calls this before any run, and hashes the file.

        Args:
            encoder: The `[encoder]` settings.

        Returns:
            The path of the weights file, or None if the learner uses no pretrained weights.
        """
        return fetch_weights(encoder) if self.uses_features else None

    def count_steps(self, tile_count: int) -> int:
        """Return the optimizer step count for `tile_count` labelled tiles, for time estimates."""
        return 1


def build_model(learner: Learner, inputs: ModelInputs, class_count: int) -> Model:
    """Call `learner.build`, and move the model and its batches if `learner.runs_on_device`."""
    model, device = learner.build(inputs, class_count), inputs.runtime.device
    if learner.runs_on_device and device != "cpu":
        load, move = model.to(device).load, partial(copy_to_device, device=device)
        model.load = lambda tiles: tree_map_only(Tensor, move, load(tiles))  # type: ignore[method-assign]
    return model
