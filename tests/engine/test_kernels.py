"""Derived kernels equal quadrature, and level tables equal sums over levels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import fixed_quad

from npreg.engine import profiles
from npreg.engine.categorical import level_table

KERNELS = [(family, order) for family, orders in profiles.ORDERS.items() for order in orders]


def integrate(function, low, high):
    return fixed_quad(function, low, high, n=150)[0]


@pytest.mark.parametrize(("family", "order"), KERNELS)
def test_operators_equal_quadrature(family, order):
    kernel = profiles.kernel_profile(family, order)
    end = min(kernel.support, 12)
    moments = [integrate(lambda u, k=k: u**k * kernel(u), -end, end) for k in range(order + 1)]
    assert_allclose(moments[:order], np.eye(order)[0], atol=1e-10)
    assert profiles.moment(kernel, order) == pytest.approx(moments[order])
    for u in np.array([-0.7, 0.1, 0.9]):
        assert profiles.integral(kernel)(u) == pytest.approx(integrate(kernel, -end, u), abs=1e-11)
        overlap = integrate(
            lambda t, u=u: kernel(t) * kernel(u - t), max(u, 0) - end, min(u, 0) + end
        )
        assert profiles.convolution(kernel)(u) == pytest.approx(overlap, abs=1e-10)
        slope = (kernel(u + 1e-6) - kernel(u - 1e-6)) / 2e-6
        assert profiles.derivative(kernel)(u) == pytest.approx(slope, abs=1e-7)


@pytest.mark.parametrize("name", ["nliracine", "wangvanryzin"])
def test_kernels_over_all_integers(name):
    integers, middle = np.arange(-60.0, 61), slice(57, 64)
    table = level_table(name, 0.4, integers).weights
    assert_allclose(table.sum(axis=0)[middle], 1)
    for operator, expected in ("convolution", table.T @ table), ("integral", table.cumsum(axis=0)):
        found = level_table(name, 0.4, integers[middle], operator).weights
        assert_allclose(found, expected[middle, middle])


@pytest.mark.parametrize("operator", ["normal", "convolution", "integral"])
@pytest.mark.parametrize(
    "name", ["aitchisonaitken", "uliracine", "liracine", "nliracine", "racineliyan", "wangvanryzin"]
)
def test_table_slopes_equal_finite_differences(name, operator):
    tables = [
        level_table(name, lam, np.array([0.0, 1, 3, 4]), operator)
        for lam in (0.3, 0.3 + 1e-6, 0.3 - 1e-6)
    ]
    assert_allclose(tables[0].slopes, (tables[1].weights - tables[2].weights) / 2e-6, atol=1e-8)
