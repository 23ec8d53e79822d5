"""Assembles the report over several studies, and generates its summary."""

from collections.abc import Callable, Iterator, Sequence

from pathal.reports.cell_formatting import format_ratio
from pathal.reports.comparison import COST_LABELS, TARGET_FRACTIONS, StrategyComparison
from pathal.reports.multi_study import figures, tables
from pathal.reports.multi_study.comparison import ComparableStudies, MultiStudyComparison
from pathal.reports.plotting import LineStyles
from pathal.reports.rendering.document import Document, Section
from pathal.reports.rendering.figure import Plot
from pathal.reports.rendering.table import Table
from pathal.reports.single_study.text import (
    describe_environment_differences,
    describe_statistics,
    describe_study_design,
)
from pathal.reports.text_formatting import format_count, format_list

_MAX_SUMMARY_RATIOS = 6


def build_multi_study_document(comparison: MultiStudyComparison) -> Document:
    """Build the content of the report over several studies, without drawing its figures."""
    studies = comparison.studies
    datasets = dict.fromkeys(study.results.dataset_name for study in studies.values())
    designs = [f"{label}: {describe_study_design(study)}" for label, study in studies.items()]
    return Document(
        title=f"Active learning across {format_count(len(studies), 'study')}",
        subtitle=f"On {format_list(list(datasets), 8)}",
        summary=list(_summarize_studies(comparison)),
        sections=_build_sections(comparison),
        methods=describe_statistics(any(study.results.has_clicks for study in studies.values())),
        bullet_lists={"Studies": designs},
        width_mm=comparison.options.width_mm,
    )


def _build_sections(comparison: MultiStudyComparison) -> list[Section]:
    names = {name for study in comparison.studies.values() for name in study.results.strategies}
    styles, fractions = LineStyles(list(names), comparison.options), TARGET_FRACTIONS[::-1]
    efficiency: list[Table | Plot] = [
        tables.build_aulc_table(comparison),
        *figures.build_curves_plots(comparison, styles),
        *figures.build_clicks_plots(comparison, styles),
    ]
    differences: list[Table | Plot] = [
        *figures.build_differences_plots(comparison, styles),
        tables.build_differences_table(comparison),
        *_omit_empty(tables.build_contrasts_table(comparison)),
        tables.build_wins_table(comparison),
    ]
    scores = [
        tables.build_final_score_table(comparison),
        *_omit_empty(tables.build_recall_table(comparison)),
        tables.build_ranks_table(comparison),
    ]
    costs = _omit_empty(
        tables.build_savings_table(comparison),
        *(tables.build_cost_ratio_table(comparison, fraction) for fraction in fractions),
        *(tables.build_cost_to_target_table(comparison, fraction) for fraction in fractions),
    )
    return [
        Section("Annotation efficiency", efficiency, is_open=True),
        Section("Ablation", _omit_empty(tables.build_ablation_table(comparison)), is_open=True),
        Section("Differences", differences),
        Section("Scores", scores),
        Section("Costs", costs),
    ]


def _omit_empty(*items: Table) -> list[Table]:
    return [table for table in items if table.rows]


def _summarize_studies(comparison: MultiStudyComparison) -> Iterator[str]:
    groups = comparison.comparable_groups
    yield _describe_mean_ranks(comparison)
    yield from _describe_tests(comparison)
    lines = [line for group in groups if group.has_ratios for line in _describe_ratios(group)]
    yield from lines[:_MAX_SUMMARY_RATIOS]
    yield from _describe_limitations(comparison)
    yield from _describe_ratio_limitations(groups)


def _describe_mean_ranks(comparison: MultiStudyComparison) -> str:
    entries = [
        f"{comparison.options.get_display_name(str(name))} ({rank:.2f})"
        for name, rank in comparison.mean_ranks.items()
    ]
    if not entries:
        return "There is no mean rank, as the studies do not all share two strategies."
    return (
        f"Mean rank over {format_count(len(comparison.studies), 'study')}, best first, among the "
        f"{len(entries)} strategies that each ran: {format_list(entries)}."
    )


