"""Split a model with few covariate groups into one plain model for each group.

Lanes take a numeric factorization for each destination of a group. Where rewards depend only on the
group, and groups have many destinations, one factorization for each group is several times faster.
"""

from dataclasses import replace

import numpy as np

from fastirl.data.covariates import find_covariate_groups
from fastirl.models.network.lanes.batch import find_lanes
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Demand
from fastirl.utils.arrays import Ints

# Each group stores its features, and has a setup cost of about this many lanes.
_MAX_GROUP_COUNT, _MIN_LANES_PER_GROUP = 32, 24


def split_by_covariates(
    spec: NetworkSpec, demand: Demand, rows: Ints
) -> list[tuple[NetworkSpec, Ints]]:
    """Return the plain model and the rows of each group; nothing if lanes are needed or faster."""
    factors = spec.varying_factors
    if factors is None or not spec.is_linear or factors.uses_link_size.any() or not len(rows):
        return []
    demand = demand.select_rows(rows)
    columns = {name: demand.covariates[name] for name in spec.covariate_names}
    groups, first_rows = find_covariate_groups([*columns.values()], len(rows))
    lane_count = len(find_lanes(spec, demand)[1])
    if len(first_rows) > min(_MAX_GROUP_COUNT, lane_count / _MIN_LANES_PER_GROUP):
        return []
    state_graph, results = spec.state_graph, []
    multipliers = factors.compute_multipliers(columns, len(rows))
    edges = np.arange(len(state_graph.edge_links))
    for group, row in enumerate(first_rows):
        features = state_graph.features * multipliers[row, :, None]
        covariates = {name: values[[row]] for name, values in columns.items()}
        for index, values in factors.compute_edge_factors(covariates, edges, None).items():
            features[index] *= values[:, 0]
        plain = replace(
            spec, state_graph=replace(state_graph, features=features), varying_factors=None
        )
        results.append((plain, rows[groups == group]))
    return results
