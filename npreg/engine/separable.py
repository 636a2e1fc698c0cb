"""The separable route: on a grid, a product kernel is one small linear map per axis.

Rows are spread onto the grid, the maps are applied axis by axis, and the targets read their
sums off. The cost is linear in the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from npreg.common import Floats
from npreg.engine import parallel, stencils
from npreg.engine.axes import Kernel, Monomial, Smooth, Terms, peak
from npreg.engine.grid_axes import (
    SOURCES,
    TARGETS,
    ExactAxis,
    GridAxis,
    SplineAxis,
    WindowAxis,
    spline_coefficients,
    stencil_points,
)
from npreg.engine.lanes import aligned_zeros
from npreg.engine.points import Points, add_by_label

_MOST_NUMBERS = 2**27  # held in one grid: 1 GiB
_MOST_EXACT_VALUES = 1024
_NO_INDEX = np.empty(0, np.int64)


@dataclass(frozen=True)
class Plan:
    """Grid axes by kernel axis, in storage order, and their estimated time on one core."""

    axes: dict[int, GridAxis]
    seconds: float


def plan_grid(
    kernel: Kernel, sources: Points, targets: Points, terms: Terms, direct_seconds: float
) -> Plan | None:
    """The cheapest grid, if one beats the direct route.

    Trimming the targets' tails keeps outliers from stretching it; they are summed directly.
    """
    best = None
    for trim in (0.0, 1e-4, 2e-3, 1e-2, 4e-2):
        axes = _grid_axes(kernel, sources, targets, trim)
        if axes is None:
            return None
        moving, mapping = _grid_seconds(axes, len(sources), len(targets), terms)
        seconds = moving + mapping + direct_seconds * trim * len(kernel)
        if seconds < (best.seconds if best else direct_seconds):
            best = Plan(axes, seconds)
        if mapping < moving or moving > direct_seconds:
            break
    return best


def _grid_axes(
    kernel: Kernel, sources: Points, targets: Points, trim: float
) -> dict[int, GridAxis] | None:
    axes: dict[int, GridAxis] = {}
    for d, axis in enumerate(kernel):
        options: list[GridAxis] = []
        variety = max(sources.variety[d], targets.variety[d])
        fixed = isinstance(axis, Smooth) and not (axis.at_source or axis.at_target)
        if not isinstance(axis, Smooth) or variety <= _MOST_EXACT_VALUES:
            options.append(ExactAxis(axis, sources.distinct(d)[0], targets.distinct(d)[0]))
        if isinstance(axis, Smooth) and fixed and axis.profile.compact:
            options.append(WindowAxis(axis, sources.distinct(d)[0], targets.distinct(d)[0]))
            options.sort(key=lambda option: option.nanoseconds(100))
        elif isinstance(axis, Smooth) and fixed:
            sketch = targets.sketch[d]
            cut = int(trim * len(sketch))
            low, high = (sketch[cut], sketch[-1 - cut]) if trim else targets.limits[d]
            if (high - low) / axis.bandwidth > 1e12:
                low = high = sketch[len(sketch) // 2]
            spline = SplineAxis(axis, sources.limits[d], (low, high))
            if not options or max(options[0].sizes) > 2 * max(spline.sizes) + 50:
                options = [spline]
        if not options:
            return None
        axes[d] = options[0]
    if sum(isinstance(axis, SplineAxis) for axis in axes.values()) > 3:
        return None
    return dict(sorted(axes.items(), key=lambda item: _rank(item[1])))


def _rank(axis: GridAxis) -> tuple[bool, bool, int]:
    """Axes that shrink the grid go first; long ones last, where their lines are contiguous."""
    sources, targets = axis.sizes
    return isinstance(axis, SplineAxis), targets > 0.6 * sources, targets


def _grid_seconds(
    axes: dict[int, GridAxis], n_sources: int, n_targets: int, terms: Terms
) -> tuple[float, float]:
    """The time to move rows on and off the grid, and to apply the axes' maps."""
    splines = sum(isinstance(axis, SplineAxis) for axis in axes.values())
    per_value = 3 + (0.8 * stencil_points() ** (splines - 1) if splines else 0)
    moving: float = (n_sources * terms.columns + n_targets * terms.size) * per_value
    moving += (n_sources + n_targets) * (3 * len(axes) + 4 * splines) + 1.5e5
    cells, mapping = math.prod(float(axis.sizes[SOURCES]) for axis in axes.values()), 0.0
    for step, axis in enumerate(axes.values(), start=1):
        share = step / len(axes)  # the terms branch apart axis by axis
        grids = terms.columns ** (1 - share) * terms.size**share
        calls, lines = len(terms.widths) ** share, cells / axis.sizes[SOURCES]
        before, cells = cells, lines * axis.sizes[TARGETS]
        if max(before, cells) * terms.columns > _MOST_NUMBERS:
            return 1e-9 * moving, math.inf
        mapping += calls * (2e4 + axis.nanoseconds(lines * grids / calls)) + 2 * cells * grids
    return 1e-9 * moving, 1e-9 * mapping


