"""Named estimates with a covariance, and the statsmodels interface on top of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, check_fraction, nan_where
from npreg.data import linear_constraints

if TYPE_CHECKING:
    from statsmodels.stats.contrast import ContrastResults

_LARGEST_DF = 1e10  # stands in for infinity, which SciPy's F distribution does not take
_NO_VARIANCE = 1e-12  # an eigenvalue of a correlation matrix this small is rounding error
# A hypothesis that misses by less than this, relatively or absolutely, in a direction without
# sampling error is taken to hold there.
_RELATIVE_MISS = 1e-5
_ABSOLUTE_MISS = 1e-12


@dataclass(frozen=True, eq=False)
class Estimates:
    """Estimates, their covariance, and Student's t degrees of freedom (inf for the normal).

    >>> Estimates(["x"], np.array([1.0]), np.array([[0.25]])).table().round(3)
       coef  std err    z  P>|z|  [0.025  0.975]
    x   1.0      0.5  2.0  0.046    0.02    1.98
    """

    names: Sequence[str]
    values: Floats
    cov: Floats
    df: float | Floats = np.inf

    @property
    def se(self) -> Floats:
        return np.sqrt(np.maximum(np.diag(self.cov), 0.0))

    @property
    def tvalues(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.values / self.se

    @property
    def pvalues(self) -> Floats:
        from scipy.special import stdtr

        return 2 * stdtr(self.df, -np.abs(self.tvalues))

    def interval(self, alpha: float = 0.05) -> tuple[Floats, Floats]:
        from scipy.special import stdtrit

        check_fraction("alpha", alpha)
        margin = -stdtrit(self.df, alpha / 2) * self.se
        return self.values - margin, self.values + margin

    def combine(self, matrix: Floats, names: Sequence[str]) -> "Estimates":
        """Linear combinations, each with the fewest degrees of freedom among its parts."""
        used = matrix != 0
        df = np.where(used, self.df, np.inf).min(axis=1)
        # An undefined estimate, or error, must spoil only the combinations that use it.
        no_value = ~np.isfinite(self.values)
        no_error = no_value | ~np.isfinite(self.se)
        values = matrix @ np.where(no_value, 0.0, self.values)
        cov = matrix @ np.where(no_error | no_error[:, None], 0.0, self.cov) @ matrix.T
        values = nan_where(used @ no_value, values)
        return Estimates(names, values, without_variances(cov, used @ no_error), df)

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficient table of an OLS summary."""
        letter = "z" if np.isinf(self.df).all() else "t"
        lower, upper = self.interval(alpha)
        columns = {
            "coef": self.values,
            "std err": self.se,
            letter: self.tvalues,
            f"P>|{letter}|": self.pvalues,
            f"[{alpha / 2:g}": lower,
            f"{1 - alpha / 2:g}]": upper,
        }
        return pd.DataFrame(columns, index=list(self.names))


def without_variances(cov: Floats, unknown: Bools) -> Floats:
    """A covariance matrix with NaN in the rows and columns of the `unknown` estimates."""
    return nan_where(unknown | unknown[:, None], cov)


class ModelNames(NamedTuple):
    endog_names: str
    exog_names: list[str]


