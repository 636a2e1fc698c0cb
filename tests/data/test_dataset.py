import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npreg.data import MAX_ROWS, aligned, build_dataset


def build(formula, data, response="numeric", **options):
    return build_dataset(formula, data, response=response, **options)


def test_missing_rows_go_by_position_before_anything_is_learned(table):
    table.loc[3, "y"] = table.loc[5, "x"] = table.loc[8, "z"] = np.nan
    table.loc[3, "g"] = "only here"
    table.index = np.arange(40) // 2
    sample = build("y ~ center(x) + g", table, extra=["z"])
    kept = np.delete(np.arange(40), [3, 5])
    assert (sample.nobs, sample.n_missing, sample.n_zero_weight) == (38, 2, 0)
    assert_array_equal(sample.kept, kept)
    assert_allclose(sample.parts[0].values[:, 0], table.x.iloc[kept] - table.x.iloc[kept].mean())
    assert sample.parts[0].variables[1].levels == ("a", "b", "c")
    pd.testing.assert_frame_equal(sample.frame, table.iloc[kept, [0, 1, 3, 2]])
    with pytest.raises(ValueError, match="'y' is missing in 1 of 40 rows, first at row 1"):
        build("y ~ x", table, missing="raise")
    with pytest.raises(ValueError, match="missing='omit'"):
        build("y ~ x", table, missing="omit")


def test_zero_weight_is_a_deleted_row(table):
    table["w"] = np.where(table.g == "a", 0, table.x * 1e307)
    table.loc[table.g == "a", "z"] = np.inf
    table.loc[1, "y"] = np.nan
    options = {"weights": "w", "cluster": "g", "missing": "raise"}
    sample = build("y ~ scale(z) + g", table, **options)
    deleted = build("y ~ scale(z) + g", table[table.w > 0], **options)
    assert (sample.n_zero_weight, sample.n_missing, sample.weighted) == (13, 0, True)
    assert_array_equal(sample.parts[0].values, deleted.parts[0].values)
    assert_array_equal(sample.clusters, table.g[table.w > 0] == "b")
    assert_allclose(sample.weights, table.x[table.w > 0] / table.x[table.w > 0].mean())


def test_weights_as_a_name_an_array_or_a_series(table):
    for weights in ("x", table.x.to_numpy(), table.x.tolist(), table.x[::-1]):
        assert_allclose(build("y ~ z", table, weights=weights).weights, table.x / table.x.mean())
        pd.testing.assert_series_equal(aligned(weights, table, "w"), table.x, check_names=False)
    assert build("y ~ z", table, weights=table.x.where(table.x > 1)).n_missing == 10
    assert build("y ~ z", table, cluster=table.g.where(table.x > 1)).n_missing == 10
    assert build("y ~ z", table).weights.tolist() == [1] * 40


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("weights", "z", "not negative"),
        ("weights", [np.inf] * 40, "finite"),
        ("weights", [0] * 40, "all zero"),
        ("weights", "g", "must hold numbers"),
        ("weights", "w", "no column 'w'"),
        ("weights", [1, 2], "40 rows"),
        ("weights", 2.0, "40 rows"),
        ("weights", pd.Series(1.0, range(1, 41)), "index does not match"),
        ("cluster", [1] * 40, "at least 2"),
        ("cluster", ["a", "b", ".", "c"] * 10, "missing value"),
        ("cluster", ["a", "b", "a ", "c"] * 10, "both 'a' and 'a '"),
    ],
)
def test_bad_weights_and_clusters(table, option, value, message):
    with pytest.raises(ValueError, match=f"{option}.*{message}"):
        build("y ~ x", table, **{option: value})


def test_kinds_of_response(table):
    table["works"] = np.where(table.x > 2, "yes", "no")
    for term, event in (("works", "yes"), ("I(x > 2)", "True")):
        response = build(f"{term} ~ z", table).response
        assert (response.variables[0].kind, response.variables[0].event) == ("continuous", event)
        assert_array_equal(response.values[:, 0], table.x > 2)
        assert_array_equal(response.encode(table[-3:])[0], np.ones((3, 1)))
    with pytest.raises(ValueError, match="'g' must be numeric or have two levels"):
        build("g ~ x", table)
    assert build("g ~ x", table, "any").response.variables[0].levels == ("a", "b", "c")
    assert build("k ~ x", table, "any").response.variables[0].kind == "continuous"
    assert build("k ~ x", table, "factor").response.variables[0].levels == (0, 5, 10, 15)


