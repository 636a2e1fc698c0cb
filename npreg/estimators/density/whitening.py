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
    `parameters` are h and then the factors; `dimensions` are those of the mapped variables.
    """

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        self.measured = is_continuous(dimensions)
        columns, count = sample.x.rows[:, self.measured], int(self.measured.sum())
        self.centre = np.average(columns, axis=0, weights=sample.weights)
        self.covariance = np.atleast_2d(np.cov(columns.T, aweights=sample.weights))
        sds = np.sqrt(np.diag(self.covariance))
        variances, axes = np.linalg.eigh(self.covariance / np.outer(sds, sds))
        self.size = float(np.exp(np.log(sds * np.sqrt(variances)).mean()))
        self.root = (axes * np.sqrt(variances)) @ axes.T * sds / self.size
        rows = self.forward(sample.x.rows)
        self.sample = replace(sample, x=Points(rows, sample.x.continuous))

        self.dimensions = [
            Continuous(column, d.weights, d.family, d.order, True)
            if isinstance(d, Continuous)
            else d
            for d, column in zip(dimensions, rows.T, strict=True)
        ]
        first = next(d for d in dimensions if isinstance(d, Continuous))
        pooled = rows[:, self.measured].ravel() / self.size
        weights = None if first.weights is None else np.repeat(first.weights, count)
        shared = Continuous(pooled, weights, first.family, first.order, True)
        shared.axes = count
        self.parameters: list[Dimension] = [shared]
        self.parameters += [d for d in dimensions if not isinstance(d, Continuous)]
        self.owners = np.where(self.measured, 0, np.cumsum(~self.measured))

    def forward(self, rows: Floats) -> Floats:
        mapped = rows.copy()
        mapped[:, self.measured] = (rows[:, self.measured] - self.centre) @ np.linalg.inv(self.root)
        return mapped

    def back(self, mapped: Floats) -> Floats:
        rows = mapped.copy()
        rows[:, self.measured] = mapped[:, self.measured] @ self.root + self.centre
        return rows

    def expand(self, values: Floats) -> Floats:
        """The bandwidth of each mapped variable."""
        return values[self.owners] * np.where(self.measured, self.size, 1.0)

    def rule(self, rule: Callable[..., Floats], sample: Sample, _: Sequence[Dimension]) -> Floats:
        """The geometric mean of a rule's bandwidths for the mapped variables."""
        values = rule(sample, self.dimensions)
        shared = np.exp(np.log(values[self.measured]).mean()) / self.size
        return np.append(shared, values[~self.measured])


class SharedBandwidth(Criterion):
    """A density's criterion as a function of the one h."""

    maximise = True

    def __init__(
        self,
        inner: Callable[..., Criterion],
        whitening: Whitening,
        sample: Sample,
        dimensions: Sequence[Dimension],
    ) -> None:
        super().__init__(sample, dimensions)
        self.inner, self.whitening = inner(sample, whitening.dimensions), whitening

    def __call__(self, values: Floats) -> Evaluation:
        value, gradient = self.inner(self.whitening.expand(values))
        return value, lambda: np.bincount(self.whitening.owners, gradient()).astype(float)

    def unit(self, value: float) -> float:
        return self.inner.unit(value)

    def seconds(self, values: Floats) -> float:
        return self.inner.seconds(self.whitening.expand(values))

    def row_losses(self, values: Floats) -> Floats | None:
        return self.inner.row_losses(self.whitening.expand(values))
