"""Conditional densities."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from npreg.common import Floats, checks_option_names
from npreg.data import build_dataset
from npreg.fitting.bandwidths import choose_bandwidths
from npreg.fitting.conditional import ConditionalFit
from npreg.fitting.identification import check_not_collinear
from npreg.fitting.options import (
    BandwidthType,
    BootstrapScheme,
    ColumnLike,
    ContinuousKernel,
    CovarianceType,
    GivenBandwidths,
    KernelOrder,
    Missing,
    OrderedKernel,
    RuleOfThumb,
    UnorderedKernel,
    adopted,
    read_options,
)
from npreg.fitting.outcomes import (
    Bounds,
    conditional_density_model,
    read_bounds,
    read_probabilities,
)
from npreg.outputs.tables import Header
from npreg.plots.conditional import heat_panels
from npreg.results.base import PlotKinds, computes
from npreg.results.kernel_means import ConditionalResults, density_header
from npreg.smoothing.kernel_means.quantiles import quantiles
from npreg.smoothing.kernel_means.summaries import draw_outcomes


@checks_option_names
def npcdens(
    formula: str,
    data: Any,
    *,
    bounds: Bounds | None = None,
    bws: GivenBandwidths | None = None,
    bwmethod: Literal["cv.ml", "cv.ls", RuleOfThumb] | None = None,
    nmulti: int | None = None,
    guards: bool = True,
    undersmooth: bool = False,
    bwtype: BandwidthType | None = None,
    ckertype: ContinuousKernel | None = None,
    ckerorder: KernelOrder | None = None,
    ukertype: UnorderedKernel | None = None,
    okertype: OrderedKernel | None = None,
    weights: ColumnLike | None = None,
    cluster: ColumnLike | None = None,
    missing: Missing = "drop",
    cov_type: CovarianceType = "robust",
    bootstrap: BootstrapScheme | None = None,
    nboot: int | None = None,
    block_length: int | None = None,
    seed: int = 0,
    n_jobs: int = -1,
    progress: bool | None = None,
) -> "ConditionalDensityResults":
    """The density of one or more outcomes, given other variables.

        f̂(y | x) = Σ_j w_j · k(y, Y_j) · K(x, X_j) / Σ_j w_j · K(x, X_j),

    where k is the outcomes' product kernel over their Πh.

    Parameters
    ----------
    formula
        Such as ``"wage ~ educ + region"`` or ``"wage + hours ~ educ"``.
    data
        A pandas, polars or Arrow table, or a dict of arrays.
    bounds
        Known supports of outcomes, such as ``{"wage": (0, None)}``.
    bws
        Bandwidths to use as given: by term, in formula order with the outcomes first, or a
        `Bandwidth`.
    bwmethod
        The criterion or rule that chooses them otherwise; by default ``"cv.ml"``.
    nmulti
        The number of starting points of the search.
    guards
        False lets ties, heaps and serial errors mislead the search, as they do in np.
    undersmooth
        Shrink the bandwidths until their bias vanishes.
    bwtype, ckertype, ckerorder
        The smoothing of continuous variables; by default ``"fixed"``, ``"gaussian"`` and 2.
    ukertype, okertype
        The kernels of unordered and of ordered factors.
    weights, cluster
        Sampling weights, and groups that share their errors: a column name, an array or a Series.
    missing
        Whether to drop the rows that lack a term, or to raise an error.
    cov_type, bootstrap, nboot, block_length
        How errors are estimated. A bootstrap is by default ``"wild"``, with 399 draws.
    seed
        The seed of the search and of any bootstrap.
    n_jobs, progress
        The number of cores, by default all; and whether long work shows a bar.

    Returns
    -------
    ConditionalDensityResults
        The density, whose `predict` takes the outcomes as well as what conditions them.

    References
    ----------
    Hall, Racine and Li (2004), Cross-validation and the estimation of conditional probability
    densities, *Journal of the American Statistical Association* 99.

    Examples
    --------
    >>> fit = npcdens("y ~ x", {"y": [0, 1, 2], "x": [0, 1, 2]}, bws=[1, 1])
    >>> fit.predict({"y": [1], "x": [1]}).round(3).tolist()
    [0.313]
    """
    options = read_options(locals())
    supports = adopted(bws, "bounds", read_bounds(bounds))
    dataset = build_dataset(
        formula, data, response="several", weights=weights, cluster=cluster, missing=missing
    )
    check_not_collinear(dataset, options)
    model = conditional_density_model("npcdens", dataset, options, bounds=supports)
    return ConditionalDensityResults(ConditionalDensityFit(model, choose_bandwidths(model)))


class ConditionalDensityFit(ConditionalFit):
    """A conditional density."""

    quantity = "Conditional density"

    def quantile_function(self, probabilities: Floats) -> Callable[[Floats], Floats]:
        """From rows of the conditioning variables to the outcome's quantiles [row, probability]."""
        cdf = self.invertible_distribution_function()

        def at(given: Floats) -> Floats:
            columns = [quantiles(cdf, np.full(len(given), p), given) for p in probabilities]
            return np.column_stack(columns)

        return at

    def draw(self, rng: np.random.Generator, given: Floats) -> Floats:
        """Random coded outcomes, one set for each row of the conditioning variables."""
        return draw_outcomes(self.mean, given, rng)


class ConditionalDensityResults(ConditionalResults[ConditionalDensityFit]):
    """The results of `npcdens`."""

    _title = "Conditional Density Results"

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
    def quantile(self, p: float | Sequence[float], new: Any = None) -> pd.DataFrame:
        """The outcomes at which `cdf` reaches `p`: a row per row of `new`, a column per p."""
        fit, probabilities = self._fit, read_probabilities("p", p)
        columns = pd.Index(probabilities, name="p")
        coded = self._frame(fit.quantile_function(probabilities), new, columns, fit.given)
        return coded.apply(lambda column: self._decoded(column.to_frame()).iloc[:, 0])

    @computes
    def sample(
        self, new: Any = None, seed: int | np.random.Generator | None = None
    ) -> pd.DataFrame:
        """One random draw of the outcomes for each row of `new`."""
        fit = self._fit
        draw = partial(fit.draw, fit.generator(seed))
        return self._decoded(self._frame(draw, new, fit.outcomes.names, fit.given))

    def _decoded(self, coded: pd.DataFrame) -> pd.DataFrame:
        """Coded outcomes with their levels by name."""
        return self._fit.outcomes.decode(coded.to_numpy()).set_axis(coded.index)

    def _header(self) -> Header:
        return [*super()._header(), *density_header(self._fit)]

    def _plot_kinds(self) -> PlotKinds[ConditionalDensityFit]:
        return super()._plot_kinds() | {"heatmap": heat_panels}
