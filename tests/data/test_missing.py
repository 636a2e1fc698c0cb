"""A row is missing when its term is. The expected values follow R's rules, worked row by row."""

import itertools
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npreg
from npreg.data import build_dataset

NA = None


@pytest.fixture
def gaps():
    """Every combination of present and missing cells."""
    rows = itertools.product([-1.0, 2.0, NA], [-3.0, 4.0, NA], ["a", "b", NA], [True, False, NA])
    return pd.DataFrame(rows, columns=["x", "z", "g", "b"])


def build(formula, data, **options):
    return build_dataset(formula, data, response="none", allow_constant=True, **options)


def positive(value):
    return NA if value is NA else value > 0


def either(p, q):
    return True if p or q else NA if NA in (p, q) else False


def both(p, q):
    return False if p is False or q is False else NA if NA in (p, q) else True


def pick(test, yes, no):
    return NA if test is NA else yes if test else no


def first(*values):
    return next((value for value in values if value is not NA), NA)


def zero_if_missing(values):
    return values.fillna(0)


def is_high(values):
    return np.where(values > 0, 1, 0)


TERMS = {
    "ifelse(b, x, 0)": lambda x, z, g, b: pick(b, x, 0),
    "ifelse(~b, x, z)": lambda x, z, g, b: pick(b, z, x),
    "ifelse(x > 0, 1, 0)": lambda x, z, g, b: pick(positive(x), 1, 0),
    "ifelse(x > 0, log(x), z)": lambda x, z, g, b: pick(positive(x), np.log(2), z),
    "ifelse(g != 'a', x, 0)": lambda x, z, g, b: pick(g and g != "a", x, 0),
    "ifelse(b, g, 'none')": lambda x, z, g, b: pick(b, g, "none"),
    "ifelse(b, 'yes', NA)": lambda x, z, g, b: pick(b, "yes", NA),
    "ifelse(is.na(x), z, x)": lambda x, z, g, b: first(x, z),
    "ifelse(x < 0, NA, x)": lambda x, z, g, b: pick(positive(x), x, NA),
    "np.where(x.isna(), 0, np.where(z > 0, x, 7))": lambda x, z, g, b: (
        0 if x is NA else pick(positive(z), x, 7)
    ),
    "np.select([x > 0, z > 0], [1, x], default=5)": lambda x, z, g, b: pick(
        positive(x), 1, pick(positive(z), x, 5)
    ),
    "x.where(b, 0)": lambda x, z, g, b: pick(b, x, 0),
    "x.mask(b, other=z)": lambda x, z, g, b: pick(b, z, x),
    "g.mask(g == 'a')": lambda x, z, g, b: "b" if g == "b" else NA,
    "log2(x.where(x > 0))": lambda x, z, g, b: pick(positive(x), 1, NA),
    "x.replace(-1, np.nan)": lambda x, z, g, b: pick(positive(x), x, NA),
    "g.map({'a': 1, 'b': np.nan})": lambda x, z, g, b: 1 if g == "a" else NA,
    "g.map({'a': 1}).fillna(0)": lambda x, z, g, b: int(g == "a"),
    "I((x > 0) | (z > 0))": lambda x, z, g, b: either(positive(x), positive(z)),
    "I(b & (x > 0))": lambda x, z, g, b: both(b, positive(x)),
    "np.logical_or(b, x > 0)": lambda x, z, g, b: either(b, positive(x)),
    "I(~(b & (x > 0)))": lambda x, z, g, b: pick(both(b, positive(x)), False, True),
    "I(x.notna() & (x > 0))": lambda x, z, g, b: bool(positive(x)),
    "I(x.fillna(0) + (z > 0))": lambda x, z, g, b: pick(positive(z), first(x, 0) + 1, first(x, 0)),
    "I(x > 0).fillna(False)": lambda x, z, g, b: bool(positive(x)),
    "x.fillna(z)": lambda x, z, g, b: first(x, z),
    "x.combine_first(z)": lambda x, z, g, b: first(x, z),
    "x.add(z, fill_value=0)": lambda x, z, g, b: x + z if x and z else first(x, z),
    "np.nansum([x, z], axis=0)": lambda x, z, g, b: first(x, 0) + first(z, 0),
    "np.nansum(np.column_stack([x, z]), axis=1)": lambda x, z, g, b: first(x, 0) + first(z, 0),
    "np.nan_to_num(x)": lambda x, z, g, b: first(x, 0),
    "g.isna()": lambda x, z, g, b: g is NA,
    "g.str.upper().fillna('none')": lambda x, z, g, b: g.upper() if g else "none",
    "b.fillna(False)": lambda x, z, g, b: bool(b),
    "zero_if_missing(x)": lambda x, z, g, b: first(x, 0),
    "x.map(lambda v: 0 if pd.isna(v) else v)": lambda x, z, g, b: first(x, 0),
    "I([0 if np.isnan(v) else v for v in x])": lambda x, z, g, b: first(x, 0),
    # pandas alone would make False or 0 of a missing value in each of these.
    "I(x > 0)": lambda x, z, g, b: positive(x),
    "x.gt(0)": lambda x, z, g, b: positive(x),
    "x.between(0, 9)": lambda x, z, g, b: positive(x),
    "is_high(x)": lambda x, z, g, b: pick(positive(x), 1, 0),
    "x.map(lambda v: int(v > 0))": lambda x, z, g, b: pick(positive(x), 1, 0),
    "g.isin(['a'])": lambda x, z, g, b: g and g == "a",
    "g.str.replace('a', 'c').str.contains('c')": lambda x, z, g, b: g and g == "a",
    "I(x.astype(int) & 2)": lambda x, z, g, b: x and 2,
}


