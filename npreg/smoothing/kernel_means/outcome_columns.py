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
from npreg.smoothing.kernel_means.kernel_terms import UNBOUNDED, mirror_images

Matrix = Callable[[bool], Floats]
"""One outcome's factor as [distinct value, column]; given True, its slope in log h or λ."""

# An exact square root costs the cube of an outcome's distinct values. Past these many, quadrature
# takes over; that is later for a compact kernel, for which it is the less accurate.
MOST_EXACT_VALUES = 300
_MOST_EXACT_GAUSSIAN_VALUES = 100
_LEAST_EIGENVALUE = 1e-14  # of the largest; smaller ones are rounding error

_BLOCK_NUMBERS = 2**23  # rows times columns held at once
_MOST_NUMBERS = 2**31  # rows times columns in all, past which the criterion is refused

# The quadrature's nodes. Closer ones are more accurate and slower, and a kernel whose polynomial
# has a higher degree needs them closer.
_CUTOFF = 14.0  # a kernel this far down has a square of 1e-12 of its peak
_GAUSSIAN_SPACING = 0.63  # bandwidths; the midpoint rule then errs by 1e-10
_DEGREE_TO_HALVE_SPACING = 10
_COMPACT_NODES = 16  # on each side of a compact kernel
_COMPACT_NODES_PER_DEGREE = 4


class Columns:
    """The elementwise product of one matrix for each outcome, at the rows of a sample."""

    def __init__(self, sample: Sample, parts: Sequence[Matrix]) -> None:
        self._sample = sample
        self._parts = parts
        self._factors = [part(False) for part in parts]
        self.count = self._factors[0].shape[1]

    def weighted(self, slope_of: int | None = None) -> Floats:
        """The rows' weights, then the columns times them; or their slopes for one outcome."""
        out = np.empty((len(self._sample), 1 + self.count))
        out[:, 0] = self._sample.weights
        for k, factor in enumerate(self._factors):
            if k == slope_of:
                factor = self._parts[k](True)
            _, codes = self._sample.x.distinct(k)
            _multiply(out, factor, codes, k == 0)
        return out

    def gradient(self, adjoint: Floats) -> Floats:
        """∂/∂(each outcome's log h or λ) of Σ adjoint·`weighted`. It overwrites `adjoint`."""
        adjoint[:, 0] = 0.0
        return np.array([np.vdot(adjoint, self.weighted(k)) for k in range(len(self._parts))])


@compiled
def _multiply(out: Floats, factor: Floats, codes: Ints, first: bool) -> None:
    """Multiply row i of `out`, past its weight, by row `codes[i]` of `factor`.

    For the `first` factor the row is still unset, and starts from its weight.
    """
    for i in range(len(out)):
        weight = out[i, 0]
        line = out[i, 1:]
        multipliers = factor[codes[i]]
        for c in range(len(line)):
            line[c] = (weight if first else line[c]) * multipliers[c]


def blocks_of(columns: int, rows: int) -> list[slice]:
    """Slices of about equal size over the columns, each few enough to hold for all rows."""
    blocks = math.ceil(columns * rows / _BLOCK_NUMBERS)
    step = math.ceil(columns / blocks)
    return [slice(start, start + step) for start in range(0, columns, step)]


def on_a_line(distinct: Floats, nodes: Floats) -> Pairs:
    """One variable's distinct values as sources, against these nodes as targets."""
    return Pairs(Points(distinct[:, None], [True]), Points(nodes[:, None], [True]))


def kernel_matrix(axis: Axis, pairs: Pairs, slope: bool = False) -> Floats:
    """The kernel, or its slope in log h or λ, as [distinct value, node]."""
    distinct, nodes = pairs.sources.rows[:, 0], pairs.targets.rows[:, 0]
    if not isinstance(axis, Smooth):
        return axis.matrix(nodes, distinct, 0, slope).T
    # The engine's loop is several times quicker than `axis.matrix`.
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
    count = math.prod(sizes)  # a column for each combination of the outcomes' own columns
    if count * len(points) > _MOST_NUMBERS:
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
    """These columns of a square root, computing only once any that is chosen several times."""
    needed, places = np.unique(chosen, return_inverse=True)
    matrix = root(needed, slope)
    return matrix if np.array_equal(needed, chosen) else matrix[:, places]


