"""The one resampler: wild multipliers, and pairs or moving-block resamples.

Each draw has its own seeded generator, so results do not depend on how work is shared out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from npreg.common import Floats, Ints
from npreg.engine import parallel
from npreg.engine.sums import TooMuchWork
from npreg.sampling.sample import Sample

_DRAWS_PER_TASK = 10  # larger tasks have less overhead, but are shared out less evenly
_MOST_SIGNS = 500_000_000  # a byte each
_ROWS_PER_PRODUCT = 4096  # bounds the memory that signs take once converted to floats
# The default block length is this times n^(1/3). Longer blocks keep more of the dependence, but
# make the variance noisier.
_BLOCK_LENGTH_FACTOR = 1.5


@dataclass(frozen=True)
class Resampler:
    """A bootstrap scheme, with its number of draws and its seed.

    Under "wild" a cluster's rows share one multiplier, and under "pairs" they are drawn together.
    "block" draws runs of `block_length` consecutive rows, for time series.
    """

    scheme: str = "wild"
    draws: int = 399
    seed: int = 0
    block_length: int | None = None

    @property
    def most_rows(self) -> int:
        """The most rows for which this many draws of multipliers may be held."""
        return _MOST_SIGNS // self.draws

    def check_size(self, sample: Sample) -> None:
        """Refuse a sample whose wild multipliers would take too much memory."""
        if len(sample) > self.most_rows:
            raise TooMuchWork(
                f"nboot={self.draws:,} on {len(sample):,} rows is past the limit of "
                f"{_MOST_SIGNS:,} wild multipliers. Lower nboot to {_MOST_SIGNS // len(sample):,}."
            )

    def multipliers(self, sample: Sample) -> NDArray[np.int8]:
        """Rademacher signs as [row, draw], the same for a row wherever it stands in the table."""
        self.check_size(sample)
        units = sampling_units(sample)
        rng = np.random.default_rng(self.seed)
        signs = rng.integers(0, 2, (units.max() + 1, self.draws), dtype=np.int8)
        signs *= 2  # from 0 and 1 to −1 and 1, in place
        signs -= 1
        return signs[units]

    def rows(self, units: Ints, draw: int) -> Ints:
        """The row numbers of one block or pairs resample, given each row's sampling unit."""
        rng = np.random.default_rng([self.seed, draw])
        n = len(units)
        if self.scheme == "block":  # circular blocks, in the table's own order
            length = min(self.block_length or round(_BLOCK_LENGTH_FACTOR * n ** (1 / 3)), n)
            starts = rng.integers(0, n, math.ceil(n / length))
            blocks = starts[:, None] + np.arange(length)
            return blocks.ravel()[:n] % n
        n_units = units.max() + 1
        times_drawn = np.bincount(rng.integers(0, n_units, n_units), minlength=n_units)
        return np.repeat(np.arange(n), times_drawn[units])

    def wild_sums(self, sample: Sample, influence: Floats) -> Floats:
        """Σ_j sign_j·influence[j] for each draw, as [draw, column]."""
        signs = self.multipliers(sample)
        sums = np.zeros((self.draws, *influence.shape[1:]))
        for start in range(0, len(signs), _ROWS_PER_PRODUCT):
            rows = slice(start, start + _ROWS_PER_PRODUCT)
            sums += signs[rows].T.astype(float) @ influence[rows]
        return sums

    def replicate(self, statistic: Callable[[Ints], Floats], sample: Sample) -> Floats:
        """A statistic of each resample's row numbers, as [draw, ...]."""
        units = sampling_units(sample)
        draws = range(self.draws)
        tasks = [
            partial(self._replicate, statistic, units, draws[first : first + _DRAWS_PER_TASK])
            for first in range(0, self.draws, _DRAWS_PER_TASK)
        ]
        return np.concatenate(list(parallel.run(tasks, parallel.JOBLIB_SECONDS, "Bootstrap")))

    def _replicate(self, statistic: Callable[[Ints], Floats], units: Ints, draws: range) -> Floats:
        return np.array([statistic(self.rows(units, draw)) for draw in draws])


def draw_covariance(draws: Floats) -> Floats:
    """The covariance of the columns of [draw, estimate], each over the draws in which it is finite.

    It is NaN for a column with fewer than two such draws.
    """
    centred = np.ma.masked_invalid(draws).anom(axis=0)
    n_finite = centred.count(axis=0)
    df = np.where(n_finite > 1, n_finite - 1, np.nan)
    scaled = centred.filled(0.0) / np.sqrt(df)
    return scaled.T @ scaled


def sampling_units(sample: Sample) -> Ints:
    """For each row, the number of its sampling unit: its cluster, or else the row itself.

    Units are numbered from 0 by their contents, so that the order of the rows does not matter.
    """
    order = np.lexsort((sample.weights, sample.duplicate_labels))
    if sample.clusters is None:
        return np.argsort(order)
    differs = (np.diff(sample.duplicate_labels[order]) != 0) | (np.diff(sample.weights[order]) != 0)
    ranks = np.append(0, np.cumsum(differs))  # of the sorted rows; equal rows share one
    clusters = np.unique(sample.clusters, return_inverse=True)[1]
    least_ranks = np.full(clusters.max() + 1, len(ranks))
    np.minimum.at(least_ranks, clusters[order], ranks)
    # On discrete data many clusters share their least row. A checksum of all their rows tells
    # them apart, unless they are equal throughout and so interchangeable.
    hashes = np.random.default_rng(0).integers(2**63, size=ranks[-1] + 1, dtype=np.uint64)
    checksums = np.zeros(len(least_ranks), np.uint64)
    np.add.at(checksums, clusters[order], hashes[ranks])
    unit_of_cluster = np.argsort(np.lexsort((checksums, least_ranks)))
    return unit_of_cluster[clusters]


def subsample(sample: Sample, size: int) -> Ints:
    """The numbers of at most `size` random rows, chosen and ordered whatever the table's order."""
    rows = np.lexsort((sampling_units(sample), sample.weights, sample.duplicate_labels))
    if size >= len(rows):
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), size, replace=False)]


def p_value(statistic: Floats | float, draws: Floats) -> Floats:
    """The bootstrap p-value, (1 + the draws at least as large)/(1 + all draws). It is never 0."""
    return (1 + (draws >= statistic).sum(axis=0)) / (1 + len(draws))
