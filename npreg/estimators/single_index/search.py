"""The criteria of Ichimura and of Klein and Spady, and the search over direction and bandwidth.

The search works on uncorrelated columns z of variance 1. A point in it is (h, θ): the bandwidth,
then the direction of the index z′θ. `IndexSearch.read` turns a point into the model's β and h.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Continuous, Parameter
from npreg.bandwidths.findings import CRITICAL_LR
from npreg.bandwidths.search import Optimum, search
from npreg.common import Floats
from npreg.engine import parallel
from npreg.engine.axes import Smooth, Terms
from npreg.engine.points import Points
from npreg.engine.profiles import Profile
from npreg.engine.sums import Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.standardise import standardise, winsorised

Loss = Callable[[Floats, Floats], tuple[Floats, Floats]]
"""From responses and predictions to each row's loss and its derivative in the prediction."""

_PROBABILITY_CLIP = 2.0**-26  # np's distance from 0 and 1, which keeps the log-likelihood finite
_PRECISION = 2.0**-22  # of an sd: far above what rounding changes, and far below any error
_RATE = 5  # the best bandwidth for one variable shrinks as n^(−1/5)

# The kernel sums of w and w·y, and then the same with K′ in place of K.
_TERMS = Terms({(): 2, (0,): 2})
_WEIGHT, _RESPONSE, _WEIGHT_SLOPE, _RESPONSE_SLOPE = range(4)

# Rough costs per row on one core, by which work is judged worth sharing or too large.
_SECONDS_PER_PASS = 1e-6
_SECONDS_PER_DESCENT = 2e-5

# The rest are judgements, which trade the search's time against its chance of the best optimum.
_DIRECTION_STEP = 0.15  # a large move in one component of a unit direction: about 9 degrees
_DIRECTION_LIMIT = 100.0  # of a component; never near, since the length of θ does not matter
_START_BANDWIDTH = 0.7  # times n^(−1/5), in sds of the index
_RANDOM_DIRECTIONS_PER_COLUMN = 4
_MOST_RANDOM_DIRECTIONS = 40
# A large sample is explored on a subsample, if that saves enough to pay for a second stage.
_SCAN_ROWS = 600
_LEAST_ROWS_TO_SUBSAMPLE = 1.5 * _SCAN_ROWS
_SCAN_ONE_ROW_IN = 20  # if that gives more than `_SCAN_ROWS`
_FULL_SAMPLE_BANDWIDTHS = (0.25, 0.5, 1, 2)  # times n^(−1/5), tried along the subsample's direction
# Small samples have many local optima, and restarts there are cheap.
_STARTS = 3
_SMALL_SAMPLE_STARTS = 5
# A hop restarts near the best optimum so far. Its sizes are drawn evenly on a log scale.
_HOP_ROW_BUDGET = 1500  # rounds of hops × rows
_MOST_HOP_ROUNDS = 8
_HOP_LOG2_DISTANCES = (-1, 1.5)  # times 1/√n, the order of the direction's sampling error
_HOP_LOG2_BANDWIDTHS = (-3, 0)  # times n^(−1/5)

_INTERPOLATING_ROWS = 2  # an h under this many times 1/n holds about one row in its window
_SAME_OPTIMUM = 0.01  # a likelihood-ratio statistic so small is only where two descents stopped
_CLEARLY_WIDER = 1.5  # times the optimum's h; anything nearer would smooth much as it does


