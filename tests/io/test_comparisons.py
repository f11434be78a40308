"""The `where` filter on dates, ordered categories, text and missing values."""

import pandas as pd
import pytest

from fastirl import Demonstrations, InputError

DATES = pd.to_datetime(["2023-12-20", "2024-01-31", "2024-02-05", "2024-11-01"])
LEVELS = pd.Categorical(["low", "mid", "high", "low"], ["low", "mid", "high"], ordered=True)


def build_table(**columns):
    return pd.DataFrame({"episode": range(4), "step": 0, "state": range(4), "action": 0} | columns)


def select_states(table, where):
    return Demonstrations.from_table(table, where=where).to_table()["state"].tolist()


@pytest.mark.parametrize("pattern", [None, "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d%b%Y"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("date > '2024-01-31'", [2, 3]),
        ("date <= '2024-01-31'", [0, 1]),
        ("'31/01/2024' <= date < '2024-03'", [1, 2]),
        ("date >= '2024'", [1, 2, 3]),
        ("date != '2024-02-05'", [0, 1, 3]),
        ("date in ['2024-02-05', '2023-12-20']", [0, 2]),
        ("date > start", [2, 3]),
    ],
)
def test_where_compares_dates_chronologically(pattern, where, expected):
    table = build_table(date=DATES.strftime(pattern) if pattern else DATES, start="2024-02-01")
    assert select_states(table, where) == expected


def test_where_compares_wall_clock_time_unless_given_an_offset():
    table = build_table(date=DATES.tz_localize("Etc/GMT-9"))
    assert select_states(table, "date >= '2024-01-31'") == [1, 2, 3]
    assert select_states(table, "date >= '2024-01-31T00:00Z'") == [2, 3]


def test_where_rejects_ambiguous_date():
    with pytest.raises(InputError, match="'01/02/2024', which is not an unambiguous date"):
        select_states(build_table(date=DATES), "date > '01/02/2024'")


@pytest.mark.parametrize("writer", [None, "stata", "parquet"])
def test_where_compares_ordered_categories_by_rank(tmp_path, writer):
    table = build_table(level=LEVELS)
    if writer:
        path = tmp_path / f"panel.{writer.replace('stata', 'dta')}"
        getattr(table, f"to_{writer}")(path)
        table = path
    assert select_states(table, "level >= 'mid'") == [1, 2]
    assert select_states(table, "'mid' >= level") == [0, 1, 3]
    assert select_states(table, "level == 'low'") == [0, 3]
    with pytest.raises(InputError, match="'top', which no row"):
        select_states(table, "level < 'top'")


def test_where_rejects_ordering_two_categorical_columns():
    with pytest.raises(InputError, match="Store both columns as numbers"):
        select_states(build_table(level=LEVELS, other=LEVELS[::-1]), "level < other")


def test_where_compares_other_text_alphabetically():
    assert select_states(build_table(level=list(LEVELS)), "level >= 'low'") == [0, 1, 3]


COLUMNS_WITH_MISSING_VALUES = {"wage": [None, 5.0, 20.0, None], "job": [None, "a", "b", None]}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("state in [1, 2] and wage > 10", [2]),
        ("wage > 10 or state in [0, 3]", [0, 2, 3]),
        ("~((state % 3 > 0) & (job == 'a'))", [0, 2, 3]),
        ("state == 0 or (state < 3 and job < 'b')", [0, 1]),
    ],
)
def test_where_accepts_empty_cells_in_short_circuited_operands(where, expected):
    assert select_states(build_table(**COLUMNS_WITH_MISSING_VALUES), where) == expected


@pytest.mark.parametrize(
    "where", ["state > 0 and wage > 10", "state == 0 or not job == 'a'", "state > 0 and not wage"]
)
def test_where_rejects_empty_cell_that_determines_the_result(where):
    with pytest.raises(InputError, match=r"row 3 .* is empty, so `where` cannot tell"):
        select_states(build_table(**COLUMNS_WITH_MISSING_VALUES), where)


def test_where_rejects_empty_cells_in_a_function_or_among_dates():
    with pytest.raises(InputError, match="wage is empty"):
        select_states(build_table(**COLUMNS_WITH_MISSING_VALUES), lambda wage: wage > 10)
    table = build_table(date=[None, *DATES[1:].strftime("%d/%m/%Y")])
    with pytest.raises(InputError, match="date is empty"):
        select_states(table, "state > 0 and date > '2024-02-01'")
