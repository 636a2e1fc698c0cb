import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from npreg import npcmstest, npreg
from npreg.methods.regression.specification import statistics
from npreg.methods.resampling import Resampler
from tests import smoother_oracle as oracle
from tests.smoother_oracle import BWS, DESIGNS, FORMULA, sample

CUBIC = FORMULA + " + I(x**3)"


def dense_statistic(data, design, residuals):
    units = oracle.membership(data, design)
    weighted = oracle.shares(data, design) * np.asarray(residuals)
    terms = np.outer(weighted, weighted) * oracle.kernel(data, data) * (1 - units.T @ units)
    return terms.sum() / np.sqrt(2 * (terms**2).sum())


@pytest.mark.parametrize("design", DESIGNS)
def test_statistic_and_draws_equal_refitting(design):
    data = sample()
    weights = oracle.shares(data, design)
    fit = smf.wls(CUBIC, data, weights=weights).fit()
    signs = Resampler(draws=99).multipliers(npreg(FORMULA, data, bws=BWS, **design).sample)
    refits = (sm.WLS(fit.fittedvalues + s * fit.resid, fit.model.exog, weights) for s in signs.T)
    draws = [dense_statistic(data, design, model.fit().resid) for model in refits]
    statistic = dense_statistic(data, design, fit.resid)
    test = npcmstest(fit, FORMULA, data, bws=BWS, nboot=99, **design)
    assert_allclose(test.statistic, statistic)
    assert test.pvalue == (1 + np.sum(draws >= statistic)) / 100


def test_searched_bandwidths_are_judged_with_their_halves():
    data = sample()
    fit, kernel_fit = smf.ols(CUBIC, data).fit(), npreg(FORMULA, data)
    signs = Resampler(draws=99).multipliers(kernel_fit.sample)
    errors = np.c_[fit.resid, signs * fit.resid.to_numpy()[:, None]]
    errors -= fit.model.exog @ np.linalg.lstsq(fit.model.exog, errors)[0]
    both = (npreg(FORMULA, data, bws=kernel_fit.bandwidth.values / k).kernel for k in (1, 2))
    largest = np.max([statistics(kernel_fit.sample, kernel, errors) for kernel in both], axis=0)
    assert npcmstest(fit, FORMULA, data, nboot=99).pvalue == np.mean(largest >= largest[0])


def test_weights_and_clusters_of_the_fit_are_adopted():
    data = sample()
    model = smf.wls(CUBIC, data, weights=data.w)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": data.school})
    given = npcmstest(model.fit(), FORMULA, data, bws=BWS, weights="w", cluster="school")
    assert str(npcmstest(clustered, FORMULA, data, bws=BWS)) == str(given)


def test_generalised_linear_models():
    data = sample(300)
    ols, gaussian = (model(CUBIC, data).fit() for model in (smf.ols, smf.glm))
    first, second = (npcmstest(fit, FORMULA, data, bws=BWS) for fit in (ols, gaussian))
    assert_allclose(first.summary_frame(), second.summary_frame())

    data["y"] = np.random.default_rng(0).poisson(np.exp(1 + data.x**2))
    wrong, right = (
        smf.glm(formula, data, family=sm.families.Poisson()).fit()
        for formula in (FORMULA, FORMULA + " + I(x**2)")
    )
    test = npcmstest(wrong, FORMULA, data, bws=BWS)
    assert_allclose(test.statistic, dense_statistic(data, {}, wrong.resid_response))
    assert test.pvalue < 0.01 < 0.1 < npcmstest(right, FORMULA, data, bws=BWS).pvalue


def test_bandwidths_are_those_of_the_regression():
    data = sample()
    fit = smf.ols(FORMULA, data).fit()
    given = npcmstest(fit, FORMULA, data, bws=npreg(FORMULA, data).bandwidth, nboot=19)
    assert npcmstest(fit, FORMULA, data, nboot=19).statistic == given.statistic


@pytest.mark.parametrize("index", [np.arange(120)[::-1], np.arange(120) // 2])
def test_only_the_rows_of_the_fit_are_used(index):
    data = sample().set_axis(index)
    data["extra"] = np.where(np.arange(120) % 7, data.x**3, np.nan)
    fit = smf.ols(FORMULA + " + extra", data).fit()
    test = npcmstest(fit, FORMULA, data, bws=BWS, cluster="school", nboot=19)
    complete = data.dropna().reset_index(drop=True)
    assert_allclose(test.statistic, dense_statistic(complete, {"cluster": "school"}, fit.resid))


def test_refusals():
    data = sample().assign(high=lambda d: 1 * (d.y > 0))
    fit = smf.ols(FORMULA, data).fit()
    with pytest.raises(TypeError, match=r"use smf\.glm"):
        npcmstest(smf.logit("high ~ x", data).fit(disp=0), "high ~ x", data)
    with pytest.raises(TypeError, match="Did you mean 'nboot'"):
        npcmstest(fit, FORMULA, data, nboots=9)
    with pytest.raises(ValueError, match="differs from the response"):
        npcmstest(fit, FORMULA, data[::-1].reset_index(drop=True))
    with pytest.raises(ValueError, match="Pass the table"):
        npcmstest(fit, FORMULA, data[:50])
    with pytest.raises(ValueError, match="'z' is missing"):
        npcmstest(fit, FORMULA, data.assign(z=data.z.where(data.x > 0)))
    with pytest.raises(ValueError, match="exact"):
        npcmstest(smf.ols("x ~ I(2 * x)", data).fit(), "x ~ z", data)


def test_too_much_work_is_refused_before_the_search():
    columns = np.random.default_rng(0).normal(size=(7, 200_000))
    data = dict(zip("yabcdef", columns, strict=True))
    with pytest.raises(ValueError, match="Lower nboot"):
        npcmstest(sm.OLS(columns[0], columns[1]).fit(), "y ~ a + b + c + d + e + f", data)
