"""Each default search beside np 0.60-20 and statsmodels, in one run.

    validation/run --python -m validation.benchmarks.peers [--only TEXT] [--full]

np would take hours on the larger problems, so it is timed on the rows that the table gives
and extrapolated as n². With --full it is timed on up to 10,000 rows.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import npreg
from npreg.rbridge import load_dataset, r_value
from validation.benchmarks.problems import index, smooth, timed

WAGES = "female + married + educ + exper + tenure"
SIX = " + ".join(f"x{k}" for k in range(1, 7))
STATSMODELS_ROWS = 500


@dataclass(frozen=True)
class Case:
    name: str
    estimator: str
    formula: str
    data: Callable
    rows: int
    options: dict = field(default_factory=dict)
    np_rows: int = 2_000


def from_r(name):
    return lambda rows: load_dataset(name)


def four_searches(name, right, response, data, rows, **more):
    return [
        Case(f"{name}, lc", "npreg", f"{response} ~ {right}", data, rows, **more),
        Case(
            f"{name}, ll", "npreg", f"{response} ~ {right}", data, rows, {"regtype": "ll"}, **more
        ),
        Case(f"{name}, cv.ml", "npudens", f"~ {right}", data, rows, **more),
        Case(f"{name}, cv.ls", "npudens", f"~ {right}", data, rows, {"bwmethod": "cv.ls"}, **more),
    ]


def with_factor(rows):
    return four_searches(
        "two variables and a factor", "x1 + x2 + g", "y", smooth, rows, np_rows=5_000
    )


CASES = [
    *four_searches("wage1", WAGES, "lwage", from_r("wage1"), 526)[:3],
    *with_factor(1_000),
    *with_factor(2_000),
    *with_factor(5_000),
    *with_factor(10_000)[:2],
    Case(
        "one variable and a factor, lc",
        "npreg",
        "y ~ x1 + g",
        partial(smooth, continuous=1),
        10_000,
        np_rows=10_000,
    ),
    Case(
        "six variables, lc",
        "npreg",
        f"y ~ {SIX}",
        partial(smooth, continuous=6),
        20_000,
        np_rows=1_000,
    ),
    Case("Epanechnikov kernel", "npreg", "y ~ x1 + g", smooth, 1_000, {"ckertype": "epanechnikov"}),
    Case("nearest neighbours", "npreg", "y ~ x1 + g", smooth, 1_000, {"bwtype": "generalized_nn"}),
    Case("npudist", "npudist", "~ x1 + x2", smooth, 2_000),
    Case("npcdens", "npcdens", "y ~ x1 + g", smooth, 1_000),
    Case("npcdens, cv.ls", "npcdens", "y ~ x1", smooth, 1_000, {"bwmethod": "cv.ls"}, np_rows=200),
    Case("npcdist, Italy", "npcdist", "gdp ~ year", from_r("Italy"), 1_008),
    Case("npplreg", "npplreg", "y ~ x2 | x1", smooth, 2_000),
    Case("npscoef", "npscoef", "y ~ x2 | x1", smooth, 2_000),
    Case("npindex", "npindex", "y ~ x1 + x2 + x3", index, 2_000, np_rows=1_000),
    Case(
        "npindex, Klein-Spady",
        "npindex",
        "d ~ x1 + x2 + x3",
        index,
        2_000,
        {"method": "kleinspady"},
        np_rows=500,
    ),
]


def time_np(case, rows, seen):
    """np's seconds and criterion; each search is run once, however many rows reuse it."""
    options = "".join(f', {name} = "{value}"' for name, value in case.options.items())
    call = f"{case.estimator}bw({case.formula}, data = table{options})"
    if (key := (call, case.data, rows)) not in seen:
        code = f"time <- system.time(capture.output(bw <- {call}))[[3]]; c(time, bw$fval[1], NA)"
        seen[key] = r_value(f"set.seed(1); {code}", table=case.data(rows))[:2]
    return seen[key]


def time_statsmodels(method):
    from statsmodels.nonparametric.api import KDEMultivariate, KernelReg

    data = smooth(STATSMODELS_ROWS)
    x = data[["x1", "x2"]].assign(g=data.g.cat.codes).to_numpy()
    if method in ("lc", "ll"):
        theirs = partial(KernelReg, data.y.to_numpy(), x, "ccu", reg_type=method)
        ours = partial(npreg.npreg, "y ~ x1 + x2 + g", data, regtype=method)
    else:
        theirs = partial(KDEMultivariate, x, "ccu", bw=method.replace(".", "_"))
        ours = partial(npreg.npudens, "~ x1 + x2 + g", data, bwmethod=method)
    with warnings.catch_warnings(action="ignore"):
        return timed(ours)[0], timed(theirs)[0]


def time_significance():
    wages = load_dataset("wage1")
    fit = npreg.npreg(f"lwage ~ {WAGES}", wages, regtype="ll", bwmethod="cv.aic")
    code = (
        f'bw <- npregbw(lwage ~ {WAGES}, data = table, regtype = "ll", bws = bws, '
        "bandwidth.compute = FALSE); system.time(capture.output(npsigtest(bw)))[[3]]"
    )
    ours = timed(lambda: npreg.npsigtest(npreg.npreg(f"lwage ~ {WAGES}", wages, bws=fit.bandwidth)))
    return ours[0], r_value(code, table=wages, bws=fit.bandwidth.values.to_numpy())[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--full", action="store_true")
    arguments, seen = parser.parse_args(), {}
    npreg.npreg("y ~ x1 + g", smooth(3_000), regtype="ll")  # load the compiled code
    print("| Search | Rows | npreg (s) | np (s) | Times faster | np timed on | Criteria |")
    for case in (case for case in CASES if arguments.only in case.name):
        call = partial(
            getattr(npreg, case.estimator), case.formula, case.data(case.rows), **case.options
        )
        ours, fit = timed(call)
        rows = min(case.rows, 10_000 if arguments.full else case.np_rows)
        theirs, criterion = time_np(case, rows, seen)
        theirs *= (case.rows / rows) ** 2
        criteria = f"{fit.criterion():.7g}, {criterion:.7g}" if rows == case.rows else ""
        times = f"{ours:.3f} | {theirs:,.1f} | {theirs / ours:,.0f}"
        print(f"| {case.name} | {case.rows:,} | {times} | {rows:,} | {criteria} |", flush=True)
    if arguments.only in "npsigtest":
        ours, theirs = time_significance()
        print(
            f"| npsigtest, wage1 | 526 | {ours:.3f} | {theirs:.1f} | {theirs / ours:.0f} | 526 | |"
        )
    if arguments.only in "statsmodels":
        print(f"\n| {STATSMODELS_ROWS} rows | npreg (s) | statsmodels (s) | Times faster |")
        for method in ("lc", "ll", "cv.ml", "cv.ls"):
            ours, theirs = time_statsmodels(method)
            print(f"| {method} | {ours:.3f} | {theirs:.1f} | {theirs / ours:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
