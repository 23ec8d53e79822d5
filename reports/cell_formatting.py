"""Formats estimates, tests and costs as table cells."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pathal.reports.comparison import PairedDifference, StrategyComparison
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.table import Cell, Row
from pathal.reports.statistics import CensoredSamples, MeanEstimate, estimate_mean

BLANK_CELL, MISSING_CELL = Cell(""), Cell("missing")
SUPERVISED_LABEL = "whole pool"
SAVING_COLUMNS = ["shared score", "cost", "control's cost", "saving"]
BEST_NOTE = "best in bold, second best underlined"


def build_method_rows(
    comparison: StrategyComparison, build_cells: Callable[[str], list[Cell]]
) -> list[Row]:
    """Return a row of `build_cells(method)` for each method, labelled with its display name."""
    get_display_name = comparison.options.get_display_name
    return [Row((get_display_name(name),), build_cells(name)) for name in comparison.methods]


def mark_best(rows: list[Row], columns: slice = slice(None), is_cost: bool = False) -> list[Row]:
    """Mark the best cell in each of `columns` as bold and the second best as underlined.

    `rows` is modified in place. If `is_cost` is true, lower values are better.

    Cells that print the same value share a rank. The last rank of a column is never marked.
    """
    for index in range(len(rows[0].cells) if rows else 0)[columns]:
        cells = [row.cells[index] for row in rows]
        keys = [_get_rank_key(cell, is_cost) for cell in cells]
        texts = [cell.split_text()[0].rstrip("*") for cell in cells]
        ranked_pairs = sorted((k, t) for k, t in zip(keys, texts, strict=True) if not np.isnan(k))
        best_texts = list(dict.fromkeys(text for _, text in ranked_pairs))[:-1]
        for row, cell, text in zip(rows, cells, texts, strict=True):
            row.cells[index] = replace(
                cell, is_bold=text in best_texts[:1], is_underlined=text in best_texts[1:2]
            )
    return rows


def _get_rank_key(cell: Cell, is_cost: bool) -> float:
    """Return a sort key that is lowest for the best `cell`, or NaN if it has no value.

    If `is_cost` is true, a censored cost is ranked by its upper bound.
    """
    if cell.value is None:
        return np.nan
    if not is_cost:
        return -cell.value
    return cell.extra_values["below"] if np.isnan(cell.value) else cell.value


def describe_difference(options: ReportOptions) -> str:
    """Return the caption term for a paired difference.

    Unless `options.errorbar` is "ci", the term states that its ± is the 95% margin.
    """
    return "paired difference" + " (± 95% margin)" * (options.errorbar != "ci")


def format_estimate(estimate: MeanEstimate, format_spec: str, errorbar: str = "ci") -> Cell:
    """Format `estimate` as `mean ± error`, omitting an error that is zero or undefined."""
    if not estimate.count:
        return MISSING_CELL
    text = f"{estimate.mean:{format_spec}}".replace("-", "−")
    if (error := estimate.get_error(errorbar)) > 1e-9:
        text += f" ± {error:{format_spec.lstrip('+z')}}"
    extra_values = {"margin": float(estimate.margin)}
    if errorbar == "sd":
        extra_values["sd"] = float(estimate.std)
    return Cell(text, float(estimate.mean), extra_values)


def format_mean(values: ArrayLike, options: ReportOptions, format_spec: str = "") -> Cell:
    """Format the mean of the per-seed `values`, by default as a score, with its error."""
    format_spec = format_spec or f"z{options.score_format}"
    return format_estimate(estimate_mean(values), format_spec, options.errorbar)


def format_round_mean(
    comparison: StrategyComparison, curves: pd.DataFrame, strategy: str, format_spec: str = ""
) -> Cell:
    """Format the mean over seeds of `strategy` in `curves`, at the selected budget."""
    return format_mean(comparison.select_round(curves, strategy), comparison.options, format_spec)


def format_test(difference: PairedDifference | None, options: ReportOptions) -> list[Cell]:
    """Return cells for `difference` (bold if significantly positive), its p-value and its sign."""
    if difference is None:
        return [BLANK_CELL] * 3
    mean_cell = format_estimate(difference.estimate, f"+z{options.score_format}")
    if difference.estimate.count < 2:
        return [mean_cell, BLANK_CELL, BLANK_CELL]
    p_value = float(difference.adjusted_p_value)
    p_text = "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
    return [
        replace(mean_cell, is_bold=difference.sign > 0),
        Cell(p_text, p_value, {"uncorrected": float(difference.estimate.p_value)}),
        Cell({1: "better", 0: "undecided", -1: "worse"}[difference.sign]),
    ]


def format_saving(comparison: StrategyComparison, strategy: str) -> list[Cell]:
    """Return the `SAVING_COLUMNS` cells that compare the cost of `strategy` with the control's.

    The ratio is printed only if the AULC difference is significant in the same direction.
    """
    saving = comparison.estimate_cost_ratio(strategy)
    if saving is None:
        return [BLANK_CELL] * len(SAVING_COLUMNS)
    cell, ratio = format_ratio(saving.ratio), saving.ratio.value
    if strategy == comparison.control:
        text = "1×"
    else:
        is_confirmed = comparison.control_differences[strategy].sign * (ratio - 1) > 0
        text = cell.text if is_confirmed else "none shown"
    costs = {"score": saving.score, "cost": saving.cost, "control's cost": saving.control_cost}
    return [
        Cell(f"{saving.score:{comparison.options.score_format}}", saving.score),
        *(Cell(format_amount(cost), cost) for cost in (saving.cost, saving.control_cost)),
        Cell(text, ratio, {**cell.extra_values, **costs}),
    ]


def format_amount(cost: float) -> str:
    """Format `cost` with one decimal if it is below 10, and otherwise as an integer."""
    return f"{cost:,.0f}" if cost >= 10 else f"{cost:.1f}"


def format_ratio(ratio: CensoredSamples | None) -> Cell:
    """Format `ratio` with its interval, as in `24× (18 to 31)`, or as `> 40×` if it is censored."""
    return format_cost(ratio, is_ratio=True)


def format_cost(samples: CensoredSamples | None, is_ratio: bool = False) -> Cell:
    """Format `samples` with their interval, as in `53 (46 to 71)`, or as `> 110` if censored."""
    if samples is None:
        return MISSING_CELL

    def format_number(value: float) -> str:
        if value >= 10 or not is_ratio:
            return format_amount(value)
        return f"{value:.{1 if value >= 1.1 else 2}f}"

    lower, upper = float(samples.lower[0]), float(samples.upper[0])
    low, high = samples.compute_interval()
    is_exact, suffix = lower == upper, "×" if is_ratio else ""
    if is_exact:
        text = f"{format_number(lower)}{suffix}"
    elif samples.is_unbounded:
        text = "unknown"
    elif lower > 0:
        text = f"> {format_number(lower)}{suffix}"
    else:
        text = f"< {format_number(upper)}{suffix}"
    if low > 0 and high < np.inf:
        text += f" ({format_number(low)} to {format_number(high)})"
    elif low > 0 and (is_exact or format_number(low) != format_number(lower)):
        text += f" (at least {format_number(low)})"
    elif high < np.inf and (is_exact or format_number(high) != format_number(upper)):
        text += f" (at most {format_number(high)})"
    elif is_exact and not np.isnan(low):
        text += " (interval unknown)"
    above, below = (np.nan, np.nan) if is_exact else (lower, upper)
    return Cell(text, samples.value, {"low": low, "high": high, "above": above, "below": below})