class GridSums:
    """Kernel sums on a grid. A sum of weights that is NaN, or under `floor`, must be redone."""

    def __init__(self, kernel: Kernel, sources: Points, targets: Points, plan: Plan) -> None:
        self.kernel, self.plan = kernel, plan
        self._axes = list(plan.axes.items())
        self._sources = _Layout(plan, sources, SOURCES)
        self._targets = _Layout(plan, targets, TARGETS)
        self.log_scale = np.zeros(len(targets))
        self._exact = all(isinstance(axis, ExactAxis) for axis in plan.axes.values())
        self.cancellation = 1e-6 if self._exact else 1e-2

    def add_up(self, values: Floats, terms: Terms) -> None:
        self._terms, self._grid = terms, self._sources.spread(values[:, : terms.columns])
        # An approximate axis errs by 1e-9 of the sum, plus 1e-15 of all the weight there is.
        share = 1e-6 / len(values) if self._exact else 1e-6
        self.floor = share * peak(self.kernel) * abs(self._grid[0].sum())
        self.values = np.empty((len(self.log_scale), terms.size))
        for batch, span in self._batches(terms):
            leaves = self._targets.blank(span.stop - span.start)
            tasks = [
                partial(self._forward, self._grid, 0, branch, terms, leaves, span.start)
                for branch in self._halves(batch)
            ]
            parallel.share(tasks, self.plan.seconds)
            self._targets.gather(leaves, self.values, span.start)
        for d, axis in self._axes:
            if isinstance(axis, SplineAxis):
                column, (low, high) = self._targets.points.rows[:, d], axis.core
                if (low, high) != tuple(self._targets.points.limits[d]):
                    self.values[(column < low) | (column > high), 0] = np.nan

    def gradient(self, adjoint: Floats) -> Floats:
        return np.sum([slopes for _, slopes in self._reverse(adjoint, self._terms, self._grid)], 0)

    def transposed(self, adjoint: Floats, terms: Terms) -> Floats:
        total = self._sources.blank(terms.columns)
        for grid, _ in self._reverse(adjoint, terms, None):
            total[: len(grid), : self._sources.cells] += grid.reshape(len(grid), -1)
        result = np.empty((len(self._sources.points), terms.columns))
        self._sources.gather(total, result, 0)
        return result

    def _reverse(
        self, adjoint: Floats, terms: Terms, grid: Floats | None
    ) -> Iterator[tuple[Floats, Floats]]:
        for batch, span in self._batches(terms):
            leaves = self._targets.spread(adjoint[:, span])
            tasks = [
                partial(self._backward, grid, 0, branch, terms, leaves, span.start)
                for branch in self._halves(batch)
            ]
            yield from parallel.share(tasks, self.plan.seconds)

    def _batches(self, terms: Terms) -> Iterator[tuple[list[Monomial], slice]]:
        """Runs of monomials whose grids fit in memory together, and their columns."""
        room, first = _MOST_NUMBERS // 4 // self._targets.cells, 0
        batch: list[Monomial] = []
        for monomial, width in terms.widths.items():
            if batch and terms.start[monomial] + width - first > room:
                yield batch, slice(first, terms.start[monomial])
                batch, first = [], terms.start[monomial]
            batch += [monomial] * (width > 0)
        yield batch, slice(first, terms.size)

    def _halves(self, batch: list[Monomial]) -> list[list[Monomial]]:
        """Work for two threads, cut where little is shared."""
        if self.plan.seconds < 4e-3 or len(batch) < 2:
            return [batch]
        ranked = sorted(batch, key=lambda monomial: [monomial.count(d) for d, _ in self._axes])
        middle = max(1, round(0.4 * len(ranked)))
        return [ranked[:middle], ranked[middle:]]

    def _branches(
        self, step: int, monomials: list[Monomial], terms: Terms
    ) -> Iterator[tuple[int, list[Monomial], int]]:
        """The monomials by their power of this step's axis, and the columns that each set needs."""
        by_power: dict[int, list[Monomial]] = {}
        for monomial in monomials:
            by_power.setdefault(monomial.count(self._axes[step][0]), []).append(monomial)
        for power, branch in by_power.items():
            yield power, branch, max(terms.widths[monomial] for monomial in branch)

    def _apply(
        self, step: int, grid: Floats, power: int, slope: bool = False, back: bool = False
    ) -> Floats:
        axis = self._axes[step][1]
        after = math.prod(self._sources.shape[step + 1 :])
        lines = grid.reshape(-1, axis.sizes[TARGETS if back else SOURCES], after)
        return axis.apply(lines, power, slope, back).reshape(len(grid), -1)

    def _forward(
        self,
        grid: Floats,
        step: int,
        monomials: list[Monomial],
        terms: Terms,
        leaves: Floats,
        first: int,
    ) -> None:
        if step == len(self._axes):
            start = terms.start[monomials[0]] - first
            leaves[start : start + len(grid), : grid.shape[1]] = grid
            return
        grid = grid if step else grid[:, : self._sources.cells]
        for power, branch, width in self._branches(step, monomials, terms):
            mapped = self._apply(step, grid[:width], power)
            self._forward(mapped, step + 1, branch, terms, leaves, first)

    def _backward(
        self,
        grid: Floats | None,
        step: int,
        monomials: list[Monomial],
        terms: Terms,
        leaves: Floats,
        first: int,
    ) -> tuple[Floats, Floats]:
        """The adjoint of this step's input and, given that input, the bandwidth gradient."""
        slopes = np.zeros(len(self.kernel))
        if step == len(self._axes):
            start = terms.start[monomials[0]] - first
            return leaves[start : start + terms.widths[monomials[0]], : self._targets.cells], slopes
        if grid is not None and not step:
            grid = grid[:, : self._sources.cells]
        parts = []
        for power, branch, width in self._branches(step, monomials, terms):
            mapped = None
            if grid is not None and step + 1 < len(self._axes):
                mapped = self._apply(step, grid[:width], power)
            adjoint, later = self._backward(mapped, step + 1, branch, terms, leaves, first)
            slopes += later
            if grid is not None:
                moved = self._apply(step, grid[:width], power, slope=True)
                slopes[self._axes[step][0]] += np.vdot(adjoint, moved)
            parts.append(self._apply(step, adjoint, power, back=True))
        result, *others = sorted(parts, key=len, reverse=True)
        for part in others:
            result[: len(part)] += part
        return result, slopes


