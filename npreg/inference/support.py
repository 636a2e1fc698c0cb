"""Where the sample has rows, jointly: what a nonparametric fit can and cannot speak of.

A level lacks support along a variable where so long a run of rows holds none of it that chance
is no explanation. Runs are sought along every other variable, and along the linear combination
that best tells the level from the rest, which is a propensity score in all but scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npreg.bandwidths.findings import CRITICAL_LR
from npreg.common import Bools, Floats, Ints
from npreg.engine.points import Points
from npreg.smoothing.standardise import standardise

_MOST_SCORED_LEVELS = 20  # a factor with more has no score of its own, and enters none
_LOG_CHANCE = (
    CRITICAL_LR / 2
)  # as a log likelihood ratio: chance explains no run rarer than exp(−this)
_ROUNDING = 1e-9  # relative; so that a row of the sample never counts as lying beyond itself


class _Ellipsoid(NamedTuple):
    """The least ellipsoid of constant Mahalanobis distance that holds all the rows."""

    centre: Floats
    transform: Floats  # from centred rows to Mahalanobis coordinates
    radius: float


class _PropensityScore(NamedTuple):
    """The linear combination of the other variables that best predicts a level of `axis`."""

    axis: int
    slopes: Floats


class Support:
    """The joint support of these rows. A factor, or a number with two values, has levels."""

    def __init__(self, points: Points) -> None:
        self.points = points
        self._discrete: list[int] = []  # the axes that have levels
        self._continuous: list[int] = []
        for k, continuous in enumerate(points.continuous):
            if continuous and len(self._levels(k)) != 2:
                self._continuous.append(k)
            else:
                self._discrete.append(k)
        self._runs: dict[tuple[int, float], list[_Runs]] = {}

    def distance(self, rows: Floats, axis: int | None = None) -> Floats:
        """How far each row lies from any row at its level: in standard deviations, up to 1.

        It is 0 wherever the level has support. `axis` names one factor; by default all count.
        """
        distance = np.zeros(len(rows))
        for k in self._discrete if axis is None else [axis]:
            order = np.argsort(rows[:, k], kind="stable")
            levels, starts = np.unique(rows[order, k], return_index=True)
            for level, at_level in zip(levels.tolist(), np.split(order, starts[1:]), strict=True):
                for runs in self._long_runs(k, level):
                    along_score = runs.distance(self._scores(rows[at_level], runs.score))
                    distance[at_level] = np.maximum(distance[at_level], along_score)
        return distance

    def outside(self, rows: Floats) -> Bools:
        """Rows whose level lacks support, or whose numbers lie further out than any row's."""
        centre, transform, radius = self._ellipsoid
        mahalanobis = np.linalg.norm((rows[:, self._continuous] - centre) @ transform, axis=1)
        return (mahalanobis > radius * (1 + _ROUNDING)) | (self.distance(rows) > 0)

    def _levels(self, axis: int) -> Floats:
        values, _ = self.points.distinct(axis)
        return values

    @cached_property
    def _ellipsoid(self) -> _Ellipsoid:
        numbers = self.points.rows[:, self._continuous]
        whitened, centre, transform = standardise(numbers, np.ones(len(numbers)))
        return _Ellipsoid(centre, transform, float(np.linalg.norm(whitened, axis=1).max()))

    def _long_runs(self, axis: int, level: float) -> list[_Runs]:
        """The runs along each score on which some run without this level is too long."""
        if (axis, level) not in self._runs:
            members = self.points.rows[:, axis] == level
            long_runs = []
            if members.sum() > _LOG_CHANCE:  # a rarer level could be missing anywhere by chance
                long_runs = [runs for runs in self._all_runs(axis, members) if runs.any_long]
            self._runs[axis, level] = long_runs
        return self._runs[axis, level]

    def _all_runs(self, axis: int, members: Bools) -> Iterator[_Runs]:
        """The runs without `members` along each other axis, and along their propensity score."""
        others = [k for k in range(len(self.points.continuous)) if k != axis]
        for k in others:
            values, codes = self.points.distinct(k)
            yield _Runs(k, values, codes, members, unordered=k in self._discrete)
        if len(others) > 1 and len(self._levels(axis)) <= _MOST_SCORED_LEVELS:
            columns = self._model_matrix(self.points.rows, without=axis)
            whitened, _, transform = standardise(columns, np.ones(len(columns)))
            slopes = transform @ (members @ whitened)
            values, codes = np.unique(columns @ slopes, return_inverse=True)
            yield _Runs(_PropensityScore(axis, slopes), values, codes, members, unordered=False)

    def _model_matrix(self, rows: Floats, without: int) -> Floats:
        """The other variables as columns, with dummies for the factors."""
        columns: list[Floats | Bools] = [np.empty((len(rows), 0))]
        for k, continuous in enumerate(self.points.continuous):
            if k == without:
                continue
            if continuous:
                columns.append(rows[:, [k]])
            elif len(self._levels(k)) <= _MOST_SCORED_LEVELS:
                columns.append(rows[:, [k]] == self._levels(k)[1:])
        return np.hstack(columns)

    def _scores(self, rows: Floats, score: int | _PropensityScore) -> Floats:
        """The value at each row of an axis, or of a propensity score."""
        if isinstance(score, int):
            return rows[:, score]
        return self._model_matrix(rows, without=score.axis) @ score.slopes


class _Runs:
    """The runs of rows that lack a level, along a score: an axis or a propensity score.

    `values` are the score's sorted distinct values, `codes` each row's place among them, and
    `members` the rows at the level. If the values are `unordered`, each is a run of its own.
    """

    def __init__(
        self,
        score: int | _PropensityScore,
        values: Floats,
        codes: Ints,
        members: Bools,
        unordered: bool,
    ) -> None:
        self.score = score
        self.unordered = unordered
        counts = np.bincount(codes)
        present = np.bincount(codes[members], minlength=len(values)) > 0
        # A run of k rows lacks the level with chance (1 − p)^k, and can start after any member.
        surprise = math.log(members.sum()) + _LOG_CHANCE
        if isinstance(score, _PropensityScore):
            surprise += len(score.slopes)  # each fitted slope makes a long run likelier by chance
        longest_by_chance = surprise / -math.log1p(-members.mean())
        if unordered:
            self.lacking = values[~present & (counts > longest_by_chance)]
            self.any_long = bool(len(self.lacking))
            return
        # Run r lies between ends[r] and ends[r + 1].
        self.ends = np.concatenate([[-np.inf], values[present], [np.inf]])
        lengths = np.bincount(present.cumsum(), counts * ~present, len(self.ends) - 1)
        self.long = lengths > longest_by_chance
        self.any_long = bool(self.long.any())
        self.sd = float(values[codes].std())

    def distance(self, scores: Floats) -> Floats:
        """How deep each score lies in a long run, in standard deviations up to 1; else 0."""
        if self.unordered:
            return np.isin(scores, self.lacking).astype(float)
        run = self.ends.searchsorted(scores) - 1
        nearest = np.minimum(scores - self.ends[run], self.ends[run + 1] - scores) / self.sd
        return np.where(self.long[run] & (nearest > _ROUNDING), np.minimum(nearest, 1.0), 0.0)
