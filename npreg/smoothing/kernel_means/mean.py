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
from npreg.smoothing.kernel_means.kernel_terms import UNBOUNDED, KernelTerms
from npreg.smoothing.queries import gradient_query, replaced
from npreg.smoothing.smoother import weights_cancel

LOG_FLOOR = math.log(np.finfo(float).tiny)  # what np counts for a density of 0 or less
_LEAST_LAMBDA = 1e-6  # so that an empty cell still has neighbours
# Bias correction raises λ, as a share of its upper limit, to this power. The bias from λ then
# becomes of higher order too, and a variable that was smoothed out stays so.
_LAMBDA_POWER = 3


def count_outcomes(dimensions: Sequence[Dimension]) -> int:
    """The number of variables whose density or distribution is estimated. They come first."""
    return sum(dimension.density for dimension in dimensions)


def conditioning_sample(sample: Sample, outcomes: int) -> Sample:
    """The sample with only its conditioning variables."""
    x = sample.x
    return replace(sample, x=Points(x.rows[:, outcomes:], x.continuous[outcomes:]))


@dataclass(frozen=True, eq=False)
class KernelMean:
    """The estimator at the bandwidths `values`.

    `operator` is "normal" for a density and "integral" for a distribution function.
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
        """The number of variables in y, and so the first axis of x."""
        return count_outcomes(self.dimensions)

    @property
    def conditional(self) -> bool:
        return self.outcomes < len(self.dimensions)

    @cached_property
    def given(self) -> Sample:
        """The sample with only its conditioning variables."""
        return conditioning_sample(self.sample, self.outcomes)

    @cached_property
    def kernel(self) -> list[Axis]:
        """The product kernel over y and x, for use on the `sources`."""
        kernel = list(self._kernel_without_gaps)
        for k, gaps in self.gaps.items():
            kernel[k] = gaps.kernel(cast(Smooth, kernel[k]))
        return kernel

    @cached_property
    def _kernel_without_gaps(self) -> list[Axis]:
        return [
            self._axis(dimension, value, self.operator if dimension.density else "normal")
            for dimension, value in zip(self.dimensions, self.values.tolist(), strict=True)
        ]

    @cached_property
    def gaps(self) -> dict[int, Gaps]:
        """The gaps that keep point masses whole, for each unbounded outcome that has any.

        Only a distribution function has them. A density can only draw a mass as a bump.
        """
        gaps = {}
        for k, atoms in self.sample.atoms.items():
            dimension, axis = self.dimensions[k], self._kernel_without_gaps[k]
            assert isinstance(dimension, Continuous)
            assert isinstance(axis, Smooth)
            cumulated = dimension.cumulated or self.operator == "integral"
            if cumulated and dimension.bounds == UNBOUNDED:
                gaps[k] = Gaps.for_kernel(atoms, axis, dimension.distinct)
        return gaps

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
        """One variable's kernel at this bandwidth, bias-corrected if the estimator is."""
        if not self.corrected:
            return dimension.axis(value, operator)
        if isinstance(dimension, Continuous):
            higher = profiles.kernel_profile(dimension.family, dimension.order + 2)
            profile = profiles.OPERATORS[operator](higher)
            return replace(dimension.axis(value, operator), profile=profile)
        if dimension.density:
            return dimension.axis(0.0, operator)
        lam = dimension.upper * (value / dimension.upper) ** _LAMBDA_POWER
        return dimension.axis(max(lam, min(value, _LEAST_LAMBDA)))

    def bias_corrected(self, corrected: bool = True) -> KernelMean:
        """The same estimator with bias correction, or with `corrected=False` without it."""
        return self if corrected == self.corrected else replace(self, corrected=corrected)

    def on(self, sample: Sample) -> KernelMean:
        """The same estimator on another sample."""
        return replace(self, sample=sample)

    def with_operator(self, operator: str) -> KernelMean:
        """The density ("normal") or distribution function ("integral") at these bandwidths."""
        return replace(self, operator=operator)

    def denominator_at(self, x: Floats, kernel: Kernel | None = None) -> KernelTerms:
        """The denominator Σ w·K at rows of the conditioning variables."""
        first = self.outcomes
        return KernelTerms(self.given, self.dimensions[first:], (kernel or self.kernel)[first:], x)

    def at(self, rows: Floats, kernel: Kernel | None = None) -> Ratio:
        """The estimate's numerator and denominator at these rows, under its kernel or another."""
        return self.at_targets(self.targets(rows), kernel)

    def at_targets(self, rows: Floats, kernel: Kernel | None = None) -> Ratio:
        """Like `at`, for rows that `targets` has already placed among the sources."""
        kernel = kernel or self.kernel
        numerator = KernelTerms(self.sources, self.dimensions, kernel, rows)
        if not self.conditional:
            return Ratio(numerator, None)
        first = self.outcomes
        # The sample's own array is recognised, which saves preparing the same points again.
        x = self.given.x.rows if rows is self.sample.x.rows else rows[:, first:]
        denominator = self.denominator_at(x, kernel)
        higher_order = any(getattr(d, "order", 2) > 2 for d in self.dimensions[first:])
        undefined = None
        if higher_order and not self.corrected:
            undefined = weights_cancel(self.given, self.kernel[first:], x)
        return Ratio(numerator, denominator, undefined)

    def estimate(self, rows: Floats, axis: int | None = None) -> Floats:
        """θ̂ at each row, or its gradient in one conditioning variable as np defines it."""
        if axis is None:
            return self.at(rows).mean
        contrast = self.contrast(rows, axis)
        if contrast is not None:
            level, reference = contrast
            return self.estimate(level) - self.estimate(reference)
        ratio = self.at(rows)
        # The quotient rule: (N/D)′ = N′/D − (N/D)·D′/D.
        numerator_slope, denominator_slope = ratio.relative(self._derivative_sums(rows, axis))
        return (numerator_slope - ratio.mean * denominator_slope) / self.local_bandwidth(rows, axis)

    def influence(self, rows: Floats, axis: int | None = None) -> Floats:
        """Each sample row's part in the error of `estimate`, to first order: [row, sample row]."""
        contrast = None if axis is None else self.contrast(rows, axis)
        if contrast is not None:
            level, reference = contrast
            return self.influence(level) - self.influence(reference)
        ratio = self.at(rows)
        numerator_terms, denominator_terms = ratio.terms(ratio)
        mean = ratio.mean[:, None]
        influence = numerator_terms - mean * denominator_terms
        if axis is None:
            return influence

        # A slope's influence is the derivative of the influence above.
        derivatives = self._derivative_sums(rows, axis)
        numerator_slope, denominator_slope = ratio.relative(derivatives)
        numerator_slope_terms, denominator_slope_terms = ratio.terms(derivatives)
        slope = (numerator_slope - ratio.mean * denominator_slope)[:, None]
        influence = (
            numerator_slope_terms
            - mean * denominator_slope_terms
            - slope * denominator_terms
            - denominator_slope[:, None] * influence
        )
        return influence / self.local_bandwidth(rows, axis)[:, None]

    def contrast(self, rows: Floats, axis: int) -> tuple[Floats, Floats] | None:
        """For a factor, the two sets of rows whose difference is its gradient; otherwise None."""
        dimension = self.dimensions[axis]
        if isinstance(dimension, Continuous):
            return None
        if dimension.name in ("aitchisonaitken", "uliracine"):  # the unordered kernels
            return rows, replaced(rows, axis, 0)
        upper = gradient_query(rows, axis, "ordered").rows
        return upper, replaced(upper, axis, upper[:, axis] - 1)

    def _derivative_sums(self, rows: Floats, axis: int) -> Ratio:
        """The derivatives of the numerator and the denominator in one variable, times its h."""
        kernel = list(self.kernel)
        smooth = kernel[axis]
        assert isinstance(smooth, Smooth)
        inverse_h_power = smooth.inverse_h_power
        if smooth.at_source is not None:
            inverse_h_power += 1  # each source has its own h, so it must divide inside the sum
        profile = profiles.derivative(smooth.profile)
        kernel[axis] = replace(smooth, profile=profile, inverse_h_power=inverse_h_power)
        return self.at(rows, kernel)

    def local_bandwidth(self, rows: Floats, axis: int) -> Floats:
        """A continuous variable's h at each row, without any factor that varies by source."""
        smooth = self.kernel[axis]
        assert isinstance(smooth, Smooth)
        stretch = smooth.at_target or np.ones_like
        return smooth.bandwidth * stretch(rows[:, axis])


