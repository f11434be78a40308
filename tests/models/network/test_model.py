"""Arguments of `RoadNetwork` and `Trips`: turn columns, offsets and destinations."""

import math

import numpy as np
import pandas as pd
import pytest

import fastirl
from fastirl import InputError, RoadNetwork, Trips

FORK_TURNS = {"from_link": ["s", "s", "x", "y"], "to_link": ["x", "y", "e", "e"], "t": [1, 2, 1, 1]}


def test_turn_column_overrides_builtin_link_constant():
    model = RoadNetwork(
        turns=FORK_TURNS | {"link_constant": [1, 0, 0, 0]}, features=["link_constant"]
    )
    assert model.solve([-1]).value("s", "e") == pytest.approx(math.log(1 + math.exp(-1)))


def test_offset_accepts_column_names_and_rejects_arrays():
    model = RoadNetwork(turns=FORK_TURNS, features=["link_constant"], offset=["t"])
    assert model.solve([0]).value("s", "e") == pytest.approx(np.logaddexp(2, 3))
    for offset in (np.ones(4), pd.Series(np.ones(4))):
        with pytest.raises(InputError, match="go in a column"):
            RoadNetwork(turns=FORK_TURNS, features=["t"], offset=offset)


def test_destination_is_inferred_from_last_link_if_unique():
    trips = Trips([["s", "x", "e"], ["s", "y", "e"]], weights=[30, 10])
    unique_model, ambiguous_model = (
        RoadNetwork(
            turns=FORK_TURNS,
            features=["t"],
            destinations={"destination": destinations, "link": links},
        )
        for destinations, links in ((["P", "Q"], ["x", "e"]), (["P", "Q"], ["e", "e"]))
    )
    assert fastirl.fit(unique_model, trips).theta["t"] == pytest.approx(-math.log(3))
    with pytest.raises(InputError, match="trip 0 does not determine one"):
        fastirl.fit(ambiguous_model, trips)


def test_trips_read_ignores_destination_column_if_none():
    table = {"trip": [1], "step": [0], "link": ["s"], "destination": ["Q"]}
    assert Trips.read(table).destinations is not None
    assert Trips.read(table, destination=None).destinations is None
