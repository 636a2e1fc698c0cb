"""Default intervals cover. The long studies in `validation/` measure how closely.

Each design draws 200 seeded samples and makes the default call on each. A count of misses fails
if it is over 26, which a method that covers 93% gives once in 1,000 times, or 0, which one that
covers 97% gives twice in 1,000. Intervals a third too short miss 38 times on average.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.signal import lfilter

from npreg import crs, krr_impute, npindex, npplreg, npqreg, npreg, npscoef, npudens

DRAWS, ROWS = 200, 240
FEWEST_MISSES = 1
MOST_MISSES = int(stats.binom.isf(1e-3, DRAWS, 0.07))
AVERAGE_SLOPE = (np.sin(3) - np.sin(0)) / 3


def independent(rng):
    x, z = rng.uniform(0, 3, ROWS), rng.normal(size=ROWS)
    return pd.DataFrame({"x": x, "z": z, "e": rng.normal(0, 0.2 + 0.1 * x)})


def clustered(rng):
    school = np.arange(ROWS) // 6
    data = independent(rng).assign(school=school, w=rng.uniform(0.5, 2, ROWS))
    data["z"] += rng.normal(size=40)[school]
    return data.assign(e=data.e + rng.normal(0, 0.4, 40)[school])


def unnamed_schools(rng):
    school = np.arange(ROWS) // 4
    return independent(rng).assign(
        x=rng.uniform(0, 3, 60)[school], e=rng.normal(0, 0.4, 60)[school] + rng.normal(0, 0.2, ROWS)
    )


def series(rng):
    errors = lfilter([0.2], [1, -0.7], rng.normal(size=500))
    return pd.DataFrame({"x": np.linspace(0, 3, 500), "z": 0.0, "e": errors})


def at_point(fit, **point):
    return fit.get_prediction({name: [value] for name, value in point.items()}).conf_int()[0]


def curve(model, draw, rng, **options):
    fit = model("y ~ x", draw(rng).eval("y = sin(x) + e"), **options)
    return {
        "mean": (at_point(fit, x=1.5), np.sin(1.5)),
        "average slope": (fit.conf_int().loc["x"], AVERAGE_SLOPE),
    }


def trend(rng):
    """The average slope is left out: it rests on the two end spans, and nearly always covers."""
    return {"mean": curve(ll, series, rng)["mean"]}


def linear_part(model, formula, draw, rng, **options):
    fit = model(formula, draw(rng).eval("y = sin(x) + z / 2 + e"), **options)
    return {
        "mean": (at_point(fit, x=1.5, z=0), np.sin(1.5)),
        "coefficient": (fit.conf_int().loc["z"], 0.5),
    }


def index(rng):
    fit = npindex("y ~ x + z", independent(rng).eval("y = 2 * tanh(x + z / 2 - 1.5) + e"), nmulti=1)
    return {"coefficient": (fit.conf_int().loc["z"], 0.5)}


def density(rng):
    fit = npudens("~ x", {"x": rng.normal(size=ROWS)})
    return {"density": (at_point(fit, x=0.5), stats.norm.pdf(0.5))}


def median(rng):
    fit = npqreg("y ~ x", independent(rng).eval("y = sin(x) + e"))
    return {"median": (at_point(fit, x=1.5), np.sin(1.5))}


def imputed_mean(rng):
    data = independent(rng).eval("y = sin(x) + z / 2 + e")
    data["y"] = data.y.where(rng.random(ROWS) < 0.5 + data.x / 8)
    return {"mean": (krr_impute("y ~ x + z", data).conf_int().iloc[0], (1 - np.cos(3)) / 3)}


ll = partial(npreg, regtype="ll")
SURVEY = {"cluster": "school", "weights": "w"}
DESIGNS = {
    "lc": partial(curve, npreg, independent),
    "ll": partial(curve, ll, independent),
    "ll, clusters and weights": partial(curve, ll, clustered, **SURVEY),
    "ll, schools not named": partial(curve, ll, unnamed_schools),
    "ll, a series": trend,
    "crs": partial(curve, crs, independent),
    "npplreg, clusters and weights": partial(
        linear_part, npplreg, "y ~ z | x", clustered, **SURVEY
    ),
    "npscoef": partial(linear_part, npscoef, "y ~ z | x", independent),
    "npindex": index,
    "npudens": density,
    "npqreg": median,
    "krr_impute": imputed_mean,
}


@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_cover(design):
    draws = [DESIGNS[design](np.random.default_rng([7, draw])) for draw in range(DRAWS)]
    covered = [{k: low <= truth <= high for k, ((low, high), truth) in d.items()} for d in draws]
    misses = DRAWS - pd.DataFrame(covered).sum()
    assert misses.between(FEWEST_MISSES, MOST_MISSES).all(), misses.to_dict()
