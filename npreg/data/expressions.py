"""The Python inside one term: which columns it reads, and how it is evaluated and replayed."""

import ast
import builtins
import copy
import importlib
import inspect
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Kind
from npreg.data.columns import Coded, Column, as_array, as_numbers, is_missing, read_column
from npreg.data.evaluation import MISSING, Cells, Evaluation, Grammar, NotByRowError, compiled
from npreg.data.tables import Table, column_name, no_column

QUOTED_TEXT = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_JOINERS = "\u200c\u200d"  # invisible, and part of ordinary words in Persian and Indic scripts
_R_SPELLINGS = {
    "as.factor": "factor",
    "as.ordered": "ordered",
    "is.na": "pd.isna",
    "TRUE": "True",
    "FALSE": "False",
    "NA": "np.nan",
}
_KINDS: dict[str, Kind] = {"C": "unordered", "factor": "unordered", "ordered": "ordered"}
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "asinh", "floor")},
    "np": np,
    "pd": pd,
    "I": lambda x: x,
    "c": lambda *items: list(items),
    "ifelse": np.where,
    "_operand": lambda x: x.astype(float) if pd.api.types.is_bool_dtype(np.asarray(x)) else x,
}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Expression:
    """A parsed term. In `source`, column i is called `_i`, whatever its real name."""

    name: str
    columns: tuple[str, ...]
    source: str = "_0"
    kind: Kind | None = None  # as declared by C() or ordered() around the source
    levels: str | None = None  # the source of their levels= argument
    outside: tuple[str, ...] = ()  # names that are neither columns nor ours
    operands: tuple[str, ...] = ()  # columns compared or computed with as they stand

    @property
    def is_column(self) -> bool:
        return self.source == "_0"


def parse_expression(text: str, names: tuple[str, ...]) -> Expression:
    source, columns = _with_aliases(text, names)
    try:
        tree = ast.parse(source.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(
            f"The term {text} is not valid Python. Put unusual column names in `backticks`."
        ) from None
    aliases = {f"_{i}": column for i, column in enumerate(columns)}
    nodes = list(ast.walk(tree))
    operands = [getattr(operand, "id", "") for node in nodes for operand in _operands(node, text)]
    words = [node for node in nodes if isinstance(node, ast.Name)]
    known = {word.id for word in words if isinstance(word.ctx, ast.Store)}
    known |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    known |= {*aliases, *_FUNCTIONS, "center", "scale"}
    kind = levels = None
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) and tree.func.id in _KINDS:
        if len(tree.args) != 1 or any(option.arg != "levels" for option in tree.keywords):
            raise ValueError(
                f"In {text}, write C(x) or ordered(x), with levels=[...] to set the order of "
                "the levels; the first is the reference."
            )
        words.remove(tree.func)
        levels = ast.unparse(tree.keywords[0].value) if tree.keywords else None
        kind, tree = _KINDS[tree.func.id], tree.args[0]
    for node in nodes:  # pandas would take True + True to be True, and -True to be False
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult):
            node.left = ast.Call(ast.Name("_operand"), [node.left], [])
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            node.operand = ast.Call(ast.Name("_operand"), [node.operand], [])
    outside = tuple(dict.fromkeys(word.id for word in words if word.id not in known))
    used = tuple(aliases[word] for word in operands if word in aliases)
    return Expression(text, columns, ast.unparse(tree), kind, levels, outside, used)


def name_characters(text: str) -> str:
    r"""A pattern for one character of a name in `text`.

    `\w` alone would cut a Hindi or Thai word at each of its vowel signs.
    """
    marks = {c for c in text if unicodedata.category(c).startswith("M") or c in _JOINERS}
    return rf"[\w.{''.join(sorted(marks))}]"


def _with_aliases(text: str, names: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Rename columns, so that `log.wage`, `lambda` or one called `scale` is plain Python."""
    columns: dict[str, str] = {}

    def alias(column: str) -> str:
        return columns.setdefault(column_name(column, names), f"_{len(columns)}")

    def rewrite(match: re.Match[str]) -> str:
        if match["quoted"] is not None:
            return alias(match["quoted"])
        if match["name"] is None:
            return match["text"] or "**"  # as text, ^ also takes the precedence it has in R
        name, call = match["name"], match["call"] or ""
        parts = name.split(".")
        longest = len(parts) - 1 if call else len(parts)  # what is called is not a column
        for stop in range(longest, 0, -1):
            head = ".".join(parts[:stop])
            if column_name(head, names) in names and not (head in ("np", "pd") and head != name):
                return alias(head) + name[len(head) :] + call
        return _R_SPELLINGS.get(name, name) + call

    inside = name_characters(text)
    word = (
        rf"(?P<text>{QUOTED_TEXT})|`(?P<quoted>[^`]*)`|\^"
        rf"|(?<!{inside})(?P<name>[^\W\d]{inside}*)(?P<call>\s*(?:\(|=(?!=)))?"
    )
    return re.sub(word, rewrite, text), tuple(columns)


def _operands(node: ast.AST, text: str) -> list[ast.expr]:
    """What a node computes with or compares; refuses code that would quietly mislead."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if not isinstance(node, ast.Compare):
        return []
    sides = [node.left, *node.comparators]
    if any(isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr) for side in sides):
        raise ValueError(f"In {text}, put each comparison in parentheses: (x > 0) & (z < 1).")
    return sides


