"""Builds the tables of scores and paired tests for one study."""

from collections.abc import Iterator

import pandas as pd

from pathal.reports.cell_formatting import (
    BEST_NOTE,
    BLANK_CELL,
    MISSING_CELL,
    SUPERVISED_LABEL,
    build_method_rows,
    describe_difference,
    format_mean,
    format_round_mean,
    format_saving,
    format_test,
    mark_best,
)
from pathal.reports.comparison import StrategyComparison
from pathal.reports.rendering.table import Cell, Row, Table
from pathal.reports.results import METRIC_LABELS, select_strategy_rows


def build_comparison_table(comparison: StrategyComparison) -> Table:
    """Tabulate each method's final score, AULC, paired test and cost ratio against the control."""
    results, options, control = comparison.results, comparison.options, comparison.control_name

    def build_cells(name: str) -> list[Cell]:
        aulc = comparison.aulc[name]
        *test_cells, outcome = format_test(comparison.control_differences.get(name), options)
        return [
            Cell(f"{aulc.count()} of {len(results.seeds)}", aulc.count()),
            format_mean(select_strategy_rows(comparison.curves, name).iloc[:, -1], options),
            format_mean(aulc, options),
            *test_cells,
            format_saving(comparison, name)[-1],
            outcome,
        ]

    caption = comparison.format_caption(
        f"The normalised area under each learning curve and its {describe_difference(options)} "
        f"from {control}, in bold if better at Holm-corrected p < 0.05"
    )
    columns = ["seeds", "final score", "area", f"minus {control}", "Holm p", "saving", "verdict"]
    rows = build_method_rows(comparison, build_cells)
    return Table("comparison", f"Comparison with {control}", caption, columns, rows)


def build_curves_table(comparison: StrategyComparison, name: str = "curves") -> Table:
    """Tabulate each method's mean score by budget, and its total gain over all rounds."""
    options = comparison.options

    def build_cells(method: str) -> list[Cell]:
        curves = select_strategy_rows(comparison.curves, method)
        gains = curves.iloc[:, -1] - curves.iloc[:, 0]
        gain_cell = format_mean(gains, options, f"+z{options.score_format}")
        return [*format_rounds(comparison, curves), gain_cell]

    rows = mark_best(build_method_rows(comparison, build_cells), slice(-1))
    caption = comparison.format_caption(
        f"The score by {comparison.results.budget_label} annotated ({BEST_NOTE}), and its gain Δ "
        "from the first round to the last"
    )
    scores, footnote = comparison.supervised_scores, ""
    if len(scores):
        footnote = f"Trained on the whole pool: {format_mean(scores, options).text}."
    title, columns = f"Scores by round ({comparison.cohort})", [*format_budgets(comparison), "Δ"]
    return Table(name, title, caption, columns, rows, footnote=footnote)


def build_query_tables(comparison: StrategyComparison) -> Iterator[Table]:
    """Yield the recall and precision tables by budget if `comparison` is an open-set study."""
    results = comparison.results
    if not results.is_open_set:
        return
    for metric, title in ("recall", "Recall of targets"), ("precision", "Precision of each query"):
        rows = mark_best(build_round_rows(comparison, results.get_curves("query", metric)))
        if metric == "recall":
            max_recall = results.get_curves("query", "recall_ceiling").groupby("seed").first()
            rows.append(Row(("best possible",), format_rounds(comparison, max_recall), True))
        description = f"{title}, by {results.budget_label} annotated ({BEST_NOTE})"
        caption = comparison.format_caption(description, "the queries", metric)
        yield Table(metric, title, caption, format_budgets(comparison), rows)


def build_round_rows(
    comparison: StrategyComparison, curves: pd.DataFrame, format_spec: str = ""
) -> list[Row]:
    """Return a row for each method, with its mean in each round of `curves`."""
    return build_method_rows(
        comparison,
        lambda name: format_rounds(comparison, select_strategy_rows(curves, name), format_spec),
    )


def format_rounds(
    comparison: StrategyComparison, curves: pd.DataFrame, format_spec: str = ""
) -> list[Cell]:
    """Format the mean of each column of `curves`."""
    return [format_mean(values, comparison.options, format_spec) for values in curves.to_numpy().T]


def format_budgets(comparison: StrategyComparison) -> list[str]:
    """Return the rounded budget of each round of `comparison`, as a column title."""
    return list(map(str, comparison.results.rounded_budgets))


def build_score_rows(comparison: StrategyComparison, columns: list[pd.DataFrame]) -> list[Row]:
    """Return a row for each method, with its mean in each of `columns` at the selected budget."""
    return build_method_rows(
        comparison, lambda name: [format_round_mean(comparison, table, name) for table in columns]
    )


