"""Results of kernel ridge imputation: the completed column, variances and diagnostics."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from npreg.common import Floats, check_choice
from npreg.data import NewRows
from npreg.engine import parallel
from npreg.estimators.imputation.estimator import (
    Imputation,
    Settings,
    effective_size,
    predict,
    uncovered,
)
from npreg.estimators.imputation.survey_data import SurveyData
from npreg.outputs.coefficients import CoefficientResults, Estimates
from npreg.outputs.tables import build_summary
from npreg.plots import drawing

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

BALANCE_ROWS = 12  # shown in the summary
LEAST_REPRESENTED = 0.95  # of the sample; weights that add to less have not reached some of it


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

    def __init__(self, source: SurveyData, settings: Settings, imputation: Imputation) -> None:
        self._source, self._settings, self._imputation = source, settings, imputation
        self._survey = survey = source.survey
        self.nobs, self.n_respondents = len(survey.y), int(survey.responded.sum())
        self.response_rate = self.n_respondents / self.nobs
        fit, balance = imputation.fit, imputation.balance
        self.penalty, self.df_model = fit.penalty, fit.df
        self.kappa, self.tau, self.duality_gap = balance.kappa, balance.tau, abs(balance.gap)
        self.converged = balance.converged and fit.converged

    def fit(self) -> Self:
        """These results, which are already fitted."""
        return self

    def __repr__(self) -> str:
        return (
            f"<ImputationResults {self._source.dataset.formula!r}: "
            f"mean {self.params.iloc[0]:.6g}, standard error {self.bse.iloc[0]:.3g}>"
        )

    @property
    def response_name(self) -> str:
        """The left side of the formula."""
        return self._source.dataset.response.names[0]

    @cached_property
    def estimates(self) -> Estimates:
        """`params`, with their covariance and degrees of freedom."""
        source = self._source
        values, cov = self._imputation.domain_means(source.domain_codes)
        names = ["mean", *(source.domains.names if source.domains else [])]
        return Estimates(names, values, cov, self._survey.degrees_of_freedom(source.domain_codes))

    def _by_row(self, values: Floats, name: str) -> pd.Series:
        return pd.Series(values, self._source.dataset.index, name=name, copy=True)

    def _predict(self, x: Floats) -> Floats:
        """The fit at complete rows of covariates."""
        fit = self._imputation.fit
        with parallel.working():
            return predict(fit, fit.basis.encode(x), self._survey.is_binary)

    def predict(self, new: Any = None) -> pd.Series:
        """The fitted mean, or probability, at new rows; NaN where a covariate is missing."""
        if new is None:
            return self.fittedvalues
        rows = NewRows.among(*self._source.encode(new))
        return rows.series(self._predict).rename(self.response_name)

    @property
    def fittedvalues(self) -> pd.Series:
        """The fit at every row, respondent or not."""
        used = self._source.used
        values = np.empty(len(used))
        values[used] = self._imputation.fitted
        values[~used] = self._predict(self._source.x[~used])
        return self._by_row(values, self.response_name)

    @property
    def resid(self) -> pd.Series:
        """The outcome less the fit; NaN for nonrespondents."""
        return self._source.y - self.fittedvalues

    @property
    def imputed(self) -> pd.Series:
        """The completed outcome: observed values as they were, and the fit elsewhere."""
        return self.fittedvalues.where(np.isnan(self._source.y), self._source.y)

    @property
    def response_weights(self) -> pd.Series:
        """ω ≥ 1, which estimates 1/P(response); NaN for nonrespondents and rows of zero weight."""
        values = np.full(len(self._source.y), np.nan)
        values[self._source.used] = np.where(self._survey.responded, self._imputation.omega, np.nan)
        return self._by_row(values, "response_weight")

    def variance_table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Six estimates of the overall mean, with variances and intervals of level 1 − alpha."""
        rows = self._imputation.estimators()
        values, variances = np.array(list(rows.values())).T
        estimates = Estimates(
            list(rows), values, np.diag(variances), self._survey.degrees_of_freedom()
        )
        lower, upper = estimates.interval(alpha)
        columns = {"estimate": values, "variance": variances, "std_err": estimates.se}
        return pd.DataFrame({**columns, "ci_lower": lower, "ci_upper": upper}, list(rows))

    def variance_components(self) -> pd.DataFrame:
        """The variance that full response would leave, the part it would remove, and the total."""
        total = self.estimates.cov[0, 0]
        nonresponse = np.clip(self._imputation.nonresponse_variance(), 0, total)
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
    def _final_weights(self) -> Floats:
        return self._survey.weights * self._imputation.omega * self._survey.responded

    @property
    def effective_size(self) -> float:
        """Kish's effective number of respondents, under sampling times response weights."""
        return effective_size(self._final_weights)

    def balance_table(self) -> pd.DataFrame:
        """Covariate means of all units, of respondents, and of respondents weighted by ω.

        `before` and `after` are the last two less the first, in standard deviations.
        """
        survey, rows = self._survey, {}
        weights = [survey.weights, survey.weights * survey.responded, self._final_weights]
        shares = np.array([w / w.sum() for w in weights])
        for variable, x in zip(self._source.block.variables, survey.x.T, strict=False):
            if variable.kind == "unordered":
                means = [np.bincount(x.astype(int), s, len(variable.levels)) for s in shares]
                for level, row in zip(variable.levels, np.transpose(means), strict=True):
                    rows[f"{variable.name}[{level}]"] = [*row, row[0] * (1 - row[0])]
            else:
                rows[variable.name] = [*(shares @ x), np.cov(x - x[0], aweights=shares[0], ddof=0)]
        columns = ["all", "respondents", "weighted", "variance"]
        table = pd.DataFrame(rows.values(), list(rows), columns, dtype=float)
        variance = table.pop("variance")
        sd = variance.where((variance > 0) & (np.ptp(table.to_numpy(), axis=1) > 0), np.inf) ** 0.5
        table["before"] = (table["respondents"] - table["all"]) / sd
        table["after"] = (table["weighted"] - table["all"]) / sd
        return table

    def _coverage_failures(self) -> list[str]:
        survey, failures = self._survey, []
        for variable, x in zip(self._source.block.variables, survey.x.T, strict=False):
            if variable.kind == "unordered":
                values = x[~np.isin(x, x[survey.responded])]
                levels = [repr(variable.levels[int(code)]) for code in np.unique(values)]
                where = f"at {', '.join(levels[:5])}{', ...' if len(levels) > 5 else ''}"
            elif len(values := uncovered(x, survey.responded)):
                where = f"from {values[0]:g} to {values[-1]:g}"
                if variable.kind == "ordered":
                    ends = np.searchsorted(variable.positions, values[[0, -1]])
                    where = "from {!r} to {!r}".format(*(variable.levels[i] for i in ends))
            if len(values):
                failures.append(f"none has {variable.name} {where} (unanswered: {len(values):,})")
        if (share := self._final_weights.sum() / survey.weights.sum()) < LEAST_REPRESENTED:
            failures.append(f"their weights can stand for only {share:.0%} of the sample")
        return failures

    @cached_property
    def cautions(self) -> list[str]:
        """Reasons to distrust the result; they are also warned of, and listed in the summary."""
        cautions = []
        if failures := self._coverage_failures():
            cautions.append(
                f"Respondents do not cover the nonrespondents: {'; '.join(failures)}. Values "
                "imputed there are extrapolations, and the standard error may be too small."
            )
        if not self._imputation.balance.converged:
            cautions.append(
                f"The response weights are not optimal (duality gap {self.duality_gap:.1e}), so "
                "the standard error is approximate. Give a larger kappa or tau."
            )
        if not self._imputation.fit.converged:
            cautions.append("The logistic fit did not converge. Give a larger penalty.")
        return cautions

    def _header(self) -> list[tuple[str, object]]:
        kernel, fit = self._settings.kernel, self._imputation.fit
        omega, clusters = self._imputation.balance.weights, self._survey.clusters
        rules: dict[object, str] = {"reml": "REML", "gcv": "GCV", "rate": "rate"}
        chosen = rules.get(self._settings.penalty, "given")
        return [
            ("Dep. Variable", self.response_name),
            ("Method", "published" if self._settings.published else "default"),
            (
                "Kernel",
                f"Sobolev, order {kernel.order}" if kernel.name == "sobolev" else "Gaussian",
            ),
            ("Kernel rank", fit.basis.rank),
            ("Penalty", f"{self.penalty:.4g} ({chosen})"),
            ("Df Model", f"{self.df_model:.1f}"),
            ("Sampling weights", "yes" if self._source.dataset.weighted else "no"),
            ("No. Observations", self.nobs),
            ("Respondents", self.n_respondents),
            ("Response rate", f"{self.response_rate:.1%}"),
            ("Response weights", f"{omega.min():.2f} to {omega.max():.2f}"),
            ("Effective respondents", f"{self.effective_size:.1f}"),
            ("Duality gap", f"{self.duality_gap:.0e}"),
            ("Clusters", "none" if clusters is None else clusters.max() + 1),
        ]

    def _notes(self) -> list[str]:
        source = self._source
        notes = [
            *self.cautions,
            f"The fraction of missing information is {self.fraction_missing_information:.3f}. "
            "The outcome is taken to be missing at random given the covariates.",
            "The first three estimators agree to first order and share one variance. The others "
            "are for comparison; the naive variance treats imputed values as observed.",
            "Before and after are differences from the mean of all units, in standard deviations.",
        ]
        if self._survey.is_binary:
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
        variances = self.variance_table(alpha)
        variances.columns = [
            "estimate",
            "variance",
            *self.estimates.table(alpha).columns[[1, 4, 5]],
        ]
        tables = [variances, self.variance_components().rename_axis("Source of variance")]
        if self._source.domains is not None:
            domains = self.estimates.table(alpha).iloc[1:, [0, 1, 4, 5]]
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
        block = self._source.block
        term = block.names[0] if term is None else term
        check_choice("term", term, block.names)
        columns = {
            "covariate": block.decode(block.values)[term].array,
            "value": self.imputed.to_numpy(),
            "observed": ~np.isnan(self._source.y),
            "response_weight": self.response_weights.to_numpy(),
        }
        return pd.DataFrame(columns, self._source.dataset.index)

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
            drawing.label(panel, term or self._source.block.names[0], label)
        return drawing.figure_of(axes[0])
