"""The engine's weighted kernel sums, for building estimators of one's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice
from npreg.data import aligned, as_frame, build_dataset
from npreg.engine import parallel
from npreg.engine.axes import Axis, Smooth
from npreg.engine.profiles import OPERATORS
from npreg.engine.sums import Sums
from npreg.fitting.bandwidths import Problem, given_values, make_dimensions, make_sample
from npreg.fitting.options import DATA_OPTIONS, KERNEL_OPTIONS, SharedOptions, read_options

_USED = {"bws", "n_jobs", "progress", *DATA_OPTIONS, *KERNEL_OPTIONS}


def npksum(
    formula: str,
    data: Any,
    *,
    values: Any = None,
    at: Any = None,
    operator: str | Sequence[str] | Mapping[str, str] = "normal",
    leave_one_out: bool = False,
    **options: Unpack[SharedOptions],
) -> pd.Series | pd.DataFrame:
    """Product-kernel sums S(x) = Σ_j w_j · Π_d k_d(x_d, X_jd) · V_j, with no factor 1/h.

    Parameters
    ----------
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
    **options
        `bws`, which is required, and the shared kernel and data options.

    Examples
    --------
    >>> data = {"x": [0.0, 1.0, 3.0], "y": [1.0, 2.0, 4.0]}
    >>> npksum("~ x", data, bws=[1.5], ckertype="uniform", values="y").tolist()
    [1.5, 1.5, 2.0]
    """
    own = dict.fromkeys(["values", "at", "operator", "leave_one_out"])
    checked, data_options = read_options(
        "npksum", options, own, set(SharedOptions.__annotations__) - _USED
    )
    check_choice("leave_one_out", leave_one_out, (False, True))
    if checked.bws is None:
        raise TypeError("npksum() needs bws, a bandwidth for each term.")
    if leave_one_out and at is not None:
        raise ValueError("leave_one_out applies at the sample's own rows, so it takes no at.")
    dataset = build_dataset(formula, data, response="none", allow_constant=True, **data_options)
    block = dataset.parts[0]
    table, several = _value_table(values, data)
    columns = (
        table.iloc[dataset.kept].to_numpy(float)
        if table is not None
        else np.ones((dataset.nobs, 1))
    )
    if not np.isfinite(columns).all():
        raise ValueError("values has missing or infinite entries in the rows used.")

    dimensions = make_dimensions(dataset, block.variables, block.values, checked, density=False)
    sample = make_sample(dataset, block.variables, block.values, columns)
    bandwidths = given_values(
        checked.bws, Problem("npksum", block.variables, dimensions, sample, {})
    )
    operators = _operators(operator, {variable.name: variable.kind for variable in block.variables})
    kernel = [d.axis(h, name) for d, h, name in zip(dimensions, bandwidths, operators, strict=True)]
    kernel = [
        replace(axis, inverse_h_power=0) if isinstance(axis, Smooth) else axis for axis in kernel
    ]
    rows, index = (block.values, dataset.index) if at is None else block.encode(at)
    complete = ~np.isnan(rows[:, 0])
    result = np.full((len(rows), columns.shape[1]), np.nan)
    if complete.any():
        pairs = (
            sample.held_out if leave_one_out else sample.at(rows if at is None else rows[complete])
        )
        weighted = sample.weights[:, None] * np.column_stack([np.ones(len(sample)), columns])
        per_target, per_source = _chain_rule(kernel, operators, rows[complete], block.values)
        with parallel.working(n_jobs=checked.n_jobs, progress=checked.progress):
            sums = Sums(pairs, kernel, weighted * per_source).absolute
        result[complete] = sums[:, 1:] * per_target
    if table is not None and several:
        return pd.DataFrame(result, index, table.columns)
    return pd.Series(result[:, 0], index)


def _chain_rule(
    kernel: Sequence[Axis], operators: Sequence[str], targets: Floats, sources: Floats
) -> tuple[Floats, Floats]:
    """The powers of h that turn derivatives and integrals in (x − X)/h into those in x."""
    per_target, per_source = np.ones(len(targets)), np.ones(len(sources))
    for k, (axis, name) in enumerate(zip(kernel, operators, strict=True)):
        if isinstance(axis, Smooth) and (power := {"derivative": -1, "integral": 1}.get(name)):
            per_target *= axis.bandwidth**power
            per_target *= axis.at_target(targets[:, k]) ** power if axis.at_target else 1
            per_source *= axis.at_source(sources[:, k]) ** power if axis.at_source else 1
    return per_target[:, None], per_source[:, None]


def _value_table(values: Any, data: Any) -> tuple[pd.DataFrame | None, bool]:
    """The values as a table with the rows of `data`, and whether several columns were given."""
    if values is None:
        return None, False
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
    return table, several


def _operators(operator: Any, kinds: Mapping[str, str]) -> list[str]:
    if isinstance(operator, Mapping):
        for name in operator:
            check_choice("operator's key", name, kinds)
        operator = [operator.get(name, "normal") for name in kinds]
    operators = [operator] * len(kinds) if isinstance(operator, str) else list(operator)
    if len(operators) != len(kinds):
        raise ValueError(f"operator needs one entry for each of {list(kinds)}.")
    for each, (name, kind) in zip(operators, kinds.items(), strict=True):
        barred = {"continuous": (), "ordered": ("derivative",)}.get(
            kind, ("derivative", "integral")
        )
        check_choice(
            f"For the {kind} {name!r}, operator", each, [o for o in OPERATORS if o not in barred]
        )
    return operators
