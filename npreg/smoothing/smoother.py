"""A fitted regression as a linear smoother: each estimate is a weighted sum Σ_j l_j·y_j.

Standard errors need only the weights l and the residuals, so `Smoother` and `LinearEstimates`
are all that `npreg.inference` knows of a model. `LocalSmoother` is the local polynomial.

Words used here and in `npreg.inference`:

- A *target* i is a point at which to estimate, and a *source* j is a row of the sample.
- An *output* is what is estimated at a target: the regression function, or one of its slopes.
- An *axis* is a variable, numbered by its column in the rows.
- Shapes are written in brackets, so [target, output] has a row for each target.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.engine.axes import Kernel, Smooth, Terms, own_weight
from npreg.engine.points import Points
from npreg.engine.sums import SAME_GROUP, Pairs, Sums, pair_weights
from npreg.sampling.sample import Sample
from npreg.smoothing.criteria import CentredColumns, with_constant
from npreg.smoothing.local import SOLVED, Column, LocalDesign, local_design, polynomial_columns

MEAN = -1
"""The output that is the fit itself; output d ≥ 0 is its slope along axis d."""

_BLOCK_NUMBERS = 2**24  # held at once for a block of targets: 128 MiB
_WORTH_MERGING = 1000  # targets; among fewer, looking for repeats saves too little
_LEAST_LOCAL_SIZE = 0.5  # rows; positive weights give at least 1, so less shows cancellation
_TINY = 1e-300  # stands in for a divisor of 0


class LinearEstimates(Protocol):
    """Outputs of a smoother at some targets, and their weights l on the sample's responses.

    The whole matrix l[target, source] is seldom affordable, so most methods return a sum over
    it without forming it.
    """

    values: Floats  # [target, output]
    status: Ints  # SOLVED, STABILISED or EMPTY, by target

    def weights(self, output: int, sources: Ints) -> Floats:
        """The weights l[target, source] on these rows. `output` is a column of `values`."""

    def average(self, shares: Floats) -> Floats:
        """The weights of an average over targets, for each group (column) of `shares`.

        They are Σ_i shares[i, group]·l[i, source], as [source, output, group].
        """

    def variances(self, noise: Floats) -> Floats | None:
        """Each estimate's variance Σ_j l_ij²·noise_j, given the errors' variances `noise`.

        It is [target, output], or None if only `weights` can give it.
        """

    def unit_leverage(self) -> Floats:
        """The weight, in the first output, of a row of sampling weight 1 that lies at the target.

        At a row of the sample, this times the row's sampling weight is its leverage H_jj.
        """

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        """Σ l_ij·column_j over the sources in target i's cluster, for the first output.

        The targets must be these rows of the sample, which hold whole clusters. `column` has
        one entry for each of them.
        """


class Smoother(Protocol):
    """What inference needs of a regression."""

    sample: Sample

    @property
    def block_rows(self) -> int:
        """How many targets `at` should be given at once, to bound its memory."""

    def at(self, rows: Floats, outputs: Sequence[int]) -> LinearEstimates:
        """These outputs, with these rows as the targets."""

    def refit(self, sample: Sample) -> Smoother:
        """The same smoother, with the same bandwidths, on another sample."""


class LocalSmoother:
    """Local least squares of the response on `columns`, weighted by `kernel`.

    Covariate 0 is the constant. Covariate k ≥ 1 is the dummy `dummies[k − 1]`, given as an
    (axis, level) pair.
    """

    def __init__(
        self,
        sample: Sample,
        kernel: Kernel,
        columns: tuple[Column, ...],
        dummies: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.sample = sample
        self.kernel = kernel
        self.dummies = dummies
        self.design = local_design(columns, _exclusive_pairs(dummies))
        # A target holds its kernel sums, and a few vectors as long as its coefficients.
        numbers_per_target = self.design.terms.size + 4 * len(columns)
        self.block_rows = _BLOCK_NUMBERS // numbers_per_target

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the arguments alone, without the large cached arrays."""
        return LocalSmoother, (self.sample, self.kernel, self.design.columns, self.dummies)

    def refit(self, sample: Sample) -> LocalSmoother:
        return LocalSmoother(sample, self.kernel, self.design.columns, self.dummies)

    def covariates(self, rows: Floats) -> Floats:
        """The constant and the dummies at these rows, as [row, covariate]."""
        dummies = (rows[:, axis] == level for axis, level in self.dummies)
        return np.column_stack([np.ones(len(rows)), *dummies])

    @cached_property
    def centred(self) -> CentredColumns:
        """The sample's covariates followed by its centred response."""
        columns, response_mean = with_constant(self.sample)
        covariates = self.covariates(self.sample.x.rows)
        return CentredColumns(np.column_stack([covariates, columns[:, -1]]), response_mean)

    @cached_property
    def summands(self) -> Floats:
        """The columns whose kernel sums make up the normal equations."""
        return self.design.values(self.centred.columns, self.sample.weights)

    def _uncentred(self, estimates: Floats, outputs: Sequence[int]) -> Floats:
        """The estimates with the response's mean added back to the fit, but not to slopes."""
        offsets = np.where(np.array(outputs) == MEAN, self.centred.response_mean, 0.0)
        return estimates + offsets

    def at(self, rows: Floats, outputs: Sequence[int]) -> LocalEstimates:
        """The fit or its slopes at these rows, from one set of normal equations for each."""
        design = self.design
        pairs = self.sample.at(rows)
        wants_slopes = any(output != MEAN for output in outputs)
        if wants_slopes and all(not column.monomial for column in design.columns):
            return self._local_constant_derivatives(pairs, outputs)

        covariates = self.covariates(rows)
        selectors = []
        for output in outputs:
            if output == MEAN:
                selectors.append(design.selector((), covariates))
            else:
                selectors.append(design.selector((output,), covariates) / self.kernel[output].unit)
        sums = Sums(pairs, self.kernel, self.summands, design.terms)
        solution = design.solve(sums.values, np.stack(selectors, axis=1))
        values = self._uncentred(solution.estimates, outputs)
        return LocalEstimates(values, solution.duals, solution.status, sums, design, self)

    def _local_constant_derivatives(self, pairs: Pairs, outputs: Sequence[int]) -> LocalEstimates:
        """The local constant fit's exact derivatives, Σ (∂K/∂x)(y − m̂)/Σ K.

        That fit has no slope coefficient to read off. Its derivative is still linear in the sums
        of a local linear design, so it is expressed as duals for that design.
        """
        axes = sorted(set(outputs) - {MEAN})
        kernel = list(self.kernel)
        divisors: dict[int, Floats] = {}  # ∂K/∂x is K times the axis's offset, over this
        for d in axes:
            axis = kernel[d]
            assert isinstance(axis, Smooth)
            stretch = axis.at_target or np.ones_like
            h = axis.bandwidth * stretch(pairs.targets.rows[:, d])
            if axis.profile.compact or len(axis.profile.coefficients) > 1 or axis.at_source:
                kernel[d] = replace(axis, score=True)
                divisors[d] = h
            else:  # a Gaussian's derivative is the kernel times the plain offset
                divisors[d] = h * (h / axis.unit)

        design = local_design(polynomial_columns(axes, 1))
        # Each monomial gets two sums, side by side: of the weights, and of the weighted response.
        terms = Terms({column.monomial: 2 for column in design.columns})
        sums = Sums(pairs, kernel, self.summands, terms)
        response_sums = sums.values[:, 1::2]
        total_weight = np.where(sums.values[:, 0] == 0, np.nan, sums.values[:, 0])

        duals = np.zeros((len(total_weight), len(outputs), len(axes) + 1))
        for k, output in enumerate(outputs):
            if output == MEAN:
                duals[:, k, 0] = 1 / total_weight
            else:  # the quotient rule
                on_offset = 1 / (total_weight * divisors[output])
                duals[:, k, 1 + axes.index(output)] = on_offset
                duals[:, k, 0] = -on_offset * sums.values[:, terms.start[output,]] / total_weight
        values = self._uncentred(np.einsum("ikp,ip->ik", duals, response_sums), outputs)
        status = np.full(len(total_weight), SOLVED, np.int64)
        return LocalEstimates(values, duals, status, sums, design, self)


