"""The single-index fit m̂(x′β̂), linearised in the responses so that it has a smoother's variance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.findings import CHANCE
from npreg.common import Bools, Floats
from npreg.engine.points import Points
from npreg.estimators.single_index.search import (
    LOSSES,
    BandwidthCriterion,
    IndexSearch,
    gain,
    with_index,
)
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.linear_part import CombinedEstimates, Layout, applied, local_outputs
from npreg.smoothing.local import Column, polynomial_columns
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import MEAN, LocalSmoother
from npreg.smoothing.standardise import standardise

_SLOPE = 0
_LEAST_INVOLVED = 0.01  # of a direction's length
_LEAST_LEFT = 1e-4  # of a column's variance; less rests on the few rows at the edge of a group


@dataclass(eq=False)
class SingleIndex:
    """The local constant fit of y on x′β, or its bias-corrected form.

    Inside, the columns past the first are standardised; `influence` is in their own units.
    """

    sample: Sample
    layout: Layout
    beta: Floats
    bandwidth: float
    method: str
    dimension: Callable[[Floats], Continuous]
    corrected: bool = False

    @cached_property
    def _matrix(self) -> Floats:
        return self.layout.matrix(self.sample.x.rows)

    @cached_property
    def _free(self) -> tuple[Floats, Floats, Floats]:
        return standardise(self._matrix[:, 1:], self.sample.weights)

    @cached_property
    def _plain_link(self) -> LocalSmoother:
        index = self._matrix @ self.beta
        kernel = [self.dimension(index).axis(self.bandwidth)]
        return LocalSmoother(with_index(self.sample, index), kernel, (Column(),))

    @cached_property
    def _corrected_link(self) -> LocalSmoother:
        sample = self._plain_link.sample
        dimensions = [self.dimension(sample.x.rows[:, 0])]
        return corrected_smoother(sample, dimensions, np.array([self._steady]), 0, np.inf)

    @property
    def link(self) -> LocalSmoother:
        return self._corrected_link if self.corrected else self._plain_link

    @property
    def block_rows(self) -> int:
        return 2**21 // len(self.beta)

    def refit(self, sample: Sample) -> SingleIndex:
        """β is searched again, from here and at this bandwidth."""
        matrix = self.layout.matrix(sample.x.rows)
        expanded = replace(sample, x=Points(matrix, [True] * len(self.beta)))
        if sample.clusters is None:  # a row drawn twice must not predict itself
            expanded = expanded.with_clusters(expanded.twins)
        search = IndexSearch(expanded, self.dimension, LOSSES[self.method], self.bandwidth)
        found = search.descend(search.sample, search.point(self.beta, self.bandwidth))[1]
        return replace(self, sample=sample, beta=search.read(found.values)[0])

    @cached_property
    def _steady(self) -> float:
        """A bandwidth that suits slopes, or as near to it as the criterion allows."""
        sample, n = self._plain_link.sample, len(self.sample)
        dimension, loss = self.dimension(sample.x.rows[:, 0]), LOSSES[self.method]
        criterion = BandwidthCriterion(sample, [dimension], loss)
        least, chosen = 1.25 * self.bandwidth, criterion(np.array([self.bandwidth]))[0]
        wide = 0.75 * dimension.spread * n ** (-1 / 7) / dimension.kernel_sd
        while wide > least and gain(loss, n, criterion(np.array([wide]))[0], chosen) > 2 * CHANCE:
            wide /= 1.4
        return max(wide, least)

    @cached_property
    def _steady_link(self) -> LocalSmoother:
        return self._sloped(self._steady)

    def _sloped(self, bandwidth: float) -> LocalSmoother:
        """The fit at a bandwidth; local linear under the uniform kernel, which gives no slope."""
        sample = self._plain_link.sample
        dimension = self.dimension(sample.x.rows[:, 0])
        columns = polynomial_columns([0], int(not dimension.differentiable))
        return LocalSmoother(sample, [dimension.axis(bandwidth)], columns)

    def _at_sample(self, link: LocalSmoother) -> tuple[Floats, Floats]:
        """m̂ and m̂′ at each row, and the standardised x − Ê[x|v]."""
        x, local = self._free[0], link.at(link.sample.x.rows, [MEAN, _SLOPE])
        return local.values, x - applied(local, x)[:, 0]

    @cached_property
    def _local(self) -> tuple[Floats, Floats]:
        return self._at_sample(self._sloped(self.bandwidth))

    @cached_property
    def _steady_local(self) -> tuple[Floats, Floats]:
        return self._at_sample(self._steady_link)

    @cached_property
    def _directions(self) -> tuple[Floats, Bools]:
        """Orthogonal directions in which β can move, and which of them change the fit."""
        left = self._local[1]
        variances, axes = np.linalg.eigh(left.T @ left / len(left))
        return axes, variances >= _LEAST_LEFT

    @property
    def unidentified(self) -> Bools:
        """Coefficients whose column the index all but fixes, so that moving them changes no fit."""
        axes, identified = self._directions
        moves = self._matrix[:, 1:].std(axis=0)[:, None] * self._free[2] @ axes[:, ~identified]
        moves /= np.maximum(np.linalg.norm(moves, axis=0), 1e-300)
        return np.append(False, np.linalg.norm(moves, axis=1) > _LEAST_INVOLVED)

    @cached_property
    def _bread(self) -> Floats:
        """The inverse of Σ w·d·d′ for d = ∂m̂/∂β, so that β adds its size to the fit's trace."""
        values, unexplained = self._steady_local
        moves = values[:, 1:] * unexplained
        products = moves.T @ (moves * self.sample.weights[:, None])
        return np.linalg.pinv(products, hermitian=True).astype(float)

    @cached_property
    def _influence(self) -> Floats:
        """The weights of β̂ on the responses.

        Noise in m̂′ adds to the variance of the score but not to the criterion's curvature, so
        the curvature takes one of its two slopes from a smoother fit.
        """
        (values, unexplained), (fitted, steady) = self._local, self._steady_local[0].T
        # The other directions have no finite variance, and would pass that on to every effect.
        axes = self._directions[0][:, self._directions[1]]
        unexplained = unexplained @ axes
        scores = values[:, 1:] * unexplained * self.sample.weights[:, None]
        if self.method == "kleinspady":
            scores /= np.maximum(fitted * (1 - fitted), 1 / len(fitted))[:, None]
        curvature = scores.T @ (steady[:, None] * unexplained)
        return scores @ np.linalg.pinv(curvature, hermitian=True) @ axes.T

    @property
    def coefficients(self) -> Floats:
        return self.beta

    @property
    def influence(self) -> Floats:
        """The weights [row, coefficient] of the coefficients on the responses."""
        return np.column_stack([np.zeros(len(self.sample)), self._influence @ self._free[2].T])

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        matrix = self.layout.matrix(rows)
        index = (matrix @ self.beta)[:, None]
        distinct, picks = local_outputs([MEAN if o == MEAN else _SLOPE for o in outputs])
        local = self.link.at(index, distinct)
        factors = np.ones((len(rows), len(outputs)))
        for k, output in enumerate(outputs):
            if output != MEAN:
                factors[:, k] = self.layout.slopes(rows, output) @ self.beta

        def linearise() -> tuple[Floats, Floats]:
            """m̂ moves by m′·(x − Ê[x|v]) with β; a slope m′·s, by the derivative of that."""
            x, centres, transform = self._free
            link = self._steady_link
            steady = link.at(index, [MEAN, _SLOPE])
            means, slope = applied(steady, x), steady.values[:, 1:]
            unexplained = (matrix[:, 1:] - centres) @ transform - means[:, 0]
            loadings = np.repeat((slope * unexplained)[:, None], len(outputs), axis=1)
            if _SLOPE in distinct:
                step = link.kernel[0].unit / 4
                above, below = (evaluate(link, index + s, [_SLOPE]) for s in (step, -step))
                turning = np.nan_to_num(above - below) / (2 * step) * unexplained
                turning -= slope * means[:, 1]
            for k, output in enumerate(outputs):
                if output != MEAN:
                    direct = slope * (self.layout.slopes(rows, output)[:, 1:] @ transform)
                    loadings[:, k] = factors[:, [k]] * turning + direct
            return loadings, self._influence

        values = factors * local.values[:, picks]
        return CombinedEstimates(values, local, picks, factors, linearise, lambda: self._bread)
