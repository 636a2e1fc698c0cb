"""The call to R's np that estimates the same model as a fit. Building it needs no R."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats
from npreg.data import Block, Dataset, Variable
from npreg.estimators.quantile.results import QuantileResults
from npreg.fitting.fit import Fit
from npreg.fitting.outcomes import outcomes_of
from npreg.rbridge.counterparts import COUNTERPARTS, Counterpart
from npreg.rbridge.source import r_literal, r_names
from npreg.results.base import Results, fit_of

_NP_CRITERIA = ("cv.ls", "cv.aic", "cv.ml", "cv.cdf")
_LONGEST_FORMULA = 500  # characters; np 0.60-20 loses columns of a longer one with two parts
_R_NUMBER = re.compile(r"\s*[-+]?(0x[\da-fp.+-]+|inf(inity)?|[\d.]+([ed][-+]?\d*)?)\s*", re.I)
# np's random search for a quantile errs by 1e-4 at its default `small`. Where the quantile lies
# past the last y, it spends all of its default 10,000 iterations: seconds for each row.
_QUANTILE_SEARCH = {"itmax": 100, "small": 1e-10}


@dataclass(frozen=True)
class RColumn:
    """A column of np's data: one variable, or a product of variables and level indicators."""

    name: str
    block: Block
    factors: tuple[tuple[int, int | None], ...]  # a variable of the block, and the level indicated

    @property
    def variable(self) -> Variable | None:
        (j, level), *others = self.factors
        return None if others or level is not None else self.block.variables[j]

    def values(self, coded: Floats) -> Any:
        pieces = [coded[:, j] if at is None else coded[:, j] == at for j, at in self.factors]
        values = np.prod(pieces, axis=0, dtype=float)
        if self.variable is None or not self.variable.levels:
            return values
        ordered = self.variable.kind == "ordered"
        return pd.Categorical.from_codes(values.astype(int), r_labels(self.variable), ordered)


Sides = tuple[tuple[RColumn, ...], ...]
"""The columns left of the ~, then those of each part right of it."""


