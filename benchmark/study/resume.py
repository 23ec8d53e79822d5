"""Checks that new runs are compatible with a stored study and overwrite no user files."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from textwrap import shorten
from typing import Any

from pathal.benchmark.config import registry
from pathal.benchmark.config.loading import RawConfig, merge_configs
from pathal.benchmark.config.schema import (
    CLASS_REFERENCE_KEYS,
    PATH_KEYS,
    Config,
    Role,
    get_keys_with_role,
)
from pathal.benchmark.engine import diagnostics
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.study import provenance, user_code
from pathal.benchmark.study.directory import TABLE_FILES, Run, Study
from pathal.common.atomic_io import OutputDirectory, format_conflict_message
from pathal.common.errors import StudyError, format_truncated_list
from pathal.common.study_format import (
    DATA_FILE,
    DIAGNOSTICS_DIRECTORY,
    FULLY_SUPERVISED,
    RESULTS_FILE,
    RoundRecord,
    StudyMetadata,
    flatten_config,
)
from pathal.datasets import Catalog
from pathal.datasets.manifest.label_matching import has_only_suggestion_files


def check_study_directory(study: Study) -> None:
    """Validate the files of `study` before the dataset is tiled, which may take hours.

    Raises:
        PathalError: If a file is corrupt or conflicts with an output, or the stored results have
            another `RESULTS_VERSION`.
    """
    for name in ("", "runs", "models", DIAGNOSTICS_DIRECTORY):
        path = study.directory / name
        if not path.is_dir() and path.exists(follow_symlinks=False):
            raise StudyError(f"{path}: not a directory. Move it away, or pass another --out")
    output = OutputDirectory(study.directory)
    if not study.has_metadata():
        output.check_no_conflicts([DATA_FILE, *TABLE_FILES])
        return
    if not _has_current_results_version(study.read_metadata()) and _has_results(study):
        # A killed command wrote no tables, and the report needs them.
        for name, text in study.format_tables(study.list_runs()).items():
            if not output.find_conflicts([name]):
                output.write_file(name, text)
        raise StudyError(
            f"{study.directory} was created by another version of pathal, whose results may "
            "differ, so it cannot be resumed or extended: pass a new --out. `pathal report` and "
            "--replay still work on it."
        )
    study.filter_unfinished(study.list_runs())  # raises on a corrupt run file
    if output.find_conflicts(TABLE_FILES):  # a copied study may lack the output manifest
        for name, text in study.format_tables(study.list_runs()).items():
            output.adopt_identical_file(name, text)
        output.check_no_conflicts(TABLE_FILES)


def register_runs(
    study: Study, context: ExperimentContext, runs: Sequence[Run], tuning: str | None = None
) -> None:
    """Create or extend the study's metadata with `runs`, and write `data.csv`.

    Raises:
        StudyError: If the study has results from other settings, data, weights or code.
    """
    _check_slides_fully_annotated(context.data.catalog)
    current = provenance.collect_provenance(context)
    metadata = StudyMetadata(id=uuid.uuid4().hex, tuning=tuning, **current)
    metadata.packages = provenance.list_installed_packages()
    with study.get_metadata_lock():
        if study.has_metadata() and _has_results(study):
            _merge_stored_metadata(study, metadata, context.config)
        add_planned_runs(study, metadata, runs)
        study.write_table(DATA_FILE, provenance.format_data_table(context))
        study.write_metadata(metadata)


def add_planned_runs(study: Study, metadata: StudyMetadata, runs: Sequence[Run]) -> None:
    """Add `runs` to `metadata.planned`, or raise a `StudyError` if a new run's file exists."""
    planned = {name: set(seeds) for name, seeds in metadata.planned.items()}
    new_runs = [(name, seed) for name, seed in runs if seed not in planned.get(name, ())]
    paths = [study.get_run_path(*run) for run in new_runs]
    if conflicts := [path for path in paths if path.exists(follow_symlinks=False)]:
        raise StudyError(format_conflict_message(conflicts))
    for name, seed in new_runs:
        planned.setdefault(name, set()).add(seed)
    metadata.planned = {name: sorted(seeds) for name, seeds in planned.items()}


