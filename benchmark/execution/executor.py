"""Executes jobs in this process, in local worker processes, or as SLURM array tasks.

A job is a picklable callable without arguments. It must be safe to repeat, because SLURM starts it
again after a time limit or a node failure.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

lazy from loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError

from pathal.benchmark.config.schema import Config
from pathal.benchmark.learners.device import list_visible_gpus
from pathal.common.errors import StudyError
lazy from pathal.benchmark.execution.slurm import submit_and_wait

_MAX_GROUP_COUNT = 256


class Executor:
    """A context manager that executes jobs. Workers start on first use, and stop on exit.

    Args:
        config: Supplies the `[slurm]` and the resolved `[runtime]` settings.
        worker_count: The number of local jobs that run concurrently.
        environment: Additional environment variables of the local workers.
    """

    def __init__(
        self, config: Config, worker_count: int = 1, environment: Mapping[str, str] | None = None
    ) -> None:
        self._config, self._worker_count = config, worker_count
        self._environment = environment or {}
        self._workers: WorkerPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._workers:
            self._workers.shutdown(kill_workers=error_type is not None)

    def runs_in_process(self, job_count: int) -> bool:
        """Return whether `job_count` jobs run in this process, without workers or SLURM."""
        concurrency = min(job_count, self._worker_count)
        return not job_count or (concurrency == 1 and not self._config.slurm.enabled)

    def execute_jobs[R](
        self, jobs: Sequence[Callable[[], R]], on_progress: Callable[[int], None] = lambda _: None
    ) -> dict[int, R]:
        """Execute `jobs`, and call `on_progress` periodically with the number that have ended.

        Returns:
            The results by job index. A SLURM task that was cancelled or crashed has none.
        """
        if self.runs_in_process(len(jobs)):
            results = {}
            for index, job in enumerate(jobs):
                results[index] = job()
                on_progress(len(results))
            return results
        if self._config.slurm.enabled:
            return submit_and_wait(self._config, jobs, on_progress)
        gpus = list_visible_gpus() if self._config.runtime.device == "cuda" else []
        self._workers = self._workers or WorkerPool(self._worker_count, gpus, self._environment)
        return self._workers.run_jobs(jobs, on_progress)


def group_items[T](items: Sequence[T]) -> list[Sequence[T]]:
    """Split `items` into at most `_MAX_GROUP_COUNT` non-empty groups, one for each job."""
    return [items[start::_MAX_GROUP_COUNT] for start in range(min(len(items), _MAX_GROUP_COUNT))]


class WorkerPool:
    """Local worker processes, started on demand and assigned to `gpus` round-robin."""

    def __init__(
        self, worker_count: int, gpus: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        # One single-process executor per worker gives each its own CUDA_VISIBLE_DEVICES.
        self._executors = [
            ProcessPoolExecutor(
                1,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
                env=dict(environment)
                | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}),
            )
            for index in range(worker_count)
        ]

    def run_jobs[R](
        self, jobs: Sequence[Callable[[], R]], on_progress: Callable[[int], None]
    ) -> dict[int, R]:
        """Execute `jobs` in the workers, call `on_progress`, and return the results by index."""
        pending_jobs, idle_executors = deque(enumerate(jobs)), deque(self._executors)
        running: dict[Future[R], tuple[int, ProcessPoolExecutor]] = {}
        results = {}
        try:
            while pending_jobs or running:
                while pending_jobs and idle_executors:
                    (index, job), executor = pending_jobs.popleft(), idle_executors.popleft()
                    running[executor.submit(job)] = index, executor
                for future in wait(running, timeout=0.25, return_when=FIRST_COMPLETED).done:
                    index, executor = running.pop(future)
                    results[index] = future.result()
                    idle_executors.append(executor)
                on_progress(len(results))
        except TerminatedWorkerError as error:
            raise StudyError(
                "a worker process was killed, possibly for lack of memory; try fewer --workers"
            ) from error
        return results

    def shutdown(self, kill_workers: bool) -> None:
        """Stop all workers concurrently. With `kill_workers`, do not wait for running jobs."""
        with ThreadPoolExecutor(len(self._executors)) as threads:
            list(
                threads.map(lambda pool: pool.shutdown(kill_workers=kill_workers), self._executors)
            )


def _initialize_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and stops its workers
    threading.Thread(target=exit_with_parent, daemon=True).start()
