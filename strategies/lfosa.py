"""The LfOSA strategy (Ning et al., 2022) for open-set annotation."""

import numpy as np
from pydantic import Field
from sklearn.mixture import GaussianMixture

from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy


class Lfosa(Strategy):
    """Selects the patches that a (C + 1)-class detector most confidently predicts as targets.

    Attributes:
        temperature: The softmax temperature of the detector's training loss.
    """

    tasks = ("openset",)
    queries = ("patch",)

    temperature: float = Field(0.5, gt=0)

    def rank(self, pool: Pool) -> Ranking:
        logits = pool.unit_sum(pool.evidence.detector_logits(self.temperature))
        predicted_classes, activations = logits.argmax(1), logits.max(1)
        posteriors = np.full(len(logits), -1.0)  # predicted non-targets rank last
        for class_index in range(len(pool.classes)):
            members = np.flatnonzero((predicted_classes == class_index) & ~pool.labelled)
            posteriors[members] = compute_high_component_posterior(activations[members], pool.rng)
        # Among predicted non-targets, the lowest activation is the likeliest target.
        tiebreakers = np.where(posteriors < 0, -activations, activations)[pool.candidates]
        order = pool.candidates[np.lexsort((-tiebreakers, -posteriors[pool.candidates]))]
        return Ranking(order, posteriors, {"activation": activations})


def compute_high_component_posterior(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Fit two Gaussians to `values`, and return the posterior of the one with the higher mean."""
    if len(np.unique(values)) < 2:
        return np.ones(len(values))
    column = values[:, None].astype(np.float64)
    mixture = GaussianMixture(2, random_state=rng.integers(2**31)).fit(column)
    return np.asarray(mixture.predict_proba(column)[:, mixture.means_.argmax()])
