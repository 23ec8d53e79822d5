"""Resolves the user's settings into a complete, validated config."""

import re
from pathlib import Path
from typing import Any

from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_dataset, create_learner, create_strategy
from pathal.benchmark.config.loading import (
    RawConfig,
    merge_configs,
    read_config_file,
    resolve_paths,
)
from pathal.benchmark.config.presets import PRESET_TRAINING, PRESETS, QUERY_DEFAULTS
from pathal.benchmark.config.schema import (
    BudgetConfig,
    Config,
    Role,
    check_task,
    get_keys_with_role,
    validate_config,
)
from pathal.benchmark.engine.tasks import TASKS, Task
from pathal.benchmark.learners.contract import Learner
from pathal.benchmark.learners.device import resolve_runtime
from pathal.benchmark.study.directory import Study
from pathal.common.errors import StudyError
from pathal.common.study_format import FULLY_SUPERVISED
from pathal.datasets import Dataset

_RESERVED_STRATEGY_NAMES = ("all", FULLY_SUPERVISED)


def resolve(file: Path | str | None = None, **settings: Any) -> Config:
    """Build the complete config of a study.

    In increasing order of precedence, the values come from pathal's defaults, the dataset's
    defaults, the preset, `file` and `settings`.

    Args:
        file: A TOML config file. Its relative paths start from its directory.
        **settings: Config keys, with tables as dictionaries. Relative paths start from the
            working directory.

    Returns:
        The config, with `strategies`, `options`, `training` and `runtime` filled in.

    Raises:
        StudyError: If a key is unknown, a value is invalid, or two settings are incompatible.
    """
    file_settings = read_config_file(Path(file)) if file else {}
    user_settings = merge_configs(file_settings, resolve_paths(settings, Path.cwd()))
    try:
        return _resolve_config(user_settings)
    except StudyError as error:
        raise StudyError(f"{file} (with the options given): {error}" if file else error) from error


def resolve_demo_configs(settings: RawConfig) -> list[Config]:
    """Return a config on synthetic data for each task that `settings` can be applied to.

    Each config has the strategies that support its task. A task is omitted if no strategy, or
    not the learner or the query, supports it.
    """
    requested, configs = validate_config(Config, settings), []
    for task_name, task in TASKS.items():
        if requested.budget.query not in task.unit_types:
            continue
        names = [
            name
            for name in requested.strategies
            if name in ("all", *requested.strategy)
            or task_name in registry.load_class("strategy", name).tasks
        ]
        if names and task_name in registry.load_class("learner", requested.learner).tasks:
            overrides = {"dataset": task.demo_dataset, "strategies": names}
            configs.append(resolve(**merge_configs(settings, overrides)))
    if not configs:
        raise StudyError(f"learner {requested.learner} supports no task of these strategies")
    return configs


def _resolve_config(user_settings: RawConfig) -> Config:
    replay = validate_config(Config, user_settings).replay
    settings = merge_configs(_read_replayed_settings(replay) if replay else {}, user_settings)
    partial_config = validate_config(Config, settings)
    dataset_class = registry.load_class("dataset", partial_config.dataset)
    if partial_config.data and "dataset" not in settings:
        raise StudyError(
            "--data needs --dataset: `folder` for your own slides, or see `pathal list`"
        )
    task = TASKS[dataset_class.task]
    defaults = _collect_defaults(partial_config, dataset_class, settings)
    config = validate_config(Config, merge_configs(task.defaults, defaults, settings))
    config = config.model_copy(update={"budget": _resolve_rounds(config.budget, user_settings)})
    if config.preset == "openal-paper" and not config.encoder.weights:
        raise StudyError(
            "openal-paper needs features trained on the pool: run `pathal pretrain --out FILE`, "
            "then add --set encoder.weights=FILE"
        )
    learner = create_learner(config)
    check_task("learner", config.learner, learner.tasks, task.name)
    unit_type, dropout_error = (
        _resolve_unit_type(config, task),
        _find_dropout_error(config, learner),
    )
    resolved_values = _resolve_strategies(config, task.name, unit_type, dropout_error) | {
        "options": create_dataset(config).model_dump(mode="json", exclude={"root"}),
        "training": learner.model_dump(mode="json"),
        "runtime": resolve_runtime(
            config.runtime,
            learner.needs_exclusive_device,
            on_slurm=config.slurm.enabled,
            slurm_has_gpu=config.slurm.reserves_gpu,
        ),
    }
    return config.model_copy(update=resolved_values)


def _read_replayed_settings(study_directory: Path) -> RawConfig:
    metadata = Study(study_directory).read_metadata()
    config = metadata.config
    inherited = {key: config[key] for key in get_keys_with_role(Role.REPLAYED) if key in config}
    if mpp := metadata.facts.get("tiling", {}).get("mpp"):  # "auto" would follow a new encoder
        inherited = merge_configs(inherited, {"tiling": {"mpp": mpp}})
    return inherited | {"ceiling": False}


def _collect_defaults(
    config: Config, dataset_class: type[Dataset], settings: RawConfig
) -> RawConfig:
    """Merge the defaults of the dataset, the query, the dataset's variant and the preset."""
    if config.preset not in PRESETS:
        raise StudyError(f"no preset {config.preset!r}; choose from {', '.join(PRESETS)}")
    preset_task, preset = PRESETS[config.preset]
    check_task("preset", config.preset, [preset_task or dataset_class.task], dataset_class.task)
    query, variant = config.budget.query, config.openset.setting
    if variant and variant not in dataset_class.variants:
        variants = ", ".join(dataset_class.variants) or "none"
        raise StudyError(f"openset.setting {variant!r}: {config.dataset} has {variants}")
    learner_name = merge_configs(preset, settings).get("learner", "")
    return merge_configs(
        dataset_class.defaults,
        QUERY_DEFAULTS.get(query, {}),
        dataset_class.variants.get(variant or query, {}),
        preset,
        {"training": PRESET_TRAINING.get((config.preset, learner_name), {})},
    )


