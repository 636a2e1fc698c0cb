"""Array types, option checks and warnings that every layer uses."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Kind = Literal["continuous", "unordered", "ordered"]


class DoubtfulResultWarning(UserWarning):
    """Something in the data or the model that makes a result doubtful. Summaries repeat it."""


def warn(message: str) -> None:
    """Raise a `DoubtfulResultWarning` at the caller's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("npreg", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DoubtfulResultWarning, stacklevel=level)


def suggestion(word: object, valid: Iterable[object]) -> str:
    """A sentence naming the valid word nearest to a mistyped one, or nothing."""
    by_lower_case = {str(name).lower(): name for name in valid}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def check_choice(option: str, value: Any, valid: Iterable[Any]) -> None:
    valid = list(valid)
    if not (value is None or np.isscalar(value)) or value not in valid:
        listed = ", ".join(map(repr, valid))
        raise ValueError(f"{option}={value!r} is not one of {listed}.{suggestion(value, valid)}")


def chosen_names(option: str, given: str | Iterable[str] | None, names: list[str]) -> list[str]:
    """One name, several, or all of them for None."""
    chosen = names if given is None else [given] if isinstance(given, str) else list(given)
    if not chosen:
        raise ValueError(f"{option} is empty. Choose from {names}.")
    for name in chosen:
        check_choice(option, name, names)
    return chosen


def check_count(option: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{option} must be a whole number of at least {least}, not {value!r}.")


def check_fraction(option: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{option} must lie strictly between 0 and 1, not {value!r}.")


def reject_unknown(function: str, given: Iterable[str], valid: Iterable[str]) -> None:
    """Refuse an option that `function` lacks, and point to the one that was probably meant."""
    valid = sorted(valid)
    for name in given:
        if name not in valid:
            raise TypeError(
                f"{function}() has no option {name!r}.{suggestion(name, valid)} "
                f"Its options are {', '.join(valid)}."
            )
