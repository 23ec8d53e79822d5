"""Line styles and panels shared by the single-study and multi-study figures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from pathal.reports.cell_formatting import SUPERVISED_LABEL
from pathal.reports.comparison import StrategyComparison, find_ablated_method
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.figure import add_legend, wrap_text
from pathal.reports.results import select_strategy_rows
from pathal.reports.statistics import estimate_mean

type LineStyle = dict[str, Any]  # Keyword arguments of `Line2D`.

_MAX_BANDS = 3

# Colorblind-safe colors from Paul Tol's muted scheme and from the Okabe-Ito palette.
BLUE, ORANGE, GREEN, PURPLE, SKY = "#0072B2", "#E69F00", "#117733", "#AA4499", "#56B4E9"
WINE, OLIVE, TEAL, INDIGO, ROSE = "#882255", "#999933", "#44AA99", "#332288", "#CC6677"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, SKY, WINE, OLIVE, TEAL, INDIGO, ROSE)
DASH_PATTERNS = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
REFERENCE_STYLE: LineStyle = {"color": "#666666", "linestyle": (0, (1, 2)), "linewidth": 1.2}

# Strategies that share a color here serve different tasks. If both are in one report, the first
# keeps it.
_BUILT_IN_STYLES = {
    "random": ("#000000", "o"),
    "cover": ("#D55E00", "s"),
    "shal": (BLUE, "D"),
    "openal": (BLUE, "^"),
    "entropy": (ORANGE, "^"),
    "coreset": (GREEN, "v"),
    "bald": (PURPLE, "P"),
    "certainty": (PURPLE, "<"),
    "largest": (SKY, "<"),
    "ra": (SKY, "P"),
    "clasp": (WINE, "X"),
    "lfosa": (WINE, "v"),
    "badge": (OLIVE, ">"),
    "maxherding": (TEAL, "p"),
    "detector": (INDIGO, "X"),
    "margin": (ROSE, "D"),
    "eaoa": ("#EE3377", "h"),
}
_FALLBACK_COLORS = ("#8A2BE2", "#66C21E", "#8C510A", "#00D4E4", "#777777", "#CCBB00", "#004949")
_FALLBACK_MARKERS = "*dH8"


class LineStyles:
    """Assigns each strategy one line style for all figures of a report.

    No two strategies have the same color, unless `options` assigns it to both. An ablation has its
    method's marker, hollow, and the next dash pattern of a cycle.

    Args:
        strategies: All strategies, including unreported ones, so that filtering changes no color.
        options: The display names and color overrides.
    """

    def __init__(self, strategies: Sequence[str], options: ReportOptions) -> None:
        self._options = options
        self._styles: dict[str, LineStyle] = {}
        colors, ablation_counts = _assign_colors(strategies, options), Counter[str]()
        fallback_markers = cycle(_FALLBACK_MARKERS)
        for name in sorted(strategies):  # A method sorts before its ablations.
            if method := find_ablated_method(name, strategies):
                ablation_counts[method] += 1
                dashes = DASH_PATTERNS[ablation_counts[method] % len(DASH_PATTERNS)]
                style = self._styles[method] | {"linestyle": dashes, "markerfacecolor": "white"}
            else:
                is_built_in = name in _BUILT_IN_STYLES
                marker = _BUILT_IN_STYLES[name][1] if is_built_in else next(fallback_markers)
                size = 5.5 if marker == "*" else 3.5
                style = {"marker": marker, "markersize": size, "linestyle": "-"}
            self._styles[name] = style | {"color": colors[name]}

    def __getitem__(self, strategy: str) -> LineStyle:
        return self._styles[strategy]

    def draw_legend(self, figure: Figure, names: list[str], has_reference: bool = False) -> None:
        """Add a legend of the strategies `names`, and the reference line if `has_reference`."""
        handles = [Line2D([], [], **self[name]) for name in names]
        labels = list(map(self._options.get_display_name, names))
        if has_reference:
            handles.append(Line2D([], [], **REFERENCE_STYLE))
            labels.append(SUPERVISED_LABEL)
        add_legend(figure, handles, labels)


def _assign_colors(strategies: Sequence[str], options: ReportOptions) -> dict[str, str]:
    colors = dict(options.colours)
    for name, (color, _) in _BUILT_IN_STYLES.items():
        if name in strategies and to_hex(color) not in map(to_hex, colors.values()):
            colors.setdefault(name, color)
    reserved_colors = [*colors.values(), *(color for color, _ in _BUILT_IN_STYLES.values())]
    other_names = sorted(set(strategies) - colors.keys())
    return colors | dict(zip(other_names, _generate_colors(reserved_colors), strict=False))


def _generate_colors(reserved_colors: list[str]) -> Iterator[str]:
    """Yield the `_FALLBACK_COLORS` not in `reserved_colors`, then farthest-point RGB samples."""
    yield from (c for c in _FALLBACK_COLORS if to_hex(c) not in map(to_hex, reserved_colors))
    grid = np.array([rgb for rgb in product(np.linspace(0, 1, 12), repeat=3) if sum(rgb) < 1.9])
    used_colors = [to_rgb(color) for color in (*reserved_colors, *_FALLBACK_COLORS)]
    while True:
        distances = np.linalg.norm(grid[:, None] - np.array(used_colors), axis=2)
        used_colors.append(tuple(grid[distances.min(1).argmax()]))
        yield to_hex(used_colors[-1])


def draw_mean_curve(
    axes: Axes, x: ArrayLike, curves: pd.DataFrame, style: LineStyle, errorbar: str = "none"
) -> None:
    """Plot the mean over the rows of `curves` against `x`, with a band of ± `errorbar`."""
    if curves.empty:
        return
    estimates = map(estimate_mean, curves.to_numpy().T)
    mean, error = np.array([(value.mean, value.get_error(errorbar)) for value in estimates]).T
    axes.plot(x, mean, **style)
    if errorbar != "none":
        axes.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.12, lw=0)


def draw_curves_by_budget(
    axes: Axes,
    comparison: StrategyComparison,
    curves: pd.DataFrame,
    styles: LineStyles,
    variants: Sequence[str] = (),
) -> None:
    """Plot the mean of `curves` against the budget for `variants`, or else for the methods."""
    results, names = comparison.results, variants or comparison.methods
    has_all_bands = variants or len(names) <= _MAX_BANDS  # More would occlude the curves.
    banded_names = names if has_all_bands else [*comparison.ranked_methods[:1], comparison.control]
    for name in reversed(names):
        rows = select_strategy_rows(curves, name)
        errorbar = comparison.options.errorbar if name in banded_names else "none"
        draw_mean_curve(axes, results.budgets, rows, styles[name], errorbar)
    axes.set_xlabel(results.budget_label)
    steps = np.diff(results.budgets)
    if len(steps) > 2 and steps[-1] >= 4 * steps[0] > 0:  # A linear axis compresses early rounds.
        set_log_x_axis(axes)
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_learning_curves(axes: Axes, comparison: StrategyComparison, styles: LineStyles) -> None:
    """Plot each method's learning curve and the score of the fully supervised baseline."""
    draw_curves_by_budget(axes, comparison, comparison.curves, styles)
    draw_supervised_score(axes, comparison.supervised_scores)


