"""Sandwich variances for any linear smoother: at points, and for averages over the sample.

An estimate Σ l_j·y_j has variance Σ l_j²·e_j². With H the smoother matrix, which takes the
responses to the fitted values, e_j is the residual divided by √(1 − 2H_jj + Σ_k H_jk²). For
least squares that is HC2. With clusters, e_j gets two more corrections (see `Sandwich.residuals`),
and l_j·e_j is first summed within each.

The degrees of freedom are Satterthwaite's (Σ s)²/Σ s², where s is each independent unit's
expected contribution to the variance. For independent rows that is (Σ l²)²/Σ l⁴. At a point, which
rests on few clusters, s also allows for the correlation within them. For an average it does not.

At points there are two routes. The *exact* one forms the weights l, at a cost of targets times
rows. The *quick* one gets the same variance from kernel sums, but only rough degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine import parallel
from npreg.engine.sums import MOST_SECONDS, too_much_work
from npreg.inference.averages import Averages
from npreg.sampling.design import SamplingDesign, column_squares
from npreg.smoothing.local import STABILISED
from npreg.smoothing.queries import Query
from npreg.smoothing.smoother import MEAN, Smoother, distinct_blocks

# The exact route.
_TILE_NUMBERS = 2**21  # weights held at once by one task
_TILE_TARGETS = 2048  # in one task
_LEAST_TILE_TARGETS = 32  # a tile is sized for at least this many, which bounds its sources
_SECONDS_PER_PAIR = 1e-8  # of target and source, on one core

# The choice of route, which trades time against exact degrees of freedom.
_DENSE_PAIRS = 3e8  # the exact route's budget, in pairs of target and source
_CUT_WITHOUT_INTERVAL = 1000  # divides the budget if no degrees of freedom are needed
_FEW_DF = 40  # fewer widen an interval enough to be worth exceeding the budget
_MOST_BUDGETS = 20  # but by no more than this factor
_AMPLE_DF = 200  # were the true number a quarter of this, an interval would be 2% wider
_REFERENCE_ROWS = 15  # their exact degrees of freedom give the kernel's factor on the rough ones

# Floors.
_LEAST_RETAINED = 1e-7  # of an error's variance in its residual; kernel sums are good to 1e-8
_ROUNDING = 1e-12  # a retained share below this is lost in the rounding of 1 − 2H + ΣH²
_TINY = 1e-307  # stands in for a divisor of 0
_TINY_MOMENT = 1e-150  # the same, where two such divisors compound


class _InSample(NamedTuple):
    """The fit at each row j of the sample."""

    fitted: Floats
    leverage_per_weight: Floats  # H_jj over the row's sampling weight
    squared_weights: Floats  # Σ_k H_jk²
    status: Floats  # the solver's


class Sandwich:
    """The heteroskedasticity- and cluster-robust variances of one smoother's estimates."""

    def __init__(self, smoother: Smoother) -> None:
        self.smoother = smoother
        self.sample = smoother.sample
        self.design = smoother.sample.design

    @cached_property
    def _in_sample(self) -> _InSample:
        distinct, places, blocks = distinct_blocks(self.smoother, self.sample.x.rows)
        unit_variances = np.ones(len(self.sample))
        parts = []
        for block in blocks:
            # A smoother recognises the sample's own array, but not a slice of it, and saves work.
            targets = distinct[block] if len(blocks) > 1 else distinct
            fit = self.smoother.at(targets, [MEAN])
            squared_weights = fit.variances(unit_variances)
            assert squared_weights is not None
            parts.append(
                np.column_stack([fit.values, fit.unit_leverage(), squared_weights, fit.status])
            )
        return _InSample(*np.concatenate(parts)[places].T)

    @property
    def fitted(self) -> Floats:
        """The fitted value at each row of the sample."""
        return self._in_sample.fitted

    @property
    def leverage(self) -> Floats:
        """H_jj, the weight of each row's response in its own fitted value.

        In a model with coefficients, their small part in it is approximated.
        """
        return self._in_sample.leverage_per_weight * self.sample.weights

    @property
    def stabilised(self) -> int:
        """The number of rows whose local design was nearly singular."""
        return int((self._in_sample.status == STABILISED).sum())

    @property
    def _retained_variance(self) -> Floats:
        """Each residual's variance over that of the errors, were all of theirs the same."""
        return 1 - 2 * self.leverage + self._in_sample.squared_weights

    @property
    def _kish_efficiency(self) -> float:
        """The effective over the actual sample size. It is 1 if sampling weights are equal."""
        return self.sample.effective_size / len(self.sample)

    @cached_property
    def residuals(self) -> Floats:
        """The e_j of the sandwich: residuals rescaled to the variance of the errors.

        Each is divided by √(1 − 2H_jj + Σ_k H_jk²). With G clusters it then gains half of
        Σ H_jk·e_k over the rest of its cluster, and is multiplied by √(G/(G − 1)). These are all
        the small-sample factors; they are in the residuals so that the wild bootstrap has them too.
        """
        response = self.sample.y[:, -1]
        residuals = response - self.fitted
        retained = self._retained_variance
        informative = retained > _LEAST_RETAINED
        if not informative.any():
            # The fit nearly interpolates, so read the errors off the little that is left.
            # (1 − H)² is the part that rounding spares, and gives the leave-one-out residual.
            retained = np.where(retained > _ROUNDING, retained, (1 - self.leverage) ** 2)
            informative = retained > _ROUNDING**2

        # A row that the fit passes through says nothing of its error, so it gets the others' sd.
        if informative.any():
            pooled_sd = np.sqrt((residuals[informative] ** 2).sum() / retained[informative].sum())
        else:
            pooled_sd = float(response.std())
        rescaled = residuals / np.sqrt(np.where(informative, retained, 1))
        rescaled = np.where(informative, rescaled, pooled_sd)

        if self.design.clustered:
            # Adding half is the first-order form of Bell and McCaffrey's (I − H_gg)^(−½).
            rescaled = rescaled + self._absorbed_in_cluster(rescaled) / 2
            rescaled *= np.sqrt(self.design.small_sample_factor)
        return rescaled

    def _absorbed_in_cluster(self, residuals: Floats) -> Floats:
        """Σ H_jk·e_k over the rest of each row's cluster: the shared error that the fit took up."""
        smoother, sample = self.smoother, self.sample
        residuals = np.nan_to_num(residuals)
        whole_cluster = np.empty(len(sample))
        for rows in self.design.blocks(sample.x.order, smoother.block_rows):
            estimates = smoother.at(sample.x.rows[rows], [MEAN])
            whole_cluster[rows] = estimates.within_clusters(rows, residuals[rows])
        return whole_cluster - self.leverage * residuals

    def of_averages(self, averages: Averages) -> tuple[Floats, Floats]:
        """The covariance matrix of averages or coefficients, and each one's degrees of freedom.

        It has a term for the errors, and one for the sampling of the rows that are averaged over.
        For a coefficient the second is 0.
        """
        design = self.design
        from_errors = design.covariance(averages.weights * self.residuals[:, None])
        from_spread = design.covariance(averages.spread)
        errors_df = _Contributions.of(design.totals(averages.weights**2)).df
        spread_df = _Contributions.of(design.totals(averages.spread) ** 2).df
        # Satterthwaite's rule for a sum of two variances: (a + b)²/(a²/df_a + b²/df_b).
        a, b = from_errors.diagonal(), from_spread.diagonal()
        both = _Contributions(a + b, np.hypot(a / np.sqrt(errors_df), b / np.sqrt(spread_df)))
        return from_errors + from_spread, np.minimum(both.df, design.df)

    def at_points(self, query: Query, for_interval: bool = True) -> tuple[Floats, Floats]:
        """Each estimate's variance and degrees of freedom, by the route that suits the query.

        Unless they are `for_interval`, the degrees of freedom may be left infinite.
        """
        affordable = int(_DENSE_PAIRS / len(self.sample))  # targets, on the exact route
        most_exact = affordable if for_interval else affordable / _CUT_WITHOUT_INTERVAL
        # Kernel sums cannot give the cross terms of a cluster, or of a difference between fits.
        has_cross_terms = self.design.clustered or query.baseline is not None
        if len(query.rows) <= most_exact or has_cross_terms:
            return self._exact(query)
        quick = self._quick(query, for_interval)
        if quick is None:
            return self._exact(query)

        variance, df = quick
        if for_interval:
            df = np.maximum(df * self._df_factor(query.output), 1.0)
            # Only few degrees of freedom move an interval, so the fewest are made exact.
            urgent = min(np.count_nonzero(df < _FEW_DF), _MOST_BUDGETS * affordable)
            count = min(max(urgent, affordable), np.count_nonzero(df < _AMPLE_DF))
            fewest = np.sort(np.argsort(df, kind="stable")[:count])
            _, exact_df = self._exact(query.take(fewest))
            df[fewest] = exact_df
        return variance, df

    def _df_factor(self, output: int) -> float:
        """The median ratio of exact to rough degrees of freedom, which depends on the kernel.

        It is taken at rows spread over the sample, so that it is the same for every query.
        """
        x = self.sample.x
        places = (np.arange(_REFERENCE_ROWS) + 0.5) * len(self.sample) / _REFERENCE_ROWS
        reference = Query(x.rows[x.order[places.astype(np.int64)]], output)
        quick = self._quick(reference, for_interval=True)
        assert quick is not None
        _, rough_df = quick
        _, exact_df = self._exact(reference)
        ratios = (exact_df / rough_df)[(exact_df > 1) & np.isfinite(rough_df)]
        return float(np.median(ratios)) if len(ratios) else 1.0

    def _exact(self, query: Query) -> tuple[Floats, Floats]:
        """Variances and degrees of freedom from the weights themselves, in parallel tasks."""
        seconds = len(query.rows) * len(self.sample) * _SECONDS_PER_PAIR * len(query.parts())
        if seconds > MOST_SECONDS:
            raise too_much_work(self.sample.at(query.rows), seconds, MOST_SECONDS)
        self.residuals  # noqa: B018  (computed once, before any task needs it)
        tasks = [
            partial(self._exact_block, query.take(slice(start, start + _TILE_TARGETS)))
            for start in range(0, len(query.rows), _TILE_TARGETS)
        ]
        blocks = parallel.run(tasks, seconds, "Variances")
        no_targets = np.empty((2, 0))  # so that an empty query has an answer too
        variance, df = np.concatenate([no_targets, *blocks], axis=1)
        return variance, df

    def _exact_block(self, query: Query) -> Floats:
        """The variances and the degrees of freedom at a few targets, as two rows."""
        count = len(query.rows)
        efficiency = self._kish_efficiency
        variance = np.zeros(count)
        weighted = _Contributions.none(count)
        unweighted = _Contributions.none(count)  # with the sampling weights divided out of l
        for rows, weights in self.weight_tiles(query):
            design = self.design.take(rows)
            variance += design.variances(weights * self.residuals[rows, None])
            weighted += self._contributions(weights, design)
            if efficiency < 1:
                unweighted += self._contributions(weights / self.sample.weights[rows, None], design)
        df = weighted.df
        if efficiency < 1:
            # A neighbourhood that happens to lack heavily weighted rows looks more informative
            # than it is, so allow it no more than the whole sample's weights would typically leave.
            df = np.clip(efficiency**2 * unweighted.df, 1.0, df)
        return np.array([variance, df])

    def _contributions(self, weights: Floats, design: SamplingDesign) -> _Contributions:
        """What the units are expected to add to each variance, if errors have one variance."""
        by_unit = design.totals(weights**2)
        rho = self._cluster_correlation
        if rho:
            by_unit = (1 - rho) * by_unit + rho * design.totals(weights) ** 2
        return _Contributions.of(by_unit)

    @cached_property
    def _cluster_correlation(self) -> float:
        """The correlation of errors within clusters (as in Imbens and Kolesár 2016)."""
        clusters = self.sample.clusters
        if clusters is None:
            return 0.0
        errors = np.nan_to_num(self.residuals)
        sizes = np.bincount(clusters)
        cross_products = (np.bincount(clusters, errors) ** 2).sum() - errors @ errors
        pair_count = sizes @ (sizes - 1)
        scale = pair_count * np.mean(errors**2)
        return float(np.clip(cross_products / scale, 0, 1)) if scale else 0.0

    def _quick(self, query: Query, for_interval: bool) -> tuple[Floats, Floats] | None:
        """Variances and rough degrees of freedom from kernel sums, or None if there are none.

        The rough number is the local sample size 1/Σ l² of the fit itself, which `_df_factor`
        then scales. Without `for_interval` it is infinite.
        """
        efficiency = self._kish_efficiency
        powers: tuple[float, ...]  # for the moments Σ l²·w^power, with w the sampling weights
        if not for_interval:
            powers = ()
        elif efficiency >= 1:
            powers = (0.0,)
        else:
            powers = (-2.0, 0.0, 2.0)

        distinct, places, blocks = distinct_blocks(self.smoother, query.rows)
        parts = []
        for block in blocks:
            estimates = self.smoother.at(distinct[block], [query.output, MEAN])
            variances = estimates.variances(self.residuals**2)
            if variances is None:
                return None
            part = [variances[:, 0]]  # of the query's output
            for power in powers:
                moment = estimates.variances(self.sample.weights**power)
                assert moment is not None
                part.append(moment[:, 1])  # of the fit itself
            parts.append(part)
        variance, *moments = np.concatenate(parts, axis=1)[:, places]

        if not for_interval:
            return variance, np.full(len(variance), np.inf)
        moments = [np.maximum(moment, _TINY_MOMENT) for moment in moments]
        if efficiency >= 1:
            return variance, 1 / moments[0]
        # The two limits of `_exact_block`, with Σ l⁴ taken from the sampling weights nearby.
        unweighted, weighted, doubly_weighted = moments
        local_limit = weighted / unweighted * weighted / doubly_weighted
        return variance, 1 / unweighted * np.minimum(efficiency**2, local_limit)

    def covariance(self, query: Query) -> Floats:
        """The covariance matrix of the estimates at the query's rows."""
        total = np.zeros((len(query.rows), len(query.rows)))
        for rows, weights in self.weight_tiles(query):
            total += self.design.take(rows).covariance(weights * self.residuals[rows, None])
        return total

    def wild_draws(self, query: Query, signs: np.ndarray) -> Floats:
        """Each estimate's change [draw, target] when the residuals take these signs [row, draw]."""
        draws = np.zeros((signs.shape[1], len(query.rows)))
        for rows, weights in self.weight_tiles(query):
            draws += (signs[rows] * self.residuals[rows, None]).T @ weights
        return draws

    def weight_tiles(self, query: Query) -> Iterator[tuple[Ints, Floats]]:
        """Blocks of source rows, with whole clusters, and the weights l[source, target] on them."""
        estimates = self.smoother.at(query.rows, [query.output])
        baseline = None
        if query.baseline is not None:
            baseline = self.smoother.at(query.baseline, [query.output])
        size = max(_TILE_NUMBERS // max(len(query.rows), _LEAST_TILE_TARGETS), 1)
        for rows in self.design.blocks(self.sample.x.order, size):
            weights = estimates.weights(0, rows)
            if baseline is not None:
                weights -= baseline.weights(0, rows)
            yield rows, weights.T


class ConstantVariance(Sandwich):
    """The textbook variances, which assume that every error has the same variance σ²."""

    @cached_property
    def residuals(self) -> Floats:
        """σ̂ at every row, so that the sandwich becomes σ̂²·Σ l²."""
        sample = self.sample
        residual_df = sample.weights @ self._retained_variance
        sum_of_squares = sample.weights @ (sample.y[:, -1] - self.fitted) ** 2
        variance = sum_of_squares / residual_df if residual_df > 0 else np.nan
        return np.full(len(sample), np.sqrt(variance))


@dataclass(frozen=True)
class _Contributions:
    """The independent units' contributions s to each variance, as Satterthwaite's rule needs them.

    It keeps √Σ s² and not Σ s², which would overflow or underflow in extreme units.
    """

    total: Floats  # Σ s
    norm: Floats  # √Σ s²

    @classmethod
    def none(cls, estimates: int) -> _Contributions:
        return cls(np.zeros(estimates), np.zeros(estimates))

    @classmethod
    def of(cls, by_unit: Floats) -> _Contributions:
        """Summarise contributions given as [unit, estimate]. It overwrites `by_unit`."""
        total = by_unit.sum(axis=0)
        by_unit *= 1 / np.maximum(total, _TINY)
        return cls(total, total * np.sqrt(column_squares(by_unit)))

    def __add__(self, other: _Contributions) -> _Contributions:
        return _Contributions(self.total + other.total, np.hypot(self.norm, other.norm))

    @property
    def df(self) -> Floats:
        """The degrees of freedom (Σ s)²/Σ s², and at least 1."""
        return np.fmax((self.total / np.maximum(self.norm, _TINY)) ** 2, 1.0)
