"""The guard against ties, heaps and dependence, which holds out related rows together.

Leave-one-out cross-validation assumes that the other rows tell nothing about the held-out row
beyond the curve itself. If they share its heap, its school or its month, information *leaks*, and
a bandwidth near 0 predicts the row best. Each way of grouping the rows is tried in turn, and kept
only if the criteria with and without it disagree by more than chance. On independent rows they
agree, and the search stands as np makes it.
"""

from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from npreg.bandwidths.dependence import serial_statistic, value_effect_ratio
from npreg.bandwidths.findings import CRITICAL_LR, Code, Finding
from npreg.bandwidths.groupings import (
    LEAST_GROUPED_SHARE,
    group_labels,
    has_ties,
    holding_out,
    on_a_grid,
    span_kernel_width,
)
from npreg.sampling.sample import Sample

Tuned = TypeVar("Tuned")

# Tied rows.
_FEWEST_GROUPS = 20  # fewer values than this are a regressor's cells, and too few to be clusters
_DUPLICATED_SHARE = 0.95  # of the rows beyond each group's first; above it, groups are copies
_LEAST_VALUE_EFFECT_RATIO = 4.0  # on 20 values with independent errors, it is seldom half of this
# The leak that may remain at the grouped optimum, as a share of what the ungrouped criterion
# loses by moving there. At this share a group has a sixth of the weight in its own fit.
_MOST_REMAINING_LEAK = 0.4

# Serial dependence. Spans would flatten a wiggly curve, so they need strong evidence.
_FEWEST_SERIES_VALUES = 30  # enough for three spans
_CRITICAL_Z = 3.0
_CRITICAL_Z_OFF_GRID = 4.0  # unevenly spaced values are seldom dates
_CRITICAL_Z_INTERPOLATING = 2.0  # under independent errors, a fit seldom interpolates
_INTERPOLATING_WIDTH = 0.6  # gaps; a narrower Gaussian puts two thirds of its weight on one value
_LEAST_SERIAL_LEAK = 0.1  # of the criterion; a fit that relies on a row's span loses more


class Tuning(Protocol[Tuned]):
    """What the guard needs of a search, whatever it chooses: bandwidths, an index or knots."""

    def search(self, sample: Sample) -> Tuned:
        """The choice that is best on this sample, with its groups held out."""

    def loss(self, sample: Sample, optimum: Tuned) -> tuple[float, float]:
        """The criterion, as something to minimise, and the unit in which its changes count."""

    def smoother_choices(self, optimum: Tuned, axes: Sequence[int]) -> Sequence[Tuned]:
        """A few choices that smooth more than `optimum` does along these axes."""

    def width(self, optimum: Tuned, axis: int) -> float:
        """The standard deviation of the kernel along an axis."""


