"""The model matrix of a linear part: dummies and interactions, and a check of its rank."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.data.blocks import Block
from npreg.data.formulas import Part
from npreg.data.limits import MAX_LEVELS, MAX_LINEAR_CELLS

_Piece = tuple[str, int, int | None]  # a name, a variable, and the level that it indicates
_RANK_TOLERANCE = 1e-7  # as in R's lm; it also catches a dependence stored in single precision


class LinearBlock:
    """The columns of an ordinary formula, without the constant.

    `base` holds the underlying variables; `intercept` is False if the formula says `- 1`.
    Each of `columns` is a product of those variables and of indicators of their levels.
    """

    def __init__(self, base: Block, part: Part) -> None:
        self.base = base
        self.intercept = part.intercept
        codings = [[_coding(base, j, term, part) for j in term] for term in part.terms]
        width = sum(math.prod(map(len, coding)) for coding in codings)
        if width > MAX_LEVELS or width * len(base.values) > MAX_LINEAR_CELLS:
            raise ValueError(
                f"The linear part ({', '.join(base.names)}) has {width:,} columns; the limits are "
                f"{MAX_LEVELS:,} columns and {MAX_LINEAR_CELLS:,} cells. Use fewer levels."
            )
        self.columns: list[tuple[_Piece, ...]] = []
        for coding in codings:
            columns = [pieces[::-1] for pieces in itertools.product(*coding[::-1])]
            sums_to_one = all(pieces and pieces[0][2] == 0 for pieces in coding)
            self.columns += columns[sums_to_one:]
        self.names = [":".join(piece[0] for piece in column) for column in self.columns]
        self.values = self.expand(base.values)
        if aliased := collinear_columns(self.values, self.names):
            raise ValueError(
                f"The linear columns {', '.join(map(repr, aliased))} are constant or collinear, "
                "so their coefficients are not identified. Remove one of their terms."
            )

    def expand(self, base_values: Floats) -> Floats:
        """The model matrix at coded values of the underlying variables."""
        variables = np.ascontiguousarray(base_values.T)
        columns = np.ones((len(self.columns), len(base_values)))
        for column, pieces in zip(columns, self.columns, strict=True):
            for _, j, level in pieces:
                column *= variables[j] if level is None else variables[j] == level
        columns[:, np.isnan(variables).any(axis=0)] = np.nan
        return np.ascontiguousarray(columns.T)

    def encode(self, new: Any) -> tuple[Floats, pd.Index]:
        """The model matrix of new rows, and their index. An incomplete row is all NaN."""
        values, index = self.base.encode(new)
        return self.expand(values), index


def _coding(base: Block, j: int, term: tuple[int, ...], part: Part) -> list[_Piece]:
    """As in R, a factor loses its first level where the rest of the term is in the model."""
    name, levels = base.names[j], base.variables[j].levels
    if not levels:
        return [(name, j, None)]
    rest = set(term) - {j}
    if not rest or rest in map(set, part.terms):
        return [(f"{name}[T.{level}]", j, code) for code, level in enumerate(levels) if code]
    return [(f"{name}[{level}]", j, code) for code, level in enumerate(levels)]


def is_constant(column: Floats) -> bool:
    """Whether the values differ by no more than rounding."""
    rounding = 4 * np.finfo(float).eps * abs(column[0])
    return bool(np.ptp(column[:64]) <= rounding and np.ptp(column) <= rounding)


def collinear_columns(values: Floats, names: Sequence[str]) -> list[str]:
    """The columns in an exact linear dependence, a constant included, whatever their units.

    Examples
    --------
    >>> x = np.arange(5.0)
    >>> collinear_columns(np.column_stack([x, x**2, 3 - 2 * x]), ["x", "square", "line"])
    ['x', 'line']
    """
    columns = np.array(np.transpose(values), dtype=float, order="C")
    for column in columns:
        if is_constant(column):
            column[:] = 0
        else:
            column -= column.mean()
            column /= np.abs(column).max()  # so that the squares cannot overflow
            column /= np.linalg.norm(column)
    # Cross-products settle the usual case cheaply, but square the condition number.
    if (np.linalg.eigvalsh(columns @ columns.T) > 1e-9).all():
        return []
    _, singular, directions = np.linalg.svd(np.linalg.qr(columns.T, mode="r"))
    null_space = directions[np.count_nonzero(singular > _RANK_TOLERANCE) :]
    involved = np.linalg.norm(null_space, axis=0) > 10 * _RANK_TOLERANCE
    return list(itertools.compress(names, involved))
