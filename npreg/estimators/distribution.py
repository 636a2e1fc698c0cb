"""Kernel estimation of a distribution function."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from npreg.common import Floats, checks_option_names
from npreg.data import build_dataset
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.kernel_means import KernelMeanFit
from npreg.fitting.options import (
    BootstrapScheme,
    ColumnLike,
    ContinuousKernel,
    CovarianceType,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    UnorderedKernel,
    read_options,
)
from npreg.fitting.outcomes import DISTRIBUTION_RULES, MonotoneBandwidthType, outcome_model
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import fit_panels
from npreg.plots.view import View
from npreg.results.base import PlotKinds, Results, computes
from npreg.smoothing.kernel_means.criteria import DistributionCV
from npreg.smoothing.kernel_means.summaries import empirical_distribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STEPS = 2000  # that a plot draws


@checks_option_names
def npudist(
    formula: str,
    data: Any,
    *,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.cdf", "normal-reference"] | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    undersmooth: bool = False,
    bwtype: MonotoneBandwidthType | None = None,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    missing: Missing = "drop",
    cov_type: CovarianceType = "robust",
    bootstrap: BootstrapScheme | None = None,
    nboot: int | None = None,
    block_length: int | None = None,
    seed: int = 0,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> "DistributionResults":
    """The joint distribution function of continuous and ordered variables.

        F̂(x) = Σ_j w_j · G(x, X_j) / n,

    where G is the product of one integrated kernel per variable.

    Parameters
    ----------
    formula
        Such as ``"~ income + age"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bws
        Bandwidths to use as given: by term, in formula order, or a `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.cdf"``.
    nmulti
        The number of starting points of the search.
    guards
        False lets ties, heaps and serial errors mislead the search, as they do in np.
    undersmooth
        Shrink the bandwidths until their bias vanishes.
    bwtype, ckertype, ckerorder
        The smoothing of continuous variables; by default ``"fixed"``, ``"gaussian"`` and 2.
    ukertype, okertype
        The kernels of unordered and of ordered factors.
    weights, cluster
        Sampling weights, and groups that share their errors: a column name, an array or a Series.
    missing
        Whether to drop the rows that lack a term, or to raise an error.
    cov_type, bootstrap, nboot, block_length
        How errors are estimated. A bootstrap is by default ``"wild"``, with 399 draws.
    seed
        The seed of the search and of any bootstrap.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    DistributionResults
        The smooth distribution function, and the empirical one as `ecdf`.

    References
    ----------
    Li, Li and Racine (2017), Cross-validated mixed datatype bandwidth selection for nonparametric
    cumulative distribution/survivor functions, *Econometric Reviews* 36.

    Examples
    --------
    >>> fit = npudist("~ x", {"x": [1, 2, 3, 7]}, bws=[1])
    >>> fit.predict({"x": [2, 5]}).round(3).tolist(), fit.ecdf({"x": [2, 5]}).tolist()
    ([0.375, 0.75], [0.5, 0.75])
    """
    options = read_options(locals(), get_args(MonotoneBandwidthType))
    dataset = build_dataset(
        formula, data, response="none", weights=weights, cluster=cluster, missing=missing
    )
    criteria = {"cv.cdf": DistributionCV}
    model = outcome_model("npudist", dataset, options, criteria, DISTRIBUTION_RULES, cumulated=True)
    return DistributionResults(DistributionFit(model, choose_bandwidths(model)))


class DistributionFit(KernelMeanFit):
    """A joint distribution function."""

    operator = "integral"
    quantity = "Distribution function"

    def empirical(self, rows: Floats) -> Floats:
        """The share of the sample at or below each row."""
        return empirical_distribution(self.sample, rows)


class DistributionResults(Results[DistributionFit]):
    """The results of `npudist`."""

    _title = "Kernel Distribution Results"

    @computes
    def ecdf(self, new: Any = None) -> pd.Series:
        """The empirical distribution function, which the estimate nears as h and λ go to 0."""
        return self._series(self._fit.empirical, new)

    def _plot_kinds(self) -> PlotKinds[DistributionFit]:
        return super()._plot_kinds() | {"fit": _distribution_panels}


def _distribution_panels(fit: DistributionFit, view: View) -> list[Panel]:
    """The smooth estimate, over the empirical one."""
    panels = zip(fit_panels(fit, view), view.axes(), strict=True)
    return [_with_steps(fit, view, panel, axis) for panel, axis in panels]


def _with_steps(fit: DistributionFit, view: View, panel: Panel, axis: int) -> Panel:
    grid, levels = view.grid(axis)
    column = view.block.values[:, axis]
    jumps = np.unique(column[(column >= grid[0]) & (column <= grid[-1])])
    stride = max(math.ceil(len(jumps) / _MOST_STEPS), 1)
    jumps = np.union1d(jumps[::stride], grid[[0, -1]])

    def draw(ax: "Axes") -> None:
        panel.draw(ax)
        x = np.arange(len(jumps)) if levels else jumps
        heights = fit.empirical(view.along(axis, jumps))
        colour = drawing.COLOURS[1]
        ax.step(x, heights, where="post", zorder=2.5, color=colour, lw=0.9, label="Empirical")
        drawing.legend(ax)

    frame = panel.frame.assign(ecdf=fit.empirical(view.along(axis, grid)))
    return replace(panel, frame=frame, draw=draw)
