"""What the results of every kernel estimator share. They hold a fit, and label what it gives."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from os import PathLike
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
)

import pandas as pd

from npreg.common import Floats, check_choice, check_fraction, checks_option_names
from npreg.data import Block, NewRows
from npreg.fitting.fit import Fit, Target, warn_if_undefined
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.prediction import Prediction, Predictions
from npreg.outputs.tables import Header, build_summary
from npreg.plots.drawing import Panel, draw_panels
from npreg.plots.panels import contour_panels, criterion_panels, fit_panels
from npreg.plots.view import DataMarks, View, make_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

FitType = TypeVar("FitType", bound=Fit, covariant=True)
AnyResults = TypeVar("AnyResults", bound="Results[Fit]")
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

PlotKinds = dict[str, Callable[[FitType, View], list[Panel]]]
PlotKind = Literal[
    "fit", "contour", "criterion", "gradient", "residuals", "coefficients", "link", "heatmap", "fan"
]


def computes(
    method: Callable[Concatenate[AnyResults, Arguments], Returned],
) -> Callable[Concatenate[AnyResults, Arguments], Returned]:
    """Run a method of results under the `n_jobs` and `progress` of the call that made them."""

    @wraps(method)
    def wrapper(
        self: AnyResults, /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Returned:
        with self._fit.options.working():
            return method(self, *arguments, **keywords)

    return wrapper


def fit_of(results: "Results[FitType]") -> FitType:
    """The fit behind some results, for the hypothesis tests and the bridge to R."""
    return results._fit


class Results(Generic[FitType]):
    """A fitted model, with its predictions, summary and plots.

    A subclass sets `_title`, and may extend `_header`, `_tables`, `_notes` and `_plot_kinds`.
    """

    _title: ClassVar[str] = "Results"

    def __init__(self, fit: FitType) -> None:
        self._fit = fit

    def __repr__(self) -> str:
        fit = self._fit
        return f"<{fit.model.estimator} results: {fit.dataset.formula}, {self.nobs:,} rows>"

    def fit(self) -> Self:
        """These same results, for the statsmodels habit of calling `fit`."""
        return self

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self._fit.dataset.nobs

    @property
    def response_name(self) -> str:
        """The left side of the formula."""
        return self._fit.response_name

    @property
    def bandwidth(self) -> Bandwidth:
        """The bandwidths, which can be stored and passed back as `bws`."""
        return self._fit.bandwidth

    @computes
    def criterion(self, method: str | None = None) -> float:
        """A selection criterion at these bandwidths, in the sign and scale of np's `fval`."""
        return self._fit.criterion(method)

    def to_r_script(self, data_path: str | PathLike[str] | None = None) -> str:
        """R source that makes the same estimate with np. Writing it needs no R.

        The script holds the data, unless `data_path` names a CSV file of your table to read.
        """
        from npreg.rbridge.script import r_script  # which knows the estimators, and so comes later

        return r_script(self, data_path)

    # Estimates at rows.

    @property
    def fittedvalues(self) -> pd.Series:
        """The estimate at the sample's rows."""
        return self.predict()

    @computes
    def predict(self, new: Any = None) -> pd.Series:
        """The estimate at each row of `new`, matched by name; NaN where an input is missing."""
        if new is None:
            return self._series(lambda rows: self._fit.fitted, None)
        return self._series(self._fit.estimate, new)

    @computes
    def get_prediction(self, new: Any = None) -> Prediction:
        """Estimates with standard errors and bias-corrected intervals: see `summary_frame`."""
        return self._fit.prediction(self._fit.pointwise, self._rows(new))

    def _rows(self, new: Any, block: Block | None = None) -> NewRows:
        """The rows of `new`, or of the sample, in a block's variables: by default the fit's."""
        return NewRows.read(block or self._fit.block, new, self._fit.dataset.index)

    def _series(self, compute: Callable[[Floats], Floats], new: Any) -> pd.Series:
        """One number for each row of `new`."""
        rows = self._rows(new)
        if len(rows.values):
            self._fit.warn_of_doubts()
        return rows.series(lambda values: warn_if_undefined(compute(values)))

    def _frame(
        self,
        compute: Callable[[Floats], Floats],
        new: Any,
        columns: Sequence[object],
        block: Block | None = None,
    ) -> pd.DataFrame:
        """Several numbers for each row of `new`."""
        rows = self._rows(new, block)
        return rows.frame(lambda values: warn_if_undefined(compute(values)), pd.Index(columns))

    def _predictions(
        self, label: str | tuple[str, ...], targets: Mapping[Any, Target], rows: NewRows
    ) -> Predictions:
        """Several targets at the same rows, under a `label` that says what their keys are."""
        parts = {key: self._fit.prediction(target, rows) for key, target in targets.items()}
        return Predictions(label, parts)

    # The summary.

    @computes
    def summary(self, alpha: float = 0.05) -> "Summary":
        """The results as tables, with `as_text`, `as_html`, `as_latex` and `as_csv`."""
        check_fraction("alpha", alpha)
        notes = list(dict.fromkeys([*self._notes(), *self._fit.warn_of_doubts()]))
        return build_summary(self._title, self._header(), self._tables(alpha), notes)

    def _header(self) -> Header:
        fit = self._fit
        dataset, design = fit.dataset, fit.sample.design
        header: Header = [("Dep. Variable", self.response_name)] if self.response_name else []
        header.append(("No. Observations", self.nobs))
        if dataset.n_missing:
            header.append(("Dropped (missing)", dataset.n_missing))
        if dataset.n_zero_weight:
            header.append(("Dropped (zero weight)", dataset.n_zero_weight))
        if dataset.weighted:
            header.append(("Weights", "sampling"))
        if design.clustered:
            header.append(("No. Clusters", design.units))
        header.append(("Covariance Type", self._covariance_name()))
        header.append(("Bandwidth Method", fit.selection.method))
        if fit.options.bwtype != "fixed":
            header.append(("Bandwidth Type", fit.options.bwtype))
        header.append((f"Criterion ({fit.criterion_name})", f"{fit.criterion():.6g}"))
        return header

    def _covariance_name(self) -> str:
        options = self._fit.options
        if options.cov_type == "bootstrap":
            return f"{options.bootstrap} bootstrap"
        if options.cov_type == "robust" and self._fit.sample.design.clustered:
            return "cluster"
        return options.cov_type

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.bandwidth.table()]

    def _notes(self) -> list[str]:
        codings = [
            f"{variable.name} is coded 1 where it is {variable.event}, and 0 otherwise."
            for variable in self._fit.dataset.response.variables
            if variable.event is not None
        ]
        return [*codings, *self.bandwidth.notes, *self._fit.search_doubts]

    # Plots.

    def _plot_kinds(self) -> PlotKinds[FitType]:
        """The kinds of plot, by name. The first is the default."""
        return {"fit": fit_panels, "contour": contour_panels, "criterion": criterion_panels}

    @checks_option_names
    @computes
    def plot(
        self,
        kind: PlotKind | None = None,
        terms: str | Sequence[str] | None = None,
        *,
        ax: Any = None,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
        uniform: bool = False,
        points: int | None = None,
        trim: float | None = None,
        data: DataMarks = "auto",
    ) -> "Figure":
        """Draw the results, with a panel for each term, and return the figure.

        Parameters
        ----------
        kind
            ``"fit"``, ``"contour"`` or ``"criterion"``; for a regression also ``"gradient"``
            and ``"residuals"``. Some models have more. The default is ``"fit"``, or
            ``"coefficients"`` where those are curves.
        terms
            The terms to vary; by default all, or for a contour the first two continuous ones.
        ax
            Axes to draw on, one for each panel.
        at
            Where to hold other terms or their columns: ``{"educ": 12}``. By default, at
            medians and modes.
        alpha, uniform
            The band's level is 1 − alpha, at each point or (if `uniform`) over a whole panel.
        points, trim
            The size of the grid, and the share of rows that it leaves out at each end: by
            default 0.01 for a regression, whose ends are noisy, and otherwise 0.
        data
            ``"scatter"``, ``"rug"`` or ``"none"``. By default, a scatter if there is one term.
        """
        view = make_view(self._fit, terms, at, alpha, uniform, points, trim, data)
        return draw_panels(self._panels(kind, view), ax)

    @checks_option_names
    @computes
    def plot_data(
        self,
        kind: PlotKind | None = None,
        terms: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
        uniform: bool = False,
        points: int | None = None,
        trim: float | None = None,
        data: DataMarks = "auto",
    ) -> pd.DataFrame:
        """The numbers that `plot` draws, with the panel as the first level of the index."""
        view = make_view(self._fit, terms, at, alpha, uniform, points, trim, data)
        frames = {panel.name: panel.frame for panel in self._panels(kind, view)}
        return pd.concat(frames, names=["panel"])

    def _panels(self, kind: str | None, view: View) -> list[Panel]:
        kinds = self._plot_kinds()
        if kind is None:
            kind = next(iter(kinds))
        check_choice("kind", kind, kinds)
        return kinds[kind](self._fit, view)
