"""Out-of-core fits to partitioned Parquet files, compared with in-memory fits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from small_models import assert_allclose, assert_input_error, make_corridor_arrays

import fastirl
from fastirl import Demonstrations
from fastirl.data import partitions

UNIFORM_START = np.full(5, 0.2)


def simulate_corridor_table(episode_count=60, step_count=6, seed=0, **options):
    model = fastirl.Tabular(
        *make_corridor_arrays(), **(options or {"horizon": step_count}), start=UNIFORM_START
    )
    solution = model.solve([0.8, -0.6, -0.3])
    simulated = solution.simulate(
        episode_count, seed=seed, steps=None if model.horizon else step_count
    )
    return model, simulated.to_table()


def write_partitions(table, directory, partition_count=12):
    """Split `table` by row count, ignoring episode boundaries, as a size-limited writer does."""
    for index, rows in enumerate(np.array_split(np.arange(len(table)), partition_count)):
        table.iloc[rows].to_parquet(directory / f"part-{index}.parquet", index=False)
    (directory / "_SUCCESS").touch()
    return directory


def assert_out_of_core_fit_matches(model, table, directory, read_options=None, **options):
    read_options = read_options or {}
    actual = fastirl.fit(model, Demonstrations.from_parts(directory, **read_options), **options)
    expected = fastirl.fit(model, Demonstrations.from_table(table, **read_options), **options)
    assert_allclose(actual.theta, expected.theta)
    assert_allclose(actual.cov.values, expected.cov.values)
    assert_allclose(actual.log_likelihood, expected.log_likelihood)
    assert actual.uncertainty.description == expected.uncertainty.description
    return actual, expected


@pytest.mark.parametrize("errors", ["robust", "sandwich", "hessian", "bhhh"])
@pytest.mark.parametrize("clustered", [False, True])
def test_out_of_core_covariance_matches_in_memory(errors, clustered, tmp_path):
    model, table = simulate_corridor_table()
    table["frequency_weight"] = 1 + table["episode"] % 3
    if clustered:
        table["Cluster"] = [f"person {episode // 7}" for episode in table["episode"]]
    assert_out_of_core_fit_matches(
        model, table, write_partitions(table, tmp_path), errors=errors, penalty=0.01
    )


@pytest.mark.parametrize("model_options", [{"horizon": 6}, {"discount": 0.9}, {"terminal": [4]}])
def test_out_of_core_minmax_fit_and_count_based_analyses_match_in_memory(model_options, tmp_path):
    model, table = (
        simulate_corridor_table(**model_options)
        if "terminal" not in model_options
        else simulate_corridor_table(discount=0.8, **model_options)
    )
    actual, expected = assert_out_of_core_fit_matches(
        model, table, write_partitions(table, tmp_path), method="minmax"
    )
    assert actual.summary().splitlines()[:8] == expected.summary().splitlines()[:8]
    pd.testing.assert_frame_equal(actual.choices(), expected.choices())
    assert_allclose(actual.score(actual.demonstrations), expected.score(expected.demonstrations))
    assert fastirl.plan(actual, se=0.01).episodes == fastirl.plan(expected, se=0.01).episodes


def test_out_of_core_fit_handles_observed_starts_origin_and_gaps(tmp_path):
    model, table = fastirl.Tabular(*make_corridor_arrays(), horizon=6), simulate_corridor_table()[1]
    table["step"] += 2000
    is_left_censored = (table["episode"] > 30) & (table["step"] < 2002)
    table = table[~is_left_censored & ((table["episode"] != 50) | (table["step"] != 2003))]
    table = table.assign(frequency_weight=1 + table["episode"] % 2)
    read_options = {"origin": 2000, "gaps": "split"}
    actual, expected = assert_out_of_core_fit_matches(
        model, table, write_partitions(table, tmp_path), read_options
    )
    assert_allclose(actual.solution.occupancy, expected.solution.occupancy)
    with assert_input_error("smallest step is 2000"):
        fastirl.fit(model, Demonstrations.from_parts(tmp_path, gaps="split"))


def test_out_of_core_covariance_splits_long_episodes_into_same_blocks(tmp_path):
    model, table = simulate_corridor_table(3, 200, discount=0.9)
    actual, _ = assert_out_of_core_fit_matches(model, table, write_partitions(table, tmp_path))
    assert "blocks" in actual.uncertainty.description


def test_fit_and_covariance_each_read_every_partition_once(tmp_path, monkeypatch):
    model, table = simulate_corridor_table()
    data = Demonstrations.from_parts(write_partitions(table, tmp_path))
    column_selections, read_parquet_file = [], partitions.read_parquet_file

    def record_read(*arguments):
        column_selections.append(arguments[1])  # None selects all columns
        return read_parquet_file(*arguments)

    monkeypatch.setattr(partitions, "read_parquet_file", record_read)
    fit = fastirl.fit(model, data, method="minmax")
    assert column_selections.count(None) == 12
    assert np.isfinite(fit.se).all()
    assert column_selections.count(None) == 24


def test_peak_memory_is_independent_of_partition_count(tmp_path):
    model, table = simulate_corridor_table(3000)
    paths = [tmp_path / f"{index}.parquet" for index in range(30)]
    for index, path in enumerate(paths):
        table.assign(episode=table["episode"] + 3000 * index).to_parquet(path)

    def measure_peak_bytes(partition_count):
        data = Demonstrations.from_parts(paths[:partition_count])
        tracemalloc.start()
        assert np.isfinite(fastirl.fit(model, data).se).all()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)  # warm-up: loads the kernels
    assert measure_peak_bytes(30) < 1.1 * measure_peak_bytes(3)


def test_from_parts_rejects_invalid_partitions_and_unsupported_operations(tmp_path):
    model, table = simulate_corridor_table()
    with assert_input_error("no files"):
        Demonstrations.from_parts(tmp_path)
    write_partitions(pd.concat([table[7:], table[:7].assign(episode=5)]), tmp_path)
    with assert_input_error("episode 5 is in", "part-0", "part-11"):
        Demonstrations.from_parts(tmp_path)
    write_partitions(table.assign(cluster=table["episode"] % 30), tmp_path)
    with assert_input_error("cluster .* is in", "partition the rows by cluster"):
        Demonstrations.from_parts(tmp_path)
    write_partitions(
        table.assign(state=np.where(table["episode"] == 57, 9, table["state"])), tmp_path
    )
    with assert_input_error("part-11", "episode 57", "state is 9"):
        fastirl.fit(model, Demonstrations.from_parts(tmp_path))
    data = Demonstrations.from_parts(write_partitions(table, tmp_path))
    fit = fastirl.fit(model, data)
    for operation in (fit.cross_validate, lambda: fit.save(tmp_path / "_fit"), lambda: data.states):
        with assert_input_error("in parts"):
            operation()
    with assert_input_error("bootstrap"):
        fastirl.fit(model, data, errors="bootstrap")
    with assert_input_error("no column", "person"):
        Demonstrations.from_parts(tmp_path, episode="person")
    fit = fastirl.fit(model, data)
    (tmp_path / "part-3.parquet").write_bytes(b"truncated")
    with assert_input_error("part-3", "has changed"):
        fit.summary()
    with assert_input_error("part-3", "cannot be read"):
        Demonstrations.from_parts(tmp_path)
