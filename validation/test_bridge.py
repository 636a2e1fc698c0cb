"""Fits travel to R and back, and exported scripts run under plain Rscript."""

import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import npreg
from npreg.rbridge import compare, from_r, load_dataset, r_value, run_r, to_r
from npreg.rbridge.call import np_call
from npreg.results.base import fit_of
from validation.designs import MODELS, mixed_sample

DATA = mixed_sample()
WORDS = ['say "hi"', "l'été", "back\\slash", '"); stop("ran', "東京 🙂", "two\nlines"]


def awkward():
    rng, n = np.random.default_rng(1), 90
    data = pd.DataFrame(
        {
            "hourly wage ($)": rng.lognormal(size=n),
            "années": rng.uniform(1, 9, n),
            "annees": rng.normal(size=n),
            "if": rng.choice(WORDS, n),
            'q"); stop("ran': rng.random(n) < 0.5,
            "2nd": pd.Categorical(rng.choice([30, 10, 20], n), [30, 10, 99, 20]),
            "check.names": pd.Categorical(rng.choice([0.5, 0.75, 2], n), ordered=True),
            "data": pd.Categorical(rng.choice([3, 1, 7], n), [7, 3, 1], ordered=True),
            "kids": rng.choice([0.0, 1, 4], n),
        },
        index=rng.permutation(n) + 100,
    )
    for row, name in enumerate(["années", "if", "kids", "2nd"]):
        data.loc[100 + row, name] = np.nan
    return data


AWKWARD = (
    'np.log(`hourly wage ($)`) ~ I(années**2 / 9) + scale(annees) + `if` + `q"); stop("ran` + '
    "`2nd` + `check.names` + data + ordered(kids)"
)
AWKWARD_BWS = [2, 1, 0.7, 0.4, 0.5, 0.6, 0.7, 0.8]


def fitted(model):
    return getattr(npreg, model.estimator)(model.formula, DATA, **model.options)


