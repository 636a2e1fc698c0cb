"""The bandwidth search, guarded against data that cross-validation misreads.

Each guard acts only on a stated trigger, and leaves a `Finding`. The findings alone decide
which problem was searched and how errors are clustered, so stored bandwidths can repeat both.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npreg.bandwidths import shapes
from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Continuous, Dimension, is_continuous, rate
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.groupings import HOLD_OUTS, clustered, holding_out
from npreg.bandwidths.hold_out import HoldOutGuard
from npreg.bandwidths.neighbours import Neighbours, best_nearby
from npreg.bandwidths.rules import DENSITY_RULES
from npreg.bandwidths.search import Optimum, search
from npreg.common import Floats, Ints
from npreg.sampling.sample import Sample

Limits = Mapping[int, tuple[float, float]]

_FEWEST_VALUES = 3  # that a density's search needs beside a point mass
_MOST_MODES = 10  # that a referee would believe; a comb is smoothed until it has half as many
_WIDER = (0.25, 1.0, 4.0)  # multiples of the reference bandwidth at which a leak would show


@dataclass(frozen=True)
class BandwidthSearch:
    """The search for the bandwidths of `dimensions` by one of several criteria.

    If `mixed`, the sample's axes are mixtures of the variables, and not the dimensions.
    """

    criteria: Mapping[str, Callable[..., Criterion]]
    method: str
    dimensions: Sequence[Dimension]
    nmulti: int | None = None
    seed: int = 0
    mixed: bool = False
    limits: Limits = field(default_factory=dict)

    def criterion(self, sample: Sample) -> Criterion:
        return self.criteria[self.method](sample, dimensions=self.dimensions)

    def search(self, sample: Sample, start: Floats | None = None) -> Optimum:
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
        return self.criterion(sample).loss(optimum.values)

    def smoother(self, optimum: Optimum, axes: Sequence[int]) -> list[Optimum]:
        measured = np.flatnonzero(is_continuous(self.dimensions)).tolist()
        widened, choices = [k for k in measured if self.mixed or k in axes], [optimum]
        for multiple in _WIDER:
            values = optimum.values.copy()
            for k in widened:
                dimension = self.dimensions[k]
                assert isinstance(dimension, Continuous)
                scale = len(dimension.column) ** (-1 / rate(self.dimensions))
                wide = min(dimension.start(multiple * scale), dimension.limits()[1])
                values[k] = max(values[k], wide)
            if (values > 1.5 * choices[-1].values).any():
                choices.append(replace(optimum, values=values))
        return choices[1:]

    def width(self, optimum: Optimum, axis: int) -> float:
        return float(optimum.values[axis]) * _unit_width(self.dimensions[axis])

    def at_least(self, floors: Mapping[int, float]) -> BandwidthSearch:
        """The same search, with these bandwidths kept at or above their floors."""
        limits = dict(self.limits)
        for k, floor in floors.items():
            low, high = limits.get(k) or self.dimensions[k].limits()
            limits[k] = max(low, floor), max(high, floor)
        return replace(self, limits=limits)


@dataclass(frozen=True)
class Searched:
    """The bandwidths, the criterion that chose them, and what the guards found."""

    values: Floats
    converged: bool
    method: str
    findings: tuple[Finding, ...]


def guarded_search(task: BandwidthSearch, whole: Sample) -> Searched:
    """np's optimum, unless the data mislead its criterion."""
    findings = [] if task.mixed else _find_point_masses(whole, task.dimensions)
    sample = searched_sample(whole, task.dimensions, findings)
    task = task.at_least(half_gaps(task.dimensions))
    task, grouped, selection, groupings = _search_without_leaks(task, sample)
    if (rows := _dominant_rows(task, grouped, selection.values)) is not None:
        named = _rows_searched(whole, task.dimensions, findings)[rows]
        findings.append(Finding(Code.FAR_ROWS, rows=tuple(named.tolist())))
        task = replace(task, method="cv.ls")
        task, grouped, selection, groupings = _search_without_leaks(task, sample)
    findings += groupings
    selection = _whole_neighbours(task, grouped, selection)
    for code, trigger in (Code.COMB, _floors_against_combs), (Code.FEW_NEIGHBOURS, _fewest_k):
        if not task.mixed and (floors := trigger(task.dimensions, sample, selection.values)):
            task = task.at_least(floors)
            selection = task.search(grouped)
            findings.append(Finding(code, tuple(floors)))
    return Searched(selection.values, selection.converged, task.method, tuple(findings))


