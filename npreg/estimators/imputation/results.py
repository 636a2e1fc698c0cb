"""Results of kernel ridge imputation: the completed column, variances and diagnostics."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice
from npreg.data import NewRows
from npreg.estimators.imputation.fit import ImputationFit
from npreg.outputs.coefficients import CoefficientResults, Estimates
from npreg.outputs.tables import build_summary
from npreg.plots import drawing

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

BALANCE_ROWS = 12  # shown in the summary


class ImputationResults(CoefficientResults):
    """What `krr_impute` returns. `params` holds the mean, then any domain means.

    Attributes
    ----------
    nobs, n_respondents, response_rate
        Counted over rows of positive weight; the rate is unweighted.
    penalty, df_model
        λ, and the trace of the smoother.
    kappa, tau, duality_gap
        The tuning of the response weights, and how far from optimal they can be, relatively.
    converged
        Whether the weights are certified optimal and a logistic fit has settled.
    """

    def __init__(self, fit: ImputationFit) -> None:
        self._fit = fit
        ridge, balance = fit.imputation.fit, fit.imputation.balance
        self.nobs = len(fit.survey.y)
        self.n_respondents = int(fit.survey.responded.sum())
        self.response_rate = self.n_respondents / self.nobs
        self.penalty = ridge.penalty
        self.df_model = ridge.df
        self.kappa = balance.kappa
        self.tau = balance.tau
        self.duality_gap = abs(balance.gap)
        self.converged = balance.converged and ridge.converged

    def fit(self) -> Self:
        """These results, which are already fitted."""
        return self

    def __repr__(self) -> str:
        return (
            f"<ImputationResults {self._fit.source.dataset.formula!r}: "
            f"mean {self.params.iloc[0]:.6g}, standard error {self.bse.iloc[0]:.3g}>"
        )

    @property
    def response_name(self) -> str:
        """The left side of the formula."""
        return self._fit.source.dataset.response.names[0]

    @property
    def estimates(self) -> Estimates:
        """`params`, with their covariance and degrees of freedom."""
        return self._fit.estimates

    def _by_row(self, values: Floats, name: str) -> pd.Series:
        return pd.Series(values, self._fit.source.dataset.index, name=name, copy=True)

    def predict(self, new: Any = None) -> pd.Series:
        """The fitted mean, or probability, at new rows; NaN where a covariate is missing."""
        if new is None:
            return self.fittedvalues
        rows = NewRows.among(*self._fit.source.encode(new))
        return rows.series(self._fit.predict).rename(self.response_name)

    @property
    def fittedvalues(self) -> pd.Series:
        """The fit at every row, respondent or not."""
        return self._by_row(self._fit.fitted(), self.response_name)

    @property
    def resid(self) -> pd.Series:
        """The outcome less the fit; NaN for nonrespondents."""
        return self._fit.source.y - self.fittedvalues

    @property
    def imputed(self) -> pd.Series:
        """The completed outcome: observed values as they were, and the fit elsewhere."""
        return self.fittedvalues.where(np.isnan(self._fit.source.y), self._fit.source.y)

    @property
    def response_weights(self) -> pd.Series:
        """ω ≥ 1, which estimates 1/P(response); NaN for nonrespondents and rows of zero weight."""
        return self._by_row(self._fit.response_weights(), "response_weight")

    def variance_table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Six estimates of the overall mean, with variances and intervals of level 1 − alpha."""
        estimates = self._fit.alternative_means()
        lower, upper = estimates.interval(alpha)
        columns = {
            "estimate": estimates.values,
            "variance": estimates.cov.diagonal(),
            "std_err": estimates.se,
            "ci_lower": lower,
            "ci_upper": upper,
        }
        return pd.DataFrame(columns, list(estimates.names))

    def variance_components(self) -> pd.DataFrame:
        """The variance that full response would leave, the part it would remove, and the total."""
        nonresponse, total = self._fit.nonresponse_variance, self.estimates.cov[0, 0]
        fraction = nonresponse / total if total else 0.0
        columns = {
            "variance": [total - nonresponse, nonresponse, total],
            "share": [1 - fraction, fraction, 1.0],
        }
        return pd.DataFrame(columns, ["Sampling", "Nonresponse", "Total"])

    @property
    def fraction_missing_information(self) -> float:
        """The share of the mean's variance that is due to nonresponse."""
        return float(self.variance_components()["share"].iloc[1])

    @property
    def effective_size(self) -> float:
        """Kish's effective number of respondents, under sampling times response weights."""
        return self._fit.effective_size

    def balance_table(self) -> pd.DataFrame:
        """Covariate means of all units, of respondents, and of respondents weighted by ω.

        `before` and `after` are the last two less the first, in standard deviations.
        """
        return self._fit.balance_table()

    @property
    def cautions(self) -> list[str]:
        """Reasons to distrust the result; they are also warned of, and listed in the summary."""
        return list(self._fit.cautions)

    def _header(self) -> list[tuple[str, object]]:
        kernel, fit = self._fit.settings.kernel, self._fit.imputation.fit
        omega, clusters = self._fit.imputation.balance.weights, self._fit.survey.clusters
        rules: dict[object, str] = {"reml": "REML", "gcv": "GCV", "rate": "rate"}
        chosen = rules.get(self._fit.settings.penalty, "given")
        return [
            ("Dep. Variable", self.response_name),
            ("Method", "published" if self._fit.settings.published else "default"),
            (
                "Kernel",
                f"Sobolev, order {kernel.order}" if kernel.name == "sobolev" else "Gaussian",
            ),
            ("Kernel rank", fit.basis.rank),
            ("Penalty", f"{self.penalty:.4g} ({chosen})"),
            ("Df Model", f"{self.df_model:.1f}"),
            ("Sampling weights", "yes" if self._fit.source.dataset.weighted else "no"),
            ("No. Observations", self.nobs),
            ("Respondents", self.n_respondents),
            ("Response rate", f"{self.response_rate:.1%}"),
            ("Response weights", f"{omega.min():.2f} to {omega.max():.2f}"),
            ("Effective respondents", f"{self.effective_size:.1f}"),
            ("Duality gap", f"{self.duality_gap:.0e}"),
            ("Clusters", "none" if clusters is None else clusters.max() + 1),
        ]

    def _notes(self) -> list[str]:
        source = self._fit.source
        notes = [
            *self.cautions,
            f"The fraction of missing information is {self.fraction_missing_information:.3f}. "
            "The outcome is taken to be missing at random given the covariates.",
            "The first three estimators agree to first order and share one variance. The others "
            "are for comparison; the naive variance treats imputed values as observed.",
            "Before and after are differences from the mean of all units, in standard deviations.",
        ]
        if self._fit.survey.is_binary:
            event = source.dataset.response.variables[0].event or 1
            notes.append(
                f"The mean is the proportion with {self.response_name} = {event}, and imputed "
                "values are probabilities."
            )
        if source.added_domains is not None:
            notes.append("The domain was added to the covariates.")
        if count := np.count_nonzero(~source.used):
            notes.append(f"Rows of zero weight ({count:,}) are imputed but enter no estimate.")
        return notes

    def summary(self, alpha: float = 0.05) -> "Summary":
        """The variance table and its split, any domain means, and the diagnostics."""
        coefficients = self.estimates.table(alpha)
        *_, lower, upper = coefficients.columns
        headings = {"std_err": "std err", "ci_lower": lower, "ci_upper": upper}
        tables = [
            self.variance_table(alpha).rename(columns=headings),
            self.variance_components().rename_axis("Source of variance"),
        ]
        if self._fit.source.domains is not None:
            domains = coefficients[["coef", "std err", lower, upper]].iloc[1:]
            tables.append(domains.rename(columns={"coef": "estimate"}).rename_axis("Domain"))
        balance, notes = self.balance_table().rename_axis("Covariate balance"), self._notes()
        if len(balance) > BALANCE_ROWS:
            balance = balance.loc[balance["before"].abs().nlargest(BALANCE_ROWS).index]
            notes.append("Only the least balanced covariates are shown; see balance_table().")
        balance = balance.round({"before": 3, "after": 3})
        title = "Kernel Ridge Imputation Results"
        return build_summary(title, self._header(), [*tables, balance], notes)

    def plot_data(self, term: str | None = None) -> pd.DataFrame:
        """A covariate (by default the first), the completed outcome, and the response weights."""
        block = self._fit.source.block
        term = block.names[0] if term is None else term
        check_choice("term", term, block.names)
        columns = {
            "covariate": block.decode(block.values)[term].array,
            "value": self.imputed.to_numpy(),
            "observed": ~np.isnan(self._fit.source.y),
            "response_weight": self.response_weights.to_numpy(),
        }
        return pd.DataFrame(columns, self._fit.source.dataset.index)

    def plot(self, term: str | None = None, ax: Any = None) -> "Figure":
        """Observed and imputed values against a covariate, and beside them the response weights.

        `ax` is a pair of axes, or one for the values alone. Over 4,000 rows, a sample is drawn.
        """
        data = self.plot_data(term)
        data = data.iloc[drawing.thinned(len(data))]
        axes = drawing.panel_grid(2 if ax is None else min(np.size(ax), 2), ax)
        x, seen = data["covariate"], data["observed"].to_numpy()
        if isinstance(x.dtype, pd.CategoricalDtype):
            for panel in axes:
                drawing.level_ticks(panel, list(x.cat.categories))
            x = drawing.jittered(x.cat.codes + np.where(seen, -0.17, 0.17))
        style: dict[str, Any] = {"s": 12, "linewidths": 0, "alpha": 0.7}
        axes[0].scatter(x[seen], data["value"][seen], c="0.6", label="Observed", **style)
        axes[0].scatter(
            x[~seen], data["value"][~seen], c="C3", marker="D", label="Imputed", **style
        )
        axes[0].legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 0.98))
        if len(axes) == 2:
            axes[1].scatter(x[seen], data["response_weight"][seen], c="C0", **style)
            drawing.reference_line(axes[1], 1)
        for panel, label in zip(axes, [self.response_name, "Response weight"], strict=False):
            drawing.label(panel, term or self._fit.source.block.names[0], label)
        return drawing.figure_of(axes[0])