def assert_same(ours, theirs, tolerance=1e-9):
    ours, theirs = np.asarray(ours).squeeze(), np.asarray(theirs).squeeze()
    if ours.dtype == object:
        assert ours.tolist() == theirs.tolist()
    else:
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def run_script(script, expression, folder):
    """The value of an expression after the script, in a fresh R with the plainest locale."""
    write = f'write.csv({expression}, "out.csv", row.names = FALSE)\n'
    (folder / "fit.R").write_text(script + write, encoding="ascii")
    run = subprocess.run(
        ["Rscript", "--vanilla", "fit.R"], cwd=folder, capture_output=True, text=True,
        env=os.environ | {"LC_ALL": "C"},
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    return pd.read_csv(folder / "out.csv")


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_to_r_and_back(model, tmp_path):
    fit = fitted(model)
    in_r = to_r(fit)
    assert_same(fit.fittedvalues, r_value(model.estimates, fit=in_r), model.tolerance)
    run_r("saveRDS(fit, path)", fit=in_r, path=str(tmp_path / "fit.rds"))
    back = from_r(tmp_path / "fit.rds", DATA)
    assert type(back) is type(fit)
    assert_same(back.predict(DATA[:9]), fit.predict(DATA[:9]), 1e-13)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_from_a_call_written_in_r(model):
    in_r = run_r(f"{model.r_code}; fit", data=DATA)
    text = DATA.astype({"g": str, "o": str, "k": int})  # as if read from a CSV file
    ours = from_r(in_r, text)
    assert_same(ours.fittedvalues, r_value(model.estimates, fit=in_r), model.tolerance)
    assert compare(ours, text[:9])["agrees"].all()


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_script_gives_our_numbers(model, tmp_path):
    fit = fitted(model)
    DATA.to_csv(tmp_path / "sample.csv")
    for path in (None, "sample.csv"):
        theirs = run_script(fit.to_r_script(data_path=path), model.estimates, tmp_path)
        assert_same(fit.fittedvalues, theirs, model.tolerance)


def test_awkward_names_and_levels_survive(tmp_path):
    data = awkward()
    fit = npreg.npreg(AWKWARD, data, bws=AWKWARD_BWS, regtype="ll")
    assert fit.nobs == 86
    assert compare(fit, data.dropna()[:9])["agrees"].all()
    in_r = to_r(fit)
    assert r_value("levels(fit$eval$if.)", fit=in_r).tolist() == sorted(WORDS)
    assert r_value("levels(fit$eval$X2nd)", fit=in_r).tolist() == ["30", "10", "20"]
    assert_same(from_r(in_r, data).gradients, fit.gradients, 1e-13)

    data.to_csv(path := tmp_path / 'a "file".csv', index=False)
    for data_path in (None, path):
        theirs = run_script(fit.to_r_script(data_path=data_path), "fitted(fit)", tmp_path)
        assert_same(fit.fittedvalues, theirs)


ODD_NAMES = {
    "dots": {"y": "log.y", "x": "a.b", "z": "a_b", "w": "a b", "g": "if", "o": "東", "k": "京"},
    "long": {name: name * 260 for name in "yxzwgokb"},
}


@pytest.mark.parametrize("names", ODD_NAMES.values(), ids=ODD_NAMES)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_every_estimator_takes_any_names(model, names, tmp_path):
    data = DATA.rename(columns=names)
    formula = re.sub(r"\w", lambda name: f"`{names.get(name[0], name[0])}`", model.formula)
    fit = getattr(npreg, model.estimator)(formula, data, **model.options)
    assert compare(fit, data[:9])["agrees"].all()
    assert_same(from_r(to_r(fit), data).fittedvalues, fit.fittedvalues, 1e-13)
    data.to_csv(tmp_path / "sample.csv")
    theirs = run_script(fit.to_r_script(data_path="sample.csv"), model.estimates, tmp_path)
    assert_same(fit.fittedvalues, theirs, model.tolerance)


def test_conditional_density_of_a_term(tmp_path):
    wages = load_dataset("wage1")[:100]
    fit = npreg.npcdens("log(wage) ~ educ", wages, bws=[0.2, 1.5])
    assert compare(fit, wages[:9])["agrees"].all()
    assert_same(fit.fittedvalues, r_value("fitted(fit)", fit=to_r(fit)))
    assert_same(fit.fittedvalues, run_script(fit.to_r_script(), "fitted(fit)", tmp_path))


@pytest.mark.parametrize(
    ("values", "in_r"),
    [
        (pd.Series(["NA", None]), 'c("NA", NA)'),
        (pd.Series(["a", None], dtype="string"), 'c("a", NA)'),
        (pd.Series(["a", np.nan], dtype=object), 'c("a", NA)'),
        (pd.Series([None], dtype="string"), "NA_character_"),
        (["a", np.nan], 'c("a", NA)'),
        (pd.Series([True, None], dtype="boolean"), "c(TRUE, NA)"),
        ([False, None], "c(FALSE, NA)"),
        ([1, None, 2.5], "c(1, NA, 2.5)"),
        (pd.DataFrame({"a": ["b", None]}), 'data.frame(a = c("b", NA))'),
        ([["a", None], ["c", "d"]], 'rbind(c("a", NA), c("c", "d"))'),
    ],
)
def test_missing_values_reach_r_and_return(values, in_r):
    assert r_value(f"identical(values, {in_r})", values=values).item()
    assert np.array_equal(pd.isna(r_value(in_r)), pd.isna(np.array(values, dtype=object)))


def test_saved_fit_predicts_in_a_fresh_r(tmp_path):
    wages = load_dataset("wage1")
    fit = npreg.npreg("lwage ~ educ + female + ordered(numdep)", wages, bws=[1.5, 0.1, 0.5])
    run_r("saveRDS(fit, path)", fit=to_r(fit), path=str(tmp_path / "fit.rds"))
    script = 'library(np); data(wage1); fit <- readRDS("fit.rds")\n'
    new = "transform(wage1, numdep = ordered(numdep))[1:9, ]"
    assert_same(
        fit.predict(wages[:9]), run_script(script, f"predict(fit, newdata = {new})", tmp_path)
    )


def test_script_stops_on_another_table(tmp_path):
    DATA[1:].to_csv(tmp_path / "sample.csv")
    with pytest.raises(AssertionError, match="nrow"):
        run_script(fitted(MODELS[0]).to_r_script(data_path="sample.csv"), "1", tmp_path)


def test_several_quantiles_are_a_list():
    fit = npreg.npqreg("y ~ x", DATA, bws=[0.3, 0.4], tau=[0.25, 0.6])
    assert r_value("names(fits)", fits=to_r(fit)).tolist() == ["0.25", "0.6"]
    assert_same(from_r(to_r(fit), DATA).fittedvalues, fit.fittedvalues, 1e-13)


@pytest.mark.parametrize(
    "call",
    [
        "npregbw(log(wage) ~ sqrt(exper) + factor(numdep) + ordered(educ), data = wage1, "
        "bws = c(1, 0.2, 0.3)",
        'npregbw(xdat = wage1[c("educ", "married")], ydat = wage1$lwage, bws = c(1.5, 0.1)',
        'npregbw(lwage ~ exper, data = wage1, bws = 3.3, ckertype = "uniform", ckerorder = 4',
        "npplregbw(lwage ~ factor(numdep) + female | exper, data = wage1, bws = cbind(c(3, 4, 5))",
    ],
)
def test_from_r_reads_r_spellings(call):
    code = f"data(wage1, envir = environment()); {call}, bandwidth.compute = FALSE)"
    bw = run_r(code)
    theirs = r_value("fitted(if (inherits(bw, 'rbandwidth')) npreg(bw) else npplreg(bw))", bw=bw)
    assert_same(from_r(bw, load_dataset("wage1")).fittedvalues, theirs)


def test_from_r_takes_other_names_through_formula():
    bw = run_r(
        "npregbw(y ~ x + o, data = data, bws = c(0.4, 0.3), bandwidth.compute = FALSE)", data=DATA
    )
    renamed = DATA.astype({"o": str}).rename(columns={"x": "size", "o": "grade"})
    with pytest.raises(ValueError, match=r"no column 'x'.*formula="):
        from_r(bw, renamed)
    assert_same(from_r(bw, renamed, "y ~ size + grade").gradients, from_r(bw, DATA).gradients)
    with pytest.raises(ValueError, match="is continuous here, but ordered in R"):
        from_r(bw, DATA, "y ~ x + exp(z)")
    with pytest.warns(UserWarning, match="on 80 rows"):
        from_r(bw, DATA[:60])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('npregbw(y ~ x, ckertype = "truncated gaussian", bws = 1', "truncated gaussian"),
        ('npcdensbw(y ~ x, cykertype = "uniform", bws = c(1, 1)', "one ckertype for x and y"),
        ('npregbw(y ~ factor(g, c(levels(g), "none")), bws = 0.1', "formula="),
        ("npregbw(y ~ unused, bws = 0.1", "droplevels"),
        ("npregbw(y ~ halves, bws = 0.1", "spaces the levels of 'halves'"),
        ("npregbw(y ~ rank(x), bws = 9", "more than arithmetic"),
    ],
)
def test_from_r_refuses_another_model(call, message):
    halves = pd.Categorical(DATA["o"].cat.codes / 2, ordered=True)
    data = DATA.assign(unused=DATA["g"].cat.add_categories("none"), halves=halves)
    bw = run_r(f"{call}, data = data, bandwidth.compute = FALSE)", data=data)
    with pytest.raises(ValueError, match=message):
        from_r(bw, data)


