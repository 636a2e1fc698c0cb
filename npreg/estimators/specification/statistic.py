"""The test that a parametric mean is correct (Zheng 1996; Hsiao, Li and Racine 2007)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from npreg.common import Floats
from npreg.engine import parallel
from npreg.engine.axes import Kernel, plain_terms
from npreg.engine.sums import MOST_SECONDS, Sums, TooMuchWork, estimate_seconds
from npreg.sampling.resampling import p_value
from npreg.sampling.sample import Sample

# Draws go through the kernel sums in blocks, which share one set of kernel weights.
_BLOCK_NUMBERS = 2**23  # rows × draws
_LEAST_BLOCK_DRAWS = 4
_MOST_BLOCK_DRAWS = 50
_COLLINEAR = 1e-10  # a singular value this far below the largest is rounding error


@dataclass(frozen=True, eq=False)
class Linearised:
    """A fitted model's residuals, its ∂mean/∂β, and the weights of its estimating equations.

    A refit is one scoring step: the regression of the new errors on ∂mean/∂β, weighted by
    `precision`. That is exact for least squares, and needs no response that the family forbids.
    """

    residuals: Floats
    jacobian: Floats
    precision: Floats

    @cached_property
    def basis(self) -> Floats:
        """Columns that span those of the Jacobian, and are orthonormal under `precision`."""
        weighted = np.sqrt(self.precision)[:, None] * self.jacobian
        # Columns are scaled alike, so that their units cannot make them look collinear.
        units = np.maximum(np.abs(weighted).max(axis=0), 1e-300)
        _, singular_values, directions = np.linalg.svd(weighted / units, full_matrices=False)
        kept = singular_values > _COLLINEAR * singular_values.max(initial=0.0)
        return (self.jacobian / units) @ (directions[kept].T / singular_values[kept])

    def refitted(self, errors: Floats) -> Floats:
        """The residuals that each column of errors would leave."""
        return errors - self.basis @ (self.basis.T @ (self.precision[:, None] * errors))

    def step_length(self, nobs: int) -> float:
        """How far one more step would move a fit to `nobs` observations, in standard errors."""
        scores = self.precision * self.residuals
        variance = scores @ self.residuals / nobs
        return float(np.linalg.norm(self.basis.T @ scores) / np.sqrt(variance))


def statistics(sample: Sample, kernel: Kernel, residuals: Floats) -> Floats:
    """Σ e_i·e_j·K_ij/√(2 Σ e_i²·e_j²·K_ij²) for each column, over pairs in different clusters."""
    scale = np.abs(residuals).max() or 1.0  # it cancels, but keeps fourth powers from overflowing
    weighted = residuals * (sample.weights[:, None] / scale)

    def quadratic_form(kernel: Kernel, columns: Floats) -> Floats:
        sums = Sums(sample.held_out, kernel, np.column_stack([sample.weights, columns]))
        return np.einsum("ij,ij,i->j", columns, sums.values[:, 1:], np.exp(sums.log_scale))

    variance = 2 * quadratic_form([axis.squared() for axis in kernel], weighted**2)
    return quadratic_form(kernel, weighted) / np.sqrt(np.where(variance > 0, variance, np.nan))


def checked_seconds(sample: Sample, kernels: Sequence[Kernel], draws: int) -> float:
    """The estimated time of all draws on one core, if it is within the limit."""
    width = _draws_per_block(sample)
    terms = plain_terms(width + 1)
    one_pass = sum(estimate_seconds(sample.held_out, kernel, terms) for kernel in kernels)
    passes = 2 * draws / width  # each block needs one for the numerator and one for the variance
    seconds = passes * one_pass
    if seconds > MOST_SECONDS:
        raise TooMuchWork(
            f"{draws:,} draws on {len(sample):,} rows would take about {seconds:,.0f} "
            f"core-seconds; the limit is {MOST_SECONDS:.0f}. Lower nboot, or use fewer rows or "
            "fewer continuous variables."
        )
    return seconds


def wild_p_value(
    sample: Sample, kernels: Sequence[Kernel], model: Linearised, signs: np.ndarray
) -> float:
    """The p-value of the largest statistic among kernels, with a refit for each column of signs."""
    count = signs.shape[1]
    seconds = checked_seconds(sample, kernels, count)
    width = _draws_per_block(sample)
    tasks = [
        partial(_draws, sample, kernels, model, signs[:, start : start + width])
        for start in range(0, count, width)
    ]
    with parallel.working(rough=True):
        draws = np.concatenate(list(parallel.run(tasks, seconds, "Bootstrap")))
    statistic = _largest(sample, kernels, model.residuals[:, None])[0]
    # With few clusters, some draws give all one sign. They repeat the data, and must count as
    # ties whichever way they were rounded.
    draws[signs.min(axis=0) == signs.max(axis=0)] = statistic
    return float(p_value(statistic, draws))


def _largest(sample: Sample, kernels: Sequence[Kernel], residuals: Floats) -> Floats:
    """For each column of residuals, the largest statistic among kernels that give one."""
    return np.fmax.reduce([statistics(sample, kernel, residuals) for kernel in kernels])


def _draws(
    sample: Sample, kernels: Sequence[Kernel], model: Linearised, signs: np.ndarray
) -> Floats:
    """The statistic of each wild draw: the residuals times a column of signs, refitted."""
    return _largest(sample, kernels, model.refitted(signs * model.residuals[:, None]))


def _draws_per_block(sample: Sample) -> int:
    return int(np.clip(_BLOCK_NUMBERS // len(sample), _LEAST_BLOCK_DRAWS, _MOST_BLOCK_DRAWS))
