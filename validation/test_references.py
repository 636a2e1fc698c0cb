"""Standard errors, test statistics, bandwidth rules and splines against R."""

import pytest
import statsmodels.formula.api as smf

import npreg
from npreg.rbridge import load_dataset, r_value, run_r, to_r
from validation.report import describe

SECTION = "Other references"
WAGES = "lwage ~ female + married + educ + exper + tenure"
COLUMNS = [("faithful", "eruptions"), ("wage1", "lwage"), ("oecdpanel", "growth"), ("Italy", "gdp")]


@pytest.mark.parametrize("regtype", ["lc", "ll"])
def test_asymptotic_error_is_nps_with_the_variance_of_residuals(regtype, report):
    """Both are √(σ²·∫K²/(n·h·f)). For σ², np takes the local variance of y, slope and all."""
    data = load_dataset("oecdpanel")[:150]
    formula, bws = "growth ~ initgdp + inv", [0.5, 0.4]
    fit = npreg.npreg(formula, data, bws=bws, regtype=regtype, cov_type="asymptotic")
    theirs = r_value(
        """local <- function(v) fitted(npreg(txdat = fit$eval, tydat = v, bws = bws))
        H <- apply(diag(length(y)), 2, function(v) fitted(npreg(txdat = fit$eval, tydat = v,
            bws = bws, regtype = regtype)))
        squares <- (y - fitted(fit))^2 / (1 - 2 * diag(H) + rowSums(H^2))
        se(fit) * sqrt(local(squares) / (local(y^2) - local(y)^2))""",
        fit=to_r(fit), y=data["growth"], bws=bws, regtype=regtype,
    )  # fmt: skip
    label = (
        "npreg",
        f"oecdpanel, 150 rows: `{formula}`",
        f"regtype={regtype}, cov_type=asymptotic",
    )
    quantity = "standard errors, against np's times √(local variance of residuals / that of y)"
    report.close(SECTION, label, quantity, fit.get_prediction().se_mean, theirs)


def test_asymptotic_error_of_a_density_is_nps(report):
    fit = npreg.npudens(
        "~ eruptions + waiting", load_dataset("faithful"), bws=[0.3, 4.1], cov_type="asymptotic"
    )
    label = ("npudens", "faithful: `~ eruptions + waiting`", "cov_type=asymptotic")
    theirs = r_value("se(fit)", fit=to_r(fit))
    report.close(
        SECTION, label, "standard errors, against np's", fit.get_prediction().se_mean, theirs
    )


def on_wage1(code):
    return run_r(f"data(wage1, envir = environment()); npseed(42); set.seed(42); {code}")


def test_specification_test(report):
    """The published 5.5424 is at the optimum, short of which the vignette's tol = 0.1 now stops."""
    test = on_wage1(
        f"""npcmstest(model = lm({WAGES}, data = wage1, x = TRUE, y = TRUE), ydat = wage1$lwage,
        xdat = wage1[c("female", "married", "educ", "exper", "tenure")],
        nmulti = 1, distribution = "asymptotic")"""
    )
    theirs, bws = r_value("list(test$Jn, test$bws$bw)", test=test)
    wages = load_dataset("wage1")
    ours = npreg.npcmstest(smf.ols(WAGES, wages).fit(), WAGES, wages, bws=bws)
    label = ("npcmstest", f"wage1: `{WAGES}`", "")
    report.close("The vignette", label, f"statistic, {ours.statistic:.4f}", ours.statistic, theirs)
    assert ours.statistic == pytest.approx(5.5424, abs=5e-5)


@pytest.mark.parametrize("regtype", ["lc", "ll"])
@pytest.mark.parametrize("joint", [False, True])
def test_significance_test(regtype, joint, report):
    """Studentised, np's statistic rests on its standard errors, which are 0 for a factor."""
    formula = "lwage ~ educ + exper + female + ordered(numdep)"
    fit = npreg.npreg(
        formula, load_dataset("wage1")[:200], bws=[2.5, 6.1, 0.1, 0.5], regtype=regtype
    )
    code = "npsigtest(fit, joint = joint, pivot = FALSE, boot.num = 9)$In"
    ours = npreg.npsigtest(fit, joint=joint, pivot=False, nboot=19).statistic
    label = (
        "npsigtest",
        f"wage1, 200 rows: `{formula}`",
        f"regtype={regtype}, joint={joint}, pivot=False",
    )
    report.close(
        "Given bandwidths", label, "statistics", ours, r_value(code, fit=to_r(fit), joint=joint)
    )


