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


@dataclass(frozen=True, eq=False)
class NeighbourDistance:
    """The distance from a point to its (k + 1)-th nearest of the sorted `values`, over `unit`."""

    values: Floats
    k: int
    unit: float

    def __call__(self, points: Floats) -> Floats:
        # The nearest k + 1 values are a run: one of the two whose midpoints bracket the point.
        first, last = self.values[: -self.k], self.values[self.k :]
        after = np.searchsorted(first / 2 + last / 2, points)
        runs = np.clip([after - 1, after], 0, len(first) - 1)
        return np.maximum(points - first[runs], last[runs] - points).min(axis=0) / self.unit


class Neighbours(Continuous):
    """A continuous variable whose bandwidth is k. Each row sets its own h if `adaptive`.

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
        self.adaptive, self.differentiable, self.kinked = adaptive, False, True

    def axis(self, value: float, operator: str = "normal") -> Smooth:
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
        k, values = int(value), self.distinct
        typical = float(values[(len(values) + k) // 2] - values[(len(values) - k) // 2]) / 2
        # A power of two divides out exactly, so the k-th neighbour stays on a window's edge.
        bandwidth = 2.0 ** round(math.log2(typical))
        distance = NeighbourDistance(values, k, bandwidth)
        return Smooth(
            profiles.OPERATORS[operator](self.profile),
            bandwidth * self._widening,
            unit=typical if self.density else min(typical * self.kernel_sd, self.widest_unit),
            at_target=None if self.adaptive else distance,
            at_source=distance if self.adaptive else None,
            inverse_h_power=int(operator != "integral" and (self.adaptive or self.density)),
        )

    def limits(self) -> tuple[float, float]:
        return 1.0, len(self.distinct) - 1.0

    def start(self, scale: float) -> float:
        """About the neighbours within a fixed start's h, in a normal sample."""
        return 0.6 * len(self.distinct) * super().start(scale) / self.spread

    def coordinate(self, value: float) -> float:
        return math.log(value)

    def value(self, coordinate: float) -> tuple[float, float]:
        return float(round(math.exp(coordinate))), 0.0

    def checked(self, value: float, name: str) -> float:
        most = len(self.distinct) - 1
        if not 1 <= value <= most or value % 1:
            raise ValueError(
                f"The bandwidth of {name!r} is a number of neighbours, and tied rows count as "
                f"one: it must be a whole number from 1 to {most}, not {value:g}."
            )
        return float(value)

    def scale_factor(self, value: float, scale: float) -> float:
        return value

    def smoothed_out(self, value: float) -> bool:
        return False

    def widened(self, factor: float) -> Neighbours:
        """The same variable with every h multiplied by a factor."""
        other = copy.copy(self)
        other._widening = factor
        return other

    def crowding(self, value: float, slopes: Floats) -> Floats:
        """Each row's influence on some estimates through the other rows' adaptive bandwidths.

        `slopes[estimate, j]` is the derivative in log h_j. A new value within h_j of row j
        shrinks that h by a share 1/k; a row that ties with another adds no value.
        """
        values, codes, counts = np.unique(self.column, return_inverse=True, return_counts=True)
        reach = NeighbourDistance(values, int(value), 1.0)(values)[codes] * (1 - 1e-9)
        starts = np.searchsorted(values, self.column - reach)
        ends = np.searchsorted(values, self.column + reach, "right")
        entering, leaving = (add_by_label(at, slopes.T, len(values) + 1) for at in (starts, ends))
        influence = (leaving - entering).cumsum(axis=0)[codes].T * (counts[codes] == 1) / value
        return influence - influence.mean(axis=1, keepdims=True)


def best_nearby(criterion: Criterion, values: Floats) -> Floats:
    """Try each k within a quarter of itself: criteria are jagged in k, and trap a descent."""

    def loss(trial: Floats) -> float:
        return criterion.loss(trial)[0]

    for d, parameter in enumerate(criterion.parameters):
        if isinstance(parameter, Neighbours):
            steps = np.linspace(-1, 1, 17) * max(values[d] / 4, 4)
            ks = np.clip(np.round(values[d] + steps), *parameter.limits())
            values = min(
                (np.where(np.arange(len(values)) == d, k, values) for k in np.unique(ks)), key=loss
            )
    return values
