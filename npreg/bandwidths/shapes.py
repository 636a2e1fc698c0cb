"""What one variable's values show before any model: point masses, and combs in its density."""

import numpy as np

from npreg.bandwidths.findings import CHANCE
from npreg.bandwidths.groupings import on_a_grid
from npreg.common import Bools, Floats
from npreg.sampling.sample import Sample

_MASS_ROWS, _MASS_SHARE = 5, 0.1
_CENSORED_SHARE = 0.01  # enough for a mass at either end, where top-coding piles rows up
_SPIKE = 5.0  # times the weight of each neighbouring value
_ALONE = 2.0  # times the weight of the largest heap
_PROMINENCE = 1 / 20  # of the highest peak
_BINS_PER_WIDTH, _MOST_BINS = 4, 2**17


def point_masses(sample: Sample, axis: int) -> tuple[Bools, Bools]:
    """Which of a variable's distinct values are masses, and which of those are spikes.

    A spike stands far above the values beside it and all that are no masses, as zeros do among
    wages. The mode of a count is none, and nor is the largest of many heaps.
    """
    codes = sample.x.distinct(axis)[1]
    shares = np.bincount(codes, sample.weights) / len(sample)
    beside = np.maximum(np.append(shares[1:], 0), np.append(0, shares[:-1]))
    spikes, masses = shares > _SPIKE * beside, shares >= _MASS_SHARE
    ends = [0, -1]
    masses[ends] |= spikes[ends] & (shares[ends] >= _CENSORED_SHARE)
    masses &= np.bincount(codes) >= _MASS_ROWS
    return masses, masses & spikes & (shares > _ALONE * shares[~masses].max(initial=0))


def atoms_of(sample: Sample, axis: int) -> Floats:
    """The values at which a distribution function steps. In a count with a mass, that is all."""
    values, masses = sample.x.distinct(axis)[0], point_masses(sample, axis)[0]
    central = values[: max(np.searchsorted(values, np.quantile(sample.x.rows[:, axis], 0.99)), 2)]
    return values if masses.any() and on_a_grid(central) else values[masses]


def count_modes(sample: Sample, axis: int, width: float) -> int:
    """The prominent modes of one variable's density under a Gaussian kernel."""
    density = _smoothed(_binned(sample, axis, width), _BINS_PER_WIDTH)
    turns = np.flatnonzero(np.diff(np.sign(np.diff(density)))) + 1
    least_move, modes, rising, extreme = _PROMINENCE * density.max(), 0, True, 0.0
    for height in [*density[turns].tolist(), 0.0]:
        if (height > extreme) == rising:
            extreme = height
        elif abs(height - extreme) > least_move:
            modes, rising, extreme = modes + rising, not rising, height
    return modes


def is_lumpy(sample: Sample, axis: int, width: float) -> bool:
    """Whether a narrow kernel predicts the inner rows better than one four times as wide."""
    counts, predicted = _binned(sample, axis, width), []
    for bins in (_BINS_PER_WIDTH, 4 * _BINS_PER_WIDTH):
        own = 1 / (bins * np.sqrt(2 * np.pi))
        predicted.append(np.maximum(_smoothed(counts, bins) - own, 0) + 0.1 / _BINS_PER_WIDTH)
    share_below = counts.cumsum() / counts.sum()
    inner = (share_below > 0.1) & (share_below < 0.9)  # an edge rewards a narrow kernel too
    return bool(counts[inner] @ np.log(predicted[0] / predicted[1])[inner] > CHANCE)


def _binned(sample: Sample, axis: int, width: float) -> Floats:
    """The weight in each of a row of narrow bins, with long empty stretches cut short."""
    values, codes = sample.x.distinct(axis)
    moves = np.minimum(np.diff(values) / width, 30) * _BINS_PER_WIDTH
    places = np.append(0, moves.cumsum())
    bins = np.rint(places * min(_MOST_BINS / (places[-1] + 1), 1)).astype(np.int64)
    return np.pad(np.bincount(bins[codes], sample.weights), 20 * _BINS_PER_WIDTH)


def _smoothed(counts: Floats, bins: int) -> Floats:
    kernel = np.exp(-0.5 * (np.arange(-4 * bins, 4 * bins + 1) / bins) ** 2)
    return np.convolve(counts, kernel / kernel.sum(), "same")
