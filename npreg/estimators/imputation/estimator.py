"""The mean of an outcome after kernel ridge imputation, and its variance (Wang and Kim 2020).

With δ marking respondents, m the fit and ω the response weights, the imputed mean varies as the
mean of η = m + δ·ω·(y − m) does. `prepare` finds ω, and `impute` finds m.
"""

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
_NEGLIGIBLE_WEIGHT = 1e-12  # of the respondents' total; less leaves only rounding error to balance
# A run of nonrespondents is reported if random nonresponse would leave one so long this seldom,
_FALSE_ALARM_RATE = 1e-5
# and if it holds more than this share of them. A shorter run can hardly move the mean.
_LEAST_RUN_SHARE = 0.02


class Settings(NamedTuple):
    """The options of `krr_impute`. `published` follows the paper literally."""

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
        """The degrees of freedom of the overall mean, followed by those of each domain's.

        A domain has one less than the number of its sampling units that hold a respondent.
        """
        overall = np.inf if self.clusters is None else self.design.df
        if domains is None:
            return np.array([overall], float)
        count = domains.max() + 1
        unit_and_domain = self.design.unit_of_row * count + domains
        domain_of_pair = np.unique(unit_and_domain[self.responded]) % count
        units = np.bincount(domain_of_pair, minlength=count)
        return np.append(overall, units - 1.0)

    def mean(self, values: Floats, rows: Bools | None = None) -> tuple[float, float]:
        """A weighted mean over some rows, and its variance for units drawn with replacement."""
        weights, design = self.weights, self.design
        if rows is not None:
            values, weights, design = values[rows], weights[rows], design.take(rows)
        shares = weights / weights.sum()
        mean = shares @ values
        (variance,) = design.variances((shares * (values - mean))[:, None])
        return float(mean), float(variance * design.small_sample_factor)


@dataclass(frozen=True, eq=False)
class Imputation:
    """A completed outcome, and what the variance of its mean needs; arrays span all rows."""

    survey: Survey
    fit: RidgeFit
    balance: Balance
    fitted: Floats
    omega: Floats  # 1 for nonrespondents
    errors: Floats  # the residuals that enter the variance; 0 for nonrespondents
    unseen_variance: Floats  # missing from η where the fit interpolates, and leaves no residual
    linear_influence: Floats  # η for linear regression imputation

    @property
    def completed(self) -> Floats:
        """The outcome where it was observed, and the fit where it was not."""
        return np.where(self.survey.responded, self.survey.y, self.fitted)

    @property
    def influence(self) -> Floats:
        """η: to first order the imputed mean is the mean of these values."""
        return self.completed + (self.omega - 1) * self.errors

    @property
    def _shares(self) -> Floats:
        return self.survey.weights / self.survey.weights.sum()

    @property
    def _unseen_in_mean(self) -> Floats:
        """What each row's `unseen_variance` adds to the variance of the overall mean."""
        return self._shares**2 * self.unseen_variance

    def estimators(self) -> dict[str, tuple[float, float]]:
        """Estimates of the mean, each with its variance."""
        survey = self.survey
        completed = self.completed
        responded = survey.responded
        mean, naive_variance = survey.mean(completed)
        _, variance = survey.mean(self.influence)
        variance += float(self._unseen_in_mean.sum())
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
        # η − m has two parts: the plain residual, and this. Their product estimates the term.
        reweighted = (self.omega - 1) * self.errors
        seen = self._shares**2 @ (reweighted * (self.completed - self.fitted + reweighted))
        return float(seen + self._unseen_in_mean.sum())

    def domain_means(self, domains: Ints | None) -> tuple[Floats, Floats]:
        """The overall mean followed by each domain's, and their joint covariance."""
        # Each row is listed once in group 0, for the overall mean, and again in its domain's.
        rows = np.arange(len(self.fitted))
        groups = np.zeros(len(self.fitted), np.int64)
        if domains is not None:
            rows = np.tile(rows, 2)
            groups = np.concatenate([groups, domains + 1])
        shares = self._shares[rows] / np.bincount(groups, self._shares[rows])[groups]
        means = np.bincount(groups, shares * self.completed[rows]).astype(float)

        influence = self.influence[rows]
        deviations = influence - np.bincount(groups, shares * influence)[groups]
        design = self.survey.design
        seen = (
            design.sparse_covariance(shares * deviations, rows, groups) * design.small_sample_factor
        )
        # Errors that no residual shows are independent from row to row.
        unseen_errors = shares * np.sqrt(self._unseen_in_mean)[rows] / self._shares[rows]
        unseen = SamplingDesign(design.rows).sparse_covariance(unseen_errors, rows, groups)
        return means, seen + unseen


def predict(fit: RidgeFit, points: Floats, binary: bool) -> Floats:
    """The fit at some points. Least squares on a binary outcome is cut off at 0 and 1."""
    predictions = fit.predict(points)
    return np.clip(predictions, 0, 1) if binary else predictions


class Prepared(NamedTuple):
    """What does not depend on how the outcome is fitted: the basis, its sums and the weights."""

    basis: Basis
    points: Floats
    sample: RidgeSample  # the respondents
    offset: float  # their mean outcome
    moments: Moments  # theirs, for the outcome less the offset
    nonrespondent_totals: Floats  # the weighted sum of the basis over nonrespondents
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
    missing = ~responded
    no_outcome = np.zeros(missing.sum())
    nonrespondents = basis.moments(points[missing], weights[missing], no_outcome)
    if nonrespondents.total_weight <= _NEGLIGIBLE_WEIGHT * moments.total_weight:
        balanced = Balance(np.ones(len(y)), kappa=np.nan, tau=np.nan, objective=np.nan, gap=0.0)
    else:
        _check_respondents(moments, basis.linear_count)
        balanced = balance(
            basis,
            sample.points,
            sample.weights,
            (moments.xx, moments.xx + nonrespondents.xx),
            effective_size(weights),
            settings.kappa,
            settings.tau,
        )
    return Prepared(basis, points, sample, offset, moments, nonrespondents.totals, balanced)


