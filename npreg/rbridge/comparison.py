"""A fit's numbers beside np's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import npreg
from npreg.bandwidths.findings import Code
from npreg.common import Floats
from npreg.data import Dataset
from npreg.rbridge.call import NpCall, fit_settings, np_call, smoothed_variables
from npreg.rbridge.differences import REASONS, is_sparse, option, tolerance
from npreg.rbridge.session import r_value
from npreg.rbridge.source import r_literal

# What each estimator's result is called here, and the fields of np's fit for it and its error.
_FIELDS = {
    "npreg": ("mean", "mean", "merr"),
    "npudens": ("density", "dens", "derr"),
    "npudist": ("distribution", "dist", "derr"),
    "npcdens": ("density", "condens", "conderr"),
    "npcdist": ("distribution", "condist", "conderr"),
    "npqreg": ("quantile", "quantile", None),
    "npconmode": ("mode", "conmode", None),
    "npplreg": ("mean", "mean", None),
    "npscoef": ("mean", "mean", "merr"),
    "npindex": ("mean", "mean", None),
}
_GRADIENTS = {"npreg": "grad", "npcdens": "congrad", "npcdist": "congrad", "npindex": "grad"}
_DISTRIBUTIONS = ("npudist", "npcdist", "npqreg")
_QUANTILE_TOLERANCE = 1e-6  # np finds a quantile by a search

# A search whose steps have no length, which is np's only way to evaluate a criterion.
_NO_STEPS = {
    **{"nmulti": 1, "remin": False, "itmax": 1, "invalid.penalty": "dbmax"},
    **{f"{name}.dir": 0 for name in ("cfac", "dfac", "initc", "initd", "lbc", "lbd", "hbd")},
}
_ON_GRID = {
    "npudist": "npudistbw(dat = data, gdat = grid",
    "npcdist": "npcdistbw(xdat = data[setdiff(names(data), names(grid))], "
    "ydat = data[names(grid)], gydat = grid",
}
_NO_INDEX_STEPS = {"nmulti": 1, "optim.method": "BFGS", "optim.maxit": 0}


@dataclass(frozen=True)
class _Quantity:
    """Two answers, and the rows at which each deliberate difference would part them."""

    name: str
    ours: Any
    theirs: Any
    tolerance: float
    excused: dict[str, Any]
    least_scale: Any = 0.0

    def row(self) -> dict[str, Any]:
        ours, theirs = (np.array(x, dtype=float, ndmin=1) for x in (self.ours, self.theirs))
        ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
        gaps[np.isnan(ours) & np.isnan(theirs)] = 0
        off = ~(self._relative(gaps, theirs, np.ones(len(gaps), dtype=bool)) <= self.tolerance)
        checked, reasons = np.ones(len(gaps), dtype=bool), []
        for reason, rows in self.excused.items():
            # Looking for sparse windows is slow, so it waits until there is something to explain.
            rows = checked & (rows() if callable(rows) else rows) if off.any() else ~checked
            if (off & rows).any():
                reasons.append(f"{reason}: {REASONS[reason]}")
                checked &= ~rows
        relative = self._relative(gaps, theirs, checked)[checked]
        return {
            "quantity": self.name,
            "max_abs_diff": gaps.max(),
            "agrees": bool((relative <= self.tolerance).all()),
            "note": " ".join(reasons),
            "max_rel_diff": relative.max() if checked.any() else np.nan,
            "tolerance": self.tolerance,
        }

    def _relative(self, gaps: Floats, theirs: Floats, rows: Any) -> Floats:
        sizes = np.abs(theirs[rows])
        scale = np.max(sizes, axis=0, initial=1e-300, where=sizes < 1e300)
        with np.errstate(over="ignore"):
            return (gaps / np.maximum(scale, self.least_scale)).max(axis=1)


def compare(fit: Any, new: Any = None) -> pd.DataFrame:
    """Have np estimate the same model at the same bandwidths, and set its numbers beside ours.

    Parameters
    ----------
    fit
        The result of an estimator that np also has.
    new
        Rows at which to compare predictions as well.

    Returns
    -------
    DataFrame
        A row per quantity. `max_abs_diff` is the largest difference. `agrees` is true if every
        difference is within tolerance or deliberate, and `note` then gives the reason.
        `max_rel_diff` is the largest difference that is not deliberate, over np's largest value,
        and is what `tolerance` bounds.
    """
    quantities = []
    if _has_ordered_probabilities(fit):
        fit, default = _refit(fit, okertype="liracine"), fit
        own = next(_estimates(default, np_call(fit), None))
        quantities.append(replace(own, excused={"Ordered probabilities": True}))
    call = np_call(fit)
    shared = [*_estimates(fit, call, None), *_criterion(fit, call)]
    if new is not None:
        shared += [replace(q, name=f"{q.name} at new rows") for q in _estimates(fit, call, new)]
    if _guards_change_estimates(fit):
        shared = [replace(each, excused={**each.excused, "Search guards": True}) for each in shared]
    suffix = ' with okertype="liracine"' if quantities else ""
    quantities += [replace(each, name=each.name + suffix) for each in shared]
    return pd.DataFrame([quantity.row() for quantity in quantities]).set_index("quantity")


def _guards_change_estimates(fit: Any) -> bool:
    """Point masses are kept whole, and the coefficients of a series come from its differences."""
    codes = [guard.code for guard in fit.choice.guards]
    if fit.estimator in _DISTRIBUTIONS:
        return Code.POINT_MASS in codes
    return fit.estimator == "npplreg" and Code.SPANS in codes


def _has_ordered_probabilities(fit: Any) -> bool:
    if getattr(fit, "estimator", None) not in ("npudens", "npcdens", "npconmode", *_DISTRIBUTIONS):
        return False
    kinds = [variable.kind for variable in smoothed_variables(fit.estimator, fit.dataset)]
    return "ordered" in kinds and fit_settings(fit)["okertype"] == "racineliyan"


def _refit(fit: Any, **changes: Any) -> Any:
    data, settings = fit.dataset, fit_settings(fit)
    names = ("bwtype", "ckertype", "ckerorder", "ukertype", "tau", *fit.options.own)
    options = {name: settings[name] for name in names if settings.get(name) is not None}
    options |= {"weights": data.weights if data.weighted else None, "cluster": data.clusters}
    options |= {"n_jobs": fit.options.n_jobs, "progress": fit.options.progress}
    bws = fit.bandwidth.values.to_numpy()
    return getattr(npreg, fit.estimator)(data.formula, data.frame, bws=bws, **options | changes)


def _estimates(fit: Any, call: NpCall, new: Any) -> Iterator[_Quantity]:
    """What np reports at the sample rows or at new ones, with the main estimate first."""
    at, estimator = call.frame(new), call.estimator
    name, field, error = _FIELDS[estimator]
    slopes = _GRADIENTS.get(estimator) if _has_comparable_gradients(fit.dataset, call) else None
    theirs = _np_fields(call, at, new is not None, bool(slopes))
    ours = fit.fittedvalues if new is None else fit.predict(new)
    operations = ["integral"] if estimator in _DISTRIBUTIONS else []
    precision = tolerance(call, *operations)
    excused = {**_kernel_faults(call), "Sparse windows": lambda: is_sparse(call, at)}
    excused["Tied neighbours"] = lambda: call.tied_neighbours(at)
    if estimator == "npplreg":  # every window in the sample bears on the coefficients
        excused["Sparse windows"] = lambda: (
            is_sparse(call, call.frame()).any() | is_sparse(call, at)
        )
    if estimator == "npqreg":
        y = fit.dataset.response.values
        outside = ((ours < y.min()) | (ours > y.max())).to_numpy().reshape(len(at), -1).any(axis=1)
        excused["Extreme quantiles"], precision = outside, _QUANTILE_TOLERANCE
    if estimator == "npconmode":
        levels = list(fit.dataset.response.variables[0].levels)
        ours, theirs[field] = pd.Index(levels).get_indexer(ours), theirs[field].codes
        chances = np.sort(fit.predict_proba(fit.dataset.frame if new is None else new), axis=1)
        excused["Tied modes"] = chances[:, -1] - chances[:, -2] < 1e-9
        yield _Quantity(
            "probability of the mode", chances[:, -1], theirs["condens"], precision, excused
        )
    yield _Quantity(name, ours, theirs[field], precision, excused)
    if slopes:
        gradients = fit.gradients if new is None else _gradients_at(fit, new)
        spans = np.ptp((fit.dataset.linear or fit.dataset.parts[0]).values, axis=0)
        typical = np.median(np.abs(theirs[field])) / spans  # the scale of a slope that is all but 0
        limit = tolerance(
            call, "derivative", *(f"{each} slope" for each in operations), *operations
        )
        yield _Quantity("gradients", gradients, theirs[slopes], limit, excused, typical)
    if new is not None:
        return
    everywhere = {
        "Sparse windows": lambda: is_sparse(call, at).any(),
        "Tied neighbours": lambda: call.tied_neighbours(at).any(),
    }
    if estimator == "npscoef":
        yield _Quantity("coefficients", fit.coefficients, theirs["beta"], precision, excused)
    if estimator == "npplreg":
        yield _Quantity("coefficients", fit.params, theirs["xcoef"], precision, everywhere)
    if "R2" in theirs:
        yield _Quantity("R-squared", fit.rsquared, theirs["R2"], precision, everywhere, 1.0)
    if error:
        errors = fit.get_prediction().summary_frame()["mean_se"]
        yield _Quantity("standard errors", errors, theirs[error], 1e-9, {"Standard errors": True})
    if estimator == "npplreg":
        errors = theirs["xcoeferr"]
        yield _Quantity("standard errors", fit.bse, errors, 1e-9, {"Standard errors": True})


def _has_comparable_gradients(data: Dataset, call: NpCall) -> bool:
    if data.linear:  # np's are by column of the model matrix, and fail if the link has no slope
        return data.linear.names == data.linear.base.names and option(call, "ckertype") != "uniform"
    # For a factor response np's gradients are wrong, and asking for them can end the process.
    return not any(variable.levels for variable in data.response.variables)


def _gradients_at(fit: Any, new: Any) -> Floats:
    return np.column_stack([part.predicted_mean for part in fit.get_gradients(new).values()])


def _np_fields(call: NpCall, at: pd.DataFrame, is_new: bool, gradients: bool) -> dict[str, Any]:
    more = ", gradients = TRUE" * gradients + ", newdata = at" * is_new
    fields = "[sapply(fit, function(each) is.numeric(each) || is.factor(each))]"
    if call.is_list:
        result = 'list(quantile = do.call(cbind, lapply(fit, "[[", "quantile")))'
    else:
        result = f"unclass(fit){fields}"
    code = f"bw <- {call.bandwidth_code()}\nfit <- {call.fit_code(more)}\n{result}"
    return r_value(f"suppressWarnings({{{code}}})", data=call.frame(), at=at)


def _kernel_faults(call: NpCall) -> dict[str, Any]:
    ordered = not _integrated(call).empty
    return {"Wang-van Ryzin distribution": ordered and option(call, "okertype") == "wangvanryzin"}


def _integrated(call: NpCall) -> pd.DataFrame:
    """The columns whose distribution function is estimated, if one of them is ordered."""
    side = {"npudist": call.sides[-1], "npcdist": call.sides[0]}.get(call.estimator, ())
    columns = call.frame()[[column.name for column in side]]
    return columns if (columns.dtypes == "category").any() else pd.DataFrame()


def _grid(call: NpCall) -> pd.DataFrame:
    """np's default grid for a distribution's criterion, which it fails to build for a factor."""
    shares, grid = np.linspace(0, 1, 100), {}
    for name, column in _integrated(call).items():
        if column.dtype == "category":
            codes = np.quantile(column.cat.codes, shares, method="inverted_cdf")
            grid[name] = pd.Categorical.from_codes(codes, dtype=column.dtype)
        else:
            grid[name] = np.quantile(column, shares)
    return pd.DataFrame(grid)


def _criterion(fit: Any, call: NpCall) -> Iterator[_Quantity]:
    """The selection criterion, where np can be made to evaluate it at these bandwidths."""
    estimator = call.estimator
    if estimator == "npplreg" or "bwtype" in call.options:
        return
    if estimator == "npscoef":
        code = f"bw <- {call.bandwidth_code()}\n{call.fit_code(', leave.one.out = TRUE')}$MSE"
        method, theirs = "cv.ls", r_value(f"suppressWarnings({{{code}}})", data=call.frame())
    else:
        still = _NO_INDEX_STEPS if estimator == "npindex" else _NO_STEPS
        code = call.bandwidth_code({"bandwidth.compute": True, **still})
        grid = _grid(call)
        if len(grid):  # npcdistbw fails on a grid given beside a formula
            steps = ", ".join(f"{name} = {r_literal(value)}" for name, value in still.items())
            code = f"{_ON_GRID[estimator]}, bws = {call.bandwidth_code()}, {steps})"
        code = f'suppressWarnings({code})[c("method", "fval")]'
        found = r_value(code, data=call.frame(), grid=grid if len(grid) else 0)
        method, theirs = found["method"].item(), found["fval"]
    convolved = method == "cv.ls" and estimator in ("npudens", "npcdens", "npconmode")
    operations = ["convolution"] * convolved + ["integral"] * (estimator in _DISTRIBUTIONS)
    excused = {
        **_kernel_faults(call),
        "Clusters": fit.dataset.clusters is not None,
        "Search guards": bool(fit.choice.searched.hold_outs) or len(fit.choice.searched) < fit.nobs,
        "Uniform convolution": convolved and option(call, "ckertype") == "uniform",
        "Sparse windows": lambda: (
            (method == "cv.ml" and not theirs.item() > -1e300)  # a density left out was 0 or less
            or is_sparse(call, call.frame(), method != "cv.aic").any()
        ),
    }
    ours = fit.criterion(None if estimator == "npindex" else method)
    yield _Quantity(f"criterion {method}", ours, theirs, tolerance(call, *operations), excused)
