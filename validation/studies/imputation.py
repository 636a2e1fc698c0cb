"""Bias, variance and coverage of kernel ridge imputation.

    python -m validation.studies.imputation [--replications 1000] [--part NAME]

Exits with an error if the default method misses a limit. It calls the array functions under
`krr_impute`, so that both methods can share each sample's kernel factor and weights.
"""

import argparse
import sys
import zlib
from functools import partial

import numpy as np
from scipy.special import expit, stdtrit

from npreg.estimators.imputation.estimator import Settings, Survey, impute, prepare

SIZES = (200, 500, 1000)
DEFAULT, PUBLISHED = Settings(), Settings(published=True, penalty="gcv")
PI = np.pi
PARTS = ["survey", "estimators", "good", "weak"]
CELL = "{:+6.2f} {:+5.0f} {:6.1f}"

# The number of covariates, the regression function, and the error's standard deviation.
MODELS = {
    "L": (1, lambda x: 1 + 2 * x, lambda x: 1),
    "S": (1, lambda x: np.sin(2 * PI * x) + 4 * (x - 0.5) ** 2, lambda x: 1),
    "H": (1, lambda x: 2 * np.exp(-4 * x), lambda x: 1.5 - x),
    "W": (1, lambda x: np.sin(5 * PI * x), lambda x: 0.3),
    "A": (4, lambda a, b, c, d: 3 + 2.5 * a + 2.75 * b + 2.5 * c + 2.25 * d, lambda *x: 3**0.5),
    "B": (4, lambda a, b, c, d: 3 + a**2 * b**3 * c / 35 + 0.1 * d, lambda *x: 3**0.5),
    "C": (4, lambda a, b, c, d: 3 + a**2 * b**3 * c * d**2 / 180, lambda *x: 3**0.5),
    "D": (4, lambda a, b, c, d: (a - 2) * (3 * a + 2 * b - 10) + np.sin(PI * b), lambda *x: 1),
}


def hide(rng, y, log_odds):
    return np.where(rng.random(len(y)) < expit(log_odds), y, np.nan)


def independent(model, overlap, rng, n):
    """Each design returns the survey, the outcome in full, and domain codes or None."""
    d, mean, sd = MODELS[model]
    if d == 1:
        x = rng.random((n, 1))
        log_odds = 0.7 + 3 * (x[:, 0] - 0.5) if overlap == "good" else 1 + 8 * (x[:, 0] - 0.5)
    else:
        x = rng.uniform(1, 3, (n, 4))
        log_odds = 0.6 + (x - 2) @ [-1.1, 0.5, -0.25, -0.1] * (1 if overlap == "good" else 3)
    y = mean(*x.T) + sd(*x.T) * rng.normal(size=n)
    return Survey(x, np.zeros(d, int), hide(rng, y, log_odds), np.ones(n)), y, None


def mixed(rng, n, levels=4, weighted=False, clustered=False, binary=False, domains=False):
    """Two continuous covariates and a factor, with an interaction in both outcome and response."""
    x, z = rng.random((2, n))
    g, weights, error, clusters = rng.integers(levels, size=n), np.ones(n), rng.normal(size=n), None
    if clustered:  # ten units share z, half the error variance, and a propensity to respond
        clusters = np.arange(n) // 10
        z, error = z[clusters], (error + rng.normal(size=n)[clusters]) / 2**0.5
    if weighted:  # related to a covariate and to the error
        weights = np.exp(x + 0.2 * error + 0.4 * rng.normal(size=n))
    level = np.cos(2.0 * g)
    mean = np.sin(2 * PI * x) + 2 * z**2 + level * (1 + x)
    y = 1.0 * (mean + 1.7 * error > 2) if binary else mean + error
    log_odds = 0.7 + 2 * (x - 0.5) - (z - 0.5) + 0.8 * level * x
    if clustered:
        log_odds += 0.5 * rng.normal(size=n)[clusters]
    covariates, kinds = np.column_stack([x, z, g]), np.array([0, 0, levels])
    survey = Survey(covariates, kinds, hide(rng, y, log_odds), weights / weights.mean(), clusters)
    return survey, y, g if domains else None


def skewed(rng, n):
    """The covariate is lognormal, and the outcome and response depend on its logarithm."""
    z = rng.normal(size=n)
    y = z + rng.normal(size=n)
    x = np.exp(2 * z)[:, None]
    return Survey(x, np.zeros(1, int), hide(rng, y, 0.7 + 0.7 * z), np.ones(n)), y, None


