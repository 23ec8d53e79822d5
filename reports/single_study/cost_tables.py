"""Builds the tables of annotation costs for one study."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from pathal.reports.cell_formatting import (
    BEST_NOTE,
    BLANK_CELL,
    SAVING_COLUMNS,
    SUPERVISED_LABEL,
    build_method_rows,
    format_cost,
    format_mean,
    format_round_mean,
    format_saving,
    mark_best,
)
from pathal.reports.comparison import (
    COST_LABELS,
    TARGET_FRACTIONS,
    StrategyComparison,
    get_annotation_costs,
)
from pathal.reports.rendering.table import Cell, Row, Table
from pathal.reports.results import StudyResults, select_strategy_rows, select_supervised_values
from pathal.reports.single_study.tables import build_round_rows, format_budgets
from pathal.reports.statistics import CensoredSamples, fit_isotonic
from pathal.reports.text_formatting import format_count, pluralize_noun

_THRESHOLD_STEPS = (0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
_EARLY_PASS_NOTE = (
    "* The mean curve passes this score in an earlier round, but falls below it again."
)


def build_efficiency_table(comparison: StrategyComparison) -> Table:
    """Tabulate the budget with which each method reaches each score threshold."""
    results = comparison.results
    thresholds = comparison.options.thresholds or _choose_thresholds(comparison)

    def format_budget(name: str, threshold: float) -> Cell:
        targets = pd.Series(threshold, results.seeds)
        cost = comparison.estimate_cost_to_target(name, results.budget_curves, targets)
        return _format_cost_with_crossing_marker(comparison, name, threshold, cost)

    rows = build_method_rows(
        comparison, lambda name: [format_budget(name, value) for value in thresholds]
    )
    caption = comparison.format_caption(
        f"The {results.budget_label} annotated until the mean curve reaches a score, interpolated "
        f"between rounds, with 95% intervals ({BEST_NOTE})",
        has_means=False,
    )
    columns = [f"≥ {value:{'.2f' if round(value, 2) == value else 'g'}}" for value in thresholds]
    rows, footnote = mark_best(rows, is_cost=True), _get_early_pass_note(rows)
    return Table("efficiency", "Cost of each score", caption, columns, rows, footnote=footnote)


def _format_cost_with_crossing_marker(
    comparison: StrategyComparison, strategy: str, score: float, budget: CensoredSamples | None
) -> Cell:
    """Format `budget`, the cost at which `strategy` reaches `score`.

    An asterisk marks a mean curve that reaches `score` in an earlier round than its isotonic fit.
    """
    cell, means = format_cost(budget), select_strategy_rows(comparison.curves, strategy).mean()
    if budget and ((means >= score) & (fit_isotonic(np.array([means]))[0] < score - 1e-9)).any():
        return replace(cell, text=f"{cell.text}*")
    return cell


def _get_early_pass_note(rows: list[Row]) -> str:
    has_asterisk = any(cell.text.endswith("*") for row in rows for cell in row.cells)
    return _EARLY_PASS_NOTE if has_asterisk else ""


def _choose_thresholds(comparison: StrategyComparison) -> list[float]:
    """Return up to five round thresholds between the best initial and the maximum mean score.

    If there are none, return the maximum, rounded down to 0.01.
    """
    names = comparison.ranked_methods or comparison.ranking[:1]
    means = fit_isotonic(comparison.curves.groupby("strategy").mean().loc[names].to_numpy())
    low, high = means[:, 0].max(), means.max()
    for step in _THRESHOLD_STEPS:
        values = np.arange(np.floor(low / step + 1e-9) + 1, np.floor(high / step + 1e-9) + 1) * step
        if len(values) >= 4:
            break
    return [round(float(value), 3) for value in values[-5:]] or [float(np.floor(high * 100) / 100)]


def build_cost_tables(comparison: StrategyComparison) -> Iterator[Table]:
    """Yield the cost ratio, cost-to-target, total cost and per-round cost tables that have data."""
    if comparison.control_differences:
        yield _build_savings_table(comparison)
    if len(comparison.supervised_scores):
        yield _build_cost_to_target_table(comparison)
    yield _build_totals_table(comparison)
    for metric, costs in get_annotation_costs(comparison.results).items():
        label, rows = COST_LABELS[metric], build_round_rows(comparison, costs, ",.0f")
        description = f"The {label} in all, by {comparison.results.budget_label} annotated"
        caption = comparison.format_caption(description, "the queries", "counts")
        title = f"{label.capitalize()} by round"
        yield Table(metric, title, caption, format_budgets(comparison), rows)


def _build_savings_table(comparison: StrategyComparison) -> Table:
    rows = build_method_rows(comparison, lambda name: format_saving(comparison, name))
    caption = comparison.format_caption(
        f"The {comparison.results.budget_label} with which a strategy and "
        f"{comparison.control_name} reach the highest score that both reach, and their ratio",
        has_means=False,
    )
    return Table("savings", "Savings", caption, SAVING_COLUMNS, rows)


def _build_cost_to_target_table(comparison: StrategyComparison) -> Table:
    results, options, rows = comparison.results, comparison.options, []
    annotation_costs = get_annotation_costs(results)
    for fraction in TARGET_FRACTIONS:
        targets = comparison.supervised_scores * fraction
        score = targets.mean()
        for name in comparison.methods:
            budget, *costs = (
                comparison.estimate_cost_to_target(name, costs, targets)
                for costs in (results.budget_curves, *annotation_costs.values())
            )
            cells = [
                Cell(f"{score:{options.score_format}}", score),
                _format_cost_with_crossing_marker(comparison, name, score, budget),
                *map(format_cost, costs),
            ]
            rows.append(Row((f"{fraction:.0%}", options.get_display_name(name)), cells))
    caption = comparison.format_caption(
        "What each strategy spends until its mean curve reaches a fraction of the whole pool's "
        f"score of {comparison.supervised_scores.mean():{options.score_format}}, with 95% "
        "intervals",
        has_means=False,
    )
    title, footnote = "Cost of nearing the whole pool's score", _get_early_pass_note(rows)
    columns = ["score", results.budget_label, *(COST_LABELS[metric] for metric in annotation_costs)]
    return Table("reach", title, caption, columns, rows, ("share", "strategy"), footnote=footnote)


def _build_totals_table(comparison: StrategyComparison) -> Table:
    results, options, task = comparison.results, comparison.options, comparison.results.task
    columns = _collect_costs(results)
    specs = {title: ".2f" if title == "mm²" else ",.0f" for title in columns}
    tables = [(results.pivot_rounds(values), specs[title]) for title, values in columns.items()]
    tables.append((comparison.curves, ""))
    rows = build_method_rows(
        comparison,
        lambda name: [format_round_mean(comparison, table, name, spec) for table, spec in tables],
    )
    if len(scores := comparison.supervised_scores):
        cells = [
            format_mean(select_supervised_values(values), options, specs[title])
            for title, values in columns.items()
        ]
        if "points" in columns:  # The baseline is trained on masks, not on points.
            cells[0] = BLANK_CELL
        rows.append(Row((SUPERVISED_LABEL,), [*cells, format_mean(scores, options)], True))
    validation_size, footnote = results.facts.get("sizes", {}).get("validation", {}), ""
    if validation_size.get("units"):
        size_text = format_count(validation_size["units"], task.split_unit)
        if task.image_unit != task.split_unit:
            size_text += f" ({format_count(validation_size['tiles'], task.image_unit)})"
        footnote = f"The validation split's labels, {size_text}, are not counted here."
    title = f"Annotation at {comparison.budget_text}"
    caption = comparison.format_caption(
        f"What each strategy had annotated at a budget of {comparison.budget_text}"
    )
    score_column = "score" if options.budget else "final score"
    return Table("cost", title, caption, [*columns, score_column], rows, footnote=footnote)


def _collect_costs(results: StudyResults) -> dict[str, pd.Series[float]]:
    """Return each recorded cost by its column title, indexed by strategy, seed and round."""
    costs, unit = results.costs, results.query_unit
    columns = {pluralize_noun(unit): costs.units}
    if unit == "point":  # A point labels no whole tile.
        columns["tiles seen"] = results.get_values("query", "tiles_seen")
    else:
        columns |= {pluralize_noun(results.task.image_unit): costs.tiles, "mm²": costs.mm2}
    if unit != "patient":
        columns["patients seen"] = results.get_values("query", "patients_seen")
    columns["clicks"] = results.get_values("query", "clicks")
    return {title: values for title, values in columns.items() if values.notna().any()}
