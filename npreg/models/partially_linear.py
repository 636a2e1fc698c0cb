"""The partially linear model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.common import check_choice
from npreg.data import Dataset, build_dataset
from npreg.engine.axes import Axis
from npreg.methods.bandwidths.dimensions import product_kernel
from npreg.methods.bandwidths.guards import reaching_neighbours
from npreg.methods.regression.correction import corrected_smoother
from npreg.methods.regression.smoother import local_size
from npreg.methods.semiparametric.partially_linear import CorrectedPartiallyLinear, PartiallyLinear
from npreg.models.support.base import computes
from npreg.models.support.local import local_columns, local_degree, local_problem
from npreg.models.support.options import Options, SharedOptions, read_options
from npreg.models.support.selection import (
    Choice,
    Problem,
    choose,
    describe,
)
from npreg.models.support.semiparametric import (
    SemiparametricResults,
    check_identified,
    coefficient_averages,
    linear_part,
)
from npreg.results.bandwidth import Bandwidth
from npreg.results.coefficients import Estimates

_MOST_MISMATCH = 0.4  # standard errors; a 95% interval then still covers 93%
_SHARED = (
    "A bandwidth for each regression would have biased the coefficients by over "
    f"{_MOST_MISMATCH} standard errors, so all share one, cross-validated on y less the linear "
    "part. bwmethod='cv.ls' keeps them apart."
)
_RAISED = (
    "Cross-validation ran a fit through the rows, which leaves nothing to estimate β from, so a "
    "bandwidth was raised to half the gap between values. For a time series, cluster by spans."
)


def npplreg(
    formula: str, data: Any, *, regtype: str | None = None, **options: Unpack[SharedOptions]
) -> PartiallyLinearResults:
    """Robinson's (1988) partially linear model, y = x′β + g(z) + e.

    β̂ is the least squares fit of y − Ê[y|z] on x − Ê[x|z], where each conditional mean is a
    kernel regression with its own cross-validated bandwidths.

    Parameters
    ----------
    formula
        ``"y ~ x1 + x2 | z1 + z2"``. Left of the ``|`` is an ordinary formula, with dummies and
        interactions; g absorbs its intercept.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    regtype
        ``"lc"``, local constant (the default), or ``"ll"``, local linear.
    **options
        The shared options. `bws` holds the bandwidths of z: one set for all the regressions, or
        a row for y and then one for each column of x.

    Examples
    --------
    >>> from statsmodels.datasets import ccard
    >>> fit = npplreg("np.log(AVGEXP) ~ OWNRENT + AGE | INCOME", ccard.load().data)
    >>> fit.params.index.tolist(), fit.bandwidth.values.shape
    (['OWNRENT', 'AGE'], (3, 1))
    """
    checked, data_options = read_options("npplreg", options, {"regtype": regtype})
    check_choice("regtype", checked.own["regtype"], (None, "lc", "ll"))
    dataset = build_dataset(formula, data, response="numeric", linear="first", **data_options)
    check_identified(dataset)
    problems = _problems(dataset, checked)
    guarded = checked.bws is None and checked.bwmethod is None

    def select(problem: Problem, bws: Any) -> Choice:
        choice = choose(problem, replace(checked, bws=bws), dataset.index)
        if not guarded:
            return choice
        raised = reaching_neighbours(choice.sample, problem.dimensions, choice.values)
        if (raised > choice.values).any():
            return replace(choice, values=raised, notes=(*choice.notes, _RAISED))
        return choice

    choices = [
        select(problem, bws)
        for problem, bws in zip(problems.values(), _rows(checked.bws, list(problems)), strict=True)
    ]
    fit = PartiallyLinearResults(dataset, checked, problems, choices)
    fit._check_variation()
    if guarded and fit._mismatched():
        linear = linear_part(dataset).values @ fit.smoother.coefficients
        problem = replace(fit.problem, sample=replace(fit.sample, y=fit.sample.y - linear[:, None]))
        shared = select(problem, None)
        notes = (*dict.fromkeys(fit.choice.notes + shared.notes), _SHARED)
        choices = [replace(shared, sample=choice.sample, notes=notes) for choice in choices]
        fit = PartiallyLinearResults(dataset, checked, problems, choices)
    return fit


def _problems(dataset: Dataset, options: Options) -> dict[str, Problem]:
    """The regression on z of the response, and of each linear column."""
    linear, columns = linear_part(dataset), local_columns(dataset.parts[0], options)
    first = local_problem("npplreg", dataset, options, dataset.response.values, columns)
    others = {
        name: replace(first, sample=replace(first.sample, y=column[:, None]))
        for name, column in zip(linear.names, linear.values.T, strict=True)
    }
    return {dataset.response.names[0]: first, **others}


def _rows(bws: Any, names: list[str]) -> list[Any]:
    """The `bws` of each regression."""
    if isinstance(bws, Bandwidth) and bws.by_response():
        rows: dict[Any, Any] = bws.by_response()
    elif isinstance(bws, pd.DataFrame):
        rows = dict(bws.iterrows())
    elif isinstance(bws, list | tuple | np.ndarray) and len(np.array(bws, dtype=object).shape) > 1:
        if len(bws) not in (1, len(names)):
            raise ValueError(f"bws needs a row for each of {names}, but has {len(bws)}.")
        return list(bws) * (len(names) // len(bws))
    else:
        return [bws] * len(names)
    if set(rows) != set(names):
        raise ValueError(f"bws needs a row for each of {names}, but has {list(rows)}.")
    return [rows[name] for name in names]


class PartiallyLinearResults(SemiparametricResults):
    """The results of `npplreg`; `params` are β."""

    estimator, title = "npplreg", "Partially Linear Regression Results"

    def __init__(
        self, dataset: Dataset, options: Options, problems: dict[str, Problem],
        choices: list[Choice],
    ) -> None:  # fmt: skip
        self._regressions = dict(
            zip(problems, zip(problems.values(), choices, strict=True), strict=True)
        )
        super().__init__(dataset, options, next(iter(problems.values())), choices[0])

    @cached_property
    def bandwidth(self) -> Bandwidth:
        """Its `values` have a row for y and one for each column of x."""
        each = {name: describe(*pair, self.options) for name, pair in self._regressions.items()}
        terms = [replace(t, response=name) for name, one in each.items() for t in one.terms]
        converged = all(one.converged for one in each.values())
        return replace(each[self.response_name], terms=tuple(terms), converged=converged)

    @computes
    def criteria(self, method: str | None = None) -> pd.Series:
        """The criterion of each regression on z; `criterion` is the first, that of y."""
        method = method or self._criterion_name()
        check_choice("method", method, self.problem.criteria)
        return pd.Series(
            {
                name: problem.factory(method)(choice.sample)(choice.values)[0]
                for name, (problem, choice) in self._regressions.items()
            }
        )

    @cached_property
    def _kernels(self) -> list[list[Axis]]:
        return [product_kernel(p.dimensions, c.values) for p, c in self._regressions.values()]

    @cached_property
    def smoother(self) -> PartiallyLinear:
        columns = local_columns(self.dataset.parts[0], self.options)
        return PartiallyLinear(self._joint_sample, self.layout, self._kernels, columns)

    @cached_property
    def corrected(self) -> CorrectedPartiallyLinear:
        sample, degree = self.smoother.link.sample, local_degree(self.options)
        size = float(np.median(local_size(sample, self.kernel, sample.x.rows)))
        link = corrected_smoother(sample, self.problem.dimensions, self.choice.values, degree, size)
        return CorrectedPartiallyLinear(self.smoother, link)

    @cached_property
    @computes
    def estimates(self) -> Estimates:
        names, fit = linear_part(self.dataset).names, self.smoother
        if self.options.cov_type == "asymptotic" and not self.dataset.weighted:  # np's formula
            df = self.nobs - len(names) - len(self.layout.smoothed)
            variance = (self.resid**2).sum() / df if df > 0 else np.nan
            cov = variance * fit.bread / np.outer(fit.scales, fit.scales)
            return Estimates(names, fit.coefficients, cov)
        averages, cov, dfs = self._inference.of_averages(coefficient_averages)
        return Estimates(names, averages.values, cov, dfs)

    @computes
    def _check_variation(self) -> None:
        left = self.smoother.unexplained
        variances, axes = np.linalg.eigh(left.T @ left / len(left))
        if variances[0] < 1e-12:
            names = list(compress(linear_part(self.dataset).names, np.abs(axes[:, 0]) > 1e-3))
            raise ValueError(
                f"Nothing is left of {names} once the variables right of the | are accounted "
                "for, so the coefficients are not identified. Remove a term, or widen bws."
            )

    @computes
    def _mismatched(self) -> bool:
        """Whether smoothing y and x differently biases some coefficient noticeably."""
        fit = self.smoother
        noise = fit.influence * (self.sample.y[:, 0] - self._fitted)[:, None]
        errors = np.linalg.norm(self._plain.sandwich.by_unit(noise), axis=0)
        rounding = 1e-8 * self.sample.y.std() / fit.scales
        biased = np.abs(fit.mismatch) > _MOST_MISMATCH * errors + rounding
        # A fit that runs through y leaves β̂ near 0, and the estimate of its bias with it.
        return bool(biased.any()) or fit.retained < 0.5

    def _notes(self) -> list[str]:
        biased = (
            "The regressions' bandwidths differ enough to bias the coefficients by over "
            f"{_MOST_MISMATCH} standard errors. Leave out bwmethod, or give one set of bws."
        )
        chosen = [note for _, choice in self._regressions.values() for note in choice.notes]
        return list(dict.fromkeys([*super()._notes(), *chosen, *[biased] * self._mismatched()]))
