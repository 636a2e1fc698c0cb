"""How each variable is smoothed: its kernel at a bandwidth, and the range of that bandwidth.

Each dimension also gives the coordinate in which the search moves its bandwidth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.axes import Axis, LevelWeights, Smooth
from npreg.engine.categorical import largest_lambda, level_table

NORMAL_REFERENCE = 1.059224  # np's constant
_WIDEST = 1e5  # standard deviations; the kernel is then flat to 1e-9
_FLAT, _SHARP = 1e10, 1e-30  # standard deviations, past which a given bandwidth changes nothing
_MOST_DEVIATIONS = 5.0  # the sd of a lognormal variable is under 4 median absolute deviations


class Parameter(Protocol):
    """Something that the search chooses, through a coordinate in which a step of 1 is large."""

    differentiable: bool
    kinked: bool

    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""

    def start(self, scale: float) -> float:
        """A starting value; `scale` is n^(−1/(4 + q)), times a factor that the scan varies."""

    def coordinate(self, value: float) -> float: ...

    def value(self, coordinate: float) -> tuple[float, float]:
        """The value, and the derivative of what gradients refer to (log h, or else the value)."""


class Continuous:
    """A measured variable. If its `density` is being estimated, it cannot be smoothed out."""

    bounds = -math.inf, math.inf  # the known support of a density
    cumulated = False  # only its distribution function is wanted, to which h = 0 does no harm
    axes = 1  # how many variables share this bandwidth

    def __init__(
        self, column: Floats, weights: Floats | None, family: str, order: int, density: bool
    ) -> None:
        self.column, self.weights, self.density = column, weights, density
        self.family, self.order = family, order
        self.profile = profiles.kernel_profile(family, order)
        self.differentiable, self.kinked = family != "uniform", self.profile.compact
        self.kernel_sd = math.sqrt(profiles.moment(profiles.kernel_profile(family), 2))

    def cumulate(self) -> None:
        """Put it in a distribution function. An outcome's integrated kernel has no jumps."""
        self.cumulated = True
        if self.density and type(self) is Continuous:
            self.differentiable, self.kinked = True, False

    def axis(self, value: float, operator: str = "normal") -> Smooth:
        unit = value if self.density else min(value * self.kernel_sd, self.widest_unit)
        return Smooth(profiles.OPERATORS[operator](self.profile), value, unit)

    def quantiles(self, column: Floats, shares: Sequence[float]) -> Floats:
        if self.weights is None:
            return np.quantile(column, shares)
        return np.quantile(column, shares, weights=self.weights, method="inverted_cdf")

    @cached_property
    def sd(self) -> float:
        centred = self.column - np.average(self.column, weights=self.weights)
        size, n = float(np.abs(centred).max()), len(centred)
        if not size:
            return 1.0
        return size * math.sqrt(
            np.average((centred / size) ** 2, weights=self.weights) * n / (n - 1)
        )

    @cached_property
    def spread(self) -> float:
        """np's robust scale: the least positive of the sd, and the scaled IQR and MAD."""
        low, median, high = self.quantiles(self.column, [0.25, 0.5, 0.75])
        mad = self.quantiles(np.abs(self.column - median), [0.5])[0]
        candidates = self.sd, (high - low) / 1.3489795003921634, 1.4826 * mad
        return float(min(candidate for candidate in candidates if candidate > 0))

    @cached_property
    def widest_unit(self) -> float:
        """The unit of offsets under a wide kernel: the sd, unless far values have inflated it.

        Local designs are stabilised in this unit, so one too large would flatten every slope.
        """
        values = self.distinct
        deviations = np.abs(values - np.median(values))
        return min(self.sd, _MOST_DEVIATIONS * float(np.median(deviations)) or self.sd)

    @cached_property
    def distinct(self) -> Floats:
        return np.unique(self.column)

    @cached_property
    def resolution(self) -> float:
        """The median gap between neighbouring distinct values."""
        return float(np.median(np.diff(self.distinct)))

    def limits(self) -> tuple[float, float]:
        lowest = self.spread * max(1e-6, 0.02 / len(self.column))
        highest = min((1e2 if self.density else _WIDEST) * self.sd, self.bounds[1] - self.bounds[0])
        return lowest / self.kernel_sd, highest / self.kernel_sd

    def start(self, scale: float) -> float:
        return NORMAL_REFERENCE * self.spread * scale * math.sqrt(self.order / 2) / self.kernel_sd

    # ½ log(1 + (s/h)²) is −log h for small h, but reaches h = ∞ at 0, where the criterion
    # is smooth in 1/h². So the search has no plateau to stall on, and can leave that end.
    def coordinate(self, value: float) -> float:
        ratio = 2 * self.sd / (self.kernel_sd * value)
        return math.log(ratio) if self.density else math.log1p(ratio**2) / 2

    def value(self, coordinate: float) -> tuple[float, float]:
        scale = 2 * self.sd / self.kernel_sd
        if self.density:
            return scale * math.exp(-coordinate), -1.0
        squared = math.expm1(2 * coordinate)
        return scale / math.sqrt(squared), -1 - 1 / squared

    def checked(self, value: float, name: str) -> float:
        """A user's bandwidth, if it is valid. An infinite one smooths a regressor out."""
        if not value > 0 or (value == math.inf and self.density):
            raise ValueError(f"The bandwidth of {name!r} must be a positive number, not {value}.")
        if value > 100 * (self.bounds[1] - self.bounds[0]):
            raise ValueError(f"The bandwidth of {name!r} is over 100 times its bounds' width.")
        if value < _SHARP * self.sd or (self.density and value > _FLAT * self.sd):
            raise ValueError(
                f"The bandwidth of {name!r} is {value:g}, out of all proportion to its standard "
                f"deviation of {self.sd:g}."
            )
        return min(float(value), _FLAT * self.sd)

    def scale_factor(self, value: float, scale: float) -> float:
        return value / (self.spread * scale)

    def smoothed_out(self, value: float) -> bool:
        """Whether the kernel weight varies by under 1% across the data."""
        return not self.density and value * self.kernel_sd > 7 * float(np.ptp(self.column))


