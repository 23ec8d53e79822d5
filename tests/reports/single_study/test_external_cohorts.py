import pandas as pd
import pytest
from synthetic_results import (
    build_report,
    create_rows,
    get_cells,
    get_table,
    write_offset_study,
    write_study,
)

SHAL_COHORTS = ["charite", "kameda", "lmu", "ukk", "wns", "test"]
SHAL_TABLE_5 = {
    "random": [0.778, 0.810, 0.861, 0.772, 0.786, 0.824],
    "entropy": [0.784, 0.811, 0.869, 0.770, 0.786, 0.827],
    "bald": [0.790, 0.821, 0.863, 0.777, 0.785, 0.809],
    "coreset": [0.772, 0.804, 0.845, 0.761, 0.768, 0.807],
    "shal": [0.796, 0.815, 0.871, 0.795, 0.797, 0.841],
}


def test_generalization_table_reproduces_shal_table_5(tmp_path):
    row_lists = [
        create_rows(name, [score], cohort=cohort)
        for name, scores in SHAL_TABLE_5.items()
        for cohort, score in zip(SHAL_COHORTS, scores, strict=True)
    ]
    cells = get_cells(build_report(write_study(tmp_path, *row_lists)), "generalization")
    assert cells["shal"]["gap"].value == pytest.approx(0.026, abs=0.001)
    assert cells["shal"]["external mean"].value == pytest.approx(0.815, abs=0.001)
    assert cells["bald"]["gap"].value == pytest.approx(0.002, abs=0.001)


def test_generalization_gap_uses_shared_and_merged_classes(tmp_path):
    scores = {
        "test": {"a": 0.9, "b": 0.1, "all": 0.5},
        "x": {"a": 0.7, "all": 0.7},
        "crag": {"gland": 0.2, "all": 0.2},
        "test as crag": {"gland": 0.6, "b": 0.1, "all": 0.35},
        "other": {"cell": 0.3, "all": 0.3},
    }
    row_lists = [
        create_rows("random", [score], cohort=cohort, class_name=class_name)
        for cohort, class_scores in scores.items()
        for class_name, score in class_scores.items()
    ]
    document = build_report(write_study(tmp_path, *row_lists))
    cells = get_cells(document, "generalization")["random"]
    assert "Absent from x and crag: b." in get_table(document, "generalization").footnote
    assert {column: cell.value for column, cell in cells.items()} == pytest.approx(
        {"test": 0.5, "x": 0.7, "external mean": 0.7, "test on shared classes": 0.9, "gap": 0.2}
        | {"test as crag": 0.6, "crag": 0.2, "gap to crag": 0.4, "other (apart)": 0.3}
    )


@pytest.mark.parametrize(
    ("metric", "expected_gap", "expected_scope"),
    [("dice", 0.2, "that they share"), ("pixel_accuracy", -0.2, "their own classes")],
)
def test_generalization_footnote_lists_classes_used_for_gap(
    tmp_path, metric, expected_gap, expected_scope
):
    scores = {"test": {"a": 0.9, "b": 0.1, "all": 0.5}, "external": {"a": 0.7, "all": 0.7}}
    row_lists = [
        create_rows("random", [score], 0, cohort, class_name, name)
        for cohort, class_scores in scores.items()
        for class_name, score in class_scores.items()
        for name in ["dice", *["pixel_accuracy"] * (class_name == "all")]
    ]
    document = build_report(write_study(tmp_path, *row_lists), "external", metric=metric)
    gap = get_cells(document, "generalization")["random"]["gap"].value
    assert gap == pytest.approx(expected_gap)
    assert get_table(document, "generalization").footnote.endswith(f"{expected_scope}.")
    assert "on the external cohort external" in get_table(document, "curves").caption


def test_report_tests_external_cohort_separately(tmp_path):
    tables = []
    for cohort, offset in ("test", 0.03), ("lmu", -0.03):
        write_offset_study(tmp_path, {"random": 0, "a": offset}, cohort=cohort)
        tables.append(pd.read_csv(tmp_path / "results.csv"))
    pd.concat(tables).to_csv(tmp_path / "results.csv", index=False)
    internal, external = build_report(tmp_path), build_report(tmp_path, "lmu")
    assert get_cells(internal, "comparison")["a"]["verdict"].text == "better"
    assert get_cells(internal, "external")["lmu", "a"]["verdict"].text == "worse"
    assert get_cells(external, "comparison")["a"]["verdict"].text == "worse"
    assert "external cohort lmu" in external.summary[0]
