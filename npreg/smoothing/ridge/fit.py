"""Kernel ridge regression on a low-rank basis: the fit, its penalty, and held-out residuals."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.smoothing.ridge.basis import BLOCK_ROWS, Basis, Moments, row_blocks

# Ten penalties a decade, times the number of rows: from next to none up to a nearly linear fit.
PENALTY_GRID = 10 ** (np.arange(-120, 11) / 10)
_MOST_DF_SHARE = 0.5  # of the rows; near interpolation both criteria can have false minima
_LEAST_GCV_SHARE = 1e-3  # of the rows left to the residuals, so that GCV's divisor stays positive

# Below these, a quantity is rounding error.
_LEAST_VARIANCE = 1e-12  # of a column's mean square
_LEAST_CORRELATION_EIGENVALUE = 1e-10
_LEAST_KERNEL_EIGENVALUE = 1e-13  # of the total weight
_LEAST_RESIDUAL_SQUARES = 1e-14  # of the outcome's sum of squares
_TIED_SCORES = 1e-10  # of the best score
_INTERPOLATED = 1e-6  # 1 − leverage
_LEAST_DIVISOR = 1e-8  # 1 − leverage, where a residual is divided by it

LOGISTIC_STEPS = 100
LOGISTIC_TUNING_STEPS = 12  # λ is then held, since it might hop between grid points for ever
CERTAINTY_GAP = 1e-8  # keeps the log odds of a cell of all 0s or all 1s finite
_LEAST_BINOMIAL_VARIANCE = 1e-12  # keeps the working response finite
_PROBABILITY_TOLERANCE = 1e-7  # the fit has converged if a full step moves none by more
_LOSS_ROUNDING = 1e-10  # per row; a step may raise the loss by this much
_SHORTEST_STEP = 1e-6  # of a full Newton step


def orthonormalizer(xx: Floats) -> Floats:
    """M with Mᵀ xx M = I, for a design whose first column is constant.

    M has fewer columns than xx if the design is collinear. The other columns are centred and
    scaled first, so that their origins and units cannot make them look so.
    """
    total_weight = xx[0, 0]
    means = xx[0, 1:] / total_weight
    centred = xx[1:, 1:] - np.outer(means, xx[0, 1:])
    varies = np.diag(centred) > _LEAST_VARIANCE * np.diag(xx)[1:]
    scale = np.zeros(len(means))
    scale[varies] = 1 / np.sqrt(np.diag(centred)[varies])
    eigenvalues, vectors = np.linalg.eigh(centred * np.outer(scale, scale))
    kept = eigenvalues > _LEAST_CORRELATION_EIGENVALUE
    slopes = scale[:, None] * vectors[:, kept] / np.sqrt(eigenvalues[kept])
    return np.block([[total_weight**-0.5, -means @ slopes], [np.zeros((len(means), 1)), slopes]])


class Spectrum:
    """One decomposition of the ridge problem, which serves every penalty.

    `free` spans the unpenalised terms. `shrunk` spans what the kernel adds to them, in
    orthogonal directions whose sums of squares are `eigenvalues`. Both hold coefficients on the
    basis. A penalty λ shrinks least squares along a direction by eigenvalue/(eigenvalue + λ).
    """

    def __init__(self, moments: Moments, linear_count: int, free_linear: bool) -> None:
        self.moments = moments
        xx, p = moments.xx, linear_count
        linear = orthonormalizer(xx[:p, :p]) if free_linear else np.zeros((p, 0))
        # The free terms are partialled out of the kernel's columns, as by Frisch and Waugh.
        overlap = linear.T @ xx[:p, p:]
        eigenvalues, vectors = np.linalg.eigh(xx[p:, p:] - overlap.T @ overlap)
        kept = eigenvalues > _LEAST_KERNEL_EIGENVALUE * moments.total_weight
        self.eigenvalues = eigenvalues[kept]
        self.free = np.vstack([linear, np.zeros((len(eigenvalues), linear.shape[1]))])
        self.shrunk = np.vstack([-linear @ overlap @ vectors[:, kept], vectors[:, kept]])

    def df(self, penalty: float | Floats) -> Floats:
        """The trace of the smoother, at one penalty or at each of several."""
        shrinkage = self.eigenvalues / np.add.outer(penalty, self.eigenvalues)
        return self.free.shape[1] + np.sum(shrinkage, axis=-1)

    def choose(self, rule: str, design_effect: float, unit_variance: bool = False) -> float:
        """The penalty that is best by "reml" or "gcv"; the largest, if several tie.

        Weights and clusters make noise look like signal; `design_effect` discounts for that.
        With `unit_variance`, REML takes the error variance as 1 instead of estimating it.
        """
        _, xy, yy, count = self.moments
        penalties = count * PENALTY_GRID
        df = self.df(penalties)
        # The sums of squares that least squares explains along each direction, and that it leaves.
        explained = (xy @ self.shrunk) ** 2 / self.eigenvalues
        unexplained = yy - np.sum((xy @ self.free) ** 2) - explained.sum()
        unexplained = max(unexplained, _LEAST_RESIDUAL_SQUARES * yy, 1e-300)
        # The share [penalty, direction] of the least squares fit that shrinking gives up.
        forgone = penalties[:, None] / (penalties[:, None] + self.eigenvalues)

        if rule == "gcv":
            residual_squares = unexplained + forgone**2 @ explained
            residual_share = np.maximum(1 - design_effect * df / count, _LEAST_GCV_SHARE)
            score = residual_squares / residual_share**2
        else:  # −2 times the restricted log-likelihood, less a constant
            misfit = forgone @ explained / design_effect
            if not unit_variance:
                misfit = (count - self.free.shape[1]) * np.log(unexplained + misfit)
            score = misfit - np.log(forgone).sum(axis=1)

        too_flexible = df > _MOST_DF_SHARE * count
        too_flexible[-1] = False  # so that some penalty is always allowed
        score[too_flexible] = np.inf
        best = score <= score.min() + _TIED_SCORES * abs(score.min())
        return float(penalties[best][-1])

    def root(self, penalty: float) -> Floats:
        """R such that the coefficients are R Rᵀ Xᵀ W y."""
        return np.hstack([self.free, self.shrunk / np.sqrt(self.eigenvalues + penalty)])


class RidgeSample(NamedTuple):
    """The rows to fit, with their covariates encoded as the basis's points."""

    points: Floats
    y: Floats
    weights: Floats
    clusters: Ints | None = None


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """The function `offset` + basis @ `coef`: a mean, or its log odds if the fit is `logistic`.

    `df` and `root` are those of the `Spectrum` at this `penalty`.
    """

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


