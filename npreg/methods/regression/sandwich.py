"""Sandwich variances for any linear smoother: at points, and for averages over the sample.

An estimate Σ l_j·y_j has variance Σ l_j²·e_j², where e_j is the residual divided by
√(1 − 2H_jj + Σ_k H_jk²). With clusters, l_j·e_j is first summed within each. Its degrees of
freedom are Satterthwaite's (Σ l²)²/Σ l⁴.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine import parallel
from npreg.engine.points import add_by_label
from npreg.engine.sums import MOST_SECONDS, too_much_work
from npreg.methods.regression.local import STABILISED
from npreg.methods.regression.smoother import (
    MEAN,
    LinearEstimates,
    Smoother,
    distinct_blocks,
)

_TILE_NUMBERS = 2**21
_TILE_TARGETS = 2048
_DENSE_PAIRS = 3e8  # up to here, the weights themselves give exact degrees of freedom
_SECONDS_PER_PAIR = 1e-8
_LEAST_LEFT = 1e-7  # of an error's variance in its residual; kernel sums are good to 1e-8
_ROUNDING = 1e-12
_REFERENCE_ROWS = 15  # their exact degrees of freedom give the kernel's factor on the rough ones
_FEW_DF, _PATIENCE = 40, 20  # so few are worth this many times the dense pairs
_AMPLE_DF = 200  # were the true number a quarter of this, an interval would be 2% wider


@dataclass(frozen=True)
class Query:
    """One output of a smoother at `rows`; or the fit there, less the fit at `baseline`."""

    rows: Floats
    output: int = MEAN
    baseline: Floats | None = None

    def take(self, index: Ints | slice) -> Query:
        baseline = None if self.baseline is None else self.baseline[index]
        return Query(self.rows[index], self.output, baseline)

    def parts(self) -> list[tuple[int, Floats]]:
        return [(1, self.rows)] + ([] if self.baseline is None else [(-1, self.baseline)])


def evaluate(smoother: Smoother, rows: Floats, outputs: Sequence[int]) -> Floats:
    """Outputs at any number of rows, as [row, output]."""
    distinct, places, blocks = distinct_blocks(smoother, rows)
    if len(blocks) == 1:
        return smoother.at(distinct, outputs).values[places]
    parts = [smoother.at(distinct[block], outputs).values for block in blocks]
    return np.concatenate([np.empty((0, len(outputs))), *parts])[places]


def answer(smoother: Smoother, query: Query) -> Floats:
    parts = [sign * evaluate(smoother, rows, [query.output])[:, 0] for sign, rows in query.parts()]
    return np.sum(parts, axis=0)


@dataclass(frozen=True)
class Averages:
    """Weighted means of outputs over the sample's rows, a column each.

    `weights` are their l on the responses, and `spread` each row's share·(value − mean).
    """

    values: Floats
    weights: Floats
    spread: Floats
    undefined: int

    def __sub__(self, other: Averages) -> Averages:
        differences = (
            self.values - other.values,
            self.weights - other.weights,
            self.spread - other.spread,
        )
        return Averages(*differences, max(self.undefined, other.undefined))

    def take(self, columns: slice) -> Averages:
        parts = self.values[columns], self.weights[:, columns], self.spread[:, columns]
        return Averages(*parts, self.undefined)

    @staticmethod
    def join(parts: Sequence[Averages]) -> Averages:
        values, weights, spread = (
            np.concatenate(arrays, axis=-1)
            for arrays in zip(*((p.values, p.weights, p.spread) for p in parts), strict=True)
        )
        return Averages(values, weights, spread, max(part.undefined for part in parts))


def average(
    smoother: Smoother, rows: Floats, outputs: Sequence[int], shares: Floats,
    noise: Floats | None = None,
) -> Averages:  # fmt: skip
    """Each output's mean under each column of `shares`, over the rows where it is defined.

    Given the errors' variances as `noise`, the spread loses the part that is due to them.
    """
    return as_averages(sum_over_rows(smoother, rows, outputs, shares, noise), shares)


class RowSums(NamedTuple):
    """Outputs and their variances by [row, output], and the weights of their sums over rows."""

    values: Floats
    variances: Floats
    weights: Floats  # [source, output, column of shares]


def sum_over_rows(
    smoother: Smoother, rows: Floats, outputs: Sequence[int], shares: Floats, noise: Floats | None
) -> RowSums:
    """The variances are 0 unless `noise` is given."""
    distinct, places, blocks = distinct_blocks(smoother, rows)
    merged = shares if isinstance(places, slice) else add_by_label(places, shares, len(distinct))
    values, variances = np.zeros((2, len(distinct), len(outputs)))
    weights = np.zeros((len(smoother.sample), len(outputs), shares.shape[1]))
    for block in blocks:
        estimates = smoother.at(distinct[block], outputs)
        values[block] = estimates.values
        weights += estimates.average(merged[block])
        if noise is not None and (squares := estimates.squares(noise)) is not None:
            variances[block] = np.nan_to_num(squares)
    return RowSums(values[places], variances[places], weights)


def as_averages(sums: RowSums, shares: Floats) -> Averages:
    values, variances, weights = sums
    defined = np.isfinite(values[:, 0])
    shares, values = shares * defined[:, None], np.nan_to_num(values)
    totals = np.where(shares.any(axis=0), shares.sum(axis=0), np.nan)
    means = values.T @ shares / totals
    spread = (values[:, :, None] - means) * (shares / totals)[:, None]
    if variances.any():
        seen = np.einsum("ikg,ikg->kg", spread, spread)
        by_chance = variances.T @ (shares / totals) ** 2
        spread *= np.sqrt(1 - by_chance / np.maximum(seen, by_chance + 1e-307))
    on_rows, spread = (array.reshape(len(array), -1) for array in (weights / totals, spread))
    return Averages(means.ravel(), on_rows, spread, int((~defined).sum()))


class Sandwich:
    """The variances of one smoother's estimates."""

    def __init__(self, smoother: Smoother) -> None:
        self.smoother, self.sample = smoother, smoother.sample

    @cached_property
    def _in_sample(self) -> Floats:
        """The fit, H_jj/w_j, Σ_k H_jk² and the solver's status at each row."""
        distinct, places, blocks = distinct_blocks(self.smoother, self.sample.x.rows)
        parts, ones = [], np.ones(len(self.sample))
        for block in blocks:
            fit = self.smoother.at(distinct[block] if len(blocks) > 1 else distinct, [MEAN])
            squares = fit.squares(ones)
            assert squares is not None
            parts.append(np.column_stack([fit.values, fit.gain(), squares, fit.status]))
        return np.concatenate(parts)[places].T

    @property
    def fitted(self) -> Floats:
        return self._in_sample[0]

    @property
    def leverage(self) -> Floats:
        return self._in_sample[1] * self.sample.weights

    @property
    def stabilised(self) -> int:
        """The number of rows whose local design was nearly singular."""
        return int((self._in_sample[3] == STABILISED).sum())

    @cached_property
    def residuals(self) -> Floats:
        """Residuals rescaled to the variance of the errors."""
        sample, (fitted, _, squares, _) = self.sample, self._in_sample
        residuals, left = sample.y[:, -1] - fitted, 1 - 2 * self.leverage + squares
        # A row that the fit passes through says nothing of its error: lend it the others'.
        informative = left > _LEAST_LEFT
        if not informative.any():
            # Then read the errors off the little that is left. (1 − H)² is the part of it that
            # rounding spares, and gives the leave-one-out residual.
            left = np.where(left > _ROUNDING, left, (1 - self.leverage) ** 2)
            informative = left > _ROUNDING**2
        pooled = float(sample.y[:, -1].std())
        if informative.any():
            pooled = np.sqrt((residuals[informative] ** 2).sum() / left[informative].sum())
        adjusted = np.where(
            informative, residuals / np.sqrt(np.where(informative, left, 1)), pooled
        )
        if sample.clusters is not None:
            count = len(np.unique(sample.clusters))
            adjusted = (adjusted + self._absorbed(adjusted) / 2) * np.sqrt(count / (count - 1))
        return adjusted

    def _absorbed(self, residuals: Floats) -> Floats:
        """Σ H_jk·e_k over the rest of each row's cluster: its shared error that the fit took up.

        Adding half of it back is the first-order form of Bell and McCaffrey's (I − H_gg)^(−½).
        """
        smoother, sample = self.smoother, self.sample
        total, known = np.empty(len(sample)), np.nan_to_num(residuals)
        for rows in self._source_blocks(smoother.block_rows):
            estimates = smoother.at(sample.x.rows[rows], [MEAN])
            total[rows] = estimates.within_clusters(rows, known[rows])
        return total - self.leverage * known

    def by_unit(self, by_row: Floats, rows: Ints | slice = slice(None)) -> Floats:
        """Rows summed within clusters, if there are any."""
        if self.sample.clusters is None:
            return by_row
        found, labels = np.unique(self.sample.clusters[rows], return_inverse=True)
        return add_by_label(labels, np.ascontiguousarray(by_row), len(found))

    def of_averages(self, averages: Averages) -> tuple[Floats, Floats]:
        """The covariance of population averages, and their degrees of freedom."""
        noise = self.by_unit(averages.weights * self.residuals[:, None])
        spread, squares = self.by_unit(averages.spread), self.by_unit(averages.weights**2)
        parts = np.array([_column_squares(noise), _column_squares(spread)])
        dfs = np.array([_degrees_of_freedom(*_sum_and_length(s)) for s in (squares, spread**2)])
        df = _degrees_of_freedom(parts.sum(axis=0), np.hypot(*(parts / np.sqrt(dfs))))
        return noise.T @ noise + spread.T @ spread, np.minimum(df, len(noise) - 1)

    def at_points(self, query: Query, for_interval: bool = True) -> tuple[Floats, Floats]:
        """Each estimate's variance and degrees of freedom, which only an interval needs exactly."""
        affordable = int(_DENSE_PAIRS / len(self.sample))
        many = len(query.rows) > (affordable if for_interval else affordable / 1000)
        independent = self.sample.clusters is None and query.baseline is None
        if not (many and independent and (quick := self._from_moments(query, for_interval))):
            return self._exactly(query)
        variance, df = quick
        if for_interval:
            df = np.maximum(df * self._df_factor(query.output), 1.0)
            # Only few degrees of freedom move an interval, so the fewest are made exact.
            few = min(np.count_nonzero(df < _FEW_DF), _PATIENCE * affordable)
            wanted = min(max(few, affordable), np.count_nonzero(df < _AMPLE_DF))
            fewest = np.sort(np.argsort(df, kind="stable")[:wanted])
            df[fewest] = self._exactly(query.take(fewest))[1]
        return variance, df

    def _df_factor(self, output: int) -> float:
        """Exact degrees of freedom over rough ones, at rows that no query has a say in."""
        x = self.sample.x
        places = (np.arange(_REFERENCE_ROWS) + 0.5) * len(self.sample) / _REFERENCE_ROWS
        reference = Query(x.rows[x.order[places.astype(np.int64)]], output)
        moments, exact = self._from_moments(reference, True), self._exactly(reference)[1]
        assert moments is not None
        ratios = (exact / moments[1])[(exact > 1) & np.isfinite(moments[1])]
        return float(np.median(ratios)) if len(ratios) else 1.0

    def _exactly(self, query: Query) -> tuple[Floats, Floats]:
        seconds = len(query.rows) * len(self.sample) * _SECONDS_PER_PAIR * len(query.parts())
        if seconds > MOST_SECONDS:
            raise too_much_work(self.sample.at(query.rows), seconds, MOST_SECONDS)
        starts = range(0, len(query.rows), _TILE_TARGETS)
        self.residuals  # noqa: B018  (computed once, before any task needs it)
        tasks = [
            partial(self._from_weights, query.take(slice(k, k + _TILE_TARGETS))) for k in starts
        ]
        found = np.concatenate(
            [np.empty((2, 0)), *parallel.run(tasks, seconds, "Variances")], axis=1
        )
        return found[0], found[1]

    def _from_weights(self, query: Query) -> Floats:
        sample, totals = self.sample, np.zeros((5, len(query.rows)))
        kish = sample.effective_size / len(sample)
        for rows, weights in self.weight_tiles(query):
            totals[0] += _column_squares(self.by_unit(weights * self.residuals[rows, None], rows))
            self._add_shares(totals[1:3], weights, rows)
            if kish < 1:
                self._add_shares(totals[3:], weights / sample.weights[rows, None], rows)
        df = _degrees_of_freedom(*totals[1:3])
        if kish < 1:
            # A neighbourhood that happens to lack heavily weighted rows looks more informative
            # than it is, so allow it no more than the whole sample's weights would typically leave.
            df = np.clip(kish**2 * _degrees_of_freedom(*totals[3:]), 1.0, df)
        return np.array([totals[0], df])

    def _add_shares(self, totals: Floats, weights: Floats, rows: Ints) -> None:
        """Add to the sum, and to the length, of the units' expected shares in each variance."""
        shares = self.by_unit(weights**2, rows)
        if rho := self._correlation:
            shares = (1 - rho) * shares + rho * self.by_unit(weights, rows) ** 2
        total, length = _sum_and_length(shares)
        totals[:] = totals[0] + total, np.hypot(totals[1], length)

    @cached_property
    def _correlation(self) -> float:
        """The correlation of errors within clusters (as in Imbens and Kolesár 2016)."""
        if (clusters := self.sample.clusters) is None:
            return 0.0
        errors, sizes = np.nan_to_num(self.residuals), np.bincount(clusters)
        products = (np.bincount(clusters, errors) ** 2).sum() - errors @ errors
        scale = sizes @ (sizes - 1) * np.mean(errors**2)
        return float(np.clip(products / scale, 0, 1)) if scale else 0.0

    def _from_moments(self, query: Query, for_interval: bool) -> tuple[Floats, Floats] | None:
        """Variances in time linear in the rows, and degrees of freedom but for a factor."""
        sample, parts = self.sample, []
        kish = sample.effective_size / len(sample)
        powers = () if not for_interval else (0.0,) if kish >= 1 else (-2.0, 0.0, 2.0)
        distinct, places, blocks = distinct_blocks(self.smoother, query.rows)
        for block in blocks:
            estimates = self.smoother.at(distinct[block], [query.output, MEAN])
            if (noisy := estimates.squares(self.residuals**2)) is None:
                return None
            squares = (estimates.squares(sample.weights**power) for power in powers)
            parts.append([noisy[:, 0], *(each[:, 1] for each in squares if each is not None)])
        variance, *moments = np.concatenate(parts, axis=1)[:, places]
        if not moments:
            return variance, np.full(len(variance), np.inf)
        moments = [np.maximum(each, 1e-150) for each in moments]  # Σ l²·w^power
        df = 1 / moments[0]
        if kish < 1:  # the two limits of `_from_weights`, with Σ l⁴ taken from the weights nearby
            df *= np.minimum(kish**2, moments[1] / moments[0] * moments[1] / moments[2])
        return variance, df

    def covariance(self, query: Query) -> Floats:
        total = np.zeros((len(query.rows), len(query.rows)))
        for rows, weights in self.weight_tiles(query):
            noise = self.by_unit(weights * self.residuals[rows, None], rows)
            total += noise.T @ noise
        return total

    def wild_draws(self, query: Query, signs: np.ndarray) -> Floats:
        """Each estimate's change [draw, target] when the residuals take these signs."""
        draws = np.zeros((signs.shape[1], len(query.rows)))
        for rows, weights in self.weight_tiles(query):
            draws += (signs[rows] * self.residuals[rows, None]).T @ weights
        return draws

    def weight_tiles(self, query: Query) -> Iterator[tuple[Ints, Floats]]:
        """Blocks of source rows, with whole clusters, and the weights l[source, target] on them."""
        parts: list[LinearEstimates] = [
            self.smoother.at(rows, [query.output]) for _, rows in query.parts()
        ]
        for rows in self._source_blocks(max(_TILE_NUMBERS // max(len(query.rows), 32), 1)):
            weights = parts[0].weights(0, rows)
            if query.baseline is not None:
                weights -= parts[1].weights(0, rows)
            yield rows, weights.T

    def _source_blocks(self, size: int) -> list[Ints]:
        clusters, order = self.sample.clusters, self.sample.x.order
        cuts = np.arange(size, len(order), size)
        if clusters is not None:
            order = order[np.argsort(clusters[order], kind="stable")]
            cuts = np.unique(np.searchsorted(clusters[order], clusters[order[cuts]]))
        return np.split(order, cuts[cuts > 0])


def _column_squares(matrix: Floats) -> Floats:
    return np.einsum("jk,jk->k", matrix, matrix)


def _sum_and_length(squares: Floats) -> tuple[Floats, Floats]:
    """Σ l² and √Σ l⁴ by column, in any units. It overwrites `squares`."""
    total = squares.sum(axis=0)
    squares *= 1 / np.maximum(total, 1e-307)
    return total, total * np.sqrt(_column_squares(squares))


def _degrees_of_freedom(total: Floats, length: Floats) -> Floats:
    return np.fmax((total / np.maximum(length, 1e-307)) ** 2, 1.0)
