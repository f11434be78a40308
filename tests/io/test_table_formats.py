"""Tables and files as R, Stata, Excel, pandas, Polars and Arrow write them."""

import gzip
import os
import re
import subprocess
import sys
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations
from fastirl.io.readers import read_table
from fastirl.report.delimited import write_csv
from fastirl.utils import memory


@pytest.fixture
def data_directory(tmp_path_factory):
    """A directory whose path omits the test's name, which a message pattern could match."""
    return tmp_path_factory.mktemp("data")


def build_panel_model(actions=("keep", "replace")):
    transitions = np.random.default_rng(0).dirichlet(np.ones(5), (5, 2))
    features = {"cost": np.tile([0, 1.0], (5, 1)), "wear": np.outer(range(5), [1, 0])}
    return fastirl.Tabular(
        transitions, features, discount=0.9, start=np.full(5, 0.2), actions=list(actions)
    )


def simulate_panel(actions=("keep", "replace")):
    """Return 200 episodes of 5 decisions, each with a final row whose action is missing."""
    demonstrations = build_panel_model(actions).solve([-1, -0.5]).simulate(200, steps=5, seed=0)
    return demonstrations.to_table().astype({"action": object})


def fit_estimated_model(table, actions=("keep", "replace"), **options):
    keep, replace = actions
    features = {"cost": f"action == '{replace}'", "wear": f"state * (action == '{keep}')"}
    model = fastirl.Tabular.from_demonstrations(table, features, discount=0.9, **options)
    return fastirl.fit(model, model.demonstrations)


def format_r_table(table, separator=",", row_name_header=True):
    """Return the text that R writes: quoted strings and row names, and unquoted NA if missing."""

    def format_cell(value):
        if pd.isna(value):
            return "NA"
        return f'"{value}"' if isinstance(value, str) else str(value)

    rows = [[""] * row_name_header + list(table.columns)]
    rows += [[str(index), *row] for index, row in enumerate(table.itertuples(index=False), 1)]
    return "".join(separator.join(map(format_cell, row)) + "\n" for row in rows)


def test_unquoted_na_from_r_is_a_missing_action(data_directory):
    """R's write.csv writes 10% of the actions as unquoted NA.
    Expected: the fit of the same table with missing values."""
    panel = simulate_panel().dropna()
    panel.loc[np.random.default_rng(1).random(len(panel)) < 0.1, "action"] = None
    expected = fit_estimated_model(panel, gaps="split")
    path = data_directory / "panel.csv"
    path.write_text(format_r_table(panel))
    assert_allclose(fit_estimated_model(path, gaps="split").theta, expected.theta, rtol=1e-5)


def test_actions_that_differ_only_in_case_are_not_distinct(data_directory):
    """A quarter of the episodes have Keep and Replace, the rest keep and replace.
    Expected: an error that names both spellings, and a remedy that declares them."""
    panel = simulate_panel().dropna()
    expected = fit_estimated_model(panel)
    variant = panel["action"].str.title()
    path = data_directory / "panel.csv"
    panel.assign(action=panel["action"].where(panel["episode"] < 150, variant)).to_csv(
        path, index=False
    )
    with pytest.raises(fastirl.InputError, match=r"'Keep' and 'keep'.*actions="):
        fit_estimated_model(path)
    table = pd.read_csv(path)
    actual = fit_estimated_model(table.assign(action=table["action"].str.lower()))
    assert_allclose(actual.theta, expected.theta, rtol=1e-5)
    actions = ["Keep", "Replace", "keep", "replace"]
    categorical = table.astype({"action": "category"})
    categorical.to_parquet(parquet_path := data_directory / "panel.parquet")
    for data in (path, categorical, parquet_path):
        with pytest.raises(
            fastirl.InputError, match=r"'Keep' and 'keep'.*actions=, or rename one\.$"
        ):
            fit_estimated_model(data)
        model = fastirl.Tabular.from_demonstrations(
            data, "C(action)", discount=0.9, actions=actions
        )
        assert list(model.actions) == actions


