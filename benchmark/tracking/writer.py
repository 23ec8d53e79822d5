"""Writes a study's runs to MLflow synchronously, and without duplicates."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy from mlflow.entities import Metric, Param, RunTag

from pathal.benchmark.config.schema import Role, get_keys_with_role
from pathal.benchmark.engine.tasks import TASKS
from pathal.benchmark.study.directory import Study
from pathal.benchmark.tracking import metrics
from pathal.benchmark.tracking.metrics import MetricPoint
from pathal.benchmark.tracking.store import TrackingStore
from pathal.common.hashing import hash_values
from pathal.common.study_format import (
    FULLY_SUPERVISED,
    SELECTIONS_FILE,
    STUDY_COLUMNS,
    StudyMetadata,
    flatten_config,
)

_MAX_PARAM_LENGTH = 6000
_STUDY_TAG, _TITLE_TAG = "pathal.study", "pathal.title"
_ROUND_COUNT_TAG, _CONTENT_HASH_TAG = "pathal.logged", "pathal.content"
_PARENT_TAG, _GIT_COMMIT_TAG = "mlflow.parentRunId", "mlflow.source.git.commit"
_SOURCE_TAG = "mlflow.source.name"  # the interface shows a commit only beside a source
_NO_CONTENT = "none"  # the content hash of a parent that only groups its children so far
_REPORT_TITLE = "report"


@dataclass(frozen=True)
class ParentRun:
    """A strategy or a tuning trial, whose seeds are its child runs.

    Attributes:
        name: The name in MLflow.
        directory_name: The name of its runs in the study directory.
        params: The nested parameters that it and its children add to those of the study.
        metrics: Summary values, such as the area under the curve.
        tags: Summary strings, such as the verdict.
    """

    name: str
    directory_name: str
    params: Mapping[str, Any]
    metrics: Mapping[str, float] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The run's identifier within the study, distinct from `name` and from `report`.

        `name` is no identifier, because a user can rename the run in MLflow.
        """
        return f"{self.name} all seeds"

    def get_child_title(self, seed: int) -> str:
        """Return the identifier and name of the child run with `seed`."""
        return f"{self.name} seed {seed}"


@dataclass
class _StoredRun:
    id: str
    start_milliseconds: int
    status: str
    tags: dict[str, str]


