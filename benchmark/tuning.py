"""Tunes a strategy's parameters with Optuna, evaluating on the validation split only.

Only the runs are stored. To resume, the search replays their stored results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import optuna
import tomli_w
from optuna.trial import TrialState

from pathal.benchmark.config.factories import create_dataset, create_strategy
from pathal.benchmark.config.loading import RawConfig, parse_override
from pathal.benchmark.config.schema import Config, validate_config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import assign_fixed_cohorts
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.engine.tasks import get_task
from pathal.benchmark.execution.job import TUNING_OPTIONS
from pathal.benchmark.execution.runs import RunScheduler
from pathal.benchmark.execution.tiling import create_study_context
from pathal.benchmark.study import resume
from pathal.benchmark.study.directory import Study
from pathal.benchmark.study.provenance import describe_strategy
from pathal.benchmark.study.user_code import unload_edited_modules
from pathal.benchmark.tracking.logger import MlflowLogger
from pathal.benchmark.tracking.metrics import compute_areas, get_area_key
from pathal.benchmark.tracking.store import may_contain_credentials
from pathal.benchmark.tracking.writer import ParentRun
from pathal.common.atomic_io import OutputDirectory
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.parallel import track_progress
from pathal.common.rng import derive_seed
from pathal.datasets.tile_store import TileStore
from pathal.reports.tuning import TUNING_REPORT_FILES, TrialResult, write_tuning_report
from pathal.strategies import Strategy

SEED_OFFSET = 1_000_000  # separates the seeds of a tuning from those of a benchmark
TUNED_CONFIG_FILE = "tuned.toml"

_OUTPUT_FILES = (TUNED_CONFIG_FILE, *TUNING_REPORT_FILES)
_TARGET_PREFIX = "target "  # of the Boolean parameter that includes one class in `targets`

type ParameterRange = tuple[float, float] | list[Any]  # bounds, or categorical choices


def tune_strategy(
    config: Config, output_directory: Path, trial_count: int, parameter_specs: list[str]
) -> str:
    """Start or resume a tuning, and write its report and `tuned.toml`.

    Args:
        config: A resolved config. With several strategies, the task's paper strategy is tuned.
        output_directory: Receives the report, and the trials' runs under `trials/`.
        trial_count: The total number of trials, including those of earlier commands.
        parameter_specs: The parameters to vary, each as NAME, NAME=LOW:HIGH or NAME=A,B,C.

    Returns:
        A printable summary.

    Raises:
        PathalError: If the strategy, a spec or the validation split is invalid, or
            `output_directory` holds another tuning or a conflicting file.
    """
    name = config.strategies[0] if len(config.strategies) == 1 else get_task(config).paper_strategy
    if name not in config.strategies or config.replay:
        raise StudyError("tune takes one strategy, and no replay")
    study = Study(output_directory / "trials")
    resume.check_study_directory(study)
    OutputDirectory(output_directory).check_no_conflicts(_OUTPUT_FILES)
    unload_edited_modules(config)

    fixed_split = config.split.model_copy(update={"per_seed": False})
    config = config.model_copy(update={"split": fixed_split})
    first_seed = SEED_OFFSET + config.first_seed
    overrides = {"strategies": [name], "ceiling": False, "first_seed": first_seed}
    context = create_study_context(config.model_copy(update=overrides))
    if not context.get_seed_context(first_seed).evaluator.can_validate:
        raise StudyError("tuning needs labelled validation tiles; raise split.validation")
    strategy, foreground_classes = create_strategy(config, name), context.data.oracle.classes[1:]
    space = SearchSpace.from_specs(strategy, parameter_specs, foreground_classes)

    with study.acquire_lock(), RunScheduler(context, study, options=TUNING_OPTIONS) as scheduler:
        _register_tuning(study, context, space)
        search = _Search(context, study, space, scheduler)
        started_counts = [int(run_name.split("-")[1]) + 1 for run_name, _ in study.list_runs()]
        trial_count = max(trial_count, len(search.fixed_trials), *started_counts)
        with MlflowLogger(study, config.tracking) as logger:
            trials = []
            for _ in track_progress(range(trial_count), "Trials"):
                trials.append(trial := search.run_next_trial())
                _log_trial(logger, trial, context.config)
            ModelCache(study.models_directory).clean_up(keep_first=False)
            completed_trials = [trial for trial in trials if not trial.is_pruned]
            best = max(completed_trials, key=lambda trial: trial.mean_aulc)
            definition = search.build_definition(best.params)
            text = _format_tuned_config(config, context.data.store, name, definition)
            OutputDirectory(output_directory).write_file(TUNED_CONFIG_FILE, text)
            is_synthetic = create_dataset(config).synthetic
            summary = write_tuning_report(output_directory, trials, best, is_synthetic)
            artifacts = {file: output_directory / file for file in _OUTPUT_FILES}
            logger.log_report(artifacts, hash_values(text, trials))
    next_command = f"Next: pathal run {output_directory / TUNED_CONFIG_FILE}"
    return "\n".join(filter(None, [summary, next_command, logger.hint]))


@dataclass(frozen=True)
class SearchSpace:
    """The untuned strategy, and the range of each parameter that is varied."""

    strategy: Strategy
    ranges: dict[str, ParameterRange]

    @classmethod
    def from_specs(cls, strategy: Strategy, specs: Sequence[str], classes: Sequence[str]) -> Self:
        """Parse `specs`. The spec `targets` becomes one Boolean parameter for each of `classes`."""
        fields, declared_ranges = type(strategy).model_fields, strategy.search
        ranges: dict[str, ParameterRange] = {}
        for name, _, text in (spec.partition("=") for spec in specs or list(declared_ranges)[:1]):
            if name == "targets" and name in fields:
                ranges |= {f"{_TARGET_PREFIX}{class_name}": [False, True] for class_name in classes}
            elif name in fields and (text or name in declared_ranges):
                ranges[name] = _parse_range(strategy, name, text) if text else declared_ranges[name]
            else:
                raise StudyError(
                    f"--param {name}: the parameters are {', '.join(fields)}; pass NAME=LOW:HIGH "
                    f"or NAME=A,B,C for any but {', '.join(declared_ranges) or 'none'}"
                )
        if not ranges:
            raise StudyError("this strategy declares no range; pass --param NAME=LOW:HIGH")
        return cls(strategy, ranges)

    def list_fixed_trials(self, targets: Sequence[str]) -> list[dict[str, Any]]:
        """Return the fixed trials' parameters: untuned, and `alpha` 0 and 1 if it is varied."""
        values = self.strategy.model_dump() | {f"{_TARGET_PREFIX}{name}": True for name in targets}
        untuned = {name: values.get(name, False) for name in self.ranges}
        alphas = (0.0, 1.0) if "alpha" in untuned else ()
        return [untuned, *(untuned | {"alpha": a} for a in alphas if a != untuned["alpha"])]

    def sample_params(self, trial: optuna.Trial, fixed: dict[str, Any] | None) -> dict[str, Any]:
        """Sample each parameter from `trial`. A `fixed` value outside its range bypasses Optuna."""
        params = {}
        for name, values in self.ranges.items():
            if fixed and not _is_in_range(fixed[name], values):
                params[name] = fixed[name]
            elif isinstance(values, list):
                params[name] = trial.suggest_categorical(name, values)
            elif isinstance(low := values[0], int):
                params[name] = trial.suggest_int(name, low, int(values[1]))
            else:
                params[name] = trial.suggest_float(name, *values)
        return params


