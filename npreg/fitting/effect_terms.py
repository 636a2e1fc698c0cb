"""What `dydx` names: a term, or a column, which then moves through every term that uses it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from npreg.common import Floats, chosen_names, nan_where
from npreg.data import Block, Variable

_STEP = 1e-5  # of a column's scale: a central difference then errs by about 1e-10
_LEAST_SIZE = 1e-6  # of that scale; a step relative to a smaller value would be lost in rounding


@dataclass(frozen=True)
class TermEffect:
    """The slope along one term; or, given `change`, the fit at its second value less its first."""

    axis: int
    change: tuple[float, float] | None = None


@dataclass(frozen=True)
class ColumnSlope:
    """The slope along a column of the table, per unit of itself or of the term `per_unit_of`."""

    column: str
    per_unit_of: int | None = None

    def direction(self, block: Block, frame: pd.DataFrame) -> Floats:
        """How fast each term moves, as [row, term]."""
        rates = term_derivatives(block, frame, self.column)
        if self.per_unit_of is None:
            return rates
        unit = rates[:, [self.per_unit_of]]
        return np.divide(rates, unit, out=np.zeros_like(rates), where=unit != 0)


@dataclass(frozen=True)
class ColumnChange:
    """The fit with a column at `end` less that with it at `start`."""

    column: str
    start: object
    end: object


Effect = TermEffect | ColumnSlope | ColumnChange


class EffectTerms:
    """The effects that a block's terms and their source columns have, by name."""

    def __init__(self, block: Block, frame: pd.DataFrame) -> None:
        self.block, self.frame = block, frame
        self.columns = list(dict.fromkeys(c for v in block.variables for c in v.columns))

    def every(self) -> dict[str, Effect]:
        """Each term's effect. Where terms share a column, one effect stands for them all."""
        effects: dict[str, Effect] = {}
        covered: set[str] = set()
        for k, variable in enumerate(self.block.variables):
            if not self._is_entangled(k):
                effects |= self._of_term(k)
                continue
            for column in (column for column in variable.columns if column not in covered):
                own = self._own_term(column)
                effects |= self._of_column(column) if own is None else self._of_term(own)
                covered.add(column)
        return effects

    def named(self, names: str | Iterable[str]) -> dict[str, Effect]:
        terms = self.block.names
        effects: dict[str, Effect] = {}
        for name in chosen_names("dydx", names, list(dict.fromkeys([*terms, *self.columns]))):
            effects |= self._of_term(terms.index(name)) if name in terms else self._of_column(name)
        return effects

    def _users(self, column: str) -> list[int]:
        """The terms that move with a column, less factors that only step, as I(x > 0) does."""
        return [
            k
            for k, variable in enumerate(self.block.variables)
            if column in variable.columns and (not variable.levels or self._reveals(k))
        ]

    def _is_entangled(self, k: int) -> bool:
        """Whether a term cannot move while the others stay."""
        variables = self.block.variables
        return any(
            sum(column in each.columns for each in variables) > 1
            and k in (users := self._users(column))
            and len(users) > 1
            for column in variables[k].columns
        )

    def _reveals(self, k: int) -> bool:
        """Whether a term is its one column under another name or scale, as log(x) and C(x) are."""
        variable, values = self.block.variables[k], self.block.values[:, k]
        if len(variable.columns) > 1:
            return False
        source = self.frame[variable.columns[0]]
        if variable.levels or not pd.api.types.is_numeric_dtype(source):
            return len(np.unique(values)) == source.nunique(dropna=False)
        places, first = np.unique(source.to_numpy(float), return_index=True)
        moves = np.sign(np.diff(values[first]))
        return bool(np.isfinite(places).all() and abs(moves.sum()) == len(moves))

    def _own_term(self, column: str) -> int | None:
        """The term that best stands for a column: a factor of it, itself, or the first one."""
        variables = self.block.variables
        own = [k for k in self._users(column) if self._reveals(k)]
        own.sort(key=lambda k: (not variables[k].levels, variables[k].name != column))
        return own[0] if own else None

    def _of_term(self, k: int) -> dict[str, Effect]:
        variable, values = self.block.variables[k], self.block.values[:, k]
        changes = _changes(variable, values)
        if not self._is_entangled(k):
            return {name: TermEffect(k, change) for name, change in changes.items()}
        if not self._reveals(k):
            raise ValueError(
                f"{variable.name!r} cannot move while the other terms of its columns stay. Ask "
                f"for a column's effect, as with dydx={variable.columns[0]!r}."
            )
        (column,) = variable.columns

        def source_of(value: float) -> object:
            return self.frame[column].iloc[int(np.argmax(values == value))]

        return {
            name: ColumnChange(column, source_of(change[0]), source_of(change[1]))
            if change
            else ColumnSlope(column, k)
            for name, change in changes.items()
        }

    def _of_column(self, column: str) -> dict[str, Effect]:
        source, own = self.frame[column].dropna(), self._own_term(column)
        if own is not None and (factor := self.block.variables[own]).levels:
            renamed = self._of_term(own).items()
            return {column + name.removeprefix(factor.name): effect for name, effect in renamed}
        numeric = pd.api.types.is_numeric_dtype(source) and not pd.api.types.is_bool_dtype(source)
        first, *others = source.drop_duplicates().sort_values().tolist()
        if not numeric:
            return {f"{column}[T.{level}]": ColumnChange(column, first, level) for level in others}
        if len(others) == 1:
            return {column: ColumnChange(column, first, others[0])}
        if not self._users(column):
            steps = [v.name for v in self.block.variables if column in v.columns]
            raise ValueError(f"{column!r} enters only by steps, so it has no slope. Use {steps}.")
        return {column: ColumnSlope(column)}


