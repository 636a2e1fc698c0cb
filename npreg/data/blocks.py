"""Variables learned from the sample, and their encoding of new rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, Kind, suggestion
from npreg.data.columns import (
    FEW_LEVELS,
    Coded,
    Column,
    as_coded,
    as_numbers,
    check_labels,
    check_not_measurements,
    is_missing,
    number,
    read_column,
)
from npreg.data.expressions import Transform
from npreg.data.limits import MAX_LEVELS
from npreg.data.tables import Table


@dataclass(frozen=True)
class Variable:
    """One term of a formula.

    `positions` places ordered levels on a line: at their values if they are increasing integers,
    else at their ranks. `event` is the label coded 1 in a two-level response used as a number.
    """

    name: str
    kind: Kind
    levels: tuple[Any, ...] = ()
    positions: Floats = field(default_factory=lambda: np.empty(0), compare=False)
    columns: tuple[str, ...] = ()
    event: str | None = None


@dataclass(frozen=True)
class Encoder:
    """Turns source columns into one variable's numbers or level codes."""

    variable: Variable
    transform: Transform
    labels: tuple[Any, ...] = ()  # the levels, or the labels coded 0 and 1

    def __call__(self, columns: Mapping[str, Column]) -> Floats:
        name = self.variable.name
        result = _finite(self.transform(columns), name)
        if self.labels:
            return _codes(as_coded(result), self.labels, name)
        return as_numbers(result, name)

    def as_event(self) -> "Encoder":
        """This two-level factor as a number: 1 at its second level and 0 at its first."""
        name, labels = self.variable.name, self.labels
        if len(labels) != 2:
            raise ValueError(
                f"The response {name!r} must be numeric or have two levels, but it has "
                f"{len(labels)}: {_listed(labels)}. For one outcome write "
                f"I({name} == {labels[0]!r}). A conditional mode or density takes several."
            )
        variable = Variable(name, "continuous", columns=self.variable.columns, event=str(labels[1]))
        return replace(self, variable=variable)


class Block:
    """Variables and their sample `values`: a row per observation, with levels as 0, 1, ..."""

    def __init__(self, encoders: Sequence[Encoder], values: Floats) -> None:
        self._encoders = tuple(encoders)
        self.variables = tuple(encoder.variable for encoder in encoders)
        self.names = [variable.name for variable in self.variables]
        self.values = values

    def joined(self, other: "Block") -> "Block":
        """These variables, followed by those of another block that are not among them."""
        more = [j for j, name in enumerate(other.names) if name not in self.names]
        encoders = [*self._encoders, *(other._encoders[j] for j in more)]
        return Block(encoders, np.hstack([self.values, other.values[:, more]]))

    def encode(self, new: Any) -> tuple[Floats, pd.Index]:
        """New rows coded as the sample was, and their index. A row that lacks a term is NaN."""
        sources = dict.fromkeys(name for variable in self.variables for name in variable.columns)
        table = Table(new.to_frame() if isinstance(new, pd.Series) and new.name in sources else new)
        columns = {name: read_column(table[name], name) for name in sources}
        transforms = [encoder.transform for encoder in self._encoders]
        complete = complete_rows(transforms, columns, len(table.index))
        values = np.full((len(complete), len(self.names)), np.nan)
        if complete.any():
            columns = rows_of(columns, complete)
            for j, encoder in enumerate(self._encoders):
                values[complete, j] = encoder(columns)
        return values, table.index

    def decode(self, values: Floats) -> pd.DataFrame:
        """Coded rows as a table with a column per term, and factors as Categoricals."""
        columns = {}
        for variable, column in zip(self.variables, np.asarray(values).T, strict=True):
            if variable.levels:
                codes = np.nan_to_num(column, nan=-1).astype(np.int64)
                ordered = variable.kind == "ordered"
                column = pd.Categorical.from_codes(codes, list(variable.levels), ordered=ordered)
            columns[variable.name] = column
        return pd.DataFrame(columns, pd.RangeIndex(len(values)))


def rows_of(columns: Mapping[str, Column], rows: Bools) -> dict[str, Column]:
    return dict(columns) if rows.all() else {name: column[rows] for name, column in columns.items()}


def complete_rows(
    transforms: Sequence[Transform], columns: Mapping[str, Column], rows: int
) -> Bools:
    """The rows in which none of the terms is missing."""
    complete = np.ones(rows, dtype=bool)
    for _, absent in missing_rows(transforms, columns, complete.copy()):
        complete &= ~absent
    return complete


def missing_rows(
    transforms: Sequence[Transform], columns: Mapping[str, Column], wanted: Bools
) -> Iterator[tuple[str, Bools]]:
    """Each column or term that is missing in some of the `wanted` rows, and those rows.

    A term that handles missing values has to be run. That is left to the last, so that it
    never meets a row which is dropped in any case.
    """
    ordinary = [transform for transform in transforms if not transform.handles_missing]
    left = wanted.copy()
    for name in dict.fromkeys(name for each in ordinary for name in each.expression.columns):
        if (absent := wanted & is_missing(columns[name])).any():
            yield name, absent
            left &= ~absent
    # Dropping rows moves center(x), which as a condition can pick a branch that is missing.
    pending = [transform for transform in transforms if transform.handles_missing]
    while pending and left.any():
        before = left.copy()
        for transform in pending:
            sources = {name: columns[name] for name in transform.expression.columns}
            absent = np.zeros_like(before)
            with _blaming_sources(sources):
                absent[before] = transform.missing(rows_of(sources, before))
            if absent.any():
                yield transform.expression.name, absent
                left &= ~absent
        if np.array_equal(left, before):
            return


