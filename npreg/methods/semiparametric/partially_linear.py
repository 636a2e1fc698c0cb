"""Robinson's estimator of y = x′β + g(z) + e, as a linear smoother."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from npreg.common import Floats
from npreg.engine.axes import Kernel
from npreg.methods.regression.local import Column
from npreg.methods.regression.sandwich import evaluate
from npreg.methods.regression.smoother import MEAN, LocalSmoother
from npreg.methods.sample import Sample
from npreg.methods.semiparametric.linear_part import (
    CombinedEstimates,
    Layout,
    applied,
    local_outputs,
    standardise,
)


class PartiallyLinear:
    """Ê[y|z] + (x − Ê[x|z])′β̂, with a kernel for y and then one for each column of x.

    Inside, x is standardised; `coefficients` and `influence` are in its own units.
    """

    def __init__(
        self, sample: Sample, layout: Layout, kernels: Sequence[Kernel], columns: tuple[Column, ...]
    ) -> None:
        self.sample, self.layout, self.kernels, self.columns = sample, layout, kernels, columns
        self.x, self.centres, self.scales = standardise(
            layout.matrix(sample.x.rows), sample.weights
        )
        self.link = LocalSmoother(layout.smoothed_sample(sample), kernels[0], columns)

    @property
    def block_rows(self) -> int:
        return self.link.block_rows // (1 + self.x.shape[1]) + 1

    def refit(self, sample: Sample) -> PartiallyLinear:
        return PartiallyLinear(sample, self.layout, self.kernels, self.columns)

    def _column_fits(self, z: Floats, outputs: Sequence[int]) -> Floats:
        """Each column of x smoothed by its own kernel, as [target, output, column]."""
        smoothers = (
            LocalSmoother(replace(self.link.sample, y=column[:, None]), kernel, self.columns)
            for column, kernel in zip(self.x.T, self.kernels[1:], strict=True)
        )
        return np.stack([evaluate(smoother, z, outputs) for smoother in smoothers], axis=2)

    @cached_property
    def unexplained(self) -> Floats:
        """x − Ê[x|z], standardised by the spread of x."""
        return self.x - self._column_fits(self.link.sample.x.rows, [MEAN])[:, 0]

    @cached_property
    def bread(self) -> Floats:
        weighted = self.unexplained * self.sample.weights[:, None]
        return np.linalg.pinv(weighted.T @ self.unexplained, hermitian=True).astype(float)

    @cached_property
    def _projection(self) -> Floats:
        return self.unexplained @ self.bread * self.sample.weights[:, None]

    @cached_property
    def _slopes(self) -> Floats:
        fitted = evaluate(self.link, self.link.sample.x.rows, [MEAN])[:, 0]
        return (self.sample.y[:, 0] - fitted) @ self._projection

    @cached_property
    def _influence(self) -> Floats:
        """(I − S)′ times the projection, S being the smoother of y."""
        rows, total = self.link.sample.x.rows, self._projection.copy()
        for start in range(0, len(rows), self.block_rows):
            block = slice(start, start + self.block_rows)
            total -= self.link.at(rows[block], [MEAN]).average(self._projection[block])[:, 0]
        return total

    @property
    def coefficients(self) -> Floats:
        return self._slopes / self.scales

    @property
    def influence(self) -> Floats:
        """The weights [row, coefficient] of the coefficients on the responses."""
        return self._influence / self.scales

    @property
    def mismatch(self) -> Floats:
        """The bias that comes of smoothing y and x differently: 0 if they share a kernel."""
        return (self._influence.T @ self.x @ self._slopes - self._slopes) / self.scales

    @property
    def retained(self) -> float:
        """The least share of any change in β that β̂ follows: 1 if y and x share a kernel."""
        return float(np.linalg.eigvals(self._influence.T @ self.x).real.min())

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.combine(self.link, rows, outputs)

    def combine(
        self, link: LocalSmoother, rows: Floats, outputs: Sequence[int]
    ) -> CombinedEstimates:
        """Estimates with this smoother of y. Any but the model's own smooths x as well."""
        layout, z = self.layout, rows[:, self.layout.smoothed]
        places = {axis: place for place, axis in enumerate(layout.smoothed)} | {MEAN: MEAN}
        distinct, picks = local_outputs([places.get(output, MEAN) for output in outputs])
        local = link.at(z, distinct)
        factors = np.tile([float(output in places) for output in outputs], (len(rows), 1))
        smoothed = self._column_fits(z, distinct) if link is self.link else applied(local, self.x)
        linear = [
            layout.matrix(rows) - self.centres if output == MEAN else layout.slopes(rows, output)
            for output in outputs
        ]
        loadings = np.stack(linear, axis=1) / self.scales - factors[..., None] * smoothed[:, picks]
        values = factors * local.values[:, picks] + loadings @ self._slopes
        return CombinedEstimates(
            values, local, picks, factors, lambda: (loadings, self._influence), lambda: self.bread
        )


class CorrectedPartiallyLinear:
    """x′β̂ plus a richer local fit, `link`, to y − x′β̂."""

    def __init__(self, plain: PartiallyLinear, link: LocalSmoother) -> None:
        self.plain, self.link, self.sample = plain, link, plain.sample
        self.block_rows = link.block_rows * 4 // (4 + plain.x.shape[1]) + 1

    def refit(self, sample: Sample) -> CorrectedPartiallyLinear:
        plain = self.plain.refit(sample)
        return CorrectedPartiallyLinear(plain, self.link.refit(plain.link.sample))

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.plain.combine(self.link, rows, outputs)
