"""Constraints, an estimated discount, elasticities and Vuong's test on the command line."""

import math

from commands import FIT_COMMAND, capture_input_error, capture_json, capture_stdout, capture_table
from pytest import approx


def test_fixed_and_bounds_set_the_coefficient():
    fixed = capture_json(f"{FIT_COMMAND} --fixed waiting=-1")
    bounded = capture_json(f"{FIT_COMMAND} --bounds waiting=,-1")
    assert fixed["theta"] == bounded["theta"] == {"waiting": -1}
    assert (fixed["status"], bounded["status"]) == ("converged", "boundary")
    assert "Swap" in capture_input_error(f"{FIT_COMMAND} --bounds waiting=1,0")
    assert "NAME=LOWER,UPPER" in capture_input_error(f"{FIT_COMMAND} --bounds waiting=1")


def test_saved_fit_with_estimated_discount_serves_other_commands():
    result = capture_json(f"{FIT_COMMAND} --horizon 6 --estimate-discount --save a.fit")
    assert list(result["theta"]) == ["waiting", "discount"]
    assert "discount" in capture_stdout("report a.fit")
    assert capture_table("predict a.fit")["probability"].between(0, 1).all()
    assert capture_table("simulate a.fit --episodes 3")["episode"].nunique() == 3
    episodes = capture_table("predict a.fit --table episodes")
    assert episodes["log_likelihood"].sum() == approx(result["log_likelihood"])


def test_elasticity_matches_closed_form():
    capture_stdout(f"{FIT_COMMAND} --save a.fit")
    table = capture_table("predict a.fit --table elasticities --attribute waiting --changed wait")
    # The share of waiting is exp(coefficient).
    assert table.set_index("action").loc["wait", "elasticity"] == approx(math.log(4 / 7))
    assert "--attribute" in capture_input_error("predict a.fit --table elasticities")


def test_compare_reports_criteria_and_vuong_test():
    capture_stdout(f"{FIT_COMMAND} --save a.fit")
    capture_stdout(f"{FIT_COMMAND} --fixed waiting=-1 --save b.fit")
    assert capture_json("compare a.fit b.fit --vuong")["b.fit"]["vuong"]["relation"] == "nested"
    text = capture_stdout("compare a.fit b.fit --vuong")
    assert all(word in text for word in ("AIC", "BIC", "Vuong test"))