def _exclusive_pairs(dummies: Sequence[tuple[int, int]]) -> frozenset[tuple[int, int]]:
    """The pairs of covariates whose product is 0, since they are dummies of the same factor."""
    axis_of = {covariate: axis for covariate, (axis, _) in enumerate(dummies, start=1)}
    return frozenset((j, k) for j, k in combinations(axis_of, 2) if axis_of[j] == axis_of[k])


@dataclass
class LocalEstimates:
    """The `LinearEstimates` of a local regression.

    At target i the coefficients solve M·β = Σ_j w_j·K_ij·z_ij·y_j, where z_ij is source j's row
    of the local design and w_j its sampling weight. An output is e′β for a selector e. So with
    the *dual* M⁻¹e, its weights are l_ij = w_j·K_ij·(dual_i · z_ij).
    """

    values: Floats  # [target, output]
    duals: Floats  # [target, output, column of the design]
    status: Ints
    sums: Sums
    design: LocalDesign
    smoother: LocalSmoother

    def weighted_covariates(self, rows: Ints | slice) -> Floats:
        """The covariates of these sample rows, times their sampling weights."""
        smoother = self.smoother
        return smoother.centred.columns[rows, :-1] * smoother.sample.weights[rows, None]

    def _on_row_terms(self, dual: Floats) -> Floats:
        """One output's duals, laid out as coefficients on the design's `row_terms`."""
        coefficients = np.zeros((len(dual), self.design.row_terms.size))
        coefficients[:, self.design.row_places] = np.nan_to_num(dual)
        return coefficients

    def weights(self, output: int, sources: Ints) -> Floats:
        """The weights l[target, source] on these rows. `output` is a column of `values`."""
        sums = self.sums
        return pair_weights(
            Pairs(sums.pairs.sources.take(sources), sums.pairs.targets),
            sums.kernel,
            self._on_row_terms(self.duals[:, output]),
            self.weighted_covariates(sources),
            self.design.row_terms,
            sums.log_scale,
        )

    def average(self, shares: Floats) -> Floats:
        """Σ_i shares[i, group]·l[i, source], as [source, output, group]."""
        row_terms = self.design.row_terms
        targets, outputs, _ = self.duals.shape
        groups = shares.shape[1]
        # One transposed pass serves every output and group, as extra columns of each monomial.
        terms = repeated_terms(row_terms, outputs * groups)
        adjoint = np.zeros((targets, row_terms.size, outputs, groups))
        duals = np.nan_to_num(self.duals).transpose(0, 2, 1)
        adjoint[:, self.design.row_places] = duals[..., None] * shares[:, None, None]
        by_covariate = self.sums.transposed(adjoint.reshape(targets, -1), terms)
        by_covariate = by_covariate.reshape(-1, row_terms.columns, outputs, groups)
        return np.einsum("jckg,jc->jkg", by_covariate, self.weighted_covariates(slice(None)))

    def variances(self, noise: Floats) -> Floats | None:
        """Σ_j l_ij²·noise_j as [target, output]; None if the sums hold a kernel's derivative.

        It is dual′·V·dual, where V = Σ_j w_j²·K_ij²·noise_j·z_ij·z_ij′ is the matrix of the normal
        equations under the squared kernel.
        """
        if any(isinstance(axis, Smooth) and axis.score for axis in self.sums.kernel):
            return None
        smoother, design = self.smoother, self.design
        largest_noise = np.nanmax(noise, initial=_TINY)  # divided out, so that units do not matter
        row_weights = smoother.sample.weights**2 * (noise / largest_noise)
        values = design.values(smoother.centred.columns, row_weights)
        squared_kernel = [axis.squared() for axis in self.sums.kernel]
        squared_sums = Sums(self.sums.pairs, squared_kernel, values, design.terms)
        scale = np.exp(squared_sums.log_scale - 2 * self.sums.log_scale)
        quadratic_forms = []
        for dual in self.duals.swapaxes(0, 1).copy():
            # The form is linear in the sums, and `adjoint` gives its coefficients, negated.
            coefficients = design.adjoint(dual, dual, response=0.0, shares=-scale)
            quadratic_forms.append(np.einsum("it,it->i", coefficients, squared_sums.values))
        return largest_noise * np.maximum(np.column_stack(quadratic_forms), 0.0)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        """Σ l_ij·column_j over the sources in target i's cluster, for the first output."""
        sums = self.sums
        covariates = self.weighted_covariates(rows)
        pairs = same_cluster(self.smoother.sample, rows, sums.pairs.targets)
        # Each covariate comes without and with `column`, since the engine needs the weights first.
        values = np.stack([covariates, covariates * column[:, None]], axis=2)
        values = values.reshape(len(column), -1)
        terms = repeated_terms(self.design.row_terms, 2)
        cluster_sums = Sums(pairs, [*sums.kernel, SAME_GROUP], values, terms)
        with_column = cluster_sums.values[:, 1::2]
        totals = np.einsum("it,it->i", self._on_row_terms(self.duals[:, 0]), with_column)
        return totals * np.exp(cluster_sums.log_scale - sums.log_scale)

    def unit_leverage(self) -> Floats:
        """The weight, in the first output, of a row of sampling weight 1 at each target."""
        targets = self.sums.pairs.targets.rows
        design_row = self.design.selector((), self.smoother.covariates(targets))
        kernel_at_target = own_weight(self.sums.kernel, targets) * np.exp(-self.sums.log_scale)
        return kernel_at_target * (self.duals[:, 0] * design_row).sum(axis=1)