class _Layout:
    """One side's rows on its grid, which is stored flat as [column, node] with spare room."""

    def __init__(self, plan: Plan, points: Points, side: int) -> None:
        self.points, self.shape = points, [axis.sizes[side] for axis in plan.axes.values()]
        self.cells, stride = math.prod(self.shape), math.prod(self.shape)
        positions, layout, rulers, stencil = _NO_INDEX, [], [], 0
        for d, axis in plan.axes.items():
            stride //= axis.sizes[side]
            if isinstance(axis, SplineAxis):
                layout.append((d, stride))
                rulers.append(axis.ruler(side))
                stencil = axis.points
            else:
                position = points.distinct(d)[1] * stride
                positions = positions + position if len(positions) else position
        self.positions, self.place = positions, None
        if layout:
            spline = spline_coefficients(stencil)
            arrays = points.rows, positions, np.array(layout), np.array(rulers), spline
            self.place = stencils.Placement(*arrays)
            self.row_seconds = 1e-9 * (4 + stencil ** (len(layout) - 1))
            # Visiting neighbours together matters only once the grid outgrows the cache.
            self.order = points.order if self.cells > 20_000 else _NO_INDEX

    def blank(self, columns: int) -> Floats:
        return np.zeros((columns, self.cells + stencils.WIDEST))

    def _row_blocks(self, columns: int) -> list[tuple[int, int]]:
        rows = len(self.points)
        step = min(-(-rows // 2), math.ceil(0.05 / (self.row_seconds * columns)))
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def spread(self, values: Floats) -> Floats:
        columns = values.shape[1]
        if self.place is None:
            return add_by_label(self.positions, values, self.cells).T
        values, grid = np.require(values, requirements=["C", "W"]), self.blank(columns)
        middle, seconds = columns // 2, self.row_seconds * values.size
        if len(self.place.layout) == 1 and self.cells < len(values) / 50:
            return self._spread_moments(self.place, values, grid)
        # Threads take different columns, or grids of their own, so that no node is shared.
        if columns == 1 and self.cells < len(values) / 10:
            move = partial(stencils.transfer, True, self.place, self.order)
            grids = {block: self.blank(1) for block in self._row_blocks(1)}
            parallel.share([partial(move, *b, values, 0, own) for b, own in grids.items()], seconds)
            return np.sum(list(grids.values()), axis=0)
        for block in self._row_blocks(columns):
            move = partial(stencils.transfer, True, self.place, self.order, *block, values)
            tasks = [
                partial(move, low, grid[low:high])
                for low, high in ((0, middle), (middle, columns))
                if low < high
            ]
            parallel.share(tasks, seconds / 4)
        return grid

    def _spread_moments(self, place: stencils.Placement, values: Floats, grid: Floats) -> Floats:
        rows, shape = len(values), (len(grid), self.cells, stencils.WIDEST)
        halves = {(0, rows // 2): aligned_zeros(*shape), (rows // 2, rows): aligned_zeros(*shape)}
        tasks = [partial(stencils.add_moments, place, *k, values, v) for k, v in halves.items()]
        parallel.share(tasks, 2e-9 * values.size)
        by_node = np.add(*halves.values())[..., : len(place.spline)] @ place.spline[::-1]
        for step in range(len(place.spline)):
            grid[:, step : step + self.cells] += by_node[..., step]
        return grid

    def gather(self, grid: Floats, out: Floats, first_column: int) -> None:
        if self.place is None:
            out[:, first_column : first_column + len(grid)] = grid.take(self.positions, axis=1).T
            return
        move = partial(stencils.transfer, False, self.place, self.order)
        tasks = [
            partial(move, *rows, out, first_column, grid) for rows in self._row_blocks(len(grid))
        ]
        parallel.share(tasks, self.row_seconds * len(grid) * len(self.points))
