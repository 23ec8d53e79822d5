"""Runs a whole study: prepares it, executes the unfinished runs, and writes tables and report."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.execution.job import BENCHMARK_OPTIONS, ModelSaver
from pathal.benchmark.execution.runs import RunScheduler
from pathal.benchmark.execution.tiling import create_study_context
from pathal.benchmark.study import resume
from pathal.benchmark.study.directory import TABLE_FILES, Run, Study
from pathal.benchmark.study.user_code import unload_edited_modules
from pathal.benchmark.tracking.logger import MlflowLogger
from pathal.common.atomic_io import OutputDirectory
from pathal.common.cache import hash_files
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.parallel import track_progress
from pathal.common.study_format import FULLY_SUPERVISED, METADATA_FILE
lazy from pathal.reports.build import report_folder, write_report

_POLL_INTERVAL_SECONDS = 0.5


def run_study(
    config: Config, out: Path | str, report: bool = True, save_model: ModelSaver | None = None
) -> str:
    """Start, resume or extend a study.

    Args:
        config: A config returned by `pathal.benchmark.settings.resolve`.
        out: The study directory, which is created if it does not exist.
        report: Whether to write the report after the runs.
        save_model: `pathal.inference.study_models.save_study_model`, to keep each run's last
            model. A finished run without a saved model is retrained.

    Returns:
        A printable summary of the results, followed by the command that opens MLflow.

    Raises:
        PathalError: If `out` holds a study with other settings, data or code, holds a conflicting
            file that pathal did not write, or is in use; or if a run cannot be completed.
    """
    study = Study(Path(out))
    resume.check_study_directory(study)
    unload_edited_modules(config)
    context = create_study_context(config)
    seed_context = context.get_seed_context(config.first_seed)
    held_out, round_count = seed_context.split.held_out, len(seed_context.budget_schedule)
    if not len(held_out.get("test", ())):
        raise StudyError(
            "the study has no labelled test tile; raise split.test, or name test patients"
        )
    strategies = {*config.strategies, *(name for name, _ in study.list_runs())} - {FULLY_SUPERVISED}
    config.report.check_names(sorted(strategies), sorted({"validation", *held_out}))

    with study.acquire_lock():
        resume.register_runs(study, context, config.list_runs())
        runs = study.filter_unfinished(config.list_runs())
        resume.prepare_diagnostics(study, runs, round_count, config.first_seed)
        required_runs = [
            run
            for run in config.list_runs()
            if run in runs or (save_model and not study.get_model_path(*run).exists())
        ]
        options = replace(BENCHMARK_OPTIONS, save_model=save_model)
        with MlflowLogger(study, config.tracking) as logger:
            log_each_round = context.learner.needs_exclusive_device
            monitor = _ProgressMonitor(study, runs, round_count, logger, log_each_round)
            try:
                with RunScheduler(context, study, monitor.poll_runs, options) as scheduler:
                    scheduler.execute_runs(required_runs)
            finally:
                monitor.close()
                logger.log_runs(runs)  # after an error, also those that it left unfinished
                study.write_tables()
            if not study.filter_unfinished(study.list_runs()):
                ModelCache(study.models_directory).clean_up(keep_first=True)
            logger.log_study()
            summary = _write_and_log_report(study, logger) if report else ""
    return "\n".join(filter(None, [summary, logger.hint]))


class _ProgressMonitor:
    """Polls the run files, which other processes may write, for the progress bar and MLflow."""

    def __init__(
        self,
        study: Study,
        runs: Sequence[Run],
        round_count: int,
        logger: MlflowLogger,
        log_each_round: bool,
    ) -> None:
        self._study, self._logger, self._log_each_round = study, logger, log_each_round
        self._completed_rounds = dict.fromkeys(runs, 0)  # of each unfinished run
        self._last_poll_time = time.monotonic()
        self._total = sum(1 if name == FULLY_SUPERVISED else round_count for name, _ in runs)
        self._progress_bar: tqdm[int] | None = None

    def poll_runs(self) -> None:
        if time.monotonic() - self._last_poll_time < _POLL_INTERVAL_SECONDS:
            return
        new_round_count = 0
        for run, round_count in list(self._completed_rounds.items()):
            if len(history := self._study.read_history(*run)) > round_count:
                self._completed_rounds[run] = len(history)
                new_round_count += len(history) - round_count
                if is_finished := history[-1]["last"]:
                    del self._completed_rounds[run]
                if is_finished or self._log_each_round:
                    self._logger.log_runs([run])
        if self._progress_bar is not None:
            self._progress_bar.update(new_round_count)
        elif new_round_count:
            # The estimate starts here, so it excludes encoding, queueing and resumed rounds.
            self._progress_bar = track_progress(
                range(self._total), "Rounds", completed_count=new_round_count
            )
        self._last_poll_time = time.monotonic()

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()


def _write_and_log_report(study: Study, logger: MlflowLogger) -> str:
    summary = write_report(study.directory)
    artifacts = {name: study.directory / name for name in (*TABLE_FILES, METADATA_FILE)}
    output = OutputDirectory(report_folder(study.directory))
    content_hashes = hash_files([*artifacts.values(), output.path / "index.html"])
    artifacts |= {f"report/{name}": output.path / name for name in output.list_unmodified_outputs()}
    logger.log_report(artifacts, hash_values(list(content_hashes.values())))
    return summary
