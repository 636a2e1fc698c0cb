"""Regression splines for continuous and categorical data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.hold_out import HoldOutGuard
from npreg.common import Bools, Floats, check_choice, check_count
from npreg.data import Dataset, build_dataset, collinear_columns
from npreg.engine import parallel
from npreg.estimators.splines.search import (
    MOST_COEFFICIENTS,
    SplineCV,
    SplineSpace,
    SplineTuning,
)
from npreg.estimators.splines.smoother import Basis, SplineSmoother
from npreg.fitting.bandwidths import (
    Choice,
    Problem,
    choose,
    make_choice,
    make_dimensions,
    make_sample,
    records,
)
from npreg.fitting.options import Options, SharedOptions, read_options
from npreg.fitting.semiparametric import StructuredResults
from npreg.inference.effects import Steps
from npreg.outputs.bandwidth import Bandwidth
from npreg.plots.view import PlotKind
from npreg.results.base import Header, computes

MOST_DEGREE = 10
_MASS_ROWS, _MASS_SHARE = 5, 0.03
_LEAST_STEP = 0.25  # standard deviations; over a shorter step the change is mostly noise
_WITHOUT = ("bwtype", "ckertype", "ckerorder", "undersmooth", "nmulti")


def crs(
    formula: str,
    data: Any,
    *,
    basis: str | None = None,
    degree: Any = None,
    segments: Any = None,
    knots: str | None = None,
    kernel: bool | None = None,
    **options: Unpack[SharedOptions],
) -> SplineResults:
    """Regression splines on continuous and categorical variables (Ma, Racine and Yang 2015).

    The estimate is B(x)′β̂(z), where B holds B-splines of the continuous variables and β̂(z)
    minimises Σ_j w_j · L(z, Z_j) · (Y_j − B(X_j)′β)², L being a kernel over the factors.
    Whatever is not given is chosen by cross-validation.

    Parameters
    ----------
    formula
        Such as ``"lwage ~ educ + exper + female"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    basis
        ``"additive"``, ``"tensor"`` (all interactions), or ``"auto"``, the default.
    degree, segments
        For the continuous variables: one number, one for each, or a dict of some. Degree 0
        leaves a variable out. There is one segment more than there are inner knots.
    knots
        ``"quantiles"`` (the default) or ``"uniform"``.
    kernel
        False makes factors dummies, which shift the level only.
    **options
        The shared options, less those of continuous kernels. `bws` holds the factors' λ.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> fit = crs("np.log(foodexp) ~ np.log(income)", engel.load().data, degree=1, segments=1)
    >>> round(fit.gradients.iloc[0, 0].item(), 3)
    0.856
    """
    own = {"basis": basis, "degree": degree, "segments": segments, "knots": knots, "kernel": kernel}
    checked, data_options = read_options("crs", options, own, _WITHOUT)
    if "ukertype" not in options and not isinstance(checked.bws, Bandwidth):
        checked = replace(checked, ukertype="liracine")
    own = dict(checked.own)
    check_choice("basis", own["basis"], (None, "auto", "additive", "tensor"))
    check_choice("knots", own["knots"], (None, "quantiles", "uniform"))
    check_choice("kernel", own["kernel"], (None, True, False))
    check_choice("bwmethod", checked.bwmethod, (None, "cv.ls"))
    dataset = build_dataset(formula, data, response="numeric", **data_options)
    space = _space(dataset, checked)
    variables = dataset.parts[0].variables
    factors, sample = [variables[k] for k in space.factors], space.sample
    problem = Problem(
        "crs", factors, space.dimensions, sample, {}, axis_names=dataset.parts[0].names
    )
    given = None
    if checked.bws is not None:
        given = choose(problem, replace(checked, bwmethod=None), dataset.index)
        sample = given.searched
    tensors = {"additive": [False], "tensor": [True]}.get(own["basis"], [False, True])
    tuning = SplineTuning(space, tensors, given.values if given else None)
    with parallel.working(n_jobs=checked.n_jobs, progress=checked.progress):
        guard = HoldOutGuard(tuning, sample, tuning.search(sample))
        if checked.guards and not isinstance(checked.bws, Bandwidth):
            guard.check_regressors(range(len(variables)))
    best = guard.optimum
    guards = [*(given.guards if given else ()), *records(problem, guard.findings, dataset.index)]
    method, converged = (given.method, given.converged) if given else ("cv.ls", best.converged)
    choice = make_choice(problem, best.values, method, guards, converged)
    found = space.basis(best.shapes, best.tensor)
    names = [variables[k].name for k in space.wanted]
    own = {
        "basis": "tensor" if found.tensor or tensors == [True] else "additive",
        "degree": {name: shape[0] for name, shape in zip(names, best.shapes, strict=True)},
        "segments": {name: shape[1] for name, shape in zip(names, best.shapes, strict=True)},
        "knots": own["knots"] or "quantiles",
        "kernel": own["kernel"] is None or bool(own["kernel"]),
    }
    criterion = partial(SplineCV, basis=found, cells=space.on(choice.searched).cells)
    problem = replace(problem, criteria={"cv.ls": criterion})
    return SplineResults(
        dataset, replace(checked, own=own), problem, choice, space.on(choice.sample)
    )


def _space(dataset: Dataset, options: Options) -> SplineSpace:
    block, own = dataset.parts[0], options.own
    levels = {k: len(v.levels) for k, v in enumerate(block.variables) if v.levels}
    axes = [k for k in range(len(block.names)) if k not in levels]
    names = [block.names[k] for k in axes]
    degrees = _by_variable("degree", own["degree"], names, 0, MOST_DEGREE)
    segments = _by_variable("segments", own["segments"], names, 1, MOST_COEFFICIENTS)
    used = [k for k, degree in zip(axes, degrees, strict=True) if degree != 0]
    if len(used) > 1 and (
        aliased := collinear_columns(block.values[:, used], [block.names[k] for k in used])
    ):
        raise ValueError(f"{aliased} are collinear, so their effects are unknown. Remove one.")
    factors = list(levels) if own["kernel"] in (None, True) else []
    variables = [block.variables[k] for k in factors]
    return SplineSpace(
        make_sample(dataset, block.variables, block.values, dataset.response.values),
        dict(zip(axes, zip(degrees, segments, strict=True), strict=True)),
        own["knots"] == "uniform",
        factors,
        make_dimensions(dataset, variables, block.values[:, factors], options, density=False),
        levels,
    )


def _by_variable(option: str, given: Any, names: list[str], least: int, most: int) -> list[Any]:
    """A whole number for each continuous variable, or None where it is to be chosen."""
    if isinstance(given, Mapping | pd.Series):
        for name in list(given.keys()):
            check_choice(f"A name in {option}", name, names)
        given = [given.get(name) for name in names]
    values = list(given) if np.ndim(given) else [given] * len(names)
    if len(values) != len(names):
        raise ValueError(f"{option} needs one number for each of {names}, but has {len(values)}.")
    for value in values:
        if value is not None:
            check_count(option, value, least)
            if value > most:
                raise ValueError(f"{option} is at most {most:,}, not {value:,}.")
    return [value if value is None else int(value) for value in values]


class SplineResults(StructuredResults):
    """The results of `crs`; `params` are the average marginal effects."""

    estimator, title = "crs", "Regression Spline Results"

    def __init__(
        self,
        dataset: Dataset,
        options: Options,
        problem: Problem,
        choice: Choice,
        space: SplineSpace,
    ) -> None:
        super().__init__(dataset, options, problem, choice)
        self._space = space

    @property
    def basis(self) -> str:
        """``"additive"`` or ``"tensor"``."""
        return self.options.own["basis"]

    @property
    def degree(self) -> pd.Series:
        """The degree of each continuous variable; 0 if it was left out."""
        return pd.Series(self.options.own["degree"], dtype=int, name="degree")

    @property
    def segments(self) -> pd.Series:
        """The number of segments of each continuous variable, before tied knots are merged."""
        return pd.Series(self.options.own["segments"], dtype=int, name="segments")

    @property
    def knots(self) -> dict[str, Floats]:
        """The inner knots of each variable in the spline."""
        splines = self.smoother.basis.splines
        return {self.block.names[s.axis]: np.array(s.breaks[1:-1]) for s in splines}

    @cached_property
    def smoother(self) -> SplineSmoother:
        shapes = list(zip(self.degree, self.segments, strict=True))
        basis = self._space.basis(shapes, self.basis == "tensor")
        return SplineSmoother(self.sample, basis, self._space.factors, self.kernel)

    @cached_property
    @computes
    def corrected(self) -> SplineSmoother:
        shapes = list(zip(self.degree, self.segments, strict=True))
        found = self._space.corrected(shapes, self.basis == "tensor", self.choice.values)
        return found or self.smoother

    def _extrapolated(self, rows: Floats) -> Bools:
        return self._out_of_range(rows) | self._joint_support.outside(rows)

    @property
    def _needs_overlap(self) -> bool:
        return self.options.own["kernel"]

    def _steps(self, rows: Floats, axis: int) -> Steps:
        """At each mass. Rows at one value pin the spline's level there, and never its slope."""
        values, codes = self.sample.x.distinct(axis)
        masses = values[np.bincount(codes) >= max(_MASS_ROWS, _MASS_SHARE * self.nobs)]
        curved = any(s.axis == axis and s.size > 2 for s in self._inference_basis.splines)
        scale = Continuous(self.sample.x.rows[:, axis], None, "gaussian", 2, False).widest_unit
        return Steps(np.isin(rows[:, axis], masses) & curved, _LEAST_STEP * scale)

    @property
    def _inference_basis(self) -> Basis:
        return (self.smoother if self.options.cov_type == "asymptotic" else self.corrected).basis

    def _plot_kinds(self) -> dict[str, PlotKind]:
        kinds = super()._plot_kinds()
        return {name: kinds[name] for name in kinds if name != "criterion" or self.kernel}

    def _correction_note(self) -> str:
        if self._inference.sandwich.smoother is self.smoother:
            return "Effects and intervals are not bias-corrected."
        return super()._correction_note()

    def _header(self) -> Header:
        first, *rest = super()._header()
        return [first, ("Basis", self.basis), *rest]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        *effects, bandwidths = super()._tables(alpha)
        tables = [*effects, pd.concat([self.degree, self.segments], axis=1), bandwidths]
        return [table for table in tables if len(table)]
