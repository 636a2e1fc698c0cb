"""How each variable is smoothed: its kernel at a bandwidth, and the range of that bandwidth.

A *dimension* is one smoothed variable with its choice of kernel. It is also a `Parameter` of the
search, and so gives the coordinate in which the search moves its bandwidth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from npreg.common import Bools, Floats
from npreg.engine import profiles
from npreg.engine.axes import Axis, LevelWeights, Smooth
from npreg.engine.categorical import largest_lambda, level_table

NORMAL_REFERENCE = 1.059224  # (4/3)^(1/5), rounded as in np
_NORMAL_IQR = 1.3489795003921634  # the interquartile range of a standard normal variable
_NORMAL_SD_PER_MAD = 1.4826  # a normal variable's sd over its median absolute deviation
_MOST_SD_PER_MAD = 5.0  # the sd of a lognormal variable is under 4 median absolute deviations

# The range of the search, in terms of the kernel's standard deviation.
_NARROWEST_TIMES_ROWS = 0.02  # spreads; over n, it is far below the usual gap between rows
_NARROWEST = 1e-6  # spreads, however many rows there are
_WIDEST_FOR_REGRESSOR = 1e5  # standard deviations; the kernel is then flat to 1e-9
_WIDEST_FOR_DENSITY = 1e2  # standard deviations; far more than any density needs
_LEAST_LAMBDA = 1e-10  # at 0 itself, a row alone in its cell would have no neighbours

# The range of a bandwidth that the user gives.
_LEAST_GIVEN = 1e-30  # standard deviations; a smaller bandwidth would change nothing
_MOST_GIVEN = 1e10  # standard deviations; nor would a larger one
_MOST_GIVEN_OVER_SUPPORT = 100  # times the width of the bounds, across which it is then flat
_LAMBDA_ROUNDING = 1e-6  # np prints the upper end of λ's range rounded

# When a variable is reported as smoothed out: its kernel weight varies by about 1% or less.
_SMOOTHED_OUT_RANGES = 7  # the kernel's standard deviation over the variable's range
_SMOOTHED_OUT_SHARE = 0.995  # of the largest λ


class Parameter(Protocol):
    """Something that the search chooses, through a coordinate in which a step of 1 is large.

    Attributes
    ----------
    differentiable
        Whether the criterion has a gradient in it that a descent can follow.
    kinked
        Whether the criterion has kinks or jumps in it, at which a descent can stall.
    """

    differentiable: bool
    kinked: bool

    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""

    def start(self, scale: float) -> float:
        """A starting value; `scale` is n^(−1/rate), times a factor that the scan varies."""

    def coordinate(self, value: float) -> float:
        """The search's coordinate for a value."""

    def value(self, coordinate: float) -> tuple[float, float]:
        """The value at a coordinate, and the derivative that the chain rule needs.

        Criteria give gradients in log h for a bandwidth h, and in the value itself for any other
        parameter. The derivative is of that quantity, with respect to the coordinate.
        """


