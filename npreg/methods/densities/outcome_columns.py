"""Functions of the outcomes, as columns whose kernel means make up a criterion.

For a conditional density, columns Φ with Φ·Φᵀ = the convolution kernel between rows turn
∫f̂(y | x)² dy into a sum of squared means, at a cost of n² or less instead of n³.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Axis, Smooth, plain_terms
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs, TooMuchWork, pair_weights
from npreg.methods.bandwidths.dimensions import Continuous, Dimension
from npreg.methods.densities.kernel_terms import mirror_images

Matrix = Callable[[bool], Floats]
"""One outcome's factor of the columns, as [row, column]; given True, its slope in log h or λ."""

MOST_EXACT_VALUES = 300
_BLOCK_NUMBERS, _MOST_NUMBERS = 2**23, 2**31
_CUTOFF = 14.0  # a kernel this far down has a square of 1e-12 of its peak


class Columns:
    """The product of one matrix for each outcome."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts, self._factors = parts, [part(False) for part in parts]
        self.values = reduce(np.multiply, self._factors)

    def gradient(self, adjoint: Floats, weights: Floats) -> Floats:
        """∂/∂(each outcome's log h or λ) of Σ weights·adjoint·values."""
        slopes = (
            reduce(np.multiply, self._factors[:k] + self._factors[k + 1 :], part(True))
            for k, part in enumerate(self._parts)
        )
        return np.array([weights @ np.vecdot(adjoint, slope) for slope in slopes])


def blocks_of(columns: int, rows: int) -> list[slice]:
    step = -(-columns // math.ceil(columns * rows / _BLOCK_NUMBERS))
    return [slice(start, start + step) for start in range(0, columns, step)]


def kernel_matrix(axis: Axis, nodes: Floats, distinct: Floats, codes: Ints) -> Matrix:
    """The weight of each row's outcome at each node."""
    if not isinstance(axis, Smooth):
        return lambda slope: axis.matrix(nodes, distinct, 0, slope).T[codes]
    return lambda slope: _weights(replace(axis, profile=axis.term(0, slope)), nodes, distinct)[
        codes
    ]


def _weights(axis: Smooth, nodes: Floats, distinct: Floats) -> Floats:
    """[distinct value, node], by the engine's loop: several times quicker than `axis.matrix`."""
    pairs = Pairs(Points(distinct[:, None], [True]), Points(nodes[:, None], [True]))
    adjoint, values = np.ones((len(nodes), 1)), np.ones((len(distinct), 1))
    return pair_weights(pairs, [axis], adjoint, values, plain_terms(1), np.zeros(len(nodes))).T


def square_roots(
    points: Points, dimensions: Sequence[Dimension], values: Floats
) -> Iterator[Columns]:
    """Blocks of columns Φ with Σ_c Φ[j, c]·Φ[l, c] = ∫k(y, Y_j)·k(y, Y_l) dy."""
    roots = [_root(d, values[k], points.distinct(k)[0]) for k, d in enumerate(dimensions)]
    sizes = [size for size, _ in roots]
    if (count := math.prod(sizes)) * len(points) > _MOST_NUMBERS:
        raise TooMuchWork(
            f"cv.ls would integrate over {count:,} values of the outcomes at each of "
            f"{len(points):,} rows. Use cv.ml."
        )
    for span in blocks_of(count, len(points)):
        chosen = np.unravel_index(np.arange(*span.indices(count)), sizes)
        yield Columns(
            [
                partial(_spread, root, chosen[k], points.distinct(k)[1])
                for k, (_, root) in enumerate(roots)
            ]
        )


Root = Callable[[Ints, bool], Floats]
"""Chosen columns of one outcome's square root, or of its slope, as [distinct value, column]."""


def _spread(root: Root, chosen: Ints, codes: Ints, slope: bool) -> Floats:
    needed, places = np.unique(chosen, return_inverse=True)
    matrix = root(needed, slope)[codes]
    return matrix if np.array_equal(needed, chosen) else matrix[:, places]


def _root(dimension: Dimension, value: float, distinct: Floats) -> tuple[int, Root]:
    """The number of columns and their values: exact for few values, or else by quadrature."""
    axis = dimension.axis(value)
    if isinstance(dimension, Continuous) and isinstance(axis, Smooth):
        nodes, spacing = _nodes(axis, distinct, dimension.bounds)
        most = MOST_EXACT_VALUES if axis.profile.compact else min(len(nodes), 100)
        if len(distinct) > most or dimension.bounds != Continuous.bounds:
            return len(nodes), partial(_at_nodes, axis, dimension.bounds, nodes, spacing, distinct)
    return _by_eigenvectors(dimension.axis(value, "convolution"), distinct)


def _by_eigenvectors(convolved: Axis, distinct: Floats) -> tuple[int, Root]:
    gram, moved = (convolved.matrix(distinct, distinct, 0, slope) for slope in (False, True))
    if isinstance(convolved, Smooth):
        gram, moved = gram / convolved.bandwidth, (moved - gram) / convolved.bandwidth
    variances, vectors = np.linalg.eigh(gram)
    kept = variances > 1e-14 * variances[-1]
    sizes, vectors = np.sqrt(variances[kept]), vectors[:, kept]
    # Any S with S·Φᵀ + Φ·Sᵀ = the slope of the Gram matrix serves as the slope of Φ.
    moved = moved @ vectors / sizes
    both = vectors * sizes, moved - vectors @ (vectors.T @ moved) / 2
    return len(sizes), lambda chosen, slope: both[slope][:, chosen]


def _nodes(axis: Smooth, distinct: Floats, bounds: tuple[float, float]) -> tuple[Floats, float]:
    """The midpoint rule's nodes within reach of the data. It errs by 1e-10 for a Gaussian."""
    profile, (low, high) = axis.profile, bounds
    if axis.at_source or axis.at_target:
        raise ValueError("A conditional density's cv.ls needs bwtype='fixed'. Use 'cv.ml'.")
    degree = len(profile.coefficients) - 1
    step = profile.support / (16 + 4 * degree) if profile.compact else 0.63 / (1 + degree / 10)
    spacing = step * axis.bandwidth
    if high - low < math.inf:
        spacing = (high - low) / math.ceil((high - low) / spacing)
    origin = next(end for end in (low, high, distinct[0]) if math.isfinite(end))
    reach = math.ceil(axis.bandwidth * profile.reach(_CUTOFF + degree) / spacing)
    cells = np.unique(np.floor((distinct - origin) / spacing))
    nodes = origin + spacing * (np.unique(cells[:, None] + np.arange(-reach, reach + 1)) + 0.5)
    return nodes[(nodes > low) & (nodes < high)], spacing


def _at_nodes(
    axis: Smooth, bounds: tuple[float, float], nodes: Floats, spacing: float, distinct: Floats,
    chosen: Ints, slope: bool,
) -> Floats:  # fmt: skip
    places, owners = nodes[chosen], None
    if bounds != Continuous.bounds:
        places, owners, _ = mirror_images(places, bounds, axis)
    profile = axis.profile
    if slope:  # of the kernel over h
        profile = profile.with_polynomial(axis.term(0, True).polynomial - profile.polynomial)
    matrix = _weights(Smooth(profile, axis.bandwidth), places, distinct)
    matrix *= math.sqrt(spacing) / axis.bandwidth
    return matrix if owners is None else add_by_label(owners, matrix.T, len(chosen)).T
