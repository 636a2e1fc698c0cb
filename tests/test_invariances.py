"""What must change nothing, in every estimator, with the default search included."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import npreg
from tests.oracle import mixed_data

MODELS = {
    "npreg": "y ~ x + g + o",
    "npudens": "~ x + g",
    "npudist": "~ x + o",
    "npcdens": "y ~ x + g",
    "npcdist": "y ~ x + g",
    "npqreg": "y ~ x + g",
    "npconmode": "o ~ x + y + g",
    "npplreg": "y ~ z + g | x",
    "npscoef": "y ~ z | x + g",
    "npindex": "y ~ x + z",
    "crs": "y ~ x + g",
    "krr_impute": "y ~ x + g",
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    name, data = request.param, mixed_data(3, 150)
    if name == "krr_impute":
        data.loc[::4, "y"] = np.nan

    def fit(table, **options):
        return getattr(npreg, name)(MODELS[name], table, **options)

    return fit, data, fit(data), name


def same(found, expected):
    found, expected = (np.asarray(each, float) for each in (found, expected))
    assert_allclose(found, expected, atol=2e-3 * np.std(expected))


def test_row_order(model):
    fit, data, original, _ = model
    same(fit(data.sample(frac=1, random_state=0)).predict(data), original.predict(data))


def test_shift_and_scale(model):
    fit, data, original, name = model
    moved = data.assign(x=1e3 * data.x + 1e7)
    found = fit(moved).predict(moved)
    same(found * 1e3 if name == "npudens" else found, original.predict(data))


def test_level_names(model):
    fit, data, original, _ = model
    renamed = data.assign(g=data.g.astype(str).map({"a": "z", "b": "m", "c": "a"}))
    same(fit(renamed).predict(renamed), original.predict(data))


def test_weights_have_no_scale_and_zero_deletes_a_row(model):
    fit, data, *_ = model
    zeroed = fit(data, weights=1e6 * data.w * (data.index % 10 != 1))
    same(zeroed.predict(data), fit(data[data.index % 10 != 1], weights="w").predict(data))


def test_later_edits_and_pickling(model):
    fit, data, original, _ = model
    arrays = {name: column.array.copy() for name, column in data.items()}
    result = fit(arrays)
    for name in "xzy":
        arrays[name][:] = 0.0
    assert result.summary().as_text() == original.summary().as_text()
    restored = pickle.loads(pickle.dumps(result))
    pd.testing.assert_series_equal(restored.predict(data), original.predict(data))


def test_new_rows_keep_their_places_and_unseen_levels_are_refused(model):
    _, data, original, estimator = model
    new = data[1:4].assign(x=[0.5, np.nan, 1.5]).set_axis(["a", "a", "b"])
    assert original.predict(new).isna().to_dict() == {"a": True, "b": False}
    assert len(original.predict(new[:0])) == 0
    for name in {"g", "o"} & set(MODELS[estimator].split("~")[1]):
        with pytest.raises(ValueError, match=f"'{name}' has no level"):
            original.predict(data[1:4].assign(**{name: 7}))


@pytest.mark.parametrize("rows", range(4))
def test_a_few_rows_give_a_result_or_a_plain_error(model, rows):
    fit, data, *_ = model
    few = data.dropna().drop_duplicates("g")[:rows]
    try:
        outcome = fit(few).summary().as_text()
    except ValueError as error:
        outcome = str(error)
    assert any(
        word in outcome
        for word in ("row", "Observations", "respondent", "constant", "alias", "collinear")
    )


def test_unknown_options_are_refused(model):
    fit, data, *_ = model
    with pytest.raises(TypeError, match="Did you mean 'weights'"):
        fit(data, weight="w")
