"""The share of the machine that this process may use: its memory and its cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")

# For each version of cgroups: the files of limits, the file of usage, and the entries of
# memory.stat that count cached files. Past memory.high a process is not killed, but it stalls.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_memory() -> int:
    """The bytes that this process can still take, under the tightest of its limits.

    Those are the machine's free memory, the cgroups of a container or a batch job, SLURM's
    allocation, and `ulimit`. A limit that cannot be read is taken not to exist.
    """
    free = [psutil.virtual_memory().available]
    for limits in (_free_in_cgroups, _free_in_slurm_job, _free_under_ulimit):
        with suppress(OSError, ValueError, psutil.Error):
            for room in limits():
                free.append(room)
    return max(min(free), 0)


def _free_in_cgroups() -> Iterator[int]:
    for version, folder in _memory_cgroups():
        limit_files, usage_file, cached_entries = _CGROUP_FILES[version]
        for name in limit_files:
            if (limit := _read(folder / name)).isdigit():  # no limit is "max", or no file
                statistics = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                # The kernel drops cached files before it refuses memory.
                cached = sum(int(statistics.get(entry, 0)) for entry in cached_entries)
                used = int(_read(folder / usage_file) or 0) - cached
                yield int(limit) - max(used, 0)


def _memory_cgroups() -> Iterator[tuple[str, Path]]:
    """The version and folder of this process's cgroup, and of each visible one that holds it.

    The formats are those of cgroups(7) and proc_pid_mountinfo(5).
    """
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        version = filesystem.partition(" ")[0]
        if version in groups:
            root, mount_point = mount.split()[3:5]
            # A container sees only its own part of the tree, which may have another name there.
            visible = groups[version].is_relative_to(root)
            group = groups[version].relative_to(root) if visible else PurePosixPath()
            for each in (group, *group.parents):
                yield version, Path(mount_point, each)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _free_in_slurm_job() -> Iterator[int]:
    """A cluster without cgroups watches a job's resident memory, and ends it past `--mem`."""
    cores = _count_in("SLURM_CPUS_ON_NODE")
    megabytes = _count_in("SLURM_MEM_PER_NODE") or _count_in("SLURM_MEM_PER_CPU") * cores
    if megabytes:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss


def _free_under_ulimit() -> Iterator[int]:
    if sys.platform == "linux":  # Windows has no such limits, and macOS does not enforce them
        import resource

        used = psutil.Process().memory_info()
        for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                yield limit - taken


def _count_in(variable: str) -> int:
    """The number in an environment variable, or 0. Of OpenMP's list "4,2" it is the first."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _thread_limit() -> int | None:
    counts = [_count_in("OMP_NUM_THREADS"), _count_in("NUMBA_NUM_THREADS")]
    return min(filter(None, counts), default=None)


THREAD_LIMIT = _thread_limit()
"""The environment's limit on threads, if any. It is read once, as OpenMP reads it, because Dask
sets OMP_NUM_THREADS=1 in the calling process when it starts local workers."""


def usable_cores() -> int:
    """The cores that affinity, a container's quota and the environment leave to this process."""
    cores = _cpu_count(os.getpid())
    return min(cores, THREAD_LIMIT or cores)


# Keyed by process, since a forked child may be pinned to other cores.
@cache
def _cpu_count(process: int) -> int:
    from joblib import cpu_count

    return cpu_count()
