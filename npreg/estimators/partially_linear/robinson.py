"""Robinson's estimator of y = x′β + g(z) + e, as a linear smoother.

Taking the mean given z from both sides removes g:

    y − E[y|z] = (x − E[x|z])′β + e.

Kernel regressions on z estimate the two means. With W the sampling weights, and S the smoother
matrix of the regression of y on z, `PartiallyLinear` then takes these steps:

    ỹ = y − Ê[y|z] = (I − S)·y       `y_residuals`
    X̃ = X − Ê[X|z]                   `x_residuals`
    P = W·X̃·(X̃′WX̃)⁻¹                 `_least_squares_weights`; the inverse is the `bread`
    β̂ = P′ỹ                          `coefficients`: least squares of ỹ on X̃
    L = (I − S)′P                    `coefficient_weights`

The last follows from β̂ = P′(I − S)·y = L′y. So each coefficient is a weighted sum of the
responses, and has the sandwich variance of such a sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from npreg.common import Bools, Floats
from npreg.engine.axes import Kernel
from npreg.sampling.sample import Sample
from npreg.smoothing.linear_part import CombinedEstimates, Layout, local_outputs, smooth_columns
from npreg.smoothing.local import Column
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import MEAN, LocalSmoother
from npreg.smoothing.standardise import standardise

# The bias, in standard errors, that separate bandwidths for y and x may cause. A 95% interval
# then still covers 93%.
MOST_MISMATCH = 0.4
# The share of a change in β that β̂ may miss or overshoot. Past it, β̂ is too far from β to stand
# in for it in the estimate of that bias.
_MOST_ATTENUATION = 0.5
# How many times noisier separate bandwidths may make β̂ than one shared set does. A lower limit
# would depart from np's separate bandwidths more often.
_MOST_NOISE_RATIO = 1.5
# A combination of the columns of x that keeps less than this share of its variance, given z, is
# left with little but rounding error.
_LEAST_RESIDUAL_VARIANCE = 1e-12
# A column counts as part of such a combination if it has this share of the largest column's part.
_LEAST_INVOLVED = 1e-3
# Of the sd of y. Added to standard errors, so that an exact fit's rounding does not look like bias.
_ROUNDING_ERROR = 1e-8


class PartiallyLinear:
    """The fit Ê[y|z] + (x − Ê[x|z])′β̂.

    `kernels` holds the kernel for y and then one for each column of x. `columns` are the terms
    of the local regressions on z, and `y_smoother` is the local regression of y.

    The work is done on the standardised `x` = (`matrix` − `centres`) @ `transform`, whose cross-
    products keep their precision. `coefficients` and `coefficient_weights` are converted back to
    the units of the model matrix.
    """

    def __init__(
        self, sample: Sample, layout: Layout, kernels: Sequence[Kernel], columns: tuple[Column, ...]
    ) -> None:
        self.sample = sample
        self.layout = layout
        self.kernels = kernels
        self.columns = columns
        self.matrix = layout.matrix(sample.x.rows)
        self.x, self.centres, self.transform = standardise(self.matrix, sample.weights)
        self.y_smoother = LocalSmoother(layout.smoothed_sample(sample), kernels[0], columns)

    @property
    def block_rows(self) -> int:
        return self.y_smoother.block_rows // (1 + self.x.shape[1]) + 1

    def refit(self, sample: Sample) -> PartiallyLinear:
        return PartiallyLinear(sample, self.layout, self.kernels, self.columns)

    # Step 1: take out of y and x what z explains.

    @property
    def _z(self) -> Floats:
        """The smoothed variables at the sample's rows."""
        return self.y_smoother.sample.x.rows

    def y_residuals(self) -> Floats:
        """ỹ = y − Ê[y|z] at each row."""
        return self.sample.y[:, 0] - evaluate(self.y_smoother, self._z, [MEAN])[:, 0]

    @cached_property
    def x_residuals(self) -> Floats:
        """X̃ = x − Ê[x|z] for the standardised x, as [row, column]."""
        return self.x - self._x_given_z(self._z, [MEAN])[:, 0]

    def _x_given_z(self, z: Floats, outputs: Sequence[int]) -> Floats:
        """Ê[x|z] or its slopes, for the standardised x, as [target, output, column].

        Standardising mixes the columns, so each must first be smoothed with its own kernel. If
        they all share a kernel the two steps commute, and standardising first loses no precision.
        """
        if all(kernel is self.kernels[0] for kernel in self.kernels):
            x, transform = self.x, np.eye(len(self.centres))
        else:
            x, transform = self.matrix - self.centres, self.transform
        fits = []
        for column, kernel in zip(x.T, self.kernels[1:], strict=True):
            regression = replace(self.y_smoother.sample, y=column[:, None])
            fits.append(evaluate(LocalSmoother(regression, kernel, self.columns), z, outputs))
        return np.stack(fits, axis=2) @ transform

    # Step 2: least squares of ỹ on X̃.

    @cached_property
    def bread(self) -> Floats:
        """(X̃′WX̃)⁻¹, for the standardised x."""
        weighted = self.x_residuals * self.sample.weights[:, None]
        return np.linalg.pinv(weighted.T @ self.x_residuals, hermitian=True).astype(float)

    @cached_property
    def _least_squares_weights(self) -> Floats:
        """P = W·X̃·(X̃′WX̃)⁻¹, the weights [row, coefficient] of β̂ on ỹ."""
        return self.x_residuals @ self.bread * self.sample.weights[:, None]

    @cached_property
    def _standardised_coefficients(self) -> Floats:
        """β̂ = P′ỹ, for the standardised x."""
        return self.y_residuals() @ self._least_squares_weights

    @property
    def coefficients(self) -> Floats:
        """β̂, in the units of the model matrix."""
        return self.transform @ self._standardised_coefficients

    @property
    def linear_fit(self) -> Floats:
        """x′β̂ at each row, less its mean."""
        return self.x @ self._standardised_coefficients

    # Step 3: the weights of β̂ on the responses themselves.

    @cached_property
    def _standardised_weights(self) -> Floats:
        """L = P − S′P, for the standardised x.

        A response y_j enters β̂ twice: in its own ỹ_j, with weight P_j, and in Ê[y|z] at every
        row i, with weight −S_ij·P_i. S is n × n and is never formed: for a block of rows i,
        `average` gives Σ_i S_ij·P_i at every j.
        """
        coefficient_weights = self._least_squares_weights.copy()
        for start in range(0, len(self.sample), self.block_rows):
            block = slice(start, start + self.block_rows)
            y_given_z = self.y_smoother.at(self._z[block], [MEAN])
            coefficient_weights -= y_given_z.average(self._least_squares_weights[block])[:, 0]
        return coefficient_weights

    @property
    def coefficient_weights(self) -> Floats:
        """The weights L[row, coefficient] for which `coefficients` = L′y."""
        return self._standardised_weights @ self.transform.T

    # Checks on the bandwidths.

    @cached_property
    def rough_errors(self) -> Floats:
        """Rough standard errors of β̂ from the plain residuals, against which to judge a bias."""
        residuals = self.y_residuals() - self.x_residuals @ self._standardised_coefficients
        variances = self.sample.design.variances(self.coefficient_weights * residuals[:, None])
        rounding = _ROUNDING_ERROR * self.sample.y.std() * np.linalg.norm(self.transform, axis=1)
        return np.sqrt(variances) + rounding

    @property
    def mismatched(self) -> bool:
        """Whether smoothing y and x differently biases some coefficient noticeably.

        The term Xβ of y contributes L′Xβ to β̂ = L′y. If y and x share a kernel, L′X is the
        identity. If not, β̂ has the bias (L′X − I)β, which is estimated with β̂ in place of β.
        """
        sensitivity = self._standardised_weights.T @ self.x
        # A fit that runs through y leaves β̂ near 0, and the estimate of its bias with it.
        if np.abs(np.linalg.eigvals(sensitivity) - 1).max() > _MOST_ATTENUATION:
            return True
        beta = self._standardised_coefficients
        bias = self.transform @ (sensitivity @ beta - beta)
        return bool((np.abs(bias) > MOST_MISMATCH * self.rough_errors).any())

    def noisier_than(self, other: PartiallyLinear) -> bool:
        """Whether some coefficient is far noisier than in another fit of the same model.

        That happens when Ê[x|z] takes up most of a column. Under errors of equal variance, a
        standard error is proportional to the length of the coefficient's weights.
        """
        noise = np.linalg.norm(self.coefficient_weights, axis=0)
        other_noise = np.linalg.norm(other.coefficient_weights, axis=0)
        return bool((noise > _MOST_NOISE_RATIO * other_noise).any())

    def absorbed(self) -> Bools:
        """Which columns of x are part of a combination that z explains entirely."""
        covariance = self.x_residuals.T @ self.x_residuals / len(self.x)
        variances, combinations = np.linalg.eigh(covariance)
        # The part [column, combination] of each column of the model matrix, in its own sds.
        parts = np.abs(self.matrix.std(axis=0)[:, None] * self.transform @ combinations)
        involved = parts > _LEAST_INVOLVED * parts.max(axis=0)
        return (involved & (variances < _LEAST_RESIDUAL_VARIANCE)).any(axis=1)

    # Fitted values and slopes.

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.combine(self.y_smoother, self, rows, outputs)

    def combine(
        self,
        y_smoother: LocalSmoother,
        leverage_fit: PartiallyLinear,
        rows: Floats,
        outputs: Sequence[int],
    ) -> CombinedEstimates:
        """Ê[y|z] + (x − Ê[x|z])′β̂ or its slopes at `rows`, with Ê[y|z] from `y_smoother`.

        Under the model's own `y_smoother`, each column of x keeps its kernel. Any other smooths x
        as it does y, and so gives x′β̂ plus its fit to y − x′β̂. What β̂ adds to each row's leverage
        is computed from the `bread` of `leverage_fit`.
        """
        layout = self.layout
        z = rows[:, layout.smoothed]

        # The local regressions number their slopes among z alone. A slope along any other
        # variable has no part from them: it reads their mean, and multiplies it by 0.
        link_outputs = {axis: place for place, axis in enumerate(layout.smoothed)}
        link_outputs[MEAN] = MEAN
        distinct, picks = local_outputs([link_outputs.get(output, MEAN) for output in outputs])
        factors = np.tile([float(output in link_outputs) for output in outputs], (len(rows), 1))

        y_given_z = y_smoother.at(z, distinct)
        if y_smoother is self.y_smoother:
            x_given_z = self._x_given_z(z, distinct)
        else:
            x_given_z = smooth_columns(y_given_z, self.x)

        # The loadings [target, output, coefficient] multiply β̂: x − Ê[x|z], or its slope.
        x_or_slopes = [
            layout.matrix(rows) - self.centres if output == MEAN else layout.slopes(rows, output)
            for output in outputs
        ]
        loadings = np.stack(x_or_slopes, axis=1) @ self.transform
        loadings -= factors[..., None] * x_given_z[:, picks]

        values = factors * y_given_z.values[:, picks] + loadings @ self._standardised_coefficients
        return CombinedEstimates(
            values,
            y_given_z,
            picks,
            factors,
            lambda: (loadings, self._standardised_weights),
            lambda: leverage_fit.bread,
        )


