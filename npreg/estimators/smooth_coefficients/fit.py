"""A fitted smooth coefficient model, and the averages of its coefficients."""

from functools import cached_property, partial

import numpy as np

from npreg.common import Floats, Ints, warn
from npreg.engine.points import Points
from npreg.estimators.smooth_coefficients.smoother import SmoothCoefficients, corrected_terms
from npreg.fitting.identification import allow_for_identification, overlap_bias
from npreg.fitting.semiparametric import SemiparametricFit, linear_part
from npreg.inference.averages import Averages, average
from npreg.inference.support import Support
from npreg.outputs.coefficients import Estimates
from npreg.smoothing.correction import corrected_kernel
from npreg.smoothing.local import Column
from npreg.smoothing.queries import evaluate, replaced
from npreg.smoothing.smoother import Smoother


class SmoothCoefficientFit(SemiparametricFit):
    """Coefficients that are locally constant in z, or for intervals locally polynomial."""

    @cached_property
    def smoother(self) -> SmoothCoefficients:
        return SmoothCoefficients(self.joint_sample, self.layout, self.kernel, (Column(),))

    @cached_property
    def corrected(self) -> SmoothCoefficients:
        dimensions = self.model.dimensions
        kernel = corrected_kernel(dimensions, self.selection.values)
        terms = corrected_terms(dimensions, len(linear_part(self.dataset).names))
        return SmoothCoefficients(self.joint_sample, self.layout, kernel, terms)

    @cached_property
    def outputs(self) -> dict[str, int]:
        """The smoother's output that gives each coefficient, the intercept first."""
        names, first = linear_part(self.dataset).names, self.layout.axes
        slopes = {name: first + k for k, name in enumerate(names)}
        return {"Intercept": first + len(names), **slopes}

    def coefficients(self, rows: Floats) -> Floats:
        """β(z), as [row, coefficient]."""
        return evaluate(self.smoother, rows, list(self.outputs.values()))

    def with_any_x(self, z: Floats) -> Floats:
        """Whole rows at these z. A coefficient does not depend on their x."""
        rows = np.tile(self.block.values.min(axis=0), (len(z), 1))
        rows[:, self.layout.smoothed] = z
        return rows

    @property
    def estimates(self) -> Estimates:
        return self.average_coefficients[0]

    @cached_property
    def average_coefficients(self) -> tuple[Estimates, list[str]]:
        """The population averages of β(z), and any reasons to doubt them."""
        names = list(self.outputs)
        compute = partial(_average_outputs, list(self.outputs.values()))
        averages, covariance, df = self.inference.of_averages(compute)
        # What a factor determines moves with the level, and so takes the intercept with it.
        absorbed = [name for name in names if name in self.absorbed_terms]
        unknown = np.isin(names, [*absorbed, "Intercept"] if absorbed else [])
        estimates, doubts = allow_for_identification(
            Estimates(names, averages.values, covariance, df), self._overlap_bias(), unknown
        )
        self.warn_of_doubts()
        for doubt in doubts:
            warn(doubt)
        return estimates, doubts

    def _overlap_bias(self) -> Floats:
        """How far off each average coefficient may be, for the z at which a dummy is constant."""
        x, z = linear_part(self.dataset).values, self.sample.x
        shares = self.sample.weights / self.dataset.nobs
        fitted = self.inference.sandwich.fitted
        bias = np.zeros(len(self.outputs))
        for k, column in enumerate(x.T, start=1):
            if len(ends := np.unique(column)) == 2:
                rows = np.column_stack([column, z.rows])
                support = Support(Points(rows, (False, *z.continuous)))
                distances = [support.distance(replaced(rows, 0, end), 0) for end in ends]
                bias[k] = overlap_bias(distances, shares, fitted) / np.ptp(ends)
        bias[0] = np.abs(x.mean(axis=0)) @ bias[1:]  # what the slopes' errors do to the intercept
        return bias


def _average_outputs(outputs: list[int], smoother: Smoother, rows: Ints | None) -> Averages:
    sample = smoother.sample
    return average(smoother, sample.x.rows, outputs, sample.weights[:, None])
