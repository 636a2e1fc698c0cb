"""Reading a statsmodels fit for the specification test.

Each way of fitting that the test understands is listed here. Any other is refused, since a fit
that is misread gives a p-value that looks fine and is wrong.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from npreg.common import Floats, Ints
from npreg.estimators.specification.statistic import Linearised

if TYPE_CHECKING:
    from statsmodels.base.wrapper import ResultsWrapper

# statsmodels keeps cov_type as the user typed it; these are in lower case.
_CLASSICAL = ("nonrobust", "fixed scale", "fixed_scale")
_HETEROSKEDASTIC = ("hc0", "hc1", "hc2", "hc3")
_CLUSTERED = ("cluster", "cluster-crv3", "cluster-jk")
_PANEL = ("hac-panel",)
_SERIAL = ("hac", "hac-groupsum")

# A fit that is this many standard errors from its optimum has not converged. A step of s adds
# about s² to a chi-squared statistic, so one that passes cannot move a p-value visibly.
_LONGEST_STEP = 0.1
_ROUNDING = 1e-12  # residuals this small, relative to the response, are rounding error


@dataclass(frozen=True, eq=False)
class ParametricFit:
    """What the test needs of a fit. Arrays have an entry for each row that the model used."""

    model: Any
    results: Any  # of a constrained fit, the results in its free parameters
    response: Floats
    mean: Floats
    jacobian: Floats  # ∂mean/∂β
    weights: Floats  # of one observation
    precision: Floats  # its weight in the estimating equations: `weights` over its variance
    copies: Ints  # frequency weights
    trials: Ints | None  # independent binomial trials, of which `response` is the mean

    @property
    def nobs(self) -> int:
        """The number of observations that the rows stand for."""
        return int(self.copies.sum() if self.trials is None else self.copies @ self.trials)

    @property
    def has_counts(self) -> bool:
        """Whether the response was given in two columns, for successes and failures."""
        return np.ndim(self.model.data.orig_endog) == 2 and self.model.data.orig_endog.shape[1] > 1

    def observations(self) -> tuple[Ints, Floats]:
        """The row and the response of each observation: each copy of a row, and each trial."""
        rows = np.arange(len(self.response))
        if self.trials is None:
            return np.repeat(rows, self.copies), np.repeat(self.response, self.copies)
        successes = np.rint(self.response * self.trials).astype(np.int64)
        counts = np.concatenate([self.copies * successes, self.copies * (self.trials - successes)])
        outcomes = np.repeat([1.0, 0.0], len(rows))
        return np.repeat(np.tile(rows, 2), counts), np.repeat(outcomes, counts)

    def linearised(self, rows: Ints, response: Floats) -> Linearised:
        """The model at these observations."""
        return Linearised(response - self.mean[rows], self.jacobian[rows], self.precision[rows])

    def inputs(self) -> Floats:
        """The columns that tell the model's rows apart, other than the response."""
        shifts = (getattr(self.model, name, None) for name in ("offset", "exposure"))
        given = [np.broadcast_to(each, len(self.response)) for each in shifts if each is not None]
        return np.column_stack([self.weights, self.model.exog, *given])

    def positions(self, table: pd.DataFrame) -> Ints:
        """The positions in the table of the model's rows."""
        labels = self.model.data.row_labels
        dropped, count = getattr(self.model.data, "missing_row_idx", []), len(self.response)
        if labels is not None and table.index.is_unique and labels.isin(table.index).all():
            return table.index.get_indexer(labels)
        if len(table) == count:
            return np.arange(count)
        if len(table) == count + len(dropped):
            return np.delete(np.arange(len(table)), dropped)
        raise ValueError(
            f"fit has {count:,} rows, which are not among the {len(table):,} of data. "
            "Pass the table that it was fitted to."
        )

    def clusters(self) -> np.ndarray | None:
        """The groups within which the fit's covariance lets errors be correlated, if any."""
        cov_type, settings = self.results.cov_type, self.results.cov_kwds
        kind = cov_type.lower()
        if kind in _CLASSICAL + _HETEROSKEDASTIC:
            return None
        if kind in _PANEL and settings["groups"] is None:
            # As in statsmodels, a new unit starts wherever time goes back.
            time = np.ravel(settings["time"])
            return np.append(0, np.cumsum(time[1:] < time[:-1]))
        if kind in _CLUSTERED + _PANEL:
            # statsmodels matches groups to rows by position, whatever a Series' index says.
            groups = np.squeeze(np.asarray(settings["groups"]))
            if groups.ndim > 1:
                raise ValueError(
                    "fit is clustered in two ways, and npcmstest takes one. Give cluster=."
                )
            return groups
        if kind in _SERIAL:
            raise ValueError(
                f"fit has cov_type={cov_type!r}, but npcmstest needs errors that are independent "
                "between rows or between clusters. Give cluster= with spans of time that are "
                "much longer than the errors' memory, such as cluster=data['period'] // 20."
            )
        raise ValueError(
            f"npcmstest does not know what cov_type={cov_type!r} says of the errors. Fit with "
            "cov_type='HC0' if rows are independent, or give cluster=."
        )


