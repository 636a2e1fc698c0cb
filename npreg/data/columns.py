"""Every dtype reduced to numbers or coded labels, and the checks that labels are real ones."""

import datetime
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from npreg.common import Bools, Floats

_MISSING_MARK = re.compile(
    r"[-–—.?*]*|\.[a-z]|#?n[./]?a\.?|nan|nat|null|<na>|\\n|#(value!|div/0!|ref!|num!|null!|name\?)"
)
_NUMBER = re.compile(r"""[-+−(<>$€£¥'" ]*[.,]?\d[\d.,'’ ]*(e[-+]?\d+)?[-%)$€£'" ]*""")
_DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[a-z]{3})\1\d{2,4}([ t]\d.*)?")
_TIMES = (datetime.date, datetime.time, datetime.timedelta, pd.Period)
_LABELS_EXAMINED = 2_000  # enough to tell what most cells are
FEW_LEVELS = 20  # a factor with no more than this is not suspected of being something else
_TOP_OF_SCALE = 10  # rating scales end here or sooner

# pandas.read_sas decodes a transport file's zero as 16^-65, the least number of IBM's format.
_SAS_ZERO = 16.0**-65
_SAS_ZERO_ROUNDING = 1e-3  # once saved as text, it may be as short as 5.4e-79
_TINY = 1e-70  # a column with other values below this is in tiny units, and is left alone


@dataclass(frozen=True)
class Coded:
    """A column that is not numeric: cell i is `labels[codes[i]]`, or missing if its code is -1."""

    codes: NDArray[np.integer]
    labels: Any  # a NumPy or pandas array
    declared: pd.CategoricalDtype | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Coded":
        return replace(self, codes=self.codes[rows])

    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.labels))


Column = NDArray[Any] | Coded  # an array holds float64 or integers, and may be the caller's own


def read_column(raw: Any, name: str) -> Column:
    """An array or Series of any dtype as numbers or labels."""
    column = _numbers_or_labels(raw, name)
    if isinstance(column, Coded) or column.dtype.kind != "f":
        return column
    return _with_sas_zeros_restored(column)


def _with_sas_zeros_restored(values: Floats) -> Floats:
    tiny = (values != 0) & (values < _TINY) & (values > -_TINY)
    if tiny.any() and np.allclose(np.abs(values[tiny]), _SAS_ZERO, _SAS_ZERO_ROUNDING, atol=0):
        return np.where(tiny, 0.0, values)
    return values


def _numbers_or_labels(raw: Any, name: str) -> Column:
    dtype = raw.dtype
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is pd.CategoricalDtype.type:
        raw = raw.array.__arrow_array__().to_pandas()
        dtype = raw.dtype
    cells = raw.array if isinstance(raw, pd.Series) else raw
    if isinstance(dtype, pd.CategoricalDtype):
        return Coded(cells.codes.copy(), dtype.categories.array, dtype)
    if dtype.kind == "c":
        raise TypeError(f"{name!r} holds complex numbers. Use its real part or its modulus.")
    if dtype.kind in "iu" and (isinstance(dtype, np.dtype) or not cells.isna().any()):
        return np.asarray(cells, dtype=dtype.kind + "8")  # floats would merge long IDs
    if isinstance(dtype, np.dtype) and dtype.kind == "f":
        return np.asarray(cells, dtype=float)
    if dtype.kind in "iuf":
        return cells.to_numpy(float, na_value=np.nan)
    if dtype.kind in "mM":
        return Coded(*pd.factorize(pd.array(cells)))
    if isinstance(dtype, np.dtype):
        cells = np.asarray(cells)
    if dtype.kind == "O" and not issubclass(dtype.type, str):
        cells = np.asarray(cells, dtype=object)
        held = pd.api.types.infer_dtype(cells, skipna=True)
        if held in ("floating", "integer", "mixed-integer-float", "decimal", "empty"):
            absent = pd.isna(cells)
            if held == "integer" and not absent.any() and abs(cells).max() < 2**63:
                return cells.astype(np.int64)
            return np.where(absent, np.nan, cells).astype(float)
    try:
        return Coded(*pd.factorize(cells))
    except (TypeError, NotImplementedError):
        raise TypeError(f"{name!r} must hold one number or label in each cell.") from None


def is_missing(column: Column) -> Bools:
    return column.codes < 0 if isinstance(column, Coded) else np.isnan(column)


def as_coded(column: Column) -> Coded:
    return column if isinstance(column, Coded) else Coded(*pd.factorize(column))


