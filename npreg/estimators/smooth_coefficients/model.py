"""The call of `npscoef`."""

from typing import Any, Literal

import numpy as np

from npreg.common import checks_option_names
from npreg.data import build_dataset
from npreg.estimators.smooth_coefficients.fit import SmoothCoefficientFit
from npreg.estimators.smooth_coefficients.results import SmoothCoefficientResults
from npreg.estimators.smooth_coefficients.smoother import varying_columns
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.local import local_model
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
    read_options,
)
from npreg.fitting.semiparametric import check_identified, linear_part
from npreg.smoothing.local import Column
from npreg.smoothing.standardise import standardise

MOST_COEFFICIENTS = 30


@checks_option_names
def npscoef(
    formula: str,
    data: Any,
    *,
    bws: GivenBandwidths | None = None,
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
) -> SmoothCoefficientResults:
    """The smooth coefficient model, y = β₀(z) + x′β(z) + e.

    At each z the coefficients minimise Σ_j w_j · K(z, Z_j) · (Y_j − β₀ − X_j′β)².

    Parameters
    ----------
    formula
        ``"y ~ x1 + x2 | z1 + z2"``. Left of the ``|`` is an ordinary formula, with dummies and
        interactions. Only z has bandwidths.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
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
    SmoothCoefficientResults
        The fit, with the coefficients' population averages as `params`.

    References
    ----------
    Li and Racine (2010), Smooth varying-coefficient estimation and inference for qualitative and
    quantitative data, *Econometric Theory* 26.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, z = rng.normal(size=500), rng.uniform(size=500)
    >>> fit = npscoef("y ~ x | z", {"y": 4 * z * x + rng.normal(size=500) / 4, "x": x, "z": z})
    >>> fit.get_coefficients({"z": [0.25, 0.75]})["x"].predicted_mean.round().tolist()
    [1.0, 3.0]
    """
    options = read_options(locals())
    dataset = build_dataset(
        formula,
        data,
        response="numeric",
        linear="first",
        weights=weights,
        cluster=cluster,
        missing=missing,
    )
    linear = linear_part(dataset)
    check_identified(dataset)
    check_not_collinear(dataset, options)
    if not linear.intercept:
        raise ValueError(f"npscoef always has an intercept. Remove the - 1 or 0 from {formula!r}.")
    if len(linear.names) >= MOST_COEFFICIENTS:
        raise ValueError(
            f"{formula!r} has {len(linear.names) + 1:,} coefficients to smooth; the limit is "
            f"{MOST_COEFFICIENTS}. Use fewer terms, or npplreg."
        )
    standardised, _, _ = standardise(linear.values, dataset.weights)
    x_then_y = np.column_stack([standardised, dataset.response.values])
    columns = varying_columns([Column()], len(linear.names))
    model = local_model("npscoef", dataset, options, x_then_y, columns)
    return SmoothCoefficientResults(SmoothCoefficientFit(model, choose_bandwidths(model)))
