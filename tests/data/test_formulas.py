import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from npreg.data import MAX_VARIABLES, build_dataset, linear_constraints


def right(formula, data, **options):
    return build_dataset(formula, data, response="numeric", **options).parts[0]


def cube(x):
    return x**3


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ .", ["x", "z", "g", "k"]),
        ("y~.-z-g", ["x", "k"]),
        ("center(y) ~ .", ["x", "z", "g", "k"]),
        ("y ~ . + ordered(k)", ["x", "z", "g", "ordered(k)"]),
        ("y ~ x*z", ["x", "z"]),
        ("y ~ x + x + (z)", ["x", "z"]),
        ("y ~ x - 1", ["x"]),
        ("y ~ 0 + x", ["x"]),
        ("y ~ x +\n  I( z**2 )", ["x", "I( z**2 )"]),
        ("y ~ as.factor(k) + g.str.upper()", ["as.factor(k)", "g.str.upper()"]),
    ],
)
def test_terms_keep_their_text_and_order(table, formula, names):
    assert right(formula, table).names == names


def test_dot_leaves_out_weights_clusters_and_other_parts(table):
    assert right("y ~ .", table, weights="x", cluster=table["g"]).names == ["z", "k"]
    assert right("y ~ x | .", table, linear="first").names == ["z", "g", "k"]
    sample = build_dataset("y ~ . + I(x^2) | g", table, response="numeric", linear="first")
    assert sample.linear.names == ["x", "z", "k", "I(x^2)"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", "I(x**2)"),
        ("y ~ x**2", "I(x**2)"),
        ("y ~ x*x", "I(x**2)"),
        ("y ~ x/z", "I(x / z)"),
        ("y ~ x:z", "x + z"),
        ("y ~ x - z", "I(x - z)"),
        ("y ~ 2*x", "inside I()"),
        ("y - x ~ z", "I(y - x)"),
        ("y ~", "needs a variable"),
        ("y ~ 1", "needs a variable"),
        ("y ~ x z", "backticks"),
        ("y ~ (x", "parenthesis"),
        ("y ~ x +", "misplaced"),
        ("y ~ log(x", "y ~ log(x"),
        ("y ~ x ~ z", "more than one ~"),
        ("y ~ x | z", "takes no |"),
        ("~ x", "needs one response"),
        ("", "needs a variable"),
        ("y + z ~ x", "needs one response"),
        ("y ~ y + x", "both sides"),
        ("y ~ X", "Did you mean 'x'"),
        ("y ~ . - q", "no column 'q'"),
        ("y ~ log(q)", "no column 'q'"),
        ("y ~ poly(x, 2)", "calls poly()"),
        ("y ~ I(3)", "uses no column"),
        ("y ~ np.outer(x, [1, 2])", "one value for each row"),
        ("y ~ C(g, Treatment('b'))", "levels=[...]"),
        ("y ~ I(x > 1 & z < 0)", "parentheses"),
        ("y ~ log(k)", "'log(k)' is infinite or undefined in 10 of 40"),
        ("y ~ sqrt(z)", "'sqrt(z)' is infinite or undefined"),
        ("y ~ I(x - x.mean())", "depends on other rows"),
        ("y ~ I(x / x.max())", "depends on other rows"),
        ("y ~ I(x > x.median())", "depends on other rows"),
        ("y ~ x.cumsum()", "depends on other rows"),
        ("y ~ pd.qcut(x, 3)", "depends on other rows"),
    ],
)
def test_misleading_formulas_are_refused(table, formula, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        right(formula, table)
    assert "\x1b" not in str(error.value)


def test_shapes_of_formula(table):
    for formula in ("~ x + g", "x + g"):
        sample = build_dataset(formula, table, response="none")
        assert sample.response.values.shape == (40, 0)
        assert sample.parts[0].names == ["x", "g"]
    assert build_dataset("y + g ~ x", table, response="several").response.names == ["y", "g"]
    with pytest.raises(ValueError, match="takes no response"):
        build_dataset("y ~ x", table, response="none")
    with pytest.raises(ValueError, match=r"needs one \|"):
        right("y ~ x", table, linear="first")


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(k^2)", lambda t: t.k**2),
        ("I(-2*k^2 + 1)", lambda t: 1 - 2 * t.k**2),
        ("{x + z}", lambda t: t.x + t.z),
        ("scale(x)", lambda t: (t.x - t.x.mean()) / t.x.std()),
        ("I(center(x)*center(z))", lambda t: (t.x - t.x.mean()) * (t.z - t.z.mean())),
        ("I((x > 2) + (z > 0))", lambda t: 1.0 * (t.x > 2) + 1.0 * (t.z > 0)),
        ("I(-(x > 2))", lambda t: -1.0 * (t.x > 2)),
        ("ifelse(g == 'a', x, 0)", lambda t: t.x * (t.g == "a")),
        ("g.map({'a': 1, 'b': 5, 'c': 2})", lambda t: t.g.map({"a": 1, "b": 5, "c": 2})),
        ("pd.cut(x, [0, 2.05, 9])", lambda t: t.x > 2.05),
        ("`z`.abs().pow(2)", lambda t: t.z**2),
        ("abs(cube(z))", lambda t: abs(t.z) ** 3),
        ("special.expit(z)", lambda t: special.expit(t.z)),
    ],
)
def test_transforms_replay_on_new_rows_after_pickling(table, term, expected):
    block = pickle.loads(pickle.dumps(right(f"y ~ {term}", table)))
    assert_allclose(block.values[:, 0], expected(table), atol=1e-14)
    assert_array_equal(block.encode(table[30:33])[0], block.values[30:33])
    assert_array_equal(block.encode(table.iloc[7])[0], block.values[[7]])


