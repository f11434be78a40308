"""The `reproduce` command."""

import os

from commands import capture_stdout

import fastirl


def test_reproduce_lists_output_files_and_help_lists_experiments():
    _, *names = capture_stdout("reproduce out --only rates --quick").splitlines()
    assert sorted(map(str.strip, names)) == sorted(os.listdir("out"))
    assert "  rates.png" in names
    first_words = {line.split()[0] for line in capture_stdout("reproduce -h").splitlines() if line}
    assert first_words >= set(fastirl.experiments.EXPERIMENTS)
