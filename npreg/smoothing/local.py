"""Locally weighted least squares from kernel sums: the design, the solve and its adjoint."""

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

CONDITIONING = 1e-9
MOST_COLUMNS = 120
SOLVED, STABILISED, EMPTY = range(3)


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
    every = (combinations_with_replacement(axes, power) for power in range(degree + 1))
    return tuple(Column(monomial) for monomials in every for monomial in monomials)


class LocalDesign:
    """The kernel sums that a local regression needs, and where each lands in its equations.

    Covariates and the response are columns of one matrix, the constant first and the
    response last. Pairs of covariates in `exclusive` have product 0 and cost nothing.
    """

    def __init__(
        self, columns: tuple[Column, ...], exclusive: frozenset[tuple[int, int]] = frozenset()
    ) -> None:
        self.columns = columns
        response = Column(covariate=max(column.covariate for column in columns) + 1)

        def product(left: Column, right: Column) -> tuple[Monomial, tuple[int, int]]:
            low, high = sorted((left.covariate, right.covariate))
            return tuple(sorted(left.monomial + right.monomial)), (low, high)

        grid = [[product(left, right) for right in (*columns, response)] for left in columns]
        needed = {entry for row in grid for entry in row if entry[1] not in exclusive}
        # The most used products come first, so each monomial needs only a few leading ones.
        uses = Counter(pair for _, pair in needed)
        self.products = sorted(uses, key=lambda pair: (-uses[pair], pair))
        place = {pair: index for index, pair in enumerate(self.products)}
        self.terms, self.equations = _lay_out([[(m, place.get(p)) for m, p in row] for row in grid])
        self.row_terms, places = _lay_out([[(c.monomial, c.covariate) for c in columns]])
        self.row_places = places[0]
        self.penalties = np.array([(column.ridge, column.floor) for column in columns])

    def values(self, covariates: Floats, weights: Floats) -> Floats:
        """The columns to sum: each needed product of covariates, times the weights."""
        values = np.empty((len(weights), len(self.products)))
        for index, (left, right) in enumerate(self.products):
            values[:, index] = weights * covariates[:, left] * covariates[:, right]
        return values

    def selector(self, monomial: Monomial, covariates: Floats | None = None) -> Floats:
        """What reads one monomial's coefficient off a solution, at each target's covariates."""
        chosen = np.array([[float(column.monomial == monomial) for column in self.columns]])
        if covariates is None or covariates.shape[1] == 1:
            return chosen
        return chosen * covariates[:, [column.covariate for column in self.columns]]

    def solve(self, sums: Floats, selectors: Floats) -> Solution:
        """Solve each target's equations; `selectors` is [target or 1, output, column]."""
        shape = len(sums), selectors.shape[1], len(self.columns)
        solution = Solution(
            np.empty(shape[:2]),
            np.empty(shape[::2]),
            np.empty(shape),
            np.empty(len(sums), np.int64),
        )
        _solve(sums, self.equations, self.penalties, np.ascontiguousarray(selectors), *solution)
        return solution

    def adjoint(self, left: Floats, right: Floats, response: float, shares: Floats) -> Floats:
        """∂/∂sums of share·left′(response·b − M·right), for the equations M·β = b."""
        out = np.zeros((len(left), self.terms.size))
        _scatter(self.equations, np.ascontiguousarray(left), right, response, shares, out)
        return out


local_design = lru_cache(64)(LocalDesign)


class Solution(NamedTuple):
    """For a selector e: the estimate e′β, the coefficients β = M⁻¹b and the dual M⁻¹e."""

    estimates: Floats
    coefficients: Floats
    duals: Floats
    status: Ints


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
    penalties: Floats,
    selectors: Floats,
    estimates: Floats,
    coefficients: Floats,
    duals: Floats,
    status: Ints,
) -> None:
    """LDL′ at each target. The right sides are extra rows, so one elimination serves them all."""
    size, outputs = len(equations), selectors.shape[1]
    work, inverse = np.zeros((size + 1 + outputs, size)), np.zeros(size)
    scaled = np.zeros(size)
    for i in range(len(sums)):
        mass, chosen = abs(sums[i, 0]), i if len(selectors) > 1 else 0
        status[i] = SOLVED if mass > 0 else EMPTY
        for p in range(size):
            for q in range(p, size + 1):
                work[q, p] = sums[i, equations[p, q]] if equations[p, q] >= 0 else 0.0
            for k in range(outputs):
                work[size + 1 + k, p] = selectors[chosen, k, p]
        for p in range(size):
            least = penalties[p, 1] * (abs(work[p, p]) + mass)
            work[p, p] += penalties[p, 0] * mass
            for r in range(p):
                scaled[r] = work[p, r] * inverse[r]
            for q in range(p, len(work)):
                value = work[q, p]
                for r in range(p):
                    value -= work[q, r] * scaled[r]
                work[q, p] = value
            pivot = work[p, p]
            inverse[p] = 1 / pivot if abs(pivot) >= least else pivot / least / least
            if abs(pivot) < least:
                status[i] = STABILISED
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
