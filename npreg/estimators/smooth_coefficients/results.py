"""The results of `npscoef`, and the plot of its coefficients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from npreg.common import check_choice, chosen_names
from npreg.estimators.smooth_coefficients.fit import SmoothCoefficientFit
from npreg.outputs.prediction import Predictions
from npreg.plots.drawing import MOST_PANELS, Panel
from npreg.plots.panels import slice_panel
from npreg.plots.view import View
from npreg.results.base import PlotKinds, computes
from npreg.results.regression import RegressionResults


class SmoothCoefficientResults(RegressionResults[SmoothCoefficientFit]):
    """The results of `npscoef`; `params` are the population averages of the coefficients.

    Its default plot shows each coefficient against each z, in its band.
    """

    _title = "Smooth Coefficient Regression Results"

    @property
    @computes
    def coefficients(self) -> pd.DataFrame:
        """β(z) at each row of the sample, the intercept first."""
        return self._frame(self._fit.coefficients, None, list(self._fit.outputs))

    @computes
    def get_coefficients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """β(z) with its intervals, by coefficient: see `summary_frame`. `new` needs only z."""
        fit = self._fit
        z = self._rows(new, fit.dataset.parts[0])
        targets = {
            name: partial(fit.pointwise_output, fit.outputs[name])
            for name in chosen_names("terms", terms, list(fit.outputs))
        }
        return self._predictions("term", targets, replace(z, values=fit.with_any_x(z.values)))

    def _estimate_tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.estimates.table(alpha).rename_axis("avg. coef.")]

    def _estimate_notes(self) -> list[str]:
        _, doubts = self._fit.average_coefficients
        return [self._fit.correction_note, *doubts]

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if count := self._fit.plain_inference.sandwich.stabilised:
            notes.append(
                f"At {count} rows x varied too little among the neighbours for every coefficient, "
                "and some moved toward 0."
            )
        return notes

    def _plot_kinds(self) -> PlotKinds[SmoothCoefficientFit]:
        return {"coefficients": _coefficient_panels, **super()._plot_kinds()}


def _coefficient_panels(fit: SmoothCoefficientFit, view: View) -> list[Panel]:
    """Each coefficient along each variable of z. `terms` may name either, or both."""
    z, terms = fit.dataset.parts[0], view.terms or ()
    for term in terms:
        check_choice("terms", term, [*z.names, *fit.outputs])
    names = [term for term in terms if term in fit.outputs] or list(fit.outputs)
    view = replace(view, block=z, terms=[term for term in terms if term in z.names] or None)
    if len(names) * len(view.axes()) > MOST_PANELS:
        raise ValueError(f"A plot has at most {MOST_PANELS} panels. Choose with terms=.")

    panels = []
    for name, axis in product(names, view.axes()):
        is_slope = name != "Intercept"
        label = f"Coefficient of {name}" if is_slope else name
        curves = {"": partial(fit.pointwise_output, fit.outputs[name])}
        panel = slice_panel(
            fit, view, axis, curves, label, effect=is_slope, completed=fit.with_any_x
        )
        panels.append(replace(panel, name=f"{name} | {panel.name}", share_y=False))
    return panels
