"""The default calls that a case gives rise to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import statsmodels.formula.api as smf
from pandas.api.types import is_numeric_dtype

import npreg
from validation.field_trial import judges, sketches
from validation.field_trial.samples import SEED

ESTIMATORS = (
    "lc",
    "ll",
    "crs",
    "npindex",
    "kleinspady",
    "npplreg",
    "npscoef",
    "npudens",
    "npudist",
    "npcdens",
    "npcdist",
    "npqreg",
    "npconmode",
    "krr_impute",
    "npsigtest",
    "npcmstest",
)
CONDITIONING_REGRESSORS = 2
TAUS = [0.1, 0.5, 0.9]
DELETION_CHANCES = (0.15, 0.45)  # at the least and at the greatest value of the first regressor


@dataclass(frozen=True)
class Call:
    """`fit()` makes the call; `judge(fit)` yields its flags and `sketch(fit)` pictures it."""

    estimator: str
    formula: str
    rows: int
    fit: Callable
    judge: Callable
    sketch: Callable | None = None


def default_calls(sample):
    tags = sample.case.tags
    yield from _unconditional(sample)
    if "multinomial" not in tags:
        yield from _regressions_and_tests(sample)
        yield _imputation(sample)
    if "binary" in tags or "multinomial" in tags:
        yield _classification(sample)
    else:
        yield from _conditional(sample)


def _call(estimator, function, formula, data, judge, sketch=None, **options):
    fit = partial(function, formula, data, n_jobs=1, **options)
    return Call(estimator, formula, len(data), fit, judge, sketch)


def _unconditional(sample):
    """A density and a distribution function for each variable with many values."""
    for name in [sample.case.outcome, *sample.case.regressors]:
        column = sample.whole[name]
        if not is_numeric_dtype(column) or column.nunique() <= judges.FEW_VALUES:
            continue
        for function, judge, sketch in (
            (npreg.npudens, judges.density, sketches.density),
            (npreg.npudist, judges.distribution, sketches.distribution),
        ):
            checks = partial(judge, column), partial(sketch, column)
            yield _call(function.__name__, function, f"~ {name}", sample.whole, *checks)


def _regressions_and_tests(sample):
    case, train = sample.case, sample.train
    judge, sketch = partial(judges.regression, sample), partial(sketches.curves, sample)
    regression = partial(_call, data=train, judge=judge, sketch=sketch)
    local_constant = cache(partial(npreg.npreg, case.model, train, n_jobs=1))  # npsigtest's too
    yield Call("lc", case.model, len(train), local_constant, judge, sketch)
    yield regression("ll", npreg.npreg, case.model, regtype="ll")
    yield regression("crs", npreg.crs, case.model)

    first, *others = case.regressors
    if others:
        yield regression("npindex", npreg.npindex, case.model)
        if "binary" in case.tags:
            yield regression("kleinspady", npreg.npindex, case.model, method="kleinspady")
        smooth_in_first = f"{case.outcome} ~ {' + '.join(others)} | {first}"
        yield regression("npplreg", npreg.npplreg, smooth_in_first)
        yield regression("npscoef", npreg.npscoef, smooth_in_first)

    def significance():
        return npreg.npsigtest(local_constant())

    def specification():
        return npreg.npcmstest(smf.ols(case.model, train).fit(), case.model, train, n_jobs=1)

    for estimator, test, judge in (
        ("npsigtest", significance, judges.significance),
        ("npcmstest", specification, judges.specification),
    ):
        yield Call(estimator, case.model, len(train), test, partial(judge, sample))


def _conditional(sample):
    regressors = sample.case.regressors[:CONDITIONING_REGRESSORS]
    formula = f"{sample.case.outcome} ~ {' + '.join(regressors)}"
    conditional = partial(_call, formula=formula, data=sample.train)
    yield conditional(
        "npcdens",
        npreg.npcdens,
        judge=partial(judges.conditional_density, sample),
        sketch=partial(sketches.conditional_density, sample),
    )
    yield conditional(
        "npcdist",
        npreg.npcdist,
        judge=partial(judges.conditional_distribution, sample, regressors),
    )
    yield conditional(
        "npqreg",
        npreg.npqreg,
        judge=partial(judges.quantiles, sample, formula),
        sketch=partial(sketches.curves, sample),
        tau=TAUS,
    )


def _classification(sample):
    judge = partial(judges.classes, sample)
    return _call("npconmode", npreg.npconmode, sample.case.model, sample.train, judge)


def _imputation(sample):
    """Delete outcomes at random given the first regressor, so that the respondents are biased."""
    case, train = sample.case, sample.train
    chances = np.interp(train[case.regressors[0]].rank(pct=True), (0, 1), DELETION_CHANCES)
    deleted = np.random.default_rng(SEED).random(len(train)) < chances
    survey = train.assign(**{case.outcome: train[case.outcome].mask(deleted)})
    fit = partial(npreg.krr_impute, case.model, survey)
    judge = partial(judges.imputation, sample, deleted)
    return Call("krr_impute", case.model, len(train), fit, judge, partial(sketches.curves, sample))
