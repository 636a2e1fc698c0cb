"""The smooth coefficient model y = ξ′β(z) + e, with ξ = (1, x), as a linear smoother."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npreg.bandwidths.dimensions import Categorical, Dimension
from npreg.common import Floats
from npreg.engine.axes import Kernel, Smooth, own_weight
from npreg.engine.sums import Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import power_columns
from npreg.smoothing.linear_part import Layout
from npreg.smoothing.local import MOST_COLUMNS, Column, polynomial_columns
from npreg.smoothing.smoother import MEAN, LocalEstimates, LocalSmoother
from npreg.smoothing.standardise import standardise

_COMFORTABLE_COLUMNS = 40


def varying_columns(columns: Sequence[Column], covariates: int) -> tuple[Column, ...]:
    """Each local term, times the constant and each covariate."""
    return tuple(replace(column, covariate=k) for column in columns for k in range(1 + covariates))


def corrected_terms(dimensions: Sequence[Dimension], covariates: int) -> tuple[Column, ...]:
    """The terms in z of the bias correction. Many covariates cost it cubes, then squares."""
    factors = [k for k, dimension in enumerate(dimensions) if isinstance(dimension, Categorical)]
    terms = [Column(), *(Column((k,), ridge=1e-3) for k in factors)]
    terms += [replace(c, ridge=c.ridge or 1e-4) for c in power_columns(dimensions, 0, np.inf)]
    if len(terms) * (1 + covariates) > _COMFORTABLE_COLUMNS:
        terms = [term for term in terms if len(term.monomial) <= 2]
    terms.sort(key=lambda term: (len(set(term.monomial)), len(term.monomial)))
    return tuple(terms[: max(MOST_COLUMNS // (1 + covariates), 1)])


@dataclass
class _Estimates(LocalEstimates):
    at_target: Floats

    def gain(self) -> Floats:
        own = own_weight(self.sums.kernel, self.sums.pairs.targets.rows)
        return own * np.exp(-self.sums.log_scale) * (self.duals[:, 0] * self.at_target).sum(axis=1)


class _Local(LocalSmoother):
    """A local regression whose covariates are the leading columns of the sample's `y`."""

    def covariates(self, rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), self.sample.y[:, :-1]])


class SmoothCoefficients:
    """Least squares on ξ times each of `terms`, weighted by a kernel in z.

    Output `layout.axes + k` is the coefficient of column k of x, and the last the intercept.
    """

    def __init__(
        self, sample: Sample, layout: Layout, kernel: Kernel, terms: tuple[Column, ...]
    ) -> None:
        self.sample, self.layout, self.kernel, self.terms = sample, layout, kernel, terms
        matrix = layout.matrix(sample.x.rows)
        x, self.centres, self.transform = standardise(matrix, sample.weights)
        self.inner = replace(layout.smoothed_sample(sample), y=np.column_stack([x, sample.y]))
        self.local = self._local(terms)
        self.block_rows = self.local.block_rows // 2 + 1

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SmoothCoefficients, (self.sample, self.layout, self.kernel, self.terms)

    def _local(self, terms: Sequence[Column]) -> _Local:
        return _Local(self.inner, self.kernel, varying_columns(terms, len(self.centres)))

    def refit(self, sample: Sample) -> SmoothCoefficients:
        return SmoothCoefficients(sample, self.layout, self.kernel, self.terms)

    def at(self, rows: Floats, outputs: Sequence[int]) -> LocalEstimates:
        layout, local = self.layout, self.local
        along = {axis: place for place, axis in enumerate(layout.smoothed) if axis in outputs}
        if not {(place,) for place in along.values()} <= {term.monomial for term in self.terms}:
            axes = [d for d, axis in enumerate(self.kernel) if isinstance(axis, Smooth)]
            local = self._local(polynomial_columns(axes, 1))  # slopes in z are local linear

        def selector(constant: float, x: Floats, monomial: tuple[int, ...] = ()) -> Floats:
            covariates = np.column_stack([np.full(len(x), constant), x @ self.transform])
            return local.design.selector(monomial, covariates)

        x, intercept = layout.matrix(rows) - self.centres, layout.axes + len(self.centres)
        selectors = []
        for output in outputs:
            if output in (MEAN, intercept):
                selectors.append(selector(1, x if output == MEAN else 0 * x - self.centres))
                continue
            selectors.append(selector(0, layout.slopes(rows, output)))
            if output in along:
                selectors[-1] += selector(1, x, (along[output],)) / self.kernel[along[output]].unit
        z = self.inner.x.rows if rows is self.sample.x.rows else rows[:, layout.smoothed]
        sums = Sums(self.inner.at(z), self.kernel, local._values, local.design.terms)
        found = local.design.solve(sums.values, np.stack(selectors, axis=1))
        values = found.estimates + local._centred[1] * np.isin(outputs, (MEAN, intercept))
        return _Estimates(
            values, found.duals, found.status, sums, local.design, local, selector(1, x)
        )
