"""The results of `npplreg`."""

import pandas as pd

from npreg.estimators.partially_linear.fit import PartiallyLinearFit
from npreg.results.base import computes
from npreg.results.regression import RegressionResults


class PartiallyLinearResults(RegressionResults[PartiallyLinearFit]):
    """The results of `npplreg`; `params` are β.

    `bandwidth.values` has a row for y and one for each column of x.
    """

    _title = "Partially Linear Regression Results"

    @computes
    def criteria(self, method: str | None = None) -> pd.Series:
        """The criterion of each regression on z; `criterion` is the first, that of y."""
        return pd.Series(self._fit.criteria(method))

    def _estimate_tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.estimates.table(alpha)]

    def _estimate_notes(self) -> list[str]:
        return []

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if self._fit.is_differenced:
            notes.append("The coefficients come from differences between neighbours in the series.")
        return notes
