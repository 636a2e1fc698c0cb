"""What the semiparametric smoothers share: their rows, and estimates that involve coefficients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.axes import Terms
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.queries import replaced
from npreg.smoothing.smoother import MEAN, LocalEstimates


@dataclass(frozen=True, eq=False)
class Layout:
    """How a row of `axes` variables gives the model matrix and the smoothed variables.

    `expand` takes the first `width` of them. An output past the last axis, `axes + k`, is the
    slope along column k of the model matrix.
    """

    expand: Callable[[Floats], Floats]
    width: int
    smoothed: list[int]
    axes: int

    def matrix(self, rows: Floats) -> Floats:
        return self.expand(rows[:, : self.width])

    def slopes(self, rows: Floats, output: int) -> Floats:
        """The model matrix's derivative; each column is linear in each variable."""
        if output < self.axes:
            return self.matrix(replaced(rows, output, 1)) - self.matrix(replaced(rows, output, 0))
        columns = np.arange(self.matrix(rows[:1]).shape[1])
        return np.tile(1.0 * (columns == output - self.axes), (len(rows), 1))

    def smoothed_sample(self, sample: Sample) -> Sample:
        continuous = [sample.x.continuous[axis] for axis in self.smoothed]
        return replace(sample, x=Points(sample.x.rows[:, self.smoothed], continuous))


def applied(estimates: LocalEstimates, columns: Floats) -> Floats:
    """The same outputs with other columns as the response, as [target, output, column]."""
    single, sums, count = estimates.design.row_terms, estimates.sums, 1 + columns.shape[1]
    responses = np.column_stack([np.ones(len(columns)), columns])
    values = estimates._sources(slice(None))[:, : single.columns, None] * responses[:, None]
    terms = Terms({monomial: width * count for monomial, width in single.widths.items()})
    found = Sums(sums.pairs, sums.kernel, values.reshape(len(values), -1), terms)
    by_column = found.values.reshape(-1, single.size, count)[:, estimates.design.row_places, 1:]
    scale = np.exp(found.log_scale - sums.log_scale)
    return estimates.duals @ by_column * scale[:, None, None]


@dataclass
class CombinedEstimates:
    """Outputs that depend on the responses through a kernel fit and through coefficients.

    Output k is `factors[:, k]` times output `picks[k]` of `local`. `linearise` gives the
    derivatives [target, output, coefficient] and the coefficients' own weights, and `bread`
    the inverse cross-product of those derivatives over the sample.
    """

    values: Floats
    local: LocalEstimates
    picks: list[int]
    factors: Floats
    linearise: Callable[[], tuple[Floats, Floats]]
    bread: Callable[[], Floats]

    def __post_init__(self) -> None:
        self.status = self.local.status

    @cached_property
    def _linear(self) -> tuple[Floats, Floats]:
        return self.linearise()

    def weights(self, output: int, sources: Ints) -> Floats:
        loadings, influence = self._linear
        local = self.local.weights(self.picks[output], sources) * self.factors[:, [output]]
        return local + loadings[:, output] @ influence[sources].T

    def average(self, shares: Floats) -> Floats:
        loadings, influence = self._linear
        total = np.tensordot(influence, np.tensordot(np.nan_to_num(loadings).T, shares, 1), 1)
        for k, pick in enumerate(self.picks):
            if self.factors[:, k].any():
                total[:, k] += self.local.average(shares * self.factors[:, [k]])[:, pick]
        return total

    def squares(self, noise: Floats) -> Floats | None:
        if (local := self.local.squares(noise)) is None:
            return None
        loadings, influence = self._linear
        noisy = influence * noise[:, None]
        cross = 2 * self.factors[..., None] * applied(self.local, noisy)[:, self.picks]
        through = (cross + loadings @ (influence.T @ noisy)) * loadings
        return np.maximum(self.factors**2 * local[:, self.picks] + through.sum(axis=2), 0.0)

    def gain(self) -> Floats:
        """The coefficients' share is taken as that of least squares on the loadings."""
        loadings = self._linear[0][:, 0]
        return self.local.gain() + ((loadings @ self.bread()) * loadings).sum(axis=1)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        (loadings, influence), clusters = self._linear, self.local.smoother.sample.clusters
        assert clusters is not None
        labels = np.unique(clusters[rows], return_inverse=True)[1]
        moves = add_by_label(labels, influence[rows] * column[:, None], labels.max() + 1)
        return self.local.within_clusters(rows, column) + np.vecdot(loadings[:, 0], moves[labels])


def local_outputs(outputs: list[int]) -> tuple[list[int], list[int]]:
    """The distinct outputs with the mean first, and each one's place among them."""
    distinct = sorted({MEAN, *outputs})
    return distinct, [distinct.index(output) for output in outputs]
