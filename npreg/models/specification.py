"""The test of a fitted statsmodels regression against a kernel alternative."""

from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Floats, Ints, reject_unknown
from npreg.data import aligned, as_frame
from npreg.engine import parallel
from npreg.methods.bandwidths.dimensions import product_kernel, rate
from npreg.methods.regression.specification import checked_seconds, statistics, wild_p_value
from npreg.models.regression import KernelRegressionResults, npreg
from npreg.models.support.options import Options
from npreg.results.hypothesis import HypothesisTest

_KERNELS = ("ckertype", "ckerorder", "ukertype", "okertype")
_SEARCH = ("bws", "bwmethod", "regtype", "nmulti", "n_jobs", "progress")
_SEARCHED = "The p-value is for the larger statistic at these bandwidths and at half of them."


def npcmstest(
    fit: Any, formula: str, data: Any, *, weights: Any = None, cluster: Any = None,
    nboot: int = 399, seed: int = 0, **options: Any,
) -> HypothesisTest:  # fmt: skip
    """Test that a parametric model's mean is right, against any function of the variables.

    With residuals e and a product kernel K, the statistic is np's Jn,

        Σ e_i·e_j·K_ij / √(2 Σ e_i²·e_j²·K_ij²),

    summed over pairs of different rows. It is large when neighbours' residuals share a sign.
    The p-value is from a wild bootstrap that fits the model again in each draw. If the
    bandwidths were cross-validated, it is that of the larger Jn at them and at half of them.

    Parameters
    ----------
    fit
        The results of statsmodels' OLS, WLS or GLM.
    formula
        The same response, and the variables that the mean may depend on: ``"y ~ x + z"``.
    data
        The table that `fit` was given. Only the rows that it used are read.
    weights, cluster
        As for `npreg`. By default, the weights of `fit` and the groups of its covariance.
    nboot, seed
        The number of draws, and their seed.
    **options
        The kernels, and `bws` or the options of the search by which `npreg` chooses them.

    Examples
    --------
    >>> import statsmodels.formula.api as smf
    >>> from statsmodels.datasets import engel
    >>> data = engel.load().data
    >>> line = smf.ols("np.log(foodexp) ~ income", data).fit()
    >>> npcmstest(line, "np.log(foodexp) ~ income", data).pvalue < 0.01
    True
    """
    own = ("weights", "cluster", "nboot", "seed")
    reject_unknown("npcmstest", options, (*own, *_KERNELS, *_SEARCH))
    resampler = Options(nboot=nboot, seed=seed).resampler
    residuals, jacobian, prior, precision = _linearised(fit)
    table = as_frame(data)
    rows = _rows_used(fit.model, table)
    if weights is None and np.ptp(prior):
        weights = prior
    elif weights is not None:
        weights = aligned(weights, table, "weights").iloc[rows]
    cluster = _groups(fit) if cluster is None else aligned(cluster, table, "cluster").iloc[rows]

    def regression(**chosen: Any) -> KernelRegressionResults:
        design = {"weights": weights, "cluster": cluster, "missing": "raise", "seed": seed}
        return npreg(formula, table.iloc[rows], **design, **chosen)

    if options.get("bws") is None:  # refuse before the search what would be refused after it
        trial = regression(**options | {"bwmethod": "normal-reference"})
        _check_response(trial, fit.model.endog)
        resampler.check_size(trial.sample)
        dimensions = trial.problem.dimensions
        start = [each.start(trial.nobs ** (-1 / rate(dimensions))) for each in dimensions]
        checked_seconds(trial.sample, [product_kernel(dimensions, np.array(start))] * 2, nboot)
    kernel_fit = regression(**options)
    _check_response(kernel_fit, fit.model.endog)
    sample, kernels, kept = kernel_fit.sample, [kernel_fit.kernel], kernel_fit.dataset.kept
    if np.abs(residuals).max() <= 1e-12 * np.abs(fit.model.endog).max():
        raise ValueError("fit is exact, so it has no residuals to test.")
    # The search favours bandwidths at which the errors happen to look like a pattern. Judged at
    # those alone, a correct model would be rejected 9% of the time at the 5% level.
    if searched := kernel_fit.choice.method in kernel_fit.problem.criteria:
        kernels.append(product_kernel(kernel_fit.problem.dimensions, kernel_fit.choice.values / 2))
    with parallel.working(n_jobs=kernel_fit.options.n_jobs, progress=kernel_fit.options.progress):
        parts = residuals[kept], jacobian[kept], precision[kept]
        pvalue = wild_p_value(sample, kernels, *parts, resampler)
        statistic = float(statistics(sample, kernels[0], residuals[kept, None])[0])
    if np.isnan(statistic):
        raise ValueError("No two rows are within the kernel's reach of each other. Widen bws.")

    header = [
        ("Dep. Variable", kernel_fit.response_name),
        ("Model", type(fit.model).__name__),
        ("No. Observations", kernel_fit.nobs),
        ("Bandwidth Method", kernel_fit.choice.method),
        ("Bootstrap", "wild" if sample.clusters is None else "wild cluster"),
        ("Draws", nboot),
    ]
    listed = ", ".join(f"{name} {value:.4g}" for name, value in kernel_fit.bandwidth.values.items())
    return HypothesisTest(
        "Consistent Model Specification Test",
        "The parametric model of the mean is correct.",
        statistic,
        pvalue,
        header,
        [f"Bandwidths: {listed}.", *[_SEARCHED] * searched, *kernel_fit.choice.notes],
    )


