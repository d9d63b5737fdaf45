"""Choosing a thread count, and running tasks on a shared thread pool."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import joblib

from jaxcart.runtime.settings import use_kernel_settings

_get_core_count = cache(joblib.cpu_count)


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads for `n_jobs`, where -1 means all cores, as in scikit-learn.

    None takes the first of these that applies: the `n_jobs` of `joblib.parallel_config`;
    `OMP_NUM_THREADS`; 1 inside a joblib worker; all cores.
    """
    is_nested = False
    if n_jobs is None:
        backend, configured_n_jobs = joblib.parallel.get_active_backend(prefer=None, require=None)
        is_nested = bool(backend.nesting_level)
        # Dask's workers report -1, although they share the cores.
        n_jobs = None if is_nested and configured_n_jobs == -1 else configured_n_jobs
    if n_jobs is not None:
        return max(1, n_jobs if n_jobs > 0 else _get_core_count() + 1 + n_jobs)
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib and Dask set it in their workers
    if thread_limit.isdigit():
        return max(1, min(int(thread_limit), _get_core_count()))
    return 1 if is_nested else _get_core_count()


def divide_range(size: int, max_parts: int) -> list[range]:
    """Return `range(size)` in at most `max_parts` parts of nearly equal, nonzero lengths."""
    boundaries = sorted({size * index // max_parts for index in range(max_parts + 1)})
    return [range(*ends) for ends in pairwise(boundaries)]


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of the process `process_id`. A forked child cannot use its parent's.

    Threads are reused, since starting one takes up to a millisecond. There are more threads than
    cores, since some only wait for a device.
    """
    return ThreadPoolExecutor(_get_core_count() + 8, "jaxcart")


def submit_task[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start `function` on a pool thread, under `use_kernel_settings`, and return its future."""
    return _get_pool(os.getpid()).submit(use_kernel_settings()(function))


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int
) -> list[Result]:
    """Return `function(item)` for each of `items`, computed on up to `n_threads` threads.

    The calling thread is one of the workers, so nested calls cannot deadlock on a full pool.
    `function` runs under `use_kernel_settings`. After an exception, no further item is started.
    """
    pending = list(enumerate(items))[::-1]
    n_items = len(pending)
    results: dict[int, Result] = {}

    def pop_task() -> tuple[int, Item] | None:
        try:
            return pending.pop()
        except IndexError:
            return None

    def run_worker() -> None:
        with use_kernel_settings():
            try:
                while task := pop_task():
                    results[task[0]] = function(task[1])
            finally:
                pending.clear()  # stops the other workers after an exception or an interrupt

    futures = [submit_task(run_worker) for _ in range(min(n_threads, n_items) - 1)]
    try:
        run_worker()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    if error := next(filter(None, errors), None):
        raise error
    return [results[index] for index in range(n_items)]
