"""The criteria of Ichimura and of Klein and Spady, and the search over direction and bandwidth."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npreg.bandwidths.criterion import Criterion, Evaluation
from npreg.bandwidths.dimensions import Continuous, Parameter
from npreg.bandwidths.findings import CHANCE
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

Found = tuple[float, Optimum]

_CLIP = 2.0**-26  # np's
_TERMS = Terms({(): 2, (0,): 2})
_SCAN_ROWS = 600
_PRECISION = 2.0**-22  # of an sd: far above what rounding changes, and far below any error


def squared_error(y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
    return (y - fitted) ** 2, 2 * (fitted - y)


def log_loss(y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
    chance = np.clip(fitted, _CLIP, 1 - _CLIP)
    of_outcome = np.where(y == 1, chance, 1 - chance)
    return -np.log(of_outcome), (chance == fitted) * (1 - 2 * y) / of_outcome


LOSSES: dict[str, Loss] = {"ichimura": squared_error, "kleinspady": log_loss}


def gain(loss: Loss, rows: int, before: float, after: float) -> float:
    """A fall in the criterion, on the scale of a likelihood-ratio statistic."""
    return rows * (before - after) / (0.5 if loss is log_loss else before + 1e-300)


def with_index(sample: Sample, index: Floats) -> Sample:
    return replace(sample, x=Points(index[:, None], [True]))


def held_out_loss(sample: Sample, index: Floats, profile: Profile, loss: Loss) -> Evaluation:
    """The mean loss of the leave-one-out fit at bandwidth 1, and its gradient in the index."""
    y, weights = sample.y[:, 0], sample.weights
    centre = weights @ y / len(y)
    values = np.column_stack([weights, weights * (y - centre)])
    # Either way the offset is K′/K, but the Gaussian's is quicker as a plain offset.
    axis = Smooth(profile, 1.0, score=profile.compact or len(profile.coefficients) > 1)
    sums = Sums(with_index(sample, index).held_out, [axis], values, _TERMS)
    empty = sums.values[:, 0] == 0
    mass = np.where(empty, np.inf, sums.values[:, 0])
    fitted = sums.values[:, 1] / mass
    if empty.any():
        fitted[empty] = (sample.held_out_total(values[:, 1]) / sample.held_out_weight)[empty]
    losses, slopes = loss(y, centre + fitted)

    def gradient() -> Floats:
        adjoint = np.zeros((len(y), 4))
        adjoint[:, 3] = weights * slopes / (len(y) * mass)
        adjoint[:, 2] = -adjoint[:, 3] * fitted
        as_target = np.einsum("it,it->i", adjoint, sums.values)
        return as_target - np.einsum("jc,jc->j", sums.transposed(adjoint), values)

    return float(weights @ losses) / len(y), gradient


@dataclass
class _Component:
    """One component of a direction of length about 1."""

    step: float
    differentiable: bool
    kinked: bool = False

    def limits(self) -> tuple[float, float]:
        return -100.0, 100.0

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
        self.profile, self.row_loss = dimensions[0].profile, loss

    def __call__(self, values: Floats) -> Evaluation:
        index = self.sample.x.rows[:, 0]
        index = (index - index.mean()) / values[0]
        value, gradient = held_out_loss(self.sample, index, self.profile, self.row_loss)
        return value, lambda: np.array([-index @ gradient()])


class JointCriterion(BandwidthCriterion):
    """The loss by h and θ, on uncorrelated columns z of variance 1.

    The index is z′θ/|θ|, so that h keeps its meaning as θ turns; or z′θ/(`anchor`′θ).
    """

    def __init__(
        self, sample: Sample, dimensions: Sequence[Continuous], loss: Loss, anchor: Floats | None
    ) -> None:
        super().__init__(sample, dimensions, loss)
        self.anchor = anchor

    @property
    def parameters(self) -> Sequence[Parameter]:
        component = _Component(0.15, self.dimensions[0].differentiable)
        return [*self.dimensions, *[component] * self.sample.x.rows.shape[1]]

    def seconds(self, values: Floats) -> float:
        return 1e-6 * len(self.sample)

    def __call__(self, values: Floats) -> Evaluation:
        z, bandwidth, direction = self.sample.x.rows, values[0], values[1:]
        normal = direction / np.linalg.norm(direction) if self.anchor is None else self.anchor
        if not (length := normal @ direction):
            return np.nan, values.copy
        index = z @ (direction / (length * bandwidth))
        value, by_row = held_out_loss(self.sample, index, self.profile, self.row_loss)

        def gradient() -> Floats:
            slopes = by_row()
            widening = -index @ slopes
            return np.append(widening, (slopes @ z / bandwidth + widening * normal) / length)

        return value, gradient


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
        # A far value would set its column's scale, and leave the search blind to all the others.
        z, centres, transform = standardise(winsorised(sample.x.rows), sample.weights)
        tame = replace(sample, y=winsorised(sample.y))
        axes = _principal_axes(z, tame)
        self.to_beta, self.bandwidth = transform @ axes, bandwidth
        rotated = (sample.x.rows - centres) @ self.to_beta
        self.sample = replace(sample, x=Points(rotated, sample.x.continuous))
        self.slopes = _least_squares(z @ axes, tame)[0]
        self.dimension, self.loss = dimension(np.sort(_rounded(z @ axes[:, 0]))), loss
        anchor = None if bandwidth is None else self.to_beta[0]
        self.factory = partial(
            JointCriterion, dimensions=[self.dimension], loss=loss, anchor=anchor
        )

    def point(self, beta: Floats, bandwidth: float) -> Floats:
        direction = np.linalg.solve(self.to_beta, beta)
        length = np.linalg.norm(direction)
        return np.append(self.bandwidth or bandwidth / length, direction / length)

    def read(self, point: Floats) -> tuple[Floats, float]:
        """β and h."""
        beta = self.to_beta @ point[1:] / np.linalg.norm(point[1:])
        return beta / beta[0], self.bandwidth or float(point[0] / abs(beta[0]))

    def descend(self, sample: Sample, start: Floats) -> Found:
        low, high = self.dimension.limits()
        low = max(low, sample.least_widths.get(0, 0.0) / self.dimension.kernel_sd)
        limits = {0: (self.bandwidth or low, self.bandwidth or high)}
        found = search(self.factory, sample, rate=5, nmulti=1, seed=0, limits=limits, start=start)
        return self.factory(sample)(found.values)[0], found

    def run(self, sample: Sample, nmulti: int | None, seed: int) -> tuple[Optimum, bool]:
        """The optimum, and whether a slightly lower one was passed over as noise.

        The first descent starts from the best direction at the reference bandwidth. Restarts
        find optima that fit noise, with a tiny h or a dummy's groups moved apart; unless
        `nmulti` asks for them, they must beat the first by more than chance would.
        """
        rng = np.random.default_rng(seed)
        few = whole = _canonical(sample)
        if len(sample) > 1.5 * _SCAN_ROWS:
            few = whole.take(rng.permutation(len(sample))[: max(_SCAN_ROWS, len(sample) // 20)])
        starts = [self._start(few, direction) for direction in self._directions(rng)]
        with parallel.working(rough=True):
            criterion = self.factory(few)
            starts[1:] = sorted(starts[1:], key=lambda start: criterion(start)[0])
            first = best = self._best(few, starts[:1])
            # Small samples have many local optima, and restarts there are cheap.
            count = nmulti or (3 if len(sample) > _SCAN_ROWS else 5)
            for start in starts[1:count]:
                other = self._best(few, [start])
                first = other if self._beats(len(few), other, first) else first
                best = min(best, other, key=lambda each: each[0])
            for _ in range(min(1500 // len(sample), 8) if count > 1 else 0):
                hops = [self._hop(best[1].values, rng) for _ in range(count)]
                best = min(best, self._best(few, hops), key=lambda each: each[0])
        fall = gain(self.loss, len(few), first[0], best[0])
        kept = (best if nmulti or self._beats(len(few), best, first) else first)[1].values
        if few is whole:
            return self.descend(whole, kept)[1], fall > 0.01 and kept is not best[1].values
        criterion = self.factory(whole)
        candidates = [self._start(whole, kept[1:], factor) for factor in (0.25, 0.5, 1, 2)]
        candidates.append(self._start(whole, starts[0][1:]))
        return self.descend(whole, min(candidates, key=lambda at: criterion(at)[0]))[1], False

    def _beats(self, rows: int, other: Found, first: Found) -> bool:
        # Outcomes can fall into runs by chance, which a window of one row then predicts.
        memorises, memorised = (each[1].values[0] * rows < 2 for each in (other, first))
        if memorises and self.loss is log_loss:
            return False
        needed = 0 if memorised and not memorises else CHANCE
        return gain(self.loss, rows, first[0], other[0]) > needed

    def _best(self, sample: Sample, starts: list[Floats]) -> Found:
        tasks = [partial(self.descend, sample, start) for start in starts]
        found = parallel.run(tasks, 2e-5 * len(sample) * len(tasks), "Restarts")
        return min(found, key=lambda each: each[0])

    def _start(self, sample: Sample, direction: Floats, factor: float = 0.7) -> Floats:
        reference = factor * len(sample) ** -0.2 / self.dimension.kernel_sd
        return np.append(self.bandwidth or reference, direction / np.linalg.norm(direction))

    def _hop(self, point: Floats, rng: np.random.Generator) -> Floats:
        direction = point[1:] / np.linalg.norm(point[1:])
        spread = 2 ** rng.uniform(-1, 1.5) / np.sqrt(len(self.sample))
        moved = direction + spread * rng.standard_normal(len(direction))
        return self._start(self.sample, moved, 2 ** rng.uniform(-3, 0))

    def _directions(self, rng: np.random.Generator) -> list[Floats]:
        """Least squares first; then the first column, the most curved axes, and any."""
        slopes = _rounded(self.slopes / (np.linalg.norm(self.slopes) or 1.0))
        random = rng.standard_normal((min(4 * len(slopes), 40), len(slopes)))
        axes = np.eye(len(slopes))
        alone = np.linalg.solve(self.to_beta, axes[0])
        alone = _rounded(alone / np.linalg.norm(alone))
        return [each for each in (slopes, alone, *axes[:2], *random) if each.any()]


class IndexTuning:
    """An index search as the hold-out guard sees it: on the model matrix, whatever its groups."""

    def __init__(self, index: IndexSearch, nmulti: int | None, seed: int) -> None:
        self.index, self.nmulti, self.seed = index, nmulti, seed

    def _rotated(self, sample: Sample) -> Sample:
        """With the search's own columns. Its h is in sds of the index, as are floors under it."""
        floors = [width / sample.x.rows[:, k].std() for k, width in sample.least_widths.items()]
        return replace(sample, x=self.index.sample.x, least_widths={0: max(floors, default=0.0)})

    def search(self, sample: Sample) -> tuple[Optimum, bool]:
        return self.index.run(self._rotated(sample), self.nmulti, self.seed)

    def loss(self, sample: Sample, optimum: tuple[Optimum, bool]) -> tuple[float, float]:
        return self.index.factory(self._rotated(sample)).loss(optimum[0].values)

    def smoother(
        self, optimum: tuple[Optimum, bool], axes: Sequence[int]
    ) -> list[tuple[Optimum, bool]]:
        """The reference bandwidth, along this direction and along that of least squares."""
        index, point = self.index, optimum[0].values
        directions = point[1:], index.slopes
        starts = [index._start(index.sample, each) for each in directions if each.any()]
        return [(Optimum(start, True), False) for start in starts if start[0] > 1.5 * point[0]]

    def width(self, optimum: tuple[Optimum, bool], axis: int) -> float:
        beta, bandwidth = self.index.read(optimum[0].values)
        return bandwidth * self.index.dimension.kernel_sd / max(abs(float(beta[axis])), 1e-300)


def _canonical(sample: Sample) -> Sample:
    """The sample in an order, and to a precision, that its own order and units cannot change.

    Among many local optima, a difference in the last digit is enough to reach another one.
    """
    y = sample.y
    if not np.isin(y, (0, 1)).all():
        tame = winsorised(y)
        y = _rounded((y - tame.mean()) / tame.std())
    x, weights = _rounded(sample.x.rows), _rounded(sample.weights / sample.weights.max())
    weights = np.maximum(weights, _PRECISION)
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
