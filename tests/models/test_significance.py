import numpy as np
import pytest
from numpy.testing import assert_allclose

from npreg import npreg, npsigtest
from npreg.methods.regression import significance
from npreg.methods.resampling import Resampler
from tests import smoother_oracle as oracle
from tests.smoother_oracle import BWS, DESIGNS, FORMULA, sample


@pytest.mark.parametrize("options", [{}, {"regtype": "ll"}, {"ckertype": "epanechnikov"}])
def test_plain_statistic_is_the_mean_squared_gradient(options):
    data = sample().round(1).assign(rank=lambda d: d.school % 4)
    fit = npreg(FORMULA + " + ordered(rank)", data, bws=[*BWS, 0.4], weights="w", **options)
    squares = np.average(fit.gradients**2, axis=0, weights=data.w)
    assert_allclose(npsigtest(fit, pivot=False, nboot=19).statistic, squares)
    joint = npsigtest(fit, ["x", "g"], joint=True, pivot=False, nboot=19)
    assert_allclose(joint.statistic["x, g"], squares[[0, 2]].mean())


@pytest.mark.parametrize("design", DESIGNS)
def test_statistic_and_draws_equal_dense_algebra(design):
    data = sample().assign(y=lambda d: d.y - 0.9 * np.sin(2 * d.x))
    fit = npreg(FORMULA, data, bws=BWS, regtype="ll", **design)
    null = npreg("y ~ z + g", data, bws=BWS[1:], regtype="ll", **design)._inference.sandwich
    slopes = oracle.weights(data, data, design, "ll", slope=True)
    variance = ((slopes * null.residuals @ oracle.membership(data, design).T) ** 2).sum(axis=1)
    signs = Resampler(draws=199, seed=3).multipliers(fit.sample)
    responses = np.column_stack([data.y, null.fitted[:, None] + signs * null.residuals[:, None]])
    found = oracle.shares(data, design) / variance @ (slopes @ responses) ** 2
    test = npsigtest(fit, "x", nboot=199, seed=3)
    assert_allclose(test.statistic, found[0])
    assert_allclose(test.pvalue, np.mean(found >= found[0]))


def test_finds_relevant_terms_whatever_their_units():
    data = sample(200).assign(noise=lambda d: np.random.default_rng(1).random(len(d)))
    formula = FORMULA + " + noise"
    test = npsigtest(npreg(formula, data, bws=[*BWS, 0.5], regtype="ll"))
    assert (test.pvalue[:3] < 0.05).all()
    assert test.pvalue["noise"] > 0.1
    moved = data.assign(x=1e6 * data.x, y=1e4 + 1e-3 * data.y)[::-1]
    again = npsigtest(npreg(formula, moved, bws=[1e6 * BWS[0], *BWS[1:], 0.5], regtype="ll"))
    assert_allclose(again.summary_frame(), test.summary_frame(), rtol=1e-5)


def test_a_factor_that_is_smoothed_out_has_no_effect():
    test = npsigtest(npreg("y ~ x + g", sample(), bws=[0.3, 2 / 3]), "g")
    assert test.summary_frame().loc["g"].tolist() == [0, 1]


def test_large_samples_average_over_some_rows(monkeypatch):
    fit = npreg("y ~ x", sample(1500), bws=[0.3])
    full = npsigtest(fit, nboot=19).statistic
    monkeypatch.setattr(significance, "_ALL_PAIRS", 1)
    test = npsigtest(fit, nboot=19)
    assert_allclose(test.statistic, full, rtol=0.1)
    assert "a sample of 500" in str(test)


def test_refusals():
    fit = npreg("y ~ x", sample(6000), bws=[0.3])
    with pytest.raises(TypeError, match="results of npreg"):
        npsigtest(fit.bandwidth)
    with pytest.raises(ValueError, match="no slopes to test"):
        npsigtest(npreg("y ~ x", sample(), bws=[0.3], ckertype="uniform"))
    for options, message in [
        ({"terms": "z"}, "terms='z'"),
        ({"terms": []}, "terms is empty"),
        ({"nboot": 0}, "nboot"),
        ({"nboot": 100_000}, "Lower nboot"),
    ]:
        with pytest.raises(ValueError, match=message):
            npsigtest(fit, **options)
