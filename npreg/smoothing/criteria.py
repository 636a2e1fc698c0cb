"""Criteria for local regression: least-squares cross-validation and the corrected AIC."""

import math
from collections.abc import Sequence

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Dimension, product_kernel
from npreg.common import Floats
from npreg.engine.axes import own_gradient, own_weight
from npreg.engine.sums import Pairs, Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.local import EMPTY, Column, Solution, local_design


def with_constant(sample: Sample) -> tuple[Floats, float]:
    """A constant, the covariates and the centred response (the last of `y`); and the centre."""
    columns = np.column_stack([np.ones(len(sample)), sample.y])
    centre = float(np.average(columns[:, -1], weights=sample.weights))
    columns[:, -1] -= centre
    return columns, centre


class _LocalCriterion(Criterion):
    def __init__(
        self, sample: Sample, dimensions: Sequence[Dimension], columns: tuple[Column, ...]
    ) -> None:
        super().__init__(sample, dimensions)
        self.design = local_design(columns)
        covariates, _ = with_constant(sample)
        self.response, self.terms = covariates[:, -1].copy(), self.design.terms
        self.values = self.design.values(covariates, sample.weights)
        self.selectors = self.design.selector((), covariates[:, :-1])[:, None]
        # An exact fit leaves only rounding error, which is no progress to chase.
        self.noise_floor = 1e-12 * float(np.average(self.response**2, weights=sample.weights))

    def fit(self, pairs: Pairs, values: Floats) -> tuple[Sums, Solution]:
        sums = Sums(pairs, product_kernel(self.dimensions, values), self.values, self.terms)
        return sums, self.design.solve(sums.values, self.selectors)


class LeastSquaresCV(_LocalCriterion):
    """The mean of (y − m̂₋ᵢ(x))². A row with no neighbours is predicted by the others' mean."""

    def __call__(self, values: Floats) -> Evaluation:
        sample = self.sample
        sums, solution = self.fit(sample.held_out, values)
        residuals, empty = self.response - solution.estimates[:, 0], solution.status == EMPTY
        if empty.any():
            others = sample.held_out_total(sample.weights * self.response) / sample.held_out_weight
            residuals[empty] = (self.response - others)[empty]
        weighted = sample.weights * residuals / len(sample)

        def gradient() -> Floats:
            shares = np.where(empty, 0.0, -2 * weighted)
            dual = solution.duals[:, 0]
            return sums.gradient(self.design.adjoint(dual, solution.coefficients, 1.0, shares))

        return float(weighted @ residuals), gradient

    def unit(self, value: float) -> float:
        return abs(value) + self.noise_floor


class CorrectedAic(_LocalCriterion):
    """Hurvich, Simonoff and Tsai's log MSE + (1 + T/n)/(1 − (T + 2)/n), T the smoother's trace."""

    holds_out = False

    def __call__(self, values: Floats) -> Evaluation:
        sample, n = self.sample, len(self.sample)
        sums, solution = self.fit(sample.at(sample.x.rows), values)
        dual = solution.duals[:, 0].copy()
        residuals = self.response - solution.estimates[:, 0]
        own = sample.weights * own_weight(sums.kernel, sample.x.rows) * np.exp(-sums.log_scale)
        leverage = own * (dual * self.selectors[:, 0]).sum(axis=1)
        mse = float(sample.weights @ residuals**2) / n + 1e-12 * self.noise_floor + 1e-300
        trace = float(leverage.sum())

        def gradient() -> Floats:
            by_trace = (2 * n - 2) / (n - trace - 2) ** 2
            by_fit = -2 * sample.weights * residuals / (n * mse)
            adjoint = self.design.adjoint(dual, solution.coefficients, 1.0, by_fit)
            adjoint += self.design.adjoint(dual, dual, 0.0, by_trace * own)
            diagonal = own_gradient(sums.kernel, sample.x.rows, by_trace * leverage)
            return sums.gradient(adjoint) + diagonal

        valid = 0 < trace < n - 2
        return math.log(mse) + (n + trace) / (n - trace - 2) if valid else math.nan, gradient

    def unit(self, value: float) -> float:
        return 1.0
