"""Variances of densities, distributions, quantiles and their gradients, under each `cov_type`.

The robust variance is that of a ratio of weighted means: the sum of the squared influences of
the rows, or of the clusters. Bootstraps hold the bandwidths fixed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from numpy.polynomial import hermite_e

from npreg.bandwidths.neighbours import Neighbours
from npreg.common import Floats, Ints
from npreg.engine import profiles
from npreg.engine.axes import Axis, Smooth
from npreg.engine.profiles import Profile
from npreg.engine.sums import TooMuchWork
from npreg.sampling.design import SamplingDesign, column_squares
from npreg.sampling.resampling import Resampler, draw_covariance
from npreg.smoothing.kernel_means.kernel_terms import bounded_axes, mirror_images, squared_terms
from npreg.smoothing.kernel_means.mean import KernelMean
from npreg.smoothing.kernel_means.quantiles import KernelQuantile
from npreg.smoothing.smoother import local_size

KernelEstimate = KernelMean | KernelQuantile

MOST_PAIRS = 10**10
_BLOCK_PAIRS, _FEW_PAIRS = 2**22, 2**17
_BOOTSTRAP_ROWS = 4096


@dataclass(frozen=True, eq=False)
class KernelMeanInference:
    """Sampling variances of an estimator, or of its gradient along `axis`."""

    estimator: KernelEstimate
    axis: int | None
    cov_type: str
    resampler: Resampler

    @property
    def _design(self) -> SamplingDesign:
        return self.estimator.sample.design

    @property
    def df(self) -> float:
        return math.inf if self.cov_type == "asymptotic" else self._design.df

    def at(self, rows: Floats) -> Floats:
        if self.cov_type == "asymptotic":
            return textbook_variance(self.estimator, rows, self.axis)
        variance = self._empirical(rows)
        if self._mean.conditional:
            # Rows show no scatter about an estimate that one of them, or one cluster, makes up.
            ends = self.axis is not None and self.estimator.contrast(rows, self.axis)
            size = np.min([self._local_units(end) for end in ends or [rows]], axis=0)
            if (alone := size < 2).any():
                plain = self.estimator.bias_corrected(False)
                textbook = textbook_variance(plain, rows[alone], self.axis, size[alone])
                variance[alone] = np.fmax(variance[alone], textbook)
        return variance

    @property
    def _mean(self) -> KernelMean:
        return self.estimator.cdf if isinstance(self.estimator, KernelQuantile) else self.estimator

    def _local_units(self, rows: Floats) -> Floats:
        """The effective number of rows, or of clusters, behind each estimate."""
        mean, first = self._mean.bias_corrected(False), self._mean.outcomes
        x, design = rows[:, first - len(mean.dimensions) :], self._design
        if not design.clustered:
            return 1 / _typical_share(mean, x)
        shares = []
        for part in _split(x, max(_BLOCK_PAIRS // design.rows, 16)):
            weight = mean.given_weight(part)
            terms = weight.terms(1 / np.where(weight.values == 0, np.nan, weight.values))
            shares.append(column_squares(design.totals(terms.T)))
        return 1 / np.concatenate(shares)

    def _empirical(self, rows: Floats) -> Floats:
        if self.cov_type == "bootstrap":
            draws = (self._draws(part) for part in _split(rows, _BOOTSTRAP_ROWS))
            variances = (np.ma.masked_invalid(each).var(axis=0, ddof=1) for each in draws)
            return np.concatenate([each.filled(np.nan) for each in variances])
        many = len(rows) * len(self.estimator.sample) > _FEW_PAIRS
        if many and self.axis is None and _has_squared_form(self._mean):
            squares = _squared_influence(self.estimator, rows)
        else:
            squares = np.concatenate([self._design.variances(b.T) for b in self._influence(rows)])
        return squares * self._design.centring_factor

    def covariance(self, rows: Floats) -> Floats:
        if self.cov_type == "bootstrap":
            return draw_covariance(self._draws(rows))
        design = self._design
        if len(rows) * design.units > 2**28:
            raise TooMuchWork(
                f"A uniform band at {len(rows):,} points on {design.units:,} rows is too large. "
                "Use fewer points."
            )
        # Totals are taken block by block, so that only the units' need be held.
        totals = np.hstack([design.totals(block.T) for block in self._influence(rows)])
        return design.of_units.covariance(totals) * design.centring_factor

    def _influence(self, rows: Floats) -> Iterator[Floats]:
        n = len(self.estimator.sample)
        if len(rows) * n > MOST_PAIRS:
            raise TooMuchWork(
                f"These errors visit every pair of {len(rows):,} points and {n:,} rows; the "
                f"limit is {MOST_PAIRS:,} pairs. Ask for them on a grid."
            )
        for part in _split(rows, max(_BLOCK_PAIRS // n, 16)):
            yield self.estimator.influence(part, self.axis) + self._through_bandwidths(part)

    def _through_bandwidths(self, rows: Floats) -> Floats | float:
        """Adaptive bandwidths are random too: without this, a density's errors are a third low."""
        estimator = self.estimator
        total: Floats | float = 0.0
        for k, outcome in _adaptive_outcomes(estimator).items():
            assert isinstance(estimator, KernelMean)
            before, after = estimator.dimensions[:k], estimator.dimensions[k + 1 :]
            wide, narrow = (
                replace(estimator, dimensions=[*before, outcome.widened(math.exp(step)), *after])
                for step in (0.1, -0.1)
            )
            slopes = (wide.influence(rows, self.axis) - narrow.influence(rows, self.axis)) / 0.2
            total = total + outcome.crowding(estimator.values[k], slopes)
        return total

    def _draws(self, rows: Floats) -> Floats:
        sample, resampler = self.estimator.sample, self.resampler
        if resampler.scheme == "wild":
            return np.hstack([resampler.wild_sums(sample, b.T) for b in self._influence(rows)])
        return resampler.replicate(partial(_refitted, self.estimator, rows, self.axis), sample)


