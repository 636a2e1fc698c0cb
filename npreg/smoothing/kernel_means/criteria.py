"""Cross-validation for densities and distribution functions, conditional or not."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Continuous, Dimension, product_kernel, reference_scale
from npreg.common import Floats
from npreg.engine.axes import Axis, Kernel, Smooth, plain_terms
from npreg.engine.lanes import compiled
from npreg.engine.sums import Pairs, Sums, estimate_seconds
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.atoms import Gaps
from npreg.smoothing.kernel_means.kernel_terms import KernelTerms
from npreg.smoothing.kernel_means.mean import LOG_FLOOR, conditioning_sample, count_outcomes
from npreg.smoothing.kernel_means.outcome_columns import (
    Columns,
    Matrix,
    blocks_of,
    kernel_matrix,
    on_a_line,
    square_roots,
)

Observed = NDArray[np.float32]
"""What held-out means are compared with, as [row, column]. Each is 0 or 1, so float32 is exact."""

GRID_POINTS = 100  # np's number of quantiles at which a distribution function is judged
_SECONDS_PER_ENTRY = 1e-8  # to build one row of one column

# The constants of np's rule of thumb for a distribution function.
_OUTCOME_REFERENCE = 1.587  # 4^(1/3), the normal reference for a distribution function
_CONDITIONING_REFERENCE = 1.06  # (4/3)^(1/5), that for a density

_NO_ROWS = np.empty((0, 0))  # stands for None in compiled code


class DensityCriterion(Criterion):
    """A criterion on a sample whose variables are the outcomes, then any that condition them."""

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        super().__init__(sample, dimensions)
        self.outcomes = count_outcomes(dimensions)
        self.conditional = self.outcomes < len(dimensions)

    @cached_property
    def given(self) -> Sample:
        """The sample with only its conditioning variables."""
        return conditioning_sample(self.sample, self.outcomes)

    def _held_out(self, kernel: Kernel) -> tuple[KernelTerms, KernelTerms | None]:
        """The numerator of f̂₋ᵢ at each row and, if it is conditional, its denominator."""
        numerator = KernelTerms(self.sample, self.dimensions, kernel, None)
        if not self.conditional:
            return numerator, None
        first = self.outcomes
        return numerator, KernelTerms(self.given, self.dimensions[first:], kernel[first:], None)

    def _with_outcomes(self, gradient: Floats) -> Floats:
        """A gradient in the conditioning variables' bandwidths, with 0 for the outcomes'."""
        return np.concatenate([np.zeros(self.outcomes), gradient])


class LikelihoodCV(DensityCriterion):
    """Σ log f̂₋ᵢ, to be maximised. As in np, only an unconditional density has a floor."""

    maximise = True

    def _log_densities(self, numerator: KernelTerms, denominator: KernelTerms | None) -> Floats:
        """log f̂₋ᵢ at each row."""
        divisor = self.sample.held_out_weight if denominator is None else denominator.values
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(numerator.values / divisor) + numerator.log_scale
        if denominator is None:
            return np.fmax(logs, LOG_FLOOR)
        return logs - denominator.log_scale

    def __call__(self, values: Floats) -> Evaluation:
        numerator, denominator = self._held_out(product_kernel(self.dimensions, values))
        logs = self._log_densities(numerator, denominator)
        weights = self.sample.weights

        def gradient() -> Floats:
            counted = self.conditional | (logs > LOG_FLOOR)  # a row at the floor does not move
            shares = np.divide(weights, numerator.values, out=np.zeros(len(logs)), where=counted)
            if denominator is None:
                return numerator.gradient(shares)
            of_denominator = denominator.gradient(weights / denominator.values)
            return numerator.gradient(shares) - self._with_outcomes(of_denominator)

        if not np.isfinite(logs).all():
            return -math.inf, gradient
        return float(weights @ logs), gradient

    def unit(self, value: float) -> float:
        return len(self.sample)

    def row_losses(self, values: Floats) -> Floats:
        return -self._log_densities(*self._held_out(product_kernel(self.dimensions, values)))


class IntegratedSquareCV(DensityCriterion):
    """(2/n)·Σ f̂₋ᵢ(X_i) − ∫f̂², to be maximised: the negative of the textbook criterion."""

    maximise = True

    def __call__(self, values: Floats) -> Evaluation:
        sample, dimensions = self.sample, self.dimensions
        n = len(sample)
        held_out, _ = self._held_out(product_kernel(dimensions, values))
        convolution = product_kernel(dimensions, values, "convolution")
        convolved = KernelTerms(sample, dimensions, convolution, sample.x.rows)
        # The criterion is linear in the two sets of sums, with these coefficients.
        on_held_out = 2 / sample.held_out_weight * sample.weights / n * np.exp(held_out.log_scale)
        on_convolved = -1 / n * sample.weights / n * np.exp(convolved.log_scale)

        def gradient() -> Floats:
            return held_out.gradient(on_held_out) + convolved.gradient(on_convolved)

        value = float(on_held_out @ held_out.values) + float(on_convolved @ convolved.values)
        return value, gradient


@compiled
def _squared_errors(
    totals: Floats, left_out: Floats, observed: Observed, shares: Floats, adjoint: Floats
) -> float:
    """Σ share·(mean − observed)², where the means are (totals − left_out) over their first column.

    `totals` and `observed` may have one row for all, and `left_out` none. If `adjoint` has rows,
    it gets the derivatives in the totals.
    """
    by_column = np.zeros(observed.shape[1])
    nothing = np.zeros(totals.shape[1])
    for i in range(len(shares)):
        total = totals[min(i, len(totals) - 1)]
        omitted = left_out[i] if len(left_out) else nothing
        wanted = observed[min(i, len(observed) - 1)]
        share = shares[i]
        per_mass = 1 / (total[0] - omitted[0])
        for c in range(len(wanted)):
            by_column[c] += share * ((total[c + 1] - omitted[c + 1]) * per_mass - wanted[c]) ** 2
        if len(adjoint):
            line = adjoint[i]
            by_mass = 0.0
            for c in range(len(wanted)):
                mean = (total[c + 1] - omitted[c + 1]) * per_mass
                line[c + 1] = 2 * share * per_mass * (mean - wanted[c])
                by_mass -= line[c + 1] * mean
            line[0] = by_mass
    return by_column.sum()


class _SquaredColumns(DensityCriterion):
    """Criteria that hold Σ_i w_i Σ_c (observed[i, c] − held-out mean of column c at X_i)²/n.

    The columns are functions of the outcomes, so the cost is that of a regression with
    many responses.
    """

    @abstractmethod
    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Observed]]:
        """Columns and what their means are compared with, as many at a time as fit in memory."""

    def _squares(self, values: Floats) -> Evaluation:
        """The sum of squares over all blocks, and its gradient."""
        first = self.outcomes
        kernel = product_kernel(self.dimensions[first:], values[first:])
        total = 0.0
        earlier_gradient = np.zeros(len(values))
        # Only the last block's gradient waits until it is wanted: waiting keeps a block in memory.
        last_gradient: Callable[[], Floats] = partial(np.zeros, len(values))
        for columns, observed in self._blocks(values):
            earlier_gradient += last_gradient()
            value, last_gradient = self._block_squares(kernel, columns, observed)
            total += value
            if not math.isfinite(total):
                break
        return total, lambda: earlier_gradient + last_gradient()

    def _block_squares(self, kernel: Kernel, columns: Columns, observed: Observed) -> Evaluation:
        """One block's sum of squares, and its gradient. `kernel` is empty if there is no x."""
        sample = self.sample
        weighted = columns.weighted()
        sums = None
        if kernel:
            sums = Sums(self.given.held_out, kernel, weighted)
            totals, left_out = sums.values, _NO_ROWS
        else:
            totals, left_out = sample.total_and_left_out(weighted)
        shares = sample.weights / len(sample)

        def gradient() -> Floats:
            adjoint = np.empty_like(weighted)
            _squared_errors(totals, left_out, observed, shares, adjoint)
            if sums is None:
                return columns.gradient(sample.held_out_total(adjoint))
            by_column = sums.transposed(adjoint)
            of_conditioning = sums.gradient(adjoint)
            return np.concatenate([columns.gradient(by_column), of_conditioning])

        return _squared_errors(totals, left_out, observed, shares, _NO_ROWS), gradient

    def seconds(self, values: Floats) -> float:
        first = self.outcomes
        building = _SECONDS_PER_ENTRY * GRID_POINTS * len(self.sample)
        if not self.conditional:
            return building
        kernel = product_kernel(self.dimensions[first:], values[first:])
        return building + estimate_seconds(self.given.held_out, kernel, plain_terms(GRID_POINTS))


