"""Nearest-neighbour bandwidths: h is a distance to the k-th neighbour, variable by variable.

Tied rows count as one neighbour, so h is never 0 and moves continuously with the point.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass

import numpy as np

from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Continuous
from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.axes import Smooth
from npreg.engine.points import add_by_label

_SHARE_WITHIN_BANDWIDTH = 0.6  # times h/σ: about the share of a normal sample within h of a row
_JUST_INSIDE = 1 - 1e-9  # of a bandwidth, so that rounding cannot let in the k-th neighbour

# The final scan around each k. A wider or finer one would cost more evaluations.
_NEARBY_SHARE = 0.25  # of k, on each side
_LEAST_NEARBY_REACH = 4
_NEARBY_TRIALS = 17


@dataclass(frozen=True, eq=False)
class NeighbourDistance:
    """The distance from a point to its (k + 1)-th nearest of the sorted `values`, over `unit`."""

    values: Floats
    k: int
    unit: float

    def __call__(self, points: Floats) -> Floats:
        # The nearest k + 1 values are consecutive. Of all such windows, theirs is one of the two
        # whose midpoints bracket the point.
        firsts = self.values[: -self.k]
        lasts = self.values[self.k :]
        next_window = np.searchsorted(firsts / 2 + lasts / 2, points)
        windows = np.clip([next_window - 1, next_window], 0, len(firsts) - 1)
        to_farther_end = np.maximum(points - firsts[windows], lasts[windows] - points)
        return to_farther_end.min(axis=0) / self.unit


class Neighbours(Continuous):
    """A continuous variable whose bandwidth is given as a number of neighbours, k.

    If `adaptive`, h is measured from each sample row, and otherwise from each point of evaluation.
    Distances are always the full sample's, so a k means the same h on a search's subsamples.
    """

    _widening = 1.0

    def __init__(
        self,
        column: Floats,
        weights: Floats | None,
        family: str,
        order: int,
        density: bool,
        adaptive: bool,
    ) -> None:
        super().__init__(column, weights, family, order, density)
        self.adaptive = adaptive
        self.differentiable = False
        self.kinked = True

    def axis(self, value: float, operator: str = "normal") -> Smooth:
        """This variable's factor of the product kernel, with `value` neighbours."""
        if self.adaptive and operator == "convolution":
            raise ValueError(
                "bwtype='adaptive_nn' has no convolution kernel, and so its densities have no "
                "cv.ls. Use 'cv.ml'."
            )
        if self.density and not self.adaptive and operator == "integral":
            raise ValueError(
                "With bwtype='generalized_nn' a density does not integrate to 1, so there is no "
                "distribution function. Use 'adaptive_nn' or 'fixed'."
            )
        k = int(value)
        values = self.distinct
        h_at_median = float(values[(len(values) + k) // 2] - values[(len(values) - k) // 2]) / 2
        # Each h is passed on as a multiple of this bandwidth. A power of two divides out exactly,
        # so the k-th neighbour stays on a window's edge.
        bandwidth = 2.0 ** round(math.log2(h_at_median))
        distance = NeighbourDistance(values, k, bandwidth)
        unit = h_at_median if self.density else min(h_at_median * self.kernel_sd, self.widest_unit)
        # An integrated kernel has no factor 1/h, and a regressor's cancels unless it varies by row.
        divides_by_h = operator != "integral" and (self.adaptive or self.density)
        return Smooth(
            profiles.OPERATORS[operator](self.profile),
            bandwidth * self._widening,
            unit=unit,
            at_target=None if self.adaptive else distance,
            at_source=distance if self.adaptive else None,
            inverse_h_power=1 if divides_by_h else 0,
        )

    def limits(self) -> tuple[float, float]:
        """The fewest and the most neighbours."""
        return 1.0, len(self.distinct) - 1.0

    def start(self, scale: float) -> float:
        """About as many neighbours as lie within the fixed starting h, in a normal sample."""
        return _SHARE_WITHIN_BANDWIDTH * len(self.distinct) * super().start(scale) / self.spread

    def coordinate(self, value: float) -> float:
        """log k."""
        return math.log(value)

    def value(self, coordinate: float) -> tuple[float, float]:
        """The nearest whole k, and a derivative of 0."""
        return float(round(math.exp(coordinate))), 0.0

    def checked(self, value: float, name: str) -> float:
        """A user's number of neighbours, if it is valid."""
        most = len(self.distinct) - 1
        if not 1 <= value <= most or value % 1:
            raise ValueError(
                f"The bandwidth of {name!r} is a number of neighbours, and tied rows count as "
                f"one: it must be a whole number from 1 to {most}, not {value:g}."
            )
        return float(value)

    def scale_factor(self, value: float, scale: float) -> float:
        """k itself, which has no units to scale away."""
        return value

    def smoothed_out(self, value: float) -> bool:
        """Never, since even the largest k keeps h within the range of the data."""
        return False

    def widened(self, factor: float) -> Neighbours:
        """The same variable with every h multiplied by a factor."""
        other = copy.copy(self)
        other._widening = factor
        return other

    def bandwidth_influence(self, value: float, slopes: Floats) -> Floats:
        """Each row's influence on some estimates through the other rows' adaptive bandwidths.

        `slopes[estimate, j]` is the derivative in log h_j. A new value within h_j of row j
        shrinks that h by a share 1/k; a row that ties with another adds no value.
        """
        values, ranks, counts = np.unique(self.column, return_inverse=True, return_counts=True)
        reach = NeighbourDistance(values, int(value), 1.0)(values)[ranks] * _JUST_INSIDE
        # Row j's window covers the values from starts[j] up to ends[j]. A running total over the
        # values then sums the slopes of all the windows that cover each.
        starts = np.searchsorted(values, self.column - reach)
        ends = np.searchsorted(values, self.column + reach, "right")
        entering = add_by_label(starts, slopes.T, len(values) + 1)
        leaving = add_by_label(ends, slopes.T, len(values) + 1)
        untied = counts[ranks] == 1
        influence = (leaving - entering).cumsum(axis=0)[ranks].T * untied / value
        return influence - influence.mean(axis=1, keepdims=True)


def best_nearby(criterion: Criterion, values: Floats) -> Floats:
    """The bandwidths with each k in turn moved to the best of some whole numbers around it.

    Criteria are jagged in k, so a descent is easily trapped near their optimum.
    """
    for position, parameter in enumerate(criterion.parameters):
        if not isinstance(parameter, Neighbours):
            continue
        reach = max(values[position] * _NEARBY_SHARE, _LEAST_NEARBY_REACH)
        nearby = np.round(values[position] + np.linspace(-1, 1, _NEARBY_TRIALS) * reach)
        trials = []
        for k in np.unique(np.clip(nearby, *parameter.limits())):
            trial = values.copy()
            trial[position] = k
            trials.append(trial)
        values = min(trials, key=lambda trial: criterion.loss(trial)[0])
    return values
