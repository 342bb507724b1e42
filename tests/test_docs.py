"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import runpy
import shlex

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKS = {"networks.md": pytest.mark.neural}


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES]
)
def test_page(page, command, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    text, namespace = page.read_text(), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("betahat "):
                command(*shlex.split(line, comments=True)[1:])
    for target in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / target).exists(), target


def test_the_reference_is_current():
    assert (ROOT / "docs" / "reference.md").read_text() == runpy.run_path(
        str(ROOT / "docs" / "build.py")
    )["reference"]()
