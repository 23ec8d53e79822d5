"""Builds the tables of scores, paired tests and annotation costs over several studies."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pathal.reports.cell_formatting import (
    BEST_NOTE,
    BLANK_CELL,
    SAVING_COLUMNS,
    SUPERVISED_LABEL,
    describe_difference,
    format_cost,
    format_mean,
    format_ratio,
    format_round_mean,
    format_saving,
    format_test,
    mark_best,
)
from pathal.reports.comparison import COST_LABELS, StrategyComparison, run_paired_tests
from pathal.reports.multi_study.comparison import MultiStudyComparison, StudiesByLabel
from pathal.reports.rendering.table import Cell, Row, Table
from pathal.reports.text_formatting import format_list

SUMMARY_COLUMNS = ["mean rank", "wins", "losses"]
_LABEL_COLUMNS = ("study", "strategy")
_SPLIT_KEY_PREFIXES = ("split.", "openset.")  # These settings determine a seed's pool and test set.


def build_aulc_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's AULC in each study, followed by the `SUMMARY_COLUMNS`."""

    def format_aulc(study: StrategyComparison, name: str) -> Cell:
        difference = study.control_differences.get(name)
        is_better = study.control == comparison.control and difference and difference.sign > 0
        return replace(format_mean(study.aulc[name], study.options), is_bold=bool(is_better))

    rows = _build_method_by_study_rows(comparison, comparison.studies, format_aulc)
    for row, name in zip(rows, comparison.methods, strict=True):
        rank, signs = comparison.mean_ranks.get(name), comparison.list_test_signs(name)
        row.cells.append(BLANK_CELL if rank is None else Cell(f"{rank:.2f}", float(rank)))
        for count in signs.count(1), signs.count(-1):
            row.cells.append(Cell(f"{count} of {len(signs)}", count) if signs else BLANK_CELL)
    caption = comparison.format_caption(
        "The normalised area under each learning curve, the mean rank among the strategies that "
        f"every study ran, and the wins (bold) and losses against {comparison.control_name} at "
        "p < 0.05, Holm-corrected within each study"
    )
    columns = [*comparison.studies, *SUMMARY_COLUMNS]
    return Table("areas", "Strategies across studies", caption, columns, rows)


def build_final_score_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's score at the selected budget of each study."""
    studies = comparison.studies
    rows = _build_method_by_study_rows(
        comparison, studies, lambda study, name: format_round_mean(study, study.curves, name)
    )
    mark_best(rows)
    supervised_scores = [study.supervised_scores for study in studies.values()]
    if any(map(len, supervised_scores)):
        cells = [
            format_mean(scores, comparison.options) if len(scores) else BLANK_CELL
            for scores in supervised_scores
        ]
        rows.append(Row((SUPERVISED_LABEL,), cells, starts_group=True))
    caption = comparison.format_caption(f"The score {_describe_round(comparison)} ({BEST_NOTE})")
    return Table("final", f"Scores {_describe_round(comparison)}", caption, list(studies), rows)


def build_recall_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's recall of targets at the selected budget in each open-set study."""
    studies = {key: study for key, study in comparison.studies.items() if study.results.is_open_set}

    def format_recall(study: StrategyComparison, name: str) -> Cell:
        return format_round_mean(study, study.results.get_curves("query", "recall"), name)

    rows = _build_method_by_study_rows(comparison, studies, format_recall)
    description = f"The fraction of the pool's targets found {_describe_round(comparison)}"
    caption = comparison.format_caption(f"{description} ({BEST_NOTE})", "recall")
    return Table("recall", "Recall of targets", caption, list(studies), mark_best(rows))


def _describe_round(comparison: MultiStudyComparison) -> str:
    budget = comparison.options.budget
    return f"at a budget of {budget:,}" if budget else "after the last round"


def _build_method_by_study_rows(
    comparison: MultiStudyComparison,
    studies: StudiesByLabel,
    format_cell: Callable[[StrategyComparison, str], Cell],
) -> list[Row]:
    """Return a row for each method in `studies`, with one `format_cell` result per study.

    If the rows are sorted by rank, the first unranked method starts a new group.
    """
    options, rows = comparison.options, []
    unranked_methods = [name for name in comparison.methods if name not in comparison.mean_ranks]
    for name in comparison.methods:
        if any(name in study.methods for study in studies.values()):
            cells = [
                format_cell(study, name) if name in study.methods else BLANK_CELL
                for study in studies.values()
            ]
            starts_group = not options.strategies and name in unranked_methods[:1]
            rows.append(Row((options.get_display_name(name),), cells, starts_group))
    return rows


