"""A fitted partially linear model, and the covariance of its coefficients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.findings import Code
from npreg.common import Ints, check_choice
from npreg.engine.axes import Kernel
from npreg.estimators.partially_linear.robinson import MOST_MISMATCH, PartiallyLinear, RefittedCurve
from npreg.estimators.partially_linear.search import Regression, local_degree, robinson_at
from npreg.fitting.bandwidths import describe
from npreg.fitting.fit import warn_if_undefined
from npreg.fitting.semiparametric import SemiparametricFit, coefficients_as_averages, linear_part
from npreg.inference.averages import Averages
from npreg.inference.cov_types import SmootherInference
from npreg.inference.sandwich import Sandwich
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.coefficients import Estimates
from npreg.smoothing.correction import corrected_smoother
from npreg.smoothing.smoother import Smoother, local_size

# The sd of the kernel that differences a series, in gaps between dates. Only a row and its two
# neighbours then have weight, so x less its fit is about proportional to its second difference.
_DIFFERENCING = 0.6


class PartiallyLinearFit(SemiparametricFit):
    """Robinson's estimator, from `regressions` on z of y and then of each column of x."""

    needs_overlap = False

    def __init__(self, regressions: Sequence[Regression], robinson: PartiallyLinear) -> None:
        super().__init__(regressions[0].model, regressions[0].selection)
        self.regressions = regressions
        self.robinson = robinson

    @cached_property
    def estimates(self) -> Estimates:
        """β̂ and its covariance.

        β̂ is Σ_j l_j·y_j, where l is `PartiallyLinear.coefficient_weights`, so it has the sandwich
        covariance of `Sandwich.of_averages`. The residuals in that are not `resid`. They are the
        `corrected` fit's, rescaled for leverage and clusters by `Sandwich.residuals`.

        There are two exceptions. A time series takes the residuals of its differences, and
        `cov_type="asymptotic"` without weights takes np's formula.
        """
        names, options = linear_part(self.dataset).names, self.options
        self.warn_of_doubts()
        if self.is_differenced:
            sandwich = Sandwich(self.coefficient_fit)
            inference = SmootherInference(sandwich, options.cov_type, options.resampler)
        elif options.cov_type == "asymptotic" and not self.dataset.weighted:
            return self._classical_estimates(names)
        else:
            inference = self.inference
        coefficients, covariance, df = inference.of_averages(_coefficients)
        return Estimates(names, coefficients.values, covariance, df)

    def _classical_estimates(self, names: list[str]) -> Estimates:
        """np's covariance: one error variance, times the inverse cross-product of x − Ê[x|z]."""
        robinson = self.robinson
        df = self.dataset.nobs - len(names) - len(self.layout.smoothed)
        residuals = self.observed - warn_if_undefined(self.fitted)
        variance = np.nansum(residuals**2) / df if df > 0 else np.nan
        covariance = variance * robinson.transform @ robinson.bread @ robinson.transform.T
        return Estimates(names, robinson.coefficients, covariance)

    @property
    def smoother(self) -> PartiallyLinear | RefittedCurve:
        if not self.is_differenced:
            return self.robinson
        return RefittedCurve(self.coefficient_fit, self.robinson.y_smoother, self.robinson)

    @cached_property
    def corrected(self) -> RefittedCurve:
        """x′β̂, plus the bias-corrected local fit to y − x′β̂."""
        sample = self.robinson.y_smoother.sample
        degree = local_degree(self.model.settings["regtype"])
        size = float(np.median(local_size(sample, self.kernel, sample.x.rows)))
        y_smoother = corrected_smoother(
            sample, self.model.dimensions, self.selection.values, degree, size
        )
        return RefittedCurve(self.coefficient_fit, y_smoother, self.robinson)

    @cached_property
    def coefficient_fit(self) -> PartiallyLinear:
        """The fit that gives β̂: `robinson`, except in a time series.

        There g is smooth and leaves the serial errors alone, so β̂ comes from a narrow fit that
        differences them out.
        """
        series = [each.axes[0] for each in self.selection.findings if each.code is Code.SPANS]
        if not series or self.options.bwtype != "fixed":
            return self.robinson
        bandwidths = self.selection.values.copy()
        for k in series:
            dimension = self.model.dimensions[k]
            assert isinstance(dimension, Continuous)
            bandwidths[k] = _DIFFERENCING * dimension.median_gap / dimension.kernel_sd
        selection = replace(self.selection, values=bandwidths)
        narrow = robinson_at(self.model, [selection] * len(self.regressions))
        return self.robinson if narrow.absorbed().any() else narrow

    @property
    def is_differenced(self) -> bool:
        return self.coefficient_fit is not self.robinson

    @property
    def kernels(self) -> Sequence[Kernel]:
        return self.robinson.kernels

    @cached_property
    def bandwidth(self) -> Bandwidth:
        """That of y, with the terms of every regression."""
        described = {name: describe(model, chosen) for name, model, chosen in self.regressions}
        terms = [
            replace(term, response=name)
            for name, bandwidth in described.items()
            for term in bandwidth.terms
        ]
        converged = all(bandwidth.converged for bandwidth in described.values())
        return replace(described[self.response_name], terms=tuple(terms), converged=converged)

    def criteria(self, method: str | None) -> dict[str, float]:
        """The criterion of each regression on z."""
        method = method or self.criterion_name
        check_choice("method", method, self.model.criteria)
        return {
            name: model.criterion(method, selection.searched)(selection.values)[0]
            for name, model, selection in self.regressions
        }

    def find_doubts(self) -> list[str]:
        doubts = super().find_doubts()
        if not all(regression.selection.converged for regression in self.regressions[1:]):
            doubts.append("The bandwidth search for a linear column stopped before it converged.")
        if self.coefficient_fit.mismatched:
            doubts.append(
                "The regressions' bandwidths differ enough to bias the coefficients by over "
                f"{MOST_MISMATCH} standard errors. Use the default search, or give one set of bws."
            )
        return doubts


def _coefficients(smoother: Smoother, rows: Ints | None) -> Averages:
    """β̂ and its weights on the responses, from the fit to the sample or to a resample of it."""
    robinson = smoother.coefficient_fit if isinstance(smoother, RefittedCurve) else smoother
    assert isinstance(robinson, PartiallyLinear)
    return coefficients_as_averages(robinson.coefficients, robinson.coefficient_weights)
