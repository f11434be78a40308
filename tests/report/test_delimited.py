"""CSV output."""

import csv
import re

import numpy as np
import pandas as pd

from fastirl.report.delimited import write_csv


def test_write_csv_escapes_formulas_and_preserves_precision(tmp_path):
    formula_labels = [
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        "\t=1",
        " =1",
        "\r=1",
        "a;=1",
        "a\n=1",
        "-",
    ]
    plain_labels = ["007", "NA", "-3", "+2.5e-3", "a,b", 'say "x"', "é", "a-b", "a\rb"]
    labels = [*formula_labels, *plain_labels]
    values = -np.random.default_rng(0).random(len(labels))
    frame = pd.DataFrame({"=head": labels, "kind": pd.Categorical(labels), "value": values})
    write_csv(frame, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    string_cells, categorical_cells, numbers = zip(*rows, strict=True)
    assert header == ["'=head", "kind", "value"] and string_cells == categorical_cells
    assert list(string_cells[len(formula_labels) :]) == plain_labels
    assert [cell.replace("'", "") for cell in string_cells[: len(formula_labels)]] == formula_labels
    for cell in string_cells[: len(formula_labels)]:
        assert not any(
            part.strip().startswith(tuple("=+-@")) for part in re.split("[;\t\r\n]", cell)
        )
    assert [*map(float, numbers)] == values.tolist()


def test_write_csv_matches_pandas_bytes(tmp_path):
    rng, row_count = np.random.default_rng(0), 70_000
    edge_cases = [0.0, -0.0, 2.0, 1e-4, 9.9e-5, 1e-7, 1e9, 1e16, 5e-324, np.nan, np.inf, -np.inf]
    random_values = rng.normal(size=row_count) * 10.0 ** rng.integers(-9, 19, row_count)
    frame = pd.DataFrame(
        {
            "number": np.append(edge_cases, random_values[len(edge_cases) :]),
            "float32": rng.random(row_count, np.float32),
            "integer": rng.integers(-(2**62), 2**62, row_count),
            "nullable": pd.array(np.resize([1, None], row_count), "Int64"),
            "boolean": random_values > 0,
            "date": np.resize(pd.to_datetime(["2024-02-01", None]), row_count),
            "a, b": np.resize(
                np.array(["plain", 'say "so"', "a,b", "a\nb", "価格", None]), row_count
            ),
        }
    )
    for subset in (frame, frame[:0], frame[["number"]][:20], frame[["a, b"]][:20]):
        write_csv(subset, tmp_path / "a.csv")
        expected = subset.to_csv(index=False, lineterminator="\r\n").encode()
        assert (tmp_path / "a.csv").read_bytes() == expected