class Continuous:
    """A continuous variable with a fixed bandwidth h, under a kernel of this family and order.

    Attributes
    ----------
    column, weights
        The variable's values in the whole sample, and their sampling weights if there are any.
    density
        True if the variable's own distribution is being estimated, and False for a regressor.
        Only a regressor can be smoothed out.
    kernel_sd
        The standard deviation of the family's second-order kernel at h = 1.
    """

    bounds = -math.inf, math.inf  # the known support of a density
    cumulated = False  # only its distribution function is wanted, to which h = 0 does no harm
    axes = 1  # how many variables share this bandwidth

    def __init__(
        self, column: Floats, weights: Floats | None, family: str, order: int, density: bool
    ) -> None:
        self.column = column
        self.weights = weights
        self.family = family
        self.order = order
        self.density = density
        self.profile = profiles.kernel_profile(family, order)
        self.differentiable = family != "uniform"
        self.kinked = self.profile.compact
        self.kernel_sd = math.sqrt(profiles.moment(profiles.kernel_profile(family), 2))

    def cumulate(self) -> None:
        """Mark the variable as part of a distribution function, and not of a density."""
        self.cumulated = True
        # An outcome's integrated kernel has no jumps. A number of neighbours still moves in steps.
        if self.density and type(self) is Continuous:
            self.differentiable = True
            self.kinked = False

    def axis(self, value: float, operator: str = "normal") -> Smooth:
        """This variable's factor of the product kernel, at the bandwidth `value`."""
        unit = value if self.density else min(value * self.kernel_sd, self.widest_unit)
        return Smooth(profiles.OPERATORS[operator](self.profile), value, unit)

    def quantiles(self, column: Floats, shares: Sequence[float]) -> Floats:
        """The quantiles of any column of the sample, under the sampling weights."""
        if self.weights is None:
            return np.quantile(column, shares)
        return np.quantile(column, shares, weights=self.weights, method="inverted_cdf")

    @cached_property
    def sd(self) -> float:
        """The weighted standard deviation, or 1 for a constant."""
        centred = self.column - np.average(self.column, weights=self.weights)
        largest = float(np.abs(centred).max())
        if not largest:
            return 1.0
        n = len(centred)
        # Dividing by the largest deviation keeps the squares from overflowing.
        mean_square = np.average((centred / largest) ** 2, weights=self.weights)
        return largest * math.sqrt(mean_square * n / (n - 1))

    @cached_property
    def spread(self) -> float:
        """np's robust scale: the least positive of the sd, and the scaled IQR and MAD."""
        low, median, high = self.quantiles(self.column, [0.25, 0.5, 0.75])
        mad = self.quantiles(np.abs(self.column - median), [0.5])[0]
        candidates = self.sd, (high - low) / _NORMAL_IQR, _NORMAL_SD_PER_MAD * mad
        return float(min(candidate for candidate in candidates if candidate > 0))

    @cached_property
    def widest_unit(self) -> float:
        """The unit of offsets under a wide kernel: the sd, unless far values have inflated it.

        Local designs are stabilised in this unit, so one too large would flatten every slope.
        """
        values = self.distinct
        mad = float(np.median(np.abs(values - np.median(values))))
        if not mad:
            return self.sd
        return min(self.sd, _MOST_SD_PER_MAD * mad)

    @cached_property
    def distinct(self) -> Floats:
        """The sorted distinct values."""
        return np.unique(self.column)

    @cached_property
    def median_gap(self) -> float:
        """The median gap between neighbouring distinct values."""
        return float(np.median(np.diff(self.distinct)))

    def limits(self) -> tuple[float, float]:
        """The least and the greatest bandwidth that the search may choose."""
        narrowest = self.spread * max(_NARROWEST, _NARROWEST_TIMES_ROWS / len(self.column))
        most_sds = _WIDEST_FOR_DENSITY if self.density else _WIDEST_FOR_REGRESSOR
        widest = min(most_sds * self.sd, self.bounds[1] - self.bounds[0])
        return narrowest / self.kernel_sd, widest / self.kernel_sd

    def start(self, scale: float) -> float:
        """The normal-reference bandwidth at this `scale`, widened for a higher-order kernel."""
        return NORMAL_REFERENCE * self.spread * scale * math.sqrt(self.order / 2) / self.kernel_sd

    def coordinate(self, value: float) -> float:
        """log(s/h) for a density and ½ log(1 + (s/h)²) for a regressor, with s = 2·sd/kernel_sd.

        The second is like the first for small h, but reaches 0 at h = ∞, where the criterion is
        smooth in 1/h². So the search has no plateau to stall on, and can leave that end.
        """
        ratio = 2 * self.sd / (self.kernel_sd * value)
        if self.density:
            return math.log(ratio)
        return math.log1p(ratio**2) / 2

    def value(self, coordinate: float) -> tuple[float, float]:
        """The bandwidth at a coordinate, and the derivative of log h there."""
        scale = 2 * self.sd / self.kernel_sd
        if self.density:
            return scale * math.exp(-coordinate), -1.0
        squared_ratio = math.expm1(2 * coordinate)
        return scale / math.sqrt(squared_ratio), -1 - 1 / squared_ratio

    def checked(self, value: float, name: str) -> float:
        """A user's bandwidth, if it is valid. An infinite one smooths a regressor out."""
        if not value > 0 or (value == math.inf and self.density):
            raise ValueError(f"The bandwidth of {name!r} must be a positive number, not {value}.")
        if value > _MOST_GIVEN_OVER_SUPPORT * (self.bounds[1] - self.bounds[0]):
            raise ValueError(
                f"The bandwidth of {name!r} is over {_MOST_GIVEN_OVER_SUPPORT} times its bounds' "
                "width."
            )
        if value < _LEAST_GIVEN * self.sd or (self.density and value > _MOST_GIVEN * self.sd):
            raise ValueError(
                f"The bandwidth of {name!r} is {value:g}, out of all proportion to its standard "
                f"deviation of {self.sd:g}."
            )
        return min(float(value), _MOST_GIVEN * self.sd)

    def scale_factor(self, value: float, scale: float) -> float:
        """np's scale factor: the c in h = c·spread·scale, where `scale` is n^(−1/rate)."""
        return value / (self.spread * scale)

    def smoothed_out(self, value: float) -> bool:
        """Whether this is a regressor whose kernel weight varies by under 1% across the data."""
        if self.density:
            return False
        return value * self.kernel_sd > _SMOOTHED_OUT_RANGES * float(np.ptp(self.column))


