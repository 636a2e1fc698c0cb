import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from npreg import npreg, npudens
from npreg.sklearn import KernelDensity, KernelRegressor


@parametrize_with_checks([KernelRegressor(), KernelDensity()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=120), rng.choice(["a", "b", "c"], 120)
    y = np.sin(2 * x) + (group == "a") + 0.3 * rng.normal(size=120)
    table = {"x": x, "group": group, "y": y, "w": rng.uniform(1, 3, 120)}
    return pd.DataFrame(table, index=rng.permutation(120))


def test_regressor_is_npreg_with_factors_and_weights(data):
    X = data[["x", "group"]]
    model = KernelRegressor(regtype="ll").fit(X, data.y, weights=data.w)
    fit = npreg("y ~ x + group", data, regtype="ll", weights="w")
    np.testing.assert_allclose(model.predict(X), fit.fittedvalues)
    again = KernelRegressor(bws=model.bandwidth_).fit(X, data.y, weights=data.w)
    np.testing.assert_allclose(again.predict(X), fit.fittedvalues)


def test_density_is_npudens(data):
    X = data[["x", "group"]]
    model, fit = KernelDensity().fit(X), npudens("~ x + group", data)
    np.testing.assert_allclose(np.exp(model.score_samples(X)), fit.fittedvalues)
    assert model.score(X) == pytest.approx(fit.llf)


def test_any_column_name_is_only_a_name(data):
    X = data[["x", "w"]].set_axis(["y", "log(a + b) %"], axis=1)
    named = KernelRegressor(bws=[0.3, 1]).fit(X, data.y).predict(X)
    plain = KernelRegressor(bws=[0.3, 1]).fit(X.to_numpy(), data.y).predict(X.to_numpy())
    np.testing.assert_allclose(named, plain)


def test_missing_rows_are_refused_not_dropped(data):
    X = data[["x"]].assign(x=data.x.mask(data.x > 1))
    with pytest.raises(ValueError, match="missing"):
        KernelRegressor().fit(X, data.y)


def test_in_a_pipeline_and_a_grid_search(data):
    scale = make_column_transformer((StandardScaler(), ["x"]), remainder="passthrough")
    pipeline = make_pipeline(scale.set_output(transform="pandas"), KernelRegressor())
    grid = {"kernelregressor__bws": [[0.2, 0.05], [50, 0.6]]}
    found = GridSearchCV(pipeline, grid, cv=3, error_score="raise")
    found.fit(data[["x", "group"]], data.y)
    assert found.best_params_ == {"kernelregressor__bws": [0.2, 0.05]}
    assert found.best_score_ > 0.7


@pytest.mark.parametrize("load", [lambda t: t, pl.DataFrame.lazy, pl.DataFrame.to_arrow])
def test_other_tables_keep_their_factors(data, load):
    grade = pd.cut(data.w, 3, labels=["3", "1", "2"])
    X = data[["x", "group"]].assign(high=data.w > 2, grade=grade)
    other = load(pl.from_pandas(X).with_columns(pl.col("grade").cast(pl.Enum(["3", "1", "2"]))))
    formula, bws = "~ x + group + high + grade", [0.3, 0.2, 0.2, 0.4]
    model = KernelRegressor(bws=bws).fit(other, pl.Series(data.y.to_numpy()))
    expected = npreg(f"y {formula}", X.assign(y=data.y), bws=bws).fittedvalues
    np.testing.assert_allclose(model.predict(other), expected)
    np.testing.assert_allclose(model.predict(X), expected)
    assert model.feature_names_in_.tolist() == list(X)
    score = KernelDensity(bws=bws).fit(other).score(other)
    assert score == pytest.approx(npudens(formula, X, bws=bws).llf)
