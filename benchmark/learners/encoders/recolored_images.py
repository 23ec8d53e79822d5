"""Stain-augmented copies of stored tiles, used to train the probe for stain invariance."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from pathal.benchmark.learners.stain import apply_stain_augmentation
from pathal.common.hashing import hash_values
from pathal.common.rng import create_rng
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.tile_store import TileImages

_CACHE_VERSION = 1  # increment it whenever the copy of the same tile changes


@dataclass(frozen=True)
class RecoloredImages(TileImages):
    """A copy of each tile, rotated by 180° and stain-augmented with its content hash as seed."""

    @classmethod
    def from_tiles(cls, images: TileImages, tiles: IndexArray) -> Self:
        """Return the copies of `tiles` of `images`, indexed from 0."""
        originals = images.select_tiles(tiles)
        hashes = [hash_values("recolored", _CACHE_VERSION, key) for key in originals.hashes]
        return cls(**vars(replace(originals, hashes=hashes, fingerprint=hash_values(hashes))))

    def __getitem__(self, tile: int) -> UInt8Array:
        image = torch.tensor(super().__getitem__(tile)).flip(0, 1).permute(2, 0, 1)
        recolored = apply_stain_augmentation(image[None], create_rng(0, self.hashes[tile]))[0]
        return recolored.round().byte().permute(1, 2, 0).contiguous().numpy()
