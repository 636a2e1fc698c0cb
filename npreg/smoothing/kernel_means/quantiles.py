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

# Solving F̂(y) = share.
_SHARE_ROUNDING = 1e-12  # a factor's level that falls short of the share by less has reached it
_BRACKET_CUTOFF = 50  # the search ends where the kernel is below exp(−50) of its peak
_ROOT_TOLERANCE = 1e-15  # in y, as a share of h: about the rounding error
_SHARE_TOLERANCE = 1e-13  # in F̂, as a share of the least share wanted

# The range of shares across which `sparsity` takes a slope.
_SPARSITY_Z = ndtri(0.975)  # standard errors on each side: a 95% interval
_LEAST_MARGIN = 1e-3  # of the nearer tail, so that the range is not empty where the error is 0
_TAIL_LEFT_OUT = 0.1  # of each tail, since the quantiles at 0 and 1 may be infinite


def quantiles(cdf: KernelMean, shares: Floats, given: Floats) -> Floats:
    """The y with F̂(y | x) = share, for each share and row x; for a factor, the least level."""
    from scipy.optimize.elementwise import find_root

    # A case is a share followed by x, and each distinct one is solved once.
    cases = np.column_stack([shares, given])
    labels = Points(cases, [True] * cases.shape[1]).labels
    _, first_of_label = np.unique(labels, return_index=True)
    cases = cases[first_of_label]
    wanted = cases[:, 0]
    dimension, axis = cdf.dimensions[0], cdf.kernel[0]
    if not isinstance(dimension, Continuous):
        levels = range(len(dimension.positions) - 1)
        cumulative = np.array([cdf.estimate(replaced(cases, 0, level)) for level in levels])
        levels_short = (cumulative < wanted - _SHARE_ROUNDING).sum(axis=0)
        return np.where(np.isfinite(cumulative[0]), levels_short, np.nan)[labels]

    def excess(y: Floats, case: Ints) -> Floats:
        return cdf.at_targets(replaced(cases[case], 0, y)).mean - wanted[case]

    assert isinstance(axis, Smooth)
    column = cdf.sources.x.rows[:, 0]
    widest = np.ptp(column) if axis.at_source else axis.bandwidth
    reach = widest * axis.profile.reach(_BRACKET_CUTOFF)
    bracket = np.clip([column.min() - reach, column.max() + reach], *dimension.bounds)
    tolerances = {
        "xatol": _ROOT_TOLERANCE * axis.bandwidth,
        "fatol": _SHARE_TOLERANCE * wanted.min(),
    }
    search = find_root(excess, tuple(bracket), args=(np.arange(len(cases)),), tolerances=tolerances)
    roots = np.where(search.success, search.x, np.nan)
    if cdf.gaps:
        roots = cdf.gaps[0].closed(roots)
    return roots[labels]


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
        """The same estimator with bias correction, or with `corrected=False` without it."""
        return replace(self, cdf=self.cdf.bias_corrected(corrected))

    def on(self, sample: Sample) -> KernelQuantile:
        """The same estimator on another sample."""
        return replace(self, cdf=self.cdf.on(sample))

    def roots(self, rows: Floats) -> Floats:
        """The rows with their quantile in front, as `cdf` takes them. An undefined one is 0."""
        return np.column_stack([np.nan_to_num(self.estimate(rows)), rows])

    def contrast(self, rows: Floats, axis: int) -> list[Floats] | None:
        """For a factor, the two sets of rows whose difference is its gradient; otherwise None."""
        with_outcome = np.column_stack([np.zeros(len(rows)), rows])
        ends = self.cdf.contrast(with_outcome, axis + 1)
        return None if ends is None else [end[:, 1:] for end in ends]

    def estimate(self, rows: Floats, axis: int | None = None) -> Floats:
        """The quantile, or its gradient: −∂F̂/∂x over f̂ for a continuous x."""
        if axis is None:
            return quantiles(self.cdf, np.full(len(rows), self.tau), rows)
        contrast = self.contrast(rows, axis)
        if contrast is not None:
            level, reference = contrast
            return self.estimate(level) - self.estimate(reference)
        roots = self.roots(rows)
        return -self.cdf.estimate(roots, axis + 1) / self._density(roots)

    def influence(self, rows: Floats, axis: int | None = None) -> Floats:
        """Each sample row's part in the error of `estimate`, to first order: [row, sample row]."""
        contrast = None if axis is None else self.contrast(rows, axis)
        if contrast is not None:
            level, reference = contrast
            return self.influence(level) - self.influence(reference)
        roots = self.roots(rows)
        if axis is None:
            influence = self.cdf.influence(roots)
            sparsity = self.sparsity(rows, np.linalg.norm(influence, axis=1))
            return -influence * sparsity[:, None]
        density = self._density(roots)[:, None]
        slope = -self.cdf.estimate(roots, axis + 1)[:, None] / density
        by_density = slope * self.cdf.with_operator("normal").influence(roots)
        return -(self.cdf.influence(roots, axis + 1) + by_density) / density

    def _density(self, roots: Floats) -> Floats:
        """f̂ at each quantile. It is infinite at an atom, where a quantile stays put as x moves."""
        density = self.cdf.with_operator("normal").estimate(roots)
        density[np.isin(roots[:, 0], self.sample.atoms.get(0, ()))] = np.inf
        return np.where(density > 0, density, np.nan)

    def sparsity(self, rows: Floats, se: Floats) -> Floats:
        """1/f at the quantile, as the slope of Q̂ across the 95% range of F̂ (Woodruff 1952).

        `se` is the standard error of F̂ there. The density is not estimated directly, since the h
        that suits F̂ is too small for it.
        """
        nearer_tail = min(self.tau, 1 - self.tau)
        margin = np.fmax(_SPARSITY_Z * se, _LEAST_MARGIN * nearer_tail)
        low = np.maximum(self.tau - margin, _TAIL_LEFT_OUT * self.tau)
        high = np.minimum(self.tau + margin, 1 - _TAIL_LEFT_OUT * (1 - self.tau))
        uncorrected = self.cdf.bias_corrected(False)
        ends = quantiles(uncorrected, np.concatenate([low, high]), np.vstack([rows, rows]))
        at_low, at_high = np.split(ends, 2)
        return np.abs(at_high - at_low) / (high - low)
