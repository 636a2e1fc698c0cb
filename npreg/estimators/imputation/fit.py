"""A completed survey: its means and their variances, and the diagnostics of its weights."""

from functools import cached_property

import numpy as np
import pandas as pd

from npreg.common import Floats
from npreg.engine import parallel
from npreg.estimators.imputation.estimator import (
    Imputation,
    Settings,
    effective_size,
    predict,
    uncovered,
)
from npreg.estimators.imputation.survey_data import SurveyData
from npreg.outputs.coefficients import Estimates

LEAST_REPRESENTED = 0.95  # of the sample; weights that add to less have not reached some of it


class ImputationFit:
    """An `Imputation` of the rows of positive weight, beside the table that they came from."""

    def __init__(self, source: SurveyData, settings: Settings, imputation: Imputation) -> None:
        self.source = source
        self.survey = source.survey
        self.settings = settings
        self.imputation = imputation

    @cached_property
    def estimates(self) -> Estimates:
        """The overall mean, and then each domain's."""
        source = self.source
        values, cov = self.imputation.domain_means(source.domain_codes)
        names = ["mean", *(source.domains.names if source.domains else [])]
        return Estimates(names, values, cov, self.survey.degrees_of_freedom(source.domain_codes))

    def alternative_means(self) -> Estimates:
        """The overall mean by each estimator. Only the diagonal of their covariance is known."""
        rows = self.imputation.estimators()
        values, variances = np.array(list(rows.values())).T
        return Estimates(list(rows), values, np.diag(variances), self.survey.degrees_of_freedom())

    @property
    def nonresponse_variance(self) -> float:
        """The part of the overall mean's variance that full response would remove."""
        return float(np.clip(self.imputation.nonresponse_variance(), 0, self.estimates.cov[0, 0]))

    def fitted(self) -> Floats:
        """The fit at every row of the table, those of zero weight included."""
        used = self.source.used
        values = np.empty(len(used))
        values[used] = self.imputation.fitted
        values[~used] = self.predict(self.source.x[~used])
        return values

    def response_weights(self) -> Floats:
        """ω at every row of the table; NaN for nonrespondents and rows of zero weight."""
        values = np.full(len(self.source.y), np.nan)
        values[self.source.used] = np.where(self.survey.responded, self.imputation.omega, np.nan)
        return values

    def predict(self, x: Floats) -> Floats:
        """The fit at complete rows of covariates."""
        fit = self.imputation.fit
        with parallel.working():
            return predict(fit, fit.basis.encode(x), self.survey.is_binary)

    @property
    def final_weights(self) -> Floats:
        """Sampling times response weights; 0 for nonrespondents."""
        return self.survey.weights * self.imputation.omega * self.survey.responded

    @property
    def effective_size(self) -> float:
        """Kish's, of the respondents under their `final_weights`."""
        return effective_size(self.final_weights)

    def balance_table(self) -> pd.DataFrame:
        """Each covariate's mean over all units, respondents, and weighted respondents."""
        survey, rows = self.survey, {}
        weights = [survey.weights, survey.weights * survey.responded, self.final_weights]
        shares = np.array([w / w.sum() for w in weights])
        for variable, x in zip(self.source.block.variables, survey.x.T, strict=False):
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
        """A phrase for each stretch of a covariate that has nonrespondents and no respondent."""
        survey, failures = self.survey, []
        for variable, x in zip(self.source.block.variables, survey.x.T, strict=False):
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
        if (share := self.final_weights.sum() / survey.weights.sum()) < LEAST_REPRESENTED:
            failures.append(f"their weights can stand for only {share:.0%} of the sample")
        return failures

    @cached_property
    def cautions(self) -> list[str]:
        """Reasons to distrust the result."""
        cautions = []
        if failures := self._coverage_failures():
            cautions.append(
                f"Respondents do not cover the nonrespondents: {'; '.join(failures)}. Values "
                "imputed there are extrapolations, and the standard error may be too small."
            )
        if not self.imputation.balance.converged:
            gap = abs(self.imputation.balance.gap)
            cautions.append(
                f"The response weights are not optimal (duality gap {gap:.1e}), so "
                "the standard error is approximate. Give a larger kappa or tau."
            )
        if not self.imputation.fit.converged:
            cautions.append("The logistic fit did not converge. Give a larger penalty.")
        return cautions
