"""Run the command line in a temporary directory of small input tables."""

import io
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from fastirl.cli import main

# "wait" has reward theta and "stop" terminates; the episodes wait 0, 1 and 3 times.
INPUT_FILES = {
    "t.csv": "state,action,next_state,probability live,wait,live,1 live,stop,done,1",
    "f.csv": "state,action,waiting live,wait,1 live,stop,0",
    "d.csv": "episode,step,state,action a,0,live,stop b,0,live,wait b,1,live,stop "
    "c,0,live,wait c,1,live,wait c,2,live,wait c,3,live,stop",
}
MODEL_ARGUMENTS = "--transitions t.csv --features f.csv --terminal done"
FIT_COMMAND = f"fit d.csv {MODEL_ARGUMENTS}"


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    """Change to `tmp_path` and write `INPUT_FILES`; applies wherever it is imported."""
    monkeypatch.chdir(tmp_path)
    for name, text in INPUT_FILES.items():
        write_lines(name, text)


def write_lines(name, text):
    """Write each whitespace-separated token of `text` as one line."""
    Path(name).write_text("\n".join(text.split()), encoding="utf-8")


def run_command(command):
    return CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)


def capture_stdout(command):
    result = run_command(command)
    assert (result.exit_code, result.stderr) == (0, ""), result.stderr
    return result.stdout


def capture_json(command):
    return json.loads(capture_stdout(f"{command} --json"))


def capture_table(command):
    return pd.read_csv(io.StringIO(capture_stdout(command)))


def capture_input_error(command):
    result = run_command(command)
    assert (result.exit_code, result.stdout) == (2, ""), result.stderr
    return result.stderr
