"""Every route gives the sums, gradients and transposes of a dense matrix."""

from dataclasses import replace

import numpy as np
import pytest

from npreg.engine import parallel, profiles, separable, stencils, sums
from npreg.engine.axes import LevelWeights, Smooth, Terms, plain_terms
from npreg.engine.categorical import level_table
from npreg.engine.direct import DirectSums
from npreg.engine.points import Points
from npreg.engine.sums import Pairs, Sums, pair_weights

DRAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "heavy": lambda rng, n: rng.standard_cauchy(n),
    "tied": lambda rng, n: rng.integers(0, 6, n).astype(float),
    "heaped": lambda rng, n: np.where(rng.random(n) < 0.6, 0.0, 1 + rng.exponential(size=n)),
    "outlying": lambda rng, n: np.append(1e6 + rng.normal(size=n - 2), [1e6 + 30, 1e6 - 900]),
}


@pytest.fixture(params=["direct", "grid"])
def route(request, monkeypatch):
    """Make the cost model take one route wherever that route is possible."""
    if request.param == "direct":
        monkeypatch.setattr(sums, "_WORTH_PLANNING", np.inf)
    else:
        monkeypatch.setattr(sums, "direct_seconds", lambda *arguments: 1.0)
        monkeypatch.setattr(separable, "_MOST_EXACT_VALUES", 20)
        monkeypatch.setattr(separable, "_MOST_NUMBERS", 2**22)
    return request.param


def dense_terms(kernel, sources, targets, terms, groups=None):
    """A matrix per monomial, scaled by row so that nothing underflows, and the log scale."""
    exponent = np.zeros((len(targets), len(sources)))
    factor, offsets = np.ones_like(exponent), []
    for d, axis in enumerate(kernel):
        gap = sources[:, d] - targets[:, [d]]
        if isinstance(axis, LevelWeights):
            factor *= axis.weights[np.ix_(targets[:, d].astype(int), sources[:, d].astype(int))]
            offsets.append(gap != 0)
            continue
        u, profile = -gap / axis.bandwidth, axis.profile
        offsets.append(gap / axis.unit)
        if profile.compact or profile.cumulative:
            factor *= profile(u)
        else:
            exponent -= profile.decay * u**2
            factor *= profile.polynomial(np.clip(u, -1e3, 1e3))
    if groups is not None:
        for labels in groups:
            factor[labels[:, None] == labels] = 0
    exponent[factor == 0] = -1e300
    top = exponent.max(axis=1)
    weight = factor * np.exp(exponent - top[:, None])
    return {m: weight * np.prod([offsets[d] for d in m], axis=0) for m in terms.widths}, top


def dense_sums(kernel, sources, targets, values, terms, groups, log_scale):
    matrices, top = dense_terms(kernel, sources, targets, terms, groups)
    rescale = np.exp(top - log_scale)[:, None]
    matrices = {monomial: matrix * rescale for monomial, matrix in matrices.items()}
    return np.hstack([matrices[m] @ values[:, :w] for m, w in terms.widths.items()]), matrices


def problem(seed, shapes, profile, factor=True, n=400):
    rng = np.random.default_rng(seed)
    columns = [DRAWS[shape](rng, n) for shape in shapes] + [rng.integers(0, 3, n)] * factor
    bandwidths = rng.uniform(0.25, 0.6, len(shapes)) * len(shapes)
    kernel = [Smooth(profile, h, unit=h) for h in bandwidths]
    kernel += [level_table("aitchisonaitken", 0.2, np.arange(3.0))] * factor
    points = Points(np.column_stack(columns), [True] * len(shapes) + [False] * factor)
    weights = rng.uniform(0.5, 1.5, n)
    return rng, points, kernel, np.column_stack([weights, weights * rng.normal(size=n)])


def moved(kernel, d, step):
    axis = kernel[d]
    if isinstance(axis, LevelWeights):
        axis = LevelWeights(axis.weights + step * axis.slopes, axis.slopes)
    else:
        axis = replace(axis, bandwidth=axis.bandwidth * np.exp(step))
    return [*kernel[:d], axis, *kernel[d + 1 :]]


