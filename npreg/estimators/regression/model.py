"""Kernel regression."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Unpack

import numpy as np

from npreg.data import build_dataset
from npreg.fitting.bandwidths import choose
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.local import local_columns, local_degree, local_problem
from npreg.fitting.options import SharedOptions, read_options
from npreg.results.base import Header, computes
from npreg.results.regression import SmootherResults
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.smoother import LocalSmoother, local_size


def npreg(
    formula: str,
    data: Any,
    *,
    regtype: str | None = None,
    degree: int | None = None,
    **options: Unpack[SharedOptions],
) -> KernelRegressionResults:
    """Kernel regression of a response on continuous, unordered and ordered variables.

    The estimate m̂(x) is the intercept a of the polynomial p that minimises

        Σ_j w_j · K(x, X_j) · (Y_j − a − p(X_j − x))²,

    where K is the product of one kernel per variable (Racine and Li 2004) and p is in the
    continuous variables only. Bandwidths are cross-validated unless given.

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
    **options
        The shared options; `bwmethod` is ``"cv.ls"`` (the default), ``"cv.aic"`` or a rule.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> fit = npreg("np.log(foodexp) ~ np.log(income)", engel.load().data, regtype="ll")
    >>> fit.params.round(2).tolist()
    [0.87]
    """
    return _regression(formula, data, regtype, degree, options, for_effects=True)


def regression_for_prediction(
    formula: str,
    data: Any,
    *,
    regtype: str | None = None,
    degree: int | None = None,
    **options: Unpack[SharedOptions],
) -> KernelRegressionResults:
    """`npreg`, where a local constant fit may have collinear columns, as one-hot codes are.

    Its predictions are sound, and the effects of those columns are NaN.
    """
    return _regression(formula, data, regtype, degree, options, for_effects=False)


def _regression(
    formula: str,
    data: Any,
    regtype: str | None,
    degree: int | None,
    options: SharedOptions,
    for_effects: bool,
) -> KernelRegressionResults:
    checked, data_options = read_options("npreg", options, {"regtype": regtype, "degree": degree})
    dataset = build_dataset(formula, data, response="numeric", **data_options)
    columns = local_columns(dataset.parts[0], checked)
    if for_effects:
        check_not_collinear(dataset, checked)
    if checked.bwmethod == "plugin" and local_degree(checked) != 1:
        raise ValueError("bwmethod='plugin' is derived for local linear fits. Add regtype='ll'.")
    problem = local_problem("npreg", dataset, checked, dataset.response.values, columns)
    choice = choose(problem, checked, dataset.index)
    return KernelRegressionResults(dataset, checked, problem, choice)


class KernelRegressionResults(SmootherResults):
    """The results of `npreg`; `params` are the average marginal effects."""

    estimator, title = "npreg", "Kernel Regression Results"

    @cached_property
    def smoother(self) -> LocalSmoother:
        return LocalSmoother(self.sample, self.kernel, local_columns(self.block, self.options))

    @cached_property
    def corrected(self) -> LocalSmoother:
        dimensions, degree = self.problem.dimensions, local_degree(self.options)
        return corrected_smoother(
            self.sample, dimensions, self.choice.values, degree, self.local_size
        )

    @cached_property
    @computes
    def local_size(self) -> float:
        """The median over rows of the effective number of observations in the local fit."""
        return float(np.median(local_size(self.sample, self.kernel, self.block.values)))

    def _header(self) -> Header:
        degree = local_degree(self.options)
        name = {0: "local constant", 1: "local linear"}.get(degree, f"local degree {degree}")
        first, *rest = super()._header()
        return [first, ("Model", name), *rest, ("Local Sample Size", f"{self.local_size:.1f}")]

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if count := self._plain.sandwich.stabilised:
            notes.append(
                f"At {count} rows the neighbours were too few for a slope, and the fit moved "
                "toward the local constant."
            )
        if count := int(np.isnan(self._fitted).sum()):
            notes.append(f"At {count} rows the kernel's weights nearly cancel, and the fit is NaN.")
        return notes
