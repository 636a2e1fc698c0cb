"""The single-index fit m̂(x′β̂), linearised in the responses so that it has a smoother's variance.

With v = x′β the index, the fit moves with β by d = m′(v)·(x − E[x|v]). To first order, β̂ is
then the least squares fit of the errors on d, and so a weighted sum of the responses. The first
coefficient is fixed at 1, so d covers only the other, free, columns of x.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.findings import CRITICAL_LR
from npreg.common import Bools, Floats
from npreg.engine.points import Points
from npreg.estimators.single_index.search import (
    LOSSES,
    BandwidthCriterion,
    IndexSearch,
    likelihood_ratio,
    with_index,
)
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.linear_part import CombinedEstimates, Layout, local_outputs, smooth_columns
from npreg.smoothing.local import Column, polynomial_columns
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import MEAN, LocalSmoother
from npreg.smoothing.standardise import standardise

_SLOPE = 0  # the link's output that is its slope along the index
_BLOCK_NUMBERS = 2**21  # targets × coefficients, in one call of `at`

# A direction of β is unidentified if x keeps less than this share of its variance along it, given
# the index. Less would rest on the few rows at the edge of a group.
_LEAST_RESIDUAL_VARIANCE = 1e-4
# A coefficient is unidentified if it has more than this share of such a direction's length.
_LEAST_INVOLVED = 0.01

# Slopes need a wider bandwidth than levels do: it shrinks as n^(−1/7), not n^(−1/5). The multiples
# below are judgements. Wider gives less noisy slopes, and narrower follows a sharp link better.
_SLOPE_RATE = 7
_SLOPE_REFERENCE = 0.75  # the first bandwidth tried, in spreads of the index times n^(−1/7)
_LEAST_WIDENING = 1.25  # the narrowest allowed, as a multiple of the fit's bandwidth
_NARROWING_STEP = 1.4  # between trials, about √2; a finer step would take more passes
# The fit's bandwidth minimises the criterion, so a wider one is allowed to lose more than chance.
_MOST_LIKELIHOOD_RATIO = 2 * CRITICAL_LR

# The half-width of the central difference for m″, in the kernel's units: short enough that the
# fitted slope is nearly linear across it.
_DIFFERENCE_STEP = 0.25


class _FreeColumns(NamedTuple):
    """The model matrix past its first column, standardised: x = (columns − centres) @ transform."""

    x: Floats
    centres: Floats
    transform: Floats


class _LinkAtSample(NamedTuple):
    """A fit of the link at each of the sample's rows."""

    fitted: Floats  # m̂
    slopes: Floats  # m̂′
    x_residuals: Floats  # x − Ê[x|v], for the standardised free columns


class _Directions(NamedTuple):
    """Orthogonal directions, as columns, in which the standardised free coefficients can move."""

    identified: Floats  # those that change the fit
    unidentified: Floats


