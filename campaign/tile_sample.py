"""Spatially uniform, label-independent sampling of the tiles that a campaign encodes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pathal.common.hashing import hash_values
from pathal.common.types import BoolArray, IndexArray

_SAMPLE_PIXEL_COUNT, _MIN_SAMPLE_SIZE = 256 * 512**2, 128
# Roberts' R2 sequence. Tiles whose keys are close are far apart, so a sample resembles a lattice.
_COLUMN_INCREMENT, _ROW_INCREMENT = 0.7548776662466927, 0.5698402909980532


@dataclass(frozen=True)
class TileSample:
    """A sample that consists of the first `size` tiles of `order`.

    Attributes:
        order: The indices of all eligible tiles, in sampling order.
        size: The requested number of tiles.
        next_cursor: The `cursor` of the next sample.
    """

    order: IndexArray
    size: int
    next_cursor: float

    @property
    def tiles(self) -> IndexArray:
        """The sorted indices of the sampled tiles."""
        return np.sort(self.order[: self.size])


def get_default_sample_size(tile_size: int) -> int:
    """Return the tile count that gives a fixed pixel total at `tile_size`, but at least 128."""
    return max(_MIN_SAMPLE_SIZE, _SAMPLE_PIXEL_COUNT // tile_size**2)


def sample_tiles(
    tiles: pd.DataFrame, is_eligible: BoolArray, size: int, seed: int, cursor: float = 0
) -> TileSample:
    """Return the `size` eligible tiles whose keys follow `cursor`, cyclically.

    A tile's key is uniform in [0, 1), and depends only on `seed`, its slide's name and its origin.
    Slides are therefore sampled in proportion to their tile counts, and no tile is sampled again
    until all have been, even if slides are added.
    """
    indices = np.flatnonzero(is_eligible)
    rows = tiles[["slide", "x", "y", "extent", "aspect"]].iloc[indices]
    offsets = pd.util.hash_array(
        rows.slide.to_numpy(object), hash_key=hash_values("tiles", seed)[:16]
    )
    positions = (rows.x * _COLUMN_INCREMENT + rows.y * rows.aspect * _ROW_INCREMENT) / rows.extent
    keys = (offsets / 2**64 + positions.to_numpy(float)) % 1
    order = np.lexsort((keys, keys < cursor))
    return TileSample(
        indices[order], size, float(keys[order[size]]) if size < len(keys) else cursor
    )
