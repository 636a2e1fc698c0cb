"""Fitted conditional quantiles."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from npreg.bandwidths.selection import Selection
from npreg.common import Floats
from npreg.data import Block
from npreg.fitting.conditional import ConditionalFit
from npreg.fitting.fit import Target
from npreg.fitting.model import Model
from npreg.inference.kernel_means import KernelEstimate
from npreg.outputs.prediction import Pointwise
from npreg.smoothing.kernel_means.quantiles import KernelQuantile


class QuantileFit(ConditionalFit):
    """The quantiles at `taus`. If `several` were asked for, even one is labelled by its τ."""

    operator = "integral"

    def __init__(
        self, model: Model, selection: Selection, taus: list[float], several: bool
    ) -> None:
        super().__init__(model, selection)
        self.taus = taus
        self.several = several

    @property
    def block(self) -> Block:
        return self.given

    @property
    def observed(self) -> Floats:
        return self.dataset.response.values[:, 0]

    @property
    def by_tau(self) -> dict[float | None, KernelEstimate]:
        return {tau if self.several else None: KernelQuantile(self.mean, tau) for tau in self.taus}

    def quantiles(self, rows: Floats) -> Floats:
        """As [row, τ]. They are sorted, since under a higher-order kernel F̂ can fall."""
        roots = np.column_stack([quantile.estimate(rows) for quantile in self.by_tau.values()])
        ranks = np.argsort(np.argsort(self.taus))
        return np.sort(roots, axis=1)[:, ranks]

    @cached_property
    def fitted_quantiles(self) -> Floats:
        """`quantiles` at the sample's rows."""
        return self.quantiles(self.block.values)

    @property
    def _central(self) -> int:
        """The place of the τ nearest the median. A contour plot draws that quantile alone."""
        return int(np.abs(np.array(self.taus) - 0.5).argmin())

    def estimate(self, rows: Floats) -> Floats:
        return self.quantiles(rows)[:, self._central]

    def pointwise(self, rows: Floats) -> Pointwise:
        return self.pointwise_quantile(self.taus[self._central], rows)

    def pointwise_quantile(self, tau: float, rows: Floats) -> Pointwise:
        """One quantile at each row, with what its interval needs."""
        estimates = self.pointwise_of(KernelQuantile(self.mean, tau), rows)
        if self.options.ckerorder == 2:
            return estimates
        return replace(estimates, mean=self.quantiles(rows)[:, self.taus.index(tau)])

    def curves(self) -> Mapping[str, Target]:
        if len(self.taus) == 1:
            return super().curves()
        return {f"τ = {tau:g}": partial(self.pointwise_quantile, tau) for tau in self.taus}

    def calibration(self) -> tuple[Floats, Floats]:
        """For each τ, the share of the sample below its quantile, and the mean check loss."""
        errors = self.observed[:, None] - self.fitted_quantiles
        shares, below = self.dataset.weights / self.dataset.nobs, errors < 0
        return shares @ below, shares @ (errors * (np.array(self.taus) - below))
