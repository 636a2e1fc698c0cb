"""Rows of coordinates, with what the routes learn about them once and reuse at every bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.pair_loop import LEAF

_SKETCH_ROWS = 4096


class Points:
    """An n × d array; `continuous` tells measurements from level codes."""

    def __init__(self, rows: Floats, continuous: Sequence[bool]) -> None:
        self.rows = np.require(rows, np.float64, ["C", "W"])
        self.continuous = tuple(continuous)
        self._distinct: dict[int, tuple[Floats, Ints]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[type, tuple[Floats, tuple[bool, ...]]]:
        return type(self), (self.rows, self.continuous)

    def take(self, index: Ints | slice) -> Points:
        return type(self)(self.rows[index], self.continuous)

    def with_groups(self, groups: Ints) -> Points:
        """These rows with their group as one more axis, ordered so that groups stay together."""
        extended = _Grouped(np.column_stack([self.rows, groups]), (*self.continuous, True))
        extended.order = self.order[np.argsort(groups[self.order], kind="stable")]
        return extended

    @cached_property
    def sketch(self) -> Floats:
        """Each axis of a few thousand evenly spaced rows, sorted: enough to estimate costs."""
        return np.sort(self.rows[:: -(-len(self) // _SKETCH_ROWS)].T, axis=1)

    @cached_property
    def variety(self) -> Ints:
        """The number of distinct values of each axis in the sketch."""
        return 1 + np.count_nonzero(np.diff(self.sketch), axis=1)

    @cached_property
    def limits(self) -> Floats:
        return np.array([(column.min(), column.max()) for column in self.rows.T])

    def distinct(self, axis: int) -> tuple[Floats, Ints]:
        """The sorted values of an axis, and each row's place among them."""
        if axis not in self._distinct:
            self._distinct[axis] = np.unique(self.rows[:, axis], return_inverse=True)
        return self._distinct[axis]

    @cached_property
    def labels(self) -> Ints:
        """Numbers from 0 that are equal where rows are, and rise in lexical order."""
        key = np.zeros(len(self), np.int64)
        for axis in range(self.rows.shape[1]):
            values, codes = self.distinct(axis)
            if key.max() >= 2**62 // len(values):
                key = np.unique(key, return_inverse=True)[1]
            key = key * len(values) + codes
        return np.unique(key, return_inverse=True)[1]

    @cached_property
    def merged(self) -> tuple[Points, Ints] | None:
        """The distinct rows and each row's place among them, if enough rows repeat to gain."""
        if self.variety.max() > 0.8 * self.sketch.shape[1]:
            return None
        count = self.labels.max() + 1
        if count > 0.8 * len(self):
            return None
        example = np.empty(count, np.int64)
        example[self.labels] = np.arange(len(self))
        return self.take(example), self.labels

    @cached_property
    def order(self) -> Ints:
        """Row numbers along a Z-shaped curve, so that neighbours in it are near in space."""
        axes = np.flatnonzero(self.continuous)[:8]
        if len(axes) < 2:
            return np.argsort(self.rows[:, axes[0] if len(axes) else 0])
        bits = min(62 // len(axes), len(self).bit_length() // len(axes) + 2)
        cells = np.arange(2**bits)
        spaced = sum(((cells >> bit) & 1) << (bit * len(axes)) for bit in range(bits))
        key = np.zeros(len(self), np.int64)
        for shift, axis in enumerate(axes):
            sketch = self.sketch[axis]
            low, middle, high = (sketch[len(sketch) * tenth // 10] for tenth in (1, 5, 9))
            offset = self.rows[:, axis] - middle
            # Squashing keeps an outlier from crowding everyone else into one cell.
            squashed = offset / (np.abs(offset) + (high - low or 1.0))
            key |= np.take(spaced, ((squashed + 1) * (2**bits - 1) / 2).astype(int)) << shift
        return np.argsort(key)

    @cached_property
    def ordered(self) -> Floats:
        return self.rows.take(self.order, axis=0)

    @cached_property
    def boxes(self) -> Floats:
        """Boxes [node, low or high, axis] of a heap whose leaves are blocks of `ordered`."""
        return np.stack([heap(self.ordered, sign) for sign in (-1, 1)], axis=1)


class _Grouped(Points):
    """Rows whose last axis is a group. Any part of them keeps each group together too."""

    @cached_property
    def order(self) -> Ints:
        order = Points(self.rows[:, :-1], self.continuous[:-1]).order
        return order[np.argsort(self.rows[order, -1], kind="stable")]


def heap(ordered: Floats, sign: int) -> Floats:
    """The largest (sign 1) or least (−1) of each column under each node; node 1 is the root."""
    extreme, starts = np.maximum if sign > 0 else np.minimum, np.arange(0, len(ordered), LEAF)
    first = 1 << (len(starts) - 1).bit_length()
    bounds = np.full((2 * first, ordered.shape[1]), -sign * np.inf)
    bounds[first : first + len(starts)] = extreme.reduceat(ordered, starts)
    while first > 1:
        children = bounds[first : 2 * first]
        bounds[first // 2 : first] = extreme(children[::2], children[1::2])
        first //= 2
    return bounds


def add_by_label(labels: Ints, values: Floats, count: int) -> Floats:
    """The sum of the rows of `values` under each label."""
    from scipy.sparse import csc_array

    if 0 < values.size < 20_000 and values.shape[1] < 8:  # below the cost of building the matrix
        return np.column_stack([np.bincount(labels, column, count) for column in values.T])
    rows = len(labels)
    return csc_array((np.ones(rows), labels, np.arange(rows + 1)), shape=(count, rows)) @ values
