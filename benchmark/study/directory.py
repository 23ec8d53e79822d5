"""Reads and writes a study directory: its metadata, run files, tables and locks."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from pathal.benchmark.config.loading import resolve_paths
from pathal.benchmark.engine.tasks import TASKS
from pathal.common.atomic_io import OutputDirectory, write_text_atomically
from pathal.common.csv_io import format_csv
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.study_format import (
    DIAGNOSTICS_DIRECTORY,
    FORMAT_VERSION,
    FULLY_SUPERVISED,
    METADATA_FILE,
    PATIENT_RESULT_COLUMNS,
    PATIENT_RESULTS_FILE,
    RESULT_COLUMNS,
    RESULTS_FILE,
    SELECTION_COLUMNS,
    SELECTIONS_FILE,
    STUDY_COLUMNS,
    RoundRecord,
    StudyMetadata,
    list_patient_scores,
)

Run = tuple[str, int]  # strategy name and seed

TABLE_FILES = (RESULTS_FILE, SELECTIONS_FILE, PATIENT_RESULTS_FILE)
_BACKUP_FILE = ".study-spare.json"  # the run files are unusable without the metadata
_FORMAT_1_KEYS = {"id", "planned", "config", "facts", "fingerprints", "strategies", "environments"}


@dataclass(frozen=True)
class Study:
    """Provides access to the files of a study directory, which need not exist yet."""

    directory: Path

    @property
    def models_directory(self) -> Path:
        """The model cache directory `models/ID`; the id separates studies that share `models`."""
        return self.directory / "models" / self.read_metadata().id

    def get_diagnostics_directory(self, name: str) -> Path:
        """Return the diagnostics directory of the strategy `name`."""
        return self.directory / DIAGNOSTICS_DIRECTORY / name

    def get_run_path(self, name: str, seed: int) -> Path:
        """Return the path of the file that holds the rounds of strategy `name` with `seed`."""
        return self.directory / "runs" / name / f"seed-{seed}.json"

    def get_model_path(self, name: str, seed: int) -> Path:
        """Return the path of a run's last model, which is deleted together with the run."""
        return self.get_run_path(name, seed).with_suffix(".safetensors")

    def has_metadata(self) -> bool:
        """Return whether `study.json`, valid or not, or a valid backup of it exists."""
        has_file = (self.directory / METADATA_FILE).exists(follow_symlinks=False)
        return has_file or _read_valid_metadata(self.directory / _BACKUP_FILE) is not None

    def read_metadata(self) -> StudyMetadata:
        """Read `study.json`, or its backup if it is missing.

        Relative paths, as an export has them, are resolved against the study directory.

        Raises:
            StudyError: If neither exists, or the file fails its checksum or has a newer format.
        """
        path, backup_path = self.directory / METADATA_FILE, self.directory / _BACKUP_FILE
        if not self.has_metadata():
            raise StudyError(f"{self.directory}: not a study, as it has no {METADATA_FILE}")
        if metadata := _read_valid_metadata(path if path.exists() else backup_path):
            metadata.config = resolve_paths(metadata.config, self.directory)
            for record in metadata.user_modules.values():
                record["path"] = str(self.directory.absolute() / record["path"])
            return metadata
        if _read_valid_metadata(backup_path):
            raise StudyError(
                f"{path}: edited or corrupt, so it is not overwritten. Move it away; pathal has a "
                "backup"
            )
        raise StudyError(
            f"{path}: not written by pathal, or modified since. Restore it from a copy, or pass "
            "another --out"
        )

    def write_metadata(self, metadata: StudyMetadata) -> None:
        """Write `metadata` to `study.json` and to its backup file."""
        text = format_metadata(metadata)
        for path in (self.directory / METADATA_FILE, self.directory / _BACKUP_FILE):
            if not path.exists() or path.read_bytes() != text.encode():
                write_text_atomically(path, text)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the study directory, or raise a `StudyError` if it is already locked."""
        with StudyError.wrap_file_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = self._get_lock("study").acquire(timeout=0)
        except Timeout:
            raise StudyError(f"{self.directory} is in use by another pathal command") from None
        with lock:
            yield

    def get_run_lock(self, name: str, seed: int) -> BaseFileLock:
        """Return the file lock of the run (`name`, `seed`).

        Each run has a lock, because workers and SLURM tasks can outlive the study's lock.
        """
        return self._get_lock(f"{name}-{seed}")

    def get_metadata_lock(self) -> BaseFileLock:
        """Return the lock to hold while updating `study.json`, which workers also write."""
        return self._get_lock("metadata")

    def list_runs(self) -> list[Run]:
        """Return the planned runs that have a run file. Other files under `runs/` are ignored."""
        planned = self.read_metadata().planned if self.has_metadata() else {}
        runs = [(name, seed) for name, seeds in planned.items() for seed in seeds]
        return sorted(run for run in runs if self.get_run_path(*run).exists())

    def read_history(self, name: str, seed: int) -> list[RoundRecord]:
        """Return the saved rounds of the run (`name`, `seed`), or raise `StudyError` if corrupt."""
        if not (path := self.get_run_path(name, seed)).exists():
            return []
        try:
            history = json.loads(path.read_bytes())
        except ValueError:
            history = None
        if not (isinstance(history, list) and history and all(map(_is_round_record, history))):
            raise StudyError(
                f"{path}: corrupt, or not written by pathal. Move it away, and repeat the "
                "`pathal run` or `pathal tune` command to redo that run"
            )
        return history

    def is_finished(self, name: str, seed: int) -> bool:
        """Return whether the last round of the run (`name`, `seed`) has been saved."""
        return any(record["last"] for record in self.read_history(name, seed))

    def filter_unfinished(self, runs: Iterable[Run]) -> list[Run]:
        """Return those of `runs` whose last round has not been saved."""
        return [run for run in runs if not self.is_finished(*run)]

    def append_round(self, name: str, seed: int, record: RoundRecord) -> None:
        """Append `record` to the run's file atomically."""
        history = [*self.read_history(name, seed), record]
        write_text_atomically(self.get_run_path(name, seed), json.dumps(history))

    def format_tables(self, runs: Sequence[Run]) -> dict[str, str]:
        """Return the text of each of `TABLE_FILES` for `runs`, by file name."""
        metadata = self.read_metadata()
        metric = TASKS[metadata.facts["task"]].primary_metric
        study_cells = [metadata.facts[column] for column in STUDY_COLUMNS]
        results: list[list[Any]] = []
        selections: list[list[Any]] = []
        patient_results: list[list[Any]] = []
        for name, seed in sorted(runs):
            for round, record in enumerate(self.read_history(name, seed), 1):
                costs = [record["budget"], record["units"], record["tiles"], record["mm2"]]
                for score in sorted(record["scores"]):
                    results.append([*study_cells, name, seed, round, *costs, *score])
                for *keys, value in list_patient_scores(record):
                    patient_results.append([name, seed, round, costs[0], *keys, metric, value])
                if name != FULLY_SUPERVISED:
                    for rank, selection in enumerate(record["picks"].items(), 1):
                        selections.append([name, seed, round, rank, *selection])
        tables = {
            RESULTS_FILE: format_csv(RESULT_COLUMNS, results),
            SELECTIONS_FILE: format_csv(SELECTION_COLUMNS, selections),
        }
        if metadata.has_patient_scores:
            tables[PATIENT_RESULTS_FILE] = format_csv(PATIENT_RESULT_COLUMNS, patient_results)
        return tables

    def write_tables(self) -> None:
        """Write `TABLE_FILES` from all run files."""
        for name, text in self.format_tables(self.list_runs()).items():
            self.write_table(name, text)

    def write_table(self, name: str, text: str) -> None:
        """Write `text` to the file `name`, raising an error if it conflicts with a user file."""
        output = OutputDirectory(self.directory)
        output.adopt_identical_file(name, text)  # a copied study may lack the output manifest
        output.write_file(name, text)

    def _get_lock(self, name: str) -> BaseFileLock:
        return FileLock(self.directory / ".pathal-locks" / name)


def format_metadata(metadata: StudyMetadata) -> str:
    """Return `metadata` as the text of `study.json`, with a checksum that detects edits."""
    content = metadata.model_dump(exclude_none=True) | {"format": FORMAT_VERSION}
    content = json.loads(json.dumps(content))  # the checksum covers the values as read back
    return json.dumps(content | {"checksum": hash_values(content)}, indent=1) + "\n"


def _is_round_record(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= RoundRecord.__required_keys__


def _read_valid_metadata(path: Path) -> StudyMetadata | None:
    """Return the metadata in `path`, or None if the file is missing or fails its checksum."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return None
    if content["format"] > FORMAT_VERSION and "id" in content:
        raise StudyError(f"{path}: has format {content['format']}; upgrade pathal to open it")
    if content["format"] == 1:  # format 1 has no checksum
        is_valid = content.keys() >= _FORMAT_1_KEYS
    else:
        is_valid = content.pop("checksum", None) == hash_values(content)
    try:
        return StudyMetadata.model_validate(content) if is_valid else None
    except ValidationError:
        return None
