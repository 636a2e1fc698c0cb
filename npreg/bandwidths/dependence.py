"""Whether rows that are tied or adjacent along a variable share their errors.

Cross-validation cannot tell that from a wiggly curve, since both reward a tiny bandwidth. A
polynomial of high degree can: it follows any smooth curve, but not a run of shared errors.
"""

import numpy as np

from npreg.bandwidths.findings import CHANCE
from npreg.common import Floats, Ints
from npreg.engine.points import add_by_label
from npreg.sampling.sample import Sample

_DEGREE = 5
_SHORT_REACH = 3  # values on each side: the quintic then interpolates them
_LONG_REACH = 8  # the quintic still follows a cycle as short as 12 values
_MOST_TARGETS = 1000  # enough to see an autocorrelation of 0.2
_STRETCHES = 5
_WITHOUT_STRONGEST = 0.58  # what leaving out the strongest of 5 takes from a z statistic of noise
_LOWER_QUARTILE, _MEDIAN = 0.1015, 0.455  # of the square of a standard normal variable
_FEWEST_TARGETS = 15


def value_effect_ratio(sample: Sample, axis: int) -> float:
    """How much the mean responses at the values of an axis scatter, over what their rows explain.

    It is about 1 if errors are independent, and 1 + m·τ²/σ² if m rows share one of variance τ².
    """
    means, codes = _Means(sample, axis, 1), sample.x.distinct(axis)[1]
    repeats, targets = len(sample) - len(means.values), means.targets(_SHORT_REACH)
    if not repeats or not len(targets):
        return 1.0
    within = means.response - means.means[codes]
    # The lower quartile is blind to the values beside a jump or a sharp turn.
    errors = means.squared_errors(targets, _SHORT_REACH, _DEGREE)
    scatter = np.quantile(errors, 0.25) / _LOWER_QUARTILE
    return float(scatter / (within @ within / repeats + 1e-16))


def serial_statistic(sample: Sample, axis: int, run: int) -> float:
    """A z statistic for errors that are correlated along an axis; at most about 0 if none are.

    The mean response over each `run` of values is predicted twice: from the two runs beside it,
    and by the polynomial. Both errors are scaled so that independent noise makes them alike.
    """
    means = _Means(sample, axis, run)
    targets = means.clear_of_breaks(means.targets(_LONG_REACH), _LONG_REACH)
    independent = 1 + np.minimum(np.diff(targets) / run, 1).sum()
    if independent < _FEWEST_TARGETS:
        return 0.0
    beside = means.squared_errors(targets, 1, 1)
    polynomial = means.squared_errors(targets, _LONG_REACH, _DEGREE)
    # Logarithms keep a few jumps or outliers from deciding, and the offset a few near zeros.
    offset = 2 * np.median(beside + polynomial) + 1e-16
    gains = np.log((polynomial + offset) / (beside + offset))
    # Dependence runs through a series, whereas a curve may be too sharp in one stretch alone.
    stretch = np.rint((np.arange(len(gains)) - (len(gains) - 1) / 2) * _STRETCHES / len(gains))
    strongest = max(np.unique(stretch), key=lambda each: gains[stretch == each].mean())
    rest = gains[stretch != strongest]
    scale = np.sqrt(independent * len(rest) / len(gains)) / (rest.std() + 1e-6)
    return float(rest.mean() * scale) + _WITHOUT_STRONGEST


class _Means:
    """The mean response over every run of consecutive values, and its variance in units of σ²."""

    def __init__(self, sample: Sample, axis: int, run: int) -> None:
        values, codes = sample.x.distinct(axis)
        self.response, self.run = _net_response(sample, axis), run
        weights = sample.weights
        columns = np.column_stack([weights, weights**2, weights * self.response])
        by_value = np.column_stack([values - values[0], add_by_label(codes, columns, len(values))])
        totals = np.lib.stride_tricks.sliding_window_view(by_value, run, axis=0).sum(axis=2)
        self.values, self.means = totals[:, 0] / run, totals[:, 3] / totals[:, 1]
        self.noise = totals[:, 2] / totals[:, 1] ** 2

    def targets(self, reach: int) -> Ints:
        """Evenly spread runs that have this many others on each side, the same from either end."""
        inner = max(len(self.values) - 2 * reach * self.run, 0)
        places = np.linspace(0, inner - 1, min(inner, _MOST_TARGETS))
        return reach * self.run + places.round().astype(np.int64)

    def clear_of_breaks(self, targets: Ints, reach: int) -> Ints:
        """The targets whose windows hold no jump or outlier, which no polynomial would follow."""
        if not len(targets):
            return targets
        inner = np.arange(self.run, len(self.values) - self.run)
        errors = self.squared_errors(inner, 1, 1)
        breaks = inner[errors > CHANCE * np.median(errors) / _MEDIAN + 1e-16]
        ends = (breaks.searchsorted(targets + side * reach * self.run) for side in (-1, 1))
        return targets[np.equal(*ends)]

    def squared_errors(self, targets: Ints, reach: int, degree: int) -> Floats:
        """Of a polynomial through the runs on each side, in units that make their mean σ²."""
        window = targets[:, None] + self.run * np.r_[-reach:0, 1 : reach + 1]
        shares = _interpolation_weights(self.values[window] - self.values[targets, None], degree)
        errors = self.means[targets] - (shares * self.means[window]).sum(axis=1)
        return errors**2 / (self.noise[targets] + (shares**2 * self.noise[window]).sum(axis=1))


def _net_response(sample: Sample, axis: int) -> Floats:
    """The response on a scale of 1, less the linear part of every other column."""
    y = sample.y[:, -1:]
    columns = np.column_stack([sample.x.rows, sample.y[:, :-1]])
    columns[:, (columns == y).all(axis=0)] = 0.0  # a conditional density lists y among its axes
    columns = np.column_stack([columns, y])
    columns -= columns.mean(axis=0)
    columns /= np.maximum(np.abs(columns).max(axis=0), 1e-300)
    regressors, response = columns[:, :-1], columns[:, -1]
    slopes = np.linalg.lstsq(regressors.T @ regressors, response @ regressors, rcond=1e-10)[0]
    slopes[axis] = 0.0
    return response - regressors @ slopes


def _interpolation_weights(offsets: Floats, degree: int) -> Floats:
    """The weights by which a least-squares polynomial predicts offset 0, for each row's window."""
    scaled = offsets / np.abs(offsets).max(axis=1, keepdims=True)
    powers = np.polynomial.polynomial.polyvander(scaled, degree)
    products = powers.swapaxes(1, 2) @ powers + 1e-10 * np.eye(degree + 1)
    return (powers @ np.linalg.solve(products, np.eye(degree + 1)[0])[..., None])[..., 0]
