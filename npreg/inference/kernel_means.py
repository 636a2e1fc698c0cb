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

# Sizes, in pairs of target and sample row unless they say otherwise.
MOST_PAIRS = 10**10  # errors that would visit more are refused, for the time they would take
_MOST_BAND_PAIRS = 2**28  # a uniform band holds all of its pairs at once: 2 GiB
_BLOCK_PAIRS = 2**22  # held at once for pointwise errors
_LEAST_BLOCK_ROWS = 16  # targets, so that a large sample does not make blocks too small to be quick
_FEW_PAIRS = 2**17  # up to here every pair is visited, even if kernel sums could give the variance
_BOOTSTRAP_ROWS = 4096  # targets whose draws are held at once

_LEAST_LOCAL_UNITS = 2  # a variance cannot be estimated from fewer rows or clusters
_LOG_H_STEP = 0.1  # of a central difference: a longer one is smoother, a shorter one less biased

# The fit to a Gaussian kernel's squared integral.
_FIT_REACH = 8  # bandwidths, beyond which the integral is 0 or 1 to rounding
_FIT_POINTS = 401
_FIT_DEGREE = 20  # a higher one fits more closely, and makes each kernel value dearer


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
        """The degrees of freedom for intervals."""
        return math.inf if self.cov_type == "asymptotic" else self._design.df

    def at(self, rows: Floats) -> Floats:
        """The variance of the estimate at each row."""
        if self.cov_type == "asymptotic":
            return textbook_variance(self.estimator, rows, self.axis)
        variance = self._empirical(rows)
        if not self._mean.conditional:
            return variance
        # Rows show no scatter about an estimate that one of them, or one cluster, makes up.
        # There the textbook variance serves as a floor.
        contrast = None if self.axis is None else self.estimator.contrast(rows, self.axis)
        evaluated_at = [rows] if contrast is None else contrast
        units = np.min([self._local_units(end) for end in evaluated_at], axis=0)
        too_few = units < _LEAST_LOCAL_UNITS
        if too_few.any():
            uncorrected = self.estimator.bias_corrected(False)
            textbook = textbook_variance(uncorrected, rows[too_few], self.axis, units[too_few])
            variance[too_few] = np.fmax(variance[too_few], textbook)
        return variance

    @property
    def _mean(self) -> KernelMean:
        """The estimator itself, or the distribution function that a quantile inverts."""
        return self.estimator.cdf if isinstance(self.estimator, KernelQuantile) else self.estimator

    def _local_units(self, rows: Floats) -> Floats:
        """The effective number of rows, or of clusters, behind each conditional estimate."""
        mean = self._mean.bias_corrected(False)
        design = self._design
        conditioning = len(mean.dimensions) - mean.outcomes
        x = rows[:, -conditioning:]  # from the end, since a quantile's rows hold no outcome
        if not design.clustered:
            return 1 / _typical_share(mean, x)
        squared_shares = []
        for part in _split(x, max(_BLOCK_PAIRS // design.rows, _LEAST_BLOCK_ROWS)):
            weight = mean.denominator_at(part)
            shares = weight.terms(1 / np.where(weight.values == 0, np.nan, weight.values))
            squared_shares.append(column_squares(design.totals(shares.T)))
        return 1 / np.concatenate(squared_shares)

    def _empirical(self, rows: Floats) -> Floats:
        """The bootstrap or the robust variance at each row."""
        if self.cov_type == "bootstrap":
            variances = []
            for part in _split(rows, _BOOTSTRAP_ROWS):
                draws = np.ma.masked_invalid(self._draws(part))
                variances.append(draws.var(axis=0, ddof=1).filled(np.nan))
            return np.concatenate(variances)
        many = len(rows) * len(self.estimator.sample) > _FEW_PAIRS
        if many and self.axis is None and _has_squared_form(self._mean):
            squares = _squared_influence(self.estimator, rows)
        else:
            blocks = self._influence(rows)
            squares = np.concatenate([self._design.variances(block.T) for block in blocks])
        return squares * self._design.small_sample_factor

    def covariance(self, rows: Floats) -> Floats:
        """The covariance matrix of the estimates at these rows."""
        if self.cov_type == "bootstrap":
            return draw_covariance(self._draws(rows))
        design = self._design
        if len(rows) * design.units > _MOST_BAND_PAIRS:
            raise TooMuchWork(
                f"A uniform band at {len(rows):,} points on {design.units:,} rows is too large. "
                "Use fewer points."
            )
        # Totals are taken block by block, so that only the units' need be held.
        totals = np.hstack([design.totals(block.T) for block in self._influence(rows)])
        return design.of_units.covariance(totals) * design.small_sample_factor

    def _influence(self, rows: Floats) -> Iterator[Floats]:
        """The influence [row, sample row], for one block of the rows at a time."""
        n = len(self.estimator.sample)
        if len(rows) * n > MOST_PAIRS:
            raise TooMuchWork(
                f"These errors visit every pair of {len(rows):,} points and {n:,} rows; the "
                f"limit is {MOST_PAIRS:,} pairs. Ask for them on a grid."
            )
        for part in _split(rows, max(_BLOCK_PAIRS // n, _LEAST_BLOCK_ROWS)):
            yield self.estimator.influence(part, self.axis) + self._through_bandwidths(part)

    def _through_bandwidths(self, rows: Floats) -> Floats | float:
        """The influence that sample rows have by moving the adaptive bandwidths; 0 if none do.

        Without it, an adaptive density's standard errors are a third too low.
        """
        estimator = self.estimator
        total: Floats | float = 0.0
        for k, outcome in _adaptive_outcomes(estimator).items():
            assert isinstance(estimator, KernelMean)
            before, after = estimator.dimensions[:k], estimator.dimensions[k + 1 :]
            wider, narrower = (
                replace(estimator, dimensions=[*before, outcome.widened(math.exp(step)), *after])
                for step in (_LOG_H_STEP, -_LOG_H_STEP)
            )
            change = wider.influence(rows, self.axis) - narrower.influence(rows, self.axis)
            change /= 2 * _LOG_H_STEP  # now the derivative in each sample row's log h
            total = total + outcome.bandwidth_influence(estimator.values[k], change)
        return total

    def _draws(self, rows: Floats) -> Floats:
        """Bootstrap draws as [draw, row]. Wild ones are centred at 0, not at the estimate."""
        sample, resampler = self.estimator.sample, self.resampler
        if resampler.scheme == "wild":
            blocks = self._influence(rows)
            return np.hstack([resampler.wild_sums(sample, block.T) for block in blocks])
        return resampler.replicate(partial(_refitted, self.estimator, rows, self.axis), sample)


def _adaptive_outcomes(estimator: KernelEstimate) -> dict[int, Neighbours]:
    """A density's outcomes that have adaptive bandwidths, by axis.

    Distribution functions and quantiles hardly feel those bandwidths, so they get none.
    """
    if not isinstance(estimator, KernelMean) or estimator.operator != "normal":
        return {}
    return {
        k: outcome
        for k, outcome in enumerate(estimator.dimensions[: estimator.outcomes])
        if isinstance(outcome, Neighbours) and outcome.adaptive
    }


def _split(rows: Floats, size: int) -> list[Floats]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _refitted(estimator: KernelEstimate, rows: Floats, axis: int | None, drawn: Ints) -> Floats:
    return estimator.on(estimator.sample.take(drawn)).estimate(rows, axis)


def _has_squared_form(mean: KernelMean) -> bool:
    """Whether `_squared_influence` applies.

    Each independent unit must have a single term in the sums, which clusters, mirror images and
    adaptive bandwidths rule out. And the engine must be able to sum its square accurately, which
    rules out an integrated Gaussian kernel above fourth order.
    """
    shapes = [axis.profile for axis in mean.kernel if isinstance(axis, Smooth)]
    above_fourth = any(p.cumulative and not p.compact and len(p.coefficients) > 2 for p in shapes)
    several_terms = mean.sample.clusters is not None or bounded_axes(mean.dimensions)
    return not (several_terms or above_fourth or _adaptive_outcomes(mean))


def _squared_influence(estimator: KernelEstimate, rows: Floats) -> Floats:
    """Σ influence² from three sums under squared kernels, which can take linear time.

    With l_j the row's share in the mean and k_j its outcome kernel, the influence is
    l_j·(k_j − θ̂). Its squares add up to Σ l²·k² − 2·θ̂·Σ l²·k + θ̂²·Σ l².
    """
    if isinstance(estimator, KernelQuantile):
        squares = _squared_influence(estimator.cdf, estimator.roots(rows))
        return squares * estimator.sparsity(rows, np.sqrt(squares)) ** 2
    ratio = estimator.at(rows)
    targets = estimator.targets(rows)

    def under_squared_shares(kernel: list[Axis], power: int) -> Floats:
        sums = squared_terms(estimator.sources, estimator.dimensions, kernel, targets, power)
        return sums.values * ratio.factor(sums, 2)

    first = estimator.outcomes
    squared = [_squared(axis) for axis in estimator.kernel]
    second_moment = under_squared_shares(squared, power=2)
    first_moment = under_squared_shares(estimator.kernel[:first] + squared[first:], power=1)
    share = _typical_share(estimator, rows[:, first:])
    return np.maximum(second_moment - 2 * ratio.mean * first_moment + ratio.mean**2 * share, 0.0)


def _squared(axis: Axis) -> Axis:
    """The axis with its kernel squared; approximately, for an integrated Gaussian."""
    if isinstance(axis, Smooth) and axis.profile.cumulative and not axis.profile.compact:
        return replace(axis, profile=_squared_integral(axis.profile))
    return axis.squared()


@cache
def _squared_integral(profile: Profile) -> Profile:
    """The square of an integrated Gaussian kernel, for which the engine has no exact form.

    It is approximated by Φ(u) + P(u)·exp(−u²/2), with the polynomial P fitted by least squares.
    """
    u = np.linspace(-_FIT_REACH, _FIT_REACH, _FIT_POINTS)
    normal_cdf = replace(profile, coefficients=(0.0,))
    rest = profile(u) ** 2 - normal_cdf(u)
    design = hermite_e.hermevander(u, _FIT_DEGREE) * np.exp(-(u**2) / 2)[:, None]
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
    result = np.ones(len(rows))
    bounds = bounded_axes(estimator.dimensions)
    for k, axis in enumerate(estimator.kernel[: estimator.outcomes]):
        if not isinstance(axis, Smooth) or axis.profile.cumulative:
            continue
        convolved = replace(axis, profile=profiles.convolution(axis.profile))
        if k in bounds:
            images, owners, signs = mirror_images(rows[:, k], bounds[k], convolved)
        else:  # each row is its own only image
            images = rows[:, k]
            owners = np.arange(len(rows))
            signs = np.ones(len(rows))
        overlap = signs * convolved.profile((images - rows[owners, k]) / axis.bandwidth)
        stretch = (axis.at_target or axis.at_source or np.ones_like)(rows[:, k])
        result *= np.bincount(owners, overlap, len(rows)) / (axis.bandwidth * stretch)
    return result


def textbook_variance(
    estimator: KernelEstimate, rows: Floats, axis: int | None = None, size: Floats | None = None
) -> Floats:
    """The asymptotic variance at each row, of the estimate or of its gradient along `axis`.

    For a density it is f·R(K)^q/(n·Πh), where R(K) = ∫K² and q counts the continuous outcomes.
    For a distribution function it is F·(1 − F)/n, and a quantile's follows by the delta method.
    The local sample `size` n is by default Σ K over R(K) for each continuous x.
    """
    contrast = None if axis is None else estimator.contrast(rows, axis)
    if contrast is not None:
        level, reference = contrast
        differ = (level != reference).any(axis=1)  # a level less itself is exactly 0
        return differ * sum(textbook_variance(estimator, end, None, size) for end in contrast)
    if isinstance(estimator, KernelQuantile):
        roots = estimator.roots(rows)
        cdf_se = np.sqrt(textbook_variance(estimator.cdf, roots, None, size))
        cdf_axis = None if axis is None else axis + 1
        cdf_variance = textbook_variance(estimator.cdf, roots, cdf_axis, size)
        return cdf_variance * estimator.sparsity(rows, cdf_se) ** 2

    sample = estimator.sample
    ratio = estimator.at(rows)
    if estimator.operator == "integral":
        row_variance = ratio.mean * (1 - ratio.mean)
    else:
        row_variance = ratio.mean * _roughness(estimator, rows)
    default_size = ratio.divisor * np.exp(ratio.log_scale) * sample.effective_size / len(sample)
    for k, smooth in enumerate(estimator.kernel):
        if k >= estimator.outcomes and isinstance(smooth, Smooth):
            roughness = profiles.roughness(smooth.profile)
            default_size /= roughness
            if k == axis:  # a slope has R(K′)/h² in place of R(K)
                row_variance *= profiles.roughness(profiles.derivative(smooth.profile)) / roughness
                row_variance /= estimator.local_bandwidth(rows, k) ** 2
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.maximum(row_variance / (default_size if size is None else size), 0.0)
