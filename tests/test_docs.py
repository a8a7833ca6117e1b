"""The manual's Python blocks run, and print what it shows. The blocks of one page share a process."""

import re

import pytest

from tests.processes import ROOT, run_python

PYTHON_BLOCK = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
OUTPUT_BLOCK = re.compile(r"^```\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)  # right after a block of code
SEED = '__import__("torch").manual_seed(0)'  # takes the line of the page's title, and leaves the imports to the page


def script_of(page):
    """The page's code, with every other line left blank so that a traceback's line numbers are the page's."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in PYTHON_BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    return "\n".join(lines)


PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))] if script_of(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_runs(page, tmp_path):
    script = tmp_path / "page.py"  # a file, because Triton and the diagrams read source lines
    script.write_text(SEED + script_of(page), encoding="utf-8")
    printed = run_python(script, cwd=tmp_path)
    for shown in OUTPUT_BLOCK.findall(page.read_text(encoding="utf-8")):
        assert shown in printed


def test_the_readme_has_code_to_run():
    assert ROOT / "README.md" in PAGES
