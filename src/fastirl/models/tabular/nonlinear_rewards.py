"""Losses and soft values for a reward that is any function of the features, or any table.

The gradient of either loss in the reward table is the model's state-action occupancy minus the
observed counts. A sparse linear map takes the rewards of the distinct feature vectors to the table.
"""

from collections.abc import Callable
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.loss import Method
from fastirl.base.rewards import NonlinearLoss, Pullback, RewardFunction
from fastirl.data.episodes import Episodes
from fastirl.mdp.space import reduce_mask_to_shape, validate_finite_table
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.binding import build_loss
from fastirl.models.tabular.fitting.loss import TabularEvaluation
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils import memory
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError


class RewardTableMap:
    """The m distinct feature vectors of a spec, and the map from their rewards to its table.

    An arrival feature takes its value at each possible next state, and the rewards are averaged,
    because the mean of a nonlinear reward is not the reward of the mean.
    """

    def __init__(self, spec: TabularSpec) -> None:
        features, dynamics, arrivals = spec.features, spec.dynamics, spec.next_state_features
        self.shape = shape = features.step_count, *features.state_action_shape
        is_used = np.broadcast_to(reduce_mask_to_shape(dynamics.is_allowed, shape), shape)
        cells = np.flatnonzero(is_used)
        probabilities, next_states = np.ones(len(cells)), cells
        if arrivals:
            matrix = to_scipy_csr(dynamics.transitions, shape[1])
            entries = matrix[cells % (len(matrix.indptr) - 1)].tocoo()
            cells, next_states, probabilities = cells[entries.row], entries.col, entries.data
        feature_count = features.feature_count
        remedy = "Use fewer features, or ones that do not vary with the step."
        memory.check_memory(32 * len(cells) * feature_count, "Listing the features", remedy)

        steps, states, actions = np.unravel_index(cells, shape)
        dense = np.broadcast_to(features.unpadded_dense, (*shape, feature_count))
        vectors = dense[steps, states, actions]
        if (sparse_part := features.sparse_matrix) is not None:
            vectors += sparse_part[cells % (len(sparse_part.indptr) - 1)].toarray()
        vectors = spec.temperature * (vectors + spec.feature_offsets[steps])
        for index, values in arrivals.items():
            vectors[:, index] = values[next_states]
        keys = np.ascontiguousarray(vectors).view(f"V{8 * feature_count}").ravel()
        _, first_rows, input_indices = np.unique(keys, return_index=True, return_inverse=True)
        self.inputs = vectors[first_rows]
        """(m, d), in the user's units."""
        self._expansion_entries = probabilities / spec.temperature, cells, input_indices, actions

    def build_expansion_matrix(self, output_count: int) -> sparse.csr_array:
        """Return the map from flat (m, 1 or A) rewards to the flat table over the temperature."""
        weights, cells, input_indices, actions = self._expansion_entries
        if output_count not in (1, self.shape[2]):
            raise InputError(
                f"The network gives {output_count} numbers for each feature vector. It must give "
                f"one, or one for each of the {self.shape[2]} actions."
            )
        columns = input_indices * output_count + actions % output_count
        shape = int(np.prod(self.shape)), len(self.inputs) * output_count
        return sparse.csr_array((weights, (cells, columns)), shape)