SURVEY_DESIGNS = {
    "factor": (mixed, 500),
    "30 levels": (partial(mixed, levels=30), 500),
    "weights": (partial(mixed, weighted=True), 500),
    "clusters": (partial(mixed, clustered=True), 500),
    "domains": (partial(mixed, domains=True), 500),
    "binary": (partial(mixed, binary=True), 500),
    "all": (partial(mixed, weighted=True, clustered=True, domains=True), 1000),
    "skewed": (skewed, 500),
}


def means(survey, y, domains):
    """The weighted mean of y, overall and then in each domain."""
    overall = [np.average(y, weights=survey.weights)]
    if domains is None:
        return np.array(overall)
    return np.r_[
        overall, np.bincount(domains, survey.weights * y) / np.bincount(domains, survey.weights)
    ]


def replicate(design, n, rng, methods, every_estimator):
    """For each method and mean: the estimate, variance, full-response estimate and df."""
    survey, y, domains = design(rng, n)
    prepared, rows = prepare(survey, DEFAULT), []
    for settings in methods:
        result = impute(survey, settings, prepared)
        if not (result.balance.converged and result.fit.converged):
            raise RuntimeError(f"A solver did not converge; duality gap {result.balance.gap}.")
        values, cov = result.domain_means(domains)
        variances = np.diag(cov)
        if every_estimator:
            values, variances = np.transpose(list(result.estimators().values()))
        df = survey.degrees_of_freedom(domains)
        rows.append(np.broadcast_arrays(values, variances, means(survey, y, domains), df))
    return rows


def simulate(name, design, n, replications, methods, every_estimator=False):
    """Bias over SD, relative bias of the variance and coverage, by method and mean."""
    rng = np.random.default_rng(zlib.crc32(f"{name} {n}".encode()))
    truth = np.mean([means(*design(rng, 500_000)) for _ in range(16)], axis=0)
    draws = np.array(
        [replicate(design, n, rng, methods, every_estimator) for _ in range(replications)]
    )
    estimate, variance, full, df = np.moveaxis(draws, 2, 0)
    sd = estimate.std(axis=0, ddof=1)
    covered = np.abs(estimate - truth) <= stdtrit(df, 0.975) * np.sqrt(variance)
    # The full-response estimate is unbiased, and removes most of the noise from the bias.
    bias = (estimate - full).mean(axis=0)
    return np.stack([bias / sd, 100 * (variance.mean(0) / sd**2 - 1), 100 * covered.mean(0)], -1)


def within_limits(part, bias, relative_bias, coverage):
    if part == "good":
        return abs(bias) <= 0.2 and abs(relative_bias) <= 18 and 91.5 <= coverage <= 97.5
    if part == "weak":
        return -25 <= relative_bias <= 45 and coverage >= 86
    return 92 <= coverage <= 97


def compare_estimators(replications):
    """Every row of the variance table, where the regression is far from linear."""
    design = partial(independent, "D", "good")
    survey = design(np.random.default_rng(0), 500)[0]
    names = impute(survey, DEFAULT, prepare(survey, DEFAULT)).estimators()
    figures = simulate("estimators", design, 500, replications, [DEFAULT], every_estimator=True)
    print("\nestimators: model D, good overlap, 500 rows")
    for name, cell in zip(names, figures[0], strict=True):
        print(f"{name:<26}{CELL.format(*cell)}")
    return 0


def run(part, replications):
    """Print one table, and return the number of its rows that miss a limit."""
    if part == "estimators":
        return compare_estimators(replications)
    if part == "survey":
        cells, methods = [(name, *cell) for name, cell in SURVEY_DESIGNS.items()], [DEFAULT]
    else:
        cells = [(m, partial(independent, m, part), n) for m in MODELS for n in SIZES]
        methods = [DEFAULT, PUBLISHED]
    print(
        f"\n{part}: bias/SD, relative bias of the variance (%), coverage (%); default | published"
    )
    misses = 0
    for name, design, n in cells:
        figures = simulate(f"{part} {name}", design, n, replications, methods)
        for index, row in enumerate(figures.swapaxes(0, 1)):
            label = f"  domain {index}" if index else name
            text = " | ".join(CELL.format(*cell) for cell in row)
            passed = within_limits(part, *row[0])
            misses += not passed
            print(f"{label:<12}{n:>5}  {text}{'' if passed else '  MISSED'}", flush=True)
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--part", choices=PARTS, action="append")
    options = parser.parse_args()
    parts = options.part or PARTS
    if misses := sum(run(part, options.replications) for part in parts):
        sys.exit(f"{misses} rows miss their limits.")


if __name__ == "__main__":
    main()
