import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from npreg.data import MAX_LEVELS, build_dataset


def block_of(term, cells):
    return build_dataset(f"~ {term}", {"v": cells}, response="none").parts[0]


def ordered(cells, levels):
    return pd.Categorical(cells, levels, ordered=True)


@pytest.mark.parametrize(
    ("term", "cells", "levels", "positions", "codes"),
    [
        ("v", ["b", "C", "a"], ("a", "b", "C"), [], [1, 2, 0]),
        ("v", [True, False, True], (False, True), [], [1, 0, 1]),
        ("v", ["30-34", "25-29", "35+"], ("25-29", "30-34", "35+"), [], [1, 0, 2]),
        ("v", pd.Categorical(["a", "c"], ["d", "c", "b", "a"]), ("c", "a"), [], [1, 0]),
        ("C(v)", [10.0, 2.0, None], (2, 10), [], [1, 0]),
        ("C(v)", ["10", "2"], ("2", "10"), [], [1, 0]),
        ("C(v)", [2**60, 2**60 + 1], (2**60, 2**60 + 1), [], [0, 1]),
        ("C(v)", ["Male", "male ", "."], (".", "Male", "male "), [], [1, 2, 0]),
        ("factor(v, levels=c('b', 'z', 'a'))", ["a", "b"], ("b", "a"), [], [1, 0]),
        ("C(v)", ordered(["a", "b"], ["b", "a"]), ("b", "a"), [], [1, 0]),
        ("ordered(v)", [1990, 1980, 2005], (1980, 1990, 2005), [1980, 1990, 2005], [1, 0, 2]),
        ("ordered(v)", ["10", "2", "3"], ("2", "3", "10"), [2, 3, 10], [2, 0, 1]),
        ("ordered(v)", [0.3, 0.1, 0.2], (0.1, 0.2, 0.3), [0, 1, 2], [2, 0, 1]),
        ("ordered(v, levels=[3, 1, 2])", [1, 2, 3], (3, 1, 2), [0, 1, 2], [1, 2, 0]),
        ("ordered(v, levels=['lo', 'hi'])", ["hi", "lo"], ("lo", "hi"), [0, 1], [1, 0]),
        ("ordered(v)", pd.Categorical(["hi", "lo"], ["lo", "hi"]), ("lo", "hi"), [0, 1], [1, 0]),
        ("v", ordered(["hi", "lo"], ["lo", "mid", "hi"]), ("lo", "hi"), [0, 1], [1, 0]),
        ("v", ordered([1.0, 4.0], [1.0, 2.0, 4.0]), (1, 4), [1, 4], [0, 1]),
        ("I(v > 'mid')", ordered(["hi", "lo"], ["lo", "mid", "hi"]), (False, True), [], [1, 0]),
    ],
)
def test_levels(term, cells, levels, positions, codes):
    block = block_of(term, cells)
    (variable,) = block.variables
    assert variable.kind == ("ordered" if positions else "unordered")
    assert repr(variable.levels) == repr(levels)
    assert variable.positions.tolist() == positions
    assert block.values[:, 0].tolist() == codes
    assert block.encode({"v": list(cells)[0:1]})[0].item() == codes[0]


