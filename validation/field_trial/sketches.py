"""The numbers behind a picture of a fit, small enough to pass between processes."""

from typing import NamedTuple

import numpy as np

from validation.field_trial.judges import conditional_slices, density_points
from validation.field_trial.samples import along

CURVE_POINTS = 300


class Sketch(NamedTuple):
    """`curves` at `points`, over a `backdrop` of the data: "histogram", "ecdf" or "scatter"."""

    backdrop: str
    points: np.ndarray
    curves: np.ndarray  # a row for each point
    x: np.ndarray
    y: np.ndarray | None = None


def _central_points(column):
    points = density_points(column)
    low, high = column.quantile([0.005, 0.995])
    return points[(low <= points) & (points <= high)]


def _of_one_variable(backdrop, column, fit):
    points = _central_points(column)
    curve = np.asarray(fit.predict({column.name: points}))
    return Sketch(backdrop, points, curve, column.to_numpy())


def density(column, fit):
    return _of_one_variable("histogram", column, fit)


def distribution(column, fit):
    return _of_one_variable("ecdf", column, fit)


def conditional_density(sample, fit):
    """The density at the first regressor's quartiles, over the histogram of all outcomes."""
    outcome = sample.train[sample.case.outcome]
    points = _central_points(outcome)
    slices = [fit.predict(rows) for _, rows in conditional_slices(sample, points)]
    return Sketch("histogram", points, np.column_stack(slices), outcome.to_numpy())


def curves(sample, fit):
    """The fit along the first regressor, with the others at their typical values."""
    x, y = sample.train[sample.case.regressors[0]], sample.train[sample.case.outcome]
    points = np.linspace(x.min(), x.max(), CURVE_POINTS)
    fitted = np.asarray(fit.predict(along(sample.train, x.name, points)))
    return Sketch("scatter", points, fitted, x.to_numpy(), y.to_numpy())
