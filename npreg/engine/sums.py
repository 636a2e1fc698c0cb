"""The engine's interface: weighted kernel sums, their bandwidth gradient and their transpose.

S[i, t] = Σ_j K(x_i, X_j) · monomial_t(offsets of j from i) · V[j, column_t]

Behind it, equal rows are merged, a cost model picks the direct or the separable route, and
targets that the quick route cannot answer accurately are summed directly.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Kernel, Smooth, Terms, own_gradient, own_weight, plain_terms
from npreg.engine.direct import DirectSums, Groups, cutoff, direct_seconds
from npreg.engine.machine import free_memory
from npreg.engine.points import Points, add_by_label
from npreg.engine.profiles import Profile
from npreg.engine.separable import GridSums, plan_grid

MOST_SECONDS = 600.0  # for one pass on one core, by the cost model
_WORTH_PLANNING = 4e-4
SAME_GROUP = Smooth(Profile((1.0,), support=1.0), bandwidth=0.5)


class TooMuchWork(ValueError):
    """A computation past the stated limits of size."""


class Pairs:
    """Sources, targets, and which pairs to leave out. Reuse one across bandwidths."""

    def __init__(self, sources: Points, targets: Points, groups: Groups | None = None) -> None:
        self.sources, self.targets, self.groups = sources, targets, groups
        self.own_row_only = False

    @classmethod
    def leave_out(cls, points: Points, *groupings: Ints) -> Pairs:
        """Each row against the others, less itself or all who share a label with it."""
        labels = np.column_stack(groupings or [np.arange(len(points))])
        pairs = cls(points, points, (labels, labels))
        pairs.own_row_only = not groupings
        return pairs

    @cached_property
    def within_groups(self) -> list[Pairs]:
        """The pairs that are left out, each in the first grouping that holds it.

        Their last axis is that grouping's label, which takes the kernel `SAME_GROUP`.
        """
        assert self.groups is not None
        of_sources, of_targets = self.groups
        same = self.targets is self.sources and of_sources is of_targets
        parts = []
        for k in range(of_sources.shape[1]):
            sources = self.sources.with_groups(of_sources[:, k])
            targets = sources if same else self.targets.with_groups(of_targets[:, k])
            earlier = (of_sources[:, :k], of_targets[:, :k]) if k else None
            parts.append(Pairs(sources, targets, earlier))
        return parts


class Sums:
    """Kernel sums at each target. The true sums are `values`·exp(`log_scale`) by row.

    Ratios of sums should use `values`, which do not underflow far from the data. The first
    column of `values` passed in must be the rows' weights: accuracy is judged against its sum.
    Adjoints are derivatives with respect to `values`.
    """

    def __init__(
        self, pairs: Pairs, kernel: Kernel, values: Floats, terms: Terms | None = None
    ) -> None:
        self.pairs, self.kernel = pairs, kernel
        terms = self.terms = terms or plain_terms(values.shape[1])
        _check_memory(pairs, terms)
        bulk = _Merged(pairs, kernel, terms)
        if bulk.seconds > MOST_SECONDS:
            raise too_much_work(pairs, bulk.seconds, MOST_SECONDS)
        self._parts: list[tuple[int, _Merged | Sums | _OwnRow, Floats | None]] = []
        self._rest: DirectSums | None = None
        self._rest_rows: Ints | slice = slice(None)
        if pairs.groups and not bulk.saves_time:
            self._rest = DirectSums(kernel, pairs.sources, pairs.targets, pairs.groups)
            self._rest.add_up(values, terms)
            self.values, self.log_scale = self._rest.values, self._rest.log_scale
            self.cancellation = self._rest.cancellation
            return

        self.values, self.log_scale = bulk.add_up(values)
        self.cancellation = bulk.route.cancellation
        floor: Floats | float = bulk.route.floor
        if pairs.groups:
            floor = floor + self._leave_out(bulk, values)
        else:
            self._parts = [(1, bulk, None)]
        self._rest_rows = np.flatnonzero(~(np.abs(self.values[:, 0]) >= floor))
        if len(rows := self._rest_rows):
            groups = pairs.groups and (pairs.groups[0], pairs.groups[1][rows])
            stragglers = Pairs(pairs.sources, pairs.targets.take(rows), groups)
            self._rest = _tail_sums(stragglers, kernel, values, terms)
            self.values[rows], self.log_scale[rows] = self._rest.values, self._rest.log_scale

    def _leave_out(self, bulk: _Merged, values: Floats) -> Floats:
        """Subtract each target's own group; return the sum of weights that cancellation spoils."""
        left_out: list[Sums] | list[_OwnRow]
        if self.pairs.own_row_only:
            left_out = [_OwnRow(self.pairs.sources, self.kernel, values, self.terms)]
        else:
            kernel = [*self.kernel, SAME_GROUP]
            left_out = [Sums(each, kernel, values, self.terms) for each in self.pairs.within_groups]
        self._parts = [(1, bulk, _unscale(self.values, self.log_scale))]
        self.log_scale = np.zeros(len(self.values))
        spoiled = np.full(len(self.values), 1e-250)
        for own in left_out:
            self._parts.append((-1, own, _unscale(own.values, own.log_scale)))
            self.values[:, : own.values.shape[1]] -= own.values
            spoiled += max(self.cancellation, own.cancellation) * np.abs(own.values[:, 0])
        return spoiled

    @property
    def absolute(self) -> Floats:
        """The true sums."""
        return self.values * np.exp(self.log_scale)[:, None]

    def gradient(self, adjoint: Floats) -> Floats:
        """∂/∂(log h or λ) of Σ adjoint·values, for each axis, with offsets held fixed."""
        result = np.zeros(len(self.kernel))
        for sign, part, share in self._shares(adjoint):
            result += sign * part.gradient(share)[: len(result)]
        return result

    def transposed(self, adjoint: Floats, terms: Terms | None = None) -> Floats:
        """∂/∂V of Σ adjoint·values: each source's weight in an average over targets.

        Other `terms` may be given, since the result does not depend on V.
        """
        terms = terms or self.terms
        result = np.zeros((len(self.pairs.sources), terms.columns))
        for sign, part, share in self._shares(adjoint):
            result += sign * part.transposed(share, terms)
        return result

    def _shares(
        self, adjoint: Floats
    ) -> Iterator[tuple[int, _Merged | Sums | _OwnRow | DirectSums, Floats]]:
        """Each part of the sums, with its sign and the adjoint of its own output."""
        if self._rest:
            yield 1, self._rest, adjoint[self._rest_rows]
            if self._parts:
                adjoint = adjoint.copy()
                adjoint[self._rest_rows] = 0
        for sign, part, scale in self._parts:
            yield sign, part, adjoint if scale is None else adjoint * scale


