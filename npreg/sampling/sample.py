"""The arrays that an estimator works on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs
from npreg.sampling.design import SamplingDesign


@dataclass(frozen=True, eq=False)
class Sample:
    """Smoothed variables `x`, other columns `y`, sampling weights with mean 1, and groups.

    Errors may be correlated within `clusters`. Cross-validation holds out a row's cluster, and
    also the rows that share its label in any of `hold_outs`. The guards fill in the rest, by axis:

    - `steps`: the width of the hole that is left when an outcome's tied values are held out;
    - `least_widths`: the narrowest kernel that holding out a regressor's groups can judge;
    - `atoms`: the values at which an outcome's distribution function steps.
    """

    x: Points
    y: Floats
    weights: Floats
    clusters: Ints | None = None
    hold_outs: tuple[Ints, ...] = ()
    steps: Mapping[int, float] = field(default_factory=dict)
    least_widths: Mapping[int, float] = field(default_factory=dict)
    atoms: Mapping[int, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Ints) -> Sample:
        """The sample of these rows, with their weights rescaled to a mean of 1."""
        weights = self.weights[rows]
        return replace(
            self,
            x=self.x.take(rows),
            y=self.y[rows],
            weights=weights / weights.mean(),
            clusters=None if self.clusters is None else self.clusters[rows],
            hold_outs=tuple(labels[rows] for labels in self.hold_outs),
        )

    def with_clusters(self, clusters: Ints) -> Sample:
        """The same sample with these clusters in place of any that it had."""
        return replace(self, clusters=clusters)

    @cached_property
    def design(self) -> SamplingDesign:
        """How the rows were drawn: independently, or in clusters."""
        return SamplingDesign(len(self), self.clusters)

    def at(self, rows: Floats) -> Pairs:
        """The pairs for kernel sums over the sample, evaluated at these points."""
        if rows is self.x.rows:  # reuse what the sample's points have cached
            return Pairs(self.x, self.x)
        return Pairs(self.x, Points(rows, self.x.continuous))

    @property
    def groupings(self) -> tuple[Ints, ...]:
        """Every set of labels by which rows are held out together."""
        return self.hold_outs if self.clusters is None else (self.clusters, *self.hold_outs)

    @cached_property
    def held_out(self) -> Pairs:
        """The pairs for kernel sums at each row that leave out that row, and any of its groups."""
        return Pairs.leave_out(self.x, *self.groupings)

    @cached_property
    def held_out_weight(self) -> Floats:
        """The total weight that `held_out` leaves each row."""
        return self.held_out_total(self.weights)

    def held_out_total(self, column: Floats) -> Floats:
        """For each row, the total of one or more columns over the rows not held out with it."""
        total, left_out = self.total_and_left_out(column)
        return total - left_out

    def total_and_left_out(self, column: Floats) -> tuple[Floats, Floats]:
        """The total of one or more columns, as one row, and the part that each row leaves out.

        That part is the row's own value, or the total over its groups if rows are grouped.
        """
        left_out = _group_totals(column, self.groupings) if self.groupings else column
        return np.ones((1, len(left_out))) @ column, left_out

    @cached_property
    def effective_size(self) -> float:
        """Kish's effective sample size, (Σw)²/Σw²."""
        return float(len(self) ** 2 / (self.weights @ self.weights))

    @cached_property
    def duplicate_labels(self) -> Ints:
        """Labels that are equal for rows with the same x and y, and do not depend on row order."""
        rows = np.column_stack([self.x.rows, self.y])
        return Points(rows, [True] * rows.shape[1]).labels


def _group_totals(column: Floats, groupings: Sequence[Ints]) -> Floats:
    """For each row, the total over the rows that share its label in any of the groupings."""
    first, *others = groupings
    by_label = add_by_label(first, column.reshape(len(first), -1), first.max() + 1)
    in_first = by_label[first].reshape(column.shape)
    if not others:
        return in_first
    # Inclusion and exclusion: rows in both the first group and another were counted twice.
    overlaps = [crossed(first, labels) for labels in others]
    return in_first + _group_totals(column, others) - _group_totals(column, overlaps)


def crossed(first: Ints, second: Ints) -> Ints:
    """Labels from 0 that are equal where both of these are."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
