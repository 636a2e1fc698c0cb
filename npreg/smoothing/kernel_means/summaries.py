"""What follows from a fitted density: random draws, its integrated error, and its h → 0 limit."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from npreg.bandwidths.dimensions import product_kernel
from npreg.common import Floats, Ints
from npreg.engine import profiles
from npreg.engine.axes import Axis, LevelWeights, Smooth
from npreg.engine.points import Points
from npreg.engine.sums import Pairs, Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.kernel_terms import KernelTerms, bounded_axes, fold
from npreg.smoothing.kernel_means.mean import KernelMean


def draw_outcomes(density: KernelMean, given: Floats, rng: np.random.Generator) -> Floats:
    """One draw for each row of `given`: a sample row by its weight there, plus kernel noise."""
    chosen, defined = _choose_rows(density, given, rng)
    draws = density.sample.x.rows[chosen, : density.outcomes]
    for column, axis in zip(draws.T, density.kernel, strict=False):
        shares = rng.random(len(draws))
        if isinstance(axis, LevelWeights):
            below = (axis.weights / axis.weights.sum(axis=0)).cumsum(axis=0)[:-1]
            column[:] = sum(level[column.astype(int)] <= shares for level in below)
            continue
        noise = ndtri(shares)
        if axis.profile.compact:
            u = np.linspace(-axis.profile.support, axis.profile.support, 4097)
            noise = np.interp(shares, profiles.integral(axis.profile)(u), u)
        column += axis.bandwidth * (axis.at_source or np.ones_like)(column) * noise
    for k, bounds in bounded_axes(density.dimensions).items():
        draws[:, k] = fold(draws[:, k], bounds)
    return np.where(defined[:, None], draws, np.nan)


def _choose_rows(
    density: KernelMean, given: Floats, rng: np.random.Generator
) -> tuple[Ints, np.ndarray]:
    sample = density.sample
    order = np.lexsort((sample.weights, sample.x.labels))  # so that row order changes nothing
    shares, defined = rng.random(len(given)), np.ones(len(given), dtype=bool)
    if not density.conditional:
        below = sample.weights[order].cumsum()
        return order[np.searchsorted(below[:-1], shares * below[-1], "right")], defined
    places, step = np.empty(len(given), np.int64), max(2**22 // len(sample), 16)
    for start in range(0, len(given), step):
        block = slice(start, start + step)
        sums = density.given_weight(given[block])
        below = sums.terms(np.ones(len(sums.values)))[:, order].cumsum(axis=1)
        places[block] = (below[:, :-1] <= shares[block, None] * below[:, -1:]).sum(axis=1)
        defined[block] = sums.values > 0
    return order[places], defined


def integrated_error(density: KernelMean) -> tuple[float, float]:
    """∫bias² and ∫variance, with the bias taken against the kernel two orders higher.

    Products of means come from pairs of independent rows, so noise does not inflate the bias.
    """
    sample, dimensions, n = density.sample, density.dimensions, len(density.sample)
    shares = sample.weights / (sample.weights @ sample.held_out_weight)
    plain = product_kernel(dimensions, density.values, "convolution")
    both = list(zip(density.kernel, density.bias_corrected().kernel, strict=True))
    kernels = plain, [_overlap(*pair) for pair in both], [_overlap(b, b) for _, b in both]
    first, cross, second = (
        float(shares @ KernelTerms(sample, dimensions, kernel, None).absolute) for kernel in kernels
    )
    whole = sample.weights @ KernelTerms(sample, dimensions, plain, sample.x.rows).absolute / n**2
    return max(first - 2 * cross + second, 0.0), max(float(whole) - first, 0.0)


def _overlap(first: Axis, second: Axis) -> Axis:
    """∫ first(z, a)·second(z, b) dz, as a kernel in a and b."""
    if isinstance(first, LevelWeights):
        assert isinstance(second, LevelWeights)
        return replace(first, weights=second.weights.T @ first.weights)
    assert isinstance(second, Smooth)
    a, b = first.profile.polynomial, second.profile.polynomial
    plus, minus = (profiles.convolution(first.profile.with_polynomial(p)) for p in (a + b, a - b))
    return replace(first, profile=plus.with_polynomial((plus.polynomial - minus.polynomial) / 4))


def empirical_distribution(sample: Sample, rows: Floats) -> Floats:
    """The weighted share of the sample at or below each row in every variable.

    On ranks, an integrated kernel narrower than one rank is exactly that indicator.
    """
    values, ranks = zip(*(sample.x.distinct(k) for k in range(rows.shape[1])), strict=True)
    passed = [np.searchsorted(*pair, "right") for pair in zip(values, rows.T, strict=True)]
    sources, targets = (
        Points(each, [True] * len(values))
        for each in (np.column_stack(ranks), np.column_stack(passed) - 0.5)
    )
    step = Smooth(profiles.integral(profiles.kernel_profile("uniform")), 0.25)
    sums = Sums(Pairs(sources, targets), [step] * len(values), sample.weights[:, None])
    return np.clip(sums.absolute[:, 0] / len(sample), 0.0, 1.0)
