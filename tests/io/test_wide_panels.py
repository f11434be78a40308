"""A panel with one row for each person gives the episodes of the long table."""

import pandas as pd
import pytest

from fastirl import Demonstrations, InputError

LONG = pd.DataFrame(
    [
        ("a", 9, 0, "keep", 1.5),
        ("a", 10, 1, "fix", 1.5),
        ("a", 11, 0, None, 1.5),
        ("b", 9, 2, "keep", 0.5),
        ("c", 10, 1, "keep", 2.0),
        ("c", 11, 2, None, 2.0),
    ],
    columns=["episode", "step", "x1", "action", "skill"],
)


def make_wide_table(pattern="{}_{}"):
    wide = LONG.pivot(index=["episode", "skill"], columns="step", values=["x1", "action"])
    wide = wide.drop(columns=[("action", 11)])
    wide.columns = [pattern.format(*pair) for pair in wide.columns]
    return wide.reset_index().infer_objects()


def read_episodes(table, **options):
    data = Demonstrations.from_table(table, state="x1", covariates="skill", origin=9, **options)
    return data.to_table()


@pytest.mark.parametrize("suffix", [None, "csv", "xlsx", "parquet"])
def test_wide_panel_equals_long_table(tmp_path, suffix):
    source = wide = make_wide_table("{}.{}" if suffix == "csv" else "{}_{}")
    if suffix:
        source = tmp_path / f"panel.{suffix}"
        getattr(wide, f"to_{'excel' if suffix == 'xlsx' else suffix}")(source, index=False)
    pd.testing.assert_frame_equal(read_episodes(source, wide=True), read_episodes(LONG))


def test_where_reads_step():
    tables = [(make_wide_table(), True), (LONG, False)]
    pd.testing.assert_frame_equal(*(read_episodes(t, wide=w, where="step < 11") for t, w in tables))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t: t.assign(x1_10=None, action_10=None),
            r"row 0 \(counting from 0\), step 11.*gap",
        ),
        (
            lambda t: t.assign(x1_9=[0, None, None]),
            r"row 1 \(counting from 0\), step 9, x1 is empty",
        ),
        (lambda t: t.assign(x1_9=[0, None, None], action_9=["keep", None, None]), "row 1 .*every"),
        (lambda t: t.drop(columns="x1_10"), "no column of x1 for step 10"),
        (lambda t: t.assign(x1=0), "both a column 'x1' and one for each step"),
        (lambda t: t.assign(action_09="fix"), "'action_9' and 'action_09' are both"),
        (lambda _: LONG, "no columns 'action' for each step"),
    ],
)
def test_invalid_wide_panel_is_rejected(edit, message):
    with pytest.raises(InputError, match=message):
        read_episodes(edit(make_wide_table()), wide=True)
