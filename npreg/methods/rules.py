"""Bandwidths from formulas instead of a search."""

from collections.abc import Sequence

import numpy as np

from npreg.common import Floats
from npreg.methods.dimensions import NORMAL_REFERENCE, Continuous, Dimension, is_continuous, rate
from npreg.methods.sample import Sample


def normal_reference(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """np's rule: h = 1.059224·s·n^(−1/(2r + q)) whatever the kernel, and λ = 0."""
    scale = NORMAL_REFERENCE * sample.effective_size ** (-1 / rate(dimensions))
    return np.array([scale * d.spread if isinstance(d, Continuous) else 0.0 for d in dimensions])


def undersmoothed(values: Floats, rows: float, dimensions: Sequence[Dimension]) -> Floats:
    """Bandwidths shrunk until the bias vanishes: from n^(−1/5) to n^(−2/7) in one dimension."""
    best = rate(dimensions)
    factor = rows ** (1 / best - 1 / (best - 1.5))
    return values * np.where(is_continuous(dimensions), factor, factor**2)


DENSITY_RULES = {"normal-reference": normal_reference}
REGRESSION_RULES = {"normal-reference": normal_reference}
