"""The partially linear model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import Continuous, product_kernel, rate
from npreg.bandwidths.findings import Code
from npreg.common import check_choice
from npreg.data import Dataset, build_dataset
from npreg.engine import parallel
from npreg.engine.axes import Axis
from npreg.estimators.partially_linear.robinson import (
    MOST_MISMATCH,
    PartiallyLinear,
    RefittedLink,
)
from npreg.fitting.bandwidths import (
    Choice,
    Problem,
    choose,
    describe,
    make_choice,
    make_sample,
)
from npreg.fitting.identification import absorbed_by_factors, check_not_collinear
from npreg.fitting.local import local_columns, local_degree, local_problem
from npreg.fitting.options import Options, SharedOptions, read_options
from npreg.fitting.semiparametric import (
    SemiparametricResults,
    check_identified,
    coefficient_averages,
    joint_block,
    linear_part,
)
from npreg.inference.sandwich import Sandwich
from npreg.inference.smoothers import SmootherInference
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.coefficients import Estimates
from npreg.outputs.guard_records import GuardRecord
from npreg.results.base import computes
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.smoother import local_size

_NOTHING_LEFT = (
    "Nothing is left of {} once the variables right of the | are accounted for, so the "
    "coefficients are not identified."
)
_DIFFERENCING = 0.6  # gaps between dates: x less its fit is then about its second difference
_MOST_ROUNDS = 5  # of searching and estimating in turn; one or two nearly always settle it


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
    check_not_collinear(dataset, checked)
    absorbed = absorbed_by_factors(dataset) if checked.guards else []
    if names := [name for name in absorbed if name in linear_part(dataset).names]:
        raise ValueError(f"{_NOTHING_LEFT.format(names)} Remove a term.")
    problems = _problems(dataset, checked)
    choices = [
        choose(problem, replace(checked, bws=bws), dataset.index)
        for problem, bws in zip(problems.values(), _rows(checked.bws, list(problems)), strict=True)
    ]
    first = problems[dataset.response.names[0]]
    with parallel.working(n_jobs=checked.n_jobs, progress=checked.progress):
        fit = _robinson(dataset, checked, first, choices)
        searched = checked.bws is None and choices[0].method in first.criteria
        if checked.guards and searched:
            shared = _shared_choice(dataset, checked, first, choices[0], fit)
            if shared is not None:
                choices = [shared, *(replace(each, values=shared.values) for each in choices[1:])]
                fit = _robinson(dataset, checked, first, choices)
        if names := list(compress(linear_part(dataset).names, fit.absorbed())):
            raise ValueError(f"{_NOTHING_LEFT.format(names)} Remove a term, or widen bws.")
        if GuardRecord(Code.SHARED_BANDWIDTH) in choices[0].guards:
            choices[0] = replace(choices[0], searched=_less_linear_part(choices[0].searched, fit))
    return PartiallyLinearResults(dataset, checked, problems, choices, fit)


def _robinson(
    dataset: Dataset, options: Options, problem: Problem, choices: list[Choice]
) -> PartiallyLinear:
    """The estimator at these bandwidths: those of y, then those of each column of x."""
    block, layout = joint_block(dataset)
    sample = make_sample(dataset, block.variables, block.values, dataset.response.values)
    kernels = {tuple(c.values): product_kernel(problem.dimensions, c.values) for c in choices}
    return PartiallyLinear(
        replace(sample, clusters=choices[0].sample.clusters),
        layout,
        [kernels[tuple(choice.values)] for choice in choices],
        local_columns(dataset.parts[0], options),
    )


def _less_linear_part(sample: Sample, fit: PartiallyLinear) -> Sample:
    return replace(sample, y=fit.sample.y - fit.linear_part[:, None])


def _shared_choice(
    dataset: Dataset, options: Options, problem: Problem, of_y: Choice, separate: PartiallyLinear
) -> Choice | None:
    """One set of bandwidths for all the regressions, if separate ones would spoil β̂.

    It is cross-validated on y − x′β̂. A wild β̂ would send that search astray too, so the first
    one is from bandwidths no narrower than the reference ones.
    """

    def fit_at(choice: Choice) -> PartiallyLinear:
        return _robinson(dataset, options, problem, [choice] * len(separate.kernels))

    scale = len(problem.sample) ** (-1 / rate(problem.dimensions))
    reference = [
        each.start(scale) if type(each) is Continuous else 0 for each in problem.dimensions
    ]
    pilot = fit_at(replace(of_y, values=np.maximum(of_y.values, reference)))
    if separate.absorbed().any() or separate.noisier_than(pilot):
        fit = pilot
    elif separate.mismatched:
        fit = separate
    else:
        return None
    for _ in range(_MOST_ROUNDS):
        rest = replace(problem, sample=_less_linear_part(problem.sample, fit))
        choice = choose(rest, options, dataset.index)
        before, fit = fit, fit_at(choice)
        # Without noise the search runs a fit through the rows, and leaves nothing of x.
        while fit.absorbed().any() and (choice.values < reference).any():
            wider = np.where(choice.values < reference, 2 * choice.values, choice.values)
            choice = replace(choice, values=wider)
            fit = fit_at(choice)
        if (np.abs(fit.coefficients - before.coefficients) < 2 * fit.standard_errors).all():
            break
    guards = (*choice.guards, GuardRecord(Code.SHARED_BANDWIDTH))
    return make_choice(problem, choice.values, choice.method, guards, choice.converged)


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
        self,
        dataset: Dataset,
        options: Options,
        problems: dict[str, Problem],
        choices: list[Choice],
        fit: PartiallyLinear,
    ) -> None:
        self._fit = fit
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
                name: problem.factory(method)(choice.searched)(choice.values)[0]
                for name, (problem, choice) in self._regressions.items()
            }
        )

    @property
    def _needs_overlap(self) -> bool:
        return False

    @property
    def _kernels(self) -> list[list[Axis]]:
        return [list(kernel) for kernel in self._fit.kernels]

    @property
    def smoother(self) -> PartiallyLinear | RefittedLink:
        if self._coefficient_fit is self._fit:
            return self._fit
        return RefittedLink(self._coefficient_fit, self._fit.link, self._fit)

    @cached_property
    def _coefficient_fit(self) -> PartiallyLinear:
        """The fit that gives β. In a series it differences out the errors that g must ignore."""
        spans = [guard.terms[0] for guard in self.choice.guards if guard.code is Code.SPANS]
        if not spans or self.options.bwtype != "fixed":
            return self._fit
        values = self.choice.values.copy()
        for k in map(self.problem.names.index, spans):
            dimension = self.problem.dimensions[k]
            assert isinstance(dimension, Continuous)
            values[k] = _DIFFERENCING * dimension.resolution / dimension.kernel_sd
        choices = [replace(self.choice, values=values)] * len(self._regressions)
        narrow = _robinson(self.dataset, self.options, self.problem, choices)
        return self._fit if narrow.absorbed().any() else narrow

    @cached_property
    @computes
    def corrected(self) -> RefittedLink:
        sample, degree = self._fit.link.sample, local_degree(self.options)
        size = float(np.median(local_size(sample, self.kernel, sample.x.rows)))
        link = corrected_smoother(sample, self.problem.dimensions, self.choice.values, degree, size)
        return RefittedLink(self._coefficient_fit, link, self._fit)

    @cached_property
    @computes
    def estimates(self) -> Estimates:
        names, fit = linear_part(self.dataset).names, self._coefficient_fit
        self._raise_doubts()
        if self.options.cov_type == "asymptotic" and not self.dataset.weighted and fit is self._fit:
            # np's formula
            df = self.nobs - len(names) - len(self.layout.smoothed)
            variance = (self.resid**2).sum() / df if df > 0 else np.nan
            cov = variance * fit.transform @ fit.bread @ fit.transform.T
            return Estimates(names, fit.coefficients, cov)
        inference = self._inference
        if fit is not self._fit:  # its errors are the differenced ones too
            inference = SmootherInference(
                Sandwich(fit), self.options.cov_type, self.options.resampler
            )
        averages, cov, dfs = inference.of_averages(coefficient_averages)
        return Estimates(names, averages.values, cov, dfs)

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if self._coefficient_fit is not self._fit:
            notes.append("The coefficients come from differences between neighbours in the series.")
        return notes

    def _doubts(self) -> list[str]:
        doubts = super()._doubts()
        if not all(choice.converged for _, choice in list(self._regressions.values())[1:]):
            doubts.append("The bandwidth search for a linear column stopped before it converged.")
        if self._coefficient_fit.mismatched:
            doubts.append(
                "The regressions' bandwidths differ enough to bias the coefficients by over "
                f"{MOST_MISMATCH} standard errors. Use the default search, or give one set of bws."
            )
        return doubts