@pytest.mark.parametrize(
    ("term", "cells", "message"),
    [
        *(("v", ["1", "2.5", cell], f"such as {cell!r}") for cell in (".", "n/a", "1,5", "1 200")),
        ("v", ["$1,200", "$950"], "numbers read as text"),
        ("v", [1.5, 2.5, "refused"], "such as 'refused'"),
        ("v", ["1", "2"], "write C(v)"),
        ("log(v)", ["1", "2", "."], "such as '.'"),
        ("I(v * 2)", ["1,5", "2"], "such as '1,5'"),
        ("v", ["Male", "male ", "Female"], "both 'Male' and 'male '"),
        ("v", pd.Categorical(["a b", "a\xa0b"]), "holds both"),
        ("v", ["North East", "NorthEast\u200b"], "holds both"),
        ("I(v == 'Male')", ["Male", "male ", "Female"], "both 'Male' and 'male '"),
        *(("v", ["a", "b", cell], "mark for a missing") for cell in ("", " ", ".", "NA", "#N/A")),
        ("ordered(v)", ["lo", "mid", "hi"], "levels=["),
        ("ordered(v)", pd.Categorical(["lo", "mid", "hi"]), "levels=["),
        ("ordered(v, levels=['lo', 'hi'])", ["lo", "mid", "hi"], "no level 'mid'"),
        ("ordered(v, levels=[1, 1, 2])", [1, 2], "distinct"),
        ("v", pd.date_range("2020", periods=3), "dates"),
        ("v", pd.date_range("2020", periods=3, tz="UTC"), "dates"),
        ("v", pd.date_range("2020", periods=3).date, "dates"),
        ("v", pd.period_range("2020", periods=3, freq="Q"), "dates"),
        ("v", np.arange(3).astype("m8[D]"), "dates"),
        ("v", ["01/02/2024", "02/02/2024"], "dates"),
        ("v", [f"id{i}" for i in range(40)], "identifier"),
        ("C(v)", np.arange(40), "identifier"),
        ("C(v)", np.arange(MAX_LEVELS + 1).repeat(3), "limit is 4,000"),
        ("v", [1, np.inf, 2], "infinite"),
        ("v", [5, 5, None], "'v' is constant"),
        ("v", [0.1 + 0.2, 0.3], "'v' is constant"),
        ("v", pd.Categorical(["a", "a"], ["a", "b"]), "'v' is constant"),
        ("v", np.array([1j, 2]), "complex"),
        ("v", pd.Series([[1], [2]]), "one number or label"),
    ],
)
def test_suspect_columns_are_refused(term, cells, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        block_of(term, cells)


def test_the_remedies_that_errors_give_work():
    assert block_of("v.str.strip().str.lower()", ["M", "m ", "f"]).values.T.tolist() == [[1, 1, 0]]
    assert block_of("pd.to_numeric(v)", ["1", "2.5"]).values.T.tolist() == [[1, 2.5]]
    dates = pd.to_datetime(["2021-03-01", "2020-05-01"])
    assert block_of("I(v.dt.year) + ordered(v)", dates).values.tolist() == [[2021, 1], [2020, 0]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "int8[pyarrow]", "float32", object])
def test_small_numbers_do_not_overflow(dtype):
    age = pd.Series(range(20, 70, 5)).astype(dtype)
    block = block_of("v + I(v**2) + I(v - 100)", age)
    expected = [[a, a * a, a - 100] for a in range(20, 70, 5)]
    assert block.values.tolist() == block.encode({"v": age})[0].tolist() == expected
    assert block.values.flags.c_contiguous
    assert block.values.flags.writeable


def test_encode_matches_names_and_labels_and_keeps_every_row(table):
    block = build_dataset("y ~ x + g + ordered(k)", table, response="numeric").parts[0]
    g = pd.Categorical(["c", "a", "b"], ["z", "c", "b", "a"])
    new = pd.DataFrame({"k": ["5", "0", "15"], "g": g, "x": [1, None, 3]}, index=[7, 7, 2])
    values, index = block.encode(new)
    assert_array_equal(values, [[1, 2, 1], [np.nan] * 3, [3, 1, 3]])
    assert index.tolist() == [7, 7, 2]
    assert block.encode(new[:0])[0].shape == (0, 3)
    assert np.isnan(block.encode({"x": 1, "g": None, "k": 5})[0]).all()
    assert block.encode({"x": [1, 2], "g": "b", "k": 5.0})[0].tolist() == [[1, 1, 1], [2, 1, 1]]
    decoded = block.decode(values)
    assert decoded.iloc[0].tolist() == [1, "c", 5]
    assert decoded.iloc[1].isna().all()
    assert decoded["ordered(k)"].cat.ordered


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"x": 1, "g": "d"}, "'g' has no level 'd'"),
        ({"x": np.inf, "g": "a"}, "infinite"),
        ({"x": 0, "g": "a"}, "'log(x)' is infinite"),
        ({"x": "1,5", "g": "a"}, "'x' must hold numbers"),
        ({"g": "a"}, "no column 'x'"),
        ({"x": [1, 2], "g": ["a", "b", "c"]}, "'g' has shape (3,)"),
        (np.ones((2, 2)), "dict of columns"),
    ],
)
def test_encode_refuses(table, new, message):
    block = build_dataset("y ~ log(x) + g", table, response="numeric").parts[0]
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        block.encode(new)
