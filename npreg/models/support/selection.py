"""From a data set and options to bandwidths: given, by a rule, or by the guarded search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice, suggestion
from npreg.data import Dataset, Variable
from npreg.engine import parallel
from npreg.engine.points import Points
from npreg.methods.bandwidths import guards
from npreg.methods.bandwidths.criterion import Criterion
from npreg.methods.bandwidths.dimensions import (
    Categorical,
    Continuous,
    Dimension,
    is_continuous,
    rate,
)
from npreg.methods.bandwidths.neighbours import Neighbours, best_nearby
from npreg.methods.bandwidths.rules import undersmoothed
from npreg.methods.bandwidths.search import search
from npreg.methods.sample import Sample
from npreg.models.support.options import Options
from npreg.results.bandwidth import Bandwidth, Term, level_names

_OUR_NAMES = {"uliracine": "liracine", "nliracine": "liracine"}


@dataclass(frozen=True, eq=False)
class Problem:
    """What an estimator smooths, and the ways to choose its bandwidths.

    Criteria and rules take the sample and the dimensions. The first criterion is the default.
    `wide` is what a continuous variable is called when its bandwidth is without limit.
    """

    estimator: str
    variables: Sequence[Variable]
    dimensions: Sequence[Dimension]
    sample: Sample
    criteria: Mapping[str, Callable[..., Criterion]]
    rules: Mapping[str, Callable[..., Floats]] = field(default_factory=dict)
    wide: str = "smoothed out"

    def factory(self, method: str) -> Callable[..., Criterion]:
        return partial(self.criteria[method], dimensions=self.dimensions)


@dataclass(frozen=True)
class Choice:
    """Bandwidths in the order of the problem's variables, and how they came about.

    `sample` is the problem's, with repeated rows as clusters if that guard acted.
    """

    values: Floats
    method: str
    sample: Sample
    converged: bool = True
    notes: tuple[str, ...] = ()


def make_sample(dataset: Dataset, variables: Sequence[Variable], x: Floats, y: Floats) -> Sample:
    points = Points(x, [variable.kind == "continuous" for variable in variables])
    return Sample(points, y, dataset.weights, dataset.clusters)


def make_dimensions(
    dataset: Dataset, variables: Sequence[Variable], x: Floats, options: Options, density: bool
) -> list[Dimension]:
    """How each variable is smoothed; `density` if its own probabilities are being estimated."""
    weights = dataset.weights if dataset.weighted else None
    dimensions: list[Dimension] = []
    for variable, column in zip(variables, x.T, strict=True):
        if variable.kind == "continuous":
            smoothing = column, weights, options.ckertype, options.ckerorder, density
            dimensions.append(
                Continuous(*smoothing)
                if options.bwtype == "fixed"
                else Neighbours(*smoothing, adaptive=options.bwtype == "adaptive_nn")
            )
            continue
        if variable.kind == "unordered":
            name = "uliracine" if options.ukertype == "liracine" else options.ukertype
            positions = np.arange(len(variable.levels), dtype=float)
        else:
            name = options.okertype or ("racineliyan" if density else "liracine")
            name = "nliracine" if density and name == "liracine" else name
            positions = variable.positions
        dimensions.append(Categorical(name, positions, len(x), density))
    return dimensions


def choose(problem: Problem, options: Options, index: pd.Index) -> Choice:
    if options.bwmethod is not None:
        check_choice("bwmethod", options.bwmethod, [*problem.criteria, *problem.rules])
    sample, bws = problem.sample, options.bws
    with parallel.working(n_jobs=options.n_jobs, progress=options.progress):
        if isinstance(bws, Bandwidth):
            choice = Choice(
                given_values(bws, problem), bws.method, sample, bws.converged, bws.notes
            )
            if TWINS_NOTE in bws.notes and sample.clusters is None:
                choice = replace(choice, sample=sample.with_clusters(sample.twins))
        elif bws is not None:
            choice = Choice(given_values(bws, problem), "given", sample)
        elif options.bwmethod and options.bwmethod in problem.rules:
            values = problem.rules[options.bwmethod](sample, problem.dimensions)
            choice = Choice(values, options.bwmethod, sample)
        else:
            choice = _searched(problem, options, index)
    if options.undersmooth and _UNDERSMOOTHED not in choice.notes:
        values = undersmoothed(choice.values, sample.effective_size, problem.dimensions)
        choice = replace(choice, values=values, notes=(*choice.notes, _UNDERSMOOTHED))
    return choice


_UNDERSMOOTHED = "The bandwidths are undersmoothed."


def given_values(bws: Any, problem: Problem) -> Floats:
    """The user's bandwidths, in order and checked."""
    names = [variable.name for variable in problem.variables]
    if isinstance(bws, Bandwidth):
        bws = bws.values_for(problem.variables)
    elif isinstance(bws, Mapping | pd.Series):
        for key in list(bws.keys()):
            if key not in names:
                raise ValueError(
                    f"bws names {key!r}, but the terms are {names}.{suggestion(key, names)}"
                )
        if absent := [name for name in names if name not in bws]:
            raise ValueError(f"bws has no bandwidth for {absent}.")
        bws = [bws[name] for name in names]
    values = np.atleast_1d(bws)
    if values.dtype.kind not in "iuf":
        raise TypeError(
            f"bws must be numbers for {names}, not {bws!r}. For a method, use bwmethod."
        )
    if values.shape != (len(names),):
        raise ValueError(f"bws needs one number for each of {names}, but has {values.size}.")
    checked = zip(problem.dimensions, values.tolist(), names, strict=True)
    return np.array([dimension.checked(value, name) for dimension, value, name in checked])


