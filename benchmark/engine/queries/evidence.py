"""Implements `pool.evidence`: the features and model outputs that a strategy can request."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.contract import Learner, Model, check_finite_logits
from pathal.benchmark.learners.labels import PatchLabels, Points, get_resize_indices
from pathal.benchmark.learners.uncertainty import (
    PaddingAsBackground,
    compute_point_uncertainty,
    compute_uncertainty,
)
from pathal.common.errors import StrategyError
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.rng import derive_seed
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.strategies import Uncertainty
from pathal.strategies.base import normalize_rows

_CONTEXT_COMPONENT_COUNT = 48

type BatchFunction = Callable[[Model, Any], Any]


class _BaseEvidence:
    """The base of `Evidence` implementations: provides the current model and auxiliary models."""

    def __init__(self, lazy_model: LazyModel, pass_count: int) -> None:
        self._lazy_model, self._pass_count = lazy_model, pass_count
        self._inputs = lazy_model.trainer.inputs
        self._dropout_seed = derive_seed(lazy_model.trainer.seed, "dropout", lazy_model.round)

    def train_model(
        self,
        learner: Learner | None = None,
        member_index: int = 0,
        *,
        non_target_class: bool = False,
        temperature: float = 1,
    ) -> Model:
        current, labels = self._lazy_model, self._lazy_model.labels
        if learner is None and not member_index and not non_target_class and temperature == 1:
            return current.model
        if learner is not None:
            _check_learner(learner, self._inputs.task)
        learner = learner or current.trainer.learner
        trainer = replace(current.trainer, learner=learner, member_index=int(member_index))
        if non_target_class:
            if not isinstance(labels, PatchLabels):
                raise StrategyError("a detector, with non_target_class=True, needs an open set")
            labels = labels.add_non_target_class()
            trainer = replace(trainer, validate=None)  # the validation cohort has no non-targets
        fit = partial(trainer.fit, labels, current.round, temperature=temperature)
        name = f"{trainer.hash_training(labels, current.round, 1, temperature)}.safetensors"
        return LazyModel(trainer, labels, current.round, current.cache, fit, name).model

    def _get_model(self, model: Model | None) -> Model:
        return (self._lazy_model.model if model is None else model).eval()

    @torch.no_grad()
    def _sample_probabilities(self, model: Model, batch: Any) -> Tensor:
        """Return the MC dropout probabilities of `batch`: (tile, pass, class, row, column)."""
        chunks = model.sample(batch, self._pass_count, self._dropout_seed)
        probabilities = torch.cat([chunk.float().softmax(2) for chunk in chunks], 3)
        return torch.unflatten(probabilities, 3, (math.isqrt(probabilities.shape[3]), -1))


class TileEvidence(_BaseEvidence):
    """Implements `Evidence` for tiles and patches, and hides their store indices, `tiles`."""

    def __init__(
        self,
        tiles: IndexArray,
        is_labelled: BoolArray,
        lazy_model: LazyModel,
        mc_sample_count: int,
        pass_count: int,
    ) -> None:
        super().__init__(lazy_model, pass_count)
        self._tiles, self._mc_sample_count = tiles, mc_sample_count
        rows = np.flatnonzero(~is_labelled)
        self._unlabelled_rows = rows[np.argsort(tiles[rows])]  # in their order on disk
        self._unlabelled_tiles = tiles[self._unlabelled_rows]

    def features(self) -> FloatArray:
        return normalize_rows(self._inputs.features.pooled.take(self._tiles).astype(np.float32))

    def context(self) -> FloatArray:
        context = self._inputs.features.context.take(self._tiles)
        return normalize_rows(context[:, :_CONTEXT_COMPONENT_COUNT].astype(np.float32))

    def tokens(self, tiles: IndexArray) -> FloatArray:
        features = self._inputs.features
        if features.tokens is None:
            raise StrategyError("pool.evidence.tokens() is available for segmentation only")
        tokens = features.tokens.take(self._tiles[tiles]).astype(np.float32)
        return tokens.reshape(len(tokens), features.token_grid_size, features.token_grid_size, -1)

    def embeddings(self, model: Model | None = None) -> FloatArray:
        return self._get_model(model).compute_embeddings(self._tiles)

    def gradients(self) -> FloatArray:
        model = self._mask_padding(None)
        gradients = model.compute_gradient_embeddings(self._unlabelled_tiles)
        return self._scatter_rows(gradients, self._unlabelled_rows)

    def uncertainty(self) -> Uncertainty:
        return self._uncertainty

    def probabilities(self, model: Model | None = None) -> Iterator[tuple[IndexArray, FloatArray]]:
        return self._iterate_batches(_predict_probabilities, self._mask_padding(model))

    def sample_probabilities(self) -> Iterator[tuple[IndexArray, FloatArray]]:
        return self._iterate_batches(self._sample_probabilities, self._mask_padding(None))

    def map_batches(self, function: BatchFunction, model: Model | None = None) -> FloatArray:
        rows, values = zip(*self._iterate_batches(function, self._get_model(model)), strict=True)
        return self._scatter_rows(np.concatenate(values), np.concatenate(rows))

    def detector_logits(self, temperature: float) -> FloatArray:
        detector = self.train_model(non_target_class=True, temperature=temperature)
        batches = detector.predict_logits(self._tiles)
        return np.concatenate([logits.flatten(1).cpu().numpy() for _, logits in batches])

    def _mask_padding(self, model: Model | None) -> PaddingAsBackground:
        valid_fractions = self._inputs.stored_images.valid_fractions
        return PaddingAsBackground(self._get_model(model), valid_fractions)

    def _iterate_batches(
        self, function: BatchFunction, model: Model
    ) -> Iterator[tuple[IndexArray, FloatArray]]:
        # A strategy sees these batches, and the order on disk often groups the tiles by class.
        remaining_rows = np.sort(self._unlabelled_rows)
        for tiles, values in _apply_to_batches(function, model, self._tiles[remaining_rows]):
            rows, remaining_rows = np.split(remaining_rows, [len(tiles)])
            yield rows.copy(), values

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        tiles, sample_count = self._unlabelled_tiles, self._mc_sample_count
        seed = self._dropout_seed

        def serialize_uncertainty() -> bytes:
            arrays = vars(compute_uncertainty(self._mask_padding(None), tiles, sample_count, seed))
            return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})

        # In a campaign, the unlabelled tiles of one model change as tiles become pending.
        key = hash_values(hash_bytes(tiles.tobytes()), sample_count, seed)
        name = f"{key}.uncertainty.safetensors"
        content = self._lazy_model.cache.get_or_compute(name, serialize_uncertainty)
        arrays = safetensors.numpy.load(content)
        rows = self._unlabelled_rows
        return Uncertainty(**{key: self._scatter_rows(x, rows) for key, x in arrays.items()})

    def _scatter_rows(self, values: FloatArray, rows: IndexArray) -> FloatArray:
        """Return an array with one row per tile: `values` at the indices `rows`, else zeros."""
        all_values = np.zeros((len(self._tiles), *values.shape[1:]), np.float32)
        all_values[rows] = values
        return all_values


class PointEvidence(_BaseEvidence):
    """Implements `Evidence` for points, each as a tile of one pixel.

    `uncertainty` comes from a single forward pass, so BALD is zero.
    """

    def __init__(
        self, points: Points, is_labelled: BoolArray, lazy_model: LazyModel, pass_count: int
    ) -> None:
        super().__init__(lazy_model, pass_count)
        self._points, self._is_labelled = points, is_labelled
        self._unlabelled_rows = np.flatnonzero(~is_labelled)

    def features(self) -> FloatArray:
        return self._point_features

    def context(self) -> FloatArray:
        return self._point_features

    def tokens(self, tiles: IndexArray) -> FloatArray:
        points, features = self._points[tiles], self._inputs.features
        assert features.tokens is not None
        to_grid = get_resize_indices(features.token_grid_size, self._inputs.images.size)
        token_indices = to_grid[points.rows] * features.token_grid_size + to_grid[points.columns]
        tokens = features.tokens.take(points.tiles, token_indices[:, None])
        return tokens[:, None].astype(np.float32)

    def embeddings(self, model: Model | None = None) -> FloatArray:
        return self._predict_points(model)[1].numpy()

    def gradients(self) -> FloatArray:
        return self.uncertainty().residual[:, :, None] * self.embeddings()[:, None]

    def uncertainty(self) -> Uncertainty:
        return self._uncertainty

    def probabilities(self, model: Model | None = None) -> Iterator[tuple[IndexArray, FloatArray]]:
        rows, logits = self._unlabelled_rows.copy(), self._predict_points(model)[0]
        yield rows, logits[rows.tolist()].softmax(1).numpy()[..., None, None]

    def sample_probabilities(self) -> Iterator[tuple[IndexArray, FloatArray]]:
        rows = self._unlabelled_rows.copy()
        yield rows, self.map_batches(self._sample_probabilities)[rows, ..., None, None]

    def map_batches(self, function: BatchFunction, model: Model | None = None) -> FloatArray:
        point_tiles, row_groups, value_groups = self._points.tiles, [], []
        all_tiles = np.unique(point_tiles[self._unlabelled_rows])
        for tiles, maps in _apply_to_batches(function, self._get_model(model), all_tiles):
            if maps.ndim < 3 or maps.shape[-2] != maps.shape[-1]:
                raise StrategyError(
                    "for points, the function of map_batches() must return square maps of shape "
                    f"(tiles, ..., rows, columns), but it returned shape {maps.shape}"
                )
            rows = np.flatnonzero(np.isin(point_tiles, tiles) & ~self._is_labelled)
            points, indices = self._points[rows], np.searchsorted(tiles, point_tiles[rows])
            to_grid = get_resize_indices(maps.shape[-1], self._inputs.images.size)
            row_groups.append(rows)
            value_groups.append(maps[indices, ..., to_grid[points.rows], to_grid[points.columns]])
        values = np.zeros((len(point_tiles), *value_groups[0].shape[1:]), np.float32)
        values[np.concatenate(row_groups)] = np.concatenate(value_groups)
        return values

    def detector_logits(self, temperature: float) -> FloatArray:
        raise StrategyError("pool.evidence.detector_logits() needs an open set")

    @cached_property
    def _point_features(self) -> FloatArray:
        return self._inputs.compute_point_features(self._points)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        arrays = asdict(compute_point_uncertainty(self._logits_and_embeddings[0]))
        for values in arrays.values():
            values[self._is_labelled] = 0
        return Uncertainty(**arrays)

    @cached_property
    def _logits_and_embeddings(self) -> tuple[Tensor, Tensor]:
        return self._predict_points(self._lazy_model.model)

    def _predict_points(self, model: Model | None) -> tuple[Tensor, Tensor]:
        if model is None:
            return self._logits_and_embeddings
        logits, embeddings = model.eval().predict_points(self._points, self._inputs.images.size)
        return check_finite_logits(logits), embeddings


@torch.no_grad()
def _apply_to_batches(
    function: BatchFunction, model: Model, tiles: IndexArray
) -> Iterator[tuple[IndexArray, FloatArray]]:
    """Yield each batch's tile indices and the float32 result of `function(model, batch)`."""
    for batch_tiles, batch in model.load_batches(tiles, "Predicting"):
        values = torch.as_tensor(function(model, batch)).detach().float().cpu().numpy()
        if values.shape[:1] != batch_tiles.shape:
            raise StrategyError(
                f"the function of map_batches() must return one row for each of a batch's "
                f"{len(batch_tiles)} tiles, but it returned shape {values.shape}"
            )
        yield batch_tiles, values


def _predict_probabilities(model: Model, batch: Any) -> Tensor:
    return check_finite_logits(model(batch).float()).softmax(1)


def _check_learner(learner: object, task: str) -> None:
    if not isinstance(learner, Learner):
        raise StrategyError(f"train_model() needs an instance of Learner, but got {learner!r}")
    name = type(learner).__qualname__
    if "<locals>" in name:  # the cache key cannot cover the variables of a closure
        raise StrategyError(f"train_model(): define {name} at the top level of its module")
    if task not in learner.tasks:
        raise StrategyError(f"train_model(): learner {name} does not support the task {task}")
