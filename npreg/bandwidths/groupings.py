"""The ways in which rows can give each other away, as labels by which to hold them out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npreg.bandwidths.findings import Code, Finding
from npreg.common import Bools, Floats, Ints
from npreg.sampling.sample import Sample, crossed

HOLD_OUTS = (Code.TIED_REGRESSORS, Code.TIED_VALUES, Code.SPANS, Code.HEAPS, Code.TWINS)

LEAST_GROUPED = 0.05  # of the rows; fewer tied ones cannot move a criterion far
# A value this common belongs to the population, as an age does, and not to one school or firm.
_COMMON_ROWS, _COMMON_SHARE, _COMMON_SHARE_ON_A_GRID = 30, 1 / 20, 1 / 200
_SPAN_FACTOR = 1.5  # times the root of the number of values: spans grow in length and in number
_FEWEST_CLUSTERS = 5
_ROUNDING = 1e-10  # of the range; a mean computed twice can differ by this much


def labels_of(sample: Sample, finding: Finding) -> Ints:
    """Labels from 0, equal for the rows that a finding holds out together."""
    if finding.code is Code.TWINS:
        return sample.twins
    if finding.code is Code.HEAPS:
        return _cells(sample, finding.axes)
    own_row = -1 - np.arange(len(sample))
    if finding.code is Code.TIED_REGRESSORS:
        labels = _cells(sample, finding.axes)
        alone = np.bincount(labels)[labels] >= _COMMON_ROWS
        for axis in finding.axes:
            if sample.x.continuous[axis]:
                alone &= _is_common(sample, axis)
    else:
        (axis,) = finding.axes
        labels, alone = _value_codes(sample, axis), _is_common(sample, axis)
        if finding.code is Code.SPANS:
            labels = _spans(labels)
    return np.unique(np.where(alone, own_row, labels), return_inverse=True)[1]


def holding_out(sample: Sample, finding: Finding) -> Sample:
    """The sample with one more way to hold rows out together."""
    sample = replace(sample, hold_outs=(*sample.hold_outs, labels_of(sample, finding)))
    if len(finding.axes) != 1:
        return sample
    (axis,) = finding.axes
    values = _merged_values(sample, axis)
    if finding.code is Code.HEAPS:
        return replace(sample, steps={**sample.steps, axis: grid_step(values)})
    width = least_width(values) if finding.code is Code.SPANS else np.median(np.diff(values))
    return replace(sample, least_widths={**sample.least_widths, axis: float(width)})


def has_ties(sample: Sample, axis: int) -> bool:
    """Whether enough pairs of rows are tied to move a criterion."""
    sizes = np.bincount(_value_codes(sample, axis))
    return bool(sizes @ (sizes - 1) >= LEAST_GROUPED * len(sample))


def clustered(sample: Sample, finding: Finding) -> Sample:
    """The sample with a regression's hold-out groups in its clusters, since they share errors."""
    labels = labels_of(sample, finding)
    if sample.clusters is not None:
        labels = joined([sample.clusters, labels])
    return sample.with_clusters(labels) if labels.any() else sample


def joined(groupings: Sequence[Ints]) -> Ints:
    """The finest labels that keep every group whole.

    A grouping that cuts across the earlier ones would join them all into one, and is left out.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    labels, *others = groupings
    for other in others:
        first, size = labels.max() + 1, labels.max() + other.max() + 2
        links = coo_array((np.ones(len(labels)), (labels, first + other)), (size, size))
        merged = connected_components(links, directed=False)[1][labels]
        largest = [np.bincount(each).max() for each in (merged, labels, other)]
        if largest[0] <= max(len(labels) / _FEWEST_CLUSTERS, *largest[1:]):
            labels = np.unique(merged, return_inverse=True)[1]
    return labels


def least_width(values: Floats) -> float:
    """The sd of a kernel that covers one span of these values, to two sds on each side.

    Any narrower one predicts a held-out span by its nearest neighbour, however narrow it is.
    """
    return _span_length(len(values)) * float(np.median(np.diff(values))) / 4


def _span_length(values: int) -> float:
    return _SPAN_FACTOR * math.sqrt(values)


def grid_step(values: Floats) -> float:
    """The step to which sorted values were rounded. Without rounding it is next to nothing."""
    return float(np.quantile(np.diff(values), 0.1))


def on_a_grid(values: Floats) -> bool:
    """Whether most sorted values lie one and the same step apart, as ages and years do."""
    gaps = np.diff(values)
    return bool(len(gaps) and np.mean(gaps < 1.01 * gaps.min()) >= 0.75)


def _merged_values(sample: Sample, axis: int) -> Floats:
    """The distinct values, where rounding error makes no new one."""
    values = sample.x.distinct(axis)[0]
    return values[np.append(True, np.diff(values) > _ROUNDING * (values[-1] - values[0]))]


def _value_codes(sample: Sample, axis: int) -> Ints:
    """Each row's rank among the `_merged_values`."""
    (values, codes), merged = sample.x.distinct(axis), _merged_values(sample, axis)
    return codes if len(merged) == len(values) else merged.searchsorted(values, "right")[codes] - 1


def _cells(sample: Sample, axes: tuple[int, ...]) -> Ints:
    labels = _value_codes(sample, axes[0])
    for axis in axes[1:]:
        labels = crossed(labels, _value_codes(sample, axis))
    return labels


def _is_common(sample: Sample, axis: int) -> Bools:
    values, codes = sample.x.distinct(axis)
    share = _COMMON_SHARE_ON_A_GRID if on_a_grid(values) else _COMMON_SHARE
    return (np.bincount(codes) >= max(_COMMON_ROWS, share * len(sample)))[codes]


def _spans(ranks: Ints) -> Ints:
    """Equal runs of consecutive values. An odd number of them is the same from either end."""
    values = int(ranks.max()) + 1
    spans = 2 * int(values / _span_length(values) / 2) + 1
    return np.rint((ranks - (values - 1) / 2) * spans / values).astype(np.int64) + spans
