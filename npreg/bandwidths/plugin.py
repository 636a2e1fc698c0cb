"""Sheather and Jones's plug-in bandwidth of a density, for the second-order Gaussian kernel."""

import math

from numpy.polynomial.hermite_e import herme2poly
from scipy.optimize import brentq

from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.axes import Smooth, Terms
from npreg.engine.points import Points
from npreg.engine.sums import Pairs, Sums

GAUSSIAN = profiles.kernel_profile("gaussian")
GAUSSIAN_ROUGHNESS = 1 / (2 * math.sqrt(math.pi))  # ∫ K²

# The factors of the pilot bandwidths, as in R's bw.SJ.
_SECOND_DERIVATIVE_PILOT = 1.24  # times n^(−1/7)
_THIRD_DERIVATIVE_PILOT = 1.23  # times n^(−1/9)
_EQUATION_PILOT = 1.357  # times h^(5/7), and the seventh root of a ratio of roughnesses
_OVERSMOOTHED = 1.144  # times n^(−1/5): the largest h that is best for any density of variance 1

_BRACKET_STEP = 0.4  # in log h; a longer step is quicker, but could pass over two roots
_ROOT_TOLERANCE = 1e-9  # in log h


def sheather_jones(x: Floats, weights: Floats) -> float:
    """The solve-the-equation bandwidth of a density, for x in units of its robust scale.

    With R(g) = ∫ g², it solves h = (R(K)/(n·R(f″)))^(1/5), where R(f″) is estimated with a pilot
    bandwidth that itself depends on h.
    """
    points = Points(x[:, None], [True])
    pairs = Pairs(points, points)
    n = weights.sum() ** 2 / (weights @ weights)
    pair_weight = weights.sum() ** 2 - weights @ weights  # n(n − 1) under equal weights

    def roughness(order: int, pilot: float) -> float:
        """An estimate of ∫ of the density's squared derivative of this order."""
        # φ's derivative is φ times a Hermite polynomial. Summing each power on its own keeps the
        # engine on its quick route, which it leaves wherever a kernel's weights cancel.
        degree = 2 * order
        even_coefficients = herme2poly([0] * degree + [1])[::2]
        terms = Terms({(0,) * power: 1 for power in range(0, degree + 1, 2)})
        sums = Sums(pairs, [Smooth(GAUSSIAN, pilot, unit=pilot)], weights[:, None], terms)
        total = weights @ sums.absolute @ even_coefficients
        return abs(total) / (pair_weight * pilot ** (degree + 1))

    second = roughness(2, _SECOND_DERIVATIVE_PILOT * n ** (-1 / 7))
    third = roughness(3, _THIRD_DERIVATIVE_PILOT * n ** (-1 / 9))
    pilot_factor = _EQUATION_PILOT * (second / third) ** (1 / 7)

    def excess(log_h: float) -> float:
        """The logarithm of the equation's right side, less that of its left."""
        pilot = pilot_factor * math.exp(5 / 7 * log_h)
        return math.log(GAUSSIAN_ROUGHNESS / (n * roughness(2, pilot))) / 5 - log_h

    # The excess is positive as h → 0 and negative as h → ∞. Take the root nearest the
    # oversmoothed bandwidth, since those far below it answer to rounding in the data.
    start = math.log(_OVERSMOOTHED * n ** (-1 / 5))
    step = math.copysign(_BRACKET_STEP, excess(start))
    while excess(start + step) * step > 0:
        start += step
    return math.exp(brentq(excess, start, start + step, xtol=_ROOT_TOLERANCE))
