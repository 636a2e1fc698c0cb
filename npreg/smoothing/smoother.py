"""A fitted local regression as a linear smoother: each estimate is Σ_j l_j·y_j."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.engine.axes import Kernel, Smooth, Terms, own_weight
from npreg.engine.points import Points
from npreg.engine.sums import SAME_GROUP, Pairs, Sums, pair_weights
from npreg.sampling.sample import Sample
from npreg.smoothing.criteria import with_constant
from npreg.smoothing.local import Column, LocalDesign, local_design, polynomial_columns

MEAN = -1
"""The output that is the fit itself; output d ≥ 0 is its slope along axis d."""

_BLOCK_NUMBERS = 2**24


class LinearEstimates(Protocol):
    """Outputs of a smoother at some targets, and their weights l on the sample's responses."""

    values: Floats  # [target, output]
    status: Ints  # SOLVED, STABILISED or EMPTY, by target

    def weights(self, output: int, sources: Ints) -> Floats:
        """l[target, source] for the output in this position."""

    def average(self, shares: Floats) -> Floats:
        """Σ_i shares[i, group]·l[i, source], as [source, output, group]."""

    def squares(self, noise: Floats) -> Floats | None:
        """Σ_j l_ij²·noise_j as [target, output], or None if only `weights` can give it."""

    def gain(self) -> Floats:
        """The weight, in the first output, of a row of weight 1 that lies at the target."""

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        """Σ l_ij·column_j over target i's own cluster, for the first output.

        The targets are these rows of the sample, which hold whole clusters, as does `column`.
        """


class Smoother(Protocol):
    """What inference needs of a regression."""

    sample: Sample

    @property
    def block_rows(self) -> int:
        """How many targets `at` should be given at once."""

    def at(self, rows: Floats, outputs: Sequence[int]) -> LinearEstimates: ...

    def refit(self, sample: Sample) -> Smoother:
        """The same smoother on another sample."""


