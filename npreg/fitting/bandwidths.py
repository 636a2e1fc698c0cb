"""From a data set and options to bandwidths: given, by a rule, or by the guarded search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import (
    Categorical,
    Continuous,
    Dimension,
    is_continuous,
    rate,
)
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.guards import (
    BandwidthSearch,
    fitted_sample,
    group_floors,
    guarded_rule,
    guarded_search,
    half_gaps,
    searched_sample,
    unguarded_search,
)
from npreg.bandwidths.neighbours import Neighbours
from npreg.bandwidths.rules import undersmoothed
from npreg.common import Floats, check_choice, suggestion, warn
from npreg.data import Dataset, Variable
from npreg.engine import parallel
from npreg.engine.points import Points
from npreg.fitting.options import Options
from npreg.outputs.bandwidth import Bandwidth, TermBandwidth, level_names
from npreg.outputs.bandwidth_versions import resolved
from npreg.outputs.guard_records import GuardRecord
from npreg.sampling.sample import Sample

_NOT_CONVERGED = "The bandwidth search stopped before it converged."
_MOST_NAMED_ROWS = 10
_OUR_NAMES = {"uliracine": "liracine", "nliracine": "liracine"}


@dataclass(frozen=True, eq=False)
class Problem:
    """What an estimator smooths, and the ways to choose its bandwidths.

    Criteria and rules take the sample and the dimensions. The first criterion is the default.
    `wide` is what a continuous variable is called when its bandwidth is without limit.

    Guards name the sample's axes, which are `variables` unless `axis_names` says otherwise. If
    the sample's one axis is an index, they name those of `regressors`: it, then its columns.
    """

    estimator: str
    variables: Sequence[Variable]
    dimensions: Sequence[Dimension]
    sample: Sample
    criteria: Mapping[str, Callable[..., Criterion]]
    rules: Mapping[str, Callable[..., Floats]] = field(default_factory=dict)
    wide: str = "smoothed out"
    axis_names: Sequence[str] = ()
    regressors: Points | None = None
    mixed: bool = False  # the axes are mixtures of the variables, under one bandwidth

    @property
    def names(self) -> list[str]:
        return list(self.axis_names or (variable.name for variable in self.variables))

    def factory(self, method: str) -> Callable[..., Criterion]:
        return partial(self.criteria[method], dimensions=self.dimensions)


@dataclass(frozen=True)
class Choice:
    """Bandwidths in the order of the problem's variables, and how they came about.

    After the guards, estimates and errors rest on `sample`, and the criterion on `searched`.
    """

    values: Floats
    method: str
    sample: Sample
    searched: Sample
    converged: bool = True
    guards: tuple[GuardRecord, ...] = ()

    @property
    def notes(self) -> list[str]:
        return [guard.note for guard in self.guards]

    @property
    def doubts(self) -> list[str]:
        doubts = [guard.note for guard in self.guards if guard.doubtful]
        return doubts if self.converged else [*doubts, _NOT_CONVERGED]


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
    sample, dimensions, bws = problem.sample, problem.dimensions, options.bws
    if bws is not None:
        _check_search_options(problem, options)
    with parallel.working(n_jobs=options.n_jobs, progress=options.progress):
        if isinstance(bws, Bandwidth):
            values = given_values(bws, problem)
            choice = make_choice(problem, values, bws.method, bws.guards, bws.converged)
        elif bws is not None:
            choice = make_choice(problem, given_values(bws, problem), "given")
        elif options.bwmethod and options.bwmethod in problem.rules:
            values = problem.rules[options.bwmethod](sample, dimensions)
            findings: list[Finding] = []
            if options.guards and not problem.mixed:
                values, findings = guarded_rule(values, sample, dimensions)
            choice = make_choice(
                problem, values, options.bwmethod, records(problem, findings, index)
            )
        else:
            choice = _searched(problem, options, index)
    shrunk = GuardRecord(Code.UNDERSMOOTHED)
    if options.undersmooth and shrunk not in choice.guards:
        values = undersmoothed(choice.values, sample.effective_size, dimensions)
        choice = replace(choice, values=values, guards=(*choice.guards, shrunk))
    return choice


def make_choice(
    problem: Problem,
    values: Floats,
    method: str,
    guards: Sequence[GuardRecord] = (),
    converged: bool = True,
) -> Choice:
    """These bandwidths, with the guards' effects on the sample, whether just found or stored."""
    names, findings = problem.names, []
    for guard in guards:
        if unknown := [term for term in guard.terms if term not in names]:
            raise ValueError(f"A guard in bws names {unknown}, but the model has {names}.")
        findings.append(Finding(guard.code, tuple(map(names.index, guard.terms))))
    sample = problem.sample
    if problem.regressors is not None:
        sample = replace(sample, x=problem.regressors)
    samples = fitted_sample(sample, findings), searched_sample(sample, problem.dimensions, findings)
    if problem.regressors is not None:
        samples = replace(samples[0], x=problem.sample.x), replace(samples[1], x=problem.sample.x)
    return Choice(values, method, *samples, converged, tuple(guards))