def _resolve_rounds(budget: BudgetConfig, user_settings: RawConfig) -> BudgetConfig:
    """Make `budget.rounds` consistent with a list of several values in `budget.step`.

    The list determines the round count, unless the user set `rounds` and the list is a default
    or is replayed. In that case the list is truncated, or padded with its last value.
    """
    steps, user_budget = budget.step, user_settings.get("budget", {})
    if len(steps) == 1 or len(steps) + 1 == budget.rounds:
        return budget
    if "rounds" not in user_budget:
        return budget.model_copy(update={"rounds": len(steps) + 1})
    if "step" in user_budget:
        raise StudyError(
            f"budget.step lists {len(steps)} values, so budget.rounds must be {len(steps) + 1}"
        )
    padded_steps = steps + steps[-1:] * budget.rounds
    return budget.model_copy(update={"step": padded_steps[: max(1, budget.rounds - 1)]})


def _resolve_unit_type(config: Config, task: Task) -> str:
    """Return the type of the annotation unit, after checking the settings that depend on it."""
    budget = config.budget
    if budget.query not in task.unit_types:
        raise StudyError(
            f"budget.query={budget.query} is for segmentation; this dataset's units are patches"
        )
    unit_type = task.unit_types[budget.query]
    has_percentage = any(isinstance(amount, str) for amount in (budget.initial, *budget.step))
    if unit_type == "point" and (has_percentage or budget.unit == "tile"):
        raise StudyError(
            "budget.query=point counts points, so it accepts no percentage and no budget.unit=tile"
        )
    if config.oracle.noise and unit_type not in ("point", "patch"):
        raise StudyError("oracle.noise applies to point and patch labels, not to masks")
    if config.segmentation.true_mask_filter and unit_type in ("tile", "point"):
        raise StudyError("segmentation.true_mask_filter is for budget.query=patient")
    return unit_type


def _find_dropout_error(config: Config, learner: Learner) -> str | None:
    """Return a message naming the setting that makes all MC dropout passes equal, or None."""
    if getattr(learner, "dropout", None) == 0:
        return "training.dropout is 0"
    return "passes is 1" if config.passes == 1 else None


def _resolve_strategies(
    config: Config, task: str, unit_type: str, dropout_error: str | None
) -> RawConfig:
    """Validate the strategies of `config`, and expand `all` to the compatible short names.

    The result holds the resolved values of the keys `strategies`, `strategy` and `budget`.
    """
    config = _add_strategy_definitions(config)
    registered_names = registry.get_registered_classes("strategy")

    def filter_compatible(names: list[str]) -> list[str]:
        strategies = {name: create_strategy(config, name) for name in names}
        return [
            name
            for name, strategy in strategies.items()
            if task in strategy.tasks
            and unit_type in strategy.queries
            and not (strategy.needs_dropout and dropout_error)
        ]

    def check_compatible(name: str) -> None:
        strategy = create_strategy(config, name)
        check_task("strategy", name, strategy.tasks, task)
        if unit_type not in strategy.queries:
            alternatives = ", ".join(filter_compatible(list(registered_names)))
            raise StudyError(
                f"strategy {name} cannot choose a {unit_type}; these can: {alternatives}"
            )
        if strategy.needs_dropout and dropout_error:
            raise StudyError(f"strategy {name} compares dropout passes, but {dropout_error}")

    # Each name is a directory in the study, and many file systems are case-insensitive.
    defined_names = {name.lower() for name, table in config.strategy.items() if "base" in table}
    unshadowed_names = [name for name in registered_names if name.lower() not in defined_names]
    names: list[str] = []
    for name in map(registry.get_short_name, config.strategies):
        if name == "all":
            names += filter_compatible([*unshadowed_names, *config.strategy])
        else:
            check_compatible(name)
            names.append(name)
    names = list(dict.fromkeys(names))
    if len({name.lower() for name in names}) < len(names):
        raise StudyError("two of the strategies have names that differ only in letter case")
    initial_strategy = registry.get_short_name(config.budget.first)
    check_compatible(initial_strategy)
    if create_strategy(config, initial_strategy).needs_labels:
        raise StudyError(
            f"budget.first: {initial_strategy} needs labels; use random, cover or maxherding"
        )
    budget = config.budget.model_copy(update={"first": initial_strategy})
    return {"strategies": names, "strategy": config.strategy, "budget": budget}


def _add_strategy_definitions(config: Config) -> Config:
    """Add a `[strategy.Name]` table to `config` for each class reference, and validate all.

    A class reference is `my.py:Name` or `skactiveml:Name`.
    """
    references = [n for n in dict.fromkeys([*config.strategies, config.budget.first]) if ":" in n]
    definitions = {registry.get_short_name(name): {"base": name} for name in references}
    if len(definitions) < len(references):
        raise StudyError("two strategy files name the same class; rename one")
    config = config.model_copy(update={"strategy": merge_configs(config.strategy, definitions)})
    registered_names = registry.get_registered_classes("strategy")
    for name, table in config.strategy.items():
        is_reserved = name in registered_names or name.lower() in _RESERVED_STRATEGY_NAMES
        if "base" in table and (is_reserved or not re.fullmatch(r"\w[\w.+-]{0,63}", name)):
            raise StudyError(f"strategy {name!r} needs a new name, of letters, digits and -")
        create_strategy(config, name)
    return config