class LocalSmoother:
    """Local least squares of the response on `columns`, weighted by `kernel`.

    Covariate k ≥ 1 is the dummy `dummies[k − 1]`, an (axis, level) pair.
    """

    def __init__(
        self,
        sample: Sample,
        kernel: Kernel,
        columns: tuple[Column, ...],
        dummies: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.sample, self.kernel, self.dummies = sample, kernel, dummies
        numbered = list(enumerate(dummies, start=1))
        exclusive = {(j, k) for j, a in numbered for k, b in numbered if j < k and a[0] == b[0]}
        self.design = local_design(columns, frozenset(exclusive))
        self.block_rows = _BLOCK_NUMBERS // (self.design.terms.size + 4 * len(columns))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LocalSmoother, (self.sample, self.kernel, self.design.columns, self.dummies)

    def refit(self, sample: Sample) -> LocalSmoother:
        return LocalSmoother(sample, self.kernel, self.design.columns, self.dummies)

    def covariates(self, rows: Floats) -> Floats:
        dummies = (rows[:, axis] == level for axis, level in self.dummies)
        return np.column_stack([np.ones(len(rows)), *dummies])

    @cached_property
    def _centred(self) -> tuple[Floats, float]:
        """The covariates followed by the centred response, and the centre."""
        columns, centre = with_constant(self.sample)
        return np.column_stack([self.covariates(self.sample.x.rows), columns[:, -1]]), centre

    @cached_property
    def _values(self) -> Floats:
        return self.design.values(self._centred[0], self.sample.weights)

    def at(self, rows: Floats, outputs: Sequence[int]) -> LocalEstimates:
        pairs, design = self.sample.at(rows), self.design
        slopes = any(output != MEAN for output in outputs)
        if slopes and all(not column.monomial for column in design.columns):
            return self._derivatives(pairs, outputs)
        kernel, covariates = self.kernel, self.covariates(rows)
        selectors = [
            design.selector((), covariates)
            if output == MEAN
            else design.selector((output,), covariates) / kernel[output].unit
            for output in outputs
        ]
        sums = Sums(pairs, kernel, self._values, design.terms)
        solution = design.solve(sums.values, np.stack(selectors, axis=1))
        values = solution.estimates + self._centred[1] * (np.array(outputs) == MEAN)
        return LocalEstimates(values, solution.duals, solution.status, sums, design, self)

    def _derivatives(self, pairs: Pairs, outputs: Sequence[int]) -> LocalEstimates:
        """The local constant fit's exact derivatives, Σ (∂K/∂x)(y − m̂)/Σ K."""
        axes = sorted(set(outputs) - {MEAN})
        kernel = list(self.kernel)
        divisors: dict[int, Floats] = {}
        for d in axes:
            axis = kernel[d]
            assert isinstance(axis, Smooth)
            h = axis.bandwidth * (axis.at_target or np.ones_like)(pairs.targets.rows[:, d])
            if axis.profile.compact or len(axis.profile.coefficients) > 1 or axis.at_source:
                kernel[d], divisors[d] = replace(axis, score=True), h
            else:  # a Gaussian's derivative is the kernel times the offset
                divisors[d] = h * (h / axis.unit)
        design = local_design(polynomial_columns(axes, 1))
        terms = Terms({column.monomial: 2 for column in design.columns})
        sums = Sums(pairs, kernel, self._values, terms)
        mass = np.where(sums.values[:, 0] == 0, np.nan, sums.values[:, 0])
        duals = np.zeros((len(mass), len(outputs), len(axes) + 1))
        for k, output in enumerate(outputs):
            if output == MEAN:
                duals[:, k, 0] = 1 / mass
            else:
                own = duals[:, k, 1 + axes.index(output)] = 1 / (mass * divisors[output])
                duals[:, k, 0] = -own * sums.values[:, terms.start[output,]] / mass
        values = np.einsum("ikp,ip->ik", duals, sums.values[:, 1::2])
        values += self._centred[1] * (np.array(outputs) == MEAN)
        return LocalEstimates(values, duals, np.zeros(len(mass), np.int64), sums, design, self)


@dataclass
class LocalEstimates:
    """l_ij = w_j·K_ij·(dual_i · z_ij), where z_ij is source j's row of target i's design."""

    values: Floats
    duals: Floats
    status: Ints
    sums: Sums
    design: LocalDesign
    smoother: LocalSmoother

    def _sources(self, rows: Ints | slice) -> Floats:
        return self.smoother._centred[0][rows, :-1] * self.smoother.sample.weights[rows, None]

    def _adjoint(self, dual: Floats) -> Floats:
        adjoint = np.zeros((len(dual), self.design.row_terms.size))
        adjoint[:, self.design.row_places] = np.nan_to_num(dual)
        return adjoint

    def weights(self, output: int, sources: Ints) -> Floats:
        sums = self.sums
        pairs = Pairs(sums.pairs.sources.take(sources), sums.pairs.targets)
        adjoint, values = self._adjoint(self.duals[:, output]), self._sources(sources)
        return pair_weights(
            pairs, sums.kernel, adjoint, values, self.design.row_terms, sums.log_scale
        )

    def average(self, shares: Floats) -> Floats:
        # One transposed pass serves every output and group, as extra columns of each monomial.
        single, groups = self.design.row_terms, shares.shape[1]
        targets, outputs, _ = self.duals.shape
        count = outputs * groups
        terms = Terms({monomial: width * count for monomial, width in single.widths.items()})
        adjoint = np.zeros((targets, single.size, outputs, groups))
        duals = np.nan_to_num(self.duals).transpose(0, 2, 1)
        adjoint[:, self.design.row_places] = duals[..., None] * shares[:, None, None]
        by_covariate = self.sums.transposed(adjoint.reshape(targets, -1), terms)
        by_covariate = by_covariate.reshape(-1, single.columns, outputs, groups)
        return np.einsum("jckg,jc->jkg", by_covariate, self._sources(slice(None)))

    def squares(self, noise: Floats) -> Floats | None:
        if any(getattr(axis, "score", False) for axis in self.sums.kernel):
            return None
        smoother, design, unit = self.smoother, self.design, np.nanmax(noise, initial=1e-300)
        values = design.values(smoother._centred[0], smoother.sample.weights**2 * (noise / unit))
        squared = Sums(
            self.sums.pairs, [axis.squared() for axis in self.sums.kernel], values, design.terms
        )
        scale = np.exp(squared.log_scale - 2 * self.sums.log_scale)
        forms = [
            np.einsum("it,it->i", design.adjoint(dual, dual, 0.0, -scale), squared.values)
            for dual in self.duals.swapaxes(0, 1).copy()
        ]
        return unit * np.maximum(np.column_stack(forms), 0.0)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        sums, sources = self.sums, self._sources(rows)
        within = same_cluster(self.smoother.sample, rows, sums.pairs.targets)
        # Each covariate comes with and without `column`, since the engine needs the weights first.
        values = np.stack([sources, sources * column[:, None]], axis=2).reshape(len(column), -1)
        terms = Terms({m: 2 * width for m, width in self.design.row_terms.widths.items()})
        own = Sums(within, [*sums.kernel, SAME_GROUP], values, terms)
        found = np.einsum("it,it->i", self._adjoint(self.duals[:, 0]), own.values[:, 1::2])
        return found * np.exp(own.log_scale - sums.log_scale)

    def gain(self) -> Floats:
        targets = self.sums.pairs.targets.rows
        at_target = self.design.selector((), self.smoother.covariates(targets))
        own = own_weight(self.sums.kernel, targets) * np.exp(-self.sums.log_scale)
        return own * (self.duals[:, 0] * at_target).sum(axis=1)


def same_cluster(sample: Sample, rows: Ints, points: Points) -> Pairs:
    """These rows against each other, with the cluster as a last axis for `SAME_GROUP`."""
    assert sample.clusters is not None
    extended = points.with_groups(sample.clusters[rows])
    return Pairs(extended, extended)


def local_size(sample: Sample, kernel: Kernel, rows: Floats) -> Floats:
    """Kish's effective number of rows behind the estimate at each target, (Σ wK)²/Σ (wK)²."""
    pairs, weights = sample.at(rows), sample.weights[:, None]
    plain = Sums(pairs, kernel, weights)
    squared = Sums(pairs, [axis.squared() for axis in kernel], weights**2)
    scale = np.exp(2 * plain.log_scale - squared.log_scale)
    return scale * plain.values[:, 0] ** 2 / np.maximum(squared.values[:, 0], 1e-300)


def weights_cancel(sample: Sample, kernel: Kernel, rows: Floats) -> Bools:
    """Where a higher-order kernel's weights leave less information than half of one row."""
    return local_size(sample, kernel, rows) < 0.5


def distinct_blocks(smoother: Smoother, rows: Floats) -> tuple[Floats, Ints | slice, list[slice]]:
    """Distinct rows in an order that keeps each block compact, each row's place, and the blocks."""
    sample_points = smoother.sample.x
    points = sample_points if rows is sample_points.rows else Points(rows, sample_points.continuous)
    places: Ints | slice = slice(None)
    if len(rows) > 1000 and points.merged:
        rows, places = points.merged[0].rows, points.merged[1]
    elif len(rows) > smoother.block_rows:
        rows, places = points.ordered, np.argsort(points.order)
    count = -(-len(rows) // smoother.block_rows)
    ends = [len(rows) * block // max(count, 1) for block in range(count + 1)]
    return rows, places, list(map(slice, ends, ends[1:]))
