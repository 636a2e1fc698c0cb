"""The function space of kernel ridge regression: linear terms and a low-rank kernel factor.

Nothing of size rows × rank is kept. Kernel blocks are cheap, so each pass rebuilds them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import comb, factorial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyvander

from npreg.common import Floats, Ints
from npreg.engine.lanes import compiled

BLOCK_ROWS = 1024
MAX_ORDER = 4
FULL_PRODUCT_LIMIT = 8  # with more covariates, only pairs of them interact
PIVOT_TOLERANCE = 1e-10


def row_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_ROWS) for start in range(0, count, BLOCK_ROWS))


@cache
def _sobolev_polynomials(order: int) -> tuple[Floats, Floats]:
    """Coefficients of B_v/v! for v = 1..order, and of ∓B_2order/(2 order)!, padded with zeros."""
    numbers = [1, -1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42, 0, -1 / 30]
    table = np.zeros((2 * MAX_ORDER + 1, 2 * MAX_ORDER + 1))
    for v in range(2 * order + 1):
        table[v, : v + 1] = [comb(v, k) * numbers[v - k] / factorial(v) for k in range(v + 1)]
    smooth = np.zeros((MAX_ORDER, MAX_ORDER + 1))
    smooth[:order] = table[1 : order + 1, : MAX_ORDER + 1]
    return smooth, (-1) ** (order - 1) * table[2 * order]


@compiled
def _product_kernel(
    points: Floats,
    centres: Floats,
    centre_terms: Floats,
    levels: Ints,
    smooth: Floats,
    rough: Floats,
    pairs_only: bool,
) -> Floats:
    """Π(1 + k_j), or its terms with at most two k's. `centres` has a row per covariate."""
    count = centres.shape[1]
    out = np.ones((len(points), count))
    k, first_order, own = np.empty(count), np.empty(count), np.empty(MAX_ORDER)
    r0, r1, r2, r3, r4, r5, r6, r7, r8 = rough
    for i in range(len(points)):
        total = out[i]
        first_order[:] = 1.0
        for j in range(len(levels)):
            s, t, terms = points[i, j], centres[j], centre_terms[j]
            if levels[j]:
                size, centre = 1 / np.sqrt(2 * levels[j]), 1 / levels[j]
                for c in range(count):
                    k[c] = size * ((s == t[c]) - centre)
            else:
                for v in range(MAX_ORDER):
                    p = smooth[v]
                    own[v] = p[0] + s * (p[1] + s * (p[2] + s * (p[3] + s * p[4])))
                a0, a1, a2, a3 = own[0], own[1], own[2], own[3]
                t0, t1, t2, t3 = terms[0], terms[1], terms[2], terms[3]
                for c in range(count):
                    u = abs(s - t[c])
                    high = r4 + u * (r5 + u * (r6 + u * (r7 + u * r8)))
                    low = r0 + a0 * t0[c] + a1 * t1[c] + a2 * t2[c] + a3 * t3[c]
                    k[c] = low + u * (r1 + u * (r2 + u * (r3 + u * high)))
            if pairs_only:
                for c in range(count):
                    total[c] += first_order[c] * k[c]
                    first_order[c] += k[c]
            else:
                for c in range(count):
                    total[c] += total[c] * k[c]
    return out


class RidgeKernel(NamedTuple):
    name: str = "sobolev"
    order: int = 2
    length_scale: float | None = None


