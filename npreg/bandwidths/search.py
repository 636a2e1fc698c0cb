"""The one bandwidth search: scan, descend from the best points, then probe for better basins.

The scan runs on a subsample of a large data set, and its best optima are carried up to all
rows. Everything is deterministic, and nothing depends on the order of the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.optimize import minimize

from npreg.bandwidths.criterion import Criterion, CriterionFactory
from npreg.bandwidths.dimensions import Categorical
from npreg.common import Bools, Floats
from npreg.engine import parallel
from npreg.engine.sums import MOST_SECONDS, TooMuchWork, too_much_work
from npreg.sampling.sample import Sample

_SCAN_ROWS = 600
_STUBBORN_SECONDS = 0.02  # a pass this short can be repeated a hundred times over a kink
_LOOSE, _TIGHT = 1e-5, 1e-9  # gains per step, relative to the criterion, at which descents stop


@dataclass(frozen=True)
class Trial:
    """`loss` is the criterion, negated if it is to be maximised."""

    loss: float
    point: Floats
    converged: bool = True


@dataclass(frozen=True)
class Optimum:
    values: Floats
    converged: bool


class Surface:
    """A criterion as a loss over the search's coordinates, within `limits` by parameter."""

    def __init__(
        self, criterion: Criterion, limits: Mapping[int, tuple[float, float]], rate: float
    ) -> None:
        self.criterion, self.parameters = criterion, criterion.parameters
        self.ranges = np.array([limits.get(k) or p.limits() for k, p in enumerate(self.parameters)])
        ends = [
            [p.coordinate(end) for end in pair]
            for p, pair in zip(self.parameters, self.ranges, strict=True)
        ]
        self.low, self.high = np.sort(ends, axis=1).T
        self.free: list[int] = np.flatnonzero(self.low < self.high).tolist()
        self.scale = len(criterion.sample) ** (-1 / rate)
        self.seconds = criterion.seconds(self.values(self.start(1.0)))
        self._losses: dict[bytes, float] = {}

    def point(self, values: Floats | list[float]) -> Floats:
        inside = np.clip(values, *self.ranges.T).tolist()
        return np.array([p.coordinate(v) for p, v in zip(self.parameters, inside, strict=True)])

    def start(self, factors: Floats | float) -> Floats:
        """The point at these multiples of the reference bandwidths."""
        scales = np.broadcast_to(factors * self.scale, len(self.parameters))
        return self.point([p.start(s) for p, s in zip(self.parameters, scales, strict=True)])

    def values(self, point: Floats) -> Floats:
        return self._values_and_slopes(point)[0]

    def _values_and_slopes(self, point: Floats) -> Floats:
        return np.array(
            [p.value(t) for p, t in zip(self.parameters, point.tolist(), strict=True)]
        ).T

    def evaluate(self, point: Floats) -> tuple[float, Callable[[], Floats]]:
        values, slopes = self._values_and_slopes(point)
        sign = -1 if self.criterion.maximise else 1
        try:
            value, gradient = self.criterion(values)
        except TooMuchWork:
            value = math.nan
        loss = sign * value if math.isfinite(value) else math.inf
        return loss, lambda: sign * slopes * gradient()

    def loss(self, point: Floats) -> float:
        if (key := point.tobytes()) not in self._losses:
            self._losses[key] = self.evaluate(point)[0]
        return self._losses[key]

    def ranked(self, points: list[Floats]) -> list[Trial]:
        points = list({point.tobytes(): point for point in points}.values())
        tasks = [partial(self.loss, point) for point in points]
        # Longer passes share the cores among their own sums.
        seconds = self.seconds * len(points) if self.seconds < 5e-3 else 0.0
        found = map(Trial, parallel.share(tasks, seconds), points)
        return sorted((each for each in found if each.loss < math.inf), key=_by_loss)

    def steepest(self, point: Floats, slope: Floats) -> float:
        """The largest slope down which there is room to move."""
        return float(np.abs(slope[~self.blocked(point, slope)]).max(initial=0.0))

    def blocked(self, point: Floats, slope: Floats) -> Bools:
        return np.where(slope > 0, point - self.low, self.high - point) <= 1e-9

    def unit(self, loss: float) -> float:
        return self.criterion.unit(loss) or 1.0