def _root(dimension: Dimension, value: float, distinct: Floats) -> tuple[int, Root]:
    """The number of columns and their values: exact for few values, or else by quadrature."""
    axis = dimension.axis(value)
    if isinstance(dimension, Continuous) and isinstance(axis, Smooth):
        nodes, spacing = _nodes(axis, distinct, dimension.bounds)
        if axis.profile.compact:
            most_exact = MOST_EXACT_VALUES
        else:
            most_exact = min(len(nodes), _MOST_EXACT_GAUSSIAN_VALUES)
        if len(distinct) > most_exact or dimension.bounds != UNBOUNDED:
            return len(nodes), partial(_at_nodes, axis, dimension.bounds, nodes, spacing, distinct)
    return _by_eigenvectors(dimension.axis(value, "convolution"), distinct)


def _by_eigenvectors(convolved: Axis, distinct: Floats) -> tuple[int, Root]:
    """The exact square root Φ of the convolution kernel's matrix, and its number of columns."""
    gram = convolved.matrix(distinct, distinct, 0, False)
    gram_slope = convolved.matrix(distinct, distinct, 0, True)
    if isinstance(convolved, Smooth):  # a density's kernel has the factor 1/h
        gram_slope = (gram_slope - gram) / convolved.bandwidth
        gram = gram / convolved.bandwidth
    eigenvalues, vectors = np.linalg.eigh(gram)
    kept = eigenvalues > _LEAST_EIGENVALUE * eigenvalues[-1]
    lengths = np.sqrt(eigenvalues[kept])
    vectors = vectors[:, kept]
    root = vectors * lengths
    # Any S with S·Φᵀ + Φ·Sᵀ = the slope of the Gram matrix serves as the slope of Φ.
    projected = gram_slope @ vectors / lengths
    root_slope = projected - vectors @ (vectors.T @ projected) / 2

    def columns(chosen: Ints, slope: bool) -> Floats:
        return root_slope[:, chosen] if slope else root[:, chosen]

    return len(lengths), columns


def _nodes(axis: Smooth, distinct: Floats, bounds: tuple[float, float]) -> tuple[Floats, float]:
    """The midpoint rule's nodes within reach of the data, and their spacing."""
    profile = axis.profile
    low, high = bounds
    if axis.at_source or axis.at_target:
        raise ValueError("A conditional density's cv.ls needs bwtype='fixed'. Use 'cv.ml'.")
    degree = len(profile.coefficients) - 1
    if profile.compact:
        step = profile.support / (_COMPACT_NODES + _COMPACT_NODES_PER_DEGREE * degree)
    else:
        step = _GAUSSIAN_SPACING / (1 + degree / _DEGREE_TO_HALVE_SPACING)
    spacing = step * axis.bandwidth
    if high - low < math.inf:  # a whole number of cells must fit between the bounds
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
    """The square root by quadrature: √spacing times the kernel at the chosen nodes."""
    places = nodes[chosen]
    owners = None
    if bounds != UNBOUNDED:
        places, owners, _ = mirror_images(places, bounds, axis)
    profile = axis.profile
    if slope:  # of the kernel over h
        profile = profile.with_polynomial(axis.term(0, True).polynomial - profile.polynomial)
    matrix = kernel_matrix(Smooth(profile, axis.bandwidth), on_a_line(distinct, places))
    matrix *= math.sqrt(spacing) / axis.bandwidth
    return matrix if owners is None else add_by_label(owners, matrix.T, len(chosen)).T