class CoefficientResults:
    """The coefficient interface of statsmodels, from `estimates` and `response_name`."""

    if TYPE_CHECKING:  # a subclass may supply these as attributes or as properties

        @property
        def estimates(self) -> Estimates: ...

        @property
        def response_name(self) -> str: ...

    def _by_name(self, values: Floats) -> pd.Series:
        return pd.Series(values, index=list(self.estimates.names), dtype=float, copy=True)

    @property
    def params(self) -> pd.Series:
        """The estimates."""
        return self._by_name(self.estimates.values)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return self._by_name(self.estimates.se)

    @property
    def tvalues(self) -> pd.Series:
        """Each estimate over its standard error."""
        return self._by_name(self.estimates.tvalues)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for a true value of zero."""
        return self._by_name(self.estimates.pvalues)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 − alpha: lower limits in column 0, upper limits in column 1."""
        limits = np.column_stack(self.estimates.interval(alpha))
        return pd.DataFrame(limits, index=list(self.estimates.names))

    def cov_params(self) -> pd.DataFrame:
        """The covariance matrix of the estimates."""
        names = list(self.estimates.names)
        return pd.DataFrame(self.estimates.cov, index=names, columns=names, copy=True)

    @cached_property
    def model(self) -> ModelNames:
        """The names, where `summary_col` and maketables look for them."""
        return ModelNames(self.response_name, list(self.estimates.names))

    def _restrictions(self, r_matrix: Any) -> tuple[Estimates, Floats]:
        """The estimates of Rθ, and q, for the hypothesis Rθ = q."""
        names = list(self.estimates.names)
        if isinstance(r_matrix, list | tuple) and all(isinstance(row, str) for row in r_matrix):
            r_matrix = ", ".join(r_matrix)
        if isinstance(r_matrix, str):
            r_matrix = linear_constraints(r_matrix, names)
        is_pair = isinstance(r_matrix, tuple) and len(r_matrix) == 2 and np.ndim(r_matrix[0]) > 0
        matrix, target = r_matrix if is_pair else (r_matrix, 0.0)
        matrix = np.atleast_2d(np.asarray(matrix, dtype=float))
        target = np.ravel(np.asarray(target, dtype=float))
        if matrix.shape[1:] != (len(names),) or len(target) not in (1, len(matrix)):
            raise ValueError(
                f"r_matrix needs a column for each of {names} and one value for each row; "
                f"it has shape {matrix.shape} and {len(target)} values."
            )
        if not (np.isfinite(matrix).all() and matrix.any(axis=1).all()):
            raise ValueError("Each row of r_matrix must be finite and involve some estimate.")
        return self.estimates.combine(matrix, [f"c{i}" for i in range(len(matrix))]), target

    def t_test(self, r_matrix: Any) -> "ContrastResults":
        """Test each row of Rθ = q, given as text such as ``"x = z"``, as R, or as (R, q)."""
        from statsmodels.stats.contrast import ContrastResults

        rows, target = self._restrictions(r_matrix)
        t = Estimates(rows.names, rows.values - target, rows.cov).tvalues
        if np.isinf(rows.df).all():
            return ContrastResults(effect=rows.values, sd=rows.se, statistic=t, distribution="norm")
        return ContrastResults(effect=rows.values, sd=rows.se, t=t, df_denom=rows.df)

    def wald_test(
        self, r_matrix: Any, use_f: bool | None = None, scalar: bool = True
    ) -> "ContrastResults":
        """Test all rows of Rθ = q at once: by F where the estimates follow t, else by χ²."""
        from statsmodels.stats.contrast import ContrastResults

        rows, target = self._restrictions(r_matrix)
        statistic, rank = _wald_statistic(rows.values - target, rows.cov)
        value = statistic if scalar else np.full((1, 1), statistic)
        df = float(np.min(rows.df))
        if use_f is None:
            use_f = bool(np.isfinite(df))
        if use_f:
            return ContrastResults(F=value / rank, df_num=rank, df_denom=min(df, _LARGEST_DF))
        return ContrastResults(
            statistic=value, df_denom=rank, distribution="chi2", dist_args=(rank,)
        )


def _wald_statistic(gap: Floats, cov: Floats) -> tuple[float, int]:
    """gap' cov⁻ gap and the rank of cov, found on a scale that the units cannot affect."""
    if not np.isfinite(cov).all():
        return np.nan, len(gap)
    se = np.sqrt(np.maximum(np.diag(cov), 0.0))
    scale = np.where(se > 0, se, 1.0)
    variances, axes = np.linalg.eigh(cov / np.outer(scale, scale))
    along, varies = axes.T @ (gap / scale), variances > _NO_VARIANCE
    rank = max(int(varies.sum()), 1)
    if np.abs(along[~varies]).sum() > _RELATIVE_MISS * np.linalg.norm(along) + _ABSOLUTE_MISS:
        return np.inf, rank  # the hypothesis fails in a direction that has no sampling error
    return float(np.sum(along[varies] ** 2 / variances[varies])), rank
