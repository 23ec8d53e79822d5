"""Measures the time and peak memory of pathal's commands on small and large generated inputs."""

import argparse
import csv
import os
import resource
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from inputs import (
    CLASSES,
    get_light_encoder_options,
    write_cohort,
    write_dataset,
    write_light_encoder,
)
from selection import create_open_set_pool
from timing import INPUT_DIRECTORY, PATHAL_EXECUTABLE, measure_time, run_command, run_in_subprocess

MEMORY_LIMIT_GB, CACHE_LIMIT_GB = 4, 2
TILES_PER_SIDE = 20
USUAL_CACHE = os.environ.get("PATHAL_CACHE", "")  # each case replaces it
STUDY = ["run", "--dataset=folder", "--data=lab", "--seeds=1", "--first-seed=100", "--workers=1"]
STUDY += ["--set=ceiling=false"]


def print_row(name, seconds, peak):
    print(f"| {name} | {seconds:.1f} s | {peak:.1f} GB |", flush=True)


def measure_command(name, directory, *arguments):
    seconds, peak = run_command(directory, PATHAL_EXECUTABLE, *arguments)
    print_row(name, seconds, peak)
    return peak


def write_inputs(
    directory, slide_count, tile_size, tiles_per_side=TILES_PER_SIDE, annotated_count=None
):
    """Write a dataset and a light encoder, and return the options that select the encoder."""
    run_in_subprocess(
        partial(write_dataset, annotated_count=annotated_count),
        directory / "lab",
        slide_count,
        tiles_per_side,
        tile_size,
        20,
    )
    run_in_subprocess(write_light_encoder, directory)
    return get_light_encoder_options(directory)


def measure_study(directory, size, tile_size):
    """Time a study of 250 × `size` patients with 400 tiles each, from an empty cache."""
    slide_count = max(6, round(250 * size))
    options = [
        *write_inputs(directory, slide_count, tile_size),
        "--strategy=shal,cover",
        "--set=budget.rounds=2",
    ]
    options += [f"--set=budget.{key}={max(1, slide_count // 25)}" for key in ("initial", "step")]
    options += ["--set=split.validation=0.12", "--set=split.test=0.1"]
    name = f"study, {slide_count * TILES_PER_SIDE**2:,} tiles of {tile_size} pixels"
    if measure_command(name, directory, *STUDY, *options, "--out=study") >= MEMORY_LIMIT_GB:
        sys.exit(f"That is over the limit of {MEMORY_LIMIT_GB} GB.")


def measure_point_study(directory, size):
    """Time a point study, after a one-round study has filled the cache."""
    slide_count, budget = max(6, round(10 * size)), max(10, round(100 * size))
    options = [
        *STUDY,
        *write_inputs(directory, slide_count, 128, tiles_per_side=10),
        "--set=budget.query=point",
    ]
    run_command(
        directory,
        PATHAL_EXECUTABLE,
        *options,
        "--strategy=cover",
        "--set=budget.rounds=1",
        "--out=first",
    )
    options += [f"--set=budget.{key}={budget}" for key in ("initial", "step")]
    options += ["--set=budget.rounds=10", "--strategy=random,margin,cover", "--out=study"]
    measure_command(
        f"point study, {10 * budget:,} points among {100 * slide_count:,} tiles",
        directory,
        *options,
    )


def measure_training(directory, size):
    """Time `train` with an empty and a full cache, with half of the slides annotated."""
    slide_count = max(6, round(10 * size))
    encoder = write_inputs(
        directory, slide_count, 128, tiles_per_side=10, annotated_count=slide_count // 2
    )
    for cache in ("empty", "full"):
        name = f"train, {100 * slide_count:,} tiles, {cache} cache"
        measure_command(name, directory, "train", "lab", f"--out={cache}.safetensors", *encoder)


def measure_campaign(directory, size):
    """Time a point campaign on 50 × `size` large slides, with the default encoder."""
    slide_count, cache = max(1, round(50 * size)), Path(os.environ["PATHAL_CACHE"])
    run_in_subprocess(write_cohort, directory / "lab", INPUT_DIRECTORY / "cohort", slide_count)
    run_in_subprocess(_copy_default_weights, USUAL_CACHE, cache)

    def measure_step(name, *arguments):
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds, peak = run_command(directory, PATHAL_EXECUTABLE, *arguments)
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
        cache_size = sum(path.lstat().st_size for path in cache.rglob("*")) / 1e9
        print_row(
            f"{slide_count} slides, {name}; {cpu_seconds:.0f} CPU s, cache {cache_size:.2f} GB",
            seconds,
            peak,
        )
        if peak >= MEMORY_LIMIT_GB or cache_size >= CACHE_LIMIT_GB:
            sys.exit(
                f"The limits are {MEMORY_LIMIT_GB} GB of memory and {CACHE_LIMIT_GB} of cache."
            )

    suggest = "suggest", "lab", "--query=point", "--out=batch"
    measure_step("first page", *suggest, "--no-prepare")
    measure_step("preparing the second batch", *suggest)
    with (directory / "batch/suggestions.csv").open(encoding="utf-8-sig") as file:
        rows = [f"{r['slide']},{r['x']},{r['y']}" for r in csv.DictReader(file)]
    lines = [f"{row},{CLASSES[index % 3]}" for index, row in enumerate(rows)]
    (directory / "lab/answers").mkdir()
    (directory / "lab/answers/1.csv").write_text("\n".join(["slide,x,y,class", *lines]))
    measure_step("second page", *suggest, "--no-prepare")
    measure_step("train", "train", "lab", "--out=model.safetensors")


