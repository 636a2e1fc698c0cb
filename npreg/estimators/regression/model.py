"""`npreg`: its call, its fit and its results."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from npreg.common import check_choice, check_count, checks_option_names
from npreg.data import Dataset, build_dataset
from npreg.estimators.regression.plugin import local_linear_plugin
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.local import local_columns, local_model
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
    Options,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
    adopted,
    read_options,
)
from npreg.fitting.regression import RegressionFit
from npreg.outputs.tables import Header
from npreg.results.base import computes
from npreg.results.regression import RegressionResults
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.smoother import LocalSmoother, local_size

RegressionType = Literal["lc", "ll", "lp"]

MOST_DEGREE = 6


@checks_option_names
def npreg(
    formula: str,
    data: Any,
    *,
    regtype: RegressionType | None = None,
    degree: int | None = None,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ls", "cv.aic", "plugin", RuleOfThumb] | None = None,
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
) -> "KernelRegressionResults":
    """Kernel regression of a response on continuous, unordered and ordered variables.

    The estimate m̂(x) is the intercept a of the polynomial p that minimises

        Σ_j w_j · K(x, X_j) · (Y_j − a − p(X_j − x))²,

    where K is the product of one kernel per variable, and p is in the continuous variables only.

    Parameters
    ----------
    formula
        Such as ``"lwage ~ educ + exper + female"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    regtype
        ``"lc"``, local constant (the default); ``"ll"``, local linear; or ``"lp"``.
    degree
        The total degree of the polynomial, for ``"lp"``.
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
    KernelRegressionResults
        The fit, with average marginal effects as `params`.

    References
    ----------
    Racine and Li (2004), Nonparametric estimation of regression functions with both categorical
    and continuous data, *Journal of Econometrics* 119.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> fit = npreg("np.log(foodexp) ~ np.log(income)", engel.load().data, regtype="ll")
    >>> fit.params.round(2).tolist()
    [0.87]
    """
    options = read_options(locals())
    dataset = build_dataset(
        formula, data, response="numeric", weights=weights, cluster=cluster, missing=missing
    )
    model = regression_model(dataset, options, regtype, degree)
    check_not_collinear(dataset, options)
    return KernelRegressionResults(KernelRegressionFit(model, choose_bandwidths(model)))


def regression_model(
    dataset: Dataset, options: Options, regtype: RegressionType | None, degree: int | None
) -> Model:
    """The local polynomial regression of the response on all the other variables."""
    regtype = adopted(options.bws, "regtype", regtype)
    degree = adopted(options.bws, "degree", degree)
    local_degree = _local_degree(regtype, degree)
    columns = local_columns(dataset.parts[0], local_degree)
    if options.bwmethod == "plugin" and local_degree != 1:
        raise ValueError("bwmethod='plugin' is derived for local linear fits. Add regtype='ll'.")
    y = dataset.response.values
    model = local_model("npreg", dataset, options, y, columns, regtype=regtype, degree=degree)
    return replace(model, rules={**model.rules, "plugin": local_linear_plugin})


def _local_degree(regtype: RegressionType | None, degree: int | None) -> int:
    check_choice("regtype", regtype, (None, *get_args(RegressionType)))
    if (regtype == "lp") != (degree is not None):
        raise ValueError("degree and regtype='lp' go together: regtype='lp', degree=2.")
    if degree is None:
        return 1 if regtype == "ll" else 0
    check_count("degree", degree, least=0)
    check_choice("degree", degree, range(MOST_DEGREE + 1))
    return int(degree)


class KernelRegressionFit(RegressionFit):
    """A local polynomial."""

    @property
    def degree(self) -> int:
        return _local_degree(self.model.settings["regtype"], self.model.settings["degree"])

    @cached_property
    def smoother(self) -> LocalSmoother:
        return LocalSmoother(self.sample, self.kernel, local_columns(self.block, self.degree))

    @cached_property
    def corrected(self) -> LocalSmoother:
        return corrected_smoother(
            self.sample, self.model.dimensions, self.selection.values, self.degree, self.local_size
        )

    @cached_property
    def local_size(self) -> float:
        """The median over rows of the effective number of observations in the local fit."""
        return float(np.median(local_size(self.sample, self.kernel, self.block.values)))


class KernelRegressionResults(RegressionResults[KernelRegressionFit]):
    """The results of `npreg`; `params` are the average marginal effects."""

    _title = "Kernel Regression Results"

    @property
    @computes
    def local_size(self) -> float:
        """The median over rows of the effective number of observations in the local fit."""
        return self._fit.local_size

    def _header(self) -> Header:
        degree = self._fit.degree
        name = {0: "local constant", 1: "local linear"}.get(degree, f"local degree {degree}")
        first, *rest = super()._header()
        return [first, ("Model", name), *rest, ("Local Sample Size", f"{self.local_size:.1f}")]

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if count := self._fit.plain_inference.sandwich.stabilised:
            notes.append(
                f"At {count} rows the neighbours were too few for a slope, and the fit moved "
                "toward the local constant."
            )
        if count := int(np.isnan(self._fit.fitted).sum()):
            notes.append(f"At {count} rows the kernel's weights nearly cancel, and the fit is NaN.")
        return notes
