"""ClaSP PE from nnActive (Lüth et al.), applied to patients and tiles instead of 3D patches."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pathal.strategies.base import Pool, Ranking, Strategy


class Clasp(Strategy):
    """Selects by entropy stratified by predicted class, with noise that decays over the rounds.

    Attributes:
        stratified: The fraction of the budget that is divided equally among foreground classes.
        first_beta: The inverse scale of the Gumbel noise in the first selection.
        last_beta: The inverse scale in the last selection; it is interpolated geometrically.
        top_k: The number of highest-scoring tiles that determine a unit's score.
        per_cost: Whether a unit's score is the sum of those tiles per cost, or else their mean.
    """

    tasks = ("segmentation",)
    queries = ("patient", "tile")
    search: ClassVar[dict[str, Any]] = {"stratified": (0.0, 1.0), "top_k": (1, 100)}

    stratified: float = Field(2 / 3, ge=0, le=1)
    first_beta: float = Field(1.0, gt=0)
    last_beta: float = Field(100.0, gt=0)
    top_k: int = Field(20, ge=1)
    per_cost: bool = True

    def rank(self, pool: Pool) -> Ranking:
        uncertainty = pool.evidence.uncertainty()
        schedule_fraction = min((pool.round - 1) / max(pool.rounds - 2, 1), 1)
        beta = self.first_beta * (self.last_beta / self.first_beta) ** schedule_fraction
        scale = np.minimum(pool.sizes, self.top_k) / pool.costs if self.per_cost else 1
        # One stratum for each foreground class, and a last one for unstratified entropy.
        strata = [*uncertainty.class_entropy.T[1:], uncertainty.entropy]
        unit_entropies = [pool.top_mean(entropy, self.top_k) * scale for entropy in strata]
        scores = np.log(np.clip(unit_entropies, 1e-30, None))
        scores += pool.rng.gumbel(0, 1 / beta, scores.shape)

        selected: dict[int, float] = {}
        stratum_costs = np.zeros(len(strata))
        class_order = pool.rng.permutation(len(strata) - 1)
        is_candidate = ~pool.labelled & (pool.costs <= pool.budget)
        while is_candidate.any():
            is_stratified = stratum_costs.sum() < self.stratified * pool.budget
            stratum = class_order[stratum_costs[class_order].argmin()] if is_stratified else -1
            unit = int(np.where(is_candidate, scores[stratum], -np.inf).argmax())
            selected[unit], is_candidate[unit] = scores[stratum, unit], False
            stratum_costs[stratum] += pool.costs[unit]
            is_candidate &= pool.costs <= pool.budget - stratum_costs.sum()
        return Ranking.of_picks(pool, selected, tile_scores=uncertainty.entropy)
