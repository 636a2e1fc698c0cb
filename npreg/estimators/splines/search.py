"""Cross-validation of a regression spline, and the choice of its degrees, knots and basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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

MOST_COEFFICIENTS = 1500  # each cell inverts a matrix of this order
MOST_NUMBERS = 2**25  # cells × coefficients², or entries of the model matrix: 256 MB
_CACHED_ROWS = 2**21  # of splines that a search keeps evaluated

# Cross-validation.
FOLDS = 10  # for held-out groups; each fold of each cell needs a solve of its own
_INTERPOLATED = 1e-5  # a leverage this near 1 means that no other row can predict this one
_LEAST_UNIT = 1e-12  # of the variance of y, so that progress is measurable at an exact fit
_COEFFICIENT_PENALTY = 1e-14  # of the variance of y, so that the smallest of exact fits wins

# The bias correction.
_EXTRA_DEGREES = 2  # one leaves the slopes of odd functions biased
_LEAST_LAMBDA = 1e-4  # so that each cell sees the other levels, which its dummies need
_MOST_INFLATION = 2.5  # of an average slope's standard error: the price of less bias

# The search. These are judgements, which trade its time against its chance of the best basis.
_MOST_SEARCHED_DEGREE = 5
_STARTING_DEGREES = (1, 2, 3)
_LEFT_OUT: Shape = (0, 1)
_LADDER = [_LEFT_OUT, (1, 1), (2, 1), *((3, segments) for segments in (1, 2, 3, 5, 8, 12, 20, 32))]
_LADDER_SWEEPS = 2  # the first sweeps try all of these shapes, however far from the current one
_MOST_GRID_SEGMENTS = 10  # with one variable, they also try every degree with up to this many
_MOST_SWEEPS = 20
_SIZE_PER_ROOT_ROW = 3  # past 3√n coefficients a basis is slow to try, and seldom the best
_MOST_SEARCHED_TENSOR = 400  # coefficients
_LEAST_SIZE_PER_VARIABLE = 4  # those of a cubic, which is allowed however few the rows
_PILOT_ROWS = 4000
_PILOT_MARGIN = 1.02  # tensors are tried on all rows unless the pilot finds them over 2% worse
_LAMBDA_EXPONENT = -0.4  # λ starts at n^(−2/5), its order beside one continuous variable
_LAMBDA_SCALES = (0.003, 0.3, 30)  # further starts: cells nearly apart, between, and pooled
_SIMPLE_SHAPES = [(1, 1), (3, 1), (3, 4)]  # what the hold-out guard tries in place of richer ones


class Cells:
    """The sample's cells. With groups to hold out, they are split into folds of groups.

    `points` has a row for each cell, `labels` gives each row's cell, and `pairs` says which
    cells may predict which.
    """

    def __init__(self, sample: Sample, factors: Sequence[int]) -> None:
        points = factor_points(sample.x.rows, factors)
        if not sample.groupings:
            self.points, self.labels = distinct_cells(points)
            self.pairs = Pairs(self.points, self.points)
            return
        folds = sampling_units(sample.with_clusters(joined(sample.groupings))) % FOLDS
        cell_and_fold = points.labels * FOLDS + folds
        _, first, self.labels = np.unique(cell_and_fold, return_index=True, return_inverse=True)
        self.points = points.take(first)
        self.pairs = Pairs.leave_out(self.points, folds[first])


class SplineCV(Criterion):
    """The mean of (y − m̂₋ᵢ)² as a function of λ, for one basis.

    A single row is left out by dividing its residual by 1 − leverage; groups, by the folds of
    `cells`. A row that the others cannot predict is predicted by the mean of y.
    """

    def __init__(
        self,
        sample: Sample,
        dimensions: Sequence[Dimension],
        basis: Basis,
        cells: Cells,
        rows: Rows | None = None,
    ) -> None:
        super().__init__(sample, dimensions)
        self.cells = cells
        self.rows = basis.rows(sample.x.rows) if rows is None else rows
        self.equations = CellEquations(
            sample, self.rows, basis.size, cells.labels, len(cells.points)
        )

    def seconds(self, values: Floats) -> float:
        # About 20 operations for each entry of the model matrix, and an inverse for each cell.
        operations = self.rows.values.size * 20 + len(self.cells.points) * self.equations.size**3
        return 1e-9 * operations

    def unit(self, value: float) -> float:
        return abs(value) + _LEAST_UNIT * float(np.mean(self.equations.response**2))

    def __call__(self, values: Floats) -> Evaluation:
        rows, labels = self.rows, self.cells.labels
        weights, response = self.sample.weights, self.equations.response
        kernel = product_kernel(self.dimensions, values)
        sums, inverses, beta = self.equations.solve(self.cells.pairs, kernel)
        count, size = beta.shape

        if self.sample.groupings:  # the sums already leave out each row's fold
            self_weight = np.zeros(count)
            leverage = np.zeros(len(labels))
        else:
            self_weight = own_weight(sums.kernel, self.cells.points.rows) * np.exp(-sums.log_scale)
            leverage = weights * self_weight[labels] * rows.forms(labels, inverses)
        fitted = np.einsum("ip,ip->i", rows.values, beta[labels[:, None], rows.columns])
        predictable = (leverage < 1 - _INTERPOLATED) & np.isfinite(fitted)
        divisor = np.where(predictable, 1 - leverage, np.inf)
        errors = np.where(predictable, (response - fitted) / divisor, response)

        def gradient() -> Floats:
            """The chain rule, backwards: `by_x` is the criterion's derivative in x."""
            inverse = np.nan_to_num(inverses)
            by_fit = -2 * weights * errors / (divisor * len(errors))
            by_leverage = -by_fit * errors
            # Each cell's β = M⁻¹r gives the fits, and its M⁻¹ the leverages.
            by_beta = rows.totals(labels, count, size, by_fit)
            by_right_side = np.einsum("cpq,cq->cp", inverse, by_beta)
            by_form = by_leverage * weights * self_weight[labels]
            by_inverse = rows.products(labels, count, size, by_form)
            by_matrix = -(
                by_right_side[:, :, None] * np.nan_to_num(beta)[:, None]
                + inverse @ by_inverse @ inverse
            )
            # λ enters through the kernel sums, and through the weight that a cell gives itself.
            by_sums = np.column_stack(
                [np.zeros(count), by_right_side, by_matrix.reshape(count, -1)]
            )
            by_log_self_weight = np.bincount(labels, by_leverage * leverage, count).astype(float)
            through_self_weight = own_gradient(kernel, self.cells.points.rows, by_log_self_weight)
            return sums.gradient(by_sums) + through_self_weight

        return float(weights @ errors**2) / len(errors), gradient


