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
            keys, (data, index) = list(data), _from_mapping(data)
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
        if isinstance(value, pd.Series):
            return _reindexed(value, self.index, option)
        column = _array(value)
        if column.shape != (len(self.index),):
            raise ValueError(
                f"{option} must be a column name or hold one value for each of the table's "
                f"{len(self.index)} rows, but its shape is {column.shape}."
            )
        return column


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


def on_kept_rows(value: Any, index: pd.Index, kept: Ints, option: str) -> pd.Series:
    """A Series or array, given for a table with this `index` or its `kept` rows, on those rows."""
    labels = index[kept]
    if isinstance(value, pd.Series):
        if value.index.equals(index):
            return value.take(kept)
        # A Series with each label once can be looked up, as assigning it to the table would.
        # Where labels repeat, one that the table lacks is the sign of a reset index.
        can_look_up = value.index.is_unique and value.index.nlevels == index.nlevels
        is_reset = can_look_up and not index.is_unique and not value.index.isin(index).all()
        if can_look_up and not is_reset and labels.isin(value.index).all():
            return value.reindex(labels)
        return _reindexed(value, labels, option).copy()
    column = _array(value)
    if column.shape not in ((len(index),), (len(kept),)):
        or_kept = f" or of the {len(kept)} rows used" if len(kept) < len(index) else ""
        raise ValueError(
            f"{option} must hold one value for each of the table's {len(index)} rows{or_kept}, "
            f"but its shape is {column.shape}."
        )
    rows = column[kept] if len(column) == len(index) else column
    series = pd.Series(rows, labels, name=getattr(value, "name", None) or None, copy=True)
    return series.infer_objects()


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
    length = next((len(column) for column in columns.values() if column.ndim), min(len(data), 1))
    index = indexes[0].copy() if indexes else pd.RangeIndex(length)
    for key, column in columns.items():
        if isinstance(column, pd.Series):
            columns[key] = _reindexed(column, index, f"Column {key!r}")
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


def _reindexed(series: pd.Series, index: pd.Index, what: str) -> pd.Series:
    if series.index.equals(index):
        return series
    comparable = len(series) == len(index) and series.index.nlevels == index.nlevels
    if comparable and index.is_unique and index.isin(series.index).all():
        return series.reindex(index)
    raise ValueError(
        f"{what} is a Series whose index does not match the table's. Give it the same row "
        "labels, or pass its .to_numpy() to match by position."
    )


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
