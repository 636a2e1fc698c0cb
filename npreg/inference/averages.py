"""Means of a smoother's outputs over the sample, with the two sources of their sampling error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npreg.common import Floats
from npreg.engine.points import add_by_label
from npreg.smoothing.smoother import Smoother, distinct_blocks


@dataclass(frozen=True)
class Averages:
    """Weighted means of outputs over the sample's rows, a column each.

    `weights` are their l on the responses, and `spread` each row's share·(value − mean).
    """

    values: Floats
    weights: Floats
    spread: Floats
    undefined: int

    def __sub__(self, other: Averages) -> Averages:
        differences = (
            self.values - other.values,
            self.weights - other.weights,
            self.spread - other.spread,
        )
        return Averages(*differences, max(self.undefined, other.undefined))

    def take(self, columns: slice) -> Averages:
        parts = self.values[columns], self.weights[:, columns], self.spread[:, columns]
        return Averages(*parts, self.undefined)

    @staticmethod
    def join(parts: Sequence[Averages]) -> Averages:
        values, weights, spread = (
            np.concatenate(arrays, axis=-1)
            for arrays in zip(*((p.values, p.weights, p.spread) for p in parts), strict=True)
        )
        return Averages(values, weights, spread, max(part.undefined for part in parts))


def average(
    smoother: Smoother,
    rows: Floats,
    outputs: Sequence[int],
    shares: Floats,
    noise: Floats | None = None,
) -> Averages:
    """Each output's mean under each column of `shares`, over the rows where it is defined.

    Given the errors' variances as `noise`, the spread loses the part that is due to them.
    """
    return as_averages(sum_over_rows(smoother, rows, outputs, shares, noise), shares)


class RowSums(NamedTuple):
    """Outputs and their variances by [row, output], and the weights of their sums over rows."""

    values: Floats
    variances: Floats
    weights: Floats  # [source, output, column of shares]


def sum_over_rows(
    smoother: Smoother, rows: Floats, outputs: Sequence[int], shares: Floats, noise: Floats | None
) -> RowSums:
    """The variances are 0 unless `noise` is given."""
    distinct, places, blocks = distinct_blocks(smoother, rows)
    merged = shares if isinstance(places, slice) else add_by_label(places, shares, len(distinct))
    values, variances = np.zeros((2, len(distinct), len(outputs)))
    weights = np.zeros((len(smoother.sample), len(outputs), shares.shape[1]))
    for block in blocks:
        estimates = smoother.at(distinct[block], outputs)
        values[block] = estimates.values
        weights += estimates.average(merged[block])
        if noise is not None and (squares := estimates.squares(noise)) is not None:
            variances[block] = np.nan_to_num(squares)
    return RowSums(values[places], variances[places], weights)


def as_averages(sums: RowSums, shares: Floats) -> Averages:
    values, variances, weights = sums
    defined = np.isfinite(values[:, 0])
    shares, values = shares * defined[:, None], np.nan_to_num(values)
    totals = np.where(shares.any(axis=0), shares.sum(axis=0), np.nan)
    means = values.T @ shares / totals
    spread = (values[:, :, None] - means) * (shares / totals)[:, None]
    if variances.any():
        seen = np.einsum("ikg,ikg->kg", spread, spread)
        by_chance = variances.T @ (shares / totals) ** 2
        spread *= np.sqrt(1 - by_chance / np.maximum(seen, by_chance + 1e-307))
    on_rows, spread = (array.reshape(len(array), -1) for array in (weights / totals, spread))
    return Averages(means.ravel(), on_rows, spread, int((~defined).sum()))
