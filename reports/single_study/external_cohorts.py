"""Builds the tables and figures that compare external cohorts with the internal split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pathal.common.study_format import MERGED_TEST_PREFIX
from pathal.reports.cell_formatting import (
    BEST_NOTE,
    describe_difference,
    format_mean,
    format_test,
    mark_best,
)
from pathal.reports.comparison import StrategyComparison
from pathal.reports.plotting import LineStyle, LineStyles, clip_score_axis, draw_learning_curves
from pathal.reports.rendering.figure import (
    Plot,
    create_figure,
    create_wrapped_panels,
    estimate_text_width,
    get_figure_width,
    wrap_text,
)
from pathal.reports.rendering.table import Row, Table
from pathal.reports.results import StudyResults
from pathal.reports.single_study.tables import build_score_rows
from pathal.reports.statistics import estimate_mean
from pathal.reports.text_formatting import format_list

_SCORE_TOLERANCE = 1e-5  # results.csv holds rounded scores.

type _CurvePair = tuple[pd.DataFrame, pd.DataFrame]  # The internal and the external curves.


class _CohortGroups:
    """Groups the external cohorts by the internal scores that they are comparable with.

    Attributes:
        comparable: Cohorts that share classes with the internal split.
        merged: Cohorts with merged classes, for which the test split has scores under that merge.
        incomparable: All other cohorts.
    """

    def __init__(self, results: StudyResults) -> None:
        self._results = results
        self.comparable: list[str] = []
        self.merged: list[str] = []
        self.incomparable: list[str] = []
        internal = results.internal_cohort
        for name in results.external_cohorts:
            is_merged = any(key.startswith(f"external.{name}.merge.") for key in results.config)
            is_disjoint = self._list_classes(internal) == self._list_absent(internal, name) != []
            if not results.get_curves(MERGED_TEST_PREFIX + name).empty:
                self.merged.append(name)
            elif is_merged or is_disjoint:
                self.incomparable.append(name)
            else:
                self.comparable.append(name)

    @property
    def scope_text(self) -> str:
        """The caption text that describes which classes `pair_curves` averages over."""
        has_class_scores = self._results.list_classes(self._results.internal_cohort)
        return "the classes that they share" if has_class_scores else "all of their own classes"

    @cached_property
    def pairs(self) -> dict[str, _CurvePair]:
        """The internal and external curves of each comparable cohort, on their shared classes."""
        internal = self._results.internal_cohort
        return {name: self.pair_curves(internal, name) for name in self.comparable}

    @cached_property
    def mean_curves(self) -> _CurvePair:
        """The means of `pairs` over the comparable cohorts."""
        return _average_pairs(list(self.pairs.values()))

    @cached_property
    def has_class_differences(self) -> bool:
        """Whether a restriction to the shared classes changes any internal score."""
        curves = self._results.get_curves(self._results.internal_cohort)
        pairs = self.pairs.values()
        return any(
            ((internal - curves).abs() > _SCORE_TOLERANCE).any(axis=None) for internal, _ in pairs
        )

    def describe_absent_classes(self) -> str:
        """List the classes that only one cohort of each compared pair has; "" if there are none."""
        internal = self._results.internal_cohort
        pairs = [(internal, name) for name in self.comparable]
        pairs += [(MERGED_TEST_PREFIX + name, name) for name in self.merged]
        cohorts_by_classes = defaultdict(list)
        for pair in pairs:
            for cohort, other in pair, pair[::-1]:
                if classes := self._list_absent(cohort, other):
                    cohorts_by_classes[", ".join(classes)].append(other)
        return " ".join(
            f"Absent from {format_list(list(dict.fromkeys(cohorts)), len(cohorts))}: {classes}."
            for classes, cohorts in cohorts_by_classes.items()
        )

    def pair_curves(self, internal: str, external: str) -> _CurvePair:
        """Return the curves of `internal` and `external`, averaged over their shared classes.

        The shared classes can vary by seed.
        """
        get_curves, list_classes, pairs = self._results.get_curves, self._results.list_classes, []
        shared_classes = [name for name in list_classes(external) if name in list_classes(internal)]
        for name in shared_classes or ["all"]:  # Some metrics have no per-class rows.
            left, right = (get_curves(cohort, class_name=name) for cohort in (internal, external))
            pairs.append(left.align(right, join="inner", axis=0))
        return _average_pairs(pairs)

    def _list_classes(self, cohort: str) -> list[str]:
        return self._results.list_classes(cohort, self._results.task.metric)

    def _list_absent(self, cohort: str, other: str) -> list[str]:
        """Return the classes of `cohort` that `other` lacks."""
        other_classes = self._list_classes(other)
        return [name for name in self._list_classes(cohort) if name not in other_classes]


def _average_pairs(pairs: Sequence[_CurvePair]) -> _CurvePair:
    internal, external = (
        pd.concat(tables).groupby(["strategy", "seed"]).mean()
        for tables in zip(*pairs, strict=True)
    )
    return internal, external


def build_generalization_items(
    comparison: StrategyComparison, styles: LineStyles
) -> Iterator[Table | Plot]:
    """Yield the generalization table and, if applicable, the shared-class table and gap plot."""
    groups = _CohortGroups(comparison.results)
    yield _build_generalization_table(comparison, groups)
    if groups.has_class_differences:
        yield _build_shared_classes_table(comparison, groups)
    if groups.comparable:
        caption = comparison.format_caption(
            f"(A) The internal learning curves, (B) each cohort at {comparison.budget_text}, and "
            f"(C) the internal score and the external mean there, on {groups.scope_text}",
            "each cohort",
        )
        draw_figure = partial(_draw_gaps, comparison, groups, styles)
        yield Plot("generalization", "Internal and external scores", caption, draw_figure)


def build_cohort_details(
    comparison: StrategyComparison, styles: LineStyles
) -> Iterator[Table | Plot]:
    """Yield the paired tests and the learning curves of the external cohorts, if there are any."""
    if comparisons := list(map(comparison.select_cohort, comparison.results.external_cohorts)):
        yield _build_tests_table(comparisons)
        description = "Learning curves of the external cohorts"
        caption = comparison.format_caption(description, "each cohort")
        draw_figure = partial(_draw_cohort_curves, comparisons, styles)
        yield Plot("external", "Curves by cohort", caption, draw_figure)


def _build_generalization_table(comparison: StrategyComparison, groups: _CohortGroups) -> Table:
    results, notes, gaps = comparison.results, [groups.describe_absent_classes()], []
    internal_name = results.internal_cohort
    columns = {internal_name: results.get_curves(internal_name)}
    description = f"The score on each cohort at {comparison.budget_text} ({BEST_NOTE})"
    if groups.comparable:
        internal, external = groups.mean_curves
        columns |= {name: curves for name, (_, curves) in groups.pairs.items()}
        columns["external mean"] = external
        if groups.has_class_differences:
            internal_name += " on shared classes"
            columns[internal_name] = internal
        columns["gap"] = internal - external
        gaps.append("gap")
        description += f", where the gap is “{internal_name}” minus “external mean”"
    for name in groups.merged:
        merged_test = MERGED_TEST_PREFIX + name
        internal, external = groups.pair_curves(merged_test, name)
        columns |= {merged_test: internal, name: external, f"gap to {name}": internal - external}
        gaps.append(f"gap to {name}")
        notes.append(f"The gap to {name} is from “{merged_test}”, which merges classes as it does.")
    if groups.incomparable:
        columns |= {f"{name} (apart)": results.get_curves(name) for name in groups.incomparable}
        notes.append("A cohort with other classes than the internal split stands apart.")
    if gaps:
        notes.append(f"Both sides of a gap are scored on {groups.scope_text}.")
    if not results.external_cohorts:
        notes.append("The study has no external cohort, so there is no gap.")
    rows = build_score_rows(comparison, list(columns.values()))
    for index, name in enumerate(columns):
        if name not in gaps:  # A weak model can have the smallest gap.
            mark_best(rows, slice(index, index + 1))
    caption = comparison.format_caption(description, "each cohort")
    title, footnote = "Scores by cohort", " ".join(notes).strip()
    return Table("generalization", title, caption, list(columns), rows, footnote=footnote)


def _build_shared_classes_table(comparison: StrategyComparison, groups: _CohortGroups) -> Table:
    cohort = comparison.results.internal_cohort
    columns = {f"as {name}": internal for name, (internal, _) in groups.pairs.items()}
    columns[f"{cohort} on shared classes"] = groups.mean_curves[0]
    caption = comparison.select_cohort(cohort).format_caption(
        f"The internal score at {comparison.budget_text} on the classes that each external cohort "
        "shares with it, and the mean of these scores"
    )
    rows = build_score_rows(comparison, list(columns.values()))
    return Table("shared_classes", "Internal scores on shared classes", caption, [*columns], rows)


def _build_tests_table(comparisons: list[StrategyComparison]) -> Table:
    rows, control, options = [], comparisons[0].control_name, comparisons[0].options
    for comparison in comparisons:
        for name in comparison.methods:
            cells = [format_mean(comparison.aulc[name], options)]
            cells += format_test(comparison.control_differences.get(name), options)
            rows.append(Row((comparison.cohort, options.get_display_name(name)), cells))
    caption = comparisons[0].format_caption(
        f"The area under each learning curve and its {describe_difference(options)} from "
        f"{control}, in bold if better at p < 0.05, Holm-corrected within the cohort",
        "each cohort",
    )
    columns = ["area", f"minus {control}", "Holm p", "verdict"]
    return Table("external", "Tests by cohort", caption, columns, rows, ("cohort", "strategy"))


def _draw_cohort_curves(comparisons: list[StrategyComparison], styles: LineStyles) -> Figure:
    figure, panels = create_wrapped_panels(len(comparisons), 1.5, 1.7)
    for axes, comparison in zip(panels, comparisons, strict=True):
        draw_learning_curves(axes, comparison, styles)
        axes.set_title(wrap_text(comparison.cohort, 1.2))
    figure.supylabel(comparisons[0].results.metric_label)
    styles.draw_legend(figure, comparisons[0].methods, not comparison.supervised_scores.empty)
    return figure


def _draw_gaps(comparison: StrategyComparison, groups: _CohortGroups, styles: LineStyles) -> Figure:
    results, figure = comparison.results, create_figure(3.7)
    cohort = results.internal_cohort
    panels = figure.subplot_mosaic("AA;BC", width_ratios=[2.5, 1])
    internal_comparison = comparison.select_cohort(cohort)
    draw_learning_curves(panels["A"], internal_comparison, styles)
    budget = results.budgets.iloc[comparison.round_index]
    panels["A"].axvline(budget, color="grey", linewidth=0.8, zorder=1)
    cohorts = {cohort: internal_comparison.curves}
    cohorts |= {name: external for name, (_, external) in groups.pairs.items()}
    width = 0.72 * (get_figure_width() - 1)
    _draw_round_scores(panels["B"], comparison, cohorts, styles, width)
    means = dict(zip(("internal", "external"), groups.mean_curves, strict=True))
    _draw_round_scores(panels["C"], comparison, means, styles, 0.4 * width)
    for letter, axes in panels.items():
        axes.set_title(letter, loc="left")
    figure.supylabel(results.metric_label)
    styles.draw_legend(figure, comparison.methods, not comparison.supervised_scores.empty)
    return figure


def _draw_round_scores(
    axes: Axes,
    comparison: StrategyComparison,
    curves_by_label: dict[str, pd.DataFrame],
    styles: LineStyles,
    width_inches: float,
) -> None:
    """Plot each method's score at the selected budget, grouped by the keys of `curves_by_label`."""
    methods, errorbar = comparison.methods, comparison.options.errorbar
    offsets, x = np.linspace(-0.45, 0.45, len(methods) + 2)[1:-1], np.arange(len(curves_by_label))
    for offset, name in zip(offsets, methods, strict=True):
        samples = [comparison.select_round(curves, name) for curves in curves_by_label.values()]
        estimates = map(estimate_mean, samples)
        means, errors = np.array([(value.mean, value.get_error(errorbar)) for value in estimates]).T
        axes.vlines(x + offset, means - errors, means + errors, styles[name]["color"], lw=0.6)
        style: LineStyle = styles[name] | {"linestyle": "none"}
        axes.plot(x + offset, means, **style)
    labels = [wrap_text(label, 1.0) for label in curves_by_label]
    max_pair_width = max(map(sum, pairwise(map(estimate_text_width, labels))))
    is_crowded = max_pair_width / 2 > width_inches / len(labels)
    rotation: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(x, labels, **rotation if is_crowded else {})
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.xaxis.grid(False)
    clip_score_axis(axes)
