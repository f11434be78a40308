"""Directories of Parquet files: Hive partitions, key types, and options that span partitions."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from small_models import assert_input_error

import fastirl
from fastirl import Demonstrations

MODEL = fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, discount=0.5)
parametrize_readers = pytest.mark.parametrize(
    "reader", [Demonstrations.from_parts, Demonstrations.from_table]
)


def build_clustered_table(cluster_count=40):
    rng = np.random.default_rng(0)
    rows = [
        (cluster * 50 + episode, step, 0, int(rng.random() < probability), cluster)
        for cluster, probability in enumerate(rng.beta(2, 2, cluster_count))
        for episode in range(50)
        for step in range(4)
    ]
    return pd.DataFrame(rows, columns=["episode", "step", "state", "action", "cluster"])


def assert_same_fit(actual_data, expected_data, **options):
    actual, expected = (
        fastirl.fit(MODEL, data, **options) for data in (actual_data, expected_data)
    )
    assert_allclose([actual.theta, actual.se], [expected.theta, expected.se], rtol=1e-6)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)
    assert actual.uncertainty.description == expected.uncertainty.description
    assert actual_data.sample_size == expected_data.sample_size


@parametrize_readers
@pytest.mark.parametrize("label_format", [None, "site {}/a=b", "00{}"])
def test_hive_partition_column_supplies_clusters(tmp_path, reader, label_format):
    table = build_clustered_table()
    if label_format:
        table["cluster"] = table["cluster"].map(label_format.format)
    table.to_parquet(tmp_path, partition_cols=["cluster"])
    assert_same_fit(reader(tmp_path), Demonstrations.from_table(table))


def test_hive_partitions_are_read_from_a_list_of_files(tmp_path):
    table = build_clustered_table(6).eval("sampling_weight = 1.5 + cluster")
    table.to_parquet(tmp_path, partition_cols=["state", "cluster", "sampling_weight"])
    actual = Demonstrations.from_parts(sorted(tmp_path.rglob("*.parquet")))
    assert_same_fit(actual, Demonstrations.from_table(table))


@parametrize_readers
def test_where_selects_partitions_and_rows(tmp_path, reader):
    table, where = build_clustered_table(8), "cluster > 1 and step > 0"
    table.to_parquet(tmp_path, partition_cols=["cluster"])
    assert_same_fit(reader(tmp_path, where=where), Demonstrations.from_table(table.query(where)))
    with assert_input_error("No row"):
        reader(tmp_path, where="cluster > 100")


@parametrize_readers
def test_null_partition_is_a_missing_cluster(tmp_path, reader):
    table = build_clustered_table(3).astype({"cluster": "Int64"}).replace({"cluster": {2: None}})
    table.to_parquet(tmp_path, partition_cols=["cluster"])
    with assert_input_error("cluster is empty"):
        fastirl.fit(MODEL, reader(tmp_path))


@parametrize_readers
def test_stored_column_must_equal_its_partition_value(tmp_path, reader):
    (directory := tmp_path / "cluster=0").mkdir()
    build_clustered_table(1).to_parquet(directory / "part.parquet")
    assert len(reader(tmp_path)) == 50
    directory.rename(tmp_path / "cluster=1")
    with assert_input_error("'cluster' differs from the value 1"):
        reader(tmp_path)


@parametrize_readers
def test_case_variant_clusters_across_files_are_rejected(tmp_path, reader):
    for index, rows in build_clustered_table(3).groupby("cluster"):
        rows.assign(cluster=["north", "south", "North"][index]).to_parquet(tmp_path / f"{index}.pq")
    with assert_input_error("'north'", "'North'"):
        reader(tmp_path)


@pytest.mark.parametrize("errors", ["robust", "sandwich", "hessian", "bhhh"])
def test_weight_type_is_inferred_from_all_partitions(tmp_path, errors):
    table = build_clustered_table(3)
    table["w"] = 100 * (1 + table["episode"] % 5) + 0.5 * (table["cluster"] == 1)
    table.to_parquet(tmp_path, partition_cols=["cluster"])
    actual = Demonstrations.from_parts(tmp_path, weight="w", cluster=False)
    assert actual.weight_type == "sampling"
    expected = Demonstrations.from_table(table, weight="w", cluster=False)
    assert_same_fit(actual, expected, errors=errors)


@pytest.mark.parametrize("column", ["cluster", "sampling_weight"])
def test_optional_column_missing_from_one_partition_is_rejected(tmp_path, column):
    table = build_clustered_table(2).assign(sampling_weight=2.5)
    table[:200].drop(columns=column).to_parquet(tmp_path / "0.parquet")
    table[200:].to_parquet(tmp_path / "1.parquet")
    with assert_input_error("0.parquet", f"no column '{column}'"):
        Demonstrations.from_parts(tmp_path)


def write_uuid_partition(path, indices, step=0):
    episodes = pa.array([bytes([index]) * 16 for index in indices], pa.uuid())
    columns = {"step": [step] * len(indices), "state": [0] * len(indices)}
    actions = [int(index < 3) for index in indices]
    pq.write_table(pa.table({"episode": episodes, **columns, "action": actions}), path)


@parametrize_readers
def test_uuid_episodes_span_adjacent_partitions(tmp_path, reader):
    write_uuid_partition(tmp_path / "0.parquet", range(10))
    assert_allclose(fastirl.fit(MODEL, reader(tmp_path)).theta, np.log(3 / 7), atol=1e-5)
    write_uuid_partition(tmp_path / "1.parquet", [0], step=1)
    assert reader(tmp_path).sample_size == (10, 11)


def test_repeated_uuid_episode_is_named_in_the_error(tmp_path):
    for index, episodes in enumerate([[1], [2], [1]]):
        write_uuid_partition(tmp_path / f"{index}.parquet", episodes)
    with assert_input_error("01010101-0101-0101-0101-010101010101"):
        Demonstrations.from_parts(tmp_path)


@pytest.mark.parametrize("column", ["frequency_weight", "sampling_weight"])
def test_from_parts_accepts_partition_with_all_zero_weights(tmp_path, column):
    table = build_clustered_table(6).eval(f"{column} = cluster % 3")
    table.to_parquet(tmp_path, partition_cols=["cluster"])
    actual, expected = Demonstrations.from_parts(tmp_path), Demonstrations.from_table(table)
    assert_same_fit(actual, expected)
    assert len(actual) == len(expected)
    with pytest.raises(fastirl.InputError, match="Every decision has weight 0"):
        fastirl.fit(MODEL, Demonstrations.from_parts(tmp_path, where="cluster == 3"))