class RunWriter:
    """Writes the MLflow runs of `study`, and calls `on_response` after each response."""

    def __init__(
        self,
        study: Study,
        store: TrackingStore,
        experiment_name: str | None,
        on_response: Callable[[], None],
    ) -> None:
        self._study, self._metadata, self._on_response = study, study.read_metadata(), on_response
        self._client = store.create_client()
        experiment_name = experiment_name or f"pathal {self._metadata.facts['dataset']}"
        self._experiment_id = store.get_or_create_experiment(self._client, experiment_name)
        self._runs: dict[str, _StoredRun] = {}  # by title
        for run in self._fetch_runs():
            self._delete_run(run.data.tags[_TITLE_TAG])  # an older duplicate
            self._add_run(run)

    def log_child(self, parent: ParentRun, seed: int) -> None:
        """Log the saved rounds of `seed` that are not yet in MLflow, as a child run of `parent`."""
        if not (history := self._study.read_history(parent.directory_name, seed)):
            return
        start_time, end_time = metrics.get_time_range([history])
        if parent.title not in self._runs:
            tags = {_CONTENT_HASH_TAG: _NO_CONTENT}
            self._create_run(parent.title, parent.name, start_time, tags)
        title, parent_tags = (
            parent.get_child_title(seed),
            {_PARENT_TAG: self._runs[parent.title].id},
        )
        logged_count = int(self._get_tag(title, _ROUND_COUNT_TAG) or 0)
        logged_hash = hash_values(parent.params, history[:logged_count])
        if self._get_tag(title, _CONTENT_HASH_TAG) != logged_hash:
            # The run is new, was redone, or its logging was interrupted.
            tags = parent_tags | {"strategy": parent.params["strategy"], "seed": str(seed)}
            self._create_run(title, title, start_time, tags)
            logged_count = 0
        run = self._runs[title]
        self._set_tags(run, parent_tags)
        if logged_count == len(history):
            return
        points, is_finished = metrics.list_run_points(history, logged_count), history[-1]["last"]
        if is_finished and parent.directory_name != FULLY_SUPERVISED:
            metric = TASKS[self._metadata.facts["task"]].primary_metric
            for cohort, area in metrics.compute_areas(history, metric).items():
                points.append(MetricPoint(metrics.get_area_key(cohort), area, time=end_time))
        self._log_batch(run, {} if logged_count else self._get_params(parent, seed=seed), points)
        if is_finished:
            with TemporaryDirectory() as directory:
                tables = self._study.format_tables([(parent.directory_name, seed)])
                path = Path(directory, SELECTIONS_FILE)
                path.write_text(tables[SELECTIONS_FILE], "utf-8")
                self._client.log_artifact(run.id, str(path))
        self._set_status(run, "FINISHED" if is_finished else "RUNNING", end_time)
        content_hash = hash_values(parent.params, history)
        self._set_tags(run, {_ROUND_COUNT_TAG: str(len(history)), _CONTENT_HASH_TAG: content_hash})

    def log_parent(self, parent: ParentRun, seeds: Sequence[int]) -> None:
        """Log the runs of `seeds`, and `parent` with the mean curves of the finished ones."""
        histories = [self._study.read_history(parent.directory_name, seed) for seed in seeds]
        histories = [history for history in histories if history and history[-1]["last"]]
        content_hash = hash_values(parent.params, parent.metrics, parent.tags, histories)
        stored_hash = self._get_tag(parent.title, _CONTENT_HASH_TAG)
        start_time, end_time = metrics.get_time_range(histories)
        if stored_hash not in (content_hash, _NO_CONTENT):  # MLflow cannot change a logged value
            self._create_run(parent.title, parent.name, start_time, {})
        run = self._runs[parent.title]
        for seed in seeds:
            self.log_child(parent, seed)
        if stored_hash == content_hash:
            return
        self._set_tags(run, {_CONTENT_HASH_TAG: "", **parent.tags})
        points = [MetricPoint(key, value, time=end_time) for key, value in parent.metrics.items()]
        params = self._get_params(parent, seeds=len(histories))
        self._log_batch(run, params, points + metrics.list_mean_points(histories))
        self._set_status(run, "FINISHED" if histories else "KILLED", end_time)
        self._set_tags(run, {_CONTENT_HASH_TAG: content_hash})

    def log_report(self, artifacts: Mapping[str, Path], version: str) -> None:
        """Replace the run `report` by one with `artifacts`, unless it has the same `version`."""
        if self._get_tag(_REPORT_TITLE, _CONTENT_HASH_TAG) == version:
            return
        run = self._create_run(_REPORT_TITLE, _REPORT_TITLE, None, {})
        for name, path in artifacts.items():
            self._client.log_artifact(run.id, str(path), name.rpartition("/")[0] or None)
            self._on_response()
        self._set_status(run, "FINISHED")
        self._set_tags(run, {_CONTENT_HASH_TAG: version})

    def delete_other_runs(self, titles: Collection[str]) -> None:
        """Delete the study's MLflow runs, except the report and those with one of `titles`."""
        for title in self._runs.keys() - {_REPORT_TITLE, *titles}:
            self._delete_run(title)

    def terminate_runs(self, status: str) -> None:
        """Set the status of each RUNNING MLflow run of the study to `status`."""
        for run in self._runs.values():
            if run.status == "RUNNING":
                self._set_status(run, status)

    def _fetch_runs(self) -> list[Any]:
        """Return the MLflow runs of this study, oldest first."""
        query, runs, token = f"tags.`{_STUDY_TAG}` = '{self._metadata.id}'", list[Any](), None
        while True:
            self._on_response()
            page = self._client.search_runs(
                [self._experiment_id], query, max_results=200, page_token=token
            )
            runs += [run for run in page if _TITLE_TAG in run.data.tags]
            if not (token := page.token):
                return runs[::-1]

    def _get_params(self, parent: ParentRun, **extra_params: int) -> dict[str, Any]:
        params = {key: self._metadata.facts[key] for key in STUDY_COLUMNS}
        params |= {key: self._metadata.config[key] for key in get_keys_with_role(Role.LOGGED)}
        return params | dict(parent.params) | extra_params

    def _get_tag(self, title: str, key: str) -> str | None:
        return self._runs[title].tags.get(key) if title in self._runs else None

    def _add_run(self, run: Any) -> _StoredRun:
        info, tags = run.info, dict(run.data.tags)
        self._runs[tags[_TITLE_TAG]] = _StoredRun(info.run_id, info.start_time, info.status, tags)
        return self._runs[tags[_TITLE_TAG]]

    def _create_run(
        self, title: str, name: str, start_time: float | None, tags: dict[str, str]
    ) -> _StoredRun:
        self._delete_run(title)
        tags = tags | _get_environment_tags(self._metadata)
        tags |= {_STUDY_TAG: self._metadata.id, _TITLE_TAG: title, _SOURCE_TAG: "pathal"}
        run = self._client.create_run(self._experiment_id, _to_milliseconds(start_time), tags, name)
        self._on_response()
        return self._add_run(run)

    def _delete_run(self, title: str) -> None:
        """Soft-delete the run `title` if it exists. The user can restore it in MLflow."""
        if run := self._runs.pop(title, None):
            if run.status == "RUNNING":
                self._set_status(run, "KILLED")
            self._client.delete_run(run.id)
            self._on_response()

    def _set_status(self, run: _StoredRun, status: str, end_time: float | None = None) -> None:
        if status != "RUNNING":
            self._client.set_terminated(run.id, status, _to_milliseconds(end_time))
        elif run.status != status:
            self._client.update_run(run.id, status)
        run.status = status
        self._on_response()

    def _log_batch(
        self, run: _StoredRun, params: Mapping[str, Any], points: list[MetricPoint]
    ) -> None:
        # Each value has a fixed timestamp, so logging it again adds no row.
        entities = [
            Metric(metrics.shorten_key(key), float(value), timestamp, step)
            for key, value, step, time in points
            for timestamp in [_to_milliseconds(time) or run.start_milliseconds]
        ]
        escaped_params = [
            Param(
                metrics.shorten_key(metrics.escape_key(key, "._")), str(value)[:_MAX_PARAM_LENGTH]
            )
            for key, value in flatten_config(params).items()
        ]
        self._client.log_batch(run.id, entities, escaped_params)
        self._on_response()

    def _set_tags(self, run: _StoredRun, tags: dict[str, str]) -> None:
        if changed_tags := [RunTag(*item) for item in tags.items() - run.tags.items()]:
            self._client.log_batch(run.id, tags=changed_tags)
            run.tags |= tags
            self._on_response()


def _get_environment_tags(metadata: StudyMetadata) -> dict[str, str]:
    """Return the library versions and git commit in `metadata` as MLflow tags.

    Distinct values from several environments are joined with commas.
    """
    values: dict[str, dict[str, None]] = {}
    for environment in metadata.environments:
        tags = flatten_config(environment.get("versions", {}), "version.")
        for key, value in (tags | {_GIT_COMMIT_TAG: environment.get("git_commit")}).items():
            if value:
                values.setdefault(key, {})[value] = None
    return {key: ", ".join(texts) for key, texts in values.items()}


def _to_milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
