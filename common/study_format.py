"""The file names, columns and records of a study directory, shared by its writer and readers."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel

FORMAT_VERSION = 3

METADATA_FILE = "study.json"
RESULTS_FILE = "results.csv"
SELECTIONS_FILE = "selections.csv"
PATIENT_RESULTS_FILE = "patient_results.csv"
DATA_FILE = "data.csv"
DIAGNOSTICS_DIRECTORY = "diagnostics"
EXAMPLES_FILE = "examples.npz"
PREDICTIONS_FILE = "predictions.npz"

STUDY_COLUMNS = ("dataset", "learner", "preset")
RESULT_COLUMNS = (
    *STUDY_COLUMNS, "strategy", "seed", "round", "budget", "units", "tiles", "mm2", "cohort",
    "class", "metric", "value",
)  # fmt: skip
SELECTION_COLUMNS = ("strategy", "seed", "round", "rank", "unit", "score")
PATIENT_RESULT_COLUMNS = (
    "strategy", "seed", "round", "budget", "cohort", "patient", "class", "metric", "value",
)  # fmt: skip

# The name of the run that trains on all labels of the pool.
FULLY_SUPERVISED = "full"
# Precedes an external cohort's name to denote the test split under that cohort's class merges.
MERGED_TEST_PREFIX = "test as "

type PatientScores = dict[str, dict[str, dict[str, float]]]  # cohort -> patient -> class -> value


class RoundRecord(TypedDict):
    """One completed round. `runs/STRATEGY/seed-SEED.json` holds a list of these records."""

    budget: int  # nominal and cumulative
    units: int
    tiles: int
    mm2: float | None
    picks: dict[str, float | None]  # unit name -> score, in rank order
    scores: list[tuple[str, str, str, float]]  # cohort, class, metric, value
    last: bool
    patient_scores: NotRequired[PatientScores]  # of the task's primary metric
    memory: NotRequired[dict[str, Any]]  # the strategy's state for its next round
    # These two are for MLflow. They differ between repeats, and no result depends on them.
    losses: NotRequired[list[tuple[int, float]]]  # training step, mean loss since the previous one
    times: NotRequired[tuple[float, float]]  # the start and the end, in seconds since the epoch


class UserModuleRecord(TypedDict):
    """A user's Python module that was loaded while runs of the study executed."""

    path: str
    hash: str
    runs: list[str]  # the names of those runs, as under `runs/`


class StudyMetadata(BaseModel):
    """The content of `study.json` in any format up to `FORMAT_VERSION`, without its checksum.

    Attributes:
        format: The format version of the file.
        id: A random identifier, which copies of the study share.
        planned: The requested seeds of each strategy.
        config: The resolved config, without `tracking`.
        facts: Properties of the dataset and the split, such as the class names and cohort sizes.
        fingerprints: Hashes of the data, the weights and the code that all runs share.
        strategies: The parameters, source hash and encoder hash of each strategy.
        user_modules: The user's modules by import name. Empty before format 3.
        environments: The library versions and hardware of each machine that ran the study.
        packages: The version of each package that was installed when the study began.
        tuning: The hash of the strategy, search space and seeds, if the runs are tuning trials.
    """

    format: int = 1
    id: str = ""
    planned: dict[str, list[int]] = {}
    config: dict[str, Any] = {}
    facts: dict[str, Any] = {}
    fingerprints: dict[str, Any] = {}
    strategies: dict[str, dict[str, Any]] = {}
    user_modules: dict[str, UserModuleRecord] = {}
    environments: list[dict[str, Any]] = []
    packages: dict[str, str] = {}
    tuning: str | None = None

    @property
    def has_patient_scores(self) -> bool:
        """Whether the study's format includes `patient_results.csv`."""
        return self.format >= 3


def list_patient_scores(record: RoundRecord) -> list[tuple[str, str, str, float]]:
    """Return the cohort, patient, class and value of each patient's score in `record`."""
    return [
        (cohort, patient, class_name, value)
        for cohort, patients in record.get("patient_scores", {}).items()
        for patient, scores in patients.items()
        for class_name, value in scores.items()
    ]


def get_scores_filename(seed: int, round: int) -> str:
    """Return the name of the diagnostics file with the candidates' scores after `round`."""
    return f"seed-{seed}-round-{round}.parquet"


def get_tile_scores_filename(seed: int, round: int) -> str:
    """Return the name of the diagnostics file with the per-tile scores after `round`."""
    return f"seed-{seed}-round-{round}-tiles.npy"


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaf values of the nested `config` under dotted keys that start with `prefix`."""
    flat_config: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat_config |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat_config[f"{prefix}{key}"] = value
    return flat_config
