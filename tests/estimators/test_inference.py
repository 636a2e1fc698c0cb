import csv
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.iolib.summary2 import summary_col

from npreg import npreg
from npreg.inference import sandwich
from tests import smoother_oracle as oracle
from tests.smoother_oracle import BWS, DESIGNS, FORMULA, sample

NEW = pd.DataFrame({"x": [-0.8, 0.0, 0.5], "z": [0.3, -1.0, 0.0], "g": ["a", "b", "c"]})


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("regtype", ["lc", "ll"])
def test_errors_and_intervals_equal_dense_algebra(regtype, design):
    data = sample().assign(y=lambda d: d.y + 0.3 * np.sin(d.school))
    frame = npreg(FORMULA, data, bws=BWS, regtype=regtype, **design).get_prediction(NEW)
    frame, units = frame.summary_frame(0.1), oracle.membership(data, design)
    for kind, column in (regtype, "mean"), ("corrected", "mean_bc"):
        weights = oracle.weights(data, NEW, design, kind)
        se = np.linalg.norm(weights * oracle.residuals(data, design, kind) @ units.T, axis=1)
        assert_allclose(frame[column], weights @ data.y, rtol=1e-8)
        assert_allclose(frame[f"{column}_se"], se, rtol=1e-7)
    errors, shares = oracle.residuals(data, design, "corrected"), oracle.shares(data, design)
    products = np.outer(errors, errors)[units.T @ units > np.eye(len(data))]
    rho = max(products.mean() / np.mean(errors**2), 0) if len(products) else 0

    def satterthwaite(weights):
        parts = (1 - rho) * weights**2 @ units.T + rho * (weights @ units.T) ** 2
        return parts.sum(axis=1) ** 2 / (parts**2).sum(axis=1)

    typical = satterthwaite(weights / shares) / (len(data) * shares @ shares) ** 2
    df = np.minimum(satterthwaite(weights), typical)
    assert_allclose(frame.mean_ci_upper - frame.mean_bc, stats.t.ppf(0.95, df) * se, rtol=1e-7)


@pytest.mark.parametrize("design", DESIGNS)
def test_gradients_and_average_effects_equal_dense_algebra(design):
    data = sample().eval("y = y + 3 * x**2")  # slopes must differ by more than their noise
    fit, y = npreg(FORMULA, data, bws=BWS, regtype="ll", **design), data.y.to_numpy()
    shares, units = oracle.shares(data, design), oracle.membership(data, design)
    errors = oracle.residuals(data, design, "corrected")
    at_a, at_b = (oracle.weights(data, data.assign(g=g), design, "corrected") for g in "ab")
    slopes = oracle.weights(data, data, design, "corrected", slope=True)

    gradients = fit.get_gradients().summary_frame()
    assert_allclose(gradients.loc["x", "mean"], fit.gradients.x)
    for term, rows, weights in ("x", data.g != "", slopes), ("g", data.g == "b", at_b - at_a):
        se = np.linalg.norm(weights * errors @ units.T, axis=1)
        assert_allclose(gradients.loc[term].mean_bc_se[rows], se[rows], rtol=1e-6)

    effects, names = np.array([slopes, at_b - at_a]), ["x", "g[T.b]"]
    means = effects @ y @ shares
    noise = shares @ effects * errors @ units.T
    spread = (effects @ y - means[:, None]) * shares
    by_chance = shares**2 @ slopes**2 @ errors**2
    assert 0 < by_chance < spread[0] @ spread[0]
    spread[0] *= np.sqrt(1 - by_chance / (spread[0] @ spread[0]))
    spread = spread @ units.T
    assert_allclose(fit.params[names], means, rtol=1e-7)
    assert_allclose(fit.cov_params().loc[names, names], noise @ noise.T + spread @ spread.T, 1e-6)
    assert_allclose(fit.t_test("x = 0").pvalue, fit.pvalues["x"])
    assert_allclose(fit.df_model, np.trace(oracle.weights(data, data, design, "ll")))


@pytest.mark.parametrize("regtype", ["lc", "ll"])
@pytest.mark.parametrize("spread", [0, 1.5], ids=["equal weights", "very unequal weights"])
@pytest.mark.parametrize("exact_share", [0.0, 0.5])
def test_moments_give_the_intervals_that_weights_give(regtype, spread, exact_share, monkeypatch):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=8000), {"x": np.linspace(-3, 3, 60)}
    data = {"x": x, "y": np.sin(x) + rng.normal(size=8000), "w": rng.lognormal(0, spread, 8000)}

    def frames():
        fit = npreg("y ~ x", data, bws=[0.2], regtype=regtype, weights="w")
        parts = fit.get_prediction(new).summary_frame(), fit.get_gradients(new).summary_frame()
        return pd.concat(parts).eval("width = mean_ci_upper - mean_ci_lower")

    dense = frames()
    monkeypatch.setattr(sandwich, "_DENSE_PAIRS", exact_share * 60 * 8000)
    quick, errors = frames(), ["mean_se", "mean_bc_se"]
    assert_allclose(quick[errors], dense[errors], rtol=1e-6)
    if exact_share:
        assert_allclose(quick.width, dense.width, rtol=0.03)
    else:  # with no exact degrees of freedom at all, the rough ones must still be of use
        assert np.median(np.abs(np.log(quick.width / dense.width))) < 0.03