class ConditionalSquareCV(_SquaredColumns):
    """The mean of 2·f̂₋ᵢ(Y_i | X_i) − ∫f̂₋ᵢ(y | X_i)² dy, to be maximised."""

    maximise = True

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Observed]]:
        for columns in square_roots(self.sample, self.dimensions[: self.outcomes], values):
            yield columns, np.zeros((1, columns.count), np.float32)

    def __call__(self, values: Floats) -> Evaluation:
        numerator, denominator = self._held_out(product_kernel(self.dimensions, values))
        assert denominator is not None
        if not denominator.values.all():
            return math.nan, partial(np.zeros, len(values))
        shares = 2 * self.sample.weights / (len(self.sample) * denominator.values)
        shares *= np.exp(numerator.log_scale - denominator.log_scale)
        squares, squares_gradient = self._squares(values)

        def gradient() -> Floats:
            of_denominator = denominator.gradient(shares * numerator.values / denominator.values)
            of_ratio = numerator.gradient(shares) - self._with_outcomes(of_denominator)
            return of_ratio - squares_gradient()

        return float(shares @ numerator.values) - squares, gradient


class _GridBlock(NamedTuple):
    """Some of the points z at which a distribution function is judged."""

    pairs: list[Pairs]  # each outcome's distinct values against its coordinates of z
    indicators: Observed  # 1{Y_i ≤ z}, as [row, point]