def cells(table):
    return table.astype(object).where(table.notna(), NA).to_numpy().tolist()


@pytest.mark.parametrize("term", TERMS)
def test_terms_follow_r_in_the_sample_and_on_new_rows(gaps, term):
    expected = [TERMS[term](*row) for row in cells(gaps)]
    kept = [i for i, value in enumerate(expected) if value is not NA]
    sample = pickle.loads(pickle.dumps(build(f"~ {term}", gaps)))
    block = sample.parts[0]
    assert (sample.kept.tolist(), sample.n_missing) == (kept, len(gaps) - len(kept))
    values = block.encode(gaps)[0]
    assert [row[0] for row in cells(block.decode(values))] == expected
    assert_array_equal(block.values, values[kept])
    assert_array_equal(block.encode(sample.frame)[0], block.values)
    for i in [*range(0, 80, 7), 80]:  # alone, a missing cell has no type
        row = dict(zip(gaps, cells(gaps)[i], strict=True))
        assert_array_equal(block.encode(row)[0], values[[i]])


@pytest.mark.parametrize(
    "load",
    [
        pd.DataFrame.convert_dtypes,
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype({"g": "category", "b": "category"}),
        lambda table: table.astype({"b": float}).set_axis(np.arange(81) % 9),
        pl.from_pandas,
    ],
)
def test_any_kind_of_table_has_the_same_gaps(gaps, load):
    formula = "~ ifelse(b, x, 0) + I((g == 'a') | (z > 0)) + g.isna() + z.fillna(0)"
    formula += " + g.fillna('none')"
    got, wanted = build(formula, load(gaps)), build(formula, gaps)
    assert_array_equal(got.kept, wanted.kept)
    assert_array_equal(got.parts[0].values, wanted.parts[0].values)
    assert_array_equal(got.parts[0].encode(got.frame)[0], wanted.parts[0].values)


def test_where_and_mask_keep_an_order(gaps):
    gaps["g"] = pd.Categorical(gaps.g, ["b", "a"], ordered=True)
    for term in ("g.where(b, 'a')", "g.mask(b, 'a')", "g.mask(b)", "g.fillna('a')"):
        (variable,) = build(f"~ {term}", gaps).parts[0].variables
        assert (variable.kind, variable.levels) == ("ordered", ("b", "a"))


