"""The direct route: every pair that matters, for any kernel and any number of variables."""

import math
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from npreg.common import Floats, Ints
from npreg.engine import pair_loop as loop
from npreg.engine import parallel, profiles
from npreg.engine.axes import Kernel, LevelWeights, Smooth, Terms
from npreg.engine.points import Points, heap
from npreg.engine.profiles import Profile

Groups = tuple[Ints, Ints]
"""Labels [row, grouping] of the sources and of the targets.

A target ignores each source that shares its label in any grouping.
"""

_TASK_SECONDS = 0.05  # short enough for Ctrl-C and a progress bar
_NO_ROWS = np.empty((0, 0))


def cutoff() -> float:
    """Weights below exp(−cutoff) of a target's largest may be skipped."""
    return 20.0 if parallel.current().rough else 37.0


def direct_seconds(kernel: Kernel, sources: Points, targets: Points, terms: Terms) -> float:
    """The estimated time of one pass on one core."""
    smooth = [(d, axis) for d, axis in enumerate(kernel) if isinstance(axis, Smooth)]
    general = sum(not _plain_gaussian(axis) for _, axis in smooth)
    per_pair = 0.2 + 0.04 * len(kernel) + 0.25 * general
    per_pair += 0.025 * terms.size + 0.035 * len(terms.widths)
    neighbours = float(len(sources))
    if len(sources) * len(targets) > 1e6:
        for d, axis in smooth:
            if axis.local:
                reach = axis.bandwidth * axis.profile.reach(cutoff())
                centres, sketch = targets.sketch[d, ::32], sources.sketch[d]
                near = sketch.searchsorted(centres + reach) - sketch.searchsorted(centres - reach)
                neighbours *= near.mean() / len(sketch)
        neighbours = min(1.5 * neighbours + 100 * 2 ** len(smooth), len(sources))
    return 1e-9 * ((len(targets) + loop.LANES / 2) * neighbours * per_pair + 30 * len(sources))


