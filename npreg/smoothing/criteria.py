"""Criteria for local regression: least-squares cross-validation and the corrected AIC."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Dimension, product_kernel
from npreg.common import Floats
from npreg.engine.axes import own_gradient, own_weight
from npreg.engine.sums import Pairs, Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.local import EMPTY, Column, Solution, local_design

# An exact fit leaves only rounding error, which the search must not mistake for progress.
_NOISE_FLOOR = 1e-12  # of the response's variance
_LEAST_MSE = 1e-12  # of that floor; it keeps the logarithm of an exact fit's error finite
_TINY = 1e-300  # does the same for a constant response


class CentredColumns(NamedTuple):
    """A constant, any covariates and last the centred response, with the mean that it lost."""

    columns: Floats
    response_mean: float


def with_constant(sample: Sample) -> CentredColumns:
    """The sample's `y` with a constant in front, and with its last column centred."""
    columns = np.column_stack([np.ones(len(sample)), sample.y])
    response_mean = float(np.average(columns[:, -1], weights=sample.weights))
    columns[:, -1] -= response_mean
    return CentredColumns(columns, response_mean)


class _LocalCriterion(Criterion):
    """A criterion that fits a local regression on `columns` at every row of the sample."""

    def __init__(
        self, sample: Sample, dimensions: Sequence[Dimension], columns: tuple[Column, ...]
    ) -> None:
        super().__init__(sample, dimensions)
        self.design = local_design(columns)
        self.terms = self.design.terms
        covariates = with_constant(sample).columns
        self.response = covariates[:, -1].copy()
        self.values = self.design.values(covariates, sample.weights)
        self.selectors = self.design.selector((), covariates[:, :-1])[:, None]
        variance = float(np.average(self.response**2, weights=sample.weights))
        self.noise_floor = _NOISE_FLOOR * variance

    def fit(self, pairs: Pairs, values: Floats) -> tuple[Sums, Solution]:
        """The kernel sums over these pairs at the bandwidths `values`, and the fit from them."""
        sums = Sums(pairs, product_kernel(self.dimensions, values), self.values, self.terms)
        return sums, self.design.solve(sums.values, self.selectors)


class LeastSquaresCV(_LocalCriterion):
    """The mean of (y − m̂₋ᵢ(x))². A row with no neighbours is predicted by the others' mean."""

    def __call__(self, values: Floats) -> Evaluation:
        sample = self.sample
        sums, solution = self.fit(sample.held_out, values)
        residuals = self.response - solution.estimates[:, 0]
        empty = solution.status == EMPTY
        if empty.any():
            others = sample.held_out_total(sample.weights * self.response) / sample.held_out_weight
            residuals[empty] = (self.response - others)[empty]
        weighted = sample.weights * residuals / len(sample)

        def gradient() -> Floats:
            by_fit = np.where(empty, 0.0, -2 * weighted)  # the derivative in each fitted value
            dual = solution.duals[:, 0]
            return sums.gradient(self.design.adjoint(dual, solution.coefficients, 1.0, by_fit))

        return float(weighted @ residuals), gradient

    def unit(self, value: float) -> float:
        return abs(value) + self.noise_floor


class CorrectedAic(_LocalCriterion):
    """Hurvich, Simonoff and Tsai's log MSE + (1 + T/n)/(1 − (T + 2)/n), T the smoother's trace."""

    can_hold_out_groups = False

    def __call__(self, values: Floats) -> Evaluation:
        sample = self.sample
        n = len(sample)
        sums, solution = self.fit(sample.at(sample.x.rows), values)
        dual = solution.duals[:, 0].copy()
        residuals = self.response - solution.estimates[:, 0]
        kernel_at_row = own_weight(sums.kernel, sample.x.rows)
        diagonal_weight = sample.weights * kernel_at_row * np.exp(-sums.log_scale)
        leverage = diagonal_weight * (dual * self.selectors[:, 0]).sum(axis=1)
        mse = float(sample.weights @ residuals**2) / n + _LEAST_MSE * self.noise_floor + _TINY
        trace = float(leverage.sum())

        def gradient() -> Floats:
            # The criterion's derivatives in the trace and in each fitted value.
            by_trace = (2 * n - 2) / (n - trace - 2) ** 2
            by_fit = -2 * sample.weights * residuals / (n * mse)
            adjoint = self.design.adjoint(dual, solution.coefficients, 1.0, by_fit)
            adjoint += self.design.adjoint(dual, dual, 0.0, by_trace * diagonal_weight)
            through_diagonal = own_gradient(sums.kernel, sample.x.rows, by_trace * leverage)
            return sums.gradient(adjoint) + through_diagonal

        if not 0 < trace < n - 2:
            return math.nan, gradient
        return math.log(mse) + (n + trace) / (n - trace - 2), gradient

    def unit(self, value: float) -> float:
        return 1.0