def check(rng, points, kernel, values, terms, leave_out, targets=None):
    groups = {
        "none": None,
        "row": [np.arange(len(points))],
        "cluster": [rng.integers(0, 9, len(points))],
        "crossed": [np.arange(len(points)) % k for k in (5, 7, 12)],
    }[leave_out]
    pairs = Pairs(points, targets or points)
    if groups is not None:
        pairs = Pairs.leave_out(points, *(() if leave_out == "row" else groups))
    ours = Sums(pairs, kernel, values, terms)

    def expected(kernel):
        return dense_sums(
            kernel, points.rows, pairs.targets.rows, values, terms, groups, ours.log_scale
        )

    wanted, matrices = expected(kernel)
    size = np.max([np.abs(matrix) @ values[:, 0] for matrix in matrices.values()], axis=0)
    size = np.maximum(
        size, 1e-6 * any(getattr(a, "profile", None) and a.profile.cumulative for a in kernel)
    )
    # A scale of exp(-1e8) is itself known to 1e-8 only, here as in the engine.
    tolerance = np.maximum(1e-8, 2 * np.finfo(float).eps * np.abs(ours.log_scale))
    assert (np.abs(ours.values - wanted).max(axis=1) <= tolerance * size).all()

    adjoint = rng.normal(size=wanted.shape) * (size > 0)[:, None] / (size[:, None] + 1e-300)
    transposed = np.zeros((len(points), terms.columns))
    for monomial, width in terms.widths.items():
        transposed[:, :width] += matrices[monomial].T @ adjoint[:, terms.span(monomial)]
    np.testing.assert_allclose(ours.transposed(adjoint), transposed, atol=1e-7)

    adjoint[ours.log_scale < -500] = 0  # too steep for finite differences
    differences = [
        np.vdot(adjoint, expected(moved(kernel, d, 1e-7))[0] - expected(moved(kernel, d, -1e-7))[0])
        / 2e-7
        for d in range(len(kernel))
    ]
    np.testing.assert_allclose(ours.gradient(adjoint), differences, rtol=1e-5, atol=1e-5)
    return ours


def local_linear_terms(count):
    widths = {(a, b): 1 for a in range(count) for b in range(a, count)}
    return Terms({(): 2, **{(a,): 2 for a in range(count)}, **widths})


@pytest.mark.parametrize("leave_out", ["none", "row", "cluster"])
@pytest.mark.parametrize(
    "shapes",
    [[shape] for shape in DRAWS]
    + [["normal", "skewed"], ["heavy", "tied"], ["outlying", "heaped"]],
    ids="-".join,
)
def test_gaussian_local_moments(route, shapes, leave_out):
    rng, points, kernel, values = problem(1, shapes, profiles.kernel_profile("gaussian"))
    ours = check(rng, points, kernel, values, local_linear_terms(len(kernel)), leave_out)
    took_grid = bool(ours._parts) and ours._parts[0][1].plan is not None
    assert took_grid == (route == "grid")


def test_three_spline_axes_at_new_rows(route):
    rng, points, kernel, values = problem(
        2, ["normal"] * 3, profiles.kernel_profile("gaussian"), False
    )
    targets = Points(rng.normal(size=(70, 3)) * 2, points.continuous)
    check(rng, points, kernel, values, local_linear_terms(3), "none", targets)


@pytest.mark.parametrize("operator", profiles.OPERATORS)
@pytest.mark.parametrize(
    ("family", "order"),
    [
        ("gaussian", 2),
        ("gaussian", 8),
        ("epanechnikov", 2),
        ("epan2", 4),
        ("quartic", 2),
        ("uniform", 2),
    ],
)
def test_kernels_and_operators(route, family, order, operator):
    profile = profiles.OPERATORS[operator](profiles.kernel_profile(family, order))
    rng, points, kernel, values = problem(3, ["skewed"], profile)
    terms = local_linear_terms(1) if operator == "normal" else plain_terms(2)
    check(rng, points, kernel, values, terms, "row")


@pytest.mark.parametrize("shapes", [["normal", "skewed"], ["heavy", "tied"], ["outlying", "tied"]])
@pytest.mark.parametrize("leave_out", ["none", "row", "cluster"])
def test_the_cost_models_own_choice_equals_the_direct_route_on_many_rows(shapes, leave_out):
    rng, points, kernel, values = problem(8, shapes, profiles.kernel_profile("gaussian"), n=15_000)
    kernel[:2] = [replace(axis, bandwidth=0.1, unit=0.1) for axis in kernel[:2]]
    clusters = [rng.integers(0, 500, len(points))] if leave_out == "cluster" else []
    pairs = Pairs(points, points) if leave_out == "none" else Pairs.leave_out(points, *clusters)
    terms = local_linear_terms(2)
    ours = Sums(pairs, kernel, values, terms)
    direct = DirectSums(kernel, points, points, pairs.groups)
    direct.add_up(values, terms)
    found = ours.values * np.exp(ours.log_scale - direct.log_scale)[:, None]
    error = np.abs(found - direct.values).max(axis=1)
    assert ours._parts[0][1].plan is not None
    assert (error <= 1e-8 * np.abs(direct.values).max(axis=1)).all()


