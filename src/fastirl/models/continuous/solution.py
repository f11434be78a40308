"""The soft-optimal policy and values of a continuous model at one theta."""

from functools import cached_property
from typing import NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.agent import (
    Agent,
    Conditions,
    DeployableSolution,
    broadcast_pairs,
    check_conditions,
)
from fastirl.base.conventions import require_start, validate_max_steps
from fastirl.base.solution import DifferentiableSolution
from fastirl.data.vectors import format_vector, validate_points
from fastirl.demonstrations import Demonstrations
from fastirl.models.continuous.action_windows import GaussianWindow
from fastirl.models.continuous.agent import build_agent
from fastirl.models.continuous.loss import MeshFeatures, compute_weighted_gram
from fastirl.models.continuous.markov_chain import NodeSolution, QueryPoints, QueryPolicy
from fastirl.models.continuous.quadrature import ActionQuadrature, DiscreteActions
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    find_first_true,
    make_rng,
    validate_integer,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Seed

# The proposal is close to the policy, so each round removes most of the remaining error.
_METROPOLIS_ROUNDS = 8
# The number of state-action pairs that are evaluated in one batch.
_MAX_BATCH_ACTIONS = 1 << 16


class Rollouts(NamedTuple):
    """m simulated episodes, padded to T steps."""

    states: Floats
    """(m, T + 1, dim)"""
    actions: Array
    """(m, T, k)"""
    lengths: Ints
    is_terminated: Bools


