import pickle

import numpy as np
import pandas as pd
import pytest

from fastirl import Demonstrations, InputError, PooledDemonstrations, Trips
from fastirl.data.hashing import hash_episodes
from fastirl.serialization.codec import Decoder, Encoder

EXPECTED = {"age": [31.5, 58.0], "woman": [1, 0], "period": ["peak", "night"]}
CSV = """trip;step;link;age;woman;period
b;0;x;58;FALSE;night
a;1;y;31,50;TRUE;peak
a;0;x;31,5;TRUE;peak
"""


def get_lists(episodes):
    return {name: values.tolist() for name, values in episodes.covariates.items()}


def make_trips(**changes):
    return Trips([["x", "y"], ["x"]], covariates=EXPECTED | changes)


def test_file_reader_infers_numbers_booleans_and_labels(tmp_path):
    (path := tmp_path / "trips.csv").write_text(CSV)
    assert get_lists(Demonstrations.from_trips(path, covariates=[*EXPECTED])) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("31,50", "32", "line 3, trip 'a', step 1 changes age to '32'"),
        ("31,50", "3l", "line 3, age is '3l'"),
        ("night", "", "line 2, period is empty"),
        ("night", "Peak", "'Peak'"),
    ],
)
def test_file_reader_names_an_invalid_cell(tmp_path, old, new, message):
    (path := tmp_path / "trips.csv").write_text(CSV.replace(old, new))
    with pytest.raises(InputError, match=message):
        Demonstrations.from_trips(path, covariates=[*EXPECTED])


@pytest.mark.parametrize(
    ("values", "message"),
    [([1], "shape"), ([1, np.inf], "trip 1.* is inf"), (["a", np.nan], "trip 1.* is missing")],
)
def test_constructor_rejects_invalid_values(values, message):
    with pytest.raises(InputError, match=message):
        make_trips(age=values)


def test_segments_of_a_split_episode_share_its_covariates(tmp_path):
    table = pd.DataFrame(
        {"episode": [1, 1, 2, 2], "step": [0, 2, 0, 1], "state": 0, "action": [0, 0, 0, None]}
    ).assign(weight=[70.5, 70.5, 80, None])
    data = Demonstrations.from_table(table, covariates="weight", gaps="split")
    assert get_lists(data) == {"weight": [70.5, 70.5, 80]}
    table.to_parquet(tmp_path / "part.parquet")
    parts = Demonstrations.from_parts(tmp_path, covariates="weight", gaps="split")
    assert [*map(get_lists, parts.iter_partitions())] == [get_lists(data)]


@pytest.mark.parametrize(
    "data", [make_trips(), Demonstrations([[0], [1]], [[0], [1]], covariates=EXPECTED)]
)
def test_covariates_are_kept_by_copies(data):
    encoder = Encoder()
    document = encoder.encode(data, "data")
    read = Demonstrations.from_trips if isinstance(data, Trips) else Demonstrations.from_table
    for other in (
        data.reweighted([2, 0]),
        pickle.loads(pickle.dumps(data)),
        Decoder(encoder.arrays).decode(document),
        read(data.to_table(), covariates=[*EXPECTED]),
    ):
        assert get_lists(other) == EXPECTED


def test_pool_concatenates_shared_covariates():
    pooled = PooledDemonstrations([make_trips(extra=1), make_trips()])
    assert get_lists(pooled) == {name: 2 * values for name, values in EXPECTED.items()}


def test_hash_depends_on_covariates():
    hashes = hash_episodes(Trips([["x"]] * 3, covariates={"period": ["am", "pm", "am"]}))
    assert (hashes == hashes[0]).tolist() == [True, False, True]
