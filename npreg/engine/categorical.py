"""Categorical kernels as tables of weights by level, with their derivative in λ."""

import numpy as np
from numpy.typing import NDArray

from npreg.common import Floats
from npreg.engine.axes import LevelWeights

# These spread their mass over all integers, so at λ = 1 exactly nothing would be left.
_OVER_INTEGERS = ("nliracine", "wangvanryzin")
_COMPLEX_STEP = 1e-30


def largest_lambda(name: str, levels: int) -> float:
    """The λ at which a variable is smoothed out."""
    return (levels - 1) / levels if name == "aitchisonaitken" else 1.0


def level_table(name: str, lam: float, positions: Floats, operator: str = "normal") -> LevelWeights:
    """The weight of each source level (columns) at each target level (rows).

    Unordered: `aitchisonaitken`, `uliracine`. Ordered: `liracine` (λ^d), `nliracine` (the
    same, normalised over all integers), `racineliyan` (normalised over the levels) and
    `wangvanryzin`. One complex step gives the weights and their exact derivative together.
    """
    gap = positions[:, None] - positions
    if name in _OVER_INTEGERS:
        table = _over_integers(name, complex(min(lam, 1 - 1e-9), _COMPLEX_STEP), gap, operator)
    else:
        table = _over_levels(name, complex(lam, _COMPLEX_STEP), gap)
        if operator == "convolution":
            table = table.T @ table
        elif operator == "integral":
            table = table.cumsum(axis=0)
    weights = np.where(table.real > _COMPLEX_STEP**1.5, table.real, 0.0)
    return LevelWeights(weights, table.imag / _COMPLEX_STEP)


def _over_levels(name: str, lam: complex, gap: Floats) -> NDArray[np.complex128]:
    others = max(len(gap) - 1, 1)
    if name == "aitchisonaitken":
        return np.where(gap == 0, 1 - lam, lam / others)
    if name == "uliracine":
        return np.where(gap == 0, 1, lam) / (1 + others * lam)
    table = _power(lam, np.abs(gap))
    return table / table.sum(axis=0) if name == "racineliyan" else table


def _over_integers(name: str, lam: complex, gap: Floats, operator: str) -> NDArray[np.complex128]:
    distance = np.abs(gap)
    decay = _power(lam, distance)
    if name == "nliracine":
        height = (1 - lam) / (1 + lam)
        if operator == "convolution":
            return height**2 * decay * (distance + (1 + lam**2) / (1 - lam**2))
        if operator == "integral":
            return np.where(gap < 0, decay / (1 + lam), 1 - lam * decay / (1 + lam))
        return height * decay
    if operator == "convolution":
        apart = decay * (distance + 1 + 2 / (1 - lam**2)) / 4
        return (1 - lam) ** 2 * np.where(gap == 0, (1 + 1 / (1 - lam**2)) / 2, apart)
    if operator == "integral":
        return np.where(gap < 0, decay / 2, 1 - lam * decay / 2)
    return (1 - lam) * np.where(gap == 0, 1, decay / 2)


def _power(lam: complex, distance: Floats) -> NDArray[np.complex128]:
    """λ^d to first order in the complex step: several times quicker than a complex power."""
    below = lam.real ** np.maximum(distance - 1, 0)
    return np.where(distance == 0, 1, below * (lam.real + 1j * lam.imag * distance))