def _softened(y: Floats) -> Floats:
    """A binary outcome moved just inside (0, 1)."""
    return np.clip(y, CERTAINTY_GAP, 1 - CERTAINTY_GAP)


def _binomial_variance(probability: Floats) -> Floats:
    return np.maximum(probability * (1 - probability), _LEAST_BINOMIAL_VARIANCE)


def _solve(basis: Basis, spectrum: Spectrum, offset: float, penalty: float) -> RidgeFit:
    root = spectrum.root(penalty)
    coef = root @ (spectrum.moments.xy @ root)
    df = float(spectrum.df(penalty))
    return RidgeFit(basis, coef, offset, logistic=False, penalty=penalty, df=df, root=root)


def fit_least_squares(
    basis: Basis, spectrum: Spectrum, offset: float, rule: str | float, design_effect: float
) -> RidgeFit:
    """Minimise Σ w (y − m)² + λ‖m‖², where `spectrum` was made from y − offset."""
    penalty = spectrum.choose(rule, design_effect) if isinstance(rule, str) else rule
    return _solve(basis, spectrum, offset, penalty)


def fit_logistic(
    basis: Basis, sample: RidgeSample, rule: str | float, design_effect: float
) -> RidgeFit:
    """Minimise deviance + λ‖f‖² for the log odds f, by iteratively reweighted least squares.

    Unless `rule` is a number, each early step chooses λ for its own least squares problem.
    """
    points, weights = sample.points, sample.weights
    y = _softened(sample.y)
    share = np.average(y, weights=weights)
    offset = np.log(share / (1 - share))
    coef = np.zeros(basis.linear_count + basis.rank)
    index = np.full(len(y), offset)  # the log odds at each row
    penalty = 0.0 if isinstance(rule, str) else rule

    def loss(coef: Floats, index: Floats) -> float:
        deviance = 2 * weights @ (np.logaddexp(0.0, index) - y * index)
        return float(deviance + penalty * np.sum(coef[-basis.rank :] ** 2))

    for step in range(LOGISTIC_STEPS):
        probability = _expit(index)
        variance = _binomial_variance(probability)
        working_response = index - offset + (y - probability) / variance
        moments = basis.moments(points, weights * variance, working_response)
        spectrum = Spectrum(moments, basis.linear_count, free_linear=True)
        if isinstance(rule, str) and step < LOGISTIC_TUNING_STEPS:
            penalty = spectrum.choose(rule, design_effect, unit_variance=True)
        fit = _solve(basis, spectrum, offset, penalty)
        coef_step = fit.coef - coef
        index_step = offset + basis.evaluate(points, fit.coef) - index
        converged = np.abs(_expit(index + index_step) - probability).max() < _PROBABILITY_TOLERANCE

        # A full step can overshoot, so it is halved until the loss does not rise.
        ceiling = loss(coef, index) + _LOSS_ROUNDING * len(y)
        length = 1.0
        while (
            length > _SHORTEST_STEP
            and loss(coef + length * coef_step, index + length * index_step) > ceiling
        ):
            length /= 2
        coef, index = coef + length * coef_step, index + length * index_step
        if converged:
            break
    return replace(fit, coef=coef, logistic=True, converged=bool(converged))


