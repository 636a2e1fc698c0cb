"""The bandwidths of Robinson's regressions on z: a set for each, or one set for all."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import Continuous, product_kernel, reference_scale
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.selection import Selection, selection_at
from npreg.data import Dataset, by_term
from npreg.estimators.partially_linear.robinson import PartiallyLinear
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.local import local_columns, local_model
from npreg.fitting.model import Model, make_sample
from npreg.fitting.options import Options
from npreg.fitting.semiparametric import joint_block, linear_part
from npreg.outputs.bandwidth import Bandwidth
from npreg.sampling.sample import Sample

_MOST_ROUNDS = 5  # of searching and estimating in turn; one or two nearly always settle it
_SETTLED = 2.0  # standard errors; a β̂ that moves less would hardly move the next search
_WIDENING = 2.0  # of a bandwidth that leaves nothing of x, at each try
_SHARED = Finding(Code.SHARED_BANDWIDTH)


class Regression(NamedTuple):
    """The regression on z of the response, or of one column of x."""

    name: str
    model: Model
    selection: Selection


def choose_regressions(
    dataset: Dataset, options: Options, regtype: str | None
) -> tuple[list[Regression], PartiallyLinear]:
    """The regressions of y and then of each column of x, and the estimator that they make."""
    models = _models(dataset, options, regtype)
    regressions = [Regression(name, each, choose_bandwidths(each)) for name, each in models.items()]
    _, model, of_y = regressions[0]
    robinson = robinson_at(model, [each.selection for each in regressions])

    searched = options.bws is None and of_y.method in model.criteria
    shared = _shared_selection(model, of_y, robinson) if options.guards and searched else None
    if shared is not None:
        of_y = shared
        regressions = [
            each._replace(selection=replace(each.selection, values=shared.values))
            for each in regressions
        ]
        robinson = robinson_at(model, [shared] * len(regressions))

    absorbed = list(compress(linear_part(dataset).names, robinson.absorbed()))
    check_something_is_left(absorbed, "Remove a term, or widen bws.")
    if _SHARED in of_y.findings:  # its criterion is that of y − x′β̂
        of_y = replace(of_y, searched=_less_linear_fit(of_y.searched, robinson))
    regressions[0] = regressions[0]._replace(selection=of_y)
    return regressions, robinson


def robinson_at(model: Model, selections: Sequence[Selection]) -> PartiallyLinear:
    """The estimator at these bandwidths: those of y, then those of each column of x."""
    dataset = model.dataset
    block, layout = joint_block(dataset)
    sample = make_sample(dataset, block, dataset.response.values)
    # Equal bandwidths get the very same kernel, by which the estimator knows that they share it.
    bandwidths = [tuple(selection.values) for selection in selections]
    kernels = {each: product_kernel(model.dimensions, np.array(each)) for each in bandwidths}
    return PartiallyLinear(
        replace(sample, clusters=selections[0].sample.clusters),
        layout,
        [kernels[each] for each in bandwidths],
        local_columns(dataset.parts[0], local_degree(model.settings["regtype"])),
    )


def local_degree(regtype: str | None) -> int:
    return 1 if regtype == "ll" else 0


def check_something_is_left(absorbed: list[str], advice: str) -> None:
    """Refuse any columns of x that z accounts for in full."""
    if absorbed:
        raise ValueError(
            f"Nothing is left of {absorbed} once the variables right of the | are accounted for, "
            f"so the coefficients are not identified. {advice}"
        )


def _models(dataset: Dataset, options: Options, regtype: str | None) -> dict[str, Model]:
    """The regression on z of the response, and of each linear column, each with its own `bws`."""
    linear = linear_part(dataset)
    columns = local_columns(dataset.parts[0], local_degree(regtype))
    y = dataset.response.values
    of_y = local_model("npplreg", dataset, options, y, columns, regtype=regtype)
    samples = {dataset.response.names[0]: of_y.sample}
    for name, column in zip(linear.names, linear.values.T, strict=True):
        samples[name] = replace(of_y.sample, y=column[:, None])
    given = _bws_by_regression(options.bws, list(samples))
    return {
        name: replace(of_y, sample=sample, options=replace(options, bws=bws))
        for (name, sample), bws in zip(samples.items(), given, strict=True)
    }


def _bws_by_regression(bws: Any, names: list[str]) -> list[Any]:
    """`bws` has a row for each regression, or else serves for all of them."""
    if isinstance(bws, Bandwidth) and bws.by_response():
        rows: Any = bws.by_response()
    elif isinstance(bws, pd.DataFrame):
        rows = dict(bws.iterrows())
    elif isinstance(bws, list | tuple | np.ndarray) and np.array(bws, dtype=object).ndim > 1:
        rows = bws if len(bws) > 1 else [bws[0]] * len(names)
    else:
        rows = [bws] * len(names)
    return by_term("bws, with a row for each regression,", rows, names)


def _less_linear_fit(sample: Sample, robinson: PartiallyLinear) -> Sample:
    return replace(sample, y=robinson.sample.y - robinson.linear_fit[:, None])


def _shared_selection(model: Model, of_y: Selection, separate: PartiallyLinear) -> Selection | None:
    """One set of bandwidths for all the regressions, if separate ones would spoil β̂.

    It is cross-validated on y − x′β̂. A wild β̂ would send that search astray too, so the first
    one is from bandwidths no narrower than the reference ones.
    """

    def shared_fit(selection: Selection) -> PartiallyLinear:
        return robinson_at(model, [selection] * len(separate.kernels))

    scale = reference_scale(len(model.sample), model.dimensions)
    reference = [each.start(scale) if type(each) is Continuous else 0 for each in model.dimensions]
    pilot = shared_fit(replace(of_y, values=np.maximum(of_y.values, reference)))
    if separate.absorbed().any() or separate.noisier_than(pilot):
        fit = pilot
    elif separate.mismatched:
        fit = separate
    else:
        return None

    for _ in range(_MOST_ROUNDS):
        selection = choose_bandwidths(replace(model, sample=_less_linear_fit(model.sample, fit)))
        previous, fit = fit, shared_fit(selection)
        # Without noise the search runs a fit through the rows, and leaves nothing of x.
        while fit.absorbed().any() and (narrow := selection.values < reference).any():
            wider = np.where(narrow, _WIDENING * selection.values, selection.values)
            selection = replace(selection, values=wider)
            fit = shared_fit(selection)
        moves = np.abs(fit.coefficients - previous.coefficients)
        if (moves < _SETTLED * fit.rough_errors).all():
            break
    findings = (*selection.findings, _SHARED)
    return selection_at(model, selection.values, selection.method, findings, selection.converged)
