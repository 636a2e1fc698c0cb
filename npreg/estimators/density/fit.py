"""A fitted density, under a diagonal or a full bandwidth matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npreg.bandwidths.selection import Selection
from npreg.common import Floats
from npreg.estimators.density.whitening import Whitening
from npreg.fitting.kernel_means import KernelMeanFit
from npreg.fitting.model import Model
from npreg.outputs.prediction import Pointwise
from npreg.smoothing.kernel_means.mean import KernelMean
from npreg.smoothing.kernel_means.quantiles import quantiles
from npreg.smoothing.kernel_means.summaries import draw_outcomes, integrated_error


@dataclass(frozen=True)
class IntegratedError:
    """Estimates of ∫bias², of ∫variance, and of their sum."""

    squared_bias: float
    variance: float
    total: float


class DensityFit(KernelMeanFit):
    """A joint density."""

    quantity = "Density"

    def to_kernel(self, rows: Floats) -> Floats:
        """Rows in the coordinates of the product kernel."""
        return rows

    def from_kernel(self, rows: Floats) -> Floats:
        """The inverse of `to_kernel`."""
        return rows

    def estimate(self, rows: Floats) -> Floats:
        return super().estimate(self.to_kernel(rows))

    def pointwise(self, rows: Floats) -> Pointwise:
        return super().pointwise(self.to_kernel(rows))

    def bias(self, rows: Floats) -> Floats:
        """The estimate less its bias-corrected form."""
        return self.estimate(rows) - self.mean.bias_corrected().estimate(self.to_kernel(rows))

    def quantiles(self, probabilities: Floats) -> Floats:
        nothing_given = np.empty((len(probabilities), 0))
        return quantiles(self.invertible_distribution_function(), probabilities, nothing_given)

    def draw(self, size: int, rng: np.random.Generator) -> Floats:
        """Random coded rows."""
        nothing_given = np.empty((size, 0))
        return self.from_kernel(draw_outcomes(self.mean, nothing_given, rng))

    @cached_property
    def integrated_error(self) -> IntegratedError:
        if self.options.bwtype != "fixed":
            raise ValueError("imse needs bwtype='fixed'.")
        squared_bias, variance = integrated_error(self.mean)
        return IntegratedError(squared_bias, variance, squared_bias + variance)


class FullMatrixFit(DensityFit):
    """A density that is a product kernel in the whitened variables."""

    def __init__(self, model: Model, selection: Selection, whitening: Whitening) -> None:
        super().__init__(model, selection)
        self.whitening = whitening

    @cached_property
    def mean(self) -> KernelMean:
        bandwidths = self.whitening.expand(self.selection.values)
        return KernelMean(self.sample, self.whitening.dimensions, bandwidths)

    @property
    def bandwidth_matrix(self) -> Floats:
        """H, with H·Hᵀ = h²·S for the sample covariance S."""
        return self.selection.values[0] * self.whitening.size * self.whitening.root.T

    def to_kernel(self, rows: Floats) -> Floats:
        return self.whitening.forward(rows)

    def from_kernel(self, rows: Floats) -> Floats:
        return self.whitening.back(rows)

    def distribution_function(self) -> KernelMean:
        raise ValueError("A distribution function needs bwmatrix='diagonal'.")