class Categorical:
    """A factor, under one of the kernels of `level_table`."""

    differentiable, kinked = True, False

    def __init__(self, name: str, positions: Floats, rows: int, density: bool) -> None:
        self.name, self.positions, self.density = name, positions, density
        self.upper = largest_lambda(name, len(positions))
        self._softening = 0.5 * self.upper / math.sqrt(rows)

    def axis(self, value: float, operator: str = "normal") -> LevelWeights:
        return level_table(self.name, value, self.positions, operator)

    def limits(self) -> tuple[float, float]:
        return 1e-10, self.upper  # at 0 itself, a row alone in its cell would have no neighbours

    def start(self, scale: float) -> float:
        return self.upper * scale / (1 + scale)

    def coordinate(self, value: float) -> float:
        return math.log1p(value / self._softening) / 2

    def value(self, coordinate: float) -> tuple[float, float]:
        value = min(self._softening * math.expm1(2 * coordinate), self.upper)
        return value, 2 * (value + self._softening)

    def checked(self, value: float, name: str) -> float:
        if not 0 <= value <= self.upper + 1e-6:  # np prints the upper end rounded
            raise ValueError(
                f"The bandwidth of {name!r} must be from 0 to {self.upper:.6g}, not {value}."
            )
        return min(float(value), self.upper)

    def scale_factor(self, value: float, scale: float) -> float:
        return value / scale**2

    def smoothed_out(self, value: float) -> bool:
        return value > 0.995 * self.upper


Dimension = Continuous | Categorical


def product_kernel(
    dimensions: Sequence[Dimension], values: Floats, operator: str = "normal"
) -> list[Axis]:
    pairs = zip(dimensions, values.tolist(), strict=True)
    return [dimension.axis(value, operator) for dimension, value in pairs]


def is_continuous(dimensions: Sequence[Dimension]) -> np.ndarray:
    return np.array([isinstance(dimension, Continuous) for dimension in dimensions], dtype=bool)


def rate(dimensions: Sequence[Dimension]) -> int:
    """2r + q: the best h shrinks as n to minus one over this, and λ as its square.

    For an unconditional distribution function it is r + 1.
    """
    orders = [d.order for d in dimensions if isinstance(d, Continuous) for _ in range(d.axes)]
    if orders and all(d.density and getattr(d, "cumulated", True) for d in dimensions):
        return max(orders) + 1
    return 2 * max(orders, default=2) + len(orders)
