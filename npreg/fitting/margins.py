"""Average predictions and effects: from `at`, `over` and `dydx` to a table of estimates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, product
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Floats, Ints, check_choice
from npreg.data import Block, Dataset
from npreg.engine.points import Points
from npreg.fitting.effect_terms import ColumnChange, ColumnSlope, Effect, TermEffect
from npreg.fitting.identification import allow_for_identification, overlap_bias
from npreg.inference.averages import Averages
from npreg.inference.cov_types import SmootherInference
from npreg.inference.effects import Quantity, Steps, Summand, average_quantities, slope_parts
from npreg.inference.support import Support
from npreg.outputs.coefficients import Estimates
from npreg.smoothing.smoother import MEAN, Smoother

MOST_ESTIMATES = 300
_LEAST_ISOLATED = 0.01  # of the rows; fewer slopes that count as 0 cannot move their mean


@dataclass(frozen=True, eq=False)
class Scenario:
    """The sample with some columns set: its source columns, and its coded rows."""

    frame: pd.DataFrame
    rows: Floats


@dataclass(frozen=True, eq=False)
class Averaging:
    """What averages need of a fit.

    `steps` tells, for rows and an axis, where the data hold no slope. `absorbed` are the axes
    that have none anywhere. Without `support`, the model's form identifies every contrast.
    """

    inference: SmootherInference
    block: Block
    steps: Callable[[Floats, int], Steps]
    absorbed: Sequence[int]
    support: Support | None

    def estimate(
        self,
        names: list[str],
        scenarios: Sequence[Scenario],
        effects: Sequence[Effect],
        groups: Ints,
    ) -> tuple[Estimates, list[str], list[str]]:
        """The averages by scenario, effect and group; notes on them; and reasons for doubt."""
        by_scenario = [
            [self._quantity(effect, at) for effect in effects] or [Quantity([Summand(at.rows)])]
            for at in scenarios
        ]
        noise = np.nan_to_num(self.inference.sandwich.residuals**2)
        averages, cov, df = self.inference.of_averages(
            partial(_averages, by_scenario, groups, noise)
        )
        quantities = list(chain.from_iterable(by_scenario))
        notes, doubts, count = [], [], int(groups.max()) + 1

        has_steps = np.repeat([_has_steps(each) for each in quantities], count)
        if stepped := "; ".join(compress(names, has_steps)):
            notes.append(
                f"At values of {stepped} that stand apart, the slope is the step to a neighbouring "
                "value, per unit."
            )
        if averages.undefined:
            doubts.append(
                f"Averages leave out up to {averages.undefined} rows with no data in reach."
            )
        shares = _shares(groups, count, self._sample_weights)
        bias = np.concatenate(
            [self._overlap_bias(each, shares / shares.sum(axis=0)) for each in quantities]
        )
        unknown = np.repeat([self._is_absorbed(each) for each in quantities], count)
        estimates, more = allow_for_identification(
            Estimates(names, averages.values, cov, df), bias, unknown
        )
        return estimates, notes, doubts + more

    @property
    def _sample_weights(self) -> Floats:
        return self.inference.sandwich.sample.weights

    @property
    def _points(self) -> Points:
        return self.inference.sandwich.sample.x

    def _quantity(self, effect: Effect, at: Scenario) -> Quantity:
        match effect:
            case TermEffect(axis, None):
                return Quantity(self._slope(at.rows, axis, None))
            case TermEffect(axis, (start, end)):
                return Quantity(
                    [Summand(at.rows, fixed=(axis, end))], Summand(at.rows, fixed=(axis, start))
                )
            case ColumnChange(column, start, end):
                before, after = (
                    Summand(self.block.encode(at.frame.assign(**{column: value}))[0])
                    for value in (start, end)
                )
                return Quantity([after], before)
        assert isinstance(effect, ColumnSlope)
        direction = effect.direction(self.block, at.frame)
        moved = np.flatnonzero(direction.any(axis=0)).tolist()
        parts = [part for k in moved for part in self._slope(at.rows, k, direction[:, k])]
        return Quantity(parts or [Summand(at.rows, MEAN, np.zeros(len(at.rows)))])

    def _slope(self, rows: Floats, axis: int, factors: Floats | None) -> list[Summand]:
        steps = self.steps(rows, axis)
        if np.average(steps.rows, weights=self._sample_weights) < _LEAST_ISOLATED:
            return [Summand(rows, axis, factors)]
        return slope_parts(rows, axis, factors, self._points.distinct(axis)[0], steps)

    def _is_absorbed(self, quantity: Quantity) -> bool:
        moved = [part.fixed[0] if part.fixed else part.output for part in quantity.parts]
        return any(axis in self.absorbed for axis in moved)

    def _overlap_bias(self, quantity: Quantity, shares: Floats) -> Floats:
        """`overlap_bias` by group, for a quantity that moves rows to other values."""
        first = quantity.parts[0]
        distances = []
        if self.support is not None and first.output == MEAN and first.factors is None:
            for part in filter(None, (first, quantity.baseline)):
                if part.fixed is not None:
                    axis, _ = part.fixed
                    distances.append(self.support.distance(part.at, axis))
                elif part.rows is not self.block.values:
                    distances.append(self.support.distance(part.at))
        return overlap_bias(distances, shares, self.inference.sandwich.fitted)


def _has_steps(quantity: Quantity) -> bool:
    """Whether a slope is taken as a step between two fits at some rows."""
    return len(quantity.parts) > 1 and any(part.output == MEAN for part in quantity.parts)


def _shares(groups: Ints, count: int, weights: Floats) -> Floats:
    """Each row's weight in each group's average, as [row, group], before it is normalised."""
    return (groups[:, None] == np.arange(count)) * weights[:, None]


def _averages(
    by_scenario: list[list[Quantity]],
    groups: Ints,
    noise: Floats,
    smoother: Smoother,
    rows: Ints | None,
) -> Averages:
    """Every scenario's averages, for a smoother fitted to these rows of the sample (None: all)."""
    count, weights = int(groups.max()) + 1, smoother.sample.weights
    shares = _shares(groups if rows is None else groups[rows], count, weights)
    if rows is not None:
        by_scenario = [
            [quantity.take(rows) for quantity in quantities] for quantities in by_scenario
        ]
    error_variances = noise if rows is None else None  # a resample needs only the values
    return Averages.join(
        [
            average_quantities(smoother, quantities, shares, error_variances)
            for quantities in by_scenario
        ]
    )


