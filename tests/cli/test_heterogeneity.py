"""Choice tables, wide panels and traits on the command line give the results of Python."""

import numpy as np
import pandas as pd
from commands import capture_input_error, capture_json, capture_stdout, capture_table
from commands import input_directory as input_directory
from logit_models import MODE_FORMULA, fit_mode_choice, make_mode_table
from numpy.testing import assert_allclose

import fastirl

TABLE = make_mode_table(80)
COLUMNS = f"--action mode --formula '{MODE_FORMULA}'"


def test_long_choice_table_is_fitted_predicted_and_simulated():
    TABLE.to_csv("modes.csv", index=False)
    TABLE[TABLE.trip < 5].drop(columns="chosen").to_csv("new.csv", index=False)
    expected = fit_mode_choice(TABLE, cluster="person")
    summary = capture_stdout(f"fit modes.csv --case trip {COLUMNS} --cluster person --save m.fit")
    assert summary.strip() == expected.summary()
    new = capture_table(
        f"predict m.fit --demonstrations new.csv --case trip {COLUMNS} --chosen False"
    )
    assert_allclose(new[["probability", "se"]], expected.predict()[["probability", "se"]][:14])
    command = "predict m.fit --table elasticities --attribute income"
    for options in ("", f"--demonstrations modes.csv --case trip {COLUMNS}"):
        elasticities = capture_table(f"{command} {options}").elasticity
        assert_allclose(elasticities, expected.compute_elasticities("income").elasticity, atol=1e-8)
    assert capture_table("predict m.fit --table choices")["count"].sum() == 80
    sample = capture_table("simulate m.fit")
    assert len(sample) == len(TABLE) and (sample.groupby("case").chosen.sum() == 1).all()
    assert "--formula" in capture_input_error("predict m.fit --demonstrations new.csv --case trip")
    assert "--horizon" in capture_input_error(f"fit modes.csv --case trip {COLUMNS} --horizon 2")


def test_wide_choice_table_is_fitted():
    wide = TABLE.pivot(index=["trip", "income"], columns="mode", values=["time", "cost"])
    wide.columns = ["fare" if pair == ("cost", "bus") else "_".join(pair) for pair in wide.columns]
    wide.assign(pick=TABLE["mode"][TABLE.chosen == 1].to_numpy()).to_csv("wide.csv")
    summary = capture_stdout(
        f"fit wide.csv --wide --chosen pick {COLUMNS} --wide-column cost:bus=fare "
        "--available \"mode != 'train' or trip % 5 > 0\""
    )
    assert summary.strip() == fit_mode_choice(TABLE).summary()


def test_wide_panel_with_traits_is_fitted_and_simulated():
    rng, formula = np.random.default_rng(0), "I(action == 'wait'):skill"
    waits = rng.integers(3, size=40)
    panel = pd.DataFrame({"episode": range(40), "skill": rng.normal(size=40).round(1)})
    for step in range(3):
        panel[f"state{step}"] = np.where(waits >= step, "live", None)
        panel[f"action{step}"] = np.select([waits > step, waits == step], ["wait", "stop"], "")
    panel.to_csv("panel.csv", index=False)
    data = fastirl.Demonstrations.from_table(panel, wide=True, covariates="skill")
    model = fastirl.Tabular.from_tables("t.csv", formula, terminal="done", horizon=3, traits=data)
    expected = fastirl.fit(model, data)
    arguments = f'--transitions t.csv --terminal done --horizon 3 --formula "{formula}"'
    result = capture_json(f"fit panel.csv --wide --traits skill {arguments} --save p.fit")
    assert_allclose(result["log_likelihood"], expected.log_likelihood)
    assert_allclose(capture_table("predict p.fit").probability, expected.predict().probability)
    counts = capture_table("predict p.fit --table choices --demonstrations panel.csv --wide")
    assert counts["count"].sum() == data.decisions
    assert set(capture_table("simulate p.fit").skill) <= set(panel.skill)
