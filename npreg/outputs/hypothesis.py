"""The outcome of any hypothesis test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from npreg.outputs.tables import build_summary

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest:
    """A test's null hypothesis, statistic and p-value: floats, or Series with a row per term.

    >>> test = HypothesisTest("Specification Test", "The model is correct.", 2.5, 0.01)
    >>> "Null hypothesis: The model is correct." in test.summary().as_text()
    True
    """

    title: str
    null: str
    statistic: float | pd.Series
    pvalue: float | pd.Series
    header: Sequence[tuple[str, object]] = ()
    notes: Sequence[str] = ()

    def summary_frame(self) -> pd.DataFrame:
        """The statistic and p-value, with a row for each test."""
        index = self.statistic.index if isinstance(self.statistic, pd.Series) else ["Test"]
        columns = {"statistic": np.ravel(self.statistic), "p-value": np.ravel(self.pvalue)}
        return pd.DataFrame(columns, index=index)

    def summary(self) -> "Summary":
        """The test as a table, with `as_text`, `as_html`, `as_latex` and `as_csv`."""
        notes = [f"Null hypothesis: {self.null}", *self.notes]
        return build_summary(self.title, self.header, [self.summary_frame()], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