def test_from_r_runs_no_code_from_the_file(tmp_path):
    term = f"I(x + len(open({str(tmp_path / 'ran')!r}, 'w').name))"
    tagged = run_r(
        'attr(fit, "npreg.formula") <- text; fit', fit=to_r(fitted(MODELS[0])), text=f"y ~ {term}"
    )
    with pytest.raises(ValueError, match="more than arithmetic"):
        from_r(tagged, DATA)
    assert not (tmp_path / "ran").exists()


def test_from_r_says_what_it_takes(tmp_path):
    (tmp_path / "text.rds").write_text("no")
    with pytest.raises(ValueError, match="saveRDS"):
        from_r(tmp_path / "text.rds", DATA)
    with pytest.raises(FileNotFoundError):
        from_r(tmp_path / "absent.rds", DATA)
    with pytest.raises(TypeError, match="not an R 'lm'"):
        from_r(run_r("lm(y ~ x, data)", data=DATA), DATA)


def test_compare_notices_a_wrong_number():
    fit = npreg.npreg("y ~ x + g", DATA, bws=[0.4, 0.2])
    fit_of(fit).fitted[7] *= 1 + 1e-7
    assert not compare(fit).loc["mean", "agrees"]


def test_compare_explains_sparse_windows():
    fit = npreg.npreg("y ~ x", DATA, bws=[0.4], ckertype="uniform")
    with pytest.warns(UserWarning, match="NaN"):
        row = compare(fit, {"x": [0.0, 50.0]}).loc["mean at new rows"]
    assert row["agrees"]
    assert row["note"].startswith("Sparse windows")
    assert row["max_rel_diff"] < 1e-12