def _adaptive_outcomes(estimator: KernelEstimate) -> dict[int, Neighbours]:
    """A density's own variables that have adaptive bandwidths; integrals hardly feel them."""
    if not isinstance(estimator, KernelMean) or estimator.operator != "normal":
        return {}
    outcomes = enumerate(estimator.dimensions[: estimator.outcomes])
    return {k: each for k, each in outcomes if isinstance(each, Neighbours) and each.adaptive}


def _split(rows: Floats, size: int) -> list[Floats]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _refitted(estimator: KernelEstimate, rows: Floats, axis: int | None, drawn: Ints) -> Floats:
    return estimator.on(estimator.sample.take(drawn)).estimate(rows, axis)


def _has_squared_form(mean: KernelMean) -> bool:
    """Whether each row has one term of its own, whose square the engine can sum accurately."""
    shapes = [axis.profile for axis in mean.kernel if isinstance(axis, Smooth)]
    above_fourth = any(p.cumulative and not p.compact and len(p.coefficients) > 2 for p in shapes)
    shared = mean.sample.clusters is not None or bounded_axes(mean.dimensions)
    return not (shared or above_fourth or _adaptive_outcomes(mean))


def _squared_influence(estimator: KernelEstimate, rows: Floats) -> Floats:
    """Σ influence² from three sums under squared kernels, which can take linear time."""
    if isinstance(estimator, KernelQuantile):
        squares = _squared_influence(estimator.cdf, estimator.roots(rows))
        return squares * estimator.sparsity(rows, np.sqrt(squares)) ** 2
    ratio, first, kernel = estimator.at(rows), estimator.outcomes, estimator.kernel
    squared, targets = [_squared(axis) for axis in kernel], estimator.targets(rows)
    second, cross = (
        sums.values * ratio.factor(sums, 2)
        for sums in (
            squared_terms(estimator.sources, estimator.dimensions, axes, targets, power)
            for axes, power in ((squared, 2), (kernel[:first] + squared[first:], 1))
        )
    )
    share = _typical_share(estimator, rows[:, first:])
    return np.maximum(second - 2 * ratio.mean * cross + ratio.mean**2 * share, 0.0)