class HoldOutGuard(Generic[Tuned]):
    """Tries groupings of the rows on a search, and keeps those that stop a leak.

    The `check_` methods update three attributes: `findings` lists the groupings kept, `sample`
    holds them out, and `optimum` is the best choice on that sample.
    """

    def __init__(self, tuning: Tuning[Tuned], sample: Sample, optimum: Tuned) -> None:
        self.tuning = tuning
        self.sample = sample
        self.optimum = optimum
        self.findings: list[Finding] = []

    def check_regressors(self, axes: Iterable[int]) -> None:
        """Try grouping the rows that are tied in these regressors, and then adjacent ones.

        Finer groupings come first, since they leave the errors more degrees of freedom.
        """
        axes = tuple(axes)
        continuous = [axis for axis in axes if self.sample.x.continuous[axis]]
        tied = [axis for axis in continuous if has_ties(self.sample, axis)]
        candidates = []
        if len(axes) > 1 and tied and tied == continuous:
            candidates.append(Finding(Code.TIED_REGRESSORS, axes))
        candidates += [Finding(Code.TIED_VALUES, (axis,)) for axis in tied]
        self._try_all([finding for finding in candidates if self._has_enough_groups(finding)])
        for axis in continuous:
            if self._is_serial(axis):
                self._try(Finding(Code.SPANS, (axis,)))

    def check_heaps(self, heaps: Iterable[Finding]) -> None:
        """Try each of these groupings by equal values, if its variables have ties."""
        self._try_all(
            [heap for heap in heaps if all(has_ties(self.sample, axis) for axis in heap.axes)]
        )

    def hold_out(self, *findings: Finding) -> None:
        """Keep these groupings without a trial, and search again."""
        for finding in findings:
            self.sample = holding_out(self.sample, finding)
            self.findings.append(finding)
        self.optimum = self.tuning.search(self.sample)

    def _try_all(self, candidates: list[Finding]) -> None:
        """Try each grouping, and try the rejected ones again whenever one is kept.

        Holding out one grouping can let the search collapse on another that had seemed sound.
        """
        waiting = list(candidates)
        while waiting:
            if self._try(waiting.pop(0)):
                waiting = [finding for finding in candidates if finding not in self.findings]

    def _has_enough_groups(self, finding: Finding) -> bool:
        """Whether groups of two or more rows are many enough, and hold enough of the sample."""
        sizes = np.bincount(group_labels(self.sample, finding))
        sizes = sizes[sizes > 1]
        fewest_rows = LEAST_GROUPED_SHARE * len(self.sample)
        return len(sizes) >= _FEWEST_GROUPS and sizes.sum() >= fewest_rows

    def _is_serial(self, axis: int) -> bool:
        """Whether the fit relies on a few neighbours along an axis, whose errors are correlated."""
        values = self.sample.x.distinct(axis)[0]
        width = self.tuning.width(self.optimum, axis)
        if len(values) < _FEWEST_SERIES_VALUES or width > span_kernel_width(values):
            return False
        values_repeat = len(values) < len(self.sample) / 2
        if values_repeat and value_effect_ratio(self.sample, axis) < _LEAST_VALUE_EFFECT_RATIO:
            return False  # the rows at each value account for all the scatter of their means
        if not on_a_grid(values):
            return serial_statistic(self.sample, axis, run_length=1) > _CRITICAL_Z_OFF_GRID

        width_in_gaps = width / float(np.median(np.diff(values)))
        interpolates = width_in_gaps < _INTERPOLATING_WIDTH
        critical = _CRITICAL_Z_INTERPOLATING if interpolates else _CRITICAL_Z
        # Noise in each row can hide the dependence of single values, so runs are tested too.
        run_lengths = {1, max(int(width_in_gaps), 1)}
        return any(serial_statistic(self.sample, axis, length) > critical for length in run_lengths)

    def _try(self, finding: Finding) -> bool:
        """Keep a grouping, with its optimum, if it stops a leak. Returns whether it was kept.

        There are two criteria, ungrouped and grouped, and each has an optimum: the current one
        and the new one. Their losses are compared from the cheapest to compute to the dearest.
        """
        tuning = self.tuning
        ungrouped = self.sample
        grouped = holding_out(ungrouped, finding)

        # Does the current fit predict much worse once each row's group is held out with it?
        ungrouped_loss, unit = tuning.loss(ungrouped, self.optimum)
        grouped_loss, grouped_unit = tuning.loss(grouped, self.optimum)
        leak = grouped_loss - ungrouped_loss
        if not self._exceeds_chance(leak, unit):
            return False
        if finding.code is Code.SPANS and leak < _LEAST_SERIAL_LEAK * unit:
            return False

        # A search is dear, so first see whether smoothing more would help at all.
        evident = _shared_errors_are_evident(grouped, finding)
        if not evident:
            smoother_choices = tuning.smoother_choices(self.optimum, finding.axes)
            gains = (grouped_loss - tuning.loss(grouped, choice)[0] for choice in smoother_choices)
            if not any(self._exceeds_chance(gain, grouped_unit) for gain in gains):
                return False

        # Does the ungrouped criterion reject the new optimum in its turn?
        new_optimum = tuning.search(grouped)
        new_ungrouped_loss = tuning.loss(ungrouped, new_optimum)[0]
        disagreement = new_ungrouped_loss - ungrouped_loss
        if not self._exceeds_chance(disagreement, unit):
            return False

        # A fit that still relies on each row's group follows a wiggly curve, not shared errors.
        if not evident and finding.code is not Code.HEAPS:
            remaining_leak = tuning.loss(grouped, new_optimum)[0] - new_ungrouped_loss
            if remaining_leak > _MOST_REMAINING_LEAK * disagreement:
                return False

        self.sample = grouped
        self.optimum = new_optimum
        self.findings.append(finding)
        return True

    def _exceeds_chance(self, difference: float, unit: float) -> bool:
        """Whether a difference of losses is significant, read as a likelihood-ratio statistic."""
        return self.sample.effective_size * difference > CRITICAL_LR * unit


def _shared_errors_are_evident(grouped: Sample, finding: Finding) -> bool:
    """Whether the responses themselves show that the latest grouping's rows share their errors."""
    if finding.code is Code.SPANS:
        return True  # spans are tried only after a test for serial correlation
    if finding.code is Code.HEAPS:
        return False  # a density has no errors to share
    rows = len(grouped)
    groups = grouped.hold_outs[-1].max() + 1
    distinct_rows = grouped.duplicate_labels.max() + 1
    if rows - distinct_rows >= _DUPLICATED_SHARE * (rows - groups):  # as after a faulty merge
        return True
    if finding.code is Code.TIED_VALUES:
        return value_effect_ratio(grouped, *finding.axes) > _LEAST_VALUE_EFFECT_RATIO
    return False