def test_an_incomplete_response_drops_nothing(table):
    table.loc[:4, "y"] = np.nan
    table["works"] = table.y.gt(0).map({True: "yes", False: "no"}).where(table.y.notna())
    sample = build("center(y) ~ x", table, "incomplete", weights="k")
    assert_allclose(sample.response.values[:, 0], table.y - table.y.mean())
    assert_allclose(sample.weights, table.k / table.k.mean())
    coded = build("works ~ x", table, "incomplete").response.values[:, 0]
    assert_array_equal(coded, np.sign(table.y).clip(0))
    for formula, options in (("x ~ y", {}), ("x ~ z", {"cluster": "works"})):
        with pytest.raises(ValueError, match="is missing in 5 of 40"):
            build(formula, table, "incomplete", **options)
    with pytest.raises(ValueError, match="missing in every row"):
        build("y ~ x", table[:5], "incomplete")


def test_fewest_and_most_rows(table):
    with pytest.raises(ValueError, match="no rows"):
        build("y ~ x + g", table[:0])
    with pytest.raises(ValueError, match="only 1 usable row"):
        build("y ~ x + g", table[:1])
    with pytest.raises(ValueError, match="'x' is missing in 40"):
        build("y ~ x + g", table.assign(x=None))
    assert [build("y ~ x + g", table[:n], allow_constant=n == 1).nobs for n in (1, 2, 3)] == [
        1,
        2,
        3,
    ]
    with pytest.raises(ValueError, match="limit is 20,000,000"):
        build("~ x", {"x": np.broadcast_to(1.0, MAX_ROWS + 1)}, "none")


def test_a_sample_owns_its_data_and_pickles(table):
    table["g"] = table.g.astype("category")
    arrays = {name: table[name].to_numpy(copy=True) for name in ("y", "x", "z", "k")}
    data = pd.DataFrame({**arrays, "g": table.g.copy()}, copy=False)
    sample = build("y ~ k*g | log(x) + z", data, linear="first", weights="x")
    for array in arrays.values():
        array[:] = 1
    data.loc[:, "g"] = "a"
    data.index.name = "edited"
    for copy in (pickle.loads(pickle.dumps(sample)), sample):
        pd.testing.assert_frame_equal(copy.frame, table, check_like=True)
        assert_array_equal(copy.response.values[:, 0], table.y)
        assert_allclose(copy.weights, table.x / table.x.mean())
        for block in (copy.linear, *copy.parts):
            assert_array_equal(block.encode(table)[0], block.values)


def test_row_order_changes_only_the_order(table):
    order = np.random.default_rng(0).permutation(40)
    first, second = (
        build("y ~ x + g + ordered(k)", t).parts[0] for t in (table, table.take(order))
    )
    assert first.variables == second.variables
    assert_array_equal(first.values[order], second.values)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(40),
        pd.Index(np.arange(40) % 10),
        pd.MultiIndex.from_arrays([np.arange(40) % 2, np.arange(40) % 5]),
    ],
)
def test_values_for_the_table_or_the_rows_kept_are_aligned(table, index):
    table.loc[2, "x"] = np.nan
    table["g"] = pd.Categorical(table.g, ["c", "b", "a"], ordered=True)
    table.index = index
    used = (table.x.notna() & (table.k > 0)).to_numpy()
    sample, expected = build("y ~ x + g", table, weights="k"), table.g[used]
    enum = pl.Series("g", table.g.tolist(), pl.Enum(["c", "b", "a"]))
    for value in (table.g, expected, pd.Index(table.g), enum, "g"):
        pd.testing.assert_series_equal(sample.aligned(value, "over"), expected)
    for value in (table.g.array, expected.array):
        pd.testing.assert_series_equal(sample.aligned(value, "over"), expected.rename(None))
    for value in (table.k.to_numpy(), table.k.tolist(), table.k[used].tolist()):
        pd.testing.assert_series_equal(sample.aligned(value, "over"), table.k[used].rename(None))
    for value in ([1, 2], 3, np.ones((40, 2))):
        with pytest.raises(ValueError, match=r"over must hold .* 40 rows or of the 29 rows used"):
            sample.aligned(value, "over")


def test_a_series_is_looked_up_only_where_its_labels_settle_the_rows(table):
    table.loc[2, "x"] = np.nan
    sample = build("y ~ x", table[:30])
    assert sample.aligned(table.g[::-1], "over").tolist() == table.g[:30].drop(2).tolist()
    waves = table.set_axis(np.arange(40) % 10)
    stacked, by_person = build("y ~ x", waves), pd.Series(np.arange(10) ** 2)[::-1]
    assert_array_equal(stacked.aligned(by_person, "over"), stacked.index**2)
    for fit, value in [(sample, table.g[5:]), (stacked, table.g), (stacked, waves.g.sort_index())]:
        with pytest.raises(ValueError, match="over is a Series whose index does not match"):
            fit.aligned(value, "over")
