"""Regressors whose separate effects no amount of data could tell apart."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from npreg.common import Bools, Floats, nan_where
from npreg.data import Block, Dataset, collinear_columns
from npreg.engine.points import add_by_label
from npreg.fitting.options import Options
from npreg.outputs.coefficients import Estimates, without_variances

_NOTABLE_BIAS = 0.5  # standard errors; a 95% interval would still cover 92%
_ROUNDING = 1e-7  # of a column's range; it allows for a dependence stored in single precision


def check_not_collinear(dataset: Dataset, options: Options) -> None:
    """Refuse numbers of which one is a linear function of others, on either side of a `|`.

    np fits such a model, and so does `guards=False`, with no average effect for those numbers.
    """
    if options.guards and (aliased := aliased_numbers(dataset)):
        raise ValueError(f"{aliased} are collinear, so their effects are unknown. Remove one.")


def refuse_collinear(block: Block, axes: Sequence[int], consequence: str) -> None:
    """Refuse these variables if one is a linear function of others, and say what would follow."""
    if len(axes) > 1:
        names = [block.names[k] for k in axes]
        if aliased := collinear_columns(block.values[:, axes], names):
            raise ValueError(f"{aliased} are collinear, so {consequence}. Remove one.")


def aliased_numbers(dataset: Dataset) -> list[str]:
    """The numeric regressors, linear or smoothed, that take part in an exact linear relation."""
    names, columns = _numbers(dataset)
    return collinear_columns(columns, names) if len(names) > 1 else []


def absorbed_by_factors(dataset: Dataset) -> list[str]:
    """The numbers that a smoothed factor determines, as a school does its size, or their sum."""
    names, columns = _numbers(dataset)
    block, found = dataset.parts[0], set()
    for k in _factors(block) if names else ():
        codes = block.values[:, k].astype(np.int64)
        means = add_by_label(codes, columns, codes.max() + 1) / np.bincount(codes)[:, None]
        within = columns - means[codes]
        within[:, np.ptp(within, axis=0) <= _ROUNDING * np.ptp(columns, axis=0)] = 0.0
        found.update(collinear_columns(within, names))
    return [name for name in names if name in found]


def overlap_bias(distances: Sequence[Floats], shares: Floats, fitted: Floats) -> Floats:
    """How far off an average of contrasts may be, for the rows that a level does not reach.

    Each of `distances` is `Support.distance` for one level. At distance d from a level's rows, its
    mean is taken to be off by d standard deviations of the `fitted` values. These errors are
    averaged under `shares` [row, ...], and those of different levels add in quadrature.
    """
    squares = np.zeros(shares.shape[1:])
    for distance in distances:
        squares += (distance @ shares) ** 2
    return np.sqrt(squares) * np.nanstd(fitted)


def allow_for_identification(
    estimates: Estimates, bias: Floats, unidentified: Bools
) -> tuple[Estimates, list[str]]:
    """The estimates as far as the data identify them, and the reasons for any change.

    A notable `overlap_bias` is added to an estimate's error. An unidentified estimate is NaN.
    """
    widened = (bias**2 > _NOTABLE_BIAS**2 * np.diag(estimates.cov)) & ~unidentified
    doubts = []
    if names := "; ".join(compress(estimates.names, widened)):
        doubts.append(
            f"The groups do not overlap for {names}: some rows have no counterpart at the other "
            "level, so the error allows for what the data cannot show. Restrict the sample to "
            "where they overlap, join exclusive dummies into one factor, or assume a partially "
            "linear form."
        )
    if names := "; ".join(compress(estimates.names, unidentified)):
        doubts.append(
            f"There is no estimate for {names}: other regressors determine it, so it cannot "
            "move while they stay. Remove one of them."
        )
    cov = estimates.cov + np.diag(np.where(widened, bias**2, 0.0))
    values = nan_where(unidentified, estimates.values)
    return replace(estimates, values=values, cov=without_variances(cov, unidentified)), doubts


def _factors(block: Block) -> list[int]:
    return [k for k, variable in enumerate(block.variables) if variable.levels]


def _numbers(dataset: Dataset) -> tuple[list[str], Floats]:
    """The linear columns and the smoothed continuous variables."""
    block, linear = dataset.parts[0], dataset.linear
    axes = [k for k in range(len(block.names)) if k not in _factors(block)]
    names, columns = [block.names[k] for k in axes], block.values[:, axes]
    if linear is None:
        return names, columns
    return [*linear.names, *names], np.hstack([linear.values, columns])