def test_decimal_comma_makes_period_a_thousands_separator(data_directory):
    """A tab-separated file has the price 1.250 and, in another column, 1,75.
    Expected: an error that asks for the decimal mark, with which the price is 1250."""
    states, actions = ["s"] * 3, ["a", "b", "c"]
    transitions = {"state": states, "action": actions, "next_state": states, "probability": [1] * 3}
    path = data_directory / "features.txt"
    path.write_text(
        "state\taction\tprice\twear\ns\ta\t900\t1,75\ns\tb\t1.250\t0,25\ns\tc\t3.400\t0,5\n"
    )
    utilities = -0.001 * np.array([900, 1250, 3400]) - np.array([1.75, 0.25, 0.5])
    with pytest.raises(fastirl.InputError, match=r"line 3, price is '1\.250'.*decimal="):
        fastirl.Tabular.from_tables(transitions, path, horizon=1)
    model = fastirl.Tabular.from_tables(transitions, path, horizon=1, decimal=",")
    policy = model.solve({"price": -0.001, "wear": -1.0}).policy[0, 0]
    assert_allclose(policy, np.exp(utilities) / np.exp(utilities).sum(), rtol=1e-6)


def format_dated_panel(panel, start, interval_days, date_format="%Y-%m-%d"):
    dates = pd.Timestamp(start) + pd.to_timedelta(panel["step"] * interval_days, unit="D")
    return panel.dropna().assign(step=dates).to_csv(index=False, date_format=date_format)


FILE_ENCODERS = {
    "utf16_with_byte_order_mark": lambda panel: panel.to_csv(index=False, sep="\t").encode(
        "utf-16"
    ),
    "cp1252_in_unused_column": lambda panel: (
        panel.assign(note="café").to_csv(index=False).encode("cp1252")
    ),
    "day_first_dates_with_slashes": lambda panel: format_dated_panel(
        panel, "2024-01-29", 1, "%d/%m/%Y"
    ).encode(),
    "day_first_dates_with_periods": lambda panel: format_dated_panel(
        panel, "2024-01-29", 1, "%d.%m.%Y"
    ).encode(),
    "stata_dates": lambda panel: (
        format_dated_panel(panel, "2024-01-29", 1, "%d%b%Y").lower().encode()
    ),
    "iso_dates_every_42_days": lambda panel: format_dated_panel(panel, "2024-01-20", 42).encode(),
    "iso_dates_every_13_weeks": lambda panel: format_dated_panel(panel, "2024-02-01", 91).encode(),
    "r_na_as_final_action": lambda panel: format_r_table(panel).encode(),
    "r_write_table_with_spaces": lambda panel: format_r_table(
        panel, " ", row_name_header=False
    ).encode(),
    "utf16_without_byte_order_mark": lambda panel: panel.to_csv().encode("utf-16-le"),
    "r_write_table": lambda panel: format_r_table(
        panel.dropna(), "\t", row_name_header=False
    ).encode(),
}


@pytest.mark.parametrize("file_format", FILE_ENCODERS)
def test_unambiguous_file_is_read_without_options(data_directory, file_format):
    """One panel is saved in an encoding, date format or layout of Excel, R or Stata.
    Expected: 200 episodes, and the fit of the data frame."""
    panel, model = simulate_panel(), build_panel_model()
    expected = fastirl.fit(model, Demonstrations.from_table(panel))
    path = data_directory / "panel.csv"
    path.write_bytes(FILE_ENCODERS[file_format](panel))
    data = Demonstrations.from_table(path)
    actual = fastirl.fit(model, data)
    assert len(data) == 200
    assert_allclose(actual.theta, expected.theta, rtol=1e-5)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


def write_stata(table, directory, **options):
    table.to_stata(directory / "table.dta", write_index=False, **options)
    return directory / "table.dta"


