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
)
from npreg.bandwidths.neighbours import Neighbours
from npreg.bandwidths.plugin import sheather_jones
from npreg.common import Floats
from npreg.engine import profiles
from npreg.engine.profiles import Profile
from npreg.sampling.sample import Sample

Rule = Callable[[Sample, Sequence[Dimension]], Floats]


def normal_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.059224·s·n^(−1/(2r + q)) whatever the kernel, and λ = 0."""
    scale = NORMAL_REFERENCE * sample.effective_size ** (-1 / rate(dimensions))
    return np.array([scale * d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])


def normal_optimum(kernel: Profile, order: int, variables: int, rows: float) -> float:
    """The h with the least asymptotic integrated squared error, on standard normal variables."""

    def overlap(k: int) -> float:
        """∫ φ^(k)², relative to ∫ φ²."""
        return math.factorial(2 * k) / (math.factorial(k) * 4**k)

    bias = (profiles.moment(kernel, order) / math.factorial(order)) ** 2
    bias *= overlap(order) + (variables - 1) * overlap(order // 2) ** 2
    variance = (2 * math.sqrt(math.pi) * profiles.roughness(kernel)) ** variables
    return (variance / (2 * order * bias * rows)) ** (1 / (2 * order + variables))


def rescaled(
    rule: Callable[[Continuous, Sample], float], sample: Sample, dimensions: Sequence[Dimension]
) -> Floats:
    """A rule for one variable and the Gaussian kernel, carried to these variables and kernels."""
    n, count = sample.effective_size, int(is_continuous(dimensions).sum())
    gaussian = normal_optimum(profiles.kernel_profile("gaussian"), 2, 1, n)
    return np.array(
        [
            rule(d, sample) * normal_optimum(d.profile, d.order, count, n) / gaussian
            if isinstance(d, Continuous)
            else 0.0
            for d in dimensions
        ]
    )


def _quartile_range(variable: Continuous) -> float:
    return float(np.ptp(variable.quantiles(variable.column, [0.25, 0.75])))


def _robust_sd(variable: Continuous, normal_range: float) -> float:
    return min(variable.sd, _quartile_range(variable) / normal_range) or variable.sd


def _scott(variable: Continuous, sample: Sample) -> float:
    return 1.059 * variable.sd * sample.effective_size**-0.2


def _silverman(variable: Continuous, sample: Sample) -> float:
    return 0.9 * _robust_sd(variable, 1.34) * sample.effective_size**-0.2


def _iqr(variable: Continuous, sample: Sample) -> float:
    return 0.79 * (_quartile_range(variable) or variable.sd) * sample.effective_size**-0.2


def _density_plugin(variable: Continuous, sample: Sample) -> float:
    scale, column = _robust_sd(variable, 1.349), variable.column
    return scale * sheather_jones((column - np.median(column)) / scale, sample.weights)


RULES_OF_THUMB: dict[str, Rule] = {
    "normal-reference": normal_reference,
    "scott": partial(rescaled, _scott),
    "silverman": partial(rescaled, _silverman),
    "iqr": partial(rescaled, _iqr),
}
DENSITY_RULES: dict[str, Rule] = RULES_OF_THUMB | {"plugin": partial(rescaled, _density_plugin)}


def undersmoothed(values: Floats, rows: float, dimensions: Sequence[Dimension]) -> Floats:
    """Bandwidths shrunk until the bias vanishes: from n^(−1/5) to n^(−2/7) in one dimension."""
    best = rate(dimensions)
    factor = rows ** (1 / best - 1 / (best - 1.5))
    shrunk = values * np.where(is_continuous(dimensions), factor, factor**2)
    return np.where([isinstance(d, Neighbours) for d in dimensions], np.ceil(shrunk), shrunk)
