"""Runs a strategy on a view of the pool and selects its top-ranked units within a budget.

Studies and campaigns both select through `run_strategy`.
"""

import json
from typing import Any, NamedTuple

import numpy as np

from pathal.benchmark.config.factories import create_strategy
from pathal.benchmark.config.schema import BudgetConfig, Config
from pathal.benchmark.engine.queries.base import PoolView
from pathal.benchmark.engine.random_state import seed_global_generators
from pathal.benchmark.engine.tasks import get_task, get_unit_type
from pathal.benchmark.engine.training import LazyModel
from pathal.common.errors import StrategyError, StudyError
from pathal.common.rng import create_rng, derive_seed
from pathal.common.types import IndexArray
from pathal.strategies import Pool, Ranking, Strategy


class Selection(NamedTuple):
    """A strategy's `ranking`, and the indices of the ranked units selected within the budget."""

    selected_indices: list[int]  # into `PoolView.units`, in rank order
    ranking: Ranking


def compute_budget_schedule(budget: BudgetConfig, total_cost: int) -> list[int]:
    """Return the cumulative budget of each round. The schedule ends early at `total_cost`."""
    steps = budget.step * (budget.rounds - 1) if len(budget.step) == 1 else budget.step
    amounts = [
        amount if isinstance(amount, int) else max(1, round(float(amount[:-1]) * total_cost / 100))
        for amount in (budget.initial, *steps)
    ]
    return sorted({min(int(cumulative), total_cost) for cumulative in np.cumsum(amounts)})


def run_strategy(
    name: str,
    view: PoolView,
    lazy_model: LazyModel,
    config: Config,
    classes: tuple[str, ...],
    budget: int,
    round_count: int,
    memory: dict[str, Any],
) -> tuple[Selection, dict[str, Any]]:
    """Select units of `view` with a new instance of the strategy `name`.

    The strategy receives copies of all arrays, so `pool.memory` is the only state that it can
    pass to the next round.

    Args:
        name: The strategy's name in `config`.
        view: The units to rank.
        lazy_model: The current model, with its labels, seed and round.
        config: The resolved config.
        classes: The oracle's class names.
        budget: The maximum total cost of the selected units.
        round_count: The number of rounds of the whole run.
        memory: `pool.memory` after the previous round.

    Returns:
        The selection, and `pool.memory` as JSON values.

    Raises:
        StudyError: The strategy needs labels and there are none.
        StrategyError: The ranking or the memory is invalid.
    """
    strategy = create_strategy(config, name, reload=True)
    if strategy.needs_labels and not lazy_model.round:
        raise StudyError(f"{name} needs an annotated patient; start with cover")
    task, seed = get_task(config), lazy_model.trainer.seed
    pool = Pool(
        task=task.name,
        query=get_unit_type(config),
        classes=classes,
        targets=task.get_target_classes(config),
        unit_of_tile=view.unit_of_row.copy(),
        costs=view.costs.copy(),
        labelled=view.is_labelled.copy(),
        labels=view.get_row_labels(lazy_model.labels),
        budget=budget,
        round=lazy_model.round,
        rounds=round_count,
        rng=create_rng(seed, "select", lazy_model.round),
        evidence=view.create_evidence(lazy_model, task.get_mc_sample_count(config), config.passes),
        memory=_normalize_memory(memory),
    )
    return select_units(strategy, pool, seed), _normalize_memory(pool.memory)


def select_units(strategy: Strategy, pool: Pool, seed: int = 0) -> Selection:
    """Rank `pool` with `strategy` and select units within `pool.budget`.

    Raises:
        StrategyError: The ranking has invalid units or scores, or does not use up the budget.
    """
    costs, is_unlabelled = pool.costs.copy(), ~pool.labelled
    if not (is_unlabelled & (costs <= pool.budget)).any():
        return Selection([], Ranking.of_picks(pool, {}))
    seed_global_generators(derive_seed(seed, "global generators", pool.round))
    ranking, method = strategy.rank(pool), f"{type(strategy).__name__}.rank()"
    order, candidates = np.asarray(ranking.order, np.intp), np.flatnonzero(is_unlabelled)
    if len(np.unique(order)) < len(order) or not np.isin(order, candidates).all():
        raise StrategyError(f"{method} ranked a unit twice, or one that is not a candidate")
    if np.shape(ranking.scores) != costs.shape:
        raise StrategyError(
            f"{method} must return one score for each of the {len(costs)} units, "
            f"but the scores have shape {np.shape(ranking.scores)}"
        )
    selected = select_within_budget(order, costs, pool.budget)
    if selected and np.isnan(ranking.scores[selected]).all():
        raise StrategyError(f"{method} returned NaN scores for all {len(selected)} selected units")
    is_unlabelled[selected] = False
    if (is_unlabelled & (costs <= pool.budget - costs[selected].sum())).any():
        raise StrategyError(f"{method} ranked too few units to use up pool.budget={pool.budget}")
    return Selection(selected, ranking)


def select_within_budget(ranked_indices: IndexArray, costs: IndexArray, budget: int) -> list[int]:
    """Select `ranked_indices` in order, skipping any whose cost exceeds the remaining `budget`."""
    selected_indices = []
    for index, cost in zip(ranked_indices.tolist(), costs[ranked_indices].tolist(), strict=True):
        if cost <= budget:
            selected_indices.append(index)
            budget -= cost
        if not budget:
            break
    return selected_indices


def _normalize_memory(memory: dict[str, Any]) -> dict[str, Any]:
    """Return `memory` after a JSON round trip, so that a resumed run gets identical values."""

    def to_json_value(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"it contains a {type(value).__name__}")
        return value.tolist()

    try:
        return dict(json.loads(json.dumps(memory, default=to_json_value)))
    except (TypeError, ValueError) as error:
        raise StrategyError(f"pool.memory takes JSON values and arrays only: {error}") from error
