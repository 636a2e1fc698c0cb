"""Plots of distributions, conditional densities and quantiles."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.outputs.prediction import Prediction
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import fit_panels, prediction_at, slice_panel
from npreg.plots.view import View
from npreg.smoothing.kernel_means.summaries import empirical_distribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STEPS = 2000
_MOST_CELLS_A_SIDE = 300


def _along(view: View, axis: int, grid: Floats) -> Floats:
    rows = np.tile(view.held(), (len(grid), 1))
    rows[:, axis] = grid
    return rows


def distribution_panels(fit: Any, view: View) -> list[Panel]:
    """The smooth estimate, over the empirical one."""
    empirical = partial(empirical_distribution, fit.choice.sample)

    def with_steps(panel: Panel, axis: int) -> Panel:
        (grid, levels), column = view.grid(axis), view.block.values[:, axis]
        jumps = np.unique(column[(column >= grid[0]) & (column <= grid[-1])])
        jumps = np.union1d(jumps[:: -(-len(jumps) // _MOST_STEPS) or 1], grid[[0, -1]])

        def draw(ax: Axes) -> None:
            panel.draw(ax)
            x, heights = (
                np.arange(len(jumps)) if levels else jumps,
                empirical(_along(view, axis, jumps)),
            )
            style: dict[str, Any] = {
                "color": drawing.COLOURS[1],
                "linewidth": 0.9,
                "label": "Empirical",
            }
            ax.step(x, heights, where="post", zorder=2.5, **style)
            drawing.legend(ax)

        frame = panel.frame.assign(ecdf=empirical(_along(view, axis, grid)))
        return replace(panel, frame=frame, draw=draw)

    return list(map(with_steps, fit_panels(fit, view), view.axes()))


def _given_axes(fit: Any, view: View) -> list[int]:
    names = fit.dataset.parts[0].names
    return [len(view.block.names) - len(names) + k for k in view.axes(names)]


def gradient_panels(fit: Any, view: View) -> list[Panel]:
    """The gradient along each conditioning variable."""

    def curves(axis: int, rows: Floats) -> dict[str, Prediction]:
        return {
            "" if tau is None else f"τ = {tau:g}": prediction_at(
                fit, partial(fit._intervals, estimator, axis=axis), rows
            )
            for tau, estimator in fit._estimators.items()
        }

    return [
        slice_panel(view, axis, partial(curves, axis), "Gradient", effect=True)
        for axis in _given_axes(fit, view)
    ]


def heat_panels(fit: Any, view: View) -> list[Panel]:
    """The first outcome against each conditioning variable, blank where there are no data."""
    if (view.points or 0) > _MOST_CELLS_A_SIDE:
        raise ValueError(f"For a heat map, points is at most {_MOST_CELLS_A_SIDE}.")
    return [_heat_panel(fit, view, axis) for axis in _given_axes(fit, view)]


def _heat_panel(fit: Any, view: View, axis: int) -> Panel:
    block, ((x, x_levels), (y, y_levels)) = view.block, (view.grid(k) for k in (axis, 0))
    rows = _along(view, axis, np.tile(x, len(y)))
    rows[:, 0] = np.repeat(y, len(x))
    mean, outside = fit._estimate(rows), fit._extrapolated(rows)

    def draw(ax: Axes) -> None:
        places = [
            np.arange(len(g)) if levels else g for g, levels in ((x, x_levels), (y, y_levels))
        ]
        shown = np.where(outside & ~outside.all(), np.nan, mean).reshape(len(y), -1)
        mesh = ax.pcolormesh(*places, shown, cmap="viridis", vmin=0, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax).set_label(fit._quantity, parse_math=False)
        for levels, side in ((x_levels, "x"), (y_levels, "y")):
            if levels:
                drawing.level_ticks(ax, levels, side)
        if view.data == "scatter" and not (x_levels or y_levels):
            marks = block.values[drawing.thinned(len(block.values), 1000)][:, [axis, 0]].T
            ax.plot(*marks, ".", color="w", markersize=2, alpha=0.5, scalex=False, scaley=False)

    estimates = pd.DataFrame({"mean": mean, "extrapolated": outside})
    name, note = block.names[axis], view.held_note(rows[0], [0, axis])
    table = pd.concat([block.decode(rows), estimates], axis=1)
    return Panel(name, table, draw, name, block.names[0], note)


def fan_panels(fit: Any, view: View) -> list[Panel]:
    """Quantiles without their intervals, shaded from the outermost pair inward."""
    return [_fan_panel(fit, view, axis) for axis in view.axes()]


def _fan_panel(fit: Any, view: View, axis: int) -> Panel:
    block, (grid, levels) = view.block, view.grid(axis)
    rows = _along(view, axis, grid)
    fan = pd.DataFrame(fit._quantiles(rows), columns=fit._taus).sort_index(axis=1)

    def draw(ax: Axes) -> None:
        x, column = np.arange(len(grid)) if levels else grid, block.values[:, axis]
        colour = drawing.COLOURS[0]
        for k in range(fan.shape[1] // 2):
            ax.fill_between(x, fan.iloc[:, k], fan.iloc[:, -1 - k], color=colour, alpha=0.16, lw=0)
        for tau, curve in fan.items():
            ax.plot(x, curve, color=colour, linewidth=1.8 if tau == 0.5 else 0.8)
            end = x[-1], curve.iloc[-1]
            ax.annotate(f"{tau:g}", end, (3, 0), textcoords="offset points", va="center", size=8)
        if levels:
            drawing.level_ticks(ax, levels)
        if view.data == "scatter" or (view.data == "auto" and len(block.names) == 1):
            shown = (column >= grid[0]) & (column <= grid[-1])
            places = (
                drawing.jittered(np.searchsorted(grid, column).astype(float)) if levels else column
            )
            drawing.scatter(ax, places[shown], fit._observed[shown])
        elif view.data != "none" and not levels:
            drawing.rug(ax, column)

    name, note = block.names[axis], view.held_note(rows[0], [axis])
    table = pd.concat([block.decode(rows), fan], axis=1)
    return Panel(name, table, draw, name, fit._quantity, note, share_y=True)
