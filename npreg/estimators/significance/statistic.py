"""The test that regressors are irrelevant (Racine 1997; Racine, Hart and Li 2006).

The statistic is the mean squared gradient. A gradient is Σ l_j·y_j, so its weights l times a
matrix of responses give all the wild draws at once. That holds l fixed, so under unequal weights
the studentised test smooths a pseudo-response, for which l depends on the regressors alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from npreg.bandwidths.dimensions import Dimension
from npreg.common import Floats, Kind
from npreg.engine import parallel
from npreg.engine.axes import Axis, LevelWeights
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

_ALL_PAIRS = 1e8  # past this many targets × rows, the mean is taken over a subsample of the rows
_LEAST_TARGETS = 500  # in that subsample; fewer would save time, but make the mean noisier
# Rough costs on one core, for each pair of a target and a row.
_SECONDS_PER_PAIR = 1e-8
_SECONDS_PER_DRAW = 5e-11
# Limits on the memory of one block of targets.
_BLOCK_NUMBERS = 2**22  # draws × targets
_MOST_BLOCK_TARGETS = 2048
_INTERPOLATED = 1e-7  # a leverage this near 1 leaves only rounding error in the residual
_LEAST_VARIANCE = 1e-24  # of the largest; a gradient with less is rounding error, and counts as 0
_FLAT = 1e-9  # of a factor's largest kernel weight; weights that differ by less are all equal


class Targets(NamedTuple):
    """Where the mean of the squared gradients is taken."""

    rows: Floats  # distinct values of the regressors
    shares: Floats  # the weight of each; they sum to 1
    sample_rows: int  # how many of the sample's rows they stand for


@dataclass(frozen=True)
class Significance:
    """Tests on one fit, at its bandwidths `values`. With `pivot`, gradients are studentised."""

    smoother: LocalSmoother
    dimensions: Sequence[Dimension]
    kinds: Sequence[Kind]
    values: Floats
    local_size: float
    pivot: bool

    def targets(self) -> Targets:
        """The sample's distinct rows, or those of a subsample if they are too many."""
        sample = self.smoother.sample
        labels = sample.x.labels
        most = max(int(_ALL_PAIRS / len(sample)), _LEAST_TARGETS)
        rows = subsample(sample, most) if labels.max() >= most else np.arange(len(sample))
        _, first, places = np.unique(labels[rows], return_index=True, return_inverse=True)
        weights = np.bincount(places, sample.weights[rows])
        return Targets(sample.x.rows[rows[first]], weights / weights.sum(), len(rows))

    def run(self, tests: Sequence[Sequence[int]], resampler: Resampler) -> tuple[Floats, int]:
        """Test each set of axes.

        Returns a row of statistics above a row of p-values, and the number of the sample's rows
        that each statistic averages over.
        """
        sample = self.smoother.sample
        targets = self.targets()
        gradients = sum(len(axes) for axes in tests)
        pairs = gradients * len(targets.rows) * len(sample)
        seconds = pairs * (_SECONDS_PER_PAIR + resampler.draws * _SECONDS_PER_DRAW)
        if seconds > MOST_SECONDS:
            raise TooMuchWork(
                f"This test would take about {seconds:,.0f} core-seconds; the limit is "
                f"{MOST_SECONDS:.0f}. Test fewer terms at a time, or lower nboot."
            )
        signs = resampler.multipliers(sample)
        expected = expected_weights(sample, self.dimensions) if self.uses_pseudo_response else None
        tasks = [partial(self._test, axes, targets, signs, expected) for axes in tests]
        outcomes = np.array(list(parallel.run(tasks, seconds, "Significance")))
        return outcomes.T, targets.sample_rows

    @property
    def uses_pseudo_response(self) -> bool:
        """Whether the test is studentised, and the sampling weights are unequal.

        A test that is not studentised always keeps the fit's own gradients, as np's does.
        """
        return self.pivot and bool(np.ptp(self.smoother.sample.weights))

    def _test(
        self, axes: Sequence[int], targets: Targets, signs: np.ndarray, expected: Floats | None
    ) -> tuple[float, float]:
        """The statistic for these axes together, and its p-value.

        `signs` is [row, draw]. `expected` is E[w | x] if a pseudo-response is to be used.
        """
        smoother = self.smoother
        restricted = self._restricted(smoother.sample, axes)
        if expected is None:
            residuals = restricted.residuals
        else:
            pseudo = with_pseudo_response(smoother.sample, restricted.fitted, expected)
            smoother = smoother.refit(pseudo)
            restricted = self._restricted(pseudo, axes)
            residuals = _left_out_residuals(restricted)
        statistics = np.zeros(1 + signs.shape[1])
        for axis in axes:
            if not _is_flat(smoother.kernel[axis]):
                query = gradient_query(targets.rows, axis, self.kinds[axis])
                mean_squares = self._mean_squares(
                    smoother, query, targets.shares, restricted.fitted, residuals, signs
                )
                statistics += mean_squares / len(axes)
        observed, draws = statistics[0], statistics[1:]
        return observed, float(p_value(observed, draws))

    def _restricted(self, sample: Sample, axes: Sequence[int]) -> Sandwich:
        """The fit under the null: bias-corrected, and without these axes."""
        kept = [k for k in range(len(self.dimensions)) if k not in axes]
        if kept:
            x = Points(sample.x.rows[:, kept], [sample.x.continuous[k] for k in kept])
            degree = max(len(column.monomial) for column in self.smoother.design.columns)
            smoother = corrected_smoother(
                replace(sample, x=x),
                [self.dimensions[k] for k in kept],
                self.values[kept],
                degree,
                self.local_size,
            )
        else:  # the mean of y, as a regression on a factor with one level
            one_cell = replace(sample, x=Points(np.zeros((len(sample), 1)), [False]))
            smoother = LocalSmoother(one_cell, [LevelWeights(np.eye(1), np.eye(1))], (Column(),))
        return Sandwich(smoother)

    def _mean_squares(
        self,
        smoother: LocalSmoother,
        query: Query,
        shares: Floats,
        null_fit: Floats,
        null_residuals: Floats,
        signs: np.ndarray,
    ) -> Floats:
        """The mean squared gradient of the data, followed by that of each draw.

        A draw's response is `null_fit` + sign·`null_residuals`. So its gradient is that of the
        null fit, plus Σ l·sign·residual.
        """
        sandwich = Sandwich(smoother)
        responses = np.column_stack([sandwich.sample.y[:, -1], null_fit]) - null_fit.mean()
        if query.baseline is not None:  # a row at the first level has no contrast
            moved = (query.rows != query.baseline).any(axis=1)
            query, shares = query.take(np.flatnonzero(moved)), shares[moved]
        draw_count = signs.shape[1]
        block_size = min(_BLOCK_NUMBERS // draw_count, _MOST_BLOCK_TARGETS)
        total = np.zeros(1 + draw_count)
        for start in range(0, len(shares), block_size):
            block = slice(start, start + block_size)
            share = shares[block]
            gradients = np.zeros((2, len(share)))
            draws = np.zeros((draw_count, len(share)))
            variance = np.zeros(len(share))
            for rows, weights in sandwich.weight_tiles(query.take(block)):
                gradients += responses[rows].T @ weights
                weights *= null_residuals[rows, None]
                draws += signs[rows].T.astype(float) @ weights
                variance += sandwich.design.take(rows).variances(weights)
            if self.pivot:  # the variance under the null is the same in every draw
                varies = variance > _LEAST_VARIANCE * variance.max()
                share = share / np.where(varies, variance, np.inf)
            of_data, of_null_fit = gradients
            draws += of_null_fit
            total[0] += of_data**2 @ share
            total[1:] += np.square(draws, out=draws) @ share
        return total


def _left_out_residuals(null: Sandwich) -> Floats:
    """Each row's error when it is left out of the null fit, as in HC3.

    The draws treat the residuals' sizes as known. A heavily weighted row pulls the fit toward
    itself, and the usual rescaling makes up for that only on average, so the test would reject
    too often. Clusters keep the sandwich's residuals, which restore their shared errors.
    """
    if null.sample.clusters is not None:
        return null.residuals
    divisor = 1 - null.leverage
    held_out = (null.sample.y[:, -1] - null.fitted) / np.maximum(divisor, _INTERPOLATED)
    return np.where(divisor > _INTERPOLATED, held_out, null.residuals)


def _is_flat(axis: Axis) -> bool:
    """Whether a factor is wholly smoothed out, so that its contrasts are rounding errors."""
    return isinstance(axis, LevelWeights) and bool(np.ptp(axis.weights) < _FLAT * axis.peak)
