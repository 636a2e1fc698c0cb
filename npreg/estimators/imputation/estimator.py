"""The mean of an outcome after kernel ridge imputation, and its variance (Wang and Kim 2020)."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from npreg.common import Bools, Floats, Ints
from npreg.estimators.imputation.balancing import Balance, balance
from npreg.sampling.design import SamplingDesign
from npreg.smoothing.ridge.basis import Basis, Moments, RidgeKernel, build_basis, row_blocks
from npreg.smoothing.ridge.fit import (
    HeldOut,
    RidgeFit,
    RidgeSample,
    Spectrum,
    fit_least_squares,
    fit_logistic,
    hold_out,
    orthonormalizer,
)

SPARE_RESPONDENTS = 3  # needed beyond the number of unpenalised terms


class Settings(NamedTuple):
    published: bool = False
    kernel: RidgeKernel = RidgeKernel()
    penalty: str | float = "reml"
    rank: int | None = None
    kappa: float | None = None
    tau: float | None = None


def effective_size(weights: Floats) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


@dataclass(frozen=True, eq=False)
class Survey:
    """Covariates, an outcome that is NaN for nonrespondents, and the sampling design."""

    x: Floats
    levels: Ints  # for each covariate, its number of unordered levels, or 0
    y: Floats
    weights: Floats
    clusters: Ints | None = None

    @property
    def responded(self) -> Bools:
        return ~np.isnan(self.y)

    @property
    def is_binary(self) -> bool:
        observed = self.y[self.responded]
        return bool(np.isin(observed, (0, 1)).all() and np.ptp(observed) == 1)

    @cached_property
    def design(self) -> SamplingDesign:
        return SamplingDesign(len(self.y), self.clusters)

    def degrees_of_freedom(self, domains: Ints | None = None) -> Floats:
        """For the overall mean, then each domain's: one less than its units with a respondent."""
        overall = np.inf if self.clusters is None else self.design.df
        if domains is None:
            return np.array([overall], float)
        count = domains.max() + 1
        pairs = np.unique((self.design.unit_of_row * count + domains)[self.responded])
        return np.r_[overall, np.bincount(pairs % count, minlength=count) - 1.0]

    def mean(self, values: Floats, rows: Bools | None = None) -> tuple[float, float]:
        """A weighted mean over some rows, and its variance for units drawn with replacement."""
        weights, design = self.weights, self.design
        if rows is not None:
            values, weights, design = values[rows], weights[rows], design.take(rows)
        shares = weights / weights.sum()
        mean = shares @ values
        (variance,) = design.variances((shares * (values - mean))[:, None])
        return float(mean), float(variance * design.centring_factor)


