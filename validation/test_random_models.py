"""Seeded random models agree with np, or differ from it in one of the listed ways."""

import numpy as np
import pandas as pd
import pytest

import npreg
from npreg.rbridge import compare

DRAWS = {
    **{"npreg": 140, "npudens": 60, "npudist": 30, "npcdens": 40, "npcdist": 30},
    **{"npqreg": 10, "npconmode": 15, "npplreg": 15, "npscoef": 15, "npindex": 15},
}
KINDS = ("continuous", "continuous", "unordered", "ordered")
WORDS = np.array(["low", "mid", "high", "top", "extreme"])
NEW_ROWS = 8


def draw_variable(rng, kind, rows):
    """A column, and a bandwidth for it."""
    if kind == "continuous":
        shapes = rng.normal(size=rows), rng.uniform(size=rows), rng.gamma(3, size=rows)
        values = (rng.normal(0, 3) + shapes[rng.integers(3)]) * 10 ** rng.uniform(-2, 3)
        return values, values.std() * 10 ** rng.uniform(-0.3, 0.5)
    count = rng.integers(2, 6)
    codes = rng.integers(count, size=rows)
    codes[:count] = rng.permutation(count)
    gapped = np.cumsum(rng.integers(1, 4, count))
    labels = (WORDS[:count], gapped, gapped / 8, gapped[::-1])[rng.integers(4)]
    column = pd.Categorical.from_codes(codes, labels, ordered=kind == "ordered")
    return column, rng.uniform(0.02, 0.98) * (1 if kind == "ordered" else (count - 1) / count)


def draw_options(rng, estimator):
    kernel = str(rng.choice(["gaussian", "gaussian", "epanechnikov", "uniform", "epan2"]))
    options = {"ckertype": kernel}
    signed = estimator not in ("npqreg", "npconmode")  # these need a true distribution
    if signed and kernel in ("gaussian", "epanechnikov") and rng.random() < 0.3:
        options["ckerorder"] = int(rng.choice([4, 6, 8]))
    if estimator == "npindex":
        return options
    options["okertype"] = str(rng.choice(["liracine", "wangvanryzin"]))
    if estimator != "npudist":
        options["ukertype"] = str(rng.choice(["aitchisonaitken", "liracine"]))
    if estimator in ("npreg", "npplreg"):
        options["regtype"] = str(rng.choice(["lc", "ll"]))
    if estimator in ("npreg", "npudens", "npcdens"):
        other = "cv.aic" if estimator == "npreg" else "cv.ml"
        options["bwmethod"] = str(rng.choice(["cv.ls", other]))
        if kernel in ("gaussian", "epanechnikov") and rng.random() < 0.2:
            options["bwtype"] = str(rng.choice(["generalized_nn", "adaptive_nn"]))
    if estimator == "npqreg":
        options["tau"] = round(rng.uniform(0.1, 0.9), 2)
    return options


def draw_model(estimator, seed):
    """A formula, a table whose last rows are new ones, and the options."""
    rng = np.random.default_rng([seed, *estimator.encode()])
    rows, options = int(rng.integers(50, 130)), draw_options(rng, estimator)
    allowed = [k for k in KINDS if (estimator, k) != ("npudist", "unordered")]
    kinds = {f"x{j}": rng.choice(allowed) for j in range(rng.integers(1, 5))}
    if "bwtype" in options:
        kinds["x0"] = "continuous"
    right = " + ".join(kinds)
    responses = {"npcdens": KINDS, "npcdist": ("continuous", "continuous", "ordered")}
    responses |= {"npqreg": ("continuous",), "npconmode": ("unordered", "ordered")}
    if estimator in responses:
        kinds = {"y": rng.choice(responses[estimator]), **kinds}
    data, options["bws"] = pd.DataFrame(), []
    for name, kind in kinds.items():
        data[name], bandwidth = draw_variable(rng, kind, rows)
        counted = kind == "continuous" and "bwtype" in options
        options["bws"].append(int(rng.integers(15, 40)) if counted else bandwidth)
    if estimator in ("npudens", "npudist"):
        return f"~ {right}", data, options
    if estimator in responses:
        return f"y ~ {right}", data, options
    data["u"], data["v"] = rng.normal(size=(2, rows))
    data["g"] = draw_variable(rng, "unordered", rows)[0]
    data["y"] = np.sin(6 * data["x0"].rank(pct=True)) + data["u"] + rng.normal(2, 0.5, rows)
    if estimator == "npindex":
        options |= {"beta": [1, *rng.normal(size=2)], "bws": rng.uniform(1, 2)}
        if rng.random() < 0.5:
            options["method"], data["y"] = "kleinspady", data["y"] > data["y"].median()
        return "y ~ u + v + I(u * v)", data, options
    linear = "" if estimator == "npreg" else rng.choice(["u | ", "u + g | ", "u * v | "])
    return f"y ~ {linear}{right}", data, options


@pytest.mark.parametrize(
    ("estimator", "seed"), [(name, seed) for name, count in DRAWS.items() for seed in range(count)]
)
def test_random_model(estimator, seed, report):
    formula, data, options = draw_model(estimator, seed)
    fit = getattr(npreg, estimator)(formula, data[:-NEW_ROWS], **options)
    label = (estimator, f"{DRAWS[estimator]} models", "drawn")
    report.table("Random models", label, compare(fit, data[-NEW_ROWS:]))
