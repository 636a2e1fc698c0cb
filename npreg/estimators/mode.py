"""The conditional mode of a factor: classification by estimated probabilities."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from npreg.common import Floats, checks_option_names, nan_where
from npreg.data import Block, build_dataset
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.conditional import ConditionalFit
from npreg.fitting.fit import Target, warn_if_undefined
from npreg.fitting.options import (
    BandwidthType,
    BootstrapScheme,
    ColumnLike,
    ContinuousKernel,
    CovarianceType,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
    read_options,
)
from npreg.fitting.outcomes import conditional_density_model
from npreg.inference import classification
from npreg.outputs.prediction import Pointwise, Predictions
from npreg.outputs.tables import Header
from npreg.results.base import Results, computes

_MOST_PRINTED_LEVELS = 12
_TIE = 1e-12  # probabilities this close differ only by rounding


@checks_option_names
def npconmode(
    formula: str,
    data: Any,
    *,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ml", "cv.ls", RuleOfThumb] | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    undersmooth: bool = False,
    bwtype: BandwidthType | None = None,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    missing: Missing = "drop",
    cov_type: CovarianceType = "robust",
    bootstrap: BootstrapScheme | None = None,
    nboot: int | None = None,
    block_length: int | None = None,
    seed: int = 0,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> "ModeResults":
    """The most likely level of a factor: the g at which f̂(g | x) is largest.

    f̂ is the estimate of `npcdens`. As in np, a tie goes to the last level.

    Parameters
    ----------
    formula
        Such as ``"choice ~ income + region"``. The response is a factor even if it holds numbers.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bws
        Bandwidths to use as given: by term, in formula order with the outcomes first, or a
        `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.ml"``.
    nmulti
        The number of starting points of the search.
    guards
        False lets ties, heaps and serial errors mislead the search, as they do in np.
    undersmooth
        Shrink the bandwidths until their bias vanishes.
    bwtype, ckertype, ckerorder
        The smoothing of continuous variables; by default ``"fixed"``, ``"gaussian"`` and 2.
    ukertype, okertype
        The kernels of unordered and of ordered factors.
    weights, cluster
        Sampling weights, and groups that share their errors: a column name, an array or a Series.
    missing
        Whether to drop the rows that lack a term, or to raise an error.
    cov_type, bootstrap, nboot, block_length
        How errors are estimated. A bootstrap is by default ``"wild"``, with 399 draws.
    seed
        The seed of the search and of any bootstrap.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    ModeResults
        The predicted levels, their probabilities, and the confusion matrix.

    References
    ----------
    Hall, Racine and Li (2004), Cross-validation and the estimation of conditional probability
    densities, *Journal of the American Statistical Association* 99.

    Examples
    --------
    >>> fit = npconmode("g ~ x", {"g": list("aabb"), "x": [1, 2, 3, 4]}, bws=[0, 1])
    >>> fit.predict({"x": [2]}).tolist(), fit.predict_proba({"x": [2]}).round(2).values.tolist()
    (['a'], [[0.68, 0.32]])
    """
    options = read_options(locals())
    dataset = build_dataset(
        formula, data, response="factor", weights=weights, cluster=cluster, missing=missing
    )
    model = conditional_density_model("npconmode", dataset, options)
    return ModeResults(ModeFit(model, choose_bandwidths(model)))


class ModeFit(ConditionalFit):
    """Each level's probability. `estimate`, which a contour plot draws, is the last level's."""

    quantity = "Probability"

    @property
    def block(self) -> Block:
        return self.given

    @property
    def levels(self) -> tuple[Any, ...]:
        return self.outcomes.variables[0].levels

    def probabilities(self, rows: Floats) -> Floats:
        """As [row, level]."""
        codes = range(len(self.levels))
        return np.column_stack([self.mean.estimate(_with_level(code, rows)) for code in codes])

    def pointwise_probability(self, code: int, rows: Floats) -> Pointwise:
        """One level's probability at each row, with what its interval needs."""
        return self.pointwise_of(self.mean, _with_level(code, rows))

    def estimate(self, rows: Floats) -> Floats:
        return self.mean.estimate(_with_level(len(self.levels) - 1, rows))

    def pointwise(self, rows: Floats) -> Pointwise:
        return self.pointwise_probability(len(self.levels) - 1, rows)

    def curves(self) -> Mapping[str, Target]:
        return {
            f"{self.response_name} = {level}": partial(self.pointwise_probability, code)
            for code, level in enumerate(self.levels)
        }

    def modes(self, rows: Floats) -> Floats:
        """The code of the last of the most likely levels, or NaN where none has a probability."""
        probabilities = self.probabilities(rows)
        leading = probabilities >= probabilities.max(axis=1, keepdims=True) - _TIE
        last = np.where(leading, np.arange(len(self.levels)), 0.0).max(axis=1)
        return nan_where(~leading.any(axis=1), last)

    @cached_property
    def confusion(self) -> Floats:
        """The sample's weight, as [actual level, predicted level]."""
        predicted = warn_if_undefined(self.modes(self.block.values))
        defined = ~np.isnan(predicted)
        cells = self.outcomes.values[defined, 0].astype(int), predicted[defined].astype(int)
        totals = np.zeros((len(self.levels), len(self.levels)))
        np.add.at(totals, cells, self.dataset.weights[defined])
        return totals


def _with_level(code: int, rows: Floats) -> Floats:
    """Rows of the conditioning variables, with this level of the outcome in front."""
    return np.insert(rows, 0, code, axis=1)


class ModeResults(Results[ModeFit]):
    """The results of `npconmode`."""

    _title = "Conditional Mode Results"

    @computes
    def predict_proba(self, new: Any = None) -> pd.DataFrame:
        """Each level's probability, with a row for each row of `new`."""
        levels = pd.Index(self._fit.levels, name=self.response_name)
        return self._frame(self._fit.probabilities, new, levels)

    @computes
    def predict(self, new: Any = None) -> pd.Series:
        """The most likely level at each row of `new`; NaN where an input is missing."""
        codes = self._series(self._fit.modes, new)
        levels = self._fit.outcomes.decode(codes.to_numpy()[:, None]).iloc[:, 0]
        return levels.set_axis(codes.index).rename(None)

    @computes
    def get_prediction(self, new: Any = None) -> Predictions:  # type: ignore[override]
        """Each level's probability with its error and interval: see `summary_frame`."""
        targets = {
            level: partial(self._fit.pointwise_probability, code)
            for code, level in enumerate(self._fit.levels)
        }
        return self._predictions(self.response_name, targets, self._rows(new))

    @computes
    def confusion_matrix(self) -> pd.DataFrame:
        """The sample's rows, or their weights, by actual level (down) and predicted (across)."""
        counts = self._fit.confusion.astype(float if self._fit.dataset.weighted else int)
        levels = pd.Index(self._fit.levels)
        return pd.DataFrame(counts, levels.rename("actual"), levels.rename("predicted"))

    @property
    @computes
    def accuracy(self) -> float:
        """The share of the sample that is classified correctly: np's CCR."""
        return classification.accuracy(self._fit.confusion / self.nobs)

    @property
    @computes
    def mcfadden(self) -> float:
        """The McFadden-Puig-Kerschner measure: `accuracy` less the squared shares of errors."""
        return classification.mcfadden(self._fit.confusion / self.nobs)

    def _header(self) -> Header:
        return [*super()._header(), ("Accuracy", self.accuracy), ("McFadden", self.mcfadden)]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        if len(self._fit.levels) > _MOST_PRINTED_LEVELS:
            return super()._tables(alpha)
        table = self.confusion_matrix().rename_axis(index=None, columns=None)
        table = table.rename(index="actual {}".format, columns="predicted {}".format)
        return [*super()._tables(alpha), table]
