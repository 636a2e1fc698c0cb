"""The conditional mode of a factor: classification by estimated probabilities."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.data import build_dataset
from npreg.estimators.conditional import CONDITIONAL_RULES, DENSITY_CRITERIA
from npreg.fitting.bandwidths import choose
from npreg.fitting.kernel_means import ConditionalResults, outcome_problem
from npreg.fitting.options import SharedOptions, read_options
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.plots.panels import prediction_at
from npreg.results.base import Header, computes

_MOST_PRINTED_LEVELS = 12


def npconmode(formula: str, data: Any, **options: Unpack[SharedOptions]) -> ModeResults:
    """The most likely level of a factor: the g at which f̂(g | x) is largest.

    f̂ is the estimate of `npcdens`, whose bandwidths and options apply. The response is read as
    a factor even if it holds numbers. As in np, a tie goes to the last level.

    Examples
    --------
    >>> fit = npconmode("g ~ x", {"g": list("aabb"), "x": [1, 2, 3, 4]}, bws=[0, 1])
    >>> fit.predict({"x": [2]}).tolist(), fit.predict_proba({"x": [2]}).round(2).values.tolist()
    (['a'], [[0.68, 0.32]])
    """
    checked, data_options = read_options("npconmode", options)
    dataset = build_dataset(formula, data, response="factor", **data_options)
    problem = outcome_problem("npconmode", dataset, checked, DENSITY_CRITERIA, CONDITIONAL_RULES)
    return ModeResults(dataset, checked, problem, choose(problem, checked, dataset.index))


def _with_level(level: int, rows: Floats) -> Floats:
    return np.insert(rows, 0, level, axis=1)


class ModeResults(ConditionalResults):
    """The results of `npconmode`."""

    estimator, title = "npconmode", "Conditional Mode Results"
    _quantity = "Probability"

    @property
    def _levels(self) -> pd.Index:
        return pd.Index(self._outcomes.variables[0].levels, name=self.response_name)

    def _probabilities(self, rows: Floats) -> Floats:
        levels = range(len(self._levels))
        return np.column_stack([self._mean.estimate(_with_level(k, rows)) for k in levels])

    def _estimate(self, rows: Floats) -> Floats:
        """The last level's probability, for the plots that show only one."""
        return self._mean.estimate(_with_level(len(self._levels) - 1, rows))

    @computes
    def predict_proba(self, new: Any = None) -> pd.DataFrame:
        """Each level's probability, with a row for each row of `new`."""
        return self._table(new, self._probabilities, self._levels)

    def predict(self, new: Any = None) -> pd.Series:
        """The most likely level at each row of `new`; NaN where an input is missing."""
        table = self.predict_proba(new)
        chances = table.to_numpy()
        leading = chances >= chances.max(axis=1, keepdims=True) - 1e-12  # ties, within rounding
        codes = np.where(
            leading.any(axis=1), (leading * range(chances.shape[1])).max(axis=1), np.nan
        )
        return self._outcomes.decode(codes[:, None]).iloc[:, 0].set_axis(table.index).rename(None)

    def _of_level(self, level: int, rows: Floats) -> Pointwise:
        return self._intervals(self._mean, _with_level(level, rows))

    @computes
    def get_prediction(self, new: Any = None) -> Predictions:  # type: ignore[override]
        """Each level's probability with its error and interval: see `summary_frame`."""
        encoded = self._encode(new)
        parts = {
            level: self._prediction(partial(self._of_level, k), *encoded)
            for k, level in enumerate(self._levels)
        }
        return Predictions(self.response_name, parts)

    @cached_property
    def _counts(self) -> Floats:
        actual, predicted = self._outcomes.values[:, 0].astype(int), self.predict().cat.codes
        counts = np.zeros((len(self._levels),) * 2)
        np.add.at(counts, (actual, predicted), self.dataset.weights * (predicted >= 0))
        return counts

    def confusion_matrix(self) -> pd.DataFrame:
        """The sample's rows, or their weights, by actual level (down) and predicted (across)."""
        counts = self._counts.astype(float if self.dataset.weighted else int)
        return pd.DataFrame(counts, self._levels.rename("actual"), self._levels.rename("predicted"))

    @property
    def accuracy(self) -> float:
        """The share of the sample that is classified correctly: np's CCR."""
        return float(self._counts.trace() / self.nobs)

    @property
    def mcfadden(self) -> float:
        """The McFadden-Puig-Kerschner measure: `accuracy` less the squared shares of errors."""
        shares = self._counts / self.nobs
        return self.accuracy - float((shares**2).sum() - (shares**2).trace())

    def _curves(self, rows: Floats) -> Mapping[str, Prediction]:
        return {
            f"{self.response_name} = {level}": prediction_at(self, partial(self._of_level, k), rows)
            for k, level in enumerate(self._levels)
        }

    def _header(self) -> Header:
        return [*super()._header(), ("Accuracy", self.accuracy), ("McFadden", self.mcfadden)]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        table = self.confusion_matrix().rename("actual {}".format).rename_axis(index=None)
        table = table.rename(columns="predicted {}".format).rename_axis(columns=None)
        return super()._tables(alpha) + [table] * (len(table) <= _MOST_PRINTED_LEVELS)
