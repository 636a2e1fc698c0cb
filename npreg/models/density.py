"""Kernel density estimation."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Unpack

import numpy as np

from npreg.common import Floats
from npreg.data import build_dataset
from npreg.methods.density import (
    LOG_FLOOR,
    IntegratedSquareCV,
    LikelihoodCV,
    density_at,
    density_variance,
)
from npreg.methods.rules import normal_reference
from npreg.models.base import Header, KernelResults
from npreg.models.options import SharedOptions, read_options
from npreg.models.selection import Problem, choose, make_dimensions, make_sample
from npreg.results.prediction import Pointwise


def npudens(formula: str, data: Any, **options: Unpack[SharedOptions]) -> DensityResults:
    """The joint density of continuous, unordered and ordered variables.

    f̂(x) = Σ_j w_j · K(x, X_j) / (n · Πh), with K a product of one kernel per variable.
    """
    checked, data_options = read_options("npudens", options)
    dataset = build_dataset(formula, data, response="none", **data_options)
    block = dataset.parts[0]
    problem = Problem(
        "npudens",
        block.variables,
        make_dimensions(dataset, block.variables, block.values, checked, density=True),
        make_sample(dataset, block.variables, block.values, dataset.response.values),
        {"cv.ml": LikelihoodCV, "cv.ls": IntegratedSquareCV},
        {"normal-reference": normal_reference},
    )
    return DensityResults(dataset, checked, problem, choose(problem, checked, dataset.index))


class DensityResults(KernelResults):
    """The results of `npudens`."""

    estimator, title = "npudens", "Kernel Density Results"

    def _estimate(self, rows: Floats) -> Floats:
        return density_at(self.sample, self.kernel, rows)

    def _pointwise(self, rows: Floats) -> Pointwise:
        mean = self._estimate(rows)
        se = np.sqrt(density_variance(self.sample, self.kernel, rows))
        return Pointwise(mean, se, mean, se, np.inf, lambda: np.diag(se**2), (0.0, np.inf))

    @cached_property
    def llf(self) -> float:
        """The log-likelihood Σ w·log f̂(X_i)."""
        logs = np.log(np.maximum(self._fitted, np.exp(LOG_FLOOR)))
        return float(self.sample.weights @ logs)

    def _header(self) -> Header:
        return [*super()._header(), ("Log-Likelihood", self.llf)]
