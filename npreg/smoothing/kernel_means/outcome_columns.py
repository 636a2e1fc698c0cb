"""Functions of the outcomes, as columns whose kernel means make up a criterion.

For a conditional density, columns Φ with Φ·Φᵀ = the convolution kernel between rows turn
∫f̂(y | x)² dy into a sum of squared means, at a cost of n² or less instead of n³.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.common import Floats, Ints
from npreg.engine.axes import Axis, Smooth, plain_terms
from npreg.engine.lanes import compiled
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Pairs, TooMuchWork, pair_weights
from npreg.sampling.sample import Sample
from npreg.smoothing.kernel_means.kernel_terms import mirror_images

Matrix = Callable[[bool], Floats]
"""One outcome's factor as [distinct value, column]; given True, its slope in log h or λ."""

MOST_EXACT_VALUES = 300
_BLOCK_NUMBERS, _MOST_NUMBERS = 2**23, 2**31
_CUTOFF = 14.0  # a kernel this far down has a square of 1e-12 of its peak


class Columns:
    """The product of one matrix for each outcome, at the rows of a sample."""

    def __init__(self, sample: Sample, parts: Sequence[Matrix]) -> None:
        self._sample, self._parts, self._factors = sample, parts, [part(False) for part in parts]
        self.count = self._factors[0].shape[1]

    def weighted(self, slope_of: int | None = None) -> Floats:
        """The rows' weights, then the columns times them; or their slopes for one outcome."""
        out = np.empty((len(self._sample), 1 + self.count))
        out[:, 0] = self._sample.weights
        for k, factor in enumerate(self._factors):
            factor = self._parts[k](True) if k == slope_of else factor
            _multiply(out, factor, self._sample.x.distinct(k)[1], k == 0)
        return out

    def gradient(self, adjoint: Floats) -> Floats:
        """∂/∂(each outcome's log h or λ) of Σ adjoint·`weighted`. It overwrites `adjoint`."""
        adjoint[:, 0] = 0.0
        return np.array([np.vdot(adjoint, self.weighted(k)) for k in range(len(self._parts))])


@compiled
def _multiply(out: Floats, factor: Floats, codes: Ints, first: bool) -> None:
    for i in range(len(out)):
        weight, line, by = out[i, 0], out[i, 1:], factor[codes[i]]
        for c in range(len(line)):
            line[c] = (weight if first else line[c]) * by[c]


def blocks_of(columns: int, rows: int) -> list[slice]:
    step = -(-columns // math.ceil(columns * rows / _BLOCK_NUMBERS))
    return [slice(start, start + step) for start in range(0, columns, step)]


def on_a_line(distinct: Floats, nodes: Floats) -> Pairs:
    return Pairs(Points(distinct[:, None], [True]), Points(nodes[:, None], [True]))


def kernel_matrix(axis: Axis, pairs: Pairs, slope: bool = False) -> Floats:
    """[distinct value, node]. The engine's loop is several times quicker than `axis.matrix`."""
    distinct, nodes = pairs.sources.rows[:, 0], pairs.targets.rows[:, 0]
    if not isinstance(axis, Smooth):
        return axis.matrix(nodes, distinct, 0, slope).T
    kernel = [replace(axis, profile=axis.term(0, slope))]
    adjoint, values = np.ones((len(nodes), 1)), np.ones((len(distinct), 1))
    return pair_weights(pairs, kernel, adjoint, values, plain_terms(1), np.zeros(len(nodes))).T


def square_roots(
    sample: Sample, dimensions: Sequence[Dimension], values: Floats
) -> Iterator[Columns]:
    """Blocks of columns Φ with Σ_c Φ[j, c]·Φ[l, c] = ∫k(y, Y_j)·k(y, Y_l) dy."""
    points = sample.x
    roots = [_root(d, values[k], points.distinct(k)[0]) for k, d in enumerate(dimensions)]
    sizes = [size for size, _ in roots]
    if (count := math.prod(sizes)) * len(points) > _MOST_NUMBERS:
        raise TooMuchWork(
            f"cv.ls would integrate over {count:,} values of the outcomes at each of "
            f"{len(points):,} rows. Use cv.ml."
        )
    for span in blocks_of(count, len(points)):
        chosen = np.unravel_index(np.arange(*span.indices(count)), sizes)
        parts = [partial(_repeated, root, chosen[k]) for k, (_, root) in enumerate(roots)]
        yield Columns(sample, parts)


Root = Callable[[Ints, bool], Floats]
"""Chosen columns of one outcome's square root, or of its slope, as [distinct value, column]."""


def _repeated(root: Root, chosen: Ints, slope: bool) -> Floats:
    needed, places = np.unique(chosen, return_inverse=True)
    matrix = root(needed, slope)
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
    axis: Smooth,
    bounds: tuple[float, float],
    nodes: Floats,
    spacing: float,
    distinct: Floats,
    chosen: Ints,
    slope: bool,
) -> Floats:
    places, owners = nodes[chosen], None
    if bounds != Continuous.bounds:
        places, owners, _ = mirror_images(places, bounds, axis)
    profile = axis.profile
    if slope:  # of the kernel over h
        profile = profile.with_polynomial(axis.term(0, True).polynomial - profile.polynomial)
    matrix = kernel_matrix(Smooth(profile, axis.bandwidth), on_a_line(distinct, places))
    matrix *= math.sqrt(spacing) / axis.bandwidth
    return matrix if owners is None else add_by_label(owners, matrix.T, len(chosen)).T
