"""Times pathal beside each baseline on the same cores, and checks that their outputs agree."""

import argparse
import os
import shutil
import sys
from functools import cache

import networks
import openset_study
import prediction
import prediction_history
import selection
import suggestion
import tiling
from timing import INPUT_DIRECTORY, DataUnavailableError, run_in_subprocess

COMPARISONS = [
    *networks.COMPARISONS,
    *openset_study.COMPARISONS,
    *prediction.COMPARISONS,
    *prediction_history.COMPARISONS,
    *suggestion.COMPARISONS,
    *selection.COMPARISONS,
    *tiling.COMPARISONS,
]
COLUMNS = ["Row", "Work", "pathal", "Baseline", "Its time", "Ratio", "Target"]
COLUMNS += ["Peak GB (baseline's)", "Check"]


def prepare_inputs(comparison):
    """Return the input directory of `comparison`, rebuilding it if it is incomplete."""
    if not comparison.prepare:
        return INPUT_DIRECTORY
    directory = INPUT_DIRECTORY / f"{comparison.prepare.__module__}.{comparison.prepare.__name__}"
    if not (directory / ".prepared").exists():
        print(f"Preparing {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        run_in_subprocess(comparison.prepare, directory)
        (directory / ".prepared").touch()
    return directory


measure_once = cache(run_in_subprocess)  # comparisons may share a measurement


def run_comparison(comparison, directory):
    """Return the table cells of `comparison`, and whether both outputs agree."""
    (seconds, output), peak = measure_once(comparison.measure_pathal, directory)
    (baseline_seconds, baseline_output), baseline_peak = measure_once(
        comparison.measure_baseline, directory
    )
    if comparison.is_overhead_limit:
        ratio, target = (
            f"{seconds / baseline_seconds:.2f}× as long",
            f"at most {comparison.target}×",
        )
        is_met = seconds <= comparison.target * baseline_seconds
    else:
        ratio = f"{baseline_seconds / seconds:.1f}× as fast"
        target = f"{comparison.target}×" if comparison.target else ""
        is_met = not comparison.target or baseline_seconds >= comparison.target * seconds
    agrees = comparison.outputs_agree(output, baseline_output)
    cells = [
        comparison.name,
        comparison.description,
        _format_duration(seconds),
        comparison.baseline_name,
        _format_duration(baseline_seconds),
    ]
    cells += [ratio, target if is_met else f"{target}, missed", f"{peak:.1f} ({baseline_peak:.1f})"]
    return [*cells, "passes" if agrees else "FAILS"], agrees


def _format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _describe_hardware():
    import torch

    from pathal.benchmark.settings import resolve

    runtime = resolve(learner="unetpp", runtime={"device": "cpu"}).runtime
    name = torch.cpu.get_capabilities().get("cpu_name")
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{runtime.threads} cores of {name} with {instructions}; networks in {runtime.precision}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(comparison.name for comparison in COMPARISONS)
    parser.add_argument("rows", nargs="*", help=f"names or their first words, of: {names}")
    parser.add_argument("--prepare", action="store_true", help="only make inputs and fill caches")
    options = parser.parse_args()
    comparisons = []
    for prefix in options.rows:
        matches = [
            comparison
            for comparison in COMPARISONS
            if f"{comparison.name}-".startswith(f"{prefix}-")
        ]
        comparisons += matches or parser.error(f"no row {prefix}; choose from {names}")
    os.environ.setdefault("PATHAL_CACHE", str(INPUT_DIRECTORY / "cache"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the baselines run on the CPU
    if not options.prepare:
        print(run_in_subprocess(_describe_hardware)[0], end="\n\n")
        print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    all_agree = True
    for comparison in comparisons or COMPARISONS:
        try:
            directory = prepare_inputs(comparison)
        except DataUnavailableError as reason:
            print(f"| {comparison.name} | not run: {reason} |", flush=True)
            continue
        if not options.prepare:
            cells, agrees = run_comparison(comparison, directory)
            all_agree &= agrees
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