class Transform:
    """An expression with the caller's names that it uses and what it learned from the sample."""

    def __init__(self, expression: Expression, table: Table) -> None:
        self.expression = expression
        self._values: dict[str, Any] = {}
        self._modules: dict[str, str] = {}  # by name, since modules do not pickle
        self._learned: dict[str, list[float]] = {}  # by the step that learned them
        self._dtypes: dict[str, Any] = {}
        for name in expression.outside:
            value = _from_caller(name, expression.name, table)
            if isinstance(value, ModuleType):
                self._modules[name] = value.__name__
            else:
                self._values[name] = value if callable(value) else copy.copy(value)
        if not expression.columns:
            raise ValueError(f"The term {expression.name} uses no column of the table.")
        self._aliases = {f"_{i}": column for i, column in enumerate(expression.columns)}
        self._grammar = Grammar(list(self._aliases), self._values)
        self._tree = ast.parse(expression.source, mode="eval").body
        # If not, the term is missing exactly where one of its columns is.
        self.handles_missing = not self._grammar.is_ordinary(self._tree)

    def __call__(self, columns: Mapping[str, Column]) -> Column:
        """The term's values, with gaps where it has none. The first call learns; others replay."""
        if self.expression.is_column:
            return columns[self.expression.columns[0]]
        return read_column(self._cells(columns, self._learned).with_nan(), self.expression.name)

    def missing(self, columns: Mapping[str, Column]) -> Bools:
        """The rows in which the term is missing, as opposed to undefined. Nothing is learned."""
        return self._cells(columns, copy.deepcopy(self._learned)).states == MISSING

    def declared_levels(self) -> list[Any] | None:
        if self.expression.levels is None:
            return None
        source = f"list({self.expression.levels})"
        with self._explained():
            return pd.Series(eval(compiled(source), self._scope({}, source))).tolist()

    def check_replays(self, columns: Mapping[str, Column], result: Column) -> None:
        """Refuse a term, such as x - x.mean(), whose value in one row depends on the others."""
        if self.expression.is_column:
            return
        order = result.codes if isinstance(result, Coded) else result
        gaps = [is_missing(columns[name]) for name in self.expression.columns]
        filled = [gap.argmax() for gap in gaps if gap.any()]  # these give x.ffill() away
        for row in (order.argmin(), order.argmax(), *filled):
            try:
                alone = self({key: columns[key][[row]] for key in self.expression.columns})
                got, wanted = as_array(alone)[0], as_array(result[[row]])[0]
                if bool(got == wanted) or abs(got - wanted) <= 1e-9 * abs(wanted):
                    continue
            except (TypeError, ValueError):
                pass
            raise self._depends_on_other_rows()

    def _depends_on_other_rows(self) -> ValueError:
        return ValueError(
            f"The term {self.expression.name} depends on other rows, so it cannot be applied "
            "to new data. Use center(x) or scale(x), or add it to the table as a column."
        )

    def _cells(self, columns: Mapping[str, Column], learned: dict[str, list[float]]) -> Cells:
        inputs = {}
        for alias, name in self._aliases.items():
            absent = is_missing(columns[name])
            series = self._series(columns[name][~absent] if absent.any() else columns[name], name)
            inputs[alias] = Cells.spread(series, ~absent, absent * np.int8(MISSING))
        with self._explained():
            evaluation = Evaluation(self._grammar, inputs, partial(self._scope, learned))
            return evaluation.cells(self._tree)

    def _series(self, column: Column, name: str) -> pd.Series:
        """A complete column with the type that it had in the sample."""
        given_dtype = column.declared if isinstance(column, Coded) else "float"
        dtype = self._dtypes.setdefault(name, given_dtype)
        if isinstance(dtype, str):
            return pd.Series(as_numbers(column, name), copy=True)
        series = pd.Series(as_array(column))
        if dtype is None:
            return series
        codes = dtype.categories.get_indexer(series)
        if (codes < 0).any():
            raise ValueError(f"{name!r} has no level {series[codes.argmin()]!r} in the sample.")
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))

    def _scope(self, learned: dict[str, list[float]], step: str) -> dict[str, Any]:
        """The names that a step may use, with `center` and `scale` keeping to `learned`."""
        statistics = learned.setdefault(step, [])
        replayed = iter(statistics.copy())

        def learn(statistic: Any) -> float:
            value = next(replayed, None)
            if value is None:
                value = float(statistic())
                statistics.append(value)
            return value

        return {
            **_FUNCTIONS,
            "center": lambda x: x - learn(x.mean),
            "scale": lambda x: (x - learn(x.mean)) / learn(lambda: x.std(ddof=1)),
            **{name: importlib.import_module(path) for name, path in self._modules.items()},
            **self._values,
        }

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Name the term in any error that its code raises."""
        name = self.expression.name
        try:
            with np.errstate(all="ignore"):  # infinite results get a better message later
                yield
        except NotByRowError as error:
            if error.shape == ():  # a statistic, as in x.fillna(x.mean())
                raise self._depends_on_other_rows() from None
            raise ValueError(
                f"The term {name} must give one value for each row, not shape {error.shape}."
            ) from None
        except Exception as error:
            raise ValueError(f"The term {name} failed: {error}") from error


def _from_caller(name: str, term: str, table: Table) -> Any:
    """What a name means in the nearest calling frame outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    caller_scopes = [frame.f_locals, frame.f_globals] if frame else []
    for scope in (*caller_scopes, vars(builtins)):
        if name in scope:
            value = scope[name]
            shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
            if isinstance(shape, tuple) and shape[:1] == (len(table.index),):
                break  # an array never stands in for a column: new rows would not replace it
            return value
    if re.search(rf"\b{name}\s*\(", term):
        raise ValueError(
            f"The term {term} calls {name}(), which is not defined here. Define or import it, "
            "or add the term to the table as a column. Powers are written I(x**2)."
        )
    raise ValueError(f"In {term}: {no_column(name, table.names, table.index.names)}")