class DirectSums:
    """Kernel sums by visiting pairs. `values` times exp(`log_scale`) are the true sums."""

    floor = 0.0
    cancellation = 1e-6

    def __init__(
        self,
        kernel: Kernel,
        sources: Points,
        targets: Points,
        groups: Groups | None = None,
        among: Ints | None = None,
    ) -> None:
        """`among` keeps only those sources, which then may have no `groups`."""
        self._all_sources = len(sources)
        sources = sources if among is None else sources.take(among)
        self._order = sources.order if among is None else among[sources.order]
        self.kernel, self.sources, self.targets = kernel, sources, targets
        self._compiled = _compile(kernel)
        source_groups, target_groups = groups or (None, None)
        self._source_side = _side(kernel, sources, "at_source", source_groups)
        self._target_side = _side(kernel, targets, "at_target", target_groups)
        self._scales, self._boxes = np.zeros(len(targets)), sources.boxes
        if len(stretch := self._source_side.stretch):
            self._boxes = np.concatenate([self._boxes, heap(stretch, 1)[:, None]], axis=1)

    def add_up(self, values: Floats, terms: Terms) -> None:
        self._values, self._terms = self._diluted(values.take(self._order, axis=0)), terms
        self._seconds = direct_seconds(self.kernel, self.sources, self.targets, terms)
        self.values = np.empty((len(self.targets), terms.size))
        self.log_scale = np.empty(len(self.targets))
        for rows, (sums, scales) in self._sweep(loop.SUMS, terms, self._values, None):
            self.values[self.targets.order[rows]], self._scales[rows] = sums, scales
        self.log_scale[self.targets.order] = self._scales * math.log(2) + self._target_log_divisor

    @property
    def _target_log_divisor(self) -> Floats | float:
        return _log_divisor(self.kernel, self._target_side)

    def _diluted(self, by_source: Floats) -> Floats:
        """Columns of the ordered sources, times the factor that their own bandwidths give them."""
        if not len(self._source_side.stretch):
            return by_source
        return by_source * np.exp(_log_divisor(self.kernel, self._source_side)).reshape(-1, 1)

    def gradient(self, adjoint: Floats) -> Floats:
        parts = self._sweep(loop.GRADIENT, self._terms, self._values, adjoint)
        return np.sum([part for _, part in parts], axis=0)

    def transposed(self, adjoint: Floats, terms: Terms) -> Floats:
        result = np.zeros((self._all_sources, terms.columns))
        parts = self._sweep(loop.TRANSPOSED, terms, _NO_ROWS, adjoint)
        result[self._order] = self._diluted(reduce(np.add, (part for _, part in parts)))
        return result

    def weights(self, adjoint: Floats, values: Floats, terms: Terms, log_scale: Floats) -> Floats:
        self._scales = (log_scale[self.targets.order] - self._target_log_divisor) / math.log(2)
        self._seconds = direct_seconds(self.kernel, self.sources, self.targets, terms)
        ordered = self._diluted(values.take(self._order, axis=0))
        blocks = [block for _, block in self._sweep(loop.WEIGHTS, terms, ordered, adjoint)]
        result = np.hstack(blocks) if len(blocks) > 1 else blocks[0]
        for axis, order in enumerate((self.sources.order, self.targets.order)):
            if (np.diff(order) < 0).any():
                result = result.take(np.argsort(order), axis)
        return result.T

    def _sweep(self, mode: int, terms: Terms, values: Floats, adjoint: Floats | None) -> Any:
        """Pairs of a slice of the ordered targets and what the loop computed for it."""
        tiles = -(-len(self.targets) // loop.LANES)
        count = math.ceil(self._seconds / _TASK_SECONDS)
        if self._seconds > parallel.THREAD_SECONDS:
            count = max(count, 2 if self._seconds < 3e-3 else 8)
        step = -(-tiles // count) * loop.LANES
        slices = [slice(start, start + step) for start in range(0, len(self.targets), step)]
        axes, entries, base, ceiling = self._compiled
        reach = ceiling + cutoff() / math.log(2)
        shared = axes, entries, base, reach, terms.program, self._source_side, self._boxes
        tasks = [
            partial(
                _sweep_block,
                mode,
                shared,
                values,
                terms,
                loop.Side(*(array[rows] for array in self._target_side)),
                self._scales[rows],
                None if adjoint is None else adjoint.take(self.targets.order[rows], axis=0),
            )
            for rows in slices
        ]
        return zip(slices, parallel.run(tasks, self._seconds, "Kernel sums"), strict=True)


def _sweep_block(
    mode: int,
    shared: tuple[Any, ...],
    values: Floats,
    terms: Terms,
    targets: loop.Side,
    scales: Floats,
    adjoint: Floats | None,
) -> Any:
    n_targets, (n_sources, n_axes) = len(targets.rows), shared[-2].rows.shape
    by_target = np.empty((n_targets, terms.size)) if adjoint is None else adjoint
    scales, out = scales.copy(), np.zeros((1, n_axes))
    if mode == loop.TRANSPOSED:
        values = np.zeros((n_sources, terms.columns))
    elif mode == loop.WEIGHTS:
        out = np.zeros((n_sources, -(-n_targets // loop.LANES) * loop.LANES))
    loop.sweep(mode, *shared, values, targets, scales, by_target, out)
    return ((by_target, scales), out[0], values, out[:, :n_targets])[mode]


def _side(kernel: Kernel, points: Points, which: str, groups: Ints | None) -> loop.Side:
    stretch = _NO_ROWS
    for d, axis in enumerate(kernel):
        if local := getattr(axis, which, None):
            stretch = stretch if len(stretch) else np.ones_like(points.rows)
            stretch[:, d] = local(points.ordered[:, d])
    labels = _NO_ROWS if groups is None else groups.take(points.order, axis=0).astype(float)
    return loop.Side(points.ordered, stretch, labels)


def _log_divisor(kernel: Kernel, side: loop.Side) -> Floats | float:
    if not len(side.stretch):
        return 0.0
    return np.log(side.stretch) @ np.array(
        [-getattr(axis, "inverse_h_power", 0) for axis in kernel]
    )


def _plain_gaussian(axis: Smooth) -> bool:
    profile = axis.profile
    simple = len(profile.coefficients) == 1 and not (profile.compact or profile.cumulative)
    return simple and not (axis.score or axis.at_source)


def _compile(kernel: Kernel) -> tuple[Any, Floats, float, float]:
    """The loop's records, its table entries, the constant exponent and the tables' largest."""
    shapes = tuple(
        len(a.weights) if isinstance(a, LevelWeights) else (a.profile, _plain_gaussian(a), a.score)
        for a in kernel
    )
    template, base = _template(shapes, parallel.current().rough)
    axes = np.frombuffer(bytearray(template), loop.AXIS)
    axes["bandwidth"] = [getattr(axis, "bandwidth", 1.0) for axis in kernel]
    axes["per_unit"] = [1 / axis.unit for axis in kernel]
    tables = [axis for axis in kernel if isinstance(axis, LevelWeights)]
    if not tables:
        return axes, _NO_ROWS, base, 0.0
    weights = np.concatenate([table.weights.ravel() for table in tables])
    slopes = np.concatenate([table.slopes.ravel() for table in tables])
    entries, positive = np.zeros((2, len(weights))), weights > 0
    entries[0] = loop.NOTHING
    np.log2(weights, out=entries[0], where=positive)
    np.divide(slopes, weights, out=entries[1], where=positive)
    return axes, entries, base, sum(math.log2(table.peak) for table in tables)


@lru_cache(256)
def _template(
    shapes: tuple[int | tuple[Profile, bool, bool], ...], rough: bool
) -> tuple[bytes, float]:
    """The part of the loop's records that no bandwidth changes; a table is its level count."""
    axes = np.zeros(len(shapes), loop.AXIS)
    base = 0.0
    for axis, shape in zip(axes, shapes, strict=True):
        if isinstance(shape, int):
            axis["first_level"] = axes["levels"].sum()
            axis["first_entry"] = (axes["levels"] ** 2).sum()
            axis["kind"], axis["levels"] = loop.TABLE, shape
            continue
        profile, plain, axis["score"] = shape
        axis["kind"] = loop.GAUSSIAN if plain else loop.GENERAL
        axis["decay"], axis["support"] = profile.decay / math.log(2), profile.support
        axis["folded"], axis["cumulative"] = profile.folded, profile.cumulative
        base += math.log2(profile.coefficients[0]) if plain else 0.0
        related = profile, profiles.slope(profile), profiles.derivative(profile)
        polynomials = [each.coefficients for each in related]
        for which, polynomial in enumerate(
            polynomials + [_normal_tail(rough)] * profile.cumulative
        ):
            axis["lengths"][which] = len(polynomial)
            axis["polynomials"][which, : len(polynomial)] = polynomial
    return axes.tobytes(), base


@cache
def _normal_tail(rough: bool) -> tuple[float, ...]:
    """P with Φ(−u) = exp(−u²/2)·s·P(1 − 2s), where s = c/(u + c): good to 1e-15, or 1e-7."""

    def scaled_tail(y: Floats) -> Floats:
        share = (1 - y) / 2
        return erfcx(loop.TAIL_PIVOT * (1 / share - 1) / math.sqrt(2)) / (2 * share)

    return tuple(
        Chebyshev.interpolate(scaled_tail, 10 if rough else 23).convert(kind=Polynomial).coef
    )
