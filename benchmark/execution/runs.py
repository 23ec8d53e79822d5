"""Schedules a study's feature extraction and runs as jobs of an `Executor`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from pathal.benchmark.config.loading import RawConfig
from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.execution.executor import Executor
from pathal.benchmark.execution.job import BENCHMARK_OPTIONS, RunJob, RunOptions, load_context
from pathal.benchmark.learners.device import configure_device, list_visible_gpus
from pathal.benchmark.learners.encoders.features import get_encoder_batch_size
from pathal.benchmark.learners.probe.learner import Probe
from pathal.benchmark.study.directory import Run, Study
from pathal.common.errors import StudyError, format_truncated_list
from pathal.common.parallel import get_cpu_count

_MAX_PRECOMPUTED_BATCHES = 16  # of recolored copies


class RunScheduler:
    """A context manager that executes runs, and calls `on_progress` periodically meanwhile."""

    def __init__(
        self,
        context: ExperimentContext,
        study: Study,
        on_progress: Callable[[], None] = lambda: None,
        options: RunOptions = BENCHMARK_OPTIONS,
    ) -> None:
        self._context, self._study = context, study
        self._on_progress, self._options = on_progress, options
        # SLURM saves each job to disk, and `tracking` may hold a password.
        self._config_json = context.config.model_dump_json(exclude={"tracking"})
        worker_count = get_worker_count(context.config, context.learner.needs_exclusive_device)
        self._executor = Executor(context.config, worker_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._executor.__exit__(*error)

    def execute_runs(
        self, runs: Sequence[Run], extra_strategies: dict[str, RawConfig] | None = None
    ) -> None:
        """Execute `runs`, with `extra_strategies` added to the config's `[strategy]` tables.

        Raises:
            StudyError: If a run is still unfinished afterwards, as when its task was cancelled.
        """
        context, config = self._context, self._context.config
        definitions = config.strategy | (extra_strategies or {})
        fingerprint, directory = context.data.store.fingerprint, self._study.directory.resolve()
        jobs = [
            RunJob(self._config_json, fingerprint, self._options, directory, *run, definitions)
            for run in runs
        ]
        # SLURM tasks share the encoding through the cache, with no array of their own to wait for.
        if jobs and context.uses_features and not config.slurm.enabled:
            self._encode_tiles()
        if self._executor.runs_in_process(len(jobs)):
            for job in jobs:
                job.run_rounds(context, self._on_progress)
        else:
            self._executor.execute_jobs(jobs, lambda _: self._on_progress())
        if unfinished := self._study.filter_unfinished(runs):
            names = format_truncated_list(f"{name} seed {seed}" for name, seed in unfinished)
            raise StudyError(f"unfinished runs: {names}. Repeat the command to resume them")

    def _encode_tiles(self) -> None:
        """Fill the feature cache on all cores, or with one worker for each GPU."""
        config = self._context.config
        if "features" in vars(self._context.inputs):  # an earlier call has loaded them
            return
        gpu_count = len(list_visible_gpus()) if config.runtime.device == "cuda" else 0
        if (worker_count := min(gpu_count, config.workers or gpu_count)) > 1:
            with Executor(config, worker_count) as executor:
                executor.execute_jobs(
                    [partial(_encode_in_worker, self._config_json)] * worker_count
                )
        _load_features(self._context)


def get_worker_count(config: Config, needs_exclusive_device: bool) -> int:
    """Return `config.workers`, or else a default from the GPU count or the CPU core count."""
    if config.workers:
        return config.workers
    if needs_exclusive_device and config.runtime.device == "cuda":
        return max(1, len(list_visible_gpus()))
    return max(1, get_cpu_count() // (config.runtime.threads or 1))


def _load_features(context: ExperimentContext) -> None:
    configure_device(context.config.runtime)
    inputs, learner = context.inputs, context.learner
    inputs.features  # noqa: B018 (computes the features that are not cached)
    # Each training would otherwise pad its few uncached copies to a whole encoder batch.
    batch_size = get_encoder_batch_size(inputs.runtime, inputs.encoder.size or inputs.images.size)
    is_small_pool = 0 < len(inputs.pool) <= _MAX_PRECOMPUTED_BATCHES * batch_size
    if isinstance(learner, Probe) and learner.stain_copies and is_small_pool:
        inputs.load_recolored_features(inputs.pool)


def _encode_in_worker(config_json: str) -> None:
    _load_features(load_context(config_json))
