"""Where work runs: in line, on a few threads, or through joblib with a progress bar.

Callers cut work into the same tasks whatever the number of cores, and results come back in
order, so sums are added in one fixed order and never depend on `n_jobs`.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

THREAD_SECONDS = 4e-4  # shorter work is done before a thread wakes
JOBLIB_SECONDS = 0.5  # joblib polls every 10 ms, and a cluster must be sent the data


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


_native_pools = cache(ThreadpoolController)

# glibc keeps freed memory up to twice the largest block yet freed, to at most 32 MiB (mallopt(3)).
# Without this one, each pass gets its arrays afresh from the system, at up to twice the time.
np.empty(31 * 2**20, np.uint8)


# Keyed by process, since a forked child inherits no threads.
@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="npreg")


@cache
def _thread_count(n_jobs: int) -> int:
    from joblib import cpu_count

    return n_jobs if n_jobs > 0 else max(cpu_count() + 1 + n_jobs, 1)


@contextmanager
def working(**changes: Any) -> Iterator[None]:
    """Run a block under changed `Settings`, with BLAS kept off the cores that we fill."""
    token = _settings.set(replace(current(), **changes))
    # The limit holds for the whole process: threads taking turns at it would not restore it.
    in_main = threading.current_thread() is threading.main_thread()
    try:
        with _native_pools().limit(limits=1, user_api="blas") if in_main else nullcontext():
            yield
    finally:
        _settings.reset(token)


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
    if seconds < THREAD_SECONDS or len(tasks) < 2 or _thread_count(settings.n_jobs) == 1:
        return _run_in_line(tasks)
    pool = _pool(os.getpid(), _thread_count(settings.n_jobs))
    return pool.map(partial(_as_worker, settings, 0), tasks)


def _run_in_line(tasks: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    for task in tasks:
        if _owner.get() in _abandoned:  # Ctrl-C reaches only the main thread
            raise KeyboardInterrupt
        yield task()


def _run_long(
    tasks: Sequence[Callable[[], Result]], settings: Settings, label: str
) -> Iterator[Result]:
    from joblib import Parallel, delayed

    owner = int.from_bytes(os.urandom(7))
    parallel = Parallel(settings.n_jobs, prefer="threads", return_as="generator", batch_size=1)
    try:
        with progress_bar(label, len(tasks)) as advance:
            for result in parallel(delayed(_as_worker)(settings, owner, t) for t in tasks):
                advance()
                yield result
    except BaseException:
        _abandoned.add(owner)
        raise
