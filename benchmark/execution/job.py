"""Executes the remaining rounds of one run, which is one strategy with one seed."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pathal.benchmark.config.loading import RawConfig
from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.diagnostics import DiagnosticsWriter
from pathal.benchmark.engine.loop import (
    ActiveLearningLoop,
    ReplaySelector,
    Selector,
    StrategySelector,
)
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.device import configure_runtime
from pathal.benchmark.study.directory import Study
from pathal.benchmark.study.resume import guard_rounds
from pathal.common.errors import StudyError
from pathal.common.study_format import FULLY_SUPERVISED, RoundRecord

type ModelSaver = Callable[[ExperimentContext, LazyModel, Path], None]


@dataclass(frozen=True)
class RunOptions:
    """The options that determine what a run evaluates and saves.

    Attributes:
        cohorts: The cohorts to evaluate, or None for all held-out cohorts.
        last_cached_round: The last round whose model stays cached for other runs.
        writes_diagnostics: Whether to write the candidates' scores and example tiles.
        save_model: Writes the run's last model to a path. A worker must be able to import it.
    """

    cohorts: tuple[str, ...] | None
    last_cached_round: float
    writes_diagnostics: bool
    save_model: ModelSaver | None = None


# The strategies of a benchmark share only the first model; tuning trials can share any.
BENCHMARK_OPTIONS = RunOptions(cohorts=None, last_cached_round=1, writes_diagnostics=True)
TUNING_OPTIONS = RunOptions(("validation",), last_cached_round=math.inf, writes_diagnostics=False)


@dataclass(frozen=True)
class RunJob:
    """A picklable description of one run. Calling it executes the run in any process."""

    config_json: str
    data_fingerprint: str
    options: RunOptions
    study_directory: Path
    name: str
    seed: int
    strategy_definitions: dict[str, RawConfig]  # replaces `config.strategy`

    def __str__(self) -> str:
        return f"{self.name} seed {self.seed}"

    def __call__(self) -> None:
        context = load_context(self.config_json)
        if context.data.store.fingerprint != self.data_fingerprint:
            raise StudyError("the data changed while the study was running")
        self.run_rounds(context)

    def run_rounds(
        self, context: ExperimentContext, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Compute and save each remaining round, and call `on_progress` after each."""
        configure_runtime(context.config.runtime)
        context.check_learner_support()  # for all strategies, so that no run trains in vain
        study = Study(self.study_directory)
        with study.get_run_lock(self.name, self.seed):
            rounds, start_time = self._generate_rounds(context, study), time.time()
            for record in guard_rounds(rounds, study, context, self.name):
                record["times"] = start_time, (start_time := time.time())
                study.append_round(self.name, self.seed, record)
                on_progress()

    def _generate_rounds(self, context: ExperimentContext, study: Study) -> Iterator[RoundRecord]:
        history = study.read_history(self.name, self.seed)
        # The runs of a replay may start from different labelled sets, so they share no model.
        last_cached_round = 0 if context.config.replay else self.options.last_cached_round
        seed_context, cache = (
            context.get_seed_context(self.seed),
            ModelCache(study.models_directory),
        )

        def keep_model(lazy_model: LazyModel) -> None:
            if self.options.save_model:
                path = study.get_model_path(self.name, self.seed)
                self.options.save_model(context, lazy_model, path)

        cohorts = self.options.cohorts
        loop = ActiveLearningLoop(seed_context, cache, cohorts, last_cached_round, keep_model)
        if self.name != FULLY_SUPERVISED:
            writer = self._create_diagnostics_writer(context, study)
            selector = self._create_selector(context, study, writer)
            yield from loop.run_rounds(
                selector, history, writer.write_predictions if writer else None
            )
        elif not history or self.options.save_model:
            record = loop.run_fully_supervised(context.create_full_query_space(self.seed))
            if not history:
                yield record

    def _create_diagnostics_writer(
        self, context: ExperimentContext, study: Study
    ) -> DiagnosticsWriter | None:
        if not self.options.writes_diagnostics:
            return None
        directory = study.get_diagnostics_directory(self.name)
        writes_examples = self.seed == context.config.first_seed
        seed_context = context.get_seed_context(self.seed)
        return DiagnosticsWriter(directory, context.data, seed_context, writes_examples)

    def _create_selector(
        self, context: ExperimentContext, study: Study, writer: DiagnosticsWriter | None
    ) -> Selector:
        config = context.config.model_copy(update={"strategy": self.strategy_definitions})
        data, seed_context = context.data, context.get_seed_context(self.seed)
        query_space, round_count = seed_context.query_space, len(seed_context.budget_schedule)
        if config.replay:
            history = Study(config.replay).read_history(self.name, self.seed)
            description = f"{self.name}, seed {self.seed} of {config.replay}"
            return ReplaySelector(description, history, query_space)
        classes = data.oracle.classes
        return StrategySelector(self.name, config, query_space, classes, round_count, writer)


@lru_cache(maxsize=1)
def load_context(config_json: str) -> ExperimentContext:
    """Return the `ExperimentContext` of `config_json`, cached for the jobs of this process."""
    return ExperimentContext(Config.model_validate_json(config_json))
