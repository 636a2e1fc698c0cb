"""The results of `npqreg`, and their fan chart."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from npreg.estimators.quantile.fit import QuantileFit
from npreg.fitting.fit import warn_if_undefined
from npreg.outputs.prediction import Prediction, Predictions
from npreg.outputs.tables import Header
from npreg.plots import drawing
from npreg.plots.drawing import Panel
from npreg.plots.panels import draw_data
from npreg.plots.view import View
from npreg.results.base import PlotKinds, computes
from npreg.results.kernel_means import ConditionalResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class QuantileResults(ConditionalResults[QuantileFit]):
    """The results of `npqreg`."""

    _title = "Kernel Quantile Regression Results"

    @property
    def tau(self) -> float | list[float]:
        """The probability that was asked for, or the list of them."""
        return list(self._fit.taus) if self._fit.several else self._fit.taus[0]

    @computes
    def predict(self, new: Any = None) -> pd.Series | pd.DataFrame:
        """The quantile at each row of `new`: a Series, or with several `tau` a column for each."""
        fit = self._fit
        columns = pd.Index(fit.taus, name="tau")
        if new is None:
            table = self._frame(lambda rows: fit.fitted_quantiles, None, columns)
        else:
            table = self._frame(fit.quantiles, new, columns)
        return table if fit.several else table.iloc[:, 0].rename(None)

    @property
    def resid(self) -> pd.Series | pd.DataFrame:
        """The response less the fitted quantiles."""
        return self.fittedvalues.rsub(self._fit.observed, axis=0)

    @computes
    def get_prediction(self, new: Any = None) -> Prediction | Predictions:  # type: ignore[override]
        """Quantiles with errors and intervals, by τ if there are several: see `summary_frame`."""
        if not self._fit.several:
            return super().get_prediction(new)
        targets = {tau: partial(self._fit.pointwise_quantile, tau) for tau in self._fit.taus}
        return self._predictions("tau", targets, self._rows(new))

    def _header(self) -> Header:
        return [*super()._header(), ("Quantiles", ", ".join(f"{tau:g}" for tau in self._fit.taus))]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        warn_if_undefined(self._fit.fitted_quantiles)
        share_below, check_loss = self._fit.calibration()
        stubs = [f"tau = {tau:g}" for tau in self._fit.taus]
        table = pd.DataFrame({"share below": share_below, "check loss": check_loss}, stubs)
        return [*super()._tables(alpha), table]

    def _plot_kinds(self) -> PlotKinds[QuantileFit]:
        return super()._plot_kinds() | {"fan": _fan_panels}


def _fan_panels(fit: QuantileFit, view: View) -> list[Panel]:
    """Quantiles without their intervals, shaded from the outermost pair inward."""
    return [_fan_panel(fit, view, axis) for axis in view.axes()]


def _fan_panel(fit: QuantileFit, view: View, axis: int) -> Panel:
    block = view.block
    grid, levels = view.grid(axis)
    rows = view.along(axis, grid)
    taus = pd.Index(fit.taus, name="tau")
    fan = pd.DataFrame(fit.quantiles(rows), columns=taus).sort_index(axis=1)

    def draw(ax: "Axes") -> None:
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
        shown = (column >= grid[0]) & (column <= grid[-1])
        draw_data(ax, view, axis, grid, bool(levels), fit.observed, shown)

    name, note = block.names[axis], view.held_note(rows[0], [axis])
    table = pd.concat([block.decode(rows), fan], axis=1)
    return Panel(name, table, draw, name, fit.quantity, note, share_y=True)
