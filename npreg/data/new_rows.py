"""Rows to estimate at: coded as the sample was, with the incomplete ones set aside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats
from npreg.data.blocks import Block


@dataclass(frozen=True, eq=False)
class NewRows:
    """`values` holds the rows that are `complete`, and `index` labels every row."""

    values: Floats
    index: pd.Index
    complete: Bools

    @classmethod
    def read(cls, block: Block, new: Any, sample_index: pd.Index) -> NewRows:
        """The rows of the table `new`, or those of the sample if it is None."""
        if new is None:
            return cls.coded(block.values, sample_index)
        return cls.among(*block.encode(new))

    @classmethod
    def among(cls, values: Floats, index: pd.Index) -> NewRows:
        """Coded rows, of which any with a NaN is incomplete."""
        complete = np.asarray(~np.isnan(values).any(axis=1))
        return cls(values[complete], index, complete)

    @classmethod
    def coded(cls, values: Floats, index: pd.Index | None = None) -> NewRows:
        """Coded rows that are all complete, such as a plot's grid."""
        index = pd.RangeIndex(len(values)) if index is None else index
        return cls(values, index, np.ones(len(values), dtype=bool))

    def pad(self, results: np.ndarray, filler: object = np.nan) -> np.ndarray:
        """Results for the complete rows, with `filler` in the place of each other row."""
        if len(results) == len(self.index):
            return results.copy()
        padded = np.full((len(self.index), *results.shape[1:]), filler)
        padded[self.complete] = results
        return padded

    def series(self, compute: Callable[[Floats], Floats]) -> pd.Series:
        """A number for each row. `compute` is called on the complete ones, if there are any."""
        results = compute(self.values) if len(self.values) else np.empty(0)
        return pd.Series(self.pad(results), self.index, copy=False)

    def frame(self, compute: Callable[[Floats], Floats], columns: pd.Index) -> pd.DataFrame:
        """As `series`, with a number for each of these columns."""
        results = compute(self.values) if len(self.values) else np.empty((0, len(columns)))
        return pd.DataFrame(self.pad(results), self.index, columns, copy=False)
