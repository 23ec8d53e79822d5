"""The probe's model for segmentation: a pixel classifier with one hidden layer.

x = [token, colors, context]
hidden = relu(W₁ · [token, colors] + b₁)
logits = W₂ · [x, hidden] + b₂
"""

from collections.abc import Iterator

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from pathal.benchmark.learners.contract import Inputs, Model, ModelInputs, TrainingSet
from pathal.benchmark.learners.encoders.color_features import (
    COARSE_CHANNEL_COUNT,
    FINE_CHANNEL_COUNT,
)
from pathal.benchmark.learners.encoders.pixel_features import (
    DEFAULT_CONTEXT_DIMS,
    PixelFeatureReader,
    PixelFeatures,
    TileFeatures,
    get_interpolation_weights,
)
from pathal.benchmark.learners.labels import PixelLabels, Points
from pathal.benchmark.learners.probe.sampling import sample_dropout_masks, sample_pixels
from pathal.benchmark.learners.probe.stain_offsets import (
    OFFSET_PROBABILITY,
    assign_offsets,
    load_recolored_copies,
)
from pathal.benchmark.learners.uncertainty import create_dropout_masks
from pathal.common.types import FloatArray, IndexArray

_COLOR_CHANNEL_COUNT = COARSE_CHANNEL_COUNT + FINE_CHANNEL_COUNT
# All weights share one L2 coefficient, so a larger input scale means weaker regularization.
_TOKEN_SCALE, _CONTEXT_SCALE, _HIDDEN_GAIN = 0.5, 0.7, 1.5
_L2_FOR_ONE_LABEL, _MIN_L2 = 100.0, 0.002
_MAX_LABELS_PER_TILE = 40  # a tile's pixels are correlated, so they count as at most this many
_FULL_CONTEXT_AGREEMENT, _PRIOR_PAIR_COUNT = 0.3, 5
_GRID_ELEMENTS_PER_BATCH = 1 << 17
_GRID_ELEMENTS_PER_CHUNK = 1 << 15  # their activations fit in the CPU cache
_SAMPLES_PER_CHUNK = 1 << 16
_MIN_SAMPLE_GRID_SIZE = 8


