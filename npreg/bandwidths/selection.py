"""From a problem to its bandwidths, on arrays: by a rule, or by the guarded search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Dimension
from npreg.bandwidths.findings import Finding
from npreg.bandwidths.guards import (
    BandwidthSearch,
    fitted_sample,
    guarded_rule,
    guarded_search,
    searched_sample,
    unguarded_search,
)
from npreg.bandwidths.hold_out import HoldOutGuard, Tuning
from npreg.bandwidths.rules import Rule
from npreg.common import Floats
from npreg.engine.points import Points
from npreg.sampling.sample import Sample

Tuned = TypeVar("Tuned")

_FEWEST_ROWS = 3  # with two, each is predicted by the other at any bandwidth


@dataclass(frozen=True, eq=False)
class Problem:
    """A sample, how each of its variables is smoothed, and the ways to choose the bandwidths.

    Criteria and rules take the sample and the dimensions. The first criterion is the default.

    If `whitened`, the sample's axes are mixtures of the variables, under one bandwidth. If its one
    axis is an index, `regressors` holds that index and its columns, by which guards group rows.
    """

    sample: Sample
    dimensions: Sequence[Dimension]
    criteria: Mapping[str, Callable[..., Criterion]]
    rules: Mapping[str, Rule] = field(default_factory=dict)
    whitened: bool = False
    regressors: Points | None = None

    def criterion(self, method: str, sample: Sample) -> Criterion:
        """One of the criteria, on this sample."""
        return self.criteria[method](sample, dimensions=self.dimensions)


@dataclass(frozen=True, eq=False)
class Selection:
    """Bandwidths in the order of a problem's dimensions, and how they came about.

    The guards' `findings` change the sample in two ways. Estimates and their errors rest on
    `sample`, and the criterion was optimised on `searched`.
    """

    values: Floats
    method: str
    sample: Sample
    searched: Sample
    findings: tuple[Finding, ...] = ()
    converged: bool = True


def select(
    problem: Problem,
    method: str | None = None,
    *,
    guards: bool = True,
    nmulti: int | None = None,
    seed: int = 0,
) -> Selection:
    """The bandwidths by one of a problem's rules or criteria.

    Examples
    --------
    >>> import numpy as np
    >>> from npreg.bandwidths.dimensions import Continuous
    >>> from npreg.smoothing.kernel_means.criteria import LikelihoodCV
    >>> x = np.random.default_rng(0).normal(size=300)
    >>> sample = Sample(Points(x[:, None], [True]), np.empty((300, 0)), np.ones(300))
    >>> dimension = Continuous(x, None, "gaussian", 2, density=True)
    >>> select(Problem(sample, [dimension], {"cv.ml": LikelihoodCV})).values.round(1)
    array([0.4])
    """
    sample, dimensions = problem.sample, problem.dimensions
    method = method or next(iter(problem.criteria))
    if method in problem.rules:
        values = problem.rules[method](sample, dimensions)
        findings: list[Finding] = []
        if guards and not problem.whitened:
            values, findings = guarded_rule(values, sample, dimensions)
        return selection_at(problem, values, method, findings)

    if len(sample) < _FEWEST_ROWS:
        raise ValueError(
            f"Choosing bandwidths needs at least {_FEWEST_ROWS} rows, not {len(sample)}. Give bws."
        )
    task = BandwidthSearch(
        problem.criteria, method, dimensions, nmulti, seed, whitened=problem.whitened
    )
    best = guarded_search(task, sample) if guards else unguarded_search(task, sample)
    return selection_at(problem, best.values, best.method, best.findings, best.converged)


def tune(
    tuning: Tuning[Tuned], sample: Sample, regressors: Iterable[int]
) -> tuple[Tuned, list[Finding]]:
    """The guarded search for anything but bandwidths alone, such as an index or knots.

    It returns the optimum, and the groupings along these axes that had to be held out.
    """
    guard = HoldOutGuard(tuning, sample, tuning.search(sample))
    guard.check_regressors(regressors)
    return guard.optimum, guard.findings


def selection_at(
    problem: Problem,
    values: Floats,
    method: str,
    findings: Sequence[Finding] = (),
    converged: bool = True,
) -> Selection:
    """These bandwidths, with the effects of these findings on the sample."""
    sample = problem.sample
    if problem.regressors is not None:
        sample = replace(sample, x=problem.regressors)
    fitted = fitted_sample(sample, findings)
    searched = searched_sample(sample, problem.dimensions, findings)
    if problem.regressors is not None:
        fitted = replace(fitted, x=problem.sample.x)
        searched = replace(searched, x=problem.sample.x)
    return Selection(values, method, fitted, searched, tuple(findings), converged)
