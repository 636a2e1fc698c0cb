"""Options that have a value for each term."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import suggestion

_REQUIRED = object()


def by_term(option: str, given: Any, names: Sequence[str], default: Any = _REQUIRED) -> list[Any]:
    """An option's values in the order of `names`, from a dict, a Series or a sequence.

    With a `default`, a dict may leave terms out, and a single value serves for all of them.

    Examples
    --------
    >>> by_term("degree", {"z": 2}, ["x", "z"], default=None)
    [None, 2]
    >>> by_term("degree", 3, ["x", "z"], default=None)
    [3, 3]
    """
    names = list(names)
    if isinstance(given, Mapping | pd.Series):
        for key in list(given.keys()):
            if key not in names:
                raise ValueError(
                    f"{option} names {key!r}, but the terms are {names}.{suggestion(key, names)}"
                )
        absent = [name for name in names if name not in given]
        if absent and default is _REQUIRED:
            raise ValueError(f"{option} has no value for {absent}.")
        return [given.get(name, default) for name in names]

    # NumPy reads any array-like, and takes what has no order, such as a set, for a single value.
    if isinstance(given, list | tuple):
        values = list(given)
    elif np.ndim(given):
        values = np.asarray(given).tolist()
    elif default is _REQUIRED:
        values = [given]
    else:
        values = [given] * len(names)
    if len(values) != len(names):
        raise ValueError(f"{option} needs one value for each of {names}, but has {len(values)}.")
    return values


def numbers_by_term(option: str, given: Any, names: Sequence[str]) -> np.ndarray:
    """`by_term`, for an option that needs one number for every term."""
    if not isinstance(given, str):
        numbers = np.asarray(by_term(option, given, names))
        if numbers.dtype.kind in "iuf" and numbers.ndim == 1:
            return numbers.astype(float)
    raise TypeError(f"{option} must be numbers for {list(names)}, not {given!r}.")