@pytest.mark.parametrize("beyond", [0.2, 3.0])
def test_targets_in_and_past_the_tails_of_one_variable(beyond):
    rng = np.random.default_rng(9)
    points = Points(rng.normal(size=(20_000, 1)), [True])
    low, high = points.limits[0]
    targets = Points(np.linspace(low - beyond, high + beyond, 300)[:, None], [True])
    kernel = [Smooth(profiles.kernel_profile("gaussian"), 0.05, unit=0.05)]
    ours = check(rng, points, kernel, np.ones((20_000, 1)), plain_terms(1), "none", targets)
    assert (len(ours._rest.sources) < len(points)) == (beyond < 1)


def test_work_past_the_free_memory_is_refused(monkeypatch):
    monkeypatch.setattr(sums, "free_memory", lambda: 2**27)
    points = Points(np.arange(1e6)[:, None], [True])
    kernel = [Smooth(profiles.kernel_profile("gaussian"), 1.0)]
    with pytest.raises(ValueError, match="GiB is free"):
        Sums(Pairs(points, points), kernel, np.ones((len(points), 1)), plain_terms(20))


def test_linear_regressor_keeps_its_moments(route):
    rng, points, kernel, values = problem(4, ["normal"], profiles.kernel_profile("gaussian"))
    kernel[0] = replace(kernel[0], bandwidth=1e5, unit=1.0)
    check(rng, points, kernel, values, local_linear_terms(1), "row")


def test_uniform_window_is_open(route):
    points = Points(np.repeat(np.arange(0.0, 49 * 30, 49), 2)[:, None], [True])
    kernel = [Smooth(profiles.kernel_profile("uniform"), 49.0)]
    np.testing.assert_allclose(Sums(Pairs(points, points), kernel, np.ones((60, 1))).absolute, 1)


def test_pair_weights_are_the_dense_matrix():
    rng, points, kernel, values = problem(
        5, ["normal", "skewed"], profiles.kernel_profile("gaussian")
    )
    terms, pairs = local_linear_terms(2), Pairs(points, points.take(slice(50)))
    ours = Sums(pairs, kernel, values, terms)
    adjoint = rng.normal(size=ours.values.shape)
    _, matrices = dense_sums(
        kernel, points.rows, points.rows[:50], values, terms, None, ours.log_scale
    )
    wanted = sum(
        matrices[m] * (adjoint[:, terms.span(m)] @ values[:, :w].T) for m, w in terms.widths.items()
    )
    found = pair_weights(pairs, kernel, adjoint, values, terms, ours.log_scale)
    np.testing.assert_allclose(found, wanted, atol=1e-11)


@pytest.mark.parametrize(("axes", "n"), [(2, 20_000), (5, 3_000)])
def test_result_does_not_depend_on_the_number_of_threads(axes, n):
    _, points, kernel, values = problem(
        6, ["normal"] * axes, profiles.kernel_profile("gaussian"), n=n
    )
    results = []
    for n_jobs in (1, 2, 3):
        with parallel.working(n_jobs=n_jobs):
            ours = Sums(Pairs.leave_out(points), kernel, values, local_linear_terms(axes))
            results.append(np.append(ours.values, ours.gradient(ours.values)))
    assert (results[0] == results[1]).all()
    assert (results[0] == results[2]).all()


def test_quadratic_work_past_the_limit_is_refused():
    _, points, kernel, values = problem(
        7, ["normal"] * 6, profiles.kernel_profile("gaussian"), n=1_000_000
    )
    with pytest.raises(ValueError, match="Use fewer rows"):
        Sums(Pairs(points, points), kernel, values, local_linear_terms(6))


@pytest.mark.parametrize("shape", ["normal", "heaped", "outlying"])
@pytest.mark.parametrize("factor", [False, True])
def test_crowded_nodes_of_one_variable_share_a_stencil(shape, factor, monkeypatch):
    monkeypatch.setattr(sums, "direct_seconds", lambda *arguments: 1.0)
    calls, add_moments = [], stencils.add_moments
    monkeypatch.setattr(stencils, "add_moments", lambda *a: calls.append(add_moments(*a)))
    rng, points, kernel, values = problem(
        5, [shape], profiles.kernel_profile("gaussian"), factor, 40_000
    )
    check(rng, points, kernel, values, plain_terms(2), "none", points.take(slice(40)))
    assert calls


@pytest.mark.parametrize("shape", ["normal", "tied"])
def test_several_groupings_are_all_left_out(route, shape):
    rng, points, kernel, values = problem(9, [shape], profiles.kernel_profile("gaussian"))
    check(rng, points, kernel, values, local_linear_terms(len(kernel)), "crossed")