@dataclass(frozen=True)
class NpCall:
    """R code, over a data frame called `data`, for a fit's bandwidths and estimates."""

    estimator: str
    sides: Sides
    bws: Floats
    options: dict[str, Any]
    fit_options: dict[str, Any]
    python_formula: str

    @property
    def counterpart(self) -> Counterpart:
        return COUNTERPARTS[self.estimator]

    @property
    def columns(self) -> list[RColumn]:
        return [column for side in self.sides for column in side]

    @property
    def formula(self) -> str:
        return _formula(self.sides)

    @property
    def is_list(self) -> bool:
        """np takes one quantile at a time, so several make a list of fits."""
        return np.ndim(self.fit_options.get("tau", 0)) > 0

    def frame(self, new: Any = None) -> pd.DataFrame:
        """The sample as np takes it, or the complete rows `new` with what prediction needs."""
        if new is None:
            return pd.DataFrame({c.name: c.values(c.block.values) for c in self.columns})
        sides = self.sides if self.estimator in ("npcdens", "npcdist") else self.sides[1:]
        columns = [column for side in sides for column in side]
        coded = {block: block.encode(new)[0] for block in {column.block for column in columns}}
        if any(np.isnan(values).any() for values in coded.values()):
            raise ValueError("np cannot predict at rows with missing values. Drop them from new.")
        return pd.DataFrame({c.name: c.values(coded[c.block]) for c in columns})

    def tied_neighbours(self, at: pd.DataFrame) -> Bools:
        """The rows at which np finds another k-th neighbour, since it merges equal distances."""
        tied, data = np.zeros(len(at), dtype=bool), self.frame()
        if "bwtype" not in self.options:
            return tied
        points = data if self.options["bwtype"] == "adaptive_nn" else at
        columns = self.columns if self.counterpart.family == "conditional" else self.sides[-1]
        for column, counts in zip(columns, np.atleast_2d(self.bws).T, strict=True):
            if column.name in points.select_dtypes(float):
                values, k = np.unique(data[column.name]), int(counts.max())
                found = np.array([_is_tied(values, x, k) for x in points[column.name]])
                tied |= found if points is at else found.any()
        return tied

    def check_neighbours(self) -> None:
        if "bwtype" in self.options and self.tied_neighbours(self.frame()).any():
            raise ValueError(
                "np and npreg count nearest neighbours differently on these data, where two values "
                'lie at the same distance from a third. Use bwtype="fixed" in both.'
            )

    def bandwidth_code(self, changes: dict[str, Any] | None = None) -> str:
        arguments = {"bws": self.bws, "bandwidth.compute": False, **self.options, **(changes or {})}
        listed = _arguments(arguments, ",\n    ")
        return f"{self.counterpart.bandwidth_function}({self.formula}, data = data{listed})"

    def fit_code(self, more: str = "") -> str:
        """The estimate from a bandwidth object `bw`, with `more` arguments."""
        if self.is_list:
            taus = self.fit_options["tau"]
            names = r_literal([str(tau) for tau in taus])
            search = _arguments(_QUANTILE_SEARCH, ", ")
            each = f"function(tau) npqreg(bw, tau = tau{search}{more})"
            return f"setNames(lapply({r_literal(taus)}, {each}), {names})"
        return f"{self.estimator}(bw{_arguments(self.fit_options, ', ')}{more})"

    def code(self) -> str:
        """Statements that leave np's bandwidth object in `bw` and its estimate in `fit`."""
        self.check_neighbours()
        lines = [f"bw <- {self.bandwidth_code()}", f"fit <- {self.fit_code()}"]
        # The tag lets from_r find the terms behind names that had to change.
        if self.formula.replace(" ", "") != self.python_formula.replace(" ", ""):
            tag = f'"npreg.formula") <- {r_literal(self.python_formula)}'
            lines = [lines[0], f"attr(bw, {tag}", lines[1], f"attr(fit, {tag}"]
        return "\n".join(lines)


def counterpart_of(results: object) -> Counterpart:
    """The row for these results, or a ValueError if np has no such estimator."""
    name = type(results).__name__
    if isinstance(results, Results):
        name = fit_of(results).model.estimator
    if name not in COUNTERPARTS:
        raise ValueError(f"np has no counterpart of {name}. It has {', '.join(COUNTERPARTS)}.")
    return COUNTERPARTS[name]


def np_call(results: Results[Fit]) -> NpCall:
    """Translate a fit, or raise ValueError if np has no way to estimate the same model."""
    estimator, fit = counterpart_of(results).name, fit_of(results)
    settings = fit_settings(results)
    smoothed = smoothed_variables(estimator, fit.dataset)
    _check_expressible(estimator, settings, fit.dataset)
    bws = np.array(fit.bandwidth.values, dtype=float)
    if settings["ckertype"] == "epan2":  # the same kernel as np's, on a support √5 times narrower
        kinds = [variable.kind for variable in smoothed] or ["continuous"]  # or else an index
        bws /= [math.sqrt(5) if kind == "continuous" else 1 for kind in kinds]
        settings["ckertype"] = "epanechnikov"
    sides = _sides(estimator, fit.dataset)
    if estimator == "npindex":
        bws = np.append(list(settings["beta"].values()), bws)
    if estimator == "npplreg":
        bws = np.broadcast_to(bws, (1 + len(sides[1]), len(smoothed)))
    fit_options: dict[str, Any] = {}
    if estimator == "npqreg":
        fit_options = {"tau": settings["tau"], **_QUANTILE_SEARCH}
    if estimator == "npscoef":
        fit_options = {"betas": True, "iterate": False}
    options = _np_options(estimator, settings, smoothed)
    return NpCall(estimator, sides, bws, options, fit_options, fit.dataset.formula)


