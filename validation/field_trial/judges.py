"""For each kind of fit, the questions to put to it and the references to hold it against."""

import numpy as np

from validation.field_trial import flags, references
from validation.field_trial.flags import Estimate
from validation.field_trial.samples import along

FEW_VALUES = 40  # with no more distinct values than this, a spike at each one is no fault
GRID_POINTS = 4000
IQR_OF_A_NORMAL = 1.349
DUMMY_CHANGE = 0.5  # the sd of a balanced dummy
QUARTILES = (0.25, 0.5, 0.75)
CDF_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)


def typical_change(column):
    """The sd, or that of a normal with the same interquartile range if that is smaller."""
    from_quartiles = (column.quantile(0.75) - column.quantile(0.25)) / IQR_OF_A_NORMAL
    return min(column.std(), from_quartiles) if from_quartiles > 0 else column.std()


def density_points(column):
    """A fine grid over all but the tails, joined by the data so that no spike is missed."""
    return np.union1d(np.linspace(*column.quantile([0.005, 0.995]), GRID_POINTS), column)


def cdf_points(column):
    """The percentiles, each of which is a value in the data."""
    return np.unique(np.quantile(column, np.linspace(0, 1, 101), method="inverted_cdf"))


def conditional_slices(sample, points):
    """For each quartile of the first regressor: its value, and rows with the outcome at `points`.

    The other regressors are those of a real row, so that each slice lies within the data.
    """
    first = sample.case.regressors[0]
    ranked = sample.train.sort_values(first, kind="stable")
    for share in QUARTILES:
        row = ranked.iloc[[int(share * len(ranked))]]
        yield row[first].item(), along(row, sample.case.outcome, points)


def _mean_square(errors):
    return np.mean(np.square(np.asarray(errors)))


def _check_loss(errors, tau):
    errors = np.asarray(errors)
    return np.mean(errors * (tau - (errors < 0)))


def regression(sample, fit):
    train, test, y = sample.train, sample.test, sample.case.outcome
    ols = references.least_squares(sample)
    effects = fit.get_margeff() if fit.bandwidth.estimator == "npindex" else fit
    for term in effects.params.index.drop("Intercept", errors="ignore"):
        change = typical_change(train[term]) if term in train else DUMMY_CHANGE
        ours = Estimate(effects.params[term], effects.bse[term])
        theirs = Estimate(ols.params[term], ols.bse[term])
        yield from flags.effect(term, ours, theirs, change / train[y].std())
    losses = (_mean_square(test[y] - model.predict(test)) for model in (fit, ols))
    yield from flags.held_out_loss(*losses, "OLS's squared error")
    yield from flags.degrees_of_freedom(fit.df_model, len(train))


def density(column, fit):
    yield from flags.modes(fit.predict({column.name: density_points(column)}))
    points = cdf_points(column)
    # A density cannot hold a point mass, and rightly puts half of one on each side of its value.
    half_mass = column.value_counts(normalize=True).max() / 2
    yield from flags.distribution(points, fit.cdf({column.name: points}), column, half_mass)


def distribution(column, fit):
    points = cdf_points(column)
    yield from flags.distribution(points, fit.predict({column.name: points}), column)


def conditional_density(sample, fit):
    outcome = sample.train[sample.case.outcome]
    if outcome.nunique() <= FEW_VALUES:
        return
    for value, rows in conditional_slices(sample, density_points(outcome)):
        where = f" at {sample.case.regressors[0]} = {value:.3g}"
        if found := list(flags.modes(fit.predict(rows), where)):
            yield from found
            return


def conditional_distribution(sample, regressors, fit):
    train, test, y = sample.train, sample.test, sample.case.outcome

    def cdf(rows, point):
        return np.asarray(fit.predict(rows.assign(**{y: point})))

    # Averaged over the rows, a conditional distribution is the marginal one.
    points = np.unique(np.quantile(train[y], CDF_SHARES, method="inverted_cdf"))
    yield from flags.distribution(points, [cdf(train, point).mean() for point in points], train[y])

    # Cut between two values: at a value that many rows share, a smooth estimate splits them.
    values = np.unique(train[y])
    midpoints = (values[:-1] + values[1:]) / 2
    cuts = np.unique(midpoints[np.searchsorted(midpoints, points).clip(max=len(midpoints) - 1)])
    ours = theirs = 0.0
    for cut in cuts:
        logit = references.logit_probabilities(sample, regressors, (train[y] <= cut).astype(int))
        ours += _mean_square((test[y] <= cut) - cdf(test, cut))
        theirs += _mean_square((test[y] <= cut) - logit[1])
    yield from flags.held_out_loss(ours, theirs, "the Brier score of logits")


def quantiles(sample, formula, fit):
    test, y = sample.test, sample.case.outcome
    for tau, ours in fit.predict(test).items():
        theirs = references.linear_quantile(sample, formula, tau)
        losses = (_check_loss(test[y] - predicted, tau) for predicted in (ours, theirs))
        yield from flags.held_out_loss(*losses, f"the linear {tau:g} quantile's check loss")
        yield from flags.share_below(tau, ours, test[y], sample.count_groups(test))
        yield from flags.quantile_range(tau, ours, sample.whole[y])


def classes(sample, fit):
    test, labels = sample.test, sample.train[sample.case.outcome]
    actual = test[labels.name].to_numpy()
    majority = labels.mode().iloc[0]
    yield from flags.classification(fit.predict(test), majority, actual, sample.count_groups(test))
    logit = references.logit_probabilities(sample, sample.case.regressors, labels)
    happened = actual[:, None] == logit.columns.to_numpy()
    ours = fit.predict_proba(test)[logit.columns]
    losses = (_mean_square(chances - happened) for chances in (ours, logit))
    yield from flags.held_out_loss(*losses, "a logit's Brier score")


def imputation(sample, deleted, fit):
    y = sample.case.outcome
    respondents, others = sample.train[~deleted], sample.train[deleted]
    ours = Estimate(fit.params["mean"], fit.bse["mean"])
    complete_case_error = sample.train[y].std() / np.sqrt(len(respondents))
    yield from flags.imputed_mean(ours, sample.train[y].mean(), complete_case_error)
    linear = references.linear_imputation(sample.case.model, respondents, others)
    losses = (_mean_square(others[y] - imputed) for imputed in (fit.imputed[deleted], linear))
    yield from flags.held_out_loss(*losses, "OLS's squared error")
    yield from flags.degrees_of_freedom(fit.df_model, len(respondents))


def significance(sample, test):
    parametric = references.term_pvalues(sample)
    for term, pvalue in test.pvalue.items():
        yield from flags.pvalue(term, pvalue, parametric[term])


def specification(sample, test):
    yield from flags.pvalue("linearity", test.pvalue, references.reset_pvalue(sample))
