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

_LEAST_LAMBDA = 1e-4
_GAUSSIAN_REACH = 3.5  # bandwidths; the weight is then 1/500, and soon a slope fades to 0
_MOST_DUMMIES = 16
_MOST_CROSS_TERMS = 28


def corrected_smoother(
    sample: Sample, dimensions: Sequence[Dimension], values: Floats, degree: int, local_size: float
) -> LocalSmoother:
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
        neighbours = 1 if len(dimension.distinct) == 2 else 2
        least = (neighbours + 0.1) * dimension.resolution / min(profile.support, 4.0)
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
    """Slopes, each variable's powers to two past the fit's, and cross terms if data allow."""
    axes = {k: d for k, d in enumerate(dimensions) if isinstance(d, Continuous)}
    order = max((dimension.order for dimension in axes.values()), default=2)
    highest = max(min(max(degree, order - 1) + 2, 5), degree + 1)
    monomials = [
        monomial
        for power in range(2, max(degree, 2) + 1)
        for monomial in combinations_with_replacement(axes, power)
        if len(set(monomial)) > 1
    ]
    if degree < 2 and len(monomials) > min(local_size, _MOST_CROSS_TERMS):
        monomials = []
    monomials += [(k,) * power for power in range(2, highest + 1) for k in axes]
    usable = [m for m in monomials if all(m.count(k) < len(axes[k].distinct) for k in m)]
    # The fit's own terms get no ridge, so that a polynomial it reproduces is reproduced here.
    return tuple(
        Column(monomial, floor=1e-4)
        if len(monomial) <= max(degree, 1)
        else Column(monomial, ridge=1e-3 if len(monomial) == 2 else 1e-2)
        for monomial in [(k,) for k in axes] + sorted(usable, key=len)
    )
