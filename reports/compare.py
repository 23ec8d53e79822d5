"""Writes one report that compares several studies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pathal.common.atomic_io import OutputDirectory
from pathal.common.errors import ReportError, format_truncated_list
from pathal.common.parallel import track_progress
from pathal.reports.comparison import StrategyComparison
from pathal.reports.multi_study.comparison import MultiStudyComparison, generate_study_labels
from pathal.reports.multi_study.document import build_multi_study_document
from pathal.reports.multi_study.tables import SUMMARY_COLUMNS, build_aulc_table
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.document import HTML_FILE, LATEX_FILE, write_report_files
from pathal.reports.results import StudyResults, read_results
from pathal.reports.text_formatting import format_count

_MAX_TERMINAL_STUDIES = 6  # With more studies, only the summary columns fit in a terminal.


def write_comparison(
    study_directories: Sequence[Path],
    output_directory: Path,
    options: ReportOptions | None = None,
    labels: Sequence[str] = (),
) -> str:
    """Write one report over several studies as HTML, LaTeX, CSV tables and figures.

    Args:
        study_directories: Distinct output directories of `pathal run`.
        output_directory: The directory to write the report to.
        options: Overrides of the `[report]` settings that were saved with the studies.
        labels: A unique label for each study, in order. By default, each study is labelled with
            the settings that distinguish it.

    Returns:
        A printable summary: the table of areas, the conclusions and the path of index.html.

    Raises:
        ReportError: If a study file is invalid, a study or label is repeated, or `options`
            names a strategy, cohort, metric or budget that is not available.
        PathalError: If an output file exists and was not written by pathal, or was modified.
    """
    # Report a conflict before the slow reading and rendering.
    OutputDirectory(output_directory).check_no_conflicts([HTML_FILE, LATEX_FILE])
    comparison = compare_studies(study_directories, options or ReportOptions(), labels)
    document = build_multi_study_document(comparison)
    write_report_files(document.render_files(), output_directory)
    table = build_aulc_table(comparison)
    if len(study_directories) > _MAX_TERMINAL_STUDIES:
        table = table.select_columns(slice(-len(SUMMARY_COLUMNS), None))
    location = f"Report: {output_directory / HTML_FILE}"
    return "\n".join([table.to_text(), *document.summary, location])


def compare_studies(
    study_directories: Sequence[Path], overrides: ReportOptions, labels: Sequence[str] = ()
) -> MultiStudyComparison:
    """Read the studies and compare their strategies. See `write_comparison` for the arguments."""
    study_count = len(study_directories)
    if len({directory.resolve() for directory in study_directories}) < max(study_count, 1):
        raise ReportError("expected one or more study directories, with each study once")
    if labels and not study_count == len(labels) == len(set(labels)):
        raise ReportError(
            f"expected one unique --label for each of the {format_count(study_count, 'study')}, "
            f"got {format_truncated_list(labels)}"
        )
    directories = track_progress(study_directories, "Reading studies", transient=True)
    studies = [read_results(directory) for directory in directories]
    strategies = sorted({name for study in studies for name in study.strategies})
    overrides.check_names(strategies, sorted({name for study in studies for name in study.cohorts}))
    options = _merge_saved_options(studies).apply_overrides(overrides)
    options = options.restrict_to_strategies(strategies)
    comparisons = {}
    for label, study in zip(labels or generate_study_labels(studies), studies, strict=True):
        study.check_options(options)
        results = replace(study, selected_metric=options.metric)
        comparison = StrategyComparison(results, _select_cohort(study, overrides), options)
        if not comparison.ranked_methods:
            raise ReportError(
                f"{study.directory} has no finished run of the selected strategies; omit this study"
            )
        comparisons[label] = comparison
    return MultiStudyComparison(comparisons, options)


def _merge_saved_options(studies: Sequence[StudyResults]) -> ReportOptions:
    """Merge the saved report options of `studies`.

    For names and colors, earlier studies take precedence. The other shared settings are kept only
    if they are equal in all studies.
    """
    saved_options = [study.saved_options for study in studies]
    merged = ReportOptions()
    for options in reversed(saved_options):
        merged = merged.apply_overrides(ReportOptions(names=options.names, colours=options.colours))
    for key in ("strategies", "against", "budget", "metric", "decimals", "errorbar", "width"):
        first_value = getattr(saved_options[0], key)
        if all(getattr(options, key) == first_value for options in saved_options):
            merged = merged.model_copy(update={key: first_value})
    return merged


def _select_cohort(study: StudyResults, overrides: ReportOptions) -> str:
    if "cohort" not in overrides.model_fields_set:
        saved_cohort = study.saved_options.cohort
        return saved_cohort if saved_cohort in study.external_cohorts else study.internal_cohort
    if overrides.cohort not in study.cohorts:
        raise ReportError(
            f"{study.directory} has no cohort {overrides.cohort}; omit this study, or choose from "
            f"{format_truncated_list(study.cohorts)}"
        )
    return overrides.cohort
