"""Builds the components that a config specifies, once per study and once per seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_learner, create_strategy
from pathal.benchmark.config.schema import Config, OracleConfig
from pathal.benchmark.engine.data import (
    Split,
    StudyData,
    assign_fixed_cohorts,
    create_split,
    load_data,
)
from pathal.benchmark.engine.evaluation import Evaluator
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.queries import QUERY_SPACES, TILE_GROUP_QUERY_SPACES
from pathal.benchmark.engine.queries.base import QuerySpace
from pathal.benchmark.engine.queries.tiles import TileGroupQuerySpace
from pathal.benchmark.engine.selection import compute_budget_schedule
from pathal.benchmark.engine.tasks import get_unit_type
from pathal.benchmark.engine.training import LazyModel, Trainer
from pathal.benchmark.learners.contract import Inputs, Model
from pathal.common.errors import StudyError


@dataclass(frozen=True)
class SeedContext:
    """The components that all strategies share within one seed."""

    split: Split
    query_space: QuerySpace
    budget_schedule: list[int]  # the cumulative budget of each round
    trainer: Trainer
    evaluator: Evaluator

    def create_lazy_model(
        self, selection_history: Sequence[list[int]], cache: ModelCache
    ) -> LazyModel:
        """Return the model of the last round of `selection_history`.

        Runs that selected the same units share one entry of `cache`.
        """
        no_units: list[int] = []
        labelled_units = [
            sorted(units) for units in accumulate(selection_history, initial=no_units)
        ]
        return self.trainer.create_lazy_model(
            labelled_units[1:],
            lambda round_number: self.query_space.get_labels(labelled_units[round_number]),
            cache,
        )

    def create_fully_supervised_model(
        self, query_space: TileGroupQuerySpace, cache: ModelCache
    ) -> LazyModel:
        """Return a `LazyModel` that trains to convergence on all units of `query_space`."""
        entry = cache.get_entry(self.trainer.seed, 1, ["the whole pool"])
        trainer = replace(self.trainer, cache=entry)
        labels = query_space.get_labels(query_space.all_units)
        return LazyModel(trainer, labels, 1, entry, partial(trainer.fit_to_convergence, labels))


class ExperimentContext:
    """The data and the learner that all runs of a study, or all batches of a campaign, share."""

    def __init__(self, config: Config, data: StudyData | None = None) -> None:
        self.config = config
        self.learner = create_learner(config)
        self.data = data or load_data(config)
        self._seed_contexts: dict[int, SeedContext] = {}

    @cached_property
    def inputs(self) -> Inputs:
        """The learner's unlabelled `Inputs`, with the pool indices of the fixed split."""
        config, store = self.config, self.data.store
        pool = np.flatnonzero(assign_fixed_cohorts(store, config.split) == "pool")
        return Inputs(self.data.task.name, store.images, pool, config.encoder, config.runtime)

    @property
    def uses_features(self) -> bool:
        """Whether the learner or any strategy reads the frozen encoder's features."""
        config = self.config
        names = [] if config.replay else [*config.strategies, config.budget.first]
        strategies = [create_strategy(config, name) for name in names]
        return self.learner.uses_features or any(strategy.uses_features for strategy in strategies)

    def check_learner_support(self) -> None:
        """Raise a `StudyError` if a strategy needs MC dropout but the model lacks `sample`."""
        config = self.config
        names = [] if config.replay else config.strategies
        unsupported = [name for name in names if create_strategy(config, name).needs_dropout]
        if unsupported and not self._model_can_sample:
            supported = ",".join(name for name in names if name not in unsupported) or "entropy"
            raise StudyError(
                f"learner {registry.get_short_name(config.learner)} has no dropout passes for "
                f"{', '.join(unsupported)}. Implement sample() in its Model "
                f"(see docs/extending.md), or pass --strategy {supported}"
            )

    @cached_property
    def _model_can_sample(self) -> bool:
        model = self.learner.build(self.inputs, len(self.data.oracle.classes))
        return type(model).sample is not Model.sample

    def get_seed_context(self, seed: int) -> SeedContext:
        """Return the `SeedContext` of `seed`.

        Runs are ordered by seed, so only the most recent context is cached.
        """
        if seed not in self._seed_contexts:
            self._seed_contexts = {seed: self._create_seed_context(seed)}
        return self._seed_contexts[seed]

    def create_full_query_space(self, seed: int) -> TileGroupQuerySpace:
        """Return the query space of the fully supervised baseline.

        Its labels are complete and free of noise, whatever `budget.query` and `oracle.noise` are.
        """
        data, pool = self.data, self.get_seed_context(seed).split.pool
        config = self.config.model_copy(update={"oracle": OracleConfig()})
        space_class = TILE_GROUP_QUERY_SPACES[data.task.unit_types["patient"]]
        return space_class(pool, data.store, data.oracle, config, seed)

    def _create_seed_context(self, seed: int) -> SeedContext:
        config, store, oracle = self.config, self.data.store, self.data.oracle
        split = create_split(seed, store, oracle, config.split)
        query_space = QUERY_SPACES[get_unit_type(config)](split.pool, store, oracle, config, seed)
        ground_truth = {
            cohort: oracle.get_ground_truth(tiles) for cohort, tiles in split.held_out.items()
        }
        # A patch without a named patient is its own patient, and has no meaningful score.
        has_patients = store.task == "segmentation" or store.tiles.patient.duplicated().any()
        patient_of_tile = store.tiles.patient.to_numpy(object) if has_patients else None
        evaluator = Evaluator(
            self.data.task, oracle.classes, ground_truth, self.data.catalog.merges, patient_of_tile
        )
        validate = evaluator.compute_validation_score if evaluator.can_validate else None
        trainer = Trainer(self.learner, self.inputs, seed, validate)
        budget_schedule = compute_budget_schedule(config.budget, query_space.total_cost)
        return SeedContext(split, query_space, budget_schedule, trainer, evaluator)
