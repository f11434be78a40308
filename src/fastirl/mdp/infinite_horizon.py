"""Infinite-horizon MDPs, solved by soft policy iteration: Newton's method on the Bellman equation.

With B(V) = log sum_a exp(r + discount * P V) and P_policy the transitions under the policy that
attains it, each iteration is

    V += (I - discount * P_policy)^-1 (B(V) - V).

Between factorizations, the solver takes cheaper steps: chord iterations, which reuse a
factorization, or value iteration. If episodes never terminate, V holds relative values and the
equation is V + gain = B(V); see `fastirl.mdp.linear_solvers`.
"""

from typing import override

import numpy as np

from fastirl.base.loss import FeasibilityCut
from fastirl.mdp import reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.iterative_solvers import MAX_CONTRACTION_RATE
from fastirl.mdp.linear_solvers import LinearSolver, PolicyLinearSystem
from fastirl.mdp.solver import InMemoryPolicySolution, MdpSolver, build_baseline_policy
from fastirl.numerics.simd import aligned_zeros
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError, InputError

# A longer expected episode is numerically indistinguishable from a nonterminating one.
_MAX_EXPECTED_EPISODE_LENGTH = 1e12
_NEAR_UNIT_DISCOUNT = 1 - 1e-7
_SWEEPS_PER_FACTORIZATION = 20


