"""The results of `npudens`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import check_count
from npreg.data import MAX_ROWS
from npreg.estimators.density.fit import DensityFit, FullMatrixFit, IntegratedError
from npreg.fitting.outcomes import read_probabilities
from npreg.outputs.tables import Header
from npreg.results.base import Results, computes
from npreg.results.kernel_means import density_header


class DensityResults(Results[DensityFit]):
    """The results of `npudens`."""

    _title = "Kernel Density Results"

    @property
    @computes
    def llf(self) -> float:
        """The log-likelihood Σ w·log f̂ over the sample."""
        return self._fit.log_likelihood

    @computes
    def cdf(self, new: Any = None) -> pd.Series:
        """This density's distribution function at each row of `new`."""
        return self._series(self._fit.distribution_function().estimate, new)

    @computes
    def quantile(self, p: float | Sequence[float]) -> pd.Series:
        """The values at which `cdf` reaches the probabilities `p`, indexed by them."""
        probabilities = read_probabilities("p", p)
        table = self._fit.block.decode(self._fit.quantiles(probabilities)[:, None])
        return table.iloc[:, 0].set_axis(pd.Index(probabilities, name="p"))

    def sample(self, size: int = 1, seed: int | np.random.Generator | None = None) -> pd.DataFrame:
        """Random rows from the estimated density, with a column per term."""
        check_count("size", size)
        if size > MAX_ROWS:
            raise ValueError(f"size is at most {MAX_ROWS:,}, not {size:,}.")
        return self._fit.block.decode(self._fit.draw(size, self._fit.generator(seed)))

    @computes
    def bias(self, new: Any = None) -> pd.Series:
        """The estimated bias: f̂ less the estimate under a kernel two orders higher.

        For the Gaussian kernel and one variable that is the textbook h²·f̂″(x)/2.
        """
        return self._series(self._fit.bias, new)

    def variance(self, new: Any = None) -> pd.Series:
        """The estimated variance; with ``cov_type="asymptotic"``, f̂·∫K²/(n·Πh)."""
        prediction = self.get_prediction(new)
        return pd.Series(prediction.se_mean**2, prediction.index)

    @property
    @computes
    def imse(self) -> IntegratedError:
        """The estimated integrated mean squared error, and its two parts."""
        return self._fit.integrated_error

    def _header(self) -> Header:
        return [*super()._header(), *density_header(self._fit)]


class FullMatrixResults(DensityResults):
    """The results of `npudens` with ``bwmatrix="covariance"``."""

    _fit: FullMatrixFit

    @property
    def bandwidth_matrix(self) -> pd.DataFrame:
        """H, with H·Hᵀ = h²·S."""
        variables = self._fit.block.variables
        names = [variable.name for variable in variables if variable.kind == "continuous"]
        return pd.DataFrame(self._fit.bandwidth_matrix, names, names)

    def _header(self) -> Header:
        return [*super()._header(), ("Bandwidth Matrix", "covariance")]
