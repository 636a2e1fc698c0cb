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

# A step counts if its gap is less than this many times the gap on the other side. It is over 2 so
# that a gap twice as long counts whatever the rounding.
_BOTH_SIDES = 2.1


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
        """The rows at which the smoother is evaluated."""
        return replaced(self.rows, *self.fixed) if self.fixed else self.rows

    def take(self, index: Ints) -> Summand:
        """The same summand on some of its rows."""
        factors = None if self.factors is None else self.factors[index]
        return Summand(self.rows[index], self.output, factors, self.fixed)


@dataclass(frozen=True, eq=False)
class Quantity:
    """What is averaged over the sample: at each row the sum of `parts`, less any `baseline`."""

    parts: Sequence[Summand]
    baseline: Summand | None = None

    def take(self, index: Ints) -> Quantity:
        """The same quantity on some of its rows."""
        baseline = None if self.baseline is None else self.baseline.take(index)
        return Quantity([part.take(index) for part in self.parts], baseline)

    @property
    def plain_slope(self) -> Summand | None:
        """Its one part, if that is an unscaled slope."""
        first = self.parts[0]
        plain = len(self.parts) == 1 and first.factors is None and first.output != MEAN
        return first if plain else None


def gaps_beside(values: Floats, points: Floats, least: float = 0.0) -> tuple[Floats, Floats]:
    """The distances from each point to the nearest of the sorted `values` below it, and above it.

    Values within `least` of the point do not count. A side with none is infinitely far.
    """
    padded = np.concatenate([[-np.inf], values, [np.inf]])
    previous = padded.searchsorted(points - least) - 1
    following = padded.searchsorted(points + least, "right")
    return points - padded[previous], padded[following] - points


class Steps(NamedTuple):
    """The rows at which the data hold no derivative along an axis, and their shortest step."""

    rows: Bools
    least: float = 0.0


def slope_parts(
    rows: Floats, axis: int, factors: Floats | None, values: Floats, steps: Steps
) -> list[Summand]:
    """Summands that add up to `factors` times the slope along an axis with these sorted values.

    At the rows of `steps` it is the step to the nearest value, per unit. If the value on the other
    side is not much further, it is the mean of both steps.
    """
    if not steps.rows.any():
        return [Summand(rows, axis, factors)]
    gap_down, gap_up = gaps_beside(values, rows[:, axis], steps.least)
    isolated = steps.rows & np.isfinite(np.minimum(gap_down, gap_up))
    if factors is None:
        factors = np.ones(len(rows))
    steps_down = isolated & (gap_down < _BOTH_SIDES * gap_up)
    steps_up = isolated & (gap_up < _BOTH_SIDES * gap_down)
    share = np.where(steps_down & steps_up, factors / 2, factors)
    parts = [Summand(rows, axis, factors * ~isolated)]
    for stepping, move in (steps_down, -gap_down), (steps_up, gap_up):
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
    slopes = [quantity.plain_slope for quantity in quantities if quantity.plain_slope]
    outputs = [slope.output for slope in slopes]
    of_slopes = average(smoother, slopes[0].rows, outputs, shares, noise) if slopes else None
    # A factor's contrasts come in a row and share a baseline, so the latest one is kept.
    of_baseline: Averages | None = None
    latest_fixed: tuple[int, float] | None = None
    averages = []
    for quantity in quantities:
        slope, baseline = quantity.plain_slope, quantity.baseline
        if of_slopes is not None and slope is not None:
            first = outputs.index(slope.output) * groups
            averages.append(of_slopes.take(slice(first, first + groups)))
            continue
        of_quantity = _average_of_sum(smoother, quantity.parts, shares, noise)
        if baseline is not None:
            if of_baseline is None or baseline.fixed is None or baseline.fixed != latest_fixed:
                of_baseline = average(smoother, baseline.at, [MEAN], shares)
                latest_fixed = baseline.fixed
            of_quantity = of_quantity - of_baseline
        averages.append(of_quantity)
    return Averages.join(averages)


def _average_of_sum(
    smoother: Smoother, parts: Sequence[Summand], shares: Floats, noise: Floats | None
) -> Averages:
    """The mean of the sum of these parts, under each column of `shares`."""
    slopes = [part for part in parts if part.output != MEAN]
    values = np.zeros((len(shares), 1))
    variances = np.zeros((len(shares), 1))
    weights = np.zeros((len(smoother.sample), 1, shares.shape[1]))
    for part in parts:
        factors = np.ones((len(shares), 1)) if part.factors is None else part.factors[:, None]
        if not factors.any():
            continue
        rows = part.at
        used: Ints | slice = slice(None)
        if not factors.all():
            used = np.flatnonzero(factors)
            rows = rows[used]
        # The noise of several slopes is correlated, so only a lone slope's leaves the spread.
        part_noise = noise if slopes == [part] else None
        sums = sum_over_rows(smoother, rows, [part.output], (shares * factors)[used], part_noise)
        values[used] += factors[used] * sums.values
        variances[used] += factors[used] ** 2 * sums.variances
        weights += sums.weights
    return as_averages(RowSums(values, variances, weights), shares)
