"""Compares the scores and annotation costs of the strategies on one cohort of one study."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pathal.reports.options import ReportOptions
from pathal.reports.results import StudyResults, select_strategy_rows
from pathal.reports.statistics import (
    SIGNIFICANCE_LEVEL,
    CensoredSamples,
    CostRatio,
    MeanEstimate,
    apply_holm_correction,
    compute_aulc,
    compute_cost_ratio,
    compute_cost_to_target,
    estimate_mean,
)
from pathal.reports.text_formatting import describe_seeds, format_count

DEFAULT_CONTROL = "random"
TARGET_FRACTIONS = (0.90, 0.95)  # Target scores, as fractions of the fully supervised score.
COST_LABELS = {  # The display name of each cost metric of the cohort "query".
    "clicks": "clicks",
    "clicks_2px": "clicks at 2 px",
    "clicks_8px": "clicks at 8 px",
    "tiles_seen": "tiles seen",
}

type NamePair = tuple[str, str]


@dataclass(frozen=True)
class PairedDifference:
    """A mean difference over paired seeds, with its Holm-adjusted p-value."""

    estimate: MeanEstimate
    adjusted_p_value: float

    @property
    def sign(self) -> int:
        """The sign of the mean difference if it is significant, and otherwise 0."""
        return int(np.sign(self.estimate.mean)) if self.adjusted_p_value < SIGNIFICANCE_LEVEL else 0


@dataclass(frozen=True)
class StrategyComparison:
    """The ranking and the paired tests of the strategies on one cohort of `results`."""

    results: StudyResults
    cohort: str
    options: ReportOptions

    def select_cohort(self, cohort: str) -> StrategyComparison:
        """Return the comparison of the same strategies on `cohort`."""
        return self if cohort == self.cohort else replace(self, cohort=cohort)

    @property
    def control(self) -> str:
        """The strategy that the other strategies are tested against."""
        against = self.options.against
        return against if against and against in self.results.strategies else DEFAULT_CONTROL

    @property
    def control_name(self) -> str:
        """The display name of `control`."""
        return self.options.get_display_name(self.control)

    @property
    def cohort_text(self) -> str:
        """A description of `cohort` for captions, such as `the test split`."""
        is_split = self.cohort in ("test", "validation")
        return f"the {self.cohort} split" if is_split else f"the external cohort {self.cohort}"

    @property
    def curves(self) -> pd.DataFrame:
        """The reported score, with one row per (strategy, seed) and one column per round."""
        return self.results.get_curves(self.cohort)

    @cached_property
    def round_index(self) -> int:
        """The index of the round that `options.budget` selects."""
        budgets = self.results.rounded_budgets
        return budgets.index(self.options.budget or budgets[-1])

    @property
    def budget_text(self) -> str:
        """The budget at `round_index` with its unit, such as `50 patients`."""
        budget = self.results.rounded_budgets[self.round_index]
        return format_count(budget, self.results.budget_unit)

    @cached_property
    def seed_counts(self) -> dict[str, int]:
        """The number of finished seeds by strategy, omitting strategies with no finished run."""
        return {name: count for name in self.strategies if (count := self.aulc[name].count())}

    @cached_property
    def supervised_scores(self) -> pd.Series[float]:
        """The scores of the fully supervised baseline, indexed by seed; empty if it was not run."""
        return self.results.get_supervised_scores(self.cohort)

    @cached_property
    def aulc(self) -> pd.DataFrame:
        """The area under each learning curve, with one row per seed and one column per strategy."""
        aulc = pd.Series(compute_aulc(self.curves, self.results.budgets), self.curves.index)
        return aulc.unstack("strategy").reindex(columns=self.results.strategies)

    @cached_property
    def centered_aulc(self) -> pd.Series[float]:
        """Each strategy's mean AULC, centered within each seed because runs can be missing."""
        return self.aulc.sub(self.aulc.mean(axis=1), axis=0).mean().round(12)

    @cached_property
    def ranking(self) -> list[str]:
        """All strategies, in descending order of `centered_aulc`."""
        return list(self.centered_aulc.sort_values(ascending=False, kind="stable").index)

    @cached_property
    def strategies(self) -> list[str]:
        """The reported strategies: `options.strategies` and the control, or else `ranking`."""
        if not self.options.strategies:
            return self.ranking
        names = dict.fromkeys([*self.options.strategies, self.control])
        return [name for name in names if name in self.ranking]

    @cached_property
    def methods(self) -> list[str]:
        """The reported strategies, excluding ablations other than the control."""
        return [
            name
            for name in self.strategies
            if name == self.control or not find_ablated_method(name, self.strategies)
        ]

    @property
    def ranked_methods(self) -> list[str]:
        """The `methods` that have a finished run, in the order of `ranking`."""
        return [name for name in self.ranking if name in self.methods and name in self.seed_counts]

    @cached_property
    def variants(self) -> dict[str, list[str]]:
        """The variants of each method, such as `shal-no-fg` and `shal-tuned` for `shal`."""
        variants: dict[str, list[str]] = {}
        for name in self.strategies:
            if bases := [base for base in self.strategies if name.startswith(f"{base}-")]:
                variants.setdefault(min(bases, key=len), []).append(name)
        return variants

    @cached_property
    def control_differences(self) -> dict[str, PairedDifference]:
        """Each method's AULC minus the control's; empty if the control was not run."""
        if self.control not in self.methods:
            return {}
        pairs = [(name, self.control) for name in self.methods if name != self.control]
        return {name: value for (name, _), value in self._compare_pairs(pairs).items()}

    @cached_property
    def variant_differences(self) -> dict[str, PairedDifference]:
        """Each variant's AULC minus that of its base method."""
        pairs = [(name, base) for base, names in self.variants.items() for name in names]
        return {name: value for (name, _), value in self._compare_pairs(pairs).items()}

    @cached_property
    def _pairwise_differences(self) -> dict[NamePair, PairedDifference]:
        return self._compare_pairs(list(combinations(self.methods, 2)))

    def format_caption(
        self, description: str, source: str = "", metric_label: str = "", has_means: bool = True
    ) -> str:
        """Return a caption: `description`, then the metric, `source`, study and seed count."""
        results, source = self.results, source or self.cohort_text
        label = metric_label or results.metric_label
        study = f"{results.dataset_name}, learner {results.facts['learner']}"
        if results.is_synthetic:
            study = f"synthetic data: {study}"
        seeds = describe_seeds(self.seed_counts.values(), self.options.errorbar, has_means)
        return f"{description}. {label[0].upper()}{label[1:]} on {source} ({study}); {seeds}."

    def select_round(self, curves: pd.DataFrame, strategy: str) -> pd.Series[float]:
        """Return the values of `strategy` in `curves` at `round_index`, indexed by seed."""
        return select_strategy_rows(curves, strategy).iloc[:, self.round_index]

    def is_significantly_better(self, first: str, second: str) -> bool:
        """Return whether `first` has a higher AULC than `second`, Holm-corrected over all pairs."""
        if (first, second) in self._pairwise_differences:
            return self._pairwise_differences[first, second].sign > 0
        return first != second and self._pairwise_differences[second, first].sign < 0

    def estimate_cost_ratio(self, strategy: str) -> CostRatio | None:
        """Estimate the ratio of the control's cost to the cost of `strategy`.

        The result is None if they share no seed or the study has fewer than two rounds.
        """
        curves, control_curves = align_seeds(
            *(select_strategy_rows(self.curves, name) for name in (strategy, self.control))
        )
        if curves.empty or len(self.results.budgets) < 2:
            return None
        return compute_cost_ratio(curves, control_curves, self.results.budgets)

    def estimate_cost_to_target(
        self, strategy: str, costs: pd.DataFrame, target_scores: pd.Series[float]
    ) -> CensoredSamples | None:
        """Estimate the cost at which `strategy` reaches a target score.

        Args:
            strategy: The strategy's name in results.csv.
            costs: Cumulative costs, with one row per (strategy, seed) and one column per round.
            target_scores: The target score of each seed.

        Returns:
            The bootstrap samples of the cost, or None if no seed has a curve, costs and a target.
        """
        curves, costs, targets = align_seeds(
            *(select_strategy_rows(table, strategy) for table in (self.curves, costs)),
            target_scores,
        )
        return None if targets.empty else compute_cost_to_target(curves, costs, targets.iloc[:, 0])

    def _compare_pairs(self, pairs: list[NamePair]) -> dict[NamePair, PairedDifference]:
        """Run a paired t test on the AULC difference of each of `pairs`, with Holm correction."""
        aulc = {name: self.aulc[name].to_numpy() for name in self.strategies}
        return run_paired_tests({pair: aulc[pair[0]] - aulc[pair[1]] for pair in pairs})


