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
_DIAGONAL_RIDGE = 1e-14  # relative; just enough to invert the matrix of a collinear resample
# Below these a coefficient would rest on rounding error, and the basis counts as unidentified.
_LEAST_COLUMN_SIZE = 1e-7  # the root mean square of a basis function over the rows
_LEAST_EIGENVALUE = 1e-8  # of the cross-products, scaled to a diagonal of 1
_BLOCK_NUMBERS = 2**24  # held at once for a block of targets
_OVERHEAD_NUMBERS = 32  # held for each target, beside its row of the basis
_ONE_CELL = LevelWeights(np.ones((1, 1)), np.zeros((1, 1)))  # the kernel if there is no factor


class Rows(NamedTuple):
    """A sparse model matrix: the `values` of each row b, and the `columns` in which they lie.

    Every row has the same number of entries. In the methods, `size` is the number of columns,
    `cells` labels each row's cell, and `count` is the number of cells.
    """

    columns: Ints
    values: Floats

    def dense(self, size: int) -> Floats:
        places = self.columns + size * np.arange(len(self.columns))[:, None]
        flat = np.bincount(places.ravel(), self.values.ravel(), size * len(places))
        return flat.astype(float, copy=False).reshape(-1, size)

    def times(self, cells: Ints, matrices: Floats) -> Floats:
        """b′·M for each row, with its cell's M."""
        from scipy.sparse import csr_array

        # With the matrices stacked, and each row shifted to its cell's place, it is one product.
        count, size, _ = matrices.shape
        rows, width = self.columns.shape
        places = (self.columns + size * cells[:, None]).ravel()
        row_starts = width * np.arange(rows + 1)
        shifted = csr_array((self.values.ravel(), places, row_starts), shape=(rows, count * size))
        return shifted @ matrices.reshape(count * size, -1)

    def totals(self, cells: Ints, count: int, size: int, shares: Floats) -> Floats:
        """Σ share·b in each cell."""
        places = (self.columns + size * cells[:, None]).ravel()
        flat = np.bincount(places, (self.values * shares[:, None]).ravel(), count * size)
        return flat.astype(float, copy=False).reshape(count, size)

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
        """The B-splines that are not 0 at each value of x, or their derivatives."""
        from scipy.interpolate import BSpline

        degree, breaks = self.degree, self.breaks
        knots = np.pad(breaks, degree, mode="edge")  # B-splines repeat each end knot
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
        """The basis, or its slope along the axis `output`, from the rows of each spline.

        It starts with the tensor product, or with a constant if it is additive. The additive
        terms follow: any other splines, and then each factor's dummies.
        """
        count = len(x)
        columns, values = np.zeros((count, 1), np.int64), np.ones((count, 1))
        size = 1
        additive = []
        for spline, part in zip(self.splines, parts, strict=True):
            if self.tensor:
                columns = spline.size * columns[:, :, None] + part.columns[:, None]
                values = values[:, :, None] * part.values[:, None]
                columns, values = columns.reshape(count, -1), values.reshape(count, -1)
                size *= spline.size
            else:
                additive.append((spline.axis, spline.size, part))
        for axis, levels in self.dummies:
            dummies = Rows(x[:, [axis]].astype(np.int64), np.ones((count, 1)))
            additive.append((axis, levels, dummies))

        in_tensor = self.tensor and any(spline.axis == output for spline in self.splines)
        if output != MEAN and not in_tensor:  # the leading columns have no slope along this axis
            values = np.zeros_like(values)
        all_columns, all_values = [columns], [values]
        for axis, width, part in additive:
            # A term's functions sum to 1, so its first is dropped: the constant spans it.
            kept = (part.columns > 0) & (output in (MEAN, axis))
            all_columns.append(part.columns + (size - 1))
            all_values.append(np.where(kept, part.values, 0.0))
            size += width - 1
        return Rows(np.hstack(all_columns), np.hstack(all_values))


