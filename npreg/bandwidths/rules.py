"""Bandwidths from formulas instead of a search. No rule smooths a factor: each λ is 0."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npreg.bandwidths.dimensions import (
    NORMAL_REFERENCE,
    Continuous,
    Dimension,
    is_continuous,
    rate,
    reference_scale,
)
from npreg.bandwidths.neighbours import Neighbours
from npreg.bandwidths.plugin import sheather_jones
from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.profiles import Profile
from npreg.sampling.sample import Sample

Rule = Callable[[Sample, Sequence[Dimension]], Floats]
"""A formula for the bandwidths of all the dimensions."""

# Each rule keeps its customary rounding, so that its bandwidths match those of other software.
_SCOTT_FACTOR = 1.059  # (4/3)^(1/5), which is best for a normal density
_SILVERMAN_FACTOR = 0.9  # as in R's bw.nrd0
_SILVERMAN_NORMAL_IQR = 1.34  # as in R's bw.nrd0
_IQR_FACTOR = 0.79  # 1.059/1.34
_PLUGIN_NORMAL_IQR = 1.349  # as in R's bw.SJ

_UNDERSMOOTHING = 1.5  # taken off the rate; more would leave less bias, and more variance


def normal_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.059224·s·n^(−1/(2r + q)) whatever the kernel, and λ = 0."""
    scale = NORMAL_REFERENCE * reference_scale(sample.effective_size, dimensions)
    return np.array([scale * d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])


def normal_optimum(kernel: Profile, order: int, variables: int, rows: float) -> float:
    """The h with the least asymptotic integrated squared error, on standard normal variables."""

    def roughness(k: int) -> float:
        """∫ of the squared k-th derivative of the normal density φ, relative to ∫ φ²."""
        return math.factorial(2 * k) / (math.factorial(k) * 4**k)

    squared_bias = (profiles.moment(kernel, order) / math.factorial(order)) ** 2
    squared_bias *= roughness(order) + (variables - 1) * roughness(order // 2) ** 2
    variance = (2 * math.sqrt(math.pi) * profiles.roughness(kernel)) ** variables
    return (variance / (2 * order * squared_bias * rows)) ** (1 / (2 * order + variables))


def rescaled(
    rule: Callable[[Continuous, Sample], float], sample: Sample, dimensions: Sequence[Dimension]
) -> Floats:
    """The bandwidths from a rule that was made for one variable and the Gaussian kernel.

    Each variable's h is multiplied by the factor by which the `normal_optimum` changes, on going
    to its kernel and to this many continuous variables.
    """
    n = sample.effective_size
    n_continuous = int(is_continuous(dimensions).sum())
    gaussian_optimum = normal_optimum(profiles.kernel_profile("gaussian"), 2, variables=1, rows=n)
    values = np.zeros(len(dimensions))
    for k, dimension in enumerate(dimensions):
        if isinstance(dimension, Continuous):
            optimum = normal_optimum(dimension.profile, dimension.order, n_continuous, n)
            values[k] = rule(dimension, sample) * optimum / gaussian_optimum
    return values


def _interquartile_range(variable: Continuous) -> float:
    return float(np.ptp(variable.quantiles(variable.column, [0.25, 0.75])))


def _robust_sd(variable: Continuous, normal_iqr: float) -> float:
    """The lesser of the sd and IQR/`normal_iqr`, or the sd if the IQR is 0."""
    return min(variable.sd, _interquartile_range(variable) / normal_iqr) or variable.sd


def _scott(variable: Continuous, sample: Sample) -> float:
    return _SCOTT_FACTOR * variable.sd * sample.effective_size ** (-1 / 5)


def _silverman(variable: Continuous, sample: Sample) -> float:
    scale = _robust_sd(variable, _SILVERMAN_NORMAL_IQR)
    return _SILVERMAN_FACTOR * scale * sample.effective_size ** (-1 / 5)


def _iqr(variable: Continuous, sample: Sample) -> float:
    scale = _interquartile_range(variable) or variable.sd
    return _IQR_FACTOR * scale * sample.effective_size ** (-1 / 5)


def _density_plugin(variable: Continuous, sample: Sample) -> float:
    scale = _robust_sd(variable, _PLUGIN_NORMAL_IQR)
    standardised = (variable.column - np.median(variable.column)) / scale
    return scale * sheather_jones(standardised, sample.weights)


RULES_OF_THUMB: dict[str, Rule] = {
    "normal-reference": normal_reference,
    "scott": partial(rescaled, _scott),
    "silverman": partial(rescaled, _silverman),
    "iqr": partial(rescaled, _iqr),
}
DENSITY_RULES: dict[str, Rule] = RULES_OF_THUMB | {"plugin": partial(rescaled, _density_plugin)}


def undersmoothed(values: Floats, rows: float, dimensions: Sequence[Dimension]) -> Floats:
    """The bandwidths, shrunk so that the bias is asymptotically negligible beside the noise.

    For one variable and a second-order kernel, h goes from order n^(−1/5) to n^(−2/7). Each λ
    shrinks by the square of that factor, and a number of neighbours is rounded up.
    """
    optimal_rate = rate(dimensions)
    factor = rows ** (1 / optimal_rate - 1 / (optimal_rate - _UNDERSMOOTHING))
    shrunk = values * np.where(is_continuous(dimensions), factor, factor**2)
    counts_neighbours = [isinstance(dimension, Neighbours) for dimension in dimensions]
    return np.where(counts_neighbours, np.ceil(shrunk), shrunk)
