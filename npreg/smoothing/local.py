"""Locally weighted least squares from kernel sums: the design, the solve and its adjoint.

At each target the normal equations are M·β = b, with M = Σ_j w_j·K_j·z_j·z_j′ and
b = Σ_j w_j·K_j·z_j·y_j. Source j's regressors z_j are monomials of its offsets from the target,
times covariates, so every entry of M and b is a kernel sum. An *adjoint* is the derivative of
some result with respect to those sums, from which the engine gets its bandwidth gradient.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Monomial, Terms
from npreg.engine.lanes import compiled

CONDITIONING = 1e-9  # a column with a smaller unexplained share is taken to be collinear
MOST_COLUMNS = 120  # of a local design; each target's solve costs the cube of their number

# The status of a target's equations.
SOLVED = 0
STABILISED = 1  # nearly singular, so some coefficient was faded toward 0
EMPTY = 2  # no source has any weight there


@dataclass(frozen=True)
class Column:
    """A local regressor: a monomial of offsets, times a covariate (number 0 is the constant).

    `ridge` times the sum of weights is added to its diagonal. Where the share of it that
    earlier columns leave unexplained is under `floor`, its coefficient fades smoothly to 0.
    """

    monomial: Monomial = ()
    covariate: int = 0
    ridge: float = 0.0
    floor: float = CONDITIONING


def polynomial_columns(axes: Sequence[int], degree: int) -> tuple[Column, ...]:
    """Every monomial of these axes up to a total degree."""
    return tuple(
        Column(monomial)
        for power in range(degree + 1)
        for monomial in combinations_with_replacement(axes, power)
    )


class LocalDesign:
    """The kernel sums that a local regression needs, and where each lands in its equations.

    Covariates and the response are columns of one matrix, the constant first and the
    response last. Pairs of covariates in `exclusive` have product 0 and cost nothing.

    Attributes
    ----------
    products
        The pairs of covariates whose products are summed, in the order of `values`.
    terms, equations
        The sums to form, and the place among them of each entry of [M, b]; −1 for a known 0.
    row_terms, row_places
        The same for the regressors z alone, which is all that the smoother's weights need.
    ridges, floors
        Those of each column.
    """

    def __init__(
        self, columns: tuple[Column, ...], exclusive: frozenset[tuple[int, int]] = frozenset()
    ) -> None:
        self.columns = columns
        response = Column(covariate=max(column.covariate for column in columns) + 1)

        def product(left: Column, right: Column) -> tuple[Monomial, tuple[int, int]]:
            low, high = sorted((left.covariate, right.covariate))
            return tuple(sorted(left.monomial + right.monomial)), (low, high)

        entries = [[product(left, right) for right in (*columns, response)] for left in columns]
        needed = {(m, pair) for row in entries for m, pair in row if pair not in exclusive}
        # The most used products come first, so each monomial needs only a few leading ones.
        uses = Counter(pair for _, pair in needed)
        self.products = sorted(uses, key=lambda pair: (-uses[pair], pair))
        place = {pair: index for index, pair in enumerate(self.products)}
        self.terms, self.equations = _lay_out(
            [[(monomial, place.get(pair)) for monomial, pair in row] for row in entries]
        )
        self.row_terms, places = _lay_out([[(c.monomial, c.covariate) for c in columns]])
        self.row_places = places[0]
        self.ridges = np.array([column.ridge for column in columns], dtype=float)
        self.floors = np.array([column.floor for column in columns], dtype=float)

    def values(self, covariates: Floats, weights: Floats) -> Floats:
        """The columns to sum: each needed product of covariates, times the weights."""
        values = np.empty((len(weights), len(self.products)))
        for index, (left, right) in enumerate(self.products):
            values[:, index] = weights * covariates[:, left] * covariates[:, right]
        return values

    def selector(self, monomial: Monomial, covariates: Floats | None = None) -> Floats:
        """The vectors e for which e′β is this monomial's coefficient at each target's covariates.

        They are [target, column], or one row for all if the constant is the only covariate.
        """
        chosen = np.array([[float(column.monomial == monomial) for column in self.columns]])
        if covariates is None or covariates.shape[1] == 1:
            return chosen
        return chosen * covariates[:, [column.covariate for column in self.columns]]

    def solve(self, sums: Floats, selectors: Floats) -> Solution:
        """Solve each target's equations; `selectors` is [target or 1, output, column]."""
        targets = len(sums)
        outputs = selectors.shape[1]
        size = len(self.columns)
        solution = Solution(
            estimates=np.empty((targets, outputs)),
            coefficients=np.empty((targets, size)),
            duals=np.empty((targets, outputs, size)),
            status=np.empty(targets, np.int64),
        )
        selectors = np.ascontiguousarray(selectors)
        _solve(sums, self.equations, self.ridges, self.floors, selectors, *solution)
        return solution

    def adjoint(self, left: Floats, right: Floats, response: float, shares: Floats) -> Floats:
        """∂/∂sums of share·left′(response·b − M·right), for the equations M·β = b.

        With the dual as `left`, β as `right` and `response` 1, that is the derivative of
        share·e′β. With the dual on both sides and `response` 0, it is that of share·e′M⁻¹e.
        """
        out = np.zeros((len(left), self.terms.size))
        _scatter(self.equations, np.ascontiguousarray(left), right, response, shares, out)
        return out


