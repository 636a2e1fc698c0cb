"""Features of one variable's distribution that mislead a search: point masses and combs.

A *comb* is a density estimate with a separate mode at each small clump of values.
"""

import numpy as np

from npreg.bandwidths.findings import CRITICAL_LR
from npreg.bandwidths.groupings import on_a_grid
from npreg.common import Bools, Floats
from npreg.sampling.sample import Sample

# Point masses. Lower thresholds would find smaller masses, but mistake more heaps for them.
_FEWEST_MASS_ROWS = 5
_LEAST_MASS_SHARE = 0.1
_LEAST_CENSORED_SHARE = 0.01  # enough for a mass at either end, where top-coding piles rows up
_SPIKE_OVER_NEIGHBOURS = 5.0  # times the weight of each neighbouring value
_SPIKE_OVER_HEAPS = 2.0  # times the weight of the largest value that is no mass
_BULK_QUANTILE = 0.99  # above it, even a count's values lie far apart

# Modes and lumps.
_PROMINENCE = 1 / 20  # of the highest peak; smaller wiggles are not counted as modes
_WIDER_KERNEL = 4  # times the width in question, for the kernel that it is compared with
_DENSITY_FLOOR = 0.1  # rows per kernel width, which keeps an isolated row's likelihood finite
_INNER_QUANTILES = (0.1, 0.9)  # an edge of the support would reward a narrow kernel too

# Binning. A width is the kernel's standard deviation.
_BINS_PER_WIDTH = 4
_MOST_BINS = 2**17  # bounds the time and memory
_KERNEL_REACH = 4  # widths, beyond which a Gaussian is under a thousandth of its peak
_PADDING = 20  # widths at each end, which is more than the wider kernel reaches
_LONGEST_GAP = 30  # widths; no kernel bridges it, so longer gaps can be cut to it


def point_masses(sample: Sample, axis: int) -> tuple[Bools, Bools]:
    """Which of a variable's distinct values are point masses, and which of those are spikes.

    A spike stands far above the values beside it and above all that are not masses, as zeros do
    among wages. The mode of a count is not a spike, and nor is the largest of many heaps.
    """
    ranks = sample.x.distinct(axis)[1]
    shares = np.bincount(ranks, sample.weights) / len(sample)
    larger_neighbour = np.maximum(np.append(shares[1:], 0), np.append(0, shares[:-1]))
    above_neighbours = shares > _SPIKE_OVER_NEIGHBOURS * larger_neighbour

    is_mass = shares >= _LEAST_MASS_SHARE
    ends = [0, -1]
    is_mass[ends] |= above_neighbours[ends] & (shares[ends] >= _LEAST_CENSORED_SHARE)
    is_mass &= np.bincount(ranks) >= _FEWEST_MASS_ROWS

    above_heaps = shares > _SPIKE_OVER_HEAPS * shares[~is_mass].max(initial=0)
    return is_mass, is_mass & above_neighbours & above_heaps


def atoms_of(sample: Sample, axis: int) -> Floats:
    """The values at which a variable's distribution function steps.

    These are its point masses. If it has one and lies on a grid, as a count does, they are all
    of its values.
    """
    values = sample.x.distinct(axis)[0]
    is_mass = point_masses(sample, axis)[0]
    n_bulk = np.searchsorted(values, np.quantile(sample.x.rows[:, axis], _BULK_QUANTILE))
    bulk = values[: max(n_bulk, 2)]  # it takes two values to show a step
    if is_mass.any() and on_a_grid(bulk):
        return values
    return values[is_mass]


def count_modes(sample: Sample, axis: int, width: float) -> int:
    """The number of prominent modes of one variable's density, under a Gaussian kernel."""
    density = _smoothed(_binned(sample, axis, width), _BINS_PER_WIDTH)
    turning_points = np.flatnonzero(np.diff(np.sign(np.diff(density)))) + 1
    least_reversal = _PROMINENCE * density.max()

    # Walk from left to right, changing direction only on a reversal that is large enough.
    modes = 0
    rising = True
    extreme = 0.0  # the highest point of this rise, or the lowest of this fall
    for height in [*density[turning_points].tolist(), 0.0]:
        carries_on = height > extreme if rising else height <= extreme
        if carries_on:
            extreme = height
        elif abs(height - extreme) > least_reversal:
            if rising:
                modes += 1
            rising = not rising
            extreme = height
    return modes


def is_lumpy(sample: Sample, axis: int, width: float) -> bool:
    """Whether a kernel of this width predicts the inner rows much better than a wider one.

    The two are compared by their leave-one-out likelihoods.
    """
    counts = _binned(sample, axis, width)
    narrow_density = _leave_one_out_density(counts, _BINS_PER_WIDTH)
    wide_density = _leave_one_out_density(counts, _WIDER_KERNEL * _BINS_PER_WIDTH)
    share_below = counts.cumsum() / counts.sum()
    low, high = _INNER_QUANTILES
    inner = (share_below > low) & (share_below < high)
    log_likelihood_ratio = counts[inner] @ np.log(narrow_density / wide_density)[inner]
    return bool(log_likelihood_ratio > CRITICAL_LR)


def _leave_one_out_density(counts: Floats, width_in_bins: int) -> Floats:
    """The smoothed count in each bin, less what one row in that bin contributes to it."""
    kernel_peak = 1 / (width_in_bins * np.sqrt(2 * np.pi))
    from_other_rows = np.maximum(_smoothed(counts, width_in_bins) - kernel_peak, 0)
    return from_other_rows + _DENSITY_FLOOR / _BINS_PER_WIDTH


def _binned(sample: Sample, axis: int, width: float) -> Floats:
    """A weighted histogram with narrow bins, in which long empty stretches are cut short."""
    values, ranks = sample.x.distinct(axis)
    gaps_in_bins = np.minimum(np.diff(values) / width, _LONGEST_GAP) * _BINS_PER_WIDTH
    positions = np.append(0, gaps_in_bins.cumsum())
    compression = min(_MOST_BINS / (positions[-1] + 1), 1)
    bins = np.rint(positions * compression).astype(np.int64)
    return np.pad(np.bincount(bins[ranks], sample.weights), _PADDING * _BINS_PER_WIDTH)


def _smoothed(counts: Floats, width_in_bins: int) -> Floats:
    """A histogram convolved with a Gaussian kernel."""
    reach = _KERNEL_REACH * width_in_bins
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / width_in_bins) ** 2)
    return np.convolve(counts, kernel / kernel.sum(), "same")