def fit_settings(results: Results[Fit]) -> dict[str, Any]:
    """A fit's options, with the defaults that depend on its estimator filled in."""
    fit = fit_of(results)
    settings = {**vars(fit.options), **fit.model.settings}
    ordered_outcome = counterpart_of(results).family in ("joint", "conditional") and any(
        variable.kind == "ordered" for variable in outcomes_of(fit.dataset).variables
    )
    defaults = {
        "okertype": "racineliyan" if ordered_outcome else "liracine",
        "regtype": "lc",
        "bwmethod": fit.bandwidth.method,
        "tau": results.tau if isinstance(results, QuantileResults) else None,
    }
    return defaults | {name: value for name, value in settings.items() if value is not None}


def sided(option: str, side: str) -> str:
    """np's name for a kernel option of x or of y alone: ckertype becomes cxkertype."""
    return option[0] + side + option[1:]


def smoothed_variables(estimator: str, dataset: Dataset) -> list[Variable]:
    """The variables that have a bandwidth, in np's order."""
    blocks = [dataset.response] if COUNTERPARTS[estimator].family == "conditional" else []
    return [variable for block in (*blocks, *dataset.parts) for variable in block.variables]


def r_labels(variable: Variable) -> list[str]:
    """Level labels under which np measures the distances that npreg does.

    np takes ordered labels that all spell numbers at their values, and any others at their ranks.
    """
    labels = [str(v).upper() if isinstance(v, bool) else str(v) for v in variable.levels]
    if variable.kind == "ordered" and not np.array_equal(variable.positions, range(len(labels))):
        return [str(int(position)) for position in variable.positions]
    misread = variable.kind == "ordered" and all(map(_R_NUMBER.fullmatch, labels))
    ranks = [str(rank) for rank in range(len(labels))]
    if (misread and labels != ranks) or len(set(labels)) < len(labels):
        return [f"{rank + 1}: {label}" for rank, label in enumerate(labels)]
    return labels


def _is_tied(values: Floats, point: float, k: int) -> bool:
    place = int(np.searchsorted(values, point))
    distances = np.sort(np.abs(values[max(place - k - 1, 0) : place + k + 1] - point))
    return not np.diff(distances[: k + 1]).all()


def _check_expressible(estimator: str, settings: dict[str, Any], data: Dataset) -> None:
    kinds = {variable.kind for variable in smoothed_variables(estimator, data)} or {"continuous"}
    kernel = settings["ckertype"] if "continuous" in kinds else None
    lacking = {
        "sampling weights (its functions ignore them): refit without weights=": (
            np.ptp(data.weights) > 0
        ),
        'quartic kernel: refit with another, such as ckertype="epanechnikov"': kernel == "quartic",
        'epan2 kernel for nearest neighbours: refit with ckertype="epanechnikov"': (
            kernel == "epan2" and settings["bwtype"] != "fixed"
        ),
        "racineliyan kernel, which npreg uses by default so that the probabilities of an ordered "
        'variable sum to 1: refit with okertype="liracine" for np\'s estimate': (
            "ordered" in kinds and settings["okertype"] == "racineliyan"
        ),
        'npscoef that divides adaptive weights by h: refit with bwtype="generalized_nn"': (
            estimator == "npscoef" and settings["bwtype"] == "adaptive_nn"
        ),
        'local polynomial above degree 1: refit with regtype="ll"': (
            (settings.get("degree") or 0) > 1
        ),
        "boundary correction: refit without bounds=": bool(settings.get("bounds")),
        'full bandwidth matrix: refit with bwmatrix="diagonal"': (
            settings.get("bwmatrix") == "covariance"
        ),
    }
    for what, used in lacking.items():
        if used:
            raise ValueError(f"np cannot express this fit. It has no {what}.")


