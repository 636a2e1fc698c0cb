"""Response weights that balance every smooth function of the covariates (Wong and Chan 2018).

The weights ω ≥ 1 minimise, with means weighted by the sampling weights,

    max over ‖u‖_n = 1 of {mean[(δω − 1) u]² − κ‖u‖²_H} + τ mean(δω²).

The optimum usually lies on a kink of this objective, where gradient methods stall. Its dual
is smooth and has one unknown b_j per eigenfunction φ_j of the kernel, with ω = max(1, Φb).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npreg.common import Floats
from npreg.smoothing.ridge.basis import Basis, row_blocks

# κ by default, as a share of the imbalance that chance alone would leave. A smaller share
# balances rougher functions too, at the price of more variable weights.
_KAPPA_SHARE = 0.1
_LEAST_EIGENVALUE = 1e-12  # of the kernel's largest; smaller ones are rounding error

NEWTON_STEPS = 200
JITTER = 1e-10  # on a diagonal, so that it can be inverted however few weights exceed 1
GAP_TOLERANCE = 1e-6  # the relative duality gap under which the weights count as optimal
_START_RIDGE_DIVISOR = 10  # the first start's ridge is √κ over this; it does not move the optimum
_BISECTIONS = 80  # more than a double has bits
_ARMIJO_DIVISOR = 5  # a step must lower J by its predicted fall over this
_SHORTEST_STEP = 1e-12  # of a full Newton step
# Predicted falls, relative to J: one too small to check through J's rounding, and one to stop at.
_UNCHECKED_FALL = 1e-11
_CONVERGED_FALL = 1e-14


class Balance(NamedTuple):
    """The respondents' weights ω, the penalties that gave them, and how near optimal they are."""

    weights: Floats
    kappa: float
    tau: float
    objective: float
    gap: float  # objective minus the dual's lower bound, relative to the objective's variable part

    @property
    def converged(self) -> bool:
        return abs(self.gap) < GAP_TOLERANCE


@dataclass(frozen=True, eq=False)
class _Dual:
    """The dual objective J(b) = Σ w ω(2g − ω) − 2 targetᵀb + Ψ(b), with g = Φb and ω = max(1, g).

    The penalty Ψ depends on the roughness R = Σ c_j·b_j² and on the ridge T = τ·bᵀb. It is 2√R
    if R > T², and otherwise T + R/T. The weights' own objective has the optimum −κ/e₁ − τ min J.
    """

    shares: Floats  # respondents' sampling weights over the total of all units
    target: Floats  # the eigenfunctions' means over all units
    spacing: Floats  # 1/e_j − 1/e₁, for the kernel's eigenvalues e
    kappa: float
    tau: float

    @property
    def roughness(self) -> Floats:
        """c_j: each eigenfunction's penalty κ‖φ_j‖²_H, less that of the smoothest."""
        return self.kappa * self.spacing

    def value(self, b: Floats, g: Floats) -> float:
        """J(b), given g = Φb."""
        rough = self.roughness @ b**2
        ridge = self.tau * (b @ b)
        psi = 2 * np.sqrt(rough) if rough > ridge**2 else ridge + rough / ridge
        omega = np.maximum(g, 1.0)
        return float(self.shares @ (omega * (2 * g - omega)) - 2 * self.target @ b + psi)

    def starts(self, gram: Floats, sums: Floats) -> list[Floats]:
        """A ridge estimate of b, and the b that is optimal if no weight need exceed 1."""
        ridge = np.diag(np.sqrt(self.kappa) * self.spacing / _START_RIDGE_DIVISOR + JITTER)
        ridge_estimate = np.linalg.solve(gram + ridge, self.target)
        # The function that is least balanced when every weight is 1.
        shortfall = self.target - sums
        worst = shortfall / (_worst_imbalance(shortfall, self.roughness) + self.roughness)
        return [ridge_estimate, worst / (self.tau * (worst @ worst))]

    def psi_derivatives(self, b: Floats) -> tuple[Floats, Floats]:
        """Half the gradient and half the Hessian of Ψ."""
        c = self.roughness
        squared_norm = b @ b
        rough = c @ b**2
        ridge = self.tau * squared_norm
        if rough > ridge**2:  # Ψ = 2√R
            root = rough**0.5
            return c * b / root, (np.diag(c) - np.outer(c * b, c * b) / rough) / root
        # Ψ = T + R/T
        diagonal = self.tau - rough / (ridge * squared_norm) + c / ridge
        cross = np.outer(b, 2 * (rough * b / squared_norm - c * b) / (ridge * squared_norm))
        return diagonal * b, np.diag(diagonal) + cross + cross.T

    def step_length(
        self, b: Floats, g: Floats, step: Floats, g_step: Floats, value: float, fall: float
    ) -> float:
        """The share of a Newton step to take: it is halved until J drops enough from `value`."""
        length = 1.0
        while length > _SHORTEST_STEP:
            needed = value - length * fall / _ARMIJO_DIVISOR
            if self.value(b + length * step, g + length * g_step) <= needed:
                break
            length /= 2
        return length


