"""Small inputs on which kernel software goes wrong, each with its right answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtri

from npreg import npindex, npreg, npudens
from validation.benchmarks.problems import index, smooth

i = np.arange(1, 41)
B = pd.DataFrame({"x": i / 10, "z": np.cos(3 * i), "g": np.resize(list("abc"), 40)})
B["y"] = np.sin(2 * B.x) + 0.3 * np.sin(i**2)
B = B.assign(
    yg=B.y + B.g.map({"a": 0, "b": 1, "c": 3}), lin=1 + 2 * B.x, w=np.where(B.g == "c", 10, 1)
)
NORMAL = ndtri((np.arange(50) + 0.5) / 50)
AT_TWO = {"x": [2.0] * 3, "g": list("abc")}


def close(found, expected, decimals=7):
    assert_allclose(found, expected, atol=0.6 * 10.0**-decimals, rtol=0)


def notes(fit):
    return " ".join(fit.summary().as_text().split())


def test_a_slope_is_not_noise():
    fit = npreg("lin ~ x", B, regtype="ll", bws=[0.5])
    frame = fit.get_prediction({"x": [2.0]}).summary_frame()
    close(frame[["mean", "mean_se", "mean_bc", "mean_bc_se"]].iloc[0], [5, 0, 5, 0], 9)
    close([fit.params.x, fit.bse.x], [2, 0], 9)
    close(npreg("lin ~ x", B, bws=[0.3]).gradients.x[19], 2, 6)


def test_average_slope_of_a_regressor_in_uneven_clumps():
    rng = np.random.default_rng(0)
    x = rng.choice([0, 3, 6, 9, 9.1, 9.2, 9.3, 9.4, 9.5, 12], 2_000)
    data = {"x": x, "y": x + rng.normal(0, 0.3, 2_000)}
    narrow, default = (npreg("y ~ x", data, bws=bws, regtype="ll") for bws in ([0.05], None))
    assert abs(narrow.params.x - 1) < 3 * narrow.bse.x < 0.15
    assert abs(default.params.x - 1) < 3 * default.bse.x < 0.02


def test_small_integers_do_not_wrap():
    data = {"age": np.arange(20, 70, 5, dtype=np.int8), "y": np.arange(10) ** 2}
    found = npreg("y ~ age", data, bws=[10]).predict({"age": np.int8([25, 40, 60])})
    close(found, [5.3636905, 19.9756662, 54.3273405])


@pytest.mark.parametrize("labels", ["abc", "cab", [30, 10, 20]])
def test_factor_labels_do_not_matter(labels):
    data = B.assign(g=B.g.map(dict(zip("abc", labels, strict=True))))
    fit = npreg("yg ~ x + C(g)", data, regtype="ll", bws=[0.3, 0.4])
    close(fit.predict(AT_TWO | {"g": list(labels)}), [0.1596869, 0.5489953, 1.3582820])


def test_empty_levels_do_not_count():
    data = B.assign(g=pd.Categorical(B.g, list("abcde")))
    close(npreg("yg ~ x + g", data, bws=[0.3, 0.1]).predict(AT_TWO), [-0.436, 0.392, 2.111], 3)


@pytest.mark.parametrize("levels", [["lo", "mid", "hi"], [0.1, 0.2, 0.3], [3, 1, 2]])
def test_ordered_labels_are_ranks(levels):
    column = pd.Categorical(np.repeat(levels, [2, 3, 5]), levels, ordered=True)
    data = {"o": column, "y": np.repeat([0, 10, 20], [2, 3, 5])}
    close(
        npreg("y ~ o", data, bws=[0.5]).predict({"o": levels}), [8.421053, 12.307692, 16.428571], 6
    )
    close(npudens("~ o", data, bws=[0.5]).predict({"o": levels}).sum(), 1, 12)


def test_repeated_rows_are_left_out_together():
    thrice = pd.concat([B] * 3).assign(row=lambda data: data.index)
    guarded = npreg("y ~ x", thrice)
    close(npreg("y ~ x", thrice, cluster="row").bandwidth.values, 0.21277, 5)
    close(guarded.bandwidth.values, 0.21277, 5)
    assert "same value of x share their errors" in notes(guarded)
    assert npreg("y ~ x", thrice, guards=False).rsquared > 0.9999


def test_natural_ties_are_not_twins():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 10, 500)
    assert not npreg("y ~ x", {"x": x, "y": rng.random(500) < x / 10}).bandwidth.notes


def test_a_density_of_five_values_is_not_five_spikes():
    fit = npudens("~ x", {"x": np.repeat([1, 2, 3, 4, 5], [4, 10, 16, 10, 4])})
    close(fit.predict({"x": [3]}), 0.34, 2)  # the share of threes is 0.36
    assert "heaped" in notes(fit)
    assert npudens("~ x", {"x": [0] * 16 + [1, 2, 4, 9]}).bandwidth.values.x > 0.7


def test_search_escapes_a_poor_local_minimum():
    j = np.arange(1, 101)
    data = {"x": j / 25, "y": j / 25 + 0.5 * np.sin(12 * j / 25) + 0.1 * np.sin(j**2)}
    assert npreg("y ~ x", data, regtype="ll").criterion() <= 0.0103


def test_search_finds_a_basin_at_lambda_zero():
    assert npreg("y ~ x1 + x2 + g", smooth(2_000), regtype="ll").criterion() < 0.2607628


def test_chance_runs_in_a_binary_outcome_are_not_memorised():
    fit = npindex("d ~ x1 + x2 + x3", index(100), method="kleinspady")
    assert fit.criterion() > 0.1
    close(fit.beta, [1, 0.5, -0.5], 0)


@pytest.mark.parametrize(("outlier", "flattened"), [(30, 4.2), (1000, 140)])
def test_one_outlier_does_not_flatten_a_density(outlier, flattened):
    data = {"x": np.append(NORMAL, outlier)}
    explicit, default = npudens("~ x", data, guards=False), npudens("~ x", data)
    assert explicit.bandwidth.values.x == pytest.approx(flattened, rel=0.02)
    assert 0.6 <= default.bandwidth.values.x <= 0.7
    assert "Row 50" in notes(explicit)
    assert "cv.ls was used instead" in notes(default)


@pytest.mark.parametrize("bws", [[-0.3, 0.1], [0, 0.1], [np.nan, 0.1], [0.3, -0.1], [0.3, 0.7]])
def test_invalid_bandwidths_name_the_variable(bws):
    with pytest.raises(ValueError, match="'x'" if bws[1] == 0.1 else "'g'"):
        npreg("y ~ x + g", B, bws=bws)


def test_far_from_the_data_is_never_zero():
    frame = npreg("lin ~ x", B, bws=[0.3]).get_prediction({"x": [2, 20, 100]}).summary_frame()
    close(frame["mean"], [5, 9, 9], 6)
    assert frame.extrapolated.tolist() == [False, True, True]
    with pytest.warns(UserWarning, match="NaN at 2 of 3 rows") as caught:
        found = npreg("lin ~ x", B, bws=[0.3], ckertype="epanechnikov").predict({"x": [2, 8, 20]})
    close(found, [5, np.nan, np.nan])
    assert len(caught) == 1


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_window_with_one_row_gives_that_row(unit):
    data = {"x": unit * np.array([0, 0.1, 0.2, 0.3, 5]), "y": [1, 2, 1, 3, 7]}
    fit = npreg("y ~ x", data, regtype="ll", ckertype="epan2", bws=[unit])
    close(fit.predict({"x": unit * np.array([4.2, 4.9, 5.5])}), 7)
    assert "At 1 rows the neighbours were too few" in notes(fit)


def test_weights_are_used_and_zero_deletes_the_row():
    close(npreg("yg ~ x", B, bws=[0.5], weights="w").predict({"x": [2]}), 2.0811638)
    zeroed = npreg("y ~ x", B, weights=np.where(i % 7 == 0, 0, B.w))
    deleted = npreg("y ~ x", B[i % 7 != 0], weights="w")
    close(zeroed.bandwidth.values, deleted.bandwidth.values, 12)


def test_new_rows_match_by_name_and_keep_their_places():
    fit = npreg("y ~ x + z", B, bws=[0.3, 1])
    close(fit.predict({"z": [0.5], "x": [1]}), 0.7230192)
    assert fit.predict({"x": [1, np.nan, 3], "z": [0, 0, 0]}).isna().tolist() == [
        False,
        True,
        False,
    ]


def test_cancelling_weights_give_nan_and_not_wild_fits():
    fit = npreg("y ~ x", B.drop(range(14, 22)), ckerorder=4, bws=[0.2])
    with pytest.warns(UserWarning, match="cancel"):
        found = fit.predict({"x": np.linspace(0.1, 4, 2_000)})
    assert found.abs().max() < 2
    assert 0 < found.isna().mean() < 0.1


def test_a_text_outcome_is_an_event():
    fit = npreg("answer ~ x", B.assign(answer=np.where(B.x > 2, "yes", "no")), bws=[0.3])
    close(fit.predict({"x": [0.1, 4]}), [0, 1], 6)
    assert "coded 1 where it is yes" in notes(fit)


def test_compact_kernels_answer_each_row():
    for kernel, expected in ("epanechnikov", [0.2906888, 0.0614919]), ("epan2", [0.25, 0]):
        fit = npudens("~ x", {"x": [-1, 0, 1]}, bws=[1], ckertype=kernel)
        close(fit.predict({"x": [0, 2.5]}), expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"reg_type": "ll"}, "Did you mean 'regtype'"),
        ("y ~ x", {"bwmethod": "cv_ls"}, "Did you mean 'cv.ls'"),
        ("y ~ x", {"weights": -B.w}, "weights"),
        ("y ~ x", {"degree": 2}, "regtype='lp'"),
        ("y ~ x", {"bws": "cv.ls"}, "use bwmethod"),
        ("y ~ x + z", {"bws": {"x": 1}}, "'z'"),
        ("y ~ x", {"ckertype": "quartic", "ckerorder": 4}, "ckerorder"),
        ("y ~ x", {"nboot": 99}, "cov_type='bootstrap'"),
        ("y ~ x + k", {}, "'k' is constant"),
        ("y ~ x + x2", {"regtype": "ll"}, r"\['x', 'x2'\] are collinear"),
        ("y ~ x + z + w + lin + yg", {"regtype": "lp", "degree": 6}, "the limit is 120"),
    ],
)
def test_bad_input_names_its_cause(formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        npreg(formula, B.assign(k=5, x2=2 * B.x), **options)