def write_parquet(table, directory):
    table.to_parquet(directory / "table.parquet")
    return directory / "table.parquet"


@pytest.fixture(params=[write_stata, write_parquet], ids=["stata", "parquet"])
def float32_path(request, data_directory):
    """A file of 100 one-step episodes whose states are 0.0, 0.1, ..., 9.9 in single precision."""
    states = (np.arange(100) / 10).astype("float32")
    table = pd.DataFrame({"episode": np.arange(100), "step": 0, "state": states, "action": 1})
    return request.param(table, data_directory)


def test_float32_values_on_bin_edges_are_binned_as_decimals(float32_path):
    """The float32 states 0.0, 0.1, ..., 9.9 are binned at width 0.1. Expected: bins 0 to 99."""
    data = Demonstrations.from_table(float32_path, bins={"state": 0.1})
    assert np.ravel(data.states).tolist() == list(range(100))


def test_float32_values_are_filtered_as_decimals(float32_path):
    """The float32 states 0.0, 0.1, ..., 9.9 are filtered by state <= 0.3. Expected: 4 episodes."""
    assert len(Demonstrations.from_table(float32_path, where="state <= 0.3")) == 4


def build_episode_table():
    return pd.DataFrame({"episode": 1, "step": [0, 1, 2], "state": [1, 7, 3], "action": [0, 1, 1]})


def assign_hourly_steps(table, utc_start):
    steps = pd.date_range(utc_start, periods=len(table), freq="h", tz="UTC")
    return table.assign(step=steps.tz_convert("America/New_York"))


TABLE_CONVERTERS = {
    "parquet_with_step_as_range_index": lambda table, directory: write_parquet(
        table.drop(columns="step").set_axis(pd.RangeIndex(3, name="step")), directory
    ),
    "stata_repeated_label_in_unused_column": lambda table, directory: write_stata(
        table.assign(note=[1, 2, 1]), directory, value_labels={"note": {1: "other", 2: "other"}}
    ),
    "stata_labeled_step": lambda table, directory: write_stata(
        table, directory, value_labels={"step": {0: "baseline"}}
    ),
    "stata_weeks_across_new_year": lambda table, directory: write_stata(
        table.assign(step=pd.to_datetime(["2019-12-17", "2019-12-24", "2020-01-01"])),
        directory,
        convert_dates={"step": "tw"},
    ),
    "hourly_across_daylight_saving_start": lambda table, _: assign_hourly_steps(
        table, "2024-03-10 06:00"
    ),
    "hourly_across_daylight_saving_end": lambda table, _: assign_hourly_steps(
        table, "2024-11-03 05:00"
    ),
    "polars_int128_in_unused_column": lambda table, _: pl.from_pandas(table).with_columns(
        note=pl.lit(1, pl.Int128)
    ),
    "arrow_record_batch": lambda table, _: pa.table(table).to_batches()[0],
}


@pytest.mark.parametrize("source", TABLE_CONVERTERS)
def test_valid_frame_or_file_is_read(data_directory, source):
    """Three consecutive decisions come from pandas, Polars, Arrow or Stata.
    Expected: one episode with the states 1, 7, 3 and the actions 0, 1, 1."""
    table = TABLE_CONVERTERS[source](build_episode_table(), data_directory)
    data = Demonstrations.from_table(table)
    assert len(data) == 1
    assert list(data.states[0]) == [1, 7, 3]
    assert list(data.actions[0]) == [0, 1, 1]


def test_interval_states_are_read():
    """The states 1, 7, 3 are binned by pd.cut. Expected: the labels (0, 5], (5, 10], (0, 5]."""
    table = build_episode_table()
    data = Demonstrations.from_table(table.assign(state=pd.cut(table["state"], [0, 5, 10])))
    assert [str(state) for state in data.states[0]] == ["(0, 5]", "(5, 10]", "(0, 5]"]
    assert list(data.actions[0]) == [0, 1, 1]