def prepare_diagnostics(
    study: Study, runs: Sequence[Run], round_count: int, first_seed: int
) -> None:
    """Check that the unfinished `runs` can write their diagnostics, and remove stale ones."""
    started_names = {name for name, _ in study.list_runs()}
    for name in dict.fromkeys(name for name, _ in runs):
        output, filenames = OutputDirectory(study.get_diagnostics_directory(name)), []
        for seed in (seed for run_name, seed in runs if run_name == name):
            remaining_rounds = range(len(study.read_history(name, seed)), round_count)
            filenames += diagnostics.list_file_names(seed, remaining_rounds, seed == first_seed)
        if conflicts := output.find_conflicts(filenames):
            raise StudyError(
                f"{format_truncated_list(conflicts, 3)}: not written by pathal, or modified since. "
                f"Move {output.path} away, or pass another --out"
            )
        if name not in started_names:
            output.replace_all_files({})  # removes the diagnostics of deleted runs


def guard_rounds(
    rounds: Iterable[RoundRecord], study: Study, context: ExperimentContext, run_name: str
) -> Iterator[RoundRecord]:
    """Yield each of `rounds` after checking that the code still matches the study's metadata.

    The user's modules that are loaded at each check are recorded as dependencies of `run_name`.

    Raises:
        StudyError: If the code or the config differs from the metadata.
    """
    config = context.config
    strategy_names = []
    if not config.replay and run_name != FULLY_SUPERVISED:
        # A run that `config.strategies` lacks is a tuning trial of its only strategy.
        name = run_name if run_name in config.strategies else config.strategies[0]
        strategy_names = [name, config.budget.first]

    def check_unchanged(discard_models: bool) -> None:
        shared = StudyMetadata(fingerprints=provenance.collect_code_fingerprints(context))
        specific = StudyMetadata(config=config.model_dump(mode="json"))
        if strategy_names:
            source, shared.fingerprints["initial_strategy"] = (
                provenance.describe_source("strategy", config.get_strategy_base(name))
                for name in strategy_names
            )
            specific.strategies[strategy_names[0]] = {"source": source}
        packages = user_code.find_user_packages(config, strategy_names)
        with study.get_metadata_lock():
            stored = study.read_metadata()
            changes = list_differences(stored, shared)
            changes += _record_user_modules(stored, packages, run_name)
            if changes and discard_models:  # the edited code may have trained cached models
                ModelCache(study.models_directory).discard()
            if changes := changes + list_differences(stored, specific):
                raise StudyError(
                    "the code changed while the study was running, and no result of the new code "
                    "was saved. Undo the change and repeat the command, or pass a new --out."
                    + _format_changes(changes)
                )
            if packages:
                study.write_metadata(stored)

    # A SLURM task may start after another command has restarted the study with other settings.
    check_unchanged(discard_models=False)
    for record in rounds:
        check_unchanged(discard_models=True)
        yield record


def list_differences(stored: StudyMetadata, current: StudyMetadata) -> list[str]:
    """Return a message for each result-affecting value in `current` that `stored` differs in."""
    differences = []
    if current.config and current.config != stored.config:
        old, new = _select_result_settings(stored.config), _select_result_settings(current.config)
        for key in sorted(old | new):
            if old.get(key) != new.get(key):
                old_text, new_text = (shorten(repr(config.get(key)), 200) for config in (old, new))
                differences.append(f"config: {key} was {old_text} and is now {new_text}")
    if not _has_current_results_version(stored):  # its fingerprints are not comparable
        return [*differences, "another version of pathal created the study"]
    for key, value in current.fingerprints.items():
        if change := _describe_change(stored.fingerprints.get(key), value):
            differences.append(f"the {key.replace('_', ' ')} {change}")
    for name in sorted(stored.strategies.keys() & current.strategies.keys()):
        for key, value in current.strategies[name].items():
            stored_value = stored.strategies[name][key]
            change = _describe_change(stored_value, value)
            if change or (key == "parameters" and stored_value != value):
                hint = f"delete runs/{name} to redo it"
                differences.append(f"the {key} of strategy {name} {change or 'changed'} ({hint})")
    return differences


