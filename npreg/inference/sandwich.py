"""Sandwich variances for any linear smoother: at points, and for averages over the sample.

An estimate Σ l_j·y_j has variance Σ l_j²·e_j², where e_j is the residual divided by
√(1 − 2H_jj + Σ_k H_jk²). With clusters, l_j·e_j is first summed within each. Its degrees of
freedom are Satterthwaite's (Σ l²)²/Σ l⁴.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine import parallel
from npreg.engine.sums import MOST_SECONDS, too_much_work
from npreg.inference.averages import Averages
from npreg.sampling.design import SamplingDesign, column_squares
from npreg.smoothing.local import STABILISED
from npreg.smoothing.queries import Query
from npreg.smoothing.smoother import (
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


class Sandwich:
    """The variances of one smoother's estimates."""

    def __init__(self, smoother: Smoother) -> None:
        self.smoother, self.sample, self.design = smoother, smoother.sample, smoother.sample.design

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
        if self.design.clustered:
            adjusted = adjusted + self._absorbed(adjusted) / 2
            adjusted *= np.sqrt(self.design.centring_factor)
        return adjusted

    def _absorbed(self, residuals: Floats) -> Floats:
        """Σ H_jk·e_k over the rest of each row's cluster: its shared error that the fit took up.

        Adding half of it back is the first-order form of Bell and McCaffrey's (I − H_gg)^(−½).
        """
        smoother, sample = self.smoother, self.sample
        total, known = np.empty(len(sample)), np.nan_to_num(residuals)
        for rows in self.design.blocks(sample.x.order, smoother.block_rows):
            estimates = smoother.at(sample.x.rows[rows], [MEAN])
            total[rows] = estimates.within_clusters(rows, known[rows])
        return total - self.leverage * known

    def of_averages(self, averages: Averages) -> tuple[Floats, Floats]:
        """The covariance of population averages, and their degrees of freedom."""
        design = self.design
        from_errors = design.covariance(averages.weights * self.residuals[:, None])
        from_spread = design.covariance(averages.spread)
        parts = np.array([from_errors.diagonal(), from_spread.diagonal()])
        shares = design.totals(averages.weights**2), design.totals(averages.spread) ** 2
        dfs = np.array([_degrees_of_freedom(*_sum_and_length(each)) for each in shares])
        df = _degrees_of_freedom(parts.sum(axis=0), np.hypot(*(parts / np.sqrt(dfs))))
        return from_errors + from_spread, np.minimum(df, design.df)

    def at_points(self, query: Query, for_interval: bool = True) -> tuple[Floats, Floats]:
        """Each estimate's variance and degrees of freedom, which only an interval needs exactly."""
        affordable = int(_DENSE_PAIRS / len(self.sample))
        many = len(query.rows) > (affordable if for_interval else affordable / 1000)
        independent = not self.design.clustered and query.baseline is None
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
            [np.empty((2, 0)), *parallel.run(tasks, seconds, "KernelMeanInference")], axis=1
        )
        return found[0], found[1]

    def _from_weights(self, query: Query) -> Floats:
        sample, totals = self.sample, np.zeros((5, len(query.rows)))
        kish = sample.effective_size / len(sample)
        for rows, weights in self.weight_tiles(query):
            design = self.design.take(rows)
            totals[0] += design.variances(weights * self.residuals[rows, None])
            self._add_shares(totals[1:3], weights, design)
            if kish < 1:
                self._add_shares(totals[3:], weights / sample.weights[rows, None], design)
        df = _degrees_of_freedom(*totals[1:3])
        if kish < 1:
            # A neighbourhood that happens to lack heavily weighted rows looks more informative
            # than it is, so allow it no more than the whole sample's weights would typically leave.
            df = np.clip(kish**2 * _degrees_of_freedom(*totals[3:]), 1.0, df)
        return np.array([totals[0], df])

    def _add_shares(self, totals: Floats, weights: Floats, design: SamplingDesign) -> None:
        """Add to the sum, and to the length, of the units' expected shares in each variance."""
        shares = design.totals(weights**2)
        if rho := self._correlation:
            shares = (1 - rho) * shares + rho * design.totals(weights) ** 2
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
            total += self.design.take(rows).covariance(weights * self.residuals[rows, None])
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
        size = max(_TILE_NUMBERS // max(len(query.rows), 32), 1)
        for rows in self.design.blocks(self.sample.x.order, size):
            weights = parts[0].weights(0, rows)
            if query.baseline is not None:
                weights -= parts[1].weights(0, rows)
            yield rows, weights.T


class ConstantVariance(Sandwich):
    """The textbook variances: every error has the same one."""

    @cached_property
    def residuals(self) -> Floats:
        sample, (fitted, _, squares, _) = self.sample, self._in_sample
        left = sample.weights @ (1 - 2 * self.leverage + squares)
        variance = sample.weights @ (sample.y[:, -1] - fitted) ** 2 / left if left > 0 else np.nan
        return np.full(len(sample), np.sqrt(variance))


def _sum_and_length(squares: Floats) -> tuple[Floats, Floats]:
    """Σ l² and √Σ l⁴ by column, in any units. It overwrites `squares`."""
    total = squares.sum(axis=0)
    squares *= 1 / np.maximum(total, 1e-307)
    return total, total * np.sqrt(column_squares(squares))


def _degrees_of_freedom(total: Floats, length: Floats) -> Floats:
    return np.fmax((total / np.maximum(length, 1e-307)) ** 2, 1.0)
