"""Fits carried to np and back."""

import ast
import os
import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import npreg
from npreg.data import as_frame
from npreg.data.columns import number
from npreg.data.expressions import Expression
from npreg.data.formulas import parse_formula
from npreg.data.tables import no_column
from npreg.fitting.fit import Fit
from npreg.rbridge.call import np_call, sided, smoothed_variables
from npreg.rbridge.counterparts import BY_R_CLASS, COUNTERPARTS
from npreg.rbridge.session import is_r_object, r_value, run_r
from npreg.rbridge.source import r_name, r_term
from npreg.results.base import Results, fit_of

_DESCRIBE = """
bw <- if (grepl("bandwidth$", class(object)[1])) object else
    if (is.null(object[["bws"]])) object[["bw"]] else object[["bws"]]
side <- function(names, info) lapply(seq_along(names), function(j) list(
    name = names[j], labels = info$all.lev[[j]], positions = info$all.dlev[[j]],
    used = info$all.lev[[j]] %in% info$all.ulev[[j]],
    kind = if (info$icon[j]) "continuous" else if (info$iord[j]) "ordered" else "unordered"))
list(
    sides = list(side(bw[["ynames"]], bw$ydati), side(bw$xnames, bw$xdati),
                 side(bw[["znames"]], bw$zdati)),
    bws = if (inherits(bw, "plbandwidth")) do.call(rbind, bw$bandwidth) else
        unlist(c(bw$bandwidth["y"], bw$bandwidth[names(bw$bandwidth) != "y"])),
    beta = bw[["beta"]], tau = object[["tau"]], nobs = bw$nobs,
    backfitted = !is.null(bw[["bw.fitted"]]),
    formula = c(attr(object, "npreg.formula"), attr(bw, "npreg.formula")),
    options = unclass(bw)[grep("^([cuo][xy]?ker(type|order)|type|regtype|method)$", names(bw))])
"""
_IS_QUANTILE_LIST = """
identical(class(object), "list") && length(object) > 0 && all(sapply(object, function(each)
    inherits(each, "qregression") && identical(each$bws$bandwidth, object[[1]]$bws$bandwidth)))
"""
_LINEAR = [name for name, row in COUNTERPARTS.items() if row.family == "linear"]

Description = dict[str, Any]


def to_r(fit: Results[Fit]) -> Any:
    """np's fitted object for the same model, at the same bandwidths.

    The object carries its data, so `predict`, `plot` and `saveRDS` work on it in R. Several
    quantiles give a list of fits. A model that np cannot express is a ValueError.

    Parameters
    ----------
    fit
        The results of an estimator that np also has.

    Returns
    -------
    object
        An rpy2 object, which `r_value` and `run_r` take.

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> fit = npreg.npreg("logwage ~ age", load_dataset("cps71"), bws=[2])  # doctest: +SKIP
    >>> r_value("fit$R2", fit=to_r(fit)).round(2)  # doctest: +SKIP
    array([0.31])
    """
    call = np_call(fit)
    return run_r(f"suppressWarnings({{\n{call.code()}\n}})\nfit", data=call.frame())


def from_r(source: Any, data: Any, formula: str | None = None) -> Results[Fit]:
    """npreg's fit at the bandwidths, kernels and formula of an np bandwidth object or fit.

    Parameters
    ----------
    source
        An rpy2 object, or the path of a file written by `saveRDS`.
    data
        The table that np used. Columns take the kinds and the level order that they had in R.
    formula
        The model's variables in np's order, if their names in R are not those in `data`.

    Returns
    -------
    Results
        The results of the estimator of the same name.

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> data = load_dataset("cps71")  # doctest: +SKIP
    >>> from_r(run_r("npregbw(logwage ~ age, data = d)", d=data), data).nobs  # doctest: +SKIP
    205
    """
    estimator, model = _describe(source)
    data = as_frame(data).rename(columns=str)
    exported = model["formula"] is not None
    text = formula or (model["formula"][0] if exported else _formula(estimator, model, data))
    try:
        parts = parse_formula(text, tuple(data.columns), (), estimator in _LINEAR)
    except ValueError as error:
        raise ValueError(f"{error} Give np's model in npreg's spelling, as formula=.") from None
    terms = [term for part in parts for term in part.variables]
    if formula is None:
        _check_only_arithmetic(terms)
    sources = [column for term in terms for column in term.columns]
    for i, (part, side) in enumerate(zip(parts, model["sides"], strict=False)):
        if estimator in _LINEAR and i == 1 and (exported or formula):
            continue  # dummies and interactions do not match np's columns one to one
        for term, variable in zip(part.variables, side, strict=False):
            if term.is_column and (term.kind is None or sources.count(term.columns[0]) == 1):
                data[term.columns[0]] = _recast(_column(data, term.columns[0]), variable)
    options = _options(estimator, model)
    method, estimate = options.pop("bwmethod", None), partial(getattr(npreg, estimator), text, data)
    fit = estimate(**options, guards=False)
    if method is not None:  # the criterion by which np chose them goes with the bandwidths
        fit = estimate(**options | {"bws": replace(fit.bandwidth, method=method)}, guards=False)
    _check_same_model(fit, model)
    return fit


