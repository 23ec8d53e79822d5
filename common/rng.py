"""Independent random number generators, each identified by (seed, purpose, round)."""

import zlib

import numpy as np


def create_rng(seed: int, purpose: str, round: int = 0) -> np.random.Generator:
    """Create the generator of (`seed`, `purpose`, `round`); renaming a purpose changes results."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), round])


def derive_seed(seed: int, purpose: str, round: int = 0) -> int:
    """Derive a 31-bit integer seed from (`seed`, `purpose`, `round`) for another library."""
    return int(create_rng(seed, purpose, round).integers(2**31))
