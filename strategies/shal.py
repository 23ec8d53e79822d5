"""SHAL: slide-level hybrid active learning. Equation numbers are those of the paper.

    (1) U         = -Σ_c p_c log p_c                    per pixel
    (2) w_fg      = 1 - p_bg                            per pixel
    (3) U_fg      = mean over pixels of w_fg · U        `Uncertainty.foreground_entropy`
    (4) S         = (1 - λ)·U_ent,fg + λ·U_BALD,fg      `compute_tile_scores`
    (5) U_BALD    = H[mean_t p_t] - mean_t H[p_t]       with (3): `Uncertainty.foreground_bald`
    (6) λ         = (r - 1) / (R - 1)                   `compute_bald_weight`
    (7) S_final   = S·(1 + α·f_target)                  `compute_tile_scores`
    (8) Score     = mean of the top K S_final           `Shal.rank`

The per-pixel equations (1), (2), (3) and (5) are shared with other strategies, and are computed
in `pathal.benchmark.learners.uncertainty`.
"""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from pathal.common.errors import StrategyError
from pathal.common.types import FloatArray
from pathal.strategies.base import Pool, Ranking, Strategy
from pathal.strategies.uncertainty import check_nonzero_bald


class Shal(Strategy):
    """Selects by foreground entropy, shifting to BALD, with a bonus for target classes.

    Attributes:
        alpha: α in equation (7), the strength of the class-aware weighting.
        top_k: K in equation (8), the number of tiles that determine a patient's score.
        targets: The classes of f_target; by default the study's targets, else the two rarest.
        foreground: Whether pixels are weighted by equation (2), or else equally.
        blend: A constant λ that replaces equation (6).
    """

    tasks = ("segmentation",)
    queries = ("patient", "tile")
    needs_dropout = True
    search: ClassVar[dict[str, Any]] = {"alpha": (0.0, 10.0), "top_k": (1, 100)}

    alpha: float = Field(1.0, ge=0)
    top_k: int = Field(20, ge=1)
    targets: tuple[str, ...] | None = None
    foreground: bool = True
    blend: float | None = Field(None, ge=0, le=1)

    def rank(self, pool: Pool) -> Ranking:
        uncertainty = pool.evidence.uncertainty()
        check_nonzero_bald(uncertainty)
        if self.foreground:  # equations (1), (2), (3) and (5)
            entropy, bald = uncertainty.foreground_entropy, uncertainty.foreground_bald
        else:
            entropy, bald = uncertainty.entropy, uncertainty.bald
        bald_weight = self.blend
        if bald_weight is None:
            bald_weight = compute_bald_weight(pool.round, pool.rounds)
        targets = self._resolve_targets(pool)
        target_fraction = uncertainty.class_share[:, np.isin(pool.classes, targets)].sum(1)
        tile_scores = compute_tile_scores(entropy, bald, target_fraction, bald_weight, self.alpha)
        scores = pool.top_mean(tile_scores, self.top_k)  # equation (8)

        terms = {"entropy": entropy, "bald": bald, "target": target_fraction}
        parts = {name: pool.top_mean(term, self.top_k, tile_scores) for name, term in terms.items()}
        parts["lambda"] = np.full(len(pool.costs), bald_weight)
        return Ranking.by_score(pool, scores, parts=parts, tile_scores=tile_scores, focus=targets)

    def _resolve_targets(self, pool: Pool) -> tuple[str, ...]:
        targets = self.targets
        if targets is None:
            targets = pool.targets or find_rarest_classes(pool)
        if unknown_names := sorted({*targets} - {*pool.classes}):
            raise StrategyError(
                f"targets: no class {unknown_names[0]!r}; the classes are {', '.join(pool.classes)}"
            )
        return targets


def compute_bald_weight(round: int, rounds: int) -> float:
    """Return λ = (r - 1) / (R - 1) of equation (6), capped at 1, for r = `round`, R = `rounds`."""
    return min((round - 1) / max(rounds - 1, 1), 1)


def compute_tile_scores(
    entropy: FloatArray,
    bald: FloatArray,
    target_fraction: FloatArray,
    bald_weight: float,
    alpha: float,
) -> FloatArray:
    """Return S_final of equations (4) and (7) for each tile.

    Args:
        entropy: U_ent,fg, shape (T,).
        bald: U_BALD,fg, shape (T,).
        target_fraction: f_target, the mean predicted probability of the targets, shape (T,).
        bald_weight: λ.
        alpha: α.
    """
    stage_adaptive_scores = (1 - bald_weight) * entropy + bald_weight * bald  # equation (4)
    return stage_adaptive_scores * (1 + alpha * target_fraction)  # equation (7)


def find_rarest_classes(pool: Pool, class_count: int = 2) -> tuple[str, ...]:
    """Return the `class_count` foreground classes with the smallest nonzero labelled area."""
    areas = pool.labels.sum(0)
    indices = [i for i in np.argsort(areas, kind="stable") if i > 0 and areas[i] > 0]
    return tuple(pool.classes[i] for i in indices[:class_count])