def _linearised(fit: Any) -> tuple[Floats, Floats, Floats, Floats]:
    """A model's residuals, ∂mean/∂β, its own weights, and the weights of its scoring step."""
    from statsmodels.genmod.generalized_linear_model import GLM
    from statsmodels.regression.linear_model import OLS, WLS

    model = getattr(fit, "model", None)
    if model is None or type(model) not in (OLS, WLS, GLM):
        raise TypeError(
            "npcmstest takes the results of statsmodels' OLS, WLS or GLM, as from smf.ols(...)"
            f".fit(), not {type(model or fit).__name__}. For a logit, probit or Poisson model, "
            "use smf.glm with that family."
        )
    mean, ones = np.asarray(fit.fittedvalues, dtype=float), np.ones(len(model.endog))
    if isinstance(model, WLS):
        return model.endog - mean, model.exog, ones * model.weights, ones * model.weights
    family, prior = model.family, ones * model.iweights * model.n_trials
    jacobian = model.exog / family.link.deriv(mean)[:, None]
    return model.endog - mean, jacobian, prior, prior / family.variance(mean)


def _rows_used(model: Any, table: pd.DataFrame) -> Ints:
    """The positions in the table of the model's rows."""
    labels, dropped = model.data.row_labels, getattr(model.data, "missing_row_idx", [])
    if labels is not None and table.index.is_unique and labels.isin(table.index).all():
        return table.index.get_indexer(labels)
    if len(table) == len(model.endog):
        return np.arange(len(table))
    if len(table) == len(model.endog) + len(dropped):
        return np.delete(np.arange(len(table)), dropped)
    raise ValueError(
        f"fit has {len(model.endog):,} rows, which are not among the {len(table):,} of data. "
        "Pass the table that it was fitted to."
    )


def _groups(fit: Any) -> Any:
    if getattr(fit, "cov_type", None) != "cluster":
        return None
    groups = np.squeeze(fit.cov_kwds["groups"])
    if groups.ndim > 1:
        raise ValueError("fit is clustered in two ways, and npcmstest takes one. Give cluster=.")
    return groups


def _check_response(kernel_fit: KernelRegressionResults, endog: Floats) -> None:
    ours, theirs = kernel_fit.sample.y[:, -1], endog[kernel_fit.dataset.kept]
    # For a text response, statsmodels' binomial family codes the first level as 1.
    if not any(np.allclose(each, theirs, 0, 1e-6 * np.ptp(theirs)) for each in (ours, 1 - ours)):
        raise ValueError(
            f"{kernel_fit.response_name!r} in data differs from the response of fit. Use the same "
            "response, and the table that the model was fitted to."
        )
