"""Ranks strategies over several studies, groups comparable studies, and labels the studies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from pathal.reports.comparison import DEFAULT_CONTROL, StrategyComparison, align_seeds
from pathal.reports.options import ReportOptions
from pathal.reports.results import StudyResults, select_strategy_rows
from pathal.reports.statistics import CensoredSamples, compute_cost_to_target
from pathal.reports.text_formatting import describe_seeds, format_list, pluralize_noun

type StudiesByLabel = dict[str, StrategyComparison]

_UNITS_BY_DESCENDING_SIZE = ("patient", "tile", "point", "patch")
_PREFERRED_BASELINE = "shal"  # The published method for patient-level queries.
# These top-level config keys change no score, or are covered by another part of the label.
_NON_LABEL_KEYS = {
    "strategies", "strategy", "workers", "report", "tracking", "slurm", "ceiling", "data",
    "dataset", "learner", "seeds", "first_seed",
}  # fmt: skip


@dataclass(frozen=True)
class ComparableStudies:
    """Studies of the same data and learner, whose costs for one target score are comparable."""

    studies: StudiesByLabel
    against: str | None

    @property
    def dataset(self) -> str:
        return next(iter(self.studies.values())).results.dataset_name

    @cached_property
    def supervised_scores(self) -> pd.Series[float]:
        """The per-seed scores of the best fully supervised baseline, which sets a common target."""
        candidates = [study.supervised_scores for study in self.studies.values()]
        return max(candidates, key=lambda scores: scores.mean() if len(scores) else -1)

    @cached_property
    def baseline(self) -> tuple[str, str]:
        """The study label and the strategy whose cost is the numerator of each cost ratio."""

        def get_sort_key(label: str) -> tuple[int, bool, bool]:
            results = self.studies[label].results
            has_noise = bool(results.config.get("oracle.noise"))
            has_initial_strategy = results.config.get("budget.first", "random") != "random"
            unit_rank = _UNITS_BY_DESCENDING_SIZE.index(results.query_unit)
            return unit_rank, has_noise, has_initial_strategy

        labels = sorted(self.studies, key=get_sort_key)
        for label in labels:
            if self.against and self.against in self.studies[label].ranked_methods:
                return label, self.against
        study = self.studies[labels[0]]
        names = (_PREFERRED_BASELINE, study.control, *study.ranked_methods)
        return labels[0], next(name for name in names if name in study.ranked_methods)

    @property
    def has_ratios(self) -> bool:
        """Whether a target score exists, and the baseline's study and another recorded clicks."""
        labels = [label for label, study in self.studies.items() if study.results.has_clicks]
        return len(labels) > 1 and self.baseline[0] in labels and len(self.supervised_scores) > 0

    def estimate_cost_ratio(
        self, label: str, strategy: str, metric: str, target_fraction: float
    ) -> CensoredSamples | None:
        """Estimate the ratio of the baseline's cost to the cost of `strategy`, on shared seeds.

        Args:
            label: The label of the strategy's study.
            strategy: The strategy's name in results.csv.
            metric: The cost metric, a key of `COST_LABELS`.
            target_fraction: The target score, as a fraction of `supervised_scores`.

        Returns:
            The bootstrap samples of the ratio, or None if there is no shared seed.
        """
        tables = []
        for study_label, name in (label, strategy), self.baseline:
            study = self.studies[study_label]
            costs = study.results.get_curves("query", metric)
            tables += [select_strategy_rows(table, name) for table in (study.curves, costs)]
        *tables, scores = align_seeds(*tables, self.supervised_scores)
        curves, costs, baseline_curves, baseline_costs = tables
        if scores.empty:
            return None
        targets = scores.iloc[:, 0] * target_fraction
        baseline_cost = compute_cost_to_target(baseline_curves, baseline_costs, targets)
        return baseline_cost / compute_cost_to_target(curves, costs, targets)


