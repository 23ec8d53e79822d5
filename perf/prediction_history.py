"""Compares the CPU time of `pathal predict` with the default model against an earlier commit."""

import os
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from prediction import are_class_maps_close, read_prediction, write_dataset
from timing import Comparison

BASELINE_COMMIT = "cda5b73"
TILE_SIZE, SLIDE_SIZE = 512, 3488  # 7 x 7 windows


def _run_pathal(directory, version, *arguments):
    """Run pathal's `version` ("current" or "earlier") with `arguments`; return its CPU seconds."""
    environment = dict(os.environ)
    if version == "earlier":
        environment["PYTHONPATH"] = str(directory / "checkout")
    command = [sys.executable, "-c", "from pathal.cli.main import main; main()", *arguments]
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


def prepare_models(directory):
    """Check out `BASELINE_COMMIT`, and train each version's default model on the same labels."""
    from pathal.datasets.adapters.synthetic import write_pyramid
    from pathal.datasets.wsi.slide import Slide

    command = ["git", "archive", "--prefix=pathal/", "-o", directory / "checkout.zip"]
    subprocess.run([*command, BASELINE_COMMIT], check=True, cwd=Path(__file__).parents[1])
    shutil.unpack_archive(directory / "checkout.zip", directory / "checkout")
    write_dataset(directory, SLIDE_SIZE, TILE_SIZE)
    with Slide(directory / "slide.tif") as slide:
        pixels = slide.read_region(0, 0, 2 * TILE_SIZE, 2 * TILE_SIZE, 1)
    write_pyramid(directory / "window.tif", pixels, 0.5, (1, 4))
    for version in ("earlier", "current"):  # the earlier one cannot read a newer campaign.json
        _run_pathal(directory, version, "train", ".", "--out", f"{version}.safetensors")


def measure_prediction(version, directory):
    """Return the CPU seconds of `version` on the slide, minus startup time, and its class map.

    The startup time is measured by predicting a single window.
    """
    with TemporaryDirectory() as output:
        window_seconds, slide_seconds = (
            _run_pathal(
                directory, version, "predict", f"{version}.safetensors", name, "--out", output
            )
            for name in ("window.tif", "slide.tif")
        )
        paths = (Path(output, f"slide.predicted.{suffix}") for suffix in ("tif", "geojson"))
        return slide_seconds - window_seconds, read_prediction(*paths)


COMPARISONS = [
    Comparison(
        name="predict-earlier",
        description="`predict` with the default model, CPU time of 48 windows",
        measure_pathal=partial(measure_prediction, "current"),
        baseline_name=f"commit {BASELINE_COMMIT}",
        measure_baseline=partial(measure_prediction, "earlier"),
        target=3,
        outputs_agree=are_class_maps_close,
        prepare=prepare_models,
    )
]
