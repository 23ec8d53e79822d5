"""Defines a comparison with a baseline, and measures time and peak memory."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

PATHAL_EXECUTABLE = str(Path(sys.executable).with_name("pathal"))
# Generated inputs stay here, so that only the first run has to prepare them.
INPUT_DIRECTORY = Path(
    os.environ.get("PATHAL_PERF_INPUTS") or Path(__file__).parents[1] / "build/perf"
)
INPUT_DIRECTORY = INPUT_DIRECTORY.resolve()

Measurement = Callable[[Path], tuple[float, Any]]  # input directory -> (seconds, output)


class DataUnavailableError(Exception):
    """A comparison needs a dataset that is not installed."""


@dataclass(frozen=True)
class Comparison:
    name: str
    description: str
    measure_pathal: Measurement
    baseline_name: str
    measure_baseline: Measurement
    target: float | None  # the required speedup over the baseline
    outputs_agree: Callable[[Any, Any], bool]  # (pathal's output, the baseline's output)
    prepare: Callable[[Path], object] | None = None  # writes the input directory
    is_overhead_limit: bool = False  # `target` is the maximum slowdown


def create_tolerance_check(relative=0.0, absolute=0.0):
    return lambda actual, expected: bool(np.allclose(actual, expected, relative, absolute))


def measure_time(function, item_count=1, repeats=3):
    """Return the minimum seconds per item over `repeats` calls, and the last output."""
    min_seconds = np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        output = function()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return min_seconds / item_count, output


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, and return its result and peak memory in GB.

    A child inherits its parent's peak memory, so the caller should import no large library.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_call_with_peak_memory, function, *arguments).result()


def _call_with_peak_memory(function, *arguments):
    result = function(*arguments)
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return result, max(resource.getrusage(scope).ru_maxrss for scope in scopes) / 2**20


def run_command(directory, *arguments):
    """Run a program in `directory`, and return its seconds and peak process memory in GB."""
    start = time.perf_counter()
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=directory)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(arguments)}:\n{log.read()[-3000:]}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20
