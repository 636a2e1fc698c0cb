"""The panels that any fit can draw, each a function of the fit and a `View`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import Categorical
from npreg.bandwidths.neighbours import Neighbours
from npreg.common import Bools, Floats
from npreg.data import Block, NewRows
from npreg.fitting.bandwidths import lowest_searched
from npreg.fitting.fit import Fit, Target
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.view import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CONTOUR_POINTS = 60
_MOST_CONTOUR_POINTS = 300
_MOST_MARKS_ON_A_MAP = 1000
_CRITERION_POINTS = 21
_CRITERION_RANGE = 4.0  # a bandwidth is varied by this factor each way
_WIDEST_SHOWN = 3  # standard deviations, which stand in for a bandwidth without limit


def fit_panels(fit: Fit, view: View) -> list[Panel]:
    """The estimate along each term."""
    return [
        slice_panel(fit, view, axis, fit.curves(), fit.quantity, fit.observed)
        for axis in view.axes()
    ]


def slice_panel(
    fit: Fit,
    view: View,
    axis: int,
    curves: Mapping[str, Target],
    ylabel: str,
    response: Floats | None = None,
    effect: bool = False,
    completed: Callable[[Floats], Floats] = np.asarray,
) -> Panel:
    """Estimates along one term with the rest held fixed. An `effect` has its own scale and a 0.

    If the view has only some of the fit's variables, `completed` makes its rows into the fit's.
    """
    block = view.block
    grid, levels = view.grid(axis)
    rows = view.along(axis, grid)
    points = NewRows.coded(completed(rows))
    frames = {
        name: fit.prediction(target, points).summary_frame(view.alpha, view.uniform)
        for name, target in curves.items()
    }

    def draw(ax: Axes) -> None:
        if levels:
            drawing.level_points(ax, levels, frames)
        else:
            drawing.curves(ax, grid, frames)
        if effect:
            drawing.reference_line(ax)
        draw_data(ax, view, axis, grid, bool(levels), response)

    tables = {name: pd.concat([block.decode(rows), f], axis=1) for name, f in frames.items()}
    table = tables[""] if "" in tables else pd.concat(tables, names=["curve"]).reset_index("curve")
    name, note = block.names[axis], view.held_note(rows[0], [axis])
    return Panel(name, table, draw, name, ylabel, note, share_y=not effect)


def draw_data(
    ax: Axes,
    view: View,
    axis: int,
    grid: Floats,
    by_level: bool,
    response: Floats | None,
    shown: Bools | slice = slice(None),
) -> None:
    """The sample along a term: a scatter of the responses at the rows `shown`, or a rug."""
    column, marks = view.block.values[:, axis], view.data
    if marks == "auto":  # with other terms held fixed, the raw responses are not about this curve
        marks = "scatter" if len(view.block.names) == 1 else "rug"
    if marks == "scatter" and response is not None:
        x = drawing.jittered(np.searchsorted(grid, column).astype(float)) if by_level else column
        drawing.scatter(ax, x[shown], response[shown])
    elif marks != "none" and not by_level:
        drawing.rug(ax, column)


def contour_panels(fit: Fit, view: View) -> list[Panel]:
    """The estimate over two continuous terms."""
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
    x, y = (view.grid(axis, _CONTOUR_POINTS)[0] for axis in axes)
    rows = np.tile(held, (len(x) * len(y), 1))
    rows[:, axes] = np.column_stack([each.ravel() for each in np.meshgrid(x, y)])
    mean, outside = fit.estimate(rows), fit.extrapolated(rows)
    # A regression says nothing where there are no data; a density says that it is 0.
    blank = outside & (fit.observed is not None) & ~outside.all()

    def draw(ax: Axes) -> None:
        drawing.contour(ax, x, y, np.where(blank, np.nan, mean).reshape(len(y), -1), fit.quantity)
        if view.data != "none":
            marks = marks_on_a_map(block, axes)
            ax.plot(*marks, ".", color="k", markersize=2, alpha=0.35, scalex=False, scaley=False)
        ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])

    estimates = pd.DataFrame({"mean": mean, "extrapolated": outside})
    table = pd.concat([block.decode(rows), estimates], axis=1)
    xlabel, ylabel = (block.names[axis] for axis in axes)
    return [Panel("contour", table, draw, xlabel, ylabel, view.held_note(held, axes))]


def marks_on_a_map(block: Block, axes: Sequence[int]) -> Floats:
    """The two coordinates of as many sample rows as a map can show."""
    return block.values[drawing.thinned(len(block.values), _MOST_MARKS_ON_A_MAP)][:, axes].T


def criterion_panels(fit: Fit, view: View) -> list[Panel]:
    """The selection criterion against each bandwidth, with the others as chosen."""
    method, panels = fit.criterion_name, []
    criterion = fit.model.criterion(method, fit.selection.searched)
    for k in view.axes([variable.name for variable in fit.model.variables]):
        term = fit.bandwidth.terms[k]
        grid = _bandwidth_grid(fit, k, view.points or _CRITERION_POINTS)
        tried = np.tile(fit.selection.values, (len(grid), 1))
        tried[:, k] = grid
        values = np.array([criterion(bandwidths)[0] for bandwidths in tried])
        table = pd.DataFrame({"bandwidth": grid, "criterion": values, "chosen": grid == term.value})
        draw = partial(
            drawing.criterion_curve,
            x=grid,
            y=values,
            chosen=term.value,
            logarithmic=term.kind == "continuous",
        )
        note = f"Chosen: {term.value:.4g}" + (f" ({term.status})" if term.status else "")
        panels.append(Panel(term.name, table, draw, f"Bandwidth of {term.name}", method, note))
    return panels


def _bandwidth_grid(fit: Fit, k: int, points: int) -> Floats:
    """Values of bandwidth k that the search could have taken, with the chosen one if finite."""
    dimension, term = fit.model.dimensions[k], fit.bandwidth.terms[k]
    low, high = dimension.limits()
    low = max(low, lowest_searched(fit.model, fit.selection, k))
    if isinstance(dimension, Categorical):
        return np.union1d(np.linspace(low, high, points), term.value)
    middle = min(term.value, _WIDEST_SHOWN * dimension.sd) if term.status else term.value
    grid = np.clip(middle * np.geomspace(1 / _CRITERION_RANGE, _CRITERION_RANGE, points), low, high)
    if not term.status:
        grid = np.append(grid, term.value)
    return np.unique(grid.round() if isinstance(dimension, Neighbours) else grid)