def search(
    factory: CriterionFactory,
    sample: Sample,
    *,
    rate: float,
    nmulti: int | None,
    seed: int,
    limits: Mapping[int, tuple[float, float]] | None = None,
    start: Floats | None = None,
) -> Optimum:
    """The parameters that optimise a criterion; bandwidths shrink as n^(−1/rate).

    `limits` narrows or fixes some parameters. From a given `start` the search is only local.
    """
    full = Surface(factory(sample), limits or {}, rate)
    if full.seconds > MOST_SECONDS / 10:  # a search makes a hundred passes or so
        raise too_much_work(sample.held_out, full.seconds, MOST_SECONDS / 10)
    if not len(full.free):
        return Optimum(full.ranges[:, 0], True)
    if start is not None:
        tolerance = _loose(full) if parallel.current().rough else _TIGHT
        best = _descend(full, full.point(start), tolerance)
        return Optimum(full.values(best.point), best.converged)

    rng, sizes = np.random.default_rng(seed), _subsample_sizes(len(sample))
    shuffled = np.argsort(sample.twins)[rng.permutation(len(sample))] if sizes else np.arange(0)
    stages = [Surface(factory(sample.take(shuffled[:size])), limits or {}, rate) for size in sizes]
    stages[1:] = [stage for stage in stages[1:] if stage.seconds < full.seconds / 4]
    stages.append(Surface(full.criterion, limits or {}, rate))
    with parallel.progress_bar("Bandwidth search", len(stages) + 1) as advance:
        with parallel.working(rough=True):
            optima = _explore(stages[0], nmulti, rng)
            advance()
            for smaller, surface in pairwise(stages):
                carried = _carry_up(optima, smaller, surface, thorough=nmulti is not None)
                optima = carried or _explore(surface, nmulti, rng)
                advance()
        best = _polish(full, optima)
    return Optimum(full.values(best.point), best.converged)


def _by_loss(optimum: Trial) -> float:
    return optimum.loss


def _subsample_sizes(rows: int) -> list[int]:
    if rows < 1.5 * _SCAN_ROWS:
        return []
    return [
        size
        for size in (_SCAN_ROWS, 10 * _SCAN_ROWS, 100 * _SCAN_ROWS)
        if size == _SCAN_ROWS or 5 * size <= rows
    ]


def _explore(surface: Surface, nmulti: int | None, rng: np.random.Generator) -> list[Trial]:
    """Local optima, best first, from a scan along the diagonal and around it."""
    count = len(surface.free)
    steps = np.arange(-5, 4.1, 0.5 if count == 1 else 1.0)
    points = [surface.start(2.0**step) for step in steps] + [surface.start(1e9)]
    if count > 1:
        size = min(6 * count, 60) + 2 * (nmulti or 0)
        strata = rng.permuted(np.tile(np.linspace(-2.5, 4, size), (len(surface.low), 1)), axis=1)
        points += [surface.start(2.0**steps) for steps in strata.T]
    scanned = surface.ranked(points)
    if not scanned:
        raise ValueError(
            "The selection criterion is undefined at every bandwidth tried. There may be too "
            "few rows for this model; give bws, or use a simpler one."
        )
    starts = _apart(scanned, 0.6)[: nmulti or min(count + 1, 4)]
    optima = _probe(surface, _descend_all(surface, starts), thorough=True)
    # A constant response, or windows that are all empty, can only tie with the smoothest fit.
    widest, least = surface.start(1e9), optima[0].loss
    tied = surface.loss(widest) <= least + 1e-8 * surface.unit(least)
    return [Trial(surface.loss(widest), widest)] if tied else optima


def _carry_up(
    optima: list[Trial], smaller: Surface, surface: Surface, thorough: bool
) -> list[Trial]:
    """Optima on more rows, from those on fewer and from a scan for structure that they missed.

    There are none if the further rows make the criterion undefined at all of these points.
    """
    shrink = math.log(smaller.scale / surface.scale)
    points = []
    for optimum in optima[: None if thorough else 3]:
        values = smaller.values(optimum.point)
        ratios = [p.start(1.0) / p.start(math.exp(shrink)) for p in surface.parameters]
        at_top = values > 0.99 * smaller.ranges[:, 1]
        points.append(surface.point(np.where(at_top, values, values * ratios)))
    points += [surface.start(2.0**step) for step in (-4, -2, 0)]
    starts = _apart(surface.ranked(points), 0.6)[: len(optima) if thorough else 1]
    return starts and _probe(surface, _descend_all(surface, starts), thorough=False)


def _apart(optima: list[Trial], distance: float) -> list[Trial]:
    """The best of each cluster of nearby points."""
    kept: list[Trial] = []
    for optimum in sorted(optima, key=_by_loss):
        if all(np.abs(optimum.point - other.point).max() > distance for other in kept):
            kept.append(optimum)
    return kept


def _loose(surface: Surface) -> float:
    return min(max(0.03 / len(surface.criterion.sample), _LOOSE / 30), _LOOSE)


def _descend_all(surface: Surface, starts: list[Trial]) -> list[Trial]:
    tasks = [partial(_descend, surface, start.point, _loose(surface)) for start in starts]
    return _apart(list(parallel.run(tasks, 30 * surface.seconds * len(tasks), "Restarts")), 0.1)


