"""The bandwidth search, guarded against data that cross-validation misreads.

Each guard acts only on a stated trigger, and leaves a `Finding`. The findings alone decide
which problem was searched and how errors are clustered, so stored bandwidths can repeat both.
The guards act in this order:

1. Point masses: the search for a density leaves out the rows on a spike.
2. Ties, heaps and serial dependence: related rows are held out together (see `hold_out`).
3. Far rows: if a few dominate the likelihood, least-squares cross-validation replaces it.
4. Combs, and too few neighbours: the search is repeated above a *floor*, or least bandwidth.

A *width* is a kernel's standard deviation, which unlike a bandwidth means the same for any kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npreg.bandwidths import shapes
from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Continuous, Dimension, is_continuous, rate, reference_scale
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.groupings import HOLD_OUTS, clustered, holding_out
from npreg.bandwidths.hold_out import HoldOutGuard
from npreg.bandwidths.neighbours import Neighbours, best_nearby
from npreg.bandwidths.rules import DENSITY_RULES
from npreg.bandwidths.search import Limits, Optimum, search
from npreg.common import Floats, Ints
from npreg.sampling.sample import Sample

_FEWEST_VALUES_OFF_SPIKES = 3  # that a density's search needs once the spikes are left out
_AT_FLOOR = 1.01  # times the floor; a descent can stop just short of its limit

# Smoother choices, at which a leak would show.
_SMOOTHER_MULTIPLES = (0.25, 1.0, 4.0)  # of the reference bandwidth
_LEAST_WIDENING = 1.5  # over the previous choice; a closer one is not worth evaluating

# Combs.
_MOST_MODES = 10  # more are seldom believable in economic data
_MOST_MODES_AFTER_SMOOTHING = _MOST_MODES / 2  # so that the result is well clear of the trigger
_COMB_WIDENING = 1.5  # per step; a smaller factor overshoots less, but takes more steps

# Far rows. A row's excess is its negative log-likelihood, less the median row's.
_FEWEST_ROWS_FOR_FAR_ROWS = 10  # among fewer, every row has a large part in the likelihood
_LEAST_EXCESS = 3  # a density of a twentieth of the median row's
_LEAST_EXCESS_SHARE = 0.05  # of n, which is about the sum of all squared distances at the optimum
_MOST_FAR_SHARE = 0.5  # of the rows; a majority cannot be outliers
_LEAST_INFLATION = 2  # the factor by which far rows must have raised some bandwidth


@dataclass(frozen=True)
class BandwidthSearch:
    """The search for the bandwidths of `dimensions`, as a `Tuning` for the hold-out guard.

    `method` names the one of `criteria` to optimise; the first is the default. If `whitened`,
    the sample's axes are linear combinations of the variables, as under a full bandwidth matrix,
    so that axis k is not dimension k.
    """

    criteria: Mapping[str, Callable[..., Criterion]]
    method: str
    dimensions: Sequence[Dimension]
    nmulti: int | None = None
    seed: int = 0
    whitened: bool = False
    limits: Limits = field(default_factory=dict)

    def criterion(self, sample: Sample) -> Criterion:
        """The chosen criterion on this sample."""
        return self.criteria[self.method](sample, dimensions=self.dimensions)

    def search(self, sample: Sample, start: Floats | None = None) -> Optimum:
        """The best bandwidths on this sample, above the floors that its held-out groups set."""
        return search(
            self.criterion,
            sample,
            rate=rate(self.dimensions),
            nmulti=self.nmulti,
            seed=self.seed,
            limits=self.at_least(group_floors(sample, self.dimensions)).limits,
            start=start,
        )

    def loss(self, sample: Sample, optimum: Optimum) -> tuple[float, float]:
        """The criterion, as something to minimise, and the unit in which its changes count."""
        return self.criterion(sample).loss(optimum.values)

    def smoother_choices(self, optimum: Optimum, axes: Sequence[int]) -> list[Optimum]:
        """Up to three choices with ever larger bandwidths along these axes."""
        to_widen = {
            k: dimension
            for k, dimension in enumerate(self.dimensions)
            if isinstance(dimension, Continuous) and (self.whitened or k in axes)
        }
        choices = []
        previous = optimum.values
        for multiple in _SMOOTHER_MULTIPLES:
            values = optimum.values.copy()
            for k, dimension in to_widen.items():
                scale = reference_scale(len(dimension.column), self.dimensions)
                bandwidth = min(dimension.start(multiple * scale), dimension.limits()[1])
                values[k] = max(values[k], bandwidth)
            if (values > _LEAST_WIDENING * previous).any():
                choices.append(replace(optimum, values=values))
                previous = values
        return choices

    def width(self, optimum: Optimum, axis: int) -> float:
        """The standard deviation of the kernel along an axis."""
        return float(optimum.values[axis]) * _width_per_bandwidth(self.dimensions[axis])

    def at_least(self, floors: Mapping[int, float]) -> BandwidthSearch:
        """The same search, with these bandwidths kept at or above their floors."""
        limits = dict(self.limits)
        for k, floor in floors.items():
            low, high = limits.get(k) or self.dimensions[k].limits()
            limits[k] = max(low, floor), max(high, floor)
        return replace(self, limits=limits)


@dataclass(frozen=True)
class SearchOutcome:
    """The bandwidths, the criterion that chose them, and what the guards found."""

    values: Floats
    converged: bool
    method: str
    findings: tuple[Finding, ...]


def guarded_search(task: BandwidthSearch, whole: Sample) -> SearchOutcome:
    """The criterion's optimum, as in np, unless a guard finds that the data mislead it."""
    dimensions = task.dimensions
    findings = [] if task.whitened else _find_point_masses(whole, dimensions)
    sample = searched_sample(whole, dimensions, findings)

    task, guard = _search_without_leaks(task.at_least(half_gap_floors(dimensions)), sample)
    far_rows = _far_rows(task, guard.sample, guard.optimum.values)
    if far_rows is not None:
        rows_of_whole = _rows_searched(whole, dimensions, findings)[far_rows]
        findings.append(Finding(Code.FAR_ROWS, rows=tuple(rows_of_whole.tolist())))
        task, guard = _search_without_leaks(replace(task, method="cv.ls"), sample)
    findings += guard.findings
    optimum = _with_best_nearby_k(task, guard.sample, guard.optimum)

    if not task.whitened:
        for code, find_floors in (
            (Code.COMB, _floors_against_combs),
            (Code.FEW_NEIGHBOURS, _floors_against_few_neighbours),
        ):
            floors = find_floors(dimensions, sample, optimum.values)
            if floors:
                task = task.at_least(floors)
                optimum = task.search(guard.sample)
                findings.append(Finding(code, tuple(floors)))
    return SearchOutcome(optimum.values, optimum.converged, task.method, tuple(findings))