def test_integer_column_names_are_accepted():
    """A frame has the columns 0 to 3 and ten one-step episodes; three choose action 1.
    Expected: the coefficient log(3 / 7)."""
    table = pd.DataFrame([[index, 0, 0, int(index < 3)] for index in range(10)])
    data = Demonstrations.from_table(table, episode=0, step=1, state=2, action=3)
    fit = fastirl.fit(fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, horizon=1), data)
    assert fit.theta["taste"] == pytest.approx(np.log(3 / 7), abs=1e-5)


# The first read loads the lazily imported modules, so that they do not count against the limit.
MEMORY_LIMITED_READER = """
import resource, sys
import psutil
import fastirl

fastirl.Demonstrations.from_table(sys.argv[1])
limit = psutil.Process().memory_info().vms + 600 * 2**20
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    data = fastirl.Demonstrations.from_table(sys.argv[2])
except fastirl.InputError as error:
    print("InputError:", error)
else:
    print(len(data), *data.states[0], *data.actions[0])
"""

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")


def read_with_memory_limit(small_path, path):
    """Return the output of a subprocess that reads `path` with 600 MiB of free address space."""
    limits = {"FASTIRL_THREADS": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_READER, small_path, path],
        env=os.environ | limits,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr[-1000:]
    return result.stdout.strip()


@requires_linux
def test_gzip_file_larger_than_memory_is_rejected(data_directory):
    """A 1.5 MB gzip file expands to 1 GiB of one repeated row, with 600 MiB available.
    Expected: an InputError about memory, not a MemoryError."""
    header, row = gzip.compress(b"episode,step,state,action\n"), b"0,0,a,b\n"
    small_path, path = data_directory / "first.csv.gz", data_directory / "second.csv.gz"
    small_path.write_bytes(header + gzip.compress(row))
    path.write_bytes(header + gzip.compress(row * 2**20) * 128)
    output = read_with_memory_limit(small_path, path)
    assert re.match(r"(?s)InputError: .*of memory", output)


@requires_linux
def test_sparse_unused_sheet_is_not_allocated_densely(data_directory):
    """A 5 kB workbook has a second sheet with cells at A1 and Z1048576, with 600 MiB available.
    Expected: the first sheet's one episode, with state a and action b."""
    small_path, path = data_directory / "first.xlsx", data_directory / "second.xlsx"
    workbook = openpyxl.Workbook()
    workbook.active.append(["episode", "step", "state", "action"])
    workbook.active.append([0, 0, "a", "b"])
    workbook.save(small_path)
    notes = workbook.create_sheet("notes")
    notes["A1"] = notes["Z1048576"] = "x"
    workbook.save(path)
    assert read_with_memory_limit(small_path, path) == "1 a b"


def test_summary_omits_terminal_escape_characters():
    """A feature's name contains the escape sequence that clears a terminal.
    Expected: the summary has the estimate log(3) and no ESC character."""
    model = fastirl.Tabular([[0, 0]], {"a\x1b[2Jb": [[1, 0]]}, horizon=1)
    summary = fastirl.fit(model, Demonstrations([[0], [0]], [[0], [1]], weights=[30, 10])).summary()
    assert "\x1b" not in summary
    assert re.search(r"1\.09[89]", summary)


def read_labels(source, name="state"):
    table = read_table(source, "test", [name])
    return [table.read_labels(name, required=False)[row] for row in range(len(table))]


def write_text(directory, text):
    (directory / "table.csv").write_text(text, encoding="utf-8")
    return directory / "table.csv"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"state","x"\n"a",1\nNA,2\n"NA",3\n', ["a", None, "NA"]),
        ('"state","x"\n1,1\nNA,2\n', [1, None]),
        ('state,x\n"a",1\nNA,2\n', ["a", None]),
        ('state,x\na,1\nNA,2\n"NA",3\n', ["a", None, "NA"]),
        ("state,x\na,1\nNA,2\n", ["a", "NA"]),
        ('state,x\n"a,b",1\nNA,2\nc,3\n', ["a,b", "NA", "c"]),
        ("state,x\n10.0,1\n,2\n2.0,3\n", [10, None, 2]),
        ('state,x\n"10.0",1\n"2.0",3\n', ["10.0", "2.0"]),
    ],
)
def test_quoting_determines_the_meaning_of_a_cell(data_directory, text, expected):
    assert read_labels(write_text(data_directory, text)) == expected


