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
from npreg.estimators.mode import ModeResults
from npreg.estimators.partially_linear.results import PartiallyLinearResults
from npreg.estimators.smooth_coefficients.results import SmoothCoefficientResults
from npreg.fitting.fit import Fit
from npreg.rbridge.call import NpCall, counterpart_of, fit_settings, np_call, smoothed_variables
from npreg.rbridge.differences import REASONS, ROUNDING, is_sparse, option, tolerance
from npreg.rbridge.session import r_value
from npreg.rbridge.source import r_literal
from npreg.results.base import Results, fit_of
from npreg.results.kernel_means import ConditionalResults
from npreg.results.regression import RegressionResults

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
        """The quantity's row in `compare`. It agrees if it does at every row without an excuse."""
        ours, theirs = (np.array(x, dtype=float, ndmin=1) for x in (self.ours, self.theirs))
        ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
        gaps[np.isnan(ours) & np.isnan(theirs)] = 0
        checked, reasons = np.ones(len(gaps), dtype=bool), []
        off = ~(self._relative(gaps, theirs, checked) <= self.tolerance)
        # Looking for sparse windows is slow, so excuses wait until there is something to explain.
        excuses = self.excused if off.any() else {}
        for reason, excuse in excuses.items():
            excused_rows = checked & (excuse() if callable(excuse) else excuse)
            if (off & excused_rows).any():
                reasons.append(f"{reason}: {REASONS[reason]}")
                checked &= ~excused_rows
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
        """Each row's largest gap, over np's largest finite value among these rows."""
        sizes = np.abs(theirs[rows])
        scale = np.max(sizes, axis=0, initial=1e-300, where=sizes < 1e300)
        with np.errstate(over="ignore"):
            return (gaps / np.maximum(scale, self.least_scale)).max(axis=1)


def compare(fit: Results[Fit], new: Any = None) -> pd.DataFrame:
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

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> fit = npreg.npreg("logwage ~ age", load_dataset("cps71"), bws=[2])  # doctest: +SKIP
    >>> bool(compare(fit)["agrees"].all())  # doctest: +SKIP
    True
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


def _guards_change_estimates(results: Results[Fit]) -> bool:
    """Point masses are kept whole, and the coefficients of a series come from its differences."""
    codes = [guard.code for guard in results.bandwidth.guards]
    if counterpart_of(results).cumulative:
        return Code.POINT_MASS in codes
    return isinstance(results, PartiallyLinearResults) and Code.SPANS in codes


def _has_ordered_probabilities(results: Results[Fit]) -> bool:
    """Whether the fit normalises an ordered kernel over its levels, which np cannot."""
    counterpart = counterpart_of(results)
    if counterpart.family not in ("joint", "conditional"):
        return False
    variables = smoothed_variables(counterpart.name, fit_of(results).dataset)
    has_ordered = any(variable.kind == "ordered" for variable in variables)
    return has_ordered and fit_settings(results)["okertype"] == "racineliyan"


def _refit(results: Results[Fit], **changes: Any) -> Results[Fit]:
    """The same model at the same bandwidths, under changed options."""
    fit, settings = fit_of(results), fit_settings(results)
    data = fit.dataset
    names = ("bwtype", "ckertype", "ckerorder", "ukertype", "tau", *fit.model.settings)
    options = {name: settings[name] for name in names if settings.get(name) is not None}
    options |= {"weights": data.weights if data.weighted else None, "cluster": data.clusters}
    options |= {"n_jobs": fit.options.n_jobs, "progress": fit.options.progress}
    estimator, bws = getattr(npreg, fit.model.estimator), fit.bandwidth.values.to_numpy()
    return estimator(data.formula, data.frame, bws=bws, **options | changes)


