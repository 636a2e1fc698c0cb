"""The one resampler: wild multipliers, and pairs or moving-block resamples.

Each draw has its own seeded generator, so results do not depend on how work is shared out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine import parallel
from npreg.engine.sums import TooMuchWork
from npreg.sampling.sample import Sample

SCHEMES = ("wild", "pairs", "block")
_DRAWS_PER_TASK = 10
_MOST_SIGNS = 500_000_000  # a byte each


@dataclass(frozen=True)
class Resampler:
    """Whole clusters share a wild multiplier, and are drawn together by `pairs`."""

    scheme: str = "wild"
    draws: int = 399
    seed: int = 0
    block_length: int | None = None

    @property
    def most_rows(self) -> int:
        """The most rows for which this many draws of multipliers may be held."""
        return _MOST_SIGNS // self.draws

    def check_size(self, sample: Sample) -> None:
        if len(sample) > self.most_rows:
            raise TooMuchWork(
                f"nboot={self.draws:,} on {len(sample):,} rows is past the limit of "
                f"{_MOST_SIGNS:,} wild multipliers. Lower nboot to {_MOST_SIGNS // len(sample):,}."
            )

    def multipliers(self, sample: Sample) -> np.ndarray:
        """Random signs [row, draw] as int8, the same for a row wherever it stands in the table."""
        self.check_size(sample)
        units = sampling_units(sample)
        rng = np.random.default_rng(self.seed)
        signs = rng.integers(0, 2, (units.max() + 1, self.draws), dtype=np.int8)
        signs *= 2
        signs -= 1
        return signs[units]

    def rows(self, units: Ints, draw: int) -> Ints:
        """The row numbers of one resample."""
        rng, n = np.random.default_rng([self.seed, draw]), len(units)
        if self.scheme == "block":  # circular blocks, in the table's own order
            length = min(self.block_length or round(1.5 * n ** (1 / 3)), n)
            starts = rng.integers(0, n, -(-n // length))
            return (starts[:, None] + np.arange(length)).ravel()[:n] % n
        count = units.max() + 1
        return np.repeat(
            np.arange(n), np.bincount(rng.integers(0, count, count), minlength=count)[units]
        )

    def wild_sums(self, sample: Sample, influence: Floats) -> Floats:
        """Σ_j sign_j·influence[j] for each draw, as [draw, column]."""
        signs = self.multipliers(sample)
        blocks = (slice(start, start + 4096) for start in range(0, len(signs), 4096))
        return reduce(np.add, (signs[rows].T.astype(float) @ influence[rows] for rows in blocks))

    def replicate(self, statistic: Callable[[Ints], Floats], sample: Sample) -> Floats:
        """A statistic of each resample's row numbers, as [draw, ...]."""
        work, draws = partial(self._replicate, statistic, sampling_units(sample)), range(self.draws)
        tasks = [partial(work, draws[k : k + _DRAWS_PER_TASK]) for k in draws[::_DRAWS_PER_TASK]]
        return np.concatenate(list(parallel.run(tasks, parallel.JOBLIB_SECONDS, "Bootstrap")))

    def _replicate(self, statistic: Callable[[Ints], Floats], units: Ints, draws: range) -> Floats:
        return np.array([statistic(self.rows(units, draw)) for draw in draws])


def draw_covariance(draws: Floats) -> Floats:
    """The covariance of the columns, each over the draws in which it is defined."""
    centred = np.ma.masked_invalid(draws).anom(axis=0)
    scaled = centred.filled(0.0) / np.sqrt(
        np.where(centred.count(axis=0) > 1, centred.count(axis=0) - 1, np.nan)
    )
    return scaled.T @ scaled


def sampling_units(sample: Sample) -> Ints:
    """A number for each row, or each cluster, that does not depend on the order of the rows."""
    order = np.lexsort((sample.weights, sample.twins))
    if sample.clusters is None:
        return np.argsort(order)
    differs = (np.diff(sample.twins[order]) != 0) | (np.diff(sample.weights[order]) != 0)
    ranks = np.append(0, np.cumsum(differs))  # of the sorted rows; equal rows share one
    clusters = np.unique(sample.clusters, return_inverse=True)[1]
    least = np.full(clusters.max() + 1, len(ranks))
    np.minimum.at(least, clusters[order], ranks)
    # On discrete data many clusters share their least row. A checksum of all their rows tells
    # them apart, unless they are equal throughout and so interchangeable.
    codes = np.random.default_rng(0).integers(2**63, size=ranks[-1] + 1, dtype=np.uint64)
    checksums = np.zeros(len(least), np.uint64)
    np.add.at(checksums, clusters[order], codes[ranks])
    return np.argsort(np.lexsort((checksums, least)))[clusters]


def subsample(sample: Sample, size: int) -> Ints:
    """At most `size` rows, whose choice and order do not depend on the order of the table."""
    rows = np.lexsort((sampling_units(sample), sample.weights, sample.twins))
    if size >= len(rows):
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), size, replace=False)]


def p_value(statistic: Floats | float, draws: Floats) -> Floats:
    """(1 + the number of draws at least as large)/(1 + draws), which is never 0."""
    return (1 + (draws >= statistic).sum(axis=0)) / (1 + len(draws))