class InfiniteHorizonSolver(MdpSolver):
    """Policy iteration over the states reachable from `is_source_state`, (1, S); None: all.

    Each solve is warm-started from the previous one. In the (2, S) `values` arrays of the private
    methods, slice 1 is the iterate V and slice 0 receives B(V).
    """

    def __init__(
        self, dynamics: Dynamics, is_source_state: Bools | None, discount: float | None = None
    ) -> None:
        self.dynamics, self.is_source_state = dynamics, is_source_state
        self.discount = dynamics.discount if discount is None else discount
        self.is_active = dynamics.is_nonterminal
        if is_source_state is not None:
            offsets = dynamics.transitions.offsets[:: dynamics.space.shape[2]]
            is_reachable, _ = reachability.find_reachable_nodes(
                offsets, dynamics.transitions.columns, is_source_state[0]
            )
            self.is_active = self.is_active & is_reachable
        self.schedule = reachability.build_full_schedule(self.is_active, 1)
        self.reference_state = None if dynamics.can_terminate else int(self.schedule.states[0])
        self.linear_system = PolicyLinearSystem(
            dynamics, self.schedule.states, self.discount, self.reference_state
        )
        self.sweep_runner = self.linear_system.sweep_runner
        self._warm_start: tuple[InfiniteHorizonSolution, Floats] | None = None

    @override
    def solve_optimal(self, rewards: Floats) -> InfiniteHorizonSolution | None:
        values = np.zeros((2, len(self.is_active)))
        if self.linear_system.is_iterative and self.discount < 1:
            values[1] = self._run_relative_value_iteration(rewards, values)
        else:
            values[1] = self._evaluate_warm_start(rewards)
            self._run_chord_iterations(
                rewards, values, self._warm_start[0].linear_solver if self._warm_start else None
            )
        previous_norm = np.inf
        # Near temperature 0, policy iteration can need one iteration per state.
        for _ in range(200 + len(self.schedule.states)):
            policy = self.sweep_runner.apply_soft_bellman(rewards, values)
            linear_solver = self._build_linear_solver(policy)
            if linear_solver is None:
                return None
            residual = values[0] - values[1] - self.compute_gain(values[1]) * self.is_active
            is_step_negligible = (
                self.linear_system.is_iterative
                and self.discount < 1
                and np.abs(residual).max() <= _compute_value_tolerance(values[1])
            )
            step = (
                residual if is_step_negligible else linear_solver.solve(residual) * self.is_active
            )
            values[1] += step
            residual_norm, scale = np.abs(residual).max(), 1.0 + np.abs(values[1]).max()
            if not residual_norm < np.inf:
                return None
            is_converged = (
                residual_norm <= _compute_value_tolerance(values[1])
                or previous_norm / 2 < residual_norm <= 1e-11 * scale
            )
            # At the boundary of the finite-valued rewards, the residual vanishes but not the step.
            if is_converged and (self.discount < 1 or np.abs(step).max() <= 1e-4 * scale):
                solution = InfiniteHorizonSolution(
                    self, policy, values[1:], self.compute_gain(values[1]), linear_solver
                )
                self._warm_start = solution, np.where(self.dynamics.is_allowed, rewards, 0.0)
                return solution
            previous_norm = residual_norm
            if residual_norm > 0.1 and not self.linear_system.is_dense and self.discount < 1:
                self._run_value_iteration(rewards, values, policy)
            else:
                self._run_chord_iterations(rewards, values, linear_solver)
        if self.discount == 1:
            return None  # at the boundary, rounding error dominates each step
        raise FitError("Policy iteration did not converge. Please report this model as a bug.")

    @override
    def evaluate_policy(self, policy: Floats) -> InfiniteHorizonSolution:
        policy = np.ascontiguousarray(policy * self.is_active[:, None], float)
        linear_solver = self._build_linear_solver(policy)
        if linear_solver is None:
            raise InputError(
                "Under this policy some episodes never end. Give a horizon or a discount below 1."
            )
        return InfiniteHorizonSolution(
            self, policy, np.zeros((1, len(self.is_active))), 0.0, linear_solver
        )

    @override
    def solve_baseline(self, rng: np.random.Generator | None = None) -> InfiniteHorizonSolution:
        policy = build_baseline_policy(self.dynamics.is_allowed, rng)
        if self.discount == 1 and self._build_linear_solver(policy, max_episode_length=1e7) is None:
            # The baseline terminates too slowly, so mix it with a policy that has a step cost.
            terminating_policy = self._solve_near_unit_discount(
                _compute_log_policy(policy) - 1.0
            ).policy
            policy = terminating_policy + 1e-4 * (policy - terminating_policy)
        return self.evaluate_policy(policy)

    def set_warm_start(self, solution: InfiniteHorizonSolution) -> None:
        """Start the next solve from a result of `evaluate_policy`."""
        # Any policy is soft-optimal, with value 0, for the reward log(policy).
        self._warm_start = solution, np.log(np.where(solution.policy > 0, solution.policy, 1.0))

    def find_feasibility_cut(self, rewards: Floats, features: Features) -> FeasibilityCut:
        """Return the mean reward and features of a cycle that makes the value infinite."""
        solution = self._solve_near_unit_discount(rewards)
        lengths = solution.linear_solver.solve(self.is_active.astype(float))
        state = int(lengths.argmax())
        state_action_occupancy = np.zeros(solution.policy.shape)
        state_occupancy = solution.compute_occupancy(
            np.eye(1, len(lengths), state), state_action_occupancy
        )
        return FeasibilityCut(
            normal=features.compute_totals(state_action_occupancy) / lengths[state],
            violation=max(solution.values[0, state] / lengths[state], 0.0),
            location=f"state {self.dynamics.space.states[state_occupancy.argmax()]!r}",
        )

    def _solve_near_unit_discount(self, rewards: Floats) -> InfiniteHorizonSolution:
        solution = InfiniteHorizonSolver(
            self.dynamics, self.is_source_state, _NEAR_UNIT_DISCOUNT
        ).solve_optimal(rewards)
        assert solution is not None  # a discounted value is finite
        return solution

    def compute_gain(self, values: Floats) -> float:
        """Return the reward per step that the relative `values`, (S,), exclude."""
        return 0.0 if self.reference_state is None else self.discount * values[self.reference_state]

    def _run_relative_value_iteration(self, rewards: Floats, values: Floats) -> Floats:
        """Run relative value iteration while it contracts quickly, as in a fast-mixing chain."""
        values[1] = 0.0 if self._warm_start is None else self._warm_start[0].values[0]
        norms, policy = [np.inf] * 3, np.zeros(self.dynamics.space.shape)
        while True:
            self.sweep_runner.apply_soft_bellman(rewards, values, policy)
            shift = (
                0.0
                if self.reference_state is None
                else values[0, self.reference_state] - values[1, self.reference_state]
            )
            change = values[0] - values[1] - shift * self.is_active
            values[1] += change
            residual_norm = np.abs(change).max()
            tolerance = _compute_value_tolerance(values[1]) / 10
            if not tolerance < residual_norm < norms[-3] * MAX_CONTRACTION_RATE**3:
                break
            norms.append(residual_norm)
        if self.reference_state is not None:
            # The iteration is shift-invariant; this shift makes the reference value give the gain.
            shift = shift - self.compute_gain(values[1])
            values[1] += shift * self.is_active
        return values[1]

    def _run_chord_iterations(
        self, rewards: Floats, values: Floats, linear_solver: LinearSolver | None
    ) -> None:
        """Take Newton steps with an existing factorization while they contract quickly."""
        if (
            linear_solver is None
            or self.linear_system.is_iterative
            or self.linear_system.is_small
            or self.discount == 1
        ):
            return
        policy, best_values, previous_norm = (
            np.zeros(self.dynamics.space.shape),
            values[1].copy(),
            np.inf,
        )
        while True:
            self.sweep_runner.apply_soft_bellman(rewards, values, policy)
            residual = values[0] - values[1] - self.compute_gain(values[1]) * self.is_active
            residual_norm = np.abs(residual).max()
            if not _compute_value_tolerance(values[1]) / 10 < residual_norm < previous_norm / 3:
                values[1] = values[1] if residual_norm < previous_norm else best_values
                return
            best_values, previous_norm = values[1].copy(), residual_norm
            values[1] += linear_solver.solve(residual) * self.is_active

    def _run_value_iteration(self, rewards: Floats, values: Floats, policy: Floats) -> None:
        """Sweep for about the time of a factorization, which may propagate values only one step."""
        for _ in range(_SWEEPS_PER_FACTORIZATION):
            self.sweep_runner.apply_soft_bellman(rewards, values, policy)
            values[1] = values[0] - self.compute_gain(values[1]) * self.is_active

    def _evaluate_warm_start(self, rewards: Floats) -> Floats:
        """Return the values, (S,), of the previous solution's policy under `rewards`."""
        if self._warm_start is None:
            self.set_warm_start(self.solve_baseline())
        assert self._warm_start is not None
        solution, previous_rewards = self._warm_start
        change = np.where(self.dynamics.is_allowed, rewards, 0.0) - previous_rewards
        step = solution.linear_solver.solve(np.einsum("sa,sa->s", solution.policy[0], change[0]))
        return (solution.values[0] + step) * self.is_active

    def _build_linear_solver(
        self, policy: Floats, max_episode_length: float = _MAX_EXPECTED_EPISODE_LENGTH
    ) -> LinearSolver | None:
        """Return the policy's solver, or None if its undiscounted episodes do not terminate."""
        linear_solver = self.linear_system.build_solver(policy)
        if linear_solver is None or self.discount < 1:
            return linear_solver
        lengths = linear_solver.solve(self.is_active.astype(float))[self.is_active]
        return linear_solver if lengths.min() > 0.5 and lengths.max() < max_episode_length else None