def build_ranks_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's rank by AULC in each study."""
    rows = []
    for name in comparison.methods:
        ranks = comparison.ranks.loc[name].to_numpy()
        cells = [Cell(f"{rank:g}", rank) if rank > 0 else BLANK_CELL for rank in ranks]
        rows.append(Row((comparison.options.get_display_name(name),), cells))
    caption = comparison.format_caption(
        "Each strategy's rank by area among all that the study ran, where 1 is best",
        has_means=False,
    )
    return Table("ranks", "Ranks", caption, list(comparison.studies), rows)


def build_differences_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's paired test and cost ratio against the control, in each study."""
    rows = []
    for label, study in comparison.studies.items():
        for name, difference in study.control_differences.items():
            *test_cells, outcome = format_test(difference, study.options)
            cells = [Cell(study.control_name), *test_cells, format_saving(study, name)[-1], outcome]
            rows.append(Row((label, comparison.options.get_display_name(name)), cells))
    caption = comparison.format_caption(
        "Each strategy's paired difference in area from the control (± 95% margin), in bold if "
        "better at p < 0.05, Holm-corrected within the study",
        has_means=False,
    )
    columns = ["against", "difference", "Holm p", "saving", "verdict"]
    return Table("differences", "Paired differences", caption, columns, rows, _LABEL_COLUMNS)


def build_savings_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's cost, the control's cost and their ratio, in each study."""
    rows = []
    for label, study in comparison.studies.items():
        for name in study.control_differences:
            cells = [Cell(study.results.budget_label), *format_saving(study, name)]
            rows.append(Row((label, comparison.options.get_display_name(name)), cells))
    caption = comparison.format_caption(
        "The budgets with which a strategy and the control reach the highest score that both "
        "reach, and their ratio",
        has_means=False,
    )
    return Table("savings", "Savings", caption, ["unit", *SAVING_COLUMNS], rows, _LABEL_COLUMNS)


def build_wins_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate, for each pair of methods, the number of studies in which the first is better."""

    def format_wins(first: str, second: str) -> Cell:
        outcomes = [
            study.is_significantly_better(first, second)
            for study in comparison.studies.values()
            if first != second
            and {first, second} <= {*study.methods}
            and (study.aulc[first] - study.aulc[second]).count()
        ]
        return Cell(f"{sum(outcomes)}/{len(outcomes)}", sum(outcomes)) if outcomes else BLANK_CELL

    methods = comparison.methods
    columns = [comparison.options.get_display_name(name) for name in methods]
    rows = [
        Row((display_name,), [format_wins(name, other) for other in methods])
        for name, display_name in zip(methods, columns, strict=True)
    ]
    caption = comparison.format_caption(
        "Of the studies that ran both, those in which the row beats the column at p < 0.05, "
        "Holm-corrected over a study's pairs",
        has_means=False,
    )
    return Table("wins", "Pairwise wins", caption, columns, rows, has_rotated_header=True)


def build_ablation_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each variant's paired test against its base method, in each study."""
    rows = []
    for label, study in comparison.studies.items():
        for name, difference in study.variant_differences.items():
            cells = [format_mean(study.aulc[name], study.options)]
            cells += format_test(difference, study.options)
            rows.append(Row((label, comparison.options.get_display_name(name)), cells))
    caption = comparison.format_caption(
        f"Each variant's area and its {describe_difference(comparison.options)} from the method "
        "that it comes from, in bold if better at p < 0.05, Holm-corrected within the study"
    )
    columns = ["area", "minus the method", "Holm p", "verdict"]
    title = "Variants against their method"
    return Table("ablation", title, caption, columns, rows, _LABEL_COLUMNS)


def build_contrasts_table(comparison: MultiStudyComparison) -> Table:
    """Tabulate each method's paired AULC difference between studies with equal data and budgets."""
    groups = comparison.group_studies(_get_contrast_key)
    rows = [row for studies in groups for row in _build_contrast_rows(studies)]
    caption = comparison.format_caption(
        "A strategy's paired difference (± 95% margin) from its area in the first study with the "
        "same data, split and budgets, in bold if better at p < 0.05, Holm-corrected over the rows "
        "with that first study",
        has_means=False,
    )
    columns = ["against", "seeds", "difference", "Holm p", "verdict"]
    return Table("contrasts", "Differences between studies", caption, columns, rows, _LABEL_COLUMNS)