def create_comparison(
    results: StudyResults, options: ReportOptions | None = None
) -> StrategyComparison:
    """Create the comparison of `results` for `options`, which default to the saved options.

    A strategy, cohort, metric or budget in `options` that the study lacks is ignored.
    """
    options = (options or results.saved_options).restrict_to_strategies(results.strategies)
    unavailable_keys = results.find_unavailable_options(options)
    options = options.model_copy(update=dict.fromkeys(unavailable_keys))
    is_external = options.cohort in results.external_cohorts
    cohort = options.cohort if is_external else results.internal_cohort
    return StrategyComparison(replace(results, selected_metric=options.metric), cohort, options)


def run_paired_tests(differences: Mapping[NamePair, ArrayLike]) -> dict[NamePair, PairedDifference]:
    """Run a t test on each array of per-seed `differences`, Holm-corrected as one family."""
    estimates = [estimate_mean(values) for values in differences.values()]
    p_values = apply_holm_correction([estimate.p_value for estimate in estimates])
    return {key: PairedDifference(estimates[i], p_values[i]) for i, key in enumerate(differences)}


def find_ablated_method(name: str, strategies: Sequence[str]) -> str | None:
    """Return METHOD if `name` is `METHOD-no-X` or `METHOD-only-X`, otherwise None.

    METHOD must be in `strategies`.
    """
    method = re.split("-no-|-only-", name)[0]
    return method if method != name and method in strategies else None


def get_annotation_costs(results: StudyResults) -> dict[str, pd.DataFrame]:
    """Return the metrics "clicks" and "tiles_seen", where recorded, as tables of runs by rounds."""
    costs = {metric: results.get_values("query", metric) for metric in ("clicks", "tiles_seen")}
    if costs["tiles_seen"].empty and results.query_unit == "patient":
        costs["tiles_seen"] = results.costs.tiles.dropna()
    return {metric: results.pivot_rounds(values) for metric, values in costs.items() if len(values)}


def align_seeds(*tables: pd.DataFrame | pd.Series[float]) -> list[pd.DataFrame]:
    """Restrict `tables` to the seeds that have no missing value in any of them, in sorted order."""
    complete_tables = [pd.DataFrame(table).dropna() for table in tables]
    seeds = sorted(set.intersection(*(set(table.index) for table in complete_tables)))
    return [table.loc[seeds] for table in complete_tables]