def factor_points(rows: Floats, factors: Sequence[int]) -> Points:
    """The kernel's variables; with none, all rows are in one cell."""
    codes = rows[:, list(factors)] if factors else np.zeros((len(rows), 1))
    return Points(codes, [False] * codes.shape[1])


def distinct_cells(points: Points) -> tuple[Points, Ints]:
    """The distinct rows, and each row's place among them."""
    _, first_rows = np.unique(points.labels, return_index=True)
    return points.take(first_rows), points.labels


class CellEquations:
    """Each cell's normal equations M·β = r, and their kernel sums at other cells.

    A row of `values` holds one cell's total weight, then r, then M flattened. `pooled` is the
    same for all rows together, over their number. The response is centred.
    """

    def __init__(self, sample: Sample, rows: Rows, size: int, cells: Ints, count: int) -> None:
        weights = sample.weights
        self.size = size
        self.centre = float(weights @ sample.y[:, 0]) / len(sample)
        self.response = sample.y[:, 0] - self.centre
        self.cell_weights = np.bincount(cells, weights, count)
        right_sides = rows.totals(cells, count, size, weights * self.response)
        matrices = rows.products(cells, count, size, weights)
        self.values = np.column_stack([self.cell_weights, right_sides, matrices.reshape(count, -1)])
        self.pooled = self.values.sum(axis=0) / len(sample)

    @property
    def _pooled_matrix(self) -> Floats:
        return self.pooled[1 + self.size :].reshape(self.size, self.size)

    @property
    def identified(self) -> bool:
        """Whether the rows of all cells together determine every coefficient."""
        matrix = self._pooled_matrix
        scale = np.sqrt(matrix.diagonal())
        if scale.min() < _LEAST_COLUMN_SIZE:
            return False
        eigenvalues = np.linalg.eigvalsh(matrix / np.outer(scale, scale))
        return bool(eigenvalues.min() > _LEAST_EIGENVALUE)

    def solve(self, pairs: Pairs, kernel: Kernel) -> tuple[Sums, Floats, Floats]:
        """The kernel sums, and each target cell's M⁻¹ and β, which are NaN if it has no weight."""
        size = self.size
        sums = Sums(pairs, kernel or [_ONE_CELL], self.values)
        total_weight = np.where(sums.values[:, :1] > 0, sums.values[:, :1], np.nan)
        equations = np.nan_to_num(sums.values / total_weight) + _POOLING * self.pooled
        matrices = equations[:, 1 + size :].reshape(-1, size, size)
        # A resample may be collinear, or hold no row under a function: its coefficient is then 0.
        matrices[:, range(size), range(size)] *= 1 + _DIAGONAL_RIDGE
        unused = np.flatnonzero(self._pooled_matrix.diagonal() == 0)
        matrices[:, unused, unused] = 1.0
        inverses = np.linalg.inv(matrices) / total_weight[:, :, None]
        right_sides = equations[:, 1 : 1 + size] * total_weight
        return sums, inverses, np.einsum("cpq,cq->cp", inverses, right_sides)


