"""The bandwidth search, which minimises a criterion that may have several local optima.

1. Scan: evaluate the criterion at multiples of the reference bandwidths.
2. Descend: run a local optimiser from the best few of those points.
3. Probe: move one parameter at a time across its range, and descend from any promising valley.
4. Polish: finish the best optimum at full accuracy.

A large data set is scanned on a subsample, and the best optima are carried up to all rows.
Everything is deterministic, and nothing depends on the order of the rows.

Two scales are in use. *Values* are the parameters as reported: h, λ and so on. A *point* holds
their search coordinates, which are roughly logarithms (see `Parameter`). Steps and distances are
in coordinates, so a step of 0.1 changes a small bandwidth by about 10%.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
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

Limits = Mapping[int, tuple[float, float]]
"""The least and greatest value allowed for some parameters, by their position."""

# Unless a reason is given, the settings below are judgements. They trade the number of
# evaluations of the criterion against the risk of missing its best optimum.

# Time. These are the estimated seconds of one evaluation, and never measured ones.
_MOST_EVALUATION_SECONDS = MOST_SECONDS / 10  # a search makes a hundred evaluations or so
_CHEAP_SECONDS = 0.02  # below this, a hundred extra evaluations are affordable
_SINGLE_CORE_SECONDS = 5e-3  # longer evaluations share the cores among their own sums
_EVALUATIONS_PER_DESCENT = 30  # a guess, used only to schedule parallel work

# Subsamples.
_SCAN_ROWS = 600  # few enough that a hundred evaluations are quick
_FEWEST_ROWS_TO_SUBSAMPLE = 1.5 * _SCAN_ROWS  # on fewer, a subsample would save little
_INTERMEDIATE_ROWS = (10 * _SCAN_ROWS, 100 * _SCAN_ROWS)
_LEAST_ROW_SAVING = 5  # an intermediate subsample has at most a fifth of the rows,
_LEAST_TIME_SAVING = 4  # and takes under a quarter of the time
_OPTIMA_CARRIED = 3  # from one subsample to the next, unless nmulti is given
_NEAR_UPPER_LIMIT = 0.99  # a value above this share of its limit counts as at the limit

# The scan. An octave is a base-2 logarithm of a multiple of the reference bandwidth.
_DIAGONAL_OCTAVES = (-5, 4)  # the range over which all parameters move together
_HYPERCUBE_OCTAVES = (-2.5, 4)  # the range over which they move separately
_RESCAN_OCTAVES = (-4, -2, 0)  # more rows can reveal finer structure than a subsample showed
_SMOOTHEST = 1e9  # a multiple so large that it puts every bandwidth at its upper limit
_HYPERCUBE_POINTS_PER_PARAMETER = 6
_MOST_HYPERCUBE_POINTS = 60
_HYPERCUBE_POINTS_PER_RESTART = 2  # added for each restart that nmulti asks for
_MOST_DEFAULT_RESTARTS = 4

# Distances, as the largest difference in any coordinate.
_DISTINCT_STARTS = 0.6  # closer starts would probably descend to the same optimum
_DISTINCT_OPTIMA = 0.1  # closer optima count as one
_LEAST_PROBE_DISTANCE = 0.2  # a closer probe would only find the known optimum again
_AT_LIMIT = 1e-9  # allows for rounding in a coordinate that is at its limit

# Tolerances, as gains relative to the criterion's `unit`. A descent stops on a smaller gain.
_FINAL_TOLERANCE = 1e-9
_ROUGH_TOLERANCE_TIMES_ROWS = 0.03  # rival optima differ by about 1/n, and this is well within it
_LOOSEST_ROUGH_TOLERANCE = 1e-5
_TIGHTEST_ROUGH_TOLERANCE = _LOOSEST_ROUGH_TOLERANCE / 30
_TIE_TOLERANCE = 1e-8  # losses this close are equal, as far as the kernel sums can tell
_WORTH_PROBING_AGAIN = 10  # rough tolerances; a smaller gain is the same optimum, better converged
_CLEARLY_BEATEN = 20  # rough tolerances; a runner-up closer than this may win once polished
_MOST_PROBE_ROUNDS = 4
_MOST_POLISHED = 2

# L-BFGS-B.
_FIRST_STEP = 0.4  # from a scanned point, which may be far from its optimum
_FIRST_POLISHING_STEP = 0.02  # from a rough optimum
_NEGLIGIBLE_GAIN = 1e-3  # of the tolerance; if the first step promises less, the start is optimal
_WALL_SLOPE = 10  # per unit of distance, reported where the criterion is undefined
_LBFGSB_OPTIONS = {"maxfun": 300, "maxls": 8, "maxcor": 20}
_OUT_OF_EVALUATIONS = 1  # SciPy's status code

# Compass search, which needs no gradient.
_STALLED_SLOPE = 3e-4  # relative to the `unit`; a descent that ends on a steeper slope has stalled
_COMPASS_STEP_IF_KINKED = 0.2
_COMPASS_STEP_IF_STALLED = 0.1
_LEAST_ROUGH_COMPASS_STEP = 0.02
_LEAST_FINAL_COMPASS_STEP = 1e-3
_MOST_COMPASS_SWEEPS = 200


@dataclass(frozen=True)
class _ProbeEffort:
    """How widely `_probe` looks.

    Each parameter is tried at these `octaves`, of which 30 stands for its upper limit. A valley
    is promising if it is within `margin`/n of the best loss, relative to the criterion's unit.
    Each round descends from at most `descents` valleys.
    """

    octaves: tuple[float, ...]
    margin: float
    descents: int


_THOROUGH_PROBE = _ProbeEffort(octaves=(-7, -3, -2, -1, 0, 1, 2.5, 30), margin=8, descents=2)
_QUICK_PROBE = _ProbeEffort(octaves=(-2.5, 0, 30), margin=2, descents=1)


@dataclass(frozen=True)
class Trial:
    """A point that was tried. `loss` is the criterion, negated if it is to be maximised."""

    loss: float
    point: Floats
    converged: bool = True


@dataclass(frozen=True)
class Optimum:
    """The parameters' values that a search chose, and whether its last descent converged."""

    values: Floats
    converged: bool