def _describe(source: Any) -> tuple[str, Description]:
    if not is_r_object(source):
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                "source must be an np object from rpy2 or the path of an .rds file, not "
                f"{type(source).__name__}."
            )
        if not os.path.isfile(path := os.path.expanduser(source)):
            raise FileNotFoundError(f"There is no file {path!r}.")
        source = run_r("tryCatch(readRDS(path), error = identity)", path=path)
        if "error" in source.rclass:
            raise ValueError(f"R cannot read {path!r}. Write it with saveRDS(), not save().")
    if r_value(_IS_QUANTILE_LIST, object=source).item():
        estimator, model = _describe(run_r("object[[1]]", object=source))
        return estimator, model | {"tau": r_value('sapply(object, "[[", "tau")', object=source)}
    if (kind := source.rclass[0]) not in BY_R_CLASS:
        raise TypeError(f"source must be a bandwidth object or fit of np, not an R {kind!r}.")
    model = r_value(_DESCRIBE, object=source)
    for side in model["sides"]:
        for variable in side:
            variable.update(name=variable["name"].item(), kind=variable["kind"].item())
    return BY_R_CLASS[kind].name, model


def _formula(estimator: str, model: Description, data: pd.DataFrame) -> str:
    sides = [[_term(v["name"], tuple(data.columns)) for v in side] for side in model["sides"]]
    for j, variable in enumerate(model["sides"][1] if estimator in _LINEAR else ()):
        if variable["kind"] == "continuous":
            continue
        if estimator == "npscoef" or np.diff(variable["positions"]).tolist() != [1]:
            # np enters a factor as one column of level codes, where npreg would make dummies.
            name = re.sub(r"^(as\.)?(factor|ordered)\(([\w.]+)\)$", r"\3", sides[1][j])
            levels = _levels(_column(data, name.strip("`")), variable)
            codes = (f"{code:g} * ({name} == {level!r})" for level, code in levels.items())
            sides[1][j] = f"I({' + '.join(codes)})"
    left, *right = (" + ".join(side) for side in sides)
    return f"{left} ~ {' | '.join(filter(None, right))}".strip()


def _term(name: str, columns: tuple[str, ...]) -> str:
    """The column behind a name in R, which may have read `hourly wage` as hourly.wage."""
    bare = r_name(re.sub(r"^[\w.]+\$", "", name.strip("`")))  # wage1$educ is educ
    alike = [name] if name in columns else [each for each in columns if r_name(each) == bare]
    if len(alike) == 1:
        return alike[0] if alike[0].isidentifier() else f"`{alike[0]}`"
    if "(" in name:
        return name
    raise ValueError(f"{no_column(name, columns)} Or name np's variables with formula=.")


def _check_only_arithmetic(terms: list[Expression]) -> None:
    """A formula from a file is someone else's text, so it may not call just any Python."""
    for term in terms:
        try:
            ast.literal_eval(re.sub(r"^c\((.*)\)$", r"[\1]", term.levels or "[]"))
            plain = r_term(term) is not None
        except (ValueError, SyntaxError):
            plain = False
        if not plain:
            raise ValueError(
                f"The term {term.name} is more than arithmetic, so from_r does not evaluate it. "
                "Write the model's formula in Python, and pass it as formula=."
            )


def _column(data: pd.DataFrame, name: str) -> pd.Series:
    if name not in data.columns:
        raise no_column(name, tuple(data.columns))
    return data[name]


def _recast(column: pd.Series, variable: Description) -> Any:
    """The column with the kind, and the order of levels, that it had in R."""
    if variable["kind"] != "continuous":
        levels = pd.Index(list(_levels(column, variable)))
        return pd.Categorical(column.astype(object), levels, variable["kind"] == "ordered")
    values = column.dropna().unique().tolist()
    spelled = not pd.api.types.is_any_real_numeric_dtype(column) and None not in map(number, values)
    return column.astype(float) if spelled else column


