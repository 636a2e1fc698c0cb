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
GAUSSIAN_ROUGHNESS = 1 / (2 * math.sqrt(math.pi))


def sheather_jones(x: Floats, weights: Floats) -> float:
    """The solve-the-equation bandwidth of a density, for x in units of its robust scale."""
    points = Points(x[:, None], [True])
    pairs, n = Pairs(points, points), weights.sum() ** 2 / (weights @ weights)
    pair_weight = weights.sum() ** 2 - weights @ weights

    def roughness(order: int, pilot: float) -> float:
        """∫ of the squared density derivative of this order."""
        # φ's derivative is φ times a Hermite polynomial. Summing each power on its own keeps the
        # engine on its quick route, which it leaves wherever a kernel's weights cancel.
        powers, hermite = range(0, 2 * order + 1, 2), herme2poly([0] * 2 * order + [1])[::2]
        terms = Terms({(0,) * power: 1 for power in powers})
        sums = Sums(pairs, [Smooth(GAUSSIAN, pilot, unit=pilot)], weights[:, None], terms)
        return abs(weights @ sums.absolute @ hermite) / (pair_weight * pilot ** (2 * order + 1))

    ratio = roughness(2, 1.24 * n ** (-1 / 7)) / roughness(3, 1.23 * n ** (-1 / 9))

    def excess(log_h: float) -> float:
        pilot = 1.357 * ratio ** (1 / 7) * math.exp(5 / 7 * log_h)
        return math.log(GAUSSIAN_ROUGHNESS / (n * roughness(2, pilot))) / 5 - log_h

    # The excess is positive as h → 0 and negative as h → ∞. Take the root nearest the
    # oversmoothed bandwidth, since those far below it answer to rounding in the data.
    start = math.log(1.144 * n ** (-1 / 5))
    step = math.copysign(0.4, excess(start))
    while excess(start + step) * step > 0:
        start += step
    return math.exp(brentq(excess, start, start + step, xtol=1e-9))
