"""Cross-validation of a regression spline, and the choice of its degrees, knots and basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Dimension, product_kernel
from npreg.bandwidths.groupings import joined
from npreg.bandwidths.search import search
from npreg.common import Floats
from npreg.engine.axes import own_gradient, own_weight
from npreg.engine.sums import Pairs
from npreg.estimators.splines.smoother import (
    Basis,
    CellEquations,
    Rows,
    Spline,
    SplineSmoother,
    distinct_cells,
    factor_points,
)
from npreg.inference.averages import average
from npreg.sampling.resampling import sampling_units
from npreg.sampling.sample import Sample
from npreg.smoothing.smoother import MEAN

Shape = tuple[int, int]
"""One variable's degree and number of segments."""

MOST_COEFFICIENTS = 1500
MOST_NUMBERS = 2**25  # cells × coefficients²
FOLDS = 10
_PILOT_ROWS = 4000
_LEAST_LAMBDA = 1e-4
_MOST_INFLATION = 2.5  # of a standard error, by the bias correction
_MOST_SEARCHED_DEGREE = 5
_SIMPLE = [(1, 1), (3, 1), (3, 4)]
_LADDER = [(0, 1), (1, 1), (2, 1), *((3, segments) for segments in (1, 2, 3, 5, 8, 12, 20, 32))]


class Cells:
    """The sample's cells. With groups to hold out, they are split into folds of groups."""

    def __init__(self, sample: Sample, factors: Sequence[int]) -> None:
        points = factor_points(sample.x.rows, factors)
        if not sample.groupings:
            self.points, self.labels = distinct_cells(points)
            self.pairs = Pairs(self.points, self.points)
            return
        folds = sampling_units(sample.with_clusters(joined(sample.groupings))) % FOLDS
        _, first, self.labels = np.unique(
            points.labels * FOLDS + folds, return_index=True, return_inverse=True
        )
        self.points = points.take(first)
        self.pairs = Pairs.leave_out(self.points, folds[first])


class SplineCV(Criterion):
    """The mean of (y − m̂₋ᵢ)² by λ, for one basis. A row that only it can fit gets the mean."""

    def __init__(
        self,
        sample: Sample,
        dimensions: Sequence[Dimension],
        basis: Basis,
        cells: Cells,
        rows: Rows | None = None,
    ) -> None:
        super().__init__(sample, dimensions)
        self.cells, self.rows = cells, rows or basis.rows(sample.x.rows)
        self.equations = CellEquations(
            sample, self.rows, basis.size, cells.labels, len(cells.points)
        )

    def seconds(self, values: Floats) -> float:
        return 1e-9 * (self.rows.values.size * 20 + len(self.cells.points) * self.equations.size**3)

    def unit(self, value: float) -> float:
        return abs(value) + 1e-12 * float(np.mean(self.equations.response**2))

    def __call__(self, values: Floats) -> Evaluation:
        rows, labels, size = self.rows, self.cells.labels, self.equations.size
        weights, response = self.sample.weights, self.equations.response
        kernel = product_kernel(self.dimensions, values)
        sums, inverses, beta = self.equations.solve(self.cells.pairs, kernel)
        own, leverage = np.zeros(len(beta)), np.zeros(len(labels))
        if not self.sample.groupings:
            own = own_weight(sums.kernel, self.cells.points.rows) * np.exp(-sums.log_scale)
            leverage += weights * own[labels] * rows.forms(labels, inverses)
        fitted = np.einsum("ip,ip->i", rows.values, beta[labels[:, None], rows.columns])
        usable = (leverage < 1 - 1e-5) & np.isfinite(fitted)
        left = np.where(usable, 1 - leverage, np.inf)
        errors = np.where(usable, (response - fitted) / left, response)

        def gradient() -> Floats:
            count, inverse = len(beta), np.nan_to_num(inverses)
            by_fit = -2 * weights * errors / (left * len(errors))
            by_leverage = -by_fit * errors
            places = (rows.columns + size * labels[:, None]).ravel()
            pull = np.bincount(places, (rows.values * by_fit[:, None]).ravel(), count * size)
            dual = np.einsum("cpq,cq->cp", inverse, pull.reshape(count, size))
            spread = rows.products(labels, count, size, by_leverage * weights * own[labels])
            by_matrix = dual[:, :, None] * np.nan_to_num(beta)[:, None] + inverse @ spread @ inverse
            adjoint = np.column_stack([np.zeros(count), dual, -by_matrix.reshape(count, -1)])
            by_own = np.bincount(labels, by_leverage * leverage, count).astype(float)
            return sums.gradient(adjoint) + own_gradient(kernel, self.cells.points.rows, by_own)

        return float(weights @ errors**2) / len(errors), gradient


