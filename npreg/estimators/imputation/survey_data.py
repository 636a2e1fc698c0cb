"""A table read as a survey with nonresponse: its covariates, design and domains."""

from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, Ints
from npreg.data import Block, Dataset, as_frame, build_dataset, grouping
from npreg.estimators.imputation.estimator import Survey

MAX_TOTAL_LEVELS = 500


class Domains:
    """The combinations of the `by` columns that occur on the rows in use."""

    def __init__(self, block: Block, used: Bools) -> None:
        self.block = block
        self.cells = pd.MultiIndex.from_arrays(block.values[used].T).unique().sort_values()
        labels = block.decode(self.cells.to_frame().to_numpy()).itertuples(index=False)
        self.names = [":".join(map("{}[{}]".format, block.names, cell)) for cell in labels]

    def codes(self, values: Floats) -> Ints:
        """Each row's domain. Any other combination gets one further code."""
        found = self.cells.get_indexer(pd.MultiIndex.from_arrays(values.T))
        return np.where(found < 0, len(self.names), found)


class SurveyData:
    """`survey` holds the rows of positive weight, and `x` the covariates of every row."""

    def __init__(self, formula: str, data: Any, weights: Any, cluster: Any, by: Any) -> None:
        by = _keys(by, data)
        self.dataset = dataset = build_dataset(
            formula,
            data,
            response="incomplete",
            weights=weights,
            cluster=cluster,
            extra=[key for key in by if isinstance(key, str)],
            allow_constant=True,
        )
        self.block, self.y = dataset.parts[0], dataset.response.values[:, 0]
        self.used = used = dataset.weights > 0
        self.x = self._placed(self.block.values)
        levels = [len(v.levels) * (v.kind == "unordered") for v in self.block.variables]
        self.domains: Domains | None = None
        self.domain_codes: Ints | None = None
        self.added_domains: Domains | None = None
        self._by_names_columns = all(isinstance(key, str) for key in by)
        if by:
            self.domains = Domains(grouping(_key_columns(dataset, by)), used)
            codes = self.domains.codes(self.domains.block.values)
            self.domain_codes = codes[used]
            if not _has_dummies_for(self.x[used], levels, self.domain_codes):
                self.added_domains, self.x = self.domains, np.column_stack([self.x, codes])
                levels.append(len(self.domains.names) + 1)
        clusters = None if dataset.clusters is None else pd.factorize(dataset.clusters[used])[0]
        shares = dataset.weights[used] / dataset.weights[used].mean()
        self.survey = Survey(self.x[used], np.array(levels, int), self.y[used], shares, clusters)
        self._check_sizes()

    def _placed(self, values: Floats) -> Floats:
        """Covariates with ordered levels at their positions on a line."""
        x = values.copy()
        for j, variable in enumerate(self.block.variables):
            if variable.kind == "ordered":
                x[:, j] = np.interp(x[:, j], range(len(variable.levels)), variable.positions)
        return x

    def _check_sizes(self) -> None:
        survey = self.survey
        total = survey.levels.sum() - (self.added_domains is not None)
        if total > MAX_TOTAL_LEVELS:
            raise ValueError(
                f"The factors and domains have {total:,} levels in all; the limit is "
                f"{MAX_TOTAL_LEVELS}. Merge levels, or pass the finest factor as cluster=."
            )
        what = "respondents" if survey.clusters is None else "clusters with respondents"
        if (count := len(pd.unique(survey.design.unit_of_row[survey.responded]))) < 2:
            raise ValueError(f"Too few {what}: {count}, and a variance needs at least 2.")
        sizes = survey.degrees_of_freedom(self.domain_codes)[1:] + 1
        if self.domains is not None and sizes.min() < 2:
            raise ValueError(
                f"Too few {what} in the domain {self.domains.names[sizes.argmin()]}: "
                f"{sizes.min():.0f}, and a variance needs at least 2. Merge it with another domain."
            )

    def encode(self, new: Any) -> tuple[Floats, pd.Index]:
        """New rows as covariates, with NaN in any row that is incomplete."""
        values, index = self.block.encode(new)
        x = self._placed(values)
        if self.added_domains is not None:
            if not self._by_names_columns:
                raise ValueError(
                    "New rows do not show their domain, since by= was not a column of the table. "
                    "Add it as a column, and give by= its name."
                )
            cells = self.added_domains.block.encode(new)[0]
            codes = np.where(np.isnan(cells[:, 0]), np.nan, self.added_domains.codes(cells))
            x = np.column_stack([x, codes])
        return x, index


def _keys(by: Any, data: Any) -> list[Any]:
    """`by` as a list of column names and arrays. A column passed as a Series goes by its name."""
    keys = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if not all(isinstance(key, str) or np.ndim(key) == 1 for key in keys):
        raise TypeError("by must be a column name, a Series or an array, or a list of them.")
    return [key.name if _is_column(key, data) else key for key in keys]


def _is_column(key: Any, data: Any) -> bool:
    if not (isinstance(key, pd.Series) and isinstance(key.name, str)):
        return False
    return key.equals(as_frame(data).get(key.name))


def _key_columns(dataset: Dataset, keys: list[Any]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for key in keys:
        column = dataset.aligned(key, "by")
        name = "group" if column.name is None else str(column.name)
        if (absent := column.isna().to_numpy()).any():
            raise ValueError(
                f"{name!r} is missing in {absent.sum()} of {len(absent)} rows, first at row "
                f"{column.index[absent].tolist()[0]!r}, and only the response may be. Fill in or "
                "remove those rows."
            )
        if name in columns and not columns[name].equals(column.array):
            raise ValueError(f"by has two different keys named {name!r}. Rename one.")
        columns[name] = column.array
    return pd.DataFrame(columns)


def _has_dummies_for(x: Floats, levels: list[int], domains: Ints) -> bool:
    """Whether some factor or two-valued covariate determines the domain."""
    for column, is_factor in zip(x.T, levels, strict=True):
        codes, distinct = pd.factorize(column)
        pairs = pd.unique(codes * (domains.max() + 1) + domains)
        if (is_factor or len(distinct) == 2) and len(pairs) == len(distinct):
            return True
    return False
