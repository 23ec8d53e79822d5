"""EAOA: energy-based active open-set annotation (Zong and Huang, 2025)."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.neighbors import NearestNeighbors

from pathal.common.types import FloatArray, IndexArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.lfosa import compute_high_component_posterior

_TARGET_MARGIN, _NON_TARGET_MARGIN = -25, -7
_ENERGY_LOSS_WEIGHT = 0.01
_WEIGHT_DECAY = 5e-4
_PRECISION_TOLERANCE = 0.05


class Eaoa(Strategy):
    """Shortlists patches of low epistemic energy, then selects by high aleatoric energy.

    Attributes:
        candidates: The initial k: the size of the shortlist, as a multiple of the budget.
        neighbors: The number of unlabelled patches that each labelled patch votes for.
        precision: The fraction of targets among the selections that k is adjusted towards.
    """

    tasks = ("openset",)
    queries = ("patch",)
    search: ClassVar[dict[str, Any]] = {"precision": (0.4, 0.95), "candidates": (1, 10)}

    candidates: int = Field(5, ge=1)
    neighbors: int = Field(250, ge=1)
    precision: float = Field(0.6, ge=0, le=1)

    def rank(self, pool: Pool) -> Ranking:
        purity, information = np.zeros((2, len(pool.costs)))
        purity[pool.candidates] = self._compute_purity(pool)
        tile_logits = pool.evidence.map_batches(lambda model, batch: model(batch).flatten(1))
        logits = pool.unit_sum(tile_logits)
        energies = compute_aleatoric_energy(logits[pool.candidates])
        information[pool.candidates] = _compute_scaled_posterior(energies, pool.rng)

        by_purity, k = Ranking.by_score(pool, purity).order, self._update_multiple(pool)
        class_budget = math.ceil(pool.budget / len(pool.classes))
        is_selected = np.zeros(len(pool.costs), bool)
        for class_index in range(len(pool.classes)):
            shortlist = by_purity[logits[by_purity].argmax(1) == class_index][: k * class_budget]
            ranks = np.argsort(-information[shortlist], kind="stable")
            is_selected[shortlist[ranks[:class_budget]]] = True
        # Purity also decides where the classes' selections exceed or fall short of the budget.
        order = by_purity[np.argsort(~is_selected[by_purity], kind="stable")]
        return Ranking(order, information, {"purity": purity, "information": information})

    def _compute_purity(self, pool: Pool) -> FloatArray:
        """Return the product of each candidate's two posteriors of low epistemic energy."""
        evidence, class_count = pool.evidence, len(pool.classes) + 1
        labels = pool.unit_sum(pool.labels)[pool.labelled]
        classes = np.where(labels.any(1), labels.argmax(1), class_count - 1)
        logits = pool.unit_sum(evidence.detector_logits(1))
        logits = np.column_stack([logits, np.ones(len(logits))])
        logits = logits[pool.candidates] @ fit_energy_layer(logits[pool.labelled], classes)
        vectors = pool.unit_sum(evidence.embeddings(evidence.train_model(non_target_class=True)))
        votes = count_reverse_neighbors(
            vectors[pool.labelled], classes, class_count, vectors[pool.candidates], self.neighbors
        )
        posteriors = [
            _compute_scaled_posterior(-compute_epistemic_energy(values), pool.rng)
            for values in (logits, votes)
        ]
        return np.asarray(np.prod(posteriors, 0))

    def _update_multiple(self, pool: Pool) -> int:
        """Return the shortlist multiple k, adjusted by the previous selection's precision.

        The new k is stored in `pool.memory`.
        """
        counts = np.array([pool.labels.any(1).sum(), pool.labelled.sum()])
        k = int(pool.memory.get("k", self.candidates))
        target_count, selected_count = counts - pool.memory.get("counts", counts)
        excess = round(target_count / selected_count - self.precision, 9) if selected_count else 0
        if abs(excess) > _PRECISION_TOLERANCE:
            k = max(1, k + int(np.sign(excess)))
        pool.memory.update(k=k, counts=counts)
        return k


def compute_epistemic_energy(logits: FloatArray) -> FloatArray:
    """Return -logsumexp(target logits) + softplus(non-target logit) of `logits` (N, C + 1)."""
    return np.asarray(np.logaddexp(0, logits[:, -1]) - logsumexp(logits[:, :-1], 1))


def compute_aleatoric_energy(logits: FloatArray) -> FloatArray:
    """Return -logsumexp(logits) + logsumexp(logits without the largest) of `logits` (N, C)."""
    return np.asarray(logsumexp(np.sort(logits, 1)[:, :-1], 1) - logsumexp(logits, 1))


def count_reverse_neighbors(
    voters: FloatArray,
    classes: IndexArray,
    class_count: int,
    candidates: FloatArray,
    neighbor_count: int,
) -> FloatArray:
    """Count the `voters` per class that have each of `candidates` as a cosine k-NN neighbor.

    Returns:
        The counts divided by their class's size relative to the largest, shape (N, class_count).
    """
    index = NearestNeighbors(n_neighbors=min(neighbor_count, len(candidates)), metric="cosine")
    neighbors = index.fit(candidates).kneighbors(voters, return_distance=False)
    votes, sizes = np.zeros((len(candidates), class_count)), np.bincount(classes)
    np.add.at(votes, (neighbors, classes[:, None]), (sizes.max() / sizes[classes])[:, None])
    return votes


def fit_energy_layer(inputs: FloatArray, classes: IndexArray) -> FloatArray:
    """Fit a linear layer on `inputs` by minimizing cross-entropy plus the energy margin loss.

    The weights start from the identity.

    Args:
        inputs: The detector's logits and a last column of ones, shape (N, C + 2).
        classes: The labels, with C for a non-target, shape (N,).

    Returns:
        The weights, shape (C + 2, C + 1).
    """
    identity = np.eye(inputs.shape[1], inputs.shape[1] - 1)
    one_hot = np.eye(identity.shape[1])[classes]
    is_target = one_hot[:, -1] == 0
    signs = np.where(is_target, 1, -1)
    margins = np.where(is_target, _TARGET_MARGIN, _NON_TARGET_MARGIN)
    group_weights = _ENERGY_LOSS_WEIGHT / np.where(is_target, is_target.sum(), (~is_target).sum())

    def compute_loss_and_gradient(offsets: FloatArray) -> tuple[float, FloatArray]:
        logits = inputs @ (identity + offsets.reshape(identity.shape))
        violations = (signs * (-logsumexp(logits[:, :-1], 1) - margins)).clip(0)
        loss = -(one_hot * log_softmax(logits, 1)).sum(1).mean() + group_weights @ violations**2
        gradient = (softmax(logits, 1) - one_hot) / len(inputs)
        energy_gradient = 2 * group_weights * violations * signs
        gradient[:, :-1] -= energy_gradient[:, None] * softmax(logits[:, :-1], 1)
        penalty = _WEIGHT_DECAY * offsets
        return loss + penalty @ offsets / 2, (inputs.T @ gradient).ravel() + penalty

    result = minimize(
        compute_loss_and_gradient, np.zeros(identity.size), method="L-BFGS-B", jac=True
    )
    return np.asarray(identity + result.x.reshape(identity.shape))


def _compute_scaled_posterior(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    return compute_high_component_posterior((values - values.min()) / (np.ptp(values) or 1), rng)
