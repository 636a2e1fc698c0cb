"""The smooth coefficient model y = ξ′β(z) + e, with ξ = (1, x), as a linear smoother."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npreg.bandwidths.dimensions import Categorical, Dimension
from npreg.common import Floats
from npreg.engine.axes import Kernel, Smooth, own_weight
from npreg.engine.sums import Sums
from npreg.sampling.sample import Sample
from npreg.smoothing.correction import power_columns
from npreg.smoothing.linear_part import Layout
from npreg.smoothing.local import MOST_COLUMNS, Column, polynomial_columns
from npreg.smoothing.smoother import MEAN, LocalEstimates, LocalSmoother
from npreg.smoothing.standardise import standardise

# Ridges keep the bias correction's local regressions solvable where rows are few. They are small
# because they also shrink the terms that remove the bias.
_FACTOR_RIDGE = 1e-3
_SLOPE_RIDGE = 1e-4
# Past this many local regressors, terms above the quadratic are not worth their time and noise.
_MOST_COLUMNS_WITH_CUBICS = 40


def varying_columns(columns: Sequence[Column], covariates: int) -> tuple[Column, ...]:
    """The local regressors: each term in z, times the constant and times each covariate."""
    return tuple(replace(column, covariate=k) for column in columns for k in range(1 + covariates))


def corrected_terms(dimensions: Sequence[Dimension], covariates: int) -> tuple[Column, ...]:
    """The terms in z that each coefficient has in the bias-corrected local regression.

    They are a constant, a dummy for each factor, and a polynomial in the continuous variables.
    Each term multiplies every covariate. So when covariates are many, powers above 2 are
    dropped; if the regression is still too large, cross terms go next, and then squares.
    """
    terms = [Column()]
    for axis, dimension in enumerate(dimensions):
        if isinstance(dimension, Categorical):
            terms.append(Column((axis,), ridge=_FACTOR_RIDGE))
    for power in power_columns(dimensions, 0, np.inf):
        terms.append(replace(power, ridge=power.ridge or _SLOPE_RIDGE))

    columns_per_term = 1 + covariates
    if len(terms) * columns_per_term > _MOST_COLUMNS_WITH_CUBICS:
        terms = [term for term in terms if len(term.monomial) <= 2]
    # Simplest first: by the number of variables in a term, and then by its degree.
    terms.sort(key=lambda term: (len(set(term.monomial)), len(term.monomial)))
    return tuple(terms[: max(MOST_COLUMNS // columns_per_term, 1)])


@dataclass
class _Estimates(LocalEstimates):
    """Local estimates whose leverage depends on the target's x as well as its z."""

    at_target: Floats  # the local regressors of a row that lies at each target

    def unit_leverage(self) -> Floats:
        sums = self.sums
        kernel_weight = own_weight(sums.kernel, sums.pairs.targets.rows) * np.exp(-sums.log_scale)
        return kernel_weight * (self.duals[:, 0] * self.at_target).sum(axis=1)


class _LocalRegression(LocalSmoother):
    """A local regression whose covariates are the leading columns of the sample's `y`."""

    def covariates(self, rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), self.sample.y[:, :-1]])


class SmoothCoefficients:
    """Least squares on ξ times each of `terms`, weighted by a kernel in z.

    Output `layout.axes + k` is the coefficient of column k of x, and the last the intercept.
    The local regressions use the standardised (x − `centres`) @ `transform`.
    """

    def __init__(
        self, sample: Sample, layout: Layout, kernel: Kernel, terms: tuple[Column, ...]
    ) -> None:
        self.sample = sample
        self.layout = layout
        self.kernel = kernel
        self.terms = terms
        matrix = layout.matrix(sample.x.rows)
        x, self.centres, self.transform = standardise(matrix, sample.weights)
        # The sample as the local regression sees it: z is smoothed, and x is carried beside y.
        self.inner = replace(layout.smoothed_sample(sample), y=np.column_stack([x, sample.y]))
        self.local = self._regression(terms)
        self.block_rows = self.local.block_rows // 2 + 1

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SmoothCoefficients, (self.sample, self.layout, self.kernel, self.terms)

    def _regression(self, terms: Sequence[Column]) -> _LocalRegression:
        return _LocalRegression(self.inner, self.kernel, varying_columns(terms, len(self.centres)))

    def _regression_with_slopes(self, z_axes: Iterable[int]) -> _LocalRegression:
        """The model's regression if it has slopes along these axes of z, or else a local linear."""
        monomials = {term.monomial for term in self.terms}
        if all((axis,) in monomials for axis in z_axes):
            return self.local
        continuous = [k for k, axis in enumerate(self.kernel) if isinstance(axis, Smooth)]
        return self._regression(polynomial_columns(continuous, 1))

    def refit(self, sample: Sample) -> SmoothCoefficients:
        return SmoothCoefficients(sample, self.layout, self.kernel, self.terms)

    def at(self, rows: Floats, outputs: Sequence[int]) -> LocalEstimates:
        """Each output is a linear combination of the local coefficients, given by a selector."""
        layout = self.layout
        z_axis_of = {axis: place for place, axis in enumerate(layout.smoothed) if axis in outputs}
        local = self._regression_with_slopes(z_axis_of.values())

        def selector(constant: float, x: Floats, monomial: tuple[int, ...] = ()) -> Floats:
            """What reads (constant, x)′β(z) off the solution, or its term in a monomial of z."""
            covariates = np.column_stack([np.full(len(x), constant), x @ self.transform])
            return local.design.selector(monomial, covariates)

        centred_x = layout.matrix(rows) - self.centres
        intercept = layout.axes + len(self.centres)
        selectors = []
        for output in outputs:
            if output == MEAN:
                selectors.append(selector(1, centred_x))
            elif output == intercept:  # the fit at x = 0
                selectors.append(selector(1, np.zeros_like(centred_x) - self.centres))
            else:  # by the product rule, the slope of ξ′β(z) is (∂ξ)′β + ξ′(∂β)
                slope = selector(0, layout.slopes(rows, output))
                if output in z_axis_of:
                    axis = z_axis_of[output]
                    slope += selector(1, centred_x, (axis,)) / self.kernel[axis].unit
                selectors.append(slope)

        # The sample's own array is recognised by identity, which saves indexing its rows again.
        z = self.inner.x.rows if rows is self.sample.x.rows else rows[:, layout.smoothed]
        sums = Sums(self.inner.at(z), self.kernel, local.summands, local.design.terms)
        solution = local.design.solve(sums.values, np.stack(selectors, axis=1))
        # The response was centred, which shifts the fit and the intercept but no slope.
        _, response_centre = local.centred
        values = solution.estimates + response_centre * np.isin(outputs, (MEAN, intercept))
        at_target = selector(1, centred_x)
        return _Estimates(
            values, solution.duals, solution.status, sums, local.design, local, at_target
        )
