"""npudens and npudist: estimates, errors, properties and hard inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from npreg import Bandwidth, npcdist, npudens, npudist
from npreg.inference import kernel_means as density_inference
from tests import density_oracle as oracle

DATA = oracle.mixed_data()
NEW = oracle.mixed_data(30, seed=1)
KERNELS = ["gaussian", "epanechnikov", "epan2", "quartic", "uniform"]
NORMAL_SCORES = stats.norm.ppf((np.arange(50) + 0.5) / 50)


def fourth_order(u):
    return stats.norm.pdf(u) * (3 - u**2) / 2


@pytest.mark.parametrize("cluster", [None, "c"])
@pytest.mark.parametrize(
    ("estimator", "bws", "options"),
    [
        (npudens, {"y": 0.4, "g": 0.2, "o": 0.3}, {}),
        (npudens, {"share": 0.4, "x": 0.5}, {"bounds": {"share": (0, 1)}}),
        (npudist, {"y": 0.4, "o": 0.3}, {}),
    ],
)
def test_estimates_and_errors_equal_the_oracle(estimator, bws, options, cluster):
    fit = estimator(f"~ {' + '.join(bws)}", DATA, bws=bws, weights="w", cluster=cluster, **options)
    mean, influence = oracle.estimate(
        DATA, NEW, bws, {}, DATA["w"].to_numpy(), integral=estimator is npudist, **options
    )
    units = influence.reshape(30, -1, 4 if cluster else 1).sum(axis=2)
    frame = fit.get_prediction(NEW).summary_frame()
    np.testing.assert_allclose(frame["mean"], mean, rtol=1e-10)
    np.testing.assert_allclose(frame["mean_se"] ** 2, units.var(axis=1, ddof=1) * units.shape[1])


def test_intervals_rest_on_the_fourth_order_kernel():
    fit = npudens("~ y + g", DATA, bws=[0.5, 0.2])
    sharp = oracle.estimate(DATA, NEW, {"y": 0.5, "g": 0.0}, {}, 1.0, shape=fourth_order)[0]
    np.testing.assert_allclose(fit.get_prediction(NEW).summary_frame()["mean_bc"], sharp)
    np.testing.assert_allclose(fit.bias(NEW), fit.predict(NEW) - sharp)


def test_an_interval_far_from_the_data_is_not_a_point():
    low, high = npudist("~ x", DATA).get_prediction({"x": [-50]}).conf_int()[0]
    assert low == 0
    assert high == pytest.approx(2 / 80, rel=0.01)


@pytest.mark.parametrize("order", [2, 8])
@pytest.mark.parametrize("kernel", KERNELS[:2])
@pytest.mark.parametrize("estimator", [npudens, npudist])
def test_errors_from_squared_kernels_equal_those_from_pairs(estimator, kernel, order, monkeypatch):
    fit = estimator("~ y + o", DATA, bws=[0.4, 0.2], weights="w", ckertype=kernel, ckerorder=order)
    by_pairs = fit.get_prediction(NEW).summary_frame().filter(like="_se")
    monkeypatch.setattr(density_inference, "_BLOCK_PAIRS", 1)
    monkeypatch.setattr(density_inference, "_FEW_PAIRS", 1)
    by_sums = fit.get_prediction(NEW).summary_frame().filter(like="_se")
    fitted = estimator.__name__ not in ("npudens", "npcdens")  # the squared integral is a fit
    np.testing.assert_allclose(by_sums, by_pairs, rtol=1e-4 if fitted else 1e-8)


def test_asymptotic_interval_is_the_textbook_one():
    fit = npudens("~ x", DATA, bws=[0.4], cov_type="asymptotic")
    frame, density = fit.get_prediction(NEW).summary_frame(), fit.predict(NEW)
    variance = density / (2 * np.sqrt(np.pi) * 80 * 0.4)
    np.testing.assert_allclose(fit.variance(NEW), variance)
    np.testing.assert_allclose(frame["mean_ci_upper"], density + 1.959963985 * np.sqrt(variance))
    fit = npudist("~ x", DATA, bws=[0.4], cov_type="asymptotic")
    share = fit.predict(NEW)
    np.testing.assert_allclose(fit.get_prediction(NEW).se_mean ** 2, share * (1 - share) / 80)


def test_asymptotic_variance_doubles_at_a_bound():
    fit = npudens("~ share", DATA, bws=[0.03], cov_type="asymptotic", bounds={"share": (0, None)})
    at = {"share": [0, 0.5]}
    edge, inside = fit.variance(at) / fit.predict(at)
    assert edge == pytest.approx(2 * inside)


@pytest.mark.parametrize("scheme", ["wild", "pairs", "block"])
def test_bootstraps_agree_with_the_robust_errors(scheme):
    at = {"x": [-1, 0, 1]}
    robust = npudens("~ x", DATA, bws=[0.4]).get_prediction(at)
    drawn = npudens("~ x", DATA, bws=[0.4], cov_type="bootstrap", bootstrap=scheme)
    drawn = drawn.get_prediction(at)
    np.testing.assert_allclose(drawn.se_mean, robust.se_mean, rtol=0.3)
    assert (drawn.conf_int(uniform=True)[:, 1] > drawn.conf_int()[:, 1]).all()


def test_integrated_error_is_near_the_exact_one_for_normal_data():
    n, h = 20_000, 0.25
    error = npudens("~ x", {"x": np.random.default_rng(0).normal(size=n)}, bws=[h]).imse
    scale, smooth = 2 * np.sqrt(np.pi), (1 + h**2) ** -0.5
    assert error.variance == pytest.approx((1 / h - smooth) / (scale * n), rel=0.01)
    assert error.squared_bias == pytest.approx(
        (smooth - 2 * (1 + h**2 / 2) ** -0.5 + 1) / scale, rel=0.25
    )


@pytest.mark.parametrize("bounds", [(None, None), (0, None), (None, 1), (0, 1)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_density_cdf_quantile_and_sample_agree(kernel, bounds):
    fit = npudens("~ share", DATA, bws=[0.4], ckertype=kernel, bounds={"share": bounds})
    edges = np.linspace(-3, 4, 3501)
    mass = np.cumsum(fit.predict({"share": edges[1:] - 0.001})) * 0.002
    cdf = fit.cdf({"share": edges})
    np.testing.assert_allclose(cdf[1:], mass, atol=3e-4)
    np.testing.assert_allclose(cdf.iloc[[0, -1]], [0, 1], atol=1e-12)
    assert (np.diff(cdf) > -1e-12).all()
    shares = [1e-6, 0.1, 0.5, 0.99]
    np.testing.assert_allclose(fit.cdf(fit.quantile(shares)), shares, rtol=1e-8)
    assert stats.kstest(fit.cdf(fit.sample(3000)), "uniform").pvalue > 0.001


def test_probabilities_of_factors_sum_to_one_and_are_drawn():
    fit = npudens("~ g + o", DATA, bws=[0.3, 0.4])
    drawn = fit.sample(50_000).value_counts(normalize=True).reset_index()
    assert fit.predict(drawn).sum() == pytest.approx(1)
    np.testing.assert_allclose(drawn["proportion"], fit.predict(drawn), atol=0.005)


def test_quantile_of_an_ordered_variable_is_the_least_level_that_reaches_p():
    fit = npudens("~ ordered(k)", {"k": [1, 1, 5, 9]}, bws=[0])
    assert fit.quantile([0.2, 0.5, 0.6, 0.9]).tolist() == [1, 1, 5, 9]


def test_bounds_keep_mass_inside_without_halving_the_edge():
    data, bounds = {"x": (np.arange(100) + 0.5) / 100}, {"x": (0, 1)}
    at = {"x": [-0.01, 0, 0.5, 1, 1.01]}
    for fit in (npudens("~ x", data, bws=bws, bounds=bounds) for bws in ([0.1], None)):
        np.testing.assert_allclose(fit.predict(at), [0, 1, 1, 1, 0], atol=1e-6)
    stored = Bandwidth.from_json(fit.bandwidth.to_json())
    assert npudens("~ x", data, bws=stored).predict(at).equals(fit.predict(at))


def test_bounds_hold_on_many_rows():
    data = {"x": np.random.default_rng(0).exponential(size=6000)}
    fit = npudens("~ x", data, bws=[0.2], bounds={"x": (0, None)})
    held_out = fit.fittedvalues * 6000 - stats.norm.pdf([0 * data["x"], 2 * data["x"]], 0, 0.2).sum(
        0
    )
    assert fit.criterion() == pytest.approx(np.log(held_out / 5999).sum(), rel=1e-6)
    assert integrate.simpson(fit.predict({"x": np.arange(0, 15, 0.01)}), dx=0.01) == pytest.approx(
        1
    )


@pytest.mark.parametrize("weights", [None, "w"])
def test_full_matrix_equals_scipy(weights):
    columns = ["x", "z", "y"]
    fit = npudens("~ x + z + y", DATA, bwmatrix="covariance", bws=[0.45], weights=weights)
    theirs = stats.gaussian_kde(DATA[columns].T, 0.45, weights=DATA.get(weights))
    np.testing.assert_allclose(fit.predict(NEW), theirs(NEW[columns].T), rtol=1e-10)
    np.testing.assert_allclose(fit.bandwidth_matrix @ fit.bandwidth_matrix.T, theirs.covariance)
    spread = DATA[columns].T.pipe(np.cov, ddof=0, aweights=DATA.get(weights)) + theirs.covariance
    np.testing.assert_allclose(fit.sample(100_000).cov(), spread, atol=0.03)


@pytest.mark.parametrize("method", [None, "cv.ls", "scott"])
def test_full_matrix_ignores_units_and_formula_order(method):
    fit = npudens("~ x + g + z", DATA, bwmatrix="covariance", bwmethod=method)
    other = npudens("~ I(1000 * z + 5) + x + g", DATA, bwmatrix="covariance", bwmethod=method)
    np.testing.assert_allclose(other.fittedvalues * 1000, fit.fittedvalues, rtol=1e-4)
    assert "covariance" in fit.summary().as_text()


def test_ecdf_counts_rows_and_is_the_limit_of_small_bandwidths():
    fit = npudist("~ x + o", DATA, bws=[1e-9, 0], weights="w")
    for at in (DATA, NEW):
        rows, points = (table[["x", "o"]].to_numpy(float) for table in (DATA, at))
        below = np.average((rows <= points[:, None]).all(axis=2), axis=1, weights=DATA["w"])
        np.testing.assert_allclose(fit.ecdf(at), below, atol=1e-14)
    np.testing.assert_allclose(fit.predict(NEW), below, atol=1e-14)


def test_normal_reference_of_distributions_is_nps():
    data = {"x": NORMAL_SCORES, "y": np.roll(NORMAL_SCORES, 7)}
    spread = stats.iqr(NORMAL_SCORES, scale="normal")
    joint = npudist("~ y + x", data, bwmethod="normal-reference").bandwidth
    np.testing.assert_allclose(joint.values, 1.587 * spread * 50 ** (-1 / 3))
    np.testing.assert_allclose(joint.scale_factors, 1.587)
    given = npcdist("y ~ x", data, bwmethod="normal-reference").bandwidth
    np.testing.assert_allclose(given.values, np.array([1.587, 1.06]) * spread * 50 ** (-1 / 6))


def test_quantiles_leave_the_sample_range():
    fit = npudens("~ x", {"x": [1, 2, 3, 7]}, bws=[1])
    low, high = fit.quantile([0.01, 0.99])
    assert low < 1
    assert high == pytest.approx(7 + stats.norm.ppf(0.96), abs=1e-6)


def test_a_count_has_a_smooth_density_and_a_distribution_in_steps():
    data = {"x": np.repeat([1, 2, 3, 4, 5], [4, 10, 16, 10, 4])}
    fit = npudens("~ x", data)
    assert fit.predict({"x": [3]})[0] == pytest.approx(0.33, abs=0.02)
    assert "heaped" in fit.summary().as_text()
    found = npudist("~ x", data).predict({"x": [0.9, 1, 2.5, 3, 5]})
    np.testing.assert_allclose(found, np.array([0, 4, 14, 30, 44]) / 44, atol=1e-12)


@pytest.mark.parametrize("outlier", [30, 1000])
def test_one_outlier_does_not_flatten_the_density(outlier):
    fit = npudens("~ x", {"x": np.append(NORMAL_SCORES, outlier)})
    assert 0.55 < fit.bandwidth.values["x"] < 0.75


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (npudens, {"bounds": {"share": (0, 1)}}),
        (npudens, {"bwmatrix": "covariance"}),
        (npudist, {}),
    ],
)
def test_row_order_and_pickling_change_nothing(estimator, options):
    fit = estimator("~ share + x", DATA, **options)
    frame = fit.get_prediction(NEW).summary_frame()
    fit.summary()
    shuffled = estimator("~ share + x", DATA[::-1], **options)
    for other in (pickle.loads(pickle.dumps(fit)), shuffled):
        pd.testing.assert_frame_equal(other.get_prediction(NEW).summary_frame(), frame, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: npudist("~ x + g", DATA), "'g' is unordered"),
        (lambda: npudens("~ x", DATA, bounds={"x": (0, None)}), "'x' lies outside its bounds"),
        (lambda: npudens("~ x", DATA, bounds={"y": (0, 1)}), "bounds='y' is not one of 'x'"),
        (lambda: npudens("~ x", DATA, bounds={"x": (1, 0)}), "low < high"),
        (lambda: npudens("~ x", DATA, bounds=(0, 1)), "bounds must be a dict"),
        (lambda: npudens("~ g", DATA, bounds={"g": (0, 2)}), "'g' is a factor"),
        (lambda: npudens("~ x + I(2 * x)", DATA, bwmatrix="covariance"), "collinear"),
        (lambda: npudens("~ x", DATA, bwmatrix="full"), "'diagonal', 'covariance'"),
        (lambda: npudens("~ x + z", DATA).quantile(0.5), "for one variable"),
        (lambda: npudens("~ x", DATA).quantile(1), "strictly between"),
        (lambda: npudens("~ x", DATA, ckerorder=4).sample(), "true density"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
