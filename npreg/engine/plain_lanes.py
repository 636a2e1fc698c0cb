"""The vector operations of `lanes` in NumPy, for when NUMBA_DISABLE_JIT turns compiling off.

The loops then run as Python: far more slowly, but with bounds checks and under a debugger.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

Index = int | tuple[int, ...]


class Lanes(np.ndarray):
    """A vector is a value, like a number: `a += b` leaves other names for `a` as they were."""

    __iadd__: Any = np.ndarray.__add__
    __isub__: Any = np.ndarray.__sub__
    __imul__: Any = np.ndarray.__mul__
    __itruediv__: Any = np.ndarray.__truediv__


def interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function what numba would: silent overflow, and a record's fields as attributes."""

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(_with_field_attributes, arguments), **keywords)

    return wrapper


def _with_field_attributes(value: Any) -> Any:
    has_fields = isinstance(value, np.ndarray) and value.dtype.names
    return value.view(np.recarray) if has_fields else value


def if_less(left: Any, right: Any, then: Any, otherwise: Any) -> Lanes:
    return np.where(left < right, then, otherwise).view(Lanes)


def maximum(left: Any, right: Any) -> Lanes:
    return if_less(right, left, left, right)


def power_of_two(whole: Lanes) -> Any:
    return np.exp2(whole)


def total(vector: Lanes) -> float:
    return np.asarray(vector).sum()


def largest(vector: Lanes) -> float:
    return np.asarray(vector).max()


def load(width: int, array: np.ndarray, index: Index) -> Lanes:
    return _span(array, index, width).copy().view(Lanes)


def fill(width: int, scalar: float) -> Lanes:
    return np.full(width, float(scalar)).view(Lanes)


def store(array: np.ndarray, index: Index, vector: Lanes) -> None:
    _span(array, index, len(vector))[:] = vector


def prefetch(array: np.ndarray, index: Index) -> None:
    """Only a hint to the processor."""


def _span(array: np.ndarray, index: Index, width: int) -> np.ndarray:
    """A view of `width` numbers from array[index] on; a short index is padded with zeros."""
    index = index if isinstance(index, tuple) else (index,)
    *line, start = index + (0,) * (array.ndim - len(index))
    return array[tuple(line)][start : start + width]