def _np_options(estimator: str, settings: dict[str, Any], smoothed: list[Variable]) -> dict:
    """The options that bear on the model, under np's names."""
    kinds = {variable.kind for variable in smoothed} or {"continuous"}
    counterpart, options = COUNTERPARTS[estimator], {}
    if estimator in ("npreg", "npplreg"):
        regtype = settings["regtype"]
        options["regtype"] = ("lc", "ll")[settings["degree"]] if regtype == "lp" else regtype
    if estimator == "npindex":
        options["method"] = settings["method"]
    elif settings["bwmethod"] in _NP_CRITERIA:
        options["bwmethod"] = settings["bwmethod"]
    if settings["bwtype"] != "fixed":
        options["bwtype"] = settings["bwtype"]
    kernels = [f"{kind[0]}kertype" for kind in sorted(kinds)]
    if "continuous" in kinds and settings["ckerorder"] != 2:
        kernels.append("ckerorder")
    for name in kernels:
        for side in ("x", "y") if counterpart.family == "conditional" else ("",):
            options[sided(name, side)] = settings[name]
    if counterpart.cumulative:
        options.pop("uykertype", None)
    return options


def _sides(estimator: str, dataset: Dataset) -> Sides:
    """The columns that np needs for the response and for each part of the formula."""
    sides = [
        [RColumn(_title(v), block, ((j, None),)) for j, v in enumerate(block.variables)]
        for block in (dataset.response, *dataset.parts)
    ]
    if linear := dataset.linear:
        if estimator == "npscoef" and not linear.intercept:
            raise ValueError("np cannot express this fit. Its npscoef always has an intercept.")
        sides.insert(1, [])
        for name, pieces in zip(linear.names, linear.columns, strict=True):
            # np codes a factor as 1, 2, ..., so it gets dummies unless that comes to the same.
            (_, j, _), *others = pieces
            variable = linear.base.variables[j]
            shifted = variable.kind == "unordered" and len(variable.levels) == 2
            if not others and (not variable.levels or (shifted and estimator != "npscoef")):
                sides[1].append(RColumn(_title(variable), linear.base, ((j, None),)))
            else:
                sides[1].append(
                    RColumn(name, linear.base, tuple((j, level) for _, j, level in pieces))
                )
    return _readable_by_np(estimator, tuple(map(tuple, sides)))


def _readable_by_np(estimator: str, sides: Sides) -> Sides:
    """The same columns, under names that this estimator's formula can hold."""
    # np 0.60-20's npcdensbw takes a dot anywhere in its formula for "all other columns".
    dot = "_" if COUNTERPARTS[estimator].bandwidth_function == "npcdensbw" else "."
    sides = _renamed(sides, r_names((column.name for side in sides for column in side), dot))
    if estimator in ("npplreg", "npscoef") and len(_formula(sides)) > _LONGEST_FORMULA:
        _, linear, smoothed = sides
        x = [f"x{j + 1}" for j in range(len(linear))]
        z = [f"z{j + 1}" for j in range(len(smoothed))]
        sides = _renamed(sides, ["y", *x, *z])
    return sides


def _renamed(sides: Sides, names: list[str]) -> Sides:
    remaining = iter(names)
    return tuple(tuple(replace(column, name=next(remaining)) for column in side) for side in sides)


def _formula(sides: Sides) -> str:
    left, *right = (" + ".join(column.name for column in side) for side in sides)
    return f"{left} ~ {' | '.join(right)}".strip()


def _title(variable: Variable) -> str:
    """A term's text, or just its column where it only declares a factor."""
    cast = re.fullmatch(r"(C|(as\.)?(factor|ordered))\(`?(.*?)`?(, *levels *=.*)?\)", variable.name)
    return cast[4] if cast and (cast[4],) == variable.columns else variable.name


def _arguments(arguments: dict[str, Any], separator: str) -> str:
    return "".join(f"{separator}{name} = {r_literal(value)}" for name, value in arguments.items())
