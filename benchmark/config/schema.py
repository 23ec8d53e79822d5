"""The typed config and its validation. docs/configuration.md documents each key."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError
from pydantic.fields import FieldInfo

from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.common.errors import StudyError
from pathal.common.study_format import FULLY_SUPERVISED
from pathal.common.types import BaseConfig, NameList, parse_list
from pathal.common.validation import format_validation_error
from pathal.datasets.base import UnannotatedPolicy
from pathal.reports.options import ReportOptions


class Role(Enum):
    """Marks, in a field's annotation, how pathal treats that config key."""

    CLASS_REFERENCE = auto()  # names a class, possibly as `my.py:Name`
    RUN_CONTROL = auto()  # selects, schedules or presents runs, and changes no run's result
    REPLAYED = auto()  # a replay inherits it, to have the same pool, runs and labels
    LOGGED = auto()  # logged to MLflow as a parameter of each run
    CAMPAIGN_MODEL = auto()  # `train` inherits it from the campaign's last `suggest`
    CAMPAIGN_PATCHES = auto()  # a campaign on patches stores it, as it has no dataset.toml


def _parse_amount(value: Any) -> int | str:
    text = str(value).replace(" ", "")
    if re.fullmatch(r"[1-9]\d{0,8}", text):
        return int(text)
    if re.fullmatch(r"\d+(\.\d+)?%", text) and 0 < float(text[:-1]) <= 100:
        return text
    raise ValueError('expected a positive integer, or a percentage of the pool such as "5%"')


Amount = Annotated[int | str, BeforeValidator(_parse_amount)]


class BudgetConfig(BaseConfig):
    """The `[budget]` table: the annotation unit and the amount that each round selects."""

    query: Literal["patient", "tile", "point"] = "patient"  # the unit of annotation
    unit: Literal["unit", "tile"] = "unit"  # what `initial` and `step` count
    first: Annotated[str, Role.CLASS_REFERENCE] = "random"  # selects the initial labelled set
    candidates: int = Field(4000, ge=1, le=1_000_000)  # candidate points per round
    initial: Amount = 10
    step: Annotated[list[Amount], BeforeValidator(parse_list), Field(min_length=1)] = [20]
    rounds: int = Field(6, ge=1, le=1000)


class SplitConfig(BaseConfig):
    """The `[split]` table: the division of patients into pool, validation and test."""

    per_seed: bool = False
    validation: float = Field(0.15, ge=0)  # a fraction of the patients if below 1, else a count
    test: float = Field(0.25, ge=0)
    patients: dict[Literal["pool", "validation", "test"], list[str]] = {}  # replaces the draw


class SegmentationConfig(BaseConfig):
    """The `[segmentation]` table: the target classes and the handling of unannotated pixels."""

    targets: NameList = []
    unannotated: UnannotatedPolicy | None = None  # None uses the dataset's value
    true_mask_filter: bool = False


class OpenSetConfig(BaseConfig):
    """The `[openset]` table: the target classes, excluded classes and per-class size limits."""

    targets: NameList = []
    setting: str | None = None
    exclude: NameList = []
    limit: dict[str, Annotated[int, Field(ge=1)]] = {}


class OracleConfig(BaseConfig):
    """The `[oracle]` table: the label noise rate of the simulated annotator."""

    noise: float = Field(0, ge=0, le=1)  # the fraction of wrong point or patch labels


class ExternalCohortConfig(BaseConfig):
    """An `[external.NAME]` table: a cohort that is used for evaluation only."""

    dataset: Annotated[str | None, Role.CLASS_REFERENCE] = None  # None uses NAME
    data: Path | None = None
    options: dict[str, Any] = {}
    classes: dict[str, list[StrictInt | str]] = {}
    merge: dict[str, NameList] = {}


class TrackingConfig(BaseConfig):
    """The `[tracking]` table: the MLflow store and experiment."""

    enabled: bool = True
    uri: str | None = None
    experiment: str | None = None


class SlurmConfig(BaseConfig):
    """The `[slurm]` table: the resources of each array task."""

    enabled: bool = False
    partition: str | None = None
    account: str | None = None
    minutes: int = Field(240, ge=1)
    memory_gb: int = Field(16, ge=0)  # 0 uses the cluster's default
    gpus: int = Field(0, ge=0)
    at_once: int = Field(64, ge=1)
    extra: dict[str, bool | int | str] = {}  # additional sbatch options

    @property
    def extra_options(self) -> dict[str, bool | int | str]:
        """`extra` with each name in sbatch's spelling, such as `mem-per-cpu`."""
        return {name.lstrip("-").replace("_", "-"): value for name, value in self.extra.items()}

    @property
    def reserves_gpu(self) -> bool:
        """Whether `gpus` or any sbatch option in `extra` requests at least one GPU."""
        requests = [f"gpus={self.gpus}"]
        for name, value in self.extra_options.items():
            if value is not False and name.startswith(("gpus", "gres", "tres-per-")):
                prefix = "gpus=" if name.startswith("gpus") else ""
                requests += [prefix + part.strip() for part in str(value).split(",")]
        return any(
            re.match(r"(gres[/:])?(gpus?|shard|mps)\b", request)
            and not re.search(r"[:=]0$", request)
            for request in requests
        )


