"""Both tests reject a true null as often as they claim, and a broken bootstrap does not.

Of N samples, an exact test at level a rejects Binomial(N, a). The bounds are that distribution's
0.1% and 99.9% quantiles. For N = 400 they are 8 and 35 at the 5% level (2% and 8.75%), and 74 and
127 at the 25% level, which is the one that notices a test that rejects too seldom. Smaller errors
of size, and cross-validated bandwidths, are left to validation/studies/inference.py.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import binom

from npreg import npcmstest, npreg, npsigtest
from npreg.estimators.significance import statistic as significance_module
from npreg.estimators.specification.statistic import Linearised
from npreg.sampling import resampling

SAMPLES, ROWS, CLUSTERS = 400, 160, 40
LEVELS, TAIL = (0.05, 0.25), 0.001
DRAWS = 39  # p-values are then multiples of 1/40, so that both levels can be met exactly
OPTIONS = {"plain": {}, "weights": {"weights": "w"}, "clusters": {"cluster": "school"}}


def draw(design, seed):
    """The mean is linear in x, and z is irrelevant. The errors' spread varies with x."""
    rng = np.random.default_rng([seed, ROWS])
    x, z = rng.uniform(-1, 1, (2, ROWS))
    error, school, w = rng.normal(size=ROWS), np.arange(ROWS) % CLUSTERS, np.ones(ROWS)
    if design == "weights":  # a positive error is eight times as likely to be sampled
        positive = rng.random(ROWS) < 8 / 9
        error, w = np.where(positive, 1, -1) * np.abs(error), np.where(positive, 1.0, 8.0)
    if design == "clusters":  # a school shares z, and half of the errors' variance
        z, error = z[school], (error + rng.normal(size=CLUSTERS)[school]) / np.sqrt(2)
    y = 0.5 * x + (1 + 0.5 * x) * error
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "school": school})


def significance(design, seed):
    data = draw(design, seed)
    fit = npreg("y ~ x + z", data, bws=[0.4, 0.4], n_jobs=1, **OPTIONS[design])
    return npsigtest(fit, "z", nboot=DRAWS, seed=seed).pvalue["z"]


def specification(design, seed):
    data = draw(design, seed)
    model = sm.WLS(data.y, np.column_stack([np.ones(ROWS), data.x, data.z]), data.w)
    covariance = {}
    if design == "clusters":
        covariance = {"cov_type": "cluster", "cov_kwds": {"groups": data.school}}
    fit = model.fit(**covariance)
    return npcmstest(
        fit, "y ~ x + z", data, bws=[0.4, 0.4], nboot=DRAWS, seed=seed, n_jobs=1
    ).pvalue


def out_of_bounds(test, design, samples=SAMPLES):
    """Each level whose count of rejections is out of bounds, with that count."""
    pvalues = np.array([test(design, seed) for seed in range(samples)])
    found = {}
    for level in LEVELS:
        least, most = binom.ppf([TAIL, 1 - TAIL], samples, level)
        rejections = int((pvalues <= level).sum())
        if not least <= rejections <= most:
            found[level] = rejections
    return found


@pytest.mark.parametrize("design", OPTIONS)
@pytest.mark.parametrize("test", [significance, specification])
def test_size(test, design):
    assert out_of_bounds(test, design) == {}


def test_notices_signs_that_ignore_clusters(monkeypatch):
    units = resampling.sampling_units
    monkeypatch.setattr(resampling, "sampling_units", lambda s: units(replace(s, clusters=None)))
    assert out_of_bounds(significance, "clusters", samples=100)


def test_notices_draws_that_are_not_refitted(monkeypatch):
    monkeypatch.setattr(Linearised, "refitted", lambda self, errors: errors)
    assert out_of_bounds(specification, "plain", samples=100)


def test_notices_residuals_that_are_a_fifth_too_small(monkeypatch):
    residuals = significance_module._left_out_residuals
    monkeypatch.setattr(significance_module, "_left_out_residuals", lambda n: 0.8 * residuals(n))
    assert out_of_bounds(significance, "weights", samples=100)