class Surface:
    """A criterion as a loss to minimise over the search's coordinates.

    Attributes
    ----------
    ranges
        Each parameter's least and greatest value, as [parameter, 2].
    low, high
        The same limits in coordinates.
    free
        The positions of the parameters that their limits do not fix.
    scale
        n^(−1/rate), to which the reference bandwidths are proportional.
    seconds
        The estimated time of one evaluation at the reference bandwidths.
    """

    def __init__(self, criterion: Criterion, limits: Limits, rate: float) -> None:
        self.criterion = criterion
        self.parameters = criterion.parameters
        self.ranges = np.array([limits.get(k) or p.limits() for k, p in enumerate(self.parameters)])
        ends = [
            [parameter.coordinate(end) for end in pair]
            for parameter, pair in zip(self.parameters, self.ranges, strict=True)
        ]
        self.low, self.high = np.sort(ends, axis=1).T  # a coordinate may fall as its value rises
        self.free: list[int] = np.flatnonzero(self.low < self.high).tolist()
        self.rows = len(criterion.sample)
        self.scale = self.rows ** (-1 / rate)
        self.seconds = criterion.seconds(self.values(self.start(1.0)))
        self._losses: dict[bytes, float] = {}

    def point(self, values: Floats | list[float]) -> Floats:
        """The coordinates of these values, after moving them within their limits."""
        inside = np.clip(values, *self.ranges.T).tolist()
        return np.array([p.coordinate(v) for p, v in zip(self.parameters, inside, strict=True)])

    def start(self, multiples: Floats | float) -> Floats:
        """The point at these multiples of the reference bandwidths."""
        scales = np.broadcast_to(multiples * self.scale, len(self.parameters))
        return self.point([p.start(s) for p, s in zip(self.parameters, scales, strict=True)])

    def values(self, point: Floats) -> Floats:
        """The parameters' values at a point."""
        return self._values_and_derivatives(point)[0]

    def _values_and_derivatives(self, point: Floats) -> Floats:
        """Two rows: the values, and the factors that turn a gradient into one in coordinates."""
        pairs = zip(self.parameters, point.tolist(), strict=True)
        return np.array([parameter.value(coordinate) for parameter, coordinate in pairs]).T

    def evaluate(self, point: Floats) -> tuple[float, Callable[[], Floats]]:
        """The loss at a point, and a function that computes its gradient in coordinates.

        The loss is infinite where the criterion is undefined or would take too long. The
        gradient must not be asked for there.
        """
        values, derivatives = self._values_and_derivatives(point)
        sign = -1 if self.criterion.maximise else 1
        try:
            value, gradient = self.criterion(values)
        except TooMuchWork:
            value = math.nan
        loss = sign * value if math.isfinite(value) else math.inf
        return loss, lambda: sign * derivatives * gradient()

    def loss(self, point: Floats) -> float:
        """The loss at a point, which is remembered in case it is asked for again."""
        key = point.tobytes()
        if key not in self._losses:
            self._losses[key] = self.evaluate(point)[0]
        return self._losses[key]

    def ranked(self, points: list[Floats]) -> list[Trial]:
        """A trial for each distinct point at which the loss is finite, best first."""
        points = list({point.tobytes(): point for point in points}.values())
        tasks = [partial(self.loss, point) for point in points]
        seconds_to_share = 0.0  # which runs the tasks one after another
        if self.seconds < _SINGLE_CORE_SECONDS:
            seconds_to_share = self.seconds * len(points)
        trials = map(Trial, parallel.share(tasks, seconds_to_share), points)
        return sorted((trial for trial in trials if trial.loss < math.inf), key=_by_loss)

    def steepest(self, point: Floats, slope: Floats) -> float:
        """The largest absolute slope among the coordinates that have room to move downhill."""
        return float(np.abs(slope[~self.blocked(point, slope)]).max(initial=0.0))

    def blocked(self, point: Floats, slope: Floats) -> Bools:
        """Which coordinates cannot move downhill, because they are at a limit."""
        room = np.where(slope > 0, point - self.low, self.high - point)
        return room <= _AT_LIMIT

    def unit(self, loss: float) -> float:
        """The amount to which changes in this loss are relative. It is never 0."""
        return self.criterion.unit(loss) or 1.0

    @property
    def rough_tolerance(self) -> float:
        """The tolerance of descents that need only be good enough to rank local optima."""
        tolerance = _ROUGH_TOLERANCE_TIMES_ROWS / self.rows
        return min(max(tolerance, _TIGHTEST_ROUGH_TOLERANCE), _LOOSEST_ROUGH_TOLERANCE)