class PixelNetwork(nn.Module):
    """The pixel classifier's weights and layers, without any reference to tile data."""

    colour_mean: Tensor
    colour_axes: Tensor
    token_scale: Tensor
    context_scale: Tensor
    hidden_gain: Tensor

    def __init__(
        self, token_dims: int, context_dims: int, hidden_dims: int, class_count: int
    ) -> None:
        super().__init__()
        self.token_dims, self.context_dims = token_dims, context_dims
        local_dims = token_dims + _COLOR_CHANNEL_COUNT
        self.hidden_weight = nn.Parameter(torch.randn(hidden_dims, local_dims) / local_dims**0.5)
        self.hidden_bias = nn.Parameter(torch.zeros(hidden_dims))
        self.weight = nn.Parameter(
            torch.zeros(class_count, local_dims + context_dims + hidden_dims)
        )
        self.bias = nn.Parameter(torch.zeros(class_count))
        # The scales are buffers, so that a saved model does not depend on this module's constants.
        self.register_buffer("token_scale", torch.tensor(_TOKEN_SCALE))
        self.register_buffer("context_scale", torch.tensor(_CONTEXT_SCALE))
        self.register_buffer("hidden_gain", torch.tensor(_HIDDEN_GAIN))
        self.register_buffer("colour_mean", torch.zeros(_COLOR_CHANNEL_COUNT))
        self.register_buffer("colour_axes", torch.zeros(_COLOR_CHANNEL_COUNT, _COLOR_CHANNEL_COUNT))

    def normalize_features(self, pixels: PixelFeatures) -> Tensor:
        """Return the scaled and whitened input x of `pixels`, of shape (pixel, channel)."""
        colors = (pixels.colors - self.colour_mean) @ self.colour_axes
        context = pixels.context[:, : self.context_dims] * self.context_scale
        return torch.cat([pixels.tokens * self.token_scale, colors, context], 1)

    def append_hidden_units(self, x: Tensor) -> Tensor:
        """Return the last layer's input [x, hidden], of shape (pixel, channel)."""
        local_features = x[:, : self.hidden_weight.shape[1]]
        weight = self.hidden_weight.T * self.hidden_gain
        return torch.cat([x, torch.addmm(self.hidden_bias, local_features, weight).relu()], 1)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the last layer's logits for `features`, of shape (class, pixel)."""
        return torch.addmm(self.bias[:, None], self.weight, features.T)

    @torch.no_grad()
    def forward(self, tiles: TileFeatures) -> Tensor:
        """Return the logits on the fine grid, upsampled by 2: (tile, class, row, column).

        Interpolation is linear, so it is applied after the first matrix product. That product is
        then computed once for each token instead of once for each element of the fine grid.
        """
        class_count, size = len(self.bias), tiles.fine_grid_size
        token_outputs, fine_weight = self._project_tokens(tiles)
        output_weight = self.weight[:, self.weight.shape[1] - len(self.hidden_bias) :]
        interpolation = _create_interpolation_matrix(tiles.token_grid_size, size)
        logits = torch.empty(len(token_outputs), class_count, 2 * size, 2 * size)
        chunk_size = max(1, _GRID_ELEMENTS_PER_CHUNK // size**2)
        chunks = (tensor.split(chunk_size) for tensor in (token_outputs, tiles.fine_colors, logits))
        for coarse, fine, output in zip(*chunks, strict=True):
            sums = (interpolation @ (coarse @ interpolation.T)).flatten(2)
            sums.baddbmm_(fine_weight.expand(len(fine), -1, -1), fine.float().mT)
            linear, hidden = sums[:, :class_count], sums[:, class_count:].relu_()
            grid_logits = torch.baddbmm(linear, output_weight.expand(len(fine), -1, -1), hidden)
            _upsample_maps(grid_logits.view(-1, size, size), output.flatten(0, 1))
        return logits

    def _project_tokens(self, tiles: TileFeatures) -> tuple[Tensor, Tensor]:
        """Apply the linear terms of all inputs except the fine colors, on the token grid.

        Returns:
            The linear logits followed by the hidden pre-activations, of shape
            (tile, output, row, column), and the fine colors' weights, of shape (output, channel).
        """
        hidden_dims, local_dims = self.hidden_weight.shape
        weight = torch.cat([self.weight[:, :local_dims], self.hidden_weight * self.hidden_gain])
        token_weight = weight[:, : self.token_dims] * self.token_scale
        color_weight = weight[:, self.token_dims :] @ self.colour_axes.T
        context_columns = slice(local_dims, local_dims + self.context_dims)
        context_weight = self.weight[:, context_columns] * self.context_scale

        context_logits = tiles.context[:, : self.context_dims].float() @ context_weight.T
        bias = torch.cat([self.bias, self.hidden_bias]) - color_weight @ self.colour_mean
        outputs = tiles.tokens.float() @ token_weight.T
        outputs += tiles.coarse_colors.float() @ color_weight[:, :COARSE_CHANNEL_COUNT].T
        outputs += (nn.functional.pad(context_logits, (0, hidden_dims)) + bias)[:, None]
        maps = outputs.mT.contiguous().unflatten(2, (tiles.token_grid_size, -1))
        return maps, color_weight[:, COARSE_CHANNEL_COUNT:].contiguous()


def _create_interpolation_matrix(source_size: int, target_size: int) -> Tensor:
    """Return the linear interpolation matrix, of shape (`target_size`, `source_size`).

    Two products with it are twice as fast as `interpolate`.
    """
    lower, upper, weights = get_interpolation_weights(source_size, target_size)
    one_hot = np.eye(source_size, dtype=np.float32)
    return torch.from_numpy(one_hot[lower] + (one_hot[upper] - one_hot[lower]) * weights[:, None])


def _upsample_maps(maps: Tensor, output: Tensor) -> None:
    """Resize `maps` bilinearly into `output`, so that class boundaries can cross grid elements."""
    for source, target in zip(maps.numpy(), output.numpy(), strict=True):
        cv2.resize(source, target.shape, target)  # faster than torch


class PixelHead(Model):
    """Trains and applies a `PixelNetwork` on the features of `inputs`."""

    def __init__(
        self,
        inputs: ModelInputs,
        class_count: int,
        context_dims: int | None,
        hidden_dims: int,
        dropout: float,
        pixels_per_tile: int,
        stain_copy_count: int,
    ) -> None:
        super().__init__()
        self._reader = PixelFeatureReader(inputs.features, inputs.images.size)
        self._inputs, self._dropout, self._pixels_per_tile = inputs, dropout, pixels_per_tile
        self._stain_copy_count = stain_copy_count
        token_dims = inputs.features.get_component_count("tokens")
        available_dims = inputs.features.get_component_count("context")
        context_dims = min(context_dims or DEFAULT_CONTEXT_DIMS, available_dims)
        self.network = PixelNetwork(token_dims, context_dims, hidden_dims, class_count)
        self.batch_size = max(1, _GRID_ELEMENTS_PER_BATCH // self._reader.fine_grid_size**2)

    def load(self, tiles: IndexArray) -> TileFeatures:
        return self._reader.read_tiles(tiles)

    def forward(self, batch: TileFeatures) -> Tensor:
        return self.network.forward(batch)

    def embed(self, batch: TileFeatures) -> Tensor:
        return self._compute_grid_features(batch).mean(1)

    def last_layer(self, batch: TileFeatures) -> tuple[Tensor, Tensor]:
        features = self._compute_grid_features(batch).mT
        logits = self.network.weight @ features + self.network.bias[:, None]
        grid_shape = (_get_sample_grid_size(batch), -1)
        return logits.unflatten(2, grid_shape), features.unflatten(2, grid_shape)

    def sample(self, batch: TileFeatures, passes: int, seed: int) -> Iterator[Tensor]:
        weight, bias = self.network.weight, self.network.bias
        masks = create_dropout_masks(passes, weight.shape[1], self._dropout, seed)
        logits = self._compute_grid_features(batch) @ (masks[:, None] * weight).flatten(0, 1).T
        yield (logits + bias.repeat(passes)).mT.unflatten(1, (passes, -1))

    @torch.no_grad()
    def predict_points(self, points: Points, tile_size: int) -> tuple[Tensor, Tensor]:
        features = self.network.append_hidden_units(self._load_points(points))
        return self.network.compute_logits(features).T, features

    def compute_l2_coefficient(self, training: TrainingSet) -> float:
        """Return the L2 coefficient for the label count of `training`, at a `weight_decay` of 1."""
        label_count = np.minimum(training.labels.counts.sum(1), _MAX_LABELS_PER_TILE).sum()
        return float(_MIN_L2 + _L2_FOR_ONE_LABEL / label_count)

    def generate_losses(
        self, training: TrainingSet, step_count: int, tiles_per_step: int
    ) -> Iterator[Tensor]:
        """Yield the loss of each of `step_count` steps, lazily from the current weights."""
        network, batch_size = self.network, tiles_per_step * self._pixels_per_tile
        whitening = self._reader.fit_color_whitening(self._inputs.pool)
        network.colour_mean, network.colour_axes = whitening
        network.context_scale.fill_(_CONTEXT_SCALE * compute_context_weight(training.labels.counts))
        batches = self._generate_batches(training, step_count, batch_size)
        masks = sample_dropout_masks(
            step_count, batch_size, network.weight.shape[1], self._dropout, training.rng
        )
        for (x, targets, areas), mask in zip(batches, masks, strict=True):
            logits = network.compute_logits(network.append_hidden_units(x) * mask)
            yield compute_pixel_loss(logits / training.temperature, targets, areas)

    def _generate_batches(
        self, training: TrainingSet, step_count: int, batch_size: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each step's inputs (pixel, channel), targets (class, pixel) and areas (pixel,)."""
        labels, steps_per_chunk = training.labels, max(1, _SAMPLES_PER_CHUNK // batch_size)
        assert isinstance(labels, PixelLabels)
        tile_size, grid_size = labels.tile_size, self._reader.fine_grid_size
        for start in range(0, step_count, steps_per_chunk):
            count = min(steps_per_chunk, step_count - start) * batch_size
            samples = sample_pixels(labels, count, self._pixels_per_tile, grid_size, training.rng)
            # Each distinct pixel is read once, in file order.
            pixels, rows = np.unique(samples.points.to_flat_indices(tile_size), return_inverse=True)
            points = Points.from_flat_indices(pixels, tile_size)
            x = self._load_points(points)
            if self._stain_copy_count:
                classes = np.empty(len(pixels), np.intp)
                classes[rows] = samples.classes
                x = torch.cat([x, x + self._compute_stain_offsets(training, points, classes, x)])
                rows += len(pixels) * (training.rng.random(count) < OFFSET_PROBABILITY)
            one_hot = torch.eye(labels.class_count)[:, samples.classes]
            sample_areas = torch.from_numpy(samples.class_areas[samples.classes]).float()
            tensors = torch.from_numpy(rows), one_hot, sample_areas
            splits = (tensor.split(batch_size, -1) for tensor in tensors)
            for batch_rows, targets, areas in zip(*splits, strict=True):
                yield x.index_select(0, batch_rows), targets, areas

    def _compute_stain_offsets(
        self, training: TrainingSet, points: Points, classes: IndexArray, x: Tensor
    ) -> Tensor:
        """Return a stain augmentation offset for each row of `x`, the inputs at `points`."""
        inputs, size = self._inputs, self._inputs.images.size
        assert isinstance(inputs, Inputs)
        tiles, copies = load_recolored_copies(inputs, training.labels.tiles, self._stain_copy_count)
        has_copy = np.isin(points.tiles, tiles)
        copied = points[has_copy]
        rotated = Points(
            np.searchsorted(tiles, copied.tiles), size - 1 - copied.rows, size - 1 - copied.columns
        )
        features = PixelFeatureReader(copies, size).read_points(rotated, self.network.context_dims)
        offsets = self.network.normalize_features(features) - x[torch.from_numpy(has_copy)]
        return assign_offsets(offsets, has_copy, classes, training.rng)

    def _load_points(self, points: Points) -> Tensor:
        features = self._reader.read_points(points, self.network.context_dims)
        return self.network.normalize_features(features)

    def _compute_grid_features(self, batch: TileFeatures) -> Tensor:
        """Return the last layer's input on the sample grid, of shape (tile, pixel, channel)."""
        x = self.network.normalize_features(batch.sample_grid(_get_sample_grid_size(batch)))
        features = self.network.append_hidden_units(x)
        return features.view(len(batch.context), -1, features.shape[1])


def _get_sample_grid_size(batch: TileFeatures) -> int:
    """Return the edge length of the token subgrid of `batch` for uncertainty and embeddings."""
    return min(batch.token_grid_size, max(batch.token_grid_size // 2, _MIN_SAMPLE_GRID_SIZE))


def compute_context_weight(counts: FloatArray) -> float:
    """Return the context features' weight in [0, 1] for labelled pixel `counts` (tile, class).

    A tile's context can only predict a class that fills whole tiles. For others, such as nuclei, it
    overfits and fails on other cohorts. The factor is proportional to the agreement of the labels
    within a tile, over all classes or over the foreground classes, whichever is higher.
    """
    kappas = [_compute_tile_agreement(counts), _compute_tile_agreement(counts[:, 1:])]
    kappa = max((kappa for kappa in kappas if kappa is not None), default=1)
    return float(np.clip(kappa / _FULL_CONTEXT_AGREEMENT, 0, 1))


def _compute_tile_agreement(counts: FloatArray) -> float | None:
    """Return Fleiss' kappa of `counts` (tile, class), or None if fewer than two classes occur.

    The tiles are the subjects.

    It is shrunk towards 1, which matters if few tiles have more than one label.
    """
    if np.count_nonzero(counts.sum(0)) < 2:
        return None
    counts = counts[counts.sum(1) > 0].astype(float)
    totals = counts.sum(1)
    label_counts = np.minimum(totals, _MAX_LABELS_PER_TILE)
    pair_counts = label_counts * (label_counts - 1) / 2
    agreements = (counts * (counts - 1)).sum(1) / np.maximum(totals * (totals - 1), 1)
    prior_weights = _PRIOR_PAIR_COUNT * label_counts / label_counts.sum()
    weights = pair_counts + prior_weights
    observed = (pair_counts @ agreements + _PRIOR_PAIR_COUNT) / weights.sum()
    expected = np.square(np.average(counts / totals[:, None], 0, weights)).sum()
    return float((observed - expected) / (1 - expected))


def compute_pixel_loss(logits: Tensor, targets: Tensor, areas: Tensor) -> Tensor:
    """Return cross-entropy plus soft Dice loss, for logits and one-hot targets (class, pixel).

    Cross-entropy weights all samples equally, which favors the oversampled rare classes. Dice
    weights them by `areas` and averages over the foreground classes, like the evaluation metric.
    """
    log_probabilities = logits.log_softmax(0)
    probabilities, weighted_targets = log_probabilities.exp(), targets * areas
    target_areas = weighted_targets.sum(1)
    intersections = (probabilities * weighted_targets).sum(1)
    dice = 2 * intersections / (probabilities @ areas + target_areas + 1e-6)
    present_count = max(1, int(target_areas[1:].count_nonzero()))
    return -(log_probabilities * targets).sum() / len(areas) + 1 - dice[1:].sum() / present_count
