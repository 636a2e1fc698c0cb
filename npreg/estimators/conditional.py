"""Conditional densities and distribution functions."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.bandwidths.rules import DENSITY_RULES
from npreg.common import Floats
from npreg.data import Block, build_dataset
from npreg.estimators.density.model import OutcomeResults, read_shares
from npreg.estimators.distribution import DISTRIBUTION_RULES
from npreg.fitting.bandwidths import choose
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.kernel_means import Bounds, GradientResults, outcome_problem, read_bounds
from npreg.fitting.options import SharedOptions, read_options
from npreg.plots.conditional import heat_panels
from npreg.plots.view import PlotKind
from npreg.results.base import computes
from npreg.smoothing.kernel_means.criteria import ConditionalSquareCV, DistributionCV, LikelihoodCV
from npreg.smoothing.kernel_means.quantiles import quantiles
from npreg.smoothing.kernel_means.summaries import draw_outcomes

DENSITY_CRITERIA = {"cv.ml": LikelihoodCV, "cv.ls": ConditionalSquareCV}
DISTRIBUTION_CRITERIA = {"cv.ls": DistributionCV}
# A plug-in rule would estimate the curvature of each margin, which is not the conditional's.
CONDITIONAL_RULES = {name: rule for name, rule in DENSITY_RULES.items() if name != "plugin"}


def npcdens(
    formula: str, data: Any, *, bounds: Bounds | None = None, **options: Unpack[SharedOptions]
) -> ConditionalDensityResults:
    """The density of one or more outcomes, given other variables.

        f̂(y | x) = Σ_j w_j · k(y, Y_j) · K(x, X_j) / Σ_j w_j · K(x, X_j),

    where k is the outcomes' product kernel over their Πh (Hall, Racine and Li 2004).

    Parameters
    ----------
    formula
        Such as ``"wage ~ educ + region"`` or ``"wage + hours ~ educ"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bounds
        Known supports of outcomes, such as ``{"wage": (0, None)}``.
    **options
        The shared options; `bwmethod` is ``"cv.ml"`` (the default), ``"cv.ls"`` or a rule of
        thumb. A sequence in `bws` has the outcomes first.

    Examples
    --------
    >>> fit = npcdens("y ~ x", {"y": [0, 1, 2], "x": [0, 1, 2]}, bws=[1, 1])
    >>> fit.predict({"y": [1], "x": [1]}).round(3).tolist()
    [0.313]
    """
    checked, data_options = read_options("npcdens", options, {"bounds": read_bounds(bounds)})
    dataset = build_dataset(formula, data, response="several", **data_options)
    check_not_collinear(dataset, checked)
    problem = outcome_problem("npcdens", dataset, checked, DENSITY_CRITERIA, CONDITIONAL_RULES)
    choice = choose(problem, checked, dataset.index)
    return ConditionalDensityResults(dataset, checked, problem, choice)


def npcdist(
    formula: str, data: Any, **options: Unpack[SharedOptions]
) -> ConditionalDistributionResults:
    """The distribution function of continuous or ordered outcomes, given other variables.

        F̂(y | x) = Σ_j w_j · G(y, Y_j) · K(x, X_j) / Σ_j w_j · K(x, X_j),

    where G is the outcomes' integrated kernel (Li and Racine 2008). `bwmethod` is ``"cv.ls"``
    (the default) or ``"normal-reference"``. A sequence in `bws` has the outcomes first.

    Examples
    --------
    >>> fit = npcdist("y ~ x", {"y": [0, 1, 2], "x": [0, 1, 2]}, bws=[1, 1])
    >>> fit.predict({"y": [1, 1], "x": [1, 2]}).round(3).tolist()
    [0.5, 0.331]
    """
    checked, data_options = read_options("npcdist", options)
    dataset = build_dataset(formula, data, response="several", **data_options)
    check_not_collinear(dataset, checked)
    problem = outcome_problem(
        "npcdist", dataset, checked, DISTRIBUTION_CRITERIA, DISTRIBUTION_RULES, cumulated=True
    )
    choice = choose(problem, checked, dataset.index)
    return ConditionalDistributionResults(dataset, checked, problem, choice)


class JointRowResults(GradientResults):
    """Conditional results whose `predict` takes the outcomes as well as what conditions them."""

    @cached_property
    def block(self) -> Block:
        return self.dataset.response.joined(self.dataset.parts[0])

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"heatmap": heat_panels}


class ConditionalDistributionResults(JointRowResults):
    """The results of `npcdist`."""

    estimator, title, operator = "npcdist", "Conditional Distribution Results", "integral"
    _quantity = "Conditional distribution"


class ConditionalDensityResults(JointRowResults, OutcomeResults):
    """The results of `npcdens`."""

    estimator, title = "npcdens", "Conditional Density Results"
    _quantity = "Conditional density"

    @computes
    def quantile(self, p: Any, new: Any = None) -> pd.DataFrame:
        """The outcomes at which `cdf` reaches `p`: a row per row of `new`, a column per p."""
        shares, cdf = read_shares("p", p), self._one_cdf

        def solve(rows: Floats) -> Floats:
            return np.column_stack([quantiles(cdf, np.full(len(rows), s), rows) for s in shares])

        table = self._table(new, solve, pd.Index(shares, name="p"))
        return table.apply(lambda column: self._decoded(column.to_frame()).iloc[:, 0])

    @computes
    def sample(
        self, new: Any = None, seed: int | np.random.Generator | None = None
    ) -> pd.DataFrame:
        """One random draw of the outcomes for each row of `new`."""
        rng, names = self._generator(seed), pd.Index(self._outcomes.names)
        return self._decoded(self._table(new, lambda x: draw_outcomes(self._mean, x, rng), names))

    def _decoded(self, coded: pd.DataFrame) -> pd.DataFrame:
        return self._outcomes.decode(coded.to_numpy()).set_axis(coded.index)