def search(
    factory: CriterionFactory,
    sample: Sample,
    *,
    rate: float,
    nmulti: int | None,
    seed: int,
    limits: Limits | None = None,
    start: Floats | None = None,
) -> Optimum:
    """The values of the parameters that optimise a criterion.

    Parameters
    ----------
    factory
        Builds the criterion on the sample, or on a subsample of it.
    rate
        The best bandwidths shrink as n^(−1/rate).
    nmulti
        The number of scanned points to descend from, or None for the default.
    limits
        Narrows the range of some parameters, or fixes them.
    start
        Values from which to make one local descent, in place of the whole search.
    """
    limits = limits or {}
    full = Surface(factory(sample), limits, rate)
    if full.seconds > _MOST_EVALUATION_SECONDS:
        raise too_much_work(sample.held_out, full.seconds, _MOST_EVALUATION_SECONDS)
    if not full.free:
        return Optimum(full.ranges[:, 0], converged=True)
    if start is not None:
        tolerance = full.rough_tolerance if parallel.current().rough else _FINAL_TOLERANCE
        best = _descend(full, full.point(start), tolerance)
        return Optimum(full.values(best.point), best.converged)

    rng = np.random.default_rng(seed)
    stages = [Surface(factory(subsample), limits, rate) for subsample in _subsamples(sample, rng)]
    stages[1:] = [s for s in stages[1:] if s.seconds < full.seconds / _LEAST_TIME_SAVING]
    # A second surface on all rows keeps roughly computed losses out of the memory of `full`.
    stages.append(Surface(full.criterion, limits, rate))
    with parallel.progress_bar("Bandwidth search", len(stages) + 1) as advance:
        with parallel.working(rough=True):
            optima = _explore(stages[0], nmulti, rng)
            advance()
            for smaller, larger in pairwise(stages):
                optima = _carry_up(optima, smaller, larger, keep_all=nmulti is not None)
                if not optima:
                    optima = _explore(larger, nmulti, rng)
                advance()
        best = _polish(full, optima)
    return Optimum(full.values(best.point), best.converged)


