"""`read_table` parses common file variants identically and rejects ambiguous input."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastirl import InputError
from fastirl.io.readers import read_table

CSV_TEXT = "state,cost\nNA,0.5\n007,-1.25\n7,3\n"
STATES, COSTS = ["NA", "007", "7"], [0.5, -1.25, 3.0]
FRAME = pd.DataFrame({"state": STATES, "cost": COSTS})


def write_file(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_states_and_costs(source, **options):
    table = read_table(source, "features", ["state"], **options)
    (name,) = table.list_other_columns(["state"])
    states = table.read_labels("state")
    return [states[row] for row in range(len(table))], table.read_numbers(name).tolist()


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        CSV_TEXT.rstrip(),
        "\ufeff" + CSV_TEXT,
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        CSV_TEXT.replace(",", "\t"),
        CSV_TEXT.replace(",", "|"),
        CSV_TEXT.replace(",", " , "),
        CSV_TEXT.replace(",", ";"),
        CSV_TEXT.replace(",", ";").replace(".", ","),
        CSV_TEXT.replace("state,cost", " STATE , Cost"),
        CSV_TEXT.replace("\n", ",,\n"),
        CSV_TEXT.replace("\n", "\n\n,\n  \n,,,\n"),
        CSV_TEXT.replace("-", "\N{MINUS SIGN}"),
        'State\nCosts of 5" pipes, "by state\n\n' + CSV_TEXT,
        "sep=;\n" + CSV_TEXT.replace(",", ";"),
        '"state","cost"\n"NA","0,5"\n"007","-1,25"\n"7","3"\n',
        FRAME.to_csv(),
        FRAME.reset_index().to_csv(index=False),
    ],
)
def test_read_table_parses_csv_variants(tmp_path, text):
    assert read_states_and_costs(write_file(tmp_path, text)) == (STATES, COSTS)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_read_table_decompresses_csv_and_rejects_truncated_stream(tmp_path, suffix, compress):
    compressed = compress(CSV_TEXT.encode())
    assert read_states_and_costs(write_file(tmp_path, compressed, f"t.csv.{suffix}")) == (
        STATES,
        COSTS,
    )
    with pytest.raises(InputError, match="cannot be read"):
        read_states_and_costs(write_file(tmp_path, compressed[:-6], f"truncated.csv.{suffix}"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", lambda path: FRAME.set_axis([9, 2, 5]).to_parquet(path)),
        ("t.dta", FRAME.to_stata),
        ("t.dta.gz", FRAME.to_stata),
        ("t.csv.zip", FRAME.to_csv),
        ("t.XLSX", lambda path: FRAME.to_excel(path, startrow=2, startcol=1, engine="openpyxl")),
    ],
)
def test_read_table_reads_binary_formats(tmp_path, name, write):
    write(tmp_path / name)
    assert read_states_and_costs(tmp_path / name) == (STATES, COSTS)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index("state"),
        FRAME.astype({"state": pd.CategoricalDtype(["unused", *STATES])}),
        pd.DataFrame({"state": ["NA", None, "007", 7], "cost": [0.5, np.nan, -1.25, 3]}),
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).lazy(),
        pl.from_pandas(FRAME).cast({"state": pl.Categorical}),
        pa.table({"state": STATES, "cost": COSTS}),
        {"state": STATES, "cost": COSTS},
    ],
)
def test_read_table_reads_data_frames(frame):
    assert read_states_and_costs(frame) == (STATES, COSTS)


def test_read_labels_converts_to_integers_only_if_lossless(tmp_path):
    def read_state_labels(*cells):
        text = "state,x\n" + "".join(f"{cell},0\n" for cell in cells)
        return list(
            read_table(write_file(tmp_path, text), "t", ["state"]).read_labels("state").labels
        )

    assert read_state_labels(10, -1, 9, 9007199254740993) == [-1, 9, 10, 9007199254740993]
    assert read_state_labels(7, "07", "0x7") == ["07", "0x7", "7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("state,cost\n", "no rows"),
        ("state,cost\n,\n", "no rows"),
        ("stat,cost\na,1\n", "no column 'state'.*nearest is 'stat'"),
        ("state,cost,cost\na,1,2\n", "both named 'cost'"),
        ("a,1\nstate,cost\nb,2\n", "line 1 looks like data"),
        ("state,cost\na,1\n\nb,2,3\n", "line 4 has 3 fields"),
        ("state,cost\na,1\nb\n", "line 3 has 1 fields"),
        ('cost,state\n1,"a\n2,b\n3,c\n', "line 2 has a quote"),
        ('Title\n\nstate,cost\n"a\nb",1\n\n,\n \nc,high\n', "table.csv, line 9, cost is 'high'"),
        ("state,cost\na,\n", "line 2, cost is empty"),
        ("state,cost\na,1\n,2\n", "line 3, state is empty"),
        ("state,cost\na,inf\n", "line 2, cost is 'inf'"),
        ("state,cost,\na,1,\nb,2,3\n", "line 3, column 3 has a value but no name"),
        ('state,cost\na,12\nb,"1,234"\n', "line 3.*decimals or thousands"),
        ("state;x;cost\na;0.5;1,234\n", "line 2.*decimals or thousands"),
        ("state;cost\na;1.234\n", "line 2.*decimals or thousands"),
        ("state;cost\na;0,5\nb;1.234\n", "line 3, cost is '1.234'"),
        (b"state,cost\na,1\n\x81\x8dl,2\n", "line 3 is not .* text.*encoding="),
    ],
)
def test_read_table_error_names_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table = read_table(write_file(tmp_path, text), "features", ["state"])
        table.read_labels("state")
        for name in table.list_other_columns(["state"]):
            table.read_numbers(name)


@pytest.mark.parametrize(
    "cells", [("1,250.5", "2,000"), ("1.250,5", "2.000"), ("1\xa0250,5", "2\u202f000")]
)
def test_read_numbers_accepts_unambiguous_thousands_separators(cells):
    assert read_states_and_costs({"state": ["a", "b"], "cost": cells})[1] == [1250.5, 2000]


def test_read_labels_normalizes_unicode_accents():
    assert read_states_and_costs({"state": ["\xe9", "e\u0301"], "cost": [0, 0]})[0] == [
        "\xe9",
        "\xe9",
    ]


def test_decimal_and_encoding_options_resolve_ambiguity(tmp_path):
    assert read_states_and_costs(write_file(tmp_path, "state;cost\na;1.234\n"), decimal=".")[1] == [
        1.234
    ]
    assert read_states_and_costs(write_file(tmp_path, "state\tcost\na\t1,234\n"), decimal=",")[
        1
    ] == [1.234]
    utf16_path = write_file(tmp_path, "state,cost\nÖl,2\n".encode("utf-16"))
    assert read_states_and_costs(utf16_path, encoding="utf-16") == (["Öl"], [2])


def test_multi_block_csv_preserves_row_order_and_line_numbers(tmp_path):
    row_count = 500_000
    text = "state,cost\n" + "".join(f"{row_count - row},{row}\n" for row in range(row_count))
    table = read_table(write_file(tmp_path, text + " \n1,x\n"), "features", ["state"])
    states = table.read_labels("state")
    assert np.array_equal(states.values[states.codes[:-1]], row_count - np.arange(row_count))
    with pytest.raises(InputError, match=f"line {row_count + 3}, cost is 'x'"):
        table.read_numbers("cost")


def test_read_table_selects_the_unique_matching_sheet(tmp_path):
    def write_workbook(**sheets):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False)
        return tmp_path / "t.xlsx"

    with pytest.raises(InputError, match="sheet 'data', row 3, cost is 'x'"):
        read_states_and_costs(
            write_workbook(notes=pd.DataFrame({"a": [1]}), data=FRAME.assign(cost=[1, "x", 2]))
        )
    with pytest.raises(InputError, match="sheets 'one' and 'two'"):
        read_states_and_costs(write_workbook(one=FRAME, two=FRAME))


def test_read_table_rejects_invalid_source(tmp_path):
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("a.csv", CSV_TEXT)
        archive.writestr("b.csv", CSV_TEXT)
    for source, message in [
        (tmp_path / "absent.csv", "cannot be opened"),
        (tmp_path / "two.zip", "holds 2 files"),
        (write_file(tmp_path, CSV_TEXT, "t.parquet"), "cannot be read"),
        (write_file(tmp_path, CSV_TEXT, "t.xlsx"), "cannot be read"),
        (np.eye(2), "a path or a data frame"),
        ({"state": [1], "cost": [1, 2]}, "differ in length"),
    ]:
        with pytest.raises(InputError, match=message):
            read_states_and_costs(source)
