"""What the semiparametric smoothers share: their rows, and estimates that involve coefficients.

The coefficients of a semiparametric model are, exactly or to first order, weighted sums of the
responses: β̂ = L′y. The matrix L, as [source, coefficient], holds their smoother weights. In
y = x′β + g(z) + e, let S be the kernel smoother of y on z, let X̃ hold the residuals x − Ê[x|z],
and let W hold the sampling weights. Then

    β̂ = (X̃′WX̃)⁻¹·X̃′W·(I − S)·y,    so    A = (I − S)′·WX̃·(X̃′WX̃)⁻¹.

The model computes A. The variance of β̂ also needs the leverage of each row in the whole fit,
kernel and coefficients together, and `CombinedEstimates` supplies that.
`npreg.inference.cov_types` lists the steps from there to a standard error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npreg.common import Floats, Ints
from npreg.engine.points import Points, add_by_label
from npreg.engine.sums import Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.queries import replaced
from npreg.smoothing.smoother import MEAN, LocalEstimates, repeated_terms


@dataclass(frozen=True, eq=False)
class Layout:
    """How a row of variables gives the linear part's model matrix and the smoothed variables.

    A row has `axes` variables. `expand` turns the first `width` of them into the model matrix,
    and `smoothed` lists those that the kernel takes. An output past the last axis, `axes + k`, is
    the slope along column k of the model matrix.
    """

    expand: Callable[[Floats], Floats]
    width: int
    smoothed: list[int]
    axes: int

    def matrix(self, rows: Floats) -> Floats:
        """The linear part's model matrix at these rows."""
        return self.expand(rows[:, : self.width])

    def slopes(self, rows: Floats, output: int) -> Floats:
        """The model matrix's derivative along this output, as [row, column]."""
        if output < self.axes:
            # Each column is linear in each variable, so a unit difference is the derivative.
            return self.matrix(replaced(rows, output, 1)) - self.matrix(replaced(rows, output, 0))
        columns = np.arange(self.matrix(rows[:1]).shape[1])
        unit_vector = (columns == output - self.axes).astype(float)
        return np.tile(unit_vector, (len(rows), 1))

    def smoothed_sample(self, sample: Sample) -> Sample:
        """The sample with only the smoothed variables in its `x`."""
        continuous = [sample.x.continuous[axis] for axis in self.smoothed]
        return replace(sample, x=Points(sample.x.rows[:, self.smoothed], continuous))


def smooth_columns(estimates: LocalEstimates, columns: Floats) -> Floats:
    """Apply the estimates' weights to other columns than the response.

    Returns Σ_j l_ij·columns[j] as [target, output, column].
    """
    design, sums = estimates.design, estimates.sums
    # The engine needs the weights first, so a constant goes in front and is dropped afterwards.
    responses = np.column_stack([np.ones(len(columns)), columns])
    count = responses.shape[1]
    covariates = estimates.weighted_covariates(slice(None))[:, : design.row_terms.columns]
    values = (covariates[:, :, None] * responses[:, None]).reshape(len(responses), -1)
    column_sums = Sums(sums.pairs, sums.kernel, values, repeated_terms(design.row_terms, count))
    by_term = column_sums.values.reshape(-1, design.row_terms.size, count)
    right_sides = by_term[:, design.row_places, 1:]
    scale = np.exp(column_sums.log_scale - sums.log_scale)
    return estimates.duals @ right_sides * scale[:, None, None]


class _Linearisation(NamedTuple):
    """How estimates move with the coefficients, and the coefficients with the responses."""

    loadings: Floats  # ∂estimate/∂β, as [target, output, coefficient]
    beta_weights: Floats  # ∂β̂/∂y, as [source, coefficient]


