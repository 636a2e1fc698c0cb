"""The panels that any results can draw, each a function of the results and a `View`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from npreg.bandwidths.dimensions import Categorical
from npreg.bandwidths.neighbours import Neighbours
from npreg.common import Floats
from npreg.fitting.bandwidths import lowest_searched
from npreg.outputs.prediction import Prediction
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.view import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curves = Callable[[Floats], Mapping[str, Prediction]]
_MOST_CONTOUR_POINTS = 300


def slice_panel(
    view: View,
    axis: int,
    curves: Curves,
    ylabel: str,
    response: Floats | None = None,
    effect: bool = False,
) -> Panel:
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
            drawing.level_points(ax, levels, frames)
        else:
            drawing.curves(ax, grid, frames)
        if effect:
            drawing.reference_line(ax)
        if shown == "scatter" and response is not None:
            x = drawing.jittered(np.searchsorted(grid, column).astype(float)) if levels else column
            drawing.scatter(ax, x, response)
        elif shown != "none" and not levels:
            drawing.rug(ax, column)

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
        drawing.contour(ax, x, y, np.where(blank, np.nan, mean).reshape(len(y), -1), fit._quantity)
        if view.data != "none":
            marks = block.values[drawing.thinned(len(block.values), 1000)][:, axes].T
            ax.plot(*marks, ".", color="k", markersize=2, alpha=0.35, scalex=False, scaley=False)
        ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])

    estimates = pd.DataFrame({"mean": mean, "extrapolated": outside})
    table = pd.concat([block.decode(rows), estimates], axis=1)
    xlabel, ylabel = (block.names[axis] for axis in axes)
    return [Panel("contour", table, draw, xlabel, ylabel, view.held_note(held, axes))]


def criterion_panels(fit: Any, view: View) -> list[Panel]:
    """The selection criterion against each bandwidth, with the others as chosen."""
    problem, method, panels = fit.problem, fit._criterion_name(), []
    criterion, terms = problem.factory(method)(fit.choice.searched), fit.bandwidth.terms
    for k in view.axes([term.name for term in terms[: len(problem.dimensions)]]):
        dimension, term, count = problem.dimensions[k], terms[k], view.points or 21
        low, high = dimension.limits()
        low = max(low, lowest_searched(problem, fit.choice, k))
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
            drawing.criterion_curve, x=grid, y=values, chosen=term.value, logarithmic=not factor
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
        draw = partial(drawing.residual_cloud, x=x, residuals=residuals, levels=levels)
        return Panel(name, table, draw, name, "Residual", share_y=True)

    if view.terms:
        variables, rows = view.block.variables, view.block.values[defined]
        return [cloud(variables[k].name, rows[:, k], variables[k].levels) for k in view.axes()]
    order = np.argsort(residuals)
    expected = ndtri((np.arange(len(order)) + 0.5) / len(order))
    table = pd.DataFrame({"x": expected, "resid": residuals[order]}, index[order])
    draw = partial(drawing.quantile_plot, expected=expected, observed=residuals[order])
    normal = Panel("Normal quantile", table, draw, "Normal quantile", "Residual", share_y=True)
    return [cloud("Fitted value", fit._fitted[defined]), normal]
