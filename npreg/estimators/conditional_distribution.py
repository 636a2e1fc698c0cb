"""Conditional distribution functions."""

from typing import Any, Literal, get_args

from npreg.common import checks_option_names
from npreg.data import build_dataset
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.conditional import ConditionalFit
from npreg.fitting.identification import check_not_collinear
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
from npreg.fitting.outcomes import MonotoneBandwidthType, conditional_distribution_model
from npreg.plots.conditional import heat_panels
from npreg.results.base import PlotKinds
from npreg.results.kernel_means import ConditionalResults


@checks_option_names
def npcdist(
    formula: str,
    data: Any,
    *,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ls", "normal-reference"] | None = None,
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
) -> "ConditionalDistributionResults":
    """The distribution function of continuous or ordered outcomes, given other variables.

        F̂(y | x) = Σ_j w_j · G(y, Y_j) · K(x, X_j) / Σ_j w_j · K(x, X_j),

    where G is the outcomes' integrated kernel.

    Parameters
    ----------
    formula
        Such as ``"wage ~ educ + region"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bws
        Bandwidths to use as given: by term, in formula order with the outcomes first, or a
        `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.ls"``.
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
    ConditionalDistributionResults
        The distribution, whose `predict` takes the outcomes as well as what conditions them.

    References
    ----------
    Li and Racine (2008), Nonparametric estimation of conditional CDF and quantile functions with
    mixed categorical and continuous data, *Journal of Business and Economic Statistics* 26.

    Examples
    --------
    >>> fit = npcdist("y ~ x", {"y": [0, 1, 2], "x": [0, 1, 2]}, bws=[1, 1])
    >>> fit.predict({"y": [1, 1], "x": [1, 2]}).round(3).tolist()
    [0.5, 0.331]
    """
    options = read_options(locals(), get_args(MonotoneBandwidthType))
    dataset = build_dataset(
        formula, data, response="several", weights=weights, cluster=cluster, missing=missing
    )
    check_not_collinear(dataset, options)
    model = conditional_distribution_model("npcdist", dataset, options)
    fit = ConditionalDistributionFit(model, choose_bandwidths(model))
    return ConditionalDistributionResults(fit)


class ConditionalDistributionFit(ConditionalFit):
    """A conditional distribution function."""

    operator = "integral"
    quantity = "Conditional distribution"


class ConditionalDistributionResults(ConditionalResults[ConditionalDistributionFit]):
    """The results of `npcdist`."""

    _title = "Conditional Distribution Results"

    def _plot_kinds(self) -> PlotKinds[ConditionalDistributionFit]:
        return super()._plot_kinds() | {"heatmap": heat_panels}
