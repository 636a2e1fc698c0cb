"""The results of any regression that is a linear smoother: gradients, effects and margins."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice, chosen_names
from npreg.methods.regression.effects import Effect, average_effects, gradient_query
from npreg.methods.regression.inference import Inference
from npreg.methods.regression.sandwich import Averages, Query, Sandwich, answer, average, evaluate
from npreg.methods.regression.smoother import MEAN, Smoother
from npreg.models.support.base import Header, Results, computes, warn_if_undefined
from npreg.models.support.panels import gradient_panels, residual_panels
from npreg.models.support.views import PlotKind
from npreg.results.coefficients import CoefficientResults, Estimates
from npreg.results.margins import Margins
from npreg.results.prediction import Pointwise, Prediction, Predictions

MOST_ESTIMATES = 300


class RegressionResults(Results):
    """Residuals and goodness of fit, for a model of a numeric response's mean."""

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"residuals": residual_panels}

    @property
    def _observed(self) -> Floats:
        return self.dataset.response.values[:, 0]

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted values."""
        return self.dataset.response.values[:, 0] - self.fittedvalues

    @cached_property
    def rsquared(self) -> float:
        """np's R²: the squared correlation of y and the fit, both taken about the mean of y."""
        defined = np.isfinite(self._fitted)
        weights, response = self.dataset.weights[defined], self.dataset.response.values[defined, 0]
        centre = np.average(response, weights=weights)
        response, fitted = response - centre, self._fitted[defined] - centre
        lengths = np.sqrt(weights @ response**2) * np.sqrt(weights @ fitted**2)
        return float(weights @ (response * fitted) / lengths) ** 2 if lengths else 0.0


