"""`npindex`: its call, and the choice of β and the bandwidth."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.selection import Selection, selection_at, tune
from npreg.common import Floats, check_choice, checks_option_names
from npreg.data import Dataset, Variable, build_dataset, numbers_by_term
from npreg.engine.points import Points
from npreg.estimators.single_index.fit import SingleIndexFit, index_dimension
from npreg.estimators.single_index.results import SingleIndexResults
from npreg.estimators.single_index.search import (
    LOSSES,
    BandwidthCriterion,
    IndexSearch,
    IndexTuning,
    with_index,
)
from npreg.fitting.bandwidths import choose_bandwidths, given_bandwidths
from npreg.fitting.model import Model
from npreg.fitting.options import (
    BootstrapScheme,
    ByTerm,
    ColumnLike,
    ContinuousKernel,
    CovarianceType,
    GivenBandwidths,
    KernelOrder,
    Missing,
    Options,
    adopted,
    read_options,
)
from npreg.fitting.semiparametric import linear_part
from npreg.sampling.sample import Sample

MOST_COEFFICIENTS = 100
_SPARE_ROWS = 3  # needed beyond the number of coefficients


@checks_option_names
def npindex(
    formula: str,
    data: Any,
    *,
    method: Literal["ichimura", "kleinspady"] | None = None,
    beta: ByTerm | None = None,
    bws: GivenBandwidths | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    undersmooth: bool = False,
    bwtype: Literal["fixed"] | None = None,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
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
) -> SingleIndexResults:
    """The single-index model, E[y|x] = m(x′β), with m unknown and the first coefficient 1.

    With m̂₋ᵢ the kernel regression of y on x′β without row i, β and the index's bandwidth
    together minimise the mean of (y − m̂₋ᵢ)² (Ichimura) or, for a binary y, of
    −y·log m̂₋ᵢ − (1 − y)·log(1 − m̂₋ᵢ) (Klein and Spady).

    Parameters
    ----------
    formula
        An ordinary formula, with dummies and interactions. Put first a continuous regressor
        that surely matters: the other coefficients are relative to it.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    method
        ``"ichimura"`` (the default) or ``"kleinspady"``.
    beta
        Coefficients to use instead of searching, in order or by name. The first must be 1.
    bws
        The index's bandwidth, to use as given; or a `Bandwidth`, which holds β too.
    nmulti
        The number of starting points of the search.
    guards
        False lets ties, heaps and serial errors mislead the search, as they do in np.
    undersmooth
        Shrink the bandwidths until their bias vanishes.
    bwtype, ckertype, ckerorder
        The smoothing of continuous variables; by default ``"fixed"``, ``"gaussian"`` and 2.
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
    SingleIndexResults
        The fit, with β as `params` and average effects from `get_margeff()`.

    References
    ----------
    Ichimura (1993), Semiparametric least squares (SLS) and weighted SLS estimation of single-index
    models, *Journal of Econometrics* 58.

    Klein and Spady (1993), An efficient semiparametric estimator for binary response models,
    *Econometrica* 61.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> a, b, e = rng.normal(size=(3, 400))
    >>> fit = npindex("y ~ a + b", {"y": np.sin(a - 2 * b) + e / 10, "a": a, "b": b})
    >>> fit.params.round(1).tolist()
    [1.0, -2.0]
    """
    options = read_options(locals(), bwtypes=["fixed"])
    method = adopted(bws, "method", method) or "ichimura"
    check_choice("method", method, LOSSES)
    dataset = build_dataset(
        formula,
        data,
        response="numeric",
        linear="only",
        weights=weights,
        cluster=cluster,
        missing=missing,
    )
    _check_data(dataset, method)
    coefficients = _given_beta(beta, bws, linear_part(dataset).names)
    if coefficients is None:
        model, selection = _search(dataset, options, method)
    else:
        model = _index_model(dataset, options, method, coefficients)
        selection = choose_bandwidths(model)
    return SingleIndexResults(SingleIndexFit(model, selection))


def _check_data(dataset: Dataset, method: str) -> None:
    linear, response = linear_part(dataset), dataset.response
    if method == "kleinspady" and set(np.unique(response.values)) != {0, 1}:
        raise ValueError(
            f"method='kleinspady' needs a response that takes the values 0 and 1, or two labels, "
            f"and {response.names[0]!r} does not. Recode it, or use method='ichimura'."
        )
    if not np.ptp(response.values):
        raise ValueError(f"{response.names[0]!r} is constant, so no index explains it.")
    if len(linear.names) > MOST_COEFFICIENTS:
        raise ValueError(
            f"The index has {len(linear.names):,} columns; the limit is {MOST_COEFFICIENTS}. "
            "Use fewer terms or levels."
        )


def _given_beta(beta: ByTerm | None, bws: object, names: list[str]) -> Floats | None:
    """β as given or as stored in `bws`; None if it has to be searched for."""
    given = None if beta is None else _checked_beta(beta, names)
    if (stored_beta := adopted(bws, "beta", None)) is None:
        return np.ones(1) if given is None and len(names) == 1 else given
    stored = _checked_beta(stored_beta, names)
    if given is not None and not np.allclose(given, stored, rtol=1e-9, atol=0):
        raise ValueError(
            "bws was chosen with another beta, which sets the scale of the index. To use its "
            "number regardless, pass its .values."
        )
    return stored


def _checked_beta(beta: ByTerm, names: list[str]) -> Floats:
    values = numbers_by_term("beta", beta, names)
    if values[0] != 1 or not np.isfinite(values).all():
        raise ValueError(f"beta must be finite, with 1 for {names[0]!r}, not {values.tolist()}.")
    return values


def _column_sample(dataset: Dataset) -> Sample:
    """The sample with the index's columns as its axes."""
    linear = linear_part(dataset)
    points = Points(linear.values, [True] * len(linear.names))
    return Sample(points, dataset.response.values, dataset.weights, dataset.clusters)