def _describe_tests(comparison: MultiStudyComparison) -> Iterator[str]:
    signs = {name: comparison.list_test_signs(name) for name in comparison.methods}
    for sign, outcome in ((1, "Better"), (-1, "Worse")):
        counts = {name: values.count(sign) for name, values in signs.items()}
        entries = [
            f"{comparison.options.get_display_name(name)} (in {count} of {len(signs[name])})"
            for name, count in sorted(counts.items(), key=lambda item: -item[1])
            if count
        ]
        if entries:
            yield f"{outcome} than {comparison.control_name}, by study: {format_list(entries)}."
        elif sign > 0:
            yield f"No study shows that any strategy beats {comparison.control_name}."


def _describe_ratios(group: ComparableStudies) -> Iterator[str]:
    """Yield a cost ratio summary for the best method of each study in `group`.

    Studies with the same query unit as the baseline are skipped.
    """
    (baseline_label, baseline_strategy), fraction = group.baseline, TARGET_FRACTIONS[-1]
    for label, study in group.studies.items():
        if study.results.query_unit == group.studies[baseline_label].results.query_unit:
            continue
        best, metric_label = study.ranked_methods[0], study.results.short_metric_label
        ratios = {key: group.estimate_cost_ratio(label, best, key, fraction) for key in COST_LABELS}
        texts = {metric: format_ratio(ratio).text for metric, ratio in ratios.items()}
        prefix = f"To reach {fraction:.0%} of the whole pool's {metric_label}"
        method = f"{study.options.get_display_name(best)} ({label})"
        baseline = f"{study.options.get_display_name(baseline_strategy)} ({baseline_label})"
        if (click_ratio := ratios["clicks"]) is None:
            yield (
                f"{method} has no clicks on a seed of {baseline}, so there is no ratio of their "
                "costs."
            )
        elif click_ratio.is_unbounded:
            yield f"{prefix}, the curves of {method} and {baseline} give no ratio of clicks."
        else:
            yield (
                f"{prefix}, {baseline} needs {texts['clicks']} as many clicks as {method}. The "
                f"ratio is {texts['clicks_2px']} with outlines simplified to 2 pixels, "
                f"{texts['clicks_8px']} at 8 pixels, and {texts['tiles_seen']} in tiles seen."
            )


def _describe_limitations(comparison: MultiStudyComparison) -> Iterator[str]:
    def format_matches(predicate: Callable[[StrategyComparison], object]) -> str:
        labels = [f"“{label}”" for label, study in comparison.studies.items() if predicate(study)]
        return "every study" if len(labels) == len(comparison.studies) else format_list(labels)

    if studies := format_matches(lambda study: study.results.is_synthetic):
        yield f"The data of {studies} are synthetic, and no evidence about any strategy."
    if studies := format_matches(lambda study: study.results.has_fixed_split):
        yield f"The seeds of {studies} share a fixed split, so results hold for it alone."
    if studies := format_matches(lambda study: max(study.seed_counts.values()) == 1):
        yield f"There is one seed in {studies}, which cannot tell a strategy from luck."
    if studies := format_matches(lambda study: study.control != comparison.control):
        yield (
            f"{comparison.control_name} was not run in {studies}. The tests there are against "
            "random, and count as no win or loss."
        )
    if studies := format_matches(lambda study: study.results.find_missing_seeds(study.strategies)):
        yield f"Unfinished runs of {studies} are left out."
    for label, study in comparison.studies.items():
        if text := describe_environment_differences(study.results):
            yield f"The runs of “{label}” come from different libraries or hardware ({text})."


def _describe_ratio_limitations(groups: Sequence[ComparableStudies]) -> Iterator[str]:
    """Yield a warning for `groups` that lack cost ratios or whose studies use different splits."""
    units_without_ratios: dict[str, set[str]] = {}
    for group in groups:
        dataset, studies = group.dataset, [study.results for study in group.studies.values()]
        splits = {(study.config.get("split.test"), study.has_fixed_split) for study in studies}
        if not group.has_ratios:
            units = units_without_ratios.setdefault(dataset, set())
            units.update(study.query_unit for study in studies)
        elif len(splits) > 1:
            yield f"The studies of {dataset} test on different splits, which blurs their ratios."
    if datasets := [dataset for dataset, units in units_without_ratios.items() if len(units) > 1]:
        yield (
            f"There is no ratio of clicks for {format_list(datasets)}. It needs studies that "
            "record clicks, of the same tiles, learner and encoder, and a run on the whole pool."
        )
