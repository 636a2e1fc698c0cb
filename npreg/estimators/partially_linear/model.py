"""The call of `npplreg`."""

from typing import Any, Literal

import pandas as pd

from npreg.common import check_choice, checks_option_names
from npreg.data import build_dataset
from npreg.estimators.partially_linear.fit import PartiallyLinearFit
from npreg.estimators.partially_linear.results import PartiallyLinearResults
from npreg.estimators.partially_linear.search import check_something_is_left, choose_regressions
from npreg.fitting.identification import absorbed_by_factors, check_not_collinear
from npreg.fitting.options import (
    BandwidthType,
    BootstrapScheme,
    ColumnLike,
    ContinuousKernel,
    CovarianceType,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
    adopted,
    read_options,
)
from npreg.fitting.semiparametric import check_identified, linear_part


@checks_option_names
def npplreg(
    formula: str,
    data: Any,
    *,
    regtype: Literal["lc", "ll"] | None = None,
    bws: GivenBandwidths | pd.DataFrame | None = None,
    bwmethod: Literal["cv.ls", "cv.aic", RuleOfThumb] | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    undersmooth: bool = False,
    bwtype: BandwidthType | None = None,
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
) -> PartiallyLinearResults:
    """Robinson's partially linear model, y = x′β + g(z) + e.

    β̂ is the least squares fit of y − Ê[y|z] on x − Ê[x|z], where each conditional mean is a
    kernel regression with its own bandwidths. So `bws` may have a row for y and then one for
    each column of x. Standard errors are robust, from the residuals of a bias-corrected fit.
    `cluster` enters both them and the cross-validation, and so moves β̂ too.

    Parameters
    ----------
    formula
        ``"y ~ x1 + x2 | z1 + z2"``. Left of the ``|`` is an ordinary formula, with dummies and
        interactions; g absorbs its intercept.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    regtype
        ``"lc"``, local constant (the default), or ``"ll"``, local linear.
    bws
        Bandwidths to use as given: by term, in formula order, or a `Bandwidth`.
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
    PartiallyLinearResults
        The fit, with β as `params`.

    References
    ----------
    Robinson (1988), Root-N-consistent semiparametric regression, *Econometrica* 56.

    Examples
    --------
    >>> from statsmodels.datasets import ccard
    >>> fit = npplreg("np.log(AVGEXP) ~ OWNRENT + AGE | INCOME", ccard.load().data)
    >>> fit.params.index.tolist(), fit.bandwidth.values.shape
    (['OWNRENT', 'AGE'], (3, 1))
    """
    options = read_options(locals())
    regtype = adopted(bws, "regtype", regtype)
    check_choice("regtype", regtype, (None, "lc", "ll"))
    dataset = build_dataset(
        formula,
        data,
        response="numeric",
        linear="first",
        weights=weights,
        cluster=cluster,
        missing=missing,
    )
    check_identified(dataset)
    check_not_collinear(dataset, options)
    if options.guards:
        absorbed = [n for n in absorbed_by_factors(dataset) if n in linear_part(dataset).names]
        check_something_is_left(absorbed, "Remove a term.")
    with options.working():
        regressions, robinson = choose_regressions(dataset, options, regtype)
    return PartiallyLinearResults(PartiallyLinearFit(regressions, robinson))
