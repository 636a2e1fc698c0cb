"""One data set, saved and loaded in many ways, gives the same arrays or names the cause."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from npreg.data import as_frame, build_dataset

FORMULA = "y ~ x + I(age**2) + g + ordered(k)"


@pytest.fixture
def survey(table):
    survey = table.round(3).assign(age=np.arange(20, 60, dtype="int8"))
    survey.loc[2, "x"] = survey.loc[4, "g"] = np.nan
    survey["k"] = survey.k.where(survey.index != 9)
    return survey


def assert_same(data, reference, formula=FORMULA):
    got, wanted = (build_dataset(formula, t, response="numeric") for t in (data, reference))
    assert repr(got.parts[0].variables) == repr(wanted.parts[0].variables)
    assert_array_equal(got.response.values, wanted.response.values)
    assert_array_equal(got.parts[0].values, wanted.parts[0].values)
    for rows in (data, as_frame(data)):
        assert_array_equal(wanted.parts[0].encode(rows)[0][got.kept], wanted.parts[0].values)
    assert_array_equal(got.parts[0].encode(got.frame)[0], wanted.parts[0].values)


@pytest.mark.parametrize("form", ["csv", "excel", "parquet"])
def test_files_into_pandas(survey, form):
    file = io.BytesIO()
    getattr(survey, f"to_{form}")(file, index=False)
    for options in ({}, {"dtype_backend": "numpy_nullable"}, {"dtype_backend": "pyarrow"}):
        assert_same(getattr(pd, f"read_{form}")(io.BytesIO(file.getvalue()), **options), survey)


def test_stata(survey, tmp_path):
    survey.to_stata(tmp_path / "survey.dta", write_index=False)
    loaded = pd.read_stata(tmp_path / "survey.dta")
    with pytest.raises(ValueError, match="'g' holds '', which looks like a mark for a missing"):
        assert_same(loaded, survey)
    assert_same(loaded.replace("", np.nan), survey)


def test_polars_arrow_and_dicts(survey, tmp_path):
    survey.to_parquet(path := tmp_path / "survey.parquet")
    for data in (
        pl.read_parquet(path),
        pl.scan_parquet(path),
        pl.read_csv(survey.to_csv(index=False).encode()),
        pl.read_parquet(path).with_columns(
            pl.col("g").cast(pl.Categorical), pl.col("x").fill_null(np.nan)
        ),
        pq.read_table(path),
        survey.to_dict("list"),
        survey.to_dict("series"),
        survey.to_dict("records"),
        survey.to_records(),
        {name: survey[name].to_numpy() for name in survey},
        {**survey, "x": np.ma.masked_equal(survey.x.fillna(-9).to_numpy(), -9)},
        pl.read_parquet(path).to_dict(),
        survey.astype(object),
        survey.assign(y=[Decimal(str(y)) for y in survey.y]),
    ):
        assert_same(data, survey)


def test_order_and_truth_values_survive_other_libraries(survey, tmp_path):
    survey["g"] = pd.Categorical(survey.g, ["c", "z", "a", "b"], ordered=True)
    survey["b"] = (survey.z > 0).astype("boolean").where(survey.index != 20)
    survey.to_parquet(path := tmp_path / "survey.parquet")
    for data in (
        pq.read_table(path),
        pd.read_parquet(path, dtype_backend="pyarrow"),
        pl.read_parquet(path).with_columns(pl.col("g").cast(pl.Enum(["c", "z", "a", "b"]))),
        survey.astype({"b": object}),
    ):
        assert_same(data, survey, "y ~ g + b + I(x * b) + I(~b & (g > 'c'))")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"line_end": "\r\n"}, None),
        ({"line_end": "\n\n"}, None),
        ({"line_end": "\n,,,,,\n"}, None),
        ({"quoting": 1}, None),
        ({"na_rep": "NA"}, None),
        ({"sep": ";"}, "wrong sep="),
        ({"sep": "\t"}, "wrong sep="),
        ({"decimal": ","}, "'y' holds numbers read as text"),
        ({"header": ["Y", "X", "Z", "G", "K", "AGE"]}, "Did you mean 'AGE'"),
        ({"header": [" y", "x", "z", "g", "k", "age"]}, "Did you mean ' y'"),
        *(({"na_rep": mark}, "'x' holds numbers read as text") for mark in (".", "-", " ", "?")),
    ],
)
def test_csv_as_people_save_it(survey, saved, cause):
    options = {name: value for name, value in saved.items() if name != "line_end"}
    text = survey.to_csv(index=False, lineterminator="\n", **options)
    loaded = pd.read_csv(io.StringIO(text.replace("\n", saved.get("line_end", "\n"))))
    if cause is None:
        assert_same(loaded, survey)
    else:
        with pytest.raises(ValueError, match=cause):
            assert_same(loaded, survey)


def test_saved_row_numbers_do_not_enter_through_a_dot(survey):
    with pytest.raises(ValueError, match="index_col=0"):
        build_dataset("y ~ .", pd.read_csv(io.StringIO(survey.to_csv())), response="numeric")


def test_duplicate_names_and_multiindexes(survey):
    assert_same(pd.concat([survey, survey.z], axis=1), survey)
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        assert_same(pd.concat([survey, survey.x], axis=1), survey)
    with pytest.raises(ValueError, match="columns are a MultiIndex"):
        assert_same(pd.concat({"wave": survey}, axis=1), survey)
    panel = survey.set_index(["age", "z"])
    sample = build_dataset("y ~ x", panel, response="numeric", weights=panel.y.abs()[::-1])
    assert sample.index.equals(panel.index.delete(2))
    with pytest.raises(ValueError, match="reset_index"):
        assert_same(panel, survey)


def test_dates_from_polars_are_refused():
    dates = pl.DataFrame({"day": np.array(["2020-01-01", "2020-01-02"], dtype="M8[D]")})
    with pytest.raises(ValueError, match="'day' holds dates"):
        build_dataset("~ day", dates, response="none")


def from_stata(values, labels, **options):
    file = io.BytesIO()
    pd.DataFrame({"v": values}).to_stata(file, value_labels={"v": labels}, write_index=False)
    return pd.read_stata(io.BytesIO(file.getvalue()), **options)


def variable_of(term, data):
    return build_dataset(f"~ {term}", data, response="none").parts[0].variables[0]


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([*range(18, 91), 99], {90: "90 or older", 99: "No answer"}),
        ([-9, *range(8, 19), 98], {-9: "Refused", 98: "Don't know"}),
        ([0, 1, 2, 3, 4, 9], {9: "Refused"}),
        ([0, 10, 20, 30, 40], {0: "None"}),
    ],
)
def test_a_partly_labelled_number_is_refused(values, labels):
    stata = from_stata(values * 5, labels)
    spss = stata.assign(v=stata.v.cat.as_unordered())
    for data in (stata, spss, stata[~stata.v.isin(labels.values())]):
        for term in ("v", "log(v)", "I(v > 3)", "v.fillna(0)"):
            with pytest.raises(ValueError, match=r"'v.* is a Categorical.*convert_categoricals"):
                variable_of(term, data)
    plain = from_stata(values * 5, labels, convert_categoricals=False)
    assert variable_of("v", plain).kind == "continuous"
    assert variable_of("ordered(v)", stata).levels == tuple(labels.get(v, v) for v in values)


def test_a_partly_labelled_number_is_refused_after_becoming_text():
    cells = [*map(str, range(18, 90)), "No answer"]
    for dtype in (pl.String, pl.Categorical, pl.Enum(cells)):
        with pytest.raises(ValueError, match="'No answer'"):
            variable_of("v", pl.DataFrame({"v": pl.Series(cells * 5, dtype=dtype)}))


@pytest.mark.parametrize(
    "levels",
    [
        ("Left", *range(1, 10), "Right"),
        (0, 1, 2, "3+"),
        ("1", "2", "3", "many"),
        ("North", "South", "East", 4),
        tuple(range(1950, 2020)),
    ],
)
def test_scales_and_factors_with_some_numbers_are_kept(levels):
    column = pd.Categorical(list(levels) * 3, list(levels), ordered=True)
    assert variable_of("v", {"v": column}).levels == levels


@pytest.mark.parametrize("zero", [2.0**-260, 5.397605e-79])
def test_the_zeros_of_read_sas_are_zeros(survey, zero):
    clean = survey.assign(y=1.0 * (survey.y > 0), w=survey.k / 5)
    loaded = clean.assign(**{name: clean[name].replace(0, zero) for name in ("y", "k", "w")})
    for data in (loaded, loaded.astype({"k": "Float64"}), pl.from_pandas(loaded)):
        assert_same(data, clean, "y ~ ordered(k) + I(k > 0) + w")
        assert build_dataset("y ~ x", data, response="numeric", weights="w").n_zero_weight == 10
    with pytest.raises(ValueError, match="infinite or undefined"):
        build_dataset("~ log(k)", loaded, response="none")
    assert (loaded.y != 0).all()


@pytest.mark.parametrize("unit", [1e-140, 2.0**-260, 1e-79])
def test_data_in_tiny_units_are_untouched(unit):
    values = np.arange(-3, 9) * unit
    block = build_dataset("~ v", {"v": values}, response="none").parts[0]
    assert_array_equal(block.values[:, 0], values)


def test_the_bytes_of_read_sas_are_checked_like_text():
    assert variable_of("v", {"v": [b"M", b"F"]}).levels == (b"F", b"M")
    with pytest.raises(ValueError, match="mark for a missing value"):
        variable_of("v", {"v": [b"M", b"F", b""]})
