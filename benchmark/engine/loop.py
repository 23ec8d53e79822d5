"""The active learning loop: select units, query the oracle, train and evaluate."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import SeedContext
from pathal.benchmark.engine.evaluation import ScoreRow
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.queries.base import PoolView, QuerySpace
from pathal.benchmark.engine.queries.tiles import TileGroupQuerySpace
from pathal.benchmark.engine.selection import Selection, run_strategy, select_within_budget
from pathal.benchmark.engine.training import LazyModel
from pathal.common.errors import StudyError
from pathal.common.rng import create_rng
from pathal.common.study_format import PatientScores, RoundRecord


@dataclass(frozen=True)
class SelectionResult:
    """The units that one round selected, with their scores and the strategy's `memory`."""

    unit_scores: dict[int, float]  # in rank order
    memory: dict[str, Any] = field(default_factory=dict)


class Selector(Protocol):
    """The interface of a callable that selects the units to label in each round."""

    def __call__(
        self, lazy_model: LazyModel, labelled_units: list[int], budget: int, memory: dict[str, Any]
    ) -> SelectionResult:
        """Select units with `lazy_model` until the total labelled cost reaches `budget`."""


@dataclass(frozen=True)
class StrategySelector:
    """Selects the initial labelled set with `budget.first`, and later units with a strategy."""

    strategy_name: str
    config: Config
    query_space: QuerySpace
    classes: tuple[str, ...]
    round_count: int
    on_selection: Callable[[PoolView, LazyModel, Selection], None] | None = None

    def __call__(
        self, lazy_model: LazyModel, labelled_units: list[int], budget: int, memory: dict[str, Any]
    ) -> SelectionResult:
        budget -= self.query_space.compute_cost(labelled_units)
        rng = create_rng(lazy_model.trainer.seed, "offer", lazy_model.round)
        view = self.query_space.create_view(labelled_units, budget, rng)
        if not lazy_model.round:
            return self._select_initial_set(view, lazy_model, budget)
        selection, memory = self._run_strategy(self.strategy_name, view, lazy_model, budget, memory)
        indices, scores = selection.selected_indices, selection.ranking.scores
        if indices and self.on_selection:
            self.on_selection(view, lazy_model, selection)
        return SelectionResult({int(view.units[i]): scores[i] for i in indices}, memory)

    def _select_initial_set(
        self, view: PoolView, lazy_model: LazyModel, budget: int
    ) -> SelectionResult:
        initial_strategy = self.config.budget.first
        if initial_strategy == "random":
            order = create_rng(lazy_model.trainer.seed, "first set").permutation(len(view.units))
            indices = select_within_budget(order, view.costs, budget)
        else:
            selection, _ = self._run_strategy(initial_strategy, view, lazy_model, budget, {})
            indices = selection.selected_indices
        if not indices:
            raise StudyError(
                f"budget.initial is {budget} tiles, but the smallest patient has {view.costs.min()}"
            )
        return SelectionResult(dict.fromkeys(view.units[indices].tolist(), np.nan))

    def _run_strategy(
        self, name: str, view: PoolView, lazy_model: LazyModel, budget: int, memory: dict[str, Any]
    ) -> tuple[Selection, dict[str, Any]]:
        return run_strategy(
            name, view, lazy_model, self.config, self.classes, budget, self.round_count, memory
        )


@dataclass(frozen=True)
class ReplaySelector:
    """Selects the units that a run of another study had labelled at the same budget."""

    source_name: str  # identifies that run in error messages
    history: Sequence[RoundRecord]
    query_space: QuerySpace

    def __call__(
        self, lazy_model: LazyModel, labelled_units: list[int], budget: int, memory: dict[str, Any]
    ) -> SelectionResult:
        budgets = [record["budget"] for record in self.history]
        if budget not in budgets:
            reason = f"its budgets are {budgets}" if budgets else "there is no such run"
            raise StudyError(f"cannot replay {self.source_name} at {budget}; {reason}")
        scores_by_name: dict[str, float | None] = {}
        for record in self.history[: budgets.index(budget) + 1]:
            scores_by_name |= record["picks"]
        try:
            units = self.query_space.get_unit_indices(list(scores_by_name))
        except KeyError as error:
            raise StudyError(
                f"{self.source_name} had another pool; keep its dataset and split to replay it"
            ) from error
        new_units = set(units) - set(labelled_units)
        return SelectionResult(
            {
                unit: np.nan if score is None else score
                for unit, score in zip(units, scores_by_name.values(), strict=True)
                if unit in new_units
            }
        )


