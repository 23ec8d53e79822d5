"""Reads a study's results.csv and study.json, and indexes the scores for a report."""

import gzip
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from pathal.common.csv_io import unescape_cell
from pathal.common.errors import ReportError, format_truncated_list
from pathal.common.study_format import (
    FORMAT_VERSION,
    FULLY_SUPERVISED,
    MERGED_TEST_PREFIX,
    METADATA_FILE,
    RESULT_COLUMNS,
    RESULTS_FILE,
    STUDY_COLUMNS,
    StudyMetadata,
    flatten_config,
)
from pathal.common.validation import format_validation_error
from pathal.reports.options import ReportOptions
from pathal.reports.text_formatting import format_list, pluralize_noun

_RUN_KEY = ["strategy", "seed"]
_ROUND_KEY = [*_RUN_KEY, "round"]
_SERIES_KEY = ["cohort", "class", "metric"]
_TEXT_COLUMNS = [*STUDY_COLUMNS, "strategy", *_SERIES_KEY]
_OPTIONAL_COLUMNS = ["units", "tiles", "mm2"]
_MAX_RESULTS_MEGABYTES = 2000
_CSV_HINT = (
    "Save it with commas as delimiters and with decimal points, or delete it and repeat the "
    "study's `pathal run` command"
)


@dataclass(frozen=True)
class TaskTerms:
    """The terms that differ between segmentation and patch classification reports."""

    metric: str  # The primary metric's name in results.csv.
    split_unit: str  # The unit of the split, and the default query unit.
    image_unit: str


_TASKS = (
    TaskTerms("dice", split_unit="patient", image_unit="tile"),
    TaskTerms("accuracy", split_unit="patch", image_unit="patch"),
)
# The label of each score in results.csv, and a short one for a single class or a narrow column.
METRIC_LABELS = {
    "dice": ("macro foreground Dice", "Dice"),
    "iou": ("macro foreground IoU", "IoU"),
    "dice_with_background": ("macro Dice with background", "Dice with background"),
    "pixel_accuracy": ("pixel accuracy", "pixel accuracy"),
    "accuracy": ("accuracy", "accuracy"),
    "balanced_accuracy": ("balanced accuracy", "balanced accuracy"),
}


