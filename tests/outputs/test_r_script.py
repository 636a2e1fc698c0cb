"""The R source for a fit. validation/test_bridge.py runs such scripts in R."""

import re

import numpy as np
import pandas as pd
import pytest

import npreg
from npreg.data.expressions import parse_expression
from npreg.rbridge.call import np_call
from npreg.rbridge.source import r_literal, r_names, r_term
from validation.designs import mixed_sample

DATA = mixed_sample()
STRING = r'"(?:\\.|[^"\\\n])*"'


def test_call_has_the_options_that_bear_on_the_model():
    fit = npreg.npreg("y ~ x + g", DATA, bws=[0.4, 0.25], regtype="lp", degree=1, ckerorder=4)
    assert " ".join(np_call(fit).code().split()) == (
        "bw <- npregbw(y ~ x + g, data = data, bws = c(0.4, 0.25), bandwidth.compute = FALSE, "
        'regtype = "ll", ckertype = "gaussian", ukertype = "aitchisonaitken", ckerorder = 4) '
        "fit <- npreg(bw)"
    )


def test_epan2_is_np_epanechnikov_at_a_narrower_bandwidth():
    fit = npreg.npreg("y ~ x + g", DATA, bws=[2.0, 0.25], ckertype="epan2")
    call = np_call(fit)
    same = npreg.npreg("y ~ x + g", DATA, bws=call.bws, ckertype=call.options["ckertype"])
    assert call.options["ckertype"] == "epanechnikov"
    np.testing.assert_allclose(same.fittedvalues, fit.fittedvalues, atol=1e-12)


@pytest.mark.parametrize("data_path", [None, 'x"); system("ran.csv'])
def test_names_and_levels_stay_text(data_path):
    name, levels = 'a"); system("é', ['\\"); system("b', "c\n); system(", "`); system(`"]
    data = DATA.assign(**{name: DATA["g"].cat.rename_categories(levels)})
    script = npreg.npreg(f"y ~ `{name}`", data, bws=[0.2]).to_r_script(data_path=data_path)
    assert script.isascii()
    assert "system(" in script
    assert "system(" not in re.sub(STRING, "", script)


def test_script_holds_the_data_unless_given_a_path():
    fit, value = npreg.npreg("y ~ x", DATA, bws=[0.4]), repr(DATA["x"].tolist()[-1])
    assert value in fit.to_r_script()
    assert value not in fit.to_r_script(data_path="sample.csv")
    assert 'read.csv("sample.csv"' in fit.to_r_script(data_path="sample.csv")


def test_a_term_that_r_lacks_is_embedded_but_not_read():
    fit = npreg.npreg("y ~ np.cbrt(x)", DATA, bws=[0.4])
    assert "y ~ np.cbrt.x." in fit.to_r_script()
    with pytest.raises(ValueError, match=r"np\.cbrt\(x\) has no translation"):
        fit.to_r_script(data_path="sample.csv")


@pytest.mark.parametrize(
    ("levels", "labels"),
    [
        ([0, 1, 4], ["0", "1", "4"]),
        (["low", "mid", "high"], ["low", "mid", "high"]),
        ([0.5, 0.75, 2.0], ["1: 0.5", "2: 0.75", "3: 2.0"]),
        ([7, 3, 1], ["1: 7", "2: 3", "3: 1"]),
    ],
)
def test_np_gets_labels_that_keep_our_distances(levels, labels):
    data = DATA.assign(o=pd.Categorical.from_codes(DATA["o"].cat.codes, levels, ordered=True))
    frame = np_call(npreg.npreg("y ~ o", data, bws=[0.4])).frame()
    assert frame["o"].cat.categories.tolist() == labels


@pytest.mark.parametrize(
    ("estimator", "formula", "options", "message"),
    [
        ("npreg", "y ~ x", {"weights": np.arange(1, 81)}, "no sampling weights"),
        ("npreg", "y ~ x", {"ckertype": "quartic"}, "no quartic kernel"),
        ("npreg", "y ~ x", {"regtype": "lp", "degree": 2}, "above degree 1"),
        ("npreg", "y ~ o", {"okertype": "racineliyan"}, "no racineliyan"),
        ("npudens", "~ o", {}, 'okertype="liracine"'),
        ("npudens", "~ x", {"bounds": {"x": (-9, None)}}, "without bounds="),
        ("npudens", "~ x", {"bwmatrix": "covariance"}, "full bandwidth matrix"),
    ],
)
def test_what_np_lacks_is_an_error(estimator, formula, options, message):
    fit = getattr(npreg, estimator)(formula, DATA, bws=[0.4], **options)
    with pytest.raises(ValueError, match=message):
        fit.to_r_script()


def test_names_are_valid_and_distinct():
    names = r_names(["a b", "a.b", "a-b", "é", "e", "if", "_x", "..1", "東"])
    assert names == ["a.b.1", "a.b", "a.b.2", "e.1", "e", "if.", "X_x", "X..1", "X."]


@pytest.mark.parametrize(
    ("estimator", "formula", "in_r"),
    [
        ("npcdens", "exp(y) ~ `a.b` + a_b + `if`", "exp_y_ ~ a_b_1 + a_b + if_"),
        ("npconmode", "g ~ `a.b` + a_b + np.exp(y)", "g ~ a_b_1 + a_b + np_exp_y_"),
        ("npcdist", "exp(y) ~ `a.b` + a_b + `if`", "exp.y. ~ a.b + a_b + if."),
    ],
)
def test_a_conditional_density_has_no_dot_in_its_formula(estimator, formula, in_r):
    data = DATA.rename(columns={"x": "a.b", "z": "a_b", "w": "if"})
    assert np_call(getattr(npreg, estimator)(formula, data, bws=[0.5] * 4)).formula == in_r


@pytest.mark.parametrize("estimator", [npreg.npplreg, npreg.npscoef])
def test_a_long_formula_of_two_parts_gets_short_names(estimator):
    name = "n" * 250
    fit = estimator(f"y ~ {name} | x", DATA.assign(**{name: DATA["g"]}), bws=[0.9])
    assert np_call(fit).formula == "y ~ x1 + x2 | z1"


def test_numbers_keep_every_digit():
    assert r_literal([0.1 + 0.2, 3.0, -1e-300, 1e22]) == "c(0.30000000000000004, 3, -1e-300, 1e+22)"


@pytest.mark.parametrize(
    ("term", "source"),
    [
        ("I(-x^2)", "(-(x ^ 2))"),
        ("I((x > 1) & (g == 'a'))", '((x > 1) & (g == "a"))'),
        ("log(x, 2)", None),
        ("I(x.clip(0))", None),
        ("np.save('file', x)", None),
    ],
)
def test_only_shared_arithmetic_translates(term, source):
    assert r_term(parse_expression(term, ("x", "g"))) == source
