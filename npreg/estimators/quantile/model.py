"""The call of `npqreg`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from npreg.common import checks_option_names
from npreg.data import build_dataset
from npreg.estimators.quantile.fit import QuantileFit
from npreg.estimators.quantile.results import QuantileResults
from npreg.fitting.bandwidths import choose_bandwidths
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
from npreg.fitting.outcomes import (
    MonotoneBandwidthType,
    conditional_distribution_model,
    read_probabilities,
)


@checks_option_names
def npqreg(
    formula: str,
    data: Any,
    *,
    tau: float | Sequence[float] = 0.5,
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
) -> QuantileResults:
    """Conditional quantiles of a continuous response: the y at which F̂(y | x) = τ.

    F̂ is the estimate of `npcdist`. All quantiles come from the one F̂, so they never cross.

    Parameters
    ----------
    formula
        Such as ``"wage ~ educ + region"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    tau
        One probability, or several.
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
    QuantileResults
        The quantiles. With several `tau`, its tables have a column for each.

    References
    ----------
    Li, Lin and Racine (2013), Optimal bandwidth selection for nonparametric conditional
    distribution and quantile functions, *Journal of Business and Economic Statistics* 31.

    Examples
    --------
    >>> data = {"y": [0, 1, 2], "x": [0, 1, 2]}
    >>> npqreg("y ~ x", data, tau=[0.25, 0.5], bws=[1, 1]).predict({"x": [1]}).round(2)
    tau  0.25  0.50
    0    0.14   1.0
    """
    options = read_options(locals(), get_args(MonotoneBandwidthType))
    taus = read_probabilities("tau", tau)
    if len(set(taus)) < len(taus):
        raise ValueError(f"tau repeats a value: {tau!r}.")
    dataset = build_dataset(
        formula, data, response="any", weights=weights, cluster=cluster, missing=missing
    )
    if (response := dataset.response.variables[0]).kind != "continuous":
        raise ValueError(
            f"npqreg needs a continuous response, but {response.name!r} is a factor. Use npcdens "
            "and its quantile method, or npconmode."
        )
    check_not_collinear(dataset, options)
    model = conditional_distribution_model("npqreg", dataset, options)
    fit = QuantileFit(model, choose_bandwidths(model), taus.tolist(), several=np.ndim(tau) > 0)
    return QuantileResults(fit)
