"""The results of `crs`."""

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.estimators.splines.fit import SplineFit
from npreg.outputs.tables import Header
from npreg.results.base import PlotKinds
from npreg.results.regression import RegressionResults


class SplineResults(RegressionResults[SplineFit]):
    """The results of `crs`; `params` are the average marginal effects."""

    _title = "Regression Spline Results"

    @property
    def basis(self) -> str:
        """``"additive"`` or ``"tensor"``."""
        return self._fit.model.settings["basis"]

    @property
    def degree(self) -> pd.Series:
        """The degree of each continuous variable; 0 if it was left out."""
        return pd.Series(self._fit.model.settings["degree"], dtype=int, name="degree")

    @property
    def segments(self) -> pd.Series:
        """The number of segments of each continuous variable, before tied knots are merged."""
        return pd.Series(self._fit.model.settings["segments"], dtype=int, name="segments")

    @property
    def knots(self) -> dict[str, Floats]:
        """The inner knots of each variable in the spline."""
        names, splines = self._fit.block.names, self._fit.smoother.basis.splines
        return {names[spline.axis]: np.array(spline.breaks[1:-1]) for spline in splines}

    def _header(self) -> Header:
        first, *rest = super()._header()
        return [first, ("Basis", self.basis), *rest]

    def _estimate_tables(self, alpha: float) -> list[pd.DataFrame]:
        return [*super()._estimate_tables(alpha), pd.concat([self.degree, self.segments], axis=1)]

    def _plot_kinds(self) -> PlotKinds[SplineFit]:
        kinds = super()._plot_kinds()
        if not self._fit.kernel:  # without factors there is no bandwidth to vary
            del kinds["criterion"]
        return kinds