class TabularRewardLoss(NonlinearLoss):
    """Either loss, as a function of the rewards at the inputs of a `RewardTableMap`."""

    def __init__(self, spec: TabularSpec, episodes: Episodes, method: Method) -> None:
        self._table_map = RewardTableMap(spec)
        self._tabular_loss = build_loss(spec, episodes, method)
        counts = self._tabular_loss.state_action_counts
        is_time_varying = self._table_map.shape[0] > 1
        self._state_action_counts = (counts if is_time_varying else counts.sum(axis=0)).ravel()
        self._expansion_matrices: dict[int, sparse.csr_array] = {}

    @property
    @override
    def inputs(self) -> Floats:
        return self._table_map.inputs

    @override
    def evaluate(self, rewards: Floats) -> tuple[float, Pullback]:
        expansion, evaluation = self._evaluate_rewards(rewards)

        def compute_gradient() -> Floats:
            residuals = evaluation.state_action_occupancy.ravel() - self._state_action_counts
            return (residuals @ expansion).reshape(rewards.shape)

        return evaluation.value, compute_gradient

    @override
    def create_hessian_product(self, rewards: Floats) -> Callable[[Floats], Floats]:
        expansion, evaluation = self._evaluate_rewards(rewards)

        def multiply_hessian(direction: Floats) -> Floats:
            table = (expansion @ direction.ravel()).reshape(self._table_map.shape)
            product = evaluation.policy_solution.multiply_hessian(table, evaluation.state_occupancy)
            return (product.ravel() @ expansion).reshape(direction.shape)

        return multiply_hessian

    def _evaluate_rewards(self, rewards: Floats) -> tuple[sparse.csr_array, TabularEvaluation]:
        """Return the expansion matrix for `rewards`, and the loss of the expanded table."""
        output_count, matrices = rewards.size // len(self.inputs), self._expansion_matrices
        if output_count not in matrices:
            matrices[output_count] = self._table_map.build_expansion_matrix(output_count)
        table = matrices[output_count] @ rewards.ravel()
        return matrices[output_count], self._tabular_loss.evaluate_rewards(
            table.reshape(self._table_map.shape), self._state_action_counts * table
        )


def apply_reward_function(spec: TabularSpec, reward: RewardFunction) -> TabularSpec:
    """Return the spec whose only feature is `reward` of its feature vectors."""
    table_map = RewardTableMap(spec)
    rewards = reward(table_map.inputs)
    expansion = table_map.build_expansion_matrix(rewards.size // len(table_map.inputs))
    return spec.with_reward_table((expansion @ rewards.ravel()).reshape(table_map.shape))


class SoftValues:
    """The soft `value`, (T, S) or (S,), and its derivatives in a `reward` table.

    `reward` is (S,), (S, A) or (T, S, A). Directions have its shape, and weights that of `value`.
    """

    def __init__(self, spec: TabularSpec, reward: Floats) -> None:
        self._dynamics = dynamics = spec.dynamics
        table = spec.space.validate_table(reward, "reward")
        finite_table = validate_finite_table(table, dynamics.is_allowed, spec.space, "reward")
        solution = Solution(spec.with_reward_table(finite_table / spec.temperature), np.ones(1))
        self.value, self._policy_solution = solution.values, solution.policy_solution
        self._reward_shape, self._table_shape = np.shape(reward), table.shape

    def compute_gradient(self, weights: Floats) -> Floats:
        """Return the gradient of `sum(weights * value)`."""
        occupancy = self._compute_occupancies(weights)[1]
        is_by_state = self._table_shape[2] == 1
        return (occupancy.sum(axis=2) if is_by_state else occupancy).reshape(self._reward_shape)

    def multiply_jacobian(self, direction: Floats) -> Floats:
        """Return the derivative of `value` along `direction`."""
        values = self._policy_solution.evaluate_rewards(direction.reshape(self._table_shape))
        return (values * self._dynamics.has_action).reshape(self.value.shape)

    def multiply_hessian(self, weights: Floats, direction: Floats) -> Floats:
        """Return the derivative of `compute_gradient(weights)` along `direction`."""
        state_occupancy = self._compute_occupancies(weights)[0]
        table = direction.reshape(self._table_shape)
        product = self._policy_solution.multiply_hessian(table, state_occupancy)
        return product.reshape(self._reward_shape) / self._dynamics.temperature

    def _compute_occupancies(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the occupancy of the states and of the pairs, with `weights` as the sources."""
        _, state_count, action_count = self._dynamics.space.shape
        by_pair = np.zeros((self._table_shape[0], state_count, action_count))
        sources = weights.reshape(-1, state_count) * self._dynamics.has_action
        return self._policy_solution.compute_occupancy(sources, by_pair), by_pair
