"""The one way to make a summary: header pairs, tables and notes, laid out as for OLS."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from numbers import Integral, Real
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary

THREE_DECIMAL_COLUMNS = {"t", "z", "P>|t|", "P>|z|", "p-value"}

Header = list[tuple[str, object]]
"""The labels and values above a summary's tables."""


def format_cell(value: object, column: str = "") -> str:
    """A value as one line of text: at least three significant digits, and blank if missing.

    >>> [format_cell(value) for value in (1.5, -0.00002, 1234567.89, 12, float("nan"))]
    ['1.5000', '-2.000e-05', '1234567.9', '12', '']
    """
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, Integral) or not isinstance(value, Real):
        return " ".join(str(value).splitlines()).replace("\t", " ")
    size = abs(float(value))
    if math.isnan(size):
        return ""
    if column in THREE_DECIMAL_COLUMNS and size < 1e4:
        return f"{float(value):z.3f}"
    if size >= 1e12 or 0 < size < 1e-3:
        return f"{float(value):.3e}"
    decimals = 1 if size >= 1e4 else 5 if 0 < size < 1e-2 else 4
    return f"{float(value):z.{decimals}f}"


def _label(label: object) -> str:
    """A row or column label; 0.25 is a name here, and keeps its own digits."""
    parts = label if isinstance(label, tuple) else (label,)
    return " ".join(format_cell(str(part)) for part in parts if part is not None)


def _header_rows(header: Sequence[tuple[str, object]]) -> list[list[str]]:
    pairs = [[_label(name).removesuffix(":") + ":", format_cell(value)] for name, value in header]
    half = (len(pairs) + 1) // 2
    columns = zip_longest(pairs[:half], pairs[half:], fillvalue=["", ""])
    return [left + right for left, right in columns]


def _frame_rows(frame: pd.DataFrame) -> list[list[str]]:
    columns = [_label(column) for column in frame.columns]
    rows = [[_label(tuple(frame.index.names)), *columns]]
    for stub, *values in frame.itertuples(name=None):
        rows.append([_label(stub), *map(format_cell, values, columns)])
    return rows


def build_summary(
    title: str,
    header: Sequence[tuple[str, object]],
    tables: Sequence[pd.DataFrame],
    notes: Sequence[str] = (),
) -> "Summary":
    """Lay out results as a statsmodels `Summary` in which all text stays text.

    The first half of `header` fills the left column and the rest the right. Each table's
    index gives its stubs, and the index's name their heading.

    >>> table = pd.DataFrame({"coef": [0.25]}, index=["x"])
    >>> summary = build_summary("Fit", [("Rows", 40)], [table])
    >>> print(summary.tables[1].as_csv())
    "","coef"
    "x","0.2500"
    """
    from npreg.outputs.markup import TextSafeSummary, TextSafeTable  # loads statsmodels

    top = TextSafeTable(_header_rows(header) or [[""] * 4], title=_label(title), has_headings=False)
    body = [TextSafeTable(_frame_rows(frame)) for frame in tables]
    return TextSafeSummary([top, *body], [_label(note) for note in notes])
