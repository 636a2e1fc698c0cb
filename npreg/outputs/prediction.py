"""Estimates at points, with pointwise intervals and uniform bands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from npreg.common import Bools, Floats, check_fraction
from npreg.data import NewRows
from npreg.engine import parallel

MOST_BAND_POINTS = 2000
_BAND_DRAWS = 10_000  # simulation then moves a 95% band's level by about 0.2 points
_DRAWS_PER_TASK = 1000
_SECONDS_PER_PRODUCT = 5e-11  # of two numbers, within a matrix product on one core


@dataclass(frozen=True)
class Pointwise:
    """Estimates at complete rows, and the bias-corrected ones on which intervals rest.

    `covariance` gives that of the corrected estimates. Intervals are cut to `support`.
    """

    mean: Floats
    se: Floats
    corrected: Floats
    corrected_se: Floats
    df: Floats | float
    covariance: Callable[[], Floats]
    support: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def empty(cls) -> Pointwise:
        """The estimates at no rows."""
        none = np.empty(0)
        return cls(none, none, none, none, math.inf, partial(np.empty, (0, 0)))


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Estimates and intervals, with a row for each row asked about (NaN if it was incomplete)."""

    estimates: Pointwise
    rows: NewRows
    extrapolated: Bools
    # A uniform band is computed later, under the `n_jobs` and `progress` of the fit.
    settings: parallel.Settings = field(default_factory=parallel.current)

    @property
    def index(self) -> pd.Index:
        """The labels of the rows."""
        return self.rows.index

    @property
    def predicted_mean(self) -> Floats:
        """The estimates."""
        return self.rows.pad(self.estimates.mean)

    @property
    def se_mean(self) -> Floats:
        """Their standard errors."""
        return self.rows.pad(self.estimates.se)

    def conf_int(self, alpha: float = 0.05, uniform: bool = False) -> Floats:
        """Lower and upper limits; if `uniform`, of a band that covers at all these rows at once."""
        check_fraction("alpha", alpha)
        estimates = self.estimates
        if uniform and len(estimates.mean) > MOST_BAND_POINTS:
            raise ValueError(
                f"A uniform band takes at most {MOST_BAND_POINTS:,} points, not "
                f"{len(estimates.mean):,}. Ask for it on a grid."
            )
        tail = alpha / 2
        if uniform:
            with parallel.working(n_jobs=self.settings.n_jobs, progress=self.settings.progress):
                tail = _uniform_tail(estimates.covariance(), alpha)
        margin = -stdtrit(estimates.df, tail) * estimates.corrected_se
        limits = (
            np.clip(estimates.corrected + sign * margin, *estimates.support) for sign in (-1, 1)
        )
        return np.column_stack([self.rows.pad(limit) for limit in limits])

    def summary_frame(self, alpha: float = 0.05, uniform: bool = False) -> pd.DataFrame:
        """The estimate and its error, the interval, and the corrected estimate at its centre."""
        lower, upper = self.conf_int(alpha, uniform).T
        columns = {
            "mean": self.predicted_mean,
            "mean_se": self.se_mean,
            "mean_ci_lower": lower,
            "mean_ci_upper": upper,
            "mean_bc": self.rows.pad(self.estimates.corrected),
            "mean_bc_se": self.rows.pad(self.estimates.corrected_se),
            "extrapolated": self.rows.pad(self.extrapolated, False),
        }
        return pd.DataFrame(columns, self.index)


class Predictions(dict):
    """A `Prediction` for each term, quantile or level."""

    def __init__(self, label: str | tuple[str, ...], parts: Mapping[Any, Prediction]) -> None:
        super().__init__(parts)
        self.label = label

    def summary_frame(self, alpha: float = 0.05, uniform: bool = False) -> pd.DataFrame:
        """Their frames stacked, with the key as the first level of the index."""
        frames = {key: part.summary_frame(alpha, uniform) for key, part in self.items()}
        return pd.concat(frames, names=np.atleast_1d(self.label).tolist())


def _uniform_tail(covariance: Floats, alpha: float) -> float:
    """The pointwise tail probability at which the largest |z| is exceeded with chance alpha."""
    se = np.sqrt(np.maximum(np.diag(covariance), 0.0))
    varies = se > 0
    if varies.sum() < 2:
        return alpha / 2
    correlation = covariance[np.ix_(varies, varies)] / np.outer(se[varies], se[varies])
    variances, axes = np.linalg.eigh(correlation)
    # The symmetric root, unlike the eigenvectors, moves smoothly with the data.
    root = (axes * np.sqrt(np.maximum(variances, 0.0))) @ axes.T
    draws = np.random.default_rng(0).standard_normal((_BAND_DRAWS, len(root)))
    blocks = np.split(draws, _BAND_DRAWS // _DRAWS_PER_TASK)
    tasks = [partial(_largest_deviations, block, root) for block in blocks]
    largest = np.concatenate(parallel.share(tasks, _SECONDS_PER_PRODUCT * _BAND_DRAWS * root.size))
    return min(float(ndtr(-np.quantile(largest, 1 - alpha))), alpha / 2)


def _largest_deviations(draws: Floats, root: Floats) -> Floats:
    """The largest |z| of each independent draw, once `root` has correlated it."""
    return np.abs(draws @ root).max(axis=1)
