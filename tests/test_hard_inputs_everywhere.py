"""Hard inputs in the estimators beyond `npreg` and `npudens`, each with its right answer."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.datasets import fair

from npreg import (
    DoubtfulResultWarning,
    crs,
    npcdens,
    npcdist,
    npindex,
    npplreg,
    npqreg,
    npreg,
    npscoef,
    npudens,
    npudist,
)

i = np.arange(1, 41)
B = pd.DataFrame({"x": i / 10, "z": np.cos(3 * i), "g": np.resize(list("abc"), 40)})
B["y"] = np.sin(2 * B.x) + 0.3 * np.sin(i**2) + 0.5 * B.z
AFFAIRS = fair.load_pandas().data.sample(300, random_state=1)
REGRESSIONS = {
    "lc": partial(npreg, "y ~ x + z"),
    "ll": partial(npreg, "y ~ x + z", regtype="ll"),
    "npplreg": partial(npplreg, "y ~ z | x"),
    "npscoef": partial(npscoef, "y ~ z | x"),
    "npindex": partial(npindex, "y ~ x + z"),
    "crs": partial(crs, "y ~ x + z"),
}
regressions = pytest.mark.parametrize("model", REGRESSIONS.values(), ids=REGRESSIONS)


def test_a_mass_at_zero_does_not_blur_quantiles():
    fit = npqreg("affairs ~ age", AFFAIRS, tau=[0.1, 0.4])
    assert (AFFAIRS.affairs == 0).mean() > 0.6
    assert fit.fittedvalues.mean().abs().max() < 0.1
    assert "affairs is heaped" in fit.bandwidth.notes[0]


def test_a_mass_at_zero_does_not_blur_a_distribution():
    at = np.array([-0.5, 0.3, 1.1])
    shares = (AFFAIRS.affairs.to_numpy()[:, None] <= at).mean(axis=0)
    assert_allclose(npudist("~ affairs", AFFAIRS).predict({"affairs": at}), shares, atol=0.01)
    assert npudist("~ affairs", AFFAIRS, guards=False).bandwidth.values.iloc[0] > 1


def test_splines_leave_repeated_rows_out_together():
    thrice = pd.concat([B] * 3)
    fit, clustered = crs("y ~ x + z", thrice), crs("y ~ x + z", thrice, cluster=np.tile(i, 3))
    for each in (fit, crs("y ~ x + z", thrice, bws=fit.bandwidth)):
        assert_allclose(each.fittedvalues, clustered.fittedvalues)
        assert_allclose(each.bse, clustered.bse)
        assert "share their errors" in each.bandwidth.notes[0]


def test_splines_name_collinear_columns():
    with pytest.raises(ValueError, match=r"\['x', 'z'\] are collinear"):
        crs("y ~ x + z", B.assign(z=2 * B.x))


@pytest.mark.parametrize("name", ["lc", "ll", "npplreg", "npscoef", "crs"])
def test_a_constant_response_has_no_error(name):
    table = REGRESSIONS[name](B.assign(y=5.0)).get_prediction().summary_frame()
    assert_allclose(table["mean"], 5)
    assert_allclose(table["mean_se"], 0, atol=1e-12)


@pytest.mark.parametrize("ckertype", ["epan2", "uniform"])
def test_empty_windows_do_not_win_a_tie(ckertype):
    assert npreg("z ~ x", B, ckertype=ckertype).df_model < 5
    assert npplreg("y ~ z | x", B, ckertype=ckertype).params["z"] == pytest.approx(0.5, abs=0.06)


@regressions
@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("unit", [1e-140, 1e140])
def test_extreme_units_change_no_inference(model, column, unit):
    plain, scaled = model(B), model(B.assign(**{column: B[column] * unit}))
    assert scaled.rsquared == pytest.approx(plain.rsquared, rel=1e-3)
    assert_allclose(scaled.pvalues, plain.pvalues, atol=1e-3)
    tables = [fit.get_gradients().summary_frame() for fit in (plain, scaled)]
    widths = [(table.mean_ci_upper - table.mean_bc) / table.mean_bc_se for table in tables]
    assert_allclose(*widths, rtol=1e-2)


@pytest.mark.parametrize(
    ("model", "formula", "bws"),
    [
        (npcdens, "y ~ x", [0.3, 0.2]),
        (npcdist, "y ~ x", [0.3, 0.2]),
        (npqreg, "y ~ x", [0.3, 0.2]),
        (npplreg, "y ~ z | x", [0.2]),
        (npscoef, "y ~ z | x", [0.2]),
        (partial(npindex, beta=[1, 0]), "y ~ x + z", [0.2]),
    ],
)
def test_weights_that_cancel_give_nan(model, formula, bws):
    gapped = B.drop(range(14, 22))
    new = pd.DataFrame({"x": np.linspace(1.4, 2.3, 50), "z": 0.0, "y": 0.0})
    u = (new.x.to_numpy()[:, None] - gapped.x.to_numpy()) / 0.2
    weights = (3 - u**2) * np.exp(-(u**2) / 2)
    cancel = weights.sum(axis=1) ** 2 < 0.5 * (weights**2).sum(axis=1)
    fit = model(formula, gapped, bws=bws, ckerorder=4)
    with pytest.warns(UserWarning, match=f"NaN at {cancel.sum()} of 50"):
        found = fit.predict(new), fit.get_prediction(new).summary_frame()["mean"]
    for each in found:
        assert each.isna().tolist() == cancel.tolist()


@pytest.mark.parametrize("formula", ["y ~ x + z + g", "shifted ~ x + g"])
def test_the_reference_level_does_not_steer_the_index_search(formula):
    data = B.assign(shifted=B.y + B.g.map({"a": 0, "b": 1, "c": 3}))
    renamed = data.assign(g=B.g.map({"a": "z", "b": "m", "c": "a"}))
    assert_allclose(*(npindex(formula, each).fittedvalues for each in (data, renamed)), atol=5e-3)


def test_a_coefficient_that_only_moves_groups_apart_has_no_error():
    apart = npindex("y ~ x + z + d", B.assign(d=B.g == "a"), beta=[1, 0.5, 100], bws=[0.4])
    assert apart.bse.isna().tolist() == [False, False, True]
    assert "reveals d[T.True]" in " ".join(apart.summary().as_text().split())


def test_an_index_scaled_by_an_irrelevant_column_says_so():
    noise, x, e = np.random.default_rng(1).normal(size=(3, 300))
    data = {"y": x + e, "x": x, "noise": noise}
    for formula, weak in ("y ~ noise + x", True), ("y ~ x + noise", False):
        assert ("stronger" in npindex(formula, data).summary().as_text()) == weak


def test_a_smooth_time_series_keeps_its_linear_coefficient():
    steps, x = np.random.default_rng(0).normal(size=(2, 200))
    trend = steps.cumsum().cumsum()
    fit = npplreg("y ~ x | t", {"y": 0.5 * x + 3 * trend, "x": x, "t": np.arange(200)})
    # At so small a bandwidth, Robinson's estimator is least squares on second differences.
    differenced = np.polyfit(*(np.diff(each, 2) for each in (x, 0.5 * x + 3 * trend)), 1)[0]
    assert fit.params["x"] == pytest.approx(differenced, abs=2 * fit.bse["x"])
    assert 0.01 < fit.bse["x"] < 0.3
    assert fit.df_model < 30


def test_a_fit_through_every_row_says_so():
    walk = np.random.default_rng(0).normal(size=200).cumsum().cumsum()
    fit = npreg("y ~ t", {"y": walk, "t": np.arange(200)}, guards=False)
    with pytest.warns(DoubtfulResultWarning, match="runs through nearly every row"):
        fit.predict()
    assert "runs through nearly every row" in fit.summary().as_text()


@pytest.mark.parametrize(
    ("x", "options"), [(8.0, {}), (1.45, {"cluster": i // 10})], ids=["row", "cluster"]
)
def test_an_estimate_from_one_unit_has_the_error_of_one_draw(x, options):
    fit = npcdist("y ~ x", B, bws=[0.3, 0.05], **options)
    found = fit.get_prediction({"y": [0.0 if options else 1.0], "x": [x]}).summary_frame().iloc[0]
    assert found.mean_se == pytest.approx(np.sqrt(found["mean"] * (1 - found["mean"])), rel=1e-3)
    median = npqreg("y ~ x", B, bws=[0.3, 0.05], **options)
    for each in median.get_prediction({"x": [x]}), median.get_gradients({"x": [x]}):
        assert (each.summary_frame()[["mean_se", "mean_bc_se"]] > 0.3).all(axis=None)


def test_weights_that_cancel_for_a_linear_column_give_nan():
    gapped = B.drop(range(14, 22))
    new = pd.DataFrame({"x": np.linspace(1.4, 2.3, 50), "z": 0.0})
    with pytest.warns(UserWarning, match="NaN at"):
        found, expected = (
            npplreg("y ~ z | x", gapped, bws=[[h], [0.2]], ckerorder=4).predict(new)
            for h in (1.0, 0.2)
        )
    assert found.isna().tolist() == expected.isna().tolist()


@pytest.mark.parametrize("bandwidth", [0.01, 0.5])
def test_an_index_coefficient_adds_one_degree_of_freedom(bandwidth):
    fit = npindex("y ~ x + z", B, beta=[1, 0.5], bws=[bandwidth])
    link = npreg("y ~ v", B.assign(v=fit.index_values), bws=[bandwidth])
    assert fit.df_model == pytest.approx(link.df_model + 1)


def test_a_search_starts_over_where_more_rows_spoil_the_subsamples_optima():
    rng = np.random.default_rng(11)
    x, g = rng.uniform(-2, 2, (1000, 2)), rng.integers(0, 3, 1000)
    y = np.sin(1.5 * x[:, 0]) + np.cos(x[:, 1]) / 2 + 0.3 * g + rng.normal(0, 0.5, 1000)
    fit = npcdens("y ~ x + C(g)", {"y": y, "x": x[:, 0], "g": g}, ckerorder=4)
    assert np.isfinite(fit.criterion())


def test_a_mass_at_zero_does_not_spike_a_density():
    data = {"y": np.random.default_rng(0).uniform(-1, 1, 600).clip(0)}
    fit = npudens("~ y", data)
    positive = npudens("~ y", {"y": data["y"][data["y"] > 0]})
    assert fit.bandwidth.values["y"] == pytest.approx(positive.bandwidth.values["y"], rel=1e-3)
    assert "y is heaped" in fit.bandwidth.notes[0]


def test_collinear_resamples_of_a_spline_give_an_error_of_the_right_order():
    few = B[:8].assign(z=[0, 0, 0, 0, 1, 1, 1, 1.0], v=[0, 0, 0, 1, 1, 1, 1, 1.0])
    fit = partial(crs, "y ~ x + z + v", few, degree=1, segments=1, basis="additive")
    assert 0.2 < fit(cov_type="bootstrap", bootstrap="pairs").bse["x"] / fit().bse["x"] < 5


def test_a_mass_at_zero_does_not_blur_an_adaptive_distribution():
    y = np.random.default_rng(0).normal(size=300).clip(0)
    found = npudist("~ y", {"y": y}, bwtype="adaptive_nn").predict({"y": [-0.2, 0.3]})
    assert_allclose(found, [0, (y <= 0.3).mean()], atol=0.01)
