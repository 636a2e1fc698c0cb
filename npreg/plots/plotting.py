"""`plot` and `plot_data`. A results class lists its kinds of plot in `_plot_kinds`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice, reject_unknown
from npreg.engine import parallel
from npreg.outputs.prediction import Prediction
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import contour_panels, criterion_panels, fit_panels, prediction_at
from npreg.plots.view import PlotKind, View

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PlotOptions(TypedDict, total=False):
    at: Mapping[str, Any] | None
    alpha: float
    uniform: bool
    points: int | None
    trim: float
    data: str


class Plots:
    """Plots for any results, from their `block`, `_pointwise` and `_estimate`."""

    def _plot_kinds(self) -> dict[str, PlotKind]:
        kinds: dict[str, PlotKind] = {"fit": fit_panels, "contour": contour_panels}
        return kinds | ({"criterion": criterion_panels} if hasattr(self, "problem") else {})

    @property
    def _quantity(self: Any) -> str:
        """What the estimate is called on an axis."""
        return self.response_name or "Density"

    @property
    def _observed(self) -> Floats | None:
        """The responses, if they are on the scale of the estimate."""
        return None

    def _curves(self: Any, rows: Floats) -> Mapping[str, Prediction]:
        """The estimates to draw at these rows, by their names in a legend."""
        return {"": prediction_at(self, self._pointwise, rows)}

    def plot(
        self,
        kind: str = "fit",
        terms: str | Sequence[str] | None = None,
        *,
        ax: Any = None,
        **options: Unpack[PlotOptions],
    ) -> Figure:
        """Draw the results, with a panel for each term, and return the figure.

        Parameters
        ----------
        kind
            ``"fit"``, ``"contour"`` or ``"criterion"``; for a regression also ``"gradient"``
            and ``"residuals"``.
        terms
            The terms to vary; by default all, or for a contour the first two continuous ones.
        ax
            Axes to draw on, one for each panel.
        at
            Where to hold other terms or their columns: ``{"educ": 12}``. By default, at
            medians and modes.
        alpha, uniform
            The band's level is 1 − alpha, at each point or (if `uniform`) over a whole panel.
        points, trim
            The size of the grid, and the share of rows that it leaves out at each end: by
            default 0.01 for a regression, whose ends are noisy, and otherwise 0.
        data
            ``"scatter"``, ``"rug"`` or ``"none"``. By default, a scatter if there is one term.
        """
        fit: Any = self
        with parallel.working(n_jobs=fit.options.n_jobs, progress=fit.options.progress):
            return drawing.draw_panels(make_panels(self, kind, terms, options), ax)

    def plot_data(
        self,
        kind: str = "fit",
        terms: str | Sequence[str] | None = None,
        **options: Unpack[PlotOptions],
    ) -> pd.DataFrame:
        """The numbers that `plot` draws, with the panel as the first level of the index."""
        panels = make_panels(self, kind, terms, options)
        return pd.concat({panel.name: panel.frame for panel in panels}, names=["panel"])


def make_panels(fit: Any, kind: str, terms: Any, options: Mapping[str, Any]) -> list[Panel]:
    reject_unknown("plot", options, {*PlotOptions.__annotations__, "kind", "terms", "ax"})
    kinds = fit._plot_kinds()
    check_choice("kind", kind, kinds)
    terms = [terms] if isinstance(terms, str) else None if terms is None else list(terms)
    options = {"trim": 0.0 if fit._observed is None else 0.01, **options}
    if isinstance(at := options.get("at"), Mapping):
        options = {**options, "at": _by_term(fit, at)}
    with parallel.working(n_jobs=fit.options.n_jobs, progress=fit.options.progress):
        return kinds[kind](fit, View(fit.block, fit.dataset.weights, terms, **options))


def _by_term(fit: Any, at: Mapping[str, Any]) -> dict[str, Any]:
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