class Ratio:
    """The two kernel sums of an estimate, and their ratio `mean`.

    The divisor is `divisor`·exp(`log_scale`). Without a `denominator` it is the total weight. It is
    NaN where the denominator is 0, and at the rows marked `undefined`.
    """

    def __init__(
        self,
        numerator: KernelTerms,
        denominator: KernelTerms | None,
        undefined: Bools | None = None,
    ) -> None:
        self.numerator = numerator
        self.denominator = denominator
        self.weights = numerator.sample.weights
        self.divisor: Floats
        self.log_scale: Floats
        if denominator is None:
            self.divisor = np.full(len(numerator.values), self.weights.sum())
            self.log_scale = np.zeros(len(numerator.values))
        else:
            self.divisor = np.where(denominator.values == 0, np.nan, denominator.values)
            self.log_scale = denominator.log_scale
        if undefined is not None:
            self.divisor[undefined] = np.nan
        self.mean = numerator.values * self.factor(numerator)

    def factor(self, sums: KernelTerms, power: int = 1) -> Floats:
        """The multiplier that turns `sums.values` into the true sums over divisor^power."""
        logs = np.where(np.isnan(self.divisor), 0.0, sums.log_scale - power * self.log_scale)
        return np.exp(np.minimum(logs, -LOG_FLOOR)) / self.divisor**power

    def relative(self, other: Ratio) -> tuple[Floats, Floats]:
        """The numerator and the denominator of `other`, each over this divisor."""
        assert other.denominator is not None
        return (
            other.numerator.values * self.factor(other.numerator),
            other.denominator.values * self.factor(other.denominator),
        )

    def terms(self, other: Ratio) -> tuple[Floats, Floats]:
        """Like `relative`, but each sample row's term in the two sums, as [row, sample row]."""
        numerator_terms = other.numerator.terms(self.factor(other.numerator))
        if other.denominator is None:
            return numerator_terms, self.weights[None] / self.weights.sum()
        return numerator_terms, other.denominator.terms(self.factor(other.denominator))
