"""The sampling design, which turns each row's influence on an estimate into its variance.

To first order an estimate's error is a sum of influences, one for each row. The units that were
drawn independently are clusters, or else the rows themselves. With t_g the total influence of
unit g, the covariance is Σ_g t_g·t_g′.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.engine.points import add_by_label


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """How `rows` rows were drawn: independently, or in `clusters`.

    Influence is always given as [row, estimate], and already holds any sampling weights.
    """

    rows: int
    clusters: Ints | None = None

    @property
    def clustered(self) -> bool:
        return self.clusters is not None

    @cached_property
    def unit_of_row(self) -> Ints:
        """Each row's sampling unit, numbered from 0 without gaps."""
        if self.clusters is None:
            return np.arange(self.rows)
        occurs = np.bincount(self.clusters) > 0
        return (occurs.cumsum() - 1)[self.clusters]

    @cached_property
    def units(self) -> int:
        """The number of independent units."""
        return int(self.unit_of_row.max()) + 1 if self.clustered else self.rows

    @property
    def df(self) -> int:
        """The most degrees of freedom that a variance can have."""
        return self.units - 1

    @property
    def small_sample_factor(self) -> float:
        """The usual G/(G − 1), for G units. The variances here leave it to the caller.

        It makes up for residuals, or deviations from a mean, that sum to about 0.
        """
        return self.units / self.df

    @property
    def of_units(self) -> SamplingDesign:
        """The same design with a row for each unit, for influence that `totals` has summed."""
        return SamplingDesign(self.units)

    def take(self, rows: Ints | Bools) -> SamplingDesign:
        """The design of these rows alone."""
        count = int(np.count_nonzero(rows)) if rows.dtype == bool else len(rows)
        return SamplingDesign(count, None if self.clusters is None else self.clusters[rows])

    def blocks(self, order: Ints, size: int) -> list[Ints]:
        """Runs of about `size` rows, near this order, over which variances can be added up."""
        cuts = np.arange(size, len(order), size)
        if self.clusters is not None:
            order = order[np.argsort(self.clusters[order], kind="stable")]
            cuts = np.unique(np.searchsorted(self.clusters[order], self.clusters[order[cuts]]))
        return np.split(order, cuts[cuts > 0])

    def totals(self, by_row: Floats) -> Floats:
        """Each column's total within each unit."""
        if not self.clustered:
            return by_row
        return add_by_label(self.unit_of_row, np.ascontiguousarray(by_row), self.units)

    def variances(self, influence: Floats) -> Floats:
        """The variance of each estimate."""
        return column_squares(self.totals(influence))

    def covariance(self, influence: Floats) -> Floats:
        """The covariance matrix of the estimates."""
        totals = self.totals(influence)
        return totals.T @ totals

    def sparse_covariance(self, influence: Floats, rows: Ints, estimates: Ints) -> Floats:
        """`covariance`, where row `rows[k]` has `influence[k]` on estimate `estimates[k]`."""
        from scipy.sparse import csr_array

        totals = csr_array((influence, (self.unit_of_row[rows], estimates)))
        return (totals.T @ totals).toarray()


def column_squares(matrix: Floats) -> Floats:
    """Each column's sum of squares."""
    return np.einsum("jk,jk->k", matrix, matrix)
