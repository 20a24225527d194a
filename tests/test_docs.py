"""The manual's samples run as written: a page's blocks in order, in a folder of their own."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import singa_lite

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_of_a_page_run(page, tmp_path):
    """In a process of its own, since samples register operators and start MPI."""
    command = [sys.executable, "-P", "-W", "error", __file__, page]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run(page):
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block[1], names, page.name, str(page), line)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            names = test.globs
        else:
            exec(compile("\n" * line + block[1], page, "exec"), names)


if __name__ == "__main__":
    singa_lite.seed(0)
    run(Path(sys.argv[1]))
