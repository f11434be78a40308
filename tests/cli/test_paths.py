"""Output paths are validated before any input is loaded."""

import os
from pathlib import Path

import pytest
from commands import FIT_COMMAND, INPUT_FILES, MODEL_ARGUMENTS, capture_input_error

import fastirl


@pytest.mark.parametrize(
    "name", ["d.csv", "./t.csv", "soft", "hard", "here/f.csv", "absent/../d.csv", "~/d.csv"]
)
@pytest.mark.parametrize("flag", ["--save", "--report"])
def test_output_rejects_every_alias_of_input_path(monkeypatch, flag, name):
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setattr(fastirl.Tabular, "from_tables", None)  # fails if the model is loaded
    os.symlink("d.csv", "soft")
    os.link("d.csv", "hard")
    os.symlink(".", "here")
    assert "would overwrite the input" in capture_input_error(f"{FIT_COMMAND} {flag} {name}")
    assert all(Path(file).read_text().split() == text.split() for file, text in INPUT_FILES.items())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT_COMMAND} --save a --report ./a", "would overwrite the file of --save"),
        (f"{FIT_COMMAND} --save absent/a.fit", "There is no directory"),
        (f"{FIT_COMMAND} --save .", "is a directory"),
        (f"simulate {MODEL_ARGUMENTS} -o t.csv", "would overwrite the input t.csv"),
        ("predict d.csv --demonstrations f.csv -o f.csv", "would overwrite the input f.csv"),
        ("predict d.csv -o out.xlsx", "plain CSV"),
        ("report d.csv -o d.csv", "would overwrite the input d.csv"),
    ],
)
def test_output_paths_are_validated_before_loading(command, message):
    assert message in capture_input_error(command)