def learn(
    transform: Transform, columns: Mapping[str, Column], factor: bool = False
) -> tuple[Encoder, Floats]:
    """Decide a term's kind and levels from rows that have it, and return its values there."""
    expression = transform.expression
    name = expression.name
    if expression.kind is None:
        _check_sources(expression.operands, columns)
    with _blaming_sources({source: columns[source] for source in expression.columns}):
        result = transform(columns)
    transform.check_replays(columns, _finite(result, name))
    if not (isinstance(result, Coded) or expression.kind or factor):
        variable = Variable(name, "continuous", columns=expression.columns)
        return Encoder(variable, transform), as_numbers(result, name)

    coded = as_coded(result)
    ordered = coded.declared is not None and coded.declared.ordered
    kind = expression.kind or ("ordered" if ordered else "unordered")
    if not (expression.kind or factor):
        check_not_measurements(coded, name)
    used = np.flatnonzero(coded.counts())
    _check_level_count(len(used), len(coded), name, kind, meant=bool(expression.kind))
    if expression.kind is None:
        check_labels(coded, name, f"write C({name})")
    levels = _in_order(coded.labels[used].tolist(), coded, transform.declared_levels(), name, kind)
    positions = _positions(levels) if kind == "ordered" else np.empty(0)
    variable = Variable(name, kind, levels, positions, expression.columns)
    return Encoder(variable, transform, levels), _codes(coded, levels, name)


@contextmanager
def _blaming_sources(sources: Mapping[str, Column]) -> Iterator[None]:
    """If a term fails, a misread column is the likelier cause."""
    try:
        yield
    except ValueError:
        _check_sources(list(sources), sources)
        raise


def _check_sources(names: Sequence[str], columns: Mapping[str, Column]) -> None:
    for name in names:
        if isinstance(column := columns[name], Coded) and column.labels.dtype.kind not in "mM":
            check_not_measurements(column, name)
            check_labels(column, name, "put the whole term inside C()")


def _finite(result: Column, name: str) -> Column:
    good = result.codes >= 0 if isinstance(result, Coded) else np.isfinite(result)
    if not good.all():
        raise ValueError(
            f"{name!r} is infinite or undefined in {np.count_nonzero(~good)} of {len(good)} rows. "
            "Remove those rows, mark them as missing, or change the term."
        )
    return result


def _check_level_count(count: int, rows: int, name: str, kind: Kind, meant: bool) -> None:
    if kind == "unordered" and count > FEW_LEVELS and count > (rows - 1 if meant else rows / 2):
        raise ValueError(
            f"{name!r} has {count:,} levels in {rows:,} rows, so it looks like an identifier. "
            "Leave it out, or pass it as cluster=."
            + ("" if count == rows else f" If it is a factor, write C({name}).")
        )
    if count > MAX_LEVELS:
        raise ValueError(
            f"{name!r} has {count:,} levels; the limit is {MAX_LEVELS:,}. "
            "Merge levels, or use it as a number."
        )


def _in_order(
    labels: list[Any], coded: Coded, given: list[Any] | None, name: str, kind: Kind
) -> tuple[Any, ...]:
    """The levels in use: in the order given or declared, or else sorted."""
    labels = [
        label.item() if isinstance(label, np.number | np.bool_) else label for label in labels
    ]
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        labels = [int(label) for label in labels]  # one missing cell turns integers into floats
    if given is not None:
        if len(set(given)) < len(given):
            raise ValueError(f"The levels of {name} must be distinct.")
        return tuple(given[i] for i in sorted(set(_match(labels, given, name))))
    if coded.declared is not None and (kind == "unordered" or coded.declared.ordered):
        return tuple(labels)
    if all(number(label) is not None for label in labels):
        return tuple(sorted(labels, key=lambda label: (float(label), str(label))))
    if len(set(map(type, labels))) == 1 and not isinstance(labels[0], str):
        return tuple(sorted(labels))
    alphabetical = sorted(labels, key=lambda label: (str(label).strip().casefold(), str(label)))
    if kind == "unordered":
        return tuple(alphabetical)
    if coded.declared is not None and labels not in (alphabetical, sorted(labels, key=str)):
        return tuple(labels)  # someone chose this order; astype("category") merely sorts
    raise ValueError(
        f"{name} has text labels, whose order cannot be guessed. List them from lowest to "
        f"highest, as in ordered(x, levels=[{_listed(alphabetical)}])."
    )


def _positions(levels: tuple[Any, ...]) -> Floats:
    values = np.array([number(level) for level in levels], dtype=float)
    if (values == np.round(values)).all() and (np.diff(values) > 0).all():
        return values
    return np.arange(len(levels), dtype=float)


def _codes(coded: Coded, levels: Sequence[Any], name: str) -> Floats:
    used = np.flatnonzero(coded.counts())
    lookup = np.empty(len(coded.labels))
    lookup[used] = _match(coded.labels[used].tolist(), levels, name)
    return lookup[coded.codes]


def _match(labels: list[Any], levels: Sequence[Any], name: str) -> list[int]:
    """Each label's place among the levels, where 1, 1.0 and "1" are alike unless both occur."""
    places = {level: i for i, level in enumerate(levels)}
    for label in labels:
        if label not in places:
            value = number(label)
            alike = [i for i, level in enumerate(levels) if number(level) == value]
            if value is None or len(alike) != 1:
                raise ValueError(
                    f"{name!r} has no level {label!r}. Its levels are {_listed(levels)}."
                    + suggestion(label, levels)
                )
            places[label] = alike[0]
    return [places[label] for label in labels]


def _listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:10])) + (", ..." if len(labels) > 10 else "")
