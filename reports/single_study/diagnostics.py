"""Builds figures from a study's `diagnostics/` directory, for the finished runs in results.csv."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pathal.common.errors import ReportError
from pathal.common.study_format import (
    DIAGNOSTICS_DIRECTORY,
    EXAMPLES_FILE,
    PREDICTIONS_FILE,
    get_scores_filename,
)
from pathal.reports.comparison import StrategyComparison
from pathal.reports.plotting import LineStyles, draw_mean_curve
from pathal.reports.rendering.figure import Plot, create_panels
from pathal.reports.results import StudyResults, select_strategy_rows
from pathal.reports.single_study import tile_figures
from pathal.reports.text_formatting import format_count

_MAX_BALD_SEEDS = 20
_MAX_PREDICTION_METHODS = 8


def build_diagnostic_plots(comparison: StrategyComparison, styles: LineStyles) -> Iterator[Plot]:
    """Yield the plots of predictions, example tiles and BALD statistics, if their files exist."""
    results = comparison.results
    yield from _build_prediction_plots(comparison)
    # These figures reproduce those of the SHAL paper, so they prefer SHAL's examples.
    for name in sorted(comparison.methods, key=lambda name: (name != "shal", name)):
        if examples := _read_examples(results, name, EXAMPLES_FILE):
            display_name = comparison.options.get_display_name(name)
            yield from _build_example_plots(examples, display_name, _get_tile_noun(results))
            break
    shal_variants = [name for name in comparison.strategies if name.split("-")[0] == "shal"]
    if rows := [row for name in shal_variants for row in _read_bald_statistics(results, name)]:
        description = (
            "The mean and the coefficient of variation of BALD, by the round of the scoring model"
        )
        if max(comparison.seed_counts.values()) > _MAX_BALD_SEEDS:
            description += f", in only the first {_MAX_BALD_SEEDS} seeds"
        caption = comparison.format_caption(description, "the candidates", "BALD")
        errorbar = comparison.options.errorbar
        draw_figure = partial(_draw_bald_statistics, pd.DataFrame(rows), styles, errorbar)
        yield Plot("bald", "Epistemic uncertainty", caption, draw_figure)


def _get_tile_noun(results: StudyResults) -> str:
    return "synthetic tiles" if results.is_synthetic else "tiles"


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ReportError(f"{path} is corrupt. Delete it to write the report without it") from error


def _read_examples(results: StudyResults, strategy: str, file_name: str) -> dict[str, Any]:
    """Return the arrays in `file_name` of `strategy`, or {} if no finished run wrote it."""
    path = results.directory / DIAGNOSTICS_DIRECTORY / strategy / file_name
    if not path.exists():
        return {}
    with _translate_read_errors(path), np.load(path, allow_pickle=False) as arrays:
        _, seed, _ = arrays["origin"]
        return dict(arrays) if (strategy, int(seed)) in results.finished_runs else {}


def _read_bald_statistics(results: StudyResults, strategy: str) -> Iterator[dict[str, Any]]:
    directory = results.directory / DIAGNOSTICS_DIRECTORY / strategy
    seeds = [seed for name, seed in results.finished_runs if name == strategy]
    for seed in seeds[:_MAX_BALD_SEEDS]:
        for round_number in results.budgets.index:
            path = directory / get_scores_filename(seed, round_number)
            if not path.exists():
                continue
            with _translate_read_errors(path):
                candidates = pd.read_parquet(path)
            if "bald" in candidates and (mean := candidates.bald.mean()) > 0:
                key = {"strategy": strategy, "seed": seed, "round": round_number}
                std = candidates.bald.std(ddof=0)
                yield key | {"mean BALD": mean, "coefficient of variation": std / mean}


def _build_prediction_plots(comparison: StrategyComparison) -> Iterator[Plot]:
    results = comparison.results
    files = ((name, _read_examples(results, name, PREDICTIONS_FILE)) for name in comparison.methods)
    examples_by_name = dict(islice((item for item in files if item[1]), _MAX_PREDICTION_METHODS))
    if not (reference := next(iter(examples_by_name.values()), None)):
        return
    # A strategy that was added with another `first_seed` has other tiles.
    predictions = [
        (comparison.options.get_display_name(name), examples["prediction"])
        for name, examples in examples_by_name.items()
        if np.array_equal(examples["origin"], reference["origin"])
    ]
    budget = format_count(results.rounded_budgets[-1], results.budget_unit)
    caption = (
        f"The predictions of each strategy's last model ({budget}, seed {reference['origin'][1]}) "
        f"on the same {_get_tile_noun(results)} of the {results.internal_cohort} split. They are "
        "those with the most even mix of true classes, each from another patient."
    )
    draw_figure = partial(tile_figures.draw_predictions, reference, predictions)
    yield Plot("predictions", "Predictions side by side", caption, draw_figure)


def _build_example_plots(
    examples: dict[str, Any], display_name: str, tile_noun: str
) -> Iterator[Plot]:
    patient, seed, round_number = examples["origin"]
    caption = (
        f"The top {tile_noun} of patient {patient}, whom {display_name} ranked first after round "
        f"{round_number} of seed {seed}, with their scores"
    )
    if "overview" in examples:
        caption += " and the tiled part of the first one's slide"
    caption += ". Errors are black, and uncertainty is the entropy of the prediction"
    if len(examples["focus"]):
        caption += f"; the target map is the probability of {' or '.join(examples['focus'])}"
    draw_figure = partial(tile_figures.draw_selected_tiles, examples)
    yield Plot("selected", "A selected patient", f"{caption}.", draw_figure)
    caption = (
        f"The unlabelled {tile_noun} that {display_name} ranks highest over all rounds "
        f"(seed {seed}), with their scores by round."
    )
    draw_figure = partial(tile_figures.draw_hardest_tiles, examples)
    yield Plot("hardest", "The hardest tiles", caption, draw_figure)


def _draw_bald_statistics(rows: pd.DataFrame, styles: LineStyles, errorbar: str) -> Figure:
    figure, [panels] = create_panels(1, 2, 2.0)
    names, statistics = list(rows.strategy.unique()), rows.set_index(["strategy", "seed", "round"])
    for axes, letter, column in zip(panels, "AB", statistics, strict=True):
        table = statistics[column].unstack("round")
        for name in names:
            curves = select_strategy_rows(table, name)
            draw_mean_curve(axes, table.columns, curves, styles[name], errorbar)
        axes.set(xlabel="round", ylabel=column)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set_title(letter, loc="left")
    styles.draw_legend(figure, names)
    return figure