def test_small_tiles_keep_clusters_whole(monkeypatch):
    fit = npreg(FORMULA, sample(), bws=BWS, cluster="school")
    whole = fit.get_prediction(NEW).summary_frame(uniform=True)
    monkeypatch.setattr(sandwich, "_TILE_NUMBERS", 32 * 7)
    pd.testing.assert_frame_equal(fit.get_prediction(NEW).summary_frame(uniform=True), whole)


def test_local_constant_limits_are_cell_means_and_the_mean():
    data = sample().round({"x": 0})
    narrow = npreg("y ~ x + g", data, bws=[1e-3, 0])
    assert_allclose(narrow.fittedvalues, data.groupby(["x", "g"]).y.transform("mean"))
    wide = npreg("y ~ x + g", data, bws=[np.inf, 2 / 3])
    assert_allclose(wide.fittedvalues, data.y.mean())
    assert_allclose(wide.get_prediction(NEW).se_mean, data.y.sem())


def test_wide_local_linear_is_ols_with_hc2_errors():
    data = sample()
    fit = npreg("y ~ x + z", data, bws=[np.inf, np.inf], regtype="ll")
    ols = smf.ols("y ~ x + z", data).fit(cov_type="HC2")
    assert_allclose(fit.get_prediction(NEW).se_mean, ols.get_prediction(NEW).se_mean, rtol=1e-6)
    assert_allclose(fit.get_gradients(NEW)["x"].se_mean, ols.bse["x"], rtol=1e-6)


def test_effects_of_a_linear_mean_are_exact_even_with_factors_smoothed():
    data = sample().assign(d=lambda d: 5.0 * (d.school % 2))
    data["y"] = 2 * data.x + 0.1 * data.d + 0.7 * (data.g == "c")
    fit = npreg("y ~ x + d + g", data, bws=[0.3, 4, 0.5])
    assert_allclose(fit.params, [2, 0.5, 0, 0.7], atol=1e-8)  # d's effect is from 0 to 5


@pytest.mark.parametrize("design", DESIGNS)
def test_results_ignore_row_order_and_the_scale_of_weights(design):
    data = sample()
    shuffled = data.sample(frac=1, random_state=0).assign(w=lambda d: 1000 * d.w)
    options = {"bws": BWS, "cov_type": "bootstrap", "nboot": 49, **design}
    first, second = (npreg(FORMULA, table, **options) for table in (data, shuffled))
    assert_allclose(first.conf_int(), second.conf_int(), rtol=1e-7)


def test_asymptotic_variance_is_the_textbook_formula():
    data, h = sample(), 0.3
    fit = npreg("y ~ x", data, bws=[h], cov_type="asymptotic")

    def kernel(at):
        return stats.norm.pdf((data.x.to_numpy() - at.to_numpy()[:, None]) / h)

    left = np.eye(len(data)) - kernel(data.x) / kernel(data.x).sum(axis=1, keepdims=True)
    squares, near = (left @ data.y) ** 2 / (left**2).sum(axis=1), kernel(NEW.x)
    variance, density = near @ squares / near.sum(axis=1), near.mean(axis=1) / h
    se = np.sqrt(variance / (2 * np.sqrt(np.pi)) / (len(data) * h * density))
    frame = fit.get_prediction(NEW).summary_frame()
    assert_allclose(frame.mean_se, se)
    assert_allclose(frame.mean_ci_upper, frame["mean"] + stats.norm.ppf(0.975) * se)
    assert "not bias-corrected" in fit.summary().as_text()


def test_a_band_over_independent_cells_is_sidaks():
    data = sample(600)
    prediction = npreg("y ~ g", data, bws=[0]).get_prediction(NEW)
    each = 1 - 0.95 ** (1 / 3)
    widths = np.diff(prediction.conf_int(uniform=True)), np.diff(prediction.conf_int(each))
    assert_allclose(*widths, rtol=0.02)


def test_undersmoothing_sends_n_h5_to_zero():
    def shrinkage(n):
        return npreg("y ~ x", sample(n), bws=[1], undersmooth=True).bandwidth.values["x"]

    exponent = np.log(shrinkage(1000) / shrinkage(100)) / np.log(10) - 1 / 5
    assert -1 < exponent < -1 / 5 - 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"bootstrap": "wild", "nboot": 999},
        {"bootstrap": "wild", "nboot": 999, "cluster": "school"},
        {"bootstrap": "pairs", "nboot": 99},
        {"bootstrap": "pairs", "nboot": 99, "cluster": "school", "weights": "w"},
        {"bootstrap": "block", "nboot": 99},
    ],
)
def test_bootstraps_agree_with_the_sandwich(options):
    data, shared = sample(400), {k: v for k, v in options.items() if k in ("cluster", "weights")}
    robust = npreg("y ~ z + g", data, bws=[1.5, 0.2], **shared)
    drawn = npreg("y ~ z + g", data, bws=[1.5, 0.2], cov_type="bootstrap", **options)
    tolerance = 4 / np.sqrt(2 * options["nboot"])  # four Monte Carlo errors
    assert_allclose(drawn.params, robust.params)
    assert_allclose(drawn.bse, robust.bse, rtol=tolerance)
    assert_allclose(*(fit.get_prediction(NEW).se_mean for fit in (drawn, robust)), rtol=tolerance)


