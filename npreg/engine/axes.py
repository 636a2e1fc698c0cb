"""What a kernel sum is made of: a one-variable kernel per axis, and the terms to add up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import numpy as np

from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.profiles import Profile

Monomial = tuple[int, ...]
"""A product of offsets, as sorted axis numbers: (0, 0, 2) is offset₀²·offset₂."""


@dataclass(frozen=True)
class Smooth:
    """A continuous axis, with weight f((x − X)/h) and no factor 1/h.

    Its offset is (X − x)/unit, or with `score` f′/f, which turns the kernel into its
    derivative. `at_target` or `at_source` maps a coordinate to a multiplier of h; the weight is
    divided by that multiplier `inverse_h_power` times, so that a wider kernel can keep its mass.
    """

    profile: Profile
    bandwidth: float
    unit: float = 1.0
    score: bool = False
    at_target: Callable[[Floats], Floats] | None = None
    at_source: Callable[[Floats], Floats] | None = None
    inverse_h_power: int = 0

    @property
    def peak(self) -> float:
        return _peak(self.profile)

    @property
    def local(self) -> bool:
        """Whether the weight dies out beyond one fixed distance."""
        return not (self.at_target or self.at_source or self.profile.cumulative)

    def term(self, power: int, slope: bool) -> Profile:
        """The weight (or its derivative in log h) times offset^power, in units of h."""
        if self.score and power:
            return profiles.derivative(self.profile)
        return profiles.times_offset(profiles.slope(self.profile) if slope else self.profile, power)

    def term_scale(self, power: int) -> float:
        """What turns `term` from units of h into this axis's own."""
        return 1.0 if self.score else (self.bandwidth / self.unit) ** power

    def matrix(self, targets: Floats, sources: Floats, power: int, slope: bool) -> Floats:
        stretch: Floats | float = 1.0
        if self.at_target:
            stretch = self.at_target(targets)[:, None]
        if self.at_source:
            stretch = stretch * self.at_source(sources)
        u = (targets[:, None] - sources) / (self.bandwidth * stretch)
        scale = self.term_scale(power) * (1.0 if self.score else stretch**power)
        if self.score and power and self.at_source:  # no caller can divide by a source's own h
            scale = scale / self.at_source(sources)
        return self.term(power, slope)(u) * (scale / stretch**self.inverse_h_power)

    def squared(self) -> Smooth:
        return replace(
            self, profile=profiles.squared(self.profile), inverse_h_power=2 * self.inverse_h_power
        )


@dataclass(frozen=True)
class LevelWeights:
    """A categorical axis: weights by target and source level, and their derivatives in λ.

    Its offset is 1 where the two levels differ, else 0.
    """

    weights: Floats
    slopes: Floats
    unit: ClassVar[float] = 1.0

    @property
    def peak(self) -> float:
        return float(self.weights.max())

    def matrix(self, targets: Floats, sources: Floats, power: int, slope: bool) -> Floats:
        table = self.slopes if slope else self.weights
        table = table[targets.astype(int)[:, None], sources.astype(int)]
        return table * (targets[:, None] != sources) if power else table

    def squared(self) -> LevelWeights:
        return LevelWeights(self.weights**2, 2 * self.weights * self.slopes)


Axis = Smooth | LevelWeights
Kernel = Sequence[Axis]


@cache
def _peak(profile: Profile) -> float:
    reach = profile.reach(10)
    return float(np.abs(profile(np.linspace(-reach, reach, 41))).max())


def peak(kernel: Kernel) -> float:
    """The largest weight that one source can have."""
    return math.prod(axis.peak for axis in kernel)


def own_weight(kernel: Kernel, rows: Floats) -> Floats:
    """K(x, x) at each row."""
    weight = np.ones(len(rows))
    for column, axis in zip(rows.T, kernel, strict=True):
        if isinstance(axis, LevelWeights):
            weight *= axis.weights.diagonal()[column.astype(int)]
        else:
            weight *= _at_zero(axis.profile)
            for local in filter(None, (axis.at_target, axis.at_source)):
                weight /= local(column) ** axis.inverse_h_power
    return weight


def own_gradient(kernel: Kernel, rows: Floats, adjoint: Floats) -> Floats:
    """The bandwidth gradient of Σ adjoint·log K(x, x); only λ moves a row's own weight."""
    gradient = np.zeros(len(kernel))
    for index, axis in enumerate(kernel):
        if isinstance(axis, LevelWeights):
            by_level = np.bincount(rows[:, index].astype(int), adjoint, len(axis.weights))
            gradient[index] = by_level @ (axis.slopes.diagonal() / axis.weights.diagonal())
    return gradient


@cache
def _at_zero(profile: Profile) -> float:
    return float(profile(np.zeros(1))[0])


class Terms:
    """The sums to form: each monomial of offsets, times the first `width` columns of values.

    The sum for monomial m and column c is column `start[m] + c` of the result. The first
    is always the plain kernel sum of the first column.
    """

    def __init__(self, widths: Mapping[Monomial, int]) -> None:
        # Each monomial is its prefix times one offset; sorting puts prefixes first.
        prefixes = {monomial[:end] for monomial in widths for end in range(len(monomial) + 1)}
        self.widths = {monomial: widths.get(monomial, 0) for monomial in sorted(prefixes)}
        starts = np.cumsum([0, *self.widths.values()]).tolist()
        self.start: dict[Monomial, int] = dict(zip(self.widths, starts, strict=False))
        self.size: int = starts[-1]
        self.columns = max(self.widths.values())
        self.program = np.array(
            [(len(m), m[-1] if m else 0, self.start[m], width) for m, width in self.widths.items()]
        )

    def span(self, monomial: Monomial) -> slice:
        return slice(self.start[monomial], self.start[monomial] + self.widths[monomial])


@cache
def plain_terms(columns: int) -> Terms:
    return Terms({(): columns})
