"""The stain and scanner augmentation, which the probe and the networks share."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathal.benchmark.learners.sources import copy_to_device

# The RGB optical densities of hematoxylin and eosin (Ruifrok and Johnston, 2001).
_HEMATOXYLIN, _EOSIN = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11)
_STAIN_VECTORS = np.array([_HEMATOXYLIN, _EOSIN, np.cross(_HEMATOXYLIN, _EOSIN)]).T
# The largest natural logarithm of a factor of the optical density.
_MAX_LOG_DENSITY, _MAX_LOG_STAIN, _MAX_LOG_CHANNEL = 0.45, 0.25, 0.15
_GAIN_RANGE, _SATURATION_RANGE = (0.94, 1.03), (0.75, 1.25)


def apply_stain_augmentation(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a random stain and scanner color augmentation to each of `images`.

    The optical density is scaled as a whole, for each stain and for each channel. The channel
    gains and the saturation are then scaled.

    Args:
        images: RGB values in [0, 255], of shape (N, 3, height, width), on any device.
        rng: The source of all random parameters, so that they do not depend on the device.

    Returns:
        float32 values in [0, 255], with the shape, the device and the memory format of `images`.
    """
    count = len(images)

    def sample_factors(max_log: float, *shape: int) -> NDArray[np.float64]:
        return np.exp(rng.uniform(-max_log, max_log, (count, *shape)))

    density_matrices = (
        sample_factors(_MAX_LOG_DENSITY, 1, 1)
        * sample_factors(_MAX_LOG_CHANNEL, 3, 1)
        * (_STAIN_VECTORS * sample_factors(_MAX_LOG_STAIN, 1, 3) @ np.linalg.inv(_STAIN_VECTORS))
    )
    saturations = rng.uniform(*_SATURATION_RANGE, (count, 1, 1))
    gains = rng.uniform(*_GAIN_RANGE, (count, 1, 3))
    scanner_matrices = (saturations * np.eye(3) + (1 - saturations) / 3) * gains

    log_transmittance = images.float().clamp(min=1).div_(255).log_()
    transmittance = _mix_channels(log_transmittance, density_matrices).exp_()
    return _mix_channels(transmittance, scanner_matrices * 255).clamp_(0, 255)


def _mix_channels(images: Tensor, matrices: NDArray[np.float64]) -> Tensor:
    """Multiply the pixels of each of `images` by its 3 x 3 matrix in `matrices`.

    Unlike `matmul`, this computation is not affected by autocast.
    """
    weights = copy_to_device(torch.from_numpy(matrices).float(), images.device.type)
    mixed = torch.zeros_like(images)
    for channel, column in zip(images.split(1, 1), weights.unbind(2), strict=True):
        mixed.addcmul_(channel, column[..., None, None])
    return mixed
