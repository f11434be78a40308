"""A myopic tabular spec: a softmax of features, for behavioral cloning."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fastirl.base.parameters import make_unique_name
from fastirl.mdp.features import Features
from fastirl.models.tabular.building.feature_input import MAX_FEATURES, FeatureInput
from fastirl.models.tabular.finite_mdp import combine_features
from fastirl.models.tabular.options import FeaturesLike
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.exceptions import InputError


def build_myopic_spec(spec: TabularSpec, features: FeaturesLike | None) -> TabularSpec:
    """Return the spec at discount 0, with `features` or, if that is None, with its own.

    A feature of the state alone has no effect on a myopic choice, so it gets a coefficient for
    each action but the first, and those actions then get constants too.
    """
    dynamics = replace(spec.dynamics, discount=0.0)
    if features is None:
        myopic = TabularSpec(dynamics, spec.features, spec.feature_offsets, spec.names, spec.start)
    else:
        feature_input = FeatureInput(features, None, dynamics.space)
        myopic = TabularSpec(
            dynamics, *feature_input.build_features(dynamics), feature_input.names, spec.start
        )

    first_actions = dynamics.is_allowed.argmax(axis=2)[..., None]
    action_feature_indices, state_features = [], {}
    for index, name in enumerate(myopic.names):
        direction = np.eye(1, len(myopic.names), index)[0]
        table = combine_features(myopic, direction) / myopic.temperature
        by_state = np.take_along_axis(table, first_actions, axis=2)
        if ((table != by_state) & dynamics.is_allowed).any():
            action_feature_indices.append(index)
        else:
            state_features[name] = sparse.csc_array(by_state.reshape(-1, 1))
    if not state_features:
        return myopic
    return _interact_with_actions(myopic, action_feature_indices, state_features)


def _interact_with_actions(
    spec: TabularSpec, kept_indices: list[int], state_features: dict[str, sparse.csc_array]
) -> TabularSpec:
    """Keep the features at `kept_indices`, and add each state feature's action interactions."""
    state_count, action_count = pair_shape = spec.features.state_action_shape
    constant = sparse.csc_array(np.full((state_count, 1), 1 / spec.temperature))
    state_features = state_features | {make_unique_name("constant", spec.names): constant}
    interaction_count = len(state_features) * (action_count - 1)
    count = len(kept_indices) + interaction_count
    if count > MAX_FEATURES:
        raise InputError(
            f"A coefficient for each state feature and action makes {count:,}, above the limit of "
            f"{MAX_FEATURES:,}. Give fewer `features`, or use kind='table'."
        )
    selection = np.pad(np.eye(len(spec.names))[:, kept_indices], [(0, 0), (0, interaction_count)])
    kept = spec.features.change_basis(selection)
    step_count = max(
        kept.sparse_step_count,
        *(column.shape[0] // state_count for column in state_features.values()),
    )

    def tile_steps(matrix: sparse.csc_array | sparse.csr_array, row_count: int) -> sparse.sparray:
        return sparse.vstack([matrix] * (step_count * row_count // matrix.shape[0]))

    by_state = sparse.hstack(
        [tile_steps(column, state_count) for column in state_features.values()]
    )
    indicators = sparse.eye_array(action_count, action_count - 1, k=-1)
    matrix = sparse.kron(by_state, indicators, format="csr")
    matrix = matrix @ sparse.eye_array(interaction_count, count, k=len(kept_indices))
    if kept.sparse_matrix is not None:
        matrix = matrix + tile_steps(kept.sparse_matrix, state_count * action_count)
    dense = kept.dense if kept_indices else kept.dense[:1, :1, :1]
    interaction_names = [
        make_unique_name(f"{name}[{action}]", spec.names)
        for name in state_features
        for action in list(spec.space.actions)[1:]
    ]
    return replace(
        spec,
        features=Features(dense, sparse.csr_array(matrix), count, pair_shape),
        feature_offsets=spec.feature_offsets @ selection,
        names=(*(spec.names[index] for index in kept_indices), *interaction_names),
    )