@dataclass(frozen=True)
class ActiveLearningLoop:
    """Runs the selection, training and evaluation rounds of one strategy and seed."""

    seed_context: SeedContext
    cache: ModelCache
    cohorts: tuple[str, ...] | None = None  # to evaluate on; by default all held-out cohorts
    keep_models_until: float = 1  # models up to this round stay cached for other runs
    keep_model: Callable[[LazyModel], None] = lambda _: None  # receives a finished run's model

    def run_rounds(
        self,
        selector: Selector,
        history: Sequence[RoundRecord],
        on_last_model: Callable[[LazyModel], None] | None = None,
    ) -> Iterator[RoundRecord]:
        """Yield the record of each round after `history`, to the end of the budget schedule."""
        context = self.seed_context
        query_space, schedule = context.query_space, context.budget_schedule
        selections = [query_space.get_unit_indices(list(record["picks"])) for record in history]
        memory = history[-1].get("memory", {}) if history else {}
        lazy_model = context.create_lazy_model(selections, self.cache)
        for budget in schedule[len(history) :]:
            result = selector(lazy_model, _merge_selections(selections), budget, memory)
            selections, memory = [*selections, list(result.unit_scores)], result.memory
            previous_model = lazy_model
            lazy_model = context.create_lazy_model(selections, self.cache)
            scores, is_last = self._evaluate_model(lazy_model), budget == schedule[-1]
            if is_last and on_last_model:
                on_last_model(lazy_model)
            record = _create_record(query_space, selections, result, scores, budget, is_last)
            yield record | {"losses": lazy_model.read_loss_curve()}
            self._evict_model(previous_model)
        self.keep_model(lazy_model)
        self._evict_model(lazy_model)

    def run_fully_supervised(self, query_space: TileGroupQuerySpace) -> RoundRecord:
        """Train on all units of `query_space`, and return the record of that single round."""
        lazy_model = self.seed_context.create_fully_supervised_model(query_space, self.cache)
        scores = self._evaluate_model(lazy_model)
        self.keep_model(lazy_model)
        losses = lazy_model.read_loss_curve()
        lazy_model.cache.discard()
        units, budget = query_space.all_units, query_space.total_cost
        result = SelectionResult(dict.fromkeys(units, np.nan))
        record = _create_record(query_space, [units], result, scores, budget, is_last=True)
        return record | {"losses": losses}

    def _evaluate_model(self, lazy_model: LazyModel) -> tuple[list[ScoreRow], PatientScores]:
        def serialize_scores() -> bytes:
            scores = self.seed_context.evaluator.evaluate_model(lazy_model.model, self.cohorts)
            return json.dumps(scores).encode()

        content = lazy_model.cache.get_or_compute("scores.json", serialize_scores)
        rows, patient_scores = json.loads(content)
        return [tuple(row) for row in rows], patient_scores

    def _evict_model(self, lazy_model: LazyModel) -> None:
        if lazy_model.round > self.keep_models_until:
            lazy_model.cache.discard()


def _merge_selections(selection_history: Sequence[list[int]]) -> list[int]:
    return sorted(unit for units in selection_history for unit in units)


def _create_record(
    query_space: QuerySpace,
    selection_history: list[list[int]],
    result: SelectionResult,
    scores: tuple[list[ScoreRow], PatientScores],
    budget: int,
    is_last: bool,
) -> RoundRecord:
    cohort_scores, patient_scores = scores
    units = _merge_selections(selection_history)
    names = query_space.get_unit_names(list(result.unit_scores))
    query_scores = query_space.compute_query_scores(selection_history)
    record: RoundRecord = {
        "budget": budget,
        "units": len(units),
        "tiles": len(query_space.get_tile_indices(units)),
        "mm2": _to_json_number(query_space.compute_area_mm2(units)),
        "picks": dict(zip(names, map(_to_json_number, result.unit_scores.values()), strict=True)),
        "scores": cohort_scores + [("query", *score) for score in query_scores],
        "last": is_last,
    }
    if patient_scores:
        record["patient_scores"] = patient_scores
    if result.memory:
        record["memory"] = result.memory
    return record


def _to_json_number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
