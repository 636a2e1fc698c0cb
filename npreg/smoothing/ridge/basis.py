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
MAX_ORDER = 4  # of the Sobolev kernel; `_product_kernel` writes out its polynomials up to this
FULL_PRODUCT_LIMIT = 8  # with more covariates, only pairs of them interact
_BERNOULLI_NUMBERS = (1, -1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42, 0, -1 / 30)
# The Gaussian kernel's default length scale, as a share of the diagonal of the covariates' cube.
_LENGTH_SCALE_SHARE = 0.25

_MAP_QUANTILES = 21  # every 5%, so that the quartiles are among them
# A covariate is squeezed if its middle half fills less of its range than this. It is just under
# a tenth, so that round data do not fall on the boundary.
_SQUEEZED_SHARE = 0.099

# The default rank, and the points among which its centres are chosen. These are judgements:
# more would approximate the kernel better, at a cost that grows with the square of the rank.
_RANK_FOR_ONE_COVARIATE = 50
_RANK_FOR_SEVERAL = 200
_RANK_PER_LEVEL = 2
_CANDIDATES_PER_CENTRE = 10
_LEAST_CANDIDATES = 2000
_MOST_CANDIDATES = 5000
_GOLDEN_STEP = 0.6180339887498949  # (√5 − 1)/2
PIVOT_TOLERANCE = 1e-10  # a point with less of K(x, x) unexplained adds nothing as a centre
_DIAGONAL_BLOCK_ROWS = 128  # K(x, x) is read off small blocks, whose other entries are wasted

# Differences this small are rounding, which must not decide a tie.
_TIED_QUANTILES = 1e-12  # of the range
_TIED_MEAN = 1e-9
_TIED_PIVOTS = 1e-13
_POSITION_DECIMALS = 6


def row_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_ROWS) for start in range(0, count, BLOCK_ROWS))


@cache
def _sobolev_polynomials(order: int) -> tuple[Floats, Floats]:
    """The coefficients, padded with zeros, of the polynomials in the Sobolev kernel of order ℓ.

    With p_v = B_v/v! for the Bernoulli polynomials B, the kernel on [0, 1] is

        k(s, t) = Σ_{v=1..ℓ} p_v(s)·p_v(t) + (−1)^(ℓ−1)·p_2ℓ(|s − t|).

    Returns the smooth part's p_1 to p_ℓ, one in each row, and the rough last term.
    """
    table = np.zeros((2 * MAX_ORDER + 1, 2 * MAX_ORDER + 1))
    for v in range(2 * order + 1):
        for power in range(v + 1):
            table[v, power] = comb(v, power) * _BERNOULLI_NUMBERS[v - power] / factorial(v)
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
    """Π(1 + k_j) over the covariates, or its terms with at most two k's, as [point, centre].

    For a factor with L levels, k_j is (1{s = t} − 1/L)/√(2L). Otherwise it is the Sobolev kernel
    with the polynomials `smooth` and `rough`. `centres` is [covariate, centre], and `centre_terms`
    holds the smooth polynomials there. They are written out so that the inner loops vectorise.
    """
    count = centres.shape[1]
    out = np.ones((len(points), count))
    k = np.empty(count)
    first_order = np.empty(count)  # 1 + the sum of the earlier covariates' k
    point_terms = np.empty(MAX_ORDER)
    r0, r1, r2, r3, r4, r5, r6, r7, r8 = rough
    for i in range(len(points)):
        total = out[i]
        first_order[:] = 1.0
        for j in range(len(levels)):
            s, t, terms = points[i, j], centres[j], centre_terms[j]
            if levels[j]:
                scale, mean = 1 / np.sqrt(2 * levels[j]), 1 / levels[j]
                for c in range(count):
                    k[c] = scale * ((s == t[c]) - mean)
            else:
                for v in range(MAX_ORDER):
                    p = smooth[v]
                    point_terms[v] = p[0] + s * (p[1] + s * (p[2] + s * (p[3] + s * p[4])))
                a0, a1, a2, a3 = point_terms[0], point_terms[1], point_terms[2], point_terms[3]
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
    """The kernel of continuous covariates: "sobolev" of an order, or "gaussian" of a scale."""

    name: str = "sobolev"
    order: int = 2
    length_scale: float | None = None


