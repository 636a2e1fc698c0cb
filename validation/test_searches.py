"""npreg's search ends no worse than np's, and the examples of np's vignette replay."""

import json

import numpy as np
import pandas as pd
import pytest

import npreg
from npreg.rbridge import compare, from_r, load_dataset, r_value, run_r
from npreg.results.base import fit_of
from validation.designs import DESIGNS, MODELS, mixed_sample
from validation.record import RECORDED, np_answers, np_optimum
from validation.report import describe

WAGES = "lwage ~ female + married + educ + exper + tenure"
BIRTHS = "low ~ smoke + race + ht + ui + ftv + age + lwt"
GEYSER = "~ eruptions + waiting"
LOOSE = ", tol = 0.1, ftol = 0.1"
AIC = {"regtype": "ll", "bwmethod": "cv.aic"}

# The estimator, data, formula, options of both packages, and further arguments of np.
VIGNETTE = [
    ("npreg", "cps71", "logwage ~ age", AIC, ""),
    ("npreg", "wage1", WAGES, AIC, ""),
    ("npreg", "wage1, 400 rows", WAGES, AIC, ""),
    ("npconmode", "birthwt", BIRTHS, {}, LOOSE),
    ("npudens", "faithful", GEYSER, {}, ""),
    ("npudist", "faithful", GEYSER, {}, ""),
    ("npcdens", "Italy", "gdp ~ year", {}, LOOSE),
    ("npcdist", "Italy", "gdp ~ year", {}, LOOSE),
    ("npplreg", "wage1", "lwage ~ female + married + educ + tenure | exper", {}, ""),
    ("npindex", "birthwt", BIRTHS, {"method": "kleinspady"}, ""),
    ("npindex", "wage1", WAGES, {}, ", nmulti = 1"),
    ("npscoef", "wage1", "lwage ~ dfemale + dmarried + educ + exper + tenure | female", {}, ""),
]
OTHERS = [
    ("npreg", "wage1", WAGES, {"regtype": "lc", "bwmethod": "cv.ls"}, ""),
    ("npreg", "wage1", WAGES, {"regtype": "ll", "bwmethod": "cv.ls"}, ""),
    ("npreg", "cps71", "logwage ~ age", {"bwmethod": "cv.ls", "ckertype": "epanechnikov"}, ""),
    ("npreg", "oecdpanel", "growth ~ oecd + initgdp + inv", {"bwmethod": "cv.ls"}, ""),
    ("npreg", "Italy", "gdp ~ year", {"bwmethod": "cv.ls"}, ""),
    ("npreg", "seeded", "y ~ x + g", {"bwmethod": "cv.ls", "bwtype": "generalized_nn"}, ""),
    ("npreg", "seeded", "y ~ x + g", {"bwmethod": "cv.ls", "bwtype": "adaptive_nn"}, ""),
    ("npudens", "seeded", "~ x + z", {"bwmethod": "cv.ml", "bwtype": "adaptive_nn"}, ""),
    ("npudens", "faithful", GEYSER, {"bwmethod": "cv.ls"}, ""),
    ("npudens", "Italy", "~ year + gdp", {"bwmethod": "cv.ml", "okertype": "liracine"}, ""),
    ("npcdens", "cps71", "logwage ~ age", {"bwmethod": "cv.ls"}, ""),
]


def table(name):
    """A data set as the vignette prepares it."""
    if name == "seeded":  # nearest neighbours are np's only where no distances tie
        return mixed_sample(200)
    data = load_dataset(name.split(",")[0])
    if name == "birthwt":
        return data.astype(dict.fromkeys(["low", "smoke", "race", "ht", "ui", "ftv"], "category"))
    if name == "wage1":
        return data.eval(
            "dfemale = 1 * (female == 'Male')\ndmarried = 1 * (married == 'Notmarried')"
        )
    if name == "wage1, 400 rows":
        return data.iloc[r_value("set.seed(123); sample(526)[1:400]") - 1]
    return data


def np_search(estimator, name, formula, options, arguments):
    """np's fit, with the bandwidths of its own search."""
    listed = "".join(f', {key} = "{value}"' for key, value in options.items())
    function = {"npconmode": "npcdens"}.get(estimator, estimator)
    code = f"""npseed(42); set.seed(42)
    suppressWarnings({estimator}({function}bw({formula}, data = data{listed}{arguments})))"""
    return run_r(code, data=table(name))


