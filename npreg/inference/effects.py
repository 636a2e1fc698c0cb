"""What a regressor's effect means: a slope, a step to the nearest value, or a contrast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.inference.averages import Averages, RowSums, as_averages, average, sum_over_rows
from npreg.smoothing.queries import replaced
from npreg.smoothing.smoother import MEAN, Smoother

_BOTH_SIDES = 2.1  # so that a gap twice as long as the other counts, whatever the rounding


@dataclass(frozen=True, eq=False)
class Summand:
    """An output of a smoother at some rows, times a factor for each row (None for 1).

    With `fixed`, an axis and a value, the rows are taken with that axis set to that value.
    """

    rows: Floats
    output: int = MEAN
    factors: Floats | None = None
    fixed: tuple[int, float] | None = None

    @property
    def at(self) -> Floats:
        return replaced(self.rows, *self.fixed) if self.fixed else self.rows

    def take(self, index: Ints) -> Summand:
        factors = None if self.factors is None else self.factors[index]
        return Summand(self.rows[index], self.output, factors, self.fixed)


@dataclass(frozen=True, eq=False)
class Quantity:
    """What is averaged over the sample: at each row the sum of `parts`, less any `baseline`."""

    parts: Sequence[Summand]
    baseline: Summand | None = None

    def take(self, index: Ints) -> Quantity:
        baseline = self.baseline and self.baseline.take(index)
        return Quantity([part.take(index) for part in self.parts], baseline)

    @property
    def plain_slope(self) -> Summand | None:
        """Its one part, if that is an unscaled slope."""
        first = self.parts[0]
        plain = len(self.parts) == 1 and first.factors is None and first.output != MEAN
        return first if plain else None


def gaps_beside(values: Floats, points: Floats, least: float = 0.0) -> tuple[Floats, Floats]:
    """From each point to the nearest sorted value over `least` away: below it, and above it."""
    padded = np.concatenate([[-np.inf], values, [np.inf]])
    below = padded.searchsorted(points - least) - 1
    above = padded.searchsorted(points + least, "right")
    return points - padded[below], padded[above] - points


class Steps(NamedTuple):
    """The rows at which the data hold no derivative along an axis, and their shortest step."""

    rows: Bools
    least: float = 0.0


def slope_parts(
    rows: Floats, axis: int, factors: Floats | None, values: Floats, steps: Steps
) -> list[Summand]:
    """The slope along an axis with these sorted values, times `factors`.

    At the rows of `steps` it is the step to the nearest value, per unit. If the value on the other
    side is not much further, it is the mean of both steps.
    """
    if not steps.rows.any():
        return [Summand(rows, axis, factors)]
    below, above = gaps_beside(values, rows[:, axis], steps.least)
    isolated = steps.rows & np.isfinite(np.minimum(below, above))
    factors = np.ones(len(rows)) if factors is None else factors
    down, up = isolated & (below < _BOTH_SIDES * above), isolated & (above < _BOTH_SIDES * below)
    share = factors / np.maximum(1.0 * down + up, 1)
    parts = [Summand(rows, axis, factors * ~isolated)]
    for stepping, move in (down, -below), (up, above):
        if stepping.any():
            beside = replaced(rows, axis, rows[:, axis] + np.where(stepping, move, 0.0))
            per_unit = stepping * share / move
            parts += [Summand(beside, MEAN, per_unit), Summand(rows, MEAN, -per_unit)]
    return parts


def average_quantities(
    smoother: Smoother, quantities: Sequence[Quantity], shares: Floats, noise: Floats | None
) -> Averages:
    """Each quantity's mean under each column of `shares`, quantity by quantity.

    Slopes are so noisy row by row that their spread must allow for the errors' variances, `noise`.
    The plain slopes among them must be at the same rows, so that one pass serves them all.
    """
    groups = shares.shape[1]
    slopes = [part for quantity in quantities if (part := quantity.plain_slope)]
    outputs = [part.output for part in slopes]
    of_slopes = average(smoother, slopes[0].rows, outputs, shares, noise) if slopes else None
    baseline: tuple[tuple[int, float] | None, Averages] | None = None
    found = []
    for quantity in quantities:
        if of_slopes is not None and (slope := quantity.plain_slope):
            first = outputs.index(slope.output) * groups
            found.append(of_slopes.take(slice(first, first + groups)))
            continue
        found.append(_average_of_sum(smoother, quantity.parts, shares, noise))
        if start := quantity.baseline:
            if baseline is None or start.fixed is None or baseline[0] != start.fixed:
                baseline = start.fixed, average(smoother, start.at, [MEAN], shares)
            found[-1] = found[-1] - baseline[1]
    return Averages.join(found)


def _average_of_sum(
    smoother: Smoother, parts: Sequence[Summand], shares: Floats, noise: Floats | None
) -> Averages:
    # The noise of several slopes is correlated, so it is left in the spread.
    noisy = [part for part in parts if part.output != MEAN]
    values, variances = np.zeros((2, len(shares), 1))
    weights = np.zeros((len(smoother.sample), 1, shares.shape[1]))
    for part in parts:
        factors = np.ones((len(shares), 1)) if part.factors is None else part.factors[:, None]
        if not factors.any():
            continue
        used = slice(None) if factors.all() else np.flatnonzero(factors)
        own_noise = noise if noisy == [part] else None
        rows = part.at if factors.all() else part.at[used]
        sums = sum_over_rows(smoother, rows, [part.output], (shares * factors)[used], own_noise)
        values[used] += factors[used] * sums.values
        variances[used] += factors[used] ** 2 * sums.variances
        weights += sums.weights
    return as_averages(RowSums(values, variances, weights), shares)
