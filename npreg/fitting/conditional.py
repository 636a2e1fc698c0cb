"""The fit of a kernel-weighted mean given other variables."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from npreg.common import Bools, Floats
from npreg.data import Block
from npreg.engine.axes import Smooth, peak
from npreg.fitting.fit import GAP_WEIGHT
from npreg.fitting.kernel_means import KernelMeanFit
from npreg.inference.kernel_means import KernelEstimate
from npreg.inference.support import Support

# Where higher-order weights keep less of the plain kernel's total, their ratio is mostly noise.
_LEAST_WEIGHT_SHARE = 0.3
_MOST_LOG_RATIO = 50  # keeps the ratio of two sums finite


class ConditionalFit(KernelMeanFit):
    """Its rows end with the conditioning variables, and by default start with the outcomes."""

    @cached_property
    def block(self) -> Block:
        return self.outcomes.joined(self.given)

    @property
    def given(self) -> Block:
        """The conditioning variables."""
        return self.dataset.parts[0]

    @property
    def given_axes(self) -> dict[str, int]:
        """Their places in `block`, by name."""
        first = len(self.block.names) - len(self.given.names)
        return {name: first + k for k, name in enumerate(self.given.names)}

    @property
    def by_tau(self) -> dict[float | None, KernelEstimate]:
        """What is estimated. Several quantiles go by their τ, and anything else by None."""
        return {None: self.mean}

    def _given_values(self, rows: Floats) -> Floats:
        return rows[:, -len(self.given.names) :]

    def correctable(self, rows: Floats) -> Bools:
        """Where the higher-order weights do not nearly cancel, as they do just off the data."""
        mean, given = self.mean, self._given_values(rows)
        corrected_kernel = mean.bias_corrected().kernel
        positive_kernel = [
            plain if isinstance(plain, Smooth) else corrected
            for plain, corrected in zip(mean.kernel, corrected_kernel, strict=True)
        ]
        signed = mean.denominator_at(given, corrected_kernel)
        positive = mean.denominator_at(given, positive_kernel)
        scale = np.exp(np.minimum(signed.log_scale - positive.log_scale, _MOST_LOG_RATIO))
        return signed.values * scale > _LEAST_WEIGHT_SHARE * np.abs(positive.values)

    def extrapolated(self, rows: Floats) -> Bools:
        """Outside the sample's range, or given values that the data lack."""
        if rows is self.block.values:
            return np.zeros(len(rows), dtype=bool)
        mean, given = self.mean, self._given_values(rows)
        weight = np.abs(mean.denominator_at(given, mean.kernel).absolute)
        in_a_gap = weight < GAP_WEIGHT * peak(mean.kernel[mean.outcomes :])
        return self.out_of_range(rows) | in_a_gap | self._given_support.outside(given)

    @cached_property
    def _given_support(self) -> Support:
        return Support(self.mean.given.x)
