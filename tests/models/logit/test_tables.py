"""Every layout of a choice table gives one fit, and invalid rows are named."""

import numpy as np
import pandas as pd
import pytest
from logit_models import MODE_FORMULA, build_mode_model, fit_mode_choice, make_mode_table
from numpy.testing import assert_allclose

import fastirl
from fastirl import InputError, Logit

TABLE = make_mode_table(120)
CHOICES = TABLE[TABLE.chosen == 1].set_index("trip")["mode"]


def make_wide_table(pattern="{}_{}"):
    wide = TABLE.pivot(index="trip", columns="mode", values=["time", "cost"])
    wide.columns = [pattern.format(*pair) for pair in wide.columns]
    cases = TABLE.groupby("trip")[["person", "income"]].first()
    return wide.join(cases).assign(choice=CHOICES, rail=wide.index % 5 > 0).reset_index()


def build_wide_model(table, formula=MODE_FORMULA, **options):
    defaults = {"action": "mode", "available": {"train": "rail"}, "cluster": "person"}
    return Logit.from_wide_table(table, formula, **defaults | options)


def assert_reference_fit(model):
    expected = fit_mode_choice(TABLE, cluster="person")
    result = fastirl.fit(model, model.demonstrations)
    assert_allclose([result.theta, result.se], [expected.theta, expected.se], rtol=1e-8)


@pytest.mark.parametrize(
    "chosen",
    [TABLE.chosen == 1, TABLE.chosen.map({0: "No", 1: "Yes"}), TABLE.trip.map(CHOICES)],
    ids=["boolean", "words", "labels"],
)
def test_choice_codings_and_row_order_give_same_fit(chosen):
    table = TABLE.assign(chosen=chosen, task=TABLE.trip % 4).sample(frac=1, random_state=0)
    assert_reference_fit(build_mode_model(table, case=["person", "task"], cluster="person"))


@pytest.mark.parametrize("chosen", [[0, 1, 1, 0, 0, 1], [1, 1, 0, 0, 1, 1]], ids=["flag", "label"])
def test_actions_0_and_1_are_told_from_flags(chosen):
    table = {"case": [1, 1, 2, 2, 3, 3], "action": [0, 1] * 3, "chosen": chosen}
    actions = Logit.from_table(table, "action").demonstrations.actions
    assert actions.ravel().tolist() == [1, 0, 1]


def test_unavailable_rows_may_be_empty(tmp_path):
    missing = TABLE[(TABLE.trip % 5 == 0) & (TABLE["mode"] == "bus")]
    missing = missing.assign(mode="train", chosen=0, time=np.nan, cost=np.nan, runs=False)
    path = tmp_path / "modes.csv"
    pd.concat([TABLE.assign(runs=True), missing]).to_csv(path, sep=";", decimal=",", index=False)
    assert_reference_fit(build_mode_model(path, available="runs", cluster="person"))


@pytest.mark.parametrize("pattern", ["{}_{}", "{}.{}", "{1}{0}"])
def test_wide_table_gives_same_fit(pattern):
    assert_reference_fit(build_wide_model(make_wide_table(pattern)))


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_wide_file_with_codes_and_expressions_gives_same_fit(tmp_path, suffix):
    table = make_wide_table().replace({"choice": {"bus": 1, "car": 2, "train": 3}})
    table = table.assign(minutes=table.pop("time_car") * 60)
    if suffix == "csv":
        table.to_csv(tmp_path / "wide.csv", sep=";", decimal=",", index=False)
    else:
        table.to_excel(tmp_path / "wide.xlsx", index=False)
    model = build_wide_model(
        tmp_path / f"wide.{suffix}",
        actions={1: "bus", 2: "car", 3: "train"},
        columns={"time": {"car": "minutes / 60"}},
        available="rail or mode != 'train'" if suffix == "xlsx" else {3: "rail"},
        case="trip",
    )
    assert_reference_fit(model)