def _fit_published(prepared: Prepared, rule: str | float, binary: bool) -> tuple[RidgeFit, HeldOut]:
    """The paper's fit and its plain residuals. Every term is penalised, the constant too."""
    basis, sample = prepared.basis, prepared.sample
    centred, offset = prepared.moments, prepared.offset
    uncentred = centred._replace(
        xy=centred.xy + offset * centred.totals, yy=centred.yy + offset**2 * centred.total_weight
    )
    spectrum = Spectrum(uncentred, basis.linear_count, free_linear=False)
    fit = fit_least_squares(basis, spectrum, 0.0, rule, design_effect=1.0)
    residuals = sample.y - predict(fit, sample.points, binary)
    return fit, HeldOut(residuals, interpolated=np.zeros(centred.rows, bool), cluster_effect=1.0)


def _fit_default(prepared: Prepared, rule: str | float, binary: bool) -> tuple[RidgeFit, HeldOut]:
    """The fit with unpenalised linear terms, and its held-out residuals.

    The choice of penalty allows for the design effect. The clusters' part of that is known only
    from a first fit's residuals, so a second fit may follow.
    """
    basis, sample = prepared.basis, prepared.sample
    if binary:
        fit_under = partial(fit_logistic, basis, sample, rule)
    else:
        spectrum = Spectrum(prepared.moments, basis.linear_count, free_linear=True)
        fit_under = partial(fit_least_squares, basis, spectrum, prepared.offset, rule)
    weight_effect = len(sample.y) / effective_size(sample.weights)
    fit = fit_under(design_effect=weight_effect)
    held_out = hold_out(fit, sample, fit.predict(sample.points))
    if isinstance(rule, str) and held_out.cluster_effect > 1:
        fit = fit_under(design_effect=weight_effect * held_out.cluster_effect)
        held_out = hold_out(fit, sample, fit.predict(sample.points))
    return fit, held_out


def _linear_influence(prepared: Prepared, y: Floats) -> tuple[Floats, Floats]:
    """η for imputation by weighted least squares, and the response weight ω that it implies.

    With X the respondents' linear terms and t the nonrespondents' totals of them, the fit is
    x′(X′WX)⁻¹X′Wy and ω − 1 is x′(X′WX)⁻¹t.
    """
    basis, points, moments = prepared.basis, prepared.points, prepared.moments
    linear = slice(basis.linear_count)
    root = orthonormalizer(moments.xx[linear, linear])
    right_sides = np.column_stack([moments.xy[linear], prepared.nonrespondent_totals[linear]])
    coef = root @ root.T @ right_sides
    blocks = [basis.linear(points[rows]) @ coef for rows in row_blocks(len(y))]
    centred_fit, extra_weight = np.vstack(blocks).T
    fitted = prepared.offset + centred_fit
    influence = np.where(np.isnan(y), fitted, y + extra_weight * (y - fitted))
    return influence, 1 + extra_weight


def impute(survey: Survey, settings: Settings, prepared: Prepared) -> Imputation:
    """Fit the respondents and predict the rest."""
    count = len(survey.y)
    responded = survey.responded
    binary = survey.is_binary
    rule = settings.penalty
    if rule == "rate":
        rule = count ** (1.0 - settings.kernel.order)
    if settings.published:
        fit, held_out = _fit_published(prepared, rule, binary)
    else:
        fit, held_out = _fit_default(prepared, rule, binary)
    fitted = predict(fit, prepared.points, binary)
    omega = np.ones(count)
    omega[responded] = prepared.balance.weights
    errors = np.zeros(count)
    errors[responded] = held_out.residuals
    linear_influence, linear_omega = _linear_influence(prepared, survey.y)

    # A respondent that the fit interpolates has no residual, though its error is copied to the
    # rows imputed from it. It gets the others' error variance, and its weight in a linear fit.
    interpolated = np.flatnonzero(responded)[held_out.interpolated]
    pooled_variance = errors @ errors / max(responded.sum() - len(interpolated), 1)
    unseen = np.zeros(count)
    unseen[interpolated] = pooled_variance * np.maximum(linear_omega[interpolated] ** 2 - 1, 0)
    return Imputation(
        survey, fit, prepared.balance, fitted, omega, errors, unseen, linear_influence
    )


def uncovered(x: Floats, responded: Bools) -> Floats:
    """Sorted values of a covariate, among nonrespondents, that no respondent is near.

    These are any that lie further outside the respondents' range than that range is wide, or
    else the longest run between two respondents, if it matters and chance cannot explain it.
    """
    observed = np.unique(x[responded])
    missing = np.sort(x[~responded])
    distance_outside = np.maximum(observed[0] - missing, missing - observed[-1])
    remote = missing[distance_outside > np.ptp(observed)]
    gaps = np.searchsorted(observed, missing)  # which two respondents each lies between
    unmatched = gaps == np.searchsorted(observed, missing, side="right")
    if len(remote) or not unmatched.any():
        return remote
    fullest_gap = np.bincount(gaps[unmatched]).argmax()
    run = missing[unmatched & (gaps == fullest_gap)]
    # Under random nonresponse at rate q, k nonrespondents follow a respondent with chance q^k.
    longest_by_chance = np.log(_FALSE_ALARM_RATE / responded.sum()) / np.log(np.mean(~responded))
    if len(run) > max(longest_by_chance, _LEAST_RUN_SHARE * len(missing)):
        return run
    return np.empty(0)