class DistributionCV(_SquaredColumns):
    """The mean of (1{Y_i ≤ z} − F̂₋ᵢ(z | X_i))² over rows and np's 100 quantiles z."""

    @cached_property
    def grid(self) -> Floats:
        """The points z, as [point, outcome]: each outcome's quantiles at evenly spaced shares."""
        shares = np.linspace(0, 1, GRID_POINTS)
        weights = self.sample.weights
        columns = []
        for k, dimension in enumerate(self.dimensions[: self.outcomes]):
            column = self.sample.x.rows[:, k]
            if isinstance(dimension, Continuous) and np.ptp(weights) == 0:
                columns.append(np.quantile(column, shares))
            else:  # levels cannot be interpolated, and NumPy takes weights only by this method
                columns.append(np.quantile(column, shares, weights=weights, method="inverted_cdf"))
        return np.column_stack(columns)

    @cached_property
    def _grid_blocks(self) -> list[_GridBlock]:
        points = self.sample.x
        blocks = []
        for span in blocks_of(GRID_POINTS, len(points)):
            pairs = []
            indicators = np.ones((len(points), len(self.grid[span])), np.float32)
            for k, nodes in enumerate(self.grid[span].T):
                distinct, _ = points.distinct(k)
                pairs.append(on_a_line(distinct, nodes))
                indicators *= points.rows[:, [k]] <= nodes
            blocks.append(_GridBlock(pairs, indicators))
        return blocks

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Observed]]:
        first = self.outcomes
        kernel = product_kernel(self.dimensions[:first], values[:first], "integral")
        for pairs, indicators in self._grid_blocks:
            parts = [self._matrix(k, axis, pairs[k]) for k, axis in enumerate(kernel)]
            yield Columns(self.sample, parts), indicators

    def _matrix(self, outcome: int, axis: Axis, pairs: Pairs) -> Matrix:
        """One outcome's integrated kernel, from its values to the nodes."""
        if outcome in self.sample.atoms:
            assert isinstance(axis, Smooth)
            values, nodes = pairs.sources.rows[:, 0], pairs.targets.rows[:, 0]
            gaps = Gaps.for_kernel(self.sample.atoms[outcome], axis, values)
            axis = gaps.kernel(axis)
            pairs = on_a_line(gaps.sources(values), gaps.targets(nodes))
        return partial(kernel_matrix, axis, pairs)

    def __call__(self, values: Floats) -> Evaluation:
        value, gradient = self._squares(values)
        return value / GRID_POINTS, lambda: gradient() / GRID_POINTS


def distribution_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.587·s·n^(−1/rate), or 1.06 for a conditioning variable, and λ = 0."""
    scale = reference_scale(sample.effective_size, dimensions)
    spreads = np.array([d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])
    constants = [_OUTCOME_REFERENCE if d.density else _CONDITIONING_REFERENCE for d in dimensions]
    return scale * spreads * constants
