"""The default search's guards against data that cross-validation misreads.

Each acts only on a stated trigger, and leaves a note for the summary.
"""

from collections.abc import Callable, Sequence

import numpy as np

from npreg.common import Floats, Ints
from npreg.methods.bandwidths.criterion import CriterionFactory
from npreg.methods.bandwidths.dimensions import Continuous, Dimension, is_continuous, rate
from npreg.methods.bandwidths.neighbours import Neighbours
from npreg.methods.bandwidths.search import Selection
from npreg.methods.sample import Sample

Search = Callable[..., Selection]


def _half_gap(dimension: Continuous) -> float:
    return dimension.resolution / 2 / dimension.kernel_sd


def _rule(sample: Sample, dimensions: Sequence[Dimension], k: int) -> float:
    """The reference bandwidth. A mass among many values counts once, or the scale would be 0."""
    dimension, values = dimensions[k], sample.x.distinct(k)[0]
    if isinstance(dimension, Continuous) and len(values) > 20 and _has_mass(sample, k):
        dimension = Continuous(values, None, dimension.family, dimension.order, density=True)
    return dimension.start(sample.effective_size ** (-1 / rate(dimensions)))


def _has_mass(sample: Sample, k: int) -> bool:
    """Whether one value of a variable holds five rows and a tenth of the weight."""
    codes = sample.x.distinct(k)[1]
    masses = np.bincount(codes, sample.weights)[np.bincount(codes) >= 5]
    return bool(masses.max(initial=0) >= len(sample) / 10)


def reaching_neighbours(sample: Sample, dimensions: Sequence[Dimension], values: Floats) -> Floats:
    """Bandwidths raised, if most rows stand alone, until a fit no longer runs through them."""
    if sample.x.labels.max() < len(sample) / 2:
        return values
    return np.maximum(values, [_half_gap(d) if type(d) is Continuous else 0 for d in dimensions])


def search_above_resolution(
    search: Search, factory: CriterionFactory, sample: Sample, dimensions: Sequence[Dimension],
    guarded: bool,
) -> tuple[Selection, list[int]]:  # fmt: skip
    """Look for a density's h above half the gap between values, and list where it ends there.

    Such a variable is heaped: it gets a rule of thumb if `guarded`, else the limit is lifted.
    """
    limits = {}
    heaped: list[int] = []
    for k, dimension in enumerate(dimensions):
        if type(dimension) is Continuous and dimension.density and not dimension.cumulated:
            lowest, highest = dimension.limits()
            # A point mass rewards ever smaller h, where passes are slow and nothing is learnt.
            spiked = _rule(sample, dimensions, k) / 8 if guarded and _has_mass(sample, k) else 0.0
            limits[k] = max(lowest, _half_gap(dimension), spiked), highest
    while True:
        selection = search(factory, sample, limits=limits)
        stuck = [k for k in limits if k not in heaped and selection.values[k] < 1.01 * limits[k][0]]
        if not stuck:
            return selection, sorted(heaped)
        heaped += stuck
        for k in stuck:
            rule = max(_rule(sample, dimensions, k), limits[k][0])
            limits[k] = (rule, rule) if guarded else dimensions[k].limits()


def blurred_masses(sample: Sample, dimensions: Sequence[Dimension], values: Floats) -> list[int]:
    """A distribution's variables with a tenth of their weight on one value, which h spreads out.

    F̂ counts half of such a mass at the value itself and the criterion all of it, so the search
    widens h to borrow the other half from the rows above.
    """
    found = []
    for k, dimension in enumerate(dimensions):
        if isinstance(dimension, Continuous) and dimension.cumulated:
            wide = values[k] > (
                1 if isinstance(dimension, Neighbours) else _half_gap(dimension) / 2
            )
            if wide and _has_mass(sample, k):
                found.append(k)
    return found


def limits_against_spikes(
    dimensions: Sequence[Dimension], values: Floats
) -> dict[int, tuple[float, float]]:
    """Ranges from √(distinct values) up for a generalized density's k, if any k is below that.

    With few neighbours its spikes hold more than unit mass, which the criteria reward.
    """
    limits = {
        k: (float(int(len(each.distinct) ** 0.5)), each.limits()[1])
        for k, each in enumerate(dimensions)
        if isinstance(each, Neighbours) and each.density and not each.adaptive
    }
    return limits if any(values[k] < least for k, (least, _) in limits.items()) else {}


def dominant_rows(
    search: Search, factory: CriterionFactory, sample: Sample, values: Floats
) -> Ints | None:
    """The few rows, if any, without which likelihood cross-validation would halve some h."""
    criterion = factory(sample)
    losses = criterion.row_losses(values)
    local = any(isinstance(each, Neighbours) for each in criterion.dimensions)  # h adapts already
    if losses is None or local or len(sample) < 10:
        return None
    # At the optimum the squared distances add up to about n, so such a row holds much of n.
    extreme = sample.weights * (losses - np.median(losses)) > max(3, 0.05 * len(sample))
    if not extreme.any():
        return None
    without = search(factory, sample.take(np.flatnonzero(~extreme)), start=values).values
    halved = (without < values / 2) & is_continuous(criterion.dimensions)
    return np.flatnonzero(extreme) if halved.any() else None


def twins_interpolate(factory: CriterionFactory, sample: Sample, values: Floats) -> bool:
    """Whether most rows have a twin that alone makes the fit look good."""
    if sample.clusters is not None or not sample.y.shape[1] or not any(sample.x.continuous):
        return False
    counts = np.bincount(sample.twins)
    if (counts[sample.twins] > 1).mean() <= 0.5 or len(counts) < 5:
        return False
    with_twins = factory(sample)
    without_twins = factory(sample.with_clusters(sample.twins))(values)[0]
    if with_twins.maximise:  # a conditional density; under natural ties, x does not fix y
        given = sample.x.rows[:, [not each.density for each in with_twins.dimensions]]
        value, fixes_y = with_twins(values)[0], len(np.unique(given, axis=0)) > 0.9 * len(counts)
        return fixes_y and not without_twins > value - with_twins.unit(value)
    spread = float(np.var(sample.y[:, -1]))
    return without_twins > 10 * with_twins(values)[0] and without_twins > 1e-12 * spread
