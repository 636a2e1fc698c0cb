"""The textbook variance of a local polynomial: σ²(x)·∫K*²/(n·h·f(x)), K* its equivalent kernel."""

import math
from dataclasses import replace

import numpy as np

from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.axes import Monomial, Smooth
from npreg.engine.sums import Sums
from npreg.inference.sandwich import Sandwich
from npreg.smoothing.queries import Query
from npreg.smoothing.smoother import MEAN, LocalSmoother

_MOST_LOG_SCALE = 600  # keeps exp finite far from the data; it overflows past 709
_SINGULAR = 1e10  # a condition number of the kernel's moments that only a singular matrix has


def asymptotic_variance(sandwich: Sandwich, query: Query) -> Floats:
    """The textbook variance of each estimate; for a difference, the sum of both variances.

    σ²(x) is the local mean of squared residuals, and Σ w·K stands for n·h·f(x). The continuous
    kernels' squares are in ∫K*², while those of the factors' kernels and the weights are summed.
    """
    smoother = sandwich.smoother
    assert isinstance(smoother, LocalSmoother)
    weights = sandwich.sample.weights
    kernel = smoother.kernel
    factors_squared = [axis if isinstance(axis, Smooth) else axis.squared() for axis in kernel]
    variance = np.zeros(len(query.rows))
    for _, rows in query.parts():
        pairs = sandwich.sample.at(rows)
        plain = Sums(pairs, kernel, np.column_stack([weights, weights * sandwich.residuals**2]))
        squared = Sums(pairs, factors_squared, weights[:, None] ** 2)
        weight_sum, residual_sum = plain.values.T
        weight_sum = np.where(weight_sum > 0, weight_sum, np.nan)
        error_variance = residual_sum / weight_sum
        scale = np.exp(np.minimum(squared.log_scale - 2 * plain.log_scale, _MOST_LOG_SCALE))
        variance += error_variance * squared.values[:, 0] / weight_sum**2 * scale
    if query.output != MEAN:
        axis = kernel[query.output]
        assert isinstance(axis, Smooth)
        stretch = axis.at_target or axis.at_source or np.ones_like
        variance /= (axis.bandwidth * stretch(query.rows[:, query.output])) ** 2
    return np.where(variance >= 0, variance, np.nan) * _roughness(smoother, query.output)


def _roughness(smoother: LocalSmoother, output: int) -> float:
    """∫K*², the roughness of one output's equivalent kernel."""
    axes = {d: axis for d, axis in enumerate(smoother.kernel) if isinstance(axis, Smooth)}
    monomials = [column.monomial for column in smoother.design.columns]
    wanted: Monomial = () if output == MEAN else (output,)

    def moments(shapes: dict[int, Smooth]) -> Floats:
        """The matrix ∫K(u)·z(u)·z(u)′ du, for the design's monomials z and this kernel."""

        def moment(monomial: Monomial) -> float:
            return math.prod(
                profiles.moment(a.profile, monomial.count(d)) for d, a in shapes.items()
            )

        return np.array([[moment(left + right) for right in monomials] for left in monomials])

    if wanted not in monomials:  # the local constant fit's slope uses the kernel's derivative
        axes[output] = replace(axes[output], profile=profiles.derivative(axes[output].profile))
        return float(moments({d: axis.squared() for d, axis in axes.items()})[0, 0])
    matrix = moments(axes)
    if np.linalg.cond(matrix) > _SINGULAR:
        raise ValueError(
            "cov_type='asymptotic' has no formula for a local polynomial under a higher-order "
            "kernel. Use cov_type='robust'."
        )
    dual = np.linalg.inv(matrix)[monomials.index(wanted)]
    return float(dual @ moments({d: axis.squared() for d, axis in axes.items()}) @ dual)
