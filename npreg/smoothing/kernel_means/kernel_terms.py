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

UNBOUNDED = Continuous.bounds  # the bounds of a variable that has none

_FINE_STEPS = 200  # with this many steps to a bandwidth, a sum over them is the kernel's integral
_LOG_ZERO = -1e30  # the log scale of an empty sum; finite, so that two can be subtracted


def bounded_axes(dimensions: Sequence[Dimension]) -> dict[int, tuple[float, float]]:
    """The lower and upper bound of each continuous variable that has either, by axis."""
    return {
        k: dimension.bounds
        for k, dimension in enumerate(dimensions)
        if isinstance(dimension, Continuous) and dimension.bounds != UNBOUNDED
    }


def mirror_images(
    points: Floats, bounds: tuple[float, float], axis: Smooth
) -> tuple[Floats, Ints, Floats]:
    """The points and their reflections within reach, the point behind each, and its sign.

    A density adds up its values at every image of a point. A distribution function adds up
    the mass between each image and that of the lower bound.
    """
    low, high = bounds
    reach = axis.bandwidth * axis.profile.reach(cutoff())
    cumulative = axis.profile.cumulative
    inside = np.clip(points, low, high)
    period = 2 * (high - low)  # between two bounds, reflections repeat at this distance
    if period < math.inf:
        turns = math.ceil(reach / period) + 1
        shifts = period * np.arange(-turns, turns + 1)
    else:
        shifts = np.zeros(1)
    mirror = low if low > -math.inf else high
    images = np.vstack([shifts[:, None] + inside, shifts[:, None] + (2 * mirror - inside)])
    signs = np.repeat([1.0, -1.0 if cumulative else 1.0], len(shifts))
    if cumulative and low == -math.inf:
        # The lower bound's image is then +∞, for which any point beyond reach can stand.
        images = np.vstack([images, np.full(len(points), high + reach)])
        signs = np.append(signs, 1)

    in_reach = images >= low - reach
    counted = points >= low
    if not cumulative:  # above the upper bound a density is 0, but a distribution function is 1
        in_reach &= images <= high + reach
        counted &= points <= high
    which, owners = np.nonzero(in_reach)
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
        self.sample = sample
        self.kernel = kernel
        divisors = {
            k: axis.bandwidth
            for k, axis in enumerate(kernel)
            if isinstance(axis, Smooth) and dimensions[k].density and not axis.profile.cumulative
        }
        # The derivative of log Πh^power in each log h.
        self._elasticities = np.array(
            [float(power) if k in divisors else 0.0 for k in range(len(kernel))]
        )
        for k, step in sample.steps.items():
            axis = kernel[k]
            if rows is None and k in divisors and isinstance(axis, Smooth):
                divisors[k], self._elasticities[k] = _width_without_ties(axis, step)
        self._owners: Ints | None = None  # the row that each target serves, if there are bounds
        self._origins: Ints | None = None  # the sample row of which each source is an image
        self._weights = sample.weights[:, None]
        bounds = bounded_axes(dimensions)
        if bounds:
            self._add_up_images(rows, bounds)
        else:
            pairs = sample.held_out if rows is None else sample.at(rows)
            self._sums = Sums(pairs, kernel, self._weights)
            self.values = self._sums.values[:, 0]
            self.log_scale = self._sums.log_scale
        self.log_scale = self.log_scale - power * sum(map(math.log, divisors.values()))

    def _add_up_images(self, rows: Floats | None, bounds: dict[int, tuple[float, float]]) -> None:
        """Set `values` and `log_scale` from sums over the mirror images at these bounds."""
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
        self._weights = self._weights[origins]
        self._origins = origins
        self._owners = owners
        sums = Sums(pairs, self.kernel, self._weights)
        self._sums = sums
        # Each image has a scale of its own, so a row's images are added on the largest of theirs.
        logs = np.where(sums.values[:, 0] == 0, _LOG_ZERO, sums.log_scale)
        self.log_scale = np.full(len(points), _LOG_ZERO)
        np.maximum.at(self.log_scale, owners, logs)
        self._shares = signs * np.exp(logs - self.log_scale[owners])
        self.values = add_by_label(owners, self._shares[:, None] * sums.values, len(points))[:, 0]

    @property
    def absolute(self) -> Floats:
        """The true sums, which may underflow far from the data."""
        return self.values * np.exp(self.log_scale)

    def _by_image(self, adjoint: Floats) -> Floats:
        """Coefficients on `values`, turned into a column of coefficients on the engine's sums."""
        if self._owners is None:
            return adjoint[:, None]
        return (adjoint[self._owners] * self._shares)[:, None]

    def gradient(self, adjoint: Floats) -> Floats:
        """∂/∂(log h or λ) of Σ adjoint·values, with `log_scale` held fixed."""
        through_kernel = self._sums.gradient(self._by_image(adjoint))
        return through_kernel - self._elasticities * (adjoint @ self.values)

    def terms(self, factors: Floats) -> Floats:
        """The [row, sample row] matrix whose row sums are factors·values."""
        sums = self._sums
        adjoint = self._by_image(factors)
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
        owners = owners[parents]
        signs = signs[parents] * sign
        rows = rows[parents]
        rows[:, k] = column
    return rows, owners, signs


def squared_terms(
    sample: Sample, dimensions: Sequence[Dimension], kernel: Kernel, rows: Floats, power: int
) -> KernelTerms:
    """The same sums under squared weights, as variances need them."""
    return KernelTerms(replace(sample, weights=sample.weights**2), dimensions, kernel, rows, power)