def _by_loss(trial: Trial) -> float:
    return trial.loss


def _subsamples(sample: Sample, rng: np.random.Generator) -> list[Sample]:
    """Nested random subsamples, smallest first. A small sample has none."""
    rows = len(sample)
    if rows < _FEWEST_ROWS_TO_SUBSAMPLE:
        return []
    sizes = [_SCAN_ROWS]
    sizes += [size for size in _INTERMEDIATE_ROWS if _LEAST_ROW_SAVING * size <= rows]
    by_content = np.argsort(sample.duplicate_labels)  # so that the table's order does not matter
    shuffled = by_content[rng.permutation(rows)]
    return [sample.take(shuffled[:size]) for size in sizes]


def _explore(surface: Surface, nmulti: int | None, rng: np.random.Generator) -> list[Trial]:
    """Scan, descend and probe from scratch. Returns the local optima, best first."""
    scanned = surface.ranked(_scan_points(surface, nmulti, rng))
    if not scanned:
        raise ValueError(
            "The selection criterion is undefined at every bandwidth tried. There may be too "
            "few rows for this model; give bws, or use a simpler one."
        )
    restarts = nmulti or min(len(surface.free) + 1, _MOST_DEFAULT_RESTARTS)
    starts = _best_apart(scanned, _DISTINCT_STARTS)[:restarts]
    optima = _probe(surface, _descend_all(surface, starts), _THOROUGH_PROBE)

    # A constant response, or windows that are all empty, can only tie with the smoothest fit.
    smoothest = surface.start(_SMOOTHEST)
    least_loss = optima[0].loss
    if surface.loss(smoothest) <= least_loss + _TIE_TOLERANCE * surface.unit(least_loss):
        return [Trial(surface.loss(smoothest), smoothest)]
    return optima


def _scan_points(surface: Surface, nmulti: int | None, rng: np.random.Generator) -> list[Floats]:
    """Common multiples of the reference bandwidths, and a Latin hypercube of separate ones."""
    n_free = len(surface.free)
    spacing = 0.5 if n_free == 1 else 1.0  # one parameter has no hypercube, so it can afford more
    first, last = _DIAGONAL_OCTAVES
    points = [surface.start(2.0**octave) for octave in np.arange(first, last + spacing, spacing)]
    points.append(surface.start(_SMOOTHEST))
    if n_free > 1:
        size = min(_HYPERCUBE_POINTS_PER_PARAMETER * n_free, _MOST_HYPERCUBE_POINTS)
        size += _HYPERCUBE_POINTS_PER_RESTART * (nmulti or 0)
        levels = np.linspace(*_HYPERCUBE_OCTAVES, size)
        hypercube = rng.permuted(np.tile(levels, (len(surface.parameters), 1)), axis=1)
        points += [surface.start(2.0**octaves) for octaves in hypercube.T]
    return points