@pytest.mark.parametrize(("name", "column"), COLUMNS)
def test_rules_for_a_density(name, column, report):
    data = load_dataset(name)
    references = {
        "silverman": ("bw.nrd0(x)", 1e-9),
        "plugin": ("bw.SJ(x, nb = 1e6, tol = 1e-10)", 1e-4),  # R bins the distances
    }
    for method, (code, tolerance) in references.items():
        ours = npreg.npudens(f"~ {column}", data, bwmethod=method).bandwidth.values
        label = ("npudens", f"{name}: `~ {column}`", f"bwmethod={method}")
        theirs = r_value(code, x=data[column])
        report.close(SECTION, label, f"bandwidth, against `{code}`", ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("estimator", "formula"),
    [
        ("npudens", "~ lwage + exper + female"),
        ("npudist", "~ lwage + exper"),
        ("npcdens", "lwage ~ exper + educ"),
        ("npcdist", "lwage ~ exper + educ"),
    ],
)
@pytest.mark.parametrize("order", [2, 4])
def test_normal_reference_is_nps(estimator, formula, order, report):
    data = load_dataset("wage1")
    options = {"bwmethod": "normal-reference", "ckerorder": order}
    ours = getattr(npreg, estimator)(formula, data, **options).bandwidth.values
    orders = "cxkerorder = r, cykerorder = r" if estimator.startswith("npc") else "ckerorder = r"
    code = f"""bw <- {estimator}bw({formula}, data = data, bwmethod = "normal-reference", {orders})
    c(bw$bandwidth$y, bw$bandwidth$x)"""
    label = (estimator, f"wage1: `{formula}`", f"bwmethod=normal-reference, ckerorder={order}")
    report.close(
        SECTION, label, "bandwidths, against np's", ours, r_value(code, data=data, r=order)
    )


@pytest.mark.parametrize(
    ("name", "y", "x"), [("oecdpanel", "growth", "initgdp"), ("Boston", "medv", "lstat")]
)
def test_plugin_for_a_regression_is_near_dpill(name, y, x, report):
    """dpill bins its data. On heaped data it also changes with the order of tied rows."""
    data = load_dataset(name)
    ours = npreg.npreg(f"{y} ~ {x}", data, regtype="ll", bwmethod="plugin").bandwidth.values
    theirs = r_value("KernSmooth::dpill(x, y)", x=data[x], y=data[y])
    label = ("npreg", f"{name}: `{y} ~ {x}`", "regtype=ll, bwmethod=plugin")
    report.close(SECTION, label, "bandwidth, against `KernSmooth::dpill`", ours, theirs, 0.1)


def test_gradient_of_a_probability_is_the_slope_of_nps_estimate(report):
    """np's own gradients are wrong for a factor response."""
    data, formula = load_dataset("wage1"), "female ~ exper + married"
    fit = npreg.npcdens(formula, data, bws=[0.1, 4.1, 0.2])
    theirs = r_value(
        """at <- function(step) predict(fit, newdata = transform(data, exper = exper + step))
        (at(1e-4) - at(-1e-4)) / 2e-4""",
        fit=to_r(fit), data=data,
    )  # fmt: skip
    label, quantity = ("npcdens", f"wage1: `{formula}`", ""), "gradient, against np's differences"
    report.close(SECTION, label, quantity, fit.gradients["exper"], theirs, 1e-8)


@pytest.mark.parametrize(("basis", "joined"), [("additive", "+"), ("tensor", "*")])
@pytest.mark.parametrize("kernel", [True, False])
def test_splines_are_weighted_lm_on_bs(basis, joined, kernel, report):
    """R's crs package is not on conda-forge, so this checks the fit and not its search."""
    data, formula = load_dataset("oecdpanel"), "growth ~ initgdp + inv + oecd"
    options = {"basis": basis, "degree": [3, 2], "segments": [3, 2], "kernel": kernel}
    fit = npreg.crs(formula, data, **options, **({"bws": [0.2]} if kernel else {}))
    model = f"growth ~ splines::bs(initgdp, df = 5) {joined} splines::bs(inv, df = 3, degree = 2)"
    by_level = f"""mean <- data$growth
    for (level in levels(data$oecd)) {{
        own <- data$oecd == level
        mean[own] <- fitted(lm({model}, data, weights = ifelse(own, 1, 0.2)))[own]
    }}
    mean"""
    theirs = r_value(by_level if kernel else f"fitted(lm({model} + oecd, data))", data=data)
    label = ("crs", f"oecdpanel: `{formula}`", describe(options))
    quantity = "mean, against weighted `lm` on `splines::bs`"
    report.close(SECTION, label, quantity, fit.fittedvalues, theirs)


def test_asymptotic_errors_of_a_partially_linear_model_are_nps(report):
    formula = "lwage ~ female + educ + tenure | exper"
    fit = npreg.npplreg(formula, load_dataset("wage1"), bws=[3.1], cov_type="asymptotic")
    label = ("npplreg", f"wage1: `{formula}`", "cov_type=asymptotic")
    theirs = r_value("fit$xcoeferr", fit=to_r(fit))
    report.close(SECTION, label, "standard errors, against np's", fit.bse, theirs)
