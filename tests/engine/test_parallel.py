"""Fits agree across cores, threads, forks and a Dask cluster, and survive Ctrl-C."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from npreg import npreg
from npreg.engine import direct, machine, parallel
from tests.oracle import mixed_data


def searched(**options):
    fit = npreg("y ~ x + z + g", mixed_data(0, 1_500), regtype="ll", **options)
    return np.concatenate([fit.bandwidth.values, fit.params, fit.bse])


@pytest.fixture(scope="module")
def expected():
    return searched(n_jobs=1)


@pytest.mark.parametrize("n_jobs", [2, 3, -1])
def test_any_number_of_cores_gives_the_same_bits(expected, n_jobs):
    assert_array_equal(searched(n_jobs=n_jobs), expected)


def test_fits_from_several_threads_leave_blas_as_it_was(expected):
    before = threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: searched(), range(3)):
            # BLAS's thread count is one for the process, and it moves the last bits.
            np.testing.assert_allclose(result, expected, rtol=1e-10)
    assert threadpool_info() == before


class Blas:
    """Stands in for a library with four threads, whose limit is kept in `state`."""

    internal_api = "other"

    def __init__(self, state):
        self.state = state

    @property
    def num_threads(self):
        return getattr(self.state, "threads", 4)

    def set_num_threads(self, threads):
        self.state.threads = threads


@pytest.mark.parametrize("seconds", [0.01, 10], ids=["pool", "joblib"])
@pytest.mark.parametrize("state", [threading.local, SimpleNamespace], ids=["thread", "process"])
def test_blas_is_limited_in_every_thread_that_works(monkeypatch, state, seconds):
    blas = Blas(state())
    monkeypatch.setattr(parallel, "_blas_libraries", lambda: [blas])

    def limits():
        with parallel.working(n_jobs=2):
            inside = [blas.num_threads, *parallel.run([lambda: blas.num_threads] * 4, seconds)]
        return set(inside), blas.num_threads

    assert limits() == ({1}, 4)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limits).result() == ({1}, 4)


def test_overlapping_fits_restore_blas_whichever_ends_first():
    before, first, second = threadpool_info(), parallel.working(), parallel.working()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        other.submit(second.__exit__, None, None, None).result()
    assert threadpool_info() == before


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(machine, "_cpu_count", lambda process: 8)
    monkeypatch.setattr(machine, "THREAD_LIMIT", None)


def work_stays_on_this_thread(n_jobs=-1):
    with parallel.working(n_jobs=n_jobs):
        tasks = [threading.get_ident] * 4
        return {*parallel.run(tasks, 0.01), *parallel.run(tasks, 10)} == {threading.get_ident()}


@pytest.mark.usefixtures("eight_cores")
def test_only_the_default_heeds_the_environment(monkeypatch):
    assert not work_stays_on_this_thread()
    monkeypatch.setattr(machine, "THREAD_LIMIT", 1)
    assert work_stays_on_this_thread()
    assert not work_stays_on_this_thread(n_jobs=2)
    monkeypatch.setattr(machine, "THREAD_LIMIT", 4)
    assert [parallel._thread_count(n_jobs) for n_jobs in (-1, -2, -9, 6)] == [4, 3, 1, 6]


@pytest.mark.usefixtures("eight_cores")
def test_the_default_heeds_joblib():
    with joblib.parallel_config(n_jobs=1):
        assert work_stays_on_this_thread()
    with joblib.parallel_config(require="sharedmem"):
        assert parallel._thread_count(-1) == 8
    assert all(Parallel(2, "threading")(delayed(work_stays_on_this_thread)() for _ in range(2)))


def test_a_worker_process_takes_the_share_that_joblib_gives_it():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert Parallel(2)([delayed(parallel._thread_count)(-1)]) == [1]


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_uniform_band_runs_under_the_fits_n_jobs(monkeypatch, n_jobs):
    data, asked = mixed_data(0), set()
    prediction = npreg("y ~ x", data, bws=[0.3], n_jobs=n_jobs).get_prediction(data[:60])
    monkeypatch.setattr(parallel, "_thread_count", lambda n_jobs: asked.add(n_jobs) or 1)
    prediction.conf_int(uniform=True)
    assert asked == {n_jobs}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["sequential", "threading", "loky", "multiprocessing"])
def test_any_joblib_backend_runs_any_task(backend):
    large = np.zeros(300_000)  # joblib would send it as a read-only memory map
    tasks = [partial(lambda k, array: (k, array.flags.writeable), k, large) for k in range(20)]
    with joblib.parallel_config(backend), parallel.working(n_jobs=2):
        assert list(parallel.run(tasks, 10)) == [(k, True) for k in range(20)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_search_on_worker_processes_gives_the_same_bits(expected, monkeypatch):
    monkeypatch.setattr(parallel, "JOBLIB_SECONDS", 0.02)
    with joblib.parallel_config("multiprocessing"):
        assert_array_equal(searched(n_jobs=2), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
def test_fit_after_a_fork(expected):
    searched(n_jobs=2)  # the parent's threads exist, and the child inherits none
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(searched, kwds={"n_jobs": 2}).get(120), expected)


def test_ctrl_c_abandons_the_work_and_the_next_fit_is_right(expected, monkeypatch, request):
    rng, blocks, sweep = np.random.default_rng(0), [], direct._sweep_block
    data = {name: rng.normal(size=60_000) for name in "yabcde"}

    def interrupting(*arguments):
        blocks.append(threading.current_thread())
        if len(blocks) == 3:
            signal.raise_signal(signal.SIGINT)
        return sweep(*arguments)

    # A process started in the background inherits an order to ignore the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with monkeypatch.context() as patch:
        patch.setattr(direct, "_sweep_block", interrupting)
        with pytest.raises(KeyboardInterrupt):
            npreg("y ~ .", data, bws=[1.0] * 5, regtype="ll", n_jobs=2).criterion()
    assert len(blocks) < 15  # of about a hundred
    assert_array_equal(searched(), expected)


def test_progress_bar_is_shown_on_request_only(capsys):
    npreg("y ~ x", mixed_data(0))
    assert not capsys.readouterr().err
    npreg("y ~ x", mixed_data(0), progress=True)
    assert "Bandwidth search" in capsys.readouterr().err


def test_restarts_draws_and_row_blocks_run_on_a_dask_cluster(monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(parallel, "JOBLIB_SECONDS", 0.02)  # or this little work would stay here
    data, wide = mixed_data(1, 700), mixed_data(2, 4_000)
    bootstrap = {"cov_type": "bootstrap", "bootstrap": "pairs", "nboot": 20}
    jobs = [
        lambda: npreg("y ~ x + z + g", data, regtype="ll").bandwidth.values,
        lambda: npreg("y ~ x", data, bws=[0.2], **bootstrap).bse,
        lambda: npreg("y ~ x + z + w + I(x * w)", wide, bws=[1] * 4, regtype="ll").fittedvalues,
    ]
    expected = [job() for job in jobs]
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:

        def tasks_run():
            return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

        for job, local in zip(jobs, expected, strict=True):
            before = tasks_run()
            with joblib.parallel_config(backend="dask"):
                assert_array_equal(job(), local)
            assert tasks_run() > before
