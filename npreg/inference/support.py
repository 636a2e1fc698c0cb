"""Where the sample has rows, jointly: what a nonparametric fit can and cannot speak of.

A level lacks support along a variable where so long a run of rows holds none of it that chance
is no explanation. Runs are sought along every other variable, and along the linear combination
that best tells the level from the rest, which is a propensity score in all but scale.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from npreg.bandwidths.findings import CHANCE
from npreg.common import Bools, Floats
from npreg.engine.points import Points
from npreg.smoothing.standardise import standardise

_MOST_SCORED_LEVELS = 20  # a factor with more has no score of its own, and enters none


class Support:
    """The joint support of these rows. A factor, or a number with two values, has levels."""

    def __init__(self, points: Points) -> None:
        self.points = points
        counts = [len(points.distinct(k)[0]) for k in range(len(points.continuous))]
        self.levelled = [k for k, c in enumerate(counts) if c == 2 or not points.continuous[k]]
        self._runs: dict[tuple[int, float], list[_Runs]] = {}

    def distance(self, rows: Floats, axis: int | None = None) -> Floats:
        """How far each row lies from any row at its level: in standard deviations, up to 1.

        It is 0 wherever the level has support. `axis` names one factor; by default all count.
        """
        distance = np.zeros(len(rows))
        for k in self.levelled if axis is None else [axis]:
            order = np.argsort(rows[:, k], kind="stable")
            levels, starts = np.unique(rows[order, k], return_index=True)
            for level, at in zip(levels.tolist(), np.split(order, starts[1:]), strict=True):
                for runs in self._long_runs(k, level):
                    found = runs.distance(self._score(rows[at], runs))
                    distance[at] = np.maximum(distance[at], found)
        return distance

    def outside(self, rows: Floats) -> Bools:
        """Rows whose level lacks support, or whose numbers lie further out than any row's."""
        centre, rotation, furthest = self._ellipsoid
        lengths = np.linalg.norm((rows[:, self._measured] - centre) @ rotation, axis=1)
        return (lengths > furthest * (1 + 1e-9)) | (self.distance(rows) > 0)

    @cached_property
    def _measured(self) -> list[int]:
        return [k for k in range(len(self.points.continuous)) if k not in self.levelled]

    @cached_property
    def _ellipsoid(self) -> tuple[Floats, Floats, float]:
        """The centre, the map to Mahalanobis coordinates, and the furthest row's distance."""
        numbers = self.points.rows[:, self._measured]
        whitened, centre, rotation = standardise(numbers, np.ones(len(numbers)))
        return centre, rotation, float(np.linalg.norm(whitened, axis=1).max())

    def _long_runs(self, axis: int, level: float) -> list["_Runs"]:
        if (axis, level) not in self._runs:
            members = self.points.rows[:, axis] == level
            found = self._all_runs(axis, members) if members.sum() > CHANCE / 2 else ()
            self._runs[axis, level] = [runs for runs in found if runs.any_long]
        return self._runs[axis, level]

    def _all_runs(self, axis: int, members: Bools) -> Iterator["_Runs"]:
        others = [k for k in range(len(self.points.continuous)) if k != axis]
        for k in others:
            yield _Runs(k, *self.points.distinct(k), members, k in self.levelled)
        if len(others) > 1 and len(self.points.distinct(axis)[0]) <= _MOST_SCORED_LEVELS:
            columns = self._columns(self.points.rows, axis)
            whitened, _, rotation = standardise(columns, np.ones(len(columns)))
            slopes = rotation @ (members @ whitened)
            values, codes = np.unique(columns @ slopes, return_inverse=True)
            # Each fitted slope makes a long run that much likelier by chance.
            yield _Runs((axis, slopes), values, codes, members, False, len(slopes))

    def _columns(self, rows: Floats, without: int) -> Floats:
        """The other variables as a model matrix."""
        columns = [np.empty((len(rows), 0))]
        for k, continuous in enumerate(self.points.continuous):
            levels = self.points.distinct(k)[0]
            if k != without and (continuous or len(levels) <= _MOST_SCORED_LEVELS):
                columns.append(rows[:, [k]] if continuous else rows[:, [k]] == levels[1:])
        return np.hstack(columns)

    def _score(self, rows: Floats, runs: "_Runs") -> Floats:
        if isinstance(runs.score, int):
            return rows[:, runs.score]
        without, slopes = runs.score
        return self._columns(rows, without) @ slopes


class _Runs:
    """The runs without a level along a score: an axis, or slopes on all axes but one.

    If the score's values are `cells`, they have no order, and each is a run of its own.
    """

    def __init__(
        self,
        score: int | tuple[int, Floats],
        values: Floats,
        codes: np.ndarray,
        members: Bools,
        cells: bool,
        fitted: int = 0,
    ) -> None:
        self.score, self.cells, counts = score, cells, np.bincount(codes)
        present = np.bincount(codes[members], minlength=len(values)) > 0
        # A run of k rows lacks the level with chance (1 − p)^k, and can start at any of its rows.
        surprise = math.log(members.sum()) + CHANCE / 2 + fitted
        longest = surprise / -math.log1p(-members.mean())
        if cells:
            self.lacking = values[~present & (counts > longest)]
            self.any_long = bool(len(self.lacking))
            return
        self.ends = np.concatenate([[-np.inf], values[present], [np.inf]])
        self.long = np.bincount(present.cumsum(), counts * ~present, len(self.ends) - 1) > longest
        self.any_long, self.sd = bool(self.long.any()), float(values[codes].std())

    def distance(self, scores: Floats) -> Floats:
        if self.cells:
            return np.isin(scores, self.lacking).astype(float)
        run = self.ends.searchsorted(scores) - 1
        nearest = np.minimum(scores - self.ends[run], self.ends[run + 1] - scores) / self.sd
        return np.where(self.long[run] & (nearest > 1e-9), np.minimum(nearest, 1.0), 0.0)
