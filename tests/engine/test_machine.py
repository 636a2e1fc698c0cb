"""Memory and cores are those that this process may use, not all that the machine has."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from npreg.engine import machine

GIB = 2**30
FREE = 1000 * GIB
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's limits")


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """A large machine with no limits, and a way to write its /proc and cgroup files."""
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=FREE))
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("HERE", str(tmp_path)))

    return write


def test_without_limits_it_is_the_machines():
    assert machine.free_memory() == FREE


def test_a_limit_on_a_job_binds_its_steps_and_cached_files_are_free(write):
    write(
        {
            "cgroup": "0::/job/step",
            "mountinfo": "1 0 0:1 / HERE/v2 rw shared:4 - cgroup2 cgroup2 rw",
            "v2/job/step/memory.max": "max",
            "v2/job/memory.max": 8 * GIB,
            "v2/job/memory.current": 7 * GIB,
            "v2/job/memory.stat": f"anon {4 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        }
    )
    assert machine.free_memory() == 4 * GIB
    write({"v2/job/memory.high": 3 * GIB})
    assert machine.free_memory() == 0


@pytest.mark.parametrize(
    ("group", "root", "folder"),
    [("/slurm/job", "/", "v1/slurm/job"), ("/docker/a", "/docker/a", "v1"), ("/", "/a", "v1")],
)
def test_version_1_on_a_host_and_in_a_container(write, group, root, folder):
    write(
        {
            "cgroup": f"5:cpu:/other\n4:hugetlb,memory:{group}\n0::/",
            "mountinfo": f"1 0 0:1 {root} HERE/v1 rw - cgroup cgroup rw,hugetlb,memory",
            "v1/memory.limit_in_bytes": 2**63 - 4096,  # no limit
        }
    )
    assert machine.free_memory() == FREE
    write(
        {
            f"{folder}/memory.limit_in_bytes": 4 * GIB,
            f"{folder}/memory.usage_in_bytes": 3 * GIB,
            f"{folder}/memory.stat": f"total_inactive_file {GIB}",
        }
    )
    assert machine.free_memory() == 2 * GIB


def test_files_of_an_unknown_form_are_no_limit(write):
    write({"cgroup": "something else", "mountinfo": "?"})
    assert machine.free_memory() == FREE


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_MEM_PER_NODE": "65536"}, {"SLURM_MEM_PER_CPU": "16384", "SLURM_CPUS_ON_NODE": "4"}],
)
def test_slurm_without_cgroups(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert 32 * GIB < machine.free_memory() < 64 * GIB


@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit(limit, usage):
    process, kind = psutil.Process(), getattr(psutil, limit)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), usage) + 2 * GIB, before[1]))
    try:
        assert machine.free_memory() == pytest.approx(2 * GIB, rel=0.2)
    finally:
        process.rlimit(kind, before)


@pytest.mark.parametrize(
    ("openmp", "numba", "limit"),
    [("", "", None), ("3", "", 3), ("", "2", 2), ("4,2", "6", 4), ("0", "many", None)],
)
def test_limit_on_threads(monkeypatch, openmp, numba, limit):
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    assert machine._thread_limit() == limit
