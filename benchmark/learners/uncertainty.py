"""Reduces Monte Carlo dropout logits to statistics for each tile, without storing pixel maps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.device import use_torch_threads
from pathal.common.parallel import map_with_prefetch
from pathal.common.types import FloatArray, IndexArray
from pathal.datasets.label_map import BACKGROUND
from pathal.strategies import Uncertainty

_LN2 = math.log(2)
_PADDING_LOGIT = 40  # makes the probability of every other class negligible

type _PaddedBatch = tuple[Any, Tensor]  # the wrapped model's batch, and its valid fractions


def create_dropout_masks(pass_count: int, channel_count: int, rate: float, seed: int) -> Tensor:
    """Return scaled dropout masks of shape (pass, channel). A single pass has no dropout.

    All tiles share these masks, so that sampling noise does not affect their ranking.
    """
    if pass_count == 1:
        return torch.ones(1, channel_count)
    uniform = torch.rand(pass_count, channel_count, generator=torch.Generator().manual_seed(seed))
    return (uniform >= rate) / (1 - rate)


def compute_uncertainty(model: Model, tiles: IndexArray, pass_count: int, seed: int) -> Uncertainty:
    """Return the uncertainty statistics of `tiles`, from `pass_count` dropout passes."""

    @torch.no_grad()
    def score_batch(batch: Any) -> Tensor:
        return compute_pixel_means(model.sample(batch, pass_count, seed))

    thread_count = model.inference_thread_count
    batches = (batch for _, batch in model.load_batches(tiles, "Scoring the pool"))
    with use_torch_threads(max(1, torch.get_num_threads() // thread_count)):
        if thread_count > 1:
            means = list(map_with_prefetch(score_batch, batches, thread_count))
        else:
            means = list(map(score_batch, batches))
    return _to_uncertainty(torch.cat(means).cpu())


def compute_point_uncertainty(logits: Tensor) -> Uncertainty:
    """Return the uncertainty of one pass's `logits` (point, class). BALD is set to exactly zero."""
    uncertainty = _to_uncertainty(compute_pixel_means([logits[:, None, :, None].clone()]))
    zeros = np.zeros_like(uncertainty.bald)
    return replace(uncertainty, bald=zeros, foreground_bald=zeros)


def compute_pixel_means(chunks: Iterable[Tensor]) -> Tensor:
    """Average the fields of `Uncertainty` over all pixels.

    Args:
        chunks: Logits of shape (tile, pass, class, pixel). They are overwritten.

    Returns:
        The concatenated fields, of shape (tile, 4 + 3 * class).
    """
    sums, pixel_count = [], 0
    for chunk in chunks:
        logits = chunk.float().contiguous()
        logits.sub_(logits.amax(2, keepdim=True)).mul_(1 / _LN2)  # exp2 is faster than exp
        odds = logits.exp2()
        inverse_sum = odds.sum(2).reciprocal_()
        # The entropy of one pass is log Σe - Σ e·z / Σe, which needs one exponential per logit.
        weighted_logits = logits.mul_(odds).sum(2)
        negative_entropy = torch.addcmul(inverse_sum.log2(), weighted_logits, inverse_sum).mean(1)
        probabilities = odds.mul_(inverse_sum.div_(chunk.shape[1])[:, :, None]).sum(1)
        entropy = probabilities.clamp(min=1e-30).log2_().mul_(probabilities).sum(1).mul_(-_LN2)
        bald = entropy.add(negative_entropy, alpha=_LN2).clamp_(min=0)
        scores = torch.stack([entropy, bald], 1)
        class_areas = probabilities.sum(2)
        is_argmax = probabilities.sub(probabilities.amax(1, keepdim=True)).sign_().add_(1)
        residual = class_areas - is_argmax.div_(is_argmax.sum(1, keepdim=True)).sum(2)
        foreground = (scores * (1 - probabilities[:, :1])).sum(2)
        class_entropy = probabilities.mul_(entropy[:, None]).sum(2)
        sums.append(torch.cat([scores.sum(2), foreground, class_areas, class_entropy, residual], 1))
        pixel_count += chunk.shape[3]
    return torch.stack(sums).sum(0) / pixel_count


def _to_uncertainty(means: Tensor) -> Uncertainty:
    fields = *means[:, :4].T, *means[:, 4:].chunk(3, 1)
    return Uncertainty(*(values.contiguous().numpy() for values in fields))


class PaddingAsBackground(Model):
    """Wraps a model so that it predicts background, with certainty, in the padding of edge tiles.

    No model is trained on padding, so its uncertainty there would favor narrow edge tiles.

    Args:
        model: The wrapped model.
        valid_fractions: The unpadded fraction of each tile's height and width, of shape (tile, 2).
    """

    def __init__(self, model: Model, valid_fractions: FloatArray) -> None:
        super().__init__()
        self._model, self._valid_fractions = model, valid_fractions
        self.batch_size, self.prefetch_count = model.batch_size, model.prefetch_count
        self.inference_thread_count = model.inference_thread_count

    def load(self, tiles: IndexArray) -> _PaddedBatch:
        return self._model.load(tiles), torch.from_numpy(self._valid_fractions[tiles])

    def forward(self, batch: _PaddedBatch) -> Tensor:
        model_batch, valid_fractions = batch
        return _fill_grid_padding(self._model(model_batch), valid_fractions)

    def embed(self, batch: _PaddedBatch) -> Tensor:
        return self._model.embed(batch[0])

    def last_layer(self, batch: _PaddedBatch) -> tuple[Tensor, Tensor]:
        model_batch, valid_fractions = batch
        logits, features = self._model.last_layer(model_batch)
        return _fill_grid_padding(logits, valid_fractions), features

    def sample(self, batch: _PaddedBatch, passes: int, seed: int) -> Iterator[Tensor]:
        model_batch, valid_fractions = batch
        if (valid_fractions == 1).all():
            yield from self._model.sample(model_batch, passes, seed)
            return
        chunks = list(self._model.sample(model_batch, passes, seed))
        sizes = [chunk.shape[-1] for chunk in chunks]  # their sum determines the grid size
        is_padding = _get_padding_mask(valid_fractions, sum(sizes))[:, None, None]
        yield from map(_fill_background, chunks, is_padding.split(sizes, -1), strict=True)


def _fill_grid_padding(logits: Tensor, valid_fractions: Tensor) -> Tensor:
    """Set the padding of `logits` (tile, class, row, column) to the background's logits."""
    if (valid_fractions == 1).all():
        return logits
    flat_logits = logits.flatten(2)
    is_padding = _get_padding_mask(valid_fractions, flat_logits.shape[-1])[:, None]
    return _fill_background(flat_logits, is_padding).reshape(logits.shape)


def _get_padding_mask(valid_fractions: Tensor, pixel_count: int) -> Tensor:
    """Return whether each pixel center of a row-major square grid is padding: (tile, pixel)."""
    grid_size, pixels = math.isqrt(pixel_count), torch.arange(pixel_count)
    centers = (torch.stack([pixels // grid_size, pixels % grid_size]) + 0.5) / grid_size
    return (centers > valid_fractions[..., None]).any(1)


def _fill_background(logits: Tensor, is_padding: Tensor) -> Tensor:
    """Set `logits` (..., class, pixel) to the background's logits where `is_padding` is true."""
    background_logits = logits.new_zeros(logits.shape[-2], 1)
    background_logits[BACKGROUND] = _PADDING_LOGIT
    return torch.where(is_padding.to(logits.device), background_logits, logits)
