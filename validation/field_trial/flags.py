"""The symptoms of an answer that an economist would not believe, and their thresholds.

Each function takes plain numbers and yields a `Flag` for each symptom that it finds. Comparisons
are written as `not value <= limit`, so that a NaN is flagged.
"""

from typing import NamedTuple

import numpy as np
from scipy.signal import find_peaks

KINDS = (
    "failed",
    "comb",
    "absurd",
    "useless",
    "wild",
    "overfit",
    "astray",
    "outside",
    "blind",
    "slow",
)
FATAL = ("failed", "comb")

ABSURD_EFFECT = 1.0  # distance from OLS, in sds of y for a typical change in the regressor
USELESS_RATIO = 10.0  # a standard error over the reference's
USELESS_EFFECT = 0.25  # a standard error, in the units of ABSURD_EFFECT
WILD_RATIO = 1.5  # a held-out loss over the reference's
OVERFIT_SHARE = 0.5  # effective degrees of freedom over rows
COMB_MODES = 12
COMB_PROMINENCE = 0.05  # of a mode that counts, over the density's peak
ASTRAY_DISTANCE = 0.1  # from the ECDF
ASTRAY_SHARE = 0.05  # of held-out rows, beyond what chance explains
CHANCE_ERRORS = 3.0  # the standard errors that chance explains
ABSURD_MEAN_ERRORS = 4.0  # an imputed mean's distance from the full one, in reference errors
END_MASS = 0.05  # the share of rows at the least or greatest value that makes it a mass
NEGLIGIBLE = 0.01  # a distance between two values of a variable, in its sds
BLIND_PVALUE = 0.1  # a test finds nothing above this,
EVIDENT_PVALUE = 1e-8  # and is blind if its parametric counterpart is below this
SLOW_SECONDS = 20.0


class Flag(NamedTuple):
    kind: str
    detail: str


class Estimate(NamedTuple):
    value: float
    error: float

    def __str__(self):
        return f"{self.value:.3g} ({self.error:.3g})"


def effect(term, ours, ols, scale):
    """Judge an average effect. `scale` is a typical change in the term over the sd of y."""
    detail = f"{term} {ours}, OLS {ols}"
    if not abs(ours.value - ols.value) * scale <= ABSURD_EFFECT:
        yield Flag("absurd", detail)
    elif not (ours.error <= USELESS_RATIO * ols.error or ours.error * scale <= USELESS_EFFECT):
        yield Flag("useless", detail)


def held_out_loss(ours, theirs, description):
    """Judge a loss by the reference's, which `description` names: "OLS's squared error"."""
    if not ours <= WILD_RATIO * theirs:
        ratio = ours / theirs if theirs else np.inf
        yield Flag("wild", f"{ratio:.3g} times {description}")


def degrees_of_freedom(df, rows):
    if not df <= OVERFIT_SHARE * rows:
        yield Flag("overfit", f"{df:.0f} df for {rows} rows")


def modes(density, where=""):
    """Judge a density by its values at increasing points."""
    density = np.asarray(density)
    if not np.isfinite(density).all():
        yield Flag("failed", f"the density is not finite{where}")
        return
    # On a flat top, ripples of rounding error tie for highest, and each would count as a mode.
    tilted = density / density.max() + np.linspace(0, 1e-6, len(density))
    count = len(find_peaks(tilted, prominence=COMB_PROMINENCE)[0])
    if count > COMB_MODES:
        yield Flag("comb", f"{count} modes{where}")


def distribution(points, cdf, values, excused=0.0):
    """Judge a distribution function, which is `cdf` at `points`, by the ECDF of `values`.

    Where the ECDF jumps, any height within the jump agrees with it, there and a negligible way
    to either side. The distance may pass the threshold by `excused`.
    """
    points, cdf, values = np.asarray(points), np.asarray(cdf), np.sort(values)
    near = NEGLIGIBLE * values.std()
    foot = np.searchsorted(values, points - near, side="left") / len(values)
    top = np.searchsorted(values, points + near, side="right") / len(values)
    distances = np.maximum(foot - cdf, cdf - top)
    worst = np.argmax(distances)
    if not distances[worst] <= ASTRAY_DISTANCE + excused:
        yield Flag("astray", f"{distances[worst]:.2f} from the ECDF at {points[worst]:.4g}")


def _allowance(share, groups):
    """How far a share that is measured on so many independent groups may be off."""
    return ASTRAY_SHARE + CHANCE_ERRORS * np.sqrt(share * (1 - share) / groups)


def share_below(tau, quantiles, outcomes, groups):
    """Judge held-out quantiles by the outcomes below them. A tie may count on either side."""
    gaps = (np.asarray(outcomes) - np.asarray(quantiles)) / np.std(outcomes)
    below, at_or_below = np.mean(gaps < -NEGLIGIBLE), np.mean(gaps <= NEGLIGIBLE)
    if not max(below - tau, tau - at_or_below) <= _allowance(tau, groups):
        share = below if below > tau else at_or_below
        yield Flag("astray", f"{share:.0%} of held-out rows are below the {tau:g} quantile")


def quantile_range(tau, quantiles, outcomes):
    """Judge quantiles by the ends of the outcomes' range at which there is a mass."""
    quantiles, outcomes = np.asarray(quantiles), np.asarray(outcomes)
    for end, outwards in ((outcomes.min(), -1), (outcomes.max(), 1)):
        excess = outwards * (quantiles - end)
        if np.mean(outcomes == end) >= END_MASS and excess.max() > NEGLIGIBLE * outcomes.std():
            farthest = quantiles[excess.argmax()]
            yield Flag("outside", f"a {tau:g} quantile of {farthest:.3g}, past a mass at {end:g}")


def classification(predicted, majority, actual, groups):
    """Judge held-out classes by the rule that always names the training rows' `majority`."""
    actual = np.asarray(actual)
    ours, theirs = np.mean(np.asarray(predicted) == actual), np.mean(actual == majority)
    if not theirs - ours <= _allowance(theirs, groups):
        yield Flag("wild", f"{ours:.0%} classed correctly, the majority class {theirs:.0%}")


def imputed_mean(ours, full_mean, complete_case_error):
    """Judge an imputed mean by the mean before deletion, in errors of the respondents' mean."""
    detail = f"mean {ours}, full mean {full_mean:.3g}, respondents' error {complete_case_error:.3g}"
    if not abs(ours.value - full_mean) <= ABSURD_MEAN_ERRORS * complete_case_error:
        yield Flag("absurd", detail)
    elif not ours.error <= USELESS_RATIO * complete_case_error:
        yield Flag("useless", detail)


def pvalue(subject, ours, theirs):
    """Judge a test's p-value by that of a parametric test of the same null."""
    detail = f"{subject} p = {ours:.3g}, the parametric test's {theirs:.2g}"
    if not 0 <= ours <= 1:
        yield Flag("useless", detail)
    elif ours > BLIND_PVALUE and theirs < EVIDENT_PVALUE:
        yield Flag("blind", detail)


def duration(seconds):
    if seconds > SLOW_SECONDS:
        yield Flag("slow", f"{seconds:.0f} CPU-seconds")
