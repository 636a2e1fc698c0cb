"""A term evaluated on columns with gaps, under R's rules for missing values.

pandas takes `nan > 0` to be False, so a term cannot simply be run on incomplete rows. It is cut
into steps instead. An ordinary step runs on the rows where all its inputs are present, and is
missing elsewhere. Only a choice (`ifelse`), `&` and `|`, and a call that is about missing values
(`fillna`) can have a value where an input has none.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from npreg.common import Bools
from npreg.data.columns import as_numbers, read_column

# A cell is undefined if present inputs give no value, as in log(-1). A step inherits the highest
# state among its inputs, so a row that is missing anyway raises no error.
PRESENT, UNDEFINED, MISSING = 0, 1, 2
States = NDArray[np.int8]

_TESTS_FOR_MISSING = {"isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_SKIPS_MISSING = {"isfinite", "combine_first", "fmax", "fmin", "ffill", "bfill", "interpolate"}
_SKIPS_MISSING |= {"nansum", "nanprod", "nanmean", "nanmedian", "nanmax", "nanmin"}
_MARKS_MISSING = {"replace", "to_numeric"}  # their NaN is meant, as in x.replace(-9, np.nan)
_STACKS = {"array", "column_stack", "concat", "stack", "vstack"}
_SCOPES = (ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_NAN = ast.Constant(None)


class NotByRowError(ValueError):
    """Some step of a term gave this shape, and not one value for each row."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.shape = shape


@dataclass(frozen=True)
class Cells:
    """A value and a state for each row. Cells that are not present hold an arbitrary filler.

    Unlike NaN, a filler keeps integers and truth values in their own type.
    """

    values: pd.Series
    states: States

    @classmethod
    def spread(cls, values: pd.Series, rows: Bools, states: States) -> "Cells":
        """Cells from the `values` of the chosen `rows` alone."""
        if not rows.any():
            return cls(pd.Series(np.full(len(rows), np.nan)), states)
        if not rows.all():
            values = values.take(np.maximum(np.cumsum(rows) - 1, 0)).reset_index(drop=True)
        return cls(values, states)

    @property
    def present(self) -> Bools:
        return self.states == PRESENT

    def at(self, rows: Bools) -> pd.Series:
        return self.values if rows.all() else self.values[rows].reset_index(drop=True)

    def with_nan(self) -> pd.Series:
        return self.values if self.present.all() else self.values.where(self.present)

    def is_true(self, name: str) -> Bools:
        """Where a condition holds. Text is refused, since NumPy would take "no" for true."""
        truth = np.zeros(len(self.states), dtype=bool)
        truth[self.present] = as_numbers(read_column(self.at(self.present), name), name) != 0
        return truth


class Grammar:
    """Tells the steps of a term apart, given the names of its columns and of the caller's."""

    def __init__(self, columns: Sequence[str], outside: Mapping[str, Any]) -> None:
        self._columns = set(columns)
        self._tests = _TESTS_FOR_MISSING | {
            name
            for name, value in outside.items()
            if inspect.isfunction(value) and _TESTS_FOR_MISSING & set(value.__code__.co_names)
        }

    def has_column(self, node: ast.AST) -> bool:
        return bool(_names(node) & self._columns)

    def is_ordinary(self, node: ast.AST) -> bool:
        """Whether the whole of this code is missing exactly where one of its columns is."""
        return not any(map(self.is_special, ast.walk(node)))

    def is_special(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call | ast.BinOp | ast.ListComp) or not self.has_column(node):
            return False
        return bool(self.choice(node) or self.connective(node) or self.sees_missing(node))

    def is_method(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and self.has_column(node.func)

    def choice(self, node: ast.AST) -> tuple[ast.expr, ast.expr, ast.expr] | None:
        """The condition and the two branches of `ifelse`, in any of its spellings."""
        if not isinstance(node, ast.Call):
            return None
        name, given = _called(node), [*node.args, *(option.value for option in node.keywords)]
        if name in ("where", "mask") and self.is_method(node):
            return _method_choice(node)
        if name == "fillna" and isinstance(node.func, ast.Attribute) and len(given) == 1:
            own = node.func.value
            return ast.Call(ast.Attribute(own, "notna"), [], []), own, given[0]
        if name in ("ifelse", "where") and len(node.args) == 3:
            return node.args[0], node.args[1], node.args[2]
        match name, given:
            case "select", [ast.List([test, *tests]), ast.List([first, *others]), *default]:
                if len(tests) != len(others):
                    return None
                if tests:
                    rest = ast.Call(node.func, [ast.List(tests), ast.List(others), *default], [])
                    return test, first, rest
                return test, first, default[0] if default else ast.Constant(0)
        return None

    def connective(self, node: ast.AST) -> tuple[bool, ast.expr, ast.expr] | None:
        """For `&` or `|`: the truth value with which either side settles it, and the sides."""
        match node:
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as operator, right):
                settles = isinstance(operator, ast.BitOr)
            case ast.Call(_, [left, right], []) if _called(node) in ("logical_and", "logical_or"):
                settles = _called(node) == "logical_or"
            case _:
                return None
        # Against a constant, as in flags & 4, these are operations on bits.
        return (settles, left, right) if self.has_column(left) and self.has_column(right) else None

    def sees_missing(self, node: ast.AST) -> bool:
        """Whether this call is about missing values, or runs a function that tests for them."""
        if isinstance(node, ast.ListComp):
            return bool(_names(node) & self._tests)
        if not isinstance(node, ast.Call):
            return False
        functions = [given for given in node.args if not self.has_column(given)]
        return (
            _called(node) in self._tests | _SKIPS_MISSING
            or _marks_missing(node)
            or any(option.arg == "fill_value" for option in node.keywords)
            or any(_names(function) & self._tests for function in functions)
        )


