"""Samples the probe's training pixels and dropout masks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.labels import PixelLabels, Points, get_resize_indices
from pathal.common.types import FloatArray, IndexArray

_POINT_AREA = 32**2  # the number of mask pixels that one point label is weighted as
_BALANCE_EXPONENT = 0.5  # a class's sampling fraction is proportional to its area to this power
_MIN_CLASS_FRACTION = 0.1  # relative to a uniform distribution over the classes
_GRID_ELEMENTS_PER_CHUNK = 1 << 21


def sample_dropout_masks(
    step_count: int, batch_size: int, channel_count: int, rate: float, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Return a dropout mask of shape (batch_size, channel_count) for each training step.

    The masks are sliding windows of one random array, because sampling a new mask would take as
    long as the step itself.
    """
    keep_mask = rng.random((batch_size + step_count, channel_count), np.float32) >= rate
    masks = torch.from_numpy(keep_mask) / (1 - rate)
    return (masks[step : step + batch_size] for step in range(step_count))


@dataclass(frozen=True)
class PixelSamples:
    """Labelled pixels in random order, with rare classes oversampled."""

    points: Points
    classes: IndexArray
    class_areas: FloatArray  # for each class, the relative area that one sample represents


def sample_pixels(
    labels: PixelLabels, count: int, pixels_per_read: int, grid_size: int, rng: np.random.Generator
) -> PixelSamples:
    """Sample `count` pixels from the masks and the point labels.

    Masks are read at a resolution of `grid_size`, and each read yields `pixels_per_read` pixels.
    """
    mask_areas = labels.mask_counts.sum(0)
    point_areas = np.bincount(labels.point_classes, minlength=labels.class_count) * _POINT_AREA
    areas = mask_areas + point_areas
    fractions = areas**_BALANCE_EXPONENT / (areas**_BALANCE_EXPONENT).sum()
    fractions = np.maximum(fractions, _MIN_CLASS_FRACTION / np.count_nonzero(areas))

    flat_indices, class_ids = [], []
    for class_id in np.flatnonzero(areas).tolist():
        rate = count * fractions[class_id] / areas[class_id]
        points = labels.points[labels.point_classes == class_id].to_flat_indices(labels.tile_size)
        from_points = np.resize(rng.permutation(points), int(np.ceil(rate * point_areas[class_id])))
        read_count = int(np.ceil(rate * mask_areas[class_id] / pixels_per_read))
        from_masks = _sample_masks(labels, class_id, read_count, pixels_per_read, grid_size, rng)
        flat_indices += [from_points, from_masks]
        class_ids.append(np.full(len(from_points) + len(from_masks), class_id))

    classes = np.concatenate(class_ids)
    order = np.resize(rng.permutation(len(classes)), count)
    samples = Points.from_flat_indices(np.concatenate(flat_indices)[order], labels.tile_size)
    return PixelSamples(samples, classes[order], areas / fractions)


def _sample_masks(
    labels: PixelLabels,
    class_id: int,
    read_count: int,
    pixels_per_read: int,
    grid_size: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Return flat indices of `class_id` pixels, sampling tiles in proportion to class area."""
    cumulative_areas = labels.mask_counts[:, class_id].cumsum()
    offsets = (np.arange(read_count) + rng.random()) * cumulative_areas[-1] / max(read_count, 1)
    all_indices, reads_per_tile = np.unique(
        np.searchsorted(cumulative_areas, offsets, "right"), return_counts=True
    )
    to_pixel = get_resize_indices(labels.tile_size, grid_size)
    samples, chunk_size = [np.zeros(0, np.intp)], max(1, _GRID_ELEMENTS_PER_CHUNK // grid_size**2)
    for start in range(0, len(all_indices), chunk_size):
        indices = all_indices[start : start + chunk_size]
        counts = reads_per_tile[start : start + chunk_size] * pixels_per_read
        elements = np.flatnonzero(labels.read_grids(indices, grid_size) == class_id)
        bounds = np.searchsorted(elements, np.arange(len(indices) + 1) * grid_size**2)
        on_grid = np.diff(bounds) > 0
        grids = np.flatnonzero(on_grid).repeat(counts[on_grid])
        sampled_elements = elements[rng.integers(bounds[grids], bounds[grids + 1])]
        rows, columns = np.divmod(sampled_elements, grid_size)
        points = Points(labels.tiles[indices[grids]], to_pixel[rows % grid_size], to_pixel[columns])
        samples.append(points.to_flat_indices(labels.tile_size))
        # A region that is too thin to cover a grid point is sampled at full resolution.
        for index, count in zip(indices[~on_grid].tolist(), counts[~on_grid].tolist(), strict=True):
            pixels = np.flatnonzero(labels.mask(index) == class_id)
            samples.append(labels.tiles[index] * labels.tile_size**2 + rng.choice(pixels, count))
    return np.concatenate(samples)