@pytest.mark.parametrize(
    ("marker", "actions"), [("NA", ("keep", "replace")), (".", ("keep", "replace")), ("NaN", "01")]
)
def test_unquoted_missing_marker_is_rejected_if_labels_are_inferred(
    data_directory, marker, actions
):
    panel = simulate_panel(actions)

    def infer_actions(missing):
        text = panel.fillna({"action": "@"}).to_csv(index=False).replace("@", missing)
        path = write_text(data_directory, text)
        options = {"discount": 0.9, "unseen": "stay"}
        return [*map(str, fastirl.Tabular.from_demonstrations(path, "state", **options).actions)]

    with pytest.raises(fastirl.InputError, match=f"line 7, action is {marker}, .*missing"):
        infer_actions(marker)
    assert infer_actions("") == list(actions)
    panel.loc[0, "action"] = None
    panel = panel[panel["step"] == 0]
    assert marker in infer_actions(f'"{marker}"')


def test_write_csv_quotes_a_label_that_resembles_a_missing_value(data_directory):
    write_csv(simulate_panel(("keep", "NA")), path := data_directory / "panel.csv")
    model = fastirl.Tabular.from_demonstrations(path, "C(action)", discount=0.9)
    assert list(model.actions) == ["NA", "keep"]


def test_na_among_codes_is_a_label(data_directory):
    path = write_text(data_directory, "episode,step,state,action\n1,0,NA,a\n1,1,EU,b\n1,2,NA,\n")
    model = fastirl.Tabular.from_demonstrations(path, "C(action)", horizon=2, unseen="stay")
    assert list(model.states) == ["EU", "NA"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pl.Series([2**70, 1], dtype=pl.Int128), [str(2**70), "1"]),
        (pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])), ["b", "a"]),
        (pa.array([b"b", b"a"]), ["b", "a"]),
        (pa.array(["b", "a"], pa.string_view()), ["b", "a"]),
        (pa.RunEndEncodedArray.from_arrays([2], ["a"]), ["a", "a"]),
        (pa.array(np.float32([0.1, 0.3])).dictionary_encode(), [0.1, 0.3]),
        (np.float16([0.1, 0.3]), [0.1, 0.3]),
        (np.float32([0.1, 123456792]), [0.1, 123456792]),
        (pa.array([Decimal("0.1")], pa.decimal32(3, 1)), [Decimal("0.1")]),
        (pd.period_range("2024Q1", periods=2, freq="Q"), ["2024Q1", "2024Q2"]),
        (pa.array(pd.interval_range(0, 2).array), ["(0, 1]", "(1, 2]"]),
        (pd.Categorical([1, "a", 1]), ["1", "a", "1"]),
    ],
)
def test_column_type_converts_to_python_labels(column, expected):
    assert read_labels({"state": column}) == expected


def test_stata_codes_that_share_a_label_stay_distinct(data_directory):
    labels = {"state": {1: "other", 7: "other"}}
    path = write_stata(build_episode_table(), data_directory, value_labels=labels)
    assert read_labels(path) == ["other (1)", "other (7)", "3"]


def test_stata_alphabetical_codes_are_not_steps(data_directory):
    labels = {"step": {1: "Feb", 2: "Jan", 3: "Mar"}}
    table = build_episode_table().assign(step=[2, 1, 3])
    with pytest.raises(fastirl.InputError, match="step is 'Jan'"):
        Demonstrations.from_table(write_stata(table, data_directory, value_labels=labels))


