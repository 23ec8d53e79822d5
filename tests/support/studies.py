"""Settings and helpers for small studies on the synthetic and test datasets."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import tomli_w

from pathal.benchmark.config.loading import merge_configs
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve

PATHAL_EXECUTABLE = str(Path(sys.executable).with_name("pathal"))
QUICK_SETTINGS = {
    "seeds": 2,
    "workers": 1,
    "training": {"steps": 30},
    "tracking": {"enabled": False},
}
SMALL_STUDY_SETTINGS = {
    "segmentation": {
        "dataset": "synthetic-slides",
        "options": {"patients": 24, "patients_per_centre": 1, "widest": 3},
        "split": {"validation": 4, "test": 4},
        "budget": {"initial": 3, "step": 3, "rounds": 3},
        "strategies": ["random", "shal", "cover"],
    },
    "openset": {
        "dataset": "synthetic-patches",
        "options": {"per_class": 25},
        "budget": {"initial": 15, "step": 12, "rounds": 3},
        "strategies": ["random", "openal", "lfosa"],
    },
}
SMALL_STUDY_SETTINGS["tile"] = merge_configs(
    SMALL_STUDY_SETTINGS["segmentation"],
    {"budget": {"query": "tile", "initial": 12, "step": 12}, "strategies": ["random", "cover"]},
)
SMALL_STUDY_SETTINGS["point"] = merge_configs(
    SMALL_STUDY_SETTINGS["tile"],
    {
        "budget": {"query": "point", "initial": 30, "step": 30, "candidates": 300},
        "oracle": {"noise": 0.1},
    },
)
FOLDER_STUDY_SETTINGS = {
    "dataset": "folder",
    "budget": {"initial": 2, "step": 2, "rounds": 3},
    "strategies": ["random", "shal"],
}


def make_settings(task, **overrides):
    return merge_configs(
        QUICK_SETTINGS, SMALL_STUDY_SETTINGS.get(task, FOLDER_STUDY_SETTINGS), overrides
    )


def run_small_study(study_directory, task="segmentation", report=False, **overrides):
    run_study(resolve(**make_settings(task, **overrides)), study_directory, report)
    return study_directory


def write_config_file(directory, task, **overrides):
    (path := directory / "config.toml").write_text(tomli_w.dumps(make_settings(task, **overrides)))
    return path


def run_pathal(*arguments, **options):
    return subprocess.run(
        [PATHAL_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, **options
    )


def read_table_bytes(study_directory):
    return [(study_directory / name).read_bytes() for name in ("results.csv", "selections.csv")]


def read_study_csv(study_directory, name="results.csv"):
    return pd.read_csv(
        study_directory / name, keep_default_na=False, dtype={"unit": str, "patient": str}
    )
