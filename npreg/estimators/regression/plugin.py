"""Ruppert, Sheather and Wand's direct plug-in bandwidth of a local linear regression.

It estimates the unknowns in the h that minimises the asymptotic integrated squared error.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial

from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.bandwidths.plugin import GAUSSIAN, GAUSSIAN_ROUGHNESS
from npreg.bandwidths.rules import rescaled
from npreg.common import Floats, Ints
from npreg.engine.axes import Smooth
from npreg.engine.points import Points
from npreg.sampling.sample import Sample
from npreg.smoothing.local import polynomial_columns
from npreg.smoothing.smoother import MEAN, LocalSmoother

_QUARTIC_TERMS = 5
_TINY = 1e-30  # keeps an exact polynomial's ratios finite; the response has variance 1


def _regression_plugin(variable: Continuous, sample: Sample) -> float:
    bandwidth = ruppert_sheather_wand(variable.column, sample.y[:, -1], sample.weights)
    # An exact line asks for h = ∞, and an exact curve for h = 0.
    return min(max(bandwidth, variable.resolution / 2), 1e5 * variable.sd)


def local_linear_plugin(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    if len(dimensions) > 1 or not isinstance(dimensions[0], Continuous) or dimensions[0].order > 2:
        raise ValueError(
            "bwmethod='plugin' is derived for one continuous regressor and a second-order "
            "kernel. Use 'cv.ls' or 'cv.aic'."
        )
    return rescaled(_regression_plugin, sample, dimensions)


def ruppert_sheather_wand(x: Floats, y: Floats, weights: Floats) -> float:
    """The direct plug-in bandwidth of a local linear regression, on the middle 98% of x."""
    ends = _past(x, weights, len(x) // 100), -_past(-x, weights, len(x) // 100)
    kept = (x >= ends[0]) & (x <= ends[1])
    x, y, weights = x[kept], y[kept], weights[kept] / weights[kept].mean()
    if len(np.unique(x)) <= _QUARTIC_TERMS:
        raise ValueError(
            "bwmethod='plugin' fits a pilot quartic, so the regressor needs at least 6 distinct "
            "values. Use 'cv.ls'."
        )
    x, y = (x - ends[0]) / (ends[1] - ends[0]), (y - y.mean()) / (y.std() or 1.0)
    sample = Sample(Points(x[:, None], [True]), y[:, None], weights)
    n = sample.effective_size

    noise, theta_24 = _blocked_quartics(x, y, weights)
    constant = (3 / 4 if theta_24 < 0 else 15 / 8) * GAUSSIAN_ROUGHNESS
    pilot = (constant * noise / ((abs(theta_24) + _TINY) * n)) ** (1 / 7)
    theta_22 = _mean_squared_curvature(sample, pilot) + _TINY
    constant = 4 * (1 / 2 + 2 * math.sqrt(2) - 4 / math.sqrt(3)) / math.sqrt(2 * math.pi)
    noise = _residual_variance(sample, (constant * (noise / (theta_22 * n)) ** 2) ** (1 / 9))
    return float((ends[1] - ends[0]) * (GAUSSIAN_ROUGHNESS * noise / (theta_22 * n)) ** (1 / 5))


def _past(x: Floats, weights: Floats, rows: int | Ints) -> Floats:
    """The first value of x after the lowest ones that weigh as much as this many rows."""
    order = np.argsort(x)
    return x[order[np.searchsorted(weights[order].cumsum(), rows + 1e-6)]]


def _blocked_quartics(x: Floats, y: Floats, weights: Floats) -> tuple[float, float]:
    """The error variance and the mean of m″·m⁗, from as many quartics as Mallows' Cp chooses."""
    n, fits = len(x), {}
    size = round(n**2 / float(weights @ weights))
    for count in range(1, min(max(size // 20, 1), 5) + 1):
        labels = np.searchsorted(_past(x, weights, n // count * np.arange(1, count)), x, "right")
        blocks = [labels == label for label in range(count)]
        if min(len(np.unique(x[block])) for block in blocks) >= _QUARTIC_TERMS:
            fits[count] = sum(_quartic(x[block], y[block], weights[block]) for block in blocks)
    squares = {count: np.asarray(fit)[0] + _TINY for count, fit in fits.items()}
    noise = {count: squares[count] / (n - _QUARTIC_TERMS * count) for count in fits}
    best = min(
        fits, key=lambda k: squares[k] / noise[max(fits)] / n + 2 * _QUARTIC_TERMS * k / size
    )
    return noise[best], np.asarray(fits[best])[1] / n


def _quartic(x: Floats, y: Floats, weights: Floats) -> Floats:
    """Σ w·residual² and Σ w·m″·m⁗ of the least-squares quartic m."""
    fit = Polynomial.fit(x, y, 4, w=np.sqrt(weights))
    return np.array([(y - fit(x)) ** 2, fit.deriv(2)(x) * fit.deriv(4)(x)]) @ weights


def _pilot_fit(sample: Sample, bandwidth: float, degree: int) -> tuple[LocalSmoother, float]:
    """A local polynomial on [0, 1], wide enough to reach neighbours, and its unit of offsets."""
    gap = float(np.median(np.diff(np.unique(sample.x.rows))))
    bandwidth = max(bandwidth, gap * (degree + 1) / 4)
    axis = Smooth(GAUSSIAN, bandwidth, unit=min(bandwidth, 0.3))
    return LocalSmoother(sample, [axis], polynomial_columns([0], degree)), axis.unit


def _mean_squared_curvature(sample: Sample, bandwidth: float) -> float:
    """The mean of m″² by a local cubic, counting the outer 5% at each end of the range as 0."""
    (smoother, unit), x = _pilot_fit(sample, bandwidth, 3), sample.x.rows[:, 0]
    design, sums = smoother.design, smoother.at(sample.x.rows, [MEAN]).sums
    curvature = 2 * design.solve(sums.values, design.selector((0, 0))[None]).estimates[:, 0]
    inner = np.abs(x - 0.5) < 0.45 + 1e-12
    return float(sample.weights[inner] @ curvature[inner] ** 2) / (len(x) * unit**4)


def _residual_variance(sample: Sample, bandwidth: float) -> float:
    """The local linear fit's residual sum of squares over its degrees of freedom."""
    fit = _pilot_fit(sample, bandwidth, 1)[0].at(sample.x.rows, [MEAN])
    weights, squares = sample.weights, fit.squares(np.ones(len(sample)))
    assert squares is not None
    freedom = weights @ (1 - 2 * weights * fit.gain() + squares[:, 0])
    return float(weights @ (sample.y[:, 0] - fit.values[:, 0]) ** 2 / freedom) + _TINY
