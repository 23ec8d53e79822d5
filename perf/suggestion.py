"""Times the whole `pathal suggest` command for points, with cached features."""

import csv
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import CLASSES, get_light_encoder_options, write_dataset, write_light_encoder
from timing import PATHAL_EXECUTABLE, Comparison, measure_time, run_command

POINTS = 200


def _run_suggest(directory, output_directory):
    arguments = [
        "suggest",
        ".",
        "--query",
        "point",
        "-n",
        str(POINTS),
        "--out",
        str(output_directory),
    ]
    seconds, _ = run_command(
        directory / "lab", PATHAL_EXECUTABLE, *arguments, *get_light_encoder_options(directory)
    )
    with (output_directory / "suggestions.csv").open(encoding="utf-8-sig") as file:
        return seconds, [(row["slide"], row["x"], row["y"]) for row in csv.DictReader(file)]


def start_campaign(directory, slide_count, tile_size, tiles_per_side=20):
    """Write a campaign of `slide_count` slides to `directory`, and answer its first batch."""
    dataset_directory = write_dataset(
        directory / "lab", slide_count, tiles_per_side, tile_size, polygon_count=0
    )
    write_light_encoder(directory)
    _, points = _run_suggest(directory, directory / "first")
    (dataset_directory / "answers").mkdir(exist_ok=True)
    lines = [",".join([*point, CLASSES[i % len(CLASSES)]]) for i, point in enumerate(points)]
    (dataset_directory / "answers/first.csv").write_text("\n".join(["slide,x,y,class", *lines]))
    shutil.copy(dataset_directory / "campaign.json", directory / "campaign.json")


def prepare_small_campaign(directory):
    start_campaign(directory, slide_count=25, tile_size=256)


def prepare_large_campaign(directory):
    start_campaign(directory, slide_count=250, tile_size=64)


def measure_suggest(directory):
    """Time the second batch, and return its distinct point count and its page size in bytes."""
    shutil.copy(directory / "campaign.json", directory / "lab/campaign.json")
    with TemporaryDirectory() as output_directory:
        seconds, points = _run_suggest(directory, Path(output_directory))
        return seconds, (len(set(points)), (Path(output_directory) / "label.html").stat().st_size)


def measure_imports(directory):
    arguments = sys.executable, "-c", "import torch, timm, pathal.benchmark"
    return measure_time(lambda: run_command(directory, *arguments), repeats=2)


def is_batch_complete(output, _):
    """Return whether the batch has `POINTS` points and a page large enough for their crops."""
    points, page_bytes = output
    return points == POINTS and page_bytes > 2000 * POINTS


COMPARISONS = [
    Comparison(
        name,
        f"{POINTS} points among {tiles} tiles",
        measure_suggest,
        "the imports",
        measure_imports,
        target,
        is_batch_complete,
        prepare,
        is_overhead_limit=True,
    )
    for name, tiles, target, prepare in [
        ("suggest-10k", "10,000", 4, prepare_small_campaign),
        ("suggest-100k", "100,000", 20, prepare_large_campaign),
    ]
]