def _changes(variable: Variable, values: Floats) -> dict[str, tuple[float, float] | None]:
    """A term's effects by name: the two values to compare, or None for a slope."""
    if variable.levels:
        levels = enumerate(variable.levels[1:], start=1)
        return {f"{variable.name}[T.{level}]": (0, code) for code, level in levels}
    low, high = float(values.min()), float(values.max())
    return {variable.name: (low, high) if ((values == low) | (values == high)).all() else None}


def term_derivatives(block: Block, frame: pd.DataFrame, column: str) -> Floats:
    """Each continuous term's derivative in a column, as [row, term]. A jump counts for nothing."""
    x = frame[column].to_numpy(float)
    scale = float(np.nanstd(x)) or float(np.nanmax(np.abs(x))) or 1.0
    # A small value takes a small step, as a logarithm needs.
    step = _STEP * np.where(x == 0, scale, np.clip(np.abs(x), _LEAST_SIZE * scale, scale))
    rows = block.encode(frame)[0]
    forward = _one_sided_derivatives(block, frame, rows, column, step, np.nanmax(x))
    backward = _one_sided_derivatives(block, frame, rows, column, -step, np.nanmin(x))
    # Where one side is undefined, the other serves for both.
    forward = np.where(np.isnan(forward), backward, forward)
    backward = np.where(np.isnan(backward), forward, backward)
    # At a jump or a kink the two disagree, and the gentler is the one that does not cross it.
    gentler = np.where(np.abs(forward) < np.abs(backward), forward, backward)
    smooth = np.abs(forward - backward) <= np.abs(gentler)
    derivatives = np.nan_to_num(np.where(smooth, (forward + backward) / 2, gentler))
    is_factor = [bool(variable.levels) for variable in block.variables]
    return np.where(is_factor, 0.0, derivatives)


def _one_sided_derivatives(
    block: Block, frame: pd.DataFrame, rows: Floats, column: str, step: Floats, end: float
) -> Floats:
    """Difference quotients over a signed `step`. They are NaN at the column's `end` on that side.

    `rows` are the frame's own, coded. Past the data a term may be undefined, as a root is below 0.
    """
    x = frame[column].to_numpy(float)
    at_end = (x == end) & (np.nanmax(x) > np.nanmin(x))
    moved = np.where(at_end, x, x + step)
    change = block.encode(frame.assign(**{column: moved}))[0] - rows
    return change / nan_where(at_end, moved - x)[:, None]