@dataclass(frozen=True, eq=False)
class StudyResults:
    """The rows of a study's results.csv, with the metadata of its study.json."""

    directory: Path
    rows: pd.DataFrame
    metadata: StudyMetadata = field(default_factory=StudyMetadata)
    selected_metric: str | None = None
    _curve_cache: dict[tuple[str, str, str], pd.DataFrame] = field(default_factory=dict, init=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The study's config, flattened to dotted keys such as `budget.query`."""
        return flatten_config(self.metadata.config)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The `facts` of study.json, with the dataset, learner and preset of results.csv."""
        return {key: self.rows[key].iloc[0] for key in STUDY_COLUMNS} | self.metadata.facts

    @cached_property
    def saved_options(self) -> ReportOptions:
        """The `[report]` settings that were saved with the study."""
        defaults = {"cohort": "validation"} if self.facts["preset"] == "shal-paper" else {}
        try:
            return ReportOptions.model_validate(self.metadata.config.get("report", defaults))
        except ValidationError as error:
            raise ReportError(
                f"{self.directory / METADATA_FILE}: unsupported report settings "
                f"({format_validation_error(error, ReportOptions, 'report.')}); "
                "upgrade pathal to open it"
            ) from error

    @property
    def dataset_name(self) -> str:
        """The display name of the dataset; for the `folder` dataset, the name of its directory."""
        name, directory = str(self.facts["dataset"]), Path(self.config.get("data") or "")
        return directory.name if name == "folder" and directory.name.strip(".") else name

    @property
    def is_synthetic(self) -> bool:
        return bool(self.facts.get("synthetic", self.facts["dataset"].startswith("synthetic")))

    @property
    def has_fixed_split(self) -> bool:
        return self.config.get("split.per_seed") is False

    @property
    def has_clicks(self) -> bool:
        return not self.get_curves("query", "clicks").empty

    @cached_property
    def is_open_set(self) -> bool:
        """Whether the pool contains patches of non-target classes."""
        has_only_targets = (self.get_values("query", "target_ratio") == 1).any()
        return not self.get_curves("query", "recall").empty and not has_only_targets

    @property
    def data_key(self) -> str:
        """A key that is equal for studies of the same tiles and labels."""
        values = [self.facts.get(key) for key in ("dataset", "classes", "unannotated")]
        return repr([*values, self.metadata.fingerprints.get("data")])

    @cached_property
    def task(self) -> TaskTerms:
        metrics = set(self.rows.metric.unique())
        return next(task for task in _TASKS if task.metric in metrics)

    @property
    def metric(self) -> str:
        """The reported score's name in results.csv."""
        return self.selected_metric or self.task.metric

    @property
    def metric_label(self) -> str:
        return METRIC_LABELS[self.metric][0]

    @property
    def short_metric_label(self) -> str:
        return METRIC_LABELS[self.metric][1]

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics in `METRIC_LABELS` that the study recorded."""
        cohort = self.internal_cohort
        return [name for name in METRIC_LABELS if (cohort, "all", name) in self._row_indices]

    @cached_property
    def cohorts(self) -> list[str]:
        """The scored cohorts, excluding the test split's copies with merged classes."""
        names = {cohort for cohort, _, metric in self._row_indices if metric == self.task.metric}
        return sorted(names - {MERGED_TEST_PREFIX + name for name in names})

    @property
    def internal_cohort(self) -> str:
        return "test" if "test" in self.cohorts else "validation"

    @property
    def external_cohorts(self) -> list[str]:
        return [name for name in self.cohorts if name not in ("test", "validation")]

    @property
    def query_unit(self) -> str:
        """The unit that a strategy selects: "patient", "tile", "point" or "patch"."""
        return str(self.facts.get("unit", self.task.split_unit))

    @cached_property
    def budget_unit(self) -> str:
        """The unit that the budget counts: the query unit or the task's image unit."""
        if self.config:
            counts_images = self.config.get("budget.unit") == "tile"
        else:
            counts_images = (self.rows.budget > self.rows.units).any()
        return self.task.image_unit if counts_images else self.query_unit

    @property
    def budget_label(self) -> str:
        """The plural of `budget_unit`, for display."""
        return pluralize_noun(self.budget_unit)

    @cached_property
    def strategies(self) -> list[str]:
        """The started and planned strategies, excluding the fully supervised baseline."""
        return sorted({*self.rows.strategy.unique(), *self.metadata.planned} - {FULLY_SUPERVISED})

    @cached_property
    def seeds(self) -> list[int]:
        """The started and planned seeds."""
        planned_seeds = [seed for seeds in self.metadata.planned.values() for seed in seeds]
        return sorted({*self.rows.seed.unique().tolist(), *planned_seeds})

    @cached_property
    def costs(self) -> pd.DataFrame:
        """The columns budget, units, tiles and mm2, indexed by strategy, seed and round."""
        return self.rows.groupby(_ROUND_KEY)[["budget", *_OPTIONAL_COLUMNS]].first()

    @cached_property
    def budgets(self) -> pd.Series[float]:
        """The mean budget of each round; a fraction of the pool's tiles can vary by seed."""
        return self.costs.budget.drop(FULLY_SUPERVISED, errors="ignore").groupby("round").mean()

    @property
    def rounded_budgets(self) -> list[int]:
        """The values of `budgets`, rounded to integers for display."""
        return [round(budget) for budget in self.budgets]

    @cached_property
    def budget_curves(self) -> pd.DataFrame:
        """The budgets, with one row per finished (strategy, seed) and one column per round."""
        return self.pivot_rounds(self.costs.budget)

    @cached_property
    def finished_runs(self) -> pd.MultiIndex:
        """The (strategy, seed) pairs that reached the last round or exhausted the pool."""
        costs = self.costs.drop(FULLY_SUPERVISED, errors="ignore")
        runs = costs.reset_index("round").groupby(_RUN_KEY).max()
        is_finished = runs["round"] >= self.facts.get("rounds", runs["round"].max())
        pool = self.facts.get("sizes", {}).get("pool", {})
        sizes = {self.task.image_unit: pool.get("tiles"), self.task.split_unit: pool.get("units")}
        is_finished |= runs.units == sizes.get(self.query_unit)
        return pd.MultiIndex.from_tuples(runs.index[is_finished], names=_RUN_KEY)

    @cached_property
    def _row_indices(self) -> dict[Any, Any]:
        return dict(self.rows.groupby(_SERIES_KEY, observed=True).indices)

    def find_unavailable_options(self, options: ReportOptions) -> dict[str, str]:
        """Return error messages by field name for an unavailable metric or budget in `options`."""
        choices: dict[str, Sequence[object]] = {
            "metric": self.metrics,
            "budget": self.rounded_budgets,
        }
        return {
            key: f"{self.directory} has no {key} {value}; choose from "
            f"{format_truncated_list(values, 40)}"
            for key, values in choices.items()
            if (value := getattr(options, key)) and value not in values
        }

    def check_options(self, options: ReportOptions) -> None:
        """Raise `ReportError` if the study lacks the metric or the budget of `options`."""
        if messages := self.find_unavailable_options(options):
            raise ReportError("\n".join(messages.values()))

    def find_missing_seeds(self, strategies: list[str]) -> dict[str, list[int]]:
        """Map each of `strategies` to its seeds without a finished run, omitting empty lists."""
        finished_runs = set(self.finished_runs)
        return {
            strategy: seeds
            for strategy in strategies
            if (seeds := [seed for seed in self.seeds if (strategy, seed) not in finished_runs])
        }

    def get_values(
        self, cohort: str, metric: str | None = None, class_name: str = "all"
    ) -> pd.Series[float]:
        """Return `metric` (default: `self.metric`), indexed by strategy, seed and round."""
        indices = self._row_indices.get((cohort, class_name, metric or self.metric), [])
        values: pd.Series[float] = self.rows.iloc[indices].set_index(_ROUND_KEY).value
        return values

    def pivot_rounds(self, values: pd.Series[float]) -> pd.DataFrame:
        """Reshape `values` to one row per finished (strategy, seed) and one column per round."""
        table = values.unstack("round").reindex(self.finished_runs, columns=self.budgets.index)
        # A run that exhausted its pool keeps its last value in the remaining rounds.
        return table.astype(float).ffill(axis=1).dropna(how="all")

    def get_curves(
        self, cohort: str, metric: str | None = None, class_name: str = "all"
    ) -> pd.DataFrame:
        """Return `metric` (default: `self.metric`) as a cached table of runs by rounds."""
        key = (cohort, metric or self.metric, class_name)
        if key not in self._curve_cache:
            self._curve_cache[key] = self.pivot_rounds(self.get_values(*key))
        return self._curve_cache[key]

    def get_supervised_scores(self, cohort: str, class_name: str = "all") -> pd.Series[float]:
        """Return the scores of the fully supervised baseline on `cohort`, indexed by seed."""
        return select_supervised_values(self.get_values(cohort, class_name=class_name))

    def list_classes(self, cohort: str, metric: str | None = None) -> list[str]:
        """Return the foreground classes that have `metric` on `cohort`, in label map order."""
        metric = metric or self.metric
        names = {key[1] for key in self._row_indices if (key[0], key[2]) == (cohort, metric)}
        names -= {"all", "background"}
        ordered_names = [name for name in self.facts.get("classes", []) if name in names]
        return ordered_names + sorted(names.difference(ordered_names))


def select_strategy_rows(table: pd.DataFrame, strategy: str) -> pd.DataFrame:
    """Return the rows of `strategy` in `table`, indexed by seed; empty if it has none."""
    if strategy not in table.index:
        return table.iloc[:0].droplevel("strategy")
    return pd.DataFrame(table.xs(strategy))


def select_supervised_values(values: pd.Series[float]) -> pd.Series[float]:
    """Return the fully supervised baseline's entries of `values`, indexed by seed."""
    is_supervised = values.index.get_level_values("strategy") == FULLY_SUPERVISED
    return values[is_supervised].groupby("seed").last()


def read_results(study_directory: Path) -> StudyResults:
    """Read and validate a study's results.csv, or else results.csv.gz, and its study.json if any.

    Args:
        study_directory: The output directory of `pathal run`.

    Returns:
        The results, which include at least one finished run.

    Raises:
        ReportError: If a file is unreadable or invalid, or no finished run has a score.
    """
    if study_directory.is_file():
        raise ReportError(f"{study_directory} is a file; expected a study directory")
    path = study_directory / RESULTS_FILE
    if not path.exists() and (compressed_path := path.with_suffix(".csv.gz")).exists():
        path = compressed_path
    with ReportError.wrap_file_errors(path, pd.errors.ParserWarning, EOFError, zlib.error):
        rows = _read_rows(path)
    results = StudyResults(study_directory, rows, _read_metadata(study_directory / METADATA_FILE))
    has_scores = rows.metric.isin([task.metric for task in _TASKS]).any()
    if not has_scores or results.get_curves(results.internal_cohort).empty:
        raise ReportError(
            f"{path}: no finished run has a test or validation score. Repeat the study's "
            "`pathal run` command to finish it"
        )
    return results


def _read_metadata(path: Path) -> StudyMetadata:
    if not path.exists():
        return StudyMetadata()
    with ReportError.wrap_file_errors(path):
        try:
            metadata = StudyMetadata.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise ValueError(
                f"corrupt file. Restore it, or move it away to report from {RESULTS_FILE} alone"
            ) from error
    if not 1 <= metadata.format <= FORMAT_VERSION:
        raise ReportError(
            f"{path}: unsupported format {metadata.format}; upgrade pathal to open it"
        )
    return metadata


def _read_rows(path: Path) -> pd.DataFrame:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        is_empty = not file.read(1)
        file.seek(_MAX_RESULTS_MEGABYTES << 20)  # The limit applies to the uncompressed size.
        if file.read(1):
            raise ValueError(f"larger than the limit of {_MAX_RESULTS_MEGABYTES} MB")
    header = pd.Index([]) if is_empty else pd.read_csv(path, nrows=0).columns
    if missing_columns := [name for name in RESULT_COLUMNS if name not in header]:
        raise ValueError(f"no column {format_list(missing_columns)}. {_CSV_HINT}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # A row has too many fields.
        rows = pd.read_csv(
            path,
            dtype=dict.fromkeys(_TEXT_COLUMNS, "category"),
            index_col=False,
            keep_default_na=False,  # "NA" is a valid class name.
            na_values=[""],
            low_memory=False,
        )
    rows = rows[list(RESULT_COLUMNS)].dropna(how="all")
    for name in _TEXT_COLUMNS:
        _check_rows(rows[name].isna(), f"has no {name}")
        rows[name] = rows[name].cat.rename_categories(unescape_cell)
    for name in rows.columns.drop(_TEXT_COLUMNS):
        numbers = pd.to_numeric(rows[name], errors="coerce")
        is_invalid = ~np.isfinite(numbers)
        if name in _OPTIONAL_COLUMNS:
            is_invalid &= rows[name].notna()
        _check_rows(is_invalid, f"has a {name} that is not a number")
        rows[name] = numbers
    row_key = _ROUND_KEY + _SERIES_KEY
    _check_rows(rows.duplicated(row_key), f"repeats an earlier row's {', '.join(row_key)}")
    if len(rows[list(STUDY_COLUMNS)].drop_duplicates()) > 1:
        raise ValueError(
            "contains more than one dataset, learner or preset. Keep each study in a separate "
            "directory, and pass the directories to `pathal compare`"
        )
    return rows.astype({"strategy": str, "seed": int, "round": int})


def _check_rows(is_invalid: Any, description: str) -> None:
    if is_invalid.any():
        raise ValueError(f"data row {is_invalid.idxmax() + 1} {description}. {_CSV_HINT}")