def _index_model(dataset: Dataset, options: Options, method: str, beta: Floats) -> Model:
    """The regression on the index at this β, which leaves only its bandwidth to choose."""
    sample, names = _column_sample(dataset), linear_part(dataset).names
    index = sample.x.rows @ beta
    return Model(
        with_index(sample, index),
        [index_dimension(options)(index)],
        criteria={method: partial(BandwidthCriterion, loss=LOSSES[method])},
        regressors=Points(np.column_stack([index, sample.x.rows]), [True] * (1 + len(names))),
        estimator="npindex",
        dataset=dataset,
        options=options,
        variables=[Variable("index", "continuous")],
        settings={"method": method, "beta": dict(zip(names, beta.tolist(), strict=True))},
        axis_names=["index", *names],
    )


def _search(dataset: Dataset, options: Options, method: str) -> tuple[Model, Selection]:
    """The model at the best β, and its bandwidth, which is searched with β unless it is given."""
    sample = _column_sample(dataset)
    columns = sample.x.rows.shape[1]
    if len(sample) < columns + _SPARE_ROWS:
        raise ValueError(f"{len(sample)} rows are too few to estimate {columns} coefficients.")
    if all(len(sample.x.distinct(k)[0]) == 2 for k in range(columns)):
        raise ValueError(
            "With dummies alone the index is not identified. Add a continuous regressor, or use "
            "npreg."
        )
    given = None
    if options.bws is not None:
        first_column_alone = _index_model(dataset, options, method, np.eye(columns)[0])
        given = float(given_bandwidths(options.bws, first_column_alone)[0])

    search = IndexSearch(sample, index_dimension(options), LOSSES[method], given)
    guarded_axes = range(columns) if options.guards and given is None else ()
    with options.working():
        (optimum, passed_over), groupings = tune(
            IndexTuning(search, options.nmulti, options.seed), sample, guarded_axes
        )
    # Among the model's axes, the index itself comes before the columns.
    findings = [replace(each, axes=tuple(k + 1 for k in each.axes)) for each in groupings]
    if passed_over:
        findings.append(Finding(Code.OPTIMUM_PASSED_OVER))

    beta, bandwidth = search.read(optimum.values)
    model = _index_model(dataset, options, method, beta)
    # Taking the bandwidth as given checks it, and undersmooths it if that was asked for.
    as_given = replace(options, bws=bandwidth if given is None else options.bws, nmulti=None)
    chosen = choose_bandwidths(replace(model, options=as_given))
    return model, selection_at(
        model,
        chosen.values,
        method if given is None else chosen.method,
        [*findings, *chosen.findings],
        optimum.converged,
    )
