"""The guard against ties, heaps and dependence: hold out together rows that give each other away.

Cross-validation assumes that the other rows know nothing of a held-out row but the curve. Where
they share its heap, its school or its month, a bandwidth near 0 predicts it best. Each way of
grouping the rows is tried in turn, and kept only if the criteria with and without it disagree
by more than chance. On independent rows they agree, and the search stands as np makes it.
"""

from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from npreg.bandwidths.dependence import serial_statistic, value_effect_ratio
from npreg.bandwidths.findings import CHANCE, Code, Finding
from npreg.bandwidths.groupings import (
    LEAST_GROUPED,
    has_ties,
    holding_out,
    labels_of,
    least_width,
    on_a_grid,
)
from npreg.sampling.sample import Sample

Tuned = TypeVar("Tuned")

_FEWEST_GROUPS = 20  # fewer values than this are a regressor's cells, and too few to be clusters
_MOST_LEANING = 0.4  # of what was forgone; a group then has a sixth of the weight in its own fit
_COPIED = 0.95  # of a group's further rows
_VALUE_EFFECTS = 4.0  # on 20 values with independent errors, the ratio is seldom half of this
_FEWEST_IN_A_SERIES = 30  # distinct values, for three spans
# Spans would flatten a sharp curve, so they need strong evidence: more on uneven values, which are
# seldom dates, and less where the fit interpolates, as it seldom does under independent errors.
_SERIAL_Z, _SERIAL_Z_OFF_GRID, _SERIAL_Z_INTERPOLATING = 3.0, 4.0, 2.0
_LEAST_SERIAL_LEAK = 0.1  # of the criterion; if a fit leans on a span, losing it costs more
_INTERPOLATES = 0.6  # gaps; a narrower Gaussian gives a value's own rows two thirds of the weight


class Tuning(Protocol[Tuned]):
    """What the guard needs of a search, whatever it chooses: bandwidths, an index or knots."""

    def search(self, sample: Sample) -> Tuned: ...

    def loss(self, sample: Sample, optimum: Tuned) -> tuple[float, float]:
        """The criterion, as something to minimise, and the unit in which its changes count."""

    def smoother(self, optimum: Tuned, axes: Sequence[int]) -> Sequence[Tuned]:
        """A few choices that smooth more along these axes."""

    def width(self, optimum: Tuned, axis: int) -> float:
        """The standard deviation of the kernel along an axis."""


class HoldOutGuard(Generic[Tuned]):
    """Tries groupings on a search. `optimum` is the best on `sample`, which has those kept."""

    def __init__(self, tuning: Tuning[Tuned], sample: Sample, optimum: Tuned) -> None:
        self.tuning, self.sample, self.optimum = tuning, sample, optimum
        self.findings: list[Finding] = []

    def check_regressors(self, axes: Iterable[int]) -> None:
        """Finer groupings come first, since they leave the errors more degrees of freedom."""
        axes, x = tuple(axes), self.sample.x
        measured = [axis for axis in axes if x.continuous[axis]]
        ties = [Finding(Code.TIED_VALUES, (k,)) for k in measured if has_ties(self.sample, k)]
        if len(axes) > 1 and ties and len(ties) == len(measured):
            ties.insert(0, Finding(Code.TIED_REGRESSORS, axes))
        self._try_all([finding for finding in ties if self._groups_enough(finding)])
        for axis in measured:
            if self._is_serial(axis):
                self._try(Finding(Code.SPANS, (axis,)))

    def check_heaps(self, heaps: Iterable[Finding]) -> None:
        self._try_all([f for f in heaps if all(has_ties(self.sample, axis) for axis in f.axes)])

    def hold_out(self, *findings: Finding) -> None:
        """Keep these groupings without a trial."""
        for finding in findings:
            self.sample = holding_out(self.sample, finding)
            self.findings.append(finding)
        self.optimum = self.tuning.search(self.sample)

    def _try_all(self, candidates: list[Finding]) -> None:
        """Holding out one grouping can let the search collapse on another that had seemed sound."""
        waiting = list(candidates)
        while waiting:
            kept = len(self.findings)
            self._try(waiting.pop(0))
            if len(self.findings) > kept:
                waiting = [each for each in candidates if each not in self.findings]

    def _groups_enough(self, finding: Finding) -> bool:
        sizes = np.bincount(labels_of(self.sample, finding))
        groups = sizes[sizes > 1]
        return len(groups) >= _FEWEST_GROUPS and groups.sum() >= LEAST_GROUPED * len(self.sample)

    def _is_serial(self, axis: int) -> bool:
        """Whether the fit leans on a few neighbours along an axis, and they share their errors."""
        values, width = self.sample.x.distinct(axis)[0], self.tuning.width(self.optimum, axis)
        if len(values) < _FEWEST_IN_A_SERIES or width > least_width(values):
            return False
        if (
            len(values) < len(self.sample) / 2
            and value_effect_ratio(self.sample, axis) < _VALUE_EFFECTS
        ):
            return False  # the rows at each value account for all the scatter of their means
        if not on_a_grid(values):
            return serial_statistic(self.sample, axis, 1) > _SERIAL_Z_OFF_GRID
        gaps = width / float(np.median(np.diff(values)))
        needed = _SERIAL_Z_INTERPOLATING if gaps < _INTERPOLATES else _SERIAL_Z
        runs = {1, max(int(gaps), 1)}  # noise in each row can hide the dependence of single values
        return any(serial_statistic(self.sample, axis, run) > needed for run in runs)

    def _try(self, finding: Finding) -> None:
        """Keep a grouping, and search again, if its rows have given each other away."""
        tuning, plain, rows = self.tuning, self.sample, self.sample.effective_size
        grouped = holding_out(plain, finding)
        before, unit = tuning.loss(plain, self.optimum)
        held, held_unit = tuning.loss(grouped, self.optimum)
        if not rows * (held - before) > CHANCE * unit:
            return
        if finding.code is Code.SPANS and held - before < _LEAST_SERIAL_LEAK * unit:
            return
        evident = _is_evident(grouped, finding)
        if not evident:  # a search is dear, so first see whether smoothing more would help at all
            choices = tuning.smoother(self.optimum, finding.axes)
            gains = (held - tuning.loss(grouped, choice)[0] for choice in choices)
            if not any(rows * gain > CHANCE * held_unit for gain in gains):
                return

        better = tuning.search(grouped)
        after = tuning.loss(plain, better)[0]
        forgone = after - before
        if not rows * forgone > CHANCE * unit:
            return
        if not evident and finding.code is not Code.HEAPS:
            # A fit that still leans on each row's group follows a sharp curve, not shared errors.
            leaning = tuning.loss(grouped, better)[0] - after
            if leaning > _MOST_LEANING * forgone:
                return
        self.sample, self.optimum = grouped, better
        self.findings.append(finding)


def _is_evident(grouped: Sample, finding: Finding) -> bool:
    """Whether the responses themselves show that the groups share their errors."""
    if finding.code in (Code.SPANS, Code.HEAPS):
        return finding.code is Code.SPANS  # which was tested for already
    rows, groups = len(grouped), grouped.hold_outs[-1].max() + 1
    if rows - (grouped.twins.max() + 1) >= _COPIED * (rows - groups):  # as after a faulty merge
        return True
    by_value = finding.code is Code.TIED_VALUES
    return by_value and value_effect_ratio(grouped, *finding.axes) > _VALUE_EFFECTS
