"""`npudens`: its call, and the model that it poses."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from npreg.bandwidths.rules import DENSITY_RULES
from npreg.common import check_choice, checks_option_names
from npreg.data import Variable, build_dataset
from npreg.estimators.density.fit import DensityFit, FullMatrixFit
from npreg.estimators.density.results import DensityResults, FullMatrixResults
from npreg.estimators.density.whitening import SharedBandwidth, Whitening
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.identification import refuse_collinear
from npreg.fitting.model import Model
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
from npreg.fitting.outcomes import Bounds, outcome_model, read_bounds
from npreg.smoothing.kernel_means.criteria import IntegratedSquareCV, LikelihoodCV


@checks_option_names
def npudens(
    formula: str,
    data: Any,
    *,
    bounds: Bounds | None = None,
    bwmatrix: Literal["diagonal", "covariance"] | None = None,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ml", "cv.ls", "plugin", RuleOfThumb] | None = None,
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
) -> DensityResults:
    """The joint density of continuous, unordered and ordered variables.

        f̂(x) = Σ_j w_j · K(x, X_j) / (n · Πh),

    where K is the product of one kernel per variable.

    Parameters
    ----------
    formula
        Such as ``"~ income + region"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bounds
        Known supports, such as ``{"income": (0, None)}``. Mass is reflected back at them.
    bwmatrix
        ``"diagonal"`` (the default), or ``"covariance"`` for H = h·S^(1/2), with S the sample
        covariance of the continuous variables. `bws` then has one h, before any λ.
    bws
        Bandwidths to use as given: by term, in formula order, or a `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.ml"``.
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
    DensityResults
        The density, with its distribution function, quantiles and random draws.

    References
    ----------
    Li and Racine (2003), Nonparametric estimation of distributions with categorical and
    continuous data, *Journal of Multivariate Analysis* 86.

    Examples
    --------
    >>> fit = npudens("~ x", {"x": [-1, 0, 1]}, bws=[1], ckertype="epan2")
    >>> fit.predict({"x": [0, 2.5]}).round(2).tolist()
    [0.25, 0.0]
    """
    options = read_options(locals())
    supports = adopted(bws, "bounds", read_bounds(bounds))
    bwmatrix = adopted(bws, "bwmatrix", bwmatrix)
    check_choice("bwmatrix", bwmatrix, (None, "diagonal", "covariance"))
    dataset = build_dataset(
        formula, data, response="none", weights=weights, cluster=cluster, missing=missing
    )
    criteria = {"cv.ml": LikelihoodCV, "cv.ls": IntegratedSquareCV}
    model = outcome_model(
        "npudens", dataset, options, criteria, DENSITY_RULES, bounds=supports, bwmatrix=bwmatrix
    )
    if bwmatrix != "covariance":
        return DensityResults(DensityFit(model, choose_bandwidths(model)))
    whitening = _whitening(model)
    model = _with_one_bandwidth(model, whitening)
    return FullMatrixResults(FullMatrixFit(model, choose_bandwidths(model), whitening))


def _whitening(model: Model) -> Whitening:
    """The map to uncorrelated variables, if this model has one."""
    block = model.dataset.parts[0]
    axes = [k for k, variable in enumerate(block.variables) if variable.kind == "continuous"]
    if not axes or model.settings["bounds"] or model.options.bwtype != "fixed":
        raise ValueError(
            "bwmatrix='covariance' needs a continuous variable, no bounds and bwtype='fixed'."
        )
    refuse_collinear(block, axes, "they have no joint density")
    return Whitening(model.sample, model.dimensions)


def _with_one_bandwidth(model: Model, whitening: Whitening) -> Model:
    """The model of the whitened variables, which share one h."""
    continuous = [variable.name for variable in model.variables if variable.kind == "continuous"]
    factors = [variable for variable in model.variables if variable.kind != "continuous"]
    return replace(
        model,
        variables=[Variable(" + ".join(continuous), "continuous"), *factors],
        dimensions=whitening.parameters,
        axis_names=model.names,
        whitened=True,
        sample=whitening.sample,
        criteria={
            name: partial(SharedBandwidth, criterion, whitening)
            for name, criterion in model.criteria.items()
        },
        rules={name: partial(whitening.rule, rule) for name, rule in model.rules.items()},
    )
