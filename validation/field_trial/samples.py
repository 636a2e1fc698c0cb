"""A case's rows, cut down to size and split into those fitted and those held out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from validation.field_trial.cases import Case

SEED = 0
MOST_ROWS = 3200  # for models with regressors; a density of one variable takes every row
HELD_OUT_ONE_IN = 5
SPANS = 25  # a time series is held out in spans, of which it has this many


@dataclass(frozen=True)
class Sample:
    """The `whole` table, and the `train` and `test` parts of a subsample of it.

    `groups` gives each row of `whole` its panel unit, its span of time, or else its own number.
    A group is never divided, since rows of one group would give each other away.
    """

    case: Case
    whole: pd.DataFrame
    train: pd.DataFrame
    test: pd.DataFrame
    groups: pd.Series

    def count_groups(self, rows):
        return self.groups[rows.index].nunique()


def draw_sample(case):
    whole = case.load()
    groups = _groups(case, whole)
    shuffled = np.random.default_rng(SEED).permutation(groups.nunique())
    place = shuffled[groups]  # of each row's group, in a random order of the groups
    rows_so_far = np.cumsum(np.bincount(place))
    kept = rows_so_far[place] <= MOST_ROWS
    held_out = place % HELD_OUT_ONE_IN == 0
    train, test = whole[kept & ~held_out], whole[kept & held_out]
    for name in case.regressors:
        if not is_numeric_dtype(whole[name]):  # no model can predict at a level it has not seen
            test = test[test[name].isin(train[name])]
    return Sample(case, whole, train, test, groups)


def _groups(case, table):
    if case.unit:
        return table.groupby(case.unit).ngroup()
    rows = pd.Series(np.arange(len(table)))
    return rows * SPANS // len(table) if "time-series" in case.tags else rows


def typical_row(table):
    """The median of each numeric column and the commonest level of each other, as a dict."""
    return {
        name: column.median() if is_numeric_dtype(column) else column.mode().iloc[0]
        for name, column in table.items()
    }


def along(table, name, values):
    """Rows at which column `name` takes `values`, and the other columns are typical."""
    return pd.DataFrame(typical_row(table) | {name: np.asarray(values)})
