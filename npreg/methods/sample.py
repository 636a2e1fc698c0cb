"""The arrays that an estimator works on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs


@dataclass(frozen=True, eq=False)
class Sample:
    """Smoothed variables `x`, other columns `y`, sampling weights with mean 1, and clusters."""

    x: Points
    y: Floats
    weights: Floats
    clusters: Ints | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Ints) -> Sample:
        weights = self.weights[rows]
        clusters = None if self.clusters is None else self.clusters[rows]
        return Sample(self.x.take(rows), self.y[rows], weights / weights.mean(), clusters)

    def with_clusters(self, clusters: Ints) -> Sample:
        return replace(self, clusters=clusters)

    def at(self, rows: Floats) -> Pairs:
        """The sample as sources, against these targets."""
        return Pairs(self.x, self.x if rows is self.x.rows else Points(rows, self.x.continuous))

    @cached_property
    def held_out(self) -> Pairs:
        """Each row against the sample less itself, or less its cluster."""
        return Pairs.leave_out(self.x, self.clusters)

    @cached_property
    def held_out_weight(self) -> Floats:
        """The total weight that `held_out` leaves each row."""
        return self.held_out_total(self.weights)

    def held_out_total(self, column: Floats) -> Floats:
        """The total of one or more columns, less each row's own part or its cluster's."""
        return np.subtract(*self.total_and_own(column))

    def total_and_own(self, column: Floats) -> tuple[Floats, Floats]:
        """The total as one row, and each row's own part of it or its cluster's."""
        own, labels = column, self.clusters
        if labels is not None:
            totals = add_by_label(labels, column.reshape(len(labels), -1), labels.max() + 1)
            own = totals[labels].reshape(column.shape)
        return np.ones((1, len(own))) @ column, own

    @cached_property
    def effective_size(self) -> float:
        """Kish's (Σw)²/Σw²."""
        return float(len(self) ** 2 / (self.weights @ self.weights))

    @cached_property
    def twins(self) -> Ints:
        """Labels that are equal where whole rows are, and that do not depend on row order."""
        rows = np.column_stack([self.x.rows, self.y])
        return Points(rows, [True] * rows.shape[1]).labels
