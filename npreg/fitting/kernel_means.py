"""The fit of anything that rests on a kernel-weighted mean: a density, or its integral."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import ClassVar, Literal

import numpy as np

from npreg.common import Bools, Floats, nan_where
from npreg.data import Block
from npreg.fitting.fit import Fit
from npreg.fitting.outcomes import outcomes_of, require_order
from npreg.inference.kernel_means import KernelEstimate, KernelMeanInference, one_row_variance
from npreg.outputs.prediction import Pointwise
from npreg.smoothing.kernel_means.mean import LOG_FLOOR, KernelMean
from npreg.smoothing.kernel_means.quantiles import KernelQuantile


class KernelMeanFit(Fit):
    """A density or, under the `operator` "integral", a distribution function."""

    operator: ClassVar[Literal["normal", "integral"]] = "normal"

    @cached_property
    def mean(self) -> KernelMean:
        return KernelMean(self.sample, self.model.dimensions, self.selection.values, self.operator)

    @property
    def outcomes(self) -> Block:
        return outcomes_of(self.dataset)

    def estimate(self, rows: Floats) -> Floats:
        return self.mean.estimate(rows)

    def pointwise(self, rows: Floats) -> Pointwise:
        return self.pointwise_of(self.mean, rows)

    def pointwise_of(
        self, estimand: KernelEstimate, rows: Floats, axis: int | None = None
    ) -> Pointwise:
        """A mean or a quantile, or its gradient along `axis`, with what its interval needs.

        The interval rests on the bias-corrected refit, or on the plain estimate where that refit
        is not `correctable`. A mean's interval also counts one more row at the point, so that it
        does not shrink to nothing where there are no data.
        """
        cov_type, resampler = self.options.cov_type, self.options.resampler
        inference = KernelMeanInference(estimand, axis, cov_type, resampler)
        estimate = estimand.estimate(rows, axis)
        variance = nan_where(~np.isfinite(estimate), inference.at(rows))
        corrected, corrected_variance = estimate, variance
        if cov_type != "asymptotic":
            refit = estimand.bias_corrected()
            inference = KernelMeanInference(refit, axis, cov_type, resampler)
            corrected, corrected_variance = refit.estimate(rows, axis), inference.at(rows)
            usable = self.correctable(rows) & np.isfinite(corrected + corrected_variance)
            corrected = np.where(usable, corrected, estimate)
            corrected_variance = np.where(usable, corrected_variance, variance)
            if axis is None and isinstance(refit, KernelMean):
                corrected_variance = corrected_variance + one_row_variance(refit, rows)
        return Pointwise(
            estimate,
            np.sqrt(variance),
            corrected,
            np.sqrt(corrected_variance),
            inference.df,
            partial(inference.covariance, rows),
            self._possible_values(estimand, axis),
        )

    def correctable(self, rows: Floats) -> Bools:
        """The rows at which the bias-corrected estimate can be trusted."""
        return np.ones(len(rows), dtype=bool)

    def _possible_values(self, estimand: KernelEstimate, axis: int | None) -> tuple[float, float]:
        """The range to which intervals are cut."""
        if axis is not None:
            return -math.inf, math.inf
        if isinstance(estimand, KernelQuantile):
            return estimand.support
        continuous = any(variable.kind == "continuous" for variable in self.outcomes.variables)
        is_density = continuous and estimand.operator == "normal"
        return 0.0, math.inf if is_density else 1.0

    # What a density gives besides.

    @cached_property
    def log_likelihood(self) -> float:
        logs = np.log(np.maximum(self.fitted, np.exp(LOG_FLOOR)))
        return float(self.dataset.weights @ logs)

    def distribution_function(self) -> KernelMean:
        """The integral of the density, at its own bandwidths."""
        require_order("A distribution function", self.outcomes)
        return self.mean.with_operator("integral")

    def invertible_distribution_function(self) -> KernelMean:
        """`distribution_function`, which has quantiles only if it is of one variable."""
        if len(names := self.outcomes.names) > 1:
            raise ValueError(f"Quantiles are for one variable, but this density is of {names}.")
        return self.distribution_function()

    def generator(self, seed: int | np.random.Generator | None) -> np.random.Generator:
        """The source of random draws from the density."""
        if self.options.ckerorder > 2 or self.options.bwtype == "generalized_nn":
            raise ValueError(
                "Only a true density can be sampled. With ckerorder above 2 the estimate can be "
                "negative, and with bwtype='generalized_nn' it does not integrate to 1."
            )
        return self._unseeded_generator if seed is None else np.random.default_rng(seed)

    @cached_property
    def _unseeded_generator(self) -> np.random.Generator:
        """For calls that give no seed: its draws are new each time, yet the same in every run."""
        return np.random.default_rng(self.options.seed)