@dataclass(frozen=True, eq=False)
class Imputation:
    """A completed outcome, and what the variance of its mean needs; arrays span all rows."""

    survey: Survey
    fit: RidgeFit
    balance: Balance
    fitted: Floats
    omega: Floats  # 1 for nonrespondents
    errors: Floats  # the residuals that enter the variance; 0 for nonrespondents
    unseen_variance: Floats  # what η lacks on rows that have no residual to show their error
    linear_influence: Floats  # η for linear regression imputation

    @property
    def completed(self) -> Floats:
        return np.where(self.survey.responded, self.survey.y, self.fitted)

    @property
    def influence(self) -> Floats:
        """η: to first order the imputed mean is the mean of these values."""
        return self.completed + (self.omega - 1) * self.errors

    @property
    def _shares(self) -> Floats:
        return self.survey.weights / self.survey.weights.sum()

    @property
    def _unseen(self) -> Floats:
        return self._shares**2 * self.unseen_variance

    def estimators(self) -> dict[str, tuple[float, float]]:
        """Estimates of the mean, each with its variance."""
        survey, completed, responded = self.survey, self.completed, self.survey.responded
        mean, naive_variance = survey.mean(completed)
        variance = survey.mean(self.influence)[1] + float(self._unseen.sum())
        correction = float(self._shares @ ((self.omega - 1) * (completed - self.fitted)))
        weighted = np.average(completed, weights=self._shares * self.omega * responded)
        return {
            "Imputed mean": (mean, variance),
            "Bias-corrected mean": (mean + correction, variance),
            "Weighted respondent mean": (float(weighted), variance),
            "Linear imputation": survey.mean(self.linear_influence),
            "Complete cases": survey.mean(completed, responded),
            "Naive": (mean, naive_variance),
        }

    def nonresponse_variance(self) -> float:
        """The variance that full response would remove: Σ w² ω(ω − 1) σ² over respondents."""
        extra = (self.omega - 1) * self.errors
        seen = self._shares**2 @ (extra * (self.completed - self.fitted + extra))
        return float(seen + self._unseen.sum())

    def domain_means(self, domains: Ints | None) -> tuple[Floats, Floats]:
        """The overall mean followed by each domain's, and their joint covariance."""
        rows, groups = np.arange(len(self.fitted)), np.zeros(len(self.fitted), np.int64)
        if domains is not None:
            rows, groups = np.tile(rows, 2), np.concatenate([groups, domains + 1])
        shares = self._shares[rows] / np.bincount(groups, self._shares[rows])[groups]
        influence = self.influence[rows]
        deviations = influence - np.bincount(groups, shares * influence)[groups]
        design = self.survey.design
        seen = design.sparse_covariance(shares * deviations, rows, groups) * design.centring_factor
        # Errors that no residual shows are independent from row to row.
        unseen_errors = shares * np.sqrt(self._unseen)[rows] / self._shares[rows]
        unseen = SamplingDesign(design.rows).sparse_covariance(unseen_errors, rows, groups)
        return np.bincount(groups, shares * self.completed[rows]).astype(float), seen + unseen


def predict(fit: RidgeFit, points: Floats, binary: bool) -> Floats:
    """The fit at some points. Least squares on a binary outcome is cut off at 0 and 1."""
    return np.clip(fit.predict(points), 0, 1) if binary else fit.predict(points)


class Prepared(NamedTuple):
    """What does not depend on how the outcome is fitted: the basis, its sums and the weights."""

    basis: Basis
    points: Floats
    sample: RidgeSample  # the respondents
    offset: float  # their mean outcome
    moments: Moments  # theirs, for the outcome less the offset
    absent_totals: Floats  # the basis summed over nonrespondents
    balance: Balance


def _check_respondents(moments: Moments, linear_count: int) -> None:
    terms = orthonormalizer(moments.xx[:linear_count, :linear_count]).shape[1]
    if moments.rows < terms + SPARE_RESPONDENTS:
        raise ValueError(
            f"Too few respondents: {moments.rows}, where these covariates need at least "
            f"{terms + SPARE_RESPONDENTS}. Use fewer covariates or merge levels."
        )


def prepare(survey: Survey, settings: Settings) -> Prepared:
    """Factor the kernel, and weight the respondents to stand for everyone."""
    y, weights, responded = survey.y, survey.weights, survey.responded
    basis, points = build_basis(
        survey.x, survey.levels, settings.kernel, settings.rank, spread_out=not settings.published
    )
    clusters = None if survey.clusters is None else survey.clusters[responded]
    sample = RidgeSample(points[responded], y[responded], weights[responded], clusters)
    offset = float(np.average(sample.y, weights=sample.weights))
    moments = basis.moments(sample.points, sample.weights, sample.y - offset)
    absent = basis.moments(
        points[~responded], weights[~responded], np.zeros(len(points))[~responded]
    )
    if absent.xx[0, 0] <= 1e-12 * moments.xx[0, 0]:  # nobody of any weight is missing
        balanced = Balance(np.ones(len(y)), np.nan, np.nan, np.nan, 0.0)
    else:
        _check_respondents(moments, basis.linear_count)
        products, size = (moments.xx, moments.xx + absent.xx), effective_size(weights)
        balanced = balance(
            basis, sample.points, sample.weights, products, size, settings.kappa, settings.tau
        )
    return Prepared(basis, points, sample, offset, moments, absent.xx[0], balanced)


