"""The compiled loop over pairs of rows.

A tile of targets sits in the lanes of a vector, and sources pass by in blocks, nearest
first, down a tree of bounding boxes that skips those too far away to matter. Weights are
powers of two: the axes add their exponents, and each pair costs one exponential.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from npreg.common import Floats, Ints
from npreg.engine.lanes import (
    absolute,
    aligned_zeros,
    compiled,
    if_less,
    inlined,
    largest,
    maximum,
    power_of_two,
    rounded,
    store,
    total,
    vectors_of,
)

LANES = 32
BLOCK = 16  # sources at a time: their weights and offsets stay in the first-level cache
LEAF = 64  # sources in the smallest bounding box
load, fill = vectors_of(LANES)

SUMS, GRADIENT, TRANSPOSED, WEIGHTS = range(4)  # what a sweep computes
TABLE, GAUSSIAN, GENERAL = range(3)  # how an axis is evaluated
VALUE, SLOPE, DERIVATIVE, NORMAL_TAIL = range(4)  # an axis's polynomials
NOTHING = -1e300  # the exponent of a zero weight
TAIL_PIVOT = 5.0

AXIS = np.dtype(
    [(name, "f8") for name in ("decay", "support", "bandwidth", "per_unit")]
    + [(name, "i8") for name in ("kind", "levels", "first_level", "first_entry")]
    + [("lengths", "i8", 4), ("polynomials", "f8", (4, 24))]
    + [(name, "?") for name in ("folded", "cumulative", "score")],
    align=True,
)
_EXP2 = tuple(Chebyshev.interpolate(np.exp2, 10, (-0.5, 0.5)).convert(kind=Polynomial).coef[::-1])
_EXP2 = (*_EXP2[:-1], 1.0)


class Side(NamedTuple):
    """Sources or targets in spatial order. `stretch` and `groups` are 0 × 0 if unused."""

    rows: Floats
    stretch: Floats
    groups: Floats


@inlined
def _exp2(exponent: Any) -> Any:
    whole = rounded(exponent)
    rest = exponent - whole
    value = fill(_EXP2[0])
    for k in range(1, len(_EXP2)):
        value = value * rest + _EXP2[k]
    return if_less(exponent, -200.0, 0.0, value * power_of_two(whole))


@inlined
def _polynomial(axis: Any, which: int, at: Any) -> Any:
    value = fill(0.0)
    for degree in range(axis.lengths[which] - 1, -1, -1):
        value = value * at + axis.polynomials[which, degree]
    return value


@inlined
def _shape(axis: Any, which: int, u: Any) -> Any:
    """One of an axis's functions of u, less whatever the exponent carries."""
    bound = min(axis.support, 1e3)
    at = maximum(if_less(u, bound, u, bound), -bound)
    value = _polynomial(axis, which, absolute(at) if axis.folded else at)
    if not axis.cumulative:
        return value
    if axis.support < math.inf:
        inside = value if which == VALUE else if_less(u, bound, value, 0.0)
        return if_less(-bound, u, inside, 0.0)
    bell = _exp2(at * at * -axis.decay)
    if which != VALUE:
        return value * bell
    share = TAIL_PIVOT / (absolute(at) + TAIL_PIVOT)
    tail = bell * share * _polynomial(axis, NORMAL_TAIL, 1.0 - 2.0 * share)
    return value * bell + if_less(u, 0.0, tail, 1.0 - tail)


@inlined
def _ratio(axis: Any, which: int, u: Any) -> Any:
    value = _shape(axis, VALUE, u)
    return if_less(0.0, absolute(value), _shape(axis, which, u) / value, 0.0)


