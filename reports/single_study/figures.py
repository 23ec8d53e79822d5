"""Builds the figures of one study that need only results.csv."""

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pathal.reports.comparison import COST_LABELS, StrategyComparison, get_annotation_costs
from pathal.reports.plotting import (
    PALETTE,
    REFERENCE_STYLE,
    LineStyles,
    clip_score_axis,
    draw_control_differences,
    draw_curves_by_budget,
    draw_learning_curves,
    draw_mean_curve,
    draw_supervised_score,
    set_log_x_axis,
    set_sparse_x_ticks,
)
from pathal.reports.rendering.figure import (
    Plot,
    add_legend,
    create_panels,
    create_wrapped_panels,
    get_figure_width,
    wrap_text,
)
from pathal.reports.results import select_strategy_rows

_MIN_SIDE_BY_SIDE_INCHES = 4.5  # In a narrower figure, the forest plot goes below the curves.


def build_curves_plot(comparison: StrategyComparison, styles: LineStyles) -> Plot:
    """Build the plot of the learning curves and the AULC differences from the control."""
    description = "Learning curves"
    if comparison.control_differences:
        description += (
            f", and the paired differences of their areas from that of {comparison.control_name} "
            "with 95% intervals, filled if significant after Holm's correction"
        )
    caption = comparison.format_caption(description)
    return Plot("curves", "Learning curves", caption, partial(_draw_curves, comparison, styles))


