"""Groupings of rows that may share their errors, as labels by which to hold them out together.

Rows are grouped by equal regressors, by an equal value of one variable, or by *span*: a stretch
of consecutive distinct values, such as some months of a time series.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npreg.bandwidths.findings import Code, Finding
from npreg.common import Bools, Floats, Ints
from npreg.sampling.sample import Sample, crossed

HOLD_OUTS = (Code.TIED_REGRESSORS, Code.TIED_VALUES, Code.SPANS, Code.HEAPS, Code.TWINS)
"""The codes of the findings that group rows."""

LEAST_GROUPED_SHARE = 0.05  # of the rows; fewer tied ones cannot move a criterion far

# A common value belongs to the population, as an age does, and not to one school or firm. Lower
# thresholds would miss large clusters, and higher ones would smooth over sound cell means.
_COMMON_ROWS = 30
_COMMON_SHARE = 1 / 20
_COMMON_SHARE_ON_A_GRID = 1 / 200  # evenly spaced values are more often ages or years

_SPAN_FACTOR = 1.5  # longer spans keep more dependence within them, but leave fewer clusters
_FEWEST_CLUSTERS = 5  # merging may make no cluster larger than one part in this many
_ROUNDING = 1e-10  # of the range; a mean computed twice can differ by this much
_GRID_STEP_QUANTILE = 0.1  # of the gaps: low, but not the least, which one stray value would set
_SAME_GAP = 1.01  # times the least gap, to allow for values stored with few digits
_GRID_SHARE = 0.75  # of the gaps; the rest may be holes, as in a sparse tail


def group_labels(sample: Sample, finding: Finding) -> Ints:
    """Labels from 0, equal for the rows that a finding holds out together.

    Rows at a regressor's common values are not grouped: each has a label to itself.
    """
    if finding.code is Code.TWINS:
        return sample.duplicate_labels
    if finding.code is Code.HEAPS:
        return _cell_labels(sample, finding.axes)
    if finding.code is Code.TIED_REGRESSORS:
        labels = _cell_labels(sample, finding.axes)
        ungrouped = np.bincount(labels)[labels] >= _COMMON_ROWS
        for axis in finding.axes:
            if sample.x.continuous[axis]:
                ungrouped &= _has_common_value(sample, axis)
    else:
        (axis,) = finding.axes
        labels = _value_ranks(sample, axis)
        ungrouped = _has_common_value(sample, axis)
        if finding.code is Code.SPANS:
            labels = _span_labels(labels)
    singletons = -1 - np.arange(len(sample))  # negative, so that they match no group's label
    return np.unique(np.where(ungrouped, singletons, labels), return_inverse=True)[1]


def holding_out(sample: Sample, finding: Finding) -> Sample:
    """The sample with a finding's groups added to those that cross-validation holds out.

    A grouping by one variable also sets that axis's entry in `steps` or `least_widths`.
    """
    sample = replace(sample, hold_outs=(*sample.hold_outs, group_labels(sample, finding)))
    if len(finding.axes) != 1:
        return sample
    (axis,) = finding.axes
    values = _merged_values(sample, axis)
    if finding.code is Code.HEAPS:
        return replace(sample, steps={**sample.steps, axis: _grid_step(values)})
    if finding.code is Code.SPANS:
        width = span_kernel_width(values)
    else:
        width = float(np.median(np.diff(values)))
    return replace(sample, least_widths={**sample.least_widths, axis: width})


def has_ties(sample: Sample, axis: int) -> bool:
    """Whether enough pairs of rows are tied along an axis to move a criterion."""
    sizes = np.bincount(_value_ranks(sample, axis))
    ordered_pairs = sizes @ (sizes - 1)
    return bool(ordered_pairs >= LEAST_GROUPED_SHARE * len(sample))


def clustered(sample: Sample, finding: Finding) -> Sample:
    """The sample with its errors clustered by a finding's groups, joined with any clusters given.

    It is unchanged if that would put every row in one cluster.
    """
    labels = group_labels(sample, finding)
    if sample.clusters is not None:
        labels = joined([sample.clusters, labels])
    if not labels.any():
        return sample
    return sample.with_clusters(labels)


def joined(groupings: Sequence[Ints]) -> Ints:
    """The finest labels under which every group of every grouping stays whole.

    A grouping that cuts across the earlier ones, as years cut across firms, would merge them all
    into one group. It is left out.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    labels, *others = groupings
    for other in others:
        # The groups of both are the nodes of a graph, in which each row links its two groups.
        n_groups = labels.max() + 1
        n_nodes = n_groups + other.max() + 1
        links = coo_array((np.ones(len(labels)), (labels, n_groups + other)), (n_nodes, n_nodes))
        merged = connected_components(links, directed=False)[1][labels]
        most_rows = max(len(labels) / _FEWEST_CLUSTERS, _largest_size(labels), _largest_size(other))
        if _largest_size(merged) <= most_rows:
            labels = np.unique(merged, return_inverse=True)[1]
    return labels