@inlined
def _within_reach(axes: Any, tile: Floats, boxes: Floats, node: int, floor: Any) -> bool:
    """Whether any source in a box can have an exponent above `floor` at any target."""
    for d in range(len(axes)):
        axis = axes[d]
        if axis.kind != TABLE:
            x = load(tile, (0, d))
            gap = maximum(boxes[node, 0, d] - x, 0.0)
            if not axis.cumulative:
                gap = maximum(gap, x - boxes[node, 1, d])
            widest = boxes[node, 2, d] if boxes.shape[1] > 2 else 1.0  # of the sources' stretches
            u = gap * load(tile, (2, d)) * (1 / widest)
            floor = if_less(u, axis.support * (1 + 1e-9), floor + u * u * axis.decay, math.inf)
    return largest(0.0 - floor) > 0


@inlined
def _distance(axes: Any, tile: Floats, boxes: Floats, node: int, lane: int) -> float:
    distance = 0.0
    for d in range(len(axes)):
        if axes[d].kind != TABLE:
            x = tile[0, d, lane]
            gap = max(boxes[node, 0, d] - x, x - boxes[node, 1, d], 0.0)
            distance += (gap * tile[2, d, lane]) ** 2
    return distance


@inlined
def _weigh_axis(
    axis: Any,
    d: int,
    sources: Side,
    start: int,
    count: int,
    tile: Floats,
    tables: Floats,
    work: Floats,
    offsets: Floats,
) -> None:
    """Add one axis to a block's exponents (work[0]) and factors (work[1]), and set its offsets."""
    x, per_bandwidth = load(tile, (0, d)), load(tile, (2, d))
    rows, wanted, per_unit = sources.rows, len(offsets) > 0, axis.per_unit
    if axis.kind == TABLE:
        for j in range(count):
            level = rows[start + j, d]
            exponent = load(tables, (0, axis.first_level + int(level)))
            store(work, (0, j), load(work, (0, j)) + exponent)
            if wanted:
                store(offsets, (d, j), if_less(0.0, absolute(x - level), 1.0, 0.0))
    elif axis.kind == GAUSSIAN:
        per_bandwidth *= math.sqrt(axis.decay)
        for j in range(count):
            gap = rows[start + j, d] - x
            u = gap * per_bandwidth
            store(work, (0, j), load(work, (0, j)) - u * u)
            if wanted:
                store(offsets, (d, j), gap * per_unit)
    else:
        radius = load(tile, (1, d)) * axis.support
        for j in range(count):
            stretch = sources.stretch[start + j, d] if len(sources.stretch) else 1.0
            gap = rows[start + j, d] - x
            u = gap * per_bandwidth * (-1 / stretch)
            if not axis.cumulative:
                exponent = load(work, (0, j)) - u * u * axis.decay
                store(work, (0, j), if_less(absolute(gap), radius * stretch, exponent, NOTHING))
            store(work, (1, j), load(work, (1, j)) * _shape(axis, VALUE, u))
            if wanted:
                offset = _ratio(axis, DERIVATIVE, u) / stretch if axis.score else gap * per_unit
                store(offsets, (d, j), offset)


@inlined
def _slope_of_axis(
    axis: Any,
    d: int,
    sources: Side,
    start: int,
    count: int,
    tile: Floats,
    tables: Floats,
    work: Floats,
) -> Any:
    """Σ_j work[0, j]·∂log K/∂θ over a block, for this axis's θ: log h or λ."""
    x, per_bandwidth = load(tile, (0, d)), load(tile, (2, d))
    rows, slope = sources.rows, fill(0.0)
    if axis.kind == TABLE:
        for j in range(count):
            level = axis.first_level + int(rows[start + j, d])
            slope += load(work, (0, j)) * load(tables, (1, level))
    elif axis.kind == GAUSSIAN:
        for j in range(count):
            gap = rows[start + j, d] - x
            slope += load(work, (0, j)) * gap * gap
        slope *= per_bandwidth * per_bandwidth * (2 * math.log(2) * axis.decay)
    else:
        for j in range(count):
            stretch = sources.stretch[start + j, d] if len(sources.stretch) else 1.0
            u = (x - rows[start + j, d]) * per_bandwidth * (1 / stretch)
            slope += load(work, (0, j)) * _ratio(axis, SLOPE, u)
    return slope


