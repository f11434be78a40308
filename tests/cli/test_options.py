"""Options that control how tables are read, and option names in error messages."""

import click
import numpy as np
import pandas as pd
import pytest
from commands import (
    FIT_COMMAND,
    MODEL_ARGUMENTS,
    capture_input_error,
    capture_json,
    capture_stdout,
    capture_table,
)

import fastirl
from fastirl.cli import main
from fastirl.cli.messages import translate_message

ESTIMATED_MODEL_ARGUMENTS = "--feature \"waiting=action == 'wait'\" --discount 0.5 --unseen stay"


@pytest.fixture
def weighted_table():
    rows = pd.read_csv("d.csv")
    rows["weight"] = rows["episode"].map({"a": 100, "b": 200, "c": 300})
    rows.to_csv("w.csv", index=False)
    return rows


@pytest.mark.usefixtures("weighted_table")
@pytest.mark.parametrize(
    "command",
    [
        f"fit w.csv {MODEL_ARGUMENTS}",
        f"fit w.csv {ESTIMATED_MODEL_ARGUMENTS}",
        "predict a.fit --table choices --demonstrations w.csv",
        "compare a.fit b.fit --held-out w.csv",
    ],
)
def test_unspecified_weight_column_error_suggests_valid_options(command):
    for name in ("a.fit", "b.fit"):
        capture_stdout(f"{FIT_COMMAND} --save {name}")
    message = capture_input_error(command)
    for suggestion in ("--weight weight", "--weight False", "--weight-type sampling"):
        assert suggestion in message
    assert capture_stdout(f"{command} --weight False") == capture_stdout(
        command.replace("w.csv", "d.csv")
    )
    assert capture_stdout(f"{command} --weight weight") != capture_stdout(
        f"{command} --weight False"
    )
    assert capture_stdout(f"{command} --weight weight --weight-type sampling")


def test_weight_type_option_matches_library(weighted_table):
    model = fastirl.Tabular.from_tables("t.csv", "f.csv", terminal=["done"])
    demonstrations = fastirl.Demonstrations.from_table(
        weighted_table, weight="weight", weight_type="sampling"
    )
    actual = capture_json(f"fit w.csv {MODEL_ARGUMENTS} --weight weight --weight-type sampling")
    assert actual["se"] == pytest.approx(fastirl.fit(model, demonstrations).se.to_dict())


@pytest.mark.parametrize("model", [MODEL_ARGUMENTS, ESTIMATED_MODEL_ARGUMENTS])
def test_commands_read_partitioned_directory(model):
    pd.read_csv("d.csv").to_parquet("parts", partition_cols=["episode"])
    where = "--where \"episode != 'a'\""
    expected = capture_json(f"fit d.csv {model} {where} --save a.fit")
    actual = capture_json(f"fit parts {model} {where}")
    for key in ("theta", "se"):
        assert actual[key] == pytest.approx(expected[key])
    predict = "predict a.fit --table choices --demonstrations"
    assert capture_stdout(f"{predict} parts") == capture_stdout(f"{predict} d.csv")


def test_tuple_actions_round_trip_as_multiple_columns():
    actions = [(0, "a"), (1, "b")]
    model = fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, horizon=2, start=[1], actions=actions)
    fastirl.fit(model, model.solve([1]).simulate(50, seed=0)).save("a.fit")
    columns = "--action size --action color"
    capture_stdout(f"simulate a.fit {columns} --output s.csv")
    expected = np.mean(pd.read_csv("s.csv")["color"].dropna() == "b")
    choices = capture_table(f"predict a.fit --table choices --demonstrations s.csv {columns}")
    assert choices.set_index("color").loc["b", "observed"] == pytest.approx(expected)


@pytest.mark.parametrize("model", [MODEL_ARGUMENTS, ESTIMATED_MODEL_ARGUMENTS])
def test_fit_rejects_multiple_action_columns(model):
    assert "--action once" in capture_input_error(
        f"fit d.csv {model} --action action --action state"
    )


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("fit", "Pass drive_on=False.", "Pass --no-drive-on."),
        ("fit", "Pass first_link_given=True.", "Pass --first-link-given."),
        ("fit", "Pass by=['route', 'the age'].", "Pass --by route --by 'the age'."),
        ("fit", "Pass by=[].", "Pass --by ''."),
        ("fit", "The label 'by=x' is `unknown`.", "The label 'by=x' is `unknown`."),
        ("compare", "Pass unseen='stay'.", "Pass `fastirl fit --unseen stay`."),
    ],
)
def test_translate_message_converts_keywords_to_options(command, message, expected):
    context = click.Context(main.commands[command], parent=click.Context(main))
    assert translate_message(message, context) == expected
