"""What must change nothing, in every estimator, with the default search included."""

import pickle
import re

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


TOO_FEW_ROWS = re.compile(
    r"The table has no rows|The table has only 1 usable row|needs at least 3 rows"
    r"|\d rows are too few|'\w' is constant|are (constant or )?collinear, so"
    r"|Nothing is left of|is missing in every row|Too few respondents"
)


@pytest.mark.parametrize("rows", range(4))
def test_a_few_rows_give_a_result_or_the_error_that_says_so(model, rows):
    fit, data, *_ = model
    few = data.dropna().drop_duplicates("g")[:rows]
    try:
        outcome = fit(few).summary().as_text()
        wanted = re.compile(rf"No\. Observations: +{rows}\b")
    except ValueError as error:
        outcome, wanted = str(error), TOO_FEW_ROWS
    assert wanted.search(outcome)


def test_unknown_options_are_refused(model):
    fit, data, *_ = model
    with pytest.raises(TypeError, match="Did you mean 'weights'"):
        fit(data, weight="w")


def random_table(seed):
    """A small table with skewed, whole, top-coded or rounded regressors, and a sampling design."""
    rng = np.random.default_rng(seed)
    n = rng.choice([30, 60, 150])

    def column():
        v = rng.normal(size=n)
        kinds = v, np.exp(0.7 * v), rng.integers(0, 8, n), v.clip(None, 0.7), v.clip(0), v.round(1)
        return 1.0 * kinds[rng.integers(len(kinds))]

    data = pd.DataFrame({"x": column(), "z": column(), "g": rng.choice(list("abc"), n)})
    data["y"] = np.sin(data.x) + data.z / 2 + (data.g == "b") / 2 + rng.normal(0, 0.5, n)
    data["d"], data["k"] = data.y > data.y.median(), pd.qcut(data.y, 3, list("lmh")).astype(str)
    data["partly"] = data.y.where(rng.random(n) < 0.75)
    data["w"], data["c"] = rng.lognormal(0, 0.5, n), rng.integers(0, 15, n)
    designs = {}, {"weights": "w"}, {"cluster": "c"}, {"weights": "w", "cluster": "c"}
    return data, designs[seed % 4]


RANDOM_MODELS = {
    "lc": (npreg.npreg, "y ~ x + z + g", {}),
    "ll": (npreg.npreg, "y ~ x + z + g", {"regtype": "ll"}),
    "npplreg": (npreg.npplreg, "y ~ z + g | x", {}),
    "npscoef": (npreg.npscoef, "y ~ z | x + g", {}),
    "ichimura": (npreg.npindex, "y ~ x + z + g", {}),
    "kleinspady": (npreg.npindex, "d ~ x + z", {"method": "kleinspady"}),
    "crs": (npreg.crs, "y ~ x + z + g", {}),
    "npudens": (npreg.npudens, "~ x + g", {}),
    "npudist": (npreg.npudist, "~ x + z", {}),
    "npcdens": (npreg.npcdens, "y ~ x + g", {}),
    "npcdist": (npreg.npcdist, "z ~ x", {}),
    "npqreg": (npreg.npqreg, "y ~ x + z", {}),
    "npconmode": (npreg.npconmode, "k ~ x + z + g", {}),
    "krr_impute": (npreg.krr_impute, "partly ~ x + z + g", {}),
}


@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_order_units_and_origin_change_no_random_model(name, seed):
    estimator, formula, options = RANDOM_MODELS[name]
    data, design = random_table(seed)

    def answers(table):
        fit = estimator(formula, table, **options, **design)
        fitted = getattr(fit, "predict_proba", fit.predict)(table.loc[data.index]).to_numpy()
        tvalues = fit.tvalues.drop("Intercept", errors="ignore") if hasattr(fit, "params") else 0
        return fitted / fitted.mean() if name == "npudens" else fitted, tvalues

    fitted, tvalues = answers(data)
    for changed in (
        data.sample(frac=1, random_state=seed),
        data.assign(x=1000 * data.x, z=data.z / 7),
        data.assign(x=data.x + 2000, z=data.z - 50),
    ):
        found = answers(changed)
        assert_allclose(found[0], fitted, atol=0.01 * (fitted.std() + 0.01))
        assert_allclose(found[1], tvalues, rtol=0.01, atol=0.01)
