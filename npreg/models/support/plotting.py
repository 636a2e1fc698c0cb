"""`plot` and `plot_data`: which panels each kind of plot has, and the numbers in them.

A kind is a function from results and a `View` to panels; a results class lists its own in
`_plot_kinds`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
import pandas as pd
from scipy.special import ndtri

from npreg.common import Floats, check_choice, check_count, check_fraction, reject_unknown
from npreg.data import Block
from npreg.engine import parallel
from npreg.methods.bandwidths.dimensions import Categorical
from npreg.methods.bandwidths.neighbours import Neighbours
from npreg.results import plots
from npreg.results.plots import Panel
from npreg.results.prediction import MOST_BAND_POINTS, Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curves = Callable[[Floats], Mapping[str, Prediction]]
_MOST_CONTOUR_POINTS = 300


class PlotOptions(TypedDict, total=False):
    at: Mapping[str, Any] | None
    alpha: float
    uniform: bool
    points: int | None
    trim: float
    data: str


@dataclass(frozen=True)
class View:
    """What a call to `plot` asked for."""

    block: Block
    weights: Floats
    terms: Sequence[str] | None = None
    at: Mapping[str, Any] | None = None
    alpha: float = 0.05
    uniform: bool = False
    points: int | None = None
    trim: float = 0.01
    data: str = "auto"

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        check_choice("uniform", self.uniform, (False, True))
        check_choice("data", self.data, ("auto", "scatter", "rug", "none"))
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
        if len(chosen) > plots.MOST_PANELS:
            raise ValueError(f"A plot has at most {plots.MOST_PANELS} panels. Choose with terms=.")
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

    def held_note(self, row: Floats, varied: Sequence[int]) -> str:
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


PlotKind = Callable[[Any, View], list[Panel]]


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
        self, kind: str = "fit", terms: str | Sequence[str] | None = None, *, ax: Any = None,
        **options: Unpack[PlotOptions],
    ) -> Figure:  # fmt: skip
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
        return plots.draw_panels(make_panels(self, kind, terms, options), ax)

    def plot_data(
        self, kind: str = "fit", terms: str | Sequence[str] | None = None,
        **options: Unpack[PlotOptions],
    ) -> pd.DataFrame:  # fmt: skip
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


def slice_panel(
    view: View, axis: int, curves: Curves, ylabel: str, response: Floats | None = None,
    effect: bool = False,
) -> Panel:  # fmt: skip
    """Estimates along one term with the rest held fixed. An `effect` has its own scale and a 0."""
    block, held, (grid, levels) = view.block, view.held(), view.grid(axis)
    rows = np.tile(held, (len(grid), 1))
    rows[:, axis] = grid
    frames = {
        name: prediction.summary_frame(view.alpha, view.uniform)
        for name, prediction in curves(rows).items()
    }
    column, shown = block.values[:, axis], view.data
    if shown == "auto":  # with other terms held fixed, the raw responses are not about this curve
        shown = "scatter" if len(block.names) == 1 else "rug"

    def draw(ax: Axes) -> None:
        if levels:
            plots.level_points(ax, levels, frames)
        else:
            plots.curves(ax, grid, frames)
        if effect:
            plots.reference_line(ax)
        if shown == "scatter" and response is not None:
            x = plots.jittered(np.searchsorted(grid, column).astype(float)) if levels else column
            plots.scatter(ax, x, response)
        elif shown != "none" and not levels:
            plots.rug(ax, column)

    tables = {name: pd.concat([block.decode(rows), f], axis=1) for name, f in frames.items()}
    table = tables[""] if "" in tables else pd.concat(tables, names=["curve"]).reset_index("curve")
    name, note = block.names[axis], view.held_note(held, [axis])
    return Panel(name, table, draw, name, ylabel, note, share_y=not effect)


def prediction_at(fit: Any, pointwise: Callable[[Floats], Any], rows: Floats) -> Prediction:
    return fit._prediction(pointwise, rows, pd.RangeIndex(len(rows)), np.ones(len(rows), bool))


def fit_panels(fit: Any, view: View) -> list[Panel]:
    return [slice_panel(view, k, fit._curves, fit._quantity, fit._observed) for k in view.axes()]


def gradient_panels(fit: Any, view: View) -> list[Panel]:
    """Needs `fit._gradient(axis, rows)`, the gradient's `Pointwise`."""
    panels = []
    for axis in view.axes():
        variable, levels = view.block.variables[axis], view.block.variables[axis].levels
        ylabel = f"Slope of {fit._quantity}"
        if levels:
            base = "the level below" if variable.kind == "ordered" else levels[0]
            ylabel = f"Difference from {base}"

        def curves(rows: Floats, axis: int = axis) -> dict[str, Prediction]:
            return {"": prediction_at(fit, partial(fit._gradient, axis), rows)}

        panels.append(slice_panel(view, axis, curves, ylabel, effect=True))
    return panels


