"""Reads and merges raw configs: nested dictionaries from TOML files and `--set` options."""

from collections.abc import Mapping
from pathlib import Path
from tomllib import TOMLDecodeError
from typing import Any

from pathal.benchmark.config import registry
from pathal.benchmark.config.schema import CLASS_REFERENCE_KEYS, PATH_KEYS
from pathal.common.errors import StudyError
from pathal.common.toml_io import check_depth, parse_toml, read_toml
from pathal.common.types import parse_list

RawConfig = dict[str, Any]


def merge_configs(*configs: Mapping[str, Any]) -> RawConfig:
    """Merge `configs` recursively. A later value overrides an earlier one."""
    result: RawConfig = {}
    for config in configs:
        for key, value in config.items():
            are_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merge_configs(result[key], value) if are_tables else value
    return result


def read_config_file(path: Path) -> RawConfig:
    """Read the TOML file at `path`, and resolve its relative paths against its directory."""
    with StudyError.wrap_file_errors(path):
        return resolve_paths(read_toml(path), path.parent)


def parse_override(text: str) -> RawConfig:
    """Parse `text`, such as `budget.step=5%`, into a nested config.

    A value that is not valid TOML is kept as a string.
    """
    key, separator, value_text = text.partition("=")
    if not (separator and key.strip()):
        raise StudyError(f"--set {text}: expected key=value")
    try:
        check_depth(value_text, key.count("."))
        value: Any = parse_toml(f"value = {value_text}")["value"]
    except TOMLDecodeError:
        value = value_text.strip()
    except ValueError as error:
        raise StudyError(f"--set {key[:80]}: {error}") from error
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return dict(value)


def resolve_paths(config: Mapping[str, Any], base_directory: Path) -> RawConfig:
    """Return `config` with its paths and `my.py:Name` references resolved from `base_directory`."""

    def resolve_path(path: str | Path) -> str:
        return str((base_directory / Path(str(path).replace("\\", "/")).expanduser()).resolve())

    def resolve_reference(name: Any) -> Any:
        if isinstance(name, list):
            return [resolve_reference(item) for item in name]
        if isinstance(name, str) and registry.is_file_reference(name):
            path, _, class_name = name.rpartition(":")
            return f"{resolve_path(path)}:{class_name}"
        return name

    def resolve_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return resolve_paths(value, base_directory)
        if key in PATH_KEYS and isinstance(value, str | Path):
            return resolve_path(value)
        if key == "strategies" and isinstance(value, str):
            value = parse_list(value)
        return resolve_reference(value) if key in CLASS_REFERENCE_KEYS else value

    return {key: resolve_value(key, value) for key, value in config.items()}
