"""Collects a study's provenance: its config, data, weights, code and environment."""

import platform
import subprocess
from collections import defaultdict
from functools import cache
from importlib.metadata import distribution, distributions, version
from pathlib import Path
from typing import Any

import pandas as pd

from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_dataset, create_strategy
from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.device import describe_hardware
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.benchmark.study.directory import Study
from pathal.benchmark.study.user_code import hash_source_file
from pathal.common.cache import hash_files
from pathal.common.csv_io import format_csv
from pathal.common.hashing import hash_values

# Increment this when a change to pathal alters the selections or scores of any run. A study of
# another version cannot be resumed. tests/regression stores the results of the current version.
RESULTS_VERSION = 2

_RECORDED_LIBRARIES = (
    "pathal", "torch", "timm", "segmentation-models-pytorch", "numpy", "scipy", "scikit-learn",
    "pillow", "opencv-python-headless", "openslide-bin", "imagecodecs",
)  # fmt: skip


def collect_provenance(context: ExperimentContext) -> dict[str, Any]:
    """Return the `StudyMetadata` fields that describe `context`, as JSON values."""
    config = context.config
    fingerprints = {
        "data": context.data.store.fingerprint,
        "weights": _hash_weights(context.learner.fetch_pretrained_weights(config.encoder)),
        **collect_code_fingerprints(context),
    }
    if not config.replay:
        initial_strategy = describe_strategy(config, config.budget.first)
        fingerprints["initial_strategy"] = initial_strategy["source"] | {
            "parameters": hash_values(initial_strategy["parameters"]),
            "encoder": initial_strategy["encoder"],
        }
    versions = {name: version(name) for name in _RECORDED_LIBRARIES}
    environment = {
        "versions": {"python": platform.python_version()} | versions,
        "hardware": describe_hardware(config.runtime),
        "git_commit": _find_git_commit(),
    }
    return {
        "config": config.model_dump(mode="json", exclude={"tracking"}),  # it may hold a password
        "facts": _collect_facts(context),
        "fingerprints": fingerprints,
        "strategies": {name: describe_strategy(config, name) for name in config.strategies},
        "environments": [environment],
    }


def collect_code_fingerprints(context: ExperimentContext) -> dict[str, Any]:
    """Return the fingerprints of the code that all runs share.

    A dataset's code is not hashed, because the tiles and labelling rules that it returns are.
    """
    catalog = context.data.catalog
    return {
        "results_version": RESULTS_VERSION,
        "learner": describe_source("learner", context.config.learner),
        "labelling": hash_values(catalog.unannotated, catalog.merges),
    }


def describe_strategy(config: Config, name: str) -> dict[str, Any]:
    """Return the parameters, source and encoder hash of the strategy `name`."""
    if config.replay:
        metadata = Study(config.replay).read_metadata()
        replayed = metadata.strategies.get(name, {})
        source = {"replayed_study": metadata.id, "replayed_runs": hash_values(replayed)}
        return {"parameters": replayed.get("parameters"), "source": source, "encoder": None}
    strategy = create_strategy(config, name)
    return {
        "parameters": strategy.model_dump(mode="json"),
        "source": describe_source("strategy", config.get_strategy_base(name)),
        "encoder": _hash_weights(fetch_weights(config.encoder)) if strategy.uses_features else None,
    }


def describe_source(kind: str, name: str) -> dict[str, str | None]:
    """Return the class name and file hash of `registry.load_class(kind, name)`.

    The hash is None unless `name` is `my.py:Name`. A scikit-activeml strategy adds that library's
    version.
    """
    loaded_class, is_file = registry.load_class(kind, name), registry.is_file_reference(name)
    source = {
        "class": loaded_class.__name__,
        "file": hash_source_file(registry.get_file_path(name)) if is_file else None,
    }
    modules = [ancestor.__module__ for ancestor in loaded_class.__mro__]
    if any(module.startswith("pathal.strategies.skactiveml") for module in modules):
        source["scikit-activeml"] = version("scikit-activeml")
    return source


def format_data_table(context: ExperimentContext) -> str:
    """Return the text of `data.csv`: the tile count and fingerprint of each slide or patch."""
    columns = context.data.store.tiles[["slide", "patient", "image_hash", "label_hash"]]
    tile_hashes = defaultdict(list)
    for slide, patient, image_hash, label_hash in columns.to_numpy():
        tile_hashes[slide, patient].append((image_hash, label_hash))
    rows = [[*names, len(hashes), hash_values(hashes)] for names, hashes in tile_hashes.items()]
    return format_csv(["slide", "patient", "tiles", "fingerprint"], rows)


@cache
def list_installed_packages() -> dict[str, str]:
    """Return the version of each installed package by name, as `import` would resolve it."""
    records = [package.metadata for package in distributions()]
    return dict(
        sorted(
            {
                item["Name"]: item["Version"]
                for item in reversed(records)
                if item and "Name" in item
            }.items()
        )
    )


@cache
def _find_git_commit() -> str | None:
    """Return pathal's git commit hash, with "-dirty" for uncommitted edits, or None."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        vcs_info = getattr(distribution("pathal").origin, "vcs_info", None)
        return vcs_info.commit_id if vcs_info else None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return (
            subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:  # git is not installed
        return None


def _hash_weights(path: Path | None) -> str | None:
    return hash_files([path])[path] if path else None


def _collect_facts(context: ExperimentContext) -> dict[str, Any]:
    config, data = context.config, context.data
    seed_context = context.get_seed_context(config.first_seed)
    dataset, unit_of_tile = create_dataset(config), data.store.tiles.unit.to_numpy()
    cohorts = {"pool": seed_context.split.pool, **seed_context.split.held_out}
    return {
        "dataset": registry.get_short_name(config.dataset),
        "learner": registry.get_short_name(config.learner),
        "preset": config.preset,
        "task": data.task.name,
        "unit": seed_context.query_space.unit_type,
        "rounds": len(seed_context.budget_schedule),
        "classes": data.oracle.classes,
        "synthetic": dataset.synthetic,
        "source": dataset.source,
        "notes": list(dict.fromkeys(data.store.warnings)),
        "unannotated": data.catalog.unannotated,
        "tiling": data.catalog.tiling.model_dump(),
        "sizes": {
            name: {"units": pd.unique(unit_of_tile[tiles]).size, "tiles": len(tiles)}
            for name, tiles in cohorts.items()
        },
    }