def _carry_up(
    optima: list[Trial], smaller: Surface, larger: Surface, keep_all: bool
) -> list[Trial]:
    """The local optima on a larger sample, best first, starting from those on a smaller one.

    Each optimum is shrunk as the reference bandwidths shrink with n, and a short scan looks for
    structure that the smaller sample missed. The list is empty if the further rows make the
    criterion undefined at all of these points.
    """
    log_scale_ratio = math.log(smaller.scale / larger.scale)
    shrinkage = [p.start(1.0) / p.start(math.exp(log_scale_ratio)) for p in larger.parameters]
    carried = optima if keep_all else optima[:_OPTIMA_CARRIED]
    points = []
    for optimum in carried:
        values = smaller.values(optimum.point)
        smoothed_out = values > _NEAR_UPPER_LIMIT * smaller.ranges[:, 1]
        points.append(larger.point(np.where(smoothed_out, values, values * shrinkage)))
    points += [larger.start(2.0**octave) for octave in _RESCAN_OCTAVES]

    restarts = len(optima) if keep_all else 1
    starts = _best_apart(larger.ranked(points), _DISTINCT_STARTS)[:restarts]
    if not starts:
        return []
    return _probe(larger, _descend_all(larger, starts), _QUICK_PROBE)


def _best_apart(trials: list[Trial], distance: float) -> list[Trial]:
    """The trials, best first, without those that lie within `distance` of a better one kept."""
    kept: list[Trial] = []
    for trial in sorted(trials, key=_by_loss):
        if all(np.abs(trial.point - other.point).max() > distance for other in kept):
            kept.append(trial)
    return kept


def _descend_all(surface: Surface, starts: list[Trial]) -> list[Trial]:
    """The distinct optima that rough descents reach from these starts, best first."""
    tasks = [partial(_descend, surface, start.point, surface.rough_tolerance) for start in starts]
    seconds = _EVALUATIONS_PER_DESCENT * surface.seconds * len(tasks)
    return _best_apart(list(parallel.run(tasks, seconds, "Restarts")), _DISTINCT_OPTIMA)


def _probe(surface: Surface, optima: list[Trial], effort: _ProbeEffort) -> list[Trial]:
    """These optima, and any others reached by moving one parameter of the best; best first."""
    probes = np.array([surface.start(2.0**octave) for octave in effort.octaves])
    if surface.seconds < _CHEAP_SECONDS:  # λ = 0 can have a basin of its own
        is_factor = [isinstance(parameter, Categorical) for parameter in surface.parameters]
        probes = np.vstack([probes, np.where(is_factor, surface.low, probes[0])])

    for _ in range(_MOST_PROBE_ROUNDS):
        best = optima[0]
        unit = surface.unit(best.loss)
        valleys = []
        for k in surface.free:
            valleys += _valleys(surface, best, k, probes[:, k])
        # A valley a little above the best may fall below it once the other parameters adjust.
        margin = unit * effort.margin / surface.rows
        promising = [valley for valley in valleys if valley.loss < best.loss + margin]
        starts = sorted(promising, key=_by_loss)[: effort.descents]
        optima = _best_apart(optima + _descend_all(surface, starts), _DISTINCT_OPTIMA)
        if optima[0].loss > best.loss - _WORTH_PROBING_AGAIN * surface.rough_tolerance * unit:
            break
    return optima


def _valleys(surface: Surface, best: Trial, k: int, coordinates: Floats) -> list[Trial]:
    """The local minima other than `best`, as its k-th coordinate moves through `coordinates`."""
    points = [
        _moved(best.point, k, coordinate)
        for coordinate in coordinates
        if abs(coordinate - best.point[k]) > _LEAST_PROBE_DISTANCE
    ]
    line = sorted([*surface.ranked(points), best], key=lambda trial: trial.point[k])
    losses = [math.inf, *(trial.loss for trial in line), math.inf]
    return [
        trial
        for left, trial, right in zip(losses[:-2], line, losses[2:], strict=True)
        if trial.loss < min(left, right) and trial is not best
    ]


def _moved(point: Floats, k: int, coordinate: float) -> Floats:
    """A copy of a point with its k-th coordinate replaced."""
    moved = point.copy()
    moved[k] = coordinate
    return moved


