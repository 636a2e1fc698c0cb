"""The test that regressors are irrelevant (Racine 1997; Racine, Hart and Li 2006).

The statistic is the mean squared gradient. A gradient is Σ l_j·y_j, so its weights l times a
matrix of responses give all the wild draws at once. That holds l fixed, so under unequal weights
the studentised test smooths a pseudo-response, for which l depends on the regressors alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npreg.bandwidths.dimensions import Dimension
from npreg.common import Floats, Kind
from npreg.engine import parallel
from npreg.engine.axes import LevelWeights
from npreg.engine.points import Points
from npreg.engine.sums import MOST_SECONDS, TooMuchWork
from npreg.estimators.significance.pseudo_response import expected_weights, with_pseudo_response
from npreg.inference.sandwich import Sandwich
from npreg.sampling.resampling import Resampler, p_value, subsample
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.local import Column
from npreg.smoothing.queries import Query, gradient_query
from npreg.smoothing.smoother import LocalSmoother

_ALL_PAIRS = 1e8  # past this, the mean is taken over a subsample of the rows
_LEAST_TARGETS = 500
_SECONDS_PER_PAIR, _SECONDS_PER_DRAW = 1e-8, 5e-11
_TASK_NUMBERS = 2**22
_INTERPOLATED = 1e-7  # a leverage this near 1 leaves only rounding error in the residual


@dataclass(frozen=True)
class Significance:
    """Tests on one fit, at its bandwidths `values`."""

    smoother: LocalSmoother
    dimensions: Sequence[Dimension]
    kinds: Sequence[Kind]
    values: Floats
    local_size: float
    pivot: bool

    def targets(self) -> tuple[Floats, Floats, int]:
        """The distinct rows that the mean runs over, their shares, and how many rows that is."""
        sample = self.smoother.sample
        labels, most = sample.x.labels, max(int(_ALL_PAIRS / len(sample)), _LEAST_TARGETS)
        rows = subsample(sample, most) if labels.max() >= most else np.arange(len(sample))
        _, first, places = np.unique(labels[rows], return_index=True, return_inverse=True)
        shares = np.bincount(places, sample.weights[rows])
        return sample.x.rows[rows[first]], shares / shares.sum(), len(rows)

    def run(self, tests: Sequence[Sequence[int]], resampler: Resampler) -> tuple[Floats, int]:
        """[statistic or p-value, test] for each set of axes, and the rows in each mean."""
        sample, (rows, shares, count) = self.smoother.sample, self.targets()
        pairs = sum(map(len, tests)) * len(rows) * len(sample)
        seconds = pairs * (_SECONDS_PER_PAIR + resampler.draws * _SECONDS_PER_DRAW)
        if seconds > MOST_SECONDS:
            raise TooMuchWork(
                f"This test would take about {seconds:,.0f} core-seconds; the limit is "
                f"{MOST_SECONDS:.0f}. Test fewer terms at a time, or lower nboot."
            )
        signs, expected = resampler.multipliers(sample), None
        if self.uses_pseudo_response:
            expected = expected_weights(sample, self.dimensions)
        tasks = [partial(self._test, axes, rows, shares, signs, expected) for axes in tests]
        return np.array(list(parallel.run(tasks, seconds, "Significance"))).T, count

    @property
    def uses_pseudo_response(self) -> bool:
        """Whether weights vary, and the statistic need not be that of the fit's own gradients."""
        return self.pivot and bool(np.ptp(self.smoother.sample.weights))

    def _test(
        self,
        axes: Sequence[int],
        rows: Floats,
        shares: Floats,
        signs: np.ndarray,
        expected: Floats | None,
    ) -> tuple[float, float]:
        smoother = self.smoother
        restricted = self._restricted(smoother.sample, axes)
        if expected is None:
            null = restricted.fitted, restricted.residuals
        else:
            pseudo = with_pseudo_response(smoother.sample, restricted.fitted, expected)
            smoother, restricted = smoother.refit(pseudo), self._restricted(pseudo, axes)
            null = restricted.fitted, _left_out_residuals(restricted)
        found = np.zeros(1 + signs.shape[1])
        for axis in axes:
            if not _is_flat(smoother.kernel[axis]):
                query = gradient_query(rows, axis, self.kinds[axis])
                found += self._mean_squares(smoother, query, shares, null, signs) / len(axes)
        return found[0], float(p_value(found[0], found[1:]))

    def _restricted(self, sample: Sample, axes: Sequence[int]) -> Sandwich:
        """The bias-corrected fit without these axes."""
        kept = [k for k in range(len(self.dimensions)) if k not in axes]
        if kept:
            x = Points(sample.x.rows[:, kept], [sample.x.continuous[k] for k in kept])
            smoother = corrected_smoother(
                replace(sample, x=x),
                [self.dimensions[k] for k in kept],
                self.values[kept],
                max(len(column.monomial) for column in self.smoother.design.columns),
                self.local_size,
            )
        else:
            nothing = replace(sample, x=Points(np.zeros((len(sample), 1)), [False]))
            smoother = LocalSmoother(nothing, [LevelWeights(np.eye(1), np.eye(1))], (Column(),))
        return Sandwich(smoother)

    def _mean_squares(
        self,
        smoother: LocalSmoother,
        query: Query,
        shares: Floats,
        null: tuple[Floats, Floats],
        signs: np.ndarray,
    ) -> Floats:
        """The mean squared gradient of the data, then of each draw."""
        sandwich, (fitted, residuals) = Sandwich(smoother), null
        means = np.column_stack([sandwich.sample.y[:, -1], fitted]) - fitted.mean()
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
                variance += sandwich.design.take(rows).variances(weights)
            if self.pivot:  # the variance under the null is the same in every draw
                varies = variance > 1e-24 * variance.max()
                share = share / np.where(varies, variance, np.inf)
            draws += centres[1]
            total += np.append(centres[0] ** 2 @ share, np.square(draws, out=draws) @ share)
        return total


def _left_out_residuals(null: Sandwich) -> Floats:
    """Each row's error when it is left out of the null fit, as in HC3.

    The draws treat the residuals' sizes as known. A heavily weighted row pulls the fit toward
    itself, and the usual rescaling makes up for that only on average, so the test would reject
    too often. Clusters keep the sandwich's residuals, which restore their shared errors.
    """
    if null.sample.clusters is not None:
        return null.residuals
    left = 1 - null.leverage
    held_out = (null.sample.y[:, -1] - null.fitted) / np.maximum(left, _INTERPOLATED)
    return np.where(left > _INTERPOLATED, held_out, null.residuals)


def _is_flat(axis: object) -> bool:
    """Whether a factor is wholly smoothed out, so that its contrasts are rounding errors."""
    return isinstance(axis, LevelWeights) and bool(np.ptp(axis.weights) < 1e-9 * axis.peak)