class HeldOut(NamedTuple):
    """Errors with each row's cluster, or the row itself, left out of the fit."""

    residuals: Floats
    interpolated: Bools  # rows with leverage 1, such as a level's only one; their residuals are 0
    cluster_effect: float  # how much clustering inflates the variance of the fit


def _equal_sized_batches(clusters: Ints) -> list[Ints]:
    """Row numbers as arrays [cluster, member], so that clusters of one size are solved together."""
    sizes = np.bincount(clusters)[clusters]
    order = np.lexsort((clusters, sizes))
    size_changes = np.flatnonzero(np.diff(sizes[order])) + 1
    batches = []
    for rows in np.split(order, size_changes):
        by_cluster = rows.reshape(-1, sizes[rows[0]])
        batches += np.array_split(by_cluster, min(len(by_cluster), len(rows) // BLOCK_ROWS + 1))
    return batches


def hold_out(fit: RidgeFit, sample: RidgeSample, fitted: Floats) -> HeldOut:
    """The held-out errors (I − H)⁻¹ r, where H is the hat matrix's block for a cluster or row.

    They are exact for least squares, and one Newton step from exact for a logistic fit.
    """
    if fit.logistic:
        y, variance = _softened(sample.y), _binomial_variance(fitted)
    else:
        y, variance = sample.y, np.ones(len(fitted))
    # Times the roots of the working weights, the problem is unweighted and H = A Aᵀ is symmetric.
    scale = np.sqrt(sample.weights * variance)
    errors = (y - fitted) * scale / variance
    on_linear, on_centres = fit.basis.split(fit.root)

    def hat_factor(rows: slice | Ints) -> tuple[Floats, Floats]:
        """These rows of A, and their leverages."""
        points = sample.points[rows]
        factor = fit.basis.gram(points) @ on_centres + fit.basis.linear(points) @ on_linear
        factor *= scale[rows, None]
        return factor, np.einsum("ij,ij->i", factor, factor)

    leverage = np.empty(len(fitted))
    clustered_variance = 0.0  # of the fit, summed over the rows
    if sample.clusters is None:
        for block in row_blocks(len(fitted)):
            _, leverage[block] = hat_factor(block)
        errors /= np.maximum(1 - leverage, _LEAST_DIVISOR)
    else:
        for batch in _equal_sized_batches(sample.clusters):
            rows = batch.ravel()
            factor, leverage[rows] = hat_factor(rows)
            factors = factor.reshape(*batch.shape, -1)
            errors[batch] = _leave_clusters_out(factors, errors[batch])
            clustered_variance += np.sum((errors[batch][:, None] @ factors) ** 2)
    interpolated = leverage > 1 - _INTERPOLATED
    errors[interpolated] = 0.0
    independent_variance = max(float(leverage @ errors**2), 1e-300)
    cluster_effect = max(clustered_variance / independent_variance, 1.0)
    return HeldOut(errors * variance / scale, interpolated, float(cluster_effect))


def _leave_clusters_out(factors: Floats, residuals: Floats) -> Floats:
    """(I − A Aᵀ)⁻¹ r for a stack of A and r, through the smaller of A Aᵀ and Aᵀ A."""
    transposed = factors.swapaxes(1, 2)
    r = residuals[..., None]
    size, rank = factors.shape[1:]
    # A cluster with a dummy of its own would make the matrix singular.
    identity = (1 + _LEAST_DIVISOR) * np.eye(min(size, rank))
    if size <= rank:
        return np.asarray(np.linalg.solve(identity - factors @ transposed, r)[..., 0], float)
    # Woodbury's identity.
    return (r + factors @ np.linalg.solve(identity - transposed @ factors, transposed @ r))[..., 0]
