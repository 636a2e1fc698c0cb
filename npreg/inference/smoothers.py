"""A smoother's variances under each `cov_type`: sandwich, textbook or bootstrap."""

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

_BOOTSTRAP_TARGETS = 4096


@dataclass(frozen=True)
class SmootherInference:
    """The bootstraps hold the bandwidths fixed, and replace only the variance."""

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
        if self.cov_type == "bootstrap":
            return draw_covariance(self._draws(query))
        return self.sandwich.covariance(query)

    def of_averages(
        self, compute: Callable[[Smoother, Ints | None], Averages]
    ) -> tuple[Averages, Floats, Floats | float]:
        """Averages, covariance and degrees of freedom. `compute` is told a resample's rows."""
        sandwich = self.sandwich
        averages = compute(sandwich.smoother, None)
        cov, df = sandwich.of_averages(averages)
        if self.cov_type == "bootstrap" and self.resampler.scheme == "wild":
            influence = averages.weights * sandwich.residuals[:, None] + averages.spread
            cov = draw_covariance(self.resampler.wild_sums(sandwich.sample, influence))
        elif self.cov_type == "bootstrap":
            cov = draw_covariance(self._replicate(partial(_average_values, compute)))
        return averages, cov, np.inf if self.cov_type == "asymptotic" else df

    def _draws(self, query: Query) -> Floats:
        if self.resampler.scheme == "wild":
            return self.sandwich.wild_draws(query, self.resampler.multipliers(self.sandwich.sample))
        return self._replicate(partial(_point_values, query))

    def _replicate(self, statistic: Callable[[Smoother, Ints], Floats]) -> Floats:
        smoother = self.sandwich.smoother
        return self.resampler.replicate(partial(_refitted, smoother, statistic), smoother.sample)


def _refitted(
    smoother: Smoother, statistic: Callable[[Smoother, Ints], Floats], rows: Ints
) -> Floats:
    return statistic(smoother.refit(smoother.sample.take(rows)), rows)


def _point_values(query: Query, smoother: Smoother, rows: Ints) -> Floats:
    return answer(smoother, query)


def _average_values(
    compute: Callable[[Smoother, Ints], Averages], smoother: Smoother, rows: Ints
) -> Floats:
    return compute(smoother, rows).values
