"""Text, HTML, LaTeX and CSV for summaries. The writers in statsmodels escape too little."""

import csv
import html
import io
import re
import string
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

LINE_WIDTH = 78
GAP = 2
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)

GREEK = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu µmu νnu "
    "ξxi πpi ρrho ςvarsigma σsigma τtau υupsilon φphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta "
    "ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega"
)
SYMBOLS = "≤leq ≥geq ≠neq ≈approx ±pm ×times ·cdot ∞infty √surd →to ∂partial ∫int ∑Sigma ∈in ℓell"
LATEX = {
    **{word[0]: f"$\\{word[1:]}$" for word in f"{GREEK} {SYMBOLS}".split()},
    **{char: f"\\{char}" for char in "#$%&_{}"},
    # A row that starts with one of these would be read as an argument of the line break.
    **{char: f"{{{char}}}" for char in "[*"},
    **{char: f"$^{{{plain}}}$" for char, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", strict=True)},
    **{char: f"$_{{{plain}}}$" for char, plain in zip("₀₁₂₃₄₅₆₇₈₉ᵢ", "0123456789i", strict=True)},
    **{char: f"${char}$" for char in "<>|"},
    **{char: char for char in "ßæÆœŒøØłŁı£€¥°§½¼¾–—‘’“”…"},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),
    "\\": r"\textbackslash{}",
    "~": r"$\sim$",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': "''",
    "−": "$-$",
}
# The accents that LaTeX's default font encoding can set on a Latin letter.
ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def _latex_character(char: str) -> str:
    if char in LATEX:
        return LATEX[char]
    if not char.isprintable():
        return " "
    parts = unicodedata.normalize("NFD", char)
    if char.isascii() or (char <= "ž" and ACCENTED.fullmatch(parts)):
        return char
    # XeLaTeX and LuaLaTeX set any script. pdfLaTeX would stop, so it gets a stand-in.
    stand_in = parts[0] if parts[0] in string.ascii_letters else f"[U+{ord(char):04X}]"
    return rf"{{\ifdefined\Umathchar {char}\else {stand_in}\fi}}"


def escape_latex(text: str) -> str:
    if NUMBER.fullmatch(text):
        return re.sub("^-", "$-$", text)
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)


def _csv(rows: Iterable[Iterable[str]]) -> str:
    """Quoted CSV, with an apostrophe before any text that a spreadsheet would run."""

    def inert(cell: str) -> str:
        is_formula = cell.lstrip().startswith(tuple("=+-@")) and not NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows(map(inert, row) for row in rows)
    return out.getvalue().removesuffix("\n")


class TextSafeTable(SimpleTable):
    """Rows of text: headings over stubs and values, or else two label-value pairs a row."""

    def __init__(self, rows: list[list[str]], title: str = "", has_headings: bool = True) -> None:
        super().__init__(rows, title=title)
        self.rows = rows
        self.has_headings = has_headings
        self.alignment = "l" + "r" * (len(rows[0]) - 1) if has_headings else "lrlr"

    def __reduce__(self) -> tuple[Any, ...]:
        return TextSafeTable, (self.rows, self.title, self.has_headings)

    def _column_widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(*self.rows, strict=True)]

    @property
    def least_width(self) -> int:
        return sum(width + GAP for width in self._column_widths()) - GAP

    def text_lines(self, width: int) -> list[str]:
        """The rows, with any spare width shared among the columns of values."""
        widths = self._column_widths()
        stretched = [j for j, side in enumerate(self.alignment) if side == "r"] or [0]
        for step in range(width - self.least_width):
            widths[stretched[step % len(stretched)]] += 1
        pads = [str.ljust if side == "l" else str.rjust for side in self.alignment]
        lines = [
            (" " * GAP).join(pad(c, w) for pad, c, w in zip(pads, row, widths, strict=True))
            for row in self.rows
        ]
        if self.has_headings:
            lines.insert(1, "-" * width)
        return [line.rstrip() for line in lines if line.strip()]

    def as_text(self) -> str:
        return TextSafeSummary([self]).as_text()

    def as_csv(self) -> str:
        return _csv([[self.title], *self.rows] if self.title else self.rows)

    def as_html(self) -> str:
        lines = ['<table class="simpletable">']
        if self.title:
            lines.append(f"<caption>{html.escape(self.title)}</caption>")
        for i, row in enumerate(self.rows):
            is_heading = self.has_headings and i == 0
            tags = ["th" if is_heading or side == "l" else "td" for side in self.alignment]
            cells = (f"<{t}>{html.escape(c)}</{t}>" for t, c in zip(tags, row, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])

    def as_latex_tabular(self, center: bool = True) -> str:
        """A tabular for the booktabs package."""
        body = [" & ".join(map(escape_latex, row)) + r" \\" for row in self.rows]
        if self.has_headings:
            body.insert(1, r"\midrule")
        lines = [rf"\begin{{tabular}}{{{self.alignment}}}"]
        if self.title:
            title = rf"\textbf{{{escape_latex(self.title)}}}"
            lines.append(rf"\multicolumn{{{len(self.alignment)}}}{{c}}{{{title}}} \\")
        lines += [r"\toprule", *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([r"\begin{center}", *lines, r"\end{center}"] if center else lines)


class TextSafeSummary(Summary):
    """A statsmodels summary whose tables and notes are escaped for each format."""

    def __init__(self, tables: Sequence[TextSafeTable], notes: Sequence[str] = ()) -> None:
        super().__init__()
        self.tables = list(tables)
        self.extra_txt = "\n".join(notes)

    def add_extra_txt(self, etext: str | Iterable[str]) -> None:
        """Add notes after those already there, which statsmodels would replace."""
        added = [etext] if isinstance(etext, str) else etext
        self.extra_txt = "\n".join([*self.notes, *added])

    @property
    def notes(self) -> list[str]:
        return self.extra_txt.splitlines()

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        width = max(LINE_WIDTH, *(table.least_width for table in self.tables))
        title = self.tables[0].title
        lines = [title.center(width).rstrip()] if title else []
        lines.append("=" * width)
        for table in self.tables:
            if rows := table.text_lines(width):
                lines += [*rows, "=" * width]
        if self.notes:
            lines += ["", "Notes:"]
        for number, note in enumerate(self.notes, start=1):
            lines += textwrap.wrap(
                f"[{number}] {note}", width, subsequent_indent="    ", break_on_hyphens=False
            )
        return "\n".join(lines)

    def as_html(self) -> str:
        notes = [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return "\n".join([*(table.as_html() for table in self.tables), *notes])

    def as_latex(self) -> str:
        notes = [rf"\noindent{{\footnotesize {escape_latex(note)}\par}}" for note in self.notes]
        return "\n".join([*(table.as_latex_tabular() for table in self.tables), *notes])

    def as_csv(self) -> str:
        notes = [_csv([note] for note in self.notes)] if self.notes else []
        return "\n\n".join([*(table.as_csv() for table in self.tables), *notes])