local_design = lru_cache(64)(LocalDesign)


class Solution(NamedTuple):
    """For a selector e: the estimate e′β, the coefficients β = M⁻¹b and the dual M⁻¹e."""

    estimates: Floats  # [target, output]
    coefficients: Floats  # [target, column]
    duals: Floats  # [target, output, column]
    status: Ints  # by target


def _lay_out(entries: list[list[tuple[Monomial, int | None]]]) -> tuple[Terms, Ints]:
    """Terms that hold each (monomial, column), and each one's place; −1 for a known zero."""
    widths: dict[Monomial, int] = {}
    for row in entries:
        for monomial, column in row:
            if column is not None:
                widths[monomial] = max(widths.get(monomial, 0), column + 1)
    terms = Terms(widths)
    places = [[-1 if c is None else terms.start[m] + c for m, c in row] for row in entries]
    return terms, np.array(places)


@compiled
def _solve(
    sums: Floats,
    equations: Ints,
    ridges: Floats,
    floors: Floats,
    selectors: Floats,
    estimates: Floats,
    coefficients: Floats,
    duals: Floats,
    status: Ints,
) -> None:
    """Solve each target's equations by an LDL′ factorisation, into the last four arguments.

    `work` holds the lower triangle of M, then b, then the selectors. With the right sides as
    extra rows, one elimination serves them all.
    """
    size = len(equations)
    outputs = selectors.shape[1]
    work = np.zeros((size + 1 + outputs, size))
    inverse = np.zeros(size)  # of each pivot
    scaled = np.zeros(size)  # the current row of L
    for i in range(len(sums)):
        mass = abs(sums[i, 0])  # the sum of the weights
        chosen = i if len(selectors) > 1 else 0
        status[i] = SOLVED if mass > 0 else EMPTY
        for p in range(size):
            for q in range(p, size + 1):
                work[q, p] = sums[i, equations[p, q]] if equations[p, q] >= 0 else 0.0
            for k in range(outputs):
                work[size + 1 + k, p] = selectors[chosen, k, p]
        # Eliminate column by column.
        for p in range(size):
            least = floors[p] * (abs(work[p, p]) + mass)
            work[p, p] += ridges[p] * mass
            for r in range(p):
                scaled[r] = work[p, r] * inverse[r]
            for q in range(p, len(work)):
                value = work[q, p]
                for r in range(p):
                    value -= work[q, r] * scaled[r]
                work[q, p] = value
            pivot = work[p, p]
            # Below the floor the inverse falls back to 0, so that the fit stays continuous.
            inverse[p] = 1 / pivot if abs(pivot) >= least else pivot / least / least
            if abs(pivot) < least:
                status[i] = STABILISED
        # Substitute back, for each right side.
        for q in range(size, len(work)):
            for p in range(size - 1, -1, -1):
                value = work[q, p]
                for r in range(p + 1, size):
                    value -= work[r, p] * work[q, r]
                work[q, p] = value * inverse[p] if mass > 0 else np.nan
        for p in range(size):
            coefficients[i, p] = work[size, p]
        for k in range(outputs):
            estimate = 0.0
            for p in range(size):
                duals[i, k, p] = work[size + 1 + k, p]
                estimate += selectors[chosen, k, p] * work[size, p]
            estimates[i, k] = estimate


@compiled
def _scatter(
    equations: Ints, left: Floats, right: Floats, response: float, shares: Floats, out: Floats
) -> None:
    """The loop of `LocalDesign.adjoint`, which adds to `out`."""
    size = len(equations)
    for i in range(len(out)):
        if shares[i] == 0:  # the target may have no solution
            continue
        for p in range(size):
            share = shares[i] * left[i, p]
            out[i, equations[p, size]] += share * response
            for q in range(size):
                if equations[p, q] >= 0:
                    out[i, equations[p, q]] -= share * right[i, q]
