"""Least squares on B-splines, weighted by a kernel over the cells that factors define.

Each cell's cross-products are formed once; the engine then smooths them across cells.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Kernel, LevelWeights, own_weight, plain_terms
from npreg.engine.lanes import compiled
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import SAME_GROUP, Pairs, Sums, pair_weights
from npreg.sampling.sample import Sample
from npreg.smoothing.smoother import MEAN, same_cluster

_POOLING = 1e-10  # of all rows' equations, so that a cell too small for the basis has a solution
_ONE_CELL = LevelWeights(np.ones((1, 1)), np.zeros((1, 1)))


class Rows(NamedTuple):
    """A sparse model matrix, with the same number of entries in each row."""

    columns: Ints
    values: Floats

    def dense(self, size: int) -> Floats:
        places = self.columns + size * np.arange(len(self.columns))[:, None]
        flat = np.bincount(places.ravel(), self.values.ravel(), size * len(places))
        return flat.astype(float, copy=False).reshape(-1, size)

    def times(self, cells: Ints, matrices: Floats) -> Floats:
        """Each row times its cell's matrix."""
        from scipy.sparse import csr_array

        (count, size, _), (rows, width) = matrices.shape, self.columns.shape
        entries = self.values.ravel(), (self.columns + size * cells[:, None]).ravel()
        sparse = csr_array((*entries, width * np.arange(rows + 1)), shape=(rows, count * size))
        return sparse @ matrices.reshape(count * size, -1)

    def products(self, cells: Ints, count: int, size: int, shares: Floats) -> Floats:
        """Σ share·b·b′ in each cell."""
        out = np.zeros((count, size, size))
        _add_products(self.columns, self.values, cells, shares, out)
        return out

    def forms(self, cells: Ints, matrices: Floats) -> Floats:
        """b′·M·b for each row, with its cell's M."""
        out = np.zeros(len(cells))
        _add_forms(self.columns, self.values, cells, np.ascontiguousarray(matrices), out)
        return out


@compiled
def _add_products(columns: Ints, values: Floats, cells: Ints, shares: Floats, out: Floats) -> None:
    for i in range(len(cells)):
        for p in range(columns.shape[1]):
            line, share = out[cells[i], columns[i, p]], shares[i] * values[i, p]
            for q in range(columns.shape[1]):
                line[columns[i, q]] += share * values[i, q]


@compiled
def _add_forms(columns: Ints, values: Floats, cells: Ints, matrices: Floats, out: Floats) -> None:
    for i in range(len(cells)):
        for p in range(columns.shape[1]):
            line, total = matrices[cells[i], columns[i, p]], 0.0
            for q in range(columns.shape[1]):
                total += line[columns[i, q]] * values[i, q]
            out[i] += total * values[i, p]


@dataclass(frozen=True)
class Spline:
    """The B-splines of one variable. `breaks` include its two ends; degree 0 is the constant."""

    axis: int
    degree: int
    breaks: tuple[float, ...]

    @property
    def size(self) -> int:
        return self.degree + len(self.breaks) - 1

    def rows(self, x: Floats, slope: bool = False) -> Rows:
        from scipy.interpolate import BSpline

        degree, breaks = self.degree, self.breaks
        knots = np.array(breaks[:1] * degree + breaks + breaks[-1:] * degree)
        matrix = BSpline.design_matrix(x, knots, degree, extrapolate=True)
        columns = matrix.indices.reshape(len(x), -1).astype(np.int64)
        if not slope:
            return Rows(columns, matrix.data.reshape(len(x), -1))
        slopes = BSpline(knots, np.eye(self.size), degree)(x, nu=1)
        return Rows(columns, np.take_along_axis(slopes, columns, axis=1))


