"""Robinson's estimator of y = x′β + g(z) + e, as a linear smoother."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from npreg.common import Bools, Floats
from npreg.engine.axes import Kernel
from npreg.sampling.sample import Sample
from npreg.smoothing.linear_part import CombinedEstimates, Layout, applied, local_outputs
from npreg.smoothing.local import Column
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import MEAN, LocalSmoother
from npreg.smoothing.standardise import standardise

MOST_MISMATCH = 0.4  # standard errors; a 95% interval then still covers 93%
_MOST_LOST = 0.5  # of a change in β, that β̂ may fail to follow or overshoot
_MOST_NOISE = 1.5  # times the standard error under one bandwidth
_NOTHING_LEFT = 1e-12  # of a column's variance


class PartiallyLinear:
    """Ê[y|z] + (x − Ê[x|z])′β̂, with a kernel for y and then one for each column of x.

    Inside, x is standardised; `coefficients` and `influence` are in its own units.
    """

    def __init__(
        self, sample: Sample, layout: Layout, kernels: Sequence[Kernel], columns: tuple[Column, ...]
    ) -> None:
        self.sample, self.layout, self.kernels, self.columns = sample, layout, kernels, columns
        self.shared = all(kernel is kernels[0] for kernel in kernels)
        self.matrix = layout.matrix(sample.x.rows)
        self.x, self.centres, self.transform = standardise(self.matrix, sample.weights)
        self.link = LocalSmoother(layout.smoothed_sample(sample), kernels[0], columns)

    @property
    def block_rows(self) -> int:
        return self.link.block_rows // (1 + self.x.shape[1]) + 1

    def refit(self, sample: Sample) -> PartiallyLinear:
        return PartiallyLinear(sample, self.layout, self.kernels, self.columns)

    def _column_fits(self, z: Floats, outputs: Sequence[int]) -> Floats:
        """Each column smoothed by its own kernel, then standardised: [target, output, column]."""
        if self.shared:  # the two steps then commute, and this order loses no precision
            columns, transform = self.x, np.eye(len(self.centres))
        else:
            columns, transform = self.matrix - self.centres, self.transform
        smoothers = (
            LocalSmoother(replace(self.link.sample, y=column[:, None]), kernel, self.columns)
            for column, kernel in zip(columns.T, self.kernels[1:], strict=True)
        )
        return np.stack([evaluate(each, z, outputs) for each in smoothers], axis=2) @ transform

    @cached_property
    def unexplained(self) -> Floats:
        """x − Ê[x|z], for the standardised x."""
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
        return self.transform @ self._slopes

    @property
    def influence(self) -> Floats:
        """The weights [row, coefficient] of the coefficients on the responses."""
        return self._influence @ self.transform.T

    @property
    def linear_part(self) -> Floats:
        """x′β̂ at each row, less its mean."""
        return self.x @ self._slopes

    @cached_property
    def standard_errors(self) -> Floats:
        """Rough ones, from the plain residuals, against which to judge a bias."""
        fitted = evaluate(self.link, self.link.sample.x.rows, [MEAN])[:, 0]
        residuals = self.sample.y[:, 0] - fitted - self.unexplained @ self._slopes
        variances = self.sample.design.variances(self.influence * residuals[:, None])
        rounding = 1e-8 * self.sample.y.std() * np.linalg.norm(self.transform, axis=1)
        return np.sqrt(variances) + rounding

    @property
    def mismatched(self) -> bool:
        """Whether smoothing y and x differently biases some coefficient noticeably."""
        follows = self._influence.T @ self.x  # the identity, if they share a kernel
        bias = self.transform @ (follows @ self._slopes - self._slopes)
        # A fit that runs through y leaves β̂ near 0, and the estimate of its bias with it.
        lost = np.abs(np.linalg.eigvals(follows) - 1).max() > _MOST_LOST
        return bool(lost or (np.abs(bias) > MOST_MISMATCH * self.standard_errors).any())

    def noisier_than(self, other: PartiallyLinear) -> bool:
        """Whether a fit to some column of x takes up far more of it than in another model."""
        ours, theirs = (np.linalg.norm(each.influence, axis=0) for each in (self, other))
        return bool((ours > _MOST_NOISE * theirs).any())

    def absorbed(self) -> Bools:
        """The columns of x of which nothing is left once z is accounted for."""
        variances, axes = np.linalg.eigh(self.unexplained.T @ self.unexplained / len(self.x))
        moves = np.abs(self.matrix.std(axis=0)[:, None] * self.transform @ axes)
        return ((moves > 1e-3 * moves.max(axis=0)) & (variances < _NOTHING_LEFT)).any(axis=1)

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.combine(self.link, self, rows, outputs)

    def combine(
        self, link: LocalSmoother, like: PartiallyLinear, rows: Floats, outputs: Sequence[int]
    ) -> CombinedEstimates:
        """Estimates with this smoother of y. Any but the model's own smooths x as well.

        The coefficients' share in each row's leverage is that of the fit `like` it.
        """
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
        loadings = np.stack(linear, axis=1) @ self.transform
        loadings -= factors[..., None] * smoothed[:, picks]
        values = factors * local.values[:, picks] + loadings @ self._slopes
        return CombinedEstimates(
            values, local, picks, factors, lambda: (loadings, self._influence), lambda: like.bread
        )


class RefittedLink:
    """x′β̂ from `plain`, plus another local fit to y − x′β̂: `link`, at the bandwidths of `like`."""

    def __init__(self, plain: PartiallyLinear, link: LocalSmoother, like: PartiallyLinear) -> None:
        self.plain, self.link, self.like, self.sample = plain, link, like, plain.sample
        self.block_rows = link.block_rows * 4 // (4 + plain.x.shape[1]) + 1

    def refit(self, sample: Sample) -> RefittedLink:
        plain = self.plain.refit(sample)
        return RefittedLink(plain, self.link.refit(plain.link.sample), self.like.refit(sample))

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.plain.combine(self.link, self.like, rows, outputs)
