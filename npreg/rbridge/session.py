"""The embedded R: starting it, running code in it, and carrying tables both ways."""

import importlib
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import suggestion

_INSTALL = (
    "npreg.rbridge needs R, its package np, and rpy2. With conda, "
    "`conda install -c conda-forge r-np=0.60_20 rpy2` installs all three. Or install R, run "
    "install.packages('np') in it, and then `pip install 'npreg[r]'`."
)
_DATA_PACKAGES = ("np", "MASS", "datasets")

_RUN = """
function(code, values) {
    before <- options(np.messages = FALSE)
    on.exit(options(before))
    eval(parse(text = code), list2env(values, parent = globalenv()))
}
"""


@cache
def _start() -> tuple[Any, Any]:
    try:
        robjects = importlib.import_module("rpy2.robjects")
        robjects.r("suppressPackageStartupMessages(library(np))")
    except Exception as error:  # which one depends on what is absent
        raise ImportError(f"{_INSTALL} The cause was: {error}") from error
    return robjects, robjects.r(_RUN)


def run_r(code: str, **values: Any) -> Any:
    """Evaluate R code with np loaded, in a new environment that holds `values`.

    Parameters
    ----------
    code
        R source. Its last expression gives the result.
    **values
        Tables, arrays, numbers, text or rpy2 objects, under the names that the code uses.

    Returns
    -------
    object
        An rpy2 object.

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> tuple(run_r("npudensbw(dat = x)", x=[1.0, 2.0, 4.0, 5.0]).rclass)  # doctest: +SKIP
    ('bandwidth',)
    """
    robjects, run = _start()
    with robjects.default_converter.context():  # whatever conversions the caller has switched on
        converted = {name: _to_r(value, robjects) for name, value in values.items()}
        return run(code, robjects.ListVector(converted))


def r_value(code: str, **values: Any) -> Any:
    """As `run_r`, with the result converted to Python.

    Parameters
    ----------
    code
        R source. Its last expression gives the result.
    **values
        Tables, arrays, numbers, text or rpy2 objects, under the names that the code uses.

    Returns
    -------
    object
        An array, a DataFrame, or a list or dict of those.

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> r_value("cumsum(x)", x=[1.0, 2.0])  # doctest: +SKIP
    array([1., 3.])
    """
    return _from_r(run_r(code, **values))


def is_r_object(value: Any) -> bool:
    interface = sys.modules.get("rpy2.rinterface")
    return interface is not None and isinstance(value, interface.Sexp)


def load_dataset(name: str, package: str | None = None) -> pd.DataFrame:
    """A data set of R's np, MASS or datasets, with factors as Categoricals in R's level order.

    Parameters
    ----------
    name
        For example "wage1", "cps71", "oecdpanel", "Italy", "birthwt" or "faithful".
    package
        Another R package to look in.

    Returns
    -------
    DataFrame
        The data set.

    References
    ----------
    Hayfield and Racine (2008), Nonparametric econometrics: the np package, *Journal of Statistical
    Software* 27.

    Examples
    --------
    >>> load_dataset("cps71").shape  # doctest: +SKIP
    (205, 2)
    """
    packages = [package] if package else list(_DATA_PACKAGES)
    installed = "packages[nzchar(sapply(packages, function(p) system.file(package = p)))]"
    found = r_value(installed, packages=packages).tolist()
    if not found:
        raise ValueError(f"package={package!r} is not installed in R.")
    for each in found:
        items = r_value('data(package = each)$results[, "Item"]', each=each)
        for item in items:
            inner, _, file = item.rstrip(")").partition(" (")  # "object (file)" or "object"
            if inner == name:
                load = "data(list = file, package = each, envir = environment()); get(name)"
                table = run_r(load, file=file or name, each=each, name=name)
                return r_value("as.data.frame(table)", table=table)
    known = r_value('data(package = found)$results[, "Item"]', found=found)
    raise ValueError(f"R has no data set {name!r} in {', '.join(found)}.{suggestion(name, known)}")


def _to_r(value: Any, robjects: Any) -> Any:
    if is_r_object(value):
        return value
    if isinstance(value, pd.DataFrame):
        columns = {str(name): _to_r(column, robjects) for name, column in value.items()}
        return robjects.r["list2DF"](robjects.ListVector(columns))
    if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype):
        factor = pd.Categorical(value)
        return robjects.r["factor"](
            robjects.IntVector(factor.codes.tolist()),
            levels=robjects.IntVector(range(len(factor.categories))),
            labels=robjects.StrVector(list(map(str, factor.categories))),
            ordered=bool(factor.ordered),
        )
    array = np.atleast_1d(value)
    if array.dtype.kind == "U":  # NumPy would spell a NaN among text as "nan"
        array = np.array(value, dtype=object, ndmin=1)
    result = _vector(array.ravel(order="F"), robjects)
    return result if array.ndim == 1 else robjects.r["matrix"](result, nrow=len(array))


def _vector(values: np.ndarray, robjects: Any) -> Any:
    """Truth values, numbers or text, with R's NA for each of pandas' kinds of missing value."""
    if values.dtype != object:
        vector = robjects.BoolVector if values.dtype == bool else robjects.FloatVector
        return vector(values.tolist())
    missing = pd.isna(values)
    kind = pd.api.types.infer_dtype(values[~missing])
    convert: type
    if kind == "boolean":
        vector, convert, absent = robjects.BoolVector, bool, robjects.NA_Logical
    elif kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        vector, convert, absent = robjects.FloatVector, float, robjects.NA_Real
    else:
        vector, convert, absent = robjects.StrVector, str, robjects.NA_Character
    return vector([absent if gap else convert(v) for v, gap in zip(values, missing, strict=True)])


def _from_r(value: Any) -> Any:
    if (kind := value.typeof.name) == "NILSXP":
        return None
    classes, attributes = tuple(value.rclass), {}
    for name in ("names", "levels", "dim"):
        with suppress(LookupError):
            attributes[name] = value.do_slot(name)
    if kind == "VECSXP":
        with _start()[0].default_converter.context():
            items = [_from_r(item) for item in value]
        if "names" not in attributes:
            return items
        named = dict(zip(attributes["names"], items, strict=True))
        return pd.DataFrame(named) if "data.frame" in classes else named
    shape = tuple(attributes.get("dim", [-1]))
    if kind == "STRSXP":
        absent = _start()[0].NA_Character
        texts = [None if text is absent else text for text in value]
        return np.array(texts, dtype=object).reshape(shape, order="F")
    array = np.array(value.memoryview() if len(value) else []).ravel(order="F")
    absent = array == np.iinfo(np.int32).min  # NA, in integers and logicals
    if "factor" in classes:
        codes = np.where(absent, 0, array) - 1
        return pd.Categorical.from_codes(codes, list(attributes["levels"]), "ordered" in classes)
    if kind != "REALSXP":
        whole = array.astype(bool if kind == "LGLSXP" else np.int64)
        array = np.where(absent, np.nan, array) if absent.any() else whole
    return array.reshape(shape, order="F")