@dataclass(frozen=True)
class Basis:
    """The sum or the tensor product of splines, plus dummies for each (axis, levels)."""

    splines: tuple[Spline, ...]
    tensor: bool
    dummies: tuple[tuple[int, int], ...] = ()

    @property
    def size(self) -> int:
        sizes = [spline.size for spline in self.splines]
        smooth = math.prod(sizes) if self.tensor else 1 + sum(sizes) - len(sizes)
        return smooth + sum(levels - 1 for _, levels in self.dummies)

    def rows(self, x: Floats, output: int = MEAN) -> Rows:
        """The basis at each row, or its slope along an axis."""
        parts = [spline.rows(x[:, spline.axis], spline.axis == output) for spline in self.splines]
        return self.assemble(x, parts, output)

    def assemble(self, x: Floats, parts: Sequence[Rows], output: int = MEAN) -> Rows:
        """The basis from the rows of each spline."""
        count, size = len(x), 1
        columns, values = np.zeros((count, 1), np.int64), np.ones((count, 1))
        added = [(s.axis, s.size, part) for s, part in zip(self.splines, parts, strict=True)]
        if self.tensor:
            for _, width, part in added:
                columns = (width * columns[:, :, None] + part.columns[:, None]).reshape(count, -1)
                values = (values[:, :, None] * part.values[:, None]).reshape(count, -1)
                size *= width
            added = []
        moves = output == MEAN or (self.tensor and any(s.axis == output for s in self.splines))
        pieces = [(columns, values * moves)]
        for axis, levels in self.dummies:
            added.append((axis, levels, Rows(x[:, [axis]].astype(np.int64), np.ones((count, 1)))))
        for axis, width, part in added:  # each sums to 1, so it loses its first function
            kept = (part.columns > 0) & (output in (MEAN, axis))
            pieces.append((part.columns + (size - 1), np.where(kept, part.values, 0.0)))
            size += width - 1
        return Rows(*(np.hstack(arrays) for arrays in zip(*pieces, strict=True)))


def factor_points(rows: Floats, factors: Sequence[int]) -> Points:
    """The kernel's variables; with none, all rows are in one cell."""
    codes = rows[:, list(factors)] if factors else np.zeros((len(rows), 1))
    return Points(codes, [False] * codes.shape[1])


def distinct_cells(points: Points) -> tuple[Points, Ints]:
    """The distinct rows, and each row's place among them."""
    return points.take(np.unique(points.labels, return_index=True)[1]), points.labels


class CellEquations:
    """Each cell's normal equations M·β = b, and their kernel sums at other cells."""

    def __init__(self, sample: Sample, rows: Rows, size: int, cells: Ints, count: int) -> None:
        weights, self.size = sample.weights, size
        self.centre = float(weights @ sample.y[:, 0]) / len(sample)
        self.response = sample.y[:, 0] - self.centre
        matrices = rows.products(cells, count, size, weights)
        places = (rows.columns + size * cells[:, None]).ravel()
        weighted = rows.values * (weights * self.response)[:, None]
        right = np.bincount(places, weighted.ravel(), count * size).reshape(count, size)
        mass = np.bincount(cells, weights, count)
        self.values = np.column_stack([mass, right, matrices.reshape(count, -1)])
        self.pooled = self.values.sum(axis=0) / len(sample)

    @property
    def identified(self) -> bool:
        """Whether the rows of all cells together determine every coefficient."""
        matrix = self.pooled[1 + self.size :].reshape(self.size, self.size)
        scale = np.sqrt(matrix.diagonal())
        if scale.min() < 1e-7:
            return False
        return bool(np.linalg.eigvalsh(matrix / np.outer(scale, scale))[0] > 1e-8)

    def solve(self, pairs: Pairs, kernel: Kernel) -> tuple[Sums, Floats, Floats]:
        """The sums, and each target's M⁻¹ and β. They are NaN if it has no weight."""
        sums, size = Sums(pairs, kernel or [_ONE_CELL], self.values), self.size
        mass = np.where(sums.values[:, :1] > 0, sums.values[:, :1], np.nan)
        equations = np.nan_to_num(sums.values / mass) + _POOLING * self.pooled
        matrices = equations[:, 1 + size :].reshape(-1, size, size)
        # A resample may be collinear, or hold no row under a function: its coefficient is then 0.
        matrices[:, range(size), range(size)] *= 1 + 1e-14
        unused = np.flatnonzero(self.pooled[1 + size :: size + 1] == 0)
        matrices[:, unused, unused] = 1.0
        inverses = np.linalg.inv(matrices) / mass[:, :, None]
        right = equations[:, 1 : 1 + size] * mass
        return sums, inverses, np.einsum("cpq,cq->cp", inverses, right)