class Config(BaseConfig):
    """The validated top-level configuration of a study."""

    dataset: Annotated[str, Role.CLASS_REFERENCE, Role.REPLAYED] = "synthetic-slides"
    data: Annotated[Path | None, Role.REPLAYED] = None
    learner: Annotated[str, Role.CLASS_REFERENCE, Role.CAMPAIGN_MODEL] = "probe"
    preset: Annotated[str, Role.CAMPAIGN_MODEL] = "default"
    strategies: Annotated[
        NameList, Field(min_length=1), Role.CLASS_REFERENCE, Role.RUN_CONTROL, Role.REPLAYED
    ] = ["all"]
    seeds: Annotated[int, Field(ge=1, le=10_000), Role.RUN_CONTROL, Role.REPLAYED] = 4
    first_seed: Annotated[int, Field(ge=0, le=10_000_000), Role.RUN_CONTROL, Role.REPLAYED] = 0
    workers: Annotated[int | None, Field(ge=1, le=1024), Role.RUN_CONTROL] = None
    ceiling: Annotated[bool, Role.RUN_CONTROL] = True
    passes: int = Field(10, ge=1, le=1000)
    replay: Path | None = None

    budget: Annotated[BudgetConfig, Role.REPLAYED, Role.LOGGED] = BudgetConfig()
    split: Annotated[SplitConfig, Role.REPLAYED, Role.LOGGED, Role.CAMPAIGN_MODEL] = SplitConfig()
    segmentation: Annotated[SegmentationConfig, Role.REPLAYED, Role.LOGGED, Role.CAMPAIGN_MODEL] = (
        SegmentationConfig()
    )
    openset: Annotated[OpenSetConfig, Role.REPLAYED, Role.LOGGED, Role.CAMPAIGN_PATCHES] = (
        OpenSetConfig()
    )
    oracle: Annotated[OracleConfig, Role.REPLAYED, Role.LOGGED] = OracleConfig()
    external: Annotated[dict[str, ExternalCohortConfig], Role.REPLAYED] = {}
    encoder: Annotated[EncoderConfig, Role.LOGGED, Role.CAMPAIGN_MODEL] = EncoderConfig()
    runtime: Annotated[Runtime, Role.LOGGED] = Runtime()
    report: Annotated[ReportOptions, Role.RUN_CONTROL] = ReportOptions()
    tracking: Annotated[TrackingConfig, Role.RUN_CONTROL] = TrackingConfig()
    slurm: Annotated[SlurmConfig, Role.RUN_CONTROL] = SlurmConfig()
    # Each of these tables is validated by the class that it configures.
    tiling: Annotated[dict[str, Any], Role.REPLAYED, Role.CAMPAIGN_MODEL] = {}
    options: Annotated[dict[str, Any], Role.REPLAYED, Role.CAMPAIGN_PATCHES] = {}
    training: Annotated[dict[str, Any], Role.LOGGED, Role.CAMPAIGN_MODEL] = {}
    strategy: Annotated[dict[str, dict[str, Any]], Role.RUN_CONTROL, Role.REPLAYED] = {}

    @property
    def seed_range(self) -> range:
        """The range of `seeds` consecutive random seeds, starting at `first_seed`."""
        return range(self.first_seed, self.first_seed + self.seeds)

    def list_runs(self) -> list[tuple[str, int]]:
        """Return the (strategy name, seed) of each run.

        The runs are ordered by seed, so that an interrupted study has paired results.
        """
        names = [FULLY_SUPERVISED, *self.strategies] if self.ceiling else self.strategies
        return [(name, seed) for seed in self.seed_range for name in names]

    def get_strategy_base(self, name: str) -> str:
        """Return the `base` of the strategy `name`, or `name` if its table sets none."""
        return str(self.strategy.get(name, {}).get("base", name))


def get_keys_with_role(role: Role) -> list[str]:
    """Return the top-level keys of `Config` that have `role`."""
    return [key for key, field in Config.model_fields.items() if role in field.metadata]


def _iterate_fields(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    for key, field in model.model_fields.items():
        yield key, field
        for field_type in (field.annotation, *get_args(field.annotation)):
            if isinstance(field_type, type) and issubclass(field_type, BaseModel):
                yield from _iterate_fields(field_type)


# Keys with these names have the same meaning at any depth, as in `training.weights`.
PATH_KEYS = {key for key, field in _iterate_fields(Config) if Path in get_args(field.annotation)}
CLASS_REFERENCE_KEYS = {
    "base",  # of a `[strategy.NAME]` table, which has no schema
    *(key for key, field in _iterate_fields(Config) if Role.CLASS_REFERENCE in field.metadata),
}


def validate_config[M: BaseModel](model: type[M], values: Mapping[str, Any], prefix: str = "") -> M:
    """Validate `values` as `model`, or raise a `StudyError` with `prefix` before each key."""
    try:
        return model(**values)
    except ValidationError as error:
        message = format_validation_error(error, model, prefix, secret_keys=["tracking"])
        raise StudyError(message) from error


def check_task(kind: str, name: str, supported_tasks: Sequence[str], task: str) -> None:
    """Raise a `StudyError` unless the `supported_tasks` of the component `name` include `task`."""
    if task not in supported_tasks:
        raise StudyError(
            f"{kind} {name} is for {' and '.join(supported_tasks)}, but the dataset's task is "
            f"{task}"
        )


def check_class_names(key: str, names: Iterable[str], classes: Sequence[str]) -> None:
    """Raise a `StudyError` unless all `names`, the value of config `key`, are in `classes`."""
    if unknown := [name for name in names if name not in classes]:
        raise StudyError(f"{key}: no class {unknown[0]!r}; the classes are {', '.join(classes)}")