def _levels(column: pd.Series, variable: Description) -> dict[Any, float]:
    """The column's own labels in R's order, each with the number that np gives it."""
    labels = variable["labels"].tolist()
    bare = [re.sub(r"^\d+: ", "", label) for label in labels]  # undoes r_labels
    numbers = [number(label) for label in bare]
    ranks = {}
    for value in column.dropna().unique().tolist():
        spellings: list[tuple[Any, list]] = [
            (str(value), labels),
            (str(value), bare),
            (number(value), numbers),
        ]
        if isinstance(value, bool):
            spellings.append((str(value).upper(), labels))
        found = [among.index(key) for key, among in spellings if key is not None and key in among]
        if not found:
            raise ValueError(
                f"{column.name!r} holds {value!r}, but its levels in R are "
                f"{', '.join(map(repr, labels))}. Pass the table that np used."
            )
        ranks[value] = found[0]
    return {
        value: variable["positions"][ranks[value]] for value in sorted(ranks, key=ranks.__getitem__)
    }


def _options(estimator: str, model: Description) -> dict[str, Any]:
    """The keywords that give np's model, with its bandwidths, to our estimator."""
    given = {name: value.item() for name, value in model["options"].items()}
    if model["backfitted"].item():
        raise ValueError("npreg has no backfitted npscoef. Refit in R with cv.iterate = FALSE.")
    left, first, second = model["sides"]
    sides = {"x": first, "y": left} if "cxkertype" in given else {"": second or first}
    options: dict[str, Any] = {"bws": model["bws"], "bwtype": given["type"]}
    for name in ("ckertype", "ckerorder", "ukertype", "okertype"):
        chosen = {
            given[sided(name, side)]
            for side, variables in sides.items()
            for kind in (["c"] if estimator == "npindex" else (v["kind"] for v in variables))
            if kind[0] == name[0]
        }
        if len(chosen) > 1:
            raise ValueError(f"npreg has one {name} for x and y, but np's are {sorted(chosen)}.")
        if chosen:
            options[name] = int(chosen.pop()) if name == "ckerorder" else chosen.pop()
    if options.get("ckertype") == "uniform":
        options["ckerorder"] = 2  # np ignores the order of this kernel
    if estimator in ("npreg", "npplreg"):
        options["regtype"] = given["regtype"]
    if estimator == "npindex":
        options |= {"method": given["method"], "beta": model["beta"], "bws": model["bws"].item()}
    elif given["method"].startswith("cv."):
        options["bwmethod"] = given["method"]
    if estimator == "npqreg":
        options["tau"] = model["tau"].squeeze().tolist()
    return options


def _check_same_model(results: Results[Fit], model: Description) -> None:
    call, fit = np_call(results), fit_of(results)
    call.check_neighbours()
    for ours, theirs in zip(call.sides, model["sides"], strict=False):
        if len(ours) != len(theirs):
            names = ", ".join(variable["name"] for variable in theirs)
            raise ValueError(f"The variables of {call.python_formula!r} are not np's: {names}.")
    theirs = model["sides"][2] or model["sides"][1]
    theirs = [*(model["sides"][0] if call.counterpart.family == "conditional" else ()), *theirs]
    for own, other in zip(smoothed_variables(call.estimator, fit.dataset), theirs, strict=False):
        if own.kind != other["kind"]:
            raise ValueError(f"{own.name!r} is {own.kind} here, but {other['kind']} in R.")
        if own.kind == "unordered" and len(own.levels) != len(other["labels"]):
            raise ValueError(
                f"{own.name!r} has {len(own.levels)} levels in the data and {len(other['labels'])} "
                "in R, where empty ones change the kernel. Refit in R after droplevels()."
            )
        if own.kind == "ordered" and not np.array_equal(
            np.diff(own.positions), np.diff(other["positions"][other["used"]])
        ):
            raise ValueError(
                f"np spaces the levels of {own.name!r} otherwise than npreg does. In R, label them "
                "with increasing integers, or with words and after droplevels(), and refit."
            )
    if results.nobs != (rows := model["nobs"].item()):
        message = f"np chose these bandwidths on {rows:.0f} rows, but the fit uses {results.nobs}."
        warnings.warn(message, stacklevel=3)
