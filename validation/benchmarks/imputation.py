"""Time and memory of `krr_impute` with four covariates, beside scikit-learn's dense solve.

    python -m validation.benchmarks.imputation [--rows 1000 100000 1000000]

Our times include reading the table, tuning, the weights and the variance table. scikit-learn
is given its penalty and only fits. Compiled code is loaded before any timing.
"""

import argparse
import timeit

import numpy as np
import pandas as pd
from scipy.special import expit

from npreg import krr_impute
from validation.benchmarks.problems import peak_gib

COVARIATES = ["x1", "x2", "x3", "x4"]
TARGET_SECONDS = {1_000: 0.1, 100_000: 3, 1_000_000: 30}
DENSE_ROWS = 5_000


def survey(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, (n, 4))
    full = 3 + x[:, 0] ** 2 * x[:, 1] ** 3 * x[:, 2] / 35 + x[:, 3] / 10 + rng.normal(0, 3**0.5, n)
    responds = rng.random(n) < expit(0.6 + (x - 2) @ [-1.1, 0.5, -0.25, -0.1])
    return pd.DataFrame(x, columns=COVARIATES).assign(full=full, y=np.where(responds, full, np.nan))


def best_time(call, rows):
    return min(timeit.repeat(call, number=1, repeat=5 if rows <= DENSE_ROWS else 1))


def time_ours(data):
    formula = f"y ~ {' + '.join(COVARIATES)}"
    return best_time(lambda: krr_impute(formula, data).variance_table(), len(data))


def time_dense(data):
    from sklearn.kernel_ridge import KernelRidge

    return best_time(lambda: KernelRidge(kernel="rbf").fit(data[COVARIATES], data.full), len(data))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=list(TARGET_SECONDS))
    time_ours(survey(200))
    print(f"{'rows':>9}  {'seconds':>8}  {'target':>6}  peak GiB of the process (target 2)")
    for n in sorted(parser.parse_args().rows):
        seconds = time_ours(survey(n))
        print(f"{n:>9,}  {seconds:8.3f}  {TARGET_SECONDS.get(n, ''):>6}  {peak_gib():.2f}")
    data = survey(DENSE_ROWS)
    ours = time_ours(data)
    print(f"\nAt {DENSE_ROWS:,} rows krr_impute takes {ours:.3f} s (target: 10 times faster).")
    for label, rows in ("all", data), ("the responding", data.dropna()):
        dense = time_dense(rows)
        print(f"KernelRidge on {label} {len(rows):,}: {dense:.3f} s, {dense / ours:.1f} times ours")


if __name__ == "__main__":
    main()