class SmootherResults(RegressionResults, CoefficientResults):
    """Estimates come from `smoother`; intervals, `params` and `margins` from `corrected`."""

    @property
    @abstractmethod
    def smoother(self) -> Smoother: ...

    @property
    @abstractmethod
    def corrected(self) -> Smoother: ...

    @cached_property
    def _plain(self) -> Inference:
        options = self.options
        return Inference(Sandwich(self.smoother), options.cov_type, options.resampler)

    @cached_property
    def _inference(self) -> Inference:
        if self.options.cov_type == "asymptotic":
            return self._plain
        return Inference(Sandwich(self.corrected), self.options.cov_type, self.options.resampler)

    def _answer(self, query: Query) -> Floats:
        return self._defined(query.rows, answer(self.smoother, query))

    def _estimate(self, rows: Floats) -> Floats:
        return self._answer(Query(rows))

    def _pointwise(self, rows: Floats) -> Pointwise:
        return self._intervals(Query(rows))

    def _intervals(self, query: Query) -> Pointwise:
        mean, inference = self._answer(query), self._inference
        corrected = answer(inference.sandwich.smoother, query)
        variance, df = inference.at_points(query)
        plain = variance
        if inference is not self._plain:
            plain = self._plain.at_points(query, for_interval=False)[0]
        defined = np.where(np.isnan(mean + corrected), np.nan, 1.0)
        se, centre, centre_se = defined * [np.sqrt(plain), corrected, np.sqrt(variance)]
        return Pointwise(mean, se, centre, centre_se, df, partial(inference.covariance, query))

    @cached_property
    @computes
    def df_model(self) -> float:
        """The effective degrees of freedom: the trace of the smoother."""
        return float(np.nansum(self._plain.sandwich.leverage))

    @property
    def df_resid(self) -> float:
        return self.nobs - self.df_model

    @computes
    def smoother_weights(self, new: Any) -> pd.DataFrame:
        """The weights l_j in m̂(x) = Σ l_j·y_j: a row per row of `new`, a column per sample row."""
        rows, index, complete = self._encode(new)
        if len(index) * self.nobs > 2**28:
            raise ValueError(
                f"{len(index):,} × {self.nobs:,} weights are too many; ask for fewer rows."
            )
        weights = np.full((len(index), self.nobs), np.nan)
        if len(rows):
            found = self.smoother.at(rows, [MEAN]).weights(0, np.arange(self.nobs))
            weights[complete] = found + 0 * warn_if_undefined(self._estimate(rows))[:, None]
        return pd.DataFrame(weights, index, self.dataset.index)

    @cached_property
    @computes
    def _gradients(self) -> Floats:
        rows, variables = self.block.values, self.block.variables
        slopes = [k for k, variable in enumerate(variables) if variable.kind == "continuous"]
        values = np.empty(rows.shape)
        if slopes:
            values[:, slopes] = evaluate(self.smoother, rows, slopes) + 0 * self._fitted[:, None]
        for k, variable in enumerate(variables):
            if k not in slopes:
                values[:, k] = self._answer(gradient_query(rows, k, variable.kind))
        return values

    @property
    def gradients(self) -> pd.DataFrame:
        """At each row: slopes, a level less the first, or an ordered level less the one below."""
        values = warn_if_undefined(self._gradients)
        return pd.DataFrame(values, self.dataset.index, self.block.names, copy=True)

    @computes
    def get_gradients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """`gradients` at new rows with their intervals, by term: see `summary_frame`."""
        encoded = self._encode(new)
        parts: dict[object, Prediction] = {
            self.block.names[k]: self._prediction(partial(self._gradient, k), *encoded)
            for k in self._positions("terms", terms)
        }
        return Predictions("term", parts)

    def _gradient(self, axis: int, rows: Floats) -> Pointwise:
        return self._intervals(gradient_query(rows, axis, self.block.variables[axis].kind))

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"gradient": gradient_panels}

    def _positions(self, option: str, terms: str | Sequence[str] | None) -> list[int]:
        names = self.block.names
        return [names.index(name) for name in chosen_names(option, terms, names)]

    def _effects(self, terms: str | Sequence[str] | None = None) -> dict[str, Effect]:
        effects = {}
        for k in self._positions("dydx", terms):
            variable, column = self.block.variables[k], self.block.values[:, k]
            low, high = float(column.min()), float(column.max())
            if variable.kind == "continuous":
                two_valued = ((column == low) | (column == high)).all()
                effects[variable.name] = Effect(k, (low, high) if two_valued else None)
            for code, level in enumerate(variable.levels[1:], start=1):
                effects[f"{variable.name}[T.{level}]"] = Effect(k, (0, code))
        return effects

    @cached_property
    def _average_effects(self) -> Margins:
        return self.margins(dydx=True)

    @property
    def estimates(self) -> Estimates:
        """Population average marginal effects."""
        return self._average_effects.estimates

    @computes
    def margins(
        self, at: Mapping[str, Any] | None = None, over: Any = None,
        dydx: bool | str | Sequence[str] = False,
    ) -> Margins:  # fmt: skip
        """Average predictions, or with `dydx` average effects, over the sample.

        Parameters
        ----------
        at
            Values to give columns in every row: `{"educ": [12, 16]}`. All combinations are used.
        over
            Groups to average within: names of the model's columns, or a Series.
        dydx
            True for the effect of every term, or the terms wanted.
        """
        effects = self._effects(None if dydx is True else dydx) if dydx else {}
        scenarios, (groups, labels) = self._scenarios(at or {}), self._groups(over)
        cells = list(product(scenarios, effects or [""], groups))
        if len(cells) > MOST_ESTIMATES:
            raise ValueError(
                f"{len(cells):,} averages were asked for; the limit is {MOST_ESTIMATES}. Choose "
                "fewer with margins(dydx=...) or margins(at=...)."
            )
        noise = self._inference.sandwich.residuals**2
        wanted = list(scenarios.values()), list(effects.values())
        compute = partial(_averages, *wanted, labels, np.nan_to_num(noise))
        averages, cov, df = self._inference.of_averages(compute)
        names = [", ".join(filter(None, (term, at, group))) or "mean" for at, term, group in cells]
        notes = [self._correction_note()]
        if averages.undefined:
            notes.append(
                f"Averages leave out up to {averages.undefined} rows with no data in reach."
            )
        if outside := [k for k, at in scenarios.items() if Results._extrapolated(self, at).any()]:
            notes.append(f"These lie outside the range of the data: {'; '.join(outside)}.")
        title = "Average Marginal Effects" if effects else "Average Predictions"
        estimates = Estimates(names, averages.values, cov, df)
        return Margins(
            estimates, self.response_name, self.nobs, title, [c[1] for c in cells], notes
        )

    def _scenarios(self, at: Mapping[str, Any]) -> dict[str, Floats]:
        """The coded sample under each combination of values."""
        if not isinstance(at, Mapping):
            raise TypeError("at must be a dict of values by column, such as {'educ': [12, 16]}.")
        if not at:
            return {"": self.block.values}
        frame, scenarios = self.dataset.frame, {}
        for name in at:
            check_choice("at", name, [c for v in self.block.variables for c in v.columns])
        choices = [[value] if np.ndim(value) == 0 else list(value) for value in at.values()]
        if not 0 < np.prod([len(choice) for choice in choices], dtype=float) <= MOST_ESTIMATES:
            raise ValueError(f"at must give from 1 to {MOST_ESTIMATES} combinations of values.")
        for values in product(*choices):
            setting = dict(zip(at, values, strict=True))
            label = ", ".join(f"{name}={value}" for name, value in setting.items())
            scenarios[label] = self.block.encode(frame.assign(**setting))[0]
            if np.isnan(scenarios[label]).any():
                raise ValueError(f"at has a missing value: {label}.")
        return scenarios

    def _groups(self, over: Any) -> tuple[list[str], np.ndarray]:
        """The groups' names, and each row's group."""
        if over is None:
            return [""], np.zeros(self.nobs, dtype=np.int64)
        frame = self.dataset.frame
        if isinstance(over, pd.Series):
            same = over.index.equals(frame.index)
            keys = (over if same else over.reindex(frame.index)).to_frame(over.name or "group")
        else:
            columns = [over] if isinstance(over, str) else list(over)
            for column in columns:
                if not isinstance(column, str) or column not in frame:
                    raise ValueError(
                        f"over={column!r} is not among the model's columns, {list(frame)}. For "
                        "another, pass it as a Series: over=data['name']."
                    )
            keys = frame[columns]
        if keys.isna().any(axis=None):
            raise ValueError("over is missing for some of the rows that the model uses.")
        grouped = keys.groupby(list(keys), observed=True)
        found = grouped.size().index.to_frame().itertuples(index=False)
        names = [", ".join(f"{k}={v}" for k, v in zip(keys, row, strict=True)) for row in found]
        return names, grouped.ngroup().to_numpy()

    def _correction_note(self) -> str:
        if self.options.cov_type == "asymptotic":
            return "Effects and intervals are not bias-corrected (cov_type='asymptotic')."
        return "Effects and intervals are bias-corrected."

    def _header(self) -> Header:
        return [*super()._header(), ("R-squared", self.rsquared), ("Effective Df", self.df_model)]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        if len(self._effects()) > MOST_ESTIMATES:
            return super()._tables(alpha)
        effects = self.estimates.table(alpha).rename_axis("avg. effect")
        return [effects, *super()._tables(alpha)]

    def _effect_notes(self) -> list[str]:
        if len(self._effects()) > MOST_ESTIMATES:
            return ["There are too many effects to list; use margins(dydx=...)."]
        return list(self._average_effects.notes)

    def _notes(self) -> list[str]:
        runs_through = (
            "The fit runs through nearly every row. Cross-validation does that when neighbours "
            "share their errors, as in a time series: if so, give spans of rows as cluster."
        )
        exact = self.df_model > 0.9 * self.nobs
        return [*self._effect_notes(), *super()._notes(), *[runs_through] * exact]


def _averages(
    scenarios: list[Floats], effects: list[Effect], groups: np.ndarray, noise: Floats,
    smoother: Smoother, rows: np.ndarray | None,
) -> Averages:  # fmt: skip
    """Every scenario's averages, for a smoother fitted to these rows of the sample (None: all)."""
    members = (groups if rows is None else groups[rows])[:, None] == np.arange(groups.max() + 1)
    shares = members * smoother.sample.weights[:, None]
    chosen = scenarios if rows is None else [scenario[rows] for scenario in scenarios]
    if effects:
        own = noise if rows is None else None  # a resample needs only the values
        return Averages.join([average_effects(smoother, at, effects, shares, own) for at in chosen])
    return Averages.join([average(smoother, at, [MEAN], shares) for at in chosen])
