"""Chosen bandwidths, with what is needed to use them again, and their stored form."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from npreg.bandwidths.findings import Code
from npreg.data import Variable
from npreg.outputs.bandwidth_versions import from_version_1
from npreg.outputs.guard_records import GuardRecord

FORMAT, VERSION = "npreg.bandwidth", 2


@dataclass(frozen=True)
class TermBandwidth:
    """One variable's bandwidth. `status` is "smoothed out", "linear" or empty."""

    name: str
    kind: str
    levels: tuple[str, ...]
    kernel: str
    value: float
    scale_factor: float
    status: str = ""
    response: str = ""  # which regression it belongs to, in a model that has several

    def __post_init__(self) -> None:
        for text in (self.name, self.kind, self.kernel, self.status, self.response, *self.levels):
            _typed(text, str)
        for number in (self.value, self.scale_factor):
            if isinstance(number, bool) or not math.isfinite(number):
                raise ValueError(f"the term {self.name!r} has the number {number}")


@dataclass(frozen=True, eq=False)
class Bandwidth:
    """The bandwidths of a fit. Pass one as `bws` to skip the search.

    `options` are the choices that give the numbers their meaning, such as the kernels and
    `regtype`; a fit given this object adopts them. `guards` are the guards that acted, whose
    effect on the errors such a fit repeats, and `notes` says so in words.

    Examples
    --------
    >>> from npreg import Bandwidth, npreg
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 5, 4, 7]}
    >>> text = npreg("y ~ x", data, bws=[1.5], regtype="ll").bandwidth.to_json()
    >>> npreg("y ~ x", data, bws=Bandwidth.from_json(text)).bandwidth.options["regtype"]
    'll'
    """

    estimator: str
    terms: tuple[TermBandwidth, ...]
    method: str
    converged: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    guards: tuple[GuardRecord, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What each guard found and did."""
        return tuple(guard.note for guard in self.guards)

    def by_response(self) -> dict[str, Bandwidth]:
        """The bandwidths of each regression in a model that has several; else empty."""
        groups: dict[str, list[TermBandwidth]] = {}
        for term in self.terms:
            groups.setdefault(term.response, []).append(replace(term, response=""))
        return {name: replace(self, terms=tuple(terms)) for name, terms in groups.items() if name}

    def _by_term(self, attribute: str, name: str) -> pd.Series | pd.DataFrame:
        if rows := self.by_response():
            return pd.DataFrame([row._by_term(attribute, key) for key, row in rows.items()])
        numbers = [getattr(term, attribute) for term in self.terms]
        return pd.Series(numbers, [term.name for term in self.terms], float, name=name)

    @property
    def values(self) -> pd.Series | pd.DataFrame:
        """h, λ or the number of neighbours, by term; with several regressions, a row for each."""
        return self._by_term("value", "bandwidth")

    @property
    def scale_factors(self) -> pd.Series | pd.DataFrame:
        """c in h = c·s·n^(−1/(2r + q)) and λ = c·n^(−2/(2r + q)), as np reports them."""
        return self._by_term("scale_factor", "scale_factor")

    def table(self) -> pd.DataFrame:
        """Each term's kind, kernel, bandwidth and scale factor, as a summary shows them."""
        rows = [(t.kind, t.kernel, t.value, t.scale_factor, t.status) for t in self.terms]
        columns = ["kind", "kernel", "bandwidth", "scale factor", "note"]
        names = [f"{t.response} on {t.name}" if t.response else t.name for t in self.terms]
        table = pd.DataFrame(rows, names, columns)
        return table if any(term.status for term in self.terms) else table.drop(columns="note")

    def __repr__(self) -> str:
        return f"Bandwidth for {self.estimator}, method {self.method}\n{self.table()}"

    def values_for(self, variables: Sequence[Variable]) -> list[float]:
        """The values in the order of these variables, which must be the ones it was made for."""
        if self.by_response():
            raise ValueError("bws holds several regressions. Pass one row of its .values.")
        terms = {term.name: term for term in self.terms}
        if set(terms) != {variable.name for variable in variables}:
            names = [variable.name for variable in variables]
            raise ValueError(f"bws holds bandwidths for {list(terms)}, but the model has {names}.")
        for variable in variables:
            term, levels = terms[variable.name], level_names(variable)
            if term.kind != variable.kind:
                raise ValueError(
                    f"In bws {term.name!r} is {term.kind}, but here it is {variable.kind}."
                )
            arrange = list if term.kind == "ordered" else sorted
            if arrange(term.levels) != arrange(levels):
                raise ValueError(
                    f"In bws {term.name!r} has the levels {list(term.levels)}, but here it has "
                    f"{list(levels)}. To use the numbers regardless, pass its .values."
                )
        return [terms[variable.name].value for variable in variables]

    def conflict(self, option: str, given: Any) -> Any:
        """The setting that these bandwidths were chosen with, if `given` is another; else None."""
        used = [self.options[option]] if option in self.options else []
        if option == "okertype":
            used = [term.kernel for term in self.terms if term.kind == "ordered"]
        if option == "bwmatrix":  # every estimator without this option has one h per variable
            used = used or ["diagonal"]
        others = (each for each in used if given is not None and _plain(each) != _plain(given))
        return next(others, None)

    def to_json(self) -> str:
        """The stored form, which every later release reads."""
        stored = {"format": FORMAT, "version": VERSION, **vars(self)}
        stored["terms"] = [dict(vars(term)) for term in self.terms]
        for term in stored["terms"]:
            if not term["response"]:
                del term["response"]
        stored["guards"] = [vars(guard) for guard in self.guards]
        return json.dumps(_plain(stored), indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Bandwidth:
        """Read what `to_json` wrote. Nothing in the text is run as code."""
        try:
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}")
            if stored["version"] == 1:
                stored = from_version_1(stored)
            elif stored["version"] != VERSION:
                raise ValueError(f"it has version {stored['version']!r}; upgrade npreg")
            terms = tuple(
                TermBandwidth(**term | {"levels": tuple(_typed(term["levels"], list))})
                for term in stored["terms"]
            )
            lacking = not terms and "knots" not in stored["options"]  # a spline may have only those
            if lacking or len({(term.response, term.name) for term in terms}) < len(terms):
                raise ValueError("it must have each term once")
            return cls(
                _typed(stored["estimator"], str),
                terms,
                _typed(stored["method"], str),
                _typed(stored["converged"], bool),
                _typed(stored["options"], dict),
                tuple(map(_guard_record, _typed(stored["guards"], list))),
            )
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"This is not text that Bandwidth.to_json wrote ({type(error).__name__}: {error})."
            ) from None


def _guard_record(stored: Mapping[str, Any]) -> GuardRecord:
    terms, rows = (
        tuple(_typed(text, str) for text in _typed(stored[key], list)) for key in ("terms", "rows")
    )
    code = Code(stored["code"])
    one_term = code in (Code.TIED_VALUES, Code.SPANS, Code.POINT_MASS)
    if (one_term and len(terms) != 1) or (code in (Code.TIED_REGRESSORS, Code.HEAPS) and not terms):
        raise ValueError(f"the guard {code.value!r} has the terms {list(terms)}")
    return GuardRecord(code, terms, rows)


def _plain(value: Any) -> Any:
    """A value as JSON holds it: sequences as lists, and an infinite bound as none."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if value in (math.inf, -math.inf) else value


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def level_names(variable: Variable) -> tuple[str, ...]:
    """Levels as text, with 1.0 as 1, so that they match however the table was loaded."""
    return tuple(str(level).removesuffix(".0") for level in variable.levels)
