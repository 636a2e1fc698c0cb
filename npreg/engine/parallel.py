"""Where work runs: in line, on a few threads, or through joblib with a progress bar.

Callers cut work into the same tasks whatever the number of cores, and results come back in
order, so sums are added in one fixed order and never depend on `n_jobs`.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

from npreg.engine import machine

Result = TypeVar("Result")

THREAD_SECONDS = 4e-4  # shorter work is done before a thread wakes
JOBLIB_SECONDS = 0.5  # joblib polls every 10 ms, and a cluster must be sent the data
_CALLS_PER_WORKER = 8  # in one batch, for a backend that returns results only as a list


@dataclass(frozen=True)
class Settings:
    """`rough` lets kernel sums trade accuracy (about 1e-5) for speed while a search explores."""

    n_jobs: int = -1
    progress: bool | None = None
    rough: bool = False


_settings = ContextVar("npreg_settings", default=Settings())  # noqa: B039
_owner: ContextVar[int | None] = ContextVar("npreg_owner", default=None)
_abandoned: set[int] = set()
current = _settings.get

# glibc keeps freed memory up to twice the largest block yet freed, to at most 32 MiB (mallopt(3)).
# Without this one, each pass gets its arrays afresh from the system, at up to twice the time.
np.empty(31 * 2**20, np.uint8)


# Keyed by process, since a forked child inherits no threads.
@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="npreg")


def _thread_count(n_jobs: int) -> int:
    """A positive `n_jobs` as it stands; -1 is all the cores that are ours, -2 all but one."""
    return n_jobs if n_jobs > 0 else max(_our_cores() + 1 + n_jobs, 1)


def _our_cores() -> int:
    from joblib.parallel import get_active_backend

    backend, _ = get_active_backend()
    if backend.nesting_level:  # inside one of joblib's workers, whose siblings want cores too
        # joblib tells a worker process its share through the environment, but not a thread.
        own_process = threading.current_thread() is threading.main_thread()
        if not (own_process and machine.THREAD_LIMIT):
            return 1
    cores, configured = machine.usable_cores(), _configured_jobs() or -1
    return min(configured, cores) if configured > 0 else cores + 1 + configured


def _configured_jobs() -> int | None:
    """The `n_jobs` of an enclosing `joblib.parallel_config`, if it has one."""
    from joblib.parallel import get_active_backend

    return get_active_backend(prefer=None, require=None)[1]


@contextmanager
def working(**changes: Any) -> Iterator[None]:
    """Run a block under changed `Settings`, with BLAS kept off the cores that we fill."""
    token = _settings.set(replace(current(), **changes))
    try:
        with _serial_blas():
            yield
    finally:
        _settings.reset(token)


@contextmanager
def _serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. Every thread that works must enter this.

    The limit is per thread in MKL and in OpenMP builds, and per process in other builds. There,
    `threadpool_limits` in two threads at once can leave it at 1 for good, since the second
    "restores" the first one's limit. So a thread puts back only what it changed itself.
    """
    changed = []
    try:
        for library in _blas_libraries():
            if (threads := library.num_threads or 1) > 1:
                replaced = library.set_num_threads(1)
                # MKL returns the thread's own setting, which is 0 if it follows the process's.
                is_mkl = library.internal_api == "mkl" and replaced is not None
                changed.append((library, replaced if is_mkl else threads))
        yield
    finally:
        for library, threads in changed:
            library.set_num_threads(threads)
        if changed:
            OpenBLASController.clear_controlling_thread()  # or other threads' limits are ignored


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[[], object]]:
    """A function to call after each step. By default, only long interactive work shows a bar."""
    wanted = current().progress
    if not (wanted or (wanted is None and (sys.stderr.isatty() or "ipykernel" in sys.modules))):
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=label, delay=0 if wanted else 2, leave=False) as bar:
        yield bar.update


def _as_worker(settings: Settings, owner: int, task: Callable[[], Result]) -> Result:
    """Run a task on one thread, since its siblings have the others."""
    context = Context()
    context.run(_settings.set, replace(settings, n_jobs=1, progress=False))
    context.run(_owner.set, owner)
    with _serial_blas():
        return context.run(task)


def run(tasks: Sequence[Callable[[], Result]], seconds: float, label: str = "") -> Iterator[Result]:
    """The results of independent tasks, in order; `seconds` estimates their cost on one core."""
    settings = current()
    if seconds >= JOBLIB_SECONDS and len(tasks) > 1 and _owner.get() is None:
        return _run_long(tasks, settings, label)
    return _run_here(tasks, seconds)


def share(tasks: Sequence[Callable[[], Result]], seconds: float) -> list[Result]:
    """Like `run`, for tasks that write to shared arrays and so must stay in this process."""
    return list(_run_here(tasks, seconds))


def _run_here(tasks: Sequence[Callable[[], Result]], seconds: float) -> Iterator[Result]:
    settings = current()
    is_short = seconds < THREAD_SECONDS or len(tasks) < 2
    threads = 1 if is_short else _thread_count(settings.n_jobs)
    if threads == 1:
        return _run_in_line(tasks)
    return _pool(os.getpid(), threads).map(partial(_as_worker, settings, 0), tasks)


def _run_in_line(tasks: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    for task in tasks:
        if _owner.get() in _abandoned:  # Ctrl-C reaches only the main thread
            raise KeyboardInterrupt
        yield task()


def _run_long(
    tasks: Sequence[Callable[[], Result]], settings: Settings, label: str
) -> Iterator[Result]:
    from joblib import delayed, wrap_non_picklable_objects

    owner = int.from_bytes(os.urandom(7))
    # A wrapped task reaches another process through cloudpickle. So it may hold closures, and its
    # large arrays do not arrive as joblib's read-only memory maps, which compiled code refuses.
    portable = (wrap_non_picklable_objects(task, keep_wrapper=False) for task in tasks)
    calls = (delayed(_as_worker)(settings, owner, task) for task in portable)
    try:
        with progress_bar(label, len(tasks)) as advance:
            for result in _through_joblib(calls, settings.n_jobs):
                advance()
                yield result
    except BaseException:
        _abandoned.add(owner)
        raise


def _through_joblib(calls: Iterator[Any], n_jobs: int) -> Iterator[Any]:
    """The results of delayed calls, in order, on threads or on the backend that the caller set."""
    from joblib import Parallel, effective_n_jobs
    from joblib.parallel import get_active_backend

    backend, _ = get_active_backend(prefer="threads")
    if getattr(backend, "uses_threads", False):
        n_jobs = _thread_count(n_jobs)
    elif n_jobs < 0:  # our limits on threads do not bind other processes or machines
        n_jobs = _configured_jobs() or n_jobs
    options = {"n_jobs": n_jobs, "prefer": "threads", "batch_size": 1}
    if backend.supports_return_generator:
        yield from Parallel(return_as="generator", **options)(calls)
        return
    # A few at a time, so that results do not pile up and the progress bar moves.
    with Parallel(**options) as parallel:
        size = _CALLS_PER_WORKER * effective_n_jobs(n_jobs)
        while batch := list(islice(calls, size)):
            yield from parallel(batch)