class Gram:
    """Kernel values between any points and fixed centres.

    Points have a column per covariate: a value in [0, 1], or a code where `levels` is not 0.
    """

    def __init__(self, kernel: RidgeKernel, levels: Ints, centres: Floats) -> None:
        gaussian = (levels == 0) & (kernel.name == "gaussian")
        self.gaussian, self.product = np.flatnonzero(gaussian), np.flatnonzero(~gaussian)
        self.length_scale = kernel.length_scale or 0.25 * np.sqrt(len(self.gaussian))
        self.levels, self.centres = levels[self.product], centres
        self.smooth, self.rough = _sobolev_polynomials(kernel.order)
        self.columns = centres.T[self.product].copy()
        self.terms = (polyvander(self.columns, MAX_ORDER) @ self.smooth.T).swapaxes(1, 2).copy()

    def __call__(self, points: Floats) -> Floats:
        own, pairs_only = points[:, self.product].copy(), len(self.levels) > FULL_PRODUCT_LIMIT
        block = _product_kernel(
            own, self.columns, self.terms, self.levels, self.smooth, self.rough, pairs_only
        )
        if len(self.gaussian):
            from scipy.spatial.distance import cdist

            squares = cdist(points[:, self.gaussian], self.centres[:, self.gaussian], "sqeuclidean")
            block *= np.exp(squares / (-2 * self.length_scale**2))
        return block


class UnitScale:
    """Maps a continuous covariate to [0, 1] by its range.

    If the middle half of the values fills under a tenth of the range, the far values would
    squeeze the rest into a point; with `spread_out`, the map then goes through 21 quantiles.
    """

    def __init__(self, x: Floats, spread_out: bool) -> None:
        quantiles = np.quantile(x, np.linspace(0, 1, 21))
        low, q1, self.median, q3, high = quantiles[::5]
        self.range = high - low
        distinct = quantiles[np.r_[True, np.diff(quantiles) > 1e-12 * self.range]]
        squeezed = spread_out and q3 - q1 < 0.099 * self.range
        self.knots = distinct if squeezed else np.array([low, high])
        self.heights = np.linspace(0, 1, len(self.knots))
        if self(x).mean() > 0.5 + 1e-9:  # so that x and −x choose the same centres
            self.heights = self.heights[::-1]

    def __call__(self, x: Floats) -> Floats:
        return np.interp(x, self.knots, self.heights)


class Encoder:
    """Turns covariates into points: kernel coordinates, a one, then the linear terms."""

    def __init__(self, x: Floats, levels: Ints, spread_out: bool) -> None:
        varies = np.ptp(x, axis=0) > 0
        continuous = np.flatnonzero(varies & (levels == 0))
        self.scales = {j: UnitScale(x[:, j], spread_out) for j in continuous}
        # Levels are renumbered by what their rows hold, so that labels cannot affect the centres.
        # Empty ones come last and are not counted.
        position = sum((scale(x[:, j]) for j, scale in self.scales.items()), np.zeros(len(x)))
        self.codes, counts = {}, [0] * len(continuous)
        for j in np.flatnonzero(varies & (levels > 0)):
            sums, sizes = (np.bincount(x[:, j].astype(int), v, levels[j]) for v in (position, None))
            self.codes[j] = np.argsort(np.lexsort((np.round(sums, 6), -sizes)))
            counts.append(int(np.count_nonzero(sizes)))
        self.levels = np.array(counts, np.int64)

    def __call__(self, x: Floats) -> Floats:
        unit = [scale(x[:, j]) for j, scale in self.scales.items()]
        codes = [renumbered[x[:, j].astype(int)] for j, renumbered in self.codes.items()]
        linear = [(x[:, j] - scale.median) / scale.range for j, scale in self.scales.items()]
        return np.column_stack([*unit, *codes, np.ones(len(x)), *linear])


def _candidates(points: Floats, levels: Ints, count: int) -> Floats:
    """Distinct points, evenly thinned in sorted order, with every extreme and every level."""
    points = points[np.lexsort(points.T[::-1])]
    points = points[np.r_[True, (points[1:] != points[:-1]).any(axis=1)]]
    # Golden-ratio steps, unlike equal ones, cannot fall in step with a regular design.
    chosen = [(np.arange(count) * 0.6180339887498949 % 1 * len(points)).astype(int)]
    for column, is_factor in zip(points.T, levels, strict=False):
        extremes = np.array([column.argmin(), column.argmax()])
        chosen.append(np.unique(column, return_index=True)[1] if is_factor else extremes)
    return points if len(points) <= count else points[np.unique(np.concatenate(chosen))]