def test_wide_file_without_choices_is_predicted(tmp_path):
    make_wide_table().drop(columns="choice").to_csv(tmp_path / "new.csv", index=False)
    model = build_wide_model(tmp_path / "new.csv", chosen=False, actions=["bus", "car", "train"])
    fit = fit_mode_choice(TABLE)
    pd.testing.assert_frame_equal(fit.predict(model=model), fit.predict())


def edit_cell(table, row, column, value):
    table = table.astype({column: object}) if isinstance(value, str) else table.copy()
    table.loc[row, column] = value
    return table


FIRST_CHOICE = int(TABLE.chosen.argmax())


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (edit_cell(TABLE, FIRST_CHOICE, "chosen", 0), {}, "row 0 .*trip 0 has no chosen row"),
        (edit_cell(TABLE, 1 - FIRST_CHOICE, "chosen", 1), {}, "row 1 .*second chosen row.*row 0"),
        (edit_cell(TABLE, 7, "chosen", 2), {}, "row 7 .*chosen is 2"),
        (edit_cell(TABLE, 1, "mode", "bus"), {}, "row 1 .*'bus' again"),
        (edit_cell(TABLE, 1, "mode", "Car"), {}, "'Car'"),
        (edit_cell(TABLE, 5, "time", np.nan), {}, "row 5 .*time is empty"),
        (edit_cell(TABLE, 5, "time", "slow"), {}, "row 5 .*'slow'"),
        (edit_cell(TABLE, 1, "person", 9), {"cluster": "person"}, "row 1 .*one cluster"),
        (edit_cell(TABLE, 1, "income", 9), {"covariates": "income"}, "row 1 .*income differs"),
        (TABLE, {"weight": "cost"}, "row 1 .*one weight"),
        (TABLE, {"available": "trip > 0"}, f"row {FIRST_CHOICE} .*`available` excludes"),
        (TABLE, {"available": "cost"}, "row 0 .*1 if available"),
        (TABLE, {"formula": "np.log(time - 9)"}, "row 0 .*is nan"),
        (TABLE, {"formula": "time + I(mode == 'boat')"}, "never is"),
        (TABLE, {"formula": "time + chosen"}, "formula uses 'chosen'"),
        (TABLE, {"clusters": "person"}, "nearest is 'cluster'"),
        (TABLE.assign(weight=2), {}, "ambiguous"),
    ],
)
def test_invalid_long_table_is_rejected(table, options, message):
    with pytest.raises(InputError, match=message):
        build_mode_model(table, **options)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_wide_table(), {"available": None}, "row 0 .*mode 'train', time is empty"),
        (make_wide_table().drop(columns="cost_car"), {}, "no column of cost for the action 'car'"),
        (make_wide_table().query("choice != 'bus'"), {}, "'bus', which is never chosen"),
        (make_wide_table().assign(cost=1), {}, "both the column 'cost'"),
        (make_wide_table(), {"actions": ["car", "train"]}, "'bus', which is not in `actions`"),
        (make_wide_table(), {"case": "person"}, "row 1 .*one row for each case"),
        (make_wide_table(), {"available": {"tram": "rail"}}, "available names 'tram'"),
    ],
)
def test_invalid_wide_table_is_rejected(table, options, message):
    with pytest.raises(InputError, match=message):
        build_wide_model(table, **options)


def test_formula_reads_columns_in_any_letter_case():
    table, formula = make_mode_table(), "C(mode) + I(time * (mode == 'car')) + cost"
    expected = fit_mode_choice(table, formula).theta
    pd.testing.assert_series_equal(
        fit_mode_choice(table.assign(c=0, car=0).rename(columns=str.upper), formula).theta, expected
    )


@pytest.mark.parametrize("template", ["${}", "{} €", "{}%", "{} min", "{}km"])
def test_numbers_with_units_are_not_categories(template):
    table = make_mode_table()
    with pytest.raises(InputError, match=r"row 0 .*no units"):
        build_mode_model(table.assign(cost=table.cost.map(template.format)))
