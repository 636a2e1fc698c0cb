"""The results of `npindex`, and the plot of its link."""

from dataclasses import replace

import pandas as pd

from npreg.common import Floats, check_fraction
from npreg.estimators.single_index.fit import SingleIndexFit
from npreg.inference.classification import accuracy, mcfadden, recalls
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Pointwise
from npreg.outputs.tables import Header
from npreg.plots.drawing import Panel
from npreg.plots.panels import slice_panel
from npreg.plots.view import View
from npreg.results.base import PlotKinds, computes
from npreg.results.regression import RegressionResults


class SingleIndexResults(RegressionResults[SingleIndexFit]):
    """The results of `npindex`; `params` are β, and `get_margeff()` the average effects.

    `gradients` are m̂′(x′β)·β for each column of the index, dummies included, as in np.
    """

    _title = "Single Index Regression Results"

    @property
    def method(self) -> str:
        """``"ichimura"`` or ``"kleinspady"``."""
        return self._fit.method

    @property
    def beta(self) -> pd.Series:
        """The coefficients, without the work of their standard errors."""
        return pd.Series(self._fit.beta)

    @property
    def index_values(self) -> pd.Series:
        """x′β at each row of the sample."""
        fit = self._fit
        return pd.Series(fit.sample.x.rows[:, 0], fit.dataset.index, name="index", copy=True)

    @computes
    def get_margeff(self) -> Margins:
        """Population average marginal effects: slopes, and contrasts for factors."""
        return self._fit.average_effects

    @computes
    def confusion_matrix(self, threshold: float = 0.5) -> pd.DataFrame:
        """Weighted counts of a binary outcome (rows) by whether its fit exceeds `threshold`."""
        check_fraction("threshold", threshold)
        outcomes = pd.Index([0, 1])
        counts = self._fit.confusion(threshold)
        return pd.DataFrame(counts, outcomes.rename("actual"), outcomes.rename("predicted"))

    def classification(self, threshold: float = 0.5) -> pd.Series:
        """Shares classified correctly: of all rows, of 1s and of 0s; and np's McFadden measure."""
        shares = self.confusion_matrix(threshold).to_numpy() / self.nobs
        specificity, sensitivity = recalls(shares)
        measures = {
            "accuracy": accuracy(shares),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "mcfadden": mcfadden(shares),
        }
        return pd.Series(measures)

    def _header(self) -> Header:
        header = super()._header()
        if self._fit.is_binary:
            header.append(("Correctly Classified", self.classification()["accuracy"]))
        return header

    def _estimate_tables(self, alpha: float) -> list[pd.DataFrame]:
        effects = self.get_margeff().summary_frame(alpha).rename_axis("avg. effect")
        return [self.estimates.table(alpha), effects]

    def _estimate_notes(self) -> list[str]:
        return [
            f"The coefficient of {self.beta.index[0]} is fixed at 1.",
            *self._fit.doubts_about(self.estimates),
            *self.get_margeff().notes,
        ]

    def _plot_kinds(self) -> PlotKinds[SingleIndexFit]:
        return super()._plot_kinds() | {"link": _link_panels}


def _link_panels(fit: SingleIndexFit, view: View) -> list[Panel]:
    """m against the index, as a kernel regression that takes β as known."""
    if view.terms or view.at:
        raise ValueError("The link is a function of the index alone, so it takes no terms or at.")
    link = fit.link

    def pointwise(rows: Floats) -> Pointwise:
        return fit.within_bounds(link.pointwise(rows))

    view = replace(view, block=link.block)
    return [slice_panel(link, view, 0, {"": pointwise}, fit.quantity, fit.observed)]
