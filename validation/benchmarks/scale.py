"""Time and peak memory of the default call on many rows, each in a process of its own.

python -m validation.benchmarks.scale [--only TEXT]
"""

import argparse
from functools import partial

import npreg
from validation.benchmarks.problems import in_new_process, index, peak_gib, smooth, survey, timed

LINEAR = {"regtype": "ll"}
SURVEY = "y ~ school + age + tenure + sex + region + status"
CASES = [
    ("two variables and a factor, ll", "npreg", "y ~ x1 + x2 + g", smooth, 100_000, LINEAR),
    ("two variables and a factor, ll", "npreg", "y ~ x1 + x2 + g", smooth, 1_000_000, LINEAR),
    ("survey: three integers, three factors", "npreg", SURVEY, survey, 1_000_000, {}),
    ("heavy tails", "npreg", "y ~ x1 + x2 + g", partial(smooth, shape="heavy"), 100_000, {}),
    (
        "three skewed variables",
        "npreg",
        "y ~ x1 + x2 + x3",
        partial(smooth, continuous=3, shape="skewed"),
        100_000,
        {},
    ),
    (
        "one variable, Epanechnikov",
        "npreg",
        "y ~ x1",
        smooth,
        100_000,
        {"ckertype": "epanechnikov"},
    ),
    ("npudens, two variables", "npudens", "~ x1 + y", smooth, 100_000, {}),
    ("npudist, two variables", "npudist", "~ x1 + y", smooth, 100_000, {}),
    ("npcdens", "npcdens", "y ~ x1", smooth, 100_000, {}),
    ("npcdens, cv.ls", "npcdens", "y ~ x1", smooth, 100_000, {"bwmethod": "cv.ls"}),
    ("npcdist", "npcdist", "y ~ x1", smooth, 100_000, {}),
    ("npqreg", "npqreg", "y ~ x1", smooth, 100_000, {}),
    ("npconmode", "npconmode", "g ~ x1 + y", smooth, 100_000, {}),
    ("npplreg", "npplreg", "y ~ x2 + g | x1", smooth, 100_000, {}),
    ("npscoef", "npscoef", "y ~ x2 | x1 + g", smooth, 100_000, {}),
    ("npindex", "npindex", "y ~ x1 + x2 + x3", index, 100_000, {}),
    ("crs", "crs", "y ~ x1 + x2 + g", smooth, 100_000, {}),
]


def measure(estimator, formula, draw, rows, options):
    npreg.npreg("y ~ x1 + g", smooth(3_000), regtype="ll").summary()  # load the compiled code
    call = partial(getattr(npreg, estimator), formula, draw(rows), **options)
    search, fit = timed(call, budget=1e-9)
    search_memory = peak_gib()
    return search, search_memory, timed(fit.summary, budget=1e-9)[0], peak_gib()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    only = parser.parse_args().only
    print("| Model | Rows | Search (s) | Peak (GiB) | Summary (s) | Peak (GiB) |")
    for name, *case in (case for case in CASES if only in case[0]):
        figures = " | ".join(f"{figure:.2f}" for figure in in_new_process(measure, *case))
        print(f"| {name} | {case[3]:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