def read_fit(fit: "ResultsWrapper") -> ParametricFit:
    """The parts of an OLS, WLS or GLM fit that solves its own estimating equations."""
    model = _checked_model(fit)
    # fit_constrained leaves the covariance's type, and the free parameters, in a second fit.
    results = getattr(fit, "results_constrained", fit)
    mean, ones = np.asarray(results.fittedvalues, dtype=float), np.ones(len(model.endog))
    jacobian, copies, trials = results.model.exog, np.ones(len(ones), np.int64), None
    if hasattr(model, "family"):
        jacobian = jacobian / model.family.link.deriv(mean)[:, None]
        copies = _frequencies(ones * model.freq_weights)
        weights, trials = ones * model.var_weights, _independent_trials(model, results)
        if trials is None:
            weights = weights * model.n_trials
        precision = weights / model.family.variance(mean)
    else:
        weights = precision = ones * model.weights
    parametric = ParametricFit(
        model, results, model.endog, mean, jacobian, weights, precision, copies, trials
    )
    _check_solved(parametric)
    return parametric


def _checked_model(fit: "ResultsWrapper") -> Any:
    from statsmodels.genmod.generalized_linear_model import GLM, GLMResults
    from statsmodels.regression.linear_model import OLS, WLS, OLSResults, RegressionResults

    model = getattr(fit, "model", None)
    if model is None or type(model) not in (OLS, WLS, GLM):
        raise TypeError(
            "npcmstest takes the results of statsmodels' OLS, WLS or GLM, as from smf.ols(...)"
            f".fit(), not {type(model or fit).__name__}. For a logit, probit or Poisson model, "
            "use smf.glm with that family."
        )
    # fit_regularized(refit=True) returns ordinary results, marked as regularized.
    ordinary = type(getattr(fit, "_results", fit)) in (OLSResults, RegressionResults, GLMResults)
    if not ordinary or getattr(fit, "regularized", False):
        raise TypeError(
            "npcmstest takes the results of fit() or fit_constrained(). A penalty, as in "
            "fit_regularized(), biases even a correct model's mean. Fit the terms that you "
            "keep with fit(), and test that."
        )
    if model.endog is None:
        raise ValueError("fit has lost its rows to remove_data(). Fit the model again.")
    if model.endog.ndim > 1:
        raise ValueError("fit has several responses. Fit and test one at a time.")
    return model


def _are_whole(numbers: Floats) -> bool:
    return bool(np.allclose(numbers, np.rint(numbers), rtol=1e-12, atol=1e-9))


def _frequencies(weights: Floats) -> Ints:
    if not _are_whole(weights) or weights.min() < 0:
        raise ValueError(
            "freq_weights count repeated rows, so they must be whole numbers from 0. Give "
            "sampling weights to the model as var_weights."
        )
    return np.rint(weights).astype(np.int64)


def _independent_trials(model: Any, results: Any) -> Ints | None:
    """The trials behind each row of binomial counts, unless the fit allows for overdispersion.

    An estimated scale or a sandwich covariance says that a row's trials may be correlated. The
    row is then one observation, weighted by its number of trials.
    """
    trials = np.asarray(model.n_trials, dtype=float)
    binomial_variance = results.cov_type.lower() in _CLASSICAL and results.scale == 1
    # Within a cluster, trials may be correlated whether or not they share a row.
    clustered = results.cov_type.lower() in _CLUSTERED + _PANEL
    whole = _are_whole(trials) and _are_whole(trials * model.endog)
    if (trials == 1).all() or not whole or not (binomial_variance or clustered):
        return None
    return np.rint(trials).astype(np.int64)


def _check_solved(fit: ParametricFit) -> None:
    """Refuse a fit that the bootstrap's refits would not reproduce, however it came about."""
    residuals = fit.response - fit.mean
    if np.abs(residuals).max() <= _ROUNDING * np.abs(fit.response).max():
        raise ValueError("fit is exact, so it has no residuals to test.")
    counts = fit.copies if fit.trials is None else fit.copies * fit.trials
    merged = Linearised(residuals, fit.jacobian, counts * fit.precision)
    if not np.isfinite(residuals).all() or merged.step_length(fit.copies.sum()) > _LONGEST_STEP:
        raise ValueError(
            "The parameters of fit do not solve its estimating equations: it has not converged, "
            "or they were changed afterwards. Fit it again, with a higher maxiter or rescaled "
            "regressors."
        )