def _pivot(kernel: RidgeKernel, levels: Ints, points: Floats, rank: int) -> tuple[Floats, Floats]:
    """Greedy pivoted Cholesky: the centres, and the triangular factor of their Gram matrix."""
    pieces = np.array_split(points, len(points) // 128 + 1)
    residual = np.concatenate([np.diag(Gram(kernel, levels, piece)(piece)) for piece in pieces])
    gram, pivots = Gram(kernel, levels, points), []
    factor = np.empty((min(rank, len(points)), len(points)))
    for step in range(len(factor)):
        if residual.max() < PIVOT_TOLERANCE:
            break
        pivot = np.argmax(residual > residual.max() - 1e-13)  # rounding must not break ties
        column = gram(points[pivot, None])[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / np.sqrt(residual[pivot])
        residual -= factor[step] ** 2
        pivots.append(pivot)
    return points[pivots], factor[: len(pivots), pivots].T


class Moments(NamedTuple):
    """Weighted cross-products of the basis X and an outcome y, over `count` rows."""

    xx: Floats
    xy: Floats
    yy: float
    rows: int


@dataclass(frozen=True, eq=False)
class Basis:
    """Columns [T, F]: T holds the constant, linear terms and dummies, and F Fᵀ ≈ K."""

    encode: Encoder
    gram: Gram
    whitener: Floats  # F = K(points, centres) @ whitener

    @property
    def rank(self) -> int:
        return len(self.whitener)

    @property
    def linear_count(self) -> int:
        return 1 + int(np.maximum(self.encode.levels, 1).sum())

    def linear(self, points: Floats) -> Floats:
        levels = self.encode.levels
        dummies = [points[:, [j]] == np.arange(count) for j, count in enumerate(levels) if count]
        return np.hstack([points[:, len(levels) :], *dummies])

    def columns(self, points: Floats) -> Floats:
        return np.hstack([self.linear(points), self.gram(points) @ self.whitener])

    def moments(self, points: Floats, weights: Floats, y: Floats) -> Moments:
        size = self.linear_count + self.rank
        xx, xy, root = np.zeros((size, size)), np.zeros(size), np.sqrt(weights)
        for rows in row_blocks(len(points)):
            block = self.columns(points[rows])
            block *= root[rows, None]
            xx += block.T @ block
            xy += (root[rows] * y[rows]) @ block
        return Moments(xx, xy, float(weights @ y**2), len(points))

    def evaluate(self, points: Floats, coef: Floats) -> Floats:
        """[T, F] @ coef at the points; `coef` is a vector or a matrix."""
        on_linear, on_centres = coef[: -self.rank], self.whitener @ coef[-self.rank :]
        out = np.empty((len(points), *coef.shape[1:]))
        for rows in row_blocks(len(points)):
            out[rows] = self.linear(points[rows]) @ on_linear + self.gram(points[rows]) @ on_centres
        return out


def build_basis(
    x: Floats, levels: Ints, kernel: RidgeKernel, rank: int | None, spread_out: bool
) -> tuple[Basis, Floats]:
    """The basis for covariates x, and x as points. `levels` is 0 for a continuous column."""
    from scipy.linalg.lapack import dtrtri

    encode = Encoder(x, levels, spread_out)
    points, levels = encode(x), encode.levels
    rank = rank or (50 if len(levels) == 1 else 200) + 2 * int(levels.sum())
    candidates = _candidates(points, levels, min(max(10 * rank, 2000), 5000))
    centres, triangle = _pivot(kernel, levels, candidates, rank)
    whitener = dtrtri(np.tril(triangle), lower=True)[0].T
    return Basis(encode, Gram(kernel, levels, centres), whitener), points
