import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npreg.data import build_dataset, collinear_columns


def linear(terms, data):
    return build_dataset(f"y ~ {terms}", data, response="numeric", linear="only").linear


@pytest.mark.parametrize(
    "terms", ["x + g", "x*g", "x*z + I(x ** 2)", "g*C(k)", "x:g", "g + x:g", "(x + z)*g - z:g"]
)
def test_model_matrix_equals_formulaics(table, terms):
    from formulaic import model_matrix

    expected = model_matrix(terms, table).drop(columns="Intercept")
    block = linear(terms, table)
    assert block.names == list(expected)
    assert_allclose(block.values, expected)
    assert_array_equal(block.expand(block.base.values), block.values)


def test_cells_of_two_factors_lose_only_the_constant(table):
    assert linear("g:C(k)", table).values.shape == (40, 11)
    assert linear("x", table).intercept
    assert not linear("x - 1", table).intercept


def test_a_missing_factor_is_not_the_reference_level(table):
    values, _ = linear("x + g", table).encode({"x": [1, 2], "g": ["b", None]})
    assert_array_equal(values, [[1, 1, 0], [np.nan] * 3])


def test_aliased_and_excessive_columns_are_refused(table):
    with pytest.raises(ValueError, match=r"columns 'g\[T.b\]', 'd' are constant or collinear"):
        linear("x + g + d", table.assign(d=3.0 * (table.g == "b")))
    i = np.arange(10_000)
    with pytest.raises(ValueError, match="9,999 columns"):
        linear("C(a)*C(b)", {"y": i, "a": i % 100, "b": i // 100})


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_collinearity_whatever_the_units(table, unit):
    x, z, y = table.x, table.z, table.y

    def found(*columns):
        return collinear_columns(np.column_stack(columns), "abcd"[: len(columns)])

    assert found(x * unit, z, y) == []
    assert found(x * unit, z, y, 1e4 + x - 2 * y) == ["a", "c", "d"]
    assert found(x * unit, z, np.full(40, 0.1)) == ["c"]
    assert found(x * unit, x + 1e-5 * z) == []
    assert found(x[:2] * unit, z[:2], y[:2]) == ["a", "b", "c"]
    year = 1990 + 5 * x
    assert found(year * unit, year**2, year**3) == []


def collinear(**columns):
    return collinear_columns(np.column_stack(list(columns.values())), list(columns))


def powers(t, degree):
    return {f"t{p}": t.astype(float) ** p for p in range(1, degree + 1)}


def dates(kind, n):
    rng = np.random.default_rng(0)
    months = 2010 + rng.integers(0, 132, n) / 12
    return {
        "years": rng.integers(2010, 2021, n),
        "six years": rng.integers(2015, 2021, n),
        "a century": rng.integers(1920, 2021, n),
        "halves": 2010 + rng.integers(0, 22, n) / 2,
        "months": months,
        "months in single": months.astype(np.float32),
    }[kind]


KINDS = ["years", "six years", "a century", "halves", "months", "months in single"]


@pytest.mark.parametrize("n", [100, 50_000])
@pytest.mark.parametrize("degree", [3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_powers_of_calendar_years_are_not_blamed(kind, degree, n):
    t, (a, b, c) = dates(kind, n), np.random.default_rng(1).normal(size=(3, n))
    trend, single = powers(t, degree), np.float32
    assert collinear(**trend, a=a, b=single(b)) == []
    assert collinear(**{name: column / 1000 for name, column in trend.items()}) == []
    assert collinear(**trend, a=a, b=b, c=c, total=a + b) == ["a", "b", "total"]
    assert collinear(**trend, a=a, b=b, c=c, total=single(a + b)) == ["a", "b", "total"]
    assert collinear(**trend, a=a, up=a > 0, down=a <= 0) == ["up", "down"]
    assert collinear(**trend, a=a, since=trend["t1"] - 2000) == ["t1", "since"]
    assert collinear(**trend, a=a, square=(trend["t1"] - 2015) ** 2) == ["t1", "t2", "square"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cubic_in_years_may_interact(kind):
    rng = np.random.default_rng(1)
    data = {"t": dates(kind, 400), "g": rng.choice(["a", "b"], 400), "x": rng.normal(size=400)}
    block = linear("(t + I(t**2) + I(t**3)) * (g + x)", {**data, "y": data["x"]})
    assert block.values.shape == (400, 11)


def test_a_rounded_copy_of_the_year_is_blamed_with_the_year_alone():
    year = dates("years", 400)
    assert collinear(**powers(year, 3), decade=np.float32(year / 10)) == ["t1", "decade"]


def test_a_cubic_needs_four_years():
    assert collinear(**powers(2018 + np.arange(40) % 4, 3)) == []
    assert collinear(**powers(2018 + np.arange(40) % 3, 3)) == ["t1", "t2", "t3"]


@pytest.mark.parametrize("offset", [0, 30, 2000])
def test_a_dependence_stored_in_single_precision(offset):
    a, b, c = np.random.default_rng(0).normal([[offset], [0], [0]], size=(3, 500))
    a32, b32, total = np.float32(a), np.float32(b), np.float32(a + b)
    for x, z in [(a, b), (a32, b32)]:
        assert collinear(x=x, z=z, c=c, total=total) == ["x", "z", "total"]
    assert collinear(x=a32, z=b32, c=c, total=a32 + b32) == ["x", "z", "total"]
    assert collinear(x=a32, z=b32, total=np.float32(a + b + c / 100)) == []


def test_a_dependence_saved_as_text(table):
    total = [float(f"{value:.8g}") for value in table.y + table.z]
    assert collinear(x=table.x, y=table.y, z=table.z, total=total) == ["y", "z", "total"]
