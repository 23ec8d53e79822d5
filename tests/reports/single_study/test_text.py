import json
import re

from synthetic_results import (
    build_multi_study_report,
    build_report,
    create_rows,
    get_table,
    write_offset_study,
    write_study,
)


def test_report_text_depends_on_strategies_and_split(tmp_path):
    offsets = {"random": 0} | {f"s{number}": 0 for number in range(15)}
    fixed_split, per_seed_split = ({"split": {"per_seed": value}} for value in (False, True))
    document = build_report(write_offset_study(tmp_path, offsets, config=fixed_split))
    summary = " ".join(document.summary)
    assert "and 12 others" in summary and "a new study on fresh seeds" in summary
    assert "one fixed split" in summary
    assert not any("SHAL" in heading for heading in document.bullet_lists)
    document = build_report(write_offset_study(tmp_path, {"shal": 0}, config=per_seed_split))
    assert "ran 1 strategy on" in document.methods[0]
    assert document.bullet_lists["Departures from SHAL"]
    document = build_report(write_offset_study(tmp_path, offsets, config=per_seed_split))
    assert "fixed split" not in " ".join(document.summary)


def test_open_set_summary_reports_final_recall(tmp_path):
    final_recalls = {"random": [0.3, 0.4], "openal": [0.7, 0.8], "openal-no-st": [0.5, 0.5]}
    row_lists = [
        create_rows(name, [0.1, recall], seed, cohort, metric=metric)
        for name, recalls in final_recalls.items()
        for seed, recall in enumerate(recalls)
        for cohort, metric in [("test", "accuracy"), ("query", "recall")]
    ]
    summary = build_report(write_study(tmp_path, *row_lists)).summary
    assert summary[-1] == "Targets found in the end, on average: openal 75%, random 35%."


def test_captions_and_methods_count_only_finished_runs(tmp_path):
    write_offset_study(tmp_path, {"random": 0, "a": 0}, seed_count=3)
    planned = {name: list(range(20)) for name in ("random", "a", "never-run")}
    (tmp_path / "study.json").write_text(json.dumps({"planned": planned}))
    document = build_report(tmp_path)
    assert "ran 2 strategies" in document.methods[0] and "over 3 paired" in document.methods[0]
    assert get_table(document, "curves").caption.endswith("over 3 seeds.")
    assert re.search(r"No evidence.*\. (a|random) has the largest area", document.summary[0])


def test_report_uses_directory_name_for_manifest_dataset(tmp_path):
    write_offset_study(tmp_path, {"random": 0}, 1, dataset="folder", config={"data": "/a/colon"})
    document = build_report(tmp_path)
    assert document.title == "Active learning on colon" and "on colon (" in document.methods[0]
    assert "(colon, learner" in get_table(document, "curves").caption


def test_summary_reports_lower_click_cost_of_control(paper_study):
    summary = build_report(paper_study).summary
    assert summary[0].startswith("Better than random") and "split: shal (+0.04" in summary[0]
    assert re.search("Dice: shal .*; random .*So random needed fewer", summary[-1])


def test_summaries_list_library_and_hardware_differences(tmp_path):
    write_offset_study(tmp_path, {"random": 0})
    first = {"versions": {"torch": "2.16", "numpy": "2.6"}, "hardware": {"cpu": "A"}}
    second = {"versions": {"torch": "2.17", "numpy": "2.6"}, "hardware": {"cpu": "A", "gpu": "B"}}
    for environments in [first], [first, second]:
        (tmp_path / "study.json").write_text(json.dumps({"environments": environments}))
        for document in build_report(tmp_path), build_multi_study_report([tmp_path]):
            expected = "libraries or hardware (torch: 2.16 and 2.17; gpu: none and B)"
            assert (expected in document.summary[-1]) == (second in environments)
