import shutil

import pytest
from synthetic_results import read_directory_contents, write_offset_study

from pathal.reports.build import report_folder, write_report

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def test_write_report_removes_stale_figures_and_keeps_user_files(tmp_path):
    write_report(write_offset_study(tmp_path, {"random": 0, "m": 0, "m-no-x": 0}))
    (user_file := tmp_path / "report/figures/user.png").write_text("user content")
    assert (tmp_path / "report/figures/ablation.png").exists()
    write_report(write_offset_study(tmp_path, {"random": 0, "m": 0}))
    assert not list(tmp_path.glob("report/figures/ablation.*"))
    assert user_file.read_text() == "user content"
    assert report_folder(tmp_path) == tmp_path / "report"


@pytest.mark.parametrize("conflict", ["modified", "no manifest", "symlink", "file as directory"])
def test_write_report_uses_next_directory_on_conflict(tmp_path, conflict):
    write_report(write_offset_study(tmp_path, {"random": 0, "a": 0}))
    report_directory = tmp_path / "report"
    if conflict == "modified":
        (report_directory / "report.tex").write_text("my paper")
    elif conflict == "no manifest":
        (report_directory / ".pathal-files").unlink()
    elif conflict == "symlink":
        (report_directory / "report.tex").rename(tmp_path / "paper.tex")
        (report_directory / "report.tex").symlink_to(tmp_path / "paper.tex")
    else:
        shutil.rmtree(report_directory / "tables")
        (report_directory / "tables").write_text("notes")
    expected_contents = read_directory_contents(report_directory)
    for _ in range(2):
        summary = write_report(write_offset_study(tmp_path, {"random": 0, "b": 0}))
        assert "left unchanged" in summary and summary.endswith("report-2/index.html")
    assert read_directory_contents(report_directory) == expected_contents
    assert report_folder(tmp_path) == tmp_path / "report-2"
