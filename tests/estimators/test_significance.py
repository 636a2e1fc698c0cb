import numpy as np
import pytest
from numpy.testing import assert_allclose

from npreg import npreg, npsigtest
from npreg.estimators.significance import statistic as significance
from npreg.estimators.significance.pseudo_response import expected_weights
from npreg.results.base import fit_of
from npreg.sampling.resampling import Resampler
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
    shares = oracle.shares(data, design)

    def restricted(data):
        without_x = npreg("y ~ z + g", data, bws=BWS[1:], regtype="ll", **design)
        return fit_of(without_x).inference.sandwich

    if "weights" in design:
        fitted, w = restricted(data).fitted, fit_of(fit).sample.weights
        expected = expected_weights(fit_of(fit).sample, fit_of(fit).model.dimensions)
        data = data.assign(y=fitted + w / expected * (data.y - fitted), w=expected)
    null = restricted(data)
    residuals = null.residuals
    if design == {"weights": "w"}:
        residuals = (data.y.to_numpy() - null.fitted) / (1 - null.leverage)
    slopes = oracle.weights(data, data, design, "ll", slope=True)
    variance = ((slopes * residuals @ oracle.membership(data, design).T) ** 2).sum(axis=1)
    signs = Resampler(draws=199, seed=3).multipliers(fit_of(fit).sample)
    responses = np.column_stack([data.y, null.fitted[:, None] + signs * residuals[:, None]])
    found = shares / variance @ (slopes @ responses) ** 2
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


@pytest.mark.parametrize(
    "options",
    [
        {"bws": BWS},
        {"bws": BWS, "ckertype": "epanechnikov", "ckerorder": 4},
        {"bws": [30, 30, 0.2], "bwtype": "adaptive_nn"},
    ],
)
def test_expected_weights_keep_only_what_the_regressors_explain(options):
    data = sample(400)
    by_design = np.where(data.g == "b", 5.0, 1.0)
    for weights, tolerance in [(by_design, 1e-4), (by_design * data.w, 0.1)]:  # w alone is 0.35 off
        fit = npreg(FORMULA, data, weights=weights, **options)
        expected = expected_weights(fit_of(fit).sample, fit_of(fit).model.dimensions)
        assert np.mean(np.abs(expected * by_design.mean() / by_design - 1)) < tolerance


def test_equal_weights_are_no_weights():
    plain, weighted = (
        npsigtest(npreg(FORMULA, sample(), bws=BWS, weights=weights))
        for weights in (None, np.full(120, 0.3))
    )
    assert str(weighted) == str(plain)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("rows", [300, 2500])
def test_order_of_tied_rows_does_not_matter(design, rows):
    data = sample(rows).assign(y=lambda d: 1 * (d.y > np.sin(2 * d.x)), w=lambda d: d.w.round())
    first, second = (
        npsigtest(npreg("y ~ x + g", table, bws=[0.5, 0.2], **design)).summary_frame()
        for table in (data.round(0), data.round(0).sample(frac=1, random_state=0))
    )
    assert_allclose(first, second, rtol=1e-6)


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
