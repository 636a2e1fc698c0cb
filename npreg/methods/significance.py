"""The test that regressors are irrelevant (Racine 1997; Racine, Hart and Li 2006).

The statistic is the mean squared gradient. A gradient is Σ l_j·y_j, so its weights l times a
matrix of responses give all the wild draws at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npreg.common import Floats, Kind
from npreg.engine import parallel
from npreg.engine.axes import Table
from npreg.engine.points import Points
from npreg.engine.sums import MOST_SECONDS, TooMuchWork
from npreg.methods.correction import corrected_smoother
from npreg.methods.dimensions import Categorical, Dimension, product_kernel, rate
from npreg.methods.effects import gradient_query
from npreg.methods.local import Column
from npreg.methods.resampling import Resampler, p_value
from npreg.methods.sample import Sample
from npreg.methods.sandwich import Query, Sandwich
from npreg.methods.smoother import LocalSmoother

_ALL_PAIRS = 1e8  # past this, the mean is taken over a subsample of the rows
_LEAST_TARGETS = 500
_SECONDS_PER_PAIR, _SECONDS_PER_DRAW = 1e-8, 5e-11
_TASK_NUMBERS = 2**22
RIVALS = (0.7, 4.0)


@dataclass(frozen=True)
class Significance:
    """Tests on one fit. `searched` says that its bandwidths were chosen on these responses."""

    smoother: LocalSmoother
    dimensions: Sequence[Dimension]
    kinds: Sequence[Kind]
    values: Floats
    local_size: float
    searched: bool
    pivot: bool

    def targets(self) -> tuple[Floats, Floats, int]:
        """The distinct rows that the mean runs over, their shares, and how many rows that is."""
        sample = self.smoother.sample
        labels, most = sample.x.labels, max(int(_ALL_PAIRS / len(sample)), _LEAST_TARGETS)
        rows = np.argsort(labels, kind="stable")
        if labels.max() >= most:
            rows = rows[np.random.default_rng(0).choice(len(rows), most, replace=False)]
        _, first, places = np.unique(labels[rows], return_index=True, return_inverse=True)
        shares = np.bincount(places, sample.weights[rows])
        return sample.x.rows[rows[first]], shares / shares.sum(), len(rows)

    def run(self, tests: Sequence[Sequence[int]], resampler: Resampler) -> tuple[Floats, int]:
        """[statistic or p-value, test] for each set of axes, and the rows in each mean."""
        sample, (rows, shares, count) = self.smoother.sample, self.targets()
        passes = sum(map(len, tests)) * (1 + len(RIVALS) * self.searched)
        seconds = passes * _seconds(len(rows) * len(sample), resampler.draws)
        if seconds > MOST_SECONDS:
            raise TooMuchWork(
                f"This test would take about {seconds:,.0f} core-seconds; the limit is "
                f"{MOST_SECONDS:.0f}. Test fewer terms at a time, or lower nboot."
            )
        signs = resampler.multipliers(sample)
        tasks = [partial(self._test, axes, rows, shares, signs) for axes in tests]
        return np.array(list(parallel.run(tasks, seconds, "Significance"))).T, count

    def _test(
        self, axes: Sequence[int], rows: Floats, shares: Floats, signs: np.ndarray
    ) -> tuple[float, float]:
        null = self._restricted(axes)

        def statistics(values: Floats) -> Floats:
            kernel = product_kernel(self.dimensions, values)
            smoother = LocalSmoother(self.smoother.sample, kernel, self.smoother.design.columns)
            total = np.zeros(1 + signs.shape[1])
            for axis in axes:
                if not _is_flat(kernel[axis]):
                    query = gradient_query(rows, axis, self.kinds[axis])
                    total += self._mean_squares(smoother, query, shares, null, signs)
            return total / len(axes)

        found = statistics(self.values)
        if not self.searched or not found[0]:
            return found[0], float(p_value(found[0], found[1:]))
        # The search picks the bandwidth at which noise looks most like signal, so each draw
        # gets the same advantage: its best rank among a narrow, a wide and the chosen bandwidth.
        ranks = [_ranks(found), *(_ranks(statistics(each)) for each in self._rivals(axes))]
        return found[0], float(p_value(ranks[0][0], np.max(ranks, axis=0)[1:]))

    def _rivals(self, axes: Sequence[int]) -> list[Floats]:
        scale = self.smoother.sample.effective_size ** (-1 / rate(self.dimensions))
        rivals = np.tile(self.values, (len(RIVALS), 1))
        for axis in axes:
            rivals[:, axis] = [self.dimensions[axis].start(scale * times) for times in RIVALS]
        return list(rivals)

    def _restricted(self, axes: Sequence[int]) -> tuple[Floats, Floats]:
        """The bias-corrected fit without these axes, and its rescaled residuals."""
        sample = self.smoother.sample
        kept = [k for k in range(len(self.dimensions)) if k not in axes]
        if kept:
            x = Points(sample.x.rows[:, kept], [sample.x.continuous[k] for k in kept])
            smoother = corrected_smoother(
                replace(sample, x=x), [self.dimensions[k] for k in kept], self.values[kept],
                max(len(column.monomial) for column in self.smoother.design.columns),
                self.local_size,
            )  # fmt: skip
        else:
            nothing = replace(sample, x=Points(np.zeros((len(sample), 1)), [False]))
            smoother = LocalSmoother(nothing, [Table(np.eye(1), np.eye(1))], (Column(),))
        sandwich = Sandwich(smoother)
        return sandwich.fitted, sandwich.residuals

    def _mean_squares(
        self, smoother: LocalSmoother, query: Query, shares: Floats, null: tuple[Floats, Floats],
        signs: np.ndarray,
    ) -> Floats:  # fmt: skip
        """The mean squared gradient of the data, then of each draw."""
        sandwich, (fitted, residuals) = Sandwich(smoother), null
        means = np.column_stack([smoother.sample.y[:, -1], fitted]) - fitted.mean()
        if query.baseline is not None:  # a row at the first level has no contrast
            moved = (query.rows != query.baseline).any(axis=1)
            query, shares = query.take(np.flatnonzero(moved)), shares[moved]
        total, step = np.zeros(1 + signs.shape[1]), min(_TASK_NUMBERS // signs.shape[1], 2048)
        for start in range(0, len(shares), step):
            part, share = query.take(slice(start, start + step)), shares[start : start + step]
            centres, variance = np.zeros((2, len(share))), np.zeros(len(share))
            draws = np.zeros((signs.shape[1], len(share)))
            for rows, weights in sandwich.weight_tiles(part):
                centres += means[rows].T @ weights
                weights *= residuals[rows, None]
                draws += signs[rows].T.astype(float) @ weights
                noise = sandwich.by_unit(weights, rows)
                variance += np.einsum("jk,jk->k", noise, noise)
            if self.pivot:  # the variance under the null is the same in every draw
                share = share / np.where(
                    variance > 1e-24 * variance.max(), variance + 1e-300, np.inf
                )
            draws += centres[1]
            total += np.append(centres[0] ** 2 @ share, np.square(draws, out=draws) @ share)
        return total


def _seconds(pairs: float, draws: int) -> float:
    return pairs * (_SECONDS_PER_PAIR + draws * _SECONDS_PER_DRAW)


def _is_flat(axis: object) -> bool:
    """Whether a factor is wholly smoothed out, so that its contrasts are rounding errors."""
    return isinstance(axis, Table) and bool(np.ptp(axis.weights) < 1e-9 * axis.peak)


def _ranks(statistics: Floats) -> Floats:
    return np.searchsorted(np.sort(statistics), statistics).astype(float)