class Evaluation:
    """One run of a term. `scope` gives the names, other than columns, for a step's source."""

    def __init__(
        self,
        grammar: Grammar,
        columns: Mapping[str, Cells],
        scope: Callable[[str], dict[str, Any]],
    ) -> None:
        self._grammar, self._columns, self._scope = grammar, columns, scope
        self._rows = len(next(iter(columns.values())).states)

    def cells(self, node: ast.expr) -> Cells:
        if isinstance(node, ast.Name) and node.id in self._columns:
            return self._columns[node.id]
        if not self._grammar.has_column(node):
            values = pd.Series(self._run(node, node, {}), pd.RangeIndex(self._rows))
            return Cells(values, _states(values.isna(), MISSING, PRESENT))
        if choice := self._grammar.choice(node):
            condition, yes, no = map(self.cells, choice)
            return _choose(condition, yes, no, as_method=self._grammar.is_method(node))
        if connective := self._grammar.connective(node):
            settles, left, right = connective
            return _connect(settles, self.cells(left), self.cells(right))
        if self._grammar.sees_missing(node):
            return self._on_all_rows(node)
        return self._on_complete_rows(node)

    def _on_complete_rows(self, node: ast.expr) -> Cells:
        step, inputs = self._cut(node, self._is_own_step)
        states = _highest(inputs)
        rows = states == PRESENT
        if not rows.any():
            return Cells.spread(pd.Series(), rows, states)
        undefined = np.zeros(np.count_nonzero(rows), dtype=bool)

        def compared(side: Any) -> Any:
            """Keep a comparison from turning the NaN of log(-1) into False."""
            if isinstance(side, pd.Series | np.ndarray) and side.shape == undefined.shape:
                undefined[np.asarray(pd.isna(side))] = True
            return side

        names = {name: cells.at(rows) for name, cells in inputs.items()}
        result = self._run(node, _watch_comparisons(step), {**names, "_compared": compared})
        values = _by_row(result, len(undefined))
        states[rows] = _states(undefined | values.isna().to_numpy(), UNDEFINED, PRESENT)
        return Cells.spread(values, rows, states)

    def _on_all_rows(self, node: ast.expr) -> Cells:
        is_input = self._is_argument if isinstance(node, ast.Call) else self._is_own_step
        step, inputs = self._cut(node, lambda part: part is not _function(node) and is_input(part))
        names = {name: cells.with_nan() for name, cells in inputs.items()}
        values = _by_row(self._run(node, step, names), self._rows)
        inherited = _highest(inputs)
        inherited[inherited == PRESENT] = MISSING if _marks_missing(node) else UNDEFINED
        present = values.notna().to_numpy()
        states = _states(present, PRESENT, inherited)
        return Cells.spread(values[present].reset_index(drop=True).infer_objects(), present, states)

    def _is_own_step(self, node: ast.AST) -> bool:
        # center(x) learns from every row that has x, whatever else the term lacks there.
        return self._grammar.is_special(node) or _called(node) in ("center", "scale")

    def _is_argument(self, node: ast.AST) -> bool:
        """Whether this is a column's worth of values, not a function or several columns."""
        if isinstance(node, ast.List | ast.Tuple | ast.Lambda | ast.GeneratorExp):
            return False
        return _called(node) not in _STACKS

    def _cut(
        self, node: ast.expr, is_input: Callable[[ast.AST], bool]
    ) -> tuple[ast.expr, dict[str, Cells]]:
        """The code of one step, with its inputs evaluated and replaced by names."""
        inputs: dict[str, Cells] = {}

        def replaced(part: Any) -> Any:
            if isinstance(part, list):
                return [replaced(item) for item in part]
            if not isinstance(part, ast.AST) or not self._grammar.has_column(part):
                return part
            if part is not node and isinstance(part, ast.expr) and is_input(part):
                name = f"_step{len(inputs)}"
                inputs[name] = self.cells(part)
                return ast.Name(name)
            if isinstance(part, (ast.Name, *_SCOPES)):  # code in a scope cannot run on its own
                used = _names(part) & self._columns.keys()
                inputs.update({name: self._columns[name] for name in used})
                return part
            return type(part)(**{name: replaced(field) for name, field in ast.iter_fields(part)})

        return replaced(node), inputs

    def _run(self, node: ast.expr, step: ast.expr, names: dict[str, Any]) -> Any:
        return eval(compiled(ast.unparse(step)), self._scope(ast.unparse(node)) | names)