def repeated_terms(terms: Terms, times: int) -> Terms:
    """The same sums, for values in which each column has become `times` adjacent ones."""
    return Terms({monomial: width * times for monomial, width in terms.widths.items()})


def same_cluster(sample: Sample, rows: Ints, points: Points) -> Pairs:
    """These rows against each other, with the cluster as a last axis for `SAME_GROUP`."""
    assert sample.clusters is not None
    extended = points.with_groups(sample.clusters[rows])
    return Pairs(extended, extended)


def local_size(sample: Sample, kernel: Kernel, rows: Floats) -> Floats:
    """Kish's effective number of rows behind the estimate at each target, (Σ wK)²/Σ (wK)²."""
    pairs = sample.at(rows)
    weights = sample.weights[:, None]
    plain = Sums(pairs, kernel, weights)
    squared = Sums(pairs, [axis.squared() for axis in kernel], weights**2)
    scale = np.exp(2 * plain.log_scale - squared.log_scale)
    return scale * plain.values[:, 0] ** 2 / np.maximum(squared.values[:, 0], _TINY)


def weights_cancel(sample: Sample, kernel: Kernel, rows: Floats) -> Bools:
    """Whether a higher-order kernel's positive and negative weights nearly cancel at each row."""
    return local_size(sample, kernel, rows) < _LEAST_LOCAL_SIZE


class TargetBlocks(NamedTuple):
    """Targets arranged for a smoother: `rows[places]` are the rows that were asked for."""

    rows: Floats
    places: Ints | slice
    blocks: list[slice]


def distinct_blocks(smoother: Smoother, rows: Floats) -> TargetBlocks:
    """Split the targets into blocks of about equal size that the smoother can take at once.

    If many rows repeat, only the distinct ones are kept. Otherwise, if there are several blocks,
    the rows are reordered so that each block covers a small region.
    """
    points = smoother.sample.x
    if rows is not points.rows:
        points = Points(rows, points.continuous)
    places: Ints | slice = slice(None)
    if len(rows) > _WORTH_MERGING and points.merged:
        distinct, places = points.merged
        rows = distinct.rows
    elif len(rows) > smoother.block_rows:
        rows = points.ordered
        places = np.argsort(points.order)
    count = math.ceil(len(rows) / smoother.block_rows)
    ends = [len(rows) * block // max(count, 1) for block in range(count + 1)]
    return TargetBlocks(rows, places, [slice(start, end) for start, end in pairwise(ends)])