@dataclass
class CombinedEstimates:
    """The `LinearEstimates` of a model that has both a kernel fit and coefficients.

    A response moves an estimate by two routes, so by the chain rule its weight is

        l_ij = factor_i·(its weight in the kernel fit) + loadings_i · L_j.

    For the fit of y = x′β + g(z) + e, the factor is 1 and the loadings are x − Ê[x|z].

    Attributes
    ----------
    values
        The estimates, as [target, output].
    local
        The kernel fit at the same targets.
    picks, factors
        The kernel fit's part in output k is `factors[:, k]` times its own output `picks[k]`.
    linearise
        Returns the loadings [target, output, coefficient] and the weights L [source,
        coefficient]. It is a function because only standard errors need them.
    bread
        Returns the inverse cross-product of the fit's loadings over the sample, (X̃′WX̃)⁻¹.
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
    def _linearisation(self) -> _Linearisation:
        return _Linearisation(*self.linearise())

    def weights(self, output: int, sources: Ints) -> Floats:
        """The weights l[target, source] on these rows. `output` is a column of `values`."""
        loadings, beta_weights = self._linearisation
        through_kernel = self.local.weights(self.picks[output], sources) * self.factors[:, [output]]
        return through_kernel + loadings[:, output] @ beta_weights[sources].T

    def average(self, shares: Floats) -> Floats:
        """Σ_i shares[i, group]·l[i, source], as [source, output, group]."""
        loadings, beta_weights = self._linearisation
        mean_loadings = np.tensordot(np.nan_to_num(loadings).T, shares, 1)
        weights = np.tensordot(beta_weights, mean_loadings, 1)
        for k, pick in enumerate(self.picks):
            if self.factors[:, k].any():
                weights[:, k] += self.local.average(shares * self.factors[:, [k]])[:, pick]
        return weights

    def variances(self, noise: Floats) -> Floats | None:
        """Σ_j l_ij²·noise_j as [target, output], or None if the kernel fit cannot give its part.

        It is the variance of a sum: that of the kernel fit, that which comes through the
        coefficients, and twice their covariance.
        """
        local_variance = self.local.variances(noise)
        if local_variance is None:
            return None
        loadings, beta_weights = self._linearisation
        covariance_with_y = beta_weights * noise[:, None]  # of β̂, as [source, coefficient]
        coefficient_covariance = beta_weights.T @ covariance_with_y
        covariance_with_local = smooth_columns(self.local, covariance_with_y)[:, self.picks]
        cross_terms = 2 * self.factors[..., None] * covariance_with_local
        by_coefficient = (cross_terms + loadings @ coefficient_covariance) * loadings
        through_kernel = self.factors**2 * local_variance[:, self.picks]
        return np.maximum(through_kernel + by_coefficient.sum(axis=2), 0.0)

    def unit_leverage(self) -> Floats:
        """The weight, in the first output, of a row of sampling weight 1 at each target.

        The coefficients' part is approximated by the leverage in least squares on the loadings.
        """
        loadings = self._linearisation.loadings[:, 0]
        return self.local.unit_leverage() + ((loadings @ self.bread()) * loadings).sum(axis=1)

    def within_clusters(self, rows: Ints, column: Floats) -> Floats:
        """Σ l_ij·column_j over the sources in target i's cluster, for the first output."""
        loadings, beta_weights = self._linearisation
        clusters = self.local.smoother.sample.clusters
        assert clusters is not None
        _, labels = np.unique(clusters[rows], return_inverse=True)
        by_cluster = add_by_label(labels, beta_weights[rows] * column[:, None], labels.max() + 1)
        through_coefficients = np.vecdot(loadings[:, 0], by_cluster[labels])
        return self.local.within_clusters(rows, column) + through_coefficients


def local_outputs(outputs: list[int]) -> tuple[list[int], list[int]]:
    """The distinct outputs to ask of the kernel fit, and each given one's place among them.

    `MEAN` is always included, and comes first.
    """
    distinct = sorted({MEAN, *outputs})
    return distinct, [distinct.index(output) for output in outputs]