@dataclass(eq=False)
class SingleIndex:
    """The local constant fit of y on x′β, or its bias-corrected form.

    The work is done on the standardised free columns. `coefficient_weights` is converted back to
    the units of the model matrix.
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
    def _free(self) -> _FreeColumns:
        return _FreeColumns(*standardise(self._matrix[:, 1:], self.sample.weights))

    @cached_property
    def _plain_link(self) -> LocalSmoother:
        index = self._matrix @ self.beta
        kernel = [self.dimension(index).axis(self.bandwidth)]
        return LocalSmoother(with_index(self.sample, index), kernel, (Column(),))

    @cached_property
    def _corrected_link(self) -> LocalSmoother:
        sample = self._plain_link.sample
        dimensions = [self.dimension(sample.x.rows[:, 0])]
        return corrected_smoother(sample, dimensions, np.array([self._slope_bandwidth]), 0, np.inf)

    @property
    def link(self) -> LocalSmoother:
        """The regression of y on the index."""
        return self._corrected_link if self.corrected else self._plain_link

    @property
    def block_rows(self) -> int:
        return _BLOCK_NUMBERS // len(self.beta)

    def refit(self, sample: Sample) -> SingleIndex:
        """The fit to another sample, with β searched again from here at this bandwidth."""
        matrix = self.layout.matrix(sample.x.rows)
        expanded = replace(sample, x=Points(matrix, [True] * len(self.beta)))
        if sample.clusters is None:  # a row drawn twice must not predict itself
            expanded = expanded.with_clusters(expanded.duplicate_labels)
        search = IndexSearch(expanded, self.dimension, LOSSES[self.method], self.bandwidth)
        descent = search.descend(search.sample, search.point(self.beta, self.bandwidth))
        beta, _ = search.read(descent.point)
        return replace(self, sample=sample, beta=beta)

    @cached_property
    def _slope_bandwidth(self) -> float:
        """A bandwidth wider than the fit's, for slopes and for the bias correction.

        It starts from a rule of thumb, and narrows while the criterion clearly rejects it.
        """
        sample = self._plain_link.sample
        n = len(sample)
        dimension = self.dimension(sample.x.rows[:, 0])
        loss = LOSSES[self.method]
        criterion = BandwidthCriterion(sample, [dimension], loss)
        loss_of_fit, _ = criterion(np.array([self.bandwidth]))

        narrowest = _LEAST_WIDENING * self.bandwidth
        kernel_sd = _SLOPE_REFERENCE * dimension.spread * n ** (-1 / _SLOPE_RATE)
        bandwidth = kernel_sd / dimension.kernel_sd
        while bandwidth > narrowest:
            trial_loss, _ = criterion(np.array([bandwidth]))
            rejected = likelihood_ratio(loss, n, trial_loss, loss_of_fit) > _MOST_LIKELIHOOD_RATIO
            if not rejected:
                break
            bandwidth /= _NARROWING_STEP
        return max(bandwidth, narrowest)

    def _link_with_slope(self, bandwidth: float) -> LocalSmoother:
        """The fit at a bandwidth; local linear under the uniform kernel, which gives no slope."""
        sample = self._plain_link.sample
        dimension = self.dimension(sample.x.rows[:, 0])
        degree = 0 if dimension.differentiable else 1
        return LocalSmoother(sample, [dimension.axis(bandwidth)], polynomial_columns([0], degree))

    @cached_property
    def _slope_link(self) -> LocalSmoother:
        return self._link_with_slope(self._slope_bandwidth)

    def _at_sample(self, link: LocalSmoother) -> _LinkAtSample:
        x = self._free.x
        estimates = link.at(link.sample.x.rows, [MEAN, _SLOPE])
        fitted, slopes = estimates.values.T
        return _LinkAtSample(fitted, slopes, x - smooth_columns(estimates, x)[:, 0])

    @cached_property
    def _at_fit_bandwidth(self) -> _LinkAtSample:
        return self._at_sample(self._link_with_slope(self.bandwidth))

    @cached_property
    def _at_slope_bandwidth(self) -> _LinkAtSample:
        return self._at_sample(self._slope_link)

    @cached_property
    def _directions(self) -> _Directions:
        """The principal axes of x − Ê[x|v], split by whether x still varies along them."""
        x_residuals = self._at_fit_bandwidth.x_residuals
        variances, axes = np.linalg.eigh(x_residuals.T @ x_residuals / len(x_residuals))
        varies = variances >= _LEAST_RESIDUAL_VARIANCE
        return _Directions(identified=axes[:, varies], unidentified=axes[:, ~varies])

    @property
    def unidentified(self) -> Bools:
        """Coefficients whose column the index all but fixes, so that moving them changes no fit."""
        sds = self._matrix[:, 1:].std(axis=0)
        # The part [column, direction] of each free column, in its own sds.
        parts = sds[:, None] * self._free.transform @ self._directions.unidentified
        parts /= np.maximum(np.linalg.norm(parts, axis=0), 1e-300)
        involved = np.linalg.norm(parts, axis=1) > _LEAST_INVOLVED
        return np.append(False, involved)  # the first coefficient is fixed

    @cached_property
    def _bread(self) -> Floats:
        """The inverse of Σ w·d·d′, by which the leverages sum to one more for each coefficient."""
        link = self._at_slope_bandwidth
        derivatives = link.slopes[:, None] * link.x_residuals
        products = derivatives.T @ (derivatives * self.sample.weights[:, None])
        return np.linalg.pinv(products, hermitian=True).astype(float)

    @cached_property
    def _standardised_weights(self) -> Floats:
        """The weights [row, free coefficient] of β̂ on the responses: w·d′·(Σ w·d·d′)⁻¹.

        Klein and Spady's likelihood also divides w by the outcome's variance m·(1 − m).

        Noise in m̂′ adds to the variance of the score but not to the criterion's curvature. So
        in the Hessian Σ w·d·d′, one of the two slopes comes from the wider slope bandwidth.
        """
        link, smoother_link = self._at_fit_bandwidth, self._at_slope_bandwidth
        # The other directions have no finite variance, and would pass that on to every effect.
        directions = self._directions.identified
        x_residuals = link.x_residuals @ directions
        scores = link.slopes[:, None] * x_residuals * self.sample.weights[:, None]
        if self.method == "kleinspady":
            probability = smoother_link.fitted
            least_variance = 1 / len(probability)  # n rows cannot show a rarer outcome
            scores /= np.maximum(probability * (1 - probability), least_variance)[:, None]
        hessian = scores.T @ (smoother_link.slopes[:, None] * x_residuals)
        return scores @ np.linalg.pinv(hessian, hermitian=True) @ directions.T

    @property
    def coefficients(self) -> Floats:
        return self.beta

    @property
    def coefficient_weights(self) -> Floats:
        """The weights [row, coefficient] of β̂ on the responses; 0 for the fixed first one."""
        of_free = self._standardised_weights @ self._free.transform.T
        return np.column_stack([np.zeros(len(self.sample)), of_free])

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        """The fit m̂(v), or by the chain rule its slope m̂′(v)·∂v along a variable."""
        matrix = self.layout.matrix(rows)
        index = (matrix @ self.beta)[:, None]
        distinct, picks = local_outputs([MEAN if output == MEAN else _SLOPE for output in outputs])
        local = self.link.at(index, distinct)
        factors = np.ones((len(rows), len(outputs)))  # 1 for the fit, and ∂v for a slope
        for k, output in enumerate(outputs):
            if output != MEAN:
                factors[:, k] = self.layout.slopes(rows, output) @ self.beta

        def linearise() -> tuple[Floats, Floats]:
            loadings = self._loadings(rows, outputs, matrix, index, factors)
            return loadings, self._standardised_weights

        values = factors * local.values[:, picks]
        return CombinedEstimates(values, local, picks, factors, linearise, lambda: self._bread)

    def _loadings(
        self, rows: Floats, outputs: Sequence[int], matrix: Floats, index: Floats, factors: Floats
    ) -> Floats:
        """The outputs' derivatives [target, output, coefficient] in the standardised free β.

        That of the fit is d = m′·(x − Ê[x|v]). That of a slope is the slope of d, which has a
        part through the index and a part through x itself.
        """
        free = self._free
        link = self._slope_link.at(index, [MEAN, _SLOPE])
        link_slope = link.values[:, 1:]
        x_given_index, slope_of_x_given_index = smooth_columns(link, free.x).swapaxes(0, 1)
        x_residuals = (matrix[:, 1:] - free.centres) @ free.transform - x_given_index
        loadings = np.repeat((link_slope * x_residuals)[:, None], len(outputs), axis=1)
        if all(output == MEAN for output in outputs):
            return loadings

        along_index = self._second_derivative(index) * x_residuals
        along_index -= link_slope * slope_of_x_given_index
        for k, output in enumerate(outputs):
            if output != MEAN:
                through_x = link_slope * (self.layout.slopes(rows, output)[:, 1:] @ free.transform)
                loadings[:, k] = factors[:, [k]] * along_index + through_x
        return loadings

    def _second_derivative(self, index: Floats) -> Floats:
        """m̂″ by a central difference of m̂′, as a column; 0 where the kernel reaches no row."""
        link = self._slope_link
        step = _DIFFERENCE_STEP * link.kernel[0].unit
        change = evaluate(link, index + step, [_SLOPE]) - evaluate(link, index - step, [_SLOPE])
        return np.nan_to_num(change) / (2 * step)
