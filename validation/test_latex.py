"""Summaries compile with pdflatex and booktabs, whatever their text."""

import string
import subprocess

import pandas as pd

from npreg.outputs.markup import LATEX
from npreg.outputs.tables import build_summary


def test_any_text_compiles(tmp_path):
    latin = "".join(map(chr, range(0xA0, 0x250)))
    texts = [
        *string.punctuation,
        *LATEX,
        *(latin[start : start + 16] for start in range(0, len(latin), 16)),
        r"\undefined{x} ^^M $$ 100% a--b",
        "[0, 5)",
        "two\n\nlines\x00",
        "Москва 東京 θ̂ 🙂",
    ]
    tables = [pd.DataFrame({text: [-1.5e-7], "label": [text]}, index=[text]) for text in texts]
    summary = build_summary("λ & R²", [("y ~ x_1 | z", "50%")], tables, texts)
    (tmp_path / "summary.tex").write_text(
        "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
        f"{summary.as_latex()}\n\\end{{document}}\n",
        encoding="utf-8",
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "summary.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert run.returncode == 0, run.stdout.decode(errors="replace")[-1500:]
    assert b"Missing character" not in (tmp_path / "summary.log").read_bytes()