def as_array(column: Column) -> Any:
    """The cells of a column, as an array that a Series can hold."""
    if not isinstance(column, Coded):
        return column
    if column.declared is not None:
        return pd.Categorical.from_codes(column.codes, dtype=column.declared)
    labels = pd.Series(column.labels).infer_objects()
    if labels.dtype.kind == "b":
        labels = labels.astype(bool)  # Arrow's truth values allow no arithmetic
    return labels.array.take(column.codes, allow_fill=True)


def as_numbers(column: Column, name: str) -> Floats:
    """A complete column as floats; true and false count as 1 and 0."""
    if not isinstance(column, Coded):
        return column.astype(float, copy=False)
    if not len(column):
        return np.empty(0)
    labels = column.labels.tolist()
    if all(isinstance(label, int | float | np.bool_) for label in labels):
        return np.array(labels, dtype=float)[column.codes]
    cell = next((label for label in labels if number(label) is None), labels[0])
    raise ValueError(f"{name!r} must hold numbers, but holds {cell!r}. Convert it first.")


def number(label: Any) -> float | None:
    """The finite number that a label spells, if it spells one."""
    try:
        value = float(label)
    except (TypeError, ValueError):
        return None
    return value if np.isfinite(value) else None


def check_not_measurements(column: Coded, name: str) -> None:
    """Refuse dates, and numbers that were read as text or as levels."""
    if column.declared is not None:
        _check_not_partly_labelled(column.declared.categories.tolist(), name)
        return
    counts = column.counts()
    used = np.flatnonzero(counts)[:_LABELS_EXAMINED]
    labels, counts = column.labels[used].tolist(), counts[used].tolist()
    numbers = dates = others = 0
    for label, count in zip(labels, counts, strict=True):
        text = _plain(label)
        if isinstance(label, _TIMES) or _DATE.fullmatch(text):
            dates += count
        elif _NUMBER.fullmatch(text):
            numbers += count
        elif not _MISSING_MARK.fullmatch(text):
            others += count
    if dates > numbers + others:
        raise ValueError(
            f"{name!r} holds dates or times, such as {labels[0]!r}. Convert them to numbers in "
            f"a unit of your choice, as with I({name}.dt.year), or write ordered({name})."
        )
    if numbers > others:
        cell = next((label for label in column.labels if number(label) is None), labels[0])
        raise ValueError(
            f"{name!r} holds numbers read as text, such as {cell!r}. Convert it with "
            "pandas.to_numeric, or read the file with na_values=, decimal= or thousands=. "
            f"If it is a factor, write C({name})."
        )


def _check_not_partly_labelled(levels: list[Any], name: str) -> None:
    """Refuse a number, such as age, that became a Categorical because a few values have labels."""
    values = [value for level in levels if (value := number(level)) is not None]
    words = [level for level in levels if number(level) is None]
    if not 0 < len(words) < len(values):
        return
    # Stata's and SPSS's readers leave an unlabelled value a number; "1", "2", "3+" was typed.
    if all(isinstance(level, str) for level in levels) and len(values) <= FEW_LEVELS:
        return
    if all(value.is_integer() and abs(value) <= _TOP_OF_SCALE for value in values):
        is_rating_scale = words[0] == levels[0] and words[-1] == levels[-1]
        is_top_coded = all(re.fullmatch(r"\d+ ?(\+|or more)", _plain(word)) for word in words)
        if is_rating_scale or is_top_coded:
            return
    raise ValueError(
        f"{name!r} is a Categorical of {len(values)} numbers and labels such as {words[-1]!r}, "
        "so it looks like a partly labelled number. Read the file with "
        "convert_categoricals=False, and replace the codes for no answer with NaN. If it is a "
        f"factor, write C({name}) or ordered({name})."
    )


def check_labels(column: Coded, name: str, to_keep: str) -> None:
    """Refuse marks for missing values, and labels that differ only in case or spacing."""
    seen: dict[str, Any] = {}
    for label in column.labels[np.flatnonzero(column.counts())].tolist():
        text = _plain(label)
        if _MISSING_MARK.fullmatch(text):
            raise ValueError(
                f"{name!r} holds {label!r}, which looks like a mark for a missing value. Replace "
                f"it with NaN, or read the file with na_values=. To keep it as a label, {to_keep}."
            )
        text = "".join(filter(str.isprintable, text.replace(" ", "")))
        if text in seen:
            raise ValueError(
                f"{name!r} holds both {seen[text]!r} and {label!r}. Spell them alike, as with "
                f".str.strip().str.lower(). To keep them apart, {to_keep}."
            )
        seen[text] = label


def _plain(label: Any) -> str:
    # read_sas gives bytes. The digits and marks looked for are the same in any likely encoding.
    text = label.decode("latin-1") if isinstance(label, bytes) else str(label)
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