@dataclass(frozen=True)
class MultiStudyComparison:
    """The strategy comparisons of several studies, and the ranks of the methods over them."""

    studies: StudiesByLabel
    options: ReportOptions

    @property
    def control(self) -> str:
        """The strategy that wins and losses are counted against."""
        return self.options.against or DEFAULT_CONTROL

    @property
    def control_name(self) -> str:
        """The display name of `control`."""
        return self.options.get_display_name(self.control)

    @cached_property
    def _centered_aulc(self) -> pd.DataFrame:
        """The centered AULC by method (rows) and study (columns); NaN without a finished run."""
        columns = {
            label: study.centered_aulc[study.methods] for label, study in self.studies.items()
        }
        return pd.DataFrame(columns).dropna(how="all")

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """Each method's rank within each study, where 1 is the highest AULC; ties are averaged."""
        return self._centered_aulc.rank(ascending=False)

    @cached_property
    def mean_ranks(self) -> pd.Series[float]:
        """The mean rank over studies of each method that finished a run in every study.

        Only these methods are ranked, because ranks within different sets are not comparable.
        """
        complete_rows = self._centered_aulc.dropna()
        if len(complete_rows) < 2:
            return pd.Series(dtype=float)
        return complete_rows.rank(ascending=False).mean(axis=1).sort_values(kind="stable")

    @cached_property
    def methods(self) -> list[str]:
        """The methods in the order of `options.strategies`, else by mean rank, unranked last."""
        quantiles = ((self.ranks - 0.5) / self.ranks.count()).mean(axis=1)
        quantiles = quantiles.sort_values(kind="stable")
        requested = [*self.options.strategies, self.control] if self.options.strategies else []
        names = dict.fromkeys([*requested, *self.mean_ranks.index, *quantiles.index])
        return [name for name in names if name in self.ranks.index]

    @cached_property
    def comparable_groups(self) -> list[ComparableStudies]:
        """A partition of the studies by data, cohort, learner and encoder."""

        def get_group_key(study: StrategyComparison) -> object:
            results = study.results
            encoder = [results.config.get(key) for key in ("encoder.name", "encoder.weights")]
            encoder.append(bool(results.config.get("encoder.fast")))  # absent in earlier formats
            return results.data_key, study.cohort, results.facts["learner"], encoder

        groups = self.group_studies(get_group_key)
        return [ComparableStudies(studies, self.options.against) for studies in groups]

    def format_caption(
        self, description: str, metric_label: str = "", has_means: bool = True
    ) -> str:
        """Return a caption: `description`, then the metrics, cohorts and finished seed counts."""
        studies = self.studies.values()
        metrics = dict.fromkeys(study.results.metric_label for study in studies)
        label = metric_label or " or ".join(metrics)
        cohorts = format_list(list(dict.fromkeys(study.cohort for study in studies)))
        if any(study.results.is_synthetic for study in studies):
            cohorts += " (with synthetic data)"
        seed_counts = [count for study in studies for count in study.seed_counts.values()]
        seeds = describe_seeds(seed_counts, self.options.errorbar, has_means)
        source = "" if metric_label else f" on {cohorts}"
        return f"{description}. {label[0].upper()}{label[1:]}{source}; {seeds}."

    def group_studies(
        self, get_key: Callable[[StrategyComparison], object]
    ) -> list[StudiesByLabel]:
        """Partition the studies by the `repr` of `get_key(study)`, preserving their order."""
        groups: dict[str, StudiesByLabel] = defaultdict(dict)
        for label, study in self.studies.items():
            groups[repr(get_key(study))][label] = study
        return list(groups.values())

    def list_test_signs(self, method: str) -> list[int]:
        """Return the sign (1, 0 or -1) of each study's test of `method` against `control`."""
        return [
            study.control_differences[method].sign
            for study in self.studies.values()
            if study.control == self.control
            and method in study.control_differences
            and study.control_differences[method].estimate.count
        ]


class _LabelPart(NamedTuple):
    text: str
    is_default: bool = False  # A default value is omitted if the label has another part.


def generate_study_labels(studies: Sequence[StudyResults]) -> list[str]:
    """Label each of `studies` with the settings that distinguish it from the others."""
    primary_parts = [_get_primary_label_parts(study) for study in studies]
    varying_keys = [
        key
        for key in dict.fromkeys(key for parts in primary_parts for key in parts)
        if len({parts[key] for parts in primary_parts if key in parts}) > 1
    ]
    labels = []
    for parts in primary_parts:
        varying_parts = [parts[key] for key in varying_keys if key in parts]
        non_default_parts = [part for part in varying_parts if not part.is_default]
        labels.append([part.text for part in non_default_parts or varying_parts])
    secondary_parts = [_get_secondary_parts(study) for study in studies]
    _disambiguate_labels(labels, secondary_parts, range(len(studies)))
    return [
        ", ".join(label) or study.facts["dataset"]
        for label, study in zip(labels, studies, strict=True)
    ]


def _get_primary_label_parts(study: StudyResults) -> dict[str, _LabelPart]:
    """Return the label parts of `study` that are shown whenever they differ between studies."""
    parts = {key: _LabelPart(study.facts[key]) for key in ("dataset", "learner")}
    if "encoder.name" in study.config and study.facts["learner"] == "probe":
        parts["encoder"] = _LabelPart(study.config["encoder.name"])
    if study.task.image_unit != study.task.split_unit:
        parts["query"] = _LabelPart(pluralize_noun(study.query_unit))
    noise = study.config.get("oracle.noise")
    parts["noise"] = _LabelPart(f"noise {noise:g}" if noise else "no noise", not noise)
    initial_strategy = study.config.get("budget.first") or "random"
    parts["first"] = _LabelPart(f"{initial_strategy} first", initial_strategy == "random")
    return parts


def _get_secondary_parts(study: StudyResults) -> dict[str, str]:
    """Return the label parts of `study` that disambiguate equal labels, most informative first."""
    parts = {"preset": f"preset {study.facts['preset']}", "unit": f"budget in {study.budget_label}"}
    for key, value in study.config.items():
        if key.split(".")[0] not in _NON_LABEL_KEYS:
            parts[key] = f"{key}={'/'.join(map(str, value)) if isinstance(value, list) else value}"
    parts["seeds"] = f"seeds {study.seeds[0]} to {study.seeds[-1]}"
    return parts | {"name": study.directory.resolve().name, "path": str(study.directory)}


def _disambiguate_labels(
    labels: list[list[str]], parts: list[dict[str, str]], indices: Sequence[int]
) -> None:
    """Recursively extend equal `labels` at `indices` with the first of `parts` that differs."""
    groups = defaultdict(list)
    for index in indices:
        groups[tuple(labels[index])].append(index)
    for group in groups.values():
        for key in parts[group[0]]:
            values = {parts[index].get(key) for index in group}
            # A key that some studies lack comes from a newer version or from another learner.
            if len(values) > 1 and None not in values:
                for index in group:
                    labels[index].append(parts[index][key])
                _disambiguate_labels(labels, parts, group)
                break