def _largest_size(labels: Ints) -> int:
    return int(np.bincount(labels).max())


def span_kernel_width(values: Floats) -> float:
    """The sd of a kernel that covers one span of these sorted values, to two sds on each side.

    Any narrower one predicts a held-out span by its nearest neighbour, however narrow it is.
    """
    return _span_length(len(values)) * float(np.median(np.diff(values))) / 4


def _span_length(n_values: int) -> float:
    """The distinct values in one span. As a root, it lets spans grow in length and in number."""
    return _SPAN_FACTOR * math.sqrt(n_values)


def _grid_step(values: Floats) -> float:
    """The step to which sorted values were rounded. Without rounding it is next to nothing."""
    return float(np.quantile(np.diff(values), _GRID_STEP_QUANTILE))


def on_a_grid(values: Floats) -> bool:
    """Whether most sorted values lie one and the same step apart, as ages and years do."""
    gaps = np.diff(values)
    if not len(gaps):
        return False
    return bool(np.mean(gaps < _SAME_GAP * gaps.min()) >= _GRID_SHARE)


def _merged_values(sample: Sample, axis: int) -> Floats:
    """The sorted distinct values, counting as one those that differ only by rounding error."""
    values = sample.x.distinct(axis)[0]
    is_new = np.diff(values) > _ROUNDING * (values[-1] - values[0])
    return values[np.append(True, is_new)]


def _value_ranks(sample: Sample, axis: int) -> Ints:
    """Each row's rank among the `_merged_values`."""
    values, ranks = sample.x.distinct(axis)
    merged = _merged_values(sample, axis)
    if len(merged) == len(values):
        return ranks
    return merged.searchsorted(values, "right")[ranks] - 1


def _cell_labels(sample: Sample, axes: tuple[int, ...]) -> Ints:
    """Labels from 0, equal for the rows that are tied along all of these axes."""
    labels = _value_ranks(sample, axes[0])
    for axis in axes[1:]:
        labels = crossed(labels, _value_ranks(sample, axis))
    return labels


def _has_common_value(sample: Sample, axis: int) -> Bools:
    """Which rows have a value that is too common to be one cluster's."""
    values, ranks = _merged_values(sample, axis), _value_ranks(sample, axis)
    share = _COMMON_SHARE_ON_A_GRID if on_a_grid(values) else _COMMON_SHARE
    is_common = np.bincount(ranks) >= max(_COMMON_ROWS, share * len(sample))
    return is_common[ranks]


def _span_labels(ranks: Ints) -> Ints:
    """Each row's span, given the rank of its value. Spans hold about equally many values.

    Their number is odd and they are laid out from the middle, so that reversing the variable's
    sign gives the same spans.
    """
    n_values = int(ranks.max()) + 1
    n_spans = 2 * int(n_values / _span_length(n_values) / 2) + 1
    centred_ranks = ranks - (n_values - 1) / 2
    spans_from_middle = np.rint(centred_ranks * n_spans / n_values).astype(np.int64)
    return spans_from_middle + n_spans  # so that no label is negative
