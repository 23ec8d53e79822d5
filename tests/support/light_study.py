"""Helpers for a sub-second study with a colour-based learner that needs no encoder."""

from pathlib import Path

from studies import make_settings

from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve

LIGHT_LEARNER = f"{Path(__file__).with_name('light_learner.py')}:Light"
LIGHT_SETTINGS = {"learner": LIGHT_LEARNER, "training": {"steps": 2}, "passes": 4, "ceiling": False}


def make_light_config(data_directory, **overrides):
    return resolve(**make_settings("lab", data=data_directory, **LIGHT_SETTINGS | overrides))


def run_light_study(data_directory, output_directory, report=False, **overrides):
    run_study(make_light_config(data_directory, **overrides), output_directory, report)
    return output_directory


def read_directory_contents(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