class Categorical:
    """A factor, whose bandwidth λ runs from 0, which splits the sample by level, to `upper`.

    `name` is the kernel's, one of those of `level_table`, and `positions` are the levels' places
    on their scale. `density` is as for `Continuous`.
    """

    differentiable = True
    kinked = False

    def __init__(self, name: str, positions: Floats, rows: int, density: bool) -> None:
        self.name = name
        self.positions = positions
        self.density = density
        self.upper = largest_lambda(name, len(positions))
        self._linear_below = 0.5 * self.upper / math.sqrt(rows)

    def axis(self, value: float, operator: str = "normal") -> LevelWeights:
        """This variable's factor of the product kernel, at λ = `value`."""
        return level_table(self.name, value, self.positions, operator)

    def limits(self) -> tuple[float, float]:
        """The least and the greatest λ that the search may choose."""
        return _LEAST_LAMBDA, self.upper

    def start(self, scale: float) -> float:
        """A λ that is proportional to a small `scale`, and tends to `upper` for a large one."""
        return self.upper * scale / (1 + scale)

    def coordinate(self, value: float) -> float:
        """½ log(1 + λ/c), where c shrinks as 1/√n.

        It is logarithmic above c, like a bandwidth's, but linear below, so that 0 can be reached.
        """
        return math.log1p(value / self._linear_below) / 2

    def value(self, coordinate: float) -> tuple[float, float]:
        """λ at a coordinate, and its derivative there."""
        value = min(self._linear_below * math.expm1(2 * coordinate), self.upper)
        return value, 2 * (value + self._linear_below)

    def checked(self, value: float, name: str) -> float:
        """A user's λ, if it is valid."""
        if not 0 <= value <= self.upper + _LAMBDA_ROUNDING:
            raise ValueError(
                f"The bandwidth of {name!r} must be from 0 to {self.upper:.6g}, not {value}."
            )
        return min(float(value), self.upper)

    def scale_factor(self, value: float, scale: float) -> float:
        """np's scale factor: the c in λ = c·scale², where `scale` is n^(−1/rate)."""
        return value / scale**2

    def smoothed_out(self, value: float) -> bool:
        """Whether λ is so near its upper end that all levels get about the same weight."""
        return value > _SMOOTHED_OUT_SHARE * self.upper


Dimension = Continuous | Categorical


def product_kernel(
    dimensions: Sequence[Dimension], values: Floats, operator: str = "normal"
) -> list[Axis]:
    """The generalized product kernel at these bandwidths, as one axis for each dimension."""
    pairs = zip(dimensions, values.tolist(), strict=True)
    return [dimension.axis(value, operator) for dimension, value in pairs]


def is_continuous(dimensions: Sequence[Dimension]) -> Bools:
    """Which of the dimensions are continuous."""
    return np.array([isinstance(dimension, Continuous) for dimension in dimensions], dtype=bool)


def reference_scale(rows: float, dimensions: Sequence[Dimension]) -> float:
    """n^(−1/p) for the `rate` p: the order of the best h, in standard deviations."""
    return rows ** (-1 / rate(dimensions))


def rate(dimensions: Sequence[Dimension]) -> int:
    """The number p for which the best h shrinks as n^(−1/p), and the best λ as n^(−2/p).

    With q continuous variables and kernels of order r, it is 2r + q. For an unconditional
    distribution function it is r + 1.
    """
    continuous = [dimension for dimension in dimensions if isinstance(dimension, Continuous)]
    order = max((dimension.order for dimension in continuous), default=2)
    unconditional = all(dimension.density for dimension in dimensions)
    if continuous and unconditional and all(dimension.cumulated for dimension in continuous):
        return order + 1
    return 2 * order + sum(dimension.axes for dimension in continuous)
