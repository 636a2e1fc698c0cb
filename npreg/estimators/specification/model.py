"""The call of `npcmstest`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import product_kernel, reference_scale
from npreg.common import Floats, Ints, checks_option_names
from npreg.data import aligned, as_frame, build_dataset
from npreg.data.formulas import parse_formula
from npreg.engine.sums import TooMuchWork
from npreg.estimators.regression.model import KernelRegressionFit, npreg
from npreg.estimators.specification.parametric import ParametricFit, read_fit
from npreg.estimators.specification.statistic import checked_seconds, statistics, wild_p_value
from npreg.fitting.options import (
    ColumnLike,
    ContinuousKernel,
    GivenBandwidths,
    KernelOrder,
    Options,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
)
from npreg.outputs.hypothesis import HypothesisTest
from npreg.results.base import fit_of
from npreg.sampling.resampling import Resampler

if TYPE_CHECKING:
    import statsmodels.base.wrapper

# The search favours bandwidths at which the errors happen to look like a pattern. Judged at those
# alone, a correct model would be rejected 9% of the time at the 5% level, so the test also looks
# at this multiple of them.
_SECOND_LOOK = 0.5
_SAME_RESPONSE = 1e-6  # of its range; allows for a copy that was stored in single precision
_SEARCHED = "The p-value is for the larger statistic at these bandwidths and at half of them."


@checks_option_names
def npcmstest(
    fit: "statsmodels.base.wrapper.ResultsWrapper",
    formula: str,
    data: Any,
    *,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    nboot: int = 399,
    seed: int = 0,
    regtype: Literal["lc", "ll"] | None = None,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ls", "cv.aic", "plugin", RuleOfThumb] | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> HypothesisTest:
    """Test that a parametric model's mean is right, against any function of the variables.

    With residuals e and a product kernel K, the statistic is np's Jn,

        Σ e_i·e_j·K_ij / √(2 Σ e_i²·e_j²·K_ij²),

    summed over pairs of different rows. It is large when neighbours' residuals share a sign.
    The p-value is from a wild bootstrap that fits the model again in each draw. If the
    bandwidths were cross-validated, it is that of the larger Jn at them and at half of them.

    Parameters
    ----------
    fit
        The results of `fit` or `fit_constrained` on statsmodels' OLS, WLS or GLM. Frequency
        weights and binomial counts are read as the repeated rows that they stand for.
    formula
        The same response, and the variables that the mean may depend on: ``"y ~ x + z"``.
    data
        The table that `fit` was given. Only the rows that it used are read.
    weights, cluster
        As for `npreg`. By default, the weights of `fit` and the groups of its covariance.
        A fit with ``cov_type="HAC"`` or ``"hac-groupsum"`` needs spans of time as `cluster`.
    nboot, seed
        The number of draws, and their seed.
    regtype
        That of the `npreg` fit whose bandwidths the test takes.
    bws
        Bandwidths to use as given: by term, in formula order, or a `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.ls"``.
    nmulti
        The number of starting points of the search.
    guards
        False lets ties, heaps and serial errors mislead the search, as they do in np.
    ckertype, ckerorder
        The smoothing of continuous variables; by default ``"gaussian"`` and 2.
    ukertype, okertype
        The kernels of unordered and of ordered factors.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    HypothesisTest
        Jn and its p-value.

    References
    ----------
    Hsiao, Li and Racine (2007), A consistent model specification test with mixed categorical and
    continuous data, *Journal of Econometrics* 140.

    Examples
    --------
    >>> import statsmodels.formula.api as smf
    >>> from statsmodels.datasets import engel
    >>> data = engel.load().data
    >>> line = smf.ols("np.log(foodexp) ~ income", data).fit()
    >>> npcmstest(line, "np.log(foodexp) ~ income", data).pvalue < 0.01
    True
    """
    resampler = Options(nboot=nboot, seed=seed).resampler
    parametric, table = read_fit(fit), as_frame(data)
    positions = parametric.positions(table)
    _check_size(parametric, resampler.most_rows)
    rows, response = parametric.observations()

    if weights is not None:
        weights = aligned(weights, table, "weights").iloc[positions[rows]]
    elif np.ptp(parametric.weights):
        weights = parametric.weights[rows]
    if cluster is not None:
        cluster = aligned(cluster, table, "cluster").iloc[positions[rows]]
    elif (groups := parametric.clusters()) is not None:
        cluster = groups[rows]
    observed = table.iloc[positions[rows]]
    if parametric.has_counts:
        formula, observed = _with_response(formula, observed, parametric, rows, response)

    def regression(bwmethod: Any, nmulti: int | None) -> KernelRegressionFit:
        results = npreg(
            formula,
            observed,
            regtype=regtype,
            bws=bws,
            bwmethod=bwmethod,
            nmulti=nmulti,
            guards=guards,
            ckertype=ckertype,
            ckerorder=ckerorder,
            ukertype=ukertype,
            okertype=okertype,
            weights=weights,
            cluster=cluster,
            missing="raise",
            seed=seed,
            n_jobs=n_jobs,
            progress=progress,
        )
        _check_response(fit_of(results), response)
        return fit_of(results)

    if bws is None:
        _check_cost(regression("normal-reference", None), nboot)
    return _test(parametric, regression(bwmethod, nmulti), rows, response, resampler)


def _check_cost(trial: KernelRegressionFit, draws: int) -> None:
    """Refuse before the search, at reference bandwidths, what would be refused after it."""
    dimensions = trial.model.dimensions
    scale = reference_scale(len(trial.sample), dimensions)
    kernel = product_kernel(dimensions, np.array([each.start(scale) for each in dimensions]))
    checked_seconds(trial.sample, [kernel, kernel], draws)


def _test(
    parametric: ParametricFit,
    kernel_fit: KernelRegressionFit,
    rows: Ints,
    response: Floats,
    resampler: Resampler,
) -> HypothesisTest:
    """The test at a kernel fit's bandwidths, on observations with these rows and responses."""
    sample, selection, kept = kernel_fit.sample, kernel_fit.selection, kernel_fit.dataset.kept
    model = parametric.linearised(rows[kept], response[kept])
    # Rows that are equal in the formula's variables may differ in the model's. With those as
    # well, a row gets the same signs wherever it stands in the table.
    told_apart = replace(sample, y=np.column_stack([sample.y, parametric.inputs()[rows[kept]]]))
    signs = resampler.multipliers(told_apart)

    listed = ", ".join(f"{name} {value:.4g}" for name, value in kernel_fit.bandwidth.values.items())
    kernels, notes = [kernel_fit.kernel], [f"Bandwidths: {listed}."]
    if selection.method in kernel_fit.model.criteria:
        narrower = _SECOND_LOOK * selection.values
        kernels.append(product_kernel(kernel_fit.model.dimensions, narrower))
        notes.append(_SEARCHED)
    with kernel_fit.options.working():
        pvalue = wild_p_value(sample, kernels, model, signs)
        statistic = float(statistics(sample, kernels[0], model.residuals[:, None])[0])
    if np.isnan(statistic):
        raise ValueError("No two rows are within the kernel's reach of each other. Widen bws.")

    header = [
        ("Dep. Variable", kernel_fit.response_name),
        ("Model", type(parametric.model).__name__),
        ("No. Observations", len(sample)),
        ("Bandwidth Method", selection.method),
        ("Bootstrap", "wild cluster" if sample.design.clustered else "wild"),
        ("Draws", resampler.draws),
    ]
    return HypothesisTest(
        "Consistent Model Specification Test",
        "The parametric model of the mean is correct.",
        statistic,
        pvalue,
        header,
        [*notes, *kernel_fit.bandwidth.notes],
    )


def _check_size(parametric: ParametricFit, most_rows: int) -> None:
    """Refuse too many observations before their rows are written out."""
    if parametric.nobs <= most_rows:
        return
    advice = "Lower nboot"
    if parametric.trials is not None:
        advice += ", or fit with cov_type='HC0' to count each row of trials as one observation"
    raise TooMuchWork(
        f"fit stands for {parametric.nobs:,} observations, and the limit with this many draws is "
        f"{most_rows:,}. {advice}."
    )


def _with_response(
    formula: str, observed: pd.DataFrame, parametric: ParametricFit, rows: Ints, response: Floats
) -> tuple[str, pd.DataFrame]:
    """For binomial counts, a formula and a table whose response is that of each observation.

    The formula given may have the successes and failures on its left, or the share of successes.
    """
    given = build_dataset(formula, observed, response="several", missing="raise").response.values
    if given.shape[1] == 1 and parametric.trials is None:
        return formula, observed
    shares = given[:, 0] if given.shape[1] == 1 else given[:, 0] / given.sum(axis=1)
    if not _same_response(shares, parametric.response[rows]):
        raise ValueError(
            f"The response of {formula!r} in data differs from the response of fit. Write "
            "'successes + failures ~ ...', and use the table that the model was fitted to."
        )
    names = tuple(name for name in observed.columns if isinstance(name, str))
    left, right = (
        {column for variable in part.variables for column in variable.columns}
        for part in parse_formula(formula, names, (), False)
    )
    name = "success"
    while name in names:
        name += "_"
    # The counts must go, or a dot in the formula would take them for regressors.
    table = observed.drop(columns=list(left - right)).assign(**{name: response})
    return f"{name} ~ {formula.partition('~')[2]}", table


def _same_response(ours: Floats, theirs: Floats) -> bool:
    # For a text response, statsmodels' binomial family codes the first level as 1.
    tolerance = _SAME_RESPONSE * np.ptp(theirs)
    return any(np.allclose(each, theirs, rtol=0, atol=tolerance) for each in (ours, 1 - ours))


def _check_response(kernel_fit: KernelRegressionFit, response: Floats) -> None:
    if not _same_response(kernel_fit.sample.y[:, -1], response[kernel_fit.dataset.kept]):
        raise ValueError(
            f"{kernel_fit.response_name!r} in data differs from the response of fit. Use the same "
            "response, and the table that the model was fitted to."
        )