def _estimates(results: Results[Fit], call: NpCall, new: Any) -> Iterator[_Quantity]:
    """What np reports at the sample rows or at new ones, with the main estimate first."""
    at, counterpart, data = call.frame(new), call.counterpart, fit_of(results).dataset
    gradient_field = counterpart.gradient if _has_comparable_gradients(data, call) else None
    fields = _np_fields(call, at, new is not None, bool(gradient_field))
    ours, theirs = results.predict(new), fields[counterpart.estimate]
    operations = ["integral"] if counterpart.cumulative else []
    precision = tolerance(call, *operations)
    excused = {
        **_kernel_faults(call),
        "Sparse windows": lambda: is_sparse(call, at),
        "Tied neighbours": lambda: call.tied_neighbours(at),
    }
    if isinstance(results, PartiallyLinearResults):
        # Every window in the sample bears on the coefficients.
        excused["Sparse windows"] = lambda: (
            is_sparse(call, call.frame()).any() | is_sparse(call, at)
        )
    if counterpart.quantity == "quantile":
        y = data.response.values
        outside = ((ours < y.min()) | (ours > y.max())).to_numpy().reshape(len(at), -1).any(axis=1)
        excused["Extreme quantiles"], precision = outside, _QUANTILE_TOLERANCE
    if isinstance(results, ModeResults):
        ours = pd.Index(data.response.variables[0].levels).get_indexer(ours)
        theirs = theirs.codes
        chances = np.sort(results.predict_proba(new), axis=1)
        excused["Tied modes"] = chances[:, -1] - chances[:, -2] < ROUNDING
        yield _Quantity(
            "probability of the mode", chances[:, -1], fields["condens"], precision, excused
        )
    yield _Quantity(counterpart.quantity, ours, theirs, precision, excused)

    if gradient_field:
        assert isinstance(results, RegressionResults | ConditionalResults)
        spans = np.ptp((data.linear or data.parts[0]).values, axis=0)
        typical = np.median(np.abs(theirs)) / spans  # the scale of a slope that is all but 0
        slope_operations = [f"{operation} slope" for operation in operations]
        limit = tolerance(call, "derivative", *slope_operations, *operations)
        gradients = _gradients(results, new)
        yield _Quantity("gradients", gradients, fields[gradient_field], limit, excused, typical)
    if new is None:
        if isinstance(results, SmoothCoefficientResults):
            ours = results.coefficients
            yield _Quantity("coefficients", ours, fields["beta"], precision, excused)
        yield from _sample_statistics(results, call, fields, precision)


def _sample_statistics(
    results: Results[Fit], call: NpCall, fields: dict[str, Any], precision: float
) -> Iterator[_Quantity]:
    """Coefficients, R² and errors. A difference at any one row excuses the first two."""
    excused = {
        "Sparse windows": lambda: is_sparse(call, call.frame()).any(),
        "Tied neighbours": lambda: call.tied_neighbours(call.frame()).any(),
    }
    by_design = {"Standard errors": True}
    if isinstance(results, PartiallyLinearResults):
        yield _Quantity("coefficients", results.params, fields["xcoef"], precision, excused)
    if isinstance(results, RegressionResults) and "R2" in fields:
        yield _Quantity("R-squared", results.rsquared, fields["R2"], precision, excused, 1.0)
    if call.counterpart.error:
        errors = results.get_prediction().se_mean
        yield _Quantity(
            "standard errors", errors, fields[call.counterpart.error], ROUNDING, by_design
        )
    if isinstance(results, PartiallyLinearResults):
        yield _Quantity("standard errors", results.bse, fields["xcoeferr"], ROUNDING, by_design)


def _has_comparable_gradients(data: Dataset, call: NpCall) -> bool:
    if data.linear:  # np's are by column of the model matrix, and fail if the link has no slope
        return data.linear.names == data.linear.base.names and option(call, "ckertype") != "uniform"
    # For a factor response np's gradients are wrong, and asking for them can end the process.
    return not any(variable.levels for variable in data.response.variables)


def _gradients(results: RegressionResults | ConditionalResults, new: Any) -> Floats:
    if new is None:
        return results.gradients.to_numpy()
    return np.column_stack([part.predicted_mean for part in results.get_gradients(new).values()])


def _np_fields(call: NpCall, at: pd.DataFrame, is_new: bool, gradients: bool) -> dict[str, Any]:
    """The numeric and factor fields of np's fit."""
    more = ""
    if gradients:
        more += ", gradients = TRUE"
    if is_new:
        more += ", newdata = at"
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


def _criterion(results: Results[Fit], call: NpCall) -> Iterator[_Quantity]:
    """The selection criterion, where np can be made to evaluate it at these bandwidths."""
    estimator, counterpart, fit = call.estimator, call.counterpart, fit_of(results)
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
    is_density = counterpart.family in ("joint", "conditional") and not counterpart.cumulative
    convolved = is_density and method == "cv.ls"
    operations = ["convolution"] if convolved else []
    if counterpart.cumulative:
        operations.append("integral")
    searched = fit.selection.searched
    excused = {
        **_kernel_faults(call),
        "Clusters": fit.dataset.clusters is not None,
        "Search guards": bool(searched.hold_outs) or len(searched) < results.nobs,
        "Uniform convolution": convolved and option(call, "ckertype") == "uniform",
        "Sparse windows": lambda: (
            (method == "cv.ml" and not theirs.item() > -1e300)  # a density left out was 0 or less
            or is_sparse(call, call.frame(), method != "cv.aic").any()
        ),
    }
    ours = results.criterion(None if estimator == "npindex" else method)
    yield _Quantity(f"criterion {method}", ours, theirs, tolerance(call, *operations), excused)
