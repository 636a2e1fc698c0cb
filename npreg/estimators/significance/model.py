"""The call of `npsigtest`."""

from collections.abc import Sequence

import pandas as pd

from npreg.common import check_choice, checks_option_names, chosen_names
from npreg.estimators.regression.model import KernelRegressionResults
from npreg.estimators.significance.statistic import Significance
from npreg.fitting.options import Options
from npreg.outputs.hypothesis import HypothesisTest
from npreg.results.base import fit_of


@checks_option_names
def npsigtest(
    fit: KernelRegressionResults,
    terms: str | Sequence[str] | None = None,
    joint: bool = False,
    *,
    pivot: bool = True,
    nboot: int = 399,
    seed: int = 0,
) -> HypothesisTest:
    """Test that the mean does not depend on a term at any values of the others.

    The statistic is the mean over rows of (g_i/s_i)², where g is the term's column of
    `fit.gradients` and s its standard error under the null. The p-value is from a wild
    bootstrap around the fit without the term, with the fit's weights and clusters.

    Unequal weights may depend on the errors, and would then make the test reject too often. So
    g is the same gradient estimated from the pseudo-response m₀ + (w/v)·(y − m₀) with weights
    v, where m₀ is the fit without the term and v a kernel regression of w on the regressors.

    Parameters
    ----------
    fit
        The results of `npreg`.
    terms
        The terms to test; by default all.
    joint
        Test them together, by the mean of their statistics, instead of one by one.
    pivot
        If False, the statistic is the mean of the squares of `fit.gradients`, with or without
        weights. It equals np's with ``pivot=FALSE``.
    nboot, seed
        The number of draws, and their seed.

    Returns
    -------
    HypothesisTest
        A statistic and a p-value for each test.

    References
    ----------
    Racine (1997), Consistent significance testing for nonparametric regression, *Journal of
    Business and Economic Statistics* 15.

    Racine, Hart and Li (2006), Testing the significance of categorical predictor variables in
    nonparametric regression models, *Econometric Reviews* 25.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> from npreg import npreg, npsigtest
    >>> npsigtest(npreg("np.log(foodexp) ~ np.log(income)", engel.load().data)).pvalue.tolist()
    [0.0025]
    """
    if not isinstance(fit, KernelRegressionResults):
        raise TypeError(f"npsigtest takes the results of npreg, not {type(fit).__name__}.")
    check_choice("joint", joint, (False, True))
    check_choice("pivot", pivot, (False, True))
    resampler = Options(nboot=nboot, seed=seed).resampler
    regression = fit_of(fit)
    block, options = regression.block, regression.options
    resampler.check_size(regression.sample)
    chosen = dict.fromkeys(chosen_names("terms", terms, block.names))
    axes = [block.names.index(name) for name in chosen]
    kinds = [variable.kind for variable in block.variables]
    has_slopes = options.ckertype != "uniform" or regression.degree > 0
    if not has_slopes and any(kinds[axis] == "continuous" for axis in axes):
        raise ValueError(
            "A local constant fit with ckertype='uniform' has no slopes to test. Use "
            "regtype='ll' or another kernel."
        )
    tests = [axes] if joint else [[axis] for axis in axes]
    test = Significance(
        regression.smoother,
        regression.model.dimensions,
        kinds,
        regression.selection.values,
        fit.local_size,
        pivot,
    )
    with options.working():
        (statistics, pvalues), rows = test.run(tests, resampler)

    names = [", ".join(block.names[axis] for axis in tested) for tested in tests]
    header = [
        ("Dep. Variable", fit.response_name),
        ("No. Observations", fit.nobs),
        ("Statistic", "studentised" if pivot else "not studentised"),
        ("Bootstrap", "wild cluster" if regression.sample.design.clustered else "wild"),
        ("Draws", nboot),
    ]
    notes = ["Bandwidths are held at the fit's in every draw."]
    if test.uses_pseudo_response:
        notes.append("Gradients are of a pseudo-response, since weights may depend on the errors.")
    if rows < fit.nobs:
        notes.append(f"Gradients use all rows, and are averaged over a sample of {rows:,}.")
    return HypothesisTest(
        "Kernel Regression Significance Test",
        f"The mean does not depend on {'any of these terms' if joint else 'the term'}.",
        pd.Series(statistics, names, name="statistic"),
        pd.Series(pvalues, names, name="pvalue"),
        header,
        notes,
    )