@dataclass(frozen=True)
class Candidate:
    """A basis and its λ `values`. `loss` is infinite until it is scored, or if it is invalid."""

    shapes: tuple[Shape, ...]
    tensor: bool
    values: Floats
    loss: float = math.inf
    converged: bool = True


class SplineSpace:
    """The bases that a model may take, and the search among them.

    `wanted` maps each continuous axis to the caller's degree and segments, with None for either
    that is to be chosen. `levels` counts each factor's levels. `factors` are the axes that the
    kernel smooths, as `dimensions` describes; if there are none, the factors enter as dummies.
    """

    def __init__(
        self,
        sample: Sample,
        wanted: dict[int, tuple[int | None, int | None]],
        uniform: bool,
        factors: Sequence[int],
        dimensions: Sequence[Dimension],
        levels: dict[int, int],
    ) -> None:
        self.sample = sample
        self.wanted = wanted
        self.uniform = uniform
        self.factors = factors
        self.dimensions = dimensions
        self.levels = tuple(levels.items())
        self.cells = Cells(sample, factors)
        self._splines: dict[tuple[int, Shape], Spline] = {}
        self._supported: dict[tuple[int, Shape], bool] = {}

    def on(self, sample: Sample) -> SplineSpace:
        """The same choices for another sample: fewer rows, or other groups to hold out."""
        if sample is self.sample:
            return self
        levels = dict(self.levels)
        return SplineSpace(sample, self.wanted, self.uniform, self.factors, self.dimensions, levels)

    def spline(self, axis: int, shape: Shape) -> Spline:
        """One variable's spline, with knots evenly spaced or at quantiles, as in R's `bs`."""
        if (axis, shape) not in self._splines:
            degree, segments = shape
            if self.uniform:
                low, high = self.sample.x.limits[axis]
                breaks = np.linspace(low, high, segments + 1)
            else:
                breaks = np.quantile(self.sample.x.rows[:, axis], np.linspace(0, 1, segments + 1))
            untied = tuple(np.unique(breaks).tolist())
            self._splines[axis, shape] = Spline(axis, degree, untied)
        return self._splines[axis, shape]

    def basis(self, shapes: Sequence[Shape], tensor: bool) -> Basis:
        """The basis with a shape for each continuous variable. Degree 0 leaves one out."""
        splines = tuple(
            self.spline(axis, (degree, segments))
            for axis, (degree, segments) in zip(self.wanted, shapes, strict=True)
            if degree > 0
        )
        dummies = () if self.factors else self.levels
        return Basis(splines, tensor and len(splines) > 1, dummies)

    def supports(self, axis: int, shape: Shape) -> bool:
        """Whether a variable has enough distinct values to keep a curve from swinging between them.

        Each piece needs enough for its own polynomial, and the whole about two per coefficient.
        """
        degree, _ = shape
        if degree <= 1:
            return True
        if (axis, shape) not in self._supported:
            spline = self.spline(axis, shape)
            values, _ = self.sample.x.distinct(axis)
            starts, ends = spline.breaks[:-1], spline.breaks[1:]
            per_piece = values.searchsorted(ends, "right") - values.searchsorted(starts)
            most_size = max(len(values) / 2 + 1, 3)  # one parabola needs no values to spare
            supported = spline.size <= most_size and bool(per_piece.min() > degree)
            self._supported[axis, shape] = supported
        return self._supported[axis, shape]

    def fits(self, basis: Basis, most: float = MOST_COEFFICIENTS) -> bool:
        """Whether a basis has at most this many coefficients, and fits in memory."""
        entries_per_row = math.prod(s.degree + 1 for s in basis.splines) if basis.tensor else 1
        numbers = max(len(self.cells.points) * basis.size**2, entries_per_row * len(self.sample))
        return basis.size <= min(most, MOST_COEFFICIENTS) and numbers <= MOST_NUMBERS

    def corrected(
        self, shapes: Sequence[Shape], tensor: bool, values: Floats
    ) -> SplineSmoother | None:
        """The bias-corrected refit behind intervals, or None if the data determine none.

        It has dummies, so that λ does not shrink the factors' effects, and up to two more
        degrees. Degrees are added while the data determine them without much noisier average
        slopes.
        """
        sample, axes = self.sample, list(self.wanted)
        kernel = product_kernel(self.dimensions, np.maximum(values, _LEAST_LAMBDA))
        most_size = len(sample) / 2  # two rows for each coefficient
        refit = None
        for extra in range(_EXTRA_DEGREES + 1):
            raised = [
                self._raised(axis, shape, extra) for axis, shape in zip(axes, shapes, strict=True)
            ]
            basis = replace(self.basis(raised, tensor), dummies=self.levels)
            smoother = SplineSmoother(sample, basis, self.factors, kernel)
            if not (self.fits(basis, most_size) and smoother.equations.identified):
                break
            averages = average(smoother, sample.x.rows, [MEAN, *axes], sample.weights[:, None])
            # Under errors of equal variance, standard errors are proportional to these lengths.
            noise = np.linalg.norm(averages.weights, axis=0)
            if extra == 0:
                most_noise = _MOST_INFLATION * noise
            if (noise > most_noise).any():
                break
            refit = smoother
        # Without a refit, a variable that the search left out would have an effect of exactly 0.
        left_out = any(degree == 0 for degree, _ in shapes)
        if refit is None and tensor and left_out:
            return self.corrected(shapes, False, values)
        return refit

    def _raised(self, axis: int, shape: Shape, extra: int) -> Shape:
        """The shape with as many extra degrees as its values support, and at least a line."""
        degree, segments = shape
        for higher in range(degree + extra, degree, -1):
            if self.supports(axis, (higher, segments)):
                return higher, segments
        return max(degree, 1), segments

    def allowed(self, axis: int, shape: Shape) -> Shape:
        """The nearest shape that keeps the caller's choices, and no more terms than values."""
        proposed_degree, proposed_segments = shape
        degree, segments = self.wanted[axis]
        values, _ = self.sample.x.distinct(axis)
        if degree is None:
            highest = min(_MOST_SEARCHED_DEGREE, len(values) - (segments or 1))
            degree = max(min(proposed_degree, highest), 0)
        if degree == 0:
            return _LEFT_OUT
        if segments is None:
            segments = max(min(proposed_segments, len(values) - degree), 1)
        return degree, segments

    def moves(self, axis: int, shape: Shape, sweep: int, after_pilot: bool) -> list[Shape]:
        """The distinct shapes to try in place of one variable's, in order."""
        degree, segments = shape
        if after_pilot:  # more rows than the pilot had call for a richer shape
            steps = [(0, 0), (1, 0), (2, 0), (0, 1 + segments // 2)]
        else:
            steps = [*product((-1, 0, 1), (-1, 0, 1)), (0, 2), (0, -2), (0, segments // 3)]
        shapes = [(degree + in_degree, segments + in_segments) for in_degree, in_segments in steps]
        if sweep < _LADDER_SWEEPS and not after_pilot:
            shapes += _LADDER
            if len(self.wanted) == 1:
                degrees = range(1, _MOST_SEARCHED_DEGREE + 1)
                shapes += product(degrees, range(1, _MOST_GRID_SEGMENTS + 1))
        return list(dict.fromkeys(self.allowed(axis, proposed) for proposed in shapes))

    def select(self, tensors: Sequence[bool], values: Floats | None) -> Candidate | None:
        """The best basis found, with its λ unless `values` gives them; None if none is valid.

        `tensors` lists the kinds of basis to try: False for additive, and True for tensor.
        """
        starts: dict[bool, tuple[Shape, ...] | None] = dict.fromkeys(tensors)
        if len(self.wanted) > 1 and len(self.sample) > 2 * _PILOT_ROWS:
            starts = self._pilot_starts(tensors, values)
        candidates = [self.descend(tensor, values, start) for tensor, start in starts.items()]
        best = min(candidates, key=lambda candidate: candidate.loss)
        return best if best.loss < math.inf else None

    def _pilot_starts(
        self, tensors: Sequence[bool], values: Floats | None
    ) -> dict[bool, tuple[Shape, ...] | None]:
        """The kinds of basis that do well on a subsample, each with its best shapes there."""
        canonical_order = np.argsort(self.sample.duplicate_labels)
        shuffle = np.random.default_rng(0).permutation(len(self.sample))
        pilot = self.on(self.sample.take(canonical_order[shuffle[:_PILOT_ROWS]]))
        candidates = [pilot.descend(tensor, values) for tensor in tensors]
        return {
            candidate.tensor: candidate.shapes if candidate.loss < math.inf else None
            for candidate in candidates
            if candidate.loss <= _PILOT_MARGIN * candidates[0].loss
        }

    def descend(
        self, tensor: bool, values: Floats | None, start: tuple[Shape, ...] | None = None
    ) -> Candidate:
        """A local optimum among the additive bases, or among the tensors."""
        x = self.sample.x.rows

        # A move changes one spline, so the others' rows are kept from one trial to the next.
        @lru_cache(max(2 * len(self.wanted), _CACHED_ROWS // len(x)))
        def rows_of(spline: Spline) -> Rows:
            return spline.rows(x[:, spline.axis])

        def criterion(basis: Basis) -> SplineCV:
            matrix = basis.assemble(x, [rows_of(spline) for spline in basis.splines])
            return SplineCV(self.sample, self.dimensions, basis, self.cells, matrix)

        chooses_lambda = values is None and bool(self.dimensions)
        if values is None:
            values = np.array([d.start(len(x) ** _LAMBDA_EXPONENT) for d in self.dimensions])
        return _Descent(self, criterion, chooses_lambda).descend(tensor, values, start)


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

    def smoother_choices(self, optimum: Candidate, axes: Sequence[int]) -> list[Candidate]:
        """Lines, and cubics of few segments, in place of any richer shapes along these axes."""
        choices = []
        for simple in _SIMPLE_SHAPES:
            shapes = list(optimum.shapes)
            for place, axis in enumerate(self.space.wanted):
                # A spline has degree + segments coefficients.
                if axis in axes and sum(simple) < sum(shapes[place]):
                    shapes[place] = self.space.allowed(axis, simple)
            if tuple(shapes) != optimum.shapes:
                choices.append(replace(optimum, shapes=tuple(shapes)))
        return choices

    def width(self, optimum: Candidate, axis: int) -> float:
        """The sd of a Gaussian kernel whose fit has about as many degrees of freedom."""
        degree, segments = optimum.shapes[list(self.space.wanted).index(axis)]
        values, _ = self.space.sample.x.distinct(axis)
        span = float(np.median(np.diff(values))) * len(values)  # the range, ignoring far values
        return span / ((degree + segments) * math.sqrt(2 * math.pi))


class _Descent:
    """Change one variable's shape at a time, then λ, until neither helps."""

    def __init__(
        self, space: SplineSpace, criterion: Callable[[Basis], SplineCV], chooses_lambda: bool
    ) -> None:
        self.space = space
        self.criterion = criterion
        self.chooses_lambda = chooses_lambda
        self.losses: dict[tuple[Basis, bytes], float] = {}
        self.coefficient_penalty = _COEFFICIENT_PENALTY * float(np.var(space.sample.y))

    def scored(self, candidate: Candidate, most_size: float = math.inf) -> Candidate:
        """The candidate with its loss: infinite if it is too large, or the data cannot fix it."""
        basis = self.space.basis(candidate.shapes, candidate.tensor)
        if not (self.space.fits(basis, most_size) and self._admits(candidate.shapes)):
            return replace(candidate, loss=math.inf)
        key = basis, candidate.values.tobytes()
        if key not in self.losses:
            criterion = self.criterion(basis)
            loss = criterion(candidate.values)[0] if criterion.equations.identified else math.inf
            self.losses[key] = loss + self.coefficient_penalty * basis.size
        return replace(candidate, loss=self.losses[key])

    def _admits(self, shapes: Sequence[Shape]) -> bool:
        """Whether each shape is supported by its values, or is the least that the caller allows."""
        return all(
            shape == self.space.allowed(axis, _LEFT_OUT) or self.space.supports(axis, shape)
            for axis, shape in zip(self.space.wanted, shapes, strict=True)
        )

    def _polynomials(self, degree: int) -> tuple[Shape, ...]:
        """One piece of this degree for every variable, as far as that is allowed."""
        return tuple(self.space.allowed(axis, (degree, 1)) for axis in self.space.wanted)

    def _most_size(self, tensor: bool) -> float:
        """The number of coefficients past which a basis is not tried."""
        space = self.space
        extra = _SIZE_PER_ROOT_ROW * len(space.sample) ** 0.5
        if tensor:
            extra = min(extra, _MOST_SEARCHED_TENSOR)
        smallest = space.basis(self._polynomials(0), tensor)
        return smallest.size + max(extra, _LEAST_SIZE_PER_VARIABLE * len(space.wanted))

    def descend(self, tensor: bool, values: Floats, start: tuple[Shape, ...] | None) -> Candidate:
        """The optimum from a pilot's `start`, or else from the best of a few polynomials."""
        best = self.scored(Candidate(self._polynomials(0), tensor, values))
        most_size = self._most_size(tensor)

        def better_of(current: Candidate, shapes: tuple[Shape, ...]) -> Candidate:
            trial = self.scored(replace(current, shapes=shapes), most_size)
            return trial if trial.loss < current.loss else current

        starts = [start] if start else [self._polynomials(d) for d in _STARTING_DEGREES]
        for shapes in starts:
            best = better_of(best, shapes)
        for sweep in range(_MOST_SWEEPS):
            before = best.shapes
            for place, axis in enumerate(self.space.wanted):
                for shape in self.space.moves(axis, best.shapes[place], sweep, bool(start)):
                    best = better_of(best, (*best.shapes[:place], shape, *best.shapes[place + 1 :]))
            if sweep > 0 and best.shapes == before:
                break
            if self.chooses_lambda and best.loss < math.inf:
                best = self.with_best_lambda(best, thorough=sweep == 0)
        return best

    def with_best_lambda(self, candidate: Candidate, thorough: bool) -> Candidate:
        """The same basis after a local search for λ. A `thorough` one compares several starts."""
        criterion = self.criterion(self.space.basis(candidate.shapes, candidate.tensor))
        starts = [candidate.values]
        if thorough:
            for scale in _LAMBDA_SCALES:
                starts.append(np.array([d.start(scale) for d in self.space.dimensions]))
        start = min(starts, key=lambda values: criterion(values)[0])
        optimum = search(
            lambda _: criterion, criterion.sample, rate=5, nmulti=1, seed=0, start=start
        )
        return self.scored(replace(candidate, values=optimum.values, converged=optimum.converged))