def contour_panels(fit: Any, view: View) -> list[Panel]:
    block, held = view.block, view.held()
    measured = [k for k, variable in enumerate(block.variables) if variable.kind == "continuous"]
    axes = view.axes() if view.terms else measured[:2]
    if len(axes) != 2 or len(set(axes) & set(measured)) != 2:
        raise ValueError(
            "A contour needs two continuous terms; the model has "
            f"{[block.names[k] for k in measured]}. Choose them with terms=."
        )
    if (view.points or 0) > _MOST_CONTOUR_POINTS:
        raise ValueError(f"For a contour, points is at most {_MOST_CONTOUR_POINTS}.")
    x, y = (view.grid(axis, 60)[0] for axis in axes)
    rows = np.tile(held, (len(x) * len(y), 1))
    rows[:, axes] = np.column_stack([each.ravel() for each in np.meshgrid(x, y)])
    mean, outside = fit._estimate(rows), fit._extrapolated(rows)
    # A regression says nothing where there are no data; a density says that it is 0.
    blank = outside & (fit._observed is not None) & ~outside.all()

    def draw(ax: Axes) -> None:
        plots.contour(ax, x, y, np.where(blank, np.nan, mean).reshape(len(y), -1), fit._quantity)
        if view.data != "none":
            marks = block.values[plots.thinned(len(block.values), 1000)][:, axes].T
            ax.plot(*marks, ".", color="k", markersize=2, alpha=0.35, scalex=False, scaley=False)
        ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])

    estimates = pd.DataFrame({"mean": mean, "extrapolated": outside})
    table = pd.concat([block.decode(rows), estimates], axis=1)
    xlabel, ylabel = (block.names[axis] for axis in axes)
    return [Panel("contour", table, draw, xlabel, ylabel, view.held_note(held, axes))]


def criterion_panels(fit: Any, view: View) -> list[Panel]:
    """The selection criterion against each bandwidth, with the others as chosen."""
    problem, method, panels = fit.problem, fit._criterion_name(), []
    criterion, terms = problem.factory(method)(fit.choice.sample), fit.bandwidth.terms
    for k in view.axes([term.name for term in terms[: len(problem.dimensions)]]):
        dimension, term, count = problem.dimensions[k], terms[k], view.points or 21
        low, high = dimension.limits()
        if factor := isinstance(dimension, Categorical):
            grid = np.linspace(low, high, count)
        else:
            middle = min(term.value, 3 * dimension.sd) if term.status else term.value
            grid = np.clip(middle * np.geomspace(0.25, 4, count), low, high)
            grid = grid if fit.options.bwtype == "fixed" else grid.round()
        if factor or not term.status:
            grid = np.append(grid, term.value)
        grid = np.unique(grid.round() if isinstance(dimension, Neighbours) else grid)
        tried = np.tile(fit.choice.values, (len(grid), 1))
        tried[:, k] = grid
        values = np.array([criterion(each)[0] for each in tried])
        table = pd.DataFrame({"bandwidth": grid, "criterion": values, "chosen": grid == term.value})
        draw = partial(
            plots.criterion_curve, x=grid, y=values, chosen=term.value, logarithmic=not factor
        )
        note = f"Chosen: {term.value:.4g}" + (f" ({term.status})" if term.status else "")
        panels.append(Panel(term.name, table, draw, f"Bandwidth of {term.name}", method, note))
    return panels


def residual_panels(fit: Any, view: View) -> list[Panel]:
    """Residuals against the fit and against normal quantiles; or against the terms chosen."""
    defined = np.isfinite(fit._fitted)
    residuals, index = fit.resid.to_numpy()[defined], fit.dataset.index[defined]

    def cloud(name: str, x: Floats, levels: Sequence[object] = ()) -> Panel:
        shown = pd.Categorical.from_codes(x.astype(int), list(levels)) if levels else x
        table = pd.DataFrame({"x": shown, "resid": residuals}, index)
        draw = partial(plots.residual_cloud, x=x, residuals=residuals, levels=levels)
        return Panel(name, table, draw, name, "Residual", share_y=True)

    if view.terms:
        variables, rows = view.block.variables, view.block.values[defined]
        return [cloud(variables[k].name, rows[:, k], variables[k].levels) for k in view.axes()]
    order = np.argsort(residuals)
    expected = ndtri((np.arange(len(order)) + 0.5) / len(order))
    table = pd.DataFrame({"x": expected, "resid": residuals[order]}, index[order])
    draw = partial(plots.quantile_plot, expected=expected, observed=residuals[order])
    normal = Panel("Normal quantile", table, draw, "Normal quantile", "Residual", share_y=True)
    return [cloud("Fitted value", fit._fitted[defined]), normal]