def _probe(surface: Surface, optima: list[Trial], thorough: bool) -> list[Trial]:
    """Move one variable of the best optimum at a time, to its ends and across its range."""
    steps = [-7, -3, -2, -1, 0, 1, 2.5, 30] if thorough else [-2.5, 0, 30]
    lines = np.array([surface.start(2.0**step) for step in steps])
    if surface.seconds < _STUBBORN_SECONDS:  # λ = 0 can have a basin of its own
        factors = [isinstance(parameter, Categorical) for parameter in surface.parameters]
        lines = np.vstack([lines, np.where(factors, surface.low, lines[0])])
    for _ in range(4):
        best, starts = optima[0], []
        for k in surface.free:
            far = [t for t in lines[:, k] if abs(t - best.point[k]) > 0.2]
            line = surface.ranked(
                [np.where(np.arange(len(best.point)) == k, t, best.point) for t in far]
            )
            starts += _valleys([*line, best], k, best)
        # A valley a little above the best may fall below it once the others adjust.
        margin = surface.unit(best.loss) * (8 if thorough else 2) / len(surface.criterion.sample)
        starts = sorted((s for s in starts if s.loss < best.loss + margin), key=_by_loss)
        optima = _apart(optima + _descend_all(surface, starts[: 2 if thorough else 1]), 0.1)
        if optima[0].loss > best.loss - 10 * _loose(surface) * surface.unit(best.loss):
            break
    return optima


def _valleys(line: list[Trial], k: int, known: Trial) -> list[Trial]:
    """The points of a line that are lower than both neighbours, except the one already known."""
    line = sorted(line, key=lambda optimum: optimum.point[k])
    losses = [math.inf, *(optimum.loss for optimum in line), math.inf]
    lower = (losses[i + 1] < min(losses[i], losses[i + 2]) for i in range(len(line)))
    return [each for each, low in zip(line, lower, strict=True) if low and each is not known]


def _polish(surface: Surface, optima: list[Trial]) -> Trial:
    """Finish the best optimum, and any that it has not clearly beaten, at full accuracy."""
    margin = 20 * _loose(surface) * surface.unit(optima[0].loss)
    close = [optimum for optimum in optima[:2] if optimum.loss <= optima[0].loss + margin]
    best = min((_descend(surface, each.point, _TIGHT, 0.02) for each in close), key=_by_loss)
    if any(parameter.kinked for parameter in surface.parameters):
        return _compass(surface, best, 0.2, 1e-3)
    if surface.seconds < _STUBBORN_SECONDS:
        # A descent also stalls at a kink, such as where a near-singular local design fades out.
        loss, gradient = surface.evaluate(best.point)
        if surface.steepest(best.point, gradient()) > 3e-4 * surface.unit(loss):
            return _compass(surface, best, 0.1, 1e-3)
    return best


def _descend(surface: Surface, point: Floats, tolerance: float, step: float = 0.4) -> Trial:
    """L-BFGS-B from a point, with a first step of about `step`."""
    if not all(surface.parameters[k].differentiable for k in surface.free):
        return _compass(surface, Trial(surface.loss(point), point), step, 0.02)
    point = np.clip(point, surface.low, surface.high)
    first_loss, gradient = surface.evaluate(point)
    best = Trial(first_loss, point)
    if first_loss == math.inf:
        return best
    first_slope = gradient()
    del gradient  # it holds the sums
    steepest = surface.steepest(point, first_slope)
    if not steepest * step > 1e-3 * tolerance * surface.unit(first_loss):
        return best
    scale = step / steepest

    def scaled(trial: Floats, slope: Floats) -> Floats:
        # Against λ = 0 a slope can be huge, and its changes would pass for curvature.
        slope = scale * slope
        return np.where(surface.blocked(trial, slope), np.clip(slope, -step, step), slope)

    def objective(trial: Floats) -> tuple[float, Floats]:
        nonlocal best
        if (trial == point).all():
            return 0.0, scaled(point, first_slope)
        if np.abs(trial - best.point).max() < math.sqrt(tolerance) / 2:
            raise StopIteration  # a step this short cannot gain the tolerance
        loss, gradient = surface.evaluate(trial)
        if loss < best.loss:
            best = Trial(loss, trial.copy())
        if loss == math.inf:  # a wall that the line search can back away from
            return step, (trial - best.point) * 10
        return scale * (loss - first_loss), scaled(trial, gradient())

    least_gain = scale * tolerance * surface.unit(first_loss)
    options = {"ftol": least_gain, "gtol": least_gain, "maxfun": 300, "maxls": 8, "maxcor": 20}
    bounds = list(zip(surface.low, surface.high, strict=True))
    with suppress(StopIteration):
        run = minimize(
            objective, point, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return Trial(best.loss, best.point, converged=run.status != 1)
    return best


def _compass(surface: Surface, best: Trial, step: float, least_step: float) -> Trial:
    """Try each coordinate up and down, halving the step when none helps: for kinks and integers."""
    for _ in range(200):
        before = best
        for k in surface.free:
            for direction in (step, -step):
                trial = best.point.copy()
                trial[k] = min(max(trial[k] + direction, surface.low[k]), surface.high[k])
                if (loss := surface.loss(trial)) < best.loss:
                    best = Trial(loss, trial)
                    break
        if best.loss > before.loss - _TIGHT * surface.unit(before.loss):
            step /= 2
            if step < least_step:
                return best
    return Trial(best.loss, best.point, converged=False)
