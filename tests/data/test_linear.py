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
