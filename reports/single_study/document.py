"""Assembles the report of one study."""

from pathal.reports.comparison import StrategyComparison
from pathal.reports.plotting import LineStyles
from pathal.reports.rendering.document import Document, Section
from pathal.reports.rendering.figure import Plot
from pathal.reports.rendering.table import Table
from pathal.reports.single_study import cost_tables, figures, tables, text
from pathal.reports.single_study.deviations import list_protocol_deviations
from pathal.reports.single_study.diagnostics import build_diagnostic_plots
from pathal.reports.single_study.external_cohorts import (
    build_cohort_details,
    build_generalization_items,
)


def build_study_document(comparison: StrategyComparison) -> Document:
    """Build the content of a study's report, without drawing its figures."""
    results, facts = comparison.results, comparison.results.facts
    missing_runs = [
        f"{comparison.options.get_display_name(name)}: seed {', '.join(map(str, seeds))}"
        for name, seeds in results.find_missing_seeds(comparison.strategies).items()
    ]
    return Document(
        title=f"Active learning on {results.dataset_name}",
        subtitle=f"Learner {facts['learner']}, preset {facts['preset']}",
        summary=list(text.summarize_results(comparison)),
        sections=_build_sections(comparison),
        methods=[
            text.describe_study_design(comparison),
            *text.describe_statistics(results.has_clicks),
        ],
        bullet_lists={"Missing runs": missing_runs, **list_protocol_deviations(comparison)},
        width_mm=comparison.options.width_mm,
    )


def _build_sections(comparison: StrategyComparison) -> list[Section]:
    results, options = comparison.results, comparison.options
    styles = LineStyles(results.strategies, options)
    # As in the SHAL paper, only the efficiency and ablation results can use the validation split.
    uses_validation = options.cohort == "validation" and "validation" in results.cohorts
    ablation_comparison = comparison.select_cohort("validation") if uses_validation else comparison
    efficiency = Section(
        "Annotation efficiency",
        [
            cost_tables.build_efficiency_table(ablation_comparison),
            figures.build_curves_plot(comparison, styles),
            tables.build_comparison_table(comparison),
            *figures.build_query_plots(comparison, styles),
        ],
        is_open=True,
    )
    ablation: list[Table | Plot] = [tables.build_ablation_table(ablation_comparison)]
    if ablation_comparison.variants:
        ablation.append(tables.build_ablation_curves_table(ablation_comparison))
        ablation.append(figures.build_ablation_plot(ablation_comparison, styles))
    scores: list[Table | Plot] = [tables.build_curves_table(comparison)]
    if ablation_comparison is not comparison:
        scores.append(tables.build_curves_table(ablation_comparison, "validation_curves"))
    scores += [
        tables.build_metrics_table(comparison),
        tables.build_per_class_table(comparison),
        *tables.build_query_tables(comparison),
        *figures.build_sampling_plots(comparison),
        tables.build_wins_table(comparison),
        tables.build_seeds_table(comparison),
    ]
    costs: list[Table | Plot] = [
        *cost_tables.build_cost_tables(comparison),
        *figures.build_cost_plots(comparison, styles),
    ]
    generalization = list(build_generalization_items(comparison, styles))
    return [
        efficiency,
        Section("Ablation", ablation, is_open=True),
        Section("Generalization gap", generalization, is_open=True),
        Section("Scores", scores),
        Section("Costs", costs),
        Section("External cohorts", list(build_cohort_details(comparison, styles))),
        Section("Examples and diagnostics", list(build_diagnostic_plots(comparison, styles))),
    ]
