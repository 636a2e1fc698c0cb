"""Kernel density estimation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from npreg.bandwidths.dimensions import is_continuous
from npreg.bandwidths.rules import DENSITY_RULES
from npreg.common import Floats, check_choice, check_count
from npreg.data import MAX_ROWS, Block, Variable, build_dataset, collinear_columns
from npreg.estimators.density.whitening import SharedBandwidth, Whitening
from npreg.fitting.bandwidths import Problem, choose
from npreg.fitting.kernel_means import (
    Bounds,
    KernelMeanResults,
    outcome_problem,
    read_bounds,
    require_order,
)
from npreg.fitting.options import Options, SharedOptions, read_options
from npreg.outputs.prediction import Pointwise
from npreg.results.base import Header, computes
from npreg.smoothing.kernel_means.criteria import IntegratedSquareCV, LikelihoodCV
from npreg.smoothing.kernel_means.mean import LOG_FLOOR, KernelMean
from npreg.smoothing.kernel_means.quantiles import quantiles
from npreg.smoothing.kernel_means.summaries import draw_outcomes, integrated_error


def npudens(
    formula: str,
    data: Any,
    *,
    bounds: Bounds | None = None,
    bwmatrix: str | None = None,
    **options: Unpack[SharedOptions],
) -> DensityResults:
    """The joint density of continuous, unordered and ordered variables.

        f̂(x) = Σ_j w_j · K(x, X_j) / (n · Πh),

    where K is the product of one kernel per variable (Li and Racine 2003).

    Parameters
    ----------
    formula
        Such as ``"~ income + region"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bounds
        Known supports, such as ``{"income": (0, None)}``. Mass is reflected back at them.
    bwmatrix
        ``"diagonal"`` (the default), or ``"covariance"`` for H = h·S^(1/2), with S the sample
        covariance of the continuous variables. `bws` then has one h, before any λ.
    **options
        The shared options; `bwmethod` is ``"cv.ml"`` (the default), ``"cv.ls"`` or a rule.

    Examples
    --------
    >>> fit = npudens("~ x", {"x": [-1, 0, 1]}, bws=[1], ckertype="epan2")
    >>> fit.predict({"x": [0, 2.5]}).round(2).tolist()
    [0.25, 0.0]
    """
    own = {"bounds": read_bounds(bounds), "bwmatrix": bwmatrix}
    checked, data_options = read_options("npudens", options, own)
    check_choice("bwmatrix", checked.own["bwmatrix"], (None, "diagonal", "covariance"))
    dataset = build_dataset(formula, data, response="none", **data_options)
    criteria = {"cv.ml": LikelihoodCV, "cv.ls": IntegratedSquareCV}
    problem = outcome_problem("npudens", dataset, checked, criteria, DENSITY_RULES)
    if checked.own["bwmatrix"] != "covariance":
        return DensityResults(dataset, checked, problem, choose(problem, checked, dataset.index))
    whitening = _whitening(problem, dataset.parts[0], checked)
    problem = _with_one_bandwidth(problem, whitening)
    fit = FullMatrixResults(dataset, checked, problem, choose(problem, checked, dataset.index))
    fit.whitening = whitening
    return fit


def _whitening(problem: Problem, block: Block, options: Options) -> Whitening:
    measured = is_continuous(problem.dimensions)
    if not measured.any() or options.own["bounds"] or options.bwtype != "fixed":
        raise ValueError(
            "bwmatrix='covariance' needs a continuous variable, no bounds and bwtype='fixed'."
        )
    names = np.array(block.names)[measured].tolist()
    if aliased := collinear_columns(block.values[:, measured], names):
        raise ValueError(f"{aliased} are collinear, so they have no joint density. Remove one.")
    return Whitening(problem.sample, problem.dimensions)


def _with_one_bandwidth(problem: Problem, whitening: Whitening) -> Problem:
    name = " + ".join(v.name for v in problem.variables if v.kind == "continuous")
    factors = [variable for variable in problem.variables if variable.kind != "continuous"]
    return replace(
        problem,
        variables=[Variable(name, "continuous"), *factors],
        dimensions=whitening.parameters,
        axis_names=problem.names,
        mixed=True,
        sample=whitening.sample,
        criteria={k: partial(SharedBandwidth, c, whitening) for k, c in problem.criteria.items()},
        rules={key: partial(whitening.rule, rule) for key, rule in problem.rules.items()},
    )


def read_shares(option: str, shares: Any) -> Floats:
    """One or more probabilities strictly between 0 and 1."""
    values = np.atleast_1d(shares)
    numbers = values.ndim == 1 and len(values) and values.dtype.kind in "iuf"
    if not numbers or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"{option} must be numbers strictly between 0 and 1, not {shares!r}.")
    return values.astype(float)


class OutcomeResults(KernelMeanResults):
    """What any estimated density offers: its likelihood and its distribution function."""

    @cached_property
    def llf(self) -> float:
        """The log-likelihood Σ w·log f̂ over the sample."""
        logs = np.log(np.maximum(self._fitted, np.exp(LOG_FLOOR)))
        return float(self.dataset.weights @ logs)

    @property
    def _cdf(self) -> KernelMean:
        require_order("A distribution function", self._outcomes)
        return self._mean.under("integral")

    @property
    def _one_cdf(self) -> KernelMean:
        if len(names := self._outcomes.names) > 1:
            raise ValueError(f"Quantiles are for one variable, but this density is of {names}.")
        return self._cdf

    @computes
    def cdf(self, new: Any = None) -> pd.Series:
        """This density's distribution function at each row of `new`."""
        return self._series(new, self._cdf.estimate)

    def _generator(self, seed: int | np.random.Generator | None) -> np.random.Generator:
        if self.options.ckerorder > 2 or self.options.bwtype == "generalized_nn":
            raise ValueError(
                "Only a true density can be sampled. With ckerorder above 2 the estimate can be "
                "negative, and with bwtype='generalized_nn' it does not integrate to 1."
            )
        return self._stream if seed is None else np.random.default_rng(seed)

    @cached_property
    def _stream(self) -> np.random.Generator:
        """The draws of calls that give no seed: new each time, yet the same in every run."""
        return np.random.default_rng(self.options.seed)

    def _header(self) -> Header:
        header = [*super()._header(), ("Log-Likelihood", self.llf)]
        for name, (low, high) in (self.options.own.get("bounds") or {}).items():
            ends = "-inf" if low is None else f"{low:g}", "inf" if high is None else f"{high:g}"
            header.append((f"Bounds of {name}", " to ".join(ends)))
        return header


