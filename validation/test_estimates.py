"""At given bandwidths, every estimator equals np's on np's own data."""

from functools import cache

import numpy as np
import pytest

import npreg
from npreg.rbridge import compare, load_dataset, r_value
from validation.report import describe

KERNELS = [
    *({"ckertype": k, "ckerorder": r} for k in ("gaussian", "epanechnikov") for r in (2, 4, 6, 8)),
    {"ckertype": "uniform"},
    {"ckertype": "epan2"},
]
PLAIN = [{}, {"ckertype": "epanechnikov"}, {"ckertype": "uniform"}, {"ckerorder": 4}]
FACTORS = [{"okertype": "liracine"}, {"ukertype": "liracine", "okertype": "wangvanryzin"}]
NEIGHBOURS = [{"bwtype": "generalized_nn"}, {"bwtype": "adaptive_nn"}]
REGRESSIONS = [{"regtype": "lc"}, {"regtype": "ll"}]
AIC = [{"bwmethod": "cv.aic"}]
LEAST_SQUARES = [{"bwmethod": "cv.ls"}]
DENSITIES = [{"bwmethod": "cv.ml"}, *LEAST_SQUARES]

WAGES = "lwage ~ female + married + educ + exper + tenure"
GROWTH = "growth ~ oecd + ordered(year) + initgdp + inv"
GEYSER = "~ eruptions + waiting"


def cases(estimator, name, formula, bws, first=({},), second=({},)):
    for options in (a | b for a in first for b in second):
        label = (estimator, f"{name}: `{formula}`", describe(options))
        yield pytest.param(name, formula, options | {"bws": bws}, label, id=" ".join(label))


CASES = [
    *cases("npreg", "cps71", "logwage ~ age", [5.3], REGRESSIONS, KERNELS + AIC),
    *cases("npreg", "wage1", WAGES, [0.05, 0.2, 4.3, 9.7, 11.3], REGRESSIONS, PLAIN + AIC),
    *cases("npreg", "oecdpanel", GROWTH, [0.2, 0.8, 0.6, 0.7], REGRESSIONS, FACTORS),
    *cases("npreg", "Italy", "gdp ~ year", [0.6], FACTORS),
    *cases("npreg", "oecdpanel", "growth ~ oecd + inv", [0.2, 60], REGRESSIONS, NEIGHBOURS),
    *cases("npudens", "faithful", GEYSER, [0.41, 5.3], DENSITIES, KERNELS),
    *cases("npudens", "Italy", "~ year + gdp", [0.6, 1.1], DENSITIES, [{}, *FACTORS]),
    *cases(
        "npudens",
        "wage1",
        "~ lwage + female + ordered(numdep)",
        [0.2, 0.1, 0.3],
        DENSITIES,
        FACTORS,
    ),
    *cases("npudens", "oecdpanel", "~ growth + inv", [40, 60], NEIGHBOURS),
    *cases("npudist", "faithful", GEYSER, [0.21, 2.3], KERNELS),
    *cases("npudist", "Italy", "~ year + gdp", [0.3, 0.8], [{}, *FACTORS]),
    *cases("npcdens", "faithful", "eruptions ~ waiting", [0.21, 4.3], DENSITIES, PLAIN),
    *cases("npcdens", "Italy", "gdp ~ year", [0.6, 0.6], FACTORS),
    *cases("npcdens", "wage1", "lwage + female ~ educ + married", [0.2, 0.1, 1.7, 0.2], FACTORS),
    *cases("npcdens", "wage1", "ordered(numdep) ~ exper", [0.2, 4.1], [{}, *FACTORS]),
    *cases("npcdens", "oecdpanel", "growth ~ inv", [40, 60], NEIGHBOURS),
    *cases("npcdist", "faithful", "eruptions ~ waiting", [0.21, 4.3], PLAIN),
    *cases("npcdist", "Italy", "gdp ~ year", [0.4, 0.6], FACTORS),
    *cases("npcdist", "wage1", "ordered(numdep) ~ exper + female", [0.2, 4.1, 0.1], FACTORS),
    *cases("npqreg", "cps71", "logwage ~ age", [0.15, 3.1], [{}, {"tau": [0.1, 0.75]}]),
    *cases(
        "npconmode", "birthwt", "factor(race) ~ lwt + factor(smoke)", [0.1, 15.3, 0.2], PLAIN[:2]
    ),
    *cases(
        "npplreg",
        "wage1",
        "lwage ~ female + educ * tenure | exper + married",
        [4.1, 0.1],
        REGRESSIONS,
        PLAIN[:2],
    ),
    *cases("npscoef", "wage1", "lwage ~ educ + married | exper + female", [6.3, 0.1], PLAIN[:3]),
    *cases(
        "npscoef", "oecdpanel", "growth ~ initgdp + inv | ordered(year) + oecd", [0.5, 0.2], FACTORS
    ),
    *cases(
        "npindex",
        "wage1",
        "lwage ~ educ + exper + female",
        [1.1],
        [{"beta": [1, 0.1, 3]}],
        PLAIN[:2],
    ),
    *cases(
        "npindex",
        "birthwt",
        "low ~ smoke + age + lwt",
        [0.4],
        [{"beta": [1, -0.05, -0.02], "method": "kleinspady"}],
    ),
]
dataset = cache(load_dataset)


def new_rows(data):
    """Twenty rows that mix the sample's, with real numbers moved off their observed values."""
    rng = np.random.default_rng(0)
    new = data.sample(20, random_state=0)
    for name in set(data.select_dtypes(float)) - {"numdep", "smoke", "race"}:
        new[name] += 0.1 * data[name].std() * rng.normal(size=len(new))
    return new


@pytest.mark.parametrize(("name", "formula", "options", "label"), CASES)
def test_estimates(name, formula, options, label, report):
    fit = getattr(npreg, label[0])(formula, dataset(name), **options)
    report.table("Given bandwidths", label, compare(fit, new_rows(dataset(name))))


@pytest.mark.parametrize("operator", ["normal", "derivative", "integral", "convolution"])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_kernel_sums(operator, leave_one_out, report):
    data, bws = dataset("oecdpanel"), [0.6, 0.2, 0.4]
    options = {"operator": operator, "leave_one_out": leave_one_out}
    theirs = r_value(
        """npksum(txdat = data.frame(data$inv, data$oecd, ordered(data$year)), bws = bws,
            tydat = data$growth, operator = c(operator, "normal", "normal"),
            leave.one.out = leave_one_out)$ksum""",
        data=data, bws=bws, **options,
    )  # fmt: skip
    chosen = options | {"operator": {"inv": operator}}
    ours = npreg.npksum("~ inv + oecd + ordered(year)", data, values="growth", bws=bws, **chosen)
    label = ("npksum", "oecdpanel: `~ inv + oecd + ordered(year)`", describe(options))
    report.close(
        "Given bandwidths", label, "sums", ours, theirs, 1e-7 if operator == "integral" else 1e-9
    )
