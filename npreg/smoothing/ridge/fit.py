"""Kernel ridge regression on a low-rank basis: the fit, its penalty, and held-out residuals."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.smoothing.ridge.basis import BLOCK_ROWS, Basis, Moments, row_blocks

PENALTY_GRID = 10 ** (np.arange(-120, 11) / 10)  # times the number of rows
LOGISTIC_STEPS = 100
LOGISTIC_TUNING_STEPS = 12
CERTAINTY_GAP = 1e-8  # keeps the log odds of a cell of all 0s or all 1s finite


def orthonormalizer(xx: Floats) -> Floats:
    """M with Mᵀ xx M = I, for a design whose first column is constant. Aliased columns go."""
    means = xx[0, 1:] / xx[0, 0]
    centred = xx[1:, 1:] - np.outer(means, xx[0, 1:])
    varies = np.diag(centred) > 1e-12 * np.diag(xx)[1:]
    scale = varies / np.sqrt(np.where(varies, np.diag(centred), 1.0))
    values, vectors = np.linalg.eigh(centred * np.outer(scale, scale))
    slopes = scale[:, None] * vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
    return np.block([[xx[0, 0] ** -0.5, -means @ slopes], [np.zeros((len(means), 1)), slopes]])


class Spectrum:
    """One decomposition of the ridge problem, which serves every penalty.

    `free` spans the unpenalised terms. `shrunk` spans what the kernel adds to them, in
    orthogonal directions whose sums of squares are `sizes`.
    """

    def __init__(self, moments: Moments, linear_count: int, free_linear: bool) -> None:
        xx, p = moments.xx, linear_count
        linear = orthonormalizer(xx[:p, :p]) if free_linear else np.zeros((p, 0))
        overlap = linear.T @ xx[:p, p:]
        sizes, vectors = np.linalg.eigh(xx[p:, p:] - overlap.T @ overlap)
        kept = sizes > 1e-13 * xx[0, 0]
        self.moments, self.sizes = moments, sizes[kept]
        self.free = np.vstack([linear, np.zeros((len(sizes), linear.shape[1]))])
        self.shrunk = np.vstack([-linear @ overlap @ vectors[:, kept], vectors[:, kept]])

    def df(self, penalty: float | Floats) -> Floats:
        return self.free.shape[1] + np.sum(self.sizes / np.add.outer(penalty, self.sizes), axis=-1)

    def choose(self, rule: str, design_effect: float, unit_variance: bool = False) -> float:
        """The penalty that is best by "reml" or "gcv".

        Weights and clusters make noise look like signal; `design_effect` discounts for that.
        """
        _, xy, yy, count = self.moments
        grid = count * PENALTY_GRID
        signal = (xy @ self.shrunk) ** 2 / self.sizes
        rest = max(yy - np.sum((xy @ self.free) ** 2) - signal.sum(), 1e-14 * yy, 1e-300)
        left, df = grid[:, None] / (grid[:, None] + self.sizes), self.df(grid)
        if rule == "gcv":
            score = (rest + left**2 @ signal) / np.maximum(
                1 - design_effect * df / count, 1e-3
            ) ** 2
        else:
            misfit = left @ signal / design_effect
            if not unit_variance:
                misfit = (count - self.free.shape[1]) * np.log(rest + misfit)
            score = misfit - np.log(left).sum(axis=1)
        score[:-1][df[:-1] > count / 2] = np.inf
        return float(grid[np.flatnonzero(score <= score.min() + 1e-10 * abs(score.min()))[-1]])

    def root(self, penalty: float) -> Floats:
        """R such that the coefficients are R Rᵀ Xᵀ W y."""
        return np.hstack([self.free, self.shrunk / np.sqrt(self.sizes + penalty)])


class RidgeSample(NamedTuple):
    points: Floats
    y: Floats
    weights: Floats
    clusters: Ints | None = None


@dataclass(frozen=True, eq=False)
class RidgeFit:
    basis: Basis
    coef: Floats
    offset: float
    logistic: bool
    penalty: float
    df: float
    root: Floats
    converged: bool = True

    def predict(self, points: Floats) -> Floats:
        index = self.offset + self.basis.evaluate(points, self.coef)
        return _expit(index) if self.logistic else index


def _expit(index: Floats) -> Floats:
    return np.exp(-np.logaddexp(0.0, -index))


def _uncertain(y: Floats) -> Floats:
    return np.clip(y, CERTAINTY_GAP, 1 - CERTAINTY_GAP)


def _curvature(probability: Floats) -> Floats:
    return np.maximum(probability * (1 - probability), 1e-12)


def _solve(basis: Basis, spectrum: Spectrum, offset: float, penalty: float) -> RidgeFit:
    root = spectrum.root(penalty)
    coef = root @ (spectrum.moments.xy @ root)
    return RidgeFit(basis, coef, offset, False, penalty, float(spectrum.df(penalty)), root)


def fit_least_squares(
    basis: Basis, spectrum: Spectrum, offset: float, rule: str | float, design_effect: float
) -> RidgeFit:
    """Minimise Σ w (y − m)² + λ‖m‖², where `spectrum` was made from y − offset."""
    penalty = spectrum.choose(rule, design_effect) if isinstance(rule, str) else rule
    return _solve(basis, spectrum, offset, penalty)


def fit_logistic(
    basis: Basis, sample: RidgeSample, rule: str | float, design_effect: float
) -> RidgeFit:
    """Minimise deviance + λ‖f‖² for the log odds f, choosing λ on each Newton step's problem."""
    points, y, weights = sample.points, _uncertain(sample.y), sample.weights
    share = np.average(y, weights=weights)
    offset = np.log(share / (1 - share))
    coef, index = np.zeros(basis.linear_count + basis.rank), np.full(len(y), offset)
    penalty = 0.0 if isinstance(rule, str) else rule

    def loss(coef: Floats, index: Floats) -> float:
        deviance = 2 * weights @ (np.logaddexp(0.0, index) - y * index)
        return float(deviance + penalty * np.sum(coef[-basis.rank :] ** 2))

    for step in range(LOGISTIC_STEPS):
        probability = _expit(index)
        curvature = _curvature(probability)
        working = index - offset + (y - probability) / curvature
        moments = basis.moments(points, weights * curvature, working)
        spectrum = Spectrum(moments, basis.linear_count, free_linear=True)
        if isinstance(rule, str) and step < LOGISTIC_TUNING_STEPS:
            penalty = spectrum.choose(rule, design_effect, unit_variance=True)
        fit = _solve(basis, spectrum, offset, penalty)
        move, shift = fit.coef - coef, offset + basis.evaluate(points, fit.coef) - index
        settled = np.abs(_expit(index + shift) - probability).max() < 1e-7
        length, before = 1.0, loss(coef, index) + 1e-10 * len(y)
        while length > 1e-6 and loss(coef + length * move, index + length * shift) > before:
            length /= 2
        coef, index = coef + length * move, index + length * shift
        if settled:
            break
    return replace(fit, coef=coef, logistic=True, converged=bool(settled))


