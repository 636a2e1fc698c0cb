"""A full bandwidth matrix H = h·S^(1/2), as a product kernel on uncorrelated variables."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Continuous, Dimension, is_continuous
from npreg.common import Floats
from npreg.engine.points import Points
from npreg.sampling.sample import Sample


class Whitening:
    """A map of the continuous variables that keeps volumes, and so densities, unchanged.

    The root of S is taken through the correlations, so units and formula order change nothing.

    Attributes
    ----------
    size, root
        S^(1/2) is `size` times `root`, whose determinant is 1. So every mapped variable has
        standard deviation `size`.
    sample, dimensions
        Those of the mapped variables.
    parameters
        What the search chooses: h, and then each factor's λ.
    parameter_of_axis
        Each variable's place among the `parameters`.
    """

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        self.continuous = is_continuous(dimensions)
        columns = sample.x.rows[:, self.continuous]
        self.centre = np.average(columns, axis=0, weights=sample.weights)
        self.covariance = np.atleast_2d(np.cov(columns.T, aweights=sample.weights))
        sds = np.sqrt(np.diag(self.covariance))
        eigenvalues, axes = np.linalg.eigh(self.covariance / np.outer(sds, sds))
        correlation_root = (axes * np.sqrt(eigenvalues)) @ axes.T
        self.size = float(np.exp(np.log(sds * np.sqrt(eigenvalues)).mean()))
        self.root = correlation_root * sds / self.size

        mapped = self.forward(sample.x.rows)
        self.sample = replace(sample, x=Points(mapped, sample.x.continuous))
        self.dimensions = list(dimensions)
        for axis, (old, column) in enumerate(zip(dimensions, mapped.T, strict=True)):
            if isinstance(old, Continuous):
                self.dimensions[axis] = Continuous(column, old.weights, old.family, old.order, True)

        factors = [d for d in dimensions if not isinstance(d, Continuous)]
        self.parameters: list[Dimension] = [self._pooled_dimension(), *factors]
        self.parameter_of_axis = np.where(self.continuous, 0, np.cumsum(~self.continuous))

    def _pooled_dimension(self) -> Continuous:
        """All the mapped variables as one of variance 1, which gives h its scale and limits."""
        count = int(self.continuous.sum())
        first = next(d for d in self.dimensions if isinstance(d, Continuous))
        values = self.sample.x.rows[:, self.continuous].ravel() / self.size
        weights = None if first.weights is None else np.repeat(first.weights, count)
        pooled = Continuous(values, weights, first.family, first.order, True)
        pooled.axes = count
        return pooled

    def forward(self, rows: Floats) -> Floats:
        """The rows with their continuous variables centred and made uncorrelated."""
        mapped = rows.copy()
        centred = rows[:, self.continuous] - self.centre
        mapped[:, self.continuous] = centred @ np.linalg.inv(self.root)
        return mapped

    def back(self, mapped: Floats) -> Floats:
        """The inverse of `forward`."""
        rows = mapped.copy()
        rows[:, self.continuous] = mapped[:, self.continuous] @ self.root + self.centre
        return rows

    def expand(self, values: Floats) -> Floats:
        """The bandwidth of each mapped variable, from the values of the `parameters`."""
        return values[self.parameter_of_axis] * np.where(self.continuous, self.size, 1.0)

    def rule(self, rule: Callable[..., Floats], sample: Sample, _: Sequence[Dimension]) -> Floats:
        """The `parameters` by a rule of thumb; h is from the geometric mean of its bandwidths."""
        values = rule(sample, self.dimensions)
        shared = np.exp(np.log(values[self.continuous]).mean()) / self.size
        return np.append(shared, values[~self.continuous])


class SharedBandwidth(Criterion):
    """A density's criterion as a function of the one h, and of the factors' λ."""

    maximise = True

    def __init__(
        self,
        inner: Callable[..., Criterion],
        whitening: Whitening,
        sample: Sample,
        dimensions: Sequence[Dimension],
    ) -> None:
        super().__init__(sample, dimensions)
        self.inner = inner(sample, whitening.dimensions)
        self.whitening = whitening

    def __call__(self, values: Floats) -> Evaluation:
        value, gradient_by_axis = self.inner(self.whitening.expand(values))

        def gradient() -> Floats:
            """The derivative in log h is the sum of those in each variable's log bandwidth."""
            return np.bincount(self.whitening.parameter_of_axis, gradient_by_axis()).astype(float)

        return value, gradient

    def unit(self, value: float) -> float:
        return self.inner.unit(value)

    def seconds(self, values: Floats) -> float:
        return self.inner.seconds(self.whitening.expand(values))

    def row_losses(self, values: Floats) -> Floats | None:
        return self.inner.row_losses(self.whitening.expand(values))