def test_center_and_scale_learn_from_the_rows_finally_used(table):
    table["works"] = table.z > 0
    table["wage"] = table.y.where(table.works & (table.x > 0.5))
    table.loc[30:, "k"] = np.nan
    formula = "~ k + scale(ifelse(works, wage, 0)) + ifelse(works, center(x) + center(wage), 0)"
    block = build(formula, table).parts[0]
    used = table[table.k.notna() & (table.wage.notna() | ~table.works)]
    filled, total = used.wage.fillna(0), used.x - used.x.mean() + used.wage - used.wage.mean()
    assert_allclose(block.values[:, 1], (filled - filled.mean()) / filled.std())
    assert_allclose(block.values[:, 2], total.fillna(0))
    assert_allclose(block.encode(used[-3:])[0], block.values[-3:])


def test_a_centred_condition_leaves_no_gap():
    data = {"x": [0, 1, 2, 4, 100], "z": [1, 2, 3, None, None]}
    sample = build("~ ifelse(center(x) > 0, z, 0)", data)
    assert sample.parts[0].values[:, 0].tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("log(x)", "infinite or undefined"),
        ("log(z.abs().fillna(0))", "infinite or undefined"),
        ("sqrt(z.abs().fillna(-1))", "infinite or undefined"),
        ("I(log(x) > 0)", "infinite or undefined"),
        ("ifelse(z.isna(), log(x), z)", "infinite or undefined"),
        ("ifelse(sqrt(x) > 1, 1, 0)", "infinite or undefined"),
        ("log(x).replace(0, np.nan)", "infinite or undefined"),
        ("g.map({'a': 1})", "infinite or undefined"),
        ("x.fillna(x.mean())", "depends on other rows"),
        ("ifelse(x.isna(), z.median(), x)", "depends on other rows"),
        ("x.ffill()", "depends on other rows"),
        ("ifelse(g, x, 0)", "must hold numbers, but holds 'a'"),
    ],
)
def test_what_is_not_missing_is_still_an_error(gaps, term, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build(f"~ {term}", gaps)


def test_errors_name_the_term_or_the_misread_column(gaps):
    build("~ x.fillna(0)", gaps, missing="raise")
    with pytest.raises(ValueError, match=r"'x.fillna\(z\)' is missing in 9 of 81"):
        build("~ x.fillna(z)", gaps, missing="raise")
    with pytest.raises(ValueError, match="'x' holds numbers read as text"):
        build("~ ifelse(b, log(x), 0)", {"b": [True, True, False, False], "x": ["1", "2", ".", NA]})
    block = build("~ ifelse(b, log(x), z)", gaps[gaps.x != -1]).parts[0]
    with pytest.raises(ValueError, match="infinite or undefined"):
        block.encode({"b": True, "x": -1, "z": NA})


@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        ("npreg", "y ~ {} + x", {"bws": [0.5, 0.5]}),
        ("npreg", "{} ~ x", {"bws": [0.5]}),
        ("npudens", "~ {} + x", {"bws": [0.5, 0.5]}),
        ("npudist", "~ {}", {"bws": [0.5]}),
        ("npcdens", "{} ~ x", {"bws": [0.5, 0.5]}),
        ("npqreg", "y ~ {}", {"bws": [0.5, 0.5]}),
        ("npconmode", "g ~ {}", {"bws": [0.2, 0.5]}),
        ("npplreg", "y ~ {} | x", {"bws": 0.5}),
        ("npscoef", "y ~ {} | x", {"bws": [0.8]}),
        ("npindex", "y ~ x + {}", {"beta": [1, 0.1], "bws": 0.5}),
        ("crs", "y ~ {} + x", {"degree": 1, "segments": 1}),
        ("krr_impute", "partial ~ {} + x", {}),
        ("krr_impute", "ifelse(works, partial, {}) ~ x", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Respondents do not cover")
def test_every_estimator_agrees_with_a_filled_column(table, estimator, formula, options):
    table["works"] = table.z > 0
    table["wage"] = (1 + table.z).where(table.works)
    table["filled"], table["partial"] = table.wage.fillna(0), table.y.where(table.k > 0)
    got, wanted = (
        getattr(npreg, estimator)(formula.format(term), table, **options)
        for term in ("ifelse(works, wage, 0)", "filled")
    )
    assert got.nobs == 40
    assert_array_equal(got.predict(table), wanted.predict(table))
    assert str(got.summary())
