"""The table of the paper's results in docs/theory.md."""

import re

from locations import ROOT_DIRECTORY

import fastirl
from fastirl import theory


def test_results_table_names_existing_functions_and_tests():
    page = (ROOT_DIRECTORY / "docs" / "theory.md").read_text()
    test_paths = [
        *ROOT_DIRECTORY.glob("tests/theory/test_*.py"),
        ROOT_DIRECTORY / "tests" / "analysis" / "test_comparison.py",
    ]
    test_source = "".join(path.read_text() for path in test_paths)
    section = page.split("## Every numbered")[1].split("##")[0]
    rows = [line.split("|") for line in section.splitlines()]
    entries = [[re.findall("`(.+?)`", cell) for cell in row[3:5]] for row in rows if len(row) == 6]
    assert len(entries) > 20
    for function_names, test_names in entries:
        for name in function_names:
            module = fastirl if name.startswith("fastirl.") else theory
            assert hasattr(module, name.removeprefix("fastirl.")), name
        for name in test_names:
            assert f"def test_{name}(" in test_source, name
