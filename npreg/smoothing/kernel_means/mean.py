"""Densities and distribution functions, conditional or not, as one ratio of kernel sums.

    θ̂(y | x) = Σ_j w_j·k(y, Y_j)·K(x, X_j) / Σ_j w_j·K(x, X_j)

k is a product kernel over Πh for a density, and its integral for a distribution function.
Without conditioning variables K is 1. Rows hold y first, then x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.common import Bools, Floats
from npreg.engine import profiles
from npreg.engine.axes import Axis, Kernel, Smooth
from npreg.engine.points import Points
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.atoms import Gaps
from npreg.smoothing.kernel_means.kernel_terms import KernelTerms
from npreg.smoothing.queries import gradient_query, replaced
from npreg.smoothing.smoother import weights_cancel

LOG_FLOOR = math.log(np.finfo(float).tiny)  # what np counts for a density of 0 or less
_LEAST_LAMBDA = 1e-6  # so that an empty cell still has neighbours


def count_outcomes(dimensions: Sequence[Dimension]) -> int:
    return sum(dimension.density for dimension in dimensions)


def conditioning_sample(sample: Sample, outcomes: int) -> Sample:
    """The sample with only its conditioning variables."""
    x = sample.x
    return replace(sample, x=Points(x.rows[:, outcomes:], x.continuous[outcomes:]))


@dataclass(frozen=True, eq=False)
class KernelMean:
    """The estimator at given bandwidths. `operator` is "normal" or "integral".

    If `corrected`, the kernels are two orders higher at the same h and factors are smoothed
    less, which removes the leading bias.
    """

    sample: Sample
    dimensions: Sequence[Dimension]
    values: Floats
    operator: str = "normal"
    corrected: bool = False

    @cached_property
    def outcomes(self) -> int:
        return count_outcomes(self.dimensions)

    @property
    def conditional(self) -> bool:
        return self.outcomes < len(self.dimensions)

    @cached_property
    def given(self) -> Sample:
        return conditioning_sample(self.sample, self.outcomes)

    @cached_property
    def kernel(self) -> list[Axis]:
        kernel = list(self._plain_kernel)
        for k, gaps in self.gaps.items():
            kernel[k] = gaps.kernel(cast(Smooth, kernel[k]))
        return kernel

    @cached_property
    def _plain_kernel(self) -> list[Axis]:
        return [
            self._axis(dimension, value, self.operator if dimension.density else "normal")
            for dimension, value in zip(self.dimensions, self.values.tolist(), strict=True)
        ]

    @cached_property
    def gaps(self) -> dict[int, Gaps]:
        """The outcomes whose point masses are kept whole. A density can only draw them as bumps."""
        found = {}
        for k, atoms in self.sample.atoms.items():
            dimension, axis = self.dimensions[k], self._plain_kernel[k]
            assert isinstance(dimension, Continuous)
            assert isinstance(axis, Smooth)
            cumulated = dimension.cumulated or self.operator == "integral"
            if cumulated and dimension.bounds == Continuous.bounds:
                found[k] = Gaps.for_kernel(atoms, axis, dimension.distinct)
        return found

    @cached_property
    def sources(self) -> Sample:
        """The sample, with the `gaps` opened."""
        if not self.gaps:
            return self.sample
        rows = self.sample.x.rows.copy()
        for k, gaps in self.gaps.items():
            rows[:, k] = gaps.sources(rows[:, k])
        return replace(self.sample, x=Points(rows, self.sample.x.continuous))

    def targets(self, rows: Floats) -> Floats:
        """Where these rows lie among the `sources`."""
        for k, gaps in self.gaps.items():
            rows = replaced(rows, k, gaps.targets(rows[:, k]))
        return rows

    def _axis(self, dimension: Dimension, value: float, operator: str) -> Axis:
        if not self.corrected:
            return dimension.axis(value, operator)
        if isinstance(dimension, Continuous):
            higher = profiles.kernel_profile(dimension.family, dimension.order + 2)
            profile = profiles.OPERATORS[operator](higher)
            return replace(dimension.axis(value, operator), profile=profile)
        if dimension.density:
            return dimension.axis(0.0, operator)
        # The bias from λ becomes of higher order too, and a variable smoothed out stays so.
        lam = dimension.upper * (value / dimension.upper) ** 3
        return dimension.axis(max(lam, min(value, _LEAST_LAMBDA)))

    def bias_corrected(self, corrected: bool = True) -> KernelMean:
        return self if corrected == self.corrected else replace(self, corrected=corrected)

    def on(self, sample: Sample) -> KernelMean:
        return replace(self, sample=sample)

    def under(self, operator: str) -> KernelMean:
        return replace(self, operator=operator)

    def given_weight(self, x: Floats, kernel: Kernel | None = None) -> KernelTerms:
        """The divisor Σ w·K at rows of the conditioning variables."""
        first = self.outcomes
        return KernelTerms(self.given, self.dimensions[first:], (kernel or self.kernel)[first:], x)

    def at(self, rows: Floats, kernel: Kernel | None = None) -> Ratio:
        return self.at_targets(self.targets(rows), kernel)

    def at_targets(self, rows: Floats, kernel: Kernel | None = None) -> Ratio:
        kernel, first = kernel or self.kernel, self.outcomes
        above = KernelTerms(self.sources, self.dimensions, kernel, rows)
        if not self.conditional:
            return Ratio(above, None)
        x = self.given.x.rows if rows is self.sample.x.rows else rows[:, first:]
        below, spoiled = self.given_weight(x, kernel), None
        if not self.corrected and any(getattr(d, "order", 2) > 2 for d in self.dimensions[first:]):
            spoiled = weights_cancel(self.given, self.kernel[first:], x)
        return Ratio(above, below, spoiled)

    def estimate(self, rows: Floats, axis: int | None = None) -> Floats:
        """θ̂ at each row, or its gradient in one conditioning variable as np defines it."""
        if axis is None:
            return self.at(rows).mean
        if (ends := self.contrast(rows, axis)) is not None:
            return self.estimate(ends[0]) - self.estimate(ends[1])
        level = self.at(rows)
        above, below = level.relative(self._moved(rows, axis))
        return (above - level.mean * below) / self.local_bandwidth(rows, axis)

    def influence(self, rows: Floats, axis: int | None = None) -> Floats:
        """[row, sample row]: each sample row's share in the error of `estimate`, to first order."""
        if axis is not None and (ends := self.contrast(rows, axis)) is not None:
            return self.influence(ends[0]) - self.influence(ends[1])
        level = self.at(rows)
        above, below = level.terms(level)
        mean = level.mean[:, None]
        influence = above - mean * below
        if axis is None:
            return influence
        moved = self._moved(rows, axis)
        (rise, drift), (moved_above, moved_below) = level.relative(moved), level.terms(moved)
        slope = (rise - level.mean * drift)[:, None]
        influence = moved_above - mean * moved_below - slope * below - drift[:, None] * influence
        return influence / self.local_bandwidth(rows, axis)[:, None]

    def contrast(self, rows: Floats, axis: int) -> tuple[Floats, Floats] | None:
        """For a factor, the two sets of rows whose difference is its gradient."""
        dimension = self.dimensions[axis]
        if isinstance(dimension, Continuous):
            return None
        if dimension.name in ("aitchisonaitken", "uliracine"):
            return rows, replaced(rows, axis, 0)
        upper = gradient_query(rows, axis, "ordered").rows
        return upper, replaced(upper, axis, upper[:, axis] - 1)

    def _moved(self, rows: Floats, axis: int) -> Ratio:
        """The sums' derivatives in one variable, times its h."""
        kernel = list(self.kernel)
        smooth = kernel[axis]
        assert isinstance(smooth, Smooth)
        profile, own_h = profiles.derivative(smooth.profile), smooth.at_source is not None
        kernel[axis] = replace(
            smooth, profile=profile, inverse_h_power=smooth.inverse_h_power + own_h
        )
        return self.at(rows, kernel)

    def local_bandwidth(self, rows: Floats, axis: int) -> Floats:
        smooth = self.kernel[axis]
        assert isinstance(smooth, Smooth)
        stretch = smooth.at_target or np.ones_like
        return smooth.bandwidth * stretch(rows[:, axis])