def build_cost_plots(comparison: StrategyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield the plot of scores against clicks and tiles seen, if the study recorded either."""
    if costs := get_annotation_costs(comparison.results):
        title = f"Scores against {' and '.join(COST_LABELS[metric] for metric in costs)}"
        caption = comparison.format_caption(f"Mean {title.lower()}", has_means=False)
        yield Plot("cost", title, caption, partial(_draw_scores_by_cost, comparison, styles))


def build_query_plots(comparison: StrategyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield the plot of precision, recall and accuracy if `comparison` is an open-set study."""
    if comparison.results.is_open_set:
        caption = comparison.format_caption(
            "The precision of each query, the recall of targets and the classifier's score, with "
            "dotted lines at the highest possible recall and at the whole pool's score"
        )
        title = "Precision, recall and accuracy"
        yield Plot("queries", title, caption, partial(_draw_queries, comparison, styles))


def build_sampling_plots(comparison: StrategyComparison) -> Iterator[Plot]:
    """Yield the plot of the labelled class fractions if `comparison` is an open-set study."""
    if comparison.results.is_open_set and comparison.results.list_classes("query", "share"):
        description = "Each target class's cumulative fraction of the labelled targets"
        caption = comparison.format_caption(description, "the queries", "means", has_means=False)
        draw_figure = partial(_draw_class_fractions, comparison)
        yield Plot("sampling", "Labelled classes", caption, draw_figure)


def build_ablation_plot(comparison: StrategyComparison, styles: LineStyles) -> Plot:
    """Build the ablation plot: the learning curves of each base method and its variants."""
    caption = comparison.format_caption("Each method beside its variants")
    draw_figure = partial(_draw_ablation, comparison, styles)
    return Plot("ablation", "Curves of the variants", caption, draw_figure)


def _draw_curves(comparison: StrategyComparison, styles: LineStyles) -> Figure:
    tested_methods = list(comparison.control_differences)
    forest_height = 0.6 + 0.16 * len(tested_methods)
    if not tested_methods:
        figure, grid = create_panels(1, 1, 2.3)
    elif get_figure_width() < _MIN_SIDE_BY_SIDE_INCHES:
        ratios = [1.6, forest_height - 0.4]
        figure, grid = create_panels(2, 1, 2 + forest_height, height_ratios=ratios)
    else:
        figure, grid = create_panels(1, 2, max(2.3, forest_height), width_ratios=[2.2, 1])
    draw_learning_curves(grid.flat[0], comparison, styles)
    grid.flat[0].set_ylabel(comparison.results.metric_label)
    if tested_methods:
        draw_control_differences(grid.flat[1], comparison, tested_methods, styles)
    styles.draw_legend(figure, comparison.methods, not comparison.supervised_scores.empty)
    return figure


def _draw_scores_by_cost(comparison: StrategyComparison, styles: LineStyles) -> Figure:
    annotation_costs = get_annotation_costs(comparison.results)
    figure, [panels] = create_panels(1, len(annotation_costs), 2.2, sharey=True)
    for axes, (metric, costs) in zip(panels, annotation_costs.items(), strict=True):
        for name in reversed(comparison.methods):
            x = select_strategy_rows(costs, name).mean()
            draw_mean_curve(axes, x, select_strategy_rows(comparison.curves, name), styles[name])
        axes.set_xlabel(COST_LABELS[metric])
        set_log_x_axis(axes)
    for axes in panels:
        draw_supervised_score(axes, comparison.supervised_scores)
    panels[0].set_ylabel(comparison.results.metric_label)
    styles.draw_legend(figure, comparison.methods, not comparison.supervised_scores.empty)
    return figure


def _draw_queries(comparison: StrategyComparison, styles: LineStyles) -> Figure:
    figure, panels = create_wrapped_panels(3, 1.5, 1.9)
    _draw_open_set_curves(panels, comparison, styles)
    max_recall = comparison.results.get_curves("query", "recall_ceiling").mean()
    panels[1].plot(comparison.results.budgets, max_recall, **REFERENCE_STYLE)
    draw_supervised_score(panels[2], comparison.supervised_scores)
    for axes in panels:
        clip_score_axis(axes)
    styles.draw_legend(figure, comparison.methods)
    return figure


def _draw_open_set_curves(
    panels: list[Axes],
    comparison: StrategyComparison,
    styles: LineStyles,
    names: Sequence[str] = (),
) -> None:
    """Plot the precision, recall and score of `names` (default: the methods) in `panels`."""
    results = comparison.results
    curves_by_title = {name: results.get_curves("query", name) for name in ("precision", "recall")}
    curves_by_title[results.metric_label] = comparison.curves
    for axes, (title, curves) in zip(panels, curves_by_title.items(), strict=True):
        draw_curves_by_budget(axes, comparison, curves, styles, names)
        axes.set_title(title)


def _draw_class_fractions(comparison: StrategyComparison) -> Figure:
    results, classes = comparison.results, comparison.results.list_classes("query", "share")
    figure, panels = create_wrapped_panels(len(comparison.methods), 1.1, 1.3, sharey=True)
    fractions = [results.get_curves("query", "share", name) for name in classes]
    for axes, name in zip(panels, comparison.methods, strict=True):
        means = [select_strategy_rows(curves, name).mean().fillna(0) for curves in fractions]
        handles = axes.stackplot(results.budgets, means, colors=PALETTE, linewidth=0.5)
        title = wrap_text(comparison.options.get_display_name(name), 1.0)
        axes.set(title=title, xlabel=results.budget_label, ylim=(0, 1), yticks=[0, 0.5, 1])
        axes.margins(x=0)
        set_sparse_x_ticks(axes)
    figure.supylabel("fraction")
    add_legend(figure, handles, classes)
    return figure


def _draw_ablation(comparison: StrategyComparison, styles: LineStyles) -> Figure:
    results = comparison.results
    groups = [[method, *variants] for method, variants in comparison.variants.items()]
    if results.is_open_set:
        figure, panels = create_wrapped_panels(3 * len(groups), 1.5, 1.9)
        for index, names in enumerate(groups):
            _draw_open_set_curves(panels[3 * index : 3 * index + 3], comparison, styles, names)
    else:
        figure, panels = create_wrapped_panels(len(groups), 2.0, 2.0)
        for axes, names in zip(panels, groups, strict=True):
            draw_curves_by_budget(axes, comparison, comparison.curves, styles, names)
            axes.set_ylabel(results.metric_label)
    for axes in panels:
        clip_score_axis(axes)
    styles.draw_legend(figure, [name for names in groups for name in names])
    return figure