class ContinuousSolution(DifferentiableSolution, DeployableSolution):
    """Values and policy at arbitrary states, by one step of lookahead to the mesh nodes."""

    def __init__(self, spec: ContinuousSpec, theta: Floats) -> None:
        self.spec, self.theta, self.chain = spec, theta, spec.chain

    def value(self, states: ArrayLike, step: int = 0) -> Floats:
        """Return the soft value of each state.

        Parameters
        ----------
        states : (m, dim) or (dim,) array
        step : int
            The time step, from 0 to `horizon - 1`. Without a horizon, all steps are alike.

        Returns
        -------
        (m,) array
            In units of reward; 0 where `terminal` holds.
        """
        values = [
            np.where(
                self.spec.simulator.find_terminal(batch),
                0.0,
                self.compute_policy(batch, steps).values,
            )
            for batch, steps in self._split_batches(states, step)
        ]
        return self.chain.temperature * np.concatenate(values)

    def mean_action(self, states: ArrayLike, step: int = 0) -> Floats:
        """Return the mean of the policy in each state.

        Parameters
        ----------
        states : (m, dim) or (dim,) array
        step : int
            The time step, from 0 to `horizon - 1`. Without a horizon, all steps are alike.

        Returns
        -------
        (m, k) array
        """
        batches = self._split_batches(states, step)
        return np.concatenate([self.compute_mean_actions(*batch) for batch in batches])

    def density(self, states: ArrayLike, actions: ArrayLike, step: int = 0) -> Floats:
        """Return the density of the policy at each state and action.

        Parameters
        ----------
        states : (m, dim) or (dim,) array
        actions : (m, k) or (k,) array
            A single state or action is broadcast.
        step : int
            The time step, from 0 to `horizon - 1`. Without a horizon, all steps are alike.

        Returns
        -------
        (m,) array
            Densities; probabilities if the actions are discrete. An invalid action has 0.
        """
        states = validate_points(states, len(self.spec.state_bounds), "states")
        actions = validate_points(actions, self.spec.action_dimension, "actions")
        state_count = len(states)
        actions = broadcast_pairs(states, actions)[1]
        actions, is_valid = self.spec.match_actions(actions)
        # The actions of a single state share its normalizer.
        candidates = actions.reshape(state_count, -1, actions.shape[1])
        log_densities, first = [], 0
        for batch, steps in self._split_batches(states, step):
            q_values = self._compute_q_values(batch, steps, candidates[first : first + len(batch)])
            log_densities.append(q_values - self.compute_policy(batch, steps).values[:, None])
            first += len(batch)
        return np.exp(np.where(is_valid, np.concatenate(log_densities).ravel(), -np.inf))

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        check_conditions(conditions)
        return build_agent(self.spec, self.theta, self)

    @cached_property
    def objective(self) -> float:
        """J*: the mean soft value of the start, in units of reward."""
        _, weights, query_policy = self.start_query
        return self.chain.temperature * float(weights @ query_policy.values)

    @cached_property
    def gradient(self) -> Floats:
        """(d,): the gradient of `objective`, which is the expected total of each feature."""
        return self.chain.temperature * (self.start_query[1] @ self._advantages[1])

    @cached_property
    def hessian(self) -> Floats:
        """(d, d): the Hessian of `objective`."""
        query_points, weights, query_policy = self.start_query
        action_occupancy, policy_solution = (
            weights[:, None] * query_policy.probabilities,
            self.policy_solution,
        )
        occupancy = policy_solution.compute_occupancy(
            query_points.propagate_occupancy(action_occupancy, policy_solution),
            np.zeros((1, *policy_solution.policy.shape[1:])),
        )
        node_gram = policy_solution.compute_advantage_gram(self.chain.features, occupancy)[0]
        return self.chain.temperature * (
            compute_weighted_gram(self._advantages[0], action_occupancy) + node_gram
        )

    def simulate(self, episodes: int, *, seed: Seed, steps: int | None = None) -> Demonstrations:
        """Sample episodes from the start distribution.

        States come from the simulator, and actions from the continuous density of the policy.

        Parameters
        ----------
        episodes : int
            The number of episodes.
        seed : int or numpy.random.Generator
        steps : int, optional
            The maximum number of decisions per episode; by default the horizon. Required if there
            is no horizon.

        Returns
        -------
        Demonstrations
            With states (episodes, steps + 1, dim) and actions (episodes, steps, k). If episodes
            can terminate, their lengths vary and `terminated` is set.
        """
        episodes = validate_integer(episodes, "episodes", minimum=1)
        if steps is None and self.spec.horizon is None:
            raise InputError("The model has no horizon. Give `steps`, the length of an episode.")
        steps = validate_max_steps(steps, self.spec.horizon or np.iinfo(int).max)
        values_per_step = len(self.spec.state_bounds) + self.spec.action_dimension
        check_memory(
            16 * episodes * (steps + 1) * values_per_step, "This simulation", "Draw fewer episodes."
        )
        rng = make_rng(seed)
        initial_states = require_start(self.spec.start).draw_states(episodes, rng)
        if (is_terminal := self.spec.simulator.find_terminal(initial_states)).any():
            state = format_vector(initial_states[is_terminal][0])
            raise InputError(f"The start state {state} is terminal. Correct `start` or `terminal`.")
        states, actions, lengths, is_terminated = self.simulate_rollouts(
            initial_states, np.zeros(episodes, np.int64), steps, rng, _METROPOLIS_ROUNDS
        )
        if not self.spec.simulator.can_terminate:
            return Demonstrations(states, actions)
        return Demonstrations(
            [path[: length + 1] for path, length in zip(states, lengths, strict=True)],
            [path[:length] for path, length in zip(actions, lengths, strict=True)],
            terminated=is_terminated,
        )

    def simulate_rollouts(
        self,
        initial_states: Floats,
        first_steps: Ints,
        max_length: int,
        rng: np.random.Generator,
        metropolis_rounds: int = 0,
    ) -> Rollouts:
        # Without Metropolis rounds, each action is uniform within its quadrature cell.
        states, actions, steps = [initial_states], [], first_steps
        lengths, is_terminated = np.zeros(len(steps), np.int64), np.zeros(len(steps), bool)
        rows = np.arange(len(steps))
        while len(rows) and len(actions) < max_length:
            sampled = self.sample_actions(states[-1][rows], steps[rows], rng, metropolis_rounds)
            actions.append(np.zeros((len(steps), sampled.shape[1]), sampled.dtype))
            actions[-1][rows] = sampled
            states.append(states[-1].copy())
            states[-1][rows], is_terminated[rows] = self.chain.simulator.simulate_step(
                states[-1][rows], sampled, rng
            )
            lengths[rows] += 1
            steps = self.chain.get_next_steps(steps)
            rows = rows[~is_terminated[rows] & (steps[rows] != self.spec.horizon)]
        return Rollouts(np.stack(states, axis=1), np.stack(actions, axis=1), lengths, is_terminated)

    def sample_actions(
        self,
        states: Floats,
        steps: Ints,
        rng: np.random.Generator,
        metropolis_rounds: int = _METROPOLIS_ROUNDS,
    ) -> Array:
        # Maps (m, dim) states and (m,) steps to (m, k) actions.
        batches = self.split_rows(states, steps)
        return np.concatenate([self._sample_batch(*one, rng, metropolis_rounds) for one in batches])

    def find_modes(self, states: Floats, steps: Ints) -> Array:
        # The best action node, refined by a pattern search with a shrinking step.
        query_points, rule = self.chain.build_query_points(states, steps), self.chain.mesh.actions
        if isinstance(rule, GaussianWindow):
            return self.compute_mean_actions(states, steps).clip(rule.bounds.low, rule.bounds.high)
        best = self._compute_query_policy(query_points).log_densities.argmax(axis=1)
        if isinstance(rule, DiscreteActions):
            return rule.actions[best]
        rows, positions = np.arange(len(states)), rule.cell_corners[best] + 0.5
        pattern = np.indices((5,) * len(rule.bounds)).reshape(len(rule.bounds), -1).T - 2
        for spacing in 0.5 / 3 ** np.arange(5):
            candidates = (positions[:, None] + spacing * pattern).clip(0, rule.nodes_per_axis)
            actions = rule.map_to_actions(states, candidates)[0]
            best = self._compute_q_values(states, steps, actions).argmax(axis=1)
            positions = candidates[rows, best]
        return rule.map_to_actions(states, positions[:, None])[0][:, 0]

    def split_rows(self, states: Floats, steps: Ints) -> list[tuple[Floats, Ints]]:
        # Batches of (m, dim) states and (m,) steps whose query points take bounded memory.
        batch_size = max(_MAX_BATCH_ACTIONS // self.chain.mesh.actions.node_count, 1)
        cuts = range(batch_size, len(states), batch_size)
        return list(zip(np.split(states, cuts), np.split(steps, cuts), strict=True))

    def compute_mean_actions(self, states: Floats, steps: Ints) -> Floats:
        # Maps (m, dim) states and (m,) steps to (m, k) actions.
        query_points = self.chain.build_query_points(states, steps)
        return (
            self._compute_query_policy(query_points).probabilities[:, None] @ query_points.actions
        )[:, 0]

    def compute_policy(self, states: Floats, steps: Ints) -> QueryPolicy:
        return self._compute_query_policy(self.chain.build_query_points(states, steps))

    @cached_property
    def policy_solution(self) -> NodeSolution:
        # The soft-optimal values and policy at the nodes.
        with np.errstate(over="ignore", invalid="ignore"):
            rewards = self.chain.features.compute_rewards(self.theta)[0]
        is_overflow = ~(np.abs(rewards) < 1e290)
        if is_overflow.any():
            state = format_vector(self.chain.mesh.states.points[find_first_true(is_overflow)[0]])
            raise InputError(
                f"The reward overflows in state {state}. Rescale theta or the features."
            )
        if (solution := self.chain.solve_optimal(rewards)) is None:
            raise InputError(
                f"The values diverge at this theta, with {self.chain.mesh}. Check the signs of "
                "theta, lower `discount`, or set `resolution` to use interpolation."
            )
        return solution

    @cached_property
    def start_query(self) -> tuple[QueryPoints, Floats, QueryPolicy]:
        # The first decision: its query points, their probabilities and the policy there.
        states, weights = self.spec.discretize_start(require_start(self.spec.start))
        query_points = self.chain.build_query_points(states, np.zeros(len(states), np.int64))
        return query_points, weights, self._compute_query_policy(query_points)

    @cached_property
    def _advantages(self) -> tuple[Floats, Floats]:
        """The advantages and expected totals of the features at the first decision."""
        query_points, _, query_policy = self.start_query
        return MeshFeatures.from_chain(self.chain, query_points).compute_advantages(
            self.policy_solution, query_policy.probabilities
        )

    def _compute_query_policy(self, query_points: QueryPoints) -> QueryPolicy:
        """Return the policy at `query_points`."""
        policy = query_points.compute_policy(
            self.policy_solution, query_points.features @ self.theta
        )
        if not np.isfinite(policy.values).all():
            raise InputError(
                f"A state has an infinite value at this theta, with {self.chain.mesh}."
            )
        return policy

    def _compute_q_values(self, states: Floats, steps: Ints, actions: Array) -> Floats:
        """Return Q in nats for (m, B, k) actions."""
        points = self.chain.build_query_points_for_actions(
            states, steps, actions, np.zeros(actions.shape[:2])
        )
        return points.features @ self.theta + points.compute_next_values(self.policy_solution)

    def _split_batches(self, states: ArrayLike, step: int) -> list[tuple[Floats, Ints]]:
        """Validate `states` and `step`, and return batches of states with their steps."""
        step, horizon = validate_integer(step, "step", minimum=0), self.spec.horizon
        if horizon is not None and step >= horizon:
            raise InputError(f"step is {step}, but the last one is {horizon - 1}.")
        states = validate_points(states, len(self.spec.state_bounds), "states")
        return self.split_rows(states, np.full(len(states), step if horizon else 0))

    def _sample_batch(
        self, states: Floats, steps: Ints, rng: np.random.Generator, metropolis_rounds: int
    ) -> Array:
        """Draw a cell and a point in it, then correct by independence Metropolis-Hastings."""
        rule, probabilities = (
            self.chain.mesh.actions,
            self.compute_policy(states, steps).probabilities,
        )
        if isinstance(rule, GaussianWindow):
            means, covariances = rule.compute_moments(states, probabilities)
            noise = np.matvec(np.linalg.cholesky(covariances), rng.standard_normal(means.shape))
            return (means + noise).clip(rule.bounds.low, rule.bounds.high)
        proposal_count = metropolis_rounds + 1 if isinstance(rule, ActionQuadrature) else 1
        cumulative = np.cumsum(probabilities, axis=1)[:, None, :-1]
        cells = (rng.random((len(states), proposal_count, 1)) >= cumulative).sum(axis=2)
        if isinstance(rule, DiscreteActions):
            return rule.actions[cells[:, 0]]
        corners = rule.cell_corners[cells]
        actions, log_volumes = rule.map_to_actions(states, corners + rng.random(corners.shape))
        rows, accepted = np.arange(len(states)), np.zeros(len(states), np.int64)
        if metropolis_rounds:
            log_proposal = np.log(probabilities[rows[:, None], cells]) - log_volumes
            log_weights = self._compute_q_values(states, steps, actions) - log_proposal
            for candidate in range(1, proposal_count):
                accepted[
                    log_weights[:, candidate] - log_weights[rows, accepted]
                    > -rng.exponential(size=len(rows))
                ] = candidate
        return actions[rows, accepted]
