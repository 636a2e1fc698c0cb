"""What densities, distributions, quantiles and modes share: their set-up and their intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.common import Bools, Floats, check_choice, chosen_names
from npreg.data import Block, Dataset
from npreg.data.linear import is_constant
from npreg.engine.axes import Kernel, Smooth, peak
from npreg.fitting.bandwidths import Problem, make_dimensions, make_sample
from npreg.fitting.options import Options
from npreg.inference.kernel_means import KernelEstimate, KernelMeanInference, one_row_variance
from npreg.inference.support import Support
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.plots.conditional import gradient_panels
from npreg.plots.view import PlotKind
from npreg.results.base import KernelResults, computes, warn_if_undefined
from npreg.smoothing.kernel_means.kernel_terms import KernelTerms
from npreg.smoothing.kernel_means.mean import KernelMean
from npreg.smoothing.kernel_means.quantiles import KernelQuantile

Bounds = Mapping[str, tuple[float | None, float | None]]

_LEAST_WEIGHT_SHARE = 0.3


def read_bounds(bounds: Bounds | None) -> dict[str, list[float | None]] | None:
    """Bounds in the form in which a `Bandwidth` stores them, with None for an open end."""
    if bounds is None:
        return None
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must be a dict such as {{'x': (0, None)}}, not {bounds!r}.")
    stored = {}
    for name, ends in bounds.items():
        paired = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2
        if not paired or not all(end is None or isinstance(end, Real) for end in ends):
            raise TypeError(f"bounds[{name!r}] must be (low, high), with None for an open end.")
        low, high = _closed(ends)
        if not low < high:
            raise ValueError(f"bounds[{name!r}] must have low < high, not {ends!r}.")
        stored[name] = [float(end) if math.isfinite(end) else None for end in (low, high)]
    return stored


def _closed(ends: Sequence[float | None]) -> tuple[float, float]:
    return -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]


def outcome_problem(
    estimator: str,
    dataset: Dataset,
    options: Options,
    criteria: Mapping[str, Callable[..., Criterion]],
    rules: Mapping[str, Callable[..., Floats]],
    cumulated: bool = False,
) -> Problem:
    """The outcomes and then, if the formula has a response, the variables that condition them."""
    conditional = bool(dataset.response.variables)
    blocks = [dataset.response, *dataset.parts] if conditional else list(dataset.parts)
    dimensions: list[Dimension] = []
    for block in blocks:
        modelled = block is blocks[0]
        dimensions += make_dimensions(dataset, block.variables, block.values, options, modelled)
    _check_outcomes(estimator, blocks[0], cumulated)
    _set_bounds(blocks[0], dimensions, options)
    for dimension in dimensions:
        if cumulated and isinstance(dimension, Continuous):
            dimension.cumulate()
    joint, y = reduce(Block.joined, blocks), dataset.response.values
    sample = make_sample(dataset, joint.variables, joint.values, y)
    return Problem(estimator, joint.variables, dimensions, sample, criteria, rules)


def _check_outcomes(estimator: str, outcomes: Block, cumulated: bool) -> None:
    for variable, column in zip(outcomes.variables, outcomes.values.T, strict=True):
        if is_constant(column):
            raise ValueError(f"{variable.name!r} is constant, so it has no distribution to smooth.")
    if cumulated:
        require_order(estimator, outcomes)


def require_order(function: str, outcomes: Block) -> None:
    if names := [v.name for v in outcomes.variables if v.kind == "unordered"]:
        raise ValueError(
            f"{function} needs values that can be ranked, but {names[0]!r} is unordered. If its "
            "levels have an order, write ordered(x, levels=[...])."
        )


def _set_bounds(outcomes: Block, dimensions: Sequence[Dimension], options: Options) -> None:
    # Stored bandwidths bring their bounds unchecked.
    for name, ends in (read_bounds(options.own.get("bounds")) or {}).items():
        check_choice("bounds", name, outcomes.names)
        dimension, (low, high) = dimensions[outcomes.names.index(name)], _closed(ends)
        if not isinstance(dimension, Continuous):
            raise ValueError(f"bounds apply to continuous variables, but {name!r} is a factor.")
        if options.bwtype != "fixed":
            raise ValueError("bounds need bwtype='fixed'.")
        if len(outside := dimension.column[(dimension.column < low) | (dimension.column > high)]):
            raise ValueError(
                f"{name!r} lies outside its bounds {tuple(ends)} in {len(outside)} rows, such as "
                f"{outside[0]:g}. Widen the bounds or remove those rows."
            )
        dimension.bounds = low, high


class KernelMeanResults(KernelResults):
    """Results that rest on a `KernelMean`."""

    operator: ClassVar[str] = "normal"

    @cached_property
    def _mean(self) -> KernelMean:
        dimensions, choice = self.problem.dimensions, self.choice
        return KernelMean(choice.sample, dimensions, choice.values, self.operator)

    @property
    def _outcomes(self) -> Block:
        return self.dataset.response if self.dataset.response.variables else self.dataset.parts[0]

    def _estimate(self, rows: Floats) -> Floats:
        return self._mean.estimate(rows)

    def _pointwise(self, rows: Floats) -> Pointwise:
        return self._intervals(self._mean, rows)

    def _intervals(
        self, estimator: KernelEstimate, rows: Floats, axis: int | None = None
    ) -> Pointwise:
        options, mean = self.options, estimator.estimate(rows, axis)
        plain = KernelMeanInference(estimator, axis, options.cov_type, options.resampler)
        variance, final = plain.at(rows) + 0 * mean, plain
        corrected, corrected_variance = mean, variance
        if options.cov_type != "asymptotic":
            sharp = estimator.bias_corrected()
            final = KernelMeanInference(sharp, axis, options.cov_type, options.resampler)
            corrected, corrected_variance = sharp.estimate(rows, axis), final.at(rows)
            usable = self._correctable(rows) & np.isfinite(corrected + corrected_variance)
            corrected = np.where(usable, corrected, mean)
            corrected_variance = np.where(usable, corrected_variance, variance)
            if axis is None and isinstance(sharp, KernelMean):
                corrected_variance = corrected_variance + one_row_variance(sharp, rows)
        se, corrected_se = np.sqrt([variance, corrected_variance])
        covariance, support = partial(final.covariance, rows), self._support(estimator, axis)
        return Pointwise(mean, se, corrected, corrected_se, final.df, covariance, support)

    def _support(self, estimator: KernelEstimate, axis: int | None) -> tuple[float, float]:
        if axis is not None:
            return -math.inf, math.inf
        if isinstance(estimator, KernelQuantile):
            return estimator.support
        measured = any(variable.kind == "continuous" for variable in self._outcomes.variables)
        return 0.0, math.inf if measured and estimator.operator == "normal" else 1.0

    def _correctable(self, rows: Floats) -> Bools:
        return np.ones(len(rows), dtype=bool)

    def _extrapolated(self, rows: Floats) -> Bools:
        """Outside the sample's range. Within it, a density of 0 is an estimate like any other."""
        return self._out_of_range(rows)


