"""Tests of whether rows that are tied or adjacent along a variable share their errors.

Cross-validation cannot tell shared errors from a wiggly curve, since both reward a tiny
bandwidth. A local polynomial of high degree can: it follows any smooth curve, but not a run of
shared errors.

Both tests average the response over *runs* of consecutive distinct values. They then predict the
mean of each *target* run from the runs beside it, of which there are `reach` on each side.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npreg.bandwidths.findings import CRITICAL_LR
from npreg.common import Floats, Ints
from npreg.engine.points import add_by_label
from npreg.sampling.sample import Sample

_DEGREE = 5
_SHORT_REACH = 3  # the quintic then interpolates its six points
_LONG_REACH = 8  # the quintic still follows a cycle as short as 12 values
_MOST_TARGETS = 1000  # enough to see an autocorrelation of 0.2
_FEWEST_TARGETS = 15  # on fewer independent ones, a z statistic is too far from normal
_STRETCHES = 5  # into which a series is cut, so that the strongest can be left out
_SELECTION_BIAS = 0.58  # half the expected largest of 5 standard normals: what z loses by that
_OFFSET_IN_MEDIANS = 2  # a larger offset damps errors near 0 more, and jumps less
_CHI2_LOWER_QUARTILE = 0.1015  # with one degree of freedom
_CHI2_MEDIAN = 0.455

# These keep an exact fit, a constant column or a singular design from dividing by 0. The
# variables are on a scale of 1.
_VARIANCE_FLOOR = 1e-16
_SD_FLOOR = 1e-6
_SCALE_FLOOR = 1e-300
_RANK_TOLERANCE = 1e-10
_RIDGE = 1e-10


def value_effect_ratio(sample: Sample, axis: int) -> float:
    """The variance of the response between an axis's values, over its variance within them.

    It is like the F ratio of an analysis of variance, net of any smooth curve. It is about 1 if
    errors are independent, and 1 + m·τ²/σ² if m rows share a random effect of variance τ².
    """
    runs = _RunMeans(sample, axis, run_length=1)
    within_df = len(sample) - len(runs.positions)
    targets = runs.targets(_SHORT_REACH)
    if not within_df or not len(targets):
        return 1.0
    ranks = sample.x.distinct(axis)[1]
    deviations = runs.response - runs.means[ranks]
    within = deviations @ deviations / within_df
    # The lower quartile is blind to the values beside a jump or a sudden turn.
    errors = runs.squared_errors(targets, _SHORT_REACH, _DEGREE)
    between = np.quantile(errors, 0.25) / _CHI2_LOWER_QUARTILE
    return float(between / (within + _VARIANCE_FLOOR))


def serial_statistic(sample: Sample, axis: int, run_length: int) -> float:
    """A z statistic for errors that are correlated along an axis; at most about 0 if none are.

    The mean response over each run is predicted twice: by a line through the two runs beside it,
    and by the polynomial. Both errors are scaled so that independent noise makes them alike.
    Correlated errors favour the line, and a wiggly curve favours the polynomial.
    """
    runs = _RunMeans(sample, axis, run_length)
    targets = runs.clear_of_breaks(runs.targets(_LONG_REACH), _LONG_REACH)
    # A run that overlaps the one before it counts only for its new part.
    n_independent = 1 + np.minimum(np.diff(targets) / run_length, 1).sum()
    if n_independent < _FEWEST_TARGETS:
        return 0.0
    line_errors = runs.squared_errors(targets, reach=1, degree=1)
    polynomial_errors = runs.squared_errors(targets, _LONG_REACH, _DEGREE)
    # Logarithms keep a few jumps or outliers from deciding, and the offset a few errors near 0.
    offset = _OFFSET_IN_MEDIANS * np.median(line_errors + polynomial_errors) + _VARIANCE_FLOOR
    log_ratios = np.log((polynomial_errors + offset) / (line_errors + offset))

    kept = _without_strongest_stretch(log_ratios)
    n_kept = n_independent * len(kept) / len(log_ratios)
    inverse_standard_error = np.sqrt(n_kept) / (kept.std() + _SD_FLOOR)
    return float(kept.mean() * inverse_standard_error) + _SELECTION_BIAS


def _without_strongest_stretch(series: Floats) -> Floats:
    """A series cut into equal stretches, less the one with the highest mean.

    Dependence runs through a whole series, whereas a curve may be too wiggly in one part alone.
    """
    centred_positions = np.arange(len(series)) - (len(series) - 1) / 2
    stretches = np.rint(centred_positions * _STRETCHES / len(series))
    strongest = max(np.unique(stretches), key=lambda label: series[stretches == label].mean())
    return series[stretches != strongest]


class _RunMeans:
    """The mean response over every run of consecutive distinct values. Runs overlap.

    Attributes
    ----------
    response
        Each row's response, net of the other variables.
    positions, means, variances
        For each run: its centre on the axis, its weighted mean response, and that mean's variance
        under independent errors, in units of σ².
    """

    def __init__(self, sample: Sample, axis: int, run_length: int) -> None:
        self.response = _net_response(sample, axis)
        self.run_length = run_length
        values, ranks = sample.x.distinct(axis)
        weights = sample.weights
        by_row = np.column_stack([weights, weights**2, weights * self.response])
        by_value = np.column_stack([values - values[0], add_by_label(ranks, by_row, len(values))])
        by_run = sliding_window_view(by_value, run_length, axis=0).sum(axis=2)
        position_sums, weight_sums, squared_weight_sums, response_sums = by_run.T
        self.positions = position_sums / run_length
        self.means = response_sums / weight_sums
        self.variances = squared_weight_sums / weight_sums**2

    def targets(self, reach: int) -> Ints:
        """The numbers of evenly spread runs that have room for `reach` others on each side."""
        margin = reach * self.run_length
        n_inner = max(len(self.positions) - 2 * margin, 0)
        places = np.linspace(0, n_inner - 1, min(n_inner, _MOST_TARGETS))
        return margin + places.round().astype(np.int64)

    def clear_of_breaks(self, targets: Ints, reach: int) -> Ints:
        """The targets whose windows hold no jump or outlier, which no polynomial would follow."""
        if not len(targets):
            return targets
        inner = np.arange(self.run_length, len(self.positions) - self.run_length)
        errors = self.squared_errors(inner, reach=1, degree=1)
        breaks = inner[errors > CRITICAL_LR * np.median(errors) / _CHI2_MEDIAN + _VARIANCE_FLOOR]
        margin = reach * self.run_length
        breaks_before_start = breaks.searchsorted(targets - margin)
        breaks_before_end = breaks.searchsorted(targets + margin)
        return targets[breaks_before_start == breaks_before_end]

    def squared_errors(self, targets: Ints, reach: int, degree: int) -> Floats:
        """The squared error with which a polynomial fitted to nearby runs predicts each target.

        The errors are standardised, so that their mean is σ² if the rows' errors are independent.
        """
        steps = np.concatenate([np.arange(-reach, 0), np.arange(1, reach + 1)])
        window = targets[:, None] + self.run_length * steps
        offsets = self.positions[window] - self.positions[targets, None]
        weights = _prediction_weights(offsets, degree)
        errors = self.means[targets] - (weights * self.means[window]).sum(axis=1)
        variances = self.variances[targets] + (weights**2 * self.variances[window]).sum(axis=1)
        return errors**2 / variances


def _net_response(sample: Sample, axis: int) -> Floats:
    """The response on a scale of 1, less the linear effect of every column but this axis."""
    y = sample.y[:, -1:]
    columns = np.column_stack([sample.x.rows, sample.y[:, :-1]])
    columns[:, (columns == y).all(axis=0)] = 0.0  # a conditional density lists y among its axes
    columns = np.column_stack([columns, y])
    columns -= columns.mean(axis=0)
    columns /= np.maximum(np.abs(columns).max(axis=0), _SCALE_FLOOR)
    regressors, response = columns[:, :-1], columns[:, -1]
    cross_products = regressors.T @ regressors
    slopes = np.linalg.lstsq(cross_products, response @ regressors, rcond=_RANK_TOLERANCE)[0]
    slopes[axis] = 0.0
    return response - regressors @ slopes


def _prediction_weights(offsets: Floats, degree: int) -> Floats:
    """For each row of `offsets`, the weights by which a least-squares polynomial predicts at 0.

    With X the powers of the offsets, they are X(X′X)⁻¹e₁.
    """
    scaled = offsets / np.abs(offsets).max(axis=1, keepdims=True)
    powers = np.polynomial.polynomial.polyvander(scaled, degree)
    identity = np.eye(degree + 1)
    cross_products = powers.swapaxes(1, 2) @ powers + _RIDGE * identity
    intercept_row = np.linalg.solve(cross_products, identity[0])
    return (powers @ intercept_row[..., None])[..., 0]
