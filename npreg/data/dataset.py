"""From a formula and a table to the sample that an estimator uses."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, Ints, check_choice
from npreg.data.blocks import Block, complete_rows, learn, missing_rows, rows_of
from npreg.data.columns import (
    Coded,
    Column,
    as_array,
    as_coded,
    as_numbers,
    check_labels,
    is_missing,
    read_column,
)
from npreg.data.expressions import Expression, Transform
from npreg.data.formulas import Part, parse_formula
from npreg.data.linear import LinearBlock, is_constant
from npreg.data.tables import Table, column_name, match_rows

Response = Literal["none", "numeric", "incomplete", "any", "several", "factor"]
Linear = Literal["none", "first", "only"]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The rows that a model uses, as arrays that share nothing with the caller's table."""

    formula: str
    response: Block
    parts: tuple[Block, ...]
    linear: LinearBlock | None
    clusters: Ints | None
    index: pd.Index
    n_missing: int
    n_zero_weight: int
    _weights: Floats | None = None
    _kept: Ints | None = None
    _table_index: pd.Index | None = None  # None if every row was kept
    _sources: dict[str, Column] = field(default_factory=dict)

    @property
    def nobs(self) -> int:
        return len(self.index)

    @property
    def weighted(self) -> bool:
        return self._weights is not None

    @cached_property
    def weights(self) -> Floats:
        """Sampling weights with mean 1."""
        return np.ones(self.nobs) if self._weights is None else self._weights

    @cached_property
    def kept(self) -> Ints:
        """The rows' positions in the caller's table."""
        return np.arange(self.nobs) if self._kept is None else self._kept

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The source columns on the rows kept, with NaN where a term does without them."""
        columns = {name: as_array(column) for name, column in self._sources.items()}
        for name, column in columns.items():
            if isinstance(column, pd.Categorical):
                columns[name] = column.remove_unused_categories()
        return pd.DataFrame(columns, self.index, copy=True)

    def aligned(self, value: Any, option: str) -> pd.Series:
        """A Series or array given for the caller's table, or for the rows kept, on the rows kept.

        It keeps its dtype, name and missing values. Text names a column of `frame`.

        Examples
        --------
        >>> waves = pd.DataFrame({"x": [None, 2, 3, 4], "g": list("abcd")}, [0, 1, 0, 1])
        >>> build_dataset("~ x", waves, response="none").aligned(waves["g"], "over").tolist()
        ['b', 'c', 'd']
        """
        if isinstance(value, str):
            names = tuple(self._sources)
            name = column_name(value, names)
            if name not in names:
                raise ValueError(
                    f"{option}={value!r} is not among the model's columns, {list(names)}. For "
                    f"another, pass it as a Series: {option}=data[{value!r}]."
                )
            return self.frame[name].copy()
        index = self.index if self._table_index is None else self._table_index
        column = match_rows(value, index, option, self.kept)
        if isinstance(column, pd.Series):
            return column
        label = getattr(value, "name", None) or None  # polars names a nameless Series ""
        return pd.Series(column, index[self.kept], name=label, copy=True).infer_objects()


def build_dataset(
    formula: str,
    data: Any,
    *,
    response: Response,
    linear: Linear = "none",
    weights: Any = None,
    cluster: Any = None,
    missing: str = "drop",
    extra: Sequence[str] = (),
    allow_constant: bool = False,
) -> Dataset:
    """Read the variables of a formula from a table.

    Parameters
    ----------
    response
        What stands left of the `~`: nothing ("none"); one number, with a two-level factor coded
        0/1 ("numeric"); the same with missing values kept and no row dropped ("incomplete");
        one variable ("any"); one or more ("several"); or one read as a factor ("factor").
    linear
        "first" for `y ~ linear | kernel`, and "only" if the whole right side is linear.
    weights, cluster
        A column name, an array or a Series. A row of zero weight is deleted.
    extra
        More columns for `frame`. Their missing values drop no rows.

    Examples
    --------
    >>> table = {"y": [1, 2, None, 4], "x": [1, 10, 5, 100], "g": ["b", "a", "c", "b"]}
    >>> sample = build_dataset("y ~ log10(x) + g", table, response="numeric")
    >>> sample.parts[0].values.tolist(), sample.n_missing
    ([[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], 1)
    """
    check_choice("missing", missing, ("drop", "raise"))
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x', not {type(formula).__name__}.")
    table = Table(data.to_frame() if isinstance(data, pd.Series) else data)
    options = {"weights": weights, "cluster": cluster}
    names = (v if isinstance(v, str) else getattr(v, "name", None) for v in options.values())
    reserved = tuple(name for name in names if isinstance(name, str))
    parts = parse_formula(formula, table.names, reserved, linear != "none")
    _check_shape(formula, parts, response, linear)
    transforms = [[Transform(variable, table) for variable in part.variables] for part in parts]

    used = [[name for variable in part.variables for name in variable.columns] for part in parts]
    wanted = dict.fromkeys([*(name for part in used for name in part), *extra])
    columns = {name: read_column(table[name], name) for name in wanted}
    design = {
        option: read_column(table.aligned(value, option), option)
        for option, value in options.items()
        if value is not None
    }
    needed = transforms[1:] if response == "incomplete" else transforms
    required = [transform for part in needed for transform in part]
    kept, n_zero_weight = _usable_rows(required, columns, design, table.index, missing, response)
    index = table.index
    if kept is not None:
        index = index[kept]
        columns = {name: column[kept] for name, column in columns.items()}
        design = {option: column[kept] for option, column in design.items()}
    if len(index) == 1 and not allow_constant:
        raise ValueError("The table has only 1 usable row; at least 2 are needed.")

    left = _response(transforms[0], columns, len(index), response)
    right = [_block(part, columns, len(index)) for part in transforms[1:]]
    if not allow_constant:
        _check_varying(right)
    return Dataset(
        formula=formula,
        response=left,
        parts=tuple(right if linear == "none" else right[1:]),
        linear=None if linear == "none" else LinearBlock(right[0], parts[1]),
        clusters=_cluster_codes(design["cluster"]) if "cluster" in design else None,
        index=index,
        n_missing=len(table.index) - len(index) - n_zero_weight,
        n_zero_weight=n_zero_weight,
        _weights=_mean_one(design["weights"]) if "weights" in design else None,
        _kept=kept,
        _table_index=None if kept is None else table.index,
        _sources=_owned(columns, [left, *right], parts),
    )


def grouping(columns: pd.DataFrame) -> Block:
    """Columns without missing values as factors whose levels name groups, whatever their dtype."""
    table = Table(columns)
    read = {name: read_column(table[name], name) for name in table.names}
    transforms = [
        Transform(
            Expression(name, (name,), kind=None if isinstance(column, Coded) else "unordered"),
            table,
        )
        for name, column in read.items()
    ]
    return _block(transforms, read, len(columns), factor=True)


def _check_shape(formula: str, parts: Sequence[Part], response: Response, linear: Linear) -> None:
    right = "x | z" if linear == "first" else "x + z"
    count = len(parts[0].variables)
    if response == "none" and count:
        raise ValueError(f"This formula takes no response: write '~ {right}', not {formula!r}.")
    if response != "none" and (count == 0 or (count > 1 and response != "several")):
        raise ValueError(f"{formula!r} needs one response, as in 'y ~ {right}'.")
    if linear == "first" and len(parts) != 3:
        raise ValueError(f"{formula!r} needs one |, with the linear terms first: 'y ~ x | z'.")
    if linear != "first" and len(parts) != 2:
        raise ValueError(f"This model takes no | in {formula!r}. Join its variables with +.")


def _usable_rows(
    required: Sequence[Transform],
    columns: Mapping[str, Column],
    design: Mapping[str, Column],
    index: pd.Index,
    missing: str,
    response: Response,
) -> tuple[Ints | None, int]:
    """The positions to keep (None for all), and how many rows go for their zero weight."""
    if len(index) == 0:
        raise ValueError("The table has no rows.")
    deleted = np.zeros(len(index), dtype=bool)
    if "weights" in design and response != "incomplete":
        deleted = _checked_weights(design["weights"]) == 0
    undesigned = {option: is_missing(column) & ~deleted for option, column in design.items()}
    dropped: Bools = np.any([deleted, *undesigned.values()], axis=0)
    counts: Counter[str] = Counter()
    for name, absent in chain(missing_rows(required, columns, ~dropped), undesigned.items()):
        if not absent.any():
            continue
        counts[name] += int(np.count_nonzero(absent))
        if missing == "raise" or response == "incomplete":
            why = "only the response may be" if response == "incomplete" else "missing='raise'"
            raise ValueError(
                f"{name!r} is missing in {counts[name]} of {len(index)} rows, first at row "
                f"{index[absent].tolist()[0]!r}, and {why}. Fill in or remove those rows."
            )
        dropped = dropped | absent
    if dropped.all():
        causes = ", ".join(f"{name!r} is missing in {count}" for name, count in counts.items())
        raise ValueError(f"None of the {len(index)} rows is usable: {causes}.")
    kept = np.flatnonzero(~dropped) if dropped.any() else None
    return kept, int(np.count_nonzero(deleted))


def _checked_weights(column: Column) -> Floats:
    present = ~is_missing(column)
    weights = np.full(len(column), np.nan)
    weights[present] = as_numbers(column[present], "weights")
    bad = (weights < 0) | np.isinf(weights)
    if bad.any():
        raise ValueError(f"weights must be finite and not negative, but hold {weights[bad][0]}.")
    if not (weights > 0).any():
        raise ValueError("weights are all zero or missing.")
    return weights


def _mean_one(column: Column) -> Floats:
    weights = _checked_weights(column)
    weights /= weights.max()  # so that their sum cannot overflow
    return weights / weights.mean()


def _cluster_codes(column: Column) -> Ints:
    if isinstance(column, Coded):
        check_labels(column, "cluster", "pass integer codes from pandas.factorize")
    codes, groups = pd.factorize(as_coded(column).codes)
    if len(groups) < 2:
        raise ValueError("cluster must have at least 2 groups, but all rows are in one.")
    return codes.astype(np.int64, copy=False)


def _block(
    transforms: list[Transform], columns: Mapping[str, Column], rows: int, factor: bool = False
) -> Block:
    encoders, values = [], np.empty((rows, len(transforms)))
    for j, transform in enumerate(transforms):
        encoder, values[:, j] = learn(transform, columns, factor)
        encoders.append(encoder)
    return Block(encoders, values)


def _response(
    transforms: list[Transform], columns: Mapping[str, Column], rows: int, response: Response
) -> Block:
    if response not in ("numeric", "incomplete"):
        return _block(transforms, columns, rows, factor=response == "factor")
    expression = transforms[0].expression
    sources = {name: columns[name] for name in expression.columns}
    observed = np.ones(rows, dtype=bool)
    if response == "incomplete":
        observed = complete_rows(transforms, sources, rows)
        if not observed.any():
            raise ValueError(f"The response {expression.name!r} is missing in every row.")
    values = np.full((rows, 1), np.nan)
    encoder, values[observed, 0] = learn(transforms[0], rows_of(sources, observed))
    return Block([encoder.as_event() if encoder.labels else encoder], values)


def _check_varying(blocks: Sequence[Block]) -> None:
    for block in blocks:
        for variable, column in zip(block.variables, block.values.T, strict=True):
            if is_constant(column):
                value = variable.levels[0] if variable.levels else float(column[0])
                raise ValueError(
                    f"{variable.name!r} is constant: it is {value!r} in all {len(column)} rows "
                    "used. Remove it from the formula."
                )


def _owned(
    columns: Mapping[str, Column], blocks: Sequence[Block], parts: Sequence[Part]
) -> dict[str, Column]:
    """Copies of the source columns; one that a block holds unchanged is not copied again."""
    held = {
        expression.columns[0]: values
        for block, part in zip(blocks, parts, strict=True)
        for expression, variable, values in zip(
            part.variables, block.variables, block.values.T, strict=True
        )
        if expression.is_column and variable.kind == "continuous"
    }
    owned = dict(columns)
    for name, column in columns.items():
        if not isinstance(column, Coded):
            owned[name] = held[name] if name in held and column.dtype == float else column.copy()
    return owned
