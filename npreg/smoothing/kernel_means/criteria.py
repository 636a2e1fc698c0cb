"""Cross-validation for densities and distribution functions, conditional or not."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Continuous, Dimension, product_kernel, rate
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

Targets = NDArray[np.float32]

GRID_POINTS = 100
_NO_ROWS = np.empty((0, 0))


class DensityCriterion(Criterion):
    """A criterion on a sample whose variables are the outcomes, then any that condition them."""

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        super().__init__(sample, dimensions)
        self.outcomes = count_outcomes(dimensions)
        self.conditional = self.outcomes < len(dimensions)

    @cached_property
    def given(self) -> Sample:
        return conditioning_sample(self.sample, self.outcomes)

    def _held_out(self, kernel: Kernel) -> tuple[KernelTerms, KernelTerms | None]:
        """The sums above and, if there are conditioning variables, below f̂₋ᵢ."""
        above, first = KernelTerms(self.sample, self.dimensions, kernel, None), self.outcomes
        if not self.conditional:
            return above, None
        return above, KernelTerms(self.given, self.dimensions[first:], kernel[first:], None)

    def _with_outcomes(self, gradient: Floats) -> Floats:
        return np.concatenate([np.zeros(self.outcomes), gradient])


class LikelihoodCV(DensityCriterion):
    """Σ log f̂₋ᵢ, to be maximised. As in np, only an unconditional density has a floor."""

    maximise = True

    def _logs(self, above: KernelTerms, below: KernelTerms | None) -> Floats:
        total = below.values if below else self.sample.held_out_weight
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(above.values / total) + above.log_scale
        return logs - below.log_scale if below else np.fmax(logs, LOG_FLOOR)

    def __call__(self, values: Floats) -> Evaluation:
        above, below = self._held_out(product_kernel(self.dimensions, values))
        logs, weights = self._logs(above, below), self.sample.weights

        def gradient() -> Floats:
            counted = self.conditional | (logs > LOG_FLOOR)
            shares = np.divide(weights, above.values, out=np.zeros(len(logs)), where=counted)
            fall = self._with_outcomes(below.gradient(weights / below.values)) if below else 0.0
            return above.gradient(shares) - fall

        return float(weights @ logs) if np.isfinite(logs).all() else -math.inf, gradient

    def unit(self, value: float) -> float:
        return len(self.sample)

    def row_losses(self, values: Floats) -> Floats:
        return -self._logs(*self._held_out(product_kernel(self.dimensions, values)))


class IntegratedSquareCV(DensityCriterion):
    """(2/n)·Σ f̂₋ᵢ(X_i) − ∫f̂², to be maximised: the negative of the textbook criterion."""

    maximise = True

    def __call__(self, values: Floats) -> Evaluation:
        sample, dimensions, n = self.sample, self.dimensions, len(self.sample)
        convolved = product_kernel(dimensions, values, "convolution")
        parts = [
            (self._held_out(product_kernel(dimensions, values))[0], 2 / sample.held_out_weight),
            (KernelTerms(sample, dimensions, convolved, sample.x.rows), np.full(n, -1 / n)),
        ]
        terms = [(s, share * sample.weights / n * np.exp(s.log_scale)) for s, share in parts]
        value = sum(float(adjoint @ sums.values) for sums, adjoint in terms)
        return value, lambda: np.sum([sums.gradient(adjoint) for sums, adjoint in terms], axis=0)


@compiled
def _squared_errors(
    totals: Floats, own: Floats, target: Targets, shares: Floats, adjoint: Floats
) -> float:
    """Σ share·(mean − target)², where the means are (totals − own) over their first column.

    `totals` and `target` may have one row for all, and `own` none. If `adjoint` has rows, it
    gets the derivatives in the totals.
    """
    by_column, nothing = np.zeros(target.shape[1]), np.zeros(totals.shape[1])
    for i in range(len(shares)):
        whole, part = totals[min(i, len(totals) - 1)], own[i] if len(own) else nothing
        wanted, share = target[min(i, len(target) - 1)], shares[i]
        per_mass = 1 / (whole[0] - part[0])
        for c in range(len(wanted)):
            by_column[c] += share * ((whole[c + 1] - part[c + 1]) * per_mass - wanted[c]) ** 2
        if len(adjoint):
            line, by_mass = adjoint[i], 0.0
            for c in range(len(wanted)):
                mean = (whole[c + 1] - part[c + 1]) * per_mass
                line[c + 1] = 2 * share * per_mass * (mean - wanted[c])
                by_mass -= line[c + 1] * mean
            line[0] = by_mass
    return by_column.sum()


class _SquaredColumns(DensityCriterion):
    """Criteria that hold Σ_i w_i Σ_c (target[i, c] − the held-out mean of column c at X_i)²/n.

    The columns are functions of the outcomes, so the cost is that of a regression with
    many responses.
    """

    @abstractmethod
    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Targets]]:
        """Columns and their targets, as many at a time as fit in memory."""

    def _squares(self, values: Floats) -> Evaluation:
        first = self.outcomes
        kernel = product_kernel(self.dimensions[first:], values[first:])
        total, gradient = 0.0, np.zeros(len(values))
        pending: Callable[[], Floats] = np.zeros(len(values)).copy
        for block in self._blocks(values):
            gradient += pending()  # an earlier block cannot wait: it would stay in memory
            value, pending = self._block_squares(kernel, *block)
            total += value
            if not math.isfinite(total):
                break
        return total, lambda: gradient + pending()

    def _block_squares(self, kernel: Kernel, columns: Columns, target: Targets) -> Evaluation:
        sample, weighted = self.sample, columns.weighted()
        sums = Sums(self.given.held_out, kernel, weighted) if kernel else None
        parts = (sums.values, _NO_ROWS) if sums else sample.total_and_own(weighted)
        squares = partial(_squared_errors, *parts, target, sample.weights / len(sample))

        def gradient() -> Floats:
            squares(adjoint := np.empty_like(weighted))
            back = sums.transposed(adjoint) if sums else sample.held_out_total(adjoint)
            by_given = sums.gradient(adjoint) if sums else np.empty(0)
            return np.concatenate([columns.gradient(back), by_given])

        return squares(_NO_ROWS), gradient

    def seconds(self, values: Floats) -> float:
        first, building = self.outcomes, 1e-8 * GRID_POINTS * len(self.sample)
        if not self.conditional:
            return building
        kernel = product_kernel(self.dimensions[first:], values[first:])
        return building + estimate_seconds(self.given.held_out, kernel, plain_terms(GRID_POINTS))


class ConditionalSquareCV(_SquaredColumns):
    """The mean of 2·f̂₋ᵢ(Y_i | X_i) − ∫f̂₋ᵢ(y | X_i)² dy, to be maximised."""

    maximise = True

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Targets]]:
        for columns in square_roots(self.sample, self.dimensions[: self.outcomes], values):
            yield columns, np.zeros((1, columns.count), np.float32)

    def __call__(self, values: Floats) -> Evaluation:
        above, below = self._held_out(product_kernel(self.dimensions, values))
        assert below
        if not below.values.all():
            return math.nan, np.zeros(len(values)).copy
        shares = 2 * self.sample.weights / (len(self.sample) * below.values)
        shares *= np.exp(above.log_scale - below.log_scale)
        squares, squares_gradient = self._squares(values)

        def gradient() -> Floats:
            fall = self._with_outcomes(below.gradient(shares * above.values / below.values))
            return above.gradient(shares) - fall - squares_gradient()

        return float(shares @ above.values) - squares, gradient


class DistributionCV(_SquaredColumns):
    """The mean of (1{Y_i ≤ z} − F̂₋ᵢ(z | X_i))² over rows and np's 100 quantiles z."""

    @cached_property
    def grid(self) -> Floats:
        shares, weights = np.linspace(0, 1, GRID_POINTS), self.sample.weights
        columns = [
            np.quantile(column, shares)
            if isinstance(dimension, Continuous) and not np.ptp(weights)
            else np.quantile(column, shares, weights=weights, method="inverted_cdf")
            for dimension, column in zip(self.dimensions[: self.outcomes], self.sample.x.rows.T)  # noqa: B905
        ]
        return np.column_stack(columns)

    @cached_property
    def _nodes(self) -> list[tuple[list[Pairs], Targets]]:
        """For each block of the grid: each outcome's values against it, and the indicators."""
        points, blocks = self.sample.x, []
        for span in blocks_of(GRID_POINTS, len(points)):
            pairs, below = [], np.ones((len(points), len(self.grid[span])), np.float32)
            for k, nodes in enumerate(self.grid[span].T):
                pairs.append(on_a_line(points.distinct(k)[0], nodes))
                below *= points.rows[:, [k]] <= nodes
            blocks.append((pairs, below))
        return blocks

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Targets]]:
        first = self.outcomes
        kernel = product_kernel(self.dimensions[:first], values[:first], "integral")
        for pairs, below in self._nodes:
            parts = [self._matrix(k, axis, pairs[k]) for k, axis in enumerate(kernel)]
            yield Columns(self.sample, parts), below

    def _matrix(self, outcome: int, axis: Axis, pairs: Pairs) -> Matrix:
        """One outcome's integrated kernel, from its values to the nodes."""
        if outcome in self.sample.atoms:
            assert isinstance(axis, Smooth)
            values, nodes = pairs.sources.rows[:, 0], pairs.targets.rows[:, 0]
            gaps = Gaps.for_kernel(self.sample.atoms[outcome], axis, values)
            axis, pairs = gaps.kernel(axis), on_a_line(gaps.sources(values), gaps.targets(nodes))
        return partial(kernel_matrix, axis, pairs)

    def __call__(self, values: Floats) -> Evaluation:
        value, gradient = self._squares(values)
        return value / GRID_POINTS, lambda: gradient() / GRID_POINTS


def distribution_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.587·s·n^(−1/rate), or 1.06 for a conditioning variable, and λ = 0."""
    scale = sample.effective_size ** (-1 / rate(dimensions))
    spreads = np.array([d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])
    return scale * spreads * [1.587 if d.density else 1.06 for d in dimensions]
