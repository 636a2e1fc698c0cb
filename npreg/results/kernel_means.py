"""What the results of densities, distributions and quantiles share."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from npreg.common import Floats, chosen_names
from npreg.fitting.conditional import ConditionalFit
from npreg.fitting.kernel_means import KernelMeanFit
from npreg.outputs.prediction import Predictions
from npreg.outputs.tables import Header
from npreg.plots.conditional import gradient_panels
from npreg.results.base import PlotKinds, Results, computes
from npreg.smoothing.kernel_means.mean import KernelMean
from npreg.smoothing.kernel_means.quantiles import KernelQuantile

FitType = TypeVar("FitType", bound=ConditionalFit, covariant=True)


class ConditionalResults(Results[FitType]):
    """An estimate given other variables, which has gradients in those."""

    @property
    @computes
    def gradients(self) -> pd.DataFrame:
        """At each row: slopes, a level less the first, or an ordered level less the one below."""
        gradients = self._gradients(None)

        def compute(rows: Floats) -> Floats:
            return np.column_stack([each.estimate(rows, axis) for each, axis in gradients.values()])

        return self._frame(compute, None, list(gradients))

    @computes
    def get_gradients(
        self, new: Any = None, terms: str | Sequence[str] | None = None
    ) -> Predictions:
        """`gradients` at new rows with their intervals, by term: see `summary_frame`."""
        targets = {
            key: partial(self._fit.pointwise_of, estimand, axis=axis)
            for key, (estimand, axis) in self._gradients(terms).items()
        }
        label = "term" if None in self._fit.by_tau else ("tau", "term")
        return self._predictions(label, targets, self._rows(new))

    def _gradients(
        self, terms: str | Sequence[str] | None
    ) -> dict[object, tuple[KernelMean | KernelQuantile, int]]:
        """What to differentiate and along which axis: by term, or by τ and term."""
        axes = self._fit.given_axes
        return {
            name if tau is None else (tau, name): (estimand, axes[name])
            for tau, estimand in self._fit.by_tau.items()
            for name in chosen_names("terms", terms, list(axes))
        }

    def _plot_kinds(self) -> PlotKinds[FitType]:
        return super()._plot_kinds() | {"gradient": gradient_panels}


def density_header(fit: KernelMeanFit) -> Header:
    """A density's entries in the summary's header: its likelihood and any bounds."""
    header: Header = [("Log-Likelihood", fit.log_likelihood)]
    for name, (low, high) in (fit.model.settings["bounds"] or {}).items():
        ends = "-inf" if low is None else f"{low:g}", "inf" if high is None else f"{high:g}"
        header.append((f"Bounds of {name}", " to ".join(ends)))
    return header
