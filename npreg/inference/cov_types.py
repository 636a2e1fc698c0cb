"""A smoother's variances under each `cov_type`: sandwich, textbook or bootstrap.

Start here to follow a standard error. For a coefficient of y = x′β + g(z) + e the steps are:

1. The model writes β̂ = Σ_j l_j·y_j, where l are its smoother weights.
2. It gives `SmootherInference.of_averages` a function that returns β̂ and the l_j as `Averages`.
   Under the pairs and block bootstraps, that function is called on each resample too.
3. `Sandwich.residuals` gives e_j: the residuals of the bias-corrected fit, rescaled for their
   leverage. With clusters they also carry the small-sample corrections.
4. `Sandwich.of_averages` hands each row's influence l_j·e_j to the `SamplingDesign`, which sums
   it within any clusters and forms the covariance. Degrees of freedom are Satterthwaite's.
5. Under `cov_type="bootstrap"`, the covariance of the draws replaces that of step 4.

An average effect takes the same path, and an estimate at a point goes through `at_points`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from npreg.common import Floats, Ints
from npreg.inference.asymptotic import asymptotic_variance
from npreg.inference.averages import Averages
from npreg.inference.sandwich import Sandwich
from npreg.sampling.resampling import Resampler, draw_covariance
from npreg.smoothing.queries import Query, answer
from npreg.smoothing.smoother import Smoother

_BOOTSTRAP_TARGETS = 4096  # whose draws are held in memory at once

_Statistic = Callable[[Smoother, Ints], Floats]
"""A function of a smoother that was refitted to a resample, and of the rows that were drawn."""


@dataclass(frozen=True)
class SmootherInference:
    """Chooses, by `cov_type`, how the variances of one smoother's estimates are computed.

    The bootstraps hold the bandwidths fixed. They replace only the variance, so the degrees of
    freedom are still the sandwich's.
    """

    sandwich: Sandwich
    cov_type: str
    resampler: Resampler

    def at_points(self, query: Query, for_interval: bool = True) -> tuple[Floats, Floats | float]:
        """Each estimate's variance, and the degrees of freedom for its interval."""
        if self.cov_type == "asymptotic":
            return asymptotic_variance(self.sandwich, query), np.inf
        variance, df = self.sandwich.at_points(query, for_interval)
        if self.cov_type == "bootstrap":
            for start in range(0, len(variance), _BOOTSTRAP_TARGETS):
                block = slice(start, start + _BOOTSTRAP_TARGETS)
                draws = np.ma.masked_invalid(self._draws(query.take(block)))
                variance[block] = draws.var(axis=0, ddof=1).filled(np.nan)
        return variance, df

    def covariance(self, query: Query) -> Floats:
        """The covariance matrix of the estimates at the query's rows."""
        if self.cov_type == "bootstrap":
            return draw_covariance(self._draws(query))
        return self.sandwich.covariance(query)

    def of_averages(
        self, compute: Callable[[Smoother, Ints | None], Averages]
    ) -> tuple[Averages, Floats, Floats | float]:
        """Averages or coefficients, their covariance matrix, and their degrees of freedom.

        `compute(smoother, rows)` returns the estimates. `rows` is None for the fit itself. For a
        smoother that was refitted to a resample, it holds the rows that were drawn.
        """
        sandwich = self.sandwich
        averages = compute(sandwich.smoother, None)
        cov, df = sandwich.of_averages(averages)
        if self.cov_type == "asymptotic":
            return averages, cov, np.inf
        if self.cov_type == "bootstrap":
            if self.resampler.scheme == "wild":
                influence = averages.weights * sandwich.residuals[:, None] + averages.spread
                draws = self.resampler.wild_sums(sandwich.sample, influence)
            else:
                draws = self._replicate(partial(_average_values, compute))
            cov = draw_covariance(draws)
        return averages, cov, df

    def _draws(self, query: Query) -> Floats:
        """Bootstrap draws as [draw, target]. Wild ones are centred at 0, not at the estimate."""
        if self.resampler.scheme == "wild":
            return self.sandwich.wild_draws(query, self.resampler.multipliers(self.sandwich.sample))
        return self._replicate(partial(_point_values, query))

    def _replicate(self, statistic: _Statistic) -> Floats:
        """The statistic on each resample of the rows, as [draw, estimate]."""
        smoother = self.sandwich.smoother
        return self.resampler.replicate(partial(_refitted, smoother, statistic), smoother.sample)


def _refitted(smoother: Smoother, statistic: _Statistic, rows: Ints) -> Floats:
    """The statistic on one resample, which consists of these rows."""
    return statistic(smoother.refit(smoother.sample.take(rows)), rows)


def _point_values(query: Query, smoother: Smoother, rows: Ints) -> Floats:
    return answer(smoother, query)


def _average_values(
    compute: Callable[[Smoother, Ints], Averages], smoother: Smoother, rows: Ints
) -> Floats:
    return compute(smoother, rows).values
