"""Ruppert, Sheather and Wand's direct plug-in bandwidth of a local linear regression.

For x on [0, 1], the asymptotic integrated squared error is least at

    h = [R(K)·σ² / (θ₂₂·n)]^(1/5),

where R(K) = ∫K², σ² is the error variance, and θ_rs is the mean product of the rth and sth
derivatives of the regression m. Quartics fitted in blocks give rough values of σ² and θ₂₄.
These set the bandwidths of two pilot kernel fits, which estimate θ₂₂ and σ².
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
_ROUNDING = 1e-12  # so that a row exactly on a boundary falls on the same side in any units
_WEIGHT_ROUNDING = 1e-6  # the same for a running total of weights, in rows

# The method's own settings.
_TRIM_ONE_ROW_IN = 100  # at each end of x, since far values would set the range
_INNER_HALF_WIDTH = 0.45  # θ₂₂ omits the outer 5% of the range at each end, where m̂″ is erratic
_LEAST_BLOCK_ROWS = 20
_MOST_BLOCKS = 5
# The Gaussian kernel's constants in the pilot bandwidths. That for θ₂₂ depends on the sign of θ₂₄.
_CURVATURE_CONSTANT_NEGATIVE = 3 / 4 * GAUSSIAN_ROUGHNESS
_CURVATURE_CONSTANT_POSITIVE = 15 / 8 * GAUSSIAN_ROUGHNESS
_VARIANCE_CONSTANT = 4 * (1 / 2 + 2 * math.sqrt(2) - 4 / math.sqrt(3)) / math.sqrt(2 * math.pi)

_WIDEST = 1e5  # standard deviations; the kernel is then flat, and the fit a line
_GAUSSIAN_REACH = 4  # bandwidths; a pilot fit must reach as many gaps as it has coefficients
_WIDEST_UNIT = 0.3  # of offsets: about the sd of an even spread on [0, 1]


class _QuarticFit(NamedTuple):
    """Totals over the rows, for a least-squares quartic m or for one in each block."""

    residual_squares: float  # Σ w·(y − m)²
    derivative_products: float  # Σ w·m″·m⁗


def _regression_plugin(variable: Continuous, sample: Sample) -> float:
    bandwidth = ruppert_sheather_wand(variable.column, sample.y[:, -1], sample.weights)
    # An exact line asks for h = ∞, and an exact curve for h = 0.
    return min(max(bandwidth, variable.median_gap / 2), _WIDEST * variable.sd)


def local_linear_plugin(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """The plug-in bandwidth of the one continuous regressor, rescaled to its kernel."""
    if len(dimensions) > 1 or not isinstance(dimensions[0], Continuous) or dimensions[0].order > 2:
        raise ValueError(
            "bwmethod='plugin' is derived for one continuous regressor and a second-order "
            "kernel. Use 'cv.ls' or 'cv.aic'."
        )
    return rescaled(_regression_plugin, sample, dimensions)


def ruppert_sheather_wand(x: Floats, y: Floats, weights: Floats) -> float:
    """The direct plug-in bandwidth of a local linear regression, on the middle 98% of x."""
    trimmed_rows = len(x) // _TRIM_ONE_ROW_IN
    low = _value_after(x, weights, trimmed_rows)
    high = -_value_after(-x, weights, trimmed_rows)
    kept = (x >= low) & (x <= high)
    x, y, weights = x[kept], y[kept], weights[kept] / weights[kept].mean()
    if len(np.unique(x)) <= _QUARTIC_TERMS:
        raise ValueError(
            "bwmethod='plugin' fits a pilot quartic, so the regressor needs at least 6 distinct "
            "values. Use 'cv.ls'."
        )
    x = (x - low) / (high - low)
    y = (y - y.mean()) / (y.std() or 1.0)
    sample = Sample(Points(x[:, None], [True]), y[:, None], weights)
    n = sample.effective_size

    rough_variance, theta_24 = _blocked_quartics(x, y, weights)

    constant = _CURVATURE_CONSTANT_NEGATIVE if theta_24 < 0 else _CURVATURE_CONSTANT_POSITIVE
    curvature_bandwidth = (constant * rough_variance / ((abs(theta_24) + _TINY) * n)) ** (1 / 7)
    theta_22 = _mean_squared_curvature(sample, curvature_bandwidth) + _TINY

    variance_bandwidth = (_VARIANCE_CONSTANT * (rough_variance / (theta_22 * n)) ** 2) ** (1 / 9)
    variance = _residual_variance(sample, variance_bandwidth)

    return float((high - low) * (GAUSSIAN_ROUGHNESS * variance / (theta_22 * n)) ** (1 / 5))


def _value_after(x: Floats, weights: Floats, rows: int | Ints) -> Floats:
    """The first value of x after the lowest ones that weigh as much as this many rows."""
    order = np.argsort(x)
    return x[order[np.searchsorted(weights[order].cumsum(), rows + _WEIGHT_ROUNDING)]]


def _blocked_quartics(x: Floats, y: Floats, weights: Floats) -> tuple[float, float]:
    """σ² and θ₂₄, from a quartic in each of as many blocks as Mallows' Cp chooses."""
    n = len(x)
    effective_size = round(n**2 / float(weights @ weights))
    most_blocks = min(max(effective_size // _LEAST_BLOCK_ROWS, 1), _MOST_BLOCKS)
    fits: dict[int, _QuarticFit] = {}
    for count in range(1, most_blocks + 1):
        boundaries = _value_after(x, weights, n // count * np.arange(1, count))
        labels = np.searchsorted(boundaries, x, "right")
        blocks = [labels == label for label in range(count)]
        if min(len(np.unique(x[block])) for block in blocks) >= _QUARTIC_TERMS:
            totals = np.sum([_quartic(x[b], y[b], weights[b]) for b in blocks], axis=0)
            fits[count] = _QuarticFit(*totals)

    def squares(count: int) -> float:
        return fits[count].residual_squares + _TINY

    def variance(count: int) -> float:
        return squares(count) / (n - _QUARTIC_TERMS * count)

    def mallows_cp(count: int) -> float:
        """Cp per row, less a constant, with σ² from the fit that has most blocks."""
        misfit = squares(count) / variance(max(fits)) / n
        return misfit + 2 * _QUARTIC_TERMS * count / effective_size

    best = min(fits, key=mallows_cp)
    return variance(best), fits[best].derivative_products / n


def _quartic(x: Floats, y: Floats, weights: Floats) -> _QuarticFit:
    fit = Polynomial.fit(x, y, 4, w=np.sqrt(weights))
    by_row = np.array([(y - fit(x)) ** 2, fit.deriv(2)(x) * fit.deriv(4)(x)])
    return _QuarticFit(*(by_row @ weights))


def _pilot_fit(sample: Sample, bandwidth: float, degree: int) -> LocalSmoother:
    """A local polynomial on [0, 1], widened if need be to reach enough neighbours."""
    gap = float(np.median(np.diff(np.unique(sample.x.rows))))
    bandwidth = max(bandwidth, gap * (degree + 1) / _GAUSSIAN_REACH)
    axis = Smooth(GAUSSIAN, bandwidth, unit=min(bandwidth, _WIDEST_UNIT))
    return LocalSmoother(sample, [axis], polynomial_columns([0], degree))


def _mean_squared_curvature(sample: Sample, bandwidth: float) -> float:
    """θ₂₂, the mean of m″² by a local cubic. Rows near the ends of the range count as 0."""
    smoother = _pilot_fit(sample, bandwidth, degree=3)
    sums = smoother.at(sample.x.rows, [MEAN]).sums
    quadratic_term = smoother.design.selector((0, 0))[None]
    # m″ is twice the coefficient of the squared offset, which is measured in the kernel's unit.
    curvature = 2 * smoother.design.solve(sums.values, quadratic_term).estimates[:, 0]
    unit = smoother.kernel[0].unit
    inner = np.abs(sample.x.rows[:, 0] - 0.5) < _INNER_HALF_WIDTH + _ROUNDING
    return float(sample.weights[inner] @ curvature[inner] ** 2) / (len(sample) * unit**4)


def _residual_variance(sample: Sample, bandwidth: float) -> float:
    """σ², as a local linear fit's residual sum of squares over its degrees of freedom.

    For the smoother matrix S these are n − 2·tr(S) + tr(SS′), with rows weighted.
    """
    weights = sample.weights
    fit = _pilot_fit(sample, bandwidth, degree=1).at(sample.x.rows, [MEAN])
    squared_weights = fit.variances(np.ones(len(sample)))
    assert squared_weights is not None
    degrees_of_freedom = weights @ (1 - 2 * weights * fit.unit_leverage() + squared_weights[:, 0])
    residuals = sample.y[:, 0] - fit.values[:, 0]
    return float(weights @ residuals**2 / degrees_of_freedom) + _TINY