def _fit_published(prepared: Prepared, rule: str | float, binary: bool) -> tuple[RidgeFit, HeldOut]:
    """Every term is penalised, the constant too, and the variance takes plain residuals."""
    basis, sample, offset = prepared.basis, prepared.sample, prepared.offset
    xx, xy, yy, count = prepared.moments
    uncentred = Moments(xx, xy + offset * xx[0], yy + offset**2 * xx[0, 0], count)
    spectrum = Spectrum(uncentred, basis.linear_count, free_linear=False)
    fit = fit_least_squares(basis, spectrum, 0.0, rule, design_effect=1.0)
    return fit, HeldOut(sample.y - predict(fit, sample.points, binary), np.zeros(count, bool), 1.0)


def _fit_default(prepared: Prepared, rule: str | float, binary: bool) -> tuple[RidgeFit, HeldOut]:
    """Linear terms are free, and the variance takes held-out residuals."""
    basis, sample = prepared.basis, prepared.sample
    if binary:
        fit_at = partial(fit_logistic, basis, sample, rule)
    else:
        spectrum = Spectrum(prepared.moments, basis.linear_count, free_linear=True)
        fit_at = partial(fit_least_squares, basis, spectrum, prepared.offset, rule)
    weight_effect = len(sample.y) / effective_size(sample.weights)
    fit = fit_at(weight_effect)
    held_out = hold_out(fit, sample, fit.predict(sample.points))
    if isinstance(rule, str) and held_out.cluster_effect > 1:
        fit = fit_at(weight_effect * held_out.cluster_effect)
        held_out = hold_out(fit, sample, fit.predict(sample.points))
    return fit, held_out


def _linear_influence(prepared: Prepared, y: Floats) -> tuple[Floats, Floats]:
    """η for imputation by weighted least squares, and the weight it gives to each row."""
    basis, points, p = prepared.basis, prepared.points, prepared.basis.linear_count
    root = orthonormalizer(prepared.moments.xx[:p, :p])
    coef = root @ root.T @ np.column_stack([prepared.moments.xy[:p], prepared.absent_totals[:p]])
    centred, extra = np.vstack([basis.linear(points[rows]) @ coef for rows in row_blocks(len(y))]).T
    fitted = prepared.offset + centred
    return np.where(np.isnan(y), fitted, y + extra * (y - fitted)), 1 + extra


def impute(survey: Survey, settings: Settings, prepared: Prepared) -> Imputation:
    """Fit the respondents and predict the rest."""
    count, responded, binary = len(survey.y), survey.responded, survey.is_binary
    rule = (
        count ** (1.0 - settings.kernel.order) if settings.penalty == "rate" else settings.penalty
    )
    fit, held_out = (_fit_published if settings.published else _fit_default)(prepared, rule, binary)
    omega, errors, unseen = np.ones(count), np.zeros(count), np.zeros(count)
    omega[responded], errors[responded] = prepared.balance.weights, held_out.residuals
    fitted = predict(fit, prepared.points, binary)
    linear, linear_weights = _linear_influence(prepared, survey.y)
    alone = np.flatnonzero(responded)[held_out.alone]
    pooled_variance = errors @ errors / max(responded.sum() - len(alone), 1)
    unseen[alone] = pooled_variance * np.maximum(linear_weights[alone] ** 2 - 1, 0)
    return Imputation(survey, fit, prepared.balance, fitted, omega, errors, unseen, linear)


def uncovered(x: Floats, responded: Bools) -> Floats:
    """Sorted values of a covariate, among nonrespondents, that no respondent is near.

    These are any that lie further outside the respondents' range than that range is wide, or
    else the longest run between two respondents, if it matters and chance cannot explain it.
    """
    seen, absent = np.unique(x[responded]), np.sort(x[~responded])
    remote = absent[np.maximum(seen[0] - absent, absent - seen[-1]) > np.ptp(seen)]
    slots = np.searchsorted(seen, absent)
    unmatched = slots == np.searchsorted(seen, absent, side="right")
    if len(remote) or not unmatched.any():
        return remote
    run = absent[unmatched & (slots == np.bincount(slots[unmatched]).argmax())]
    by_chance = np.log(1e-5 / responded.sum()) / np.log(np.mean(~responded))
    return run if len(run) > max(by_chance, 0.02 * len(absent)) else run[:0]
