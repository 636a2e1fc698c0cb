"""What a smoother can be asked at rows: a fit, a slope, or a difference between two fits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npreg.common import Floats, Ints, Kind
from npreg.smoothing.smoother import MEAN, Smoother, distinct_blocks


@dataclass(frozen=True)
class Query:
    """One output of a smoother at `rows`; or the fit there, less the fit at `baseline`."""

    rows: Floats
    output: int = MEAN
    baseline: Floats | None = None

    def take(self, index: Ints | slice) -> Query:
        """The same query at some of its rows."""
        baseline = None if self.baseline is None else self.baseline[index]
        return Query(self.rows[index], self.output, baseline)

    def parts(self) -> list[tuple[int, Floats]]:
        """The signs and rows of the one or two evaluations that add up to the answer."""
        if self.baseline is None:
            return [(1, self.rows)]
        return [(1, self.rows), (-1, self.baseline)]


def evaluate(smoother: Smoother, rows: Floats, outputs: Sequence[int]) -> Floats:
    """Outputs at any number of rows, as [row, output]."""
    distinct, places, blocks = distinct_blocks(smoother, rows)
    if len(blocks) == 1:  # unsliced, so that the smoother can recognise the sample's own array
        return smoother.at(distinct, outputs).values[places]
    parts = [smoother.at(distinct[block], outputs).values for block in blocks]
    return np.concatenate([np.empty((0, len(outputs))), *parts])[places]


def answer(smoother: Smoother, query: Query) -> Floats:
    """The estimate that the query asks for, at each of its rows."""
    parts = [sign * evaluate(smoother, rows, [query.output])[:, 0] for sign, rows in query.parts()]
    return np.sum(parts, axis=0)


def replaced(rows: Floats, axis: int, value: Floats | float) -> Floats:
    """A copy of the rows with one variable set to this value."""
    changed = rows.copy()
    changed[:, axis] = value
    return changed


def gradient_query(rows: Floats, axis: int, kind: Kind) -> Query:
    """The query for one variable's gradient, as np defines it.

    For a continuous variable that is the slope. For an unordered factor it is the fit at the row's
    level less that at the first. For an ordered one it is the step up from the level below, or at
    the lowest level the step to the next.
    """
    if kind == "continuous":
        return Query(rows, axis)
    if kind == "unordered":
        return Query(rows, MEAN, replaced(rows, axis, 0))
    upper = np.maximum(rows[:, axis], 1)
    return Query(replaced(rows, axis, upper), MEAN, replaced(rows, axis, upper - 1))
