"""The `fit` command on tabular models."""

import json
import math
import os
from pathlib import Path

import pandas as pd
import pytest
from commands import (
    FIT_COMMAND,
    INPUT_FILES,
    MODEL_ARGUMENTS,
    capture_input_error,
    capture_json,
    capture_stdout,
    run_command,
    write_lines,
)
from pytest import approx

import fastirl

BUS_COMMAND = (
    "fit bus.csv --episode bus --step month --action decision --structure 0=increment "
    "--structure 1=reset --increment increment --states 0..89 --feature RC=-decision "
    "--feature 'theta11=-0.001 * state * (1 - decision)'"
)


def test_fit_json_matches_closed_form():
    result = run_command(f"{FIT_COMMAND} --errors hessian --json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert json.loads(result.stdout) == {
        "theta": {"waiting": approx(math.log(4 / 7))},
        "se": {"waiting": approx(0.327327, abs=1e-6)},
        "log_likelihood": approx(-4.780357, abs=1e-6),
        "status": "converged",
    }


def test_fit_options_match_library():
    write_lines("d.csv", INPUT_FILES["d.csv"].replace("episode,step,state,action", "who,t,at,did"))
    result = run_command(
        f"{FIT_COMMAND} --episode who --step t --state at --action did --horizon 6 --discount 0.9 "
        "--temperature 2 --start live --reference wait=2 --reference stop=1 --penalty 0.1 --json"
    )
    model = fastirl.Tabular.from_tables(
        "t.csv",
        "f.csv",
        terminal="done",
        horizon=6,
        discount=0.9,
        temperature=2,
        reference={"wait": 2, "stop": 1},
    )
    demonstrations = fastirl.Demonstrations.from_table(
        "d.csv", episode="who", step="t", state="at", action="did"
    )
    expected = fastirl.fit(model, demonstrations, penalty=0.1).theta.to_dict()
    assert json.loads(result.stdout)["theta"] == approx(expected)


def test_fit_unbounded_warns_and_reports_null_standard_errors():
    write_lines("d.csv", "episode,step,state,action a,0,live,stop b,0,live,stop")
    result = run_command(f"{FIT_COMMAND} --json")
    output = json.loads(result.stdout)
    assert (result.exit_code, output["status"], output["se"]) == (0, "unbounded", {"waiting": None})
    assert result.stderr.startswith("Warning: ") and ".py" not in result.stderr


@pytest.mark.parametrize(("groups", "discount"), fastirl.datasets.TABLE_IX)
def test_fit_reproduces_table_ix_from_raw_file(groups, discount):
    capture_stdout("demo bus --copy .")
    row_filter = f"--where 'group in {list(groups)} and month > 0'"
    actual = capture_json(f"{BUS_COMMAND} {row_filter} --discount {discount} --errors bhhh")
    theta, se = fastirl.datasets.TABLE_IX[groups, discount]
    if (groups, discount) == ((1, 2, 3), 0):
        se = se | {"RC": 1.0462}  # Table IX prints 1.0417; the data give 1.0462
    assert actual["theta"] == approx(theta, abs=1e-3)
    assert actual["se"] == approx(se, abs=1e-3)


def test_fit_bins_state_columns_and_formula_match_library():
    capture_stdout("demo bus --copy .")
    actual = capture_json(
        "fit bus.csv --episode bus --step month --action decision --state mileage --state group "
        "--bins mileage=20000 --where 'group > 2' --structure 0=increment --structure 1=reset "
        "--states 0..24 --states 3,4 --formula 'decision + decision:mileage + decision:group' "
        "--discount 0.9"
    )
    model = fastirl.Tabular.from_demonstrations(
        "bus.csv",
        "decision + decision:mileage + decision:group",
        episode="bus",
        step="month",
        action="decision",
        state=["mileage", "group"],
        bins={"mileage": 20000},
        where="group > 2",
        structure={0: "increment", 1: "reset"},
        states=[(level, group) for level in range(25) for group in (3, 4)],
        discount=0.9,
    )
    expected = fastirl.fit(model, model.demonstrations)
    assert actual["theta"] == approx(expected.theta.to_dict())
    assert actual["se"] == approx(expected.se.to_dict())


def test_fit_by_step_estimates_time_varying_transitions():
    # "go" in state a leads to the rewarded state b at step 0, and to a at step 1.
    episodes = ["a,go b,go b,go", "a,rest a,go a,rest", "a,rest a,rest a,go", "a,go b,rest b,rest"]
    rows = [
        f"{index},{step},{row}"
        for index, episode in enumerate(episodes)
        for step, row in enumerate(episode.split())
    ]
    write_lines(
        "d.csv", " ".join(["episode,step,state,action", *rows, "4,0,a,go 4,1,b,go 4,2,b,go"])
    )
    command = """fit d.csv --feature 'prize=state == "b"' --horizon 3 --unseen stay"""
    # Only step 0 is informative: "go" adds 2 * theta to the return, and 3 of 5 episodes choose it.
    assert capture_json(f"{command} --by-step")["theta"] == {"prize": approx(math.log(3 / 2) / 2)}
    assert capture_json(command)["theta"] != {"prize": approx(math.log(3 / 2) / 2)}


def test_fit_checkpoint_resumes_and_rejects_input_path():
    assert capture_json(f"{FIT_COMMAND} --checkpoint c") == capture_json(FIT_COMMAND)
    assert Path("c").exists()
    assert capture_json(f"{FIT_COMMAND} --checkpoint c")["theta"] == approx(
        capture_json(FIT_COMMAND)["theta"]
    )
    assert "would overwrite" in capture_input_error(f"{FIT_COMMAND} --checkpoint t.csv")


def test_fit_parquet_directory_matches_single_file():
    os.mkdir("parts")
    for name, rows in pd.read_csv("d.csv").groupby("episode"):
        rows.to_parquet(f"parts/{name}.parquet")
    assert capture_json(f"fit parts {MODEL_ARGUMENTS}")["theta"] == approx(
        capture_json(FIT_COMMAND)["theta"]
    )
    assert "would overwrite" in capture_input_error(
        f"fit parts {MODEL_ARGUMENTS} --report parts/a.parquet"
    )


def test_fit_with_scheduler_matches_local_fit():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        actual = capture_json(f"{FIT_COMMAND} --scheduler {cluster.scheduler_address}")
    assert actual["theta"] == approx(capture_json(FIT_COMMAND)["theta"])