def _copy_default_weights(usual_cache, cache):
    """Copy the default encoder's weights from `usual_cache` to `cache`, to avoid a download."""
    from pathal.benchmark.learners.config import EncoderConfig
    from pathal.benchmark.learners.encoders.weights import fetch_weights
    from pathal.common.cache import get_cache_directory

    os.environ["PATHAL_CACHE"] = usual_cache
    fetch_weights(EncoderConfig())
    shutil.copytree(get_cache_directory("weights"), cache / "weights", symlinks=True)


def measure_comparison(directory, size):
    seeds = max(2, round(20 * size))
    studies = run_in_subprocess(_write_studies, directory, seeds)[0]
    measure_command(
        f"compare, {len(studies)} studies of {seeds} seeds",
        directory,
        "compare",
        *studies,
        "--out=all",
    )


def _write_studies(directory, seeds):
    """Write four studies that repeat one real seed of five strategies with noisy scores."""
    import pandas as pd

    from pathal.benchmark.run import run_study
    from pathal.benchmark.settings import resolve

    config = resolve(
        dataset="synthetic-patches",
        options={"per_class": 60},
        encoder={"size": 32},
        strategies="random,entropy,margin,coreset,badge",
        seeds=1,
        workers=1,
        tracking={"enabled": False},
    )
    run_study(config, directory / "real", report=False)
    real, rng = pd.read_csv(directory / "real/results.csv"), np.random.default_rng(100)
    names = ["first", "second", "third", "fourth"]
    for name in names:
        rows = pd.concat([real.assign(seed=seed, dataset=name) for seed in range(seeds)])
        rows["value"] *= np.where(rows.cohort == "query", 1, rng.uniform(0.95, 1, len(rows)))
        (directory / name).mkdir()
        rows.to_csv(directory / name / "results.csv", index=False)
    return names


def measure_tiling(directory, size):
    tiles_per_side = max(2, round(49 * size**0.5))
    run_in_subprocess(
        write_dataset, directory, 1, tiles_per_side, 512, max(10, round(5000 * size)), 0.25
    )
    (seconds, tiles), peak = run_in_subprocess(_tile_slide, directory)
    print_row(
        f"one slide of {tiles_per_side * 2048:,} pixels a side, {tiles:,} tiles", seconds, peak
    )


def _tile_slide(directory):
    from pathal.datasets.manifest.dataset import Folder
    from pathal.datasets.tile_store import build_store

    catalog = Folder(root=directory).catalog()
    return measure_time(lambda: len(build_store(catalog, "segmentation").tiles), repeats=1)


def measure_selection(_, size):
    selection_count = max(10, round(5000 * size))
    for name in run_in_subprocess(_list_open_set_strategies)[0]:
        seconds, peak = run_in_subprocess(_time_selection, name, selection_count)
        print_row(f"{name}, {selection_count:,} picks among 100,000 patches", seconds, peak)


def _list_open_set_strategies():
    from pathal.benchmark.settings import resolve

    return resolve(dataset="synthetic-patches").strategies


def _time_selection(name, selection_count):
    from pathal.benchmark.config.factories import create_strategy
    from pathal.benchmark.config.schema import Config
    from pathal.benchmark.engine.selection import select_units

    strategy, pool = create_strategy(Config(), name), create_open_set_pool(selection_count)
    seconds, (selected_indices, _) = measure_time(lambda: select_units(strategy, pool), repeats=1)
    assert len(selected_indices) == selection_count
    return seconds


# name -> the case, and its sizes as multiples of the usual one
CASES = {
    "study": (partial(measure_study, tile_size=128), [1]),
    "study-512": (partial(measure_study, tile_size=512), [1]),
    "compare": (measure_comparison, [1, 10]),
    "train": (measure_training, [1, 10]),
    "points": (measure_point_study, [1, 10]),
    "campaign": (measure_campaign, [0.1, 1]),
    "slide": (measure_tiling, [1]),
    "selection": (measure_selection, [1]),
}
OPTIONAL_CASES = "study-512", "campaign"  # they need tens of gigabytes of disk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"{', '.join(CASES)} (default: all but {OPTIONAL_CASES})"
    )
    parser.add_argument("--size", type=float, help="a multiple of the usual size, such as 0.1")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case {unknown.pop()}; choose from {', '.join(CASES)}")
    print("| Case | Time | Peak memory |\n|---|---|---|", flush=True)
    for name in options.cases or [name for name in CASES if name not in OPTIONAL_CASES]:
        case, sizes = CASES[name]
        for size in [options.size] if options.size else sizes:
            with TemporaryDirectory() as temporary_directory:
                os.environ["PATHAL_CACHE"] = str(Path(temporary_directory) / "cache")
                case(Path(temporary_directory), size)


if __name__ == "__main__":
    main()
