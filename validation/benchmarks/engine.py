"""The engine's time per pair and its gain from all cores, a density beside KDEpy, and start-up.

python -m pip install KDEpy && python -m validation.benchmarks.engine
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from npreg import npreg, npudens
from validation.benchmarks.problems import smooth, timed

FIRST_FIT = (
    "from statsmodels.datasets import engel; from npreg import npreg; "
    "print(npreg('foodexp ~ income', engel.load().data, regtype='ll').summary())"
)


def pairs_and_cores():
    npreg("y ~ x1 + g", smooth(3_000), regtype="ll")  # load the compiled code
    print("| Criterion | Rows | One core (s) | ns per pair | Gain from all cores |")
    for variables, rows, bandwidth in (4, 10_000, 2.0), (2, 1_000_000, 0.1):
        data = smooth(rows, variables)
        formula = "y ~ " + " + ".join(data.columns[:variables])
        for regtype in ("lc", "ll"):
            fit = partial(npreg, formula, data, regtype=regtype, bws=[bandwidth] * variables)
            one, every = (timed(fit(n_jobs=n_jobs).criterion)[0] for n_jobs in (1, -1))
            figures = f"{one:.3f} | {1e9 * one / rows**2:.2g} | {one / every:.2f}"
            print(f"| {regtype}, {variables} variables | {rows:,} | {figures} |", flush=True)


def beside_kdepy(rows=1_000_000, bandwidth=0.05):
    from KDEpy import FFTKDE

    x = np.random.default_rng(0).normal(size=rows)
    grid = np.linspace(x.min() - 0.1, x.max() + 0.1, 1_000)
    exact = np.array([np.exp(-(((x - at) / bandwidth) ** 2) / 2).mean() for at in grid[::10]])
    exact /= bandwidth * np.sqrt(2 * np.pi)
    calls = {
        "npreg": lambda: npudens("~ x", {"x": x}, bws=[bandwidth]).predict({"x": grid}).to_numpy(),
        "KDEpy": lambda: FFTKDE(bw=bandwidth).fit(x).evaluate(grid),
    }
    print("\n| A million rows at 1,000 points | Milliseconds | Largest error over the peak |")
    for name, call in calls.items():
        seconds, density = timed(call)
        error = np.abs(density[::10] - exact).max() / exact.max()
        print(f"| {name} | {1e3 * seconds:.1f} | {error:.0e} |")


def start_up():
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def seconds(code, budget):
            command = [sys.executable, "-c", code]
            run = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
            return timed(run, budget)[0]

        print(f"\nFirst run, with compilation: {seconds(FIRST_FIT, 1e-9):.1f} s")
        print(f"Later runs: {seconds(FIRST_FIT, 5):.2f} s")
        print(f"Import alone: {seconds('import npreg', 3):.2f} s")


if __name__ == "__main__":
    pairs_and_cores()
    beside_kdepy()
    start_up()
