"""The panels of a regression: its gradients and its residuals."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtri

from npreg.common import Floats
from npreg.fitting.fit import warn_if_undefined
from npreg.fitting.regression import RegressionFit
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import slice_panel
from npreg.plots.view import View


def gradient_panels(fit: RegressionFit, view: View) -> list[Panel]:
    """The slope or contrast along each term."""
    panels = []
    for axis in view.axes():
        variable = view.block.variables[axis]
        if variable.kind == "continuous":
            ylabel = f"Slope of {fit.quantity}"
        elif variable.kind == "ordered":
            ylabel = "Difference from the level below"
        else:
            ylabel = f"Difference from {variable.levels[0]}"
        curves = {"": partial(fit.pointwise_effect, axis)}
        panels.append(slice_panel(fit, view, axis, curves, ylabel, effect=True))
    return panels


def residual_panels(fit: RegressionFit, view: View) -> list[Panel]:
    """Residuals against the fit and against normal quantiles; or against the terms chosen."""
    fit.warn_of_doubts()
    defined = np.isfinite(warn_if_undefined(fit.fitted))
    residuals = (fit.observed - fit.fitted)[defined]
    index = fit.dataset.index[defined]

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
    return [cloud("Fitted value", fit.fitted[defined]), normal]