@dataclass(frozen=True)
class Candidate:
    shapes: tuple[Shape, ...]
    tensor: bool
    values: Floats
    loss: float = math.inf
    converged: bool = True


class SplineSpace:
    """The bases that a model may take. `wanted` fixes some degrees and segments, None the rest."""

    def __init__(
        self,
        sample: Sample,
        wanted: dict[int, tuple[int | None, int | None]],
        uniform: bool,
        factors: Sequence[int],
        dimensions: Sequence[Dimension],
        levels: dict[int, int],
    ) -> None:
        self.sample, self.wanted, self.uniform = sample, wanted, uniform
        self.factors, self.dimensions, self.levels = factors, dimensions, tuple(levels.items())
        self.cells = Cells(sample, factors)
        self._splines: dict[tuple[int, Shape], Spline] = {}
        self._supported: dict[tuple[int, Shape], bool] = {}

    def on(self, sample: Sample) -> SplineSpace:
        """The same bases, for these rows under other groups."""
        if sample is self.sample:
            return self
        levels = dict(self.levels)
        return SplineSpace(sample, self.wanted, self.uniform, self.factors, self.dimensions, levels)

    def spline(self, axis: int, shape: Shape) -> Spline:
        """Knots at quantiles, as in R's `bs`, or evenly spaced. Tied ones count once."""
        if (axis, shape) not in self._splines:
            column, shares = self.sample.x.rows[:, axis], np.linspace(0, 1, shape[1] + 1)
            low, high = self.sample.x.limits[axis]
            even = np.linspace(low, high, len(shares))
            breaks = even if self.uniform else np.quantile(column, shares)
            self._splines[axis, shape] = Spline(axis, shape[0], tuple(np.unique(breaks).tolist()))
        return self._splines[axis, shape]

    def basis(self, shapes: Sequence[Shape], tensor: bool) -> Basis:
        pairs = zip(self.wanted, shapes, strict=True)
        splines = tuple(self.spline(axis, shape) for axis, shape in pairs if shape[0])
        return Basis(splines, tensor and len(splines) > 1, () if self.factors else self.levels)

    def supports(self, axis: int, shape: Shape) -> bool:
        """Whether a variable's values tie down a curved spline between them as well as at them.

        Each piece needs values enough for its own polynomial, and the whole two per coefficient.
        """
        if shape[0] > 1 and (axis, shape) not in self._supported:
            spline, values = self.spline(axis, shape), self.sample.x.distinct(axis)[0]
            starts, ends = spline.breaks[:-1], spline.breaks[1:]
            within = values.searchsorted(ends, "right") - values.searchsorted(starts)
            spare = spline.size <= max(len(values) / 2 + 1, 3)
            self._supported[axis, shape] = spare and bool(within.min() > spline.degree)
        return self._supported.get((axis, shape), True)

    def fits(self, basis: Basis, most: float = MOST_COEFFICIENTS) -> bool:
        """Whether a basis is within the limits of size."""
        entries = math.prod(s.degree + 1 for s in basis.splines) if basis.tensor else 1
        numbers = max(len(self.cells.points) * basis.size**2, entries * len(self.sample))
        return basis.size <= min(most, MOST_COEFFICIENTS) and numbers <= MOST_NUMBERS

    def corrected(
        self, shapes: Sequence[Shape], tensor: bool, values: Floats
    ) -> SplineSmoother | None:
        """The refit behind intervals: dummies, lest λ shrink effects, and up to two more degrees.

        Degrees are added while the data determine them without much noisier average slopes.
        """
        sample, axes = self.sample, list(self.wanted)
        kernel = product_kernel(self.dimensions, np.maximum(values, _LEAST_LAMBDA))
        best, first = None, None
        for more in range(3):
            raised = [self._raised(*each, more) for each in zip(axes, shapes, strict=True)]
            basis = replace(self.basis(raised, tensor), dummies=self.levels)
            smoother = SplineSmoother(sample, basis, self.factors, kernel)
            if not (self.fits(basis, len(sample) / 2) and smoother.equations.identified):
                break
            slopes = average(smoother, sample.x.rows, [MEAN, *axes], sample.weights[:, None])
            noise = np.linalg.norm(slopes.weights, axis=0)
            first = noise if first is None else first
            if (noise > _MOST_INFLATION * first).any():
                break
            best = smoother
        # Without a refit, a variable that the search left out would have an effect of exactly 0.
        left_out = not all(degree for degree, _ in shapes)
        if best is None and tensor and left_out:
            return self.corrected(shapes, False, values)
        return best

    def _raised(self, axis: int, shape: Shape, more: int) -> Shape:
        """The shape with up to this many more degrees, and at least a line."""
        degree, segments = shape
        higher = (d for d in range(degree + more, degree, -1) if self.supports(axis, (d, segments)))
        return next(higher, max(degree, 1)), segments

    def allowed(self, axis: int, shape: Shape) -> Shape:
        """The nearest shape that the caller's choices and the variable's values allow."""
        degree, segments = self.wanted[axis]
        values = len(self.sample.x.distinct(axis)[0])
        if degree is None:
            degree = max(min(shape[0], _MOST_SEARCHED_DEGREE, values - (segments or 1)), 0)
        return degree, (segments or max(min(shape[1], values - degree), 1)) if degree else 1

    def moves(self, axis: int, shape: Shape, far: bool, few: bool) -> Iterator[Shape]:
        degree, segments = shape
        steps = [*product((-1, 0, 1), repeat=2), (0, 2), (0, -2), (0, segments // 3)]
        if few:  # more rows than the pilot had call for a richer shape
            steps = [(0, 0), (1, 0), (2, 0), (0, 1 + segments // 2)]
        shapes = [(degree + up, segments + more) for up, more in steps] + _LADDER * far
        if far and len(self.wanted) == 1:
            shapes += product(range(1, _MOST_SEARCHED_DEGREE + 1), range(1, 11))
        return iter(dict.fromkeys(self.allowed(axis, each) for each in shapes))

    def select(self, tensors: Sequence[bool], values: Floats | None) -> Candidate | None:
        """The best basis found, with its λ unless `values` gives them; None if none is valid."""
        starts: dict[bool, tuple[Shape, ...] | None] = dict.fromkeys(tensors)
        if len(self.wanted) > 1 and len(self.sample) > 2 * _PILOT_ROWS:
            # A subsample says where to start, and whether the costly tensors are worth trying.
            shuffle = np.random.default_rng(0).permutation(len(self.sample))
            few = self.sample.take(np.argsort(self.sample.twins)[shuffle[:_PILOT_ROWS]])
            smoothing = self.factors, self.dimensions, dict(self.levels)
            pilot = SplineSpace(few, self.wanted, self.uniform, *smoothing)
            tried = [pilot.descend(tensor, values) for tensor in tensors]
            starts = {
                each.tensor: each.shapes if each.loss < math.inf else None
                for each in tried
                if each.loss <= 1.02 * tried[0].loss
            }
        found = [self.descend(tensor, values, start) for tensor, start in starts.items()]
        best = min(found, key=lambda candidate: candidate.loss)
        return best if best.loss < math.inf else None

    def descend(
        self, tensor: bool, values: Floats | None, start: tuple[Shape, ...] | None = None
    ) -> Candidate:
        x = self.sample.x.rows
        rows = lru_cache(max(2 * len(self.wanted), 2**21 // len(x)))(lambda s: s.rows(x[:, s.axis]))

        def criterion(basis: Basis) -> SplineCV:
            matrix = basis.assemble(x, [rows(spline) for spline in basis.splines])
            return SplineCV(self.sample, self.dimensions, basis, self.cells, matrix)

        run = _Descent(self, criterion, values is None)
        if values is None:
            values = np.array([d.start(len(x) ** -0.4) for d in self.dimensions])
        return run.descend(tensor, values, start)


@dataclass(frozen=True)
class SplineTuning:
    """A spline's search as the hold-out guard sees it. `values` fixes λ, unless it is None."""

    space: SplineSpace
    tensors: Sequence[bool]
    values: Floats | None

    def search(self, sample: Sample) -> Candidate:
        best = self.space.on(sample).select(self.tensors, self.values)
        if best is None:
            raise ValueError(
                f"The data do not determine this spline, or it is too large (over "
                f"{MOST_COEFFICIENTS:,} coefficients, or too many cells of the factors). Remove a "
                "collinear term, lower degree or segments, or use basis='additive' or kernel=False."
            )
        return best

    def loss(self, sample: Sample, optimum: Candidate) -> tuple[float, float]:
        space = self.space.on(sample)
        basis = self.space.basis(optimum.shapes, optimum.tensor)
        if not space.fits(basis):
            return math.inf, 1.0
        return SplineCV(sample, space.dimensions, basis, space.cells).loss(optimum.values)

    def smoother(self, optimum: Candidate, axes: Sequence[int]) -> list[Candidate]:
        """Lines, and cubics of few segments, in place of any richer shapes along these axes."""
        choices = []
        for simple in _SIMPLE:
            shapes = tuple(
                self.space.allowed(axis, simple) if axis in axes and sum(simple) < sum(own) else own
                for axis, own in zip(self.space.wanted, optimum.shapes, strict=True)
            )
            if shapes != optimum.shapes:
                choices.append(replace(optimum, shapes=shapes))
        return choices

    def width(self, optimum: Candidate, axis: int) -> float:
        """About that of the kernel whose fit has as many degrees of freedom."""
        degree, segments = optimum.shapes[list(self.space.wanted).index(axis)]
        values = self.space.sample.x.distinct(axis)[0]
        span = float(np.median(np.diff(values))) * len(values)
        return span / ((degree + segments) * math.sqrt(2 * math.pi))


class _Descent:
    """Change one variable's shape at a time, then λ, until neither helps."""

    def __init__(
        self, space: SplineSpace, criterion: Callable[[Basis], SplineCV], free: bool
    ) -> None:
        self.space, self.criterion, self.free = space, criterion, free and bool(space.dimensions)
        self.losses: dict[tuple[Basis, bytes], float] = {}
        self.floor = 1e-14 * float(np.var(space.sample.y))  # an exact fit needs no more terms

    def scored(self, candidate: Candidate, most: float = math.inf) -> Candidate:
        basis = self.space.basis(candidate.shapes, candidate.tensor)
        shapes = zip(self.space.wanted, candidate.shapes, strict=True)
        if not (self.space.fits(basis, most) and all(self._admits(*each) for each in shapes)):
            return replace(candidate, loss=math.inf)
        if (key := (basis, candidate.values.tobytes())) not in self.losses:
            criterion = self.criterion(basis)
            loss = criterion(candidate.values)[0] if criterion.equations.identified else math.inf
            self.losses[key] = loss + self.floor * basis.size
        return replace(candidate, loss=self.losses[key])

    def _admits(self, axis: int, shape: Shape) -> bool:
        """Whether the values support a shape, or it is the least that the caller allows."""
        return shape == self.space.allowed(axis, (0, 1)) or self.space.supports(axis, shape)

    def descend(self, tensor: bool, values: Floats, start: tuple[Shape, ...] | None) -> Candidate:
        """From a given `start`, only small steps are tried."""
        space, rows = self.space, len(self.space.sample)
        starts = [tuple(space.allowed(k, (degree, 1)) for k in space.wanted) for degree in range(4)]
        starts[1:] = [start] if start else starts[1:]
        best = self.scored(Candidate(starts[0], tensor, values))
        # Past this size a basis is slow to try, and seldom the best.
        dummies = space.basis(starts[0], tensor).size
        most = dummies + max(min(3 * rows**0.5, 400 if tensor else math.inf), 4 * len(space.wanted))
        tried = (self.scored(replace(best, shapes=shapes), most) for shapes in starts[1:])
        best = min(best, *tried, key=lambda candidate: candidate.loss)
        for sweep in range(20):
            before = best.shapes
            for place, axis in enumerate(space.wanted):
                for shape in space.moves(
                    axis, best.shapes[place], sweep < 2 and not start, bool(start)
                ):
                    shapes = (*best.shapes[:place], shape, *best.shapes[place + 1 :])
                    trial = self.scored(replace(best, shapes=shapes), most)
                    best = trial if trial.loss < best.loss else best
            if sweep and best.shapes == before:
                break
            if self.free and best.loss < math.inf:
                best = self.smoothed(best, thorough=not sweep)
        return best

    def smoothed(self, best: Candidate, thorough: bool) -> Candidate:
        """The best λ for this basis: from here, or from the best of a few common values."""
        criterion = self.criterion(self.space.basis(best.shapes, best.tensor))
        starts, dimensions = [best.values], self.space.dimensions
        if thorough:
            starts += [np.array([d.start(scale) for d in dimensions]) for scale in (0.003, 0.3, 30)]
        start = min(starts, key=lambda values: criterion(values)[0])
        found = search(lambda _: criterion, criterion.sample, rate=5, nmulti=1, seed=0, start=start)
        return self.scored(replace(best, values=found.values, converged=found.converged))
