"""Options that several commands share, and their conversion to a configuration."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

lazy from pathal.benchmark.config.factories import create_dataset
lazy from pathal.benchmark.config.loading import merge_configs, parse_override
lazy from pathal.benchmark.config.schema import Config
lazy from pathal.benchmark.settings import resolve

ConfigFile = Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="Options override it.")]
Dataset = Annotated[str | None, Option(help="A name from `pathal list`, or my.py:Name.")]
Data = Annotated[Path | None, Option(help="The dataset's directory.")]
Learner = Annotated[str | None, Option(help="probe (the default), unetpp, resnet18 or my.py:Name.")]
Preset = Annotated[str | None, Option(help="shal-paper or openal-paper: the paper's protocol.")]
Seeds = Annotated[int | None, Option(help="The number of paired seeds (default 4).")]
FirstSeed = Annotated[int | None, Option(help="The first seed (default 0).")]
Workers = Annotated[int | None, Option(help="The number of parallel jobs; changes no result.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any config key.")]
Download = Annotated[bool, Option("--download", help="Download the dataset into --data first.")]
Slurm = Annotated[bool, Option("--slurm", help="Submit the work as SLURM array tasks.")]
StudyDirectory = Annotated[Path, Argument(metavar="STUDY", help="A directory that `run` wrote.")]

# The options whose name is also a top-level config key.
_CONFIG_KEYS = ("dataset", "data", "learner", "preset", "seeds", "first_seed", "workers", "replay")


def collect_overrides(options: dict[str, Any]) -> dict[str, Any]:
    """Convert a command's `options`, its `locals()`, to config overrides; --set has precedence."""
    values = {key: options.get(key) for key in _CONFIG_KEYS}
    values["strategies"] = options.get("strategy")
    values["slurm"] = {"enabled": True} if options.get("slurm") else None
    overrides = {key: value for key, value in values.items() if value is not None}
    return merge_configs(overrides, *map(parse_override, options["set_"] or []))


def resolve_options(options: dict[str, Any]) -> Config:
    """Resolve a command's `options` to a `Config`, and download its dataset for --download."""
    config = resolve(options["config"], **collect_overrides(options))
    if options["download"]:
        create_dataset(config).download()
    return config