def guarded_rule(
    values: Floats, sample: Sample, dimensions: Sequence[Dimension]
) -> tuple[Floats, list[Finding]]:
    """A rule's bandwidths, raised where they would make a density a comb."""
    findings, values = _find_point_masses(sample, dimensions), values.copy()
    if floors := _floors_against_combs(dimensions, sample, values):
        values[list(floors)] = list(floors.values())
        findings.append(Finding(Code.COMB, tuple(floors)))
    return values, findings


def unguarded_search(task: BandwidthSearch, sample: Sample) -> Searched:
    """np's optimum. Like np's descent, it prefers one above the gaps between a density's values."""
    floors, findings = half_gaps(task.dimensions), []
    selection = task.at_least(floors).search(sample)
    while stuck := _at_their_floors(selection, floors):
        findings += [Finding(Code.TIES_UNGUARDED, (k,)) for k in stuck]
        floors = {k: floor for k, floor in floors.items() if k not in stuck}
        selection = task.at_least(floors).search(sample)
    if (rows := _dominant_rows(task, sample, selection.values)) is not None:
        findings.append(Finding(Code.FAR_ROWS_UNGUARDED, rows=tuple(rows.tolist())))
    selection = _whole_neighbours(task, sample, selection)
    return Searched(selection.values, selection.converged, task.method, tuple(findings))


def searched_sample(
    sample: Sample, dimensions: Sequence[Dimension], findings: Sequence[Finding]
) -> Sample:
    """The sample on which the criterion was optimised, after these findings."""
    if len(rows := _rows_searched(sample, dimensions, findings)) < len(sample):
        sample = sample.take(rows)
    for finding in findings:
        if finding.code is Code.POINT_MASS:
            sample = _with_atoms(sample, *finding.axes)
        elif finding.code in HOLD_OUTS:
            sample = holding_out(sample, finding)
    return sample


def fitted_sample(sample: Sample, findings: Sequence[Finding]) -> Sample:
    """The sample on which estimates and their errors rest, after these findings."""
    for finding in findings:
        if finding.code is Code.POINT_MASS:
            sample = _with_atoms(sample, *finding.axes)
        elif finding.code in HOLD_OUTS and finding.code is not Code.HEAPS:
            sample = clustered(sample, finding)
    return sample


def _find_point_masses(sample: Sample, dimensions: Sequence[Dimension]) -> list[Finding]:
    """The outcomes with a value so common that it has a probability, and no density."""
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
    """The rows off a density's spikes, which alone say how smooth the rest of it is."""
    kept = np.ones(len(sample), dtype=bool)
    for axis in _own_densities(dimensions):
        if Finding(Code.POINT_MASS, (axis,)) in findings:
            codes = sample.x.distinct(axis)[1]
            beside = kept & ~shapes.point_masses(sample, axis)[1][codes]
            if len(np.unique(codes[beside])) >= _FEWEST_VALUES:
                kept = beside
    return np.flatnonzero(kept)


def _own_densities(dimensions: Sequence[Dimension]) -> dict[int, Continuous]:
    """The continuous variables whose density, and not distribution function, is wanted."""
    return {
        k: dimension
        for k, dimension in enumerate(dimensions)
        if isinstance(dimension, Continuous) and dimension.density and not dimension.cumulated
    }


def group_floors(sample: Sample, dimensions: Sequence[Dimension]) -> dict[int, float]:
    """The least bandwidth along each axis whose values or spans are held out."""
    return {k: width / _unit_width(dimensions[k]) for k, width in sample.least_widths.items()}


def _unit_width(dimension: Dimension) -> float:
    """The kernel's standard deviation at a bandwidth of 1."""
    assert isinstance(dimension, Continuous)
    if isinstance(dimension, Neighbours):  # half of the k neighbours lie on each side
        return dimension.kernel_sd * dimension.resolution / 2
    return dimension.kernel_sd


def half_gaps(dimensions: Sequence[Dimension]) -> dict[int, float]:
    """Below half the gap between its values, a density is a spike at each of them."""
    return {
        k: dimension.resolution / 2 / dimension.kernel_sd
        for k, dimension in _own_densities(dimensions).items()
        if not isinstance(dimension, Neighbours)
    }


