"""Loads strategy, dataset and learner classes: built in, from entry points, or as `my.py:Name`."""

import importlib.util
import pkgutil
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from pathal import datasets, strategies
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.strategies import skactiveml_registry
lazy from pathal.benchmark.learners.networks.user_module import create_learner_class

SKACTIVEML_PREFIX = "skactiveml:"
FILE_MODULE_PREFIX = "pathal_user_"  # of the name under which a `my.py` is in `sys.modules`

_BUILT_IN_CLASSES = {
    "strategy": {
        name: f"pathal.strategies.{path}" for name, (path, _) in strategies.BUILT_IN.items()
    },
    "dataset": datasets.BUILT_IN,
    "learner": {
        "probe": "pathal.benchmark.learners.probe.learner:Probe",
        "unetpp": "pathal.benchmark.learners.networks.segmentation:UnetPlusPlus",
        "resnet18": "pathal.benchmark.learners.networks.classification:ResNet",
    },
}
_BASE_CLASSES = {
    "strategy": "pathal.strategies:Strategy",
    "dataset": "pathal.datasets:Dataset",
    "learner": "pathal.benchmark.learners.contract:Learner",
}


@cache
def get_registered_classes(kind: str) -> dict[str, str]:
    """Map each registered name of `kind` to `module:Class`. Built-in names take precedence."""
    built_in = _BUILT_IN_CLASSES[kind]
    plugins = entry_points(group=f"pathal.{kind}")
    return built_in | {point.name: point.value for point in plugins if point.name not in built_in}


def is_file_reference(name: str) -> bool:
    """Return whether `name` has the form `my.py:Name`."""
    return ".py:" in name


def get_short_name(name: str) -> str:
    """Return the name used in results: `Name` for both `my.py:Name` and `skactiveml:Name`."""
    return name.rpartition(":")[2]


def get_file_path(name: str) -> Path:
    """Return the absolute path of `my.py` for a `name` of the form `my.py:Name`."""
    return Path(name.rpartition(":")[0]).resolve()


def load_base_class(kind: str) -> Any:
    """Import and return the abstract base class of the component type `kind`."""
    return pkgutil.resolve_name(_BASE_CLASSES[kind])


def load_class(kind: str, name: str, reload: bool = False) -> Any:
    """Load a class by name.

    Args:
        kind: "strategy", "dataset" or "learner".
        name: A registered name, `my.py:Name`, or `skactiveml:Name` for a strategy. For a learner,
            `Name` can also be a function that builds a segmentation module.
        reload: Whether to execute `my.py` again, so that its classes hold no earlier state.

    Raises:
        StudyError: If `name` does not refer to a concrete subclass of the base class of `kind`.
    """
    if is_file_reference(name):
        path = get_file_path(name)
        with StudyError.wrap_file_errors(path):
            source = path.read_bytes()
        module = (_execute_file if reload else _execute_file_once)(path, source)
        loaded_class = getattr(module, get_short_name(name), None)
        if kind == "learner" and isinstance(loaded_class, FunctionType):
            loaded_class = create_learner_class(loaded_class, get_short_name(name), module.__name__)
    elif kind == "strategy" and name.startswith(SKACTIVEML_PREFIX):
        loaded_class = skactiveml_registry.load_strategy_class(get_short_name(name))
    elif name in get_registered_classes(kind):
        loaded_class = pkgutil.resolve_name(get_registered_classes(kind)[name])
    else:
        names = ", ".join(get_registered_classes(kind))
        raise StudyError(f"no {kind} {name!r}; choose from {names}, or pass my.py:Name")
    base_class = load_base_class(kind)
    if not (isinstance(loaded_class, type) and issubclass(loaded_class, base_class)):
        raise StudyError(f"{name}: no subclass of {base_class.__name__} has that name")
    if abstract_methods := sorted(getattr(loaded_class, "__abstractmethods__", ())):
        raise StudyError(f"{name}: the class does not implement {', '.join(abstract_methods)}")
    return loaded_class


def clear_file_cache() -> None:
    """Clear the module cache, so that the next `load_class` executes each `my.py` again."""
    _execute_file_once.cache_clear()


def _execute_file(path: Path, source: bytes) -> ModuleType:
    module_name = f"{FILE_MODULE_PREFIX}{hash_values(path, source.hex())}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its sibling modules
    try:
        exec(compile(source, path, "exec"), vars(module))  # bypasses a stale .pyc file
    except Exception as error:
        raise StudyError(f"{path}: cannot be loaded: {type(error).__name__}: {error}") from error
    return module


# `source` is part of the cache key, so a long-lived process such as a notebook sees an edit.
_execute_file_once = cache(_execute_file)