def squared_error(y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
    """Ichimura's loss at each row, and its derivative in the fit."""
    return (y - fitted) ** 2, 2 * (fitted - y)


def log_loss(y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
    """Klein and Spady's loss at each row, and its derivative in the fit: 0 where it is clipped."""
    probability = np.clip(fitted, _PROBABILITY_CLIP, 1 - _PROBABILITY_CLIP)
    likelihood = np.where(y == 1, probability, 1 - probability)
    unclipped = probability == fitted
    return -np.log(likelihood), unclipped * (1 - 2 * y) / likelihood


LOSSES: dict[str, Loss] = {"ichimura": squared_error, "kleinspady": log_loss}


def likelihood_ratio(loss: Loss, rows: int, before: float, after: float) -> float:
    """A fall in the mean loss, on the scale of a likelihood-ratio statistic."""
    total_fall = rows * (before - after)
    if loss is log_loss:
        return 2 * total_fall
    error_variance = before + 1e-300
    return total_fall / error_variance


def with_index(sample: Sample, index: Floats) -> Sample:
    """The sample with the index as its one smoothed variable."""
    return replace(sample, x=Points(index[:, None], [True]))


def held_out_loss(sample: Sample, index: Floats, profile: Profile, loss: Loss) -> Evaluation:
    """The mean loss of the leave-one-out fit at bandwidth 1, and its gradient in the index."""
    y, weights = sample.y[:, 0], sample.weights
    centre = weights @ y / len(y)
    values = np.column_stack([weights, weights * (y - centre)])
    # Either way the offset is K′/K, but the Gaussian's is quicker as a plain offset.
    gaussian = not profile.compact and len(profile.coefficients) <= 1
    axis = Smooth(profile, 1.0, score=not gaussian)
    sums = Sums(with_index(sample, index).held_out, [axis], values, _TERMS)
    empty = sums.values[:, _WEIGHT] == 0
    denominator = np.where(empty, np.inf, sums.values[:, _WEIGHT])
    fitted = sums.values[:, _RESPONSE] / denominator
    if empty.any():  # a row with no neighbour is predicted by the mean of the others
        others_mean = sample.held_out_total(values[:, _RESPONSE]) / sample.held_out_weight
        fitted[empty] = others_mean[empty]
    losses, loss_slopes = loss(y, centre + fitted)

    def gradient() -> Floats:
        # The quotient rule gives the loss's derivative in each row's numerator and denominator.
        adjoint = np.zeros((len(y), _TERMS.size))
        adjoint[:, _RESPONSE_SLOPE] = weights * loss_slopes / (len(y) * denominator)
        adjoint[:, _WEIGHT_SLOPE] = -adjoint[:, _RESPONSE_SLOPE] * fitted
        # A row's index moves its own fit, and with the opposite sign its weight in the others'.
        as_target = np.einsum("it,it->i", adjoint, sums.values)
        as_source = np.einsum("jc,jc->j", sums.transposed(adjoint), values)
        return as_target - as_source

    return float(weights @ losses) / len(y), gradient


@dataclass
class _Component:
    """One component of a direction of length about 1, as a `Parameter` of the search."""

    step: float
    differentiable: bool
    kinked: bool = False

    def limits(self) -> tuple[float, float]:
        return -_DIRECTION_LIMIT, _DIRECTION_LIMIT

    def start(self, scale: float) -> float:
        return 1.0

    def coordinate(self, value: float) -> float:
        return value / self.step

    def value(self, coordinate: float) -> tuple[float, float]:
        return coordinate * self.step, self.step


class BandwidthCriterion(Criterion):
    """The loss by bandwidth, on a sample whose one variable is the index."""

    terms = _TERMS

    def __init__(self, sample: Sample, dimensions: Sequence[Continuous], loss: Loss) -> None:
        super().__init__(sample, dimensions)
        self.profile = dimensions[0].profile
        self.row_loss = loss

    def __call__(self, values: Floats) -> Evaluation:
        index = self.sample.x.rows[:, 0]
        index = (index - index.mean()) / values[0]
        value, gradient = held_out_loss(self.sample, index, self.profile, self.row_loss)
        return value, lambda: np.array([-index @ gradient()])


class JointCriterion(BandwidthCriterion):
    """The loss by h and θ, on uncorrelated columns z of variance 1.

    The index is z′θ/|θ|, so that h keeps its meaning as θ turns. A bandwidth that the caller
    gave refers to the index with β₁ = 1, which is z′θ/(`anchor`′θ).
    """

    def __init__(
        self, sample: Sample, dimensions: Sequence[Continuous], loss: Loss, anchor: Floats | None
    ) -> None:
        super().__init__(sample, dimensions, loss)
        self.anchor = anchor

    @property
    def parameters(self) -> Sequence[Parameter]:
        component = _Component(_DIRECTION_STEP, self.dimensions[0].differentiable)
        components = [component] * self.sample.x.rows.shape[1]
        return [*self.dimensions, *components]

    def seconds(self, values: Floats) -> float:
        return _SECONDS_PER_PASS * len(self.sample)

    def __call__(self, values: Floats) -> Evaluation:
        z = self.sample.x.rows
        bandwidth, direction = values[0], values[1:]
        # Either divisor of the index is normal′θ, and has `normal` as its gradient in θ.
        normal = direction / np.linalg.norm(direction) if self.anchor is None else self.anchor
        length = normal @ direction
        if length == 0:
            return np.nan, values.copy  # an invalid point, whose gradient means nothing
        index = z @ (direction / (length * bandwidth))
        value, index_gradient = held_out_loss(self.sample, index, self.profile, self.row_loss)

        def gradient() -> Floats:
            by_index = index_gradient()
            by_log_bandwidth = -index @ by_index
            by_direction = (by_index @ z / bandwidth + by_log_bandwidth * normal) / length
            return np.append(by_log_bandwidth, by_direction)

        return value, gradient


class Descent(NamedTuple):
    """Where one descent ended, and the criterion there."""

    loss: float
    optimum: Optimum

    @property
    def point(self) -> Floats:
        return self.optimum.values

    @property
    def bandwidth(self) -> float:
        return self.point[0]


class IndexOptimum(NamedTuple):
    """The optimum that a search keeps, and whether it passed over a lower one as noise."""

    optimum: Optimum
    passed_over: bool


def _lowest(*descents: Descent) -> Descent:
    return min(descents, key=lambda descent: descent.loss)


class IndexSearch:
    """The search for β, with β₁ = 1, and for h unless it is given.

    `sample.x` is the model matrix. `dimension` makes the smoothing of an index.
    """

    def __init__(
        self,
        sample: Sample,
        dimension: Callable[[Floats], Continuous],
        loss: Loss,
        bandwidth: float | None,
    ) -> None:
        self.loss = loss
        self.bandwidth = bandwidth
        # A far value would set its column's scale, and leave the search blind to all the others.
        z, centres, transform = standardise(winsorised(sample.x.rows), sample.weights)
        winsorised_response = replace(sample, y=winsorised(sample.y))
        axes = _principal_axes(z, winsorised_response)
        self.to_beta = transform @ axes  # β is proportional to this matrix times θ
        rotated = (sample.x.rows - centres) @ self.to_beta
        self.sample = replace(sample, x=Points(rotated, sample.x.continuous))
        self.least_squares_direction, _ = _least_squares(z @ axes, winsorised_response)
        # Every index has variance 1, so any one of them can set the scale and limits of h.
        self.dimension = dimension(np.sort(_rounded(z @ axes[:, 0])))
        anchor = None if bandwidth is None else self.to_beta[0]
        self.factory = partial(
            JointCriterion, dimensions=[self.dimension], loss=loss, anchor=anchor
        )

    def point(self, beta: Floats, bandwidth: float) -> Floats:
        """The search's point (h, θ) for the model's β and h."""
        direction = np.linalg.solve(self.to_beta, beta)
        length = np.linalg.norm(direction)
        return np.append(self.bandwidth or bandwidth / length, direction / length)

    def read(self, point: Floats) -> tuple[Floats, float]:
        """The model's β and h at a point of the search."""
        bandwidth, direction = point[0], point[1:]
        beta = self.to_beta @ direction / np.linalg.norm(direction)
        return beta / beta[0], self.bandwidth or float(bandwidth / abs(beta[0]))

    def descend(self, sample: Sample, start: Floats) -> Descent:
        """The local optimum that gradients lead to from `start`."""
        if self.bandwidth:
            low = high = self.bandwidth
        else:
            low, high = self.dimension.limits()
            low = max(low, sample.least_widths.get(0, 0.0) / self.dimension.kernel_sd)
        optimum = search(
            self.factory, sample, rate=_RATE, nmulti=1, seed=0, limits={0: (low, high)}, start=start
        )
        loss, _ = self.factory(sample)(optimum.values)
        return Descent(loss, optimum)

    def run(self, sample: Sample, nmulti: int | None, seed: int) -> IndexOptimum:
        """The whole search: rough descents from several starts, then a precise one on all rows.

        The first descent starts from least squares. Restarts find optima that fit noise, with a
        tiny h or a dummy's groups moved apart. So unless `nmulti` asks for the lowest, one is
        preferred only if it wins by more than chance would.
        """
        rng = np.random.default_rng(seed)
        full = scanned = _canonical(sample)
        if len(sample) > _LEAST_ROWS_TO_SUBSAMPLE:
            size = max(_SCAN_ROWS, len(sample) // _SCAN_ONE_ROW_IN)
            scanned = full.take(rng.permutation(len(sample))[:size])
        first_start, *restarts = (
            self.start(scanned, direction) for direction in self._starting_directions(rng)
        )
        count = nmulti or (_STARTS if len(sample) > _SCAN_ROWS else _SMALL_SAMPLE_STARTS)

        with parallel.working(rough=True):
            restarts = self._ranked(scanned, restarts)[: count - 1]
            incumbent = lowest = self._best_descent(scanned, [first_start])
            for start in restarts:
                challenger = self._best_descent(scanned, [start])
                if self._beats(len(scanned), challenger, incumbent):
                    incumbent = challenger
                lowest = _lowest(lowest, challenger)
            if count > 1:
                for _ in range(min(_HOP_ROW_BUDGET // len(sample), _MOST_HOP_ROUNDS)):
                    hops = [self._hop(lowest.point, rng) for _ in range(count)]
                    lowest = _lowest(lowest, self._best_descent(scanned, hops))
        kept = lowest if nmulti or self._beats(len(scanned), lowest, incumbent) else incumbent

        if scanned is full:
            forgone = likelihood_ratio(self.loss, len(full), kept.loss, lowest.loss)
            return IndexOptimum(self.descend(full, kept.point).optimum, forgone > _SAME_OPTIMUM)
        # A subsample's direction carries over to all rows, but its bandwidth does not.
        starts = [self.start(full, kept.point[1:], factor) for factor in _FULL_SAMPLE_BANDWIDTHS]
        starts.append(self.start(full, first_start[1:]))
        criterion = self.factory(full)
        start = min(starts, key=lambda point: criterion(point)[0])
        return IndexOptimum(self.descend(full, start).optimum, passed_over=False)

    def _ranked(self, sample: Sample, points: list[Floats]) -> list[Floats]:
        """The points in order of their loss, lowest first."""
        criterion = self.factory(sample)
        return sorted(points, key=lambda point: criterion(point)[0])

    def _beats(self, rows: int, challenger: Descent, incumbent: Descent) -> bool:
        """Whether another optimum is enough lower to replace the one in hand."""
        challenger_interpolates = challenger.bandwidth * rows < _INTERPOLATING_ROWS
        incumbent_interpolates = incumbent.bandwidth * rows < _INTERPOLATING_ROWS
        # Outcomes can fall into runs by chance, which a window of one row then predicts.
        if challenger_interpolates and self.loss is log_loss:
            return False
        needed = 0 if incumbent_interpolates and not challenger_interpolates else CRITICAL_LR
        return likelihood_ratio(self.loss, rows, incumbent.loss, challenger.loss) > needed

    def _best_descent(self, sample: Sample, starts: list[Floats]) -> Descent:
        tasks = [partial(self.descend, sample, start) for start in starts]
        seconds = _SECONDS_PER_DESCENT * len(sample) * len(tasks)
        return _lowest(*parallel.run(tasks, seconds, "Restarts"))

    def start(self, sample: Sample, direction: Floats, factor: float = _START_BANDWIDTH) -> Floats:
        """The point along a direction, with the given h or else `factor`·n^(−1/5)."""
        reference = factor * len(sample) ** (-1 / _RATE) / self.dimension.kernel_sd
        return np.append(self.bandwidth or reference, direction / np.linalg.norm(direction))

    def _hop(self, point: Floats, rng: np.random.Generator) -> Floats:
        """A random start whose direction is near that of `point`."""
        direction = point[1:] / np.linalg.norm(point[1:])
        distance = 2 ** rng.uniform(*_HOP_LOG2_DISTANCES) / np.sqrt(len(self.sample))
        moved = direction + distance * rng.standard_normal(len(direction))
        return self.start(self.sample, moved, 2 ** rng.uniform(*_HOP_LOG2_BANDWIDTHS))

    def _starting_directions(self, rng: np.random.Generator) -> list[Floats]:
        """Least squares; the first column alone; the two most curved axes; then random ones.

        The curved axes reveal a symmetric link, for which least squares finds no slope.
        """
        slopes = self.least_squares_direction
        columns = len(slopes)
        least_squares = _rounded(slopes / (np.linalg.norm(slopes) or 1.0))
        axes = np.eye(columns)
        first_column = np.linalg.solve(self.to_beta, axes[0])
        first_column = _rounded(first_column / np.linalg.norm(first_column))
        count = min(_RANDOM_DIRECTIONS_PER_COLUMN * columns, _MOST_RANDOM_DIRECTIONS)
        random = rng.standard_normal((count, columns))
        directions = [least_squares, first_column, *axes[:2], *random]
        return [direction for direction in directions if direction.any()]


class IndexTuning:
    """An index search as the hold-out guard's `Tuning`.

    The guard groups rows by the columns of the model matrix, and hands back samples of those.
    """

    def __init__(self, index: IndexSearch, nmulti: int | None, seed: int) -> None:
        self.index = index
        self.nmulti = nmulti
        self.seed = seed

    def _rotated(self, sample: Sample) -> Sample:
        """The sample with the search's columns, and with its least width in sds, as h is."""
        floors = [width / sample.x.rows[:, k].std() for k, width in sample.least_widths.items()]
        return replace(sample, x=self.index.sample.x, least_widths={0: max(floors, default=0.0)})

    def search(self, sample: Sample) -> IndexOptimum:
        return self.index.run(self._rotated(sample), self.nmulti, self.seed)

    def loss(self, sample: Sample, tuned: IndexOptimum) -> tuple[float, float]:
        return self.index.factory(self._rotated(sample)).loss(tuned.optimum.values)

    def smoother_choices(self, tuned: IndexOptimum, axes: Sequence[int]) -> list[IndexOptimum]:
        """The reference bandwidth, if it is clearly wider, along this direction and along OLS's."""
        point = tuned.optimum.values
        choices = []
        for direction in (point[1:], self.index.least_squares_direction):
            if direction.any():
                start = self.index.start(self.index.sample, direction)
                if start[0] > _CLEARLY_WIDER * point[0]:
                    choices.append(IndexOptimum(Optimum(start, True), passed_over=False))
        return choices

    def width(self, tuned: IndexOptimum, axis: int) -> float:
        """The kernel's standard deviation, in the units of one column of the model matrix."""
        beta, bandwidth = self.index.read(tuned.optimum.values)
        return bandwidth * self.index.dimension.kernel_sd / max(abs(float(beta[axis])), 1e-300)


def _canonical(sample: Sample) -> Sample:
    """The sample standardised, rounded and sorted, so that its units and order cannot matter.

    Among many local optima, a difference in the last digit is enough to reach another one.
    """
    y = sample.y
    if not np.isin(y, (0, 1)).all():
        winsorised_y = winsorised(y)
        y = _rounded((y - winsorised_y.mean()) / winsorised_y.std())
    x = _rounded(sample.x.rows)
    weights = np.maximum(_rounded(sample.weights / sample.weights.max()), _PRECISION)
    rounded = replace(sample, x=Points(x, sample.x.continuous), y=y, weights=weights)
    ordered = rounded.take(np.lexsort((weights, *x.T, y[:, 0])))
    floors = {k: float(_rounded(np.array(width))) for k, width in sample.least_widths.items()}
    return replace(ordered, least_widths=floors)


def _rounded(values: Floats) -> Floats:
    return np.rint(values / _PRECISION) * _PRECISION


def _least_squares(z: Floats, sample: Sample) -> tuple[Floats, Floats]:
    """The slopes of the response on uncorrelated columns of variance 1, and its residuals."""
    y = sample.y[:, 0] - np.average(sample.y[:, 0], weights=sample.weights)
    slopes = (sample.weights * y) @ z / len(z)
    return slopes, y - z @ slopes


def _principal_axes(z: Floats, sample: Sample) -> Floats:
    """The principal Hessian directions (Li 1992), most curved first, each pointing uphill.

    In these coordinates the search is the same whatever the units, order or reference levels.
    """
    slopes, residuals = _least_squares(z, sample)
    curvatures, axes = np.linalg.eigh(z.T @ (z * (sample.weights * residuals)[:, None]))
    axes = axes[:, np.argsort(-np.abs(curvatures))]
    return axes * np.copysign(1, slopes @ axes)
