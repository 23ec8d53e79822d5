"""Assembles the features of single pixels from tokens, color features and the tile's context."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.encoders.color_features import (
    COARSE_CHANNEL_COUNT,
    get_fine_grid_size,
)
from pathal.benchmark.learners.encoders.pca import fit_whitening
from pathal.benchmark.learners.labels import Points, get_resize_indices
from pathal.benchmark.learners.sources import FeatureName, FeatureSource
from pathal.common.types import FloatArray, IndexArray

DEFAULT_CONTEXT_DIMS = 48
_COLOR_SAMPLE_TILE_COUNT, _COLOR_SAMPLES_PER_TILE = 256, 16


class PixelFeatures(NamedTuple):
    """The float32 features of single pixels, each of shape (pixel, channel)."""

    tokens: Tensor
    colors: Tensor  # the coarse channels, then the fine channels
    context: Tensor


class TileFeatures(NamedTuple):
    """The features of whole tiles, in their storage dtypes."""

    tokens: Tensor  # (tile, token, channel)
    coarse_colors: Tensor  # (tile, token, channel)
    fine_colors: Tensor  # (tile, fine grid element, channel)
    context: Tensor  # (tile, channel)

    @property
    def token_grid_size(self) -> int:
        return math.isqrt(self.tokens.shape[1])

    @property
    def fine_grid_size(self) -> int:
        return math.isqrt(self.fine_colors.shape[1])

    def sample_grid(self, size: int) -> PixelFeatures:
        """Return the features at the centers of `size` x `size` evenly spaced tokens per tile."""
        token_axis = get_resize_indices(self.token_grid_size, size)
        fine_axis = get_resize_indices(self.fine_grid_size, self.token_grid_size)[token_axis]
        tokens = torch.from_numpy((token_axis[:, None] * self.token_grid_size + token_axis).ravel())
        elements = torch.from_numpy((fine_axis[:, None] * self.fine_grid_size + fine_axis).ravel())
        coarse_colors = self.coarse_colors.index_select(1, tokens)
        colors = torch.cat([coarse_colors, self.fine_colors.index_select(1, elements)], 2)
        return PixelFeatures(
            self.tokens.index_select(1, tokens).flatten(0, 1).float(),
            colors.flatten(0, 1).float(),
            self.context.float().repeat_interleave(size**2, 0),
        )


def get_interpolation_weights(
    source_size: int, target_size: int
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the linear interpolation from `source_size` to `target_size` samples.

    The arrays hold each target's lower source index, upper source index and upper weight.
    """
    positions = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    positions = positions.clip(0, source_size - 1)
    lower = positions.astype(np.intp)
    return lower, np.minimum(lower + 1, source_size - 1), (positions - lower).astype(np.float32)


class PixelFeatureReader:
    """Reads the segmentation features of whole tiles or single pixels from a `FeatureSource`."""

    def __init__(self, features: FeatureSource, tile_size: int) -> None:
        self._features, self._tile_size = features, tile_size
        self.fine_grid_size = get_fine_grid_size(tile_size)

    def read_tiles(self, tiles: IndexArray) -> TileFeatures:
        """Return the tokens, color features and context of `tiles`."""
        names: list[FeatureName] = ["tokens", "coarse_colors", "fine_colors", "context"]
        return TileFeatures(*(self._features.load(name, tiles) for name in names))

    def read_points(self, points: Points, context_dims: int) -> PixelFeatures:
        """Return the features of the fine grid element that contains each of `points`."""
        to_grid = get_resize_indices(self.fine_grid_size, self._tile_size)
        elements = Points(points.tiles, to_grid[points.rows], to_grid[points.columns])
        columns = (elements.rows * self.fine_grid_size + elements.columns)[:, None]
        fine_colors = self._features.load("fine_colors", points.tiles, columns)[:, 0]
        tiles, tile_indices = np.unique(points.tiles, return_inverse=True)
        context = self._features.load("context", tiles)[:, :context_dims].float()
        return PixelFeatures(
            self._interpolate_feature("tokens", elements),
            torch.cat([self._interpolate_feature("coarse_colors", elements), fine_colors], 1),
            context.index_select(0, torch.from_numpy(tile_indices)),
        )

    def fit_color_whitening(self, pool: IndexArray) -> tuple[Tensor, Tensor]:
        """Return the whitening mean and axes of a fixed sample of `pool` pixels."""
        rng = np.random.default_rng(0)
        tiles = np.sort(rng.choice(pool, _COLOR_SAMPLE_TILE_COUNT)).repeat(_COLOR_SAMPLES_PER_TILE)
        rows, columns = rng.integers(self._tile_size, size=(2, len(tiles)))
        colors = self.read_points(Points(tiles, rows, columns), 0).colors
        non_white = colors[colors[:, COARSE_CHANNEL_COUNT:].any(1)]  # excludes padding
        return fit_whitening(non_white if len(non_white) > 1 else colors)

    def embed_points(self, points: Points, pool: IndexArray) -> FloatArray:
        """Return the L2-normalized token, whitened color and context features of `points`."""
        mean, axes = self.fit_color_whitening(pool)
        tokens, colors, context = self.read_points(points, DEFAULT_CONTEXT_DIMS)
        vectors = torch.cat([tokens, (colors - mean) @ axes, context], 1)
        return torch.nn.functional.normalize(vectors, dim=1).numpy()

    def _interpolate_feature(self, name: FeatureName, elements: Points) -> Tensor:
        """Bilinearly interpolate the token-grid feature `name` at `elements` of the fine grid."""
        grid_size = self._features.token_grid_size
        lower, upper, weights = get_interpolation_weights(grid_size, self.fine_grid_size)
        y_weights = torch.from_numpy(weights[elements.rows])[:, None]
        x_weights = torch.from_numpy(weights[elements.columns])[:, None]

        def load_corner(token_rows: IndexArray, token_columns: IndexArray) -> Tensor:
            tokens = token_rows[elements.rows] * grid_size + token_columns[elements.columns]
            return self._features.load(name, elements.tiles, tokens[:, None])[:, 0].float()

        top = load_corner(lower, lower).lerp_(load_corner(lower, upper), x_weights)
        bottom = load_corner(upper, lower).lerp_(load_corner(upper, upper), x_weights)
        return top.lerp_(bottom, y_weights)