def _polish(surface: Surface, optima: list[Trial]) -> Trial:
    """The best optimum, after finishing it and any close runner-up at full accuracy."""
    least_loss = optima[0].loss
    margin = _CLEARLY_BEATEN * surface.rough_tolerance * surface.unit(least_loss)
    polished = [
        _descend(surface, optimum.point, _FINAL_TOLERANCE, _FIRST_POLISHING_STEP)
        for optimum in optima[:_MOST_POLISHED]
        if optimum.loss <= least_loss + margin
    ]
    best = min(polished, key=_by_loss)
    if any(parameter.kinked for parameter in surface.parameters):
        return _compass_search(surface, best, _COMPASS_STEP_IF_KINKED, _LEAST_FINAL_COMPASS_STEP)
    if surface.seconds < _CHEAP_SECONDS and _has_stalled(surface, best.point):
        return _compass_search(surface, best, _COMPASS_STEP_IF_STALLED, _LEAST_FINAL_COMPASS_STEP)
    return best


def _has_stalled(surface: Surface, point: Floats) -> bool:
    """Whether a descent ended where the loss still slopes.

    That happens at a kink, such as where a near-singular local design fades out.
    """
    loss, gradient = surface.evaluate(point)
    return surface.steepest(point, gradient()) > _STALLED_SLOPE * surface.unit(loss)


def _descend(surface: Surface, start: Floats, tolerance: float, step: float = _FIRST_STEP) -> Trial:
    """The local optimum that L-BFGS-B reaches from `start`, with a first step of about `step`.

    Where the criterion has no gradient, a compass search takes its place.
    """
    if not all(surface.parameters[k].differentiable for k in surface.free):
        first = Trial(surface.loss(start), start)
        return _compass_search(surface, first, step, _LEAST_ROUGH_COMPASS_STEP)

    start = np.clip(start, surface.low, surface.high)
    first_loss, gradient = surface.evaluate(start)
    best = Trial(first_loss, start)
    if first_loss == math.inf:
        return best
    first_slope = gradient()
    del gradient  # frees the kernel sums that it holds
    steepest = surface.steepest(start, first_slope)
    worth_moving = steepest * step > _NEGLIGIBLE_GAIN * tolerance * surface.unit(first_loss)
    if not worth_moving:
        return best
    # Within bounds, L-BFGS-B's first step is the gradient itself, so the loss is scaled to suit.
    scale = step / steepest

    def scaled_slope(point: Floats, slope: Floats) -> Floats:
        # Against λ = 0 a slope can be huge, and its changes would pass for curvature.
        slope = scale * slope
        return np.where(surface.blocked(point, slope), np.clip(slope, -step, step), slope)

    def objective(point: Floats) -> tuple[float, Floats]:
        """The scaled change in the loss since the start, and its gradient."""
        nonlocal best
        if (point == start).all():
            return 0.0, scaled_slope(start, first_slope)
        if np.abs(point - best.point).max() < math.sqrt(tolerance) / 2:
            raise StopIteration  # near an optimum, a step gains only about its square
        loss, gradient = surface.evaluate(point)
        if loss < best.loss:
            best = Trial(loss, point.copy())
        if loss == math.inf:  # a finite wall, which the line search can back away from
            return step, (point - best.point) * _WALL_SLOPE
        return scale * (loss - first_loss), scaled_slope(point, gradient())

    least_gain = scale * tolerance * surface.unit(first_loss)
    options = {"ftol": least_gain, "gtol": least_gain, **_LBFGSB_OPTIONS}
    bounds = list(zip(surface.low, surface.high, strict=True))
    try:
        run = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    except StopIteration:
        return best
    return Trial(best.loss, best.point, converged=run.status != _OUT_OF_EVALUATIONS)


def _compass_search(surface: Surface, best: Trial, step: float, least_step: float) -> Trial:
    """The optimum reached by trying each coordinate up and down, halving the step if none helps.

    It needs no gradient, so it can cross kinks and choose whole numbers.
    """
    for _ in range(_MOST_COMPASS_SWEEPS):
        before = best
        for k in surface.free:
            for move in (step, -step):
                coordinate = min(max(best.point[k] + move, surface.low[k]), surface.high[k])
                point = _moved(best.point, k, coordinate)
                loss = surface.loss(point)
                if loss < best.loss:
                    best = Trial(loss, point)
                    break
        if best.loss > before.loss - _FINAL_TOLERANCE * surface.unit(before.loss):
            step /= 2
            if step < least_step:
                return best
    return Trial(best.loss, best.point, converged=False)