def guarded_rule(
    values: Floats, sample: Sample, dimensions: Sequence[Dimension]
) -> tuple[Floats, list[Finding]]:
    """A rule's bandwidths, raised where they would make a density a comb, and the findings."""
    findings = _find_point_masses(sample, dimensions)
    floors = _floors_against_combs(dimensions, sample, values)
    values = values.copy()
    if floors:
        values[list(floors)] = list(floors.values())
        findings.append(Finding(Code.COMB, tuple(floors)))
    return values, findings


def unguarded_search(task: BandwidthSearch, sample: Sample) -> SearchOutcome:
    """The criterion's optimum, as in np. Ties and far rows are reported, but not remedied.

    Like np's descent, it prefers an optimum above the gaps between a density's values. It looks
    below them only if there is none.
    """
    findings = []
    floors = half_gap_floors(task.dimensions)
    optimum = task.at_least(floors).search(sample)
    while stuck := _at_their_floors(optimum, floors):
        findings += [Finding(Code.TIES_UNGUARDED, (k,)) for k in stuck]
        floors = {k: floor for k, floor in floors.items() if k not in stuck}
        optimum = task.at_least(floors).search(sample)
    far_rows = _far_rows(task, sample, optimum.values)
    if far_rows is not None:
        findings.append(Finding(Code.FAR_ROWS_UNGUARDED, rows=tuple(far_rows.tolist())))
    optimum = _with_best_nearby_k(task, sample, optimum)
    return SearchOutcome(optimum.values, optimum.converged, task.method, tuple(findings))


def searched_sample(
    sample: Sample, dimensions: Sequence[Dimension], findings: Sequence[Finding]
) -> Sample:
    """The sample on which the criterion is optimised, given these findings.

    It lacks the rows on a density's spikes, and has the findings' atoms and held-out groups.
    """
    rows = _rows_searched(sample, dimensions, findings)
    if len(rows) < len(sample):
        sample = sample.take(rows)
    for finding in findings:
        if finding.code is Code.POINT_MASS:
            sample = _with_atoms(sample, *finding.axes)
        elif finding.code in HOLD_OUTS:
            sample = holding_out(sample, finding)
    return sample


