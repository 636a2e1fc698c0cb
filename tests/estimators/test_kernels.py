import numpy as np
import pytest

from npreg import kernel_properties, npudens
from npreg.engine.profiles import ORDERS


@pytest.mark.parametrize(("name", "order"), [(k, r) for k in ORDERS for r in ORDERS[k]])
def test_constants_are_integrals_of_the_kernel_in_use(name, order):
    kernel = kernel_properties(name, order)
    reach = min(kernel.support[1], 14.0)
    nodes, weights = (reach * each for each in np.polynomial.legendre.leggauss(100))
    fit = npudens("~ x", {"x": [0.0, 1e3]}, bws=[1.0], ckertype=name, ckerorder=order)
    shape = 2 * fit.predict({"x": nodes}).to_numpy()
    assert weights @ shape == pytest.approx(1)
    assert weights @ (shape * nodes**2) == pytest.approx(kernel.variance, abs=1e-9)
    assert weights @ (shape * nodes**order) == pytest.approx(kernel.leading_moment)
    assert weights @ shape**2 == pytest.approx(kernel.roughness)


def test_textbook_efficiencies():
    known = {
        "epanechnikov": 1,
        "epan2": 1,
        "quartic": 0.9939,
        "gaussian": 0.9512,
        "uniform": 0.9295,
    }
    assert {name: round(kernel_properties(name).efficiency, 4) for name in known} == known


def test_unknown_kernels_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'gaussian'"):
        kernel_properties("gausian")
    with pytest.raises(ValueError, match="ckerorder"):
        kernel_properties("quartic", 4)
