"""Average predictions or effects by scenario and group, and their contrasts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from npreg.common import check_choice
from npreg.outputs.coefficients import CoefficientResults, Estimates
from npreg.outputs.tables import build_summary

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Margins(CoefficientResults):
    """Population averages, with `params`, `bse`, `conf_int()`, `t_test` and the rest.

    Estimates that share an entry of `quantities` are the same thing under different scenarios.
    """

    estimates: Estimates
    response_name: str
    nobs: int
    title: str
    quantities: Sequence[str]
    notes: Sequence[str] = ()

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficient table, with intervals of level 1 − alpha."""
        return self.estimates.table(alpha)

    def summary(self, alpha: float = 0.05) -> Summary:
        """That table with its notes, and `as_text`, `as_html`, `as_latex` and `as_csv`."""
        header = [("Dep. Variable", self.response_name), ("No. Observations", self.nobs)]
        return build_summary(self.title, header, [self.summary_frame(alpha)], self.notes)

    def contrasts(self, against: str = "first") -> Margins:
        """Differences from the `"first"` scenario, the `"previous"`, or among `"all"` pairs."""
        check_choice("against", against, ("first", "previous", "all"))
        pairs: list[tuple[int, int]] = []
        for quantity in dict.fromkeys(self.quantities):
            rows = [row for row, each in enumerate(self.quantities) if each == quantity]
            if against == "first":
                pairs += [(rows[0], row) for row in rows[1:]]
            elif against == "previous":
                pairs += pairwise(rows)
            else:
                pairs += combinations(rows, 2)
        if not pairs:
            raise ValueError(
                "There is nothing to contrast: give several values in at, or use over."
            )
        names, identity = self.estimates.names, np.eye(len(self.quantities))
        matrix = np.array([identity[second] - identity[first] for first, second in pairs])
        labels = [f"({names[second]}) vs ({names[first]})" for first, second in pairs]
        return replace(
            self,
            estimates=self.estimates.combine(matrix, labels),
            title=f"Contrasts of {self.title}",
            quantities=[self.quantities[first] for first, _ in pairs],
        )

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
