"""Quantiles, as the roots of an estimated distribution function of one outcome."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from npreg.bandwidths.dimensions import Continuous
from npreg.common import Floats, Ints
from npreg.engine.axes import Smooth
from npreg.engine.points import Points
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.mean import KernelMean
from npreg.smoothing.queries import replaced


def quantiles(cdf: KernelMean, shares: Floats, given: Floats) -> Floats:
    """The y with F̂(y | x) = share, for each share and row x; for a factor, the least level."""
    from scipy.optimize.elementwise import find_root

    cases = np.column_stack([shares, given])
    labels = Points(cases, [True] * cases.shape[1]).labels
    cases = cases[np.unique(labels, return_index=True)[1]]
    dimension, axis = cdf.dimensions[0], cdf.kernel[0]
    if not isinstance(dimension, Continuous):
        levels = range(len(dimension.positions) - 1)
        below = np.array([cdf.estimate(replaced(cases, 0, level)) for level in levels])
        return ((below < cases[:, 0] - 1e-12).sum(axis=0) + 0 * below[0])[labels]

    def excess(y: Floats, case: Ints) -> Floats:
        return cdf.at_targets(replaced(cases[case], 0, y)).mean - cases[case, 0]

    assert isinstance(axis, Smooth)
    column = cdf.sources.x.rows[:, 0]
    widest = np.ptp(column) if axis.at_source else axis.bandwidth
    reach = widest * axis.profile.reach(50)
    bracket = np.clip([column.min() - reach, column.max() + reach], *dimension.bounds)
    tolerances = {"xatol": 1e-15 * axis.bandwidth, "fatol": 1e-13 * cases[:, 0].min()}
    found = find_root(excess, tuple(bracket), args=(np.arange(len(cases)),), tolerances=tolerances)
    roots = np.where(found.success, found.x, np.nan)
    return (cdf.gaps[0].closed(roots) if cdf.gaps else roots)[labels]


@dataclass(frozen=True, eq=False)
class KernelQuantile:
    """The conditional quantile at `tau`. Its rows hold x only, and its axes count from there."""

    cdf: KernelMean
    tau: float

    @property
    def sample(self) -> Sample:
        return self.cdf.sample

    @property
    def support(self) -> tuple[float, float]:
        """The range of possible quantiles: a mass at either end of the outcome is its bound."""
        ends = self.sample.x.limits[0]
        bounds = np.where(np.isin(ends, self.sample.atoms.get(0, ())), ends, [-np.inf, np.inf])
        return float(bounds[0]), float(bounds[1])

    def bias_corrected(self, corrected: bool = True) -> KernelQuantile:
        return replace(self, cdf=self.cdf.bias_corrected(corrected))

    def on(self, sample: Sample) -> KernelQuantile:
        return replace(self, cdf=self.cdf.on(sample))

    def roots(self, rows: Floats) -> Floats:
        """The rows with their quantile in front; where it is undefined, any outcome."""
        return np.column_stack([np.nan_to_num(self.estimate(rows)), rows])

    def contrast(self, rows: Floats, axis: int) -> list[Floats] | None:
        ends = self.cdf.contrast(np.pad(rows, ((0, 0), (1, 0))), axis + 1)
        return None if ends is None else [end[:, 1:] for end in ends]

    def estimate(self, rows: Floats, axis: int | None = None) -> Floats:
        """The quantile, or its gradient: −∂F̂/∂x over f̂ for a continuous x."""
        if axis is None:
            return quantiles(self.cdf, np.full(len(rows), self.tau), rows)
        if ends := self.contrast(rows, axis):
            return self.estimate(ends[0]) - self.estimate(ends[1])
        roots = self.roots(rows)
        return -self.cdf.estimate(roots, axis + 1) / self._density(roots)

    def influence(self, rows: Floats, axis: int | None = None) -> Floats:
        if axis is not None and (ends := self.contrast(rows, axis)):
            return self.influence(ends[0]) - self.influence(ends[1])
        roots = self.roots(rows)
        if axis is None:
            influence = self.cdf.influence(roots)
            sparsity = self.sparsity(rows, np.linalg.norm(influence, axis=1))
            return -influence * sparsity[:, None]
        density = self._density(roots)[:, None]
        slope = -self.cdf.estimate(roots, axis + 1)[:, None] / density
        by_density = slope * self.cdf.under("normal").influence(roots)
        return -(self.cdf.influence(roots, axis + 1) + by_density) / density

    def _density(self, roots: Floats) -> Floats:
        """It is infinite at an atom, where a quantile stays put as x moves."""
        density = self.cdf.under("normal").estimate(roots)
        density[np.isin(roots[:, 0], self.sample.atoms.get(0, ()))] = np.inf
        return np.where(density > 0, density, np.nan)

    def sparsity(self, rows: Floats, se: Floats) -> Floats:
        """1/f at the quantile, as the slope of Q̂ across the 95% range of F̂ (Woodruff 1952).

        The h that suits F̂ is too small for a density, which would be noisy there.
        """
        least = min(self.tau, 1 - self.tau)
        margin = np.fmax(ndtri(0.975) * se, 1e-3 * least)
        low = np.maximum(self.tau - margin, 0.1 * self.tau)
        high = np.minimum(self.tau + margin, 1 - 0.1 * (1 - self.tau))
        plain = self.cdf.bias_corrected(False)
        ends = quantiles(plain, np.concatenate([low, high]), np.vstack([rows, rows]))
        return np.abs(ends[len(rows) :] - ends[: len(rows)]) / (high - low)
