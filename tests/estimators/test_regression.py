"""npreg and npksum against the naive oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npreg import npksum, npreg
from npreg.results.base import fit_of
from tests import oracle

FORMULA = "y ~ x + z + g + o"
KERNELS = [
    ({}, 0.5),
    ({"ukertype": "liracine", "okertype": "wangvanryzin"}, 0.5),
    ({"ckerorder": 4, "okertype": "racineliyan"}, 1.2),
    ({"ckertype": "epanechnikov"}, 0.6),
    ({"ckertype": "epan2"}, 1.3),
    ({"ckertype": "quartic"}, 1.4),
    ({"ckertype": "uniform"}, 1.2),
]
DEGREES = [{"regtype": "lc"}, {"regtype": "ll"}, {"regtype": "lp", "degree": 2}]


def bandwidths(seed, scale):
    rng = np.random.default_rng(seed)
    h = scale * rng.uniform(1, 1.3, 2)
    return dict(zip("xzgo", [*h, *rng.uniform(0.3, 0.6, 2)], strict=True))


def oracle_smoother(data, new, bws, kernels, degree, keep=True):
    weights = oracle.kernel_matrix(data, new, bws, **kernels) * data.w.to_numpy() * keep
    return oracle.smoother_matrices(
        weights, data[["x", "z"]].values, new[["x", "z"]].values, degree
    )


@pytest.mark.parametrize("degree", range(3))
@pytest.mark.parametrize("seed", range(len(KERNELS)))
def test_fits_and_criteria_equal_the_oracle(seed, degree):
    (kernels, scale), data = KERNELS[seed], oracle.mixed_data(seed)
    bws, y, w, n = bandwidths(seed, scale), data.y.to_numpy(), data.w.to_numpy(), len(data)
    options = {"bws": bws, "weights": "w", **kernels, **DEGREES[degree]}
    fit, smoother = (
        npreg(FORMULA, data, **options),
        oracle_smoother(data, data, bws, kernels, degree),
    )
    assert_allclose(fit.fittedvalues, smoother[0] @ y, atol=1e-9)
    assert_allclose(fit.smoother_weights(data[:5]), smoother[0, :5], atol=1e-9)
    if degree:
        assert_allclose(fit.gradients[["x", "z"]].T, smoother[1:3] @ y, atol=1e-9)

    trace, mse = np.trace(smoother[0]), np.average((y - smoother[0] @ y) ** 2, weights=w)
    assert fit.df_model == pytest.approx(trace, rel=1e-9)
    assert fit.criterion("cv.aic") == pytest.approx(np.log(mse) + (n + trace) / (n - trace - 2))
    for cluster, labels in (None, np.arange(n)), ("school", data.school.to_numpy()):
        held_out = oracle_smoother(data, data, bws, kernels, degree, labels[:, None] != labels)[0]
        expected = np.average((y - held_out @ y) ** 2, weights=w)
        found = npreg(FORMULA, data, cluster=cluster, **options).criterion("cv.ls")
        assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(len(KERNELS) - 1))
def test_local_constant_gradients_are_derivatives_and_level_differences(seed):
    (kernels, scale), data = KERNELS[seed], oracle.mixed_data(seed)
    fit = npreg(FORMULA, data, bws=bandwidths(seed, scale), **kernels)
    up, down = (fit.predict(data.assign(x=data.x + step)) for step in (1e-7, -1e-7))
    assert_allclose(fit.gradients.x, (up - down) / 2e-7, atol=1e-6)
    assert_allclose(fit.gradients.g, fit.fittedvalues - fit.predict(data.assign(g="a")), atol=1e-12)
    upper = data.o.astype(int).clip(lower=1)
    steps = [fit.predict(data.assign(o=o)) for o in (upper, upper.map({1: 0, 3: 1, 4: 3}))]
    assert_allclose(fit.gradients.o, steps[0] - steps[1], atol=1e-12)


@pytest.mark.parametrize(
    ("method", "cluster"), [("cv.ls", None), ("cv.ls", "school"), ("cv.aic", None)]
)
@pytest.mark.parametrize("degree", range(3))
@pytest.mark.parametrize("seed", range(len(KERNELS) - 1))
def test_criterion_gradient_equals_finite_differences(seed, degree, method, cluster):
    (kernels, scale), data = KERNELS[seed], oracle.mixed_data(seed)
    options = {"weights": "w", "cluster": cluster, **kernels, **DEGREES[degree]}
    fit = npreg(FORMULA, data, bws=bandwidths(seed, scale), **options)
    criterion, values = (
        fit_of(fit).model.criterion(method, fit_of(fit).sample),
        fit_of(fit).selection.values,
    )
    steps = 1e-7 * np.diag([*values[:2], 1, 1])  # in log h, and in λ
    differences = [(criterion(values + s)[0] - criterion(values - s)[0]) / 2e-7 for s in steps]
    assert_allclose(criterion(values)[1](), differences, rtol=1e-5, atol=1e-7)


def test_a_variable_at_its_upper_end_is_named_so():
    data = oracle.mixed_data(0)
    bws = {"x": np.inf, "g": 2 / 3}
    linear = npreg("y ~ x + g", data, bws=bws, regtype="ll")
    assert_allclose(linear.fittedvalues, np.polyval(np.polyfit(data.x, data.y, 1), data.x))
    assert linear.bandwidth.table()["note"].tolist() == ["linear", "smoothed out"]
    assert linear.fit() is linear


@pytest.mark.parametrize("seed", range(len(KERNELS)))
def test_kernel_sums_equal_the_oracle(seed):
    (kernels, scale), data = KERNELS[seed], oracle.mixed_data(seed)
    bws, new = bandwidths(seed, scale), oracle.mixed_data(99, 7)
    options = {"bws": bws, **kernels}
    found = npksum("~ x + z + g + o", data, values=["y", "w"], at=new, **options)
    assert_allclose(
        found, oracle.kernel_matrix(data, new, bws, **kernels) @ data[["y", "w"]], atol=1e-12
    )
    matrix = oracle.kernel_matrix(data, data, bws, **kernels)
    found = npksum("~ x + z + g + o", data, leave_one_out=True, **options)
    assert_allclose(found, matrix.sum(axis=1) - matrix.diagonal(), atol=1e-12)


@pytest.mark.parametrize(("variables", "options"), [(4, {}), (2, {"ckertype": "epanechnikov"})])
def test_a_search_by_the_direct_route_on_many_rows_ends_at_a_minimum(variables, options):
    rng = np.random.default_rng(0)
    data = {f"x{k}": rng.uniform(size=1500) for k in range(variables)}
    data["y"] = np.sin(6 * sum(data.values()) / variables) + rng.normal(0, 0.2, 1500)
    fit = npreg("y ~ .", data, **options)
    for factor in 0.9, 1.1:
        moved = npreg("y ~ .", data, bws=factor * fit.bandwidth.values, **options)
        assert moved.criterion() > fit.criterion()


def test_a_search_that_ends_against_lambda_zero_converges():
    rng = np.random.default_rng(7)
    x, g = rng.normal(size=(2000, 2)), rng.integers(0, 3, 2000)
    y = np.sin(1.5 * x[:, 0]) + np.cos(x[:, 1]) / 2 + 0.3 * g + rng.normal(0, 0.5, 2000)
    data = {"y": y, "a": x[:, 0], "b": x[:, 1], "g": g}
    fit = npreg("y ~ a + b + C(g)", data, regtype="ll")
    assert fit.bandwidth.values["C(g)"] < 1e-8
    assert fit.criterion() < 0.26076206  # np stops at 0.2607626, and a stalled descent at ...207
