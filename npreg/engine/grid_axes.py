"""One axis of the separable route: its nodes, and the kernel as a linear map between them."""

from __future__ import annotations

import math
from functools import cache, lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.polynomial import Polynomial
from scipy.linalg import toeplitz

from npreg.common import Floats
from npreg.engine import parallel, stencils
from npreg.engine.axes import Axis, Smooth
from npreg.engine.direct import cutoff
from npreg.engine.profiles import Profile

SOURCES, TARGETS = 0, 1
_BAND_BLOCK = 48


def stencil_points() -> int:
    return 6 if parallel.current().rough else 12


def _multiply(matrix: Floats, grid: Floats, out: Floats | None = None) -> Floats:
    """The matrix applied along the middle axis of a three-axis grid."""
    if grid.shape[2] > 1:
        return np.matmul(matrix, grid, out=out)
    return np.matmul(grid[:, :, 0], matrix.T, out=None if out is None else out[:, :, 0])[..., None]


class ExactAxis:
    """A node at each distinct value: exact, for factors and variables with few values."""

    def __init__(self, axis: Axis, sources: Floats, targets: Floats) -> None:
        self.axis, self.nodes, self.sizes = axis, (sources, targets), (len(sources), len(targets))
        self._matrices: dict[tuple[int, bool], Floats] = {}

    def nanoseconds(self, lines: float) -> float:
        building = 15 if isinstance(self.axis, Smooth) else 3
        return self.sizes[0] * self.sizes[1] * (building + 0.04 * lines)

    def apply(self, grid: Floats, power: int, slope: bool = False, back: bool = False) -> Floats:
        if (power, slope) not in self._matrices:
            self._matrices[power, slope] = self.axis.matrix(*self.nodes[::-1], power, slope)
        matrix = self._matrices[power, slope]
        return _multiply(matrix.T if back else matrix, grid)


class WindowAxis:
    """A node at each distinct value, under a compact kernel, by running sums in linear time."""

    def __init__(self, axis: Smooth, sources: Floats, targets: Floats) -> None:
        self.axis, self.nodes, self.sizes = axis, (sources, targets), (len(sources), len(targets))

    def nanoseconds(self, lines: float) -> float:
        terms = len(self.axis.profile.coefficients) + 1
        return sum(self.sizes) * (20 + terms**2 / 2 + 2 * lines * terms)

    def apply(self, grid: Floats, power: int, slope: bool = False, back: bool = False) -> Floats:
        profile, bandwidth = self.axis.term(power, slope), self.axis.bandwidth
        sources, targets = self.nodes[::-1] if back else self.nodes
        lines = np.ascontiguousarray(grid.transpose(0, 2, 1)).reshape(-1, len(sources))
        out = np.zeros((len(lines), len(targets)))
        radius = profile.support * bandwidth
        direct = np.array(profile.coefficients) * self.axis.term_scale(power)
        mirrored = direct * (-1.0) ** np.arange(len(direct))
        pieces = [(-radius, radius, mirrored if back else direct)]
        if profile.folded:
            pieces = [(-radius, 0.0, mirrored), (-np.nextafter(0, 1), radius, direct)]
        for low, high, piece in pieces:
            stencils.add_window_sums(targets, sources, low, high, bandwidth, piece, lines, out)
        if profile.cumulative:  # sources wholly to one side count in full
            sign = -1 if back else 1
            passed = np.cumsum(np.pad(lines[:, ::sign], ((0, 0), (1, 0))), axis=1)
            out += passed[
                :, np.searchsorted(sign * sources[::sign], sign * targets - radius, "right")
            ]
        return out.reshape(len(grid), -1, len(targets)).transpose(0, 2, 1)


