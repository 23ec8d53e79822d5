"""PCA of encoder features, and whitening of color features."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from pathal.common.errors import StudyError

# The keys are "context.mean" and "context.axes", and for segmentation also "tokens.mean" and
# "tokens.axes". A mean has shape (channel,), and axes have shape (channel, component).
PcaProjection = Mapping[str, Tensor]

_MIN_FEATURE_STD = 1e-3
_MIN_RELATIVE_VARIANCE = 1e-10  # as a fraction of the first component's variance
_WHITENING_STRENGTH = 0.75  # 0 only standardizes, and 1 whitens fully
_MIN_COLOR_STD = 1.0  # one quantization step of the uint8 color features
_COLOR_VARIANCE_EPSILON = 1e-3


def fit_pca(
    name: str, samples: Tensor, component_count: int, standardize: bool
) -> dict[str, Tensor]:
    """Fit a PCA whose components have a mean variance of 1.

    It is computed in float64, because `eigh` fails in float32 on nearly constant features.

    Args:
        name: The prefix of the returned keys.
        samples: Features of shape (sample, channel).
        component_count: The maximum number of components.
        standardize: Whether each channel is first scaled to unit variance.

    Returns:
        The `{name}.mean` and `{name}.axes` entries of a `PcaProjection`.
    """
    centered = samples.to(torch.float64, copy=True)
    mean = centered.mean(0)
    scale = torch.ones_like(mean)
    if standardize:
        scale = centered.std(0, correction=0).clamp(min=_MIN_FEATURE_STD)
    centered.sub_(mean).div_(scale)
    if len(centered) < centered.shape[1]:  # decompose the smaller of the two Gram matrices
        vectors = _compute_top_eigenvectors(centered @ centered.T, component_count)
        axes = functional.normalize(centered.T @ vectors, dim=0)
    else:
        axes = _compute_top_eigenvectors(centered.T @ centered, component_count)
    std = (centered @ axes).square().mean().sqrt().clamp(min=1e-6)
    axes = axes / std / scale[:, None]
    return {f"{name}.mean": mean.float(), f"{name}.axes": axes.float().contiguous()}


def apply_pca(name: str, features: Tensor, projection: PcaProjection) -> Tensor:
    """Project `features` (..., channel) onto the components `name` of `projection`.

    It is computed in float64, so that the rounded result does not depend on the batch size.
    """
    mean, axes = projection.get(f"{name}.mean"), projection.get(f"{name}.axes")
    if mean is None or axes is None or len(mean) != features.shape[-1]:
        raise StudyError(
            "the saved reduction was fitted to another encoder's features; "
            "restore the [encoder] settings that it was fitted with"
        )
    if features.is_mps:  # which has no float64
        features = features.cpu()
    mean, axes = (tensor.to(features.device, torch.float64) for tensor in (mean, axes))
    return (features.double() - mean) @ axes


def fit_whitening(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return `mean` and `axes` such that `(samples - mean) @ axes` has a mean variance of 1.

    The whitening is partial. Full whitening would amplify the weakest principal components to the
    variance of the strongest, which overfits with few labels.
    """
    mean, std = samples.mean(0), samples.std(0).clamp(min=_MIN_COLOR_STD)
    standardized = (samples - mean) / std
    variances, components = torch.linalg.eigh(standardized.T @ standardized / len(samples))
    variances = variances.clamp(min=0) + _COLOR_VARIANCE_EPSILON
    gains = variances ** (-_WHITENING_STRENGTH / 2)
    gains /= (variances * gains**2).mean().sqrt()
    axes = components * gains @ components.T  # ZCA, which is invariant to the eigenvectors' signs
    return mean, axes / std[:, None]


def _compute_top_eigenvectors(gram: Tensor, count: int) -> Tensor:
    """Return the top `count` eigenvectors of `gram` as columns, zeroing negligible ones."""
    variances, vectors = (tensor.flip(-1)[..., :count] for tensor in torch.linalg.eigh(gram))
    top_vectors: Tensor = vectors * (variances > _MIN_RELATIVE_VARIANCE * variances[0])
    return top_vectors
