"""Coverage of the density family's default 95% intervals, with cross-validated bandwidths.

python -m validation.studies.densities [--samples 300] [--rows 500] [NAME ...]
"""

import argparse
import sys
import zlib

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

from npreg import npcdens, npcdist, npconmode, npqreg, npudens, npudist

LINE = np.linspace(-1.5, 1.5, 9)
PLANE = pd.MultiIndex.from_product([np.linspace(-1.2, 1.2, 5)] * 2, names=["x", "e"]).to_frame()
TAUS = [0.1, 0.5, 0.9]


def centre(x, g):
    return np.sin(x) + 0.5 * g


def scale(x):
    return 0.5 * np.exp(0.2 * x)


def draw(rng, n, clustered=False):
    """x and e are standard normal; in clusters of five they share half their variance."""
    x, e = rng.normal(size=(2, n))
    if clustered:
        x, e = (np.array([x, e]) + rng.normal(size=(2, n // 5)).repeat(5, axis=1)) / np.sqrt(2)
    g, side = rng.random(n) < 0.4, rng.random(n) < 0.35
    return pd.DataFrame(
        {
            "x": x,
            "g": g,
            "c": np.arange(n) // 5,
            "y": centre(x, 0) + scale(x) * e,
            "yg": centre(x, g) + scale(x) * e,
            "humps": np.where(side, 0.4 * x - 1, 0.7 * x + 0.8),
            "shifted": x + g,
            "half": np.abs(x),
            "event": rng.random(n) < expit(2 * centre(x, g)),
        }
    )


def outcomes(g=0):
    """Points up to 1.2 standard deviations from the centre, in x and in y given x."""
    x, e = PLANE["x"], PLANE["e"]
    y = centre(x, g) + scale(x) * e
    return pd.DataFrame({"x": x, "y": y, "yg": y, "e": e, "g": bool(g)}).reset_index(drop=True)


AT, BOTH = outcomes(), pd.concat([outcomes(0), outcomes(1)], ignore_index=True)
CELLS = pd.DataFrame({"x": np.tile(LINE, 2), "g": np.repeat([False, True], len(LINE))})


def normal(rng, n):
    return npudens("~ x", draw(rng, n)).get_prediction({"x": LINE}), norm.pdf(LINE)


def two_humps(rng, n):
    truth = 0.35 * norm.pdf(LINE, -1, 0.4) + 0.65 * norm.pdf(LINE, 0.8, 0.7)
    return npudens("~ humps", draw(rng, n)).get_prediction({"humps": LINE}), truth


def with_factor(rng, n):
    fit, at = npudens("~ shifted + g", draw(rng, n)), CELLS.assign(shifted=CELLS["x"] + CELLS["g"])
    return fit.get_prediction(at), norm.pdf(at["x"]) * np.where(at["g"], 0.4, 0.6)


def bounded(rng, n):
    fit, at = npudens("~ half", draw(rng, n), bounds={"half": (0, None)}), np.linspace(0, 2, 9)
    return fit.get_prediction({"half": at}), 2 * norm.pdf(at)


def full_matrix(rng, n):
    fit = npudens("~ x + y", draw(rng, n), bwmatrix="covariance")
    return fit.get_prediction(AT), norm.pdf(AT["x"]) * norm.pdf(AT["e"]) / scale(AT["x"])


def weighted(rng, n):
    """Rows with a positive x are sampled at a third of the rate."""
    data = draw(rng, 3 * n // 2).assign(w=lambda table: np.where(table["x"] > 0, 3, 1))
    data = data[rng.random(len(data)) * data["w"] < 1]
    return npudens("~ x", data, weights="w").get_prediction({"x": LINE}), norm.pdf(LINE)


def clustered(rng, n):
    fit = npudens("~ x", draw(rng, n, clustered=True), cluster="c")
    return fit.get_prediction({"x": LINE}), norm.pdf(LINE)


def distribution(rng, n):
    return npudist("~ x", draw(rng, n)).get_prediction({"x": LINE}), norm.cdf(LINE)


def conditional_density(rng, n):
    fit = npcdens("yg ~ x + g", draw(rng, n))
    return fit.get_prediction(BOTH), norm.pdf(BOTH["e"]) / scale(BOTH["x"])


def conditional_clustered(rng, n):
    fit = npcdens("y ~ x", draw(rng, n, clustered=True), cluster="c")
    return fit.get_prediction(AT), norm.pdf(AT["e"]) / scale(AT["x"])


def conditional_distribution(rng, n):
    return npcdist("yg ~ x + g", draw(rng, n)).get_prediction(BOTH), norm.cdf(BOTH["e"])


def distribution_slope(rng, n):
    x, e = AT["x"], AT["e"]
    truth = -norm.pdf(e) * (np.cos(x) / scale(x) + 0.2 * e)
    return npcdist("y ~ x", draw(rng, n)).get_gradients(AT), truth


def quantiles(rng, n):
    truth = centre(LINE, 0) + np.outer(norm.ppf(TAUS), scale(LINE))
    return npqreg("y ~ x", draw(rng, n), tau=TAUS).get_prediction({"x": LINE}), truth.ravel()


def quantile_slopes(rng, n):
    truth = np.cos(LINE) + 0.2 * np.outer(norm.ppf(TAUS), scale(LINE))
    return npqreg("y ~ x", draw(rng, n), tau=TAUS).get_gradients({"x": LINE}), truth.ravel()


def class_probability(rng, n):
    fit = npconmode("event ~ x + g", draw(rng, n))
    return fit.get_prediction(CELLS)[True], expit(2 * centre(CELLS["x"], CELLS["g"]))


DESIGNS = [
    normal, two_humps, with_factor, bounded, full_matrix, weighted, clustered, distribution,
    conditional_density, conditional_clustered, conditional_distribution, distribution_slope,
    quantiles, quantile_slopes, class_probability,
]  # fmt: skip


def study(design, samples, rows):
    """Coverage on average and at the worst point, and the error reported over the true one."""
    seed = zlib.crc32(design.__name__.encode())
    results = [design(np.random.default_rng([seed, k]), rows) for k in range(samples)]
    frames, truth = [found.summary_frame() for found, _ in results], np.asarray(results[0][1])
    mean, se, low, high = (
        np.array([frame[column] for frame in frames])
        for column in ("mean", "mean_se", "mean_ci_lower", "mean_ci_upper")
    )
    covered = 100 * ((low <= truth) & (truth <= high)).mean(axis=0)
    return {
        "coverage": covered.mean(),
        "worst point": covered.min(),
        "uncorrected": 100 * (np.abs(mean - truth) <= 1.96 * se).mean(),
        "se / sd": np.mean(se.mean(axis=0) / mean.std(axis=0, ddof=1)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--rows", type=int, default=500)
    asked = parser.parse_args()
    chosen = [design for design in DESIGNS if not asked.names or design.__name__ in asked.names]
    table = {design.__name__: study(design, asked.samples, asked.rows) for design in chosen}
    results = pd.DataFrame(table).T
    print(results.round(2))
    if missed := results.index[~results["coverage"].between(92, 98)].tolist():
        sys.exit(f"Coverage is outside 92-98% in {missed}.")


if __name__ == "__main__":
    main()
