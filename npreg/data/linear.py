"""The model matrix of a linear part: dummies and interactions, and a check of its rank."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats
from npreg.data.blocks import Block
from npreg.data.formulas import Part
from npreg.data.limits import MAX_LEVELS, MAX_LINEAR_CELLS
from npreg.engine import parallel

_Piece = tuple[str, int, int | None]  # a name, a variable, and the level that it indicates

# The relative error of a column that took a few operations to compute, by how it was stored.
_DOUBLE_ROUNDING = 16 * float(np.finfo(np.float64).eps)
_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)
_QR_ROUNDING = 1e-13  # what decomposing millions of rows adds to a column of unit length
_RANK_TOLERANCE = 1e-7  # as in R's lm: what is left of a dependence saved to about eight digits
# Each further power of a calendar year takes the least singular value down by 1e-3 or 1e-4.
# A rounded dependence takes it down in one far greater step.
_SUDDEN_DROP = 1e-6
_ROWS_COMPARED = 64  # far too many to be proportional to 15 digits by chance
_CLEARLY_INDEPENDENT = 1e-9  # an eigenvalue of the correlations, well above their rounding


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
            if sums_to_one:  # a full set of dummies would be collinear with the constant
                columns = columns[1:]
            self.columns += columns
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


@parallel.working()  # threaded BLAS can hang in a forked process
def collinear_columns(values: Floats, names: Sequence[str]) -> list[str]:
    """The columns in an exact linear dependence, a constant included, whatever their units.

    A dependence is exact if it holds to within the rounding of the stored values. Raw powers of
    a calendar year come close, but stay well outside that.

    Examples
    --------
    >>> x = np.arange(5.0)
    >>> collinear_columns(np.column_stack([x, x**2, 3 - 2 * x]), ["x", "square", "line"])
    ['x', 'line']
    """
    columns = np.array(np.transpose(values), dtype=float, order="C")
    rounding = np.where(_rounded_to_single(columns), _SINGLE_ROUNDING, _DOUBLE_ROUNDING)
    for j, column in enumerate(columns):
        if is_constant(column):
            column[:] = 0
            continue
        mean = column.mean()
        column -= mean
        largest = np.abs(column).max()
        column /= largest  # so that the squares cannot overflow
        length = np.linalg.norm(column)
        column /= length
        # Centring removes the mean, but not the rounding that came with it.
        rounding[j] *= np.hypot(1, mean / largest * np.sqrt(len(column)) / length)
    # Cross-products settle the usual case cheaply, but square the condition number.
    least = np.linalg.eigvalsh(columns @ columns.T).min(initial=np.inf)
    if least > max(_CLEARLY_INDEPENDENT, rounding.max(initial=0) ** 2):
        return []
    triangle = np.asarray(np.linalg.qr(columns.T, mode="r"))
    rounding = np.maximum(rounding, _unrecorded_rounding(triangle))
    return list(itertools.compress(names, _in_dependence(triangle / rounding)))


def _rounded_to_single(columns: Floats) -> list[bool]:
    """Which columns look rounded to single precision, rather than exact in it."""
    return [_fills_single(column) and not _among_powers(column, columns) for column in columns]


def _among_powers(column: Floats, columns: Floats) -> bool:
    """Whether another column is its square or its root, to double precision.

    The powers were then computed from these very values, and no rounding lies between them.
    """
    rows = np.flatnonzero(column)
    rows = rows[np.linspace(0, len(rows) - 1, _ROWS_COMPARED, dtype=int)]
    with np.errstate(all="ignore"):  # a column that starts at 0 gives NaN, which is no match
        scaled = column[rows] / column[rows[0]]
        others = columns[:, rows] / columns[:, rows[:1]]
        ratios = np.vstack([others / scaled**2, others**2 / scaled])
    is_match = (np.abs(ratios - 1) < _DOUBLE_ROUNDING).all(axis=1)
    return bool(is_match.any()) and not is_constant(scaled)


def _fills_single(column: Floats) -> bool:
    """Whether the values fit in single precision, and need the last few of its bits."""
    with np.errstate(over="ignore"):
        single = column.astype(np.float32)
    if not (np.array_equal(single, column) and (single.view(np.uint32) & 0b1111).any()):
        return False
    is_whole = np.array_equal(column, np.round(column))
    return not (is_whole and np.abs(column).max() <= 2**24)  # it holds every integer up to here


def _unrecorded_rounding(triangle: Floats) -> float:
    """Rounding that the values' bits do not show, as after a trip through a text file."""
    singular = np.linalg.svd(triangle, compute_uv=False)
    for larger, smaller in itertools.pairwise(singular):
        tolerance = min(_RANK_TOLERANCE, _SUDDEN_DROP * larger)
        if smaller < tolerance:
            return max(tolerance, _QR_ROUNDING)
    return _QR_ROUNDING


def _in_dependence(columns: Floats) -> Bools:
    """Which columns some dependence needs, given each in units of its own rounding."""
    _, singular, directions = np.linalg.svd(columns)
    rank = np.count_nonzero(singular > 1)
    share = np.linalg.norm(directions[rank:], axis=0)
    # Rounding alone gives each column this much of a share: a lot, if it is nearly dependent.
    by_chance = np.linalg.norm(directions[:rank] / singular[:rank, None], axis=0)
    needed = share > by_chance

    def distance_from_dependence(chosen: Bools) -> float:
        """At most 1 if these columns alone hold all the dependences."""
        spare = np.count_nonzero(chosen) - (len(chosen) - rank)
        if spare < 0:
            return np.inf
        values = np.linalg.svd(columns[:, chosen], compute_uv=False)
        return float(values[spare]) if spare < len(values) else 0.0

    # Where other columns could stand in for one, as year² and year³ can for year, none of them
    # is needed. Those that come closest to completing the dependence are then named.
    while rank < len(needed) and not needed.all() and distance_from_dependence(needed) > 1:
        trials = (needed | (np.arange(len(needed)) == j) for j in np.flatnonzero(~needed))
        needed = min(trials, key=distance_from_dependence)
    return needed
