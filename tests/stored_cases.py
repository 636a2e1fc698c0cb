"""A call for every estimator and guard of version 0.1.0, whose bandwidths it stored.

`tests/recorded/bandwidths_version_1.json` holds what commit b5a2c02 wrote for each, with its
first fitted values. To write it again, run this file with that commit's package on the path.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri

import npreg

RECORDED = Path(__file__).parent / "recorded" / "bandwidths_version_1.json"


def _tables():
    i = np.arange(1, 61)
    plain = pd.DataFrame({"x": i / 15, "z": np.cos(3 * i), "g": np.resize(["a", "b", "é"], 60)})
    plain["y"] = np.sin(2 * plain.x) + 0.3 * np.sin(i**2) + 0.5 * plain.z + (plain.g == "b")
    plain["o"] = pd.Categorical(i % 4, ordered=True)
    plain["p"] = pd.Categorical((plain.y > 0.5) * 1 + (plain.y > 1), ordered=True)
    plain["d"] = 1 * (plain.y > 0.5)
    normal = ndtri((np.arange(50) + 0.5) / 50)
    return {
        "plain": plain,
        "thrice": pd.concat([plain] * 3, ignore_index=True),
        "heaped": pd.DataFrame({"x": np.repeat([1, 2, 3, 4, 5], [4, 10, 16, 10, 4])}),
        "outlier": pd.DataFrame({"x": np.append(normal, 1000)}, [f"row {k}" for k in range(51)]),
        "zeros": plain.assign(y=plain.y.clip(0.5) - 0.5),
        "confounded": plain.assign(z=plain.z / 3 + np.sin(4 * plain.x), y=plain.y + 3 * plain.x),
        "smooth": plain.assign(y=0.01 * plain.z + 10 * np.sin(plain.x)),
    }


TABLES = _tables()

# The name, estimator, table, formula and options; then the guards that the file must open with.
CASES = [
    ("lc", "npreg", "plain", "y ~ x + g + o", {}, []),
    ("ll", "npreg", "plain", "y ~ x + z", {"regtype": "ll", "bwmethod": "cv.aic"}, []),
    ("lp", "npreg", "plain", "y ~ x", {"regtype": "lp", "degree": 2, "ckertype": "quartic"}, []),
    ("neighbours", "npreg", "plain", "y ~ z", {"bwtype": "adaptive_nn"}, []),
    ("undersmoothed", "npreg", "plain", "y ~ x", {"undersmooth": True}, ["undersmoothed"]),
    ("twins", "npreg", "thrice", "y ~ x", {}, ["twins"]),
    ("density", "npudens", "plain", "~ y + o", {}, []),
    ("bounded", "npudens", "plain", "~ x", {"bounds": {"x": (0, None)}}, []),
    ("full matrix", "npudens", "plain", "~ y + z", {"bwmatrix": "covariance"}, []),
    ("heaped", "npudens", "heaped", "~ x", {}, ["rule_of_thumb"]),
    ("heaped, unguarded", "npudens", "heaped", "~ x", {"bwmethod": "cv.ml"}, ["ties_unguarded"]),
    ("outlier", "npudens", "outlier", "~ x", {}, ["far_rows"]),
    ("far", "npudens", "outlier", "~ x", {"bwmethod": "cv.ml"}, ["far_rows_unguarded"]),
    ("spikes", "npudens", "plain", "~ y", {"bwtype": "generalized_nn"}, ["few_neighbours"]),
    ("distribution", "npudist", "plain", "~ y + o", {}, []),
    ("mass", "npudist", "zeros", "~ y", {}, ["ties_split"]),
    ("conditional", "npcdens", "plain", "p ~ x + o", {}, []),
    ("conditional twins", "npcdens", "thrice", "y ~ x", {}, ["twins"]),
    ("conditional distribution", "npcdist", "plain", "y ~ x + g", {}, []),
    ("quantile", "npqreg", "zeros", "y ~ x", {}, ["ties_split"]),
    ("mode", "npconmode", "plain", "g ~ y + x", {}, []),
    ("partially linear", "npplreg", "plain", "y ~ z + g | x", {"bwmethod": "cv.ls"}, []),
    ("shared", "npplreg", "confounded", "y ~ z | x", {}, ["shared_bandwidth"]),
    ("raised", "npplreg", "smooth", "y ~ z | x", {}, ["raised_to_gap", "shared_bandwidth"]),
    ("partially linear twins", "npplreg", "thrice", "y ~ z | x", {}, ["twins"]),
    ("smooth coefficients", "npscoef", "plain", "y ~ z | x + g", {}, []),
    ("index", "npindex", "plain", "y ~ x + z + o", {}, ["optimum_passed_over"]),
    ("binary index", "npindex", "plain", "d ~ x + z", {"method": "kleinspady", "nmulti": 2}, []),
    ("index twins", "npindex", "thrice", "y ~ x + z", {}, ["twins"]),
    ("spline", "crs", "plain", "y ~ x + z + g", {}, []),
    ("spline twins", "crs", "thrice", "y ~ x + z", {}, ["twins"]),
]


def fitted_numbers(fit):
    values = fit.predict_proba() if hasattr(fit, "predict_proba") else fit.fittedvalues
    return np.ravel(values)[:5].tolist()


if __name__ == "__main__":
    recorded = {}
    for name, estimator, table, formula, options, _ in CASES:
        fit = getattr(npreg, estimator)(formula, TABLES[table], **options)
        recorded[name] = {"text": fit.bandwidth.to_json(), "fitted": fitted_numbers(fit)}
        if name == "twins":
            recorded[name]["bse"] = fit.bse.tolist()
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")
