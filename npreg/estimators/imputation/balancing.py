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

NEWTON_STEPS = 200
JITTER = 1e-10
GAP_TOLERANCE = 1e-6


class Balance(NamedTuple):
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
    """J(b) = Σ w ω(2g − ω) − 2 targetᵀb + Ψ(b), where g = Φb; the minimax is −κ/e₁ − τ min J."""

    shares: Floats  # respondents' sampling weights over the total of all units
    target: Floats  # the eigenfunctions' means over all units
    spacing: Floats  # 1/e_j − 1/e₁, for the kernel's eigenvalues e
    kappa: float
    tau: float

    @property
    def roughness(self) -> Floats:
        return self.kappa * self.spacing

    def value(self, b: Floats, g: Floats) -> float:
        rough, ridge, omega = self.roughness @ b**2, self.tau * (b @ b), np.maximum(g, 1.0)
        psi = 2 * np.sqrt(rough) if rough > ridge**2 else ridge + rough / ridge
        return float(self.shares @ (omega * (2 * g - omega)) - 2 * self.target @ b + psi)

    def starts(self, gram: Floats, sums: Floats) -> list[Floats]:
        """A ridge estimate of b, and the b that is optimal if no weight need exceed 1."""
        ridge = np.diag(np.sqrt(self.kappa) * self.spacing / 10 + JITTER)
        shortfall = self.target - sums
        worst = shortfall / (_worst_imbalance(shortfall, self.roughness) + self.roughness)
        return [np.linalg.solve(gram + ridge, self.target), worst / (self.tau * (worst @ worst))]

    def psi_derivatives(self, b: Floats) -> tuple[Floats, Floats]:
        """Half the gradient and half the Hessian of Ψ."""
        c, length = self.roughness, b @ b
        rough, ridge = c @ b**2, self.tau * length
        if rough > ridge**2:
            return c * b / rough**0.5, (np.diag(c) - np.outer(c * b, c * b) / rough) / rough**0.5
        diagonal = self.tau - rough / (ridge * length) + c / ridge
        cross = np.outer(b, 2 * (rough * b / length - c * b) / (ridge * length))
        return diagonal * b, np.diag(diagonal) + cross + cross.T


def _worst_imbalance(imbalance: Floats, roughness: Floats) -> float:
    """The top eigenvalue of z zᵀ − diag(c): the least ν ≥ 0 with Σ z²/(ν + c) ≤ 1."""
    squares = imbalance**2
    low, high = 0.0, squares.sum() + 1e-200
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if np.sum(squares / (middle + roughness)) > 1 else (low, middle)
    return high


def _newton(
    dual: _Dual, basis: Basis, points: Floats, to_phi: Floats, gram: Floats, sums: Floats
) -> tuple[Floats, float]:
    """Minimise the dual. `gram` is ΦᵀWΦ and `sums` is Φᵀw over respondents; returns ω and J."""

    def times_phi(b: Floats) -> Floats:
        coef = to_phi @ b
        return np.concatenate([basis.gram(points[rows]) @ coef for rows in row_blocks(len(points))])

    b, g = min(((b, times_phi(b)) for b in dual.starts(gram, sums)), key=lambda s: dual.value(*s))
    above, floor_sum = np.ones(len(points), bool), np.zeros(len(b))
    for _ in range(NEWTON_STEPS):
        # `gram` sums over the rows with g > 1 and `floor_sum` over the rest: move those that cross.
        crossed = np.flatnonzero(above != (g > 1))
        above = g > 1
        for block in row_blocks(len(crossed)):
            rows = crossed[block]
            phi = basis.gram(points[rows]) @ to_phi
            signed = np.where(above[rows], dual.shares[rows], -dual.shares[rows])
            gram, floor_sum = gram + (phi.T * signed) @ phi, floor_sum - signed @ phi
        slope, curvature = dual.psi_derivatives(b)
        gradient = gram @ b + floor_sum - dual.target + slope
        step = -np.linalg.solve(gram + curvature + JITTER * np.eye(len(b)), gradient).astype(float)
        value, change = dual.value(b, g), times_phi(step)
        decrement, size, length = -gradient @ step, max(1.0, abs(value)), 1.0
        while decrement > 1e-11 * size and length > 1e-12:
            if dual.value(b + length * step, g + length * change) <= value - length * decrement / 5:
                break
            length /= 2
        b, g = b + length * step, g + length * change
        if decrement <= 1e-14 * size:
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
    total, kernel = moments[1][0, 0], slice(basis.linear_count, None)
    responding, everyone = moments[0] / total, moments[1] / total
    sizes, vectors = np.linalg.eigh(everyone[kernel, kernel])
    kept = np.flatnonzero(sizes > 1e-12 * sizes[-1])[::-1]
    sizes, rotation = sizes[kept], vectors[:, kept] / np.sqrt(sizes[kept])
    kappa = kappa or 0.1 * (1 / responding[0, 0] - 1) * sizes[1:].sum() / effective_size
    tau = tau or 1 / effective_size
    target = everyone[0, kernel] @ rotation
    dual = _Dual(weights / total, target, 1 / sizes - 1 / sizes[0], kappa, tau)
    to_phi, gram = basis.whitener @ rotation, rotation.T @ responding[kernel, kernel] @ rotation
    sums = responding[0, kernel] @ rotation
    omega, dual_value = _newton(dual, basis, points, to_phi, gram, sums)

    # The certificate: the objective at ω, computed afresh, against the dual's lower bound.
    mass = dual.shares * omega
    sums = sum(mass[rows] @ basis.gram(points[rows]) for rows in row_blocks(len(points)))
    primal = _worst_imbalance(sums @ to_phi - target, dual.roughness) + tau * (mass @ omega)
    gap = 1 + tau * dual_value / primal
    return Balance(omega, float(kappa), tau, float(primal - kappa / sizes[0]), float(gap))