def test_decimal_option_leaves_numeric_workbook_cells_unchanged(data_directory):
    frame = pd.DataFrame({"state": ["a", "b", "c"], "cost": [1.125, "1.250", "0,5"]})
    frame.to_excel(data_directory / "table.xlsx", index=False)
    table = read_table(data_directory / "table.xlsx", "features", ["state"], decimal=",")
    assert table.read_numbers("cost").tolist() == [1.125, 1250, 0.5]


def test_commas_in_labels_do_not_set_the_decimal_mark():
    table = read_table({"state": ["1,2"], "cost": ["1.250"]}, "features", ["state"])
    table.read_labels("state")
    assert table.read_numbers("cost").tolist() == [1.25]


@pytest.mark.parametrize(
    "steps",
    [
        ["1/30/24", "1/31/24", "2/1/24"],
        ["Jan 31, 2024", "February 1, 2024", "2 Feb 2024"],
        ["31/01/2024 11:30 PM", "01/02/2024 12:30 AM", "01/02/2024 1:30 AM"],
        ["2019w51", "2019w52", "2020w1"],
        ["2020-W52", "2020-W53", "2021-W01"],
        ["2019m9", "2019m10", "2019m11"],
        ["2019q4", "2020q1", "2020q2"],
        ["2019-12", "2020-01", "2020-02"],
        ["2020-01-01", "2021-07-01", "2023-01-01"],
        ["2024-11-03T01:45-04:00", "2024-11-03T01:00-05:00", "2024-11-03T01:15-05:00"],
        ["2024-03-09T18:00-05:00", "2024-03-10T06:00-04:00", "2024-03-10T18:00-04:00"],
        pd.period_range("2024-01-01", periods=3, freq="W"),
        pd.date_range("2024-03-09", periods=3, tz="America/New_York"),
    ],
    ids=lambda steps: str(steps[0]),
)
def test_regular_dates_are_consecutive_steps(steps):
    data = Demonstrations.from_table(build_episode_table().assign(step=steps)[::-1])
    assert data.states.tolist() == [[1, 7, 3]]


@pytest.mark.parametrize("interval_days", [28, 42, 91])
def test_fixed_interval_locates_gaps_and_first_steps(interval_days):
    steps = pd.Timestamp("2024-01-20") + pd.to_timedelta(
        np.array([40, 41, 43]) * interval_days, unit="D"
    )
    table = build_episode_table().assign(step=steps)
    data = Demonstrations.from_table(table, origin="2024-01-20", gaps="split")
    assert data.first_step.tolist() == [40, 43]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["01/01/2024", "01/02/2024", "01/03/2024"], "'01/02/2024', and no date.*order"),
        (["13/01/2024", "01/14/2024", "15/01/2024"], "'01/14/2024', not a date"),
        (["2024-01-01T00:00Z", "2024-01-01T01:00", "2024-01-01T02:00Z"], "UTC offset"),
    ],
)
def test_ambiguous_dates_are_rejected(steps, message):
    with pytest.raises(fastirl.InputError, match=message):
        Demonstrations.from_table(build_episode_table().assign(step=steps))


def test_workbook_sheet_larger_than_memory_is_rejected(data_directory, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active.append(["state", "cost"])
    workbook.active["Z1048576"] = "x"
    workbook.save(data_directory / "table.xlsx")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 2**29)
    with pytest.raises(fastirl.InputError, match=r"table\.xlsx needs about 1\.0 GiB.*stray cells"):
        read_labels(data_directory / "table.xlsx")


def test_missing_column_error_suggests_only_an_existing_option():
    table = {"person": [1], "cost": [2]}
    with pytest.raises(fastirl.InputError, match=r"pass its name as episode=\.$"):
        read_table(table, "test", ["episode"], column_options=["episode"])
    with pytest.raises(fastirl.InputError, match=r"rename an existing one to 'origin'\.$"):
        read_table(table, "test", ["origin"])
