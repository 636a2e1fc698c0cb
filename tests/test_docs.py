"""The README's and the manual's examples run. `python -m tests.test_docs` redraws figures."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import pytest
from numpy.testing import assert_allclose

from npreg import npreg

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


def test_the_example_of_a_new_estimator_is_short_and_right(capsys):
    (example,) = blocks(ROOT / "docs" / "architecture.md")
    assert len(example.splitlines()) < 80
    namespace = {}
    exec(example, namespace)
    plt.close("all")
    assert "No. Clusters" in capsys.readouterr().out
    # With one regressor there are no cross terms to leave out.
    call = "log(invest) ~ log(value)", namespace["firms"]
    ours = namespace["npquad"](*call, cluster="firm")
    same = npreg(*call, cluster="firm", regtype="lp", degree=2)
    assert_allclose(ours.get_prediction().conf_int(), same.get_prediction().conf_int())
    assert_allclose(ours.conf_int(), same.conf_int())


if __name__ == "__main__":
    for page in PAGES:
        with TemporaryDirectory() as folder:
            for figure in run_examples(page, folder):
                if f"figures/{figure.name}" in page.read_text(encoding="utf-8"):
                    shutil.copy(figure, FIGURES)