class ConditionalResults(KernelMeanResults):
    """Results whose rows end with conditioning variables."""

    def _given_weight(self, kernel: Kernel, rows: Floats) -> KernelTerms:
        return self._mean.given_weight(rows[:, -len(self.dataset.parts[0].names) :], kernel)

    def _correctable(self, rows: Floats) -> Bools:
        """Where the higher-order weights do not nearly cancel, as they do just off the data."""
        mean = self._mean
        sharp = mean.bias_corrected().kernel
        unsigned = [
            a if isinstance(a, Smooth) else b for a, b in zip(mean.kernel, sharp, strict=True)
        ]
        signed, plain = (self._given_weight(kernel, rows) for kernel in (sharp, unsigned))
        share = signed.values * np.exp(np.minimum(signed.log_scale - plain.log_scale, 50))
        return share > _LEAST_WEIGHT_SHARE * np.abs(plain.values)

    def _extrapolated(self, rows: Floats) -> Bools:
        if rows is self.block.values:
            return np.zeros(len(rows), dtype=bool)
        mean = self._mean
        weight = np.abs(self._given_weight(mean.kernel, rows).absolute)
        in_a_gap = weight < 1e-3 * peak(mean.kernel[mean.outcomes :])
        given = rows[:, -len(self.dataset.parts[0].names) :]
        return self._out_of_range(rows) | in_a_gap | self._given_support.outside(given)

    @cached_property
    def _given_support(self) -> Support:
        return Support(self._mean.given.x)

    def _table(
        self, new: Any, compute: Callable[[Floats], Floats], columns: pd.Index
    ) -> pd.DataFrame:
        """`compute` at the conditioning variables of `new`, with NaN for incomplete rows."""
        rows, index, complete = self._encode(new, self.dataset.parts[0])
        values = np.full((len(index), len(columns)), np.nan)
        if len(rows):
            values[complete] = warn_if_undefined(compute(rows))
        return pd.DataFrame(values, index, columns)


class GradientResults(ConditionalResults):
    """Conditional results with gradients in the conditioning variables."""

    @property
    def _estimators(self) -> dict[Any, KernelEstimate]:
        """What is estimated; several quantiles go by their τ."""
        return {None: self._mean}

    def _axes(self, terms: str | Sequence[str] | None) -> dict[str, int]:
        names = self.dataset.parts[0].names
        chosen = chosen_names("terms", terms, names)
        return {name: len(self.block.names) - len(names) + names.index(name) for name in chosen}

    @property
    @computes
    def gradients(self) -> pd.DataFrame:
        """At each row: slopes, a level less the first, or an ordered level less the one below."""
        columns = {
            name if key is None else (key, name): estimator.estimate(self.block.values, axis)
            for key, estimator in self._estimators.items()
            for name, axis in self._axes(None).items()
        }
        table = pd.DataFrame(columns, self.dataset.index)
        warn_if_undefined(table.to_numpy())
        return table

    @computes
    def get_gradients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """`gradients` at new rows with their intervals, by term: see `summary_frame`."""
        encoded = self._encode(new)
        parts: dict[object, Prediction] = {
            name if key is None else (key, name): self._prediction(
                partial(self._intervals, estimator, axis=axis), *encoded
            )
            for key, estimator in self._estimators.items()
            for name, axis in self._axes(terms).items()
        }
        return Predictions("term" if None in self._estimators else ("tau", "term"), parts)

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"gradient": gradient_panels}
