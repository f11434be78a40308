"""Latent types on the command line."""

import io

import pandas as pd
import pytest
from commands import capture_json, capture_stdout, input_directory, run_command  # noqa: F401
from mixture_models import simulate_machines
from numpy.testing import assert_allclose

import fastirl

FIT_COMMAND = (
    "fit machines.csv --feature replace=action==1 --feature 'wear=state * (action == 0)' "
    "--discount 0.9 --structure 0=increment --structure 1=reset --shared"
)


@pytest.fixture(autouse=True)
def write_machines(input_directory):  # noqa: F811
    simulate_machines(100).to_table().to_csv("machines.csv", index=False)


def capture_table(command):
    return pd.read_csv(io.StringIO(capture_stdout(command)))


def test_fit_predict_and_simulate_types():
    options = "--types 2 --vary replace --shares state --starts 3 --seed 1 --save m.fit"
    statistics, fit = capture_json(f"{FIT_COMMAND} {options}"), fastirl.load("m.fit")
    assert list(statistics["theta"])[-1] == "share[1]:state"
    assert_allclose(statistics["type_shares"], fit.type_shares)
    for data in ("", "--demonstrations machines.csv"):
        types = capture_table(f"predict m.fit --table types {data}")
        assert_allclose(types[["type_0", "type_1"]], fit.predict_types())
    assert (
        capture_table("predict m.fit --table optima")["starts"].tolist()
        == fit.local_optima["starts"].tolist()
    )
    policy = capture_table("predict m.fit --by-type --no-intervals")
    assert_allclose(
        policy["probability"], fit.predict(by_type=True, intervals=False)["probability"]
    )
    simulated = capture_table("simulate m.fit --steps 3")
    assert simulated.groupby("episode")["type"].nunique().eq(1).sum() == 100


def test_several_numbers_of_types_are_compared():
    output = capture_stdout(f"{FIT_COMMAND} --types 1..2 --vary replace --starts 2")
    assert "BIC selects 2" in output and "replace[1]" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vary replace", "without --types"),
        ("--types 1..2 --penalty 1", "several --types"),
        ("--types two", "types"),
    ],
)
def test_invalid_type_options_are_rejected(options, message):
    result = run_command(f"{FIT_COMMAND} {options}")
    assert result.exit_code and message in result.stderr
