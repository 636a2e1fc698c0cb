"""The panels of a conditional estimate: its gradients, and a heat map over the outcome."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from npreg.fitting.conditional import ConditionalFit
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import marks_on_a_map, slice_panel
from npreg.plots.view import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CELLS_A_SIDE = 300


def _given_axes(fit: ConditionalFit, view: View) -> list[int]:
    """The places in the fit's rows of the chosen conditioning variables."""
    axes = list(fit.given_axes.values())
    return [axes[k] for k in view.axes(fit.given.names)]


def gradient_panels(fit: ConditionalFit, view: View) -> list[Panel]:
    """The gradient along each conditioning variable."""
    panels = []
    for axis in _given_axes(fit, view):
        curves = {
            "" if tau is None else f"τ = {tau:g}": partial(fit.pointwise_of, estimand, axis=axis)
            for tau, estimand in fit.by_tau.items()
        }
        panels.append(slice_panel(fit, view, axis, curves, "Gradient", effect=True))
    return panels


def heat_panels(fit: ConditionalFit, view: View) -> list[Panel]:
    """The first outcome against each conditioning variable, blank where there are no data."""
    if (view.points or 0) > _MOST_CELLS_A_SIDE:
        raise ValueError(f"For a heat map, points is at most {_MOST_CELLS_A_SIDE}.")
    return [_heat_panel(fit, view, axis) for axis in _given_axes(fit, view)]


def _heat_panel(fit: ConditionalFit, view: View, axis: int) -> Panel:
    block = view.block
    x, x_levels = view.grid(axis)
    y, y_levels = view.grid(0)
    rows = view.along(axis, np.tile(x, len(y)))
    rows[:, 0] = np.repeat(y, len(x))
    mean, outside = fit.estimate(rows), fit.extrapolated(rows)

    def draw(ax: Axes) -> None:
        places = [
            np.arange(len(g)) if levels else g for g, levels in ((x, x_levels), (y, y_levels))
        ]
        shown = np.where(outside & ~outside.all(), np.nan, mean).reshape(len(y), -1)
        mesh = ax.pcolormesh(*places, shown, cmap="viridis", vmin=0, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax).set_label(fit.quantity, parse_math=False)
        for levels, side in ((x_levels, "x"), (y_levels, "y")):
            if levels:
                drawing.level_ticks(ax, levels, side)
        if view.data == "scatter" and not (x_levels or y_levels):
            marks = marks_on_a_map(block, [axis, 0])
            ax.plot(*marks, ".", color="w", markersize=2, alpha=0.5, scalex=False, scaley=False)

    estimates = pd.DataFrame({"mean": mean, "extrapolated": outside})
    name, note = block.names[axis], view.held_note(rows[0], [0, axis])
    table = pd.concat([block.decode(rows), estimates], axis=1)
    return Panel(name, table, draw, name, block.names[0], note)
