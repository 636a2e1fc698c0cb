"""scikit-learn estimators over `npreg` and `npudens`, for pipelines and model selection.

They need the extra `sklearn`. They take `weights` instead of `sample_weight`, which promises
the same fit as repeating rows: cross-validation would leave out only one of a row's copies.
"""

from collections.abc import Callable
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, DensityMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from npreg.common import Floats
from npreg.data import as_frame, build_dataset
from npreg.estimators.density.model import npudens
from npreg.estimators.regression.model import (
    KernelRegressionFit,
    KernelRegressionResults,
    RegressionType,
    regression_model,
)
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.options import (
    KERNEL_OPTIONS,
    BandwidthType,
    ContinuousKernel,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
    read_options,
)
from npreg.smoothing.kernel_means.mean import LOG_FLOOR


def _regression_for_prediction(
    formula: str,
    data: pd.DataFrame,
    weights: Floats | None,
    missing: Missing,
    regtype: RegressionType | None = None,
    degree: int | None = None,
    **shared: Any,
) -> KernelRegressionResults:
    """`npreg`, where a local constant fit may have collinear columns, as one-hot codes are.

    Its predictions are sound, and the effects of those columns are NaN.
    """
    dataset = build_dataset(formula, data, response="numeric", weights=weights, missing=missing)
    options = read_options(dict.fromkeys(KERNEL_OPTIONS) | shared)
    model = regression_model(dataset, options, regtype, degree)
    return KernelRegressionResults(KernelRegressionFit(model, choose_bandwidths(model)))


def _is_other_table(X: Any) -> bool:
    return isinstance(nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame)


class _KernelEstimator(BaseEstimator):
    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        """X with named columns. A table keeps its dtypes, so that factors stay factors."""
        if isinstance(X, pd.DataFrame) or _is_other_table(X):
            X = as_frame(X)
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(self, X, reset=reset, dtype=float, ensure_min_samples=1 + reset)
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(self.n_features_in_)])
        return pd.DataFrame(X).set_axis(list(names), axis=1).reset_index(drop=True)

    def _fit(self, function: Callable[..., Any], X: Any, y: Any, weights: Any) -> Self:
        table, formula = self._table(X, reset=True), "~ ."
        if y is not None:
            response = "y"
            while response in table:
                response += "_"
            table, formula = table.assign(**{response: y}), f"{response} ~ ."
        options = {name: value for name, value in self.get_params().items() if value is not None}
        weights = None if weights is None else np.asarray(weights)
        self.results_ = function(formula, table, weights=weights, missing="raise", **options)
        self.bandwidth_ = self.results_.bandwidth
        return self

    def _estimate(self, X: Any) -> Floats:
        check_is_fitted(self)
        return self.results_.predict(self._table(X, reset=False)).to_numpy(copy=True)


class KernelRegressor(RegressorMixin, _KernelEstimator):
    """Kernel regression of y on every column of X. The parameters are those of `npreg`.

    Attributes
    ----------
    results_
        The full results, with intervals, effects and a summary.
    bandwidth_
        Their `Bandwidth`, which can be passed back as `bws`.

    Examples
    --------
    >>> model = KernelRegressor(regtype="ll", bws=[1.0]).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.predict([[1.5]]).round(6).tolist()
    [4.0]
    """

    def __init__(
        self,
        *,
        regtype: RegressionType | None = None,
        degree: int | None = None,
        bws: GivenBandwidths | None = None,
        bwmethod: Literal["cv.ls", "cv.aic", "plugin", RuleOfThumb] | None = None,
        bwtype: BandwidthType | None = None,
        ckertype: ContinuousKernel | None = None,
        ckerorder: KernelOrder | None = None,
        ukertype: UnorderedKernel | None = None,
        okertype: OrderedKernel | None = None,
        nmulti: int | None = None,
        seed: int | None = None,
        n_jobs: int | None = None,
        guards: bool | None = None,
    ) -> None:
        self.regtype, self.degree = regtype, degree
        self.bws, self.bwmethod, self.bwtype = bws, bwmethod, bwtype
        self.ckertype, self.ckerorder = ckertype, ckerorder
        self.ukertype, self.okertype = ukertype, okertype
        self.nmulti, self.seed, self.n_jobs, self.guards = nmulti, seed, n_jobs, guards

    def fit(self, X: Any, y: Any, weights: Any = None) -> Self:
        """Choose bandwidths and fit. `weights` are sampling weights, not counts."""
        return self._fit(
            _regression_for_prediction, X, column_or_1d(y, dtype=float, warn=True), weights
        )

    def predict(self, X: Any) -> Floats:
        """The estimated mean of y at each row."""
        return self._estimate(X)


class KernelDensity(DensityMixin, _KernelEstimator):
    """The joint density of the columns of X. The parameters are those of `npudens`.

    Its attributes are `results_` and `bandwidth_`, as in `KernelRegressor`.

    Examples
    --------
    >>> model = KernelDensity(bws=[1.0]).fit([[-1.0], [1.0]])
    >>> model.score_samples([[0.0]]).round(4).tolist()
    [-1.4189]
    """

    def __init__(
        self,
        *,
        bws: GivenBandwidths | None = None,
        bwmethod: Literal["cv.ml", "cv.ls", "plugin", RuleOfThumb] | None = None,
        bwtype: BandwidthType | None = None,
        ckertype: ContinuousKernel | None = None,
        ckerorder: KernelOrder | None = None,
        ukertype: UnorderedKernel | None = None,
        okertype: OrderedKernel | None = None,
        nmulti: int | None = None,
        seed: int | None = None,
        n_jobs: int | None = None,
        guards: bool | None = None,
    ) -> None:
        self.bws, self.bwmethod, self.bwtype = bws, bwmethod, bwtype
        self.ckertype, self.ckerorder = ckertype, ckerorder
        self.ukertype, self.okertype = ukertype, okertype
        self.nmulti, self.seed, self.n_jobs, self.guards = nmulti, seed, n_jobs, guards

    def fit(self, X: Any, y: Any = None, weights: Any = None) -> Self:
        """Choose bandwidths and fit; y is ignored. `weights` are sampling weights, not counts."""
        return self._fit(npudens, X, None, weights)

    def score_samples(self, X: Any) -> Floats:
        """The log density at each row. As in `llf`, a density of 0 or less counts as −708.4."""
        return np.log(np.maximum(self._estimate(X), np.exp(LOG_FLOOR)))

    def score(self, X: Any, y: Any = None) -> float:
        """The log-likelihood of the rows."""
        return float(self.score_samples(X).sum())
