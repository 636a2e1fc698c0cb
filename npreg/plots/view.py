"""What a plot is asked to show: its terms, their grids, and where the others are held."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice, check_count, check_fraction
from npreg.data import Block
from npreg.fitting.fit import Fit
from npreg.outputs.prediction import MOST_BAND_POINTS
from npreg.plots import drawing

DataMarks = Literal["auto", "scatter", "rug", "none"]

_REGRESSION_TRIM = 0.01  # of the rows at each end, where a regression is noisy


@dataclass(frozen=True)
class View:
    """What a call to `plot` asked for."""

    block: Block
    weights: Floats
    terms: Sequence[str] | None
    at: Mapping[str, Any] | None
    alpha: float
    uniform: bool
    points: int | None
    trim: float
    data: DataMarks

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        check_choice("uniform", self.uniform, (False, True))
        check_choice("data", self.data, get_args(DataMarks))
        if self.points is not None:
            check_count("points", self.points, least=3)
            if self.points > MOST_BAND_POINTS:
                raise ValueError(f"points is at most {MOST_BAND_POINTS:,}, not {self.points:,}.")
        if not 0 <= self.trim < 0.5:
            raise ValueError(f"trim must be at least 0 and under 0.5, not {self.trim!r}.")
        if not isinstance(self.at, Mapping | None):
            raise TypeError("at must be a dict with one value for each term, such as {'educ': 12}.")
        if self.terms is not None and not self.terms:
            raise ValueError("terms is empty. Leave it out to plot every term.")

    def axes(self, names: Sequence[str] | None = None) -> list[int]:
        """The places of the chosen terms among `names`, by default the block's."""
        names = list(names or self.block.names)
        chosen = self.terms or names
        for name in chosen:
            check_choice("terms", name, names)
        if len(chosen) > drawing.MOST_PANELS:
            raise ValueError(
                f"A plot has at most {drawing.MOST_PANELS} panels. Choose with terms=."
            )
        return [names.index(name) for name in chosen]

    def quantiles(self, axis: int, shares: Sequence[float]) -> Floats:
        column = self.block.values[:, axis]
        return np.quantile(column, shares, weights=self.weights, method="inverted_cdf")

    def held(self) -> Floats:
        """One coded row: the values in `at`, else medians, and the modes of unordered factors."""
        block, at = self.block, self.at or {}
        row = np.array(
            [
                np.bincount(block.values[:, k].astype(int), self.weights).argmax()
                if variable.kind == "unordered"
                else self.quantiles(k, [0.5])[0]
                for k, variable in enumerate(block.variables)
            ],
            dtype=float,
        )
        for name, value in at.items():
            check_choice("at", name, block.names)
            axis = block.names.index(name)
            if levels := block.variables[axis].levels:
                check_choice(f"at[{name!r}]", value, levels)
                value = levels.index(value)
            elif np.ndim(value) or not pd.api.types.is_number(value) or not np.isfinite(value):
                raise ValueError(f"at[{name!r}] must be one number, not {value!r}.")
            row[axis] = value
        return row

    def along(self, axis: int, grid: Floats) -> Floats:
        """Coded rows in which one term takes these values, and the others are `held`."""
        rows = np.tile(self.held(), (len(grid), 1))
        rows[:, axis] = grid
        return rows

    def held_note(self, row: Floats, varied: Sequence[int]) -> str:
        """A caption with the values in this row of the terms that are not varied."""
        settings = [
            f"{v.name}\xa0=\xa0{v.levels[int(value)] if v.levels else format(value, '.4g')}"
            for k, (v, value) in enumerate(zip(self.block.variables, row, strict=True))
            if k not in varied
        ]
        return "At " + ", ".join(settings) if settings else ""

    def grid(self, axis: int, points: int = 100) -> tuple[Floats, Sequence[object]]:
        """A term's coded values, and their labels if it is a factor or has only two values."""
        column, levels = self.block.values[:, axis], self.block.variables[axis].levels
        if levels:
            return np.arange(len(levels), dtype=float), levels
        ends = np.array([column.min(), column.max()])
        if np.isin(column, ends).all():
            return ends, [f"{end:g}" for end in ends]
        low, high = self.quantiles(axis, [self.trim, 1 - self.trim])
        low, high = (low, high) if low < high else ends
        return np.linspace(low, high, self.points or points), ()


def make_view(
    fit: Fit,
    terms: str | Sequence[str] | None,
    at: Mapping[str, Any] | None,
    alpha: float,
    uniform: bool,
    points: int | None,
    trim: float | None,
    data: DataMarks,
) -> View:
    """The view of a fit that these arguments of `plot` ask for."""
    if terms is not None:
        terms = [terms] if isinstance(terms, str) else list(terms)
    if trim is None:
        trim = 0.0 if fit.observed is None else _REGRESSION_TRIM
    if isinstance(at, Mapping):
        at = _columns_as_terms(fit, at)
    return View(fit.block, fit.dataset.weights, terms, at, alpha, uniform, points, trim, data)


def _columns_as_terms(fit: Fit, at: Mapping[str, Any]) -> dict[str, Any]:
    """`at` with a column, such as income, turned into the terms made of it: np.log(income)."""
    block = fit.block
    terms = [v for v in block.variables if v.name not in at and set(v.columns) <= set(at)]
    columns = {name: at[name] for variable in terms for name in variable.columns}
    if not columns:
        return dict(at)
    if any(np.ndim(value) for value in columns.values()):
        raise ValueError(f"at takes one value for each column, not {columns}.")
    row = block.decode(block.encode(fit.dataset.frame[:1].assign(**columns))[0])
    rest = {name: value for name, value in at.items() if name in block.names or name not in columns}
    return rest | {variable.name: row[variable.name].tolist()[0] for variable in terms}
