"""Behavior common to all commands: help, option validation and exit codes."""

import subprocess
import sys

import pytest
from commands import (
    FIT_COMMAND,
    MODEL_ARGUMENTS,
    capture_input_error,
    capture_stdout,
    run_command,
    write_lines,
)

import fastirl
from fastirl.cli import main


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT_COMMAND.removesuffix("--terminal done"), "list it in --terminal."),
        (FIT_COMMAND.replace("d.csv", "gap.csv"), "--gaps split"),
        (FIT_COMMAND.replace("d.csv", "absent.csv"), "does not exist"),
        (f"{FIT_COMMAND} --discount 2", "discount"),
        (f"{FIT_COMMAND} --use gaps=", "no column 'gaps='"),
        (f"{FIT_COMMAND} --start live --start done", "LABEL=NUMBER"),
        (f"{FIT_COMMAND} --formula action", "in one way"),
        ("fit d.csv", "in one way"),
        ("fit d.csv --feature f.csv", "write --features"),
        ("fit d.csv --feature a=state --feature a=action", "given twice"),
        ("fit d.csv --formula action --states 0..99999999999", "Give 1 to 2,000,000"),
        ("fit d.csv --formula action --bins state=wide", "COLUMN=WIDTH"),
        ("fit d.csv --formula action --discount 0.5 --terminal done", "--terminal"),
        ("fit d.csv --links t.csv", "with --use"),
        (f"{FIT_COMMAND} --state False", "no column 'False'"),
        ("plan d.csv --se small", "NAME=NUMBER"),
        ("report d.csv", "d.csv"),
        ("identify", "Give a fit"),
    ],
)
def test_main_invalid_input_exits_with_2_and_names_option(command, message):
    write_lines("gap.csv", "episode,step,state,action a,0,live,wait a,2,live,stop")
    result = run_command(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def chain_keyboard_interrupt(error):
    error.__cause__ = KeyboardInterrupt()
    return error


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (fastirl.FitError("stuck"), 1, "Error: stuck\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (chain_keyboard_interrupt(SystemError("from a kernel")), 130, "Interrupted.\n"),
        (OSError(28, "No space left", "a.fit"), 1, "Error: a.fit cannot be used: No space left.\n"),
        (KeyError("x"), 1, "Error: This is a fault in fastirl (KeyError: 'x')."),
    ],
)
def test_main_maps_exception_to_exit_code_and_message(monkeypatch, error, exit_code, message):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("fastirl.cli.fit.fit_types", raise_error)
    result = run_command(FIT_COMMAND)
    assert result.exit_code == exit_code
    assert result.stderr.startswith(message) and result.stderr.count("\n") == 1


def test_main_module_prints_version():
    assert (
        run_python("-m", "fastirl", "--version").stdout
        == f"fastirl, version {fastirl.__version__}\n"
    )


def test_main_help_does_not_import_numpy():
    imports = run_python("-X", "importtime", "-m", "fastirl", "fit", "--help").stderr
    assert "click" in imports and "numpy" not in imports


@pytest.mark.parametrize("name", main.commands)
def test_main_help_lists_every_option(name):
    text = capture_stdout(f"{name} --help")
    assert all(
        parameter.opts[0] in text
        for parameter in main.commands[name].params
        if parameter.opts[0][0] == "-"
    )


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (f"{FIT_COMMAND} --structure reset", "--structure"),
        (f"{FIT_COMMAND} --no-drive-on", "--drive-on"),
        (f"{FIT_COMMAND} --trip who", "--trip"),
        (f"{FIT_COMMAND} --draws 20", "--draws"),
        (f"{FIT_COMMAND} --errors hessian --seed 0", "--seed"),
        ("fit d.csv --formula action --probability p", "--probability"),
        ("fit d.csv --formula action --use x", "--use"),
        ("fit d.csv --transitions t.csv --formula action --on-arrival x", "--on-arrival"),
        ("fit d.csv --links t.csv --use x --horizon 9", "--horizon"),
        ("fit d.csv --links t.csv --use x --transitions t.csv", "--transitions"),
        ("fit d.csv --links t.csv --use x --where 'step > 0'", "--where"),
        (f"{FIT_COMMAND} --degrees", "--degrees"),
        ("identify d.csv --horizon 3", "--horizon"),
        (f"simulate {MODEL_ARGUMENTS} --demand d.csv", "--demand"),
        ("plan d.csv --se 1 --theta waiting=1", "--theta"),
        ("report d.csv --title T", "--title"),
        ("compare d.csv t.csv --state s", "--state"),
        ("compare d.csv t.csv --json --format latex", "--format"),
        ("demo --copy here --json", "--json"),
    ],
)
def test_main_rejects_inapplicable_option(command, flag):
    assert capture_input_error(command).startswith(f"Error: {flag} does not apply")


@pytest.mark.parametrize(
    "command", [f"{FIT_COMMAND} --report a.html", "report d.csv -o a.html", "reproduce"]
)
def test_main_reports_missing_extra_before_loading(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "fastirl.report.plots", raising=False)
    monkeypatch.setattr(fastirl.Tabular, "from_tables", None)
    assert "fastirl[plot]" in capture_input_error(command)


def test_main_exits_silently_on_broken_pipe():
    command = f"simulate {MODEL_ARGUMENTS} --start live --theta waiting=-1 --episodes 100000"
    arguments, pipe = [sys.executable, "-m", "fastirl", *command.split()], subprocess.PIPE
    with subprocess.Popen(arguments, stdout=pipe, stderr=pipe) as process:
        assert process.stdout.readline() == b"episode,step,state,action\r\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
