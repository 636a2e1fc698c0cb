"""Stored bandwidths of earlier format versions, brought up to the current one."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from npreg.bandwidths.findings import Code

DEFAULT_OPTIONS: dict[str, Any] = {"regtype": "lc", "bwmatrix": "diagonal", "bounds": {}}

# Version 1 recorded each guard only by its note. These are the words that tell them apart.
_FAR = r"Row (?P<rows>.*) lies so far from the rest that it more .* likelihood cross-validation"
_HEAPED = r"(?P<term>.*) is heaped on a few values, and the criterion has no optimum .* spacing"
_NOTES_OF_VERSION_1 = {
    r"Most rows have an exact twin.*": Code.TWINS,
    rf"{_FAR}, so cv\.ls was used instead\.": Code.FAR_ROWS,
    rf"{_FAR}\.": Code.FAR_ROWS_UNGUARDED,
    rf"{_HEAPED}, so its bandwidth is a rule of thumb\.": Code.RULE_OF_THUMB,
    rf"{_HEAPED}\.": Code.TIES_UNGUARDED,
    r"(?P<term>.*) is heaped on some values, which cross-validation blurred.*": Code.TIES_SPLIT,
    r"The criterion preferred so few neighbours.*": Code.FEW_NEIGHBOURS,
    r"A bandwidth for each regression would have biased.*": Code.SHARED_BANDWIDTH,
    r"Cross-validation ran a fit through the rows.*": Code.RAISED_TO_GAP,
    r"The criterion has another optimum.*": Code.OPTIMUM_PASSED_OVER,
    r"The bandwidths are undersmoothed\.": Code.UNDERSMOOTHED,
}


def resolved(options: Mapping[str, Any], ordered_kernels: Sequence[str]) -> dict[str, Any]:
    """Options with each default spelled out, less those that have no bearing on the fit.

    Where ordered terms have different kernels, only the terms themselves say which.
    """
    defaults = dict(DEFAULT_OPTIONS)
    if len(set(ordered_kernels)) == 1:
        defaults["okertype"] = ordered_kernels[0]
    filled = {name: defaults.get(name) if v is None else v for name, v in options.items()}
    return {name: value for name, value in filled.items() if value is not None}


def from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept sentences in place of codes, and null for an option left at its default."""
    if not isinstance(stored["notes"], list) or not isinstance(stored["options"], dict):
        raise TypeError("notes must be a list, and options an object")
    guards = []
    for note in stored["notes"]:
        for pattern, code in _NOTES_OF_VERSION_1.items():
            if match := re.fullmatch(pattern, note, re.DOTALL):
                found = match.groupdict()
                terms = [found["term"]] if "term" in found else []
                rows = [found["rows"]] if "rows" in found else []
                guards.append({"code": code.value, "terms": terms, "rows": rows})
                break
    ordered = [term["kernel"] for term in stored["terms"] if term["kind"] == "ordered"]
    return stored | {"guards": guards, "options": resolved(stored["options"], ordered)}
