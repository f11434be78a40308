"""The examples of the README and of docs/ run as written.

On each page the `python` blocks share a namespace, and run in order with the `fastirl` commands
of the `sh` blocks, in one empty directory. A block after `<!-- not run: reason -->` is skipped.
"""

import os
import re
import subprocess
import sysconfig

import pytest
from locations import ROOT_DIRECTORY

CODE_BLOCK_PATTERN = re.compile(
    r"(?P<skip><!-- not run: [^\n]+ -->\s*)?^```(?P<language>[^\n`]*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


def iter_examples(text):
    """Yield (language, code); Python is padded so that traceback line numbers match the page."""
    for block in CODE_BLOCK_PATTERN.finditer(text):
        if block["skip"]:
            continue
        if block["language"] == "python":
            yield "python", "\n" * text.count("\n", 0, block.start("code")) + block["code"]
        elif block["language"] == "sh":
            lines = block["code"].replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if line.startswith("fastirl "))


PAGES = [
    page
    for page in [ROOT_DIRECTORY / "README.md", *sorted(ROOT_DIRECTORY.glob("docs/**/*.md"))]
    if any(iter_examples(page.read_text(encoding="utf-8")))
]


def test_iter_examples_preserves_order_and_skips_marked_blocks():
    page = (
        "```sh\nmake demo\nfastirl demo \\\nbus\n```\n"
        "<!-- not run: needs a file -->\n\n```python\nskipped\n```\n"
        "```text\nfastirl prints this\n```\n"
        "```python\nx = 1\n```\n"
    )
    actual = [(language, code.split()) for language, code in iter_examples(page)]
    assert actual == [("sh", ["fastirl", "demo", "bus"]), ("python", ["x", "=", "1"])]


@pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT_DIRECTORY).as_posix()
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    for language, code in iter_examples(page.read_text(encoding="utf-8")):
        if language == "python":
            for package in re.findall(r"^(?:import|from) (torch|imitation)", code, re.MULTILINE):
                pytest.importorskip(package)
            exec(compile(code, page, "exec"), namespace)
        else:
            process = subprocess.run(code, shell=True, capture_output=True, text=True)
            assert process.returncode == 0, f"{code}\n{process.stderr}"
