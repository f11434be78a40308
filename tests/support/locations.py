"""Directories that tests read."""

from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[2]
FIXTURE_DIRECTORY = ROOT_DIRECTORY / "tests" / "fixtures"
EXTERNAL_DATA_DIRECTORY = ROOT_DIRECTORY.parent / "shared" / "data"
"""Data sets that may not be distributed. Tests that need one are skipped if it is absent."""
