"""Continuous kernels as polynomials, times a Gaussian or cut to a support.

The family is closed under everything an estimator asks of a kernel, so derivatives,
integrals, convolutions and higher orders are derived here instead of tabulated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, hermite, legendre
from numpy.polynomial.polynomial import polyval
from scipy.special import ndtr

from npreg.common import Floats

ORDERS = {
    "gaussian": (2, 4, 6, 8),
    "epanechnikov": (2, 4, 6, 8),
    "epan2": (2, 4, 6, 8),
    "quartic": (2,),
    "uniform": (2,),
}
_U = Polynomial([0.0, 1.0])


@dataclass(frozen=True)
class Profile:
    """f(u) = P(u)·exp(−decay·u²) for |u| < support, else 0.

    A `folded` profile takes P(|u|). A `cumulative` one rises from 0 to 1: it is
    Φ(u) + P(u)·exp(−u²/2) if Gaussian, and keeps its end values outside a finite support.
    """

    coefficients: tuple[float, ...]
    decay: float = 0.0
    support: float = math.inf
    folded: bool = False
    cumulative: bool = False

    def __call__(self, u: Floats) -> Floats:
        bound = self.support if self.compact else 40 / math.sqrt(self.decay)
        clipped = np.clip(u, -bound, bound)
        value: Any = polyval(np.abs(clipped) if self.folded else clipped, self.coefficients)
        if self.compact:
            return np.where(np.abs(u) < bound, value, self.cumulative & (u > 0))
        value = value * np.exp(-self.decay * clipped**2)
        return value + ndtr(u) if self.cumulative else value

    @property
    def compact(self) -> bool:
        return self.support < math.inf

    @property
    def polynomial(self) -> Polynomial:
        return Polynomial(self.coefficients)

    def with_polynomial(self, polynomial: Polynomial, **changes: Any) -> Profile:
        return replace(self, coefficients=tuple(map(float, polynomial.coef)), **changes)

    def reach(self, cutoff: float) -> float:
        """The |u| past which the profile is below about exp(−cutoff) of its peak."""
        return self.support if self.compact else math.sqrt(cutoff / self.decay)


@cache
def kernel_profile(family: str, order: int = 2) -> Profile:
    """The kernel of a family, times the even polynomial that zeroes its moments below `order`."""
    base = {
        "gaussian": Profile((1 / math.sqrt(2 * math.pi),), decay=0.5),
        "epanechnikov": Profile((0.75 / 5**0.5, 0.0, -0.15 / 5**0.5), support=5**0.5),
        "epan2": Profile((0.75, 0.0, -0.75), support=1.0),
        "quartic": Profile((15 / 16, 0.0, -30 / 16, 0.0, 15 / 16), support=1.0),
        "uniform": Profile((0.5,), support=1.0),
    }[family]
    if order == 2:
        return base
    powers = range(0, order, 2)
    moments = [[moment(base, row + column) for column in powers] for row in powers]
    multiplier = np.zeros(order - 1)
    multiplier[::2] = np.linalg.inv(moments)[0]
    return base.with_polynomial(base.polynomial * Polynomial(multiplier))


@cache
def moment(profile: Profile, power: int) -> float:
    """∫ u^power f(u) du, for an even kernel."""

    def monomial(degree: int) -> float:
        if profile.compact:
            return 2 * profile.support ** (degree + 1) / (degree + 1)
        return math.gamma((degree + 1) / 2) / profile.decay ** ((degree + 1) / 2)

    terms = enumerate(profile.coefficients, start=power)
    return 0.0 if power % 2 else sum(value * monomial(degree) for degree, value in terms)


@cache
def derivative(profile: Profile) -> Profile:
    """f′(u); of a folded profile, the derivative in |u|."""
    result = profile.polynomial.deriv() - 2 * profile.decay * _U * profile.polynomial
    if profile.cumulative and not profile.compact:
        result += 1 / math.sqrt(2 * math.pi)
    return profile.with_polynomial(result, cumulative=False)


@cache
def times_offset(profile: Profile, power: int) -> Profile:
    """(−u)^power·f(u): with u = (x − X)/h, the kernel times a power of (X − x)/h."""
    return profile.with_polynomial(profile.polynomial * (-_U) ** power) if power else profile


def slope(profile: Profile) -> Profile:
    """∂f/∂log h = −u·f′(u)."""
    return times_offset(derivative(profile), 1)


@cache
def squared(profile: Profile) -> Profile:
    return profile.with_polynomial(profile.polynomial**2, decay=2 * profile.decay)


def roughness(profile: Profile) -> float:
    """∫ f(u)² du."""
    return moment(squared(profile), 0)


@cache
def integral(kernel: Profile) -> Profile:
    """∫ K up to u, for a kernel of mass 1."""
    if kernel.compact:
        return kernel.with_polynomial(kernel.polynomial.integ(k=0.5), cumulative=True)
    # Solve Q′ − uQ = P − φ(0) from the top degree down.
    result = np.zeros(len(kernel.coefficients) + 2)
    for degree in range(len(kernel.coefficients) - 1, 0, -1):
        result[degree - 1] = (degree + 1) * result[degree + 1] - kernel.coefficients[degree]
    return kernel.with_polynomial(Polynomial(result).trim(), cumulative=True)


@cache
def convolution(kernel: Profile) -> Profile:
    """∫ K(t)K(u − t) dt, by a Gauss rule about t = u/2 that is exact for these polynomials."""
    rule = legendre.leggauss if kernel.compact else hermite.hermgauss
    radius = kernel.support - _U / 2 if kernel.compact else Polynomial([1.0])
    shape = kernel.polynomial
    result = Polynomial([0.0])
    for node, weight in zip(*rule(len(kernel.coefficients)), strict=True):
        result += radius * weight * shape(_U / 2 + radius * node) * shape(_U / 2 - radius * node)
    return kernel.with_polynomial(
        result, decay=kernel.decay / 2, support=2 * kernel.support, folded=kernel.compact
    )


OPERATORS: dict[str, Callable[[Profile], Profile]] = {
    "normal": lambda kernel: kernel,
    "derivative": derivative,
    "integral": integral,
    "convolution": convolution,
}