def _squared(axis: Axis) -> Axis:
    if isinstance(axis, Smooth) and axis.profile.cumulative and not axis.profile.compact:
        return replace(axis, profile=_squared_integral(axis.profile))
    return axis.squared()


@cache
def _squared_integral(profile: Profile) -> Profile:
    """G² as Φ + P·exp(−u²/2), with P fitted by least squares: the engine has no exact form."""
    u = np.linspace(-8, 8, 401)
    rest = profile(u) ** 2 - replace(profile, coefficients=(0.0,))(u)
    design = hermite_e.hermevander(u, 20) * np.exp(-(u**2) / 2)[:, None]
    sizes = np.linalg.norm(design, axis=0)
    fitted = np.linalg.lstsq(design / sizes, rest)[0] / sizes
    return replace(profile, coefficients=tuple(hermite_e.herme2poly(fitted).tolist()))


def _typical_share(estimator: KernelMean, x: Floats) -> Floats:
    """Σ l², where l are the rows' shares in the mean given x: one over the local sample size."""
    if not estimator.conditional:
        return np.full(len(x), 1 / estimator.sample.effective_size)
    size = local_size(estimator.given, estimator.kernel[estimator.outcomes :], x)
    return 1 / np.where(size > 0, size, np.nan)


def one_row_variance(estimator: KernelMean, rows: Floats) -> Floats:
    """The square of what one more row at each point would add to the estimate.

    Intervals include it, so that they do not shrink to a point where no row is near.
    """
    share = np.minimum(_typical_share(estimator, rows[:, estimator.outcomes :]), 1.0)
    return (share * _roughness(estimator, rows)) ** 2


def _roughness(estimator: KernelMean, rows: Floats) -> Floats:
    """∫k² over the continuous outcomes of a density: Π R(K)/h, and up to twice that at a bound."""
    result, bounds = np.ones(len(rows)), bounded_axes(estimator.dimensions)
    for k, axis in enumerate(estimator.kernel[: estimator.outcomes]):
        if not isinstance(axis, Smooth) or axis.profile.cumulative:
            continue
        convolved = replace(axis, profile=profiles.convolution(axis.profile))
        images, owners, signs = rows[:, k], np.arange(len(rows)), np.ones(len(rows))
        if k in bounds:
            images, owners, signs = mirror_images(rows[:, k], bounds[k], convolved)
        overlap = signs * convolved.profile((images - rows[owners, k]) / axis.bandwidth)
        stretch = (axis.at_target or axis.at_source or np.ones_like)(rows[:, k])
        result *= np.bincount(owners, overlap, len(rows)) / (axis.bandwidth * stretch)
    return result


def textbook_variance(
    estimator: KernelEstimate, rows: Floats, axis: int | None = None, size: Floats | None = None
) -> Floats:
    """f·R(K)^q/(n·Πh) or F·(1 − F)/n. The local sample `size` n is by default Σ K/R(K)^q."""
    if axis is not None and (ends := estimator.contrast(rows, axis)):
        differ = (ends[0] != ends[1]).any(axis=1)
        return differ * sum(textbook_variance(estimator, end, None, size) for end in ends)
    if isinstance(estimator, KernelQuantile):
        roots = estimator.roots(rows)
        se = np.sqrt(textbook_variance(estimator.cdf, roots, None, size))
        moved = None if axis is None else axis + 1
        return (
            textbook_variance(estimator.cdf, roots, moved, size) * estimator.sparsity(rows, se) ** 2
        )
    ratio, sample = estimator.at(rows), estimator.sample
    mean = ratio.mean
    spread = mean * (1 - mean if estimator.operator == "integral" else _roughness(estimator, rows))
    mass = ratio.total * np.exp(ratio.log_scale) * sample.effective_size / len(sample)
    for k, smooth in enumerate(estimator.kernel):
        if k >= estimator.outcomes and isinstance(smooth, Smooth):
            mass /= (roughness := profiles.roughness(smooth.profile))
            if k == axis:
                spread *= profiles.roughness(profiles.derivative(smooth.profile)) / roughness
                spread /= estimator.local_bandwidth(rows, k) ** 2
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.maximum(spread / (mass if size is None else size), 0.0)
