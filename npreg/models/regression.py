"""Kernel regression."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np

from npreg.common import check_choice, check_count
from npreg.data import Block, build_dataset, collinear_columns
from npreg.methods.bandwidths.rules import REGRESSION_RULES
from npreg.methods.regression.correction import corrected_smoother
from npreg.methods.regression.criteria import CorrectedAic, LeastSquaresCV
from npreg.methods.regression.local import MOST_COLUMNS, Column, polynomial_columns
from npreg.methods.regression.smoother import LocalSmoother, local_size
from npreg.models.support.base import Header, KernelResults, computes
from npreg.models.support.options import Options, SharedOptions, read_options
from npreg.models.support.selection import Problem, choose, make_dimensions, make_sample
from npreg.models.support.smoother_results import SmootherResults

MOST_DEGREE = 6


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
    checked, data_options = read_options("npreg", options, {"regtype": regtype, "degree": degree})
    dataset = build_dataset(formula, data, response="numeric", **data_options)
    block = dataset.parts[0]
    columns = local_columns(block, checked)
    criteria = {"cv.ls": LeastSquaresCV, "cv.aic": CorrectedAic}
    if checked.bwmethod == "cv.aic" and dataset.clusters is not None:
        raise ValueError("bwmethod='cv.aic' assumes independent rows. With cluster, use 'cv.ls'.")
    if checked.bwmethod == "plugin" and local_degree(checked) != 1:
        raise ValueError("bwmethod='plugin' is derived for local linear fits. Add regtype='ll'.")
    problem = Problem(
        "npreg",
        block.variables,
        make_dimensions(dataset, block.variables, block.values, checked, density=False),
        make_sample(dataset, block.variables, block.values, dataset.response.values),
        {name: partial(criterion, columns=columns) for name, criterion in criteria.items()},
        REGRESSION_RULES,
        wide={0: "smoothed out", 1: "linear"}.get(local_degree(checked), "polynomial"),
    )
    choice = choose(problem, checked, dataset.index)
    return KernelRegressionResults(dataset, checked, problem, choice)


def local_degree(options: Options) -> int:
    regtype, degree = options.own["regtype"], options.own.get("degree")
    check_choice("regtype", regtype, (None, "lc", "ll", "lp"))
    if (regtype == "lp") != (degree is not None):
        raise ValueError("degree and regtype='lp' go together: regtype='lp', degree=2.")
    if degree is None:
        return int(regtype == "ll")
    check_count("degree", degree, least=0)
    check_choice("degree", degree, range(MOST_DEGREE + 1))
    return int(degree)


def local_columns(block: Block, options: Options) -> tuple[Column, ...]:
    """The local polynomial's terms, less powers that a variable's few values cannot tell apart."""
    degree = local_degree(options)
    axes = [k for k, variable in enumerate(block.variables) if variable.kind == "continuous"]
    if (count := math.comb(len(axes) + degree, degree)) > MOST_COLUMNS:
        raise ValueError(
            f"degree={degree} in {len(axes)} continuous variables makes {count:,} local terms; "
            f"the limit is {MOST_COLUMNS}. Lower the degree."
        )
    if degree and len(axes) > 1:
        aliased = collinear_columns(block.values[:, axes], [block.names[k] for k in axes])
        if aliased:
            raise ValueError(f"{aliased} are collinear, so their slopes are unknown. Remove one.")
    values = {k: len(np.unique(block.values[:, k])) if degree > 1 else 2 for k in axes}
    columns = polynomial_columns(axes, degree)
    return tuple(c for c in columns if all(c.monomial.count(k) < values[k] for k in c.monomial))


class KernelRegressionResults(SmootherResults, KernelResults):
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