@inlined
def _apply_terms(
    mode: int,
    program: Ints,
    values: Floats,
    start: int,
    count: int,
    products: Floats,
    offsets: Floats,
    terms: Floats,
    work: Floats,
) -> None:
    """Run a block's weights (products[0]) through each monomial, two columns at a time.

    SUMS adds to `terms`. The other modes read adjoints from it, and add either to `values`
    (TRANSPOSED) or to each pair's total in work[0].
    """
    for m in range(len(program)):
        depth, d, first, width = program[m, 0], program[m, 1], program[m, 2], program[m, 3]
        # Products that are read only once are cheaper to form in passing than to store.
        stored = not depth or width > 2 or (m + 1 < len(program) and program[m + 1, 0] > depth)
        if depth and stored:
            for j in range(count):
                store(products, (depth, j), load(products, (depth - 1, j)) * load(offsets, (d, j)))
        for c in range(0, width, 2):
            both = c + 1 < width
            one, two = load(terms, (0, first + c)), load(terms, (0, first + c + 1))
            for j in range(count):
                product = load(products, (depth - (not stored), j))
                if not stored:
                    product *= load(offsets, (d, j))
                if mode == SUMS:
                    one += product * values[start + j, c]
                    if both:
                        two += product * values[start + j, c + 1]
                elif mode == TRANSPOSED:
                    values[start + j, c] += total(product * one)
                    if both:
                        values[start + j, c + 1] += total(product * two)
                else:
                    pair = one * values[start + j, c]
                    if both:
                        pair += two * values[start + j, c + 1]
                    store(work, (0, j), load(work, (0, j)) + product * pair)
            store(terms, (0, first + c), one)
            store(terms, (0, first + c + 1), two)


@inlined
def _load_tile(
    axes: Any, entries: Floats, targets: Side, first: int, tile: Floats, tables: Floats
) -> None:
    """Fill the lanes with coordinates, h, 1/h and groups; spare lanes repeat the last target."""
    for lane in range(LANES):
        i = min(first + lane, len(targets.rows) - 1)
        for g in range(targets.groups.shape[1]):
            tile[3, g, lane] = targets.groups[i, g]
        for d in range(len(axes)):
            axis, x = axes[d], targets.rows[i, d]
            bandwidth = axis.bandwidth * (targets.stretch[i, d] if len(targets.stretch) else 1.0)
            tile[0, d, lane], tile[1, d, lane], tile[2, d, lane] = x, bandwidth, 1 / bandwidth
            for level in range(axis.levels):
                entry = axis.first_entry + int(x) * axis.levels + level
                tables[0, axis.first_level + level, lane] = entries[0, entry]
                tables[1, axis.first_level + level, lane] = entries[1, entry]


