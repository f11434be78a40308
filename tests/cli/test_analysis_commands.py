"""The `report`, `identify`, `plan`, `predict`, `compare` and `simulate` commands."""

import math
from pathlib import Path

import pandas as pd
import pytest
from commands import (
    FIT_COMMAND,
    MODEL_ARGUMENTS,
    capture_input_error,
    capture_json,
    capture_stdout,
    capture_table,
    run_command,
    write_lines,
)
from pytest import approx

WAIT_PROBABILITY = 4 / 7  # at the maximum likelihood estimate


@pytest.fixture
def saved_fit_summary():
    """Save a fit as a.fit and return the printed summary."""
    return capture_stdout(f"{FIT_COMMAND} --errors hessian --save a.fit")


def test_report_matches_fit_output(saved_fit_summary):
    assert capture_stdout("report a.fit") == saved_fit_summary
    assert capture_json("report a.fit") == capture_json(f"{FIT_COMMAND} --errors hessian")
    assert capture_stdout("report a.fit -o a.html --title '<Waiting>'") == ""
    assert "&lt;Waiting&gt;" in Path("a.html").read_text(encoding="utf-8")
    capture_stdout(f"{FIT_COMMAND} --report b.html")
    assert "waiting" in Path("b.html").read_text(encoding="utf-8")


def test_identify_reports_rank_with_and_without_data():
    write_lines("f.csv", "state,action,once,twice live,wait,1,2 live,stop,0,0")
    capture_stdout(f"{FIT_COMMAND} --save a.fit")
    for source in ("a.fit", MODEL_ARGUMENTS):
        actual = capture_json(f"identify {source}")
        assert (actual["rank"], actual["determined"]) == (1, [])
        assert actual["combinations"] == [approx({"once": 1, "twice": 2})]
        assert actual["null"][0]["once"] == approx(-2 * actual["null"][0]["twice"])
        assert "Determined in combination: once + 2*twice" in capture_stdout(f"identify {source}")


def test_plan_scales_pilot_sample_size(saved_fit_summary):
    episode_count = math.ceil(3 * (0.327327 / 0.1) ** 2)
    actual = capture_json("plan a.fit --se waiting=0.1")
    assert (actual["episodes"], actual["more"]) == (episode_count, episode_count - 3)
    assert "--se, --excess-kl" in capture_input_error("plan a.fit")


def test_plan_from_theta_is_exact_or_simulated():
    # The wait count is geometric; its variance p / (1 - p)^2 = 2 is the information per episode.
    command = f"plan {MODEL_ARGUMENTS} --start live --theta waiting={math.log(0.5)} --se 0.01"
    assert capture_json(command)["episodes"] == 5000
    actual = capture_json(f"{command} --steps 100")
    assert actual["episodes"] == actual["more"] == approx(5000, rel=0.1)
    assert "simulated" in capture_stdout(f"{command} --steps 100")
    assert "--start" in capture_input_error(command.replace("--start live", ""))


def test_predict_writes_each_table(saved_fit_summary):
    policy = capture_table("predict a.fit").set_index("action")
    assert policy["probability"].to_dict() == approx(
        {"wait": WAIT_PROBABILITY, "stop": 1 - WAIT_PROBABILITY}
    )
    half_level_policy = capture_table("predict a.fit --level 0.5").set_index("action")
    assert (half_level_policy["lower"] > policy["lower"]).all()
    rewards = capture_table("predict a.fit --table rewards --no-intervals --state place")
    assert rewards.to_dict("list") == {
        "place": ["live", "live"],
        "action": ["stop", "wait"],
        "reward": approx([0, math.log(WAIT_PROBABILITY)]),
    }
    write_lines("new.csv", "who,step,state,action x,0,live,wait x,1,live,stop")
    choices = capture_table("predict a.fit --table choices --demonstrations new.csv --episode who")
    assert choices["observed"].tolist() == [0.5, 0.5]
    assert choices["predicted"].tolist() == approx([1 - WAIT_PROBABILITY, WAIT_PROBABILITY])
    assert "It has policy" in capture_input_error("predict a.fit --table flows")
    assert "--level does not apply" in capture_input_error(
        "predict a.fit --table choices --level 0.9"
    )


def test_predict_output_file_matches_stdout(saved_fit_summary):
    assert capture_stdout("predict a.fit -o p.csv") == ""
    assert Path("p.csv").read_bytes() == run_command("predict a.fit").stdout_bytes


