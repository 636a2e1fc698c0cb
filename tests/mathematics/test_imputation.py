"""The ridge fit, the weights and the variance, against dense algebra and a general solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import bernoulli, comb, expit, factorial

from npreg.estimators.imputation.estimator import Settings, Survey, impute, prepare
from npreg.smoothing.ridge.basis import Gram, RidgeKernel


def run(survey, **options):
    settings = Settings(**options)
    return impute(survey, settings, prepare(survey, settings))


def twenty_points():
    i = np.arange(1, 21)
    x = (i - 1) / 19
    y = np.sin(2 * np.pi * x) + 0.3 * np.cos(7 * i)
    y[np.isin(i, [1, 3, 4, 7, 10, 15])] = np.nan
    return Survey(x[:, None], np.array([0]), y, np.ones(20))


def mixed(n=70, cluster_size=None, binary=False):
    rng = np.random.default_rng(1)
    x = np.column_stack([rng.random((n, 2)), rng.integers(3, size=n)])
    x[:2, :2] = [[0, 1], [1, 0]]
    y = np.sin(6 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * rng.normal(size=n)
    y = np.where(rng.random(n) < 0.5 + 0.4 * x[:, 0], y > 0.5 if binary else y, np.nan)
    w = rng.uniform(1, 4, n)
    clusters = rng.permutation(n) // cluster_size if cluster_size else None
    return Survey(x, np.array([0, 0, 3]), y, w / w.mean(), clusters)


def scaled_bernoulli(v, t):
    return sum(comb(v, k) * b * t ** (v - k) for k, b in enumerate(bernoulli(v))) / factorial(v)


def sobolev(x, order=2):
    smooth = sum(np.outer(*[scaled_bernoulli(v, x)] * 2) for v in range(1, order + 1))
    return smooth - (-1) ** order * scaled_bernoulli(2 * order, abs(x - x[:, None]))


def dense_gram(survey, kernel=RidgeKernel()):  # noqa: B008
    gram = 1.0
    for x, levels in zip(survey.x.T, survey.levels, strict=True):
        if levels:
            gram = gram * (1 + ((x == x[:, None]) - 1 / levels) / np.sqrt(2 * levels))
        elif kernel.name == "gaussian":
            gram = gram * np.exp(-0.5 * ((x - x[:, None]) / kernel.length_scale) ** 2)
        else:
            gram = gram * (1 + sobolev(x, kernel.order))
    return gram


def free_terms(survey):
    return np.column_stack([survey.x[:, :2], survey.x[:, [2]] == np.arange(3)])


def dense_smoother(gram, free, weights, rows, penalty):
    """The matrix that takes y on `rows` to the fit on all rows."""
    t, p = free[rows], free.shape[1]
    kernel = gram[np.ix_(rows, rows)] + np.diag(penalty / weights[rows])
    system = np.block([[kernel, t], [t.T, np.zeros((p, p))]])
    return np.hstack([gram[:, rows], free]) @ np.linalg.inv(system)[:, : len(t)]


def test_kernel_at_the_corners():
    ends = np.array([[0.0], [1.0]])
    assert_allclose(Gram(RidgeKernel(), np.array([0]), ends)(ends) * 120, [[151, 91], [91, 151]])


def test_only_pairs_interact_among_many_covariates():
    x = np.random.default_rng(0).random((6, 9))
    k = np.array([sobolev(column) for column in x.T])
    expected = 1 + k.sum(0) + (k.sum(0) ** 2 - (k**2).sum(0)) / 2
    assert_allclose(Gram(RidgeKernel(), np.zeros(9, int), x)(x), expected)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    "kernel", [*(RidgeKernel(order=k) for k in range(1, 5)), RidgeKernel("gaussian", 2, 0.4)]
)
def test_fit_equals_a_dense_solve(kernel, published):
    survey = mixed()
    free = free_terms(survey)[:, : 0 if published else None]
    smoother = dense_smoother(
        dense_gram(survey, kernel), free, survey.weights, survey.responded, 0.01
    )
    result = run(survey, kernel=kernel, penalty=0.01, published=published)
    assert_allclose(result.fitted, smoother @ survey.y[survey.responded], atol=1e-7)
    assert result.fit.df == pytest.approx(np.trace(smoother[survey.responded]))


@pytest.mark.parametrize("rule", ["reml", "gcv"])
def test_penalty_minimises_the_dense_criterion(rule):
    survey = mixed()
    survey = Survey(survey.x, survey.levels, survey.y, np.ones(70))
    rows, gram, free = survey.responded, dense_gram(survey), free_terms(survey)
    y = survey.y[rows]

    def criterion(penalty):
        rest = np.eye(len(y)) - dense_smoother(gram, free, survey.weights, rows, penalty)[rows]
        if rule == "gcv":
            return np.sum((rest @ y) ** 2) / np.trace(rest) ** 2
        return np.log(y @ rest @ y) - np.log(np.linalg.eigvalsh(rest)[5:]).mean()

    best = min(len(y) * 10 ** (np.arange(-60, 11) / 10), key=criterion)
    assert run(survey, penalty=rule).fit.penalty == pytest.approx(best)


@pytest.mark.parametrize(("cluster_size", "rank"), [(None, None), (6, None), (24, 4)])
def test_residuals_equal_refits_without_the_row_or_cluster(cluster_size, rank):
    survey = mixed(cluster_size=cluster_size)
    settings = Settings(penalty=0.01, rank=rank)
    prepared = prepare(survey, settings)
    factor = prepared.basis.columns(prepared.points)[:, prepared.basis.linear_count :]
    errors = impute(survey, settings, prepared).errors
    for i in np.flatnonzero(survey.responded)[::5]:
        rows = survey.responded & (survey.design.unit_of_row != survey.design.unit_of_row[i])
        smoother = dense_smoother(factor @ factor.T, free_terms(survey), survey.weights, rows, 0.01)
        assert errors[i] == pytest.approx(survey.y[i] - smoother[i] @ survey.y[rows], abs=1e-6)


def test_logistic_fit_equals_dense_newton_steps():
    survey = mixed(binary=True)
    rows, gram, index = survey.responded, dense_gram(survey), np.zeros(70)
    for _ in range(12):
        p = expit(index)
        weights, working = survey.weights * p * (1 - p), index + (survey.y - p) / (p * (1 - p))
        index = dense_smoother(gram, free_terms(survey), weights, rows, 0.01) @ working[rows]
    assert_allclose(run(survey, penalty=0.01).fitted, expit(index), atol=1e-6)


def test_twenty_point_weights():
    smooth = run(twenty_points()).balance
    assert_allclose(smooth[1:4], [2.039454e-4, 0.05, 0.0724537921], rtol=3e-7)
    assert_allclose(smooth.weights[[0, 1, 2]], [2.251197, 1.870186, 1.753804], atol=1e-6)
    assert (smooth.weights[-4:] == 1).all()
    for tau in 1e-6, 1e-3:  # on the kink, where tau has no effect
        kink = run(twenty_points(), kappa=1e-3, tau=tau).balance
        expected = [1.986118, 1.813613, 1.756518, 1.022692]
        assert_allclose(kink.weights[[0, 1, 2, -1]], expected, atol=1e-6)
        assert kink.converged
    assert kink.objective == pytest.approx(0.0004862082, abs=1e-10)


def test_twenty_point_estimates():
    options = {"penalty": 0.01, "kappa": 1e-3, "tau": 1e-3}
    published = run(twenty_points(), published=True, **options).estimators()
    default = run(twenty_points(), **options).estimators()
    assert_allclose(published["Imputed mean"], [0.0446535, 0.0333545], atol=1e-7)
    assert_allclose(default["Imputed mean"], [0.0458261, 0.0372896], atol=1e-7)
    assert_allclose(default["Bias-corrected mean"], [0.0460907, 0.0372896], atol=1e-7)


@pytest.mark.parametrize(("kappa", "tau"), [(None, None), (1e-3, 1e-2)])
@pytest.mark.parametrize("survey", [twenty_points(), mixed(30)])
def test_weights_equal_those_of_a_general_solver(survey, kappa, tau):
    ours = run(survey, kappa=kappa, tau=tau).balance
    root, rows = np.sqrt(survey.weights / len(survey.y)), survey.responded
    sizes, vectors = np.linalg.eigh(dense_gram(survey) * np.outer(root, root))
    sizes, vectors, shares = sizes[sizes > 1e-13], vectors[:, sizes > 1e-13], root[rows] ** 2

    def imbalance(omega):
        return (root[rows] * omega) @ vectors[rows] - root @ vectors

    # The inner maximum is at most ν − κ/e₁ if Σ z²/(ν + κ/e − κ/e₁) ≤ 1. To keep this smooth at
    # ν = 0, the unknowns are ω, s and t, with ν = τs² and the leading z equal to st√τ.
    def slack(v):
        spread = ours.tau * v[-2] ** 2 + ours.kappa * (1 / sizes[:-1] - 1 / sizes[-1])
        return 1 - v[-1] ** 2 - np.sum(imbalance(v[:-2])[:-1] ** 2 / spread)

    def leading(v):
        return imbalance(v[:-2])[-1] - v[-2] * v[-1] * ours.tau**0.5

    general = minimize(
        lambda v: v[-2] ** 2 + shares @ v[:-2] ** 2,
        np.r_[np.full(rows.sum(), 1.5), 1.0, 0.0],
        method="SLSQP",
        jac="3-point",
        bounds=[(1, None)] * rows.sum() + [(None, None)] * 2,
        constraints=[{"type": "ineq", "fun": slack}, {"type": "eq", "fun": leading}],
        options={"ftol": 1e-15, "maxiter": 500},
    )
    assert_allclose(ours.weights, general.x[:-2], atol=1e-5)
    z = imbalance(ours.weights)
    inner = np.linalg.eigvalsh(np.outer(z, z) - np.diag(ours.kappa / sizes))[-1]
    assert ours.objective == pytest.approx(inner + ours.tau * shares @ ours.weights**2, abs=1e-9)
    assert abs(ours.gap) < 1e-9


@pytest.mark.parametrize("weight", [1e-6, 0.01, 0.3, 1, 30])
def test_weights_are_certified_however_little_is_missing(weight):
    survey = mixed()
    weights = np.r_[weight, survey.weights[1:]]
    y = np.r_[np.nan, np.nan_to_num(survey.y[1:])]
    assert abs(run(Survey(survey.x, survey.levels, y, weights / weights.mean())).balance.gap) < 1e-9


def test_truncating_the_kernel_barely_moves_the_result():
    survey = mixed(700)
    (low, low_variance), (full, variance) = (
        run(survey, rank=rank).estimators()["Imputed mean"] for rank in (None, 700)
    )
    assert abs(low - full) < 0.03 * variance**0.5
    assert low_variance == pytest.approx(variance, rel=0.01)


def test_clusters_keep_the_fit_from_chasing_their_shared_noise():
    rng = np.random.default_rng(0)
    clusters = np.arange(600) // 15
    x, shared = rng.random((40, 2))[clusters], rng.normal(size=40)[clusters]
    y = np.where(rng.random(600) < 0.7, x[:, 0] + shared + rng.normal(size=600), np.nan)
    fits = [run(Survey(x, np.zeros(2, int), y, np.ones(600), c)).fit for c in (None, clusters)]
    assert fits[0].df > 25
    assert fits[1].df < 8
