import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from npreg import krr_impute

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMULA = "y ~ x + z + g"


def survey(n=300):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.random(n), "z": rng.normal(size=n)}, np.arange(n)[::-1] // 2)
    data["g"], data["h"] = rng.choice(["a", "b", "c"], n), rng.integers(2, size=n)
    data["w"], data["psu"] = rng.uniform(1, 4, n), rng.integers(n // 6, size=n)
    data["full"] = np.sin(6 * data.x) + data.z + (data.g == "b") + rng.normal(size=n) / 2
    return data.assign(y=data.full.where(rng.random(n) < 0.5 + 0.4 * data.x))


def estimate(result):
    return np.r_[result.params, result.bse]


def test_observed_values_come_back_untouched_on_the_callers_index():
    data = survey()
    result = krr_impute(FORMULA, data).fit()
    seen = data.y.notna().to_numpy()
    pd.testing.assert_series_equal(result.imputed[seen], data.y[seen], check_exact=True)
    assert_allclose(result.imputed[~seen], result.predict(data[~seen]))
    assert result.params["mean"] == pytest.approx(result.imputed.mean(skipna=False))
    assert result.response_weights.index.equals(data.index)
    assert ((result.response_weights >= 1) == seen).all()
    assert (result.resid.notna() == seen).all()
    assert result.converged


@pytest.mark.parametrize("method", ["default", "published"])
@pytest.mark.parametrize("rows", [3, 300])
def test_full_response_gives_the_sample_mean_and_its_variance(method, rows):
    data = survey().head(rows)
    result = krr_impute("full ~ x + z + g", data, method=method)
    expected = [[data.full.mean(), data.full.sem()]] * 6
    assert_allclose(result.variance_table()[["estimate", "std_err"]], expected)
    assert result.fraction_missing_information == 0


def test_full_response_under_a_design_equals_clustered_least_squares():
    data = survey()
    result = krr_impute("full ~ x", data, weights="w", cluster="psu", by="g")
    options = {"cov_type": "cluster", "cov_kwds": {"groups": data.psu}, "use_t": True}
    overall = smf.wls("full ~ 1", data, weights=data.w).fit(**options)
    assert_allclose(result.conf_int().iloc[:1], overall.conf_int())
    cells = smf.wls("full ~ 0 + g", data, weights=data.w).fit(**options)
    assert list(result.params.index) == ["mean", *cells.params.index]
    assert_allclose(result.params[1:], cells.params)
    assert_allclose(result.cov_params().iloc[1:, 1:], cells.cov_params() * 297 / 299)


def test_a_noiseless_linear_outcome_is_recovered():
    data = survey().assign(full=lambda d: 1 + 2 * d.x - d.z + (d.g == "c"))
    result = krr_impute(FORMULA, data.assign(y=data.full.where(data.y.notna())))
    assert_allclose(estimate(result), [data.full.mean(), data.full.sem()])


@pytest.mark.parametrize("term", ["h", "g"])
@pytest.mark.parametrize("outcome", ["y", "binary"])
def test_one_discrete_covariate_gives_the_post_stratified_mean(term, outcome):
    data = survey().assign(binary=lambda d: (d.y > 0).where(d.y.notna()).astype(float))
    data.loc[(data.g == "a") & data.y.notna(), "binary"] = 0.0
    expected = data.groupby(term)[outcome].transform("mean").mean()
    result = krr_impute(f"{outcome} ~ {term}", data)
    assert result.params["mean"] == pytest.approx(expected, abs=1e-6)


def test_comparison_rows_and_the_split_of_the_variance():
    data = survey()
    result = krr_impute(FORMULA, data)
    table = result.variance_table()[["estimate", "std_err"]]
    assert_allclose(table.loc["Complete cases"], [data.y.mean(), data.y.sem()])
    assert_allclose(table.loc["Naive"], [result.imputed.mean(), result.imputed.sem()])
    weights = result.response_weights
    weighted = (weights * data.y).sum() / weights.sum()
    assert table.estimate["Weighted respondent mean"] == pytest.approx(weighted)

    ols, seen = smf.ols(FORMULA, data.reset_index()).fit(), data.y.notna().to_numpy()
    design = np.column_stack([np.ones(300), data.g == "b", data.g == "c", data.x, data.z])
    influence = design @ ols.params.to_numpy()
    influence[seen] += design[seen] @ ols.normalized_cov_params.values @ design.sum(0) * ols.resid
    assert_allclose(table.loc["Linear imputation"], [influence.mean(), pd.Series(influence).sem()])

    parts = result.variance_components()["variance"]
    assert parts["Sampling"] == pytest.approx(data.full.sem() ** 2, rel=0.1)
    assert parts["Sampling"] + parts["Nonresponse"] == pytest.approx(result.bse["mean"] ** 2)


@pytest.mark.parametrize("rows", [300, 2600])
def test_order_units_and_labels_change_nothing(rows):
    data, options = survey(rows), {"weights": "w", "cluster": "psu"}
    result = krr_impute(FORMULA, data, **options)
    order = np.random.default_rng(0).permutation(rows)
    changed = data.assign(
        x=1e6 - 1e3 * data.x,
        z=data.z * 1e-9,
        g=data.g.map({"a": "z", "b": "y", "c": "k"}),
        y=1e4 + 3 * data.y,
        w=data.w * 50,
        psu=-data.psu,
    )
    other = krr_impute(FORMULA, changed.iloc[order], **options)
    assert_allclose((other.imputed - 1e4) / 3, result.imputed.iloc[order], atol=1e-6)
    assert_allclose(other.bse / 3, result.bse, rtol=1e-6)


def test_rows_of_zero_weight_are_imputed_but_change_nothing():
    data = survey()
    data.loc[data.index < 10, ["w", "g", "x"]] = [0.0, "extra", 3.0]
    options = {"weights": "w", "cluster": "psu", "by": ["g", "h"]}
    result = krr_impute(FORMULA, data, **options)
    assert_allclose(estimate(result), estimate(krr_impute(FORMULA, data[data.w > 0], **options)))
    assert result.imputed.count() == len(data)
    assert "Rows of zero weight (20)" in str(result.summary())


def test_constant_and_repeated_covariates_are_harmless():
    data = survey().assign(k=5, twice=lambda d: 2 * d.x)
    plain = estimate(krr_impute("y ~ x", data))
    assert_allclose(estimate(krr_impute("y ~ x + k", data)), plain)
    assert_allclose(estimate(krr_impute("y ~ x + twice", data)), plain, atol=0.005)
    assert krr_impute("y ~ k", data).params["mean"] == pytest.approx(data.y.mean())


def test_one_far_value_does_not_flatten_the_fit():
    data = survey()
    data.iloc[np.flatnonzero(data.y.notna())[0], 0] = 1e6
    errors = krr_impute(FORMULA, data).imputed - data.full
    assert errors[data.y.isna()].std() < 0.6  # the noise alone gives 0.5, and a flat fit 0.85


def test_domains_join_the_covariates():
    data = survey()
    result = krr_impute("y ~ x + z", data, by="g")
    assert_allclose(result.params[1:], result.imputed.groupby(data.g).mean())
    assert_allclose(estimate(result), estimate(krr_impute(FORMULA, data, by="g")))
    assert_allclose(result.predict(data), result.fittedvalues)
    assert result.t_test("g[b] = g[a]").pvalue < 0.001


@pytest.mark.parametrize("method", ["default", "published"])
@pytest.mark.parametrize("source", ["full", "x"])  # x separates the outcomes completely
def test_a_binary_outcome_gets_probabilities(method, source):
    data = survey()
    event = data[source] > 0.6
    data["y"] = event.map({True: "yes", False: "no"}).where(data.y.notna())
    result = krr_impute(FORMULA, data, method=method)
    assert result.imputed.between(0, 1).all()
    assert result.params["mean"] == pytest.approx(event.mean(), abs=0.04)
    assert "y = yes" in str(result.summary())


def test_predict_matches_columns_and_keeps_incomplete_rows():
    result = krr_impute("y ~ x + z + ordered(h) + g", survey())
    new = pd.DataFrame({"g": "b", "h": 1, "z": 0, "x": [0.25, np.nan, 0.75]}, list("pqr"))
    prediction = result.predict(new)
    assert list(prediction.index) == list("pqr")
    assert_allclose(prediction, [2, np.nan, 0], atol=0.5)
    with pytest.raises(ValueError, match="'g' has no level 'd'"):
        result.predict(new.assign(g="d"))


def test_penalty_by_the_theorems_rate():
    assert krr_impute("y ~ x", survey(), penalty="rate", order=3).penalty == pytest.approx(300**-2)


def test_weights_improve_the_balance():
    data = survey()
    table = krr_impute(FORMULA, data).balance_table()
    assert_allclose(table["all"], [data.x.mean(), data.z.mean(), *pd.get_dummies(data.g).mean()])
    assert table["before"].abs().max() > 0.1
    assert table["after"].abs().max() < 0.03


@pytest.mark.parametrize(
    ("unanswered", "message"),
    [
        ("x < 0.4", "none has x from 0.0"),
        ("0.4 < x < 0.6", "x from 0.[34]"),
        ("g == 'c'", "g at 'c'"),
    ],
)
def test_lack_of_overlap_is_stated(unanswered, message):
    data = survey()
    with pytest.warns(UserWarning, match=message):
        result = krr_impute(FORMULA, data.assign(y=data.y.mask(data.eval(unanswered))))
    assert "Respondents do not cover the nonrespondents" in str(result.summary())


def test_a_levels_only_respondent_still_adds_to_the_variance():
    data = survey().reset_index(drop=True)
    data.loc[:59, "g"], data.loc[1:59, "y"], data.loc[0, "y"] = "d", np.nan, 0.0
    # A fifth of the mean rests on one error, whose standard deviation is 0.5.
    with pytest.warns(UserWarning, match="can stand for only"):
        assert krr_impute(FORMULA, data).bse["mean"] > 0.2 * 0.5


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": lambda d: d.x.where(d.x > 0.1)}, {}, "'x' is missing in"),
        ({"h": lambda d: d.h.where(d.x > 0.1)}, {"by": "h"}, "is missing in"),
        ({"y": lambda d: d.y.where(np.arange(300) < 8)}, {}, "Too few respondents"),
        ({"y": lambda d: d.y.where(d.g != "a")}, {"by": "g"}, r"in the domain g\[a\]"),
        ({"y": lambda d: d.y.where(d.h == 0)}, {"cluster": "h"}, "Too few clusters"),
        ({}, {"penalty": -1}, "penalty must be a positive"),
        ({}, {"penalty": "rate", "kernel": "gaussian"}, "sobolev"),
        ({}, {"length_scale": 1}, "gaussian"),
        ({}, {"order": 5}, "order=5"),
        ({}, {"rank": 10**6}, "limit"),
        ({}, {"method": "publish"}, "Did you mean 'published'"),
        ({}, {"weight": "w"}, "Did you mean 'weights'"),
    ],
)
def test_bad_input_is_refused(change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        krr_impute(FORMULA, survey().assign(**change), **options)


def test_results_own_their_data_and_pickle():
    data = survey()
    result = krr_impute(FORMULA, data, by="h")
    copy = pickle.loads(pickle.dumps(result))
    data.loc[:, ["x", "y"]] = 0.0
    assert str(copy.summary()) == str(result.summary())
    assert_allclose(copy.predict(data), result.predict(data))
    assert "nan" not in str(summary_col([result]))


@pytest.mark.parametrize("term", ["x", "g"])
def test_plot_shows_every_row(term):
    data, figure = survey(), Figure()
    result = krr_impute(FORMULA, data)
    assert result.plot(term, ax=figure.subplots(1, 2)) is figure
    observed, imputed, weights = (c.get_offsets()[:, 1] for a in figure.axes for c in a.collections)
    assert_allclose(np.sort(observed), np.sort(data.y.dropna()))
    assert_allclose(np.sort(imputed), np.sort(result.imputed[data.y.isna()]))
    assert_allclose(np.sort(weights), np.sort(result.plot_data().response_weight.dropna()))


def test_domains_do_not_depend_on_how_the_formula_is_spelled():
    data = survey()
    data["low"] = (data.y <= 0).astype(float).where(data.y.notna())
    expected = estimate(krr_impute("low ~ x", data, by="g"))
    odd = data.rename(columns={"low": "a~b", "g": "g`s"})
    assert_allclose(estimate(krr_impute("I(~(y > 0)) ~ x", data, by="g")), expected)
    assert_allclose(estimate(krr_impute("`a~b` ~ x", odd, by="g`s")), expected)


def test_domains_from_a_series_or_an_array_on_stacked_waves():
    data = survey()
    named = krr_impute("y ~ x", data.reset_index(drop=True), by=["g", "h"])
    for by in ([data.g, "h"], [data.g.to_numpy(), data.h > 0]):
        result = krr_impute("y ~ x", data, by=by)
        assert_allclose(estimate(result), estimate(named))
    with pytest.raises(ValueError, match="Add it as a column"):
        result.predict(data)
    assert_allclose(krr_impute("y ~ x", data, by=[data.g, data.h]).predict(data), named.predict())
    with pytest.raises(ValueError, match=r"'g' is missing in \d+ of 300"):
        krr_impute("y ~ x", data, by=data.g.where(data.x > 0.1))


def test_n_jobs_and_progress_change_no_number(capsys):
    data = survey()
    expected = estimate(krr_impute(FORMULA, data, progress=False))
    assert not capsys.readouterr().err
    assert_allclose(estimate(krr_impute(FORMULA, data, n_jobs=2, progress=True)), expected)
    assert "Imputing" in capsys.readouterr().err
    with pytest.raises(ValueError, match="n_jobs"):
        krr_impute(FORMULA, data, n_jobs=0)


def test_the_summary_prints_in_any_encoding():
    summary = krr_impute("I(y > 0) ~ x", survey(), by="g", weights="h", cluster="psu").summary()
    assert (summary.as_text() + summary.as_csv() + summary.as_latex()).isascii()