class HeldOut(NamedTuple):
    """Errors with each row's cluster, or the row itself, left out of the fit."""

    residuals: Floats
    alone: Bools  # rows that the fit interpolates, such as a level's only respondent
    cluster_effect: float  # how much clustering inflates the variance of the fit


def _equal_sized_batches(clusters: Ints) -> list[Ints]:
    """Row numbers in arrays that hold one cluster on each line."""
    sizes = np.bincount(clusters)[clusters]
    order = np.lexsort((clusters, sizes))
    batches = []
    for rows in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        lines = rows.reshape(-1, sizes[rows[0]])
        batches += np.array_split(lines, min(len(lines), len(rows) // BLOCK_ROWS + 1))
    return batches


def hold_out(fit: RidgeFit, sample: RidgeSample, fitted: Floats) -> HeldOut:
    """(I − H)⁻¹ r within each cluster: exact for least squares, one Newton step for logistic."""
    curvature = _curvature(fitted) if fit.logistic else np.ones(len(fitted))
    scale = np.sqrt(sample.weights * curvature)
    errors = ((_uncertain(sample.y) if fit.logistic else sample.y) - fitted) * scale / curvature
    basis, leverage, within = fit.basis, np.empty(len(fitted)), 0.0
    on_linear, on_centres = fit.root[: -basis.rank], basis.whitener @ fit.root[-basis.rank :]

    def hat_factor(rows: slice | Ints) -> Floats:
        points = sample.points[rows]
        factor = basis.gram(points) @ on_centres + basis.linear(points) @ on_linear
        factor *= scale[rows, None]
        leverage[rows] = np.einsum("ij,ij->i", factor, factor)
        return factor

    if sample.clusters is None:
        for block in row_blocks(len(fitted)):
            hat_factor(block)
        errors /= np.maximum(1 - leverage, 1e-8)
    else:
        for lines in _equal_sized_batches(sample.clusters):
            factors = hat_factor(lines.ravel()).reshape(*lines.shape, -1)
            errors[lines] = _leave_clusters_out(factors, errors[lines])
            within += np.sum((errors[lines][:, None] @ factors) ** 2)
    alone = leverage > 1 - 1e-6
    errors[alone] = 0.0
    effect = max(within / max(float(leverage @ errors**2), 1e-300), 1.0)
    return HeldOut(errors * curvature / scale, alone, float(effect))


def _leave_clusters_out(factors: Floats, residuals: Floats) -> Floats:
    """(I − A Aᵀ)⁻¹ r for a stack of A and r, through the smaller of A Aᵀ and Aᵀ A."""
    transposed, r = factors.swapaxes(1, 2), residuals[..., None]
    size, rank = factors.shape[1:]
    identity = (1 + 1e-8) * np.eye(min(size, rank))  # a cluster may have a dummy of its own
    if size <= rank:
        return np.asarray(np.linalg.solve(identity - factors @ transposed, r)[..., 0], float)
    return (r + factors @ np.linalg.solve(identity - transposed @ factors, transposed @ r))[..., 0]