@compiled
def sweep(
    mode: int,
    axes: Any,
    entries: Floats,
    base: float,
    cutoff: float,
    program: Ints,
    sources: Side,
    boxes: Floats,
    values: Floats,
    targets: Side,
    scales: Floats,
    by_target: Floats,
    out: Floats,
) -> None:
    """Visit every pair that matters, with weights divided by 2^scale of their target.

    SUMS writes `by_target` and `scales`; the other modes read them as adjoints and scales.
    GRADIENT adds to out[0], TRANSPOSED adds to `values`, WEIGHTS writes out[source, target].
    """
    n_axes, n_terms, leaves = len(axes), by_target.shape[1], len(boxes) // 2
    depth, levels, general = 0, 0, False
    for m in range(len(program)):
        depth = max(depth, program[m, 0])
    for d in range(n_axes):
        levels += axes[d].levels
        general |= axes[d].kind == GENERAL
    groupings = sources.groups.shape[1]
    tile, tables = aligned_zeros(4, max(n_axes, groupings), LANES), aligned_zeros(2, levels, LANES)
    terms, slopes = aligned_zeros(1, n_terms + 2, LANES), aligned_zeros(1, n_axes, LANES)
    # The spare row keeps buffers from lying exactly 4 KiB apart, which stalls loads.
    work, products = aligned_zeros(2, BLOCK + 1, LANES), aligned_zeros(depth + 1, BLOCK + 1, LANES)
    offsets = aligned_zeros(n_axes if depth else 0, BLOCK + 1, LANES)
    stack = np.zeros(64, np.int64)

    for first in range(0, len(targets.rows), LANES):
        _load_tile(axes, entries, targets, first, tile, tables)
        used = min(LANES, len(targets.rows) - first)
        for lane in range(LANES):
            i = first + min(lane, used - 1)
            terms[0, -1, lane] = NOTHING / 2 if mode == SUMS else scales[i]
            for t in range(n_terms):
                terms[0, t, lane] = by_target[i, t] if mode != SUMS and lane < used else 0.0
        scale = load(terms, (0, n_terms + 1))
        stack[0], height, neediest = 1, 1, LANES // 2
        while height:
            height -= 1
            node = stack[height]
            if boxes[node, 0, 0] == math.inf:
                continue
            if not _within_reach(axes, tile, boxes, node, scale - (base + cutoff)):
                continue
            if node < leaves:
                left = _distance(axes, tile, boxes, 2 * node, neediest)
                nearer = 2 * node + (_distance(axes, tile, boxes, 2 * node + 1, neediest) < left)
                stack[height], stack[height + 1] = nearer ^ 1, nearer
                height += 2
                continue

            end = min((node - leaves + 1) * LEAF, len(sources.rows))
            for start in range((node - leaves) * LEAF, end, BLOCK):
                count = min(BLOCK, end - start)
                for j in range(count):
                    store(work, (0, j), fill(base))
                    if general:
                        store(work, (1, j), fill(1.0))
                for g in range(groupings):
                    group = load(tile, (3, g))
                    for j in range(count):
                        apart = absolute(group - sources.groups[start + j, g])
                        store(work, (0, j), if_less(0.0, apart, load(work, (0, j)), NOTHING))
                for d in range(n_axes):
                    _weigh_axis(axes[d], d, sources, start, count, tile, tables, work, offsets)
                if mode == SUMS:
                    # Keep each target's largest weight near 1, so that none underflows.
                    top = scale
                    for j in range(count):
                        top = maximum(load(work, (0, j)), top)
                    if largest(top - scale) > 4:
                        shrink, scale = _exp2(scale - rounded(top)), rounded(top)
                        for t in range(n_terms):
                            store(terms, (0, t), load(terms, (0, t)) * shrink)
                        # The target with the least weight so far is the one that stops skipping.
                        store(terms, (0, n_terms + 1), scale)
                        for lane in range(LANES):
                            if terms[0, -1, lane] < terms[0, -1, neediest]:
                                neediest = lane
                for j in range(count):
                    weight = _exp2(load(work, (0, j)) - scale)
                    store(products, (0, j), weight * load(work, (1, j)) if general else weight)
                    store(work, (0, j), fill(0.0))
                _apply_terms(mode, program, values, start, count, products, offsets, terms, work)
                if mode == GRADIENT:
                    for d in range(n_axes):
                        slope = _slope_of_axis(
                            axes[d], d, sources, start, count, tile, tables, work
                        )
                        store(slopes, (0, d), load(slopes, (0, d)) + slope)
                elif mode == WEIGHTS:
                    for j in range(count):
                        store(out, (start + j, first), load(work, (0, j)))

        if mode == SUMS:
            store(terms, (0, n_terms + 1), if_less(NOTHING / 4, scale, scale, 0.0))
            for lane in range(used):
                scales[first + lane] = terms[0, -1, lane]
                for t in range(n_terms):
                    by_target[first + lane, t] = terms[0, t, lane]
    if mode == GRADIENT:
        for d in range(n_axes):
            out[0, d] = total(load(slopes, (0, d)))