@functools.lru_cache(maxsize=256)
def compiled(source: str) -> CodeType:
    return compile(source, "<formula>", "eval")


def _choose(condition: Cells, yes: Cells, no: Cells, as_method: bool) -> Cells:
    """Only the condition, and the branch that it picks, need to be present."""
    holds = condition.is_true("the condition")
    states = _states(condition.present, np.where(holds, yes.states, no.states), condition.states)
    if not (yes.present.any() and no.present.any()):
        return Cells(yes.values if yes.present.any() else no.values, states)
    if not as_method:
        return Cells(pd.Series(np.where(holds, yes.values, no.values)), states)
    if isinstance(no.values.dtype, pd.CategoricalDtype):
        return Cells(_replaced(no.values, holds, yes.values), states)
    return Cells(_replaced(yes.values, ~holds, no.values), states)


def _replaced(own: pd.Series, rows: Bools, other: pd.Series) -> pd.Series:
    """Unlike `np.where`, this keeps a Categorical's levels and their order."""
    if isinstance(own.dtype, pd.CategoricalDtype):
        other = other.astype(object).where(rows)
        if not own.cat.ordered:  # in an order, a new level would have no place
            labels = pd.Index(other.dropna().unique())
            own = own.cat.add_categories(labels.difference(own.cat.categories))
    elif not (own.dtype == other.dtype or (own.dtype.kind in "iuf" and other.dtype.kind in "iuf")):
        own = own.astype(object)
    return own.mask(rows, other).infer_objects()


def _connect(settles: bool, left: Cells, right: Cells) -> Cells:
    """Three-valued logic: False & missing is False, and True | missing is True."""
    settled = np.zeros(len(left.states), dtype=bool)
    for side in (left, right):
        settled |= side.present & (side.is_true("each side of & and |") == settles)
    states = _states(settled, PRESENT, np.maximum(left.states, right.states))
    return Cells(pd.Series(settled == settles), states)


def _states(condition: Any, where_true: Any, elsewhere: Any) -> States:
    return np.where(condition, where_true, elsewhere).astype(np.int8)


def _highest(inputs: Mapping[str, Cells]) -> States:
    return np.max([cells.states for cells in inputs.values()], axis=0)


def _by_row(result: Any, rows: int) -> pd.Series:
    if np.shape(result) != (rows,):
        raise NotByRowError(np.shape(result))
    index = pd.RangeIndex(rows)
    is_aligned = isinstance(result, pd.Series) and result.index.equals(index)
    return result if is_aligned else pd.Series(result, index)


def _watch_comparisons(step: ast.expr) -> ast.expr:
    def watched(side: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("_compared"), [side], [])

    step = ast.parse(ast.unparse(step), mode="eval").body  # a copy
    for node in ast.walk(step):
        if isinstance(node, ast.Compare):
            node.left = watched(node.left)
            node.comparators = [watched(side) for side in node.comparators]
    return step


@functools.lru_cache(maxsize=4096)  # asked of every node, each time that a term runs
def _names(node: ast.AST) -> frozenset[str]:
    """Every variable and attribute that some code names."""
    parts = list(ast.walk(node))
    variables = {part.id for part in parts if isinstance(part, ast.Name)}
    return frozenset(variables | {part.attr for part in parts if isinstance(part, ast.Attribute)})


def _function(node: ast.AST) -> ast.expr | None:
    return node.func if isinstance(node, ast.Call) else None


def _called(node: ast.AST) -> str | None:
    """The last name of the function or method that a node calls. `g.str.replace` has none."""
    match _function(node):
        case ast.Attribute(ast.Attribute(_, "str" | "dt" | "cat")):
            return None
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return None


def _method_choice(call: ast.Call) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    """`x.where(cond, other)` or `x.mask(cond, other)` as a condition and two branches."""
    given = dict(zip(("cond", "other"), call.args, strict=False))
    given |= {str(option.arg): option.value for option in call.keywords}
    if "cond" not in given or any(isinstance(value, ast.Lambda) for value in given.values()):
        return None
    assert isinstance(call.func, ast.Attribute)
    own, other = call.func.value, given.get("other", _NAN)
    return (given["cond"], own, other) if call.func.attr == "where" else (given["cond"], other, own)


def _marks_missing(node: ast.AST) -> bool:
    """Whether a call turns chosen values into missing ones."""
    match node:
        case ast.Call(ast.Attribute(_, "map"), [ast.Dict() as recoding]):
            return bool(_names(recoding) & {"nan", "NA"})
    return _called(node) in _MARKS_MISSING
