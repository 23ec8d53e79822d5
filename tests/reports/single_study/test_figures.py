import numpy as np
import pytest
from matplotlib.figure import Figure
from synthetic_results import build_report, create_rows, write_study

from pathal.reports.plotting import set_log_x_axis, set_sparse_x_ticks


@pytest.mark.parametrize("set_ticks", [set_log_x_axis, set_sparse_x_ticks])
def test_x_axis_has_two_labelled_ticks_for_any_range(set_ticks):
    rng, axes = np.random.default_rng(100), Figure().subplots()
    for low, factor in 10 ** rng.uniform([0, 0.05], [4, 3], (40, 2)):
        axes.set_xlim(low, low * factor)
        set_ticks(axes)
        ticks = [tick for tick in axes.get_xticks() if low <= tick <= low * factor]
        assert len(set(axes.xaxis.get_major_formatter().format_ticks(ticks))) == len(ticks) >= 2


def test_open_set_figures_show_three_metrics_with_bands(tmp_path):
    series = [("query", "precision"), ("query", "recall"), ("test", "accuracy")]
    row_lists = [
        create_rows(name, [0.1, 0.2 * index + 0.1 * seed], seed, cohort, metric=metric)
        for name in ("random", "openal", "openal-no-st")
        for seed in range(2)
        for index, (cohort, metric) in enumerate([*series, ("query", "recall_ceiling")])
    ]
    sections = build_report(write_study(tmp_path, *row_lists)).sections
    for plot in sections[0].items[-1], sections[1].items[-1]:
        panels = plot.draw_figure().axes
        assert [axes.get_title() for axes in panels] == ["precision", "recall", "accuracy"]
        final_means = [axes.lines[0].get_ydata()[-1] for axes in panels]
        assert final_means == pytest.approx([0.05, 0.25, 0.45])
        assert [len(axes.collections) for axes in panels] == [2, 2, 2]
