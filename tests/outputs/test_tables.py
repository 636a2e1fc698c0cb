import csv
import io
import pickle
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from statsmodels.iolib.summary import Summary

from npreg.outputs.tables import build_summary, format_cell

AWKWARD = ["<b>R&D</b>", '=SUM(A1,"x")', "-x", " @a", "+1+1", r"50%_$\b{}^~#", "[0, 5)"]


def awkward_summary():
    table = pd.DataFrame({"<c>": -1.5, "=text": AWKWARD}, index=AWKWARD)
    return build_summary("=<Title>", [("<k>", "=v")], [table], AWKWARD)


def test_text_is_laid_out_like_ols():
    table = pd.DataFrame({"coef": [1.5, np.nan], "n": [3, 40], "P>|t|": [1e-9, 0.5]}, ["x", "z"])
    summary = build_summary("Fit", [("A", "y"), ("B", 2), ("C", 0.5)], [table], ["word " * 40])
    lines = summary.as_text().splitlines()
    assert isinstance(summary, Summary)
    assert [line.split() for line in lines[2:4]] == [["A:", "y", "C:", "0.5000"], ["B:", "2"]]
    assert lines[7].split() == ["x", "1.5000", "3", "0.000"]
    assert lines[8].split() == ["z", "40", "0.500"]
    assert {len(lines[i]) for i in (1, 2, 4, 5, 6, 7, 8, 9)} == {78} == {max(map(len, lines))}


@pytest.mark.parametrize("exponent", range(-20, 21))
def test_numbers_keep_three_digits_at_any_magnitude(exponent):
    value = -1.23456 * 10.0**exponent
    assert float(format_cell(value)) == pytest.approx(value, rel=5e-3, abs=0)
    assert len(format_cell(value)) <= 15


def test_html_keeps_text_as_text():
    page = ElementTree.fromstring(f"<div>{awkward_summary()._repr_html_()}</div>")
    assert {node.tag for node in page.iter()} == {"div", "table", "caption", "tr", "th", "td", "p"}
    assert [node.text for node in page.iter("p")] == AWKWARD
    assert {*AWKWARD, "<c>", "<k>:"} <= {node.text for node in page.iter("th")}


def test_csv_starts_no_formula_and_keeps_negative_numbers():
    cells = [cell for row in csv.reader(io.StringIO(awkward_summary().as_csv())) for cell in row]
    assert {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))} == {"-1.5000"}
    assert set(AWKWARD) <= {cell.removeprefix("'") for cell in cells}


def test_latex_escapes_cells_and_notes():
    latex = awkward_summary().as_latex()
    assert latex.count(r"50\%\_\$\textbackslash{}b\{\}\textasciicircum{}$\sim$\#") == 3
    assert "\n{[}0, 5) & $-$1.5000" in latex
    assert r"$\lambda$ $\leq$ R$^{2}$" in build_summary("λ ≤ R²", [], []).as_latex()


def test_summary_survives_pickling():
    summary = awkward_summary()
    copy = pickle.loads(pickle.dumps(summary))
    assert (str(copy), copy.as_latex()) == (str(summary), summary.as_latex())


def test_extra_text_follows_the_notes():
    summary = build_summary("Fit", [], [], ["Ours."])
    summary.add_extra_txt(["First.", "Second."])
    summary.add_extra_txt("Third.")
    assert summary.as_text().endswith("[1] Ours.\n[2] First.\n[3] Second.\n[4] Third.")
    for text in (summary.as_html(), summary.as_latex(), summary.as_csv()):
        assert text.index("Ours.") < text.index("Third.")
