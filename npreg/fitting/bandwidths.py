"""A model's bandwidths: taken from `bws` or selected, and described in the user's terms."""

from dataclasses import replace
from typing import Any

import numpy as np

from npreg.bandwidths.dimensions import Continuous, reference_scale
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.guards import group_floors, half_gap_floors
from npreg.bandwidths.rules import undersmoothed
from npreg.bandwidths.selection import Selection, select, selection_at
from npreg.common import Floats, check_choice, warn
from npreg.data import numbers_by_term
from npreg.fitting.model import Model
from npreg.outputs.bandwidth import Bandwidth, TermBandwidth, level_names
from npreg.outputs.bandwidth_versions import resolved
from npreg.outputs.guard_records import GuardRecord

_MOST_NAMED_ROWS = 10
_PUBLIC_KERNEL_NAMES = {"uliracine": "liracine", "nliracine": "liracine"}
_AT_FLOOR = 0.99  # of a floor; the search may end a rounding error below it


def choose_bandwidths(model: Model) -> Selection:
    """The bandwidths that a call asks for: stored, given, by a rule, or cross-validated."""
    options, bws = model.options, model.options.bws
    if options.bwmethod is not None:
        check_choice("bwmethod", options.bwmethod, [*model.criteria, *model.rules])
    if bws is not None:
        _check_no_search_is_asked(model)
    with options.working():
        if isinstance(bws, Bandwidth):
            values, findings = given_bandwidths(bws, model), _stored_findings(bws, model)
            selection = selection_at(model, values, bws.method, findings, bws.converged)
        elif bws is not None:
            selection = selection_at(model, given_bandwidths(bws, model), "given")
        else:
            selection = select(
                model,
                options.bwmethod,
                guards=options.guards,
                nmulti=options.nmulti,
                seed=options.seed,
            )
    shrunk = Finding(Code.UNDERSMOOTHED)
    if options.undersmooth and shrunk not in selection.findings:
        values = undersmoothed(selection.values, model.sample.effective_size, model.dimensions)
        selection = replace(selection, values=values, findings=(*selection.findings, shrunk))
    return selection


def given_bandwidths(bws: Any, model: Model) -> Floats:
    """The user's bandwidths, in order and checked."""
    names = [variable.name for variable in model.variables]
    if isinstance(bws, str):
        raise TypeError(
            f"bws must be numbers for {names}, not {bws!r}. For a method, use bwmethod."
        )
    if isinstance(bws, Bandwidth):
        bws = bws.values_for(model.variables)
    values = numbers_by_term("bws", bws, names).tolist()
    by_dimension = zip(model.dimensions, values, names, strict=True)
    return np.array([dimension.checked(value, name) for dimension, value, name in by_dimension])


def _check_no_search_is_asked(model: Model) -> None:
    """Given bandwidths are not searched from, as they are in np."""
    bws, method = model.options.bws, model.options.bwmethod
    if model.options.nmulti is not None:
        raise ValueError("bws gives the bandwidths, so there is no search for nmulti to restart.")
    if method is None or (isinstance(bws, Bandwidth) and method == bws.method):
        return
    if method in model.rules:
        raise ValueError(f"bws gives the bandwidths, and so would bwmethod={method!r}. Choose one.")
    warn(
        f"bws is used as given, with no search: bwmethod={method!r} only names the criterion to "
        "report. To search, leave out bws."
    )


def _stored_findings(bws: Bandwidth, model: Model) -> list[Finding]:
    names, findings = model.names, []
    for guard in bws.guards:
        if unknown := [term for term in guard.terms if term not in names]:
            raise ValueError(f"A guard in bws names {unknown}, but the model has {names}.")
        findings.append(Finding(guard.code, tuple(map(names.index, guard.terms))))
    return findings


def guard_records(model: Model, selection: Selection) -> tuple[GuardRecord, ...]:
    """The findings, with their terms and rows by name."""
    bws = model.options.bws
    stored_rows = (
        {each.code: each.rows for each in bws.guards} if isinstance(bws, Bandwidth) else {}
    )
    records = []
    for finding in selection.findings:
        terms = tuple(model.names[axis] for axis in finding.axes)
        rows = stored_rows.get(finding.code, ())
        if finding.rows:
            labels = model.dataset.index[list(finding.rows[:_MOST_NAMED_ROWS])]
            rows = tuple(map(repr, labels.tolist()))
        records.append(GuardRecord(finding.code, terms, rows))
    return tuple(records)


def describe(model: Model, selection: Selection) -> Bandwidth:
    """The bandwidths as users see and store them."""
    scale = reference_scale(len(model.sample), model.dimensions)
    terms = []
    for variable, dimension, value in zip(
        model.variables, model.dimensions, selection.values.tolist(), strict=True
    ):
        if isinstance(dimension, Continuous):
            kernel, unbounded = dimension.family, model.unbounded
            if dimension.order > 2:
                kernel += f" {dimension.order}"
        else:
            kernel = _PUBLIC_KERNEL_NAMES.get(dimension.name, dimension.name)
            unbounded = "smoothed out"
        terms.append(
            TermBandwidth(
                variable.name,
                variable.kind,
                level_names(variable),
                kernel,
                value,
                dimension.scale_factor(value, scale),
                unbounded if dimension.smoothed_out(value) else "",
            )
        )
    ordered_kernels = [term.kernel for term in terms if term.kind == "ordered"]
    return Bandwidth(
        model.estimator,
        tuple(terms),
        selection.method,
        selection.converged,
        resolved({**model.options.kernel_options, **model.settings}, ordered_kernels),
        guard_records(model, selection),
    )


def lowest_searched(model: Model, selection: Selection, k: int) -> float:
    """The least value that the guards let the search give bandwidth k; 0 if they set none.

    A floor against a comb or too few neighbours is not stored, so the chosen value stands for it.
    """
    value = float(selection.values[k])
    for finding in selection.findings:
        if finding.code in (Code.COMB, Code.FEW_NEIGHBOURS) and k in finding.axes:
            return value
    floors = half_gap_floors(model.dimensions)
    if not model.axis_names:
        floors |= group_floors(selection.searched, model.dimensions)
    floor = floors.get(k, 0.0)
    return floor if value > _AT_FLOOR * floor else 0.0
