"""Locates and opens the MLflow tracking store of a study, and formats its errors."""

import logging
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from urllib.parse import quote, unquote

from filelock import FileLock

from pathal.benchmark.config.schema import TrackingConfig
from pathal.common.atomic_io import write_atomically
from pathal.common.errors import StudyError

_SQLITE_PREFIX = "sqlite:///"
_DATABASE_FILE, _ARTIFACT_DIRECTORY = "mlflow.db", "mlflow-artifacts"
# This tag on MLflow's default experiment marks a database that pathal created.
_DEFAULT_EXPERIMENT_ID, _OWNER_TAG = "0", "pathal.store"
_RETRY_HINT = "repeat the command to log the missing runs"


@dataclass(frozen=True)
class TrackingStore:
    """An MLflow tracking store.

    Attributes:
        uri: The tracking URI, which may contain a password.
        study_directory: The study directory if the store is its `mlflow.db`, else None.
    """

    uri: str
    study_directory: Path | None

    @classmethod
    def from_config(cls, study_directory: Path, config: TrackingConfig) -> Self:
        """Use `config.uri`, else `MLFLOW_TRACKING_URI`, else `mlflow.db` in `study_directory`."""
        if uri := config.uri or os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(uri, None)
        directory = study_directory.resolve()
        return cls(_to_sqlite_uri(directory / _DATABASE_FILE), directory)

    @property
    def hint(self) -> str:
        """Text that tells the user how to view the runs."""
        if self.uri.startswith("http"):
            return "MLflow: the runs are on your tracking server"
        executable = shlex.quote(str(Path(sys.executable).with_name("mlflow")))
        uri = shlex.quote(self.uri) if self.study_directory else "YOUR_TRACKING_URI"
        return (
            f"MLflow: MLFLOW_DISABLE_TELEMETRY=true {executable} ui --backend-store-uri {uri}\n"
            'In its page, choose "Model training" and then the experiment.'
        )

    def create_client(self) -> Any:
        """Return an `MlflowClient`, after creating the store if it is a missing SQLite file.

        Raises:
            StudyError: If the study's `mlflow.db` is corrupt or was not created by pathal.
        """
        if self.uri.startswith(_SQLITE_PREFIX) and "?" not in self.uri:
            path = Path(unquote(self.uri.removeprefix(_SQLITE_PREFIX)))
            if not path.exists(follow_symlinks=False):
                _create_database(path)
            elif self.study_directory and not _is_created_by_pathal(path):
                raise StudyError(
                    f"{path} is corrupt, or was not created by pathal. Move it away, or name a "
                    f"store in tracking.uri, and {_RETRY_HINT}"
                )
        return import_client_class()(self.uri)

    def get_or_create_experiment(self, client: Any, name: str) -> str:
        """Return the id of the experiment `name`, or raise a `StudyError` if it was deleted."""
        # MLflow's default for a local database is ./mlruns in the working directory.
        directory = self.study_directory
        artifact_uri = (directory / _ARTIFACT_DIRECTORY).as_uri() if directory else None
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise StudyError(
                    f"the experiment {name!r} was deleted. Restore it in MLflow, or name another "
                    f"with --set tracking.experiment=NAME, and {_RETRY_HINT}"
                )
            experiment_id, location = str(experiment.experiment_id), experiment.artifact_location
            is_in_study = directory and location.endswith(f"/{_ARTIFACT_DIRECTORY}")
            if not is_in_study or location == artifact_uri:
                return experiment_id
            # The study was moved or copied, and MLflow cannot change an absolute artifact path.
            # Deleting the experiment would let `mlflow gc` remove the original study's artifacts.
            client.rename_experiment(experiment_id, f"{name} (before move {experiment_id})")
        try:
            return str(client.create_experiment(name, artifact_uri))
        except Exception:
            if experiment := client.get_experiment_by_name(name):  # another study was faster
                return str(experiment.experiment_id)
            raise

    def format_error(self, error: Exception) -> str:
        """Return the cause of `error` and a suggested fix, without any credentials of the URI."""
        if isinstance(error, StudyError):
            return str(error)
        if self.study_directory:
            path = self.study_directory / _DATABASE_FILE
            hint = f"Free disk space if the disk is full, or else move {path} away"
        elif self.uri.startswith("file:") or ":" not in self.uri:
            hint = "MLflow no longer supports file stores: set tracking.uri to sqlite:///FILE"
        else:
            hint = "Repair that store, or name another in tracking.uri"
        return f"{self._format_cause(error)}. {hint}, and {_RETRY_HINT}"

    def _format_cause(self, error: BaseException) -> str:
        if self.study_directory or not may_contain_credentials(self.uri):
            return str(error).partition("\n")[0][:200] or type(error).__name__
        # A library's message may quote any part of the URI, in any encoding.
        while error.__context__:
            error = error.__context__
        return str(getattr(error, "error_code", type(error).__name__))


def may_contain_credentials(uri: str) -> bool:
    """Return whether `uri` could have the form `user:password@host` or `?password=...`."""
    return "@" in uri or "?" in uri


def import_client_class() -> Any:
    """Import `MlflowClient`, with one retry per request and MLflow's own output disabled."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # its warnings quote the URI
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    return MlflowClient


def _to_sqlite_uri(path: Path) -> str:
    return f"{_SQLITE_PREFIX}{quote(str(path))}"


def _create_database(path: Path) -> None:
    """Atomically create an MLflow SQLite database at `path`, unless the file exists.

    MLflow cannot complete a partly initialised database. It also keeps the file open, which
    prevents a rename on Windows, so a copy is renamed.
    """
    with FileLock(path.with_name(f".{path.name}.lock")), _create_temporary_directory() as directory:
        if not path.exists(follow_symlinks=False):
            template_path = Path(directory, path.name)
            client = import_client_class()(_to_sqlite_uri(template_path))
            client.set_experiment_tag(_DEFAULT_EXPERIMENT_ID, _OWNER_TAG, "true")
            with write_atomically(path) as temporary_path:
                shutil.copyfile(template_path, temporary_path)


def _create_temporary_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="pathal-mlflow", ignore_cleanup_errors=True)


def _is_created_by_pathal(path: Path) -> bool:
    """Return whether the database at `path` has pathal's owner tag.

    A copy is inspected, because MLflow adds tables to any file that it opens.
    """
    if path.is_symlink() or not path.is_file():
        return False
    with _create_temporary_directory() as directory:
        copy_uri = _to_sqlite_uri(shutil.copyfile(path, Path(directory, path.name)))
        try:
            experiment = import_client_class()(copy_uri).get_experiment(_DEFAULT_EXPERIMENT_ID)
        except Exception:  # MLflow, SQLAlchemy and Alembic each raise their own types
            return False
    return _OWNER_TAG in experiment.tags
