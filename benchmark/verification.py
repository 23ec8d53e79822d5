"""Repeats the runs of a study with an empty cache, and compares them with the stored ones."""

import shutil
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pathal.benchmark.config.loading import RawConfig, merge_configs
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.execution.runs import RunScheduler
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.agreement import Agreement, compare_studies
from pathal.benchmark.study.directory import Run, Study
from pathal.benchmark.study.provenance import collect_provenance, format_data_table
from pathal.benchmark.study.resume import list_differences
from pathal.benchmark.study.user_code import find_edited_modules, unload_edited_modules
from pathal.common.cache import use_empty_cache
from pathal.common.errors import StudyError
from pathal.common.rng import create_rng
from pathal.common.study_format import (
    DATA_FILE,
    FULLY_SUPERVISED,
    SELECTIONS_FILE,
    StudyMetadata,
    flatten_config,
)

type MismatchKind = Literal["stale_table", "data", "rerun"]


@dataclass(frozen=True)
class Mismatch:
    """The first line in which a stored table differs from the recomputed one.

    Attributes:
        kind: "stale_table" if the table disagrees with the run files, "data" if `data.csv`
            disagrees with the dataset, and "rerun" if the repeated runs gave other results.
        path: The table's file.
        stored_line: The stored line, or None if the stored table is shorter.
        computed_line: The recomputed line, or None if the recomputed table is shorter.
    """

    kind: MismatchKind
    path: Path
    stored_line: str | None
    computed_line: str | None


@dataclass(frozen=True)
class VerificationResult:
    """The outcome of `verify_study`.

    Attributes:
        run_count: The number of finished runs in the study.
        repeated_run_count: The number of runs that were repeated.
        mismatch: The first line that differs where lines must be equal, if there is one.
        changes: Descriptions of the settings, code and environment that differ from the study's.
        agreement: The comparison within a tolerance, unless the comparison was exact.
    """

    run_count: int
    repeated_run_count: int = 0
    mismatch: Mismatch | None = None
    changes: list[str] = field(default_factory=list)
    agreement: Agreement | None = None


def verify_study(
    directory: Path, sample_size: int | None, overrides: RawConfig, tolerance: float | None
) -> VerificationResult:
    """Repeat finished runs of a study, and compare their selections, scores and verdicts.

    Args:
        directory: The study directory.
        sample_size: The number of runs to repeat, or None for all.
        overrides: Settings that replace the stored ones, such as the location of the data.
        tolerance: The largest accepted difference of a score, or None to require equal tables.

    Raises:
        StudyError: If the study holds tuning trials or no finished run, or a table is missing.
    """
    study = Study(directory)
    metadata = study.read_metadata()
    runs = [run for run in study.list_runs() if study.is_finished(*run)]
    if metadata.tuning:
        raise StudyError(f"{directory} holds tuning trials; verify the study of its tuned.toml")
    if not runs:
        raise StudyError(f"{directory}: no finished run to repeat")
    # This comparison is cheap, so it covers all runs regardless of `sample_size`.
    for name, text in study.format_tables(study.list_runs()).items():
        path = directory / name
        if mismatch := _find_mismatch("stale_table", path, _read_table(path), text):
            return VerificationResult(len(runs), mismatch=mismatch)

    indices = sorted(create_rng(0, "verify").permutation(len(runs))[:sample_size])
    sampled_runs = [runs[index] for index in indices]
    strategies = sorted({name for name, _ in sampled_runs} - {FULLY_SUPERVISED}) or ["random"]
    local_settings = {"strategies": strategies, "workers": None, "slurm": {"enabled": False}}
    config = resolve(**merge_configs(metadata.config, local_settings, overrides))
    unload_edited_modules(config)
    with use_empty_cache(), TemporaryDirectory(prefix="pathal-verify") as temporary_directory:
        context, path = ExperimentContext(config), directory / DATA_FILE
        if mismatch := _find_mismatch("data", path, _read_table(path), format_data_table(context)):
            return VerificationResult(len(runs), mismatch=mismatch)
        current = StudyMetadata(
            id=metadata.id, planned=metadata.planned, **collect_provenance(context)
        )
        repeat = Study(Path(temporary_directory))
        repeat.write_metadata(current)
        _repeat_runs(context, study, repeat, sampled_runs)
        mismatch, agreement = None, None
        if tolerance is None:
            mismatch = _compare_tables(study, repeat, sampled_runs)
        else:
            agreement = compare_studies(study, repeat, sampled_runs, tolerance)

    changes = list_differences(metadata, current)
    changes += [f"module {name} changed" for name in find_edited_modules(metadata, config)]
    changes += _list_environment_changes(metadata.environments, current.environments[0])
    return VerificationResult(len(runs), len(sampled_runs), mismatch, changes, agreement)


def _repeat_runs(context: ExperimentContext, study: Study, repeat: Study, runs: list[Run]) -> None:
    """Execute `runs` in `repeat`, and copy the other runs of `study`, which the verdicts need."""
    with RunScheduler(context, repeat) as scheduler:
        scheduler.execute_runs(sorted(runs, key=lambda run: run[1]))
    for run in set(study.list_runs()) - set(runs):
        repeat.get_run_path(*run).parent.mkdir(exist_ok=True)
        shutil.copyfile(study.get_run_path(*run), repeat.get_run_path(*run))
    repeat.write_tables()


def _compare_tables(study: Study, repeat: Study, runs: list[Run]) -> Mismatch | None:
    stored_tables, repeated_tables = study.format_tables(runs), repeat.format_tables(runs)
    # Another selection explains other scores, so it is reported first.
    mismatches = (
        _find_mismatch("rerun", study.directory / name, stored_tables[name], repeated_tables[name])
        for name in dict.fromkeys([SELECTIONS_FILE, *stored_tables])
    )
    return next(filter(None, mismatches), None)


def _read_table(path: Path) -> str:
    if not path.is_file():
        raise StudyError(
            f"NOT verified: {path} is missing. Repeat the study's `pathal run` command to write "
            "it again."
        )
    with StudyError.wrap_file_errors(path):
        return path.read_text(encoding="utf-8", errors="replace")


def _find_mismatch(kind: MismatchKind, path: Path, stored: str, computed: str) -> Mismatch | None:
    for stored_line, computed_line in zip_longest(stored.splitlines(), computed.splitlines()):
        if stored_line != computed_line:
            return Mismatch(kind, path, stored_line, computed_line)
    return None


def _list_environment_changes(recorded: list[dict[str, Any]], current: dict[str, Any]) -> list[str]:
    current_values = flatten_config(current)
    return [
        f"{key} was {value} and is now {current_values.get(key)}"
        for environment in recorded
        for key, value in flatten_config(environment).items()
        if current_values.get(key) != value
    ]