class SplineSmoother:
    """Least squares on `basis` in each cell of `factors`, with rows weighted by `kernel`."""

    def __init__(
        self, sample: Sample, basis: Basis, factors: Sequence[int], kernel: Kernel
    ) -> None:
        self.sample, self.basis, self.factors, self.kernel = sample, basis, factors, kernel
        self.points = factor_points(sample.x.rows, factors)
        self.cells, self.labels = distinct_cells(self.points)
        self.block_rows = 2**24 // (basis.size + 32)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SplineSmoother, (self.sample, self.basis, self.factors, self.kernel)

    def refit(self, sample: Sample) -> SplineSmoother:
        return SplineSmoother(sample, self.basis, self.factors, self.kernel)

    @cached_property
    def rows(self) -> Rows:
        return self.basis.rows(self.sample.x.rows)

    @cached_property
    def equations(self) -> CellEquations:
        return CellEquations(self.sample, self.rows, self.basis.size, self.labels, len(self.cells))

    def at(self, rows: Floats, outputs: Sequence[int]) -> SplineEstimates:
        return SplineEstimates(self, rows, outputs)


class SplineEstimates:
    """l_ij = w_j·L_ij·e_i′M⁻¹b_j, where e_i is the basis or its slope at target i."""

    def __init__(self, smoother: SplineSmoother, rows: Floats, outputs: Sequence[int]) -> None:
        self.smoother, self.size = smoother, smoother.basis.size
        self.points = factor_points(rows, smoother.factors)
        cells, self.labels = distinct_cells(self.points)
        equations = smoother.equations
        self.sums, self.inverses, beta = equations.solve(
            Pairs(smoother.cells, cells), smoother.kernel
        )
        self.selectors = [smoother.basis.rows(rows, output) for output in outputs]
        self.values = np.hstack(
            [each.times(self.labels, beta[..., None]) for each in self.selectors]
        )
        self.values += equations.centre * (np.array(outputs) == MEAN)
        self.status = np.zeros(len(rows), np.int64)

    def weights(self, output: int, sources: Ints) -> Floats:
        smoother, size = self.smoother, self.size
        duals = np.nan_to_num(self.selectors[output].times(self.labels, self.inverses))
        basis = Rows(smoother.rows.columns[sources], smoother.rows.values[sources]).dense(size)
        basis *= smoother.sample.weights[sources, None]
        pairs, scale = Pairs(smoother.points.take(sources), self.points), self.sums.log_scale
        return pair_weights(
            pairs, self.sums.kernel, duals, basis, plain_terms(size), scale[self.labels]
        )

    def average(self, shares: Floats) -> Floats:
        smoother, count = self.smoother, len(self.inverses)
        totals = [
            add_by_label(self.labels, dense * share[:, None], count)
            for dense in (selector.dense(self.size) for selector in self.selectors)
            for share in shares.T
        ]
        duals = (np.nan_to_num(self.inverses) @ np.stack(totals, axis=2)).reshape(count, -1)
        by_cell = self.sums.transposed(duals, plain_terms(duals.shape[1]))
        weights = smoother.rows.times(smoother.labels, by_cell.reshape(-1, self.size, len(totals)))
        weights *= smoother.sample.weights[:, None]
        return weights.reshape(len(weights), len(self.selectors), -1)

    def squares(self, noise: Floats) -> Floats:
        smoother, count, size = self.smoother, len(self.smoother.cells), self.size
        weights = smoother.sample.weights
        meat = smoother.rows.products(smoother.labels, count, size, weights**2 * noise)
        values = np.column_stack([smoother.equations.values[:, 0], meat.reshape(count, -1)])
        squared = Sums(self.sums.pairs, [axis.squared() for axis in self.sums.kernel], values)
        scale = np.exp(squared.log_scale - 2 * self.sums.log_scale)[:, None]
        middle = (squared.values[:, 1:] * scale).reshape(-1, size, size)
        sandwiches = self.inverses @ middle @ self.inverses
        forms = [selector.forms(self.labels, sandwiches) for selector in self.selectors]
        return np.maximum(np.column_stack(forms), 0.0)

    def gain(self) -> Floats:
        sums = self.sums
        own = own_weight(sums.kernel, sums.pairs.targets.rows) * np.exp(-sums.log_scale)
        return own[self.labels] * self.selectors[0].forms(self.labels, self.inverses)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        smoother, weights = self.smoother, self.smoother.sample.weights[rows]
        basis = self.selectors[0].dense(self.size) * (weights * column)[:, None]
        pairs = same_cluster(smoother.sample, rows, self.points)
        own = Sums(pairs, [*self.sums.kernel, SAME_GROUP], np.column_stack([weights, basis]))
        duals = np.nan_to_num(self.selectors[0].times(self.labels, self.inverses))
        scale = np.exp(own.log_scale - self.sums.log_scale[self.labels])
        return np.vecdot(duals, own.values[:, 1:]) * scale
