"""What follows from a fitted density: random draws, its integrated error, and its h → 0 limit."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from npreg.bandwidths.dimensions import product_kernel
from npreg.common import Bools, Floats, Ints
from npreg.engine import profiles
from npreg.engine.axes import Axis, LevelWeights, Smooth
from npreg.engine.points import Points
from npreg.engine.sums import Pairs, Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.kernel_terms import KernelTerms, bounded_axes, fold
from npreg.smoothing.kernel_means.mean import KernelMean

_INVERSION_POINTS = 4097  # at which a compact kernel's integral is tabulated, to be inverted
_BLOCK_PAIRS = 2**22  # of target and sample row, held at once
_LEAST_BLOCK_ROWS = 16  # so that a large sample does not make the blocks too small to be quick
_RANK_BANDWIDTH = 0.25  # targets lie half a rank from any source, so anything narrower serves


def draw_outcomes(density: KernelMean, given: Floats, rng: np.random.Generator) -> Floats:
    """One draw for each row of `given`: a sample row by its weight there, plus kernel noise."""
    chosen, defined = _choose_rows(density, given, rng)
    draws = density.sample.x.rows[chosen, : density.outcomes]
    for column, axis in zip(draws.T, density.kernel, strict=False):
        shares = rng.random(len(draws))
        if isinstance(axis, LevelWeights):
            # Invert the distribution of the new level, given that of the chosen row.
            cumulative = (axis.weights / axis.weights.sum(axis=0)).cumsum(axis=0)[:-1]
            column[:] = sum(level[column.astype(int)] <= shares for level in cumulative)
            continue
        noise = ndtri(shares)
        if axis.profile.compact:
            u = np.linspace(-axis.profile.support, axis.profile.support, _INVERSION_POINTS)
            noise = np.interp(shares, profiles.integral(axis.profile)(u), u)
        stretch = axis.at_source or np.ones_like
        column += axis.bandwidth * stretch(column) * noise
    for k, bounds in bounded_axes(density.dimensions).items():
        draws[:, k] = fold(draws[:, k], bounds)
    return np.where(defined[:, None], draws, np.nan)


def _choose_rows(
    density: KernelMean, given: Floats, rng: np.random.Generator
) -> tuple[Ints, Bools]:
    """A sample row drawn by its weight at each row of `given`, and whether any has weight there."""
    sample = density.sample
    order = np.lexsort((sample.weights, sample.x.labels))  # so that row order changes nothing
    shares = rng.random(len(given))
    defined = np.ones(len(given), dtype=bool)
    if not density.conditional:
        cumulative = sample.weights[order].cumsum()
        return order[np.searchsorted(cumulative[:-1], shares * cumulative[-1], "right")], defined
    places = np.empty(len(given), np.int64)
    step = max(_BLOCK_PAIRS // len(sample), _LEAST_BLOCK_ROWS)
    for start in range(0, len(given), step):
        block = slice(start, start + step)
        sums = density.denominator_at(given[block])
        cumulative = sums.terms(np.ones(len(sums.values)))[:, order].cumsum(axis=1)
        thresholds = shares[block, None] * cumulative[:, -1:]
        places[block] = (cumulative[:, :-1] <= thresholds).sum(axis=1)
        defined[block] = sums.values > 0
    return order[places], defined


def integrated_error(density: KernelMean) -> tuple[float, float]:
    """∫bias² and ∫variance, with the bias taken against the kernel two orders higher.

    Products of means come from pairs of independent rows, so noise does not inflate the bias.
    """
    sample, dimensions = density.sample, density.dimensions
    shares = sample.weights / (sample.weights @ sample.held_out_weight)

    def over_independent_pairs(kernel: list[Axis]) -> float:
        return float(shares @ KernelTerms(sample, dimensions, kernel, None).absolute)

    # With f the mean of the estimate and g that of the bias-corrected one: ∫f², ∫f·g and ∫g².
    convolved = product_kernel(dimensions, density.values, "convolution")
    corrected = density.bias_corrected().kernel
    mixed = [_overlap(a, b) for a, b in zip(density.kernel, corrected, strict=True)]
    plain_square = over_independent_pairs(convolved)
    cross_product = over_independent_pairs(mixed)
    corrected_square = over_independent_pairs([_overlap(axis, axis) for axis in corrected])
    squared_bias = plain_square - 2 * cross_product + corrected_square

    all_pairs = KernelTerms(sample, dimensions, convolved, sample.x.rows).absolute
    estimate_square = float(sample.weights @ all_pairs / len(sample) ** 2)  # ∫f̂²
    return max(squared_bias, 0.0), max(estimate_square - plain_square, 0.0)


def _overlap(first: Axis, second: Axis) -> Axis:
    """∫ first(z, a)·second(z, b) dz, as a kernel in a and b."""
    if isinstance(first, LevelWeights):
        assert isinstance(second, LevelWeights)
        return replace(first, weights=second.weights.T @ first.weights)
    assert isinstance(second, Smooth)
    # The engine convolves a profile only with itself, so use a·b = ((a + b)² − (a − b)²)/4.
    a, b = first.profile.polynomial, second.profile.polynomial
    plus, minus = (profiles.convolution(first.profile.with_polynomial(p)) for p in (a + b, a - b))
    return replace(first, profile=plus.with_polynomial((plus.polynomial - minus.polynomial) / 4))


def empirical_distribution(sample: Sample, rows: Floats) -> Floats:
    """The weighted share of the sample at or below each row in every variable.

    On ranks, an integrated kernel narrower than one rank is exactly that indicator.
    """
    axes = rows.shape[1]
    source_ranks, target_ranks = [], []
    for k in range(axes):
        values, ranks = sample.x.distinct(k)
        source_ranks.append(ranks)
        # Half a rank above the last value that the row has reached.
        target_ranks.append(np.searchsorted(values, rows[:, k], "right") - 0.5)
    sources = Points(np.column_stack(source_ranks), [True] * axes)
    targets = Points(np.column_stack(target_ranks), [True] * axes)
    step = Smooth(profiles.integral(profiles.kernel_profile("uniform")), _RANK_BANDWIDTH)
    sums = Sums(Pairs(sources, targets), [step] * axes, sample.weights[:, None])
    return np.clip(sums.absolute[:, 0] / len(sample), 0.0, 1.0)
