from commands import capture_input_error, capture_json, capture_stdout, capture_table
from model_free_models import build_table, simulate_chain
from numpy.testing import assert_allclose

import fastirl

FIT_COMMAND = "fit log.csv --state x --state noise --discount 0.9 --feature level=x/5"
EFFORT = """--feature 'effort=action == "work"'"""


def test_model_free_fit_is_saved_and_predicts():
    model, data, _ = simulate_chain(hazard=0.3)
    build_table(data).to_csv("log.csv", index=False)
    expected = fastirl.fit(model, data)
    capture_json(f"{FIT_COMMAND} {EFFORT} --model-free --save a.fit")
    assert_allclose(abs(fastirl.load("a.fit").theta - expected.theta) / expected.se, 0, atol=1e-6)
    table = capture_table("predict a.fit")
    assert len(table) == 2 * data.decisions and {*table["action"]} == {"rest", "work"}
    choices = "predict a.fit --table choices --demonstrations log.csv --state x --state noise"
    assert "predicted" in capture_stdout(choices)
    assert "no dynamics to simulate" in capture_input_error("simulate a.fit")
    assert "--model-free" in capture_input_error(FIT_COMMAND)
    assert "--unseen does not apply" in capture_input_error(
        f"{FIT_COMMAND} --model-free --unseen stay"
    )
