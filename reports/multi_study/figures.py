"""Builds the figures that compare several studies."""

from collections.abc import Iterator
from functools import partial
from itertools import batched, cycle

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pathal.reports.cell_formatting import SUPERVISED_LABEL
from pathal.reports.comparison import COST_LABELS, TARGET_FRACTIONS
from pathal.reports.multi_study.comparison import (
    ComparableStudies,
    MultiStudyComparison,
    StudiesByLabel,
)
from pathal.reports.plotting import (
    DASH_PATTERNS,
    REFERENCE_STYLE,
    LineStyle,
    LineStyles,
    draw_control_differences,
    draw_learning_curves,
    draw_mean_curve,
    draw_supervised_score,
    set_log_x_axis,
)
from pathal.reports.rendering.figure import (
    Plot,
    add_legend,
    create_panels,
    create_wrapped_panels,
    wrap_text,
)
from pathal.reports.results import select_strategy_rows

_PANELS_PER_FIGURE = 6
_STUDY_MARKERS = "os^DvP<X>"
_TARGET_SCORE_STYLE: LineStyle = {"color": "#AAAAAA", "linewidth": 0.8}


def build_curves_plots(comparison: MultiStudyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield plots with one panel of learning curves per study."""
    caption = comparison.format_caption("The learning curves of each study")
    for name, studies in _split_into_figures("curves", comparison.studies):
        draw_figure = partial(_draw_curves, studies, comparison.methods, styles)
        yield Plot(name, "Learning curves", caption, draw_figure)


def build_differences_plots(comparison: MultiStudyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield plots with one panel of AULC differences per study that has a control."""
    caption = comparison.format_caption(
        "Each strategy's paired difference in area from the control with its 95% interval, filled "
        "if significant after Holm's correction",
        has_means=False,
    )
    tested_studies = {
        label: study for label, study in comparison.studies.items() if study.control_differences
    }
    for name, studies in _split_into_figures("differences", tested_studies):
        draw_figure = partial(_draw_differences, studies, comparison.methods, styles)
        yield Plot(name, "Differences from the control", caption, draw_figure)


def build_clicks_plots(comparison: MultiStudyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield a plot of scores against clicks and tiles seen for each group that has cost ratios."""
    groups = [group for group in comparison.comparable_groups if group.has_ratios]
    for number, group in enumerate(groups, 1):
        description = f"The mean score on {group.dataset} against clicks and against tiles seen"
        if not comparison.options.strategies:
            description += ", for each study's best strategy and its control"
        caption = comparison.format_caption(description, has_means=False)
        name, title = _format_figure_name("clicks", number), f"Clicks on {group.dataset}"
        yield Plot(name, title, caption, partial(_draw_scores_by_cost, group, styles))


def _split_into_figures(stem: str, studies: StudiesByLabel) -> Iterator[tuple[str, StudiesByLabel]]:
    for number, batch in enumerate(batched(studies.items(), _PANELS_PER_FIGURE, strict=False), 1):
        yield _format_figure_name(stem, number), dict(batch)


def _format_figure_name(stem: str, number: int) -> str:
    return stem if number == 1 else f"{stem}-{number}"


def _draw_curves(studies: StudiesByLabel, methods: list[str], styles: LineStyles) -> Figure:
    figure, panels = create_wrapped_panels(len(studies), 1.5, 2.2 if len(studies) < 3 else 1.8)
    for axes, (label, study) in zip(panels, studies.items(), strict=True):
        draw_learning_curves(axes, study, styles)
        axes.set(title=wrap_text(label, 1.2), ylabel=study.results.short_metric_label)
    plotted_methods = {name for study in studies.values() for name in study.methods}
    has_reference = any(len(study.supervised_scores) for study in studies.values())
    styles.draw_legend(figure, [name for name in methods if name in plotted_methods], has_reference)
    return figure


def _draw_differences(studies: StudiesByLabel, methods: list[str], styles: LineStyles) -> Figure:
    tested_methods = {name for study in studies.values() for name in study.control_differences}
    methods = [name for name in methods if name in tested_methods]
    figure, panels = create_wrapped_panels(
        len(studies), 1.55, 0.8 + 0.15 * len(methods), sharey=True
    )
    for axes, (label, study) in zip(panels, studies.items(), strict=True):
        draw_control_differences(axes, study, methods, styles)
        axes.set_title(wrap_text(label, 1.2))
    return figure


def _draw_scores_by_cost(group: ComparableStudies, styles: LineStyles) -> Figure:
    """Plot score against cost for `group`, with a color per strategy and a dash style per study."""
    figure, [panels] = create_panels(1, 2, 2.4, sharey=True, width_ratios=[3, 2])
    axes_by_metric = dict(zip(("clicks", "tiles_seen"), panels, strict=True))
    legend: dict[str, LineStyle] = {}
    for (label, study), dashes, marker in zip(
        group.studies.items(), cycle(DASH_PATTERNS), cycle(_STUDY_MARKERS)
    ):
        for name in _select_plotted_methods(group, label):
            style = styles[name] | {"linestyle": dashes, "marker": marker, "markersize": 3.5}
            legend[f"{study.options.get_display_name(name)} ({label})"] = style
            for metric, axes in axes_by_metric.items():
                x = select_strategy_rows(study.results.get_curves("query", metric), name).mean()
                draw_mean_curve(axes, x, select_strategy_rows(study.curves, name), style)
    fraction = TARGET_FRACTIONS[-1]
    for metric, axes in axes_by_metric.items():
        axes.set_xlabel(COST_LABELS[metric])
        set_log_x_axis(axes)
        axes.axhline(group.supervised_scores.mean() * fraction, **_TARGET_SCORE_STYLE)
        draw_supervised_score(axes, group.supervised_scores)
    panels[0].set_ylabel(study.results.metric_label)
    legend |= {SUPERVISED_LABEL: REFERENCE_STYLE, f"{fraction:.0%} of it": _TARGET_SCORE_STYLE}
    add_legend(figure, [Line2D([], [], **style) for style in legend.values()], list(legend))
    return figure


def _select_plotted_methods(group: ComparableStudies, label: str) -> list[str]:
    """Return the methods of the study `label` in `group` to plot against cost.

    Unless `options.strategies` is set, only the best method, the control and the baseline are
    selected, to limit the line count.
    """
    study = group.studies[label]
    if not study.results.has_clicks:
        return []
    if study.options.strategies:
        return study.methods
    selected = [(label, study.ranked_methods[0]), (label, study.control), group.baseline]
    return [name for name in study.methods if (label, name) in selected]
