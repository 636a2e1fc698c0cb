"""The fit of any regression that is a linear smoother: intervals, gradients and averages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any, ClassVar

import numpy as np

from npreg.common import Bools, Floats, nan_where, warn
from npreg.engine.axes import Axis, Kernel, peak
from npreg.engine.sums import Sums
from npreg.fitting.effect_terms import Effect, EffectTerms
from npreg.fitting.fit import GAP_WEIGHT, Fit, warn_if_undefined
from npreg.fitting.identification import absorbed_by_factors, aliased_numbers
from npreg.fitting.margins import MOST_ESTIMATES, Averaging, read_groups, read_scenarios
from npreg.inference.cov_types import SmootherInference
from npreg.inference.effects import Steps, gaps_beside
from npreg.inference.sandwich import ConstantVariance, Sandwich
from npreg.inference.support import Support
from npreg.outputs.coefficients import Estimates
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Pointwise
from npreg.smoothing.correction import corrected_kernel, slope_reach
from npreg.smoothing.local import STABILISED
from npreg.smoothing.queries import Query, answer, evaluate, gradient_query
from npreg.smoothing.smoother import MEAN, Smoother, weights_cancel

_CHECKED_ROWS = 64  # every first estimate waits for the check of doubts, so it takes few rows
_RUNS_THROUGH = 0.9  # the mean weight of a row in its own fit
_NOTABLE_SHARE = 0.1  # of the rows; fewer are the usual stragglers in a tail


class RegressionFit(Fit):
    """A regression whose every estimate is Σ_j l_j·y_j.

    A subclass gives two smoothers. Fitted values and gradients come from `smoother`, as in np.
    Intervals and averages come from `corrected`, its bias-corrected form.
    """

    homoskedastic_asymptotics: ClassVar[bool] = False
    """Whether `cov_type="asymptotic"` means one error variance, and not the kernel formula."""

    @property
    @abstractmethod
    def smoother(self) -> Smoother: ...

    @property
    @abstractmethod
    def corrected(self) -> Smoother: ...

    @property
    def observed(self) -> Floats:
        return self.dataset.response.values[:, 0]

    # Variances.

    def inference_for(self, smoother: Smoother) -> SmootherInference:
        """A smoother's variances under the call's `cov_type`."""
        options = self.options
        if options.cov_type == "asymptotic" and self.homoskedastic_asymptotics:
            return SmootherInference(ConstantVariance(smoother), "robust", options.resampler)
        return SmootherInference(Sandwich(smoother), options.cov_type, options.resampler)

    @cached_property
    def plain_inference(self) -> SmootherInference:
        """The variances of `smoother`."""
        return self.inference_for(self.smoother)

    @cached_property
    def inference(self) -> SmootherInference:
        """The variances on which intervals rest. Asymptotic intervals correct no bias."""
        if self.options.cov_type == "asymptotic":
            return self.plain_inference
        return self.inference_for(self.corrected)

    @property
    def correction_note(self) -> str:
        if self.options.cov_type == "asymptotic":
            return "Effects and intervals are not bias-corrected (cov_type='asymptotic')."
        return "Effects and intervals are bias-corrected."

    # Estimates at rows.

    def estimate(self, rows: Floats) -> Floats:
        return self._answer(Query(rows))

    def pointwise(self, rows: Floats) -> Pointwise:
        return self.pointwise_output(MEAN, rows)

    def pointwise_output(self, output: int, rows: Floats) -> Pointwise:
        """One of the smoother's outputs at each row, with what its interval needs."""
        return self._pointwise(Query(rows, output))

    def _pointwise(self, query: Query) -> Pointwise:
        inference = self.inference
        mean = self._answer(query)
        corrected = answer(inference.sandwich.smoother, query)
        corrected_variance, df = inference.at_points(query)
        variance = corrected_variance
        if inference is not self.plain_inference:
            variance = self.plain_inference.at_points(query, for_interval=False)[0]
        undefined = np.isnan(mean + corrected)
        return Pointwise(
            mean,
            nan_where(undefined, np.sqrt(variance)),
            nan_where(undefined, corrected),
            nan_where(undefined, np.sqrt(corrected_variance)),
            df,
            partial(inference.covariance, query),
        )

    def _answer(self, query: Query) -> Floats:
        """The plain estimate, or NaN where a higher-order kernel's weights cancel."""
        values = answer(self.smoother, query)
        if self.options.ckerorder == 2:
            return values
        smoothed = self.smoothed(query.rows)
        cancel = [weights_cancel(self.sample, kernel, smoothed) for kernel in self.kernels]
        return nan_where(np.any(cancel, axis=0), values)

    def smoother_weights(self, rows: Floats) -> Floats:
        """The weights l[row, sample row] of the estimates on the responses."""
        weights = self.smoother.at(rows, [MEAN]).weights(0, np.arange(self.dataset.nobs))
        return nan_where(np.isnan(warn_if_undefined(self.estimate(rows)))[:, None], weights)

    def smoothed(self, rows: Floats) -> Floats:
        """What the kernel sees of these rows."""
        return rows

    @property
    def kernels(self) -> Sequence[Kernel]:
        """Every kernel that enters the estimate."""
        return [self.kernel]

    def extrapolated(self, rows: Floats) -> Bools:
        """Outside the sample's range, in a gap, or at a combination that the data lack."""
        if rows is self.block.values:
            return np.zeros(len(rows), dtype=bool)
        pairs = self.sample.at(self.smoothed(rows))
        weight = Sums(pairs, self.kernel, self.sample.weights[:, None]).absolute[:, 0]
        in_a_gap = np.abs(weight) < GAP_WEIGHT * peak(self.kernel)
        return self.out_of_range(rows) | in_a_gap | self.joint_support.outside(rows)

    @cached_property
    def joint_support(self) -> Support:
        return Support(self.smoother.sample.x)

    # Goodness of fit.

    @cached_property
    def df_model(self) -> float:
        """The trace of the smoother."""
        return float(np.nansum(self.plain_inference.sandwich.leverage))

    @cached_property
    def rsquared(self) -> float:
        """The squared correlation of y and the fit, both taken about the mean of y."""
        defined = np.isfinite(self.fitted)
        weights = self.dataset.weights[defined]
        centre = np.average(self.observed[defined], weights=weights)
        response = self.observed[defined] - centre
        fitted = self.fitted[defined] - centre
        lengths = np.sqrt(weights @ response**2) * np.sqrt(weights @ fitted**2)
        return float(weights @ (response * fitted) / lengths) ** 2 if lengths else 0.0

    @property
    def rsquared_adj(self) -> float:
        n = self.dataset.nobs
        if not n > self.df_model:
            return np.nan
        return 1 - (1 - self.rsquared) * (n - 1) / (n - self.df_model)

    def find_doubts(self) -> list[str]:
        sample, doubts = self.smoother.sample, super().find_doubts()
        order = np.argsort(sample.x.rows[:, 0], kind="stable")
        places = np.linspace(0, len(sample) - 1, min(len(sample), _CHECKED_ROWS))
        rows = order[places.astype(int)]
        estimates = self.smoother.at(sample.x.rows[rows], [MEAN])
        if np.nansum(estimates.unit_leverage() * sample.weights[rows]) > _RUNS_THROUGH * len(rows):
            doubts.append(
                "The fit runs through nearly every row, so it says little about other rows. If "
                "neighbours share their errors, give their groups as cluster; or widen bws."
            )
        if np.mean(estimates.status == STABILISED) > _NOTABLE_SHARE:
            doubts.append(
                "At many rows the neighbours vary too little for every local coefficient, and "
                "some of those were moved toward 0."
            )
        return doubts

    # Gradients.

    @property
    def gradient_names(self) -> list[str]:
        """The columns of `gradients`."""
        return self.block.names

    @cached_property
    def gradients(self) -> Floats:
        """np's gradients at the sample's rows, as [row, term]."""
        rows, variables = self.block.values, self.block.variables
        continuous = [k for k, variable in enumerate(variables) if variable.kind == "continuous"]
        values = np.empty(rows.shape)
        if continuous:
            slopes = evaluate(self.smoother, rows, continuous)
            values[:, continuous] = nan_where(np.isnan(self.fitted)[:, None], slopes)
        for k, variable in enumerate(variables):
            if k not in continuous:
                values[:, k] = self._answer(gradient_query(rows, k, variable.kind))
        return values

    def pointwise_gradient(self, column: int, rows: Floats) -> Pointwise:
        """One column of `gradients` at these rows, with what its interval needs."""
        return self.pointwise_effect(column, rows)

    def pointwise_effect(self, axis: int, rows: Floats) -> Pointwise:
        """The slope or contrast along one variable of `block`, with what its interval needs."""
        estimates = self._pointwise(gradient_query(rows, axis, self.block.variables[axis].kind))
        if self.options.cov_type == "asymptotic":
            return estimates
        # The local slope fades to 0 there, and its error with it.
        isolated = self._isolated(rows, axis)
        if isolated.mean() > _NOTABLE_SHARE:
            warn(
                f"At {isolated.sum()} of {len(rows)} rows no other value of "
                f"{self.block.names[axis]} is within the kernel's reach, so its slope has no "
                "interval there. margins(dydx=...) takes the step to the nearest value."
            )
        return replace(estimates, corrected_se=nan_where(isolated, estimates.corrected_se))

    def steps(self, rows: Floats, axis: int) -> Steps:
        """The rows at which an average slope must take a step, since the data hold no slope."""
        return Steps(self._isolated(rows, axis))

    def _isolated(self, rows: Floats, axis: int) -> Bools:
        """Where an axis has no other value near enough to give the corrected fit a slope."""
        kernel = self.slope_kernels.get(axis)
        if kernel is None:
            return np.zeros(len(rows), dtype=bool)
        gaps = gaps_beside(self.smoother.sample.x.distinct(axis)[0], rows[:, axis])
        return np.minimum(*gaps) > slope_reach(kernel, rows[:, axis])

    @cached_property
    def slope_kernels(self) -> dict[int, Axis]:
        """The corrected fit's kernel, by the continuous axis of `block` that it smooths."""
        names = self.block.names
        kernel = corrected_kernel(self.model.dimensions, self.selection.values)
        return {
            names.index(variable.name): axis
            for variable, axis in zip(self.model.variables, kernel, strict=True)
            if variable.kind == "continuous" and variable.name in names
        }

    # Averages over the sample.

    @property
    def estimates(self) -> Estimates:
        """What `params` reports: by default, the average marginal effects."""
        return self.average_effects.estimates

    @cached_property
    def average_effects(self) -> Margins:
        return self.margins(self.effects())

    def effects(self, names: str | Iterable[str] | None = None) -> dict[str, Effect]:
        """The effects of these terms or columns, or else of all terms, by name."""
        terms = EffectTerms(self.block, self.dataset.frame)
        return terms.every() if names is None else terms.named(names)

    @property
    def needs_overlap(self) -> bool:
        """Whether a contrast is identified only where both levels have rows.

        It is False where the model's form, such as a linear part, carries the contrast elsewhere.
        """
        return True

    @cached_property
    def absorbed_terms(self) -> list[str]:
        """The numbers that other regressors determine, and that so have no effect of their own."""
        if not self.dataset.parts:
            return []
        return [*aliased_numbers(self.dataset), *absorbed_by_factors(self.dataset)]

    @cached_property
    def _averaging(self) -> Averaging:
        absorbed = [k for k, name in enumerate(self.block.names) if name in self.absorbed_terms]
        support = self.joint_support if self.needs_overlap else None
        return Averaging(self.inference, self.block, self.steps, absorbed, support)

    def margins(
        self, effects: Mapping[str, Effect], at: Mapping[str, Any] | None = None, over: Any = None
    ) -> Margins:
        """These effects, or without any the predictions, averaged by scenario and group."""
        scenarios = read_scenarios(at or {}, self.block, self.dataset.frame)
        group_names, groups = read_groups(over, self.dataset)
        cells = list(product(scenarios, effects or [""], group_names))
        if len(cells) > MOST_ESTIMATES:
            raise ValueError(
                f"{len(cells):,} averages were asked for; the limit is {MOST_ESTIMATES}. Choose "
                "fewer with margins(dydx=...) or margins(at=...)."
            )
        names = [
            ", ".join(filter(None, (effect, scenario, group))) or "mean"
            for scenario, effect, group in cells
        ]
        estimates, notes, doubts = self._averaging.estimate(
            names, list(scenarios.values()), list(effects.values()), groups
        )
        outside = [name for name, each in scenarios.items() if self.out_of_range(each.rows).any()]
        if outside:
            doubts.append(f"These lie outside the range of the data: {'; '.join(outside)}.")
        self.warn_of_doubts()
        for doubt in doubts:
            warn(doubt)
        return Margins(
            estimates,
            self.response_name,
            self.dataset.nobs,
            title="Average Marginal Effects" if effects else "Average Predictions",
            quantities=[effect for _, effect, _ in cells],
            notes=[self.correction_note, *notes, *doubts],
        )
