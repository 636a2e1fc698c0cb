"""The engine's weighted kernel sums, for building estimators of one's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from npreg.common import Floats, Ints, check_choice, checks_option_names
from npreg.data import NewRows, aligned, as_frame, build_dataset, by_term
from npreg.engine.axes import Axis, Smooth
from npreg.engine.sums import Sums
from npreg.fitting.bandwidths import given_bandwidths
from npreg.fitting.model import Model, make_dimensions, make_sample
from npreg.fitting.options import (
    BandwidthType,
    ColumnLike,
    ContinuousKernel,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    UnorderedKernel,
    read_options,
)

Operator = Literal["normal", "derivative", "integral", "convolution"]

_OPERATORS_BY_KIND = {
    "continuous": ("normal", "derivative", "integral", "convolution"),
    "ordered": ("normal", "integral", "convolution"),
    "unordered": ("normal", "convolution"),
}
_POWER_OF_H = {"derivative": -1, "integral": 1}


@checks_option_names
def npksum(
    formula: str,
    data: Any,
    *,
    values: ColumnLike | pd.DataFrame | None = None,
    at: Any = None,
    operator: Operator | Sequence[Operator] | Mapping[str, Operator] = "normal",
    leave_one_out: bool = False,
    bws: GivenBandwidths | None = None,
    bwtype: BandwidthType | None = None,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    missing: Missing = "drop",
    n_jobs: int = -1,
    progress: bool | None = None,
) -> pd.Series | pd.DataFrame:
    """Product-kernel sums S(x) = Σ_j w_j · Π_d k_d(x_d, X_jd) · V_j, with no factor 1/h.

    Parameters
    ----------
    formula
        The variables x, as in ``"~ x + g"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    values
        V: a column name, a list of names, or an array, Series or DataFrame with a row for each
        row of `data`. By default 1. Several columns give a DataFrame.
    at
        The rows x; by default the sample's own.
    operator
        ``"normal"``, ``"derivative"`` or ``"integral"`` (in x, as in np), or ``"convolution"``:
        one for all terms, one for each, or a dict for some.
    leave_one_out
        Leave each row, or with `cluster` its cluster, out of its own sum.
    bws
        The bandwidths, which are required: by term, in formula order, or a `Bandwidth`.
    bwtype, ckertype, ckerorder
        The smoothing of continuous variables; by default ``"fixed"``, ``"gaussian"`` and 2.
    ukertype, okertype
        The kernels of unordered and of ordered factors.
    weights, cluster
        Sampling weights, and groups that share their errors: a column name, an array or a Series.
    missing
        Whether to drop the rows that lack a term, or to raise an error.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    Series or DataFrame
        The sums, with a row for each row of `at`.

    References
    ----------
    Li and Racine (2007), *Nonparametric Econometrics: Theory and Practice*.

    Examples
    --------
    >>> data = {"x": [0.0, 1.0, 3.0], "y": [1.0, 2.0, 4.0]}
    >>> npksum("~ x", data, bws=[1.5], ckertype="uniform", values="y").tolist()
    [1.5, 1.5, 2.0]
    """
    options = read_options(locals())
    check_choice("leave_one_out", leave_one_out, (False, True))
    if bws is None:
        raise TypeError("npksum() needs bws, a bandwidth for each term.")
    if leave_one_out and at is not None:
        raise ValueError("leave_one_out applies at the sample's own rows, so it takes no at.")
    dataset = build_dataset(
        formula,
        data,
        response="none",
        allow_constant=True,
        weights=weights,
        cluster=cluster,
        missing=missing,
    )
    block = dataset.parts[0]
    table, several = _value_table(values, data, dataset.kept)
    columns = table.to_numpy(float)
    if not np.isfinite(columns).all():
        raise ValueError("values has missing or infinite entries in the rows used.")
    model = Model(
        make_sample(dataset, block, columns),
        make_dimensions(dataset, block, options),
        criteria={},
        estimator="npksum",
        dataset=dataset,
        options=options,
        variables=block.variables,
    )
    operators = by_term("operator", operator, block.names, default="normal")
    kernel, sample = _kernel(model, operators), model.sample

    def sums_at(rows: Floats) -> Floats:
        pairs = sample.held_out if leave_one_out else sample.at(rows)
        # The engine takes the weights as its first column.
        weighted = sample.weights[:, None] * np.column_stack([np.ones(len(sample)), columns])
        per_target, per_source = _chain_rule(kernel, operators, rows, block.values)
        return Sums(pairs, kernel, weighted * per_source).absolute[:, 1:] * per_target

    with options.working():
        sums = NewRows.read(block, at, dataset.index).frame(sums_at, table.columns)
    return sums if several else sums.iloc[:, 0].rename(None)


def _kernel(model: Model, operators: Sequence[str]) -> list[Axis]:
    """The product kernel under these operators, without its factors 1/h."""
    bandwidths, kernel = given_bandwidths(model.options.bws, model), []
    for variable, dimension, bandwidth, operator in zip(
        model.variables, model.dimensions, bandwidths, operators, strict=True
    ):
        option = f"For the {variable.kind} {variable.name!r}, operator"
        check_choice(option, operator, _OPERATORS_BY_KIND[variable.kind])
        axis = dimension.axis(bandwidth, operator)
        kernel.append(replace(axis, inverse_h_power=0) if isinstance(axis, Smooth) else axis)
    return kernel


def _chain_rule(
    kernel: Sequence[Axis], operators: Sequence[str], targets: Floats, sources: Floats
) -> tuple[Floats, Floats]:
    """The powers of h that turn derivatives and integrals in (x − X)/h into those in x."""
    per_target, per_source = np.ones(len(targets)), np.ones(len(sources))
    for k, (axis, name) in enumerate(zip(kernel, operators, strict=True)):
        if isinstance(axis, Smooth) and (power := _POWER_OF_H.get(name)):
            per_target *= axis.bandwidth**power
            per_target *= axis.at_target(targets[:, k]) ** power if axis.at_target else 1
            per_source *= axis.at_source(sources[:, k]) ** power if axis.at_source else 1
    return per_target[:, None], per_source[:, None]


def _value_table(values: Any, data: Any, kept: Ints) -> tuple[pd.DataFrame, bool]:
    """The values as a table on the `kept` rows of `data`, and whether it has several columns."""
    if values is None:
        return pd.DataFrame(np.ones(len(kept))), False
    frame = as_frame(data)
    names = [values] if isinstance(values, str) else values
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        for name in names:
            check_choice("values", name, frame.columns)
        table, several = frame[names], names is values
    else:
        table, several = pd.DataFrame(values), np.ndim(values) == 2
        if len(table) != len(frame):
            raise ValueError(f"values has {len(table)} rows, but the data have {len(frame)}.")
        if isinstance(values, pd.Series | pd.DataFrame) and not table.index.equals(frame.index):
            table = table.apply(aligned, args=(frame, "values"))
    if not all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
        raise TypeError("values must be numbers.")
    return table.iloc[kept], several