def fitted_sample(sample: Sample, findings: Sequence[Finding]) -> Sample:
    """The sample on which estimates and their errors rest, given these findings.

    It has every row, and the findings' atoms. Held-out groups become clusters, except for heaps,
    whose rows are rounded alike but still independent.
    """
    for finding in findings:
        if finding.code is Code.POINT_MASS:
            sample = _with_atoms(sample, *finding.axes)
        elif finding.code in HOLD_OUTS and finding.code is not Code.HEAPS:
            sample = clustered(sample, finding)
    return sample


def group_floors(sample: Sample, dimensions: Sequence[Dimension]) -> dict[int, float]:
    """The least bandwidth along each axis whose tied values or spans are held out."""
    return {
        k: width / _width_per_bandwidth(dimensions[k]) for k, width in sample.least_widths.items()
    }


def half_gap_floors(dimensions: Sequence[Dimension]) -> dict[int, float]:
    """The least fixed bandwidth for each variable whose density is wanted.

    It makes the kernel's width half the median gap between the variable's values. Below that, the
    density is a spike at each of them.
    """
    return {
        k: dimension.median_gap / 2 / dimension.kernel_sd
        for k, dimension in _density_dimensions(dimensions).items()
        if not isinstance(dimension, Neighbours)
    }


def _density_dimensions(dimensions: Sequence[Dimension]) -> dict[int, Continuous]:
    """The continuous variables whose density, and not distribution function, is wanted."""
    return {
        k: dimension
        for k, dimension in enumerate(dimensions)
        if isinstance(dimension, Continuous) and dimension.density and not dimension.cumulated
    }


def _width_per_bandwidth(dimension: Dimension) -> float:
    """The kernel's standard deviation at a bandwidth of 1."""
    assert isinstance(dimension, Continuous)
    if isinstance(dimension, Neighbours):  # half of the k neighbours lie on each side
        return dimension.kernel_sd * dimension.median_gap / 2
    return dimension.kernel_sd


def _at_their_floors(optimum: Optimum, floors: Mapping[int, float]) -> list[int]:
    """The positions of the bandwidths that the search ran down to their floors."""
    return [k for k, floor in floors.items() if optimum.values[k] < _AT_FLOOR * floor]


def _find_point_masses(sample: Sample, dimensions: Sequence[Dimension]) -> list[Finding]:
    """A finding for each outcome with a value so common that it has a probability of its own."""
    return [
        Finding(Code.POINT_MASS, (k,))
        for k, dimension in enumerate(dimensions)
        if isinstance(dimension, Continuous)
        and dimension.density
        and shapes.point_masses(sample, k)[0].any()
    ]


def _with_atoms(sample: Sample, axis: int) -> Sample:
    return replace(sample, atoms={**sample.atoms, axis: shapes.atoms_of(sample, axis)})


def _rows_searched(
    sample: Sample, dimensions: Sequence[Dimension], findings: Sequence[Finding]
) -> Ints:
    """The rows that are not on a density's spikes. They alone say how smooth the rest of it is."""
    kept = np.ones(len(sample), dtype=bool)
    for axis in _density_dimensions(dimensions):
        if Finding(Code.POINT_MASS, (axis,)) in findings:
            ranks = sample.x.distinct(axis)[1]
            is_spike = shapes.point_masses(sample, axis)[1]
            off_spikes = kept & ~is_spike[ranks]
            if len(np.unique(ranks[off_spikes])) >= _FEWEST_VALUES_OFF_SPIKES:
                kept = off_spikes
    return np.flatnonzero(kept)


