"""Progress bars, and thread pools for functions that release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

_TASKS_PER_THREAD = 16


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process, or 1 if it is unknown."""
    return os.process_cpu_count() or 1


def track_progress[T](
    items: Iterable[T],
    description: str,
    total: int | None = None,
    transient: bool = False,
    completed_count: int = 0,
) -> tqdm[T]:
    """Wrap `items` in a progress bar; a `transient` bar appears after 5 s and is then erased."""
    interval = 0.2 if os.isatty(2) else 30  # seconds between updates; longer for log files
    delay = max(5 if transient else 1, interval)
    return tqdm(
        items,
        description,
        total,
        not transient,
        delay=delay,
        mininterval=interval,
        maxinterval=60,
        initial=completed_count,
    )


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    description: str,
    thread_count: int | None = None,
) -> Iterator[R]:
    """Yield `function(item)` in the order of `items`, using a thread pool and a progress bar."""
    thread_count = thread_count or get_cpu_count()
    executor = ThreadPoolExecutor(thread_count)
    try:
        results = executor.map(function, items, buffersize=_TASKS_PER_THREAD * thread_count)
        yield from track_progress(results, description, len(items))
    finally:
        executor.shutdown(cancel_futures=True)


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], buffer_size: int
) -> Iterator[R]:
    """Yield `function(item)` in order, computing up to `buffer_size` results ahead in threads."""
    with ThreadPoolExecutor(buffer_size) as executor:
        yield from executor.map(function, items, buffersize=buffer_size)
