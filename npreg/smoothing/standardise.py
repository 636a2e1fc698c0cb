"""A model matrix on a standard scale."""

import numpy as np

from npreg.common import Floats

_ALIASED = 1e-13  # of a column's length: what rounding leaves of one that the others determine
_FAR = 30.0  # median absolute deviations; 1 in 1,000 lognormal values lies beyond


def standardise(matrix: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Uncorrelated columns of mean 0 and variance 1: z = (matrix − centres) @ transform.

    Column k of z is the scaled residual of column k on the earlier ones. Cross-products of z keep
    their precision even for powers of calendar years. Returns z, the centres and the transform.
    """
    centres = np.average(matrix, axis=0, weights=weights)
    centred = matrix - centres
    root_weights = np.sqrt(weights / weights.sum())[:, None]
    triangle = np.zeros((len(centres), len(centres)))  # square even if there are too few rows
    triangle[: len(matrix)] = np.linalg.qr(centred * root_weights, mode="r")
    # A resample may lose a rare level. Its column is then dropped, as 0.
    kept = np.abs(triangle.diagonal()) > _ALIASED * np.abs(triangle).max(axis=0, initial=0)
    triangle = np.asarray(np.linalg.qr(triangle[:, kept], mode="r"))
    transform = np.zeros((len(centres), len(centres)))
    transform[np.ix_(kept, kept)] = np.linalg.inv(triangle) * np.sign(triangle.diagonal())
    return centred @ transform, centres, transform


def winsorised(matrix: Floats) -> Floats:
    """The columns with far values, such as 99999 for "unknown", drawn in toward the others.

    Distances count among distinct values, so that a mass at 0 does not make all the rest far.
    """
    limits = []
    for column in matrix.T:
        values = np.unique(column)
        centre = np.median(values)
        reach = _FAR * np.median(np.abs(values - centre))
        limits.append((centre - reach, centre + reach))
    lowest, highest = np.transpose(limits)
    return np.clip(matrix, lowest, highest)