def test_tied_neighbours_are_explained_and_not_exported():
    fit = npreg.npreg("logwage ~ age", load_dataset("cps71"), bws=[9], bwtype="generalized_nn")
    row = compare(fit).loc["mean"]
    assert row["agrees"]
    assert row["note"].startswith("Tied neighbours")
    assert row["max_rel_diff"] < 1e-12  # at the youngest and oldest ages there is no tie
    with pytest.raises(ValueError, match="count nearest neighbours differently"):
        to_r(fit)


def test_ordered_probabilities_name_the_option():
    fit = npreg.npudens("~ x + o", DATA, bws=[0.4, 0.3])
    with pytest.raises(ValueError, match='okertype="liracine"'):
        to_r(fit)
    table = compare(fit)
    assert table["agrees"].all()
    assert 'okertype="liracine"' in table.loc["density", "note"]
    assert table.loc['density with okertype="liracine"', "max_abs_diff"] < 1e-12


def test_bridge_leaves_the_callers_r_alone():
    import rpy2.robjects as ro
    from rpy2.robjects import numpy2ri, pandas2ri

    fit, state = fitted(MODELS[0]), "list(ls(globalenv()), getOption('np.messages'))"
    before = ro.r(state)
    with (ro.default_converter + numpy2ri.converter + pandas2ri.converter).context():
        assert compare(fit)["agrees"].all()
        assert from_r(to_r(fit), DATA).nobs == len(DATA)
        assert load_dataset("Italy").shape == (1008, 2)
    assert ro.r["identical"](before, ro.r(state))[0]


def test_load_dataset_keeps_r_types():
    wages, italy = load_dataset("wage1"), load_dataset("Italy")
    assert wages.shape == (526, 24)
    assert wages["married"].cat.categories.tolist() == ["Married", "Notmarried"]
    assert italy["year"].cat.ordered
    assert load_dataset("airquality")["Ozone"].isna().sum() == 37
    assert (
        np_call(npreg.npreg("gdp ~ year", italy, bws=[0.5])).frame().equals(italy[["gdp", "year"]])
    )
    with pytest.raises(ValueError, match="Did you mean 'wage1'"):
        load_dataset("wage")


def test_absent_np_says_how_to_install(tmp_path):
    """A library whose np is broken stands first on R's path."""
    (tmp_path / "np").mkdir()
    (tmp_path / "np" / "DESCRIPTION").write_text("Package: np\nVersion: 0.1\n")
    code = "from npreg.rbridge import load_dataset; load_dataset('wage1')"
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"R_LIBS": str(tmp_path)},
        capture_output=True, text=True,
    )  # fmt: skip
    assert "install.packages('np')" in run.stderr