TWINS_NOTE = (
    "Most rows have an exact twin, which made the fit interpolate. Twins were left out "
    "together in cross-validation, and count as one cluster in standard errors."
)
_MASS = (
    "{} is heaped on some values, which cross-validation blurred, so it counted tied rows as half "
    "below. At such a value the distribution function is midway up its step."
)


def _searched(problem: Problem, options: Options, index: pd.Index) -> Choice:
    sample, dimensions, notes = problem.sample, problem.dimensions, []
    if len(sample) < 3:
        raise ValueError(f"Choosing bandwidths needs at least 3 rows, not {len(sample)}. Give bws.")
    run = partial(search, rate=rate(dimensions), nmulti=options.nmulti, seed=options.seed)
    method = options.bwmethod or next(iter(problem.criteria))
    factory, guarded = problem.factory(method), options.bwmethod is None
    selection, heaped = guards.search_above_resolution(run, factory, sample, dimensions, guarded)

    if (rows := guards.dominant_rows(run, factory, sample, selection.values)) is not None:
        labels = ", ".join(map(repr, index[rows].tolist()))
        notes.append(
            f"Row {labels} lies so far from the rest that it more than doubles the bandwidth "
            "of likelihood cross-validation" + (", so cv.ls was used instead." if guarded else ".")
        )
        if guarded:
            method = "cv.ls"
            factory = problem.factory(method)
            selection, heaped = guards.search_above_resolution(
                run, factory, sample, dimensions, True
            )
    if guarded and (massed := guards.blurred_masses(sample, dimensions, selection.values)):
        split = partial(factory, split_ties=True)
        sharper = run(split, sample)
        if massed := [k for k in massed if sharper.values[k] < 0.8 * selection.values[k]]:
            factory, selection = split, sharper
        notes += [_MASS.format(problem.variables[k].name) for k in massed]
    if guarded and guards.twins_interpolate(factory, sample, selection.values):
        sample = sample.with_clusters(sample.twins)
        selection, heaped = guards.search_above_resolution(run, factory, sample, dimensions, True)
        notes.append(TWINS_NOTE)
    if options.bwtype != "fixed":
        selection = replace(selection, values=best_nearby(factory(sample), selection.values))
    if guarded and (limits := guards.limits_against_spikes(dimensions, selection.values)):
        selection = run(factory, sample, limits=limits)
        notes.append(
            "The criterion preferred so few neighbours that the density is all spikes, so k was "
            "kept at or above the square root of the number of distinct values."
        )
    for k in heaped:
        notes.append(
            f"{problem.variables[k].name} is heaped on a few values, and the criterion has no "
            "optimum above their spacing"
            + (", so its bandwidth is a rule of thumb." if guarded else ".")
        )
    return Choice(selection.values, method, sample, selection.converged, tuple(notes))


def describe(problem: Problem, choice: Choice, options: Options) -> Bandwidth:
    scale = len(problem.sample) ** (-1 / rate(problem.dimensions))
    terms, continuous = [], is_continuous(problem.dimensions)
    for k, (variable, dimension) in enumerate(
        zip(problem.variables, problem.dimensions, strict=True)
    ):
        value = float(choice.values[k])
        if isinstance(dimension, Continuous):
            kernel = dimension.family + (f" {dimension.order}" if dimension.order > 2 else "")
        else:
            kernel = _OUR_NAMES.get(dimension.name, dimension.name)
        wide = problem.wide if continuous[k] else "smoothed out"
        status = wide if dimension.smoothed_out(value) else ""
        factor = dimension.scale_factor(value, scale)
        terms.append(
            Term(variable.name, variable.kind, level_names(variable), kernel, value, factor, status)
        )
    return Bandwidth(
        problem.estimator,
        tuple(terms),
        choice.method,
        choice.converged,
        options.stored,
        choice.notes,
    )
