"""Values, names and formula terms written as R source, in which text is only ever data."""

import ast
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from npreg.data.expressions import Expression

_RESERVED = re.compile(
    r"if|else|repeat|while|function|for|in|next|break|TRUE|FALSE|NULL|Inf|NaN"
    r"|NA(_(integer|real|character|complex)_)?"
)
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"},
    **{ast.Mod: "%%", ast.FloorDiv: "%/%", ast.BitAnd: "&", ast.BitOr: "|"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.USub: "-", ast.UAdd: "+", ast.Invert: "!"},
}
_SAME = ("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "sin", "cos", "floor", "abs")
_FUNCTIONS = {
    **{name: f"{name}({{}})" for name in _SAME},
    **dict.fromkeys(("asinh", "arcsinh"), "asinh({})"),
    **dict.fromkeys(("ifelse", "where"), "ifelse({}, {}, {})"),
    **dict.fromkeys(("I", "_operand"), "{}"),
    "minimum": "pmin({}, {})",
    "maximum": "pmax({}, {})",
    "center": "drop(scale({}, scale = FALSE))",
    "scale": "drop(scale({}))",
}


def r_string(text: str) -> str:
    r"""A string literal in plain ASCII, which reads the same in every locale.

    Examples
    --------
    >>> print(r_string('Côte d"Or\n'))
    "C\U{f4}te d\"Or\U{a}"
    """
    if "\0" in text:
        raise ValueError(f"R's strings cannot hold the null character in {text!r}. Remove it.")
    quoted = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + re.sub(r"[^ -~]", lambda match: f"\\U{{{ord(match[0]):x}}}", quoted) + '"'


def r_literal(value: Any) -> str:
    """A truth value, number or string, or a vector or matrix of them."""
    if isinstance(value, str):
        return r_string(value)
    if isinstance(value, bool | np.bool_):
        return str(value).upper()
    if np.ndim(value) == 2:
        return f"rbind({', '.join(map(r_literal, value))})"
    if np.ndim(value) == 1:
        items = [r_literal(item) for item in value]
        lines = (", ".join(items[start : start + 8]) for start in range(0, len(items), 8))
        return "c(" + ",\n    ".join(lines) + ")"
    return repr(float(value)).removesuffix(".0").replace("inf", "Inf")


def r_name(text: str, dot: str = ".") -> str:
    """A name that needs no backticks, which np's formulas cannot read.

    It is much as `make.names` gives, with `dot` for each dot.
    """
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_]", dot, "".join(letters))
    name = name if re.match("[A-Za-z]", name) else f"X{name}"
    return name + dot if _RESERVED.fullmatch(name) else name


def r_names(texts: Iterable[str], dot: str = ".") -> list[str]:
    """Distinct names. Those that are valid as they stand are left alone."""
    texts = list(texts)
    valid = {text for text in texts if r_name(text, dot) == text}
    names: list[str] = []
    for text in texts:
        name, count = r_name(text, dot), 0
        while name in names or (name != text and name in valid):
            count += 1
            name = f"{r_name(text, dot)}{dot}{count}"
        names.append(name)
    return names


def r_term(expression: Expression, column: Callable[[str], str] = r_name) -> str | None:
    """A term's arithmetic in R, or None if it uses more than the two languages share.

    Examples
    --------
    >>> from npreg.data.expressions import parse_expression
    >>> r_term(parse_expression("np.log(x**2 + 1)", ("x",)))
    'log(((x ^ 2) + 1))'
    """
    columns = {f"_{i}": column(name) for i, name in enumerate(expression.columns)}

    def translate(node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return columns[name]
            case ast.Constant(str() | int() | float() as value):
                return r_literal(value)
            case ast.UnaryOp(operator, operand):
                return f"({_OPERATORS[type(operator)]}{translate(operand)})"
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return f"({translate(left)} {_OPERATORS[type(operator)]} {translate(right)})"
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, []):
                if _FUNCTIONS[name].count("{}") == len(arguments):
                    return _FUNCTIONS[name].format(*map(translate, arguments))
        raise KeyError(node)

    try:
        return translate(ast.parse(expression.source, mode="eval").body)
    except KeyError:
        return None
