"""Writes the trials of a hyperparameter search as a table and a sensitivity plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv
from pathal.reports.cell_formatting import format_estimate
from pathal.reports.plotting import BLUE
from pathal.reports.rendering.figure import Plot, create_wrapped_panels
from pathal.reports.statistics import MeanEstimate, estimate_mean
from pathal.reports.text_formatting import format_count

TUNING_REPORT_FILES = ("trials.csv", "sensitivity.png", "sensitivity.pdf")
_PLOT_WIDTH_MM = 170


@dataclass(frozen=True)
class TrialResult:
    """The sampled parameters of one trial and its validation AULC for each seed."""

    number: int
    params: dict[str, Any]
    aulcs: list[float]
    is_pruned: bool

    @property
    def mean_aulc(self) -> float:
        return float(np.mean(self.aulcs))

    def estimate_gain(self, baseline: TrialResult) -> MeanEstimate:
        """Estimate the paired AULC difference from `baseline`, over the seeds that both ran."""
        return estimate_mean([a - b for a, b in zip(self.aulcs, baseline.aulcs, strict=False)])


def write_tuning_report(
    output_directory: Path, trials: Sequence[TrialResult], best: TrialResult, is_synthetic: bool
) -> str:
    """Write the table of `trials` and their sensitivity plot to `output_directory`.

    Args:
        output_directory: The directory to write to.
        trials: All trials, of which the first has the strategy's default parameters.
        best: The selected trial.
        is_synthetic: Whether to mark the plot and the summary as based on synthetic data.

    Returns:
        A printable summary of `best`.

    Raises:
        PathalError: If an output file exists and was not written by pathal, or was modified.
    """
    output, names = OutputDirectory(output_directory), list(best.params)
    output.check_no_conflicts(TUNING_REPORT_FILES)
    output.write_file("trials.csv", _format_trials_csv(trials, names))
    prefix = "Synthetic data: no evidence. " if is_synthetic else ""
    plot = Plot("sensitivity", "", "", lambda: _draw_sensitivity(trials, names, prefix))
    for extension, content in plot.render_files(_PLOT_WIDTH_MM).items():
        output.write_file(f"sensitivity.{extension}", content)
    params_text = ", ".join(
        f"{name} = {value:.3g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in best.params.items()
    )
    gain_text = format_estimate(best.estimate_gain(trials[0]), "+.3f").text
    return (
        f"{prefix}Best of {format_count(len(trials), 'trial')}: {params_text}, with a validation "
        f"area of {best.mean_aulc:.3f}, {gain_text} against the untuned strategy. Selecting the "
        "best trial biases this estimate upwards: only the benchmark can confirm it.\n"
        f"Sensitivity: {output_directory / 'sensitivity.png'}"
    )


def _format_trials_csv(trials: Sequence[TrialResult], param_names: list[str]) -> str:
    header = ["trial", *param_names, "state", "seeds", "area", "minus untuned", "margin"]
    rows = []
    for trial in trials:
        gain, state = trial.estimate_gain(trials[0]), "pruned" if trial.is_pruned else "complete"
        scores = [len(trial.aulcs), trial.mean_aulc, gain.mean, gain.margin]
        rows.append([trial.number, *map(trial.params.get, param_names), state, *scores])
    return format_csv(header, rows)


def _draw_sensitivity(
    trials: Sequence[TrialResult], param_names: list[str], title_prefix: str
) -> Figure:
    figure, panels = create_wrapped_panels(len(param_names), 2.0, 2.8, sharey=True)
    for axes, name in zip(panels, param_names, strict=True):
        is_numeric = all(type(trial.params[name]) in (int, float) for trial in trials)
        for trial in trials:
            gain = trial.estimate_gain(trials[0])
            x = trial.params[name] if is_numeric else str(trial.params[name])
            if trial.is_pruned:
                axes.plot([x], [gain.mean], "x", color="grey")
            else:
                axes.errorbar([x], [gain.mean], gain.margin, fmt="o", color=BLUE, elinewidth=0.7)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xlabel(name)
    panels[0].set_ylabel("validation area minus untuned")
    figure.suptitle(f"{title_prefix}Paired 95% intervals over seeds; crosses are pruned trials")
    return figure
