"""Array types, option checks and warnings that every layer uses."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from numbers import Integral, Real
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Kind = Literal["continuous", "unordered", "ordered"]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class DoubtfulResultWarning(UserWarning):
    """Something in the data or the model that makes a result doubtful. Summaries repeat it."""


def warn(message: str) -> None:
    """Raise a `DoubtfulResultWarning` at the caller's own line."""
    frame, level = inspect.currentframe(), 1
    ours = __package__, "functools"  # cached properties pass through functools
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ours:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DoubtfulResultWarning, stacklevel=level)


def nan_where(undefined: Bools, values: Floats) -> Floats:
    """The values, with NaN wherever they are `undefined`."""
    return np.where(undefined, np.nan, values)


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


def checks_option_names(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Make a function's error for an unknown option point to the one that was probably meant."""
    names = inspect.signature(function).parameters
    options = sorted(name for name, each in names.items() if each.default is not each.empty)

    @wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        for name in keywords:
            if name not in names:
                raise TypeError(
                    f"{function.__name__}() has no option {name!r}.{suggestion(name, options)} "
                    f"Its options are {', '.join(options)}."
                )
        return function(*arguments, **keywords)

    return checked
