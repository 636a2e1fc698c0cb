"""A fitted single-index model, and the covariance of its coefficients."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from npreg.bandwidths.dimensions import Continuous
from npreg.common import Bools, Floats, Ints, warn
from npreg.data import build_dataset
from npreg.engine.axes import Axis
from npreg.estimators.regression.model import KernelRegressionFit, regression_model
from npreg.estimators.single_index.smoother import SingleIndex
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.options import Options
from npreg.fitting.semiparametric import SemiparametricFit, coefficients_as_averages, linear_part
from npreg.inference.averages import Averages
from npreg.inference.effects import Steps, gaps_beside
from npreg.outputs.coefficients import Estimates, without_variances
from npreg.outputs.prediction import Pointwise
from npreg.smoothing.correction import slope_reach
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import Smoother

_WEAK = 10  # a squared t statistic, as in the rule of thumb for a weak instrument
_ROUNDING = 1e-9  # of the index's range


def index_dimension(options: Options) -> Callable[[Floats], Continuous]:
    """How an index is smoothed, as a function of its values."""
    return partial(
        Continuous, weights=None, family=options.ckertype, order=options.ckerorder, density=False
    )


class NormalisedEstimates(Estimates):
    """Estimates whose first is fixed, and so has no test."""

    @property
    def tvalues(self) -> Floats:
        return np.append(np.nan, super().tvalues[1:])


class SingleIndexFit(SemiparametricFit):
    """The regression on an index. Its `sample` has that index as its one axis."""

    @property
    def method(self) -> str:
        return self.model.settings["method"]

    @property
    def beta(self) -> dict[str, float]:
        return self.model.settings["beta"]

    @cached_property
    def smoother(self) -> SingleIndex:
        return SingleIndex(
            self.joint_sample,
            self.layout,
            np.array(list(self.beta.values())),
            float(self.selection.values[0]),
            self.method,
            index_dimension(self.options),
        )

    @cached_property
    def corrected(self) -> SingleIndex:
        return replace(self.smoother, corrected=True)

    def smoothed(self, rows: Floats) -> Floats:
        return (self.layout.matrix(rows) @ self.smoother.beta)[:, None]

    def extrapolated(self, rows: Floats) -> Bools:
        index = self.smoothed(rows)[:, 0]
        low, high = self.sample.x.limits[0]
        slack = _ROUNDING * (high - low)
        return super().extrapolated(rows) | (index < low - slack) | (index > high + slack)

    def pointwise(self, rows: Floats) -> Pointwise:
        return self.within_bounds(super().pointwise(rows))

    def within_bounds(self, estimates: Pointwise) -> Pointwise:
        """The same estimates, with intervals cut to [0, 1] if they are of probabilities."""
        return replace(estimates, support=(0.0, 1.0)) if self.is_binary else estimates

    @cached_property
    def is_binary(self) -> bool:
        return bool(np.isin(self.sample.y, (0, 1)).all())

    @cached_property
    def link(self) -> KernelRegressionFit:
        """The kernel regression of y on the index, which takes β as known."""
        sample, options = self.sample, self.options
        # These two assume that there are no clusters, even if a guard found some.
        ignores_clusters = options.cov_type == "asymptotic" or options.bootstrap == "block"
        dataset = build_dataset(
            "y ~ index",
            {"index": sample.x.rows[:, 0], "y": self.observed},
            response="numeric",
            weights=sample.weights,
            cluster=None if ignores_clusters else sample.clusters,
        )
        options = replace(options, bws=self.selection.values, nmulti=None, undersmooth=False)
        model = regression_model(dataset, options, regtype="lc", degree=None)
        return KernelRegressionFit(model, choose_bandwidths(model))

    def confusion(self, threshold: float) -> np.ndarray:
        """Counts or weights of a binary outcome, as [actual, whether the fit exceeds this]."""
        if not self.is_binary:
            raise ValueError(f"Classification needs a 0/1 response, not {self.response_name!r}.")
        cells = 2 * self.observed.astype(int) + (self.fitted > threshold)
        weights = self.sample.weights if self.dataset.weighted else None
        return np.bincount(cells, weights, minlength=4).reshape(2, 2)

    # Gradients are by column of the index, dummies included, as in np.

    @property
    def gradient_names(self) -> list[str]:
        return list(self.beta)

    @cached_property
    def gradients(self) -> Floats:
        outputs = [self.layout.axes + column for column in range(len(self.beta))]
        return evaluate(self.smoother, self.block.values, outputs)

    def pointwise_gradient(self, column: int, rows: Floats) -> Pointwise:
        return self.pointwise_output(self.layout.axes + column, rows)

    # Averages.

    @property
    def needs_overlap(self) -> bool:
        return bool(self.smoother.unidentified.any())

    @cached_property
    def slope_kernels(self) -> dict[int, Axis]:
        return {}  # the kernel smooths the index, whatever values one column takes

    def steps(self, rows: Floats, axis: int) -> Steps:
        """Where a column's next value moves the index out of the kernel's reach.

        Each value may then have a stretch of the link to itself, whose slope is another column's.
        """
        gaps = np.minimum(*gaps_beside(self.smoother.sample.x.distinct(axis)[0], rows[:, axis]))
        moves = gaps * np.abs(self.layout.slopes(rows, axis) @ self.smoother.beta)
        return Steps(moves > slope_reach(self.kernel[0], moves))

    # The coefficients.

    @cached_property
    def estimates(self) -> Estimates:
        coefficients, covariance, df = self.inference.of_averages(_coefficients)
        unknown = self._separates_outcomes | self.smoother.unidentified
        covariance = without_variances(covariance, unknown)
        estimates = NormalisedEstimates(list(self.beta), coefficients.values, covariance, df)
        self.warn_of_doubts()
        for doubt in self.doubts_about(estimates):
            warn(doubt)
        return estimates

    def doubts_about(self, estimates: Estimates) -> list[str]:
        """Reasons to distrust β̂."""
        doubts, names = [], np.array(list(self.beta))
        if self._separates_outcomes:
            doubts.append("The index separates the outcomes perfectly, so beta has no errors.")
        elif unidentified := ", ".join(names[self.smoother.unidentified]):
            doubts.append(
                f"The index alone reveals {unidentified}, so the size of these coefficients is not "
                "identified, and they have no standard errors."
            )
        if self._is_weakly_scaled(estimates):
            doubts.append(
                f"The effect of {names[0]} is not clearly different from 0, and the "
                "other coefficients are ratios to it: put a stronger regressor first."
            )
        return doubts

    def _is_weakly_scaled(self, estimates: Estimates) -> bool:
        """Whether the first column's part in the index is too uncertain to scale the others."""
        beta = self.smoother.beta
        covariance_with_index = np.atleast_2d(np.cov(linear_part(self.dataset).values.T)) @ beta
        slope = covariance_with_index / (covariance_with_index @ beta)  # of log sd(index) in β
        return bool(slope @ np.nan_to_num(estimates.cov) @ slope > 1 / _WEAK)

    @property
    def _separates_outcomes(self) -> bool:
        """Whether a threshold on the index tells every 0 from every 1."""
        in_order = self.sample.y[np.argsort(self.sample.x.rows[:, 0]), 0]
        return self.is_binary and np.count_nonzero(np.diff(in_order)) == 1


def _coefficients(smoother: Smoother, rows: Ints | None) -> Averages:
    """β̂ and its weights on the responses, from the fit to the sample or to a resample of it."""
    assert isinstance(smoother, SingleIndex)
    return coefficients_as_averages(smoother.coefficients, smoother.coefficient_weights)