def pair_weights(
    pairs: Pairs, kernel: Kernel, adjoint: Floats, values: Floats, terms: Terms, log_scale: Floats
) -> Floats:
    """The dense targets × sources matrix whose row sums are Σ_t adjoint[i, t]·S[i, t].

    S is scaled by `log_scale`, as a `Sums` gave it. Call this on a few targets at a time.
    """
    direct = DirectSums(kernel, pairs.sources, pairs.targets, pairs.groups)
    return direct.weights(adjoint, values, terms, log_scale)


def estimate_seconds(pairs: Pairs, kernel: Kernel, terms: Terms) -> float:
    """The cost model's time for one pass on one core, by the best route."""
    return _Merged(pairs, kernel, terms).seconds


def too_much_work(pairs: Pairs, seconds: float, limit: float) -> TooMuchWork:
    return TooMuchWork(
        f"{len(pairs.targets):,} rows against {len(pairs.sources):,} would take about "
        f"{seconds:,.0f} core-seconds a pass; the limit is {limit:.0f}. Use fewer "
        "rows; or fixed Gaussian bandwidths with at most three finely spread continuous "
        "variables (rounding a variable helps); or a semiparametric model or a spline."
    )


def _tail_sums(pairs: Pairs, kernel: Kernel, values: Floats, terms: Terms) -> DirectSums:
    """Direct sums for stragglers. On one axis they need only the tails, which are quick to sort."""
    axis, sources, targets = kernel[0], pairs.sources, pairs.targets
    if len(kernel) == 1 and isinstance(axis, Smooth) and axis.local and not pairs.groups:
        reach = axis.bandwidth * axis.profile.reach(2 * cutoff())
        at = np.concatenate([[-np.inf], np.sort(targets.rows[:, 0]), [np.inf]])
        gap = at.searchsorted(sources.sketch[0, sources.sketch.shape[1] // 2])
        column = sources.rows[:, 0]
        tails = np.flatnonzero((column <= at[gap - 1] + reach) | (column >= at[gap] - reach))
        if 0 < 10 * len(tails) < len(column):
            sums = DirectSums(kernel, sources, targets, among=tails)
            sums.add_up(values, terms)
            if sums.log_scale.min() > -cutoff():  # so the rows left out are past the cutoff
                return sums
    sums = DirectSums(kernel, sources, targets, pairs.groups)
    sums.add_up(values, terms)
    return sums


def _check_memory(pairs: Pairs, terms: Terms) -> None:
    """Sums, their adjoints and a copy of each must fit in the memory that is free."""
    needed = 32 * (len(pairs.targets) * terms.size + len(pairs.sources) * terms.columns)
    if needed > 2**28 and needed > (free := free_memory()):
        raise TooMuchWork(
            f"Sums over {len(pairs.sources):,} rows need about {needed / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} GiB is free. Use fewer rows or variables, or regtype='lc'."
        )


def _unscale(values: Floats, log_scale: Floats) -> Floats | None:
    """Turn scaled sums into true ones in place, and return the factor."""
    if not log_scale.any():
        return None
    factor = np.exp(log_scale)[:, None]
    values *= factor
    return factor


class _Merged:
    """Sums over all pairs by the cheaper route, with equal rows merged on both sides."""

    def __init__(self, pairs: Pairs, kernel: Kernel, terms: Terms) -> None:
        self.kernel, self.terms, self.plan = kernel, terms, None
        self.sources, self.targets = pairs.sources, pairs.targets
        self._source_labels = self._target_labels = None
        self.seconds = plain = direct_seconds(kernel, self.sources, self.targets, terms)
        if plain > _WORTH_PLANNING:
            self.sources, self._source_labels = pairs.sources.merged or (pairs.sources, None)
            self.targets, self._target_labels = pairs.targets.merged or (pairs.targets, None)
            if self.sources is not pairs.sources or self.targets is not pairs.targets:
                self.seconds = direct_seconds(kernel, self.sources, self.targets, terms)
        if self.seconds > _WORTH_PLANNING:
            self.plan = plan_grid(kernel, self.sources, self.targets, terms, self.seconds)
            self.seconds = self.plan.seconds if self.plan else self.seconds
        self.saves_time = self.seconds + 5e-5 < 0.9 * plain

    def add_up(self, values: Floats) -> tuple[Floats, Floats]:
        arguments = self.kernel, self.sources, self.targets
        self.route = GridSums(*arguments, self.plan) if self.plan else DirectSums(*arguments)
        if self._source_labels is not None:
            values = add_by_label(self._source_labels, values, len(self.sources))
        self.route.add_up(values, self.terms)
        if (labels := self._target_labels) is None:
            return self.route.values, self.route.log_scale
        return self.route.values.take(labels, axis=0), self.route.log_scale[labels]

    def _merge(self, adjoint: Floats) -> Floats:
        labels = self._target_labels
        return adjoint if labels is None else add_by_label(labels, adjoint, len(self.targets))

    def gradient(self, adjoint: Floats) -> Floats:
        return self.route.gradient(self._merge(adjoint))

    def transposed(self, adjoint: Floats, terms: Terms) -> Floats:
        result, labels = self.route.transposed(self._merge(adjoint), terms), self._source_labels
        return result if labels is None else result.take(labels, axis=0)


class _OwnRow:
    """Each row's term in its own sums. Its offsets are 0, so only the plain sums have one."""

    cancellation = 0.0
    log_scale = np.zeros(0)

    def __init__(self, points: Points, kernel: Kernel, values: Floats, terms: Terms) -> None:
        self.rows, self.kernel, self.width = points.rows, kernel, terms.widths[()]
        self.weight = own_weight(kernel, self.rows)[:, None]
        self.values = self.weight * values[:, : self.width]

    def gradient(self, adjoint: Floats) -> Floats:
        by_row = np.einsum("ij,ij->i", adjoint[:, : self.width], self.values)
        return own_gradient(self.kernel, self.rows, by_row)

    def transposed(self, adjoint: Floats, terms: Terms) -> Floats:
        result = np.zeros((len(self.rows), terms.columns))
        result[:, terms.span(())] = self.weight * adjoint[:, terms.span(())]
        return result
