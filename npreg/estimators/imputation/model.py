"""The call of `krr_impute`."""

from numbers import Real
from typing import Any, Literal

import numpy as np

from npreg.common import check_choice, check_count, checks_option_names, warn
from npreg.engine import parallel
from npreg.estimators.imputation.estimator import Settings, impute, prepare
from npreg.estimators.imputation.fit import ImputationFit
from npreg.estimators.imputation.results import ImputationResults
from npreg.estimators.imputation.survey_data import SurveyData
from npreg.fitting.options import ColumnLike, Options
from npreg.smoothing.ridge.basis import MAX_ORDER, RidgeKernel

MAX_RANK = 2000


@checks_option_names
def krr_impute(
    formula: str,
    data: Any,
    *,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    by: ColumnLike | None = None,
    method: Literal["default", "published"] = "default",
    penalty: Literal["reml", "gcv", "rate"] | float | None = None,
    kernel: Literal["sobolev", "gaussian"] = "sobolev",
    order: Literal[1, 2, 3, 4] | None = None,
    length_scale: float | None = None,
    rank: int | None = None,
    kappa: float | None = None,
    tau: float | None = None,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> ImputationResults:
    """Impute a missing outcome, and estimate its mean with an error that counts the imputation.

    The fit m minimises Σ w (y − m(x))² + λ‖m‖² over respondents, and the estimate is the mean
    of y where it is observed and m(x) where it is not. Its variance is that of the mean of
    η = m(x) + δ ω (y − m(x)), where δ marks respondents and the weights ω ≥ 1 make them
    resemble the whole sample (Wang and Kim 2020). The outcome must be missing at random.

    Parameters
    ----------
    formula
        ``"y ~ x1 + x2 + region"``. Only the outcome may have missing values. A 0/1 or
        two-level outcome is imputed with probabilities.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    weights, cluster
        Sampling weights and primary sampling units: a column name, an array or a Series.
    by
        Column names, Series or arrays whose combinations are domains, each given its own mean.
        The domain joins the covariates if they do not already determine it.
    method
        ``"default"`` leaves linear terms unpenalised and puts held-out residuals in η.
        ``"published"`` follows the paper literally.
    penalty
        λ: ``"reml"`` (the default), ``"gcv"`` (the default of the published method),
        ``"rate"`` for n^(1 − order), or a positive number.
    kernel, order, length_scale
        ``"sobolev"``, of order 1 to 4 (default 2), or ``"gaussian"`` with a length scale for
        covariates mapped to [0, 1] (default √d/4, for d continuous covariates).
    rank
        Of the kernel's factor. The default is 50 for one covariate and 200 for more, plus two
        for each level of a factor.
    kappa, tau
        The penalties on roughness and on the size of ω in the problem that gives the weights.
    n_jobs, progress
        As for the other estimators. The fit needs only one core, which any `n_jobs` allows.

    Returns
    -------
    ImputationResults
        The mean as `params`, the completed column as `imputed`, and `variance_table()`.

    References
    ----------
    Wang and Kim (2020), Variance estimation after kernel ridge regression imputation.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.random(500)
    >>> y = np.where(rng.random(500) < 0.4 + x / 2, 6 * x**2 + rng.normal(size=500), np.nan)
    >>> result = krr_impute("y ~ x", {"y": y, "x": x})
    >>> estimates = result.variance_table()["estimate"].round(1)
    >>> estimates[["Imputed mean", "Complete cases"]].tolist()
    [2.2, 2.7]
    >>> int(result.imputed.isna().sum())
    0
    """
    settings = _settings(method, _kernel(kernel, order, length_scale), penalty, rank, kappa, tau)
    options = Options(n_jobs=n_jobs, progress=progress)
    source = SurveyData(formula, data, weights, cluster, by)
    with (
        # On these small blocks BLAS's own threads only get in the way.
        options.working(),
        parallel.progress_bar("Imputing", total=2) as advance,
    ):
        prepared = prepare(source.survey, settings)
        advance()
        imputation = impute(source.survey, settings, prepared)
        advance()
    results = ImputationResults(ImputationFit(source, settings, imputation))
    if results.cautions:
        warn(" ".join(results.cautions))
    return results


def _positive(option: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{option} must be a positive number, not {value!r}.")
    return float(value)


def _kernel(name: str, order: int | None, length_scale: float | None) -> RidgeKernel:
    check_choice("kernel", name, ("sobolev", "gaussian"))
    if name == "gaussian" and order is not None:
        raise ValueError("order is for kernel='sobolev'; the Gaussian kernel takes length_scale.")
    if name == "sobolev" and length_scale is not None:
        raise ValueError("length_scale is for kernel='gaussian'; the Sobolev kernel takes order.")
    if order is not None:
        check_count("order", order)
        check_choice("order", order, range(1, MAX_ORDER + 1))
    return RidgeKernel(name, int(order or 2), _positive("length_scale", length_scale))


def _settings(
    method: str, kernel: RidgeKernel, penalty: Any, rank: int | None, kappa: Any, tau: Any
) -> Settings:
    check_choice("method", method, ("default", "published"))
    published = method == "published"
    if isinstance(penalty, str):
        check_choice("penalty", penalty, ("reml", "gcv", "rate"))
    else:
        penalty = _positive("penalty", penalty) or ("gcv" if published else "reml")
    if penalty == "rate" and kernel.name != "sobolev":
        raise ValueError("penalty='rate' holds for kernel='sobolev' only. Use 'reml' or 'gcv'.")
    if rank is not None:
        check_count("rank", rank, least=2)
        if rank > MAX_RANK:
            raise ValueError(f"rank is {rank:,}; the limit is {MAX_RANK:,}.")
    kappa, tau = _positive("kappa", kappa), _positive("tau", tau)
    return Settings(published, kernel, penalty, rank, kappa, tau)
