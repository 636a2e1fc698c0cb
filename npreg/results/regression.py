"""The results of any regression that is a linear smoother: gradients, effects and margins."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, chosen_names, warn
from npreg.engine.axes import Axis
from npreg.fitting.effect_terms import Effect, EffectTerms
from npreg.fitting.identification import absorbed_by_factors, aliased_numbers
from npreg.fitting.margins import MOST_ESTIMATES, Averaging, read_groups, read_scenarios
from npreg.inference.effects import Steps, gaps_beside
from npreg.inference.sandwich import Sandwich
from npreg.inference.smoothers import SmootherInference
from npreg.inference.support import Support
from npreg.outputs.coefficients import CoefficientResults, Estimates
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.plots.panels import gradient_panels, residual_panels
from npreg.plots.view import PlotKind
from npreg.results.base import Header, KernelResults, Results, computes, warn_if_undefined
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import corrected_kernel, slope_reach
from npreg.smoothing.local import STABILISED
from npreg.smoothing.queries import Query, answer, evaluate, gradient_query
from npreg.smoothing.smoother import MEAN, Smoother

_CHECKED_ROWS = 64
_RUNS_THROUGH = 0.9  # the mean weight of a row in its own fit
_MOSTLY_STABILISED = 0.1  # of the rows; fewer are the usual stragglers in a tail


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


class SmootherResults(RegressionResults, CoefficientResults, KernelResults):
    """Estimates come from `smoother`; intervals, `params` and `margins` from `corrected`."""

    @property
    def sample(self) -> Sample:
        return self.choice.sample

    @property
    @abstractmethod
    def smoother(self) -> Smoother: ...

    @property
    @abstractmethod
    def corrected(self) -> Smoother: ...

    @cached_property
    def _plain(self) -> SmootherInference:
        options = self.options
        return SmootherInference(Sandwich(self.smoother), options.cov_type, options.resampler)

    @cached_property
    def _inference(self) -> SmootherInference:
        if self.options.cov_type == "asymptotic":
            return self._plain
        return SmootherInference(
            Sandwich(self.corrected), self.options.cov_type, self.options.resampler
        )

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

    @property
    def rsquared_adj(self) -> float:
        """1 − (1 − R²)(n − 1)/(n − df)."""
        if not self.df_resid > 0:
            return np.nan
        return 1 - (1 - self.rsquared) * (self.nobs - 1) / self.df_resid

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
        found = self._intervals(gradient_query(rows, axis, self.block.variables[axis].kind))
        # The local slope fades to 0 there, and its error with it.
        unknown = self._isolated(rows, axis) & (self.options.cov_type != "asymptotic")
        if unknown.mean() > _MOSTLY_STABILISED:
            warn(
                f"At {unknown.sum()} of {len(rows)} rows no other value of "
                f"{self.block.names[axis]} is within the kernel's reach, so its slope has no "
                "interval there. margins(dydx=...) takes the step to the nearest value."
            )
        return replace(found, corrected_se=np.where(unknown, np.nan, found.corrected_se))

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"gradient": gradient_panels}

    def _positions(self, option: str, terms: str | Sequence[str] | None) -> list[int]:
        names = self.block.names
        return [names.index(name) for name in chosen_names(option, terms, names)]

    def _effects(self, terms: str | Iterable[str] | None = None) -> dict[str, Effect]:
        named = EffectTerms(self.block, self.dataset.frame)
        return named.every() if terms is None else named.named(terms)

    def _isolated(self, rows: Floats, axis: int) -> Bools:
        """Where an axis has no other value near enough to give the corrected fit a slope."""
        kernel = self._slope_kernels.get(axis)
        if kernel is None:
            return np.zeros(len(rows), dtype=bool)
        gaps = gaps_beside(self.smoother.sample.x.distinct(axis)[0], rows[:, axis])
        return np.minimum(*gaps) > slope_reach(kernel, rows[:, axis])

    def _steps(self, rows: Floats, axis: int) -> Steps:
        return Steps(self._isolated(rows, axis))

    @cached_property
    def _slope_kernels(self) -> dict[int, Axis]:
        """The corrected fit's kernel, by the axis of `block` that it smooths."""
        problem, names = self.problem, self.block.names
        kernel = corrected_kernel(problem.dimensions, self.choice.values)
        return {
            names.index(variable.name): axis
            for variable, axis in zip(problem.variables, kernel, strict=True)
            if variable.kind == "continuous" and variable.name in names
        }

    @cached_property
    def _joint_support(self) -> Support:
        return Support(self.smoother.sample.x)

    def _extrapolated(self, rows: Floats) -> Bools:
        outside = super()._extrapolated(rows)
        return outside if rows is self.block.values else outside | self._joint_support.outside(rows)

    @cached_property
    def _absorbed(self) -> list[str]:
        """The numbers that other regressors determine, and that so have no effect of their own."""
        dataset = self.dataset
        return [*aliased_numbers(dataset), *absorbed_by_factors(dataset)] if dataset.parts else []

    @cached_property
    def _averaging(self) -> Averaging:
        absorbed = [k for k, name in enumerate(self.block.names) if name in self._absorbed]
        support = self._joint_support if self._needs_overlap else None
        return Averaging(self._inference, self.block, self._steps, absorbed, support)

    @property
    def _needs_overlap(self) -> bool:
        """Whether a contrast is known only where both levels have rows, for want of a form."""
        return True

    @cached_property
    def _average_effects(self) -> Margins:
        return self.margins(dydx=True)

    @property
    def estimates(self) -> Estimates:
        """Population average marginal effects."""
        return self._average_effects.estimates

    @computes
    def margins(
        self,
        at: Mapping[str, Any] | None = None,
        over: Any = None,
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
        """
        effects = {}
        if dydx is not None and not (isinstance(dydx, bool | np.bool_) and not dydx):
            effects = self._effects(None if isinstance(dydx, bool | np.bool_) else dydx)
        scenarios = read_scenarios(at or {}, self.block, self.dataset.frame)
        groups, labels = read_groups(over, self.dataset)
        cells = list(product(scenarios, effects or [""], groups))
        if len(cells) > MOST_ESTIMATES:
            raise ValueError(
                f"{len(cells):,} averages were asked for; the limit is {MOST_ESTIMATES}. Choose "
                "fewer with margins(dydx=...) or margins(at=...)."
            )
        names = [", ".join(filter(None, (term, at, group))) or "mean" for at, term, group in cells]
        estimates, notes, doubts = self._averaging.estimate(
            names, list(scenarios.values()), list(effects.values()), labels
        )
        if outside := [k for k, at in scenarios.items() if self._out_of_range(at.rows).any()]:
            doubts.append(f"These lie outside the range of the data: {'; '.join(outside)}.")
        self._raise_doubts()
        for doubt in doubts:
            warn(doubt)
        title = "Average Marginal Effects" if effects else "Average Predictions"
        notes = [self._correction_note(), *notes, *doubts]
        return Margins(
            estimates, self.response_name, self.nobs, title, [c[1] for c in cells], notes
        )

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
        return [*self._effect_notes(), *super()._notes()]

    def _doubts(self) -> list[str]:
        """Judged at a few rows, since every estimate that is asked for waits on this."""
        smoother, doubts = self.smoother, super()._doubts()
        order = np.argsort(smoother.sample.x.rows[:, 0], kind="stable")
        rows = order[np.linspace(0, self.nobs - 1, min(self.nobs, _CHECKED_ROWS)).astype(int)]
        found = smoother.at(smoother.sample.x.rows[rows], [MEAN])
        if np.nansum(found.gain() * smoother.sample.weights[rows]) > _RUNS_THROUGH * len(rows):
            doubts.append(
                "The fit runs through nearly every row, so it says little about other rows. If "
                "neighbours share their errors, give their groups as cluster; or widen bws."
            )
        if np.mean(found.status == STABILISED) > _MOSTLY_STABILISED:
            doubts.append(
                "At many rows the neighbours vary too little for every local coefficient, and "
                "some of those were moved toward 0."
            )
        return doubts
