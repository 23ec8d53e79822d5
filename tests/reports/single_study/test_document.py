import numpy as np
import pandas as pd
import pytest
from synthetic_results import (
    build_report,
    create_rows,
    get_cells,
    get_item_names,
    write_click_study,
    write_offset_study,
    write_study,
)

from pathal.reports.rendering.figure import Plot

SHAL_TABLE_2 = {
    "random": [0.6144, 0.7327, 0.7857, 0.8180, 0.8279, 0.8335],
    "entropy": [0.6106, 0.6958, 0.7511, 0.8092, 0.8165, 0.8399],
    "bald": [0.5581, 0.7624, 0.7884, 0.8159, 0.8262, 0.8370],
    "coreset": [0.5954, 0.7423, 0.7781, 0.8143, 0.8154, 0.8274],
    "shal": [0.6161, 0.6944, 0.8143, 0.8344, 0.8383, 0.8457],
}


def draw_figure(document, name):
    plots = {item.name: item for item in document.items if isinstance(item, Plot)}
    return plots[name].draw_figure()


def test_tables_reproduce_shal_table_2(tmp_path):
    row_lists = [create_rows(name, curve) for name, curve in SHAL_TABLE_2.items()]
    document = build_report(write_study(tmp_path, *row_lists))
    comparison, efficiency = get_cells(document, "comparison"), get_cells(document, "efficiency")
    aulcs = [comparison[name]["area"].value for name in ("shal", "random")]
    assert aulcs == pytest.approx([0.7825, 0.7777], abs=0.001)
    # The paper's Table 1 has the budgets of the next rounds, 50 and 70.
    assert [efficiency[name]["≥ 0.80"].text for name in ("shal", "random")] == ["48", "59"]
    curves = get_cells(build_report(tmp_path, decimals=4), "curves")
    assert [curves[name]["Δ"].text for name in ("random", "bald")] == ["+0.2191", "+0.2789"]
    for column, best, second in ("10", "shal", "random"), ("30", "bald", "coreset"):
        assert [name for name, row in curves.items() if row[column].is_bold] == [best]
        assert [name for name, row in curves.items() if row[column].is_underlined] == [second]
    assert document.summary[1] == "shal has the largest area (0.782)."
    assert "no difference is established" in document.summary[0]
    assert not any(cell.is_bold for row in comparison.values() for cell in row.values())


def test_report_detects_true_differences_and_lists_missing_runs(tmp_path):
    path = write_offset_study(tmp_path, {"random": 0, "good": 0.03, "bad": -0.03}) / "results.csv"
    pd.read_csv(path)[:-4].to_csv(path, index=False)
    document = build_report(tmp_path, thresholds=[0.8])
    cells = get_cells(document, "comparison")
    assert list(cells) == ["good", "random", "bad"]
    assert [name for name, row in cells.items() if row["minus random"].is_bold] == ["good"]
    assert "test split: good (+0.0" in document.summary[0]
    assert "Worse than random: bad" in " ".join(document.summary)
    assert cells["bad"]["seeds"].text == "5 of 6"
    assert document.bullet_lists["Missing runs"] == ["bad: seed 5"]
    assert get_cells(document, "efficiency")["bad"]["≥ 0.80"].text.startswith("> 110")
    assert cells["good"]["saving"].value > 1 == cells["random"]["saving"].value
    assert cells["bad"]["saving"].value < 1


def test_comparison_table_omits_saving_without_significant_difference(tmp_path):
    document = build_report(write_offset_study(tmp_path, {"random": 0, "a": 0}))
    cells = get_cells(document, "comparison")
    assert [cells[name]["saving"].text for name in ("random", "a")] == ["1×", "none shown"]


def test_ablation_table_uses_separate_holm_family(tmp_path):
    offsets = {"random": 0, "m": 0.01, "m-no-x": 0.02, "m-only-y": 0, "m-tuned": 0.03, "k-no-z": 0}
    document = build_report(write_offset_study(tmp_path, offsets))
    comparison, ablation = get_cells(document, "comparison"), get_cells(document, "ablation")
    expected_methods = {"random", "m", "m-tuned", "k-no-z"}
    assert set(comparison) == set(get_cells(document, "wins")) == expected_methods
    assert list(ablation) == ["m", "m-tuned", "m-no-x", "m-only-y"]
    for cells in (comparison, ablation):  # Each family has three tests.
        cell = cells["m-tuned"]["Holm p"]
        assert cell.value == pytest.approx(3 * cell.extra_values["uncorrected"], abs=0)
    assert ablation["m-no-x"]["minus the method"].value == pytest.approx(0.01, abs=0.003)


def test_options_set_strategies_names_colors_and_control(tmp_path):
    write_offset_study(tmp_path, {"random": 0, "Custom": 0.05, "shal": 0.02, "bald": 0.01})
    document = build_report(
        tmp_path,
        strategies="bald,my.py:Custom",
        against="shal",
        names={"Custom": "Ours", "shal": "SHAL"},
        colours={"Custom": "teal"},
    )
    cells = get_cells(document, "comparison")
    assert list(cells) == ["bald", "Ours", "SHAL"]
    assert cells["Ours"]["minus SHAL"].value == pytest.approx(0.03, abs=0.003)
    assert "leave out random" in document.methods[0]
    [legend] = draw_figure(document, "curves").legends
    assert [text.get_text() for text in legend.get_texts()] == ["bald", "Ours", "SHAL"]
    assert legend.legend_handles[1].get_color() == "teal"


def test_cost_to_target_table_and_plot_match_worked_example(tmp_path):
    curves = {"cover": [0.4, 0.7, 0.8], "random": [0.4, 0.6, 0.74]}
    write_click_study(tmp_path, "patient", [10, 20, 40], curves, clicks=300, tiles=5)
    document = build_report(tmp_path)
    cells = get_cells(document, "reach")
    assert {column: cell.value for column, cell in cells["90%", "cover"].items()} == pytest.approx(
        {"score": 0.72, "patients": 24, "clicks": 7200, "tiles seen": 120}
    )
    assert cells["95%", "cover"]["clicks"].text == "9,600 (9,600 to 9,600)"
    assert cells["95%", "random"]["clicks"].text == "> 12,000"
    assert np.isnan(cells["95%", "random"]["clicks"].value)
    assert document.summary[-1].endswith("cover 9,600 (9,600 to 9,600); random > 12,000.")
    assert not {"recall", "queries"} & get_item_names(document)
    figure = draw_figure(document, "cost")
    assert [axes.get_xlabel() for axes in figure.axes] == ["clicks", "tiles seen"]
    assert list(figure.axes[0].lines[0].get_xdata()) == [3000, 6000, 12000]
    assert figure.legends[0].get_texts()[-1].get_text() == "whole pool"
