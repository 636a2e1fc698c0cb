import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from npreg import npcmstest, npreg
from npreg.estimators.specification.statistic import statistics
from npreg.results.base import fit_of
from npreg.sampling.resampling import Resampler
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
    signs = Resampler(draws=99).multipliers(fit_of(npreg(FORMULA, data, bws=BWS, **design)).sample)
    refits = (sm.WLS(fit.fittedvalues + s * fit.resid, fit.model.exog, weights) for s in signs.T)
    draws = [dense_statistic(data, design, model.fit().resid) for model in refits]
    statistic = dense_statistic(data, design, fit.resid)
    test = npcmstest(fit, FORMULA, data, bws=BWS, nboot=99, **design)
    assert_allclose(test.statistic, statistic)
    assert test.pvalue == (1 + np.sum(draws >= statistic)) / 100


def test_searched_bandwidths_are_judged_with_their_halves():
    data = sample()
    fit, kernel_fit = smf.ols(CUBIC, data).fit(), npreg(FORMULA, data)
    signs = Resampler(draws=99).multipliers(fit_of(kernel_fit).sample)
    errors = np.c_[fit.resid, signs * fit.resid.to_numpy()[:, None]]
    errors -= fit.model.exog @ np.linalg.lstsq(fit.model.exog, errors)[0]
    both = (
        fit_of(npreg(FORMULA, data, bws=kernel_fit.bandwidth.values / k)).kernel for k in (1, 2)
    )
    largest = np.max(
        [statistics(fit_of(kernel_fit).sample, kernel, errors) for kernel in both], axis=0
    )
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


def assert_same_test(first, second):
    """The statistic, the p-value, and the summary with its count of rows and its bandwidths."""
    assert_allclose(first.statistic, second.statistic, rtol=1e-4)
    assert first.pvalue == second.pvalue
    assert first.header[1:] == second.header[1:]
    assert first.notes == second.notes


def binary_rows():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"x": rng.integers(0, 12, 500) / 3 - 2, "site": rng.integers(0, 15, 500)})
    return rows.assign(b=1 * (rng.logistic(size=500) < rows.x), w=1.0 + rows.site % 3)


def logit(formula, data, **options):
    return smf.glm(formula, data, family=sm.families.Binomial(), **options)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("design", ["plain", "var_weights", "cluster"])
@pytest.mark.parametrize("options", [{}, {"bws": [0.4]}])
def test_frequency_weights_and_binomial_counts_are_repeated_rows(design, options):
    def test(formula, data, kernel_formula=None, **weights):
        if design == "var_weights":
            weights["var_weights"] = data.w
        covariance = {}
        if design == "cluster":
            covariance = {"cov_type": "cluster", "cov_kwds": {"groups": data.site}}
        fit = logit(formula, data, **weights).fit(**covariance)
        return npcmstest(fit, kernel_formula or formula, data, nboot=99, **options)

    rows = binary_rows()
    expected = test("b ~ x", rows)
    cells = rows.value_counts().rename("n").reset_index()
    if design != "cluster":  # statsmodels has no sandwich with a frequency of 0
        cells = pd.concat([cells, cells[:1].assign(x=9.0, n=0)], ignore_index=True)
    assert_same_test(test("b ~ x", cells, freq_weights=cells.n), expected)

    counts = rows.assign(f=1 - rows.b).groupby(["x", "site", "w"], as_index=False).sum()
    for formula in ("b + f ~ x", "I(b / (b + f)) ~ x", "b + f ~ . - site - w"):
        assert_same_test(test("b + f ~ x", counts, formula), expected)
    merged = counts.drop(columns="site").value_counts().rename("n").reset_index()
    if design != "cluster":
        assert_same_test(test("b + f ~ x", merged, freq_weights=merged.n), expected)


@pytest.mark.parametrize("overdispersion", [{"cov_type": "HC0"}, {"scale": "X2"}])
def test_overdispersed_counts_are_weighted_rows(overdispersion):
    rows = binary_rows()
    counts = rows.assign(f=1 - rows.b).groupby(["x", "site"], as_index=False).sum()
    counts["share"] = counts.b / (counts.b + counts.f)
    shares = logit("share ~ x", counts, var_weights=counts.b + counts.f).fit()
    fit = logit("b + f ~ x", counts).fit(**overdispersion)
    for formula in ("share ~ x", "b + f ~ x"):
        assert_same_test(npcmstest(fit, formula, counts), npcmstest(shares, "share ~ x", counts))


def test_text_response_of_a_logit():
    rows = binary_rows().assign(answer=lambda d: np.where(d.b, "yes", "no"))
    text, numbers = (
        npcmstest(logit(formula, rows).fit(), formula, rows, bws=[0.4], nboot=19)
        for formula in ("answer ~ x", "b ~ x")
    )
    assert_allclose(text.statistic, numbers.statistic)