def build_metrics_table(comparison: StrategyComparison) -> Table:
    """Tabulate each method's score in every recorded metric, at the selected budget."""
    results, title = comparison.results, f"All metrics at {comparison.budget_text}"
    curves = [results.get_curves(comparison.cohort, metric) for metric in results.metrics]
    rows = mark_best(build_score_rows(comparison, curves))
    caption = comparison.format_caption(f"{title} ({BEST_NOTE})", metric_label="scores")
    columns = [METRIC_LABELS[metric][0] for metric in results.metrics]
    return Table("metrics", title, caption, columns, rows)


def build_per_class_table(comparison: StrategyComparison) -> Table:
    """Tabulate each method's score for each class, at the selected budget."""
    results, cohort = comparison.results, comparison.cohort
    classes = [*results.list_classes(cohort), "all"]
    class_curves = [results.get_curves(cohort, class_name=name) for name in classes]
    rows = mark_best(build_score_rows(comparison, class_curves))
    if len(comparison.supervised_scores):
        scores = [results.get_supervised_scores(cohort, name) for name in classes]
        cells = [format_mean(values, comparison.options) for values in scores]
        rows.append(Row((SUPERVISED_LABEL,), cells, starts_group=True))
    description = f"The score of each class at {comparison.budget_text} ({BEST_NOTE})"
    caption = comparison.format_caption(description, metric_label=results.short_metric_label)
    run_counts, footnote = dict(zip(classes, map(len, class_curves), strict=True)), ""
    if partial_classes := [name for name in classes if run_counts[name] < len(comparison.curves)]:
        footnote = f"Over only the seeds whose split holds the class: {', '.join(partial_classes)}."
    return Table("per_class", "Scores by class", caption, classes, rows, footnote=footnote)


def build_ablation_table(comparison: StrategyComparison) -> Table:
    """Tabulate each variant's scores and its paired test against its base method."""
    results, options, rows = comparison.results, comparison.options, []
    curves_by_column = {"final score": comparison.curves}
    if results.is_open_set:
        curves_by_column["final recall"] = results.get_curves("query", "recall")
    for method, variants in comparison.variants.items():
        for name in (method, *variants):
            runs = [select_strategy_rows(curves, name) for curves in curves_by_column.values()]
            cells = [format_mean(curves.iloc[:, -1], options) for curves in runs]
            cells.append(format_mean(comparison.aulc[name], options))
            cells += format_test(comparison.variant_differences.get(name), options)[:2]
            rows.append(Row((options.get_display_name(name),), cells, name == method))
    caption = comparison.format_caption(
        f"Each variant's area and its {describe_difference(options)} from the method that it comes "
        "from, in bold if better at p < 0.05, Holm-corrected over this table"
    )
    columns = [*curves_by_column, "area", "minus the method", "Holm p"]
    caption = caption if rows else "No variant of a method is in this report."
    return Table("ablation", "Variants against their method", caption, columns, rows)


def build_ablation_curves_table(comparison: StrategyComparison) -> Table:
    """Tabulate the score of each method that has variants, and of each variant, at each budget."""
    rows = []
    for method, variants in comparison.variants.items():
        group = []
        for name in (method, *variants):
            cells = format_rounds(comparison, select_strategy_rows(comparison.curves, name))
            group.append(Row((comparison.options.get_display_name(name),), cells, name == method))
        rows += mark_best(group)
    caption = comparison.format_caption(
        f"Each method and its variants, by {comparison.results.budget_label} annotated "
        f"({BEST_NOTE})"
    )
    return Table("ablation_curves", "Variants by round", caption, format_budgets(comparison), rows)


def build_wins_table(comparison: StrategyComparison) -> Table:
    """Tabulate, for each pair of methods, the number of seeds where the first has a higher AULC."""

    def format_wins(first: str, second: str) -> Cell:
        if first == second:
            return BLANK_CELL
        differences = (comparison.aulc[first] - comparison.aulc[second]).dropna()
        if differences.empty:
            return MISSING_CELL
        count = int((differences > 0).sum())
        return Cell(str(count), count, is_bold=comparison.is_significantly_better(first, second))

    rows = build_method_rows(
        comparison, lambda name: [format_wins(name, other) for other in comparison.methods]
    )
    caption = comparison.format_caption(
        "The seeds in which the row's area is above the column's, in bold for a paired win at "
        "p < 0.05, Holm-corrected over all pairs",
        has_means=False,
    )
    columns = [row.labels[0] for row in rows]
    return Table("wins", "Pairwise wins", caption, columns, rows, has_rotated_header=True)


def build_seeds_table(comparison: StrategyComparison) -> Table:
    """Tabulate the AULC of every run, from which the paired tests can be recomputed."""
    options, aulc = comparison.options, comparison.aulc[comparison.strategies]

    def format_area(area: float) -> Cell:
        return MISSING_CELL if pd.isna(area) else Cell(f"{area:.{options.decimals + 1}f}", area)

    rows = [Row((str(seed),), list(map(format_area, areas))) for seed, areas in aulc.iterrows()]
    caption = comparison.format_caption("The area under each run's curve", has_means=False)
    columns = list(map(options.get_display_name, comparison.strategies))
    return Table("seeds", "Areas by seed", caption, columns, rows, ("seed",))
