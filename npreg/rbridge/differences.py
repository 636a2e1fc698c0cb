"""Where np and npreg may part: np's own precision, and the deliberate differences."""

from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats
from npreg.rbridge.call import NpCall, sided
from npreg.rbridge.session import r_value

# docs/differences.md has a section for each, under the same heading.
REASONS = {
    "Standard errors": "np's formulas can be far from the sampling deviation; npreg's are robust.",
    "Sparse windows": "with too few rows nearby, np gives 0, a ridged fit or rounding noise.",
    "Ordered probabilities": "np's do not sum to 1. okertype=\"liracine\" gives np's numbers.",
    "Wang-van Ryzin distribution": "np's distribution function for this kernel is not monotone.",
    "Uniform convolution": "np takes the convolution of the uniform kernel to be flat.",
    "Tied neighbours": "np counts two values at equal distances as one, so its bandwidth jumps.",
    "Extreme quantiles": "np confines a quantile to the range of the response.",
    "Tied modes": "the leading levels are equally likely.",
    "Clusters": "npreg leaves out a whole cluster, and np one row.",
    "Search guards": "a guard changed what npreg computes. guards=False gives np's numbers.",
}

ROUNDING = 1e-9  # the relative tolerance wherever np computes in full precision

# np rounds the constants of some kernels and approximates the normal distribution function.
_ROUNDED = {
    ("gaussian", 8): {"kernel": 1e-7, "derivative": 1e-7},
    ("epanechnikov", 2): {"convolution": 1e-7},
    ("epanechnikov", 4): {"kernel": 1e-7, "derivative": 1e-7, "convolution": 1e-6},
    ("epanechnikov", 6): {"derivative": 1e-7, "convolution": 1e-6, "integral": 1e-8},
    ("epanechnikov", 8): {"derivative": 1e-7, "convolution": 1e-8, "integral": 1e-7},
}
_UNDERFLOW = 1e-290  # np's sums of weights lose their digits near the smallest float
_WORST_CONDITION = 1e6  # beyond it, rounding alone can reach the tolerance of 1e-9
_WORST_ROUNDED_CONDITION = 1e3  # where np's kernel has ten digits, and the tolerance is 1e-7

_KERNEL_OPTIONS = ("bwtype", "ckertype", "ukertype", "okertype")
_SUMS = """
where <- if (leave_out) list(leave.one.out = TRUE) else list(exdat = at)
do.call(npksum, c(list(txdat = x, tydat = products, bws = bws, ckerorder = order), where,
    as.list(setNames(choices, names)), kernel.pow = power,
    bandwidth.divide = "adaptive_nn" %in% choices))$ksum
"""


def tolerance(call: NpCall, *operations: str) -> float:
    """The relative precision of np's results that rest on these operations on the kernel."""
    kernel, order = option(call, "ckertype"), option(call, "ckerorder") or 2
    limits = _ROUNDED.get((kernel, order), {})
    if kernel == "gaussian":
        limits = {**limits, "integral": 1e-7, "integral slope": 1e-6}  # 4e-8, and that over h
    return max(limits.get(operation, ROUNDING) for operation in ("kernel", *operations))


def option(call: NpCall, name: str) -> Any:
    """A kernel option, which np's conditional estimators take once for x and once for y."""
    return call.options.get(name, call.options.get(sided(name, "x")))


def _index(rows: pd.DataFrame, beta: Floats) -> pd.DataFrame:
    numbers = [c.cat.codes if c.dtype == "category" else c for _, c in rows.items()]
    return pd.DataFrame({"index": beta @ np.array(numbers, dtype=float)})


def is_sparse(call: NpCall, at: pd.DataFrame, leave_out: bool = False) -> Bools:
    """Whether np's own weights leave the local fit at each row undetermined, or nearly so.

    With `leave_out`, `at` is the sample, and each row is judged without its own weight.
    """
    if call.counterpart.family == "joint":
        return np.zeros(len(at), dtype=bool)
    data = call.frame()
    x = data[[column.name for column in call.sides[-1]]]
    if call.estimator == "npindex":
        x, at = (_index(rows[x.columns], call.bws[:-1]) for rows in (x, at))
    local = list(x.select_dtypes(float)) if call.options.get("regtype") == "ll" else []
    names = [column.name for column in call.sides[1]] if call.estimator == "npscoef" else local
    centre, spread = data[names].mean(), data[names].std()
    design = np.column_stack([np.ones(len(data)), (data[names] - centre) / spread])
    width, order = design.shape[1], option(call, "ckerorder") or 2
    kernel = {name: option(call, name) for name in _KERNEL_OPTIONS if option(call, name)}
    given = {"x": x, "at": at[x.columns], "names": list(kernel), "choices": list(kernel.values())}
    given["products"] = np.einsum("ij,ik->ijk", design, design).reshape(len(data), -1)
    rounded = "kernel" in _ROUNDED.get((option(call, "ckertype"), order), {})
    worst = _WORST_ROUNDED_CONDITION if rounded else _WORST_CONDITION

    def moments(bws: Floats, order: int, power: int = 1) -> Floats:
        """About each row, in units of the bandwidth where that is less than the spread."""
        shift = np.tile(np.eye(width), (len(at), 1, 1))
        for j, name in enumerate(local, start=1):
            shift[:, j, 0] = (centre[name] - at[name]) / spread[name]
            if "bwtype" not in kernel:
                shift[:, j] *= max(1, spread[name] / bws[x.columns.get_loc(name)])
        sums = r_value(_SUMS, bws=bws, order=order, power=power, leave_out=leave_out, **given)
        return shift @ sums.reshape(len(at), width, width) @ shift.mT

    sparse = np.zeros(len(at), dtype=bool)
    for bws in np.unique(np.atleast_2d(call.bws)[:, -x.shape[1] :], axis=0):
        signed = positive = moments(bws, order)
        if order > 2:  # such weights can cancel, and leave less than half of one observation
            positive = moments(bws, 2)
            sparse |= signed[:, 0, 0] ** 2 < moments(bws, order, power=2)[:, 0, 0] / 2
        size = np.trace(positive, axis1=1, axis2=2)
        sparse |= (size < _UNDERFLOW) | (
            size / worst > np.linalg.svd(signed, compute_uv=False)[:, -1]
        )
    return sparse
