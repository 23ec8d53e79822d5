"""Submits each job as a SLURM array task through submitit, and waits for the tasks."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

lazy from submitit.core.utils import UncompletedJobError
lazy from submitit.helpers import DelayedSubmission, clean_env

from pathal.benchmark.config.schema import Config, SlurmConfig
from pathal.common.atomic_io import write_text_atomically
from pathal.common.cache import get_cache_directory
from pathal.common.errors import PathalError, StudyError

_MAX_REQUEUES = 100
_MAX_ARRAY_SIZE = 1000  # SLURM's default MaxArraySize is 1001
_POLL_INTERVAL_SECONDS = 10
_SIGNAL_DELAY_SECONDS = 30  # a task requeues itself this long before its time limit
# With any of these options, pathal could not start, find or requeue its tasks.
_RESERVED_OPTIONS = ("array", "parsable", "quiet", "signal", "wait", "wrap")
# Each option that pathal sets -> the options that sbatch rejects in combination with it.
_EXCLUSIVE_OPTIONS = {
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "cpus-per-task": ("cpus-per-gpu",),
    "requeue": ("no-requeue",),
}
# Each set holds options that replace one another.
_OPTION_GROUPS = (
    *({name, *others} for name, others in _EXCLUSIVE_OPTIONS.items()),
    {"gpus", "gpus-per-node", "gpus-per-task"},
    {"cluster", "clusters"},
)
# An SBATCH_* variable overrides the job script. These are not named after their option.
_VARIABLE_OPTIONS = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WAIT4SWITCH": "switches",
    "SLURM_CLUSTERS": "clusters",
}
_SUBMITIT_OPTIONS = ("error", "open-mode", "output", "time")
# These variables locate the cluster or hold the user's defaults. No job allocation sets them.
_INHERITED_VARIABLE_PREFIXES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlurmTask:
    """The callable of each array task. It writes a `PathalError`'s message to `error_path`."""

    error_path: Path

    def __call__[R](self, job: Callable[[], R]) -> R:
        os.environ["HF_HUB_OFFLINE"] = "1"
        try:
            return job()
        except PathalError as error:
            write_text_atomically(self.error_path, f"{job} stopped: {error}")
            raise

    def checkpoint(self, job: Callable[[], object]) -> Any:
        """Return the same `job`, which submitit requeues after a timeout or preemption."""
        return DelayedSubmission(self, job)


