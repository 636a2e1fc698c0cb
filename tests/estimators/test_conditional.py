"""npcdens, npcdist, npqreg and npconmode."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from npreg import npcdens, npcdist, npconmode, npqreg, npudens, npudist
from npreg.inference import kernel_means as density_inference
from npreg.results.base import fit_of
from tests import density_oracle as oracle

DATA = oracle.mixed_data()
NEW = oracle.mixed_data(12, seed=1)
GIVEN = {"x": 0.6, "g": 0.3, "o": 0.5}
BWS = {"y": 0.35} | GIVEN
MODEL = "y ~ x + g + o"
CONTINUOUS = [npcdens, npcdist, npqreg]


@pytest.mark.parametrize("cluster", [None, "c"])
@pytest.mark.parametrize("estimator", [npcdens, npcdist])
def test_estimates_and_errors_equal_the_oracle(estimator, cluster):
    outcomes, given = {"y": 0.35, "o": 0.2}, {"x": 0.6, "g": 0.3}
    fit = estimator("y + o ~ x + g", DATA, bws=outcomes | given, weights="w", cluster=cluster)
    mean, influence = oracle.estimate(
        DATA, NEW, outcomes, given, DATA["w"].to_numpy(), integral=estimator is npcdist
    )
    units = influence.reshape(12, -1, 4 if cluster else 1).sum(axis=2)
    frame = fit.get_prediction(NEW).summary_frame()
    np.testing.assert_allclose(frame["mean"], mean, rtol=1e-10)
    np.testing.assert_allclose(frame["mean_se"] ** 2, units.var(axis=1, ddof=1) * units.shape[1])


@pytest.mark.parametrize("estimator", CONTINUOUS)
def test_errors_from_squared_kernels_equal_those_from_pairs(estimator, monkeypatch):
    fit = estimator(MODEL, DATA, bws=BWS, weights="w")
    by_pairs = fit.get_prediction(NEW).summary_frame().filter(like="_se")
    monkeypatch.setattr(density_inference, "_BLOCK_PAIRS", 1)
    monkeypatch.setattr(density_inference, "_FEW_PAIRS", 1)
    by_sums = fit.get_prediction(NEW).summary_frame().filter(like="_se")
    fitted = estimator.__name__ not in ("npudens", "npcdens")  # the squared integral is a fit
    np.testing.assert_allclose(by_sums, by_pairs, rtol=1e-4 if fitted else 1e-8)


@pytest.mark.parametrize("estimator", CONTINUOUS)
def test_gradients_are_slopes_and_differences(estimator):
    fit, upper = estimator(MODEL, DATA, bws=BWS), np.maximum(DATA["o"].to_numpy(int), 1)

    def at(**changes):
        return fit.predict(DATA.assign(**changes))

    expected = {
        "x": (at(x=DATA["x"] + 1e-4) - at(x=DATA["x"] - 1e-4)) / 2e-4,
        "g": at() - at(g=0),
        "o": at(o=upper) - at(o=upper - 1),
    }
    pd.testing.assert_frame_equal(fit.gradients, pd.DataFrame(expected), atol=1e-6)


@pytest.mark.parametrize("estimator", [npcdens, npcdist])
def test_gradient_errors_follow_from_moving_each_rows_weight(estimator):
    data = DATA[:25]

    def gradients(weights):
        fit = estimator(MODEL, data, bws=BWS, weights=weights)
        return np.concatenate(
            [fit_of(fit).mean.estimate(fit._rows(NEW).values, k) for k in (1, 2, 3)]
        )

    moves = [(gradients(1 + 1e-7 * row) - gradients(None)) / 1e-7 for row in np.eye(25)]
    errors = estimator(MODEL, data, bws=BWS).get_gradients(NEW).summary_frame()["mean_se"]
    np.testing.assert_allclose(errors, np.std(moves, axis=0, ddof=1) * 5, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("estimator", CONTINUOUS)
def test_every_covariance_type_gives_errors_of_one_size(estimator):
    data, at = oracle.mixed_data(600), {"y": [0.3], "x": [0.0]}

    def errors(**options):
        fit = estimator("y ~ x", data, bws=[0.15, 0.25], **options)
        return [fit.get_prediction(at).se_mean, fit.get_gradients(at)["x"].se_mean]

    drawn = {"cov_type": "bootstrap", "nboot": 49}
    for options in ({"cov_type": "asymptotic"}, drawn, drawn | {"bootstrap": "pairs"}):
        np.testing.assert_allclose(errors(**options), errors(), rtol=0.35)


@pytest.mark.parametrize("options", [{}, {"ckertype": "quartic"}, {"bounds": {"share": (0, 1)}}])
def test_density_cdf_quantile_and_sample_agree(options):
    fit = npcdens("share ~ x + g", DATA, bws=[0.2, 1.5, 0.3], **options)
    edges = pd.DataFrame({"share": np.linspace(-2, 3, 2501), "x": 0.5, "g": 1})
    mass = np.cumsum(fit.predict(edges.assign(share=edges["share"] + 0.001))) * 0.002
    np.testing.assert_allclose(fit.cdf(edges)[1:], mass[:-1], atol=1e-5)
    assert mass.iloc[-1] == pytest.approx(1, abs=1e-5)
    for p, column in fit.quantile([0.01, 0.7], NEW[["x", "g"]]).items():
        np.testing.assert_allclose(fit.cdf(NEW.assign(share=column)), p)
    many = DATA.loc[DATA.index.repeat(30), ["x", "g"]].reset_index(drop=True)
    assert stats.kstest(fit.cdf(many.join(fit.sample(many))), "uniform").pvalue > 0.001


def test_quantiles_invert_the_distribution_and_never_cross():
    taus, distribution = [0.9, 0.001, 0.5], npcdist(MODEL, DATA)
    fit = npqreg(MODEL, DATA, tau=taus, bws=distribution.bandwidth)
    for tau, column in fit.predict(NEW).items():
        np.testing.assert_allclose(distribution.predict(NEW.assign(y=column)), tau)
    assert fit.fittedvalues[0.001].min() < DATA["y"].min()
    assert fit.get_gradients(NEW, "x").summary_frame().index.names[:2] == ["tau", "term"]
    np.testing.assert_allclose(fit.resid[0.5], DATA["y"] - fit.fittedvalues[0.5])
    rough = npqreg("y ~ x", DATA, tau=np.linspace(0.02, 0.98, 25), bws=[0.05, 0.5], ckerorder=4)
    assert (np.diff(rough.predict(NEW), axis=1) >= 0).all()


def test_mode_takes_the_largest_probability():
    fit = npconmode("g ~ y + x", DATA.assign(g=DATA["g"].astype(int)), bws=[0.1, 0.4, 0.6])
    chances = fit.predict_proba()
    for level in range(3):
        expected = oracle.estimate(DATA, DATA.assign(g=level), {"g": 0.1}, {"y": 0.4, "x": 0.6}, 1)
        np.testing.assert_allclose(chances[level], expected[0])
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert fit.fittedvalues.tolist() == chances.idxmax(axis=1).tolist()
    table = pd.crosstab(DATA["g"], fit.fittedvalues).to_numpy()
    np.testing.assert_array_equal(fit.confusion_matrix(), table)
    assert fit.accuracy == table.trace() / 80
    errors = table[~np.eye(3, dtype=bool)] / 80
    assert fit.mcfadden == pytest.approx(fit.accuracy - errors @ errors)
    assert fit.get_prediction().summary_frame().loc[2, "mean"].equals(chances[2])


@pytest.mark.parametrize("estimator", [*CONTINUOUS, npconmode])
def test_missing_and_distant_rows(estimator):
    model, at = "g ~ x" if estimator is npconmode else "y ~ x", {"y": [0] * 3, "x": [0, None, 100]}
    assert estimator(model, DATA, bws=[0.3, 0.3]).predict(at).isna().tolist() == [0, 1, 0]
    compact = estimator(model, DATA, bws=[0.3, 0.3], ckertype="epanechnikov")
    with pytest.warns(UserWarning, match="NaN at 1 of 2 rows"):
        assert compact.predict(at).isna().tolist() == [0, 1, 1]
    with pytest.warns(UserWarning, match="NaN at 1 of 2 rows"):
        frame = compact.get_prediction(at).summary_frame()[:3]
    assert frame["mean_ci_upper"].isna().tolist() == [0, 1, 1]
    assert frame["extrapolated"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("estimator", [*CONTINUOUS, npconmode])
def test_units_row_order_and_pickling_change_nothing(estimator):
    model = "g ~ y + x" if estimator is npconmode else "y ~ x + g"
    fit = estimator(model, DATA)
    assert "Bandwidth Method" in fit.summary().as_text()
    assert pickle.loads(pickle.dumps(fit)).predict(NEW).equals(fit.predict(NEW))
    moved = estimator(model, DATA[::-1].assign(y=1e6 * DATA["y"] + 1e7))
    assert moved.bandwidth.values["y"] == pytest.approx(1e6 * fit.bandwidth.values["y"], rel=1e-3)


@pytest.mark.parametrize("estimator", [npcdens, npcdist])
def test_repeated_rows_are_left_out_together(estimator):
    once, thrice = (estimator("y ~ x", pd.concat([DATA] * k)) for k in (1, 3))
    np.testing.assert_allclose(thrice.bandwidth.values, once.bandwidth.values, rtol=0.05)
    assert [guard.code for guard in thrice.bandwidth.guards] == ["tied_values"]


@pytest.mark.parametrize(
    ("call", "kind", "columns"),
    [
        (lambda: npudens("~ x + z", DATA, bwmatrix="covariance"), "contour", {"x", "z", "mean"}),
        (lambda: npudens("~ x + z", DATA, bwmatrix="covariance"), "criterion", {"bandwidth"}),
        (lambda: npudist("~ x + o", DATA), "fit", {"ecdf", "mean_ci_lower"}),
        (lambda: npcdens("y ~ x + g", DATA), "heatmap", {"y", "x", "mean"}),
        (lambda: npcdist("y ~ x + g", DATA), "gradient", {"mean_ci_lower"}),
        (lambda: npqreg("y ~ x + g", DATA, tau=[0.2, 0.8]), "fan", {0.2, 0.8}),
        (lambda: npqreg("y ~ x", DATA, tau=[0.2, 0.8]), "fit", {"curve", "mean"}),
        (lambda: npconmode("g ~ y", DATA), "fit", {"curve", "mean"}),
    ],
)
def test_plots_draw_what_plot_data_holds(call, kind, columns):
    from matplotlib.figure import Figure

    fit, figure = call(), Figure()
    assert columns <= set(fit.plot_data(kind, points=9))
    assert fit.plot(kind, ax=figure.subplots(1, 2), points=9).axes[0].has_data()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: npcdist("g ~ x", DATA), "'g' is unordered"),
        (lambda: npqreg("o ~ x", DATA), "continuous response"),
        (lambda: npqreg("y ~ x", DATA, tau=50), "strictly between 0 and 1"),
        (lambda: npqreg("y ~ x", DATA, tau=[0.5, 0.5]), "repeats"),
        (lambda: npcdens("y ~ x", DATA.assign(y=2.0)), "'y' is constant"),
        (lambda: npconmode("g ~ x", DATA.assign(g="a")), "'g' is constant"),
        (lambda: npcdens("y ~ share", DATA, bounds={"share": (0, 1)}), "not one of 'y'"),
        (lambda: npcdens("y ~ x", DATA, bws=[1, 1]).get_gradients(terms="y"), "not one of 'x'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
