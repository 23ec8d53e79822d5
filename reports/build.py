"""Writes the report of one study into the study directory."""

import re
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

from pathal.common.atomic_io import OutputDirectory
from pathal.common.errors import format_truncated_list
from pathal.reports.comparison import create_comparison
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.document import HTML_FILE, SUBDIRECTORIES, write_report_files
from pathal.reports.results import read_results
from pathal.reports.single_study.document import build_study_document
from pathal.reports.single_study.tables import build_comparison_table

_REPORT_DIRECTORY = "report"


def write_report(
    study_directory: Path, thresholds: Sequence[float] = (), options: ReportOptions | None = None
) -> str:
    """Write a study's report as HTML, LaTeX, CSV tables and figures.

    The report goes to `report/` in `study_directory`. If that would overwrite a file that pathal
    did not write, or that was modified, it goes to `report-2/` or the next available number.

    Args:
        study_directory: The output directory of `pathal run`. It needs only results.csv, or
            results.csv.gz.
        thresholds: The scores in the efficiency table. They override `options.thresholds`.
        options: Overrides of the `[report]` settings that were saved with the study.

    Returns:
        A printable summary: the comparison table, the conclusions and the path of index.html.

    Raises:
        ReportError: If a study file is invalid, no run has finished, or `options` names a
            strategy, cohort, metric or budget that the study lacks.
    """
    results, overrides = read_results(study_directory), options or ReportOptions()
    overrides.check_names(results.strategies, results.cohorts)
    results.check_options(overrides)
    options = results.saved_options.apply_overrides(overrides)
    if thresholds:
        options = options.model_copy(update={"thresholds": list(thresholds)})

    warnings = []
    unknown_names = options.find_unknown_strategies(results.strategies)
    if options.cohort not in ("test", *results.cohorts):
        unknown_names.append(options.cohort)
    if unknown_names:
        names_text = format_truncated_list(unknown_names)
        warnings.append(f"The report settings name {names_text}, which the study lacks.")
    for key, message in results.find_unavailable_options(options).items():
        warnings.append(f"The saved setting report.{key} is ignored: {message}.")
    comparison = create_comparison(results, options)

    document = build_study_document(comparison)
    files = document.render_files()
    directory = _find_available_directory(study_directory, files)
    write_report_files(files, directory)
    if directory.name != _REPORT_DIRECTORY:
        warnings.append(
            f"{study_directory / _REPORT_DIRECTORY} contains files that were modified or not "
            "written by pathal, so it is left unchanged. Move it to write the report there again."
        )
    table_text = build_comparison_table(comparison).to_text()
    return "\n".join([table_text, *document.summary, *warnings, f"Report: {directory / HTML_FILE}"])


def report_folder(study_directory: Path) -> Path:
    """Find the directory of the study's most recent report.

    Args:
        study_directory: The directory that was passed to `write_report`.

    Returns:
        Of `report/`, `report-2/` and so on, the one with the newest unmodified index.html, or
        `report/` if there is none.
    """
    candidates = [
        path
        for path in study_directory.iterdir()
        if re.fullmatch(rf"{_REPORT_DIRECTORY}(-\d+)?", path.name)
        and path.is_dir()
        and OutputDirectory(path).is_unmodified_output(HTML_FILE)
    ]
    default = study_directory / _REPORT_DIRECTORY
    return max(candidates, key=lambda path: (path / HTML_FILE).stat().st_mtime_ns, default=default)


def _find_available_directory(study_directory: Path, file_names: Collection[str]) -> Path:
    suffixes = ("" if number == 1 else f"-{number}" for number in count(1))
    directories = (study_directory / f"{_REPORT_DIRECTORY}{suffix}" for suffix in suffixes)
    return next(path for path in directories if not _has_conflicts(path, file_names))


def _has_conflicts(directory: Path, file_names: Collection[str]) -> bool:
    paths = [directory, *(directory / name for name in SUBDIRECTORIES)]
    if any(path.exists(follow_symlinks=False) and not path.is_dir() for path in paths):
        return True
    return bool(OutputDirectory(directory).find_conflicts(file_names))