class Ratio:
    """The two sums of an estimate. Without `below`, the divisor is the total weight."""

    def __init__(
        self, above: KernelTerms, below: KernelTerms | None, spoiled: Bools | None = None
    ) -> None:
        self.above, self.below, self.weights = above, below, above.sample.weights
        self.total = np.full(len(above.values), self.weights.sum())
        self.log_scale = np.zeros(len(above.values))
        if below:
            self.total = np.where(below.values == 0, np.nan, below.values)
            self.log_scale = below.log_scale
        if spoiled is not None:
            self.total[spoiled] = np.nan
        self.mean = above.values * self.factor(above)

    def factor(self, sums: KernelTerms, power: int = 1) -> Floats:
        """What turns the values of `sums` into their ratio to a power of the divisor."""
        logs = np.where(np.isnan(self.total), 0.0, sums.log_scale - power * self.log_scale)
        return np.exp(np.minimum(logs, -LOG_FLOOR)) / self.total**power

    def relative(self, other: Ratio) -> tuple[Floats, Floats]:
        """The two sums of `other` over this divisor."""
        assert other.below
        above, below = (sums.values * self.factor(sums) for sums in (other.above, other.below))
        return above, below

    def terms(self, other: Ratio) -> tuple[Floats, Floats]:
        """The terms of the two sums of `other` over this divisor, as [row, sample row]."""
        above = other.above.terms(self.factor(other.above))
        if not other.below:
            return above, self.weights[None] / self.weights.sum()
        return above, other.below.terms(self.factor(other.below))