def _at_their_floors(selection: Optimum, floors: Mapping[int, float]) -> list[int]:
    return [k for k, floor in floors.items() if selection.values[k] < 1.01 * floor]


def _search_without_leaks(
    task: BandwidthSearch, sample: Sample
) -> tuple[BandwidthSearch, Sample, Optimum, list[Finding]]:
    """Search, and again with each grouping held out whose rows give each other away."""
    holding = task
    if not task.criterion(sample).holds_out:  # the default criterion stands in for it
        holding = replace(task, method=next(iter(task.criteria)))
    guard = HoldOutGuard(holding, sample, task.search(sample))
    guard.check_regressors(k for k, each in enumerate(task.dimensions) if not each.density)

    heaps = {k: Finding(Code.HEAPS, (k,)) for k in _own_densities(task.dimensions)}
    if task.mixed:
        heaps = {0: Finding(Code.HEAPS, tuple(range(sample.x.rows.shape[1])))}
    # At its floor the criterion has no optimum, so there is no need to test for the cause.
    if stuck := _at_their_floors(guard.optimum, half_gaps(task.dimensions)):
        guard.hold_out(*(heaps.pop(k) for k in stuck))
    guard.check_heaps(heaps.values())
    return holding if guard.findings else task, guard.sample, guard.optimum, guard.findings


def _whole_neighbours(task: BandwidthSearch, sample: Sample, selection: Optimum) -> Optimum:
    if not any(isinstance(dimension, Neighbours) for dimension in task.dimensions):
        return selection
    return replace(selection, values=best_nearby(task.criterion(sample), selection.values))


def _floors_against_combs(
    dimensions: Sequence[Dimension], sample: Sample, values: Floats
) -> dict[int, float]:
    """The plug-in bandwidth, or more, for each variable whose density is a comb.

    Near-ties, as of one county's values over the years, leave no groups to hold out. Among
    several variables, a narrow kernel may be following a ridge, so there the lumps must be real.
    """
    floors = {}
    for k in half_gaps(dimensions):
        dimension = dimensions[k]
        assert isinstance(dimension, Continuous)
        width = float(values[k]) * dimension.kernel_sd
        alone = is_continuous(dimensions).sum() == 1
        comb = shapes.count_modes(sample, k, width) > _MOST_MODES
        if comb and (alone or shapes.is_lumpy(sample, k, width)):
            weights = None if dimension.weights is None else sample.weights
            gaussian = Continuous(sample.x.rows[:, k], weights, "gaussian", 2, density=True)
            width = max(width, float(DENSITY_RULES["plugin"](sample, [gaussian])[0]))
            while shapes.count_modes(sample, k, width) > _MOST_MODES / 2:
                width *= 1.5
            floors[k] = width / dimension.kernel_sd
    return floors


def _fewest_k(dimensions: Sequence[Dimension], sample: Sample, values: Floats) -> dict[int, float]:
    """√(distinct values) for each k of a generalized density, if any k is below that.

    With few neighbours its spikes hold more than unit mass, which the criteria reward.
    """
    floors = {
        k: float(int(len(each.distinct) ** 0.5))
        for k, each in enumerate(dimensions)
        if isinstance(each, Neighbours) and each.density and not each.adaptive
    }
    return floors if any(values[k] < least for k, least in floors.items()) else {}


def _dominant_rows(task: BandwidthSearch, sample: Sample, values: Floats) -> Ints | None:
    """The few rows, if any, without which likelihood cross-validation would halve some h."""
    local = any(isinstance(each, Neighbours) for each in task.dimensions)  # h adapts already
    if local or len(sample) < 10 or (losses := task.criterion(sample).row_losses(values)) is None:
        return None
    excess = sample.weights * (losses - np.median(losses))
    for labels in sample.hold_outs:  # tied rows are held out, and lie far out, as one
        excess = np.maximum(excess, np.bincount(labels, np.where(excess > 3, excess, 0))[labels])
    # At the optimum the squared distances add up to about n, so such a row holds much of n.
    extreme = excess > max(3, 0.05 * len(sample))
    if not extreme.any() or extreme.mean() > 0.5:
        return None
    without = task.search(sample.take(np.flatnonzero(~extreme)), start=values).values
    halved = (without < values / 2) & is_continuous(task.dimensions)
    return np.flatnonzero(extreme) if halved.any() else None
