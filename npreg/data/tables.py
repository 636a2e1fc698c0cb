"""One view of pandas, polars and Arrow tables and of dicts."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Ints, suggestion
from npreg.data.limits import MAX_ROWS


class Table:
    """Column names, a row index, and columns that are converted only when asked for."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, pd.Series):
            is_row = data.index.inferred_type == "string"
            data = data.to_dict() if is_row else data.to_frame()
        elif _is_records(data):
            data = pd.DataFrame(data)

        if isinstance(data, pd.DataFrame):
            if isinstance(data.columns, pd.MultiIndex):
                raise ValueError(
                    "The table's columns are a MultiIndex. Give each one name, as with "
                    "data.columns = data.columns.map('_'.join)."
                )
            keys, index = data.columns.tolist(), data.index.copy()
        elif isinstance(data, Mapping):
            keys = list(data)
            data, index = _from_mapping(data)
        else:
            data = _from_other_library(data)
            keys, index = data.columns, pd.RangeIndex(len(data))
        if len(index) > MAX_ROWS:
            raise ValueError(f"The table has {len(index):,} rows; the limit is {MAX_ROWS:,}.")
        self._data, self._keys = data, keys
        self.names = tuple(map(str, keys))
        self.index: pd.Index = index

    def __getitem__(self, name: str) -> Any:
        """A column as a NumPy array or a pandas Series."""
        name = column_name(name, self.names)
        count = self.names.count(name)
        if count == 0:
            raise no_column(name, self.names, self.index.names)
        if count > 1:
            raise ValueError(f"The table has {count} columns named {name!r}. Rename or drop one.")
        column = self._data[self._keys[self.names.index(name)]]
        if isinstance(column, np.ndarray | pd.Series):
            return column
        return _from_narwhals(column)

    def aligned(self, value: Any, option: str) -> Any:
        """The column that an option gives as a name, an array or a Series."""
        if isinstance(value, str):
            try:
                return self[value]
            except ValueError as error:
                raise ValueError(f"{option}={value!r}: {error}") from None
        return match_rows(value, self.index, option)


def as_frame(table: Any) -> pd.DataFrame:
    """Any kind of table as a DataFrame. A dict of scalars, or a Series of them, is one row.

    Examples
    --------
    >>> as_frame({"x": [1.5, 2.5], "g": "a"})
         x  g
    0  1.5  a
    1  2.5  a
    """
    if isinstance(table, pd.DataFrame):
        return table
    view = Table(table)
    return pd.DataFrame({name: view[name] for name in view.names}, view.index).infer_objects()


def aligned(value: Any, data: Any, option: str) -> pd.Series:
    """A column name, array or Series as a Series with one value for each row of `data`."""
    table = Table(data)
    return pd.Series(table.aligned(value, option), table.index, copy=True).infer_objects()


def match_rows(value: Any, index: pd.Index, option: str, kept: Ints | None = None) -> Any:
    """A caller's column with one value for each row of a table, or for each of its `kept` rows.

    A Series is matched by its labels and comes back as a Series. Anything else is matched by
    position and comes back as a NumPy or pandas array. Either may share the caller's memory.

    Without `kept`, the column must hold exactly the rows of the table's `index`. With it, it may
    hold the kept rows alone, and a Series may be any in which their labels can be looked up.
    """
    if isinstance(value, pd.Series):
        if value.index.equals(index):
            return value if kept is None else value.take(kept)
        labels = index if kept is None else index[kept]
        may_look_up = kept is not None and _is_lookup_table(value.index, index)
        if (may_look_up or _could_reorder(value.index, labels)) and labels.isin(value.index).all():
            return value.reindex(labels)
        if value.index.equals(labels):  # the kept rows alone, with labels that repeat
            return value.copy()
        raise ValueError(
            f"{option} is a Series whose index does not match the table's. Give it the same row "
            "labels, or pass its .to_numpy() to match by position."
        )

    column = _array(value)
    if column.shape == (len(index),):
        return column if kept is None else column[kept]
    if kept is not None and column.shape == (len(kept),):
        return column
    wanted = f"hold one value for each of the table's {len(index)} rows"
    if kept is None:
        wanted = f"be a column name or {wanted}"
    elif len(kept) < len(index):
        wanted += f" or of the {len(kept)} rows used"
    raise ValueError(f"{option} must {wanted}, but its shape is {column.shape}.")


