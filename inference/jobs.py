"""The model and the executor of prediction jobs, which may run in other processes."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pathal.benchmark.config.loading import RawConfig, merge_configs, resolve_paths
from pathal.benchmark.config.schema import Config
from pathal.benchmark.execution.executor import Executor
from pathal.benchmark.learners.device import list_visible_gpus
from pathal.common.errors import StudyError
from pathal.common.parallel import get_cpu_count
from pathal.datasets.base import Task, Tiling
from pathal.inference.loading import load_predictor, read_checked_model
from pathal.inference.predictor import Predictor

# The threads of one worker share an encoder, but read, stitch and write a slide on one core.
_CORES_PER_WORKER = 4


@dataclass(frozen=True)
class ModelReference:
    """A validated model file, whose network is built only in the processes that predict."""

    path: Path
    overrides_json: str
    config: Config  # with a resolved `runtime`
    task: Task
    tiling: Tiling
    checksum: str


type PredictorSource = Predictor | ModelReference


def open_model(path: Path, overrides: RawConfig) -> ModelReference:
    """Validate the model file at `path` and `overrides`; raise StudyError if either is invalid."""
    saved_model, _, config = read_checked_model(path, overrides)
    # Every job gets this process's precision and thread count, on which the results depend.
    resolved = merge_configs(
        resolve_paths(overrides, Path.cwd()), {"runtime": config.runtime.model_dump()}
    )
    metadata, overrides_json = saved_model.metadata, json.dumps(resolved, default=str)
    return ModelReference(
        path.absolute(),
        overrides_json,
        config,
        metadata.task,
        metadata.tiling,
        saved_model.checksum,
    )


def get_predictor(source: PredictorSource) -> Predictor:
    """Return the predictor of `source`, which the jobs of one process share."""
    if isinstance(source, Predictor):
        return source
    return _load_shared_predictor(source.path, source.overrides_json, source.checksum)


def create_executor(source: PredictorSource, job_count: int) -> Executor:
    """Return an executor for `job_count` jobs, by default with one worker per GPU or four cores.

    If `source` is a `Predictor`, the jobs run in the current process.
    """
    if isinstance(source, Predictor):
        return Executor(Config())
    config, cpu_count = source.config, get_cpu_count()
    if config.runtime.device_kind == "gpu":
        default_count = len(list_visible_gpus())
    else:
        default_count = cpu_count // max(_CORES_PER_WORKER, config.runtime.threads or 1)
    worker_count = max(1, min(job_count, config.workers or default_count))
    environment = {"PYTHON_CPU_COUNT": str(max(1, cpu_count // worker_count)), "TQDM_DISABLE": "1"}
    return Executor(config, worker_count, environment)


def format_unfinished_error(path: Path) -> str:
    """Return the error message for the input at `path`, whose SLURM task produced no result."""
    return f"{path}: its SLURM task was cancelled or crashed; repeat the command"


@lru_cache(maxsize=1)
def _load_shared_predictor(path: Path, overrides_json: str, checksum: str) -> Predictor:
    predictor = load_predictor(path, json.loads(overrides_json))
    if predictor.checksum != checksum:
        raise StudyError(f"{path}: replaced during the prediction; repeat the command")
    return predictor