class _Search:
    """An in-memory Optuna study whose trials are runs in `study`."""

    def __init__(
        self, context: ExperimentContext, study: Study, space: SearchSpace, scheduler: RunScheduler
    ) -> None:
        self._config, self._metric = context.config, context.data.task.primary_metric
        self._study, self._space, self._scheduler = study, space, scheduler
        self.fixed_trials = space.list_fixed_trials(context.config.segmentation.targets)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner = optuna.pruners.MedianPruner()
        self._optuna_study = optuna.create_study(direction="maximize", pruner=pruner)

    def build_definition(self, params: dict[str, Any]) -> RawConfig:
        """Return the `[strategy.NAME]` table of the strategy with a trial's `params`."""
        name = self._config.strategies[0]
        values = {key: value for key, value in params.items() if not key.startswith(_TARGET_PREFIX)}
        if target_keys := [key for key in params if key not in values]:
            targets = [key.removeprefix(_TARGET_PREFIX) for key in target_keys if params[key]]
            values["targets"] = targets or None
        return {"base": name} | self._config.strategy.get(name, {}) | values

    def run_next_trial(self) -> TrialResult:
        """Sample and evaluate one trial, which may be pruned after half of the seeds."""
        number, seeds = len(self._optuna_study.get_trials(deepcopy=False)), self._config.seed_range
        fixed = self.fixed_trials[number] if number < len(self.fixed_trials) else None
        if fixed:
            self._optuna_study.enqueue_trial(fixed)
        sampler_seed = derive_seed(self._config.first_seed, "tune", number)
        self._optuna_study.sampler = optuna.samplers.TPESampler(seed=sampler_seed)
        trial = self._optuna_study.ask()
        params = self._space.sample_params(trial, fixed)
        name = _format_run_name(number, params)

        first_seeds = seeds[: (len(seeds) + 1) // 2]
        if len(first_seeds) < len(seeds):
            aulcs = self._evaluate_params(name, params, first_seeds)
            trial.report(float(np.mean(aulcs)), len(first_seeds))
            if not fixed and trial.should_prune():
                self._optuna_study.tell(trial, state=TrialState.PRUNED)
                return TrialResult(number, params, aulcs, is_pruned=True)
        aulcs = self._evaluate_params(name, params, seeds)
        self._optuna_study.tell(trial, float(np.mean(aulcs)))
        return TrialResult(number, params, aulcs, is_pruned=False)

    def _evaluate_params(self, name: str, params: dict[str, Any], seeds: range) -> list[float]:
        """Execute the unfinished runs of trial `name`, and return each seed's validation AULC."""
        study, runs = self._study, [(name, seed) for seed in seeds]
        with study.get_metadata_lock():
            metadata = study.read_metadata()
            resume.add_planned_runs(study, metadata, runs)
            study.write_metadata(metadata)
        definitions = {name: self.build_definition(params)}
        self._scheduler.execute_runs(study.filter_unfinished(runs), definitions)
        histories = [study.read_history(*run) for run in runs]
        return [compute_areas(history, self._metric).get("validation", 0) for history in histories]


def _format_run_name(number: int, params: dict[str, Any]) -> str:
    """Return a run name that depends on `params`.

    Another Optuna version may sample other `params`, which must not reuse the trial's runs.
    """
    return f"trial-{number}-{hash_values(params)[:8]}"


def _log_trial(logger: MlflowLogger, trial: TrialResult, config: Config) -> None:
    state = "pruned" if trial.is_pruned else "complete"
    parent = ParentRun(
        f"trial {trial.number}",
        _format_run_name(trial.number, trial.params),
        {"strategy": config.strategies[0], "state": state} | trial.params,
        {get_area_key("validation"): trial.mean_aulc},
    )
    logger.log_parent(parent, config.seed_range[: len(trial.aulcs)])


def _parse_range(strategy: Strategy, name: str, text: str) -> ParameterRange:
    def parse_value(value_text: str) -> Any:
        values = strategy.model_dump() | parse_override(f"{name}={value_text}")
        return getattr(validate_config(type(strategy), values, "--param "), name)

    if ":" not in text:
        return [parse_value(value_text) for value_text in text.split(",")]
    low, high = map(parse_value, text.split(":", 1))
    if not (isinstance(low, int | float) and low < high):
        raise StudyError(f"--param {name}={text}: LOW must be a number below HIGH")
    return low, high


def _is_in_range(value: Any, values: ParameterRange) -> bool:
    if isinstance(values, list):
        return value in values
    return value is not None and bool(values[0] <= value <= values[1])


def _register_tuning(study: Study, context: ExperimentContext, space: SearchSpace) -> None:
    config = context.config
    strategy = describe_strategy(config, config.strategies[0])
    tuning_hash = hash_values(strategy, list(space.ranges.items()), config.first_seed, config.seeds)
    if study.list_runs() and study.read_metadata().tuning != tuning_hash:
        raise StudyError(
            f"{study.directory.parent} tuned another strategy, range or seeds, or the strategy's "
            "code has changed; pass a new --out"
        )
    resume.register_runs(study, context, [], tuning_hash)


def _format_tuned_config(config: Config, store: TileStore, name: str, definition: RawConfig) -> str:
    """Return the TOML config of a study that compares `name`, `name`-tuned and `random`."""
    settings = config.model_dump(mode="json", exclude={"runtime", "workers"})
    settings["strategies"] = list(dict.fromkeys(["random", name, f"{name}-tuned"]))
    settings["strategy"][f"{name}-tuned"] = definition
    # The other report settings may name strategies that this study lacks.
    settings["report"] = config.report.model_dump(include={"thresholds", "cohort"})
    # A new random split, as after a patient is added, could test on patients used for tuning.
    cohorts, patients = assign_fixed_cohorts(store, config.split), store.tiles.patient
    settings["split"]["patients"] = {
        cohort: sorted(set(patients[cohorts == cohort]))
        for cohort in ("test", "validation", "pool")
    }
    comment = ""
    if may_contain_credentials(config.tracking.uri or ""):
        del settings["tracking"]["uri"]
        comment = "# tracking.uri is omitted, as it may hold a password. Set MLFLOW_TRACKING_URI.\n"
    return comment + tomli_w.dumps(_drop_none_values(settings))


def _drop_none_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _drop_none_values(item) for key, item in value.items() if item is not None}