def own_search(theirs, data):
    """The same model as a fit from np, with the bandwidths searched for afresh."""
    model = fit_of(theirs).model
    options = {**model.settings, "bwmethod": theirs.bandwidth.method}
    options |= {name: getattr(model.options, name) for name in ("bwtype", "ckertype", "okertype")}
    options = {name: value for name, value in options.items() if value is not None}
    if options.pop("beta", None) is not None:
        del options["bwmethod"]  # an index has its own option for the criterion
    return getattr(npreg, model.estimator)(model.dataset.formula, data, **options)


@pytest.mark.parametrize("case", VIGNETTE + OTHERS, ids=lambda c: f"{c[0]} {c[1]} {describe(c[3])}")
def test_search(case, report):
    estimator, name, formula, options, _ = case
    data, in_r = table(name), np_search(*case)
    label = (estimator, f"{name}: `{formula}`", describe(options))
    at_theirs = from_r(in_r, data)
    ours = own_search(at_theirs, data)
    assert not [guard.code for guard in ours.bandwidth.guards if guard.doubtful]
    if case in VIGNETTE:
        report.table("The vignette", label, compare(at_theirs))
    if (estimator, name) == ("npreg", "cps71") and case in VIGNETTE:
        new = pd.DataFrame({"age": np.arange(10.0, 71, 10)})
        report.table("The vignette", label, compare(at_theirs, new))
        theirs = r_value("npsigtest(fit, pivot = FALSE, boot.num = 9)$In", fit=in_r)
        found = npreg.npsigtest(at_theirs, pivot=False, nboot=19).statistic
        report.close(
            "The vignette", ("npsigtest", label[1], "pivot=False"), "statistic", found, theirs
        )
    if (estimator, name) == ("npcdist", "Italy"):
        quantiles = npreg.npqreg(
            formula, data, bws=at_theirs.bandwidth.values, tau=[0.25, 0.5, 0.75]
        )
        report.table(
            "The vignette", ("npqreg", label[1], "tau=[0.25, 0.5, 0.75]"), compare(quantiles)
        )
    if (estimator, name) == ("npreg", "wage1, 400 rows"):
        new = table("wage1").drop(data.index)
        theirs = r_value("predict(fit, newdata = new)", fit=in_r, new=new)
        report.close(
            "The vignette", label, "mean on the other rows", at_theirs.predict(new), theirs
        )
    if estimator == "npplreg":
        theirs = r_value('sapply(fit$bw$bw, "[[", "fval")', fit=in_r)
        for term, own, other in zip(ours.criteria().index, ours.criteria(), theirs, strict=True):
            report.search(label, f"cv.ls for {term}", own, other)
    else:
        method, theirs = r_value("unname(fit$bws[c('method', 'fval')])", fit=in_r)
        report.search(label, method.item(), ours.criterion(), theirs.item())
        if estimator == "npindex":  # np's criterion on birthwt is spoilt by weights that underflow
            assert ours.criterion() <= at_theirs.criterion()
        else:
            assert at_theirs.criterion() == pytest.approx(theirs.item(), rel=1e-7)


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_seeded_design(design, report):
    theirs = np_optimum(design)["criterion"]
    recorded = json.loads((RECORDED / "searches.json").read_text())[design.name]["criterion"]
    assert theirs == pytest.approx(recorded, rel=1e-6), "Run validation/run --record."
    fit = getattr(npreg, design.estimator)(design.formula, design.data(), **design.options)
    assert not fit.bandwidth.guards
    data = f"{design.draw.__name__}, {design.rows} rows: `{design.formula}`"
    label = (design.estimator, data, f"regtype={design.regtype}" if design.regtype else "")
    report.search(label, design.bwmethod, fit.criterion(), theirs)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_recorded_estimates_are_nps(model):
    recorded = json.loads((RECORDED / "estimates.json").read_text())[model.name]
    for name, values in np_answers(model).items():  # np's search for a quantile is random
        kept = np.ravel(recorded[name]).tolist()
        assert np.ravel(values).tolist() == pytest.approx(kept, abs=model.tolerance)
