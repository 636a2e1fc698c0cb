"""Fits agree across cores, threads, forks and a Dask cluster, and survive Ctrl-C."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from npreg import npreg
from npreg.engine import direct, parallel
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
