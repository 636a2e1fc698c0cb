"""The grammar of formulas and linear hypotheses. Only this module imports formulaic."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from npreg.common import Floats, suggestion
from npreg.data.expressions import QUOTED_TEXT, Expression, name_characters, parse_expression
from npreg.data.limits import MAX_VARIABLES
from npreg.data.tables import column_name, no_column

Token = Expression | str  # a variable, or an operator, a parenthesis, ".", "0" or "1"

_SPELLINGS = {
    "^": "Write a power as I(x**2) and an interaction as x*z.",
    "/": "Write a ratio as I(x / z).",
}


@dataclass(frozen=True)
class Part:
    """The variables on one side of a `~` or `|`, and its terms as positions among them."""

    variables: tuple[Expression, ...] = ()
    terms: tuple[tuple[int, ...], ...] = ()
    intercept: bool = True


@lru_cache(maxsize=128)
def parse_formula(
    formula: str, names: tuple[str, ...], reserved: tuple[str, ...], linear: bool
) -> tuple[Part, ...]:
    """The left side, then each part of the right, of which the first may be `linear`.

    A dot stands for the columns among `names` that are neither `reserved` nor used elsewhere.
    """
    sides = _split(_tokens(formula, names), "~")
    if len(sides) > 2:
        raise ValueError(f"The formula {formula!r} has more than one ~.")
    left = sides[0] if len(sides) == 2 else []
    if any(isinstance(token, str) and token != "+" for token in left):
        raise ValueError(
            f"Only + may join responses in {formula!r}. Write arithmetic as I(y - x) ~ z."
        )
    parts = [left, *_split(sides[-1], "|")]
    dotted = [i for i, part in enumerate(parts) if "." in part]
    if len(dotted) > 1:
        raise ValueError(f"Only one part of {formula!r} may hold a dot.")
    dot = []
    for i in dotted:
        # As in R, a linear `. + I(x**2)` keeps x; a kernel would only smooth over x twice.
        own = [t for t in _variables(parts[i]) if not (linear and i == 1) or t.kind]
        named = own + [t for part in parts if part is not parts[i] for t in _variables(part)]
        for column in (column for token in _variables(parts[i]) for column in token.columns):
            if column not in names:  # else a mistyped `. - x` would leave x in
                raise no_column(column, names)
        taken = {column_name(name, names) for name in reserved}
        taken |= {column for token in named for column in token.columns}
        dot = [Expression(name, (name,)) for name in names if name not in taken]
    parsed = [_part(part, dot, linear and i == 1, formula) for i, part in enumerate(parts)]
    _check_variables(parsed, dot, formula)
    return tuple(parsed)


def _tokens(formula: str, names: tuple[str, ...]) -> list[Token]:
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos.tokenize import tokenize

    # formulaic would count the brackets inside a label, as in I(age == '(20, 30]').
    quoted: list[str] = []

    def mask(match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return match[0]
        quoted.append(match[0][1:-1])
        return f"{match[0][0]}\0{len(quoted) - 1}\0{match[0][0]}"

    masked = re.sub(f"`[^`]*`|{QUOTED_TEXT}", mask, formula)
    found: list[tuple[str, str]] = []
    try:
        for token in tokenize(masked, word_chars=re.compile(name_characters(formula))):
            text = re.sub(r"\0(\d+)\0", lambda mask: quoted[int(mask[1])], token.token)
            kind = token.kind.value if token.kind else ""
            if re.match(r"\.\w", text) and found and found[-1][1] in ("name", "python"):
                start, kind = found.pop()  # formulaic breaks a chain of methods after each call
                text, kind = (f"`{start}`" if kind == "name" else start) + text, "python"
            found.append((text, kind))
    except FormulaicError as error:
        raise _unreadable(formula, error) from None
    tokens: list[Token] = []
    for text, kind in found:
        if text == "." or (kind == "value" and text in ("0", "1")):
            tokens.append(text)
        elif kind == "name":
            name = column_name(text, names)
            tokens.append(Expression(name, (name,)))
        elif kind == "python":
            tokens.append(parse_expression(text, names))
        elif kind != "value" and "**" not in text and set(text) <= set("~|+-*:()"):
            tokens.extend(text)
        else:
            hint = _SPELLINGS.get(
                text.replace("**", "^")[0],
                "Put arithmetic inside I(), and unusual column names in `backticks`.",
            )
            raise ValueError(f"The formula {formula!r} cannot hold {text!r} there. {hint}")
    return tokens


def _split(tokens: list[Token], separator: str) -> list[list[Token]]:
    cuts = [-1, *(i for i, token in enumerate(tokens) if token == separator), len(tokens)]
    return [tokens[cuts[i] + 1 : cuts[i + 1]] for i in range(len(cuts) - 1)]


def _variables(tokens: list[Token]) -> list[Expression]:
    return [token for token in tokens if isinstance(token, Expression)]


def _part(tokens: list[Token], dot: list[Expression], linear: bool, formula: str) -> Part:
    """Let formulaic do the algebra of terms, on stand-ins that it cannot misread."""
    from formulaic import SimpleFormula
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if not tokens:
        return Part()
    named = _variables(tokens)
    if "." not in tokens:
        dot = []
    known = list(dict.fromkeys(dot + named))
    _check_count(len(known) - (len(named) if "-" in tokens else 0), formula)  # before the slow step
    if ":" in tokens and not linear:
        raise ValueError(
            f"In {formula!r}, write x + z in place of x:z, since a kernel lets all its variables "
            "interact, or I(x*z) for their product."
        )
    stand_in: dict[Token, str] = {variable: f"v{i}" for i, variable in enumerate(known)}
    stand_in["."] = f"({' + '.join(stand_in[variable] for variable in dot) or '1'})"
    text = " ".join(stand_in.get(token) or str(token) for token in tokens)
    if re.search(r"\b(v\d+) [*:] \1\b", text):
        raise ValueError(f"In {formula!r}, write a square as I(x**2).")
    try:
        text = text if linear else text.replace("*", "+")  # a kernel's variables all interact
        parsed = SimpleFormula(DefaultFormulaParser().get_terms(text).root)
    except FormulaicError:
        raise ValueError(
            f"The formula {formula!r} has a misplaced operator or parenthesis, or lacks a +. "
            "Put column names that hold spaces in `backticks`."
        ) from None
    terms = [[known[int(f.expr[1:])] for f in term.factors if f.expr != "1"] for term in parsed]
    variables = list(dict.fromkeys(variable for term in terms for variable in term))
    for variable in named:
        if variable not in variables and named.count(variable) == 1 and "." not in tokens:
            raise ValueError(
                f"In {formula!r}, - {variable.name} removes a term that is not there. Write a "
                "difference as I(x - z), and a column name that holds a hyphen in `backticks`."
            )
    positions = tuple(tuple(map(variables.index, term)) for term in terms if term)
    return Part(tuple(variables), positions, intercept=[] in terms)


def _check_variables(parts: list[Part], dot: list[Expression], formula: str) -> None:
    _check_count(sum(len(part.variables) for part in parts), formula)
    for part in parts[1:]:
        if not part.variables:
            raise ValueError(f"The formula {formula!r} needs a variable after each ~ and |.")
        for variable in part.variables:
            if variable in parts[0].variables:
                raise ValueError(f"{variable.name!r} is on both sides of {formula!r}.")
            if variable in dot and re.fullmatch(r"(Unnamed: \d+)?", variable.name):
                raise ValueError(
                    f"The dot in {formula!r} takes in the nameless column {variable.name!r}, "
                    "probably saved row numbers. Drop it, or read the file with index_col=0."
                )


def _check_count(count: int, formula: str) -> None:
    if count > MAX_VARIABLES:
        raise ValueError(f"{formula!r} has more than the limit of {MAX_VARIABLES} variables.")


def _unreadable(text: str, error: Exception) -> ValueError:
    reason = str(error).partition("\n")[0]  # the rest repeats the text in terminal colours
    return ValueError(f"Cannot read {text!r}. {reason}")


def linear_constraints(text: str | Sequence[str], names: Sequence[str]) -> tuple[Floats, Floats]:
    """The matrix R and vector q of the hypotheses R b = q, separated by commas in `text`.

    As in statsmodels, `a = b = 0` is the two hypotheses `a = b` and `b = 0`.

    Examples
    --------
    >>> linear_constraints("np.log(x) = 2 * g[T.b] + 1", ["np.log(x)", "g[T.b]"])
    (array([[ 1., -2.]]), array([1.]))
    """
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    text = text if isinstance(text, str) else ", ".join(text)
    stand_in = {name: f"b{i}" for i, name in enumerate(names)}
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def rewrite(match: re.Match[str]) -> str:
        if match[1] is None:
            raise ValueError(
                f"{match[0]!r} in {text!r} is not one of {', '.join(names)}."
                + suggestion(match[0], names)
            )
        return stand_in[match[1]]

    plain = re.sub(rf"(?<![\w.])(?:`?({known})`?(?![\w.(\[])|[^\W\d][^\s=,+*/-]*)", rewrite, text)
    # formulaic reads neither 1e-3, nor ==, nor the sign in "x = -1".
    plain = re.sub(r"[\d.]+[eE][-+]?\d+", lambda m: np.format_float_positional(float(m[0])), plain)
    plain = ",".join(map(_unchained, plain.replace("==", "=").split(",")))
    plain = re.sub(r"([=,])\s*-", r"\1 0 -", plain)
    try:
        parsed = LinearConstraints.from_spec(plain, list(stand_in.values()))
    except (FormulaicError, RuntimeError, ArithmeticError, KeyError) as error:
        raise _unreadable(text, error) from None
    matrix = np.array(parsed.constraint_matrix, dtype=float)
    if not matrix.size or not matrix.any(axis=1).all():
        raise ValueError(f"Each hypothesis in {text!r} must involve one of {', '.join(names)}.")
    return matrix, np.array(parsed.constraint_values, dtype=float)


def _unchained(hypothesis: str) -> str:
    """One equation for each =, since formulaic would read a = b = 0 as a - b = 0."""
    equations = [f"{left}={right}" for left, right in pairwise(hypothesis.split("="))]
    return ",".join(equations) or hypothesis
