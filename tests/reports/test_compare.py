import pytest
from synthetic_results import read_directory_contents, write_offset_study

from pathal.common.atomic_io import OutputDirectory
from pathal.common.errors import PathalError, ReportError
from pathal.reports.compare import compare_studies, write_comparison
from pathal.reports.options import ReportOptions


def test_write_comparison_replaces_only_unmodified_report_files(tmp_path, stub_figure_rendering):
    study = write_offset_study(tmp_path / "a", {"random": 0, "m": 0, "m-no-x": 0})
    output_directory = tmp_path / "out"
    OutputDirectory(output_directory).write_file("selections.csv", "output of another command")
    write_comparison([study], output_directory)
    assert (output_directory / "tables/ablation.csv").exists()
    write_comparison([study], output_directory, ReportOptions(strategies="m"))
    assert not (output_directory / "tables/ablation.csv").exists()
    assert (output_directory / "selections.csv").exists()
    (output_directory / "tables/areas.tex").write_text("modified")
    expected_contents = read_directory_contents(output_directory)
    with pytest.raises(PathalError, match=r"areas\.tex.*--out"):
        write_comparison([study], output_directory)
    assert read_directory_contents(output_directory) == expected_contents


def test_compare_studies_rejects_duplicate_directories_and_wrong_label_count(tmp_path):
    directories = [write_offset_study(tmp_path / name, {"random": 0}, 1) for name in "xyz"]
    with pytest.raises(ReportError, match="each study once"):
        compare_studies([directories[0], directories[1] / ".." / "x"], ReportOptions())
    with pytest.raises(ReportError, match="one unique --label for each of the 3 studies"):
        compare_studies(directories, ReportOptions(), labels=["one"])
