"""Cross-validation for densities and distribution functions, conditional or not."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from npreg.common import Floats
from npreg.engine.axes import Kernel, plain_terms
from npreg.engine.sums import Sums, estimate_seconds
from npreg.methods.bandwidths.criterion import Criterion, Evaluation
from npreg.methods.bandwidths.dimensions import Continuous, Dimension, product_kernel, rate
from npreg.methods.densities.estimator import LOG_FLOOR, conditioning_sample, count_outcomes
from npreg.methods.densities.kernel_terms import KernelTerms
from npreg.methods.densities.outcome_columns import Columns, blocks_of, kernel_matrix, square_roots
from npreg.methods.sample import Sample

GRID_POINTS = 100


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


class _SquaredColumns(DensityCriterion):
    """Criteria that hold Σ_i w_i Σ_c (target[i, c] − the held-out mean of column c at X_i)²/n.

    The columns are functions of the outcomes, so the cost is that of a regression with
    many responses.
    """

    @abstractmethod
    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Floats | float]]:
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

    def _block_squares(
        self, kernel: Kernel, columns: Columns, target: Floats | float
    ) -> tuple[float, Callable[[], Floats]]:
        sample, weights = self.sample, self.sample.weights
        weighted = np.empty((len(sample), 1 + columns.values.shape[1]))
        weighted[:, 0] = weights
        np.multiply(weights[:, None], columns.values, out=weighted[:, 1:])
        sums = Sums(self.given.held_out, kernel, weighted) if kernel else None
        totals = sums.values if sums else sample.held_out_total(weighted)
        if not totals[:, 0].all():
            return math.nan, np.zeros(len(self.dimensions)).copy
        means = totals[:, 1:] / totals[:, :1]
        errors = means - target

        def gradient() -> Floats:
            adjoint = np.empty_like(weighted)
            scale = 2 * weights / (len(sample) * totals[:, 0])
            np.multiply(errors, scale[:, None], out=adjoint[:, 1:])
            adjoint[:, 0] = -np.vecdot(adjoint[:, 1:], means)
            back = sums.transposed(adjoint) if sums else sample.held_out_total(adjoint)
            by_given = sums.gradient(adjoint) if sums else np.empty(0)
            return np.concatenate([columns.gradient(back[:, 1:], weights), by_given])

        return float(weights @ np.vecdot(errors, errors)) / len(sample), gradient

    def seconds(self, values: Floats) -> float:
        first, building = self.outcomes, 1e-8 * GRID_POINTS * len(self.sample)
        if not self.conditional:
            return building
        kernel = product_kernel(self.dimensions[first:], values[first:])
        return building + estimate_seconds(self.given.held_out, kernel, plain_terms(GRID_POINTS))


class ConditionalSquareCV(_SquaredColumns):
    """The mean of 2·f̂₋ᵢ(Y_i | X_i) − ∫f̂₋ᵢ(y | X_i)² dy, to be maximised."""

    maximise = True

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Floats | float]]:
        for columns in square_roots(self.sample.x, self.dimensions[: self.outcomes], values):
            yield columns, 0.0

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
    """The mean of (1{Y_i ≤ z} − F̂₋ᵢ(z | X_i))² over rows and np's 100 quantiles z.

    With `split_ties`, a measured Y_i equal to z counts as half below it, as it does in F̂.
    """

    def __init__(
        self, sample: Sample, dimensions: Sequence[Dimension], split_ties: bool = False
    ) -> None:
        super().__init__(sample, dimensions)
        self.split_ties = split_ties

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
    def _below(self) -> np.ndarray:
        outcomes = self.sample.x.rows[:, None, : self.outcomes]
        below = np.logical_and.reduce(outcomes <= self.grid, 2)
        if not self.split_ties:
            return below
        tied = (outcomes == self.grid) & self.sample.x.continuous[: self.outcomes]
        return np.ldexp(below, -tied.sum(axis=2, dtype=np.int8))

    def _blocks(self, values: Floats) -> Iterator[tuple[Columns, Floats | float]]:
        first, points = self.outcomes, self.sample.x
        kernel = product_kernel(self.dimensions[:first], values[:first], "integral")
        for span in blocks_of(GRID_POINTS, len(points)):
            parts = [
                kernel_matrix(axis, self.grid[span, k], *points.distinct(k))
                for k, axis in enumerate(kernel)
            ]
            yield Columns(parts), self._below[:, span]

    def __call__(self, values: Floats) -> Evaluation:
        value, gradient = self._squares(values)
        return value / GRID_POINTS, lambda: gradient() / GRID_POINTS


def distribution_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.587·s·n^(−1/rate), or 1.06 for a conditioning variable, and λ = 0."""
    scale = sample.effective_size ** (-1 / rate(dimensions))
    spreads = np.array([d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])
    return scale * spreads * [1.587 if d.density else 1.06 for d in dimensions]