def _could_reorder(given: pd.Index, labels: pd.Index) -> bool:
    """Whether a Series with the `given` index could be these distinct rows in another order."""
    return len(given) == len(labels) and given.nlevels == labels.nlevels and labels.is_unique


def _is_lookup_table(given: pd.Index, index: pd.Index) -> bool:
    """Whether a table's labels can be looked up in a Series with the `given` index."""
    if not given.is_unique or given.nlevels != index.nlevels:
        return False
    # Where the table's labels repeat, one that it lacks is the sign of a reset index.
    return index.is_unique or bool(given.isin(index).all())


def column_name(word: str, names: tuple[str, ...]) -> str:
    """The table's spelling of a name: é may be one character, or e and a combining accent."""
    if word in names or word.isascii():
        return word
    composed = unicodedata.normalize("NFC", word)
    return next((name for name in names if unicodedata.normalize("NFC", name) == composed), word)


def no_column(name: str, names: tuple[str, ...], index_names: Any = ()) -> ValueError:
    """The error for an absent column, with its likeliest cause."""
    if name in index_names:
        hint = " It is part of the index: use data.reset_index()."
    elif len(names) == 1 and any(separator in names[0] for separator in ",;\t|"):
        hint = f" Its only column is {names[0]!r}: was the file read with the wrong sep=?"
    else:
        listed = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        hint = suggestion(name, names) or f" Its columns are {listed or 'none'}."
    return ValueError(f"The table has no column {name!r}.{hint}")


def _is_records(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    return isinstance(data, list) and bool(data) and isinstance(data[0], Mapping)


def _array(value: Any) -> Any:
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray) or np.ma.isMA(value):
        return pd.Series(value).array if np.ndim(value) == 1 else np.asarray(value)
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        import narwhals as nw

        series = nw.from_native(value, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):  # through NumPy, an Enum would lose its order
            column = _from_narwhals(series)
            return column if isinstance(column, np.ndarray) else column.array
    # Left to itself, NumPy would turn the NaN in ["a", nan] into the text "nan".
    return np.asarray(value, dtype=None if hasattr(value, "__array__") else object)


def _from_mapping(data: Mapping[Any, Any]) -> tuple[dict[Any, Any], pd.Index]:
    """Columns of one length: scalars are repeated and Series matched by index."""
    columns = {key: v if isinstance(v, pd.Series) else _array(v) for key, v in data.items()}
    indexes = [column.index for column in columns.values() if isinstance(column, pd.Series)]
    lengths = [len(column) for column in columns.values() if column.ndim]
    if indexes:
        index = indexes[0].copy()
    elif lengths:
        index = pd.RangeIndex(lengths[0])
    else:  # scalars make one row, and an empty dict none
        index = pd.RangeIndex(1 if columns else 0)
    for key, column in columns.items():
        if isinstance(column, pd.Series):
            columns[key] = match_rows(column, index, f"Column {key!r}")
        elif column.ndim == 0:
            columns[key] = column.repeat(len(index))
        elif column.shape != (len(index),):
            raise ValueError(
                f"Column {key!r} has shape {column.shape}, but every column must hold "
                f"{len(index)} values in one dimension."
            )
        elif not isinstance(column, np.ndarray):
            columns[key] = pd.Series(column, index)
    return columns, index


def _from_other_library(data: Any) -> Any:
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            "Data must be a pandas, polars or Arrow table, or a dict of columns such as "
            f"{{'x': values}}, not {type(data).__name__}."
        )
    return frame


def _from_narwhals(column: Any) -> Any:
    import narwhals as nw

    if column.implementation.is_pyarrow():
        return column.to_native().to_pandas()
    if column.dtype == nw.Enum:
        dtype = pd.CategoricalDtype(list(column.dtype.categories), ordered=True)
        return pd.Series(column.to_numpy(), dtype=dtype)
    return column.to_numpy()  # needs no pyarrow, unlike to_pandas
