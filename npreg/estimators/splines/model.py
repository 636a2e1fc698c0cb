"""`crs`: its call, and the choice of its basis and bandwidths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

from npreg.bandwidths.selection import selection_at, tune
from npreg.common import check_choice, check_count, checks_option_names
from npreg.data import Dataset, build_dataset, by_term
from npreg.estimators.splines.fit import SplineFit
from npreg.estimators.splines.results import SplineResults
from npreg.estimators.splines.search import MOST_COEFFICIENTS, SplineCV, SplineSpace, SplineTuning
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.identification import refuse_collinear
from npreg.fitting.model import Model, make_dimensions, make_sample
from npreg.fitting.options import (
    BootstrapScheme,
    ColumnLike,
    CovarianceType,
    GivenBandwidths,
    Missing,
    Options,
    OrderedKernel,
    UnorderedKernel,
    adopted,
    read_options,
)
from npreg.outputs.bandwidth import Bandwidth

BasisType = Literal["auto", "additive", "tensor"]
KnotPlacement = Literal["quantiles", "uniform"]
CountByTerm = int | Sequence[int | None] | Mapping[str, int]

MOST_DEGREE = 10


@checks_option_names
def crs(
    formula: str,
    data: Any,
    *,
    basis: BasisType | None = None,
    degree: CountByTerm | None = None,
    segments: CountByTerm | None = None,
    knots: KnotPlacement | None = None,
    kernel: bool | None = None,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ls"] | None = None,
    guards: bool = True,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    missing: Missing = "drop",
    cov_type: CovarianceType = "robust",
    bootstrap: BootstrapScheme | None = None,
    nboot: int | None = None,
    block_length: int | None = None,
    seed: int = 0,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> SplineResults:
    """Regression splines on continuous and categorical variables.

    The estimate is B(x)′β̂(z), where B holds B-splines of the continuous variables and β̂(z)
    minimises Σ_j w_j · L(z, Z_j) · (Y_j − B(X_j)′β)², L being a kernel over the factors.
    Whatever is not given is chosen by cross-validation.

    Parameters
    ----------
    formula
        Such as ``"lwage ~ educ + exper + female"``. Only factors have bandwidths.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    basis
        ``"additive"``, ``"tensor"`` (all interactions), or ``"auto"``, the default.
    degree, segments
        For the continuous variables: one number, one for each, or a dict of some. Degree 0
        leaves a variable out. There is one segment more than there are inner knots.
    knots
        ``"quantiles"`` (the default) or ``"uniform"``.
    kernel
        False makes factors dummies, which shift the level only.
    bws
        Bandwidths to use as given: by term, in formula order, or a `Bandwidth`.
    bwmethod
        The criterion, of which there is one.
    guards
        False lets ties and serial errors mislead the search.
    ukertype, okertype
        The kernels of unordered and of ordered factors. Both are ``"liracine"`` by default.
    weights, cluster
        Sampling weights, and groups that share their errors: a column name, an array or a Series.
    missing
        Whether to drop the rows that lack a term, or to raise an error.
    cov_type, bootstrap, nboot, block_length
        How errors are estimated. A bootstrap is by default ``"wild"``, with 399 draws.
    seed
        The seed of the search and of any bootstrap.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    SplineResults
        The fit, with average marginal effects as `params`.

    References
    ----------
    Ma, Racine and Yang (2015), Spline regression in the presence of categorical predictors,
    *Journal of Applied Econometrics* 30.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> fit = crs("np.log(foodexp) ~ np.log(income)", engel.load().data, degree=1, segments=1)
    >>> round(fit.gradients.iloc[0, 0].item(), 3)
    0.856
    """
    options = read_options(locals())
    if ukertype is None and not isinstance(bws, Bandwidth):
        options = replace(options, ukertype="liracine")
    check_choice("bwmethod", bwmethod, (None, "cv.ls"))
    request = _Request(
        adopted(bws, "basis", basis),
        adopted(bws, "degree", degree),
        adopted(bws, "segments", segments),
        adopted(bws, "knots", knots),
        adopted(bws, "kernel", kernel),
    )
    dataset = build_dataset(
        formula, data, response="numeric", weights=weights, cluster=cluster, missing=missing
    )
    return SplineResults(_search(dataset, options, request))


@dataclass(frozen=True)
class _Request:
    """What the call fixes of the spline. None leaves a choice to its default, or to the search."""

    basis: BasisType | None
    degree: CountByTerm | None
    segments: CountByTerm | None
    knots: KnotPlacement | None
    kernel: bool | None

    def __post_init__(self) -> None:
        check_choice("basis", self.basis, (None, *get_args(BasisType)))
        check_choice("knots", self.knots, (None, *get_args(KnotPlacement)))
        check_choice("kernel", self.kernel, (None, True, False))

    @property
    def smooths_factors(self) -> bool:
        return self.kernel is None or bool(self.kernel)

    @property
    def tensors(self) -> list[bool]:
        """For each kind of basis to try, whether it is a tensor product."""
        return [False, True] if self.basis in (None, "auto") else [self.basis == "tensor"]


def _search(dataset: Dataset, options: Options, request: _Request) -> SplineFit:
    """The fit at the best basis, and at the best λ unless those are given."""
    block, space = dataset.parts[0], _space(dataset, options, request)
    model = Model(
        space.sample,
        space.dimensions,
        criteria={},  # the criterion depends on the basis, which is not yet chosen
        estimator="crs",
        dataset=dataset,
        options=options,
        variables=[block.variables[k] for k in space.factors],
        axis_names=block.names,
    )
    given = None
    if options.bws is not None:
        given = choose_bandwidths(replace(model, options=replace(options, bwmethod=None)))

    tuning = SplineTuning(space, request.tensors, given.values if given is not None else None)
    guarded = options.guards and not isinstance(options.bws, Bandwidth)
    with options.working():
        best, findings = tune(
            tuning,
            given.searched if given is not None else space.sample,
            range(len(block.names)) if guarded else (),
        )
    if given is not None:
        findings = [*given.findings, *findings]
        selection = selection_at(model, best.values, given.method, findings, given.converged)
    else:
        selection = selection_at(model, best.values, "cv.ls", findings, best.converged)

    basis = space.basis(best.shapes, best.tensor)
    shapes = dict(zip((block.names[k] for k in space.wanted), best.shapes, strict=True))
    settings = {
        "basis": "tensor" if basis.tensor or request.basis == "tensor" else "additive",
        "degree": {name: degree for name, (degree, _) in shapes.items()},
        "segments": {name: segments for name, (_, segments) in shapes.items()},
        "knots": request.knots or "quantiles",
        "kernel": request.smooths_factors,
    }
    criterion = partial(SplineCV, basis=basis, cells=space.on(selection.searched).cells)
    model = replace(model, criteria={"cv.ls": criterion}, settings=settings)
    return SplineFit(model, selection, space.on(selection.sample), best.shapes)


def _space(dataset: Dataset, options: Options, request: _Request) -> SplineSpace:
    """The bases that the request allows."""
    block = dataset.parts[0]
    levels = {k: len(each.levels) for k, each in enumerate(block.variables) if each.levels}
    axes = [k for k in range(len(block.names)) if k not in levels]
    names = [block.names[k] for k in axes]
    degrees = _counts("degree", request.degree, names, 0, MOST_DEGREE)
    segments = _counts("segments", request.segments, names, 1, MOST_COEFFICIENTS)

    used = [k for k, degree in zip(axes, degrees, strict=True) if degree != 0]
    refuse_collinear(block, used, "their effects are unknown")

    factors = list(levels) if request.smooths_factors else []
    dimensions = make_dimensions(dataset, block, options)
    return SplineSpace(
        make_sample(dataset, block, dataset.response.values),
        dict(zip(axes, zip(degrees, segments, strict=True), strict=True)),
        request.knots == "uniform",
        factors,
        [dimensions[k] for k in factors],
        levels,
    )


def _counts(
    option: str, given: CountByTerm | None, names: list[str], least: int, most: int
) -> list[int | None]:
    """A whole number for each continuous variable, or None where it is to be chosen."""
    values = by_term(option, given, names, default=None)
    for value in values:
        if value is not None:
            check_count(option, value, least)
            if value > most:
                raise ValueError(f"{option} is at most {most:,}, not {value:,}.")
    return [None if value is None else int(value) for value in values]
