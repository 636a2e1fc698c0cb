"""What the results of every estimator share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, wraps
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import product_kernel
from npreg.common import Bools, Floats, Ints, check_choice, check_fraction, warn
from npreg.data import Block, Dataset
from npreg.engine import parallel
from npreg.engine.axes import Axis, peak
from npreg.engine.sums import Sums
from npreg.fitting.bandwidths import Choice, Problem, describe
from npreg.fitting.options import Options
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.prediction import Pointwise, Prediction
from npreg.outputs.tables import build_summary
from npreg.plots.plotting import Plots
from npreg.smoothing.smoother import weights_cancel

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary

Method = TypeVar("Method", bound=Callable[..., Any])
Header = list[tuple[str, object]]


def computes(method: Method) -> Method:
    """Run a method of results under their `n_jobs` and `progress`."""

    @wraps(method)
    def wrapper(self: Results, *arguments: Any, **keywords: Any) -> Any:
        with parallel.working(n_jobs=self.options.n_jobs, progress=self.options.progress):
            return method(self, *arguments, **keywords)

    return cast(Method, wrapper)


class Results(Plots, ABC):
    """A fitted model. Everything past the search is computed when first asked for.

    A subclass gives its estimate and intervals at complete, coded rows of `block`.
    """

    estimator: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, dataset: Dataset, options: Options) -> None:
        self.dataset, self.options = dataset, options

    @property
    def block(self) -> Block:
        """The variables that `predict` needs."""
        return self.dataset.parts[0]

    @abstractmethod
    def _estimate(self, rows: Floats) -> Floats: ...

    @abstractmethod
    def _pointwise(self, rows: Floats) -> Pointwise: ...

    def _defined(self, rows: Floats, values: Floats) -> Floats:
        """The values, with NaN at rows where the smoother cannot be trusted."""
        return values

    def fit(self) -> Self:
        """These same results, for the statsmodels habit of calling `fit`."""
        return self

    @property
    def nobs(self) -> int:
        return self.dataset.nobs

    @property
    def response_name(self) -> str:
        return " + ".join(self.dataset.response.names)

    @property
    def _clusters(self) -> Ints | None:
        """The clusters of the errors: the caller's, or those that a guard found."""
        return self.dataset.clusters

    def _doubts(self) -> list[str]:
        """Reasons to distrust the estimates, beyond those that the search found."""
        return []

    @cached_property
    @computes
    def _warnings(self) -> list[str]:
        doubts = self._doubts()
        for doubt in doubts:
            warn(doubt)
        return doubts

    def _raise_doubts(self) -> list[str]:
        """Warn of `_doubts` when an estimate is first asked for, and return them."""
        return self._warnings

    @cached_property
    @computes
    def _fitted(self) -> Floats:
        return self._estimate(self.block.values)

    @property
    def fittedvalues(self) -> pd.Series:
        """The estimate at the sample's rows."""
        return self.predict()

    def _encode(self, new: Any, block: Block | None = None) -> tuple[Floats, pd.Index, Bools]:
        """The complete rows of `new` (the sample if None), its index, and which rows those are."""
        block = block or self.block
        if new is None:
            return block.values, self.dataset.index, np.ones(self.nobs, dtype=bool)
        rows, index = block.encode(new)
        complete = ~np.isnan(rows[:, 0])
        return rows[complete], index, complete

    def _series(self, new: Any, compute: Callable[[Floats], Floats]) -> pd.Series:
        """`compute` at the rows of `new`, with NaN for incomplete ones."""
        rows, index, complete = self._encode(new)
        values = np.full(len(index), np.nan)
        if len(rows):
            self._raise_doubts()
            values[complete] = warn_if_undefined(compute(rows))
        return pd.Series(values, index)

    @computes
    def predict(self, new: Any = None) -> pd.Series:
        """The estimate at each row of `new`, matched by name; NaN where an input is missing."""
        return self._series(new, (lambda rows: self._fitted) if new is None else self._estimate)

    @computes
    def get_prediction(self, new: Any = None) -> Prediction:
        """Estimates with standard errors and bias-corrected intervals: see `summary_frame`."""
        return self._prediction(self._pointwise, *self._encode(new))

    def _prediction(
        self,
        pointwise: Callable[[Floats], Pointwise],
        rows: Floats,
        index: pd.Index,
        complete: Bools,
    ) -> Prediction:
        if not len(rows):
            none = np.empty(0)
            empty = Pointwise(none, none, none, none, np.inf, np.empty((0, 0)).copy)
            return Prediction(empty, index, complete, complete[:0])
        self._raise_doubts()
        estimates = pointwise(rows)
        warn_if_undefined(estimates.mean)
        return Prediction(estimates, index, complete, self._extrapolated(rows))

    def _extrapolated(self, rows: Floats) -> Bools:
        return self._out_of_range(rows)

    def _out_of_range(self, rows: Floats) -> Bools:
        sample = self.block.values
        return ((rows < sample.min(axis=0)) | (rows > sample.max(axis=0))).any(axis=1)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The results as tables, with `as_text`, `as_html`, `as_latex` and `as_csv`."""
        check_fraction("alpha", alpha)
        with parallel.working(n_jobs=self.options.n_jobs, progress=self.options.progress):
            notes = list(dict.fromkeys([*self._notes(), *self._raise_doubts()]))
            return build_summary(self.title, self._header(), self._tables(alpha), notes)

    def to_r_script(self, data_path: str | PathLike[str] | None = None) -> str:
        """R source that makes the same estimate with np. Writing it needs no R.

        The script holds the data, unless `data_path` names a CSV file of your table to read.
        """
        from npreg.rbridge.script import r_script

        return r_script(self, data_path)

    def _header(self) -> Header:
        dataset = self.dataset
        header: Header = [("Dep. Variable", self.response_name)] if self.response_name else []
        header.append(("No. Observations", self.nobs))
        if dataset.n_missing:
            header.append(("Dropped (missing)", dataset.n_missing))
        if dataset.n_zero_weight:
            header.append(("Dropped (zero weight)", dataset.n_zero_weight))
        if dataset.weighted:
            header.append(("Weights", "sampling"))
        if self._clusters is not None:
            header.append(("No. Clusters", int(self._clusters.max()) + 1))
        kind = self.options.cov_type
        if kind == "bootstrap":
            kind = f"{self.options.bootstrap} bootstrap"
        clustered = kind == "robust" and self._clusters is not None
        return [*header, ("Covariance Type", "cluster" if clustered else kind)]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        return []

    def _notes(self) -> list[str]:
        events = (v for v in self.dataset.response.variables if v.event is not None)
        return [f"{v.name} is coded 1 where it is {v.event}, and 0 otherwise." for v in events]

    def __repr__(self) -> str:
        return f"<{self.estimator} results: {self.dataset.formula}, {self.nobs:,} rows>"


class KernelResults(Results):
    """Results that rest on one set of bandwidths."""

    def __init__(
        self, dataset: Dataset, options: Options, problem: Problem, choice: Choice
    ) -> None:
        super().__init__(dataset, options)
        self.problem, self.choice = problem, choice
        for doubt in choice.doubts:
            warn(doubt)

    @property
    def _clusters(self) -> Ints | None:
        return self.choice.sample.clusters

    @cached_property
    def bandwidth(self) -> Bandwidth:
        return describe(self.problem, self.choice, self.options)

    @cached_property
    def kernel(self) -> list[Axis]:
        return product_kernel(self.problem.dimensions, self.choice.values)

    def _criterion_name(self) -> str:
        asked = None if self.options.bws is None else self.options.bwmethod  # a guard may overrule
        named = (asked, self.choice.method, *self.problem.criteria)
        return next(name for name in named if name and name in self.problem.criteria)

    @computes
    def criterion(self, method: str | None = None) -> float:
        """A selection criterion at these bandwidths, in the sign and scale of np's `fval`."""
        method = method or self._criterion_name()
        check_choice("method", method, self.problem.criteria)
        return self.problem.factory(method)(self.choice.searched)(self.choice.values)[0]

    def _extrapolated(self, rows: Floats) -> Bools:
        """Outside the sample's range, or in a gap that holds under 1/1000 of one row's weight."""
        if rows is self.block.values:
            return np.zeros(len(rows), dtype=bool)
        pairs = self.choice.sample.at(self._smoothed(rows))
        mass = Sums(pairs, self.kernel, self.choice.sample.weights[:, None]).absolute
        return super()._extrapolated(rows) | (np.abs(mass[:, 0]) < 1e-3 * peak(self.kernel))

    def _defined(self, rows: Floats, values: Floats) -> Floats:
        if self.options.ckerorder == 2:
            return values
        z = self._smoothed(rows)
        cancel = [weights_cancel(self.choice.sample, kernel, z) for kernel in self._kernels]
        return np.where(np.any(cancel, axis=0), np.nan, values)

    @property
    def _kernels(self) -> list[list[Axis]]:
        """Every kernel that enters the estimate."""
        return [self.kernel]

    def _smoothed(self, rows: Floats) -> Floats:
        """What the kernel sees of these rows."""
        return rows

    def _header(self) -> Header:
        header = [*super()._header(), ("Bandwidth Method", self.choice.method)]
        if self.options.bwtype != "fixed":
            header.append(("Bandwidth Type", self.options.bwtype))
        return [*header, (f"Criterion ({self._criterion_name()})", f"{self.criterion():.6g}")]

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.bandwidth.table()]

    def _notes(self) -> list[str]:
        return [*super()._notes(), *self.choice.notes, *self.choice.doubts]


def warn_if_undefined(values: Floats) -> Floats:
    if count := int(np.isnan(values).reshape(len(values), -1).any(axis=1).sum()):
        warn(
            f"The estimate is NaN at {count} of {len(values)} rows: no data lie within the "
            "kernel's reach there, or its positive and negative weights cancel. Widen the "
            "bandwidths, or use the default kernel."
        )
    return values
