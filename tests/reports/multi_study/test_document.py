import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_results import (
    build_multi_study_report,
    get_cells,
    get_item_names,
    write_click_study,
    write_offset_study,
)


@pytest.fixture
def dataset_studies(tmp_path):
    """Create three studies on different datasets, with partly different strategies."""
    offsets = {
        "x": {"random": 0, "a": 0.04, "b": 0.02, "only": 0.06, "a-no-z": 0.08},
        "y": {"random": 0, "a": 0.04, "b": -0.02},
        "z": {"random": 0, "a": 0.02, "b": 0.04},
    }
    return [write_offset_study(tmp_path / name, offsets[name], dataset=name) for name in offsets]


@pytest.fixture
def query_studies(tmp_path):
    """Create studies in which a score of 0.76 costs 300 (points), 3,000 (tiles) or 9,000 clicks.

    The study that costs 9,000 clicks uses SHAL with patient queries.
    """
    curves = {"cover": [0.5, 0.72, 0.8]}
    patient_curves = {"shal": [0.4, 0.72, 0.8], "random": [0.4, 0.6, 0.7]}
    return [
        write_click_study(tmp_path / "1", "point", [100, 200, 400], curves, 1, 0.5),
        write_click_study(tmp_path / "2", "tile", [10, 40, 80], curves, 50, 1),
        write_click_study(tmp_path / "3", "patient", [10, 20, 40], patient_curves, 300, 6, 0.79),
    ]


def compute_expected_aulc(directory, strategy):
    rows = pd.read_csv(directory / "results.csv")
    scores = rows[rows.strategy == strategy].pivot(index="seed", columns="budget", values="value")
    return np.trapezoid(scores, scores.columns) / 100


def test_mean_ranks_and_wins_match_worked_example(dataset_studies):
    document = build_multi_study_report(dataset_studies)
    cells = get_cells(document, "areas")
    assert list(cells) == ["a", "b", "random", "only"]
    ranks = [cells[name]["mean rank"].value for name in ("a", "b", "random")]
    assert ranks == pytest.approx([4 / 3, 2, 8 / 3])
    assert cells["only"]["mean rank"].text == cells["only"]["y"].text == ""
    assert [cells["b"][key].text for key in ("wins", "losses")] == ["2 of 3", "1 of 3"]
    assert [cells["b"][study].is_bold for study in "xyz"] == [True, False, True]
    assert [get_cells(document, "ranks")["a"][study].value for study in "xyz"] == [2, 1, 2]
    assert get_cells(document, "wins")["a"]["b"].text == "2/3"
    assert list(get_cells(document, "ablation")) == [("x", "a-no-z")]


def test_win_counts_exclude_studies_without_finished_run(dataset_studies):
    path = dataset_studies[1] / "results.csv"
    pd.read_csv(path).query("strategy != 'a' or round < 3").to_csv(path, index=False)
    document = build_multi_study_report(dataset_studies)
    assert get_cells(document, "areas")["a"]["wins"].text == "2 of 2"
    assert get_cells(document, "wins")["a"]["b"].text == "1/2"
    assert "a (in 2 of 2)" in " ".join(document.summary)


def test_differences_table_matches_paired_t_test_against_control(dataset_studies):
    aulc, control_aulc = (compute_expected_aulc(dataset_studies[2], name) for name in "ab")
    document = build_multi_study_report(dataset_studies, against="b", strategies="a")
    row = get_cells(document, "differences")["z", "a"]
    assert row["difference"].value == pytest.approx((aulc - control_aulc).mean())
    assert row["Holm p"].value == pytest.approx(stats.ttest_rel(aulc, control_aulc).pvalue)


def test_report_falls_back_to_random_if_control_is_missing(dataset_studies):
    document = build_multi_study_report(dataset_studies, against="only")
    assert get_cells(document, "differences")["y", "a"]["against"].text == "random"
    assert get_cells(document, "areas")["a"]["wins"].text == "0 of 1"
    assert "only was not run in “y” and “z”" in " ".join(document.summary)


