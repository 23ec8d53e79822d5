"""Logs a study to MLflow from a background thread, so that MLflow cannot delay or fail a run."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Self

from pathal.benchmark.config.schema import TrackingConfig
from pathal.benchmark.study.directory import Run, Study
from pathal.benchmark.tracking.metrics import get_area_key
from pathal.benchmark.tracking.store import TrackingStore, import_client_class
from pathal.benchmark.tracking.writer import ParentRun, RunWriter
from pathal.reports.comparison import StrategyComparison, create_comparison
from pathal.reports.results import read_results

TIMEOUT_SECONDS = 15.0  # for a server's next response, applied once all runs have ended

_VERDICTS = {1: "better than", 0: "undecided against", -1: "worse than"}

_logger = logging.getLogger(__name__)


class MlflowLogger:
    """A context manager that queues writes to MLflow.

    Leaving the context blocks until all writes are done, or the store has failed or timed out.
    An MLflow run that is unfinished then becomes FAILED after an exception, and otherwise KILLED.
    A failure is reported as a warning. Logging the same content again creates no duplicate.
    """

    def __init__(self, study: Study, config: TrackingConfig) -> None:
        self._study, self._config = study, config
        self._store = TrackingStore.from_config(study.directory, config)
        self._queue: SimpleQueue[Callable[[RunWriter], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._is_active, self._is_interrupted = config.enabled, False
        self._final_status = "KILLED"
        self._request_start_time = math.inf  # infinite while no request is pending

    def __enter__(self) -> Self:
        if self._is_active:
            try:
                import_client_class()  # concurrent imports from two threads can fail
                self._thread.start()
            except Exception as error:
                self._report_failure(error)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._final_status = "FAILED"
        self._is_interrupted = isinstance(error, KeyboardInterrupt)
        self._queue.put(None)
        is_local = self._store.uri.startswith("sqlite:")
        while self._is_active and self._thread.is_alive():
            self._thread.join(0.05)
            if not is_local and time.monotonic() - self._request_start_time > TIMEOUT_SECONDS:
                self._report_failure(TimeoutError(f"no response for {TIMEOUT_SECONDS:.0f} seconds"))

    @property
    def hint(self) -> str:
        """Text that tells the user how to view the runs, or "" if logging is off or failed."""
        return self._store.hint if self._is_active else ""

    def log_runs(self, runs: Iterable[Run]) -> None:
        """Log the saved rounds of `runs` that MLflow does not have yet."""
        for name, seed in runs if self._is_active else ():
            parent = self._create_parent(name)
            self._queue.put(partial(RunWriter.log_child, parent=parent, seed=seed))

    def log_study(self) -> None:
        """Log every strategy and its runs, and delete MLflow runs no longer in the study."""
        if not self._is_active:
            return
        try:  # in this thread, as reading the results changes the process's warning filters
            comparison, titles = create_comparison(read_results(self._study.directory)), []
            for name, runs in groupby(self._study.list_runs(), lambda run: run[0]):
                metrics, tags = _summarize_strategy(comparison, name)
                parent = replace(self._create_parent(name), metrics=metrics, tags=tags)
                seeds = [seed for _, seed in runs]
                self.log_parent(parent, seeds)
                titles += [parent.title, *map(parent.get_child_title, seeds)]
            self._queue.put(partial(RunWriter.delete_other_runs, titles=titles))
        except Exception as error:
            self._report_failure(error)

    def log_parent(self, parent: ParentRun, seeds: Sequence[int]) -> None:
        """Log `parent` with the mean curves of `seeds`, and their runs as its children."""
        self._queue.put(partial(RunWriter.log_parent, parent=parent, seeds=seeds))

    def log_report(self, artifacts: Mapping[str, Path], version: str) -> None:
        """Log `artifacts`, keyed by their paths in MLflow, unless `version` is logged already."""
        self._queue.put(partial(RunWriter.log_report, artifacts=artifacts, version=version))

    def _create_parent(self, name: str) -> ParentRun:
        parameters = self._study.read_metadata().strategies.get(name, {}).get("parameters")
        return ParentRun(name, name, {"strategy": name, "parameters": parameters or {}})

    def _process_queue(self) -> None:
        try:
            self._reset_timeout()
            experiment = self._config.experiment
            writer = RunWriter(self._study, self._store, experiment, self._reset_timeout)
            while True:
                self._request_start_time = math.inf
                operation = self._queue.get()
                if not self._is_active:
                    return
                self._reset_timeout()
                if operation is None or self._is_interrupted:
                    writer.terminate_runs(self._final_status)
                    return
                operation(writer)
        except Exception as error:
            self._report_failure(error)

    def _reset_timeout(self) -> None:
        self._request_start_time = time.monotonic()

    def _report_failure(self, error: Exception) -> None:
        if self._is_active:
            self._is_active = False
            cause = self._store.format_error(error)
            _logger.warning("MLflow failed, which changes no result: %s.", cause)


def _summarize_strategy(
    comparison: StrategyComparison, name: str
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the AULC and significance test of strategy `name` as MLflow metrics and tags."""
    values, tags = {}, {}
    if name in comparison.aulc:
        for cohort in comparison.results.cohorts:
            values[get_area_key(cohort)] = comparison.select_cohort(cohort).aulc[name].mean()
    difference = comparison.control_differences.get(name)
    if difference and difference.estimate.count > 1:
        estimate, key = difference.estimate, get_area_key(comparison.cohort)
        values |= {f"{key}_gain": estimate.mean, f"{key}_gain_margin": estimate.margin}
        values[f"{key}_gain_p"] = difference.adjusted_p_value
        tags["verdict"] = f"{_VERDICTS[difference.sign]} {comparison.control}"
        if comparison.results.is_synthetic:
            tags["verdict"] += " (synthetic data, no evidence)"
    return {key: float(value) for key, value in values.items() if math.isfinite(value)}, tags
