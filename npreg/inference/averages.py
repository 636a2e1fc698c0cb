"""Means of a smoother's outputs over the sample, with the two sources of their sampling error.

An average effect is uncertain because the responses are noisy, and because another sample would
have other regressors to average over. `Averages` carries what each source needs, and
`Sandwich.of_averages` turns the two into a covariance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npreg.common import Floats
from npreg.engine.points import add_by_label
from npreg.smoothing.smoother import Smoother, distinct_blocks

_TINY = 1e-307  # stands in for a divisor of 0


@dataclass(frozen=True)
class Averages:
    """Estimates that are weighted sums of the responses, such as means of outputs over the rows.

    A model's coefficients take this form too. Their `spread` is 0, since a coefficient is the
    same at every row.

    Attributes
    ----------
    values
        The estimates.
    weights
        Their weights l on the responses, as [row, estimate].
    spread
        Each row's influence through being among those averaged over, as [row, estimate]. It is
        the row's share times the distance of its value from the mean.
    undefined
        The number of rows that were left out because they have no estimate.
    """

    values: Floats
    weights: Floats
    spread: Floats
    undefined: int

    def __sub__(self, other: Averages) -> Averages:
        return Averages(
            values=self.values - other.values,
            weights=self.weights - other.weights,
            spread=self.spread - other.spread,
            undefined=max(self.undefined, other.undefined),
        )

    def take(self, columns: slice) -> Averages:
        """Only these estimates."""
        return Averages(
            values=self.values[columns],
            weights=self.weights[:, columns],
            spread=self.spread[:, columns],
            undefined=self.undefined,
        )

    @staticmethod
    def join(parts: Sequence[Averages]) -> Averages:
        """The estimates of all the parts, side by side."""
        return Averages(
            values=np.concatenate([part.values for part in parts]),
            weights=np.concatenate([part.weights for part in parts], axis=1),
            spread=np.concatenate([part.spread for part in parts], axis=1),
            undefined=max(part.undefined for part in parts),
        )


def average(
    smoother: Smoother,
    rows: Floats,
    outputs: Sequence[int],
    shares: Floats,
    noise: Floats | None = None,
) -> Averages:
    """Each output's weighted mean in each group, over the rows where it is defined.

    `shares` is [row, group], and need not sum to 1. The result holds every group of the first
    output, then every group of the next. Given the errors' variances as `noise`, the spread
    loses the part that is due to them.
    """
    return as_averages(sum_over_rows(smoother, rows, outputs, shares, noise), shares)


class RowSums(NamedTuple):
    """Outputs at each row, and the weights on the responses of their sums over the rows."""

    values: Floats  # [row, output]
    variances: Floats  # of the values, as [row, output]
    weights: Floats  # [source, output, group]


def sum_over_rows(
    smoother: Smoother, rows: Floats, outputs: Sequence[int], shares: Floats, noise: Floats | None
) -> RowSums:
    """Evaluate the outputs block by block, and add up their weights under each column of `shares`.

    The variances are 0 unless the errors' variances `noise` are given and the smoother has a
    quick way to use them.
    """
    distinct, places, blocks = distinct_blocks(smoother, rows)
    if isinstance(places, slice):  # the rows were neither merged nor reordered
        distinct_shares = shares
    else:
        distinct_shares = add_by_label(places, shares, len(distinct))
    values = np.zeros((len(distinct), len(outputs)))
    variances = np.zeros((len(distinct), len(outputs)))
    weights = np.zeros((len(smoother.sample), len(outputs), shares.shape[1]))
    for block in blocks:
        estimates = smoother.at(distinct[block], outputs)
        values[block] = estimates.values
        weights += estimates.average(distinct_shares[block])
        block_variances = None if noise is None else estimates.variances(noise)
        if block_variances is not None:
            variances[block] = np.nan_to_num(block_variances)
    return RowSums(values[places], variances[places], weights)


def as_averages(sums: RowSums, shares: Floats) -> Averages:
    """Turn sums into means over the rows that have an estimate. A group with none gets NaN."""
    defined = np.isfinite(sums.values[:, 0])
    values = np.nan_to_num(sums.values)
    shares = shares * defined[:, None]
    totals = np.where(shares.any(axis=0), shares.sum(axis=0), np.nan)
    means = values.T @ shares / totals  # [output, group]
    spread = (values[:, :, None] - means) * (shares / totals)[:, None]
    if sums.variances.any():
        # Estimates vary over rows partly because they are noisy. The weights already account
        # for the noise, so shrink the spread until its sum of squares is rid of that part.
        observed = np.einsum("ikg,ikg->kg", spread, spread)
        due_to_noise = sums.variances.T @ (shares / totals) ** 2
        spread *= np.sqrt(1 - due_to_noise / np.maximum(observed, due_to_noise + _TINY))
    weights = sums.weights / totals
    return Averages(
        values=means.ravel(),
        weights=weights.reshape(len(weights), -1),
        spread=spread.reshape(len(spread), -1),
        undefined=int((~defined).sum()),
    )
