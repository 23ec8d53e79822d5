"""Hashes the user's code, and unloads it from a long-lived process after an edit.

A user's module is one in `sys.modules` that belongs to neither pathal, the standard library nor
an installed library. The package of an entry-point plugin counts as the user's, though installed.
"""

import ast
import importlib
import importlib.util
import sys
import sysconfig
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path

from pathal.benchmark.config import registry
from pathal.benchmark.config.schema import Config
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.study_format import StudyMetadata

_STANDARD_LIBRARY_DIRECTORY = Path(sysconfig.get_path("stdlib"))
# A `my.py` is hashed with the class that it defines, and the calling script is not hashed.
_EXCLUDED_PREFIXES = ("pathal.", "__main__.", "__mp_main__.", registry.FILE_MODULE_PREFIX)

_last_unload_time = time.time()


def find_user_packages(config: Config, strategy_names: Iterable[str]) -> set[str]:
    """Return the top-level packages outside pathal that define the learner or the strategies."""
    packages = _find_defining_packages("learner", config.learner)
    for name in () if config.replay else strategy_names:
        packages |= _find_defining_packages("strategy", config.get_strategy_base(name))
    return packages


def find_user_modules(user_packages: Collection[str]) -> dict[str, Path]:
    """Return the path of each loaded user module by name, or {} if `user_packages` is empty."""
    paths = {}
    for name, module in sys.modules.copy().items() if user_packages else ():
        # Attribute access on some libraries' modules triggers an import.
        filename = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(filename, str) or f"{name}.".startswith(_EXCLUDED_PREFIXES):
            continue
        is_user_code = name.partition(".")[0] in user_packages or not _is_library_file(filename)
        if is_user_code and Path(filename).is_file():
            paths[name] = Path(filename)
    return paths


def find_imported_modules(path: Path, known_paths: Mapping[str, Path]) -> dict[str, Path]:
    """Return the user modules that the file at `path` imports, directly or transitively.

    A module is the user's if it is in `known_paths`, or beside the file.
    Only `import` statements count.
    """
    modules: dict[str, Path] = {}
    pending = [(path, "")]
    while pending:
        for name in _list_imported_names(*pending.pop()):
            stem = path.parent.joinpath(*name.split("."))
            siblings = filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
            if name not in modules and (
                module_path := known_paths.get(name) or next(siblings, None)
            ):
                modules[name] = module_path
                package = name if module_path.stem == "__init__" else name.rpartition(".")[0]
                pending += [(module_path, package)] if module_path.suffix == ".py" else []
    return modules


def hash_source_file(path: Path) -> str:
    """Hash the Python file at `path`, ignoring its comments, docstrings and formatting."""
    with StudyError.wrap_file_errors(path):
        return _hash_source(path.read_bytes())


def find_edited_modules(metadata: StudyMetadata, config: Config) -> list[str]:
    """Return the names of the modules in `metadata.user_modules` whose code has changed.

    A module that has moved and is not loaded yet is skipped; the run that imports it checks it.
    """
    packages = find_user_packages(config, [*config.strategies, config.budget.first])
    loaded_paths = find_user_modules(packages)
    edited_names = []
    for name, record in metadata.user_modules.items():
        path = loaded_paths.get(name, Path(record["path"]))
        if path.is_file() and hash_source_file(path) != record["hash"]:
            edited_names.append(name)
    return edited_names


def unload_edited_modules(config: Config) -> None:
    """Remove the user's modules from `sys.modules` if one was modified since it was imported.

    A notebook would otherwise run the old code while new workers run the edited code. All modules
    are removed, because they hold references to each other.
    """
    global _last_unload_time
    packages = find_user_packages(config, [*config.strategies, config.budget.first])
    external_datasets = [cohort.dataset or name for name, cohort in config.external.items()]
    for name in (config.dataset, *external_datasets):
        if registry.is_file_reference(name) or name in registry.get_registered_classes("dataset"):
            packages |= _find_defining_packages("dataset", name)
    paths = find_user_modules(packages)
    if any(path.stat().st_ctime > _last_unload_time for path in paths.values()):
        stale_packages = {name.partition(".")[0] for name in paths}
        for name in list(sys.modules):
            if name.partition(".")[0] in stale_packages:
                del sys.modules[name]
        registry.clear_file_cache()
        importlib.invalidate_caches()
        _last_unload_time = time.time()


def _list_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield each dotted name that the file at `path`, in `package`, imports, and its prefixes."""
    with StudyError.wrap_file_errors(path, SyntaxError):
        tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            yield from accumulate(name.split("."), "{}.{}".format)


def _find_defining_packages(kind: str, name: str) -> set[str]:
    base_class, ancestors = registry.load_base_class(kind), registry.load_class(kind, name).__mro__
    modules = [ancestor.__module__ for ancestor in ancestors if issubclass(ancestor, base_class)]
    return {module.partition(".")[0] for module in modules} - {"pathal"}


@cache
def _is_library_file(filename: str) -> bool:
    path = Path(filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY)


@lru_cache(maxsize=4096)
def _hash_source(source: bytes) -> str:
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # a compiled extension, or a file that is being edited
        return hash_bytes(source)
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node):
                del node.body[0]
    return hash_values(ast.unparse(tree))