def _describe_change(old: Any, new: Any) -> str | None:
    """Return "changed", followed by the differing keys that two dictionaries share, or None."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else "changed"
    old, new = flatten_config(old), flatten_config(new)
    changed_keys = [key for key in new if key in old and old[key] != new[key]]
    return f"changed: {format_truncated_list(changed_keys)}" if changed_keys else None


def _select_result_settings(config: RawConfig) -> RawConfig:
    """Return the settings that affect results under dotted keys, with defaults for missing ones."""
    complete_config = merge_configs(Config().model_dump(mode="json"), config)
    for key in get_keys_with_role(Role.RUN_CONTROL):
        del complete_config[key]
    settings = flatten_config(complete_config)
    for key, value in settings.items():
        leaf_key = key.rpartition(".")[2]
        if key == "replay":
            settings[key] = value is not None
        elif leaf_key in {*PATH_KEYS, "mirror"} - {"replay"}:  # `mirror` is a download URL
            settings[key] = None  # the content is fingerprinted, so its location may change
        elif leaf_key in CLASS_REFERENCE_KEYS - {"base"} and registry.is_file_reference(str(value)):
            settings[key] = registry.get_short_name(str(value))
    return settings


def _record_user_modules(metadata: StudyMetadata, packages: set[str], run_name: str) -> list[str]:
    """Record the loaded user modules in `metadata`, and return a message per changed hash."""
    changes = []
    for name, path in user_code.find_user_modules(packages).items():
        source_hash = user_code.hash_source_file(path)
        record = metadata.user_modules.setdefault(
            name, {"path": "", "hash": source_hash, "runs": []}
        )
        if record["hash"] != source_hash:
            changes.append(_describe_module_change(name, record["runs"]))
        record.update({"path": str(path), "runs": sorted({*record["runs"], run_name})})
    return changes


def _describe_module_change(module_name: str, run_names: Sequence[str]) -> str:
    directories = ", ".join(f"runs/{name}" for name in run_names)
    hint = f" (delete {directories} to redo the runs that loaded it)" if run_names else ""
    return f"module {module_name} changed{hint}"


def _format_changes(changes: Iterable[str]) -> str:
    return "".join(f"\n  {change}" for change in changes)


def _has_current_results_version(metadata: StudyMetadata) -> bool:
    return metadata.fingerprints.get("results_version") == provenance.RESULTS_VERSION


def _has_results(study: Study) -> bool:
    """Return whether `study` has a result or a cached model. If not, any config may replace it."""
    path = study.directory / RESULTS_FILE
    has_rows = path.is_file() and path.read_bytes().count(b"\n") > 1
    return has_rows or bool(study.list_runs()) or not ModelCache(study.models_directory).is_empty()


def _check_slides_fully_annotated(catalog: Catalog) -> None:
    """Raise a `StudyError` for ROI-only annotations if `catalog.unannotated` is background."""
    paths = [
        entry.label_files[0].path for entry in catalog.entries if has_only_suggestion_files(entry)
    ]
    if paths and catalog.unannotated == "background":
        raise StudyError(
            f"{format_truncated_list(paths, 3)}: annotates only a campaign's suggested regions, so "
            "the rest of its slide is not known to be background. If the whole slide was reviewed, "
            "remove `.suggested` from the file's name. Otherwise add --set "
            "segmentation.unannotated=ignore"
        )


def _merge_stored_metadata(study: Study, current: StudyMetadata, config: Config) -> None:
    """Add the stored metadata of the started runs to `current`, or raise if they conflict."""
    stored, started_names = study.read_metadata(), {name for name, _ in study.list_runs()}

    def select_started[T](values: dict[str, T]) -> dict[str, T]:
        return {name: value for name, value in values.items() if name in started_names}

    stored.strategies = select_started(stored.strategies)
    for record in stored.user_modules.values():
        record["runs"] = [name for name in record["runs"] if name in started_names]
    edited_modules = user_code.find_edited_modules(stored, config)
    changes = list_differences(stored, current)
    for name in edited_modules:
        if run_names := stored.user_modules.pop(name)["runs"]:
            changes.append(_describe_module_change(name, run_names))
    if changes:
        raise StudyError(
            f"{study.directory} holds another study; pass a new --out.{_format_changes(changes)}"
        )
    added_names = {name.lower() for name in current.strategies.keys() - started_names}
    if collisions := added_names & {name.lower() for name in started_names}:
        raise StudyError(
            f"{study.directory} has a strategy {collisions.pop()} in different letter case"
        )
    if edited_modules:  # their runs were deleted, but their old code may have trained the models
        ModelCache(study.models_directory).discard()

    # `verify` needs the original definitions of the strategies that this command omits.
    omitted_names = started_names - current.strategies.keys()
    definitions = current.config["strategy"]
    for name in sorted(omitted_names):
        definitions.pop(name, None)
        if name in stored.config["strategy"]:
            definitions[name] = stored.config["strategy"][name]
    current.id, current.user_modules = stored.id, stored.user_modules
    current.packages = stored.packages
    current.planned = select_started(stored.planned)
    current.strategies = stored.strategies | current.strategies
    new_environments = [item for item in current.environments if item not in stored.environments]
    current.environments = stored.environments + new_environments
