"""Single-index models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.findings import Code, Finding
from npreg.bandwidths.hold_out import HoldOutGuard
from npreg.common import Bools, Floats, check_choice, check_fraction, warn
from npreg.data import Dataset, Variable, build_dataset
from npreg.engine import parallel
from npreg.engine.axes import Axis
from npreg.engine.points import Points
from npreg.estimators.regression.model import npreg
from npreg.estimators.single_index.search import (
    LOSSES,
    BandwidthCriterion,
    IndexSearch,
    IndexTuning,
    with_index,
)
from npreg.estimators.single_index.smoother import SingleIndex
from npreg.fitting.bandwidths import (
    Choice,
    Problem,
    choose,
    given_values,
    make_choice,
    records,
)
from npreg.fitting.options import Options, SharedOptions, read_options
from npreg.fitting.semiparametric import (
    SemiparametricResults,
    coefficient_averages,
    linear_part,
)
from npreg.inference.effects import Steps, gaps_beside
from npreg.outputs.coefficients import Estimates
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.plots.drawing import Panel
from npreg.plots.panels import prediction_at, slice_panel
from npreg.plots.view import PlotKind, View
from npreg.results.base import Header, computes, warn_if_undefined
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import slope_reach
from npreg.smoothing.queries import evaluate

MOST_COEFFICIENTS = 100


def npindex(
    formula: str,
    data: Any,
    *,
    method: str | None = None,
    beta: Any = None,
    **options: Unpack[SharedOptions],
) -> SingleIndexResults:
    """The single-index model, E[y|x] = m(x′β), with m unknown and the first coefficient 1.

    With m̂₋ᵢ the kernel regression of y on x′β without row i, β and the bandwidth together
    minimise the mean of (y − m̂₋ᵢ)² (Ichimura 1993) or, for a binary y, of
    −y·log m̂₋ᵢ − (1 − y)·log(1 − m̂₋ᵢ) (Klein and Spady 1993).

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
    **options
        The shared options that apply to one continuous variable; `bws` is the index's bandwidth.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> a, b, e = rng.normal(size=(3, 400))
    >>> fit = npindex("y ~ a + b", {"y": np.sin(a - 2 * b) + e / 10, "a": a, "b": b})
    >>> fit.params.round(1).tolist()
    [1.0, -2.0]
    """
    own: dict[str, Any] = {"method": method, "beta": None}  # only a stored beta is read from here
    without = ("bwmethod", "ukertype", "okertype")
    checked, data_options = read_options("npindex", options, own, without)
    method = checked.own["method"] or "ichimura"
    check_choice("method", method, LOSSES)
    dataset = build_dataset(formula, data, response="numeric", linear="only", **data_options)
    _check_model(dataset, method)
    linear = linear_part(dataset)
    points = Points(linear.values, [True] * len(linear.names))
    sample = Sample(points, dataset.response.values, dataset.weights, dataset.clusters)
    problem = partial(_problem, sample, linear.names, _dimension(checked), method)

    if (stored := checked.own["beta"]) is not None:
        stored = _checked_beta(stored, linear.names)
        if beta is not None and not np.allclose(_checked_beta(beta, linear.names), stored, 1e-9, 0):
            raise ValueError(
                "bws was chosen with another beta, which sets the scale of the index. To use its "
                "number regardless, pass its .values."
            )
        beta = stored
    if beta is None and len(linear.names) > 1:
        beta, choice = _searched(sample, problem, checked, method, dataset.index)
    else:
        beta = _checked_beta([1] if beta is None else beta, linear.names)
        choice = choose(problem(beta), checked, dataset.index)
    own = {"method": method, "beta": dict(zip(linear.names, beta.tolist(), strict=True))}
    return SingleIndexResults(dataset, replace(checked, own=own), problem(beta), choice)


def _dimension(options: Options) -> Callable[[Floats], Continuous]:
    return partial(
        Continuous, weights=None, family=options.ckertype, order=options.ckerorder, density=False
    )


def _check_model(dataset: Dataset, method: str) -> None:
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


def _checked_beta(beta: Any, names: list[str]) -> Floats:
    if isinstance(beta, Mapping | pd.Series):
        if set(beta.keys()) != set(names):
            raise ValueError(f"beta is for {list(beta.keys())}, but the columns are {names}.")
        beta = [beta[name] for name in names]
    values = np.atleast_1d(beta)
    if values.dtype.kind not in "iuf" or values.shape != (len(names),):
        raise ValueError(f"beta needs one number for each of {names}, not {beta!r}.")
    if values[0] != 1 or not np.isfinite(values).all():
        raise ValueError(f"beta must be finite, with 1 for {names[0]!r}, not {values.tolist()}.")
    return values.astype(float)


def _problem(
    sample: Sample,
    names: list[str],
    dimension: Callable[[Floats], Continuous],
    method: str,
    beta: Floats,
) -> Problem:
    index, criterion = sample.x.rows @ beta, partial(BandwidthCriterion, loss=LOSSES[method])
    return Problem(
        "npindex",
        [Variable("index", "continuous")],
        [dimension(index)],
        with_index(sample, index),
        {method: criterion},
        axis_names=["index", *names],
        regressors=Points(np.column_stack([index, sample.x.rows]), [True] * (1 + len(names))),
    )


def _searched(
    sample: Sample,
    problem: Callable[[Floats], Problem],
    options: Options,
    method: str,
    index: pd.Index,
) -> tuple[Floats, Choice]:
    """β, and with it the bandwidth unless that is given."""
    columns = sample.x.rows.shape[1]
    if len(sample) < columns + 3:
        raise ValueError(f"{len(sample)} rows are too few to estimate {columns} coefficients.")
    if all(len(sample.x.distinct(k)[0]) == 2 for k in range(columns)):
        raise ValueError(
            "With dummies alone the index is not identified. Add a continuous regressor, or use "
            "npreg."
        )
    given = None
    if options.bws is not None:
        given = float(given_values(options.bws, problem(np.eye(columns)[0]))[0])
    search = IndexSearch(sample, _dimension(options), LOSSES[method], given)
    tuning = IndexTuning(search, options.nmulti, options.seed)
    with parallel.working(n_jobs=options.n_jobs, progress=options.progress):
        guard = HoldOutGuard(tuning, sample, tuning.search(sample))
        if options.guards and not given:
            guard.check_regressors(range(columns))
    found, passed_over = guard.optimum
    # In the problem, the index itself comes before the columns.
    findings = [replace(each, axes=tuple(k + 1 for k in each.axes)) for each in guard.findings]
    if passed_over:
        findings.append(Finding(Code.OPTIMUM_PASSED_OVER))
    beta, bandwidth = search.read(found.values)
    fitted = problem(beta)
    bws = options.bws if given else bandwidth
    chosen = choose(fitted, replace(options, bws=bws, nmulti=None), index)
    guards = [*records(fitted, findings, index), *chosen.guards]
    return beta, make_choice(
        fitted, chosen.values, chosen.method if given else method, guards, found.converged
    )


class _Normalised(Estimates):
    """Estimates whose first is fixed, and so has no test."""

    @property
    def tvalues(self) -> Floats:
        return np.append(np.nan, super().tvalues[1:])


class SingleIndexResults(SemiparametricResults):
    """The results of `npindex`; `params` are β, and `get_margeff()` the average effects."""

    estimator, title = "npindex", "Single Index Regression Results"

    @property
    def method(self) -> str:
        return self.options.own["method"]

    @property
    def beta(self) -> pd.Series:
        """The coefficients, without the work of their standard errors."""
        return pd.Series(self.options.own["beta"])

    @property
    def index_values(self) -> pd.Series:
        """x′β at each row of the sample."""
        return pd.Series(self.sample.x.rows[:, 0], self.dataset.index, name="index", copy=True)

    @cached_property
    def smoother(self) -> SingleIndex:
        fit = self.beta.to_numpy(), float(self.choice.values[0]), self.method
        return SingleIndex(self._joint_sample, self.layout, *fit, _dimension(self.options))

    @cached_property
    def corrected(self) -> SingleIndex:
        return replace(self.smoother, corrected=True)

    @property
    def _needs_overlap(self) -> bool:
        return bool(self.smoother.unidentified.any())

    @cached_property
    def _slope_kernels(self) -> dict[int, Axis]:
        return {}  # the kernel smooths the index, whatever values one column takes

    def _steps(self, rows: Floats, axis: int) -> Steps:
        """Where a column's next value moves the index out of the kernel's reach.

        Each value may then have a stretch of the link to itself, whose slope is another column's.
        """
        gaps = np.minimum(*gaps_beside(self.smoother.sample.x.distinct(axis)[0], rows[:, axis]))
        moves = gaps * np.abs(self.layout.slopes(rows, axis) @ self.smoother.beta)
        return Steps(moves > slope_reach(self.kernel[0], moves))

    def _smoothed(self, rows: Floats) -> Floats:
        return (self.layout.matrix(rows) @ self.smoother.beta)[:, None]

    def _extrapolated(self, rows: Floats) -> Bools:
        index, (low, high) = self._smoothed(rows)[:, 0], self.sample.x.limits[0]
        slack = 1e-9 * (high - low)
        return super()._extrapolated(rows) | (index < low - slack) | (index > high + slack)

    def _pointwise(self, rows: Floats) -> Pointwise:
        return self._bounded(super()._pointwise(rows))

    def _bounded(self, found: Pointwise) -> Pointwise:
        return replace(found, support=(0.0, 1.0)) if self._binary else found

    @cached_property
    @computes
    def estimates(self) -> Estimates:
        averages, cov, df = self._inference.of_averages(coefficient_averages)
        known = np.where(self._separated | self.smoother.unidentified, np.nan, 1.0)
        cov = cov * np.outer(known, known)
        estimates = _Normalised(list(self.beta.index), averages.values, cov, df)
        self._raise_doubts()
        for doubt in self._doubts_about(estimates):
            warn(doubt)
        return estimates

    def _weakly_scaled(self, estimates: Estimates) -> bool:
        """Whether the first column's part in the index has a squared t statistic under 10."""
        spreads = np.atleast_2d(np.cov(linear_part(self.dataset).values.T))
        pull = spreads @ self.smoother.beta
        pull /= pull @ self.smoother.beta  # the slope in β of the log of the index's sd
        return bool(pull @ np.nan_to_num(estimates.cov) @ pull > 0.1)

    @property
    def _separated(self) -> bool:
        """Whether a threshold on the index tells every 0 from every 1."""
        in_order = self.sample.y[np.argsort(self.sample.x.rows[:, 0]), 0]
        return self._binary and np.count_nonzero(np.diff(in_order)) == 1

    def get_margeff(self) -> Margins:
        """Population average marginal effects: slopes, and contrasts for factors."""
        return self._average_effects

    @property
    def _outputs(self) -> dict[str, int]:
        return {name: self.layout.axes + k for k, name in enumerate(self.options.own["beta"])}

    @property
    @computes
    def gradients(self) -> pd.DataFrame:
        """m̂′(x′β)·β at each row, for each column of the index, dummies included, as in np."""
        values = evaluate(self.smoother, self.block.values, list(self._outputs.values()))
        return pd.DataFrame(warn_if_undefined(values), self.dataset.index, list(self._outputs))

    @computes
    def get_gradients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """`gradients` at new rows with their intervals, by column: see `summary_frame`."""
        return self._by_output(self._outputs, terms, self._encode(new))

    @cached_property
    def _binary(self) -> bool:
        return bool(np.isin(self.sample.y, (0, 1)).all())

    def confusion_matrix(self, threshold: float = 0.5) -> pd.DataFrame:
        """Weighted counts of a binary outcome (rows) by whether its fit exceeds `threshold`."""
        check_fraction("threshold", threshold)
        if not self._binary:
            raise ValueError(f"Classification needs a 0/1 response, not {self.response_name!r}.")
        cells = 2 * self.sample.y[:, 0].astype(int) + (self._fitted > threshold)
        counts = np.bincount(cells, self.sample.weights if self.dataset.weighted else None, 4)
        labels = (pd.Index([0, 1], name=name) for name in ("actual", "predicted"))
        return pd.DataFrame(counts.reshape(2, 2), *labels)

    def classification(self, threshold: float = 0.5) -> pd.Series:
        """Shares classified correctly: of all rows, of 1s and of 0s; and np's McFadden measure."""
        shares = self.confusion_matrix(threshold).to_numpy() / self.nobs
        specificity, sensitivity = shares.diagonal() / np.maximum(shares.sum(axis=1), 1e-300)
        measures = {
            "accuracy": shares.trace(),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "mcfadden": shares.trace() - shares[0, 1] ** 2 - shares[1, 0] ** 2,
        }
        return pd.Series(measures)

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return super()._plot_kinds() | {"link": _link_panels}

    def _header(self) -> Header:
        header = super()._header()
        if self._binary:
            header.append(("Correctly Classified", self.classification()["accuracy"]))
        return header

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        coefficients, *others = super()._tables(alpha)
        effects = self.get_margeff().summary_frame(alpha).rename_axis("avg. effect")
        return [coefficients, effects, *others]

    def _notes(self) -> list[str]:
        fixed = f"The coefficient of {self.beta.index[0]} is fixed at 1."
        return [
            fixed,
            *self._doubts_about(self.estimates),
            *self.get_margeff().notes,
            *super()._notes(),
        ]

    def _doubts_about(self, estimates: Estimates) -> list[str]:
        doubts = []
        if self._separated:
            doubts.append("The index separates the outcomes perfectly, so beta has no errors.")
        elif names := ", ".join(self.beta.index[self.smoother.unidentified]):
            doubts.append(
                f"The index alone reveals {names}, so the size of these coefficients is not "
                "identified, and they have no standard errors."
            )
        if self._weakly_scaled(estimates):
            doubts.append(
                f"The effect of {self.beta.index[0]} is not clearly different from 0, and the "
                "other coefficients are ratios to it: put a stronger regressor first."
            )
        return doubts


def _link_panels(fit: SingleIndexResults, view: View) -> list[Panel]:
    """m against the index; β is taken as known."""
    if view.terms or view.at:
        raise ValueError("The link is a function of the index alone, so it takes no terms or at.")
    table = {"index": fit.index_values.to_numpy(), "y": fit._observed}
    sample, names = fit.choice.sample, ["ckertype", "ckerorder", "cov_type", "seed", "n_jobs"]
    if fit.options.cov_type == "bootstrap":
        names += ["bootstrap", "nboot", "block_length"]
    options = {name: getattr(fit.options, name) for name in names}
    if fit.options.cov_type != "asymptotic" and fit.options.bootstrap != "block":
        options["cluster"] = sample.clusters
    link = npreg("y ~ index", table, bws=fit.choice.values, weights=sample.weights, **options)

    def pointwise(rows: Floats) -> Pointwise:
        return fit._bounded(link._pointwise(rows))

    def curves(rows: Floats) -> dict[str, Prediction]:
        return {"": prediction_at(link, pointwise, rows)}

    return [slice_panel(replace(view, block=link.block), 0, curves, fit._quantity, fit._observed)]
