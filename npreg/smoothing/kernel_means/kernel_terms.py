"""Kernel sums as a density needs them: divided by Πh, and folded back at known bounds.

A density sums over the rows' mirror images too. A distribution function is evaluated at the
mirror images of each point instead, with signs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.common import Floats, Ints
from npreg.engine import profiles
from npreg.engine.axes import Kernel, Smooth, plain_terms
from npreg.engine.direct import cutoff
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs, Sums, pair_weights
from npreg.sampling.sample import Sample

_FINE_STEPS = 200  # with this many steps to a bandwidth, a sum over them is the kernel's integral


def bounded_axes(dimensions: Sequence[Dimension]) -> dict[int, tuple[float, float]]:
    measured = {k: d.bounds for k, d in enumerate(dimensions) if isinstance(d, Continuous)}
    return {k: bounds for k, bounds in measured.items() if bounds != Continuous.bounds}


def mirror_images(
    points: Floats, bounds: tuple[float, float], axis: Smooth
) -> tuple[Floats, Ints, Floats]:
    """The points and their reflections within reach, the point behind each, and its sign.

    A density adds up its values at every image of a point. A distribution function adds up
    the mass between each image and that of the lower bound.
    """
    low, high = bounds
    reach, cumulative = axis.bandwidth * axis.profile.reach(cutoff()), axis.profile.cumulative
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
    kernel. With `rows` None, each row of the sample is taken without itself or its groups.
    """

    def __init__(
        self,
        sample: Sample,
        dimensions: Sequence[Dimension],
        kernel: Kernel,
        rows: Floats | None,
        power: int = 1,
    ) -> None:
        self.sample, self.kernel = sample, kernel
        divisors = {
            k: axis.bandwidth
            for k, axis in enumerate(kernel)
            if isinstance(axis, Smooth) and dimensions[k].density and not axis.profile.cumulative
        }
        self._powers = np.array([float(power * (k in divisors)) for k in range(len(kernel))])
        for k, step in sample.steps.items():
            if rows is None and k in divisors and isinstance(axis := kernel[k], Smooth):
                divisors[k], self._powers[k] = _width_without_ties(axis, step)
        self._owners: Ints | None = None  # the row that each target serves, if there are bounds
        self._origins: Ints | None = None  # the sample row of which each source is an image
        self._weights = sample.weights[:, None]
        if bounds := bounded_axes(dimensions):
            self._add_up_images(rows, bounds)
        else:
            pairs = sample.held_out if rows is None else sample.at(rows)
            self._sums = Sums(pairs, kernel, self._weights)
            self.values, self.log_scale = self._sums.values[:, 0], self._sums.log_scale
        self.log_scale = self.log_scale - power * sum(map(math.log, divisors.values()))

    def _add_up_images(self, rows: Floats | None, bounds: dict[int, tuple[float, float]]) -> None:
        sample, x = self.sample, self.sample.x
        points = x.rows if rows is None else rows
        axes = {k: axis for k in bounds if isinstance(axis := self.kernel[k], Smooth)}
        cumulative = {k: axis for k, axis in axes.items() if axis.profile.cumulative}
        plain = {k: axis for k, axis in axes.items() if k not in cumulative}
        sources, origins, _ = _reflected(x.rows, bounds, plain)
        targets, owners, signs = _reflected(points, bounds, cumulative)
        for k in plain:
            signs *= (targets[:, k] >= bounds[k][0]) & (targets[:, k] <= bounds[k][1])
        groups = None
        if rows is None:
            labels = np.column_stack(sample.groupings or [np.arange(len(sample))])
            groups = labels[origins], labels[owners]
        pairs = Pairs(Points(sources, x.continuous), sample.at(targets).targets, groups)
        self._weights, self._origins, self._owners = self._weights[origins], origins, owners
        sums = self._sums = Sums(pairs, self.kernel, self._weights)
        logs = np.where(sums.values[:, 0] == 0, -1e30, sums.log_scale)
        self.log_scale = np.full(len(points), -1e30)
        np.maximum.at(self.log_scale, owners, logs)
        self._shares = signs * np.exp(logs - self.log_scale[owners])
        self.values = add_by_label(owners, self._shares[:, None] * sums.values, len(points))[:, 0]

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
        sums, adjoint = self._sums, self._by_image(factors)
        matrix = pair_weights(
            sums.pairs, self.kernel, adjoint, self._weights, plain_terms(1), sums.log_scale
        )
        if self._owners is None or self._origins is None:
            return matrix
        by_origin = add_by_label(self._origins, matrix.T, len(self.sample)).T
        return add_by_label(self._owners, by_origin, len(factors))


def _width_without_ties(axis: Smooth, step: float) -> tuple[float, float]:
    """What divides a kernel in place of h once ties are held out, and its elasticity in h.

    On values `step` apart it is step·Σ K(j·step/h) over j ≠ 0. Dividing by h would count the
    held-out value as a hole in the density, and so reward a kernel too wide to notice it.
    """
    profile, bandwidth = axis.profile, axis.bandwidth
    if bandwidth > _FINE_STEPS * step:
        width = bandwidth - step * float(profile(np.zeros(1))[0])
        return width, bandwidth / width
    u = np.arange(1, profile.reach(cutoff()) * bandwidth / step + 2) * step / bandwidth
    mass = float(profile(u).sum())
    if mass <= 0:  # no other value is within reach
        return bandwidth, 1.0
    return 2 * step * mass, float(profiles.slope(profile)(u).sum()) / mass


def _reflected(
    rows: Floats, bounds: dict[int, tuple[float, float]], axes: dict[int, Smooth]
) -> tuple[Floats, Ints, Floats]:
    """`mirror_images` of whole rows, along each of these axes in turn."""
    owners, signs = np.arange(len(rows)), np.ones(len(rows))
    for k, axis in axes.items():
        column, parents, sign = mirror_images(rows[:, k], bounds[k], axis)
        rows, owners, signs = rows[parents], owners[parents], signs[parents] * sign
        rows[:, k] = column
    return rows, owners, signs


def squared_terms(
    sample: Sample, dimensions: Sequence[Dimension], kernel: Kernel, rows: Floats, power: int
) -> KernelTerms:
    """The same sums under squared weights, as variances need them."""
    return KernelTerms(replace(sample, weights=sample.weights**2), dimensions, kernel, rows, power)
