"""The MaxHerding strategy (Bae et al., 2024): greedy maximization of kernel coverage."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.geometry import create_gaussian_kernel, create_pool_coverage


class MaxHerding(Strategy):
    """Maximizes the Gaussian-kernel coverage of the pool's features per cost, greedily.

    Attributes:
        width: The width of the kernel; by default 0.5 for points and 2 for other units.
    """

    needs_labels = False
    uses_features = True
    search: ClassVar[dict[str, Any]] = {"width": (0.3, 4.0)}

    width: float | None = Field(None, gt=0)

    def rank(self, pool: Pool) -> Ranking:
        kernel = create_gaussian_kernel(self.width or (0.5 if pool.query == "point" else 2.0))
        features = pool.evidence.context()
        coverage = create_pool_coverage(pool, features, np.ones(len(features)), kernel)
        selected = coverage.select_greedily(pool.candidates, pool.costs, pool.budget)
        return Ranking.of_picks(pool, dict(selected))
