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
        baseline = None if self.baseline is None else self.baseline[index]
        return Query(self.rows[index], self.output, baseline)

    def parts(self) -> list[tuple[int, Floats]]:
        return [(1, self.rows)] + ([] if self.baseline is None else [(-1, self.baseline)])


def evaluate(smoother: Smoother, rows: Floats, outputs: Sequence[int]) -> Floats:
    """Outputs at any number of rows, as [row, output]."""
    distinct, places, blocks = distinct_blocks(smoother, rows)
    if len(blocks) == 1:
        return smoother.at(distinct, outputs).values[places]
    parts = [smoother.at(distinct[block], outputs).values for block in blocks]
    return np.concatenate([np.empty((0, len(outputs))), *parts])[places]


def answer(smoother: Smoother, query: Query) -> Floats:
    parts = [sign * evaluate(smoother, rows, [query.output])[:, 0] for sign, rows in query.parts()]
    return np.sum(parts, axis=0)


def replaced(rows: Floats, axis: int, value: Floats | float) -> Floats:
    changed = rows.copy()
    changed[:, axis] = value
    return changed


def gradient_query(rows: Floats, axis: int, kind: Kind) -> Query:
    """np's gradients: a slope, a level less the first, or an ordered level less the one below."""
    if kind == "continuous":
        return Query(rows, axis)
    if kind == "unordered":
        return Query(rows, MEAN, replaced(rows, axis, 0))
    upper = np.maximum(rows[:, axis], 1)
    return Query(replaced(rows, axis, upper), MEAN, replaced(rows, axis, upper - 1))
