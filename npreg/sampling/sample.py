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
    also all who share its label in any of `hold_outs`. The guards fill in the rest, by axis:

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
        return replace(self, clusters=clusters)

    @cached_property
    def design(self) -> SamplingDesign:
        return SamplingDesign(len(self), self.clusters)

    def at(self, rows: Floats) -> Pairs:
        """The sample as sources, against these targets."""
        return Pairs(self.x, self.x if rows is self.x.rows else Points(rows, self.x.continuous))

    @property
    def groupings(self) -> tuple[Ints, ...]:
        """Every set of labels by which rows are held out together."""
        return self.hold_outs if self.clusters is None else (self.clusters, *self.hold_outs)

    @cached_property
    def held_out(self) -> Pairs:
        """Each row against the sample less itself, or less its groups."""
        return Pairs.leave_out(self.x, *self.groupings)

    @cached_property
    def held_out_weight(self) -> Floats:
        """The total weight that `held_out` leaves each row."""
        return self.held_out_total(self.weights)

    def held_out_total(self, column: Floats) -> Floats:
        """The total of one or more columns, less each row's own part or its groups'."""
        return np.subtract(*self.total_and_own(column))

    def total_and_own(self, column: Floats) -> tuple[Floats, Floats]:
        """The total as one row, and each row's own part of it or its groups'."""
        own = _group_totals(column, self.groupings) if self.groupings else column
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


def _group_totals(column: Floats, groupings: Sequence[Ints]) -> Floats:
    """At each row, the total over all who share any label with it, by inclusion and exclusion."""
    first, *others = groupings
    totals = add_by_label(first, column.reshape(len(first), -1), first.max() + 1)
    own = totals[first].reshape(column.shape)
    if not others:
        return own
    in_both = [crossed(first, labels) for labels in others]
    return own + _group_totals(column, others) - _group_totals(column, in_both)


def crossed(first: Ints, second: Ints) -> Ints:
    """Labels from 0 that are equal where both of these are."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
