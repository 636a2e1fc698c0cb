"""Seeded data for the benchmarks, and a timer."""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-2, 2, shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 0.8, shape),
    "heavy": lambda rng, shape: rng.standard_t(3, shape),
}


def smooth(rows, continuous=2, shape="normal", seed=7):
    """y from x1, x2, ... and a three-level factor g; d is y cut at its median."""
    rng = np.random.default_rng(seed)
    x, g = DRAWS[shape](rng, (rows, continuous)), rng.integers(0, 3, rows)
    mean = np.sin(1.5 * x[:, 0]) + np.cos(x[:, 1:]).sum(axis=1) / 2 + 0.3 * g
    data = pd.DataFrame(x, columns=[f"x{k + 1}" for k in range(continuous)])
    y = mean + rng.normal(0, 0.5, rows)
    return data.assign(g=pd.Categorical.from_codes(g, list("abc")), y=y, d=1.0 * (y > np.median(y)))


def index(rows, seed=7):
    """A single index in x1, x2 and x3, plus a three-level factor."""
    rng = np.random.default_rng(seed)
    data = smooth(rows, 3, seed=seed + 1)
    y = np.tanh(data.x1 + 0.5 * data.x2 - 0.5 * data.x3) + rng.normal(0, 0.4, rows)
    return data.assign(y=y, d=1.0 * (y > 0))


def survey(rows, seed=7):
    """Earnings by schooling, age and tenure in whole years, and three factors."""
    rng = np.random.default_rng(seed)
    school, age = rng.binomial(20, 0.62, rows), rng.integers(18, 66, rows)
    tenure = np.minimum(rng.geometric(0.12, rows) - 1, age - 17)
    sex, region, status = (rng.integers(0, levels, rows) for levels in (2, 4, 3))
    y = 0.08 * school + 0.06 * age - 0.0006 * age**2 + 0.1 * np.sqrt(tenure)
    y += -0.2 * sex + 0.04 * region + 0.1 * (status == 1) + rng.normal(0, 0.45, rows)
    factors = {"sex": sex, "region": region, "status": status}
    data = pd.DataFrame({"y": y, "school": school, "age": age, "tenure": tenure})
    return data.assign(**{name: pd.Categorical(codes) for name, codes in factors.items()})


def timed(call, budget=2.0):
    """The median wall time of up to five calls within the budget, and the last result."""
    times = []
    while len(times) < 5 and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def peak_gib():
    import resource  # Unix only

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (30 if sys.platform == "darwin" else 20)


def in_new_process(function, *arguments):
    """A call whose peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()
