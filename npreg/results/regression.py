"""The results of any regression that is a linear smoother."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from npreg.common import chosen_names
from npreg.fitting.margins import MOST_ESTIMATES
from npreg.fitting.regression import RegressionFit
from npreg.outputs.coefficients import CoefficientResults, Estimates
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Predictions
from npreg.outputs.tables import Header
from npreg.plots.regression import gradient_panels, residual_panels
from npreg.results.base import PlotKinds, Results, computes

FitType = TypeVar("FitType", bound=RegressionFit, covariant=True)

_MOST_WEIGHTS = 2**28  # 2 GiB of them


class RegressionResults(Results[FitType], CoefficientResults):
    """A fitted regression. `params` are its average marginal effects.

    A subclass whose fit reports other `estimates` replaces `_estimate_tables` and
    `_estimate_notes`.
    """

    _title = "Regression Results"

    @cached_property
    @computes
    def estimates(self) -> Estimates:
        """`params`, with their covariance and degrees of freedom."""
        return self._fit.estimates

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted values."""
        return self._fit.observed - self.fittedvalues

    @property
    @computes
    def rsquared(self) -> float:
        """np's R²: the squared correlation of y and the fit, both taken about the mean of y."""
        return self._fit.rsquared

    @property
    @computes
    def rsquared_adj(self) -> float:
        """1 − (1 − R²)(n − 1)/(n − df)."""
        return self._fit.rsquared_adj

    @property
    @computes
    def df_model(self) -> float:
        """The effective degrees of freedom: the trace of the smoother."""
        return self._fit.df_model

    @property
    def df_resid(self) -> float:
        """The number of rows less `df_model`. Intervals take their own from `estimates.df`."""
        return self.nobs - self.df_model

    @computes
    def smoother_weights(self, new: Any) -> pd.DataFrame:
        """The weights l_j in m̂(x) = Σ l_j·y_j: a row per row of `new`, a column per sample row."""
        rows = self._rows(new)
        if len(rows.index) * self.nobs > _MOST_WEIGHTS:
            raise ValueError(
                f"{len(rows.index):,} × {self.nobs:,} weights are too many; ask for fewer rows."
            )
        return rows.frame(self._fit.smoother_weights, self._fit.dataset.index)

    @property
    @computes
    def gradients(self) -> pd.DataFrame:
        """At each row: slopes, a level less the first, or an ordered level less the one below."""
        return self._frame(lambda rows: self._fit.gradients, None, self._fit.gradient_names)

    @computes
    def get_gradients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """`gradients` at new rows with their intervals, by term: see `summary_frame`."""
        names = self._fit.gradient_names
        targets = {
            name: partial(self._fit.pointwise_gradient, names.index(name))
            for name in chosen_names("terms", terms, names)
        }
        return self._predictions("term", targets, self._rows(new))

    @computes
    def margins(
        self,
        at: Mapping[str, Any] | None = None,
        over: str | Sequence[str] | pd.Series | None = None,
        dydx: bool | str | Iterable[str] = False,
    ) -> Margins:
        """Average predictions, or with `dydx` average effects, over the sample.

        Parameters
        ----------
        at
            Values to give columns in every row: `{"educ": [12, 16]}`. All combinations are used.
        over
            Groups to average within: names of the model's columns, or a Series.
        dydx
            True for every effect, or the terms or columns wanted. A column moves through every
            term that uses it.

        Returns
        -------
        Margins
            The averages, with `params`, `conf_int()`, `t_test` and `contrasts()`.
        """
        if dydx is None or isinstance(dydx, bool | np.bool_):
            effects = self._fit.effects() if dydx else {}
        else:
            effects = self._fit.effects(dydx)
        return self._fit.margins(effects, at, over)

    def _header(self) -> Header:
        return [*super()._header(), ("R-squared", self.rsquared), ("Effective Df", self.df_model)]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        tables = [*self._estimate_tables(alpha), *super()._tables(alpha)]
        return [table for table in tables if len(table)]

    def _notes(self) -> list[str]:
        return [*self._estimate_notes(), *super()._notes()]

    def _estimate_tables(self, alpha: float) -> list[pd.DataFrame]:
        """The tables that come before the bandwidths."""
        if len(self._fit.effects()) > MOST_ESTIMATES:
            return []
        return [self.estimates.table(alpha).rename_axis("avg. effect")]

    def _estimate_notes(self) -> list[str]:
        """The notes on those tables."""
        if len(self._fit.effects()) > MOST_ESTIMATES:
            return ["There are too many effects to list; use margins(dydx=...)."]
        return list(self._fit.average_effects.notes)

    def _plot_kinds(self) -> PlotKinds[FitType]:
        return super()._plot_kinds() | {"residuals": residual_panels, "gradient": gradient_panels}
