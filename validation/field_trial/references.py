"""The parametric answers, from statsmodels, against which npreg's are judged."""

import warnings
from functools import wraps

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import softmax
from statsmodels.stats.diagnostic import linear_reset


def _quiet(function):
    """Keep a reference's warnings from being counted as npreg's."""

    @wraps(function)
    def quietly(*arguments):
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)

    return quietly


def _covariance(sample):
    """Errors that are robust to heteroskedasticity, and to the dependence within groups."""
    if sample.count_groups(sample.train) == len(sample.train):
        return {"cov_type": "HC1"}
    groups = sample.groups[sample.train.index].to_numpy()
    return {"cov_type": "cluster", "cov_kwds": {"groups": groups}}


@_quiet
def least_squares(sample):
    return smf.ols(sample.case.model, sample.train).fit(**_covariance(sample))


@_quiet
def term_pvalues(sample):
    """For each regressor, the p-value of the Wald test that it has no coefficient in OLS."""
    return least_squares(sample).wald_test_terms(scalar=True).table["pvalue"].astype(float)


@_quiet
def reset_pvalue(sample):
    """The p-value of Ramsey's test of the linear model.

    It is the larger of two: under HC3, one far row cannot make the test reject.
    """
    outcome = sample.train[sample.case.outcome]
    standardised = (outcome - outcome.mean()) / outcome.std()  # or its cube is ill-conditioned
    fit = sm.OLS(standardised.to_numpy(), least_squares(sample).model.exog).fit()
    covariances = (_covariance(sample), {"cov_type": "HC3"})
    return max(float(linear_reset(fit, **each).pvalue) for each in covariances)


@_quiet
def linear_quantile(sample, formula, tau):
    """Linear quantile regression's predictions for the held-out rows."""
    return smf.quantreg(formula, sample.train).fit(q=tau).predict(sample.test)


@_quiet
def logit_probabilities(sample, regressors, labels):
    """A multinomial logit of the training rows' `labels`: held-out rows by levels."""
    columns = pd.concat([sample.train, sample.test])[regressors]
    design = pd.get_dummies(columns, drop_first=True).astype(float)
    design = sm.add_constant(((design - design.mean()) / design.std()).dropna(axis=1))
    codes, levels = pd.factorize(labels, sort=True)
    model = sm.MNLogit(codes, design.loc[sample.train.index].to_numpy())
    fit = model.fit(method="bfgs", maxiter=500, disp=False, skip_hessian=True)
    # Not `fit.predict`, which overflows when the regressors separate the levels.
    log_odds = design.loc[sample.test.index].to_numpy() @ fit.params
    chances = softmax(np.insert(log_odds, 0, 0, axis=1), axis=1)
    return pd.DataFrame(chances, sample.test.index, levels)


@_quiet
def linear_imputation(formula, respondents, others):
    return smf.ols(formula, respondents).fit().predict(others)
