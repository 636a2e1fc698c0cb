"""The density family's criteria against their definitions, and their gradients."""

import numpy as np
import pandas as pd
import pytest

from npreg import npcdens, npcdist, npudens, npudist
from npreg.results.base import fit_of
from npreg.smoothing.kernel_means import outcome_columns
from tests import density_oracle as oracle

DATA = oracle.mixed_data()
WEIGHTS = (DATA["w"] / DATA["w"].mean()).to_numpy()
UNIT = {"bounds": {"share": (0, 1)}}
DENSITIES = [
    ({"y": 0.4, "g": 0.2, "o": 0.3}, {}, {}),
    ({"share": 0.3, "g": 0.2}, {}, UNIT),
    ({"y": 0.4}, {"x": 0.5, "g": 0.3, "o": 0.4}, {}),
    ({"y": 0.05}, {"x": 0.9}, {}),
    ({"g": 0.1, "y": 0.6, "o": 0.2}, {"x": 0.5}, {}),
    ({"share": 0.15}, {"x": 0.5}, UNIT),
]


def formula(outcomes, given):
    return f"{' + '.join(outcomes)} ~ {' + '.join(given)}" if given else f"~ {' + '.join(outcomes)}"


def quadrature(outcomes):
    """Every combination of levels and fine cells, and the size of one."""
    cells = {"y": np.arange(-6, 7, 0.02), "share": np.arange(0.01, 1, 0.02)}
    axes = [cells.get(name, range(3 if name == "g" else 4)) for name in outcomes]
    return pd.MultiIndex.from_product(axes, names=list(outcomes)).to_frame(), 0.02


@pytest.mark.parametrize("cluster", [None, "c"])
@pytest.mark.parametrize(("outcomes", "given", "options"), DENSITIES)
def test_density_criteria_equal_their_definitions(outcomes, given, options, cluster):
    estimator, labels = npcdens if given else npudens, DATA.get(cluster, DATA.index).to_numpy()
    fit = estimator(
        formula(outcomes, given), DATA, bws=outcomes | given, weights="w", cluster=cluster,
        **options,
    )  # fmt: skip
    held_out = oracle.estimate(DATA, DATA, outcomes, given, WEIGHTS, labels, **options)[0]
    assert fit.criterion("cv.ml") == pytest.approx(WEIGHTS @ np.log(held_out), rel=1e-9)

    grid, cell = quadrature(outcomes)
    shares = oracle.shares(DATA, DATA, given, WEIGHTS, labels if given else None)
    squares = cell * ((oracle.kernel(DATA, grid, outcomes, **options) @ shares.T) ** 2).sum(axis=0)
    assert fit.criterion("cv.ls") == pytest.approx(WEIGHTS @ (2 * held_out - squares) / 80, 1e-8)


@pytest.mark.parametrize("given", [{}, {"x": 0.5, "g": 0.3}])
def test_distribution_criterion_equals_its_definition(given):
    outcomes, shares = {"y": 0.3, "o": 0.2}, np.linspace(0, 1, 100)
    fit = (npcdist if given else npudist)(formula(outcomes, given), DATA, bws=outcomes | given)
    y, o = DATA["y"].to_numpy(), DATA["o"].to_numpy(float)
    grid = pd.DataFrame(
        {"y": np.quantile(y, shares), "o": np.quantile(o, shares, method="inverted_cdf")}
    )
    means = oracle.shares(DATA, DATA, given, 1.0, np.arange(80))
    means = oracle.kernel(DATA, grid, outcomes, integral=True) @ means.T
    below = (y <= grid[["y"]].to_numpy()) & (o <= grid[["o"]].to_numpy())
    assert fit.criterion() == pytest.approx(((below - means) ** 2).mean(), rel=1e-10)


MODELS = [
    (npudens, "~ y + g + o", [0.5, 0.2, 0.3], {}),
    (npudens, "~ share + x", [0.3, 1.2], UNIT),
    (npudens, "~ x + g + z", [0.9, 0.2], {"bwmatrix": "covariance"}),
    (npudist, "~ y + o", [0.3, 0.2], {}),
    (npcdens, "y + o ~ x + g", [0.8, 0.2, 1.1, 0.3], {}),
    (npcdens, "g ~ x + o", [0.2, 0.9, 0.3], {}),
    (npcdist, "y + o ~ x + g", [0.3, 0.2, 0.9, 0.3], {}),
]


def assert_gradients_match(fit):
    values = fit_of(fit).selection.values
    logged = np.array([term.kind == "continuous" for term in fit.bandwidth.terms])
    for method in fit_of(fit).model.criteria:
        criterion = fit_of(fit).model.criterion(method, fit_of(fit).selection.sample)
        steps = 1e-6 * np.diag(np.where(logged, values, 1.0))
        slopes = [(criterion(values + s)[0] - criterion(values - s)[0]) / 2e-6 for s in steps]
        np.testing.assert_allclose(criterion(values)[1](), slopes, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("extra", [{}, {"ckertype": "epanechnikov", "cluster": "c"}])
@pytest.mark.parametrize(("estimator", "model", "bws", "options"), MODELS)
def test_gradients_equal_finite_differences(estimator, model, bws, options, extra):
    assert_gradients_match(estimator(model, DATA, bws=bws, weights="w", **options, **extra))


def test_gradient_of_a_bounded_conditional_density():
    assert_gradients_match(npcdens("share ~ x", DATA, bws=[0.13, 0.7], **UNIT))


@pytest.mark.parametrize("estimator", [npcdens, npcdist])
def test_blocks_of_columns_change_nothing(estimator, monkeypatch):
    fit = estimator("y + o ~ x", DATA, bws=[0.4, 0.2, 0.6])
    whole = fit.criterion("cv.ls")
    monkeypatch.setattr(outcome_columns, "_BLOCK_NUMBERS", 1500)
    assert fit.criterion("cv.ls") == pytest.approx(whole, rel=1e-12)
    assert_gradients_match(fit)


def test_quadrature_of_a_compact_kernel_is_close_to_exact(monkeypatch):
    fit = npcdens("y ~ x", DATA, bws=[0.3, 0.9], ckertype="epanechnikov")
    exact = fit.criterion("cv.ls")
    monkeypatch.setattr(outcome_columns, "MOST_EXACT_VALUES", 0)
    assert fit.criterion("cv.ls") == pytest.approx(exact, rel=1e-4)