class RefittedCurve:
    """x′β̂ plus a second estimate of g, such as the bias-corrected one.

    β̂ and its weights come from `coefficient_fit`, and g from smoothing y − x′β̂ with `y_smoother`.
    `leverage_fit` is Robinson's fit at the bandwidths of `y_smoother`, and gives β̂'s part in each
    row's leverage.
    """

    def __init__(
        self,
        coefficient_fit: PartiallyLinear,
        y_smoother: LocalSmoother,
        leverage_fit: PartiallyLinear,
    ) -> None:
        self.coefficient_fit = coefficient_fit
        self.y_smoother = y_smoother
        self.leverage_fit = leverage_fit
        self.sample = coefficient_fit.sample
        # Each column of x is counted as a quarter of the smoother's own memory for a target.
        self.block_rows = y_smoother.block_rows * 4 // (4 + coefficient_fit.x.shape[1]) + 1

    def refit(self, sample: Sample) -> RefittedCurve:
        coefficient_fit = self.coefficient_fit.refit(sample)
        y_smoother = self.y_smoother.refit(coefficient_fit.y_smoother.sample)
        return RefittedCurve(coefficient_fit, y_smoother, self.leverage_fit.refit(sample))

    def at(self, rows: Floats, outputs: Sequence[int]) -> CombinedEstimates:
        return self.coefficient_fit.combine(self.y_smoother, self.leverage_fit, rows, outputs)
