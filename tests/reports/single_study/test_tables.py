"""Recomputes derived numbers from the printed text of other cells, and tests the format options."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_results import BUDGETS, build_report, create_rows, get_cells, get_table, write_study


@pytest.fixture(scope="module")
def document(paper_study):
    return build_report(paper_study, decimals=5, budget=50)


def parse_table(document, name):
    """Return the leading number of each cell, or NaN if the cell has no leading number."""

    def parse_cell(cell):
        match = re.match(r"[+−]?[\d.,]+", cell.text)
        return float(match[0].replace(",", "").replace("−", "-")) if match else np.nan

    cells = get_cells(document, name)
    return pd.DataFrame.from_dict(cells, orient="index").map(parse_cell)


def approximate_values(expected):
    return pytest.approx(list(expected), abs=2e-5)


def test_table_gains_aulcs_and_p_values_match_printed_scores(document):
    curves, comparison, seeds = (
        parse_table(document, n) for n in ("curves", "comparison", "seeds")
    )
    assert list(curves.pop("Δ")) == approximate_values(curves["110"] - curves["10"])
    assert list(comparison.area) == approximate_values(np.trapezoid(curves, BUDGETS) / 100)
    assert list(comparison.area) == approximate_values(seeds[comparison.index].mean())
    tested = comparison.drop("random")
    assert list(tested["minus random"]) == approximate_values(
        tested.area - comparison.area["random"]
    )
    p_value = max(stats.ttest_rel(seeds[name], seeds.random).pvalue for name in tested.index)
    assert tested["Holm p"].max() == pytest.approx(p_value, abs=0.001)
    areas = np.trapezoid(parse_table(document, "ablation_curves"), BUDGETS) / 100
    assert [parse_table(document, "ablation")["minus the method"].iloc[1]] == approximate_values(
        np.diff(areas)
    )


def test_generalization_gap_is_consistent_with_printed_scores(document):
    table, shared = parse_table(document, "generalization"), parse_table(document, "shared_classes")
    internal, cohorts = table["test on shared classes"], ["charite", "kameda", "lmu", "ukk", "wns"]
    assert list(table.gap) == approximate_values(internal - table["external mean"])
    assert list(table["external mean"]) == approximate_values(table[cohorts].mean(axis=1))
    assert list(internal) == approximate_values(
        shared[[f"as {name}" for name in cohorts]].mean(axis=1)
    )
    assert list(table.test) == list(parse_table(document, "curves")["50"])
    assert "Absent from ukk: muscle, vessels." in get_table(document, "generalization").footnote
    classes = (
        parse_table(document, "per_class")
        .loc[table.index]
        .drop(columns=["muscle", "vessels", "all"])
    )
    assert list(shared["as ukk"]) == approximate_values(classes.mean(axis=1))


def test_cost_tables_match_interpolated_learning_curves(document):
    curves, clicks = (
        parse_table(document, "curves").drop(columns="Δ"),
        parse_table(document, "clicks"),
    )
    costs = []  # The strategy, the score, the printed cost and the cost of each round.
    for column, values in parse_table(document, "efficiency").items():
        costs += [
            (name, float(column[2:]), cost, BUDGETS) for name, cost in values.dropna().items()
        ]
    for (_, name), row in parse_table(document, "reach").dropna().iterrows():
        costs += [
            (name, row.score, row.patients, BUDGETS),
            (name, row.score, row.clicks, clicks.loc[name]),
        ]
    savings = parse_table(document, "savings")
    for name, (score, cost, control_cost, _) in savings.iterrows():
        costs += [(name, score, cost, BUDGETS), ("random", score, control_cost, BUDGETS)]
    assert len(costs) > 30
    for name, score, cost, round_costs in costs:
        expected = np.interp(score, curves.loc[name], round_costs)
        assert cost == pytest.approx(expected, abs=0.55, rel=0.001)
    savings = savings.dropna()
    assert list(savings.index) == ["shal", "random", "coreset"]
    assert list(savings.saving) == pytest.approx(
        list(savings["control's cost"] / savings.cost), abs=0.07
    )


def test_efficiency_table_uses_mean_curve_and_censors_intervals_at_budget(tmp_path):
    curves = [[0.5, 0.9, 0.9]] * 3 + [[0.5, 0.5, 0.5]]
    row_lists = [create_rows("random", curve, seed) for seed, curve in enumerate(curves)]
    row_lists += [create_rows("unstable", [0.5, 0.72, 0.6], seed) for seed in range(4)]
    document = build_report(write_study(tmp_path, *row_lists), thresholds=[0.4, 0.55, 0.7])
    cells = get_cells(document, "efficiency")
    assert [cell.text for cell in cells["random"].values()] == [
        "< 10",
        "13 (at least 12)",
        "23 (at least 20)",
    ]
    assert cells["unstable"]["≥ 0.70"].text == "> 50*"
    assert "falls below it again" in get_table(document, "efficiency").footnote
    assert cells["random"]["≥ 0.70"].is_bold and not cells["random"]["≥ 0.40"].is_bold


def test_options_select_metric_budget_decimals_and_errorbar(paper_study):
    rows = pd.read_csv(paper_study / "results.csv").query("strategy == 'shal' and cohort == 'test'")
    values = rows[(rows["class"] == "all") & (rows.metric == "iou") & (rows.budget == 30)].value
    document = build_report(paper_study, metric="iou", budget=30, decimals=4, errorbar="sd")
    expected = f"{values.mean():.4f} ± {values.std():.4f}"
    columns = {
        "curves": "30",
        "per_class": "all",
        "metrics": "macro foreground IoU",
        "generalization": "test",
    }
    for name, column in columns.items():
        assert get_cells(document, name)["shal"][column].text == expected
    assert re.search("30 patients.*IoU on.*mean ± SD", get_table(document, "per_class").caption)
    cells = get_cells(build_report(paper_study, errorbar="none"), "comparison")["shal"]
    assert "±" not in cells["area"].text and "±" in cells["minus random"].text