def _worst_imbalance(imbalance: Floats, roughness: Floats) -> float:
    """The largest squared imbalance less roughness, among functions of mean square 1.

    With z the eigenfunctions' imbalances and c their roughness, it is the top eigenvalue of
    z zᵀ − diag(c): the least ν ≥ 0 with Σ z²/(ν + c) ≤ 1, which bisection finds.
    """
    squares = imbalance**2
    low, high = 0.0, squares.sum() + 1e-200  # the first c is 0, so ν must stay above 0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if np.sum(squares / (middle + roughness)) > 1:
            low = middle
        else:
            high = middle
    return high


def _newton(
    dual: _Dual, basis: Basis, points: Floats, to_phi: Floats, gram: Floats, sums: Floats
) -> tuple[Floats, float]:
    """Minimise the dual by damped Newton steps, and return ω and J.

    Φ is the kernel at `points` times `to_phi`. `gram` is ΦᵀWΦ and `sums` is Φᵀw, over respondents.
    """

    def times_phi(b: Floats) -> Floats:
        coef = to_phi @ b
        return np.concatenate([basis.gram(points[rows]) @ coef for rows in row_blocks(len(points))])

    starts = [(b, times_phi(b)) for b in dual.starts(gram, sums)]
    b, g = min(starts, key=lambda start: dual.value(*start))
    # J is quadratic in the free rows, where ω = g > 1, and linear in those at the bound ω = 1.
    # `gram` sums over the first and `bound_sums` over the second.
    free = np.ones(len(points), bool)
    bound_sums = np.zeros(len(b))
    for _ in range(NEWTON_STEPS):
        crossed = np.flatnonzero(free != (g > 1))
        free = g > 1
        for block in row_blocks(len(crossed)):
            rows = crossed[block]
            phi = basis.gram(points[rows]) @ to_phi
            signed_shares = np.where(free[rows], dual.shares[rows], -dual.shares[rows])
            gram = gram + (phi.T * signed_shares) @ phi
            bound_sums = bound_sums - signed_shares @ phi

        psi_gradient, psi_hessian = dual.psi_derivatives(b)
        gradient = gram @ b + bound_sums - dual.target + psi_gradient
        hessian = gram + psi_hessian + JITTER * np.eye(len(b))
        step = -np.linalg.solve(hessian, gradient).astype(float)
        g_step = times_phi(step)

        value = dual.value(b, g)
        scale = max(1.0, abs(value))
        predicted_fall = -gradient @ step
        length = 1.0
        if predicted_fall > _UNCHECKED_FALL * scale:
            length = dual.step_length(b, g, step, g_step, value, predicted_fall)
        b, g = b + length * step, g + length * g_step
        if predicted_fall <= _CONVERGED_FALL * scale:
            break
    return np.maximum(g, 1.0), dual.value(b, g)


def balance(
    basis: Basis,
    points: Floats,
    weights: Floats,
    moments: tuple[Floats, Floats],
    effective_size: float,
    kappa: float | None = None,
    tau: float | None = None,
) -> Balance:
    """Weights for the respondents at `points`, with their duality gap.

    `moments` holds the basis's weighted cross-products over the respondents and over all units.
    By default τ = 1/n, and κ is a tenth of the imbalance that chance alone would leave.
    """
    # The basis starts with the constant, so row 0 of its cross-products holds plain totals.
    respondent_products, all_products = moments
    total_weight = all_products[0, 0]
    responding = respondent_products / total_weight
    everyone = all_products / total_weight
    kernel = slice(basis.linear_count, None)

    # The kernel's eigenfunctions, smoothest first, with mean square 1 over all units.
    eigenvalues, vectors = np.linalg.eigh(everyone[kernel, kernel])
    kept = np.flatnonzero(eigenvalues > _LEAST_EIGENVALUE * eigenvalues[-1])[::-1]
    eigenvalues = eigenvalues[kept]
    rotation = vectors[:, kept] / np.sqrt(eigenvalues)
    to_phi = basis.whitener @ rotation

    if kappa is None:
        nonresponse_odds = 1 / responding[0, 0] - 1
        kappa = _KAPPA_SHARE * nonresponse_odds * eigenvalues[1:].sum() / effective_size
    if tau is None:
        tau = 1 / effective_size
    target = everyone[0, kernel] @ rotation
    spacing = 1 / eigenvalues - 1 / eigenvalues[0]
    dual = _Dual(weights / total_weight, target, spacing, kappa, tau)
    gram = rotation.T @ responding[kernel, kernel] @ rotation
    sums = responding[0, kernel] @ rotation
    omega, dual_value = _newton(dual, basis, points, to_phi, gram, sums)

    # The certificate: the objective at ω, computed afresh, against the dual's lower bound.
    shares = dual.shares * omega
    kernel_means = sum(shares[rows] @ basis.gram(points[rows]) for rows in row_blocks(len(points)))
    imbalance = kernel_means @ to_phi - target
    primal = _worst_imbalance(imbalance, dual.roughness) + tau * (shares @ omega)
    gap = 1 + tau * dual_value / primal
    objective = primal - kappa / eigenvalues[0]
    return Balance(omega, float(kappa), tau, float(objective), float(gap))