def test_awkward_column_names(table):
    names = ["log.wage", "lambda", "scale", "a b", "a.b", "a_b", "np", "größe"]
    data = {name: table.x * (j + 1) for j, name in enumerate(names)}
    formula = (
        "~ log(log.wage) + sqrt(lambda) + scale(scale) + center(`a b`) + center(`a.b`) + `a b`"
        " + np.log(np) + log.wage + I(größe)"
    )
    block = build_dataset(formula, data, response="none").parts[0]
    x, centred = table.x, table.x - table.x.mean()
    expected = [np.log(x), np.sqrt(2 * x), centred / x.std(), 4 * centred, 5 * centred, 4 * x]
    assert_allclose(block.values.T, [*expected, np.log(7 * x), x, 8 * x], atol=1e-14)
    assert block.names[5] == "a b"
    assert_array_equal(block.encode(pd.DataFrame(data)[:2])[0], block.values[:2])


def test_callers_names_are_captured_but_never_replace_ours_or_a_column(table):
    shift, order, C, outside = 2.0, ["c", "a", "b"], None, np.arange(40.0)  # noqa: F841
    block = build_dataset("~ I(x + shift) + C(g, levels=order)", table, response="none").parts[0]
    order.reverse()
    assert block.encode({"x": 1, "g": "c"})[0].tolist() == [[3, 0]]
    for term in ("outside", "I(x * outside)"):
        with pytest.raises(ValueError, match="no column 'outside'"):
            build_dataset(f"~ {term}", table, response="none")


def test_limit_on_variables():
    wide = {f"x{j}": np.arange(3.0) for j in range(5000)}
    most = dict(list(wide.items())[: MAX_VARIABLES + 1])
    assert len(build_dataset("~ . - x0", most, response="none").parts[0].names) == MAX_VARIABLES
    for data in (wide, most):
        with pytest.raises(ValueError, match="limit of 50 variables"):
            build_dataset("~ .", data, response="none")


def test_linear_constraints():
    names = ["x", "np.log(x)", "age[T.25-29]", "x:g[T.a b]", "log.wage"]
    text = "x = np.log(x), 2*age[T.25-29] - x:g[T.a b] = -1.5, log.wage/2, -x == 1e-3"
    matrix, values = linear_constraints(text, names)
    expected = [[1, -1, 0, 0, 0], [0, 0, 2, -1, 0], [0, 0, 0, 0, 0.5], [-1, 0, 0, 0, 0]]
    assert matrix.tolist() == expected
    assert values.tolist() == [0, -1.5, 0, 0.001]
    for bad in ("z = 0", "x * log.wage = 0", "x = x", "x =", "", "x2 = 0"):
        with pytest.raises(ValueError, match=re.escape(repr(bad))):
            linear_constraints(bad, names)


@pytest.mark.parametrize("name", ["वेतन", "รายได้", "வயது", "أَجْر", "دست\u200cمزد", "dure\u0301e"])
def test_names_with_combining_marks(table, name):
    data = table.rename(columns={"x": name})
    block = right(f"y ~ {name} + log({name}) + I({name}^2) + {name}.abs()", data)
    assert_allclose(block.values.T, [table.x, np.log(table.x), table.x**2, table.x])
    assert right(f"y ~ . - {name}", data).names == ["z", "g", "k"]
    assert linear_constraints(f"{name} = 2 * log({name})", block.names)[0].tolist() == [
        [1, -2, 0, 0]
    ]


def test_an_accent_matches_however_it_was_typed(table):
    data = table.rename(columns={"x": "dure\u0301e"})
    block = right("y ~ durée + log(durée) + sqrt(`durée`)", data)
    assert_allclose(block.values.T, [table.x, np.log(table.x), np.sqrt(table.x)])
    assert block.encode({"durée": 1.0})[0].tolist() == [[1, 0, 1]]
    assert right("y ~ . - durée", data).names == ["z", "g", "k"]
    assert right("y ~ .", data, weights="durée").names == ["z", "g", "k"]


@pytest.mark.parametrize("label", ["(20, 30]", "1) low", "a ~ b | c", "it's", "a`b", "{50%}"])
def test_a_label_may_hold_any_punctuation(table, label):
    data = table.assign(g=table.g.replace("a", label)).rename(columns={"z": "wife's ~ pay"})
    block = right(f"y ~ `wife's ~ pay` + I(g == {label!r}) + log(x)", data)
    assert block.names == ["wife's ~ pay", f"I(g == {label!r})", "log(x)"]
    assert_array_equal(block.values[:, 1], table.g == "a")