class SplineSmoother:
    """Least squares on `basis` in each cell of `factors`, with rows weighted by `kernel`."""

    def __init__(
        self, sample: Sample, basis: Basis, factors: Sequence[int], kernel: Kernel
    ) -> None:
        self.sample = sample
        self.basis = basis
        self.factors = factors
        self.kernel = kernel
        self.points = factor_points(sample.x.rows, factors)
        self.cells, self.labels = distinct_cells(self.points)
        self.block_rows = _BLOCK_NUMBERS // (basis.size + _OVERHEAD_NUMBERS)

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
    """A spline's `LinearEstimates`: outputs at some targets, and their weights on the responses.

    Target i gives response j the weight l_ij = w_j·L_ij·e_i′M⁻¹b_j. L is the kernel over the
    factors, b_j is the basis at row j, and the selector e_i is the basis or its slope at i.
    """

    def __init__(self, smoother: SplineSmoother, rows: Floats, outputs: Sequence[int]) -> None:
        self.smoother = smoother
        self.size = smoother.basis.size
        self.points = factor_points(rows, smoother.factors)
        cells, self.labels = distinct_cells(self.points)
        equations = smoother.equations
        pairs = Pairs(smoother.cells, cells)
        self.sums, self.inverses, beta = equations.solve(pairs, smoother.kernel)
        self.selectors = [smoother.basis.rows(rows, output) for output in outputs]
        self.values = np.hstack(
            [selector.times(self.labels, beta[..., None]) for selector in self.selectors]
        )
        self.values[:, np.array(outputs) == MEAN] += equations.centre
        self.status = np.zeros(len(rows), np.int64)

    def _duals(self, output: int) -> Floats:
        """e_i′M⁻¹ at each target, for the output in this position; 0 where there is no fit."""
        return np.nan_to_num(self.selectors[output].times(self.labels, self.inverses))

    def weights(self, output: int, sources: Ints) -> Floats:
        smoother = self.smoother
        duals = self._duals(output)
        basis = Rows(smoother.rows.columns[sources], smoother.rows.values[sources]).dense(self.size)
        basis *= smoother.sample.weights[sources, None]
        pairs = Pairs(smoother.points.take(sources), self.points)
        log_scale = self.sums.log_scale[self.labels]
        terms = plain_terms(self.size)
        return pair_weights(pairs, self.sums.kernel, duals, basis, terms, log_scale)

    def average(self, shares: Floats) -> Floats:
        smoother = self.smoother
        count = len(self.inverses)
        # Targets in one cell share M⁻¹ and L, so their selectors are added up first.
        totals = []
        for selector in self.selectors:
            dense = selector.dense(self.size)
            totals += [add_by_label(self.labels, dense * s[:, None], count) for s in shares.T]
        duals = (np.nan_to_num(self.inverses) @ np.stack(totals, axis=2)).reshape(count, -1)
        by_cell = self.sums.transposed(duals, plain_terms(duals.shape[1]))
        weights = smoother.rows.times(smoother.labels, by_cell.reshape(-1, self.size, len(totals)))
        weights *= smoother.sample.weights[:, None]
        return weights.reshape(len(weights), len(self.selectors), -1)

    def variances(self, noise: Floats) -> Floats:
        """The sandwich e′M⁻¹·(Σ L²·w²·noise·b·b′)·M⁻¹e, as [target, output]."""
        smoother, size = self.smoother, self.size
        count = len(smoother.cells)
        weights = smoother.sample.weights
        by_cell = smoother.rows.products(smoother.labels, count, size, weights**2 * noise)
        values = np.column_stack([smoother.equations.cell_weights, by_cell.reshape(count, -1)])
        squared = Sums(self.sums.pairs, [axis.squared() for axis in self.sums.kernel], values)
        scale = np.exp(squared.log_scale - 2 * self.sums.log_scale)[:, None]
        meat = (squared.values[:, 1:] * scale).reshape(-1, size, size)
        sandwiches = self.inverses @ meat @ self.inverses
        forms = [selector.forms(self.labels, sandwiches) for selector in self.selectors]
        return np.maximum(np.column_stack(forms), 0.0)

    def unit_leverage(self) -> Floats:
        sums = self.sums
        kernel_weight = own_weight(sums.kernel, sums.pairs.targets.rows) * np.exp(-sums.log_scale)
        return kernel_weight[self.labels] * self.selectors[0].forms(self.labels, self.inverses)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        sample = self.smoother.sample
        weights = sample.weights[rows]
        basis = self.selectors[0].dense(self.size) * (weights * column)[:, None]
        pairs = same_cluster(sample, rows, self.points)
        within = Sums(pairs, [*self.sums.kernel, SAME_GROUP], np.column_stack([weights, basis]))
        scale = np.exp(within.log_scale - self.sums.log_scale[self.labels])
        return np.vecdot(self._duals(0), within.values[:, 1:]) * scale
