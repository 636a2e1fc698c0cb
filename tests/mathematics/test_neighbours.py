import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from npreg import Bandwidth, npcdens, npindex, npksum, npplreg, npreg, npscoef, npudens, npudist

TYPES = ["generalized_nn", "adaptive_nn"]
KERNELS = {"gaussian": norm.pdf, "epan2": lambda u: 0.75 * np.maximum(1 - u**2, 0)}


def make_data(n=80, digits=12):
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=n).round(digits), rng.uniform(size=n).round(digits)
    y = np.sin(2 * x) + z + 0.3 * rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "y": y, "w": rng.uniform(1, 3, n)})


def reach(points, column, k):
    return np.sort(np.abs(np.asarray(points)[:, None] - np.unique(column)), axis=1)[:, k]


def kernel_matrix(at, data, ks, bwtype, kernel="gaussian", shift=0.0):
    """K/Πh by target and source; `shift` moves the targets' x with h held constant."""
    matrix = 1.0
    for name, k in ks.items():
        targets, sources = at[name].to_numpy(), data[name].to_numpy()
        adaptive = bwtype == "adaptive_nn"
        h = reach(sources, sources, k) if adaptive else reach(targets, sources, k)[:, None]
        gaps = targets[:, None] + shift * (name == "x") - sources
        matrix = matrix * KERNELS[kernel](gaps / h) / h
    return matrix


@pytest.mark.parametrize("bwtype", TYPES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("n", "digits"), [(80, 12), (1500, 1)], ids=["untied", "tied"])
def test_estimates_equal_the_definition(bwtype, kernel, n, digits):
    data, ks = make_data(n, digits), {"x": 25, "z": 7 if digits == 1 else 40}
    at = data.iloc[:60].assign(x=lambda d: 0.7 * d.x + 0.0123)
    options = {"bws": ks, "bwtype": bwtype, "ckertype": kernel, "weights": "w"}

    def weights(shift=0.0):
        return kernel_matrix(at, data, ks, bwtype, kernel, shift) * data.w.to_numpy()

    def mean(shift):
        return weights(shift) @ data.y.to_numpy() / weights(shift).sum(axis=1)

    density = npudens("~ x + z", data, **options).predict(at)
    np.testing.assert_allclose(density, weights().sum(axis=1) / data.w.sum(), rtol=1e-9)
    fit = npreg("y ~ x + z", data, **options)
    np.testing.assert_allclose(fit.predict(at), mean(0), atol=1e-9)
    np.testing.assert_allclose(fit.smoother_weights(at) @ data.y, mean(0), atol=1e-9)
    if kernel == "gaussian" or bwtype == "adaptive_nn":  # else a row lies on the window's kink
        slopes = fit.get_gradients(at, "x").summary_frame()["mean"]
        np.testing.assert_allclose(slopes, (mean(1e-7) - mean(-1e-7)) / 2e-7, atol=1e-6)


@pytest.mark.parametrize("bwtype", TYPES)
@pytest.mark.parametrize(("n", "digits"), [(80, 12), (1500, 1)], ids=["untied", "tied"])
def test_criteria_equal_the_definition(bwtype, n, digits):
    data, options = make_data(n, digits), {"bws": [9], "bwtype": bwtype}
    matrix, y = kernel_matrix(data, data, {"x": 9}, bwtype), data.y.to_numpy()
    others = matrix * (1 - np.eye(n))
    fit, hat = npreg("y ~ x", data, **options), matrix / matrix.sum(axis=1, keepdims=True)
    assert fit.criterion("cv.ls") == pytest.approx(np.mean((y - others @ y / others.sum(1)) ** 2))
    aic = np.log(np.mean((y - hat @ y) ** 2)) + (n + hat.trace()) / (n - hat.trace() - 2)
    assert fit.criterion("cv.aic") == pytest.approx(aic)
    assert fit.df_model == pytest.approx(hat.trace())
    likelihood = np.log(others.sum(axis=1) / (n - 1)).sum()
    assert npudens("~ x", data, **options).criterion("cv.ml") == pytest.approx(likelihood)


