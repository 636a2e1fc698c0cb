"""The manual's examples that need R, which are fenced as pycon, give the output shown."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import npreg
from npreg import rbridge

PAGES = [
    page
    for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    if "```pycon" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"(?m)^```$", "", page.read_text(encoding="utf-8"))  # a blank line ends an output
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


@pytest.mark.parametrize("name", rbridge.__all__)
def test_docstring_examples_of_the_bridge(name):
    """The ordinary suite skips them, since it has no R."""
    text = inspect.getdoc(getattr(rbridge, name)).replace("  # doctest: +SKIP", "")
    examples = doctest.DocTestParser().get_doctest(
        text, vars(rbridge) | {"npreg": npreg}, name, None, 0
    )
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted
    assert not outcome.failed