@dataclass(frozen=True)
class IntegratedError:
    """Estimates of ∫bias², of ∫variance, and of their sum."""

    squared_bias: float
    variance: float
    total: float


class DensityResults(OutcomeResults):
    """The results of `npudens`."""

    estimator, title = "npudens", "Kernel Density Results"

    @computes
    def quantile(self, p: Any) -> pd.Series:
        """The values at which `cdf` reaches the probabilities `p`, indexed by them."""
        shares = read_shares("p", p)
        values = quantiles(self._one_cdf, shares, np.empty((len(shares), 0)))
        return self.block.decode(values[:, None]).iloc[:, 0].set_axis(pd.Index(shares, name="p"))

    def sample(self, size: int = 1, seed: int | np.random.Generator | None = None) -> pd.DataFrame:
        """Random rows from the estimated density, with a column per term."""
        check_count("size", size)
        if size > MAX_ROWS:
            raise ValueError(f"size is at most {MAX_ROWS:,}, not {size:,}.")
        draws = draw_outcomes(self._mean, np.empty((size, 0)), self._generator(seed))
        return self.block.decode(self._unmapped(draws))

    def _mapped(self, rows: Floats) -> Floats:
        """Rows in the coordinates of the product kernel; `_unmapped` is the inverse."""
        return rows

    def _unmapped(self, rows: Floats) -> Floats:
        return rows

    def _estimate(self, rows: Floats) -> Floats:
        return super()._estimate(self._mapped(rows))

    def _pointwise(self, rows: Floats) -> Pointwise:
        return super()._pointwise(self._mapped(rows))

    @computes
    def bias(self, new: Any = None) -> pd.Series:
        """The estimated bias: f̂ less the estimate under a kernel two orders higher.

        For the Gaussian kernel and one variable that is the textbook h²·f̂″(x)/2.
        """
        sharp = self._mean.bias_corrected()
        return self._series(new, lambda x: self._estimate(x) - sharp.estimate(self._mapped(x)))

    def variance(self, new: Any = None) -> pd.Series:
        """The estimated variance; with ``cov_type="asymptotic"``, f̂·∫K²/(n·Πh)."""
        prediction = self.get_prediction(new)
        return pd.Series(prediction.se_mean**2, prediction.index)

    @cached_property
    @computes
    def imse(self) -> IntegratedError:
        """The estimated integrated mean squared error, and its two parts."""
        if self.options.bwtype != "fixed":
            raise ValueError("imse needs bwtype='fixed'.")
        squared_bias, variance = integrated_error(self._mean)
        return IntegratedError(squared_bias, variance, squared_bias + variance)


class FullMatrixResults(DensityResults):
    """The results of `npudens` with ``bwmatrix="covariance"``."""

    whitening: Whitening

    @cached_property
    def _mean(self) -> KernelMean:
        whitening, choice = self.whitening, self.choice
        return KernelMean(choice.sample, whitening.dimensions, whitening.expand(choice.values))

    @property
    def bandwidth_matrix(self) -> pd.DataFrame:
        """H, with H·Hᵀ = h²·S."""
        names = [v.name for v in self.block.variables if v.kind == "continuous"]
        scale = self.choice.values[0] * self.whitening.size
        return pd.DataFrame(scale * self.whitening.root.T, names, names)

    def _mapped(self, rows: Floats) -> Floats:
        return self.whitening.forward(rows)

    def _unmapped(self, rows: Floats) -> Floats:
        return self.whitening.back(rows)

    @property
    def _cdf(self) -> KernelMean:
        raise ValueError("A distribution function needs bwmatrix='diagonal'.")

    def _header(self) -> Header:
        return [*super()._header(), ("Bandwidth Matrix", "covariance")]