def _get_contrast_key(study: StrategyComparison) -> object:
    """Return the data, split, cohort and budgets of `study`, which determine AULC comparability."""
    results = study.results
    split = [item for item in results.config.items() if item[0].startswith(_SPLIT_KEY_PREFIXES)]
    budgets = results.query_unit, results.budget_unit, results.budgets.tolist()
    return results.data_key, sorted(split), study.cohort, budgets


def _build_contrast_rows(studies: StudiesByLabel) -> Iterator[Row]:
    (reference_label, reference), *other_studies = studies.items()
    differences = {
        (label, name): values
        for label, study in other_studies
        for name in study.methods
        if name in reference.methods
        and len(values := (study.aulc[name] - reference.aulc[name]).dropna())
    }
    for (label, name), difference in run_paired_tests(differences).items():
        seed_count = difference.estimate.count
        cells = [Cell(reference_label), Cell(str(seed_count), seed_count)]
        cells += format_test(difference, reference.options)
        yield Row((label, reference.options.get_display_name(name)), cells)


def build_cost_ratio_table(comparison: MultiStudyComparison, fraction: float) -> Table:
    """Tabulate the ratio of the baseline's cost to each method's cost to reach a target score.

    The target is `fraction` of the fully supervised score.
    """
    rows, baselines, get_display_name = [], [], comparison.options.get_display_name
    for group in (group for group in comparison.comparable_groups if group.has_ratios):
        baseline_label, baseline_strategy = group.baseline
        baselines.append(f"{get_display_name(baseline_strategy)} ({baseline_label})")
        for label, study in group.studies.items():
            for name in study.methods:
                cells = [
                    Cell("baseline", 1.0)
                    if (label, name) == group.baseline
                    else format_ratio(group.estimate_cost_ratio(label, name, metric, fraction))
                    for metric in COST_LABELS
                ]
                rows.append(Row((label, get_display_name(name)), cells))
    title = f"Times fewer clicks and tiles to reach {fraction:.0%} of the whole pool's score"
    caption = comparison.format_caption(
        f"The cost of the baseline, {format_list(baselines)}, over the row's for the same score, "
        "data and learner, with 95% intervals; below 1×, the row costs more",
        has_means=False,
    )
    columns = list(COST_LABELS.values())
    return Table(f"ratios_{fraction * 100:.0f}", title, caption, columns, rows, _LABEL_COLUMNS)


def build_cost_to_target_table(comparison: MultiStudyComparison, fraction: float) -> Table:
    """Tabulate each method's cost to reach `fraction` of the fully supervised score."""
    all_results, rows = [study.results for study in comparison.studies.values()], []
    metrics = [
        metric
        for metric in COST_LABELS
        if any(not results.get_curves("query", metric).empty for results in all_results)
    ]
    for group in (group for group in comparison.comparable_groups if len(group.supervised_scores)):
        targets = group.supervised_scores * fraction
        score_cell = Cell(f"{targets.mean():{comparison.options.score_format}}", targets.mean())
        for label, study in group.studies.items():
            results = study.results
            cost_tables = [results.budget_curves]
            cost_tables += [results.get_curves("query", metric) for metric in metrics]
            for name in study.methods:
                cells = [score_cell, Cell(results.budget_label)]
                for costs in cost_tables:
                    cost = study.estimate_cost_to_target(name, costs, targets)
                    cells.append(BLANK_CELL if costs.empty else format_cost(cost))
                rows.append(Row((label, comparison.options.get_display_name(name)), cells))
    caption = comparison.format_caption(
        f"What each strategy spends until its mean curve reaches {fraction:.0%} of the best whole "
        "pool's score among the studies of the same data and learner, with 95% intervals",
        has_means=False,
    )
    title = f"Cost of reaching {fraction:.0%} of the whole pool's score"
    columns = ["score", "unit", "budget", *(COST_LABELS[metric] for metric in metrics)]
    return Table(f"reach_{fraction * 100:.0f}", title, caption, columns, rows, _LABEL_COLUMNS)
