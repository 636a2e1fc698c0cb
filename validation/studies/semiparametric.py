"""Coverage of 95% intervals in the semiparametric models and the regression splines.

    python -m validation.studies.semiparametric [--replications 500] [--design NAME ...]

Every fit is the default call on 500 rows, search included. Exits with an error if an interval
for a coefficient or an average effect covers outside 92-98%.
"""

import argparse
import sys
import zlib

import numpy as np
import pandas as pd
from scipy.special import expit

from npreg import crs, npindex, npplreg, npscoef

ROWS, GROUPS = 500, 50
MANY = 1_000_000


def regressors(rng, n):
    """z and v are uniform; x depends on z; d and g are factors; rows come in groups."""
    z, v = rng.uniform(-1, 1, (2, n))
    columns = {"z": z, "v": v, "x": z + z**2 + rng.normal(size=n), "u": rng.normal(size=n)}
    columns |= {"d": rng.random(n) < expit(z), "g": rng.integers(0, 3, n)}
    return pd.DataFrame(columns | {"group": np.arange(n) % GROUPS, "w": rng.uniform(1, 3, n)})


def uneven(rng, t, mean):
    return mean + (0.4 + 0.3 * np.abs(t.u)) * rng.normal(size=len(t))


def grouped(rng, t, mean):
    """Each group has its own level and its own slope in x."""
    level, slope = rng.normal(size=(2, GROUPS))[:, t.group]
    return mean + 0.4 * level + 0.2 * slope * t.x + 0.5 * rng.normal(size=len(t))


def binary(rng, t, mean):
    return (rng.random(len(t)) < mean).astype(int)


def index(t):
    return t.x - 0.5 * t.u + 0.8 * t.d


def linear_part(t):
    return t.x + 0.5 * t.d + np.sin(3 * t.z)


def varying(t):
    return t.z**2 + (1 + np.sin(2 * t.z)) * t.x + 0.5 * t.z * t.u


def additive(t):
    return np.sin(3 * t.z) + np.exp(t.v) + 0.5 * t.d * (1 + t.z)


SURVEY = {"cluster": "group", "weights": "w"}
LINEAR = {"x": 1, "d[T.True]": 0.5}
VARYING = {"Intercept": 1 / 3, "x": 1, "u": 0}
INDEX = {"u": -0.5, "d[T.True]": 0.8}

# The estimator, formula, options, regression function, errors, coefficients, and effects to check.
DESIGNS = {
    "npplreg": (npplreg, "y ~ x + d | z", {}, linear_part, uneven, LINEAR, ""),
    "npplreg-wide": (
        npplreg, "y ~ x + d | z + v + C(g)", {},
        lambda t: linear_part(t) + t.z * t.v + 0.5 * t.g, uneven, LINEAR, "",
    ),
    "npplreg-survey": (npplreg, "y ~ x + d | z", SURVEY, linear_part, grouped, LINEAR, ""),
    "npscoef": (npscoef, "y ~ x + u | z", {}, varying, uneven, VARYING, ""),
    "npscoef-factor": (
        npscoef, "y ~ x + u | z + C(g)", {},
        lambda t: varying(t) + 0.3 * (t.g - 1) * t.x, uneven, VARYING, "",
    ),
    "npscoef-survey": (npscoef, "y ~ x + u | z", SURVEY, varying, grouped, VARYING, ""),
    "ichimura": (
        npindex, "y ~ x + u + d", {}, lambda t: index(t) + np.sin(index(t)), uneven, INDEX, "xd",
    ),
    "kleinspady": (
        npindex, "y ~ x + u + d", {"method": "kleinspady"},
        lambda t: expit(1.5 * index(t) - 1), binary, INDEX, "xd",
    ),
    "crs": (crs, "y ~ z + v + d", {}, additive, uneven, {}, "zvd"),
    "crs-tensor": (
        crs, "y ~ z + v + d", {}, lambda t: additive(t) + 2 * t.z * t.v, uneven, {}, "zvd",
    ),
    "crs-survey": (crs, "y ~ z + x + d", SURVEY, linear_part, grouped, {}, "zxd"),
}  # fmt: skip


def true_effects(mean, names):
    table, effects = regressors(np.random.default_rng(0), MANY), {}
    for name in names:
        low, high = (False, True) if name == "d" else (table[name] - 1e-4, table[name] + 1e-4)
        change = mean(table.assign(**{name: high})) - mean(table.assign(**{name: low}))
        effects["d[T.True]" if name == "d" else name] = change.mean() / (1 if name == "d" else 2e-4)
    return effects


def study(name, replications):
    """For each quantity: coverage, bias over the true sd, and mean standard error over it."""
    estimator, formula, options, mean, errors, coefficients, effects = DESIGNS[name]
    effects, records = true_effects(mean, effects), []
    point = regressors(np.random.default_rng(0), 1).assign(z=0.3, v=0.3, x=0.5, u=0.5, d=True, g=1)
    for replication in range(replications):
        rng = np.random.default_rng([zlib.crc32(name.encode()), replication])
        table = regressors(rng, ROWS)
        fit = estimator(
            formula, table.assign(y=errors(rng, table, mean(table))), n_jobs=1, **options
        )
        averages = fit.margins(dydx=True) if effects else None
        for kind, results, truths in (
            ("coefficient", fit, coefficients),
            ("effect", averages, effects),
        ):
            for term, truth in truths.items():
                low, high = results.conf_int().loc[term]
                error = results.params[term] - truth
                records.append((f"{kind} {term}", low <= truth <= high, error, results.bse[term]))
        row, truth = fit.get_prediction(point).summary_frame().iloc[0], mean(point).iloc[0]
        covered = row.mean_ci_lower <= truth <= row.mean_ci_upper
        records.append(("mean at a point", covered, row.mean_bc - truth, row.mean_bc_se))
    frame = pd.DataFrame(records, columns=["quantity", "covered", "error", "se"])
    groups = frame.groupby("quantity", sort=False)
    means, sd = groups.mean(), groups.error.std()
    columns = {"coverage": 100 * means.covered, "bias/sd": means.error / sd, "se/sd": means.se / sd}
    return pd.DataFrame(columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=500)
    parser.add_argument("--design", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    arguments, missed = parser.parse_args(), []
    for name in arguments.design:
        table = study(name, arguments.replications)
        print(table.rename_axis(name).round(2).to_string(), end="\n\n", flush=True)
        coverage = table.coverage.drop("mean at a point")
        missed += [f"{name}: {quantity}" for quantity in coverage.index[~coverage.between(92, 98)]]
    sys.exit(f"Outside 92-98%: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