def submit_and_wait[R](
    config: Config, jobs: Sequence[Callable[[], R]], on_progress: Callable[[int], None]
) -> dict[int, R]:
    """Submit `jobs`, and wait until no task is queued or running.

    `on_progress` and the result are those of `Executor.execute_jobs`.

    Raises:
        StudyError: If the submission fails, or a task stopped with a `PathalError`.
    """
    prefix = time.strftime("%Y-%m-%d-%H%M%S-")
    log_directory = Path(mkdtemp(prefix=prefix, dir=get_cache_directory("slurm")))
    task = SlurmTask(log_directory / "error.txt")
    handles = _submit_arrays(config, task, jobs, log_directory)
    array_ids = list(dict.fromkeys(handle.job_id.split("_")[0] for handle in handles))

    def list_ended_jobs() -> list[int]:
        log_directory.touch()  # invalidates an NFS client's cached directory listing
        paths = set(log_directory.glob("*_result.pkl"))
        return [i for i, handle in enumerate(handles) if handle.paths.result_pickle in paths]

    _logger.info(
        f"Submitted {len(jobs)} tasks as SLURM job {', '.join(array_ids)}, to run on "
        f"{config.runtime.device}; logs: {log_directory}"
    )
    try:
        while (ended_count := len(list_ended_jobs())) < len(jobs):
            if not _has_queued_tasks(array_ids, config.slurm):
                break
            on_progress(ended_count)
            time.sleep(_POLL_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        _logger.warning(
            "The tasks continue; repeat the command to collect them, or stop them with scancel."
        )
        raise
    if task.error_path.exists():
        raise StudyError(task.error_path.read_text(encoding="utf-8"))
    results = {}
    for index in list_ended_jobs():
        with suppress(UncompletedJobError):  # the task crashed, and its log has the traceback
            results[index] = handles[index].result()
    on_progress(len(results))
    return results


def build_submitit_parameters(config: Config) -> dict[str, Any]:
    """Return the arguments of `SlurmExecutor.update_parameters` for `config.slurm`."""
    options = _build_sbatch_options(config)
    parameters: dict[str, Any] = {
        "time": config.slurm.minutes,
        "array_parallelism": config.slurm.at_once,
        "signal_delay_s": _SIGNAL_DELAY_SECONDS,
        "wckey": options.pop("wckey", None) or None,  # None removes submitit's default
        # In submitit's spelling, these options replace its defaults.
        "additional_parameters": {
            name.replace("-", "_"): value for name, value in options.items() if value is not False
        },
    }
    if cpu_count := options.get("cpus-per-task"):  # since SLURM 22.05, srun may not inherit it
        parameters["srun_args"] = [f"--cpus-per-task={cpu_count}"]
    return parameters


def _build_sbatch_options(config: Config) -> dict[str, str | int | bool]:
    """Return the validated sbatch options of `config`; True is a flag and False is omitted."""
    slurm, extra = config.slurm, config.slurm.extra_options
    for text in map(str, [slurm.partition, slurm.account, *extra, *extra.values()]):
        if re.search(r"[\x00-\x1f]", text):
            raise StudyError(f"[slurm]: {text!r} contains a line break or control character")
    for name in extra:
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise StudyError(f"[slurm.extra]: {name!r} is not the long name of an sbatch option")
        if name in _RESERVED_OPTIONS:
            raise StudyError(f"[slurm.extra]: remove {name}; pathal cannot track tasks with it")
    options: dict[str, str | int | bool] = {
        "job-name": "pathal",
        "mem": f"{slurm.memory_gb}G" if slurm.memory_gb else False,
        "cpus-per-task": config.runtime.threads or False,
        "gpus-per-node": slurm.gpus or False,
        "partition": slurm.partition or False,
        "account": slurm.account or False,
        "requeue": True,
    }
    for name, conflicting_names in _EXCLUSIVE_OPTIONS.items():
        if any(map(extra.get, conflicting_names)):
            options[name] = False
    return options | extra


def _submit_arrays(
    config: Config, task: SlurmTask, jobs: Sequence[Callable[[], object]], log_directory: Path
) -> list[Any]:
    """Submit `jobs` in arrays of at most `_MAX_ARRAY_SIZE` tasks, and return submitit's handles."""
    try:
        import submitit
    except ImportError as error:
        raise StudyError("SLURM needs the slurm extra: pip install '.[slurm]'") from error

    try:
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(**build_submitit_parameters(config))
        with _use_clean_environment(_list_decided_options(config)):
            batches = batched(jobs, _MAX_ARRAY_SIZE, strict=False)
            return [handle for batch in batches for handle in executor.map_array(task, batch)]
    except RuntimeError as error:
        raise StudyError(f"cannot submit to SLURM: {error}") from error


def _list_decided_options(config: Config) -> set[str]:
    """Return the sbatch options that pathal or `config.slurm` sets, replaces or omits."""
    names = {name for name, value in _build_sbatch_options(config).items() if value is not False}
    names = names.union(*(group for group in _OPTION_GROUPS if group & names))
    return names.union(config.slurm.extra_options, _RESERVED_OPTIONS, _SUBMITIT_OPTIONS)


def _get_option_name(variable: str) -> str:
    default = variable.removeprefix("SBATCH_").lower().replace("_", "-")
    return _VARIABLE_OPTIONS.get(variable, default)


@contextmanager
def _use_clean_environment(decided_options: set[str]) -> Iterator[None]:
    """Temporarily unset SLURM's allocation variables and those overriding `decided_options`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_INHERITED_VARIABLE_PREFIXES)
        and _get_option_name(name) not in decided_options
    }
    with clean_env(["CUDA_VISIBLE_DEVICES"]):
        os.environ.update(inherited)
        yield


def _has_queued_tasks(array_ids: list[str], slurm: SlurmConfig) -> bool:
    """Return whether squeue lists any of `array_ids`, or True if squeue fails.

    submitit's status query is not used, because its sacct call needs an accounting database.
    """
    command = ["squeue", "--me", "--all", "--noheader", "--format=%F"]
    option = slurm.extra_options.get("clusters") or slurm.extra_options.get("cluster")
    if clusters := option or os.environ.get("SBATCH_CLUSTERS"):
        command.append(f"--clusters={clusters}")
    # The user's SQUEUE_* filters could hide the tasks.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    return result.returncode != 0 or not set(array_ids).isdisjoint(result.stdout.split())