class Gram:
    """Kernel values between any points and fixed centres.

    Points have a column per covariate: a value in [0, 1], or a code where `levels` is not 0.
    """

    def __init__(self, kernel: RidgeKernel, levels: Ints, centres: Floats) -> None:
        gaussian = (levels == 0) & (kernel.name == "gaussian")
        # The columns that the Gaussian kernel takes, and those left for `_product_kernel`.
        self.gaussian = np.flatnonzero(gaussian)
        self.product = np.flatnonzero(~gaussian)
        self.length_scale = kernel.length_scale or _LENGTH_SCALE_SHARE * np.sqrt(len(self.gaussian))
        self.levels = levels[self.product]
        self.centres = centres
        self.smooth, self.rough = _sobolev_polynomials(kernel.order)
        # Copies, so that the compiled loop runs along memory.
        self.centre_columns = centres.T[self.product].copy()
        terms = polyvander(self.centre_columns, MAX_ORDER) @ self.smooth.T
        self.centre_terms = terms.swapaxes(1, 2).copy()  # [covariate, polynomial, centre]

    def __call__(self, points: Floats) -> Floats:
        """K[point, centre]."""
        pairs_only = len(self.levels) > FULL_PRODUCT_LIMIT
        block = _product_kernel(
            points[:, self.product].copy(),
            self.centre_columns,
            self.centre_terms,
            self.levels,
            self.smooth,
            self.rough,
            pairs_only,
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
        quantiles = np.quantile(x, np.linspace(0, 1, _MAP_QUANTILES))
        low, lower_quartile, self.median, upper_quartile, high = quantiles[:: _MAP_QUANTILES // 4]
        self.range = high - low
        if spread_out and upper_quartile - lower_quartile < _SQUEEZED_SHARE * self.range:
            rises = np.diff(quantiles) > _TIED_QUANTILES * self.range
            self.knots = quantiles[np.append(True, rises)]
        else:
            self.knots = np.array([low, high])
        self.heights = np.linspace(0, 1, len(self.knots))
        if self(x).mean() > 0.5 + _TIED_MEAN:  # so that x and −x choose the same centres
            self.heights = self.heights[::-1]

    def __call__(self, x: Floats) -> Floats:
        return np.interp(x, self.knots, self.heights)


class Encoder:
    """Turns covariates into points: kernel coordinates, a one, then the linear terms.

    The kernel coordinates are the continuous covariates on [0, 1], and then the factors' codes.
    `levels` has a count for each, or 0 if it is continuous. Constant covariates are dropped.
    """

    def __init__(self, x: Floats, levels: Ints, spread_out: bool) -> None:
        varies = np.ptp(x, axis=0) > 0
        continuous = np.flatnonzero(varies & (levels == 0))
        self.scales = {j: UnitScale(x[:, j], spread_out) for j in continuous}
        # So that labels cannot affect the centres, levels are renumbered from the largest down,
        # with ties broken by their rows' continuous covariates. Empty ones are not counted.
        position = sum((scale(x[:, j]) for j, scale in self.scales.items()), np.zeros(len(x)))
        self.codes = {}
        counts = [0] * len(continuous)
        for j in np.flatnonzero(varies & (levels > 0)):
            labels = x[:, j].astype(int)
            sizes = np.bincount(labels, minlength=levels[j])
            positions = np.bincount(labels, position, minlength=levels[j])
            order = np.lexsort((np.round(positions, _POSITION_DECIMALS), -sizes))
            self.codes[j] = np.argsort(order)
            counts.append(int(np.count_nonzero(sizes)))
        self.levels = np.array(counts, np.int64)

    def __call__(self, x: Floats) -> Floats:
        unit = [scale(x[:, j]) for j, scale in self.scales.items()]
        codes = [renumbered[x[:, j].astype(int)] for j, renumbered in self.codes.items()]
        linear = [(x[:, j] - scale.median) / scale.range for j, scale in self.scales.items()]
        return np.column_stack([*unit, *codes, np.ones(len(x)), *linear])


def _candidates(points: Floats, levels: Ints, count: int) -> Floats:
    """About `count` distinct points from which to choose centres.

    They are spread evenly through the sorted points, and include every level of a factor and
    both extremes of a continuous covariate.
    """
    points = points[np.lexsort(points.T[::-1])]
    differs = (points[1:] != points[:-1]).any(axis=1)
    points = points[np.append(True, differs)]
    if len(points) <= count:
        return points
    # Golden-ratio steps, unlike equal ones, cannot fall in step with a regular design.
    fractions = np.arange(count) * _GOLDEN_STEP % 1
    chosen = [(fractions * len(points)).astype(int)]
    for j, level_count in enumerate(levels):
        column = points[:, j]
        if level_count:
            _, first_of_each_level = np.unique(column, return_index=True)
            chosen.append(first_of_each_level)
        else:
            chosen.append(np.array([column.argmin(), column.argmax()]))
    return points[np.unique(np.concatenate(chosen))]


def _pivot(kernel: RidgeKernel, levels: Ints, points: Floats, rank: int) -> tuple[Floats, Floats]:
    """Greedy pivoted Cholesky: the centres, and the triangular factor of their Gram matrix.

    Each new centre is the point whose K(x, x) the earlier centres leave most unexplained.
    """
    pieces = np.array_split(points, len(points) // _DIAGONAL_BLOCK_ROWS + 1)
    residual = np.concatenate([np.diag(Gram(kernel, levels, piece)(piece)) for piece in pieces])
    gram = Gram(kernel, levels, points)
    pivots = []
    factor = np.empty((min(rank, len(points)), len(points)))
    for step in range(len(factor)):
        if residual.max() < PIVOT_TOLERANCE:
            break
        pivot = np.argmax(residual > residual.max() - _TIED_PIVOTS)  # the first of the largest
        column = gram(points[pivot, None])[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / np.sqrt(residual[pivot])
        residual -= factor[step] ** 2
        pivots.append(pivot)
    return points[pivots], factor[: len(pivots), pivots].T


class Moments(NamedTuple):
    """Weighted cross-products of the basis X and an outcome y, and the number of rows in them."""

    xx: Floats
    xy: Floats
    yy: float
    rows: int

    @property
    def totals(self) -> Floats:
        """The weighted sum of each column of X: its cross-product with the constant."""
        return self.xx[0]

    @property
    def total_weight(self) -> float:
        return self.xx[0, 0]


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
        """The columns of T: the constant, one for each continuous covariate and for each level."""
        return 1 + int(np.maximum(self.encode.levels, 1).sum())

    def linear(self, points: Floats) -> Floats:
        """T at the points."""
        levels = self.encode.levels
        dummies = [points[:, [j]] == np.arange(count) for j, count in enumerate(levels) if count]
        return np.hstack([points[:, len(levels) :], *dummies])

    def columns(self, points: Floats) -> Floats:
        """[T, F] at the points."""
        return np.hstack([self.linear(points), self.gram(points) @ self.whitener])

    def moments(self, points: Floats, weights: Floats, y: Floats) -> Moments:
        """The cross-products of [T, F] and y, added up a block of rows at a time."""
        size = self.linear_count + self.rank
        xx, xy = np.zeros((size, size)), np.zeros(size)
        root = np.sqrt(weights)
        for rows in row_blocks(len(points)):
            block = self.columns(points[rows])
            block *= root[rows, None]
            xx += block.T @ block
            xy += (root[rows] * y[rows]) @ block
        return Moments(xx, xy, float(weights @ y**2), len(points))

    def split(self, coef: Floats) -> tuple[Floats, Floats]:
        """Coefficients on [T, F] as those on T, and those on K(points, centres)."""
        return coef[: -self.rank], self.whitener @ coef[-self.rank :]

    def evaluate(self, points: Floats, coef: Floats) -> Floats:
        """[T, F] @ coef at the points; `coef` is a vector or a matrix."""
        on_linear, on_centres = self.split(coef)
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
    points = encode(x)
    levels = encode.levels
    if rank is None:
        rank = _RANK_FOR_ONE_COVARIATE if len(levels) == 1 else _RANK_FOR_SEVERAL
        rank += _RANK_PER_LEVEL * int(levels.sum())
    count = min(max(_CANDIDATES_PER_CENTRE * rank, _LEAST_CANDIDATES), _MOST_CANDIDATES)
    centres, triangle = _pivot(kernel, levels, _candidates(points, levels, count), rank)
    inverse, _ = dtrtri(np.tril(triangle), lower=True)
    return Basis(encode, Gram(kernel, levels, centres), whitener=inverse.T), points