def test_block_bootstrap_sees_serial_correlation():
    rng = np.random.default_rng(0)
    data = {"x": rng.random(600), "y": np.convolve(rng.normal(size=609), np.ones(10), "valid")}
    options = {"cov_type": "bootstrap", "bootstrap": "block", "block_length": 40, "nboot": 99}
    block, robust = (npreg("y ~ x", data, bws=[0.3], **o).margins().bse for o in (options, {}))
    assert 2.2 < block.item() / robust.item() < 4  # √10 in the limit


def test_margins_average_corrected_predictions():
    data = sample()
    fit = npreg(FORMULA, data, bws=BWS, weights="w")
    margins = fit.margins(at={"x": [-0.5, 0.5]}, over="g")
    for x in -0.5, 0.5:
        predicted = fit.get_prediction(data.assign(x=x)).summary_frame().mean_bc
        for level, rows in data.groupby("g"):
            expected = np.average(predicted[rows.index], weights=rows.w)
            assert_allclose(margins.params[f"x={x}, g={level}"], expected)
    contrasts = fit.margins(at={"g": ["a", "b", "c"]}).contrasts()
    assert_allclose(contrasts.params, fit.params[2:])
    assert_allclose(contrasts.bse, fit.bse[2:])
    by_side = fit.margins(dydx="z", over=data.x > 0).params
    assert_allclose(np.average(by_side, weights=data.groupby(data.x > 0).w.sum()), fit.params["z"])
    assert "outside the range of the data: x=3" in str(fit.margins(at={"x": [0, 3]}))


def test_margins_set_columns_before_transforms():
    data = sample().assign(size=lambda d: np.exp(d.x))
    logged = npreg("y ~ np.log(size)", data, bws=[0.3]).margins(at={"size": np.exp(0.5)})
    assert_allclose(logged.params, npreg("y ~ x", data, bws=[0.3]).margins(at={"x": 0.5}).params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": {"xx": 1}}, "Did you mean 'x'"),
        ({"at": {"g": "d"}}, "no level 'd'"),
        ({"at": {"x": np.nan}}, "missing value"),
        ({"at": {"x": range(1000)}}, "300"),
        ({"over": "school"}, "pass it as a Series"),
        ({"dydx": "w"}, "dydx='w'"),
    ],
)
def test_margins_refuse_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        npreg(FORMULA, sample(), bws=BWS).margins(**arguments)


def test_summary_reports_effects_and_survives_pickling():
    data = sample()
    fit, near = npreg(FORMULA, data, bws=BWS), oracle.kernel(data, data)
    text, size = fit.summary().as_text(), np.median(near.sum(1) ** 2 / (near**2).sum(1))
    for shown in "g[T.c]", f"{fit.params['x']:.4f}", f"{size:.1f}", "are bias-corrected":
        assert shown in text
    assert pickle.loads(pickle.dumps(fit)).summary().as_text() == text


def test_tables_set_effects_beside_ols():
    from maketables import ETable

    data = sample()
    fits = [smf.ols(FORMULA, data).fit(), npreg(FORMULA, data, bws=BWS)]
    table = summary_col(fits, stars=False).tables[0]
    assert table.loc["g[T.b]"].tolist() == [f"{fit.params['g[T.b]']:.4f}" for fit in fits]
    latex = ETable(fits).make(type="tex")
    line = next(line for line in latex.splitlines() if line.startswith("z"))
    for fit in fits:
        assert f"{fit.params['z']:.3f}" in line
        assert f"{fit.bse['z']:.3f}" in line


def test_names_and_levels_stay_text():
    data = sample().rename(columns={"x": "=1+1", "y": "<b>y</b>"})
    data["g"] = data.g.map({"a": "$a_1$", "b": "<script>", "c": r"\input{c} & 5%"})
    fit = npreg("`<b>y</b>` ~ `=1+1` + g", data, bws=[0.3, 0.2])
    for summary in fit.summary(), fit.margins(at={"=1+1": 0}, over="g").summary():
        assert "&lt;script&gt;" in summary.as_html()
        assert not any(tag in summary.as_html() for tag in ("<script>", "<b>"))
        assert r"\& 5\%" in summary.as_latex()
        assert not any(code in summary.as_latex() for code in (r"\input", "$a_1$"))
        cells = [cell for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row]
        assert any("=1+1" in cell for cell in cells)
        assert not any(cell.startswith("=") for cell in cells)
