"""npplreg, npscoef, npindex and crs: what they share, then each against a naive version."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from npreg import Bandwidth, crs, npindex, npplreg, npscoef
from npreg.bandwidths.dimensions import Continuous
from npreg.estimators.single_index.search import LOSSES, IndexSearch
from npreg.results.base import fit_of
from npreg.smoothing.smoother import MEAN

MODELS = {
    "npplreg": (npplreg, "y ~ x * d | z + g", {"bws": [0.3, 0.2]}),
    "npscoef": (npscoef, "y ~ x + d | z + g", {"bws": [0.4, 0.3]}),
    "npindex": (npindex, "y ~ x + z + d", {"bws": 0.4, "beta": [1, 1.5, 0.5]}),
    "crs": (crs, "y ~ x + z + g", {"bws": [0.2], "degree": 2, "segments": 2, "basis": "additive"}),
}


def table(n=160, seed=0):
    rng = np.random.default_rng(seed)
    z, d, g = rng.uniform(-1, 1, n), rng.random(n) < 0.5, rng.choice(list("abc"), n)
    x = z + rng.normal(size=n)
    y = x + 0.5 * d + np.sin(2 * z) + 0.4 * (g == "b") + 0.4 * rng.normal(size=n)
    columns = {"y": y, "x": x, "z": z, "d": d, "g": g, "w": rng.uniform(1, 3, n)}
    return pd.DataFrame(columns | {"b": y + rng.normal(size=n) > 0, "id": np.arange(n) % 20})


T = table()
W = T.w.to_numpy() / T.w.mean()
Y = T.y.to_numpy()


def gaussian(column, h):
    column = np.asarray(column)
    return np.exp(-0.5 * ((column[:, None] - column) / h) ** 2)


def kernel(h, lam):
    same = T.g.to_numpy()[:, None] == T.g.to_numpy()
    return gaussian(T.z, h) * np.where(same, 1 - lam, lam / 2) * W


def normalised(weights):
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


def test_row_order_shifts_and_stored_bandwidths_change_nothing(model):
    estimator, formula, _ = model
    fit = estimator(formula.replace("*", "+"), T, weights="w")
    formula, terms = (
        fit_of(fit).dataset.formula,
        fit.params.index.drop("Intercept", errors="ignore"),
    )
    moved = T.sample(frac=1, random_state=1).assign(x=T.x + 1e4, z=T.z - 50, y=T.y + 1e5)
    other = estimator(formula, moved, weights="w")
    assert_allclose(other.params[terms], fit.params[terms], atol=1e-3)
    assert_allclose(other.bse[terms], fit.bse[terms], rtol=5e-3)
    stored = Bandwidth.from_json(fit.bandwidth.to_json())
    for same in estimator(formula, T, weights="w", bws=stored), pickle.loads(pickle.dumps(fit)):
        assert same.summary().as_text() == fit.summary().as_text()


def test_the_table_stands_beside_least_squares(model):
    estimator, formula, fixed = model
    fit = estimator(formula, T, **fixed)
    text = summary_col([smf.ols("y ~ x + z + d", T).fit(), fit]).as_text()
    assert f"{fit.params.iloc[1]:.4f}" in text
    assert f"({fit.bse.iloc[1]:.4f})" in text


def test_prediction_keeps_incomplete_rows_and_marks_far_ones(model):
    estimator, formula, fixed = model
    fit = estimator(formula, T, **fixed)
    frame = fit.get_prediction(T[:3].assign(z=[T.z[0], np.nan, 3])).summary_frame()
    assert frame["mean"][0] == pytest.approx(fit.fittedvalues[0])
    assert frame["mean"].isna().tolist() == [False, True, False]
    assert frame.extrapolated.tolist() == [False, False, True]


@pytest.mark.parametrize("which", ["smoother", "corrected"])
def test_averages_and_squares_agree_with_the_weights_themselves(model, which):
    estimator, formula, fixed = model
    fit = estimator(formula, T, weights="w", **fixed)
    outputs = [MEAN, *(fit_of(fit).block.names.index(name) for name in "xz")]
    found = getattr(fit_of(fit), which).at(fit_of(fit).block.values[:30], outputs)
    shares = np.random.default_rng(0).normal(size=(30, 2))
    for k in range(3):
        weights = found.weights(k, np.arange(len(T)))
        assert_allclose(found.average(shares)[:, k], weights.T @ shares, atol=1e-7)
        assert_allclose(found.variances(Y**2)[:, k], weights**2 @ Y**2, rtol=1e-6)
        if estimator is not npindex:  # which is linear only to first order
            assert_allclose(weights @ Y, found.values[:, k], atol=1e-6)


@pytest.mark.parametrize(
    ("errors", "tolerance"),
    [
        ({"cluster": np.arange(3000) // 3}, 0.07),
        ({"cov_type": "bootstrap", "nboot": 999}, 0.07),
        ({"cov_type": "bootstrap", "bootstrap": "pairs", "nboot": 99}, 0.22),
    ],
    ids=["cluster", "wild", "pairs"],
)
def test_other_errors_are_the_robust_ones_on_plain_data(model, errors, tolerance):
    """A standard error from k clusters or draws errs by 1/√(2k); each tolerance is 3 times that."""
    (estimator, formula, fixed), data = model, table(3000)
    fixed = {name: value for name, value in fixed.items() if name != "beta"}
    ratio = estimator(formula, data, **fixed, **errors).bse / estimator(formula, data, **fixed).bse
    assert_allclose(ratio.dropna(), 1, atol=tolerance)
    assert ratio.isna().sum() == (estimator is npindex)


def test_textbook_errors_are_the_robust_ones_of_the_plain_fit_under_one_variance(model):
    (estimator, formula, fixed), data = model, table(3000).eval("y = x + 1.5 * z + d / 2 + w")
    textbook, robust = (
        estimator(formula, data, **fixed, cov_type=kind).get_prediction(data[:50]).se_mean
        for kind in ("asymptotic", "robust")
    )
    assert np.median(textbook / robust) == pytest.approx(1, abs=0.1)


def test_clustering_copies_of_each_row_gives_the_errors_of_one_copy(model):
    (estimator, formula, fixed), data = model, table(600)
    copies = estimator(formula, pd.concat([data] * 3), **fixed, cluster=np.tile(data.index, 3))
    assert_allclose(copies.bse, estimator(formula, data, **fixed).bse, rtol=0.02)


def test_repeating_rows_within_clusters_adds_no_information(model):
    estimator, formula, fixed = model
    once = estimator(formula, T, **fixed)
    thrice = estimator(formula, pd.concat([T] * 3).reset_index(), cluster="index", **fixed)
    assert_allclose(thrice.bse, once.bse, rtol=0.25)


def test_every_kind_of_plot_has_numbers(model):
    estimator, formula, fixed = model
    fit = estimator(formula, T, **fixed)
    for kind in fit._plot_kinds():
        numbers = fit.plot_data(kind, points=5).select_dtypes(float)
        assert numbers.notna().any(axis=1).all()


def test_robinson_with_a_bandwidth_for_each_regression():
    bws = [[0.3, 0.2], [0.5, 0.1], [0.2, 0.6]]
    fit = npplreg("y ~ x + d | z + g", T, bws=bws, weights="w")
    columns = T[["y", "x", "d"]].to_numpy(float).T
    y, *x = (v - normalised(kernel(*row)) @ v for v, row in zip(columns, bws, strict=True))
    x = np.column_stack(x)
    beta = np.linalg.solve(x.T * W @ x, x.T * W @ y)
    assert_allclose(fit.params, beta)
    assert_allclose(fit.resid, y - x @ beta, atol=1e-10)
    assert fit.bandwidth.values.to_numpy().tolist() == bws
    assert_allclose(
        npplreg("y ~ x + d | z + g", T, bws=fit.bandwidth.values, weights="w").bse, fit.bse
    )


def test_robinson_is_least_squares_when_z_is_linear():
    data = T.assign(y=T.y - np.sin(2 * T.z))
    fit = npplreg("y ~ x | z", data, bws=np.inf, regtype="ll")
    ols = smf.ols("y ~ x + z", data).fit()
    assert fit.params["x"] == pytest.approx(ols.params["x"])
    assert fit.bse["x"] == pytest.approx(ols.HC2_se["x"], rel=0.03)


def test_separate_bandwidths_may_not_bias_the_coefficient():
    data = table(300).assign(u=np.random.default_rng(5).normal(size=300))
    data["y"] = data.u + 4 * np.sin(8 * data.z) + 0.05 * np.sin(np.arange(300) ** 2)
    default, apart = (npplreg("y ~ u | z", data, guards=on) for on in (True, False))
    assert abs(default.params["u"] - 1) < 0.02 < 0.05 < abs(apart.params["u"] - 1)
    assert "share one" in default.summary().as_text()
    assert "differ enough" in apart.summary().as_text()


def test_smooth_coefficients_are_local_least_squares():
    fit = npscoef("y ~ x + d | z + g", T, bws=[0.4, 0.3], weights="w")
    x, weights = np.column_stack([np.ones(len(T)), T.x, T.d]), kernel(0.4, 0.3)

    def solved(weights):
        return np.array([np.linalg.solve(x.T * k @ x, x.T * k @ Y) for k in weights])

    assert_allclose(fit.coefficients, solved(weights), atol=1e-10)
    assert_allclose(fit.get_coefficients(T[["z", "g"]])["x"].predicted_mean, solved(weights)[:, 1])
    held_out = (solved(weights * (1 - np.eye(len(T)))) * x).sum(axis=1)
    assert fit.criterion() == pytest.approx(np.mean(W * (Y - held_out) ** 2))


def test_average_coefficients_are_exact_when_they_are_linear_in_z():
    fit = npscoef("y ~ x | z", T.assign(y=1 + T.z + (2 - 3 * T.z) * T.x), bws=0.4)
    assert_allclose(fit.params, [1 + T.z.mean(), 2 - 3 * T.z.mean()], atol=3e-3)


@pytest.mark.parametrize(("method", "response"), [("ichimura", "y"), ("kleinspady", "b")])
def test_the_index_fit_and_criterion(method, response):
    fit = npindex(f"{response} ~ x + z", T, method=method, beta=[1, 1.5], bws=0.4, weights="w")
    y, weights = T[response].to_numpy(float), gaussian(T.x + 1.5 * T.z, 0.4) * W
    assert_allclose(fit.fittedvalues, normalised(weights) @ y, atol=1e-12)
    p = normalised(weights * (1 - np.eye(len(T)))) @ y
    losses = (y - p) ** 2 if method == "ichimura" else -np.log(np.where(y == 1, p, 1 - p))
    assert fit.criterion() == pytest.approx(np.mean(W * losses))
    slope = (fit.predict(T.assign(z=T.z + 1e-5)) - fit.predict(T.assign(z=T.z - 1e-5))) / 2e-5
    assert_allclose(fit.gradients.z, slope, atol=1e-6)


@pytest.mark.parametrize("method", LOSSES)
@pytest.mark.parametrize(
    ("family", "order", "bandwidth", "cluster"),
    [("gaussian", 2, None, None), ("gaussian", 4, 1.0, None), ("quartic", 2, None, "id")],
)
def test_the_index_gradient_matches_differences(method, family, order, bandwidth, cluster):
    sample = npindex("b ~ x + z + d", T, beta=[1, 1, 1], bws=1, weights="w", cluster=cluster)
    search = IndexSearch(
        fit_of(sample).joint_sample, lambda v: Continuous(v, None, family, order, False),
        LOSSES[method], bandwidth,
    )  # fmt: skip
    criterion, point = search.factory(search.sample), np.array([0.9, 0.8, 0.3, -0.4])
    steps = 1e-6 * np.diag([point[0], 1, 1, 1])
    differences = [(criterion(point + s)[0] - criterion(point - s)[0]) / 2e-6 for s in steps]
    assert_allclose(criterion(point)[1](), differences, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"bws": 0.15}, {"ckertype": "epanechnikov", "nmulti": 2}])
def test_the_index_is_found_where_least_squares_sees_nothing(options):
    a, b, c, e = np.random.default_rng(3).normal(size=(4, 300))
    data = {"y": np.cos(a - b + 0.5 * c) + 0.1 * e, "a": a, "b": b, "c": c}
    fit = npindex("y ~ a + b + c", data, **options)
    assert_allclose(fit.params, [1, -1, 0.5], atol=0.05)
    assert fit.bandwidth.values["index"] == options.get("bws", fit_of(fit).selection.values[0])


def test_perfect_separation_has_no_standard_errors():
    fit = npindex("I(x + z > 0) ~ x + z", T, method="kleinspady", beta=[1, 1], bws=0.1)
    assert fit.bse.isna().all()
    assert "separates" in fit.summary().as_text()


def test_a_coarser_form_of_a_linear_term_may_be_smoothed():
    fit = npplreg("y ~ x | C(x > 0)", T, bws=0)
    assert fit.params["x"] == pytest.approx(smf.ols("y ~ x + C(x > 0)", T).fit().params["x"])


def test_classification_counts():
    fit = npindex("b ~ x + z", T, method="kleinspady", beta=[1, 1.5], bws=0.4)
    predicted = fit.fittedvalues > 0.4
    assert_allclose(fit.confusion_matrix(0.4), pd.crosstab(T.b, predicted))
    assert fit.classification(0.4)["sensitivity"] == pytest.approx(predicted[T.b].mean())
    limits = fit.get_prediction().conf_int()
    assert 0 <= limits.min() < limits.max() <= 1


def spline_columns(tensor):
    """Truncated powers, which span the same space as B-splines."""
    x, z = (
        np.column_stack([v**0, v, v**2, np.maximum(v - v.median(), 0) ** 2]) for v in (T.x, T.z)
    )
    return (x[:, :, None] * z[:, None]).reshape(len(T), -1) if tensor else np.hstack([x, z[:, 1:]])


@pytest.mark.parametrize("basis", ["additive", "tensor"])
def test_splines_are_kernel_weighted_least_squares(basis):
    fit = crs("y ~ x + z + g", T, basis=basis, degree=2, segments=2, bws=[0.2], weights="w")
    x, g = spline_columns(basis == "tensor"), T.g.to_numpy()
    weights = np.where(g[:, None] == g, 1, 0.2) * W

    def fitted(weights):
        return (x * [np.linalg.solve(x.T * k @ x, x.T * k @ Y) for k in weights]).sum(axis=1)

    assert_allclose(fit.fittedvalues, fitted(weights), atol=1e-8)
    held_out = fitted(weights * (1 - np.eye(len(T))))
    assert fit.criterion() == pytest.approx(np.mean(W * (Y - held_out) ** 2))
    slope = (fit.predict(T.assign(z=T.z + 1e-6)) - fit.predict(T.assign(z=T.z - 1e-6))) / 2e-6
    assert_allclose(fit.gradients.z, slope, atol=1e-5)


def test_the_correction_of_a_tensor_stops_before_it_swamps_the_effects():
    fit = crs("y ~ x + z + g", T, basis="tensor", degree=2, segments=2, bws=[0.2])
    assert fit.bse.max() < 0.5


def test_a_spline_with_dummies_has_the_errors_of_least_squares():
    options = {"degree": 1, "segments": 1, "basis": "additive", "kernel": False}
    ols = smf.ols("y ~ x + z + g", T).fit()
    robust = crs("y ~ x + z + g", T, **options).get_prediction().se_mean
    assert_allclose(robust, ols.model.fit(cov_type="HC2").get_prediction().se_mean)
    textbook = crs("y ~ x + z + g", T, cov_type="asymptotic", **options)
    assert_allclose(textbook.bse, ols.bse[textbook.bse.index])


@pytest.mark.parametrize("cluster", [None, "id"])
def test_the_spline_gradient_matches_differences(cluster):
    fit = crs(
        "y ~ x + g + d", T, degree=2, segments=2, bws=[0.2, 0.4], weights="w", cluster=cluster
    )
    criterion, point = (
        fit_of(fit).model.criterion("cv.ls", fit_of(fit).sample),
        fit_of(fit).selection.values,
    )
    steps = 1e-5 * np.eye(2)
    differences = [(criterion(point + s)[0] - criterion(point - s)[0]) / 2e-5 for s in steps]
    assert_allclose(criterion(point)[1](), differences, rtol=1e-5)


def test_the_spline_search_finds_interactions_and_wiggles():
    data = table(400)
    noise = 0.1 * np.sin(np.arange(400) ** 2)
    assert crs("y ~ x + z", data.assign(y=data.x * data.z + noise)).basis == "tensor"
    assert crs("y ~ x + z", data.assign(y=np.sin(15 * data.z) + noise)).criterion() < 0.007
    large = table(8100)
    large["y"] = large.x * large.z + np.sin(np.arange(8100) ** 2)
    assert crs("y ~ x + z", large).basis == "tensor"
    best = min(
        crs("y ~ z", T, degree=degree, segments=segments).criterion()
        for degree in (1, 2, 3)
        for segments in range(1, 8)
    )
    assert crs("y ~ z", T).criterion() <= best * (1 + 1e-9)


@pytest.mark.parametrize(
    ("estimator", "formula", "options", "message"),
    [
        (npplreg, "y ~ x + I(z**2) | z", {}, "not identified"),
        (npplreg, "y ~ copy | g", {"bws": 0}, "Nothing is left"),
        (npplreg, "y ~ x + d | z", {"bws": [[1], [1]]}, "a row for each"),
        (npscoef, "y ~ x - 1 | z", {}, "intercept"),
        (npindex, "y ~ x + z", {"method": "kleinspady"}, "0 and 1"),
        (npindex, "y ~ x + z", {"beta": [2, 1]}, "with 1 for 'x'"),
        (npindex, "I(0 * y) ~ x + z", {}, "constant"),
        (npindex, "y ~ d + g", {}, "dummies alone"),
        (npindex, "y ~ x + z", {"bwmethod": "cv.aic"}, "no option"),
        (crs, "y ~ x + z", {"degree": [3]}, "one value for each"),
        (crs, "y ~ copy", {"degree": 3}, "do not determine"),
        (crs, "y ~ x + z", {"degree": 3, "segments": 900, "basis": "tensor"}, "too large"),
        (crs, "y ~ x", {"ckertype": "uniform"}, "no option"),
    ],
)
def test_refusals(estimator, formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator(formula, T.assign(copy=1.0 * (T.g == "b")), **options)
