"""The `demo` command."""

from pathlib import Path

import pytest
from commands import capture_input_error, capture_json, run_command, write_lines
from pytest import approx

import fastirl


def test_demo_prints_estimates_and_published_values():
    replacement_cost, maintenance_cost = (
        line.split() for line in run_command("demo").stdout.splitlines()[-2:]
    )
    assert replacement_cost == ["RC", "10.0749", "(1.582)", "10.0750", "(1.582)"]
    assert maintenance_cost == ["theta11", "2.2931", "(0.638)", "2.2930", "(0.639)"]


def test_demo_copy_does_not_overwrite_files():
    write_lines("LICENSE", "mine")
    assert "exists already" in capture_input_error("demo bus --copy .")
    assert Path("LICENSE").read_text() == "mine" and not Path("CREDIT.md").exists()


@pytest.mark.parametrize("name", ["careers", "mice", "sepsis", "town"])
def test_demo_matches_library_fit(name):
    expected = fastirl.fit(*getattr(fastirl.datasets, name)())
    assert capture_json(f"demo {name}")["theta"] == approx(expected.theta.to_dict())