def test_contrasts_table_pairs_strategy_with_first_comparable_study(tmp_path):
    def write_encoder_study(name, offsets, **kwargs):
        config = {"encoder": {"name": name}}
        return write_offset_study(tmp_path / name, offsets, config=config, **kwargs)

    small = write_encoder_study("small", {"random": 0, "a": 0.04})
    large = write_encoder_study("large", {"a": 0.07, "random": 0, "b": 0.02}, seed_count=5)
    other_dataset = write_encoder_study("other", {"random": 0, "a": 0.04}, dataset="e")
    document = build_multi_study_report([small, other_dataset, large], labels=["S", "E", "L"])
    cells = get_cells(document, "contrasts")
    assert list(cells) == [("L", "a"), ("L", "random")]
    large_aulc, small_aulc = (compute_expected_aulc(study, "a")[:5] for study in (large, small))
    row = cells["L", "a"]
    assert [row[key].text for key in ("against", "seeds", "verdict")] == ["S", "5", "better"]
    assert row["difference"].value == pytest.approx((large_aulc - small_aulc).mean())
    assert row["Holm p"].value == pytest.approx(2 * stats.ttest_rel(large_aulc, small_aulc).pvalue)
    assert cells["L", "random"]["verdict"].text == "undecided"


@pytest.mark.parametrize(
    ("overrides", "is_comparable"),
    [
        ({"oracle": {"noise": 0.1}}, True),
        ({"budgets": [100, 200, 500]}, False),
        ({"query": "tile"}, False),
        ({"split": {"test": 0.5}}, False),
        ({"openset": {"targets": ["a", "b"]}}, False),
    ],
)
def test_contrasts_table_requires_equal_split_and_budgets(tmp_path, overrides, is_comparable):
    defaults = {"query": "point", "budgets": [100, 200, 400], "clicks": 1, "tiles": 1}
    defaults["curves"] = {"cover": [0.5, 0.72, 0.8]}
    directories = [
        write_click_study(tmp_path / "1", **defaults),
        write_click_study(tmp_path / "2", **defaults | overrides),
    ]
    assert ("contrasts" in get_item_names(build_multi_study_report(directories))) == is_comparable


def test_cost_ratios_match_worked_example(query_studies):
    document = build_multi_study_report(query_studies)
    ratios, costs = get_cells(document, "ratios_95"), get_cells(document, "reach_95")
    assert {key: cell.value for key, cell in ratios["points", "cover"].items()} == pytest.approx(
        {"clicks": 30, "clicks at 2 px": 60, "clicks at 8 px": 15, "tiles seen": 1.2}
    )
    assert ratios["tiles", "cover"]["clicks"].value == pytest.approx(3)
    assert get_cells(document, "ratios_90")["points", "cover"]["clicks"].value == pytest.approx(30)
    assert costs["patients", "shal"]["clicks"].value == pytest.approx(9000)
    summary = " ".join(document.summary)
    assert "shal (patients) needs 30× (30 to 30) as many clicks as cover (points)" in summary
    assert "A click is no measure of time" in document.methods[-1]


def test_cost_ratio_is_lower_bound_when_baseline_misses_target(query_studies):
    ratios = get_cells(build_multi_study_report(query_studies, against="random"), "ratios_95")
    assert ratios["points", "cover"]["clicks"].text == "> 40×"


def test_cost_ratios_are_paired_by_seed(query_studies):
    # Costs vary tenfold between seeds, by the same factor in both studies.
    seeds = [100, 101, 102, 103]
    for directory, seed_order in (query_studies[0], seeds), (query_studies[2], seeds[::-1]):
        path = directory / "results.csv"
        table = pd.read_csv(path)
        table.loc[table.cohort == "query", "value"] *= 1 + 3 * (table.seed - 100)
        pd.concat(table[table.seed == seed] for seed in seed_order).to_csv(path, index=False)
    ratios = get_cells(build_multi_study_report(query_studies), "ratios_95")
    bounds = ratios["points", "cover"]["clicks"].extra_values
    assert (bounds["low"], bounds["high"]) == pytest.approx((30, 30))


def test_cost_ratios_are_omitted_for_different_encoders(tmp_path):
    curves = {"random": [0.5, 0.8]}
    directories = [
        write_click_study(tmp_path / query, query, [1, 2], curves, 1, 1, encoder={"name": query})
        for query in ("point", "patient")
    ]
    document = build_multi_study_report(directories)
    assert "ratios_95" not in get_item_names(document)
    assert "no ratio of clicks for d" in document.summary[-1]