def read_scenarios(at: Any, block: Block, frame: pd.DataFrame) -> dict[str, Scenario]:
    """The sample under each combination of values."""
    if not isinstance(at, Mapping):
        raise TypeError("at must be a dict of values by column, such as {'educ': [12, 16]}.")
    if not at:
        return {"": Scenario(frame, block.values)}
    for name in at:
        check_choice("at", name, [c for v in block.variables for c in v.columns])
    choices = [[value] if np.ndim(value) == 0 else list(value) for value in at.values()]
    if not 0 < np.prod([len(choice) for choice in choices], dtype=float) <= MOST_ESTIMATES:
        raise ValueError(f"at must give from 1 to {MOST_ESTIMATES} combinations of values.")
    scenarios = {}
    for values in product(*choices):
        setting = dict(zip(at, values, strict=True))
        label, changed = ", ".join(f"{k}={v}" for k, v in setting.items()), frame.assign(**setting)
        scenarios[label] = Scenario(changed, block.encode(changed)[0])
        if np.isnan(scenarios[label].rows).any():
            raise ValueError(f"With {label}, some term has a missing value, and so no average.")
    return scenarios


def read_groups(over: Any, dataset: Dataset) -> tuple[list[str], Ints]:
    """The groups' names, and each row's group."""
    if over is None:
        return [""], np.zeros(dataset.nobs, dtype=np.int64)
    if isinstance(over, pd.Series):
        keys = dataset.aligned(over, "over").to_frame(over.name or "group")
    else:
        columns = [over] if isinstance(over, str) else list(over)
        if not columns or not all(isinstance(column, str) for column in columns):
            raise ValueError(
                "over must name columns of the model. For other groups, pass a Series."
            )
        keys = pd.DataFrame({column: dataset.aligned(column, "over").array for column in columns})
    if keys.isna().any(axis=None):
        raise ValueError("over is missing for some of the rows that the model uses.")
    grouped = keys.reset_index(drop=True).groupby(list(keys), observed=True)
    found = grouped.size().index.to_frame().itertuples(index=False)
    names = [", ".join(f"{k}={v}" for k, v in zip(keys, row, strict=True)) for row in found]
    return names, grouped.ngroup().to_numpy()
