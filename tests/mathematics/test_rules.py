import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import norm

from npreg import kernel_properties, npreg, npudens

RULES = ["scott", "silverman", "iqr", "plugin"]


@pytest.fixture
def data():
    i = np.arange(1, 301)
    x = np.sin(i**2.0) + np.cos(3.0 * i) ** 3 + (i % 3 == 0) * 2
    return pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.4 * np.sin(i**3.0), "g": i % 2 == 0})


def density_h(data, rule, formula="~ x", **options):
    return npudens(formula, data, bwmethod=rule, **options).bandwidth.values.iloc[0]


def regression_h(data, rule="plugin", **options):
    return npreg("y ~ x", data, regtype="ll", bwmethod=rule, **options).bandwidth.values.item()


def test_rules_equal_r(data):
    """bw.nrd0(x), bw.SJ(x, nb = 1e6, tol = 1e-10) and dpill(x, y, gridsize = 4001)."""
    assert density_h(data, "silverman") == pytest.approx(0.3497295435116163, rel=1e-12)
    assert density_h(data, "plugin") == pytest.approx(0.44762207993976794, rel=1e-5)
    assert regression_h(data) == pytest.approx(0.15114499191308933, rel=0.01)


def test_rules_of_thumb(data):
    rate, quartiles = 300**-0.2, data.x.quantile([0.25, 0.75]).diff().iloc[1]
    assert density_h(data, "scott") == pytest.approx(1.059 * data.x.std() * rate)
    assert regression_h(data, "iqr") == pytest.approx(0.79 * quartiles * rate)


def test_the_sd_stands_in_for_an_iqr_of_zero():
    data = pd.DataFrame({"x": [0] * 16 + [1, 2, 4, 9]})
    assert density_h(data, "silverman") == pytest.approx(0.9 * data.x.std() * 20**-0.2)
    assert density_h(data, "iqr") == pytest.approx(0.79 * data.x.std() * 20**-0.2)
    assert 0 < density_h(data, "plugin") < data.x.std()


@pytest.mark.parametrize(
    ("name", "order"), [("epan2", 2), ("quartic", 2), ("uniform", 2), ("gaussian", 4), ("epan2", 6)]
)
@pytest.mark.parametrize("variables", [1, 2])
def test_scott_minimises_the_asymptotic_error_on_normal_data(data, name, order, variables):
    kernel, u = kernel_properties(name, order), np.linspace(-9, 9, 361)
    density = norm.pdf(u)
    curve = density * np.polynomial.HermiteE.basis(order)(u)
    if variables == 2:
        curve = np.outer(curve, density) + np.outer(density, curve)
    bias = (kernel.leading_moment / np.prod(np.arange(1, order + 1))) ** 2
    bias *= (curve**2).sum() * 0.05**variables
    best = minimize_scalar(
        lambda h: bias * h ** (2 * order) + (kernel.roughness / h) ** variables / 300,
        bounds=(0.01, 10),
    ).x
    formula = "~ x + g" if variables == 1 else "~ x + y + g"
    found = density_h(data, "scott", formula, ckertype=name, ckerorder=order)
    assert found / data.x.std() == pytest.approx(best, rel=1e-3)


def test_the_regression_plugin_is_rescaled_for_the_kernel(data):
    ratio = regression_h(data, ckertype="epan2") / regression_h(data)
    assert ratio == pytest.approx((30 * np.sqrt(np.pi)) ** 0.2)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("find", [density_h, regression_h])
def test_units_and_row_order_change_nothing(data, rule, find):
    tied = data.round({"x": 1})
    moved = tied.assign(x=1e4 * tied.x + 1e7, y=1e-6 * tied.y + 3).sample(frac=1, random_state=0)
    assert find(moved, rule) == pytest.approx(1e4 * find(tied, rule), rel=1e-6)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("find", [density_h, regression_h])
def test_rows_of_negligible_weight_hardly_count(data, rule, find):
    spoiled = pd.concat([data, data.assign(x=data.x / 10, y=-5 * data.y)])
    weighted = find(spoiled, rule, weights=np.repeat([1, 1e-9], 300))
    assert weighted == pytest.approx(find(data, rule), rel=0.1)


def test_plugins_approach_the_best_bandwidth():
    rng, n = np.random.default_rng(0), 20_000
    normal = {"x": rng.normal(size=n)}
    assert density_h(normal, "plugin") == pytest.approx((4 / (3 * n)) ** 0.2, rel=0.05)
    x = rng.uniform(size=n)
    data = {"x": x, "y": np.sin(4 * np.pi * x) + rng.normal(size=n)}
    best = (1 / (2 * np.sqrt(np.pi) * n * (4 * np.pi) ** 4 / 2)) ** 0.2
    assert regression_h(data) == pytest.approx(best, rel=0.1)


@pytest.mark.parametrize("response", ["0 * x", "1 + 2 * x", "x**2"])
def test_the_regression_plugin_survives_noiseless_data(data, response):
    exact = data.assign(y=data.eval(response))
    fit = npreg("y ~ x", exact, regtype="ll", bwmethod="plugin")
    np.testing.assert_allclose(fit.fittedvalues, exact.y, atol=0.01)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"regtype": "lc"}, "Add regtype='ll'"),
        ("y ~ x + g", {}, "one continuous regressor"),
        ("y ~ g", {}, "one continuous regressor"),
        ("y ~ x", {"ckerorder": 4}, "second-order kernel"),
        ("y ~ np.sign(x)", {}, "at least 6 distinct values"),
    ],
)
def test_the_regression_plugin_refuses_other_models(data, formula, options, message):
    with pytest.raises(ValueError, match=message):
        npreg(formula, data, bwmethod="plugin", **{"regtype": "ll"} | options)
