"""The README's and the manual's examples run. `python -m tests.test_docs` redraws figures."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).resolve().parent.parent
FIGURES = ROOT / "docs" / "figures"


def blocks(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


def run_examples(page, folder):
    """Run a page's examples in order, and return the figures that they saved."""
    namespace = {"__name__": "__main__"}
    with chdir(folder):
        for block in blocks(page):
            exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")
    return sorted(Path(folder).glob("*.png"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_draw_the_figures_shown(page, tmp_path):
    drawn = {figure.name for figure in run_examples(page, tmp_path)}
    shown = set(re.findall(r"figures/([\w-]+\.png)", page.read_text(encoding="utf-8")))
    assert shown <= drawn
    assert all((FIGURES / name).exists() for name in shown)


def test_the_readme_shows_the_summary_that_its_example_prints(tmp_path, capsys):
    run_examples(ROOT / "README.md", tmp_path)
    assert capsys.readouterr().out.split() == blocks(ROOT / "README.md", "text")[0].split()


if __name__ == "__main__":
    for page in PAGES:
        with TemporaryDirectory() as folder:
            for figure in run_examples(page, folder):
                if f"figures/{figure.name}" in page.read_text(encoding="utf-8"):
                    shutil.copy(figure, FIGURES)
