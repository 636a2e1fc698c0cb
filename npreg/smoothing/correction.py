"""Robust bias correction: the same kernel weights, with a richer local design.

A cross-validated bandwidth leaves a bias as large as the noise. Refitting with higher powers
and a dummy per factor level removes its leading term, and the refit's own variance then gives
intervals that cover (Calonico, Cattaneo and Farrell 2018, carried to mixed data).
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from npreg.bandwidths.dimensions import Categorical, Continuous, Dimension
from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.axes import Axis, Smooth
from npreg.sampling.sample import Sample
from npreg.smoothing.local import Column
from npreg.smoothing.smoother import LocalSmoother

_LEAST_LAMBDA = 1e-4  # at λ = 0 other levels have no weight, and their dummies no estimate
_GAUSSIAN_REACH = 3.5  # bandwidths; the weight is then 1/500, and soon a slope fades to 0
_WIDENING_REACH = 4.0  # bandwidths within which a widened Gaussian has its nearest values
_SPARE_REACH = 0.1  # gaps, so that those values lie inside a compact kernel and not on its edge

# Limits on the local design, which trade the bias that is left against variance and time.
_MOST_DUMMIES = 16
_MOST_CROSS_TERMS = 28  # the pairs of eight variables
_MOST_POWER = 5  # unless the fit's own degree is as high

# Where data are thin the added terms are barely identified. A ridge shrinks them there, at the
# price of correcting less of the bias; higher powers are noisier and get more.
_QUADRATIC_RIDGE = 1e-3
_HIGHER_RIDGE = 1e-2
_COLLINEAR_SHARE = 1e-4  # a term without a ridge fades if less of it is unexplained


def corrected_smoother(
    sample: Sample, dimensions: Sequence[Dimension], values: Floats, degree: int, local_size: float
) -> LocalSmoother:
    """The bias-corrected counterpart of a local polynomial of this degree.

    `values` are its bandwidths, and `local_size` the typical effective number of rows behind one
    of its estimates.
    """
    columns, dummies = factor_columns(dimensions)
    columns += power_columns(dimensions, degree, local_size)
    return LocalSmoother(sample, corrected_kernel(dimensions, values), columns, dummies)


def corrected_kernel(dimensions: Sequence[Dimension], values: Floats) -> list[Axis]:
    """The fit's kernel at second order, widened just enough to identify slopes and contrasts."""
    kernel: list[Axis] = []
    for dimension, value in zip(dimensions, values, strict=True):
        if isinstance(dimension, Categorical):
            kernel.append(dimension.axis(max(value, _LEAST_LAMBDA)))
            continue
        profile = profiles.kernel_profile(dimension.family)
        # On a coarse variable the kernel must reach enough other values to fit a curve.
        neighbours = 1 if len(dimension.distinct) == 2 else 2
        distance = (neighbours + _SPARE_REACH) * dimension.median_gap
        least = distance / min(profile.support, _WIDENING_REACH)
        axis = dimension.axis(value)
        if axis.bandwidth < least and not (axis.at_source or axis.at_target):
            axis = dimension.axis(least)
        kernel.append(replace(axis, profile=profile))
    return kernel


def slope_reach(axis: Axis, values: Floats) -> Floats:
    """How far from each value another may lie, and still weigh enough to give it a slope."""
    assert isinstance(axis, Smooth)
    stretch = (axis.at_target or axis.at_source or np.ones_like)(values)
    return axis.bandwidth * stretch * min(axis.profile.support, _GAUSSIAN_REACH)


def factor_columns(
    dimensions: Sequence[Dimension],
) -> tuple[tuple[Column, ...], list[tuple[int, int]]]:
    """The constant and the level dummies, without which λ shrinks factor effects toward 0.

    A factor with two levels, or with very many, gets one dummy: for not being the target's level.
    Returns the columns, and the (axis, level) of each dummy that is a covariate.
    """
    factors = [
        (len(d.positions), k) for k, d in enumerate(dimensions) if isinstance(d, Categorical)
    ]
    columns = [Column()]
    dummies: list[tuple[int, int]] = []
    for levels, axis in sorted(factors):
        if levels == 2 or len(dummies) + levels - 1 > _MOST_DUMMIES:
            columns.append(Column((axis,)))
            continue
        for level in range(1, levels):
            dummies.append((axis, level))
            columns.append(Column(covariate=len(dummies)))
    return tuple(columns), dummies


def power_columns(
    dimensions: Sequence[Dimension], degree: int, local_size: float
) -> tuple[Column, ...]:
    """The continuous variables' columns: slopes, powers to two past the fit's, and cross terms.

    Below degree 2, cross terms are left out if they would outnumber the rows in `local_size`.
    """
    axes = {k: d for k, d in enumerate(dimensions) if isinstance(d, Continuous)}
    kernel_order = max((dimension.order for dimension in axes.values()), default=2)
    # A kernel of order r removes bias as a polynomial of degree r − 1 does.
    effective_degree = max(degree, kernel_order - 1)
    highest_power = max(min(effective_degree + 2, _MOST_POWER), degree + 1)

    cross_terms = [
        monomial
        for power in range(2, max(degree, 2) + 1)
        for monomial in combinations_with_replacement(axes, power)
        if len(set(monomial)) > 1
    ]
    if degree < 2 and len(cross_terms) > min(local_size, _MOST_CROSS_TERMS):
        cross_terms = []
    powers = [(k,) * power for power in range(2, highest_power + 1) for k in axes]
    # A variable with m distinct values identifies powers up to m − 1.
    identified = [
        monomial
        for monomial in cross_terms + powers
        if all(monomial.count(k) < len(axes[k].distinct) for k in monomial)
    ]
    slopes = [(k,) for k in axes]

    columns = []
    for monomial in [*slopes, *sorted(identified, key=len)]:
        if len(monomial) <= max(degree, 1):
            # The fit's own terms get no ridge, so a polynomial it reproduces is reproduced here.
            columns.append(Column(monomial, floor=_COLLINEAR_SHARE))
        elif len(monomial) == 2:
            columns.append(Column(monomial, ridge=_QUADRATIC_RIDGE))
        else:
            columns.append(Column(monomial, ridge=_HIGHER_RIDGE))
    return tuple(columns)
