"""An open-set baseline that filters the pool with a linear target classifier."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from sklearn.linear_model import LogisticRegression

from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.openal import rank_shortlist_by_entropy

_L2_PENALTY = 0.01


class Detector(Strategy):
    """Shortlists the likeliest targets by a linear classifier, then selects by entropy.

    Attributes:
        candidates: The size of the shortlist, as a multiple of the budget.
    """

    tasks = ("openset",)
    queries = ("patch",)
    uses_features = True
    search: ClassVar[dict[str, Any]] = {"candidates": (1.0, 5.0)}

    candidates: float = Field(2.0, ge=1)

    def rank(self, pool: Pool) -> Ranking:
        probabilities = pool.unit_sum(predict_target_probabilities(pool))
        multiple = self.candidates if np.ptp(probabilities) else len(probabilities)
        return rank_shortlist_by_entropy(pool, probabilities, multiple, target=probabilities)


def predict_target_probabilities(pool: Pool) -> FloatArray:
    """Return P(target) for each tile, or ones unless both targets and non-targets are labelled.

    The logistic regression is multinomial, because target classes need not resemble each other.
    """
    features, labels = pool.evidence.context(), pool.labels[pool.labelled_tiles]
    is_target = labels.any(1)
    if is_target.all() or not is_target.any():
        return np.ones(len(features))
    classifier = LogisticRegression(alpha=_L2_PENALTY, max_iter=1000)
    classifier.fit(features[pool.labelled_tiles], np.where(is_target, 1 + labels.argmax(1), 0))
    return np.asarray(classifier.predict_proba(features)[:, 1:].sum(1))
