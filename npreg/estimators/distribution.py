"""Kernel estimation of a distribution function."""

from __future__ import annotations

from functools import partial
from typing import Any, Unpack

import pandas as pd

from npreg.data import build_dataset
from npreg.fitting.bandwidths import choose
from npreg.fitting.kernel_means import KernelMeanResults, outcome_problem
from npreg.fitting.options import SharedOptions, read_options
from npreg.plots.conditional import distribution_panels
from npreg.plots.view import PlotKind
from npreg.results.base import computes
from npreg.smoothing.kernel_means.criteria import DistributionCV, distribution_reference
from npreg.smoothing.kernel_means.summaries import empirical_distribution

DISTRIBUTION_RULES = {"normal-reference": distribution_reference}


def npudist(formula: str, data: Any, **options: Unpack[SharedOptions]) -> DistributionResults:
    """The joint distribution function of continuous and ordered variables.

        F̂(x) = Σ_j w_j · G(x, X_j) / n,

    where G is the product of one integrated kernel per variable. `bwmethod` is ``"cv.cdf"``
    (the default) or ``"normal-reference"``.

    Examples
    --------
    >>> fit = npudist("~ x", {"x": [1, 2, 3, 7]}, bws=[1])
    >>> fit.predict({"x": [2, 5]}).round(3).tolist(), fit.ecdf({"x": [2, 5]}).tolist()
    ([0.375, 0.75], [0.5, 0.75])
    """
    checked, data_options = read_options("npudist", options)
    dataset = build_dataset(formula, data, response="none", **data_options)
    criteria = {"cv.cdf": DistributionCV}
    problem = outcome_problem("npudist", dataset, checked, criteria, DISTRIBUTION_RULES, True)
    return DistributionResults(dataset, checked, problem, choose(problem, checked, dataset.index))


class DistributionResults(KernelMeanResults):
    """The results of `npudist`."""

    estimator, title, operator = "npudist", "Kernel Distribution Results", "integral"
    _quantity = "Distribution function"

    @computes
    def ecdf(self, new: Any = None) -> pd.Series:
        """The empirical distribution function, which the estimate nears as h and λ go to 0."""
        return self._series(new, partial(empirical_distribution, self.choice.sample))

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"fit": distribution_panels}