@pytest.mark.parametrize("bwtype", TYPES)
def test_standard_errors_and_averages_use_the_local_weights(bwtype):
    data = make_data()
    options = {"bws": [15], "bwtype": bwtype}
    fit = npreg("y ~ x", data, regtype="ll", **options)
    hat = fit.smoother_weights(data).to_numpy()
    noise = fit.resid.to_numpy() ** 2 / (1 - 2 * hat.diagonal() + (hat**2).sum(axis=1))
    errors = fit.get_prediction().summary_frame().mean_se
    np.testing.assert_allclose(errors, np.sqrt(hat**2 @ noise), rtol=1e-6)
    line = npreg("y ~ x", data.assign(y=1 + 2 * data.x), regtype="ll", **options)
    assert line.params["x"] == pytest.approx(2)


@pytest.mark.parametrize("bwtype", TYPES)
@pytest.mark.parametrize("kernel", ["gaussian", "uniform"])
def test_density_errors_allow_for_random_bandwidths(bwtype, kernel):
    rng, at = np.random.default_rng(0), {"x": np.linspace(-1, 1, 9)}
    options = {"bws": [25], "bwtype": bwtype, "ckertype": kernel}
    fits = [npudens("~ x", {"x": rng.normal(size=300)}, **options) for _ in range(100)]
    spread = np.std([fit.predict(at) for fit in fits], axis=0).mean()
    errors = np.mean([fit.variance(at) ** 0.5 for fit in fits[:20]])
    assert errors == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("bwtype", TYPES)
def test_other_estimators_equal_their_definitions(bwtype):
    data = make_data()
    options, y = {"bws": [20], "bwtype": bwtype}, data.y.to_numpy()
    matrix = kernel_matrix(data, data, {"x": 20}, bwtype)

    def conditional(shift):
        given = kernel_matrix(data, data, {"x": 20}, bwtype, shift=shift)
        return (given * kernel_matrix(data, data, {"y": 15}, bwtype)).sum(1) / given.sum(1)

    fit = npcdens("y ~ x", data, bws={"y": 15, "x": 20}, bwtype=bwtype)
    np.testing.assert_allclose(fit.predict(), conditional(0))
    slopes = (conditional(1e-6) - conditional(-1e-6)) / 2e-6
    np.testing.assert_allclose(fit.gradients.x, slopes, atol=1e-7)

    residuals = data[["z", "y"]] - matrix @ data[["z", "y"]].to_numpy() / matrix.sum(1)[:, None]
    beta = residuals.z @ residuals.y / (residuals.z @ residuals.z)
    assert npplreg("y ~ z | x", data, **options).params["z"] == pytest.approx(beta)
    local = np.polyfit(data.z, y, 1, w=np.sqrt(matrix[0]))[::-1]
    np.testing.assert_allclose(npscoef("y ~ z | x", data, **options).coefficients.iloc[0], local)

    h = reach(data.x, data.x, 20)
    undivided = matrix * (h if bwtype == "adaptive_nn" else h[:, None])
    np.testing.assert_allclose(npksum("~ x", data, **options), undivided.sum(axis=1))


def test_an_adaptive_distribution_function():
    data = make_data()
    x = data.x.to_numpy()
    fit = npudist("~ x", data, bws=[10], bwtype="adaptive_nn")
    expected = norm.cdf((x[:, None] - x) / reach(x, x, 10)).mean(axis=1)
    np.testing.assert_allclose(fit.predict(), expected)


def test_the_default_search_avoids_a_density_of_spikes():
    data = make_data(400)
    assert npudens("~ z", data, bwtype="generalized_nn", guards=False).bandwidth.values.z < 4
    guarded = npudens("~ z", data, bwtype="generalized_nn").bandwidth
    assert guarded.values.z >= 20
    assert "spikes" in guarded.notes[0]