def records(problem: Problem, findings: Sequence[Finding], index: pd.Index) -> list[GuardRecord]:
    """Findings with their terms and rows by name."""
    return [
        GuardRecord(
            finding.code,
            tuple(problem.names[axis] for axis in finding.axes),
            tuple(map(repr, index[list(finding.rows[:_MOST_NAMED_ROWS])].tolist())),
        )
        for finding in findings
    ]


def lowest_searched(problem: Problem, choice: Choice, k: int) -> float:
    """The floor that the guards put under a bandwidth, as far as the choice still shows it."""
    name, value = problem.variables[k].name, float(choice.values[k])
    for guard in choice.guards:
        if guard.code in (Code.COMB, Code.FEW_NEIGHBOURS) and name in guard.terms:
            return value
    floors = half_gaps(problem.dimensions)
    if not problem.axis_names:
        floors |= group_floors(choice.searched, problem.dimensions)
    floor = floors.get(k, 0.0)
    return floor if value > 0.99 * floor else 0.0


def _check_search_options(problem: Problem, options: Options) -> None:
    """Given bandwidths are not searched from, as they are in np."""
    bws, method = options.bws, options.bwmethod
    if options.nmulti is not None:
        raise ValueError("bws gives the bandwidths, so there is no search for nmulti to restart.")
    if method is None or (isinstance(bws, Bandwidth) and method == bws.method):
        return
    if method in problem.rules:
        raise ValueError(f"bws gives the bandwidths, and so would bwmethod={method!r}. Choose one.")
    warn(
        f"bws is used as given, with no search: bwmethod={method!r} only names the criterion to "
        "report. To search, leave out bws."
    )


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


def _searched(problem: Problem, options: Options, index: pd.Index) -> Choice:
    sample = problem.sample
    if len(sample) < 3:
        raise ValueError(f"Choosing bandwidths needs at least 3 rows, not {len(sample)}. Give bws.")
    task = BandwidthSearch(
        problem.criteria,
        options.bwmethod or next(iter(problem.criteria)),
        problem.dimensions,
        options.nmulti,
        options.seed,
        mixed=problem.mixed,
    )
    found = (guarded_search if options.guards else unguarded_search)(task, sample)
    guards = records(problem, found.findings, index)
    return make_choice(problem, found.values, found.method, guards, found.converged)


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
            TermBandwidth(
                variable.name, variable.kind, level_names(variable), kernel, value, factor, status
            )
        )
    return Bandwidth(
        problem.estimator,
        tuple(terms),
        choice.method,
        choice.converged,
        resolved(options.stored, [term.kernel for term in terms if term.kind == "ordered"]),
        choice.guards,
    )