def test_compare_matches_exact_kl_and_held_out_score(saved_fit_summary):
    write_lines("e.csv", "episode,step,state,action a,0,live,wait a,1,live,stop")
    capture_stdout(f"fit e.csv {MODEL_ARGUMENTS} --save b.fit")
    actual = capture_json("compare a.fit b.fit --held-out e.csv")["b.fit"]
    step_kl = WAIT_PROBABILITY * math.log(2 * WAIT_PROBABILITY) + (1 - WAIT_PROBABILITY) * math.log(
        2 - 2 * WAIT_PROBABILITY
    )
    assert actual["kl"] == approx(step_kl / (1 - WAIT_PROBABILITY))
    assert actual["held_out"] == approx(math.log(0.5))
    assert f"{actual['kl']:.4g}" in capture_stdout("compare a.fit b.fit")
    assert capture_stdout("compare a.fit b.fit --format latex").count(r"\begin{tabular}") == 2
    assert "two or more" in capture_input_error("compare a.fit")


def test_compare_omits_kl_for_different_state_spaces(saved_fit_summary):
    capture_stdout("demo bus --save b.fit")
    result = run_command("compare a.fit b.fit")
    assert result.exit_code == 0 and "theta11" in result.stdout and "KL" not in result.stdout
    assert result.stderr.startswith("Warning: b.fit has no distance")


def test_simulate_follows_fit_and_seed(saved_fit_summary):
    assert capture_table("simulate a.fit")["episode"].nunique() == 3
    command = "simulate a.fit --episodes 4000"
    assert (
        capture_stdout(command) == capture_stdout(command) != capture_stdout(f"{command} --seed 1")
    )
    for options, probability in (("", WAIT_PROBABILITY), (f"--theta waiting={math.log(0.2)}", 0.2)):
        actions = capture_table(f"{command} {options}")["action"].dropna()
        assert (actions == "wait").mean() == approx(probability, abs=0.02)


@pytest.mark.parametrize(
    ("state_label", "wait_label", "stop_label"),
    [("NA", "007", "7"), ("=1+1", "-left", "@home"), ("é;=1", "+x", "-1"), ("''=a", "'a", "a")],
)
def test_simulate_output_round_trips_special_labels(state_label, wait_label, stop_label):
    for name in ("t.csv", "f.csv"):
        text = Path(name).read_text().replace("live", state_label).replace("stop", stop_label)
        write_lines(name, text.replace("wait,", f"{wait_label},"))
    start = state_label.replace("''", "'")
    capture_stdout(
        f'simulate {MODEL_ARGUMENTS} "--start={start}=1" --theta waiting=-1 '
        "--episodes 3000 -o s.csv"
    )
    cells = pd.read_csv("s.csv", dtype=str, keep_default_na=False)[["state", "action"]]
    assert not any(cell[:1] in ("=", "+", "@") or cell == "-left" for cell in cells.to_numpy().flat)
    assert capture_json(f"fit s.csv {MODEL_ARGUMENTS}")["theta"] == {
        "waiting": approx(-1, abs=0.06)
    }


def test_simulate_output_round_trips_state_columns_and_origin():
    write_lines("t.csv", "n,kind,action,next_n,next_kind,probability 0,a,go,1,b,1 0,a,rest,0,a,1")
    model = (
        "--transitions t.csv --state n --state kind --terminal 1,b --start 0,a --horizon 3 "
        """--origin 16 --step age --feature 'go=action == "go"'"""
    )
    capture_stdout(f"simulate {model} --episode who --theta go=1 --episodes 3000 -o s.csv")
    assert Path("s.csv").read_text().startswith("who,age,n,kind,action\n0,16,0,a,")
    actual = capture_json(f"fit s.csv {model} --episode who --save a.fit")
    assert actual["theta"] == {"go": approx(1, abs=0.15)}
    first_row = capture_table("predict a.fit --no-intervals").iloc[0]
    assert first_row[:4].to_dict() == {"step": 16, "state_1": 0, "state_2": "a", "action": "go"}
    capture_stdout("simulate a.fit --state n --state kind --step age -o again.csv")
    assert capture_json(f"fit again.csv {model}")["theta"] == approx(actual["theta"], abs=0.15)
    assert "2 part" in capture_input_error("simulate a.fit --state n")