@pytest.mark.parametrize("bwtype", TYPES)
@pytest.mark.parametrize(("estimator", "formula"), [(npreg, "y ~ x"), (npudens, "~ y")])
def test_search_finds_the_best_whole_k(bwtype, estimator, formula):
    data, sign = make_data(), 1 if estimator is npreg else -1
    fit = estimator(formula, data, bwtype=bwtype, guards=False)
    losses = [
        sign * estimator(formula, data, bws=[k], bwtype=bwtype).criterion() for k in range(1, 40)
    ]
    assert fit.bandwidth.values.item() == 1 + np.argmin(losses)


@pytest.mark.parametrize("bwtype", TYPES)
def test_units_order_and_storage_change_nothing(bwtype):
    data = make_data(200, digits=1)
    fit = npreg("y ~ x", data, bwtype=bwtype, regtype="ll")
    moved = npreg("y ~ x", data.assign(x=7 * data.x + 100)[::-1], bwtype=bwtype, regtype="ll")
    stored = npreg("y ~ x", data, bws=Bandwidth.from_json(fit.bandwidth.to_json()))
    for other in (moved, stored, pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(other.predict().sort_index(), fit.predict(), atol=1e-8)
    assert bwtype in fit.summary().as_text()


def test_an_adaptive_density_integrates_to_one():
    fit = npudens("~ x", make_data(), bws=[10], bwtype="adaptive_nn")
    grid = np.linspace(-20, 20, 4001)
    assert np.trapezoid(fit.predict({"x": grid}), grid) == pytest.approx(1)


@pytest.mark.parametrize("bwtype", TYPES)
def test_tied_rows_count_as_one_neighbour(bwtype):
    data = {"x": np.repeat([1, 2, 3, 4], 5)}
    density = npudens("~ x", data, bws=[3], bwtype=bwtype).predict({"x": [2, 2 + 1e-9]})
    assert density[0] == pytest.approx(density[1])
    for k in (5, 0, 1.5, np.nan, np.inf):
        with pytest.raises(ValueError, match=r"'x'.* whole number from 1 to 3"):
            npudens("~ x", data, bws=[k], bwtype=bwtype)


def test_undersmoothing_keeps_k_whole():
    fit = npreg("y ~ x", make_data(), bws=[20], bwtype="adaptive_nn", undersmooth=True)
    assert fit.bandwidth.values.item() == np.ceil(20 * 80 ** (1 / 5 - 2 / 7))


def test_the_criterion_is_plotted_at_whole_k():
    fit = npreg("y ~ x", make_data(), bws=[9], bwtype="generalized_nn")
    ks = fit.plot_data(kind="criterion")["bandwidth"]
    assert (ks.min(), ks.max(), (ks % 1).max()) == (2, 36, 0)


def test_what_has_no_meaning_is_refused():
    data = make_data()
    with pytest.raises(ValueError, match="number of neighbours"):
        npreg("y ~ x", data, bwtype="generalized_nn", bwmethod="scott")
    with pytest.raises(ValueError, match=r"Use 'cv\.ml'"):
        npudens("~ x", data, bwtype="adaptive_nn", bwmethod="cv.ls")
    with pytest.raises(ValueError, match=r"not for this estimator\. Use bwtype='fixed'"):
        npudist("~ x", data, bwtype="generalized_nn")
    with pytest.raises(ValueError, match="no distribution function"):
        npudens("~ x", data, bws=[9], bwtype="generalized_nn").cdf()
    with pytest.raises(ValueError, match="need bwtype='fixed'"):
        npudens("~ z", data, bwtype="adaptive_nn", bounds={"z": (0, 1)})
    with pytest.raises((TypeError, ValueError), match="bwtype"):
        npindex("y ~ x + z", data, bwtype="adaptive_nn")
