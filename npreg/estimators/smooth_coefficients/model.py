"""The smooth coefficient model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from npreg.common import Floats, Ints, check_choice, warn
from npreg.data import build_dataset
from npreg.engine.points import Points
from npreg.estimators.smooth_coefficients.smoother import (
    SmoothCoefficients,
    corrected_terms,
    varying_columns,
)
from npreg.fitting.bandwidths import choose
from npreg.fitting.identification import admitting_ignorance, check_not_collinear
from npreg.fitting.local import local_problem
from npreg.fitting.options import SharedOptions, read_options
from npreg.fitting.semiparametric import SemiparametricResults, check_identified, linear_part
from npreg.inference.averages import Averages, average
from npreg.inference.support import Support
from npreg.outputs.coefficients import Estimates
from npreg.outputs.prediction import Prediction, Predictions
from npreg.plots.drawing import MOST_PANELS, Panel
from npreg.plots.panels import prediction_at, slice_panel
from npreg.plots.view import PlotKind, View
from npreg.results.base import computes, warn_if_undefined
from npreg.smoothing.correction import corrected_kernel
from npreg.smoothing.local import Column
from npreg.smoothing.queries import evaluate, replaced
from npreg.smoothing.smoother import Smoother
from npreg.smoothing.standardise import standardise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_COEFFICIENTS = 30


def npscoef(formula: str, data: Any, **options: Unpack[SharedOptions]) -> SmoothCoefficientResults:
    """The smooth coefficient model, y = β₀(z) + x′β(z) + e (Li and Racine 2010).

    At each z the coefficients minimise Σ_j w_j · K(z, Z_j) · (Y_j − β₀ − X_j′β)².

    Parameters
    ----------
    formula
        ``"y ~ x1 + x2 | z1 + z2"``. Left of the ``|`` is an ordinary formula, with dummies and
        interactions.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    **options
        The shared options; `bws` holds the bandwidths of z.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, z = rng.normal(size=500), rng.uniform(size=500)
    >>> fit = npscoef("y ~ x | z", {"y": 4 * z * x + rng.normal(size=500) / 4, "x": x, "z": z})
    >>> fit.get_coefficients({"z": [0.25, 0.75]})["x"].predicted_mean.round().tolist()
    [1.0, 3.0]
    """
    checked, data_options = read_options("npscoef", options)
    dataset = build_dataset(formula, data, response="numeric", linear="first", **data_options)
    linear = linear_part(dataset)
    check_identified(dataset)
    check_not_collinear(dataset, checked)
    if not linear.intercept:
        raise ValueError(f"npscoef always has an intercept. Remove the - 1 or 0 from {formula!r}.")
    if len(linear.names) >= MOST_COEFFICIENTS:
        raise ValueError(
            f"{formula!r} has {len(linear.names) + 1:,} coefficients to smooth; the limit is "
            f"{MOST_COEFFICIENTS}. Use fewer terms, or npplreg."
        )
    y = np.column_stack([standardise(linear.values, dataset.weights)[0], dataset.response.values])
    columns = varying_columns([Column()], len(linear.names))
    problem = local_problem("npscoef", dataset, checked, y, columns)
    choice = choose(problem, checked, dataset.index)
    return SmoothCoefficientResults(dataset, checked, problem, choice)


class SmoothCoefficientResults(SemiparametricResults):
    """The results of `npscoef`; `params` are the population averages of the coefficients."""

    estimator, title = "npscoef", "Smooth Coefficient Regression Results"

    @cached_property
    def smoother(self) -> SmoothCoefficients:
        return SmoothCoefficients(self._joint_sample, self.layout, self.kernel, (Column(),))

    @cached_property
    def corrected(self) -> SmoothCoefficients:
        dimensions = self.problem.dimensions
        kernel = corrected_kernel(dimensions, self.choice.values)
        terms = corrected_terms(dimensions, len(self._outputs) - 1)
        return SmoothCoefficients(self._joint_sample, self.layout, kernel, terms)

    @cached_property
    def _outputs(self) -> dict[str, int]:
        names, first = linear_part(self.dataset).names, self.layout.axes
        return {"Intercept": first + len(names)} | {n: first + k for k, n in enumerate(names)}

    @property
    @computes
    def coefficients(self) -> pd.DataFrame:
        """β(z) at each row of the sample, the intercept first."""
        values = evaluate(self.smoother, self.block.values, list(self._outputs.values()))
        return pd.DataFrame(warn_if_undefined(values), self.dataset.index, list(self._outputs))

    @computes
    def get_coefficients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """β(z) with its intervals, by coefficient: see `summary_frame`. `new` needs only z."""
        smoothed = self.dataset.parts[0]
        z, index = (smoothed.values, self.dataset.index) if new is None else smoothed.encode(new)
        complete = ~np.isnan(z[:, 0])
        encoded = self._with_any_x(z[complete]), index, complete
        return self._by_output(self._outputs, terms, encoded)

    def _with_any_x(self, z: Floats) -> Floats:
        rows = np.tile(self.block.values.min(axis=0), (len(z), 1))
        rows[:, self.layout.smoothed] = z
        return rows

    @property
    def estimates(self) -> Estimates:
        return self._average_coefficients[0]

    @cached_property
    @computes
    def _average_coefficients(self) -> tuple[Estimates, list[str]]:
        """The estimates, and any reasons to doubt them."""
        compute = partial(_average_coefficients, list(self._outputs.values()))
        averages, cov, df = self._inference.of_averages(compute)
        names = list(self._outputs)
        # What a factor determines moves with the level, and so takes the intercept with it.
        absorbed = set(self._absorbed) & set(names)
        unknown = np.isin(names, [*absorbed, "Intercept"] if absorbed else [])
        found = Estimates(names, averages.values, cov, df)
        estimates, doubts = admitting_ignorance(found, self._overlap_bias(), unknown)
        self._raise_doubts()
        for doubt in doubts:
            warn(doubt)
        return estimates, doubts

    def _overlap_bias(self) -> Floats:
        """How far off each average coefficient may be, for the z at which a dummy is constant."""
        z, shares = self.sample.x, self.sample.weights / self.nobs
        bias = np.zeros(len(self._outputs))
        for k, column in enumerate(linear_part(self.dataset).values.T, start=1):
            if len(ends := np.unique(column)) == 2:
                rows = np.column_stack([column, z.rows])
                support = Support(Points(rows, (False, *z.continuous)))
                apart = [shares @ support.distance(replaced(rows, 0, end), 0) for end in ends]
                bias[k] = np.hypot(*apart) / np.ptp(ends)
        bias[0] = np.abs(linear_part(self.dataset).values.mean(axis=0)) @ bias[1:]
        return bias * np.nanstd(self._inference.sandwich.fitted)

    def _plot_kinds(self) -> dict[str, PlotKind]:
        return {"coefficients": _coefficient_panels} | super()._plot_kinds()

    def plot(self, kind: str = "coefficients", *arguments: Any, **options: Any) -> Figure:
        """Each coefficient against each z (`terms`), in its band; or any kind that `npreg` has."""
        return super().plot(kind, *arguments, **options)

    def plot_data(
        self, kind: str = "coefficients", *arguments: Any, **options: Any
    ) -> pd.DataFrame:
        """The numbers that `plot` draws, with the panel as the first level of the index."""
        return super().plot_data(kind, *arguments, **options)

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        averages, *others = super()._tables(alpha)
        return [averages.rename_axis("avg. coef."), *others]

    def _notes(self) -> list[str]:
        notes = [self._correction_note(), *self._average_coefficients[1], *super()._notes()]
        if count := self._plain.sandwich.stabilised:
            notes.append(
                f"At {count} rows x varied too little among the neighbours for every coefficient, "
                "and some moved toward 0."
            )
        return notes


def _coefficient_panels(fit: SmoothCoefficientResults, view: View) -> list[Panel]:
    """`terms` may name variables of z, coefficients, or both."""
    block, terms = fit.dataset.parts[0], view.terms or ()
    for term in terms:
        check_choice("terms", term, [*block.names, *fit._outputs])
    names = [term for term in terms if term in fit._outputs] or list(fit._outputs)
    view = replace(view, block=block, terms=[term for term in terms if term in block.names] or None)
    if len(names) * len(view.axes()) > MOST_PANELS:
        raise ValueError(f"A plot has at most {MOST_PANELS} panels. Choose with terms=.")

    def curves(name: str, z: Floats) -> dict[str, Prediction]:
        return {
            "": prediction_at(fit, partial(fit._output, fit._outputs[name]), fit._with_any_x(z))
        }

    panels = []
    for name, axis in product(names, view.axes()):
        label = name if name == "Intercept" else f"Coefficient of {name}"
        panel = slice_panel(view, axis, partial(curves, name), label, effect=name != "Intercept")
        panels.append(replace(panel, name=f"{name} | {panel.name}", share_y=False))
    return panels


def _average_coefficients(outputs: list[int], smoother: Smoother, rows: Ints | None) -> Averages:
    sample = smoother.sample
    return average(smoother, sample.x.rows, outputs, sample.weights[:, None])
