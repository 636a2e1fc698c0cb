"""Kernel sums as a density needs them: divided by Πh, and folded back at known bounds.

Reflecting the rows about a bound gives the same sums as reflecting the points of evaluation.
Doing the second leaves the rows, their weights and their clusters as they are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Kernel, Smooth, plain_terms
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs, Sums, pair_weights
from npreg.methods.dimensions import Continuous, Dimension
from npreg.methods.sample import Sample

_CUTOFF = 37.0


def bounded_axes(dimensions: Sequence[Dimension]) -> dict[int, tuple[float, float]]:
    measured = {k: d.bounds for k, d in enumerate(dimensions) if isinstance(d, Continuous)}
    return {k: bounds for k, bounds in measured.items() if bounds != Continuous.bounds}


def mirror_images(
    points: Floats, bounds: tuple[float, float], axis: Smooth
) -> tuple[Floats, Ints, Floats]:
    """Where to evaluate an unbounded estimate: the places, the point each serves, and its sign.

    A density adds up its values at every image of a point. A distribution function adds up
    the mass between each image and that of the lower bound.
    """
    low, high = bounds
    reach, cumulative = axis.bandwidth * axis.profile.reach(_CUTOFF), axis.profile.cumulative
    inside = np.clip(points, low, high)
    period = 2 * (high - low)
    turns = math.ceil(reach / period) + 1
    shifts = period * np.arange(-turns, turns + 1) if period < math.inf else np.zeros(1)
    mirror = low if low > -math.inf else high
    images = np.vstack([shifts[:, None] + inside, shifts[:, None] + (2 * mirror - inside)])
    signs = np.repeat([1.0, -1.0 if cumulative else 1.0], len(shifts))
    if cumulative and low == -math.inf:
        images, signs = np.vstack([images, np.full(len(points), high + reach)]), np.append(signs, 1)
    which, owners = np.nonzero((images >= low - reach) & (cumulative | (images <= high + reach)))
    counted = (points >= low) & (cumulative | (points <= high))
    return images[which, owners], owners, signs[which] * counted[owners]


def fold(values: Floats, bounds: tuple[float, float]) -> Floats:
    """Values reflected back within the bounds, as often as it takes."""
    low, high = bounds
    if high - low < math.inf:
        return high - np.abs((values - low) % (2 * (high - low)) - (high - low))
    return np.where(values < low, 2 * low - values, np.minimum(values, 2 * high - values))


class KernelTerms:
    """Σ_j w_j·K(z, Z_j)/Πh at each row z: `values`·exp(`log_scale`).

    Πh is over the variables whose density is wanted, and is raised to `power` for a squared
    kernel. With `rows` None, each row of the sample is taken without itself or its cluster.
    """

    def __init__(
        self, sample: Sample, dimensions: Sequence[Dimension], kernel: Kernel,
        rows: Floats | None, power: int = 1,
    ) -> None:  # fmt: skip
        self.sample, self.kernel = sample, kernel
        divisors = {
            k: axis.bandwidth
            for k, axis in enumerate(kernel)
            if isinstance(axis, Smooth) and dimensions[k].density and not axis.profile.cumulative
        }
        self._powers = np.array([power * (k in divisors) for k in range(len(kernel))])
        self._owners: Ints | None = None
        if bounds := bounded_axes(dimensions):
            self._add_up_images(rows, bounds)
        else:
            pairs = sample.held_out if rows is None else sample.at(rows)
            self._sums = Sums(pairs, kernel, sample.weights[:, None])
            self.values, self.log_scale = self._sums.values[:, 0], self._sums.log_scale
        self.log_scale = self.log_scale - power * sum(map(math.log, divisors.values()))

    def _add_up_images(self, rows: Floats | None, bounds: dict[int, tuple[float, float]]) -> None:
        sample = self.sample
        images = sample.x.rows if rows is None else rows
        count = len(images)
        owners, signs = np.arange(count), np.ones(count)
        for k, ends in bounds.items():
            column, parents, sign = mirror_images(images[:, k], ends, self.kernel[k])  # type: ignore[arg-type]
            images, owners, signs = images[parents], owners[parents], signs[parents] * sign
            images[:, k] = column
        labels = np.arange(len(sample)) if sample.clusters is None else sample.clusters
        groups = (labels, labels[owners]) if rows is None else None
        pairs = Pairs(sample.x, Points(images, sample.x.continuous), groups)
        sums = self._sums = Sums(pairs, self.kernel, sample.weights[:, None])
        logs = np.where(sums.values[:, 0] == 0, -1e30, sums.log_scale)
        self.log_scale = np.full(count, -1e30)
        np.maximum.at(self.log_scale, owners, logs)
        self._owners, self._shares = owners, signs * np.exp(logs - self.log_scale[owners])
        self.values = np.bincount(owners, self._shares * sums.values[:, 0], count).astype(float)

    @property
    def absolute(self) -> Floats:
        return self.values * np.exp(self.log_scale)

    def _by_image(self, adjoint: Floats) -> Floats:
        return (adjoint if self._owners is None else adjoint[self._owners] * self._shares)[:, None]

    def gradient(self, adjoint: Floats) -> Floats:
        """∂/∂(log h or λ) of Σ adjoint·values, with `log_scale` held fixed."""
        return self._sums.gradient(self._by_image(adjoint)) - self._powers * (adjoint @ self.values)

    def terms(self, factors: Floats) -> Floats:
        """The [row, sample row] matrix whose row sums are factors·values."""
        sums, weights = self._sums, self.sample.weights[:, None]
        matrix = pair_weights(
            sums.pairs,
            self.kernel,
            self._by_image(factors),
            weights,
            plain_terms(1),
            sums.log_scale,
        )
        return matrix if self._owners is None else add_by_label(self._owners, matrix, len(factors))


def squared_terms(
    sample: Sample, dimensions: Sequence[Dimension], kernel: Kernel, rows: Floats, power: int
) -> KernelTerms:
    """The same sums under squared weights, as variances need them."""
    return KernelTerms(replace(sample, weights=sample.weights**2), dimensions, kernel, rows, power)