def draw_supervised_score(axes: Axes, scores: pd.Series[float]) -> None:
    """Draw a horizontal line on `axes` at the mean of `scores`, unless `scores` is empty.

    Call this function last, because it fixes the y limits.
    """
    if len(scores):
        axes.axhline(scores.mean(), **REFERENCE_STYLE)
        axes.autoscale_view()
    clip_score_axis(axes)


def clip_score_axis(axes: Axes) -> None:
    """Clip the y limits of `axes` to about [0, 1], which an error band can exceed.

    Call this function after plotting.
    """
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -0.015), min(high, 1.015))


def draw_control_differences(
    axes: Axes, comparison: StrategyComparison, strategies: Sequence[str], styles: LineStyles
) -> None:
    """Draw a forest plot of AULC differences from the control; significant markers are filled."""
    for y, name in enumerate(strategies):
        if difference := comparison.control_differences.get(name):
            style = styles[name] | {"markersize": styles[name]["markersize"] + 1.5}
            style["markerfacecolor"] = style["color"] if difference.sign else "white"
            axes.errorbar(difference.estimate.mean, y, xerr=difference.estimate.margin, **style)
    axes.axvline(0, color="black", linewidth=0.8)
    labels = [wrap_text(comparison.options.get_display_name(name), 1.2) for name in strategies]
    axes.set_yticks(range(len(strategies)), labels)
    xlabel = wrap_text(f"area minus {comparison.control_name}", 1.2)
    axes.set(xlabel=xlabel, ylim=(len(strategies) - 0.3, -0.7))
    set_sparse_x_ticks(axes)


def set_sparse_x_ticks(axes: Axes) -> None:
    """Set two or three x ticks on `axes`, for a narrow panel. Call this after plotting."""
    low, high = axes.get_xlim()
    ticks = np.asarray(MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(low, high))
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    axes.set_xticks(ticks[:: 2 if len(ticks) > 2 else 1])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:zg}".replace("-", "−"))


def set_log_x_axis(axes: Axes) -> None:
    """Set a logarithmic x scale on `axes` if it has two to four round ticks, otherwise linear.

    Call this function after plotting.
    """
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    powers = 10.0 ** np.arange(10)
    candidates = [np.outer(powers, multiples).ravel() for multiples in ((1, 2, 5), (1, 3), (1,))]
    visible_ticks = [t[(low <= t) & (t <= high)] for t in (*candidates, powers[::2])]
    if ticks := [ticks for ticks in visible_ticks if 2 <= len(ticks) <= 4]:
        axes.set_xticks(ticks[0])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set_xscale("linear")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
