"""Parsing of integer cells, spreadsheet error cells and label variants."""

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastirl
from fastirl import Demonstrations, InputError
from fastirl.io import csv, sorting
from fastirl.io.csv_kernels import read_integer_columns
from fastirl.io.readers import read_table

CANONICAL_CELLS = st.sampled_from(["", "0", "7", "10", "999999999"])
NONCANONICAL_CELLS = st.sampled_from(
    ["007", "00", "-1", "+1", " 7", "7 ", "1.5", "0x1F", "4294967297", "é"]
)


@given(
    rows=st.lists(
        st.tuples(CANONICAL_CELLS, CANONICAL_CELLS | NONCANONICAL_CELLS, CANONICAL_CELLS),
        min_size=1,
        max_size=6,
    ),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    has_final_newline=st.booleans(),
)
def test_read_integer_columns_accepts_only_canonical_integers(rows, line_ending, has_final_newline):
    text = line_ending.join(map(";".join, rows)) + line_ending * has_final_newline
    actual = read_integer_columns(pa.py_buffer(text.encode()), ";", 3)
    assert {index: column.to_pylist() for index, column in actual.items()} == {
        index: [int(cell) if cell else None for cell in cells]
        for index, cells in enumerate(zip(*rows, strict=True))
        if set(cells) <= {"", "0", "7", "10", "999999999"}
    }


@pytest.mark.parametrize("text", ["1,2\n3\n", "1,2\n3,4,5\n", "1,2\n3", "1,2\n \n3,4"])
def test_read_integer_columns_skips_inconsistent_field_counts(text):
    assert read_integer_columns(pa.py_buffer(text.encode()), ",", 2) == {}


def test_from_table_is_independent_of_block_size(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [
        f"{3 * episode},{step + 16},{rng.choice(['7', '007'])},"
        + (str(rng.integers(5, 8)) if step < 4 else "")
        for episode in range(40)
        for step in range(episode % 3, 5)
    ]
    path = tmp_path / "d.csv"
    path.write_text("\n".join(["episode,step,state,action", *rows]))
    expected = Demonstrations.from_table(path).to_table()
    monkeypatch.setattr(csv, "_BLOCK_SIZE", 256)
    monkeypatch.setattr(sorting, "_BLOCK_SIZE", 7)
    for order in (rows, rng.permutation(rows), [*rows[7:], *rows[:7]]):
        path.write_text("\n".join(["episode,step,state,action", "", *order, ",,,"]))
        pd.testing.assert_frame_equal(Demonstrations.from_table(path).to_table(), expected)
    for extra_row, message in (
        (rows[9], "is also on line 11"),
        ("3,25,7,5", "gap"),
        ("1,2", "fields"),
    ):
        path.write_text("\n".join(["episode,step,state,action", *rows, extra_row]))
        with pytest.raises(InputError, match=f"line {len(rows) + 2}.*{message}"):
            Demonstrations.from_table(path)


@pytest.mark.parametrize("dtype", ["Int8", "Int32", "Int64"])
def test_read_labels_sorts_integers_of_any_width(dtype):
    cells = pd.array([127, None, -128, 0, 127] * 20, dtype)
    column = read_table({"a": cells, "b": range(100)}, "cells", ["a"]).read_labels(
        "a", required=False
    )
    assert_array_equal(column.values, [-128, 0, 127])
    assert_array_equal(column.codes[:5], [2, -1, 0, 1, 2])


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!"])
def test_from_table_rejects_spreadsheet_error_cells(tmp_path, error):
    def write_tables(action):
        rows = [["episode", "step", "state", "action", "note"], [1, 0, "a", "go", error]]
        rows.append([1, 1, "b", action, ""])
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        assert workbook.active["E2"].data_type == "e"
        workbook.save(tmp_path / "d.xlsx")
        (tmp_path / "d.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
        return tmp_path / "d.xlsx", tmp_path / "d.csv"

    for path in write_tables("go"):  # error cells in unused columns are accepted
        assert Demonstrations.from_table(path).decisions == 2
    for path in write_tables(error):
        with pytest.raises(InputError, match=f"3, action is {error}, a spreadsheet's error"):
            Demonstrations.from_table(path)


@pytest.mark.parametrize("variant", ["NORTH", "north.", "\uff4eorth"])
def test_where_rejects_label_spelling_variants(variant):
    rows = {"episode": [1, 2], "step": [0, 0], "state": [0, 0], "action": [0, 1]}
    rows["area"] = ["north", variant]
    with pytest.raises(InputError, match=f"row 1 .* area is '{variant}', but `where` has 'north'"):
        Demonstrations.from_table(rows, where="area == 'north'")
    assert (
        len(Demonstrations.from_table(rows, where=f"area == 'north' and area != '{variant}'")) == 1
    )


def test_find_indices_matches_integer_labels_with_decimal_point():
    rows = {"episode": [1] * 4, "step": range(4), "state": [0, 1, 0, 0]}
    rows["action"] = ["0.0", "1.0", "1.0", ""]  # pandas writes nullable integers as floats
    structure = {"0": "increment", 1: "reset"}
    model = fastirl.Tabular.from_demonstrations(rows, "action", structure=structure, discount=0.5)
    assert model.actions.find_indices([0, 1, "1.00", 2]).tolist() == [0, 1, 1, -1]
