"""What a regressor's effect means: a slope, or a contrast between two of its values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npreg.common import Floats, Kind
from npreg.methods.regression.sandwich import Averages, Query, average
from npreg.methods.regression.smoother import MEAN, Smoother


@dataclass(frozen=True)
class Effect:
    """The slope along an axis; or, given `change`, the fit at its second value less its first."""

    axis: int
    change: tuple[float, float] | None = None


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


def average_effects(
    smoother: Smoother, rows: Floats, effects: Sequence[Effect], shares: Floats,
    noise: Floats | None,
) -> Averages:  # fmt: skip
    """Each effect's mean under each column of `shares`, effect by effect.

    Slopes are so noisy row by row that their spread must allow for the errors' variances, `noise`.
    """
    groups = shares.shape[1]
    slopes = [effect.axis for effect in effects if effect.change is None]
    of_slopes = average(smoother, rows, slopes, shares, noise) if slopes else None
    baseline: tuple[tuple[int, float], Averages] | None = None
    parts = []
    for effect in effects:
        if effect.change is None:
            assert of_slopes is not None
            first = slopes.index(effect.axis) * groups
            parts.append(of_slopes.take(slice(first, first + groups)))
            continue
        start, end = (replaced(rows, effect.axis, value) for value in effect.change)
        if baseline is None or baseline[0] != (effect.axis, effect.change[0]):
            baseline = (effect.axis, effect.change[0]), average(smoother, start, [MEAN], shares)
        parts.append(average(smoother, end, [MEAN], shares) - baseline[1])
    return Averages.join(parts)
