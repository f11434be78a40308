"""Row filters, multicolumn states and bins in `Demonstrations.from_table`."""

import pytest

from fastirl import Demonstrations, InputError

PANEL_CSV = """episode,step,km,kind,action,site
1,0,0.3,van,keep,north
1,1,0.49,van,keep,north
1,2,0.1,7,,north
2,0,0.5,van,swap,south
"""


@pytest.fixture
def read_panel(tmp_path):
    def read_panel(text=PANEL_CSV, **options):
        (tmp_path / "panel.csv").write_text(text)
        return Demonstrations.from_table(tmp_path / "panel.csv", **{"state": "kind"} | options)

    return read_panel


def test_from_table_bins_multicolumn_states(read_panel):
    data = read_panel(state=["KM", "kind"], bins={"km": 0.1})
    assert data.states[0].tolist() == [(3, "van"), (4, "van"), (1, 7)]
    data_from_edges = read_panel(state="km", bins={"km": [0, 0.3, 0.5]})
    assert [episode.tolist() for episode in data_from_edges.states] == [[1, 1, 0], [1]]


def test_from_table_reads_final_state_from_next_columns():
    rows = {
        "episode": [1],
        "step": [0],
        "x": [1],
        "y": [14],
        "action": [0],
        "next_x": [2],
        "next_y": [25],
    }
    data = Demonstrations.from_table(rows, state=["x", "y"], bins={"y": 10})
    assert data.states.tolist() == [[(1, 1), (2, 2)]]


def test_from_table_filter_preserves_line_numbers(read_panel):
    assert read_panel(where="site == 'north' and km > 0.2").states.tolist() == [["van", "van"]]
    with pytest.raises(InputError, match=r"line 5, km is 0\.5, outside the bins"):
        read_panel(where="episode == 2", state="km", bins={"km": [0, 0.4]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "site == 'east'"}, "No row"),
        ({"where": "site == 1"}, "site, which is text"),
        ({"where": "site = 1"}, "cannot be read"),
        ({"where": "sight == 'north'"}, "The nearest is 'site'"),
        ({"where": "km"}, "true or false"),
        ({"where": "km.sum() > 0"}, "not supported"),
        ({"where": "action == 'keep'"}, "line 4, action is empty"),
        ({"where": "step != 1"}, "leaving a gap"),
        ({"bins": {"km": 1}}, "not in state"),
        ({"state": "km", "bins": {"km": 0}}, "above 0"),
        ({"state": "km", "bins": {"km": [1, 0]}}, "increasing edges"),
        ({"state": ["km", "action"]}, "line 4, action is empty"),
        ({"state": ["km", "kind"], "next_state": "km"}, "a column for each"),
    ],
)
def test_from_table_rejects_invalid_options(read_panel, options, message):
    with pytest.raises(InputError, match=message):
        read_panel(**options)
