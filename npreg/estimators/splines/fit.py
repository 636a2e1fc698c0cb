"""A fitted regression spline."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from npreg.bandwidths.dimensions import Continuous
from npreg.bandwidths.selection import Selection
from npreg.common import Bools, Floats
from npreg.estimators.splines.search import SplineSpace
from npreg.estimators.splines.smoother import SplineSmoother
from npreg.fitting.model import Model
from npreg.fitting.regression import RegressionFit
from npreg.inference.effects import Steps

# A value with this many rows, and this share of them, has enough weight to move an average slope.
_MASS_ROWS = 5
_MASS_SHARE = 0.03
_LEAST_STEP = 0.25  # standard deviations; over a shorter step the change is mostly noise


class SplineFit(RegressionFit):
    """The spline in `space` with these `shapes`: each continuous variable's degree and segments."""

    homoskedastic_asymptotics = True

    def __init__(
        self,
        model: Model,
        selection: Selection,
        space: SplineSpace,
        shapes: Sequence[tuple[int, int]],
    ) -> None:
        super().__init__(model, selection)
        self.space = space
        self.shapes = shapes
        self.is_tensor = model.settings["basis"] == "tensor"

    @cached_property
    def smoother(self) -> SplineSmoother:
        basis = self.space.basis(self.shapes, self.is_tensor)
        return SplineSmoother(self.sample, basis, self.space.factors, self.kernel)

    @cached_property
    def corrected(self) -> SplineSmoother:
        """A richer refit, or the fit itself where the data determine none."""
        refit = self.space.corrected(self.shapes, self.is_tensor, self.selection.values)
        return refit or self.smoother

    @property
    def _interval_smoother(self) -> SplineSmoother:
        return self.smoother if self.options.cov_type == "asymptotic" else self.corrected

    @property
    def correction_note(self) -> str:
        if self._interval_smoother is self.smoother:
            return "Effects and intervals are not bias-corrected."
        return super().correction_note

    def extrapolated(self, rows: Floats) -> Bools:
        """A spline bridges gaps, so only the range and the joint support count."""
        return self.out_of_range(rows) | self.joint_support.outside(rows)

    @property
    def needs_overlap(self) -> bool:
        return self.model.settings["kernel"]

    def steps(self, rows: Floats, axis: int) -> Steps:
        """The rows at a point mass of this axis, if the spline is curved along it.

        Rows at one value fix the spline's level there, and say nothing of its slope.
        """
        values, codes = self.sample.x.distinct(axis)
        masses = values[np.bincount(codes) >= max(_MASS_ROWS, _MASS_SHARE * len(self.sample))]
        splines = self._interval_smoother.basis.splines
        is_curved = any(spline.axis == axis and spline.size > 2 for spline in splines)
        scale = Continuous(self.sample.x.rows[:, axis], None, "gaussian", 2, False).widest_unit
        return Steps(np.isin(rows[:, axis], masses) & is_curved, _LEAST_STEP * scale)