class InfiniteHorizonSolution(InMemoryPolicySolution):
    """A stationary policy, (1, S, A), with the solver for its linear system."""

    _JVP_COST_IN_SWEEPS = 30.0

    def __init__(
        self,
        mdp_solver: InfiniteHorizonSolver,
        policy: Floats,
        values: Floats,
        gain: float,
        linear_solver: LinearSolver,
    ) -> None:
        super().__init__(mdp_solver.sweep_runner, policy, values)
        self.mdp_solver, self.gain, self.linear_solver = mdp_solver, gain, linear_solver

    @override
    def compute_occupancy(
        self, sources: Floats, state_action_occupancy: Floats, total: float | None = None
    ) -> Floats:
        solver, rhs = self.mdp_solver, sources[0] * self.mdp_solver.is_active
        if solver.reference_state is not None:
            total = float(rhs.sum()) / (1 - solver.discount) if total is None else total
            rhs[solver.reference_state] += solver.discount * total
        state_occupancy = (self.linear_solver.solve(rhs, "T") * solver.is_active)[None]
        state_action_occupancy += state_occupancy[..., None] * self.policy
        return state_occupancy

    @override
    def evaluate_rewards(self, rewards: Floats) -> Floats:
        values, solver = super().evaluate_rewards(rewards), self.mdp_solver
        if solver.reference_state is None:
            return values
        # The deflated system omits a constant that is common to all states.
        return values + solver.compute_gain(values[0]) / (1 - solver.discount) * solver.is_active

    @override
    def _accumulate_gram(
        self, features: Features, state_occupancy: Floats, use_cache: bool
    ) -> tuple[Floats, Floats]:
        successor_features = self.compute_successor_features(features)
        gram = self.sweep_runner.evaluate_features(
            features, self.policy, state_occupancy, successor_features, has_successor_features=True
        )
        return gram, successor_features[1:]

    @override
    def _compute_occupancy_jvp(
        self, rewards: Floats, state_occupancy: Floats
    ) -> tuple[Floats, Floats]:
        is_active = self.mdp_solver.is_active[:, None]
        values = aligned_zeros(2, len(is_active), rewards.shape[3])
        self.sweep_runner.compute_value_jvp(self.policy, rewards, values)
        values[1] = self.linear_solver.solve(values[0]) * is_active
        advantages = self.sweep_runner.compute_value_jvp(
            self.policy, rewards, values, state_occupancy
        )
        inflow, occupancy_change = aligned_zeros(*values.shape), aligned_zeros(*rewards.shape)
        self.sweep_runner.compute_occupancy_jvp(
            self.policy, state_occupancy, advantages, inflow, occupancy_change
        )
        propagated = (self.linear_solver.solve(inflow[1] * is_active, "T") * is_active)[:, None]
        occupancy_change += (
            propagated if rewards.shape[2] == 1 else propagated * self.policy[..., None]
        )
        return occupancy_change, values[1:]

    @override
    def _solve_successor_features(self, features: Features) -> Floats:
        successor_features = aligned_zeros(2, self.values.shape[1], features.width)
        self.sweep_runner.evaluate_features(
            features, self.policy, np.zeros(self.values.shape), successor_features
        )
        means = successor_features[0, :, : features.feature_count]
        successor_features[:, :, : features.feature_count] = (
            self.linear_solver.solve(means) * self.mdp_solver.is_active[:, None]
        )
        return successor_features


def _compute_value_tolerance(values: Floats) -> float:
    return 1e-12 + 1e-14 * np.abs(values).max()


def _compute_log_policy(policy: Floats) -> Floats:
    return np.log(policy, out=np.full(policy.shape, -np.inf), where=policy > 0)
