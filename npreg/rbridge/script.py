"""A script that reproduces a fit in R."""

import os
from typing import Any

import pandas as pd

from npreg.data import Variable
from npreg.data.expressions import Expression, parse_expression
from npreg.fitting.fit import Fit
from npreg.rbridge.call import NpCall, RColumn, np_call, r_labels
from npreg.rbridge.source import r_literal, r_term
from npreg.results.base import Results, fit_of


def r_script(results: Results[Fit], data_path: str | os.PathLike[str] | None = None) -> str:
    """R source that leaves the sample in `data`, the bandwidths in `bw` and np's fit in `fit`."""
    call = np_call(results)
    if data_path is None:
        data = _data_frame("data", {name: _embedded(c) for name, c in call.frame().items()})
    else:
        data = _from_file(call, fit_of(results).dataset.frame, os.fspath(data_path))
    heading = "# Written by npreg, for np 0.60-20.\nlibrary(np)\noptions(np.messages = FALSE)"
    show = "invisible(lapply(fit, summary))" if call.is_list else "summary(fit)"
    return f"{heading}\n\n{data}\n\n{call.code()}\n{show}\n"


def _data_frame(target: str, columns: dict[str, str]) -> str:
    """Names are set apart from the call, where `check.names` or `row.names` would be options."""
    listed = ",\n  ".join(columns.values())
    return f"{target} <- list2DF(setNames(list(\n  {listed}\n), {r_literal(list(columns))}))"


def _embedded(column: pd.Series) -> str:
    if column.dtype != "category":
        return r_literal(column.to_numpy())
    labels = column.cat.categories.tolist()
    codes = r_literal(column.cat.codes.to_numpy(int) + 1)
    return _factor(codes, f"1:{len(labels)}", labels, column.cat.ordered)


def _factor(values: str, levels: str, labels: list[str], ordered: bool) -> str:
    function = "ordered" if ordered else "factor"
    return f"{function}({values},\n    levels = {levels}, labels = {r_literal(labels)})"


def _from_file(call: NpCall, sources: pd.DataFrame, path: str) -> str:
    """Read the caller's table as text, type its columns as here, and compute the terms."""
    used = dict.fromkeys(
        name for column in call.columns for v in column.block.variables for name in v.columns
    )
    if gapped := [name for name in used if sources[name].isna().any()]:
        raise ValueError(
            f"A term fills in the missing values of {gapped}, which the script cannot repeat. "
            "Leave out data_path= so that it holds the terms' values."
        )
    return "\n".join(
        [
            f'csv <- read.csv({r_literal(path)}, colClasses = "character", check.names = FALSE,',
            '  na.strings = character(), encoding = "UTF-8")',
            _data_frame("rows", {name: _typed(name, sources[name]) for name in used}),
            "rows <- na.omit(rows)",
            f"stopifnot(nrow(rows) == {len(sources)})  # as many as npreg used",
            _data_frame("data", {column.name: _computed(column) for column in call.columns}),
        ]
    )


def _typed(name: str, column: pd.Series) -> str:
    text, labels = f"csv[[{r_literal(name)}]]", _csv_values(column.unique().tolist())
    if isinstance(labels[0], str):
        return f"as.character(factor({text}, levels = {r_literal(sorted(labels))}))"
    return f"as.logical({text})" if isinstance(labels[0], bool) else f"as.numeric({text})"


def _csv_values(labels: Any) -> list[Any]:
    """Numbers and truth values as they are, and other labels as pandas writes them."""
    series = pd.Series(list(labels))
    return (series if pd.api.types.is_numeric_dtype(series) else series.astype(str)).tolist()


def _computed(column: RColumn) -> str:
    if (variable := column.variable) and variable.levels:
        levels = r_literal(_csv_values(variable.levels))
        return _factor(_term(variable), levels, r_labels(variable), variable.kind == "ordered")
    pieces = []
    for j, at in column.factors:
        variable = column.block.variables[j]
        level = variable.event if at is None else _csv_values(variable.levels)[at]
        if level == "True":
            pieces.append(f"as.logical({_term(variable)})")
        elif level is None:
            pieces.append(_term(variable))
        else:
            pieces.append(f"({_term(variable)} == {r_literal(level)})")
    return f"as.numeric({' * '.join(pieces)})"


def _term(variable: Variable) -> str:
    name, columns = variable.name, variable.columns
    term = Expression(name, columns) if (name,) == columns else parse_expression(name, columns)
    source = r_term(term, lambda column: f"rows[[{r_literal(column)}]]")
    if source is None:
        raise ValueError(
            f"The term {name} has no translation into R. Add it to the table as a column, or "
            "leave out data_path= so that the script holds its values."
        )
    return source
