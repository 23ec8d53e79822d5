"""The probe's model for patch classification."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pathal.benchmark.learners.contract import Inputs, Model, ModelInputs, TrainingSet
from pathal.benchmark.learners.losses import compute_effective_number_weights
from pathal.benchmark.learners.probe.logistic_regression import fit_logistic_regression
from pathal.benchmark.learners.probe.stain_offsets import assign_offsets, load_recolored_copies
from pathal.benchmark.learners.sources import FeatureSource
from pathal.benchmark.learners.uncertainty import create_dropout_masks
from pathal.common.types import IndexArray

_DEFAULT_CONTEXT_DIMS = 128
_CONTEXT_SCALE = 0.25
_L2_FOR_ONE_LABEL = 3.0


class PatchHead(Model):
    """Logistic regression on the first `context_dims` components of a patch's context."""

    batch_size = 8192

    def __init__(
        self,
        inputs: ModelInputs,
        class_count: int,
        context_dims: int | None,
        dropout: float,
        stain_copy_count: int,
    ) -> None:
        super().__init__()
        self._inputs, self._dropout, self._stain_copy_count = inputs, dropout, stain_copy_count
        available_dims = inputs.features.get_component_count("context")
        self._dims = min(context_dims or _DEFAULT_CONTEXT_DIMS, available_dims)
        self.weight = nn.Parameter(torch.zeros(class_count, self._dims))
        self.bias = nn.Parameter(torch.zeros(class_count))

    def load(self, tiles: IndexArray) -> Tensor:
        return self._load_context(self._inputs.features, tiles)

    def forward(self, batch: Tensor) -> Tensor:
        return self._compute_logits(batch)[..., None, None]

    def embed(self, batch: Tensor) -> Tensor:
        return batch

    def sample(self, batch: Tensor, passes: int, seed: int) -> Iterator[Tensor]:
        masks = create_dropout_masks(passes, self._dims, self._dropout, seed)
        yield self._compute_logits(batch[:, None] * masks)[..., None]

    @torch.no_grad()
    def fit_weights(self, training: TrainingSet, max_iterations: int, weight_decay: float) -> None:
        """Fit the weights to `training` by L-BFGS on the class-weighted cross-entropy.

        It starts from the current weights, and runs at most `max_iterations` iterations.
        """
        context, targets = self._load_examples(training)
        fit = fit_logistic_regression(
            context.numpy(),
            (targets * compute_effective_number_weights(training.labels.counts)).numpy(),
            torch.column_stack([self.weight, self.bias]).numpy(),
            weight_decay * _L2_FOR_ONE_LABEL / len(training.labels),
            training.temperature,
            max_iterations,
        )
        self.weight.copy_(torch.from_numpy(fit.coefficients[:, :-1]))
        self.bias.copy_(torch.from_numpy(fit.coefficients[:, -1]))
        for iteration, loss in enumerate(fit.losses, 1):
            training.log_loss(iteration, torch.tensor(loss))

    def _load_examples(self, training: TrainingSet) -> tuple[Tensor, Tensor]:
        """Return the context features and one-hot targets of `training`, with augmented copies."""
        labels = training.labels
        context, targets = self.load(labels.tiles), torch.from_numpy(labels.counts).float()
        if not self._stain_copy_count:
            return context, targets
        assert isinstance(self._inputs, Inputs)
        tiles, copies = load_recolored_copies(self._inputs, labels.tiles, self._stain_copy_count)
        has_copy = np.isin(labels.tiles, tiles)
        recolored = self._load_context(copies, np.searchsorted(tiles, labels.tiles[has_copy]))
        classes = labels.counts.argmax(1)
        offsets = recolored - context[torch.from_numpy(has_copy)]
        offsets = assign_offsets(offsets, has_copy, classes, training.rng)
        return torch.cat([context, context + offsets]), targets.repeat(2, 1)

    def _load_context(self, features: FeatureSource, tiles: IndexArray) -> Tensor:
        return features.load("context", tiles)[:, : self._dims].float() * _CONTEXT_SCALE

    def _compute_logits(self, context: Tensor) -> Tensor:
        return nn.functional.linear(context, self.weight, self.bias)
