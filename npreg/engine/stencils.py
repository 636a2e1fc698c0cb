"""Compiled moves between rows and a grid, and the running sums of a compact kernel."""

from typing import Any, NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.lanes import compiled, if_less, inlined, prefetch, store, total, vectors_of

WIDEST = 16
load, fill = vectors_of(WIDEST)
_BITS = 1.0 * (np.arange(WIDEST) & 2 ** np.arange(4)[:, None])  # of each lane's number


class Placement(NamedTuple):
    """Where rows fall on a flat grid whose last one to three axes are B-spline axes.

    `cells` is each row's flat position over the exact axes, or empty if there are none.
    Each spline axis has (column, stride) in `layout` and (origin, 1/spacing, first, last) in
    `rulers`: both sides share the origin, so that they round alike.
    `spline[k]` holds the k-th Horner coefficient of the weights across a stencil.
    """

    rows: Floats
    cells: Ints
    layout: Ints
    rulers: Floats
    spline: Floats


@inlined
def _stencil(spline: Floats, fraction: float) -> Any:
    weights = load(spline, 0)
    for k in range(1, len(spline)):
        weights = weights * fraction + load(spline, k)
    return weights


@inlined
def _locate(x: float, rulers: Floats, d: int) -> tuple[int, float]:
    """The node at which a stencil starts, and the fraction of a step past it."""
    position = min(max((x - rulers[d, 0]) * rulers[d, 1] - rulers[d, 2], 0.0), rulers[d, 3])
    node = int(position)
    return node, position - node


@compiled
def add_moments(place: Placement, start: int, stop: int, values: Floats, moments: Floats) -> None:
    """Add each row's values·fraction^k to moments[column, node, k], on one spline axis.

    Stencils are polynomials in the fraction, so a crowded node's rows can then share one.
    """
    rows, cells, layout, rulers, _ = place
    column, ruler = layout[0, 0], rulers.copy()
    one, two, four, eight = load(_BITS, 0), load(_BITS, 1), load(_BITS, 2), load(_BITS, 3)
    for i in range(start, stop):
        node, t = _locate(rows[i, column], ruler, 0)
        node += cells[i] if len(cells) else 0
        square = t * t
        fourth = square * square
        powers = if_less(0.0, one, t, 1.0) * if_less(0.0, two, square, 1.0)
        powers *= if_less(0.0, four, fourth, 1.0) * if_less(0.0, eight, fourth * fourth, 1.0)
        for c in range(len(moments)):
            store(moments, (c, node), load(moments, (c, node)) + powers * values[i, c])


@compiled
def transfer(
    spreading: bool,
    place: Placement,
    order: Ints,
    start: int,
    stop: int,
    values: Floats,
    first_column: int,
    grid: Floats,
) -> None:
    """Add rows start:stop of `values` to grid[column, node], or read them off it.

    Rows are taken in `order`, if it is not empty. Rows off the grid count as lying at its edge.
    """
    rows, cells, layout, rulers, spline = place
    points, n_axes = len(spline), len(layout)
    outer = np.ones((2, WIDEST))
    counts = (points if n_axes > 1 else 1), (points if n_axes > 2 else 1)
    strides = layout[max(n_axes - 2, 0), 1], layout[0, 1]
    for visit in range(start, stop):
        i = order[visit] if len(order) else visit
        if visit + 8 < len(order):  # rows near in space are far apart in memory
            ahead = order[visit + 8]
            prefetch(rows, ahead)
            prefetch(cells, ahead)
            for c in range(0, len(grid) + 7, 8):
                prefetch(values, (ahead, first_column + min(c, len(grid) - 1)))
        corner, inner = cells[i] if len(cells) else 0, fill(0.0)
        for d in range(n_axes):
            node, fraction = _locate(rows[i, layout[d, 0]], rulers, d)
            corner += node * layout[d, 1]
            inner = _stencil(spline, fraction)
            if d < n_axes - 1:
                store(outer, n_axes - 2 - d, inner)
        for c in range(len(grid)):
            moved = inner * values[i, first_column + c] if spreading else fill(0.0)
            for far in range(counts[1]):
                for near in range(counts[0]):
                    at = corner + far * strides[1] + near * strides[0]
                    weight = outer[1, far] * outer[0, near]
                    if spreading:
                        store(grid, (c, at), load(grid, (c, at)) + moved * weight)
                    else:
                        moved += load(grid, (c, at)) * weight
            if not spreading:
                values[i, first_column + c] = total(moved * inner)


@compiled
def add_window_sums(
    targets: Floats,
    sources: Floats,
    low: float,
    high: float,
    bandwidth: float,
    coefficients: Floats,
    lines: Floats,
    out: Floats,
) -> None:
    """Add Σ_j P((x_i − X_j)/h)·lines[:, j] over low < x_i − X_j < high to out[:, i].

    Both are sorted. The window's moments are updated as it slides, and restarted about a
    new centre every half window, which keeps rounding local and the cost linear.
    """
    size, n_lines = len(coefficients), len(lines)
    moments, shifted = np.zeros((n_lines, size)), np.zeros(size)
    first, end, centre, renewal = 0, 0, 0.0, -np.inf
    for i in range(len(targets)):
        x = targets[i]
        if x > renewal:
            centre, renewal = x + (high - low) / 4, x + (high - low) / 2
            while first < len(sources) and x - sources[first] >= high:
                first += 1
            end = first
            for line in range(n_lines):
                for k in range(size):
                    moments[line, k] = 0.0
        while True:
            if end < len(sources) and x - sources[end] > low:
                j, sign, end = end, 1.0, end + 1
            elif first < end and x - sources[first] >= high:
                j, sign, first = first, -1.0, first + 1
            else:
                break
            offset = (centre - sources[j]) / bandwidth
            for line in range(n_lines):
                term = sign * lines[line, j]
                for k in range(size):
                    moments[line, k] += term
                    term *= offset
        if first == end:
            continue
        shift = (x - centre) / bandwidth
        for k in range(size):
            shifted[k] = coefficients[k]
        for done in range(size - 1):
            for k in range(size - 2, done - 1, -1):
                shifted[k] += shift * shifted[k + 1]
        for line in range(n_lines):
            value = 0.0
            for k in range(size):
                value += shifted[k] * moments[line, k]
            out[line, i] += value
