import gzip

import pytest
from synthetic_results import create_rows, write_study

from pathal.common.errors import ReportError
from pathal.common.study_format import FORMAT_VERSION
from pathal.reports import results
from pathal.reports.results import read_results

CURVE = [0.6144, 0.7327, 0.7857, 0.8180, 0.8279, 0.8335]


def test_finished_runs_exclude_point_run_whose_count_equals_pool_size(tmp_path):
    facts = {"unit": "point", "rounds": 3, "sizes": {"pool": {"units": 30, "tiles": 30}}}
    row_lists = create_rows("random", [0.1, 0.2, 0.3]), create_rows("cover", [0.1, 0.2])
    write_study(tmp_path, *row_lists, facts=facts)
    assert read_results(tmp_path).find_missing_seeds(["random", "cover"]) == {"cover": [0]}


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("0.7327", "high", "row 2 has a value that is not a number"),
        ("0.7327", '"0,7327"', "not a number. Save it with commas"),
        ("0.6144", "0,6144", "header"),
        ("0.7327", "0,7327", "Expected 14 fields"),
        (",", ";", "no column dataset.*Save it with commas"),
        ("cohort", "split", "no column cohort"),
        (",2,30,", ",1,30,", "repeats"),
        (",dice,0.8335", "", "row 6 has no metric"),
        ("dice", "iou", "no finished run"),
    ],
)
def test_read_results_rejects_invalid_csv(tmp_path, old, new, pattern):
    path = write_study(tmp_path, create_rows("random", CURVE)) / "results.csv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ReportError, match=rf"results\.csv.*{pattern}"):
        read_results(tmp_path)


def test_read_results_reads_gzip_file_within_uncompressed_size_limit(tmp_path, monkeypatch):
    path = write_study(tmp_path, create_rows("random", CURVE)) / "results.csv"
    content = gzip.compress(path.read_bytes() + b"\n" * (1 << 20))
    (compressed_path := path.rename(tmp_path / "results.csv.gz")).write_bytes(content)
    assert read_results(tmp_path).get_curves("test").iloc[0].tolist() == CURVE
    for invalid_content in content[:-20], content[:20] + bytes(50), b"dataset,learner":
        compressed_path.write_bytes(invalid_content)
        with pytest.raises(ReportError, match=r"results\.csv\.gz: "):
            read_results(tmp_path)
    compressed_path.write_bytes(content)
    monkeypatch.setattr(results, "_MAX_RESULTS_MEGABYTES", 1)
    with pytest.raises(ReportError, match="larger than the limit"):
        read_results(tmp_path)


def test_read_results_ignores_byte_order_mark_and_empty_rows(tmp_path):
    path = write_study(tmp_path, create_rows("random", CURVE)) / "results.csv"
    path.write_text("\ufeff" + path.read_text() + ",,,\n\n", newline="\r\n")
    assert read_results(tmp_path).get_curves("test").iloc[0].tolist() == CURVE


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('{"fa', "corrupt"),
        ('{"facts": [1]}', "corrupt"),
        (f'{{"format": {FORMAT_VERSION + 1}}}', "upgrade pathal"),
    ],
)
def test_read_results_rejects_invalid_metadata(tmp_path, text, pattern):
    (write_study(tmp_path, create_rows("random", [0.5])) / "study.json").write_text(text)
    with pytest.raises(ReportError, match=rf"study\.json.*{pattern}"):
        read_results(tmp_path)
