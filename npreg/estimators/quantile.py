"""Kernel quantile regression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.data import build_dataset
from npreg.estimators.conditional import DISTRIBUTION_CRITERIA
from npreg.estimators.density.model import read_shares
from npreg.estimators.distribution import DISTRIBUTION_RULES
from npreg.fitting.bandwidths import choose
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.kernel_means import GradientResults, outcome_problem
from npreg.fitting.options import SharedOptions, read_options
from npreg.inference.kernel_means import KernelEstimate
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.plots.conditional import fan_panels
from npreg.plots.panels import prediction_at
from npreg.plots.view import PlotKind
from npreg.results.base import Header, computes
from npreg.smoothing.kernel_means.quantiles import KernelQuantile


def npqreg(
    formula: str,
    data: Any,
    *,
    tau: float | Sequence[float] = 0.5,
    **options: Unpack[SharedOptions],
) -> QuantileResults:
    """Conditional quantiles of a continuous response: the y at which F̂(y | x) = τ.

    F̂ is the estimate of `npcdist`, whose bandwidths and options apply. All quantiles come from
    the one F̂, so they never cross. With several `tau`, results have a column for each.

    Examples
    --------
    >>> data = {"y": [0, 1, 2], "x": [0, 1, 2]}
    >>> npqreg("y ~ x", data, tau=[0.25, 0.5], bws=[1, 1]).predict({"x": [1]}).round(2)
    tau  0.25  0.50
    0    0.14   1.0
    """
    shares = read_shares("tau", tau)
    if len(set(shares)) < len(shares):
        raise ValueError(f"tau repeats a value: {tau!r}.")
    checked, data_options = read_options("npqreg", options)
    dataset = build_dataset(formula, data, response="any", **data_options)
    if (response := dataset.response.variables[0]).kind != "continuous":
        raise ValueError(
            f"npqreg needs a continuous response, but {response.name!r} is a factor. Use npcdens "
            "and its quantile method, or npconmode."
        )
    check_not_collinear(dataset, checked)
    problem = outcome_problem(
        "npqreg", dataset, checked, DISTRIBUTION_CRITERIA, DISTRIBUTION_RULES, cumulated=True
    )
    fit = QuantileResults(dataset, checked, problem, choose(problem, checked, dataset.index))
    fit.tau = shares.tolist() if np.ndim(tau) else float(shares[0])
    return fit


class QuantileResults(GradientResults):
    """The results of `npqreg`."""

    estimator, title, operator = "npqreg", "Kernel Quantile Regression Results", "integral"
    tau: float | list[float]

    @property
    def _taus(self) -> pd.Index:
        return pd.Index(np.atleast_1d(self.tau), name="tau")

    @property
    def _estimators(self) -> dict[Any, KernelEstimate]:
        several = isinstance(self.tau, list)
        return {tau if several else None: KernelQuantile(self._mean, tau) for tau in self._taus}

    def _quantiles(self, rows: Floats) -> Floats:
        """Sorted across τ, since F̂ need not be monotone under a higher-order kernel."""
        found = np.column_stack([each.estimate(rows) for each in self._estimators.values()])
        return np.sort(found, axis=1)[:, self._taus.argsort().argsort()]

    def _estimate(self, rows: Floats) -> Floats:
        """The quantile nearest the median, for the plots that show only one."""
        return self._quantiles(rows)[:, np.abs(self._taus.to_numpy() - 0.5).argmin()]

    @cached_property
    @computes
    def _fitted_table(self) -> pd.DataFrame:
        return self._table(None, self._quantiles, self._taus)

    @computes
    def predict(self, new: Any = None) -> Any:
        """The quantile at each row of `new`: a Series, or with several `tau` a column for each."""
        table = self._fitted_table if new is None else self._table(new, self._quantiles, self._taus)
        return table.copy() if isinstance(self.tau, list) else table.iloc[:, 0].rename(None)

    @property
    def resid(self) -> pd.Series | pd.DataFrame:
        """The response less the fitted quantiles."""
        return self.fittedvalues.rsub(self._observed, axis=0)

    def _of_tau(self, tau: float, rows: Floats) -> Pointwise:
        found = self._intervals(KernelQuantile(self._mean, tau), rows)
        if self.options.ckerorder == 2:
            return found
        return replace(found, mean=self._quantiles(rows)[:, self._taus.get_loc(tau)])

    @computes
    def get_prediction(self, new: Any = None) -> Any:
        """Quantiles with errors and intervals, by τ if there are several: see `summary_frame`."""
        encoded = self._encode(new)
        parts = {tau: self._prediction(partial(self._of_tau, tau), *encoded) for tau in self._taus}
        return Predictions("tau", parts) if isinstance(self.tau, list) else parts[self.tau]

    @property
    def _observed(self) -> Floats:
        return self.dataset.response.values[:, 0]

    def _curves(self, rows: Floats) -> Mapping[str, Prediction]:
        return {
            f"τ = {tau:g}" if len(self._taus) > 1 else "": prediction_at(
                self, partial(self._of_tau, tau), rows
            )
            for tau in self._taus
        }

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"fan": fan_panels}

    def _header(self) -> Header:
        return [*super()._header(), ("Quantiles", ", ".join(f"{tau:g}" for tau in self._taus))]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        errors, taus = (
            self._observed[:, None] - self._fitted_table.to_numpy(),
            self._taus.to_numpy(),
        )
        shares = self.dataset.weights / self.nobs
        columns = {
            "share below": shares @ (errors < 0),
            "check loss": shares @ (errors * (taus - (errors < 0))),
        }
        return [*super()._tables(alpha), pd.DataFrame(columns, [f"tau = {t:g}" for t in taus])]