class SplineAxis:
    """Evenly spaced nodes under a Gaussian kernel, which a B-spline in each argument interpolates.

    Twelve-point splines at a spacing of h/4 are good to about 1e-11 of a weight. The nodes
    cover the targets in `core`, and the sources within reach of those.
    """

    def __init__(self, axis: Smooth, sources: Floats, core: tuple[float, float]) -> None:
        self.axis, self.points, self.core = axis, stencil_points(), core
        profile = axis.profile
        fineness = (2.3 if parallel.current().rough else 4.0) * math.sqrt(2 * profile.decay)
        fineness *= 1 + len(profile.coefficients) // 2 / 5  # higher orders wiggle more
        # Offsets are in units of `unit`, so the nodes must resolve that too when h is far larger.
        self.per_bandwidth = fineness * 2 ** max(
            0, math.ceil(math.log2(axis.bandwidth / axis.unit)) - 1
        )
        self.spacing = axis.bandwidth / self.per_bandwidth
        reach = profile.reach(cutoff() + 6) * self.per_bandwidth
        last = (core[1] - core[0]) / self.spacing
        low, high = (
            min(max((end - core[0]) / self.spacing, -reach), last + reach) for end in sources
        )
        self.first = math.floor(low), 0
        self.last = high - self.first[SOURCES], last
        self.sizes = int(self.last[SOURCES]) + self.points + 1, int(last) + self.points + 1
        farthest = max(self.sizes) + abs(self.first[SOURCES])
        self.half_band = 1 << farthest.bit_length()
        if not profile.cumulative:
            self.half_band = min(self.half_band, math.ceil(reach))

    def ruler(self, side: int) -> tuple[float, float, float, float]:
        return self.core[0], 1 / self.spacing, self.first[side], self.last[side]

    def nanoseconds(self, lines: float) -> float:
        band = min(2 * self.half_band + _BAND_BLOCK, self.sizes[SOURCES])
        return self.sizes[TARGETS] * (100 + band * (0.5 + 0.04 * lines))

    def apply(self, grid: Floats, power: int, slope: bool = False, back: bool = False) -> Floats:
        half, shift = self.half_band, self.first[SOURCES]
        taps = _taps(self.axis.term(power, slope), self.per_bandwidth, half, self.points)
        taps = taps * self.axis.term_scale(power)
        n_in, n_out = self.sizes
        if back:
            taps, shift, n_in, n_out = taps[::-1], -shift, n_out, n_in
        out = np.zeros((grid.shape[0], n_out, grid.shape[2]))
        step = _BAND_BLOCK if 2 * half < n_in else 512
        padded = np.concatenate([np.zeros(step), taps[::-1], np.zeros(step)])
        # band[i, j] joins output i of a block to the j-th input of those that reach the block.
        band = as_strided(padded[step:], (step, step + 2 * half), (-8, 8))
        for start in range(0, n_out, step):
            stop, origin = min(start + step, n_out), start - shift - half
            low, high = max(origin, 0), min(stop - shift + half, n_in)
            if low < high:
                block = np.ascontiguousarray(band[: stop - start, low - origin : high - origin])
                _multiply(block, grid[:, low:high], out[:, start:stop])
        return out


GridAxis = ExactAxis | WindowAxis | SplineAxis


@cache
def spline_coefficients(points: int) -> Floats:
    """Horner coefficients [step, node] of the B-spline's weights, in the offset from a node."""
    t = Polynomial([0.0, 1.0])
    pieces = [t**0]
    for order in range(2, points + 1):  # de Boor's recursion
        padded = [0 * t, *pieces, 0 * t]
        pieces = [
            ((t + order - 1 - k) * padded[k] + (k + 1 - t) * padded[k + 1]) / (order - 1)
            for k in range(order)
        ]
    table = np.zeros((points, stencils.WIDEST))
    table[:, :points] = np.array([piece.coef[::-1] for piece in pieces]).T
    return table


@cache
def _sharpening(points: int) -> Floats:
    """The filter that undoes the smoothing of two B-splines.

    Elimination, unlike an FFT, keeps its tiny outer taps accurate, and with them the tails.
    """
    margin, smoothing = 12 * points, spline_coefficients(points)[-1, points // 2 - 1 :]
    matrix = toeplitz(np.pad(smoothing, (0, 2 * margin + 1 - len(smoothing))))
    once = np.linalg.solve(matrix, np.eye(len(matrix))[margin])
    return np.convolve(once, once, "same")


@lru_cache(512)
def _taps(profile: Profile, per_bandwidth: float, half: int, points: int) -> Floats:
    """The bias_corrected kernel between nodes from −half to half apart."""
    end = half + len(_sharpening(points)) // 2
    return np.convolve(
        profile(np.arange(-end, end + 1) / per_bandwidth), _sharpening(points), "valid"
    )
