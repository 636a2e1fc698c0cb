"""The test that a parametric mean is correct (Zheng 1996; Hsiao, Li and Racine 2007)."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from npreg.common import Floats
from npreg.engine import parallel
from npreg.engine.axes import Kernel, plain_terms
from npreg.engine.sums import MOST_SECONDS, Sums, TooMuchWork, estimate_seconds
from npreg.methods.resampling import Resampler, p_value
from npreg.methods.sample import Sample

_BLOCK_NUMBERS = 2**23
_MOST_COLUMNS = 50


def statistics(sample: Sample, kernel: Kernel, residuals: Floats) -> Floats:
    """Σ e_i·e_j·K_ij/√(2 Σ e_i²·e_j²·K_ij²) for each column, over pairs in different clusters."""
    weighted = residuals * (sample.weights[:, None] / (np.abs(residuals).max() or 1.0))

    def quadratic_form(kernel: Kernel, columns: Floats) -> Floats:
        sums = Sums(sample.held_out, kernel, np.column_stack([sample.weights, columns]))
        return np.einsum("ij,ij,i->j", columns, sums.values[:, 1:], np.exp(sums.log_scale))

    variance = 2 * quadratic_form([axis.squared() for axis in kernel], weighted**2)
    return quadratic_form(kernel, weighted) / np.sqrt(np.where(variance > 0, variance, np.nan))


def checked_seconds(sample: Sample, kernels: Sequence[Kernel], draws: int) -> float:
    """The estimated time of all draws on one core, if it is within the limit."""
    width = _block_width(sample)
    passes = (estimate_seconds(sample.held_out, each, plain_terms(width + 1)) for each in kernels)
    seconds = 2 * draws / width * sum(passes)
    if seconds > MOST_SECONDS:
        raise TooMuchWork(
            f"{draws:,} draws on {len(sample):,} rows would take about {seconds:,.0f} "
            f"core-seconds; the limit is {MOST_SECONDS:.0f}. Lower nboot, or use fewer rows or "
            "fewer continuous variables."
        )
    return seconds


def wild_p_value(
    sample: Sample, kernels: Sequence[Kernel], residuals: Floats, jacobian: Floats,
    precision: Floats, resampler: Resampler,
) -> float:  # fmt: skip
    """The p-value of the largest statistic among kernels, from random signs and a refit.

    The refit is one scoring step: the regression of the new errors on ∂mean/∂β, weighted by
    `precision`. That is exact for least squares, and needs no response that the family forbids.
    """
    seconds, width = checked_seconds(sample, kernels, resampler.draws), _block_width(sample)
    root = np.sqrt(precision)[:, None]
    scaled = root * jacobian
    basis, sizes, _ = np.linalg.svd(scaled / np.maximum(abs(scaled).max(axis=0), 1e-300), False)
    basis, signs = basis[:, sizes > 1e-10 * sizes[0]], resampler.multipliers(sample)
    work = partial(_refitted, sample, kernels, residuals, basis * root, basis / root)
    tasks = [partial(work, signs[:, k : k + width]) for k in range(0, resampler.draws, width)]
    with parallel.working(rough=True):
        draws = np.concatenate(list(parallel.run(tasks, seconds, "Bootstrap")))
    return float(p_value(_largest(sample, kernels, residuals[:, None])[0], draws))


def _largest(sample: Sample, kernels: Sequence[Kernel], residuals: Floats) -> Floats:
    return np.fmax.reduce([statistics(sample, kernel, residuals) for kernel in kernels])


def _refitted(
    sample: Sample, kernels: Sequence[Kernel], residuals: Floats, left: Floats, right: Floats,
    signs: np.ndarray,
) -> Floats:  # fmt: skip
    errors = signs * residuals[:, None]
    return _largest(sample, kernels, errors - right @ (left.T @ errors))


def _block_width(sample: Sample) -> int:
    return int(np.clip(_BLOCK_NUMBERS // len(sample), 4, _MOST_COLUMNS))