@pytest.mark.parametrize("model", [smf.ols, smf.glm])
def test_every_covariance_is_honoured_or_refused(model):
    data = sample().assign(unit=np.arange(120) // 6, period=np.arange(120) % 6)
    groups, time = data.unit.to_numpy(), data.period.to_numpy()

    def test(cov_type="nonrobust", settings=None, **options):
        fit = model(CUBIC, data).fit(cov_type=cov_type, cov_kwds=settings)
        return npcmstest(fit, FORMULA, data, bws=BWS, nboot=19, **options)

    for name in ("HC0", "hc1", "HC2", "HC3"):
        assert_same_test(test(name), test())
    clustered = test(cluster="unit")
    assert clustered.statistic != test().statistic
    for name, settings in [
        ("Cluster", {"groups": groups}),
        ("CLUSTER", {"groups": data.unit.set_axis(np.roll(data.index, 1))}),
        ("cluster", {"groups": data[["unit"]]}),
        ("hac-panel", {"groups": groups, "maxlags": 2}),
        ("HAC-Panel", {"time": time, "maxlags": 2}),
        ("nw-panel", {"time": time, "maxlags": 2}),
    ]:
        assert_same_test(test(name, settings), clustered)
    for name, settings in [
        ("HAC", {"maxlags": 2}),
        ("hac", {"maxlags": 2}),
        ("hac-groupsum", {"time": time, "maxlags": 2}),
        ("nw-groupsum", {"time": time, "maxlags": 2}),
        ("cluster", {"groups": np.c_[groups, time]}),
    ]:
        with pytest.raises(ValueError, match="Give cluster="):
            test(name, settings)
        assert_same_test(test(name, settings, cluster="unit"), clustered)


def test_covariance_chosen_after_the_fit():
    data = sample()
    fit = smf.ols(CUBIC, data).fit()
    robust = fit.get_robustcov_results("cluster", groups=data.school)
    expected = npcmstest(fit, FORMULA, data, bws=BWS, cluster="school")
    assert_same_test(npcmstest(robust, FORMULA, data, bws=BWS), expected)
    fit.cov_type = "spatial"
    with pytest.raises(ValueError, match="does not know what cov_type='spatial'"):
        npcmstest(fit, FORMULA, data, bws=BWS)


def test_constraints_offsets_and_exposure_are_one_model():
    data = sample(200)
    data["y"] = np.random.default_rng(0).poisson(data.w * np.exp(1 + data.x))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": data.school}}
    poisson = {"family": sm.families.Poisson()}
    exposure, offset, constrained = (
        npcmstest(fit, "y ~ x + w", data, bws=[0.3, 0.4])
        for fit in (
            smf.glm("y ~ x", data, exposure=data.w, **poisson).fit(**clustered),
            smf.glm("y ~ x", data, offset=np.log(data.w), **poisson).fit(**clustered),
            smf.glm("y ~ x + log_w", data.assign(log_w=np.log(data.w)), **poisson).fit_constrained(
                "log_w = 1", **clustered
            ),
        )
    )
    assert_same_test(offset, exposure)
    assert_same_test(constrained, exposure)


@pytest.mark.parametrize("model", [smf.ols, smf.wls, smf.glm])
@pytest.mark.parametrize("penalty", [{}, {"L1_wt": 0}, {"refit": True}])
def test_penalised_fits_are_refused(model, penalty):
    data = sample()
    with pytest.raises(TypeError, match=r"keep with fit\(\)"):
        npcmstest(model(FORMULA, data).fit_regularized(alpha=0.1, **penalty), FORMULA, data)


def test_fits_that_cannot_be_read_are_refused():
    rows = binary_rows()
    emptied = smf.ols("b ~ x", rows).fit()
    emptied.remove_data()
    for fit, message in [
        (logit("b ~ x", rows).fit(start_params=[1.0, 0.0], maxiter=1), "has not converged"),
        (logit("b ~ x", rows, freq_weights=rows.w / 2).fit(), "as var_weights"),
        (logit("b ~ x", rows, freq_weights=rows.w * 1e9).fit(), "Lower nboot"),
        (emptied, "remove_data"),
    ]:
        with pytest.raises(ValueError, match=message):
            npcmstest(fit, "b ~ x", rows)


def test_rows_of_zero_weight_in_the_fit_may_be_tested():
    data = sample()
    fit = smf.wls(CUBIC, data, weights=1.0 * (data.index >= 10)).fit()
    test = npcmstest(fit, FORMULA, data, bws=BWS, weights="w")
    assert_allclose(test.statistic, dense_statistic(data, {"weights": "w"}, fit.resid))
    assert test.pvalue > 0.05


@pytest.mark.parametrize("design", [{}, {"cluster": "site"}])
def test_order_of_tied_rows_does_not_matter(design):
    rows = binary_rows().assign(z=np.random.default_rng(2).normal(size=500))
    first, second = (
        npcmstest(logit("b ~ x + z", data).fit(), "b ~ x", data, bws=[0.4], **design)
        for data in (rows, rows.sample(frac=1, random_state=0))
    )
    assert_same_test(first, second)


def test_few_clusters_cannot_give_a_small_p_value():
    """Three clusters have four patterns of signs, and one of them is the data's."""
    for seed in range(10):
        data = sample(seed=seed).assign(y=lambda d: d.y + 3 * d.x**2)
        fit = smf.ols(FORMULA, data).fit()
        assert npcmstest(fit, FORMULA, data, bws=BWS, cluster=data.school % 3).pvalue > 0.15
