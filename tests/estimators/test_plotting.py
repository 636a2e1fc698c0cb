import io

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

from npreg import npreg
from npreg.plots.drawing import MOST_MARKS
from tests.smoother_oracle import BWS, FORMULA, sample


@pytest.fixture(scope="module")
def fit():
    return npreg(FORMULA, sample(121), bws=BWS, regtype="ll")


def test_panels_draw_the_predictions_and_say_what_is_held(fit):
    figure, options = Figure(), {"at": {"g": "c"}, "alpha": 0.1, "uniform": True}
    assert fit.plot(ax=figure.subplots(1, 3), **options) is figure
    table, median = fit.plot_data(**options), sample(121).z.median()
    for term in "xg":
        rows = table.loc[term]
        expected = fit.get_prediction(rows).summary_frame(0.1, uniform=True)
        assert_allclose(rows[expected.columns].astype(float), expected.astype(float))
    rows, (curve, _, levels) = table.loc["x"], figure.axes
    assert set(zip(rows.z, rows.g, strict=True)) == {(median, "c")}
    assert curve.get_title("left").split() == f"At z = {median:.4g}, g = c".split()
    assert_allclose(curve.lines[0].get_xydata(), rows[["x", "mean"]])
    band = curve.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*rows.mean_ci_lower, *rows.mean_ci_upper}
    bars = np.array(levels.collections[0].get_segments())[:, :, 1]
    assert_allclose(bars, table.loc["g", ["mean_ci_lower", "mean_ci_upper"]])
    assert [tick.get_text() for tick in levels.get_xticklabels()] == ["a", "b", "c"]


def test_other_kinds_hold_the_results_own_numbers(fit):
    slopes = fit.plot_data("gradient", "z").loc["z"]
    assert_allclose(slopes["mean"], fit.get_gradients(slopes)["z"].predicted_mean)
    surface = fit.plot_data("contour", points=7)
    assert len(surface) == 49
    assert_allclose(surface["mean"], fit.predict(surface))
    profile = fit.plot_data("criterion", points=3)
    assert_allclose(profile.criterion[profile.chosen], [fit.criterion()] * 3)
    h, value = profile.loc["z"].iloc[0][["bandwidth", "criterion"]]
    other = npreg(FORMULA, sample(121), bws=[BWS[0], h, BWS[2]], regtype="ll")
    assert_allclose(value, other.criterion())
    residuals = fit.plot_data("residuals")
    assert_allclose(residuals.loc["Fitted value"], np.c_[fit.fittedvalues, fit.resid])
    assert_allclose(residuals.loc["Normal quantile"].resid, np.sort(fit.resid))


@pytest.mark.parametrize("kind", ["fit", "gradient", "contour", "criterion", "residuals"])
def test_names_are_never_mathtext(kind):
    data = sample().rename(columns={"x": r"$\nox$", "y": r"$\noy$"})
    data["g"] = r"$\no" + data.g + "$"
    fit = npreg(r"`$\noy$` ~ `$\nox$` + z + g", data, bws=BWS)
    figure = fit.plot(kind, None if kind == "contour" else [r"$\nox$", "g"], points=5)
    figure.savefig(io.BytesIO(), format="svg")  # unknown symbols would fail to render
    assert any(r"$\nox$" in text.get_text() for text in figure.findobj(Text))
    plt.close(figure)


def test_many_rows_are_thinned():
    fit = npreg("y ~ x", sample(20_000), bws=[0.1])
    for kind, count in ("fit", 1), ("residuals", 2):
        figure = fit.plot(kind, ax=Figure().subplots(1, count), points=5)
        marks = [len(each.get_offsets()) for ax in figure.axes for each in ax.collections]
        assert max(marks) == MOST_MARKS


def test_at_takes_a_term_or_its_column():
    fit = npreg("y ~ x + np.log(w) + C(g)", sample(), bws=[0.3, 0.5, 0.2])
    for at in {"w": 2, "g": "c"}, {"np.log(w)": np.log(2), "C(g)": "c"}:
        row = fit.plot_data(terms="x", at=at, points=3).iloc[0]
        assert (row["np.log(w)"], row["C(g)"]) == (np.log(2), "c")


def test_criterion_takes_whole_numbers_of_neighbours():
    fit = npreg("y ~ x", sample(), bws=[30], bwtype="generalized_nn")
    assert fit.plot_data("criterion", points=3).bandwidth.tolist() == [8, 30, 119]


def test_a_two_valued_number_is_drawn_as_points():
    fit = npreg("y ~ d + x", sample().assign(d=lambda d: 5 * (d.z > 0)), bws=[1, 0.3])
    assert fit.plot_data(terms="d").d.tolist() == [0, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "gradients"}, "Did you mean 'gradient'"),
        ({"terms": "w"}, "terms='w'"),
        ({"at": {"g": "d"}}, "is not one of"),
        ({"at": {"x": [0, 1]}}, "one number"),
        ({"kind": "contour", "terms": ["x", "g"]}, "two continuous terms"),
        ({"ax": Figure().subplots()}, "3 panels"),
        ({"points": 10**6}, "at most"),
    ],
)
def test_refusals(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit.plot(**options)
