"""The partition of a network's loss into shards."""

from collections.abc import Callable

import numpy as np

from fastirl.base.loss import Loss
from fastirl.base.model import Model, Partition, Shard
from fastirl.data.episodes import Episodes
from fastirl.models.network.lanes.batch import find_lanes
from fastirl.models.network.lanes.covariate_groups import split_by_covariates
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.models.network.spec import NetworkSpec
from fastirl.utils.arrays import Ints


def partition_by_destination(
    model: Model, spec: NetworkSpec, loss: Loss, trips: Episodes, worker_count: int
) -> Partition:
    """Split `loss`, that of `model` on `trips`, into at most `worker_count` shards.

    Each shard has the whole network and the trips of whole blocks of lanes.
    """
    trip_indices = np.flatnonzero(trips.weights)
    lanes, _ = find_lanes(spec, spec.encode_trips(trips).demand.select_rows(trip_indices))
    block_indices = lanes // BLOCK_WIDTH
    shard_indices = block_indices * worker_count // (block_indices.max() + 1)
    shards = [
        _build_shard(model, trips, trip_indices[shard_indices == index])
        for index in np.unique(shard_indices)
    ]
    return Partition(shards, loss.compute_initial_theta())


def partition_by_covariates(
    spec: NetworkSpec, trips: Episodes, build_model: Callable[[NetworkSpec], Model]
) -> list[Shard]:
    """Return a plain model for each covariate group, if that is faster than lanes."""
    if not spec.covariate_names:
        return []
    demand = spec.encode_trips(trips).demand
    groups = split_by_covariates(spec, demand, np.flatnonzero(trips.weights))
    return [_build_shard(build_model(plain), trips, indices) for plain, indices in groups]


def _build_shard(model: Model, trips: Episodes, indices: Ints) -> Shard:
    weights = np.zeros(len(trips))
    weights[indices] = trips.weights[indices]
    return Shard(model, trips.with_weights(weights), np.arange(len(model.names)), indices, indices)
