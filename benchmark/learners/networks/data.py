"""Plans the training batches of a network, and assembles and augments them on its device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.config import Runtime
from pathal.benchmark.learners.labels import Labels
from pathal.benchmark.learners.sources import ImageSource, copy_to_device
from pathal.common.parallel import map_with_prefetch
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.wsi.image_ops import resize_image

_MAX_GAIN_JITTER, _MAX_CONTRAST_JITTER, _MAX_SATURATION_JITTER = 0.08, 0.15, 0.2
# The pixels of the tiles that are on the device at once. Each takes 4 bytes with its label.
_MAX_RESIDENT_PIXELS = {"cpu": 64 * 512**2, "gpu": 1024 * 512**2}


@dataclass(frozen=True)
class TrainingStep:
    """The sampled batch indices, transforms and seed of one step, precomputed for resuming."""

    number: int  # starts at 1
    indices: IndexArray  # into the labelled tiles
    transform_ids: IndexArray  # a right-angle rotation, 0 to 3, plus 4 for a preceding flip
    seed: int  # for the color augmentation and dropout


def plan_steps(
    rng: np.random.Generator, tile_count: int, step_count: int, batch_size: int
) -> list[TrainingStep]:
    """Split shuffled epochs of `tile_count` tiles into `step_count` steps with augmentations."""
    sample_count = step_count * batch_size
    epochs = [rng.permutation(tile_count) for _ in range(math.ceil(sample_count / tile_count))]
    indices = np.concatenate(epochs)[:sample_count].reshape(step_count, batch_size)
    transform_ids = rng.integers(8, size=indices.shape)
    seeds = rng.integers(2**32, size=step_count).tolist()
    return [TrainingStep(i + 1, indices[i], transform_ids[i], seeds[i]) for i in range(step_count)]


def generate_batches(
    steps: Sequence[TrainingStep], images: ImageSource, labels: Labels, size: int, runtime: Runtime
) -> Iterator[tuple[TrainingStep, Tensor, Tensor]]:
    """Yield each step with its flipped and rotated uint8 images (tile, 3, size, size) and masks.

    The tiles are decoded and copied to `runtime.device` once. If they exceed _MAX_RESIDENT_PIXELS,
    that happens once for each chunk of steps, and the next chunk is decoded in the background.
    """

    def read_tile(index: int) -> tuple[UInt8Array, UInt8Array]:
        return resize_image(images[labels.tiles[index]], size, size), labels.mask(index, size)

    def read_chunk(chunk: list[TrainingStep]) -> tuple[IndexArray, list[Tensor]]:
        indices = np.unique([step.indices for step in chunk])
        tiles = map_with_prefetch(read_tile, indices.tolist(), runtime.threads or 1)
        return indices, [torch.from_numpy(np.stack(x)) for x in zip(*tiles, strict=True)]

    chunks = _split_steps(steps, _MAX_RESIDENT_PIXELS[runtime.device_kind] // size**2)
    contents = map_with_prefetch(read_chunk, chunks, 1)
    for chunk, (indices, tensors) in zip(chunks, contents, strict=True):
        tensors = [tensor.to(runtime.device) for tensor in tensors]
        plan = [(np.searchsorted(indices, step.indices), step.transform_ids) for step in chunk]
        device_plan = torch.from_numpy(np.array(plan)).to(runtime.device)
        for step, (rows, transform_ids) in zip(chunk, device_plan, strict=True):
            pixels, masks = (_gather_transformed_images(x, rows, transform_ids) for x in tensors)
            yield step, pixels.permute(0, 3, 1, 2), masks


def _split_steps(steps: Sequence[TrainingStep], max_tile_count: int) -> list[list[TrainingStep]]:
    """Split `steps` into chunks that use at most `max_tile_count` tiles, or have a single step."""
    chunks: list[list[TrainingStep]] = []
    chunk_indices: set[int] = set()
    for step in steps:
        chunk_indices.update(step.indices.tolist())
        if not chunks or len(chunk_indices) > max_tile_count:
            chunks.append([])
            chunk_indices = set(step.indices.tolist())
        chunks[-1].append(step)
    return chunks


def _gather_transformed_images(images: Tensor, rows: Tensor, transform_ids: Tensor) -> Tensor:
    """Return `images[rows]`, of shape (N, size, size, ...), each with its dihedral transform."""
    pixel_indices = _create_dihedral_indices(images.shape[1], images.device)[transform_ids]
    return images.flatten(1, 2)[rows[:, None, None], pixel_indices]


@lru_cache(maxsize=2)
def _create_dihedral_indices(size: int, device: torch.device) -> Tensor:
    """Return each output pixel's flat source index, of shape (transform_id, size, size)."""
    grid = torch.arange(size**2, device=device).view(size, size)
    return torch.stack([x.rot90(count) for x in (grid, grid.flip(0)) for count in range(4)])


def apply_color_jitter(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomly scale the channel gains, contrast and saturation of each image in [0, 255]."""

    def sample_factors(max_jitter: float, channel_count: int = 1) -> Tensor:
        factors = rng.uniform(1 - max_jitter, 1 + max_jitter, (len(images), channel_count, 1, 1))
        return copy_to_device(torch.from_numpy(factors).float(), images.device.type)

    images = images * sample_factors(_MAX_GAIN_JITTER, 3)
    mean = images.mean((1, 2, 3), keepdim=True)
    images = torch.lerp(mean, images, sample_factors(_MAX_CONTRAST_JITTER))
    gray = images.mean(1, keepdim=True)
    return torch.lerp(gray, images, sample_factors(_MAX_SATURATION_JITTER)).clamp_(0, 255)