def _search_without_leaks(
    task: BandwidthSearch, sample: Sample
) -> tuple[BandwidthSearch, HoldOutGuard[Optimum]]:
    """Search, and search again under each grouping of the rows that stops a leak.

    Returns the task that chose the optimum, and the guard that holds it. If groups are needed and
    the task's criterion cannot hold them out, the default criterion takes its place.
    """
    grouped_task = task
    if not task.criterion(sample).can_hold_out_groups:
        grouped_task = replace(task, method=next(iter(task.criteria)))
    guard = HoldOutGuard(grouped_task, sample, task.search(sample))
    regressors = [k for k, dimension in enumerate(task.dimensions) if not dimension.density]
    guard.check_regressors(regressors)

    if task.whitened:  # the first bandwidth serves all the continuous axes
        heaps = {0: Finding(Code.HEAPS, tuple(range(sample.x.rows.shape[1])))}
    else:
        heaps = {k: Finding(Code.HEAPS, (k,)) for k in _density_dimensions(task.dimensions)}
    # At its floor the criterion has no optimum, so there is no need to test for the cause.
    stuck = _at_their_floors(guard.optimum, half_gap_floors(task.dimensions))
    if stuck:
        guard.hold_out(*(heaps[k] for k in stuck))
    guard.check_heaps(heap for k, heap in heaps.items() if k not in stuck)

    if guard.findings:
        return grouped_task, guard
    return task, guard


def _far_rows(task: BandwidthSearch, sample: Sample, values: Floats) -> Ints | None:
    """The few rows without which likelihood cross-validation would halve some h, or None."""
    if _uses_neighbours(task.dimensions):  # h already widens around a far row
        return None
    if len(sample) < _FEWEST_ROWS_FOR_FAR_ROWS:
        return None
    losses = task.criterion(sample).row_losses(values)
    if losses is None:
        return None

    excess = sample.weights * (losses - np.median(losses))
    for labels in sample.hold_outs:  # tied rows are held out, and lie far out, as one
        group_excess = np.bincount(labels, np.where(excess > _LEAST_EXCESS, excess, 0))
        excess = np.maximum(excess, group_excess[labels])
    is_far = excess > max(_LEAST_EXCESS, _LEAST_EXCESS_SHARE * len(sample))
    if not is_far.any() or is_far.mean() > _MOST_FAR_SHARE:
        return None

    values_without = task.search(sample.take(np.flatnonzero(~is_far)), start=values).values
    inflated = (values_without < values / _LEAST_INFLATION) & is_continuous(task.dimensions)
    return np.flatnonzero(is_far) if inflated.any() else None


def _uses_neighbours(dimensions: Sequence[Dimension]) -> bool:
    return any(isinstance(dimension, Neighbours) for dimension in dimensions)


def _with_best_nearby_k(task: BandwidthSearch, sample: Sample, optimum: Optimum) -> Optimum:
    """The optimum, with each number of neighbours moved to the best whole number near it."""
    if not _uses_neighbours(task.dimensions):
        return optimum
    return replace(optimum, values=best_nearby(task.criterion(sample), optimum.values))


def _floors_against_combs(
    dimensions: Sequence[Dimension], sample: Sample, values: Floats
) -> dict[int, float]:
    """A floor for each variable whose density is a comb: the plug-in bandwidth, or more.

    Near-ties, as of one county's values over the years, leave no groups to hold out. Among
    several variables, a narrow kernel may be following a ridge, so there the lumps must be real.
    """
    univariate = is_continuous(dimensions).sum() == 1
    floors = {}
    for k, dimension in _density_dimensions(dimensions).items():
        if isinstance(dimension, Neighbours):
            continue
        width = float(values[k]) * dimension.kernel_sd
        is_comb = shapes.count_modes(sample, k, width) > _MOST_MODES
        if is_comb and (univariate or shapes.is_lumpy(sample, k, width)):
            weights = None if dimension.weights is None else sample.weights
            gaussian = Continuous(sample.x.rows[:, k], weights, "gaussian", order=2, density=True)
            width = max(width, float(DENSITY_RULES["plugin"](sample, [gaussian])[0]))
            while shapes.count_modes(sample, k, width) > _MOST_MODES_AFTER_SMOOTHING:
                width *= _COMB_WIDENING
            floors[k] = width / dimension.kernel_sd
    return floors


def _floors_against_few_neighbours(
    dimensions: Sequence[Dimension], sample: Sample, values: Floats
) -> dict[int, float]:
    """A floor of √(distinct values) for each k of a generalized density, if any k is below its own.

    With few neighbours that density's spikes hold more than unit mass, which the criteria reward.
    """
    floors = {
        k: float(int(len(dimension.distinct) ** 0.5))
        for k, dimension in enumerate(dimensions)
        if isinstance(dimension, Neighbours) and dimension.density and not dimension.adaptive
    }
    if any(values[k] < floor for k, floor in floors.items()):
        return floors
    return {}
