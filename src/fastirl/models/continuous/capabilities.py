"""Identification, trajectory divergences and plots of a continuous model.

Each divergence is an expected sum of per-decision terms, computed by a forward pass on a mesh that
both policies share. KL sums log(p / q) under p; the squared Hellinger distance sums
(sqrt(p) - sqrt(q))^2 under the subprobability policy sqrt(p q). The discount is the probability
that an episode continues.
"""

import numpy as np

from fastirl.base.diagnostics import Divergences, PlotBuilders
from fastirl.base.loss import RankAnalysis
from fastirl.base.plot_specs import Curve, CurvePlot, MultiPanelPlot, PlotSpec, ScatterPlot
from fastirl.data.episodes import Episodes
from fastirl.models.continuous.action_windows import GaussianWindow
from fastirl.models.continuous.diagnostics import VisitedPoints
from fastirl.models.continuous.loss import MeshFeatures
from fastirl.models.continuous.mesh_selection import build_initial_mesh, build_mesh_for_policies
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats, validate_integer
from fastirl.utils.exceptions import InputError

_MAX_PLOT_POINTS = 2000


def analyze_rank(spec: ContinuousSpec) -> RankAnalysis:
    """Return the rank analysis at states that are uniform over the bounds, or from the start."""
    box, rng = spec.state_bounds, np.random.default_rng(0)
    states = rng.uniform(box.low, box.high, (500, len(box)))
    visited = VisitedPoints.from_states(states)
    chain = spec.with_mesh(spec.mesh or build_initial_mesh(spec, visited)).chain
    steps = np.arange(len(states)) % (spec.horizon or 1)
    if spec.start is not None and spec.horizon is not None:
        states[steps == 0] = spec.start.draw_states(int((steps == 0).sum()), rng)
    features = MeshFeatures.from_chain(chain, chain.build_query_points(states, steps))
    return features.analyze_rank(np.ones(len(states)))


def compute_trajectory_divergences(spec: ContinuousSpec, a: object, b: object) -> Divergences:
    """Return the divergences between the solutions `a` and `b` under the dynamics of `spec`."""
    solutions = _validate_solution(spec, a, "a"), _validate_solution(spec, b, "b")
    mesh = spec.mesh or build_mesh_for_policies(
        spec, [(solution.spec, solution.theta) for solution in solutions]
    )
    if isinstance(mesh.actions, GaussianWindow):
        raise InputError(
            "Trajectory divergences need action nodes, which this many controls do not have. "
            "Compare held-out likelihoods with `fit.score`."
        )
    reference = ContinuousSolution(spec.with_mesh(mesh), np.zeros(len(spec.simulator.names)))
    query_points, start_probabilities, _ = reference.start_query
    first, second = (_solve_on_shared_mesh(reference, solution) for solution in solutions)
    first_at_start, second_at_start = (
        solution.compute_policy(query_points.states, np.zeros(len(start_probabilities), np.int64))
        for solution in (first, second)
    )
    chain, log_weights = reference.chain, reference.chain.action_nodes[1]

    def compute_expected_sum(
        start_policy: Floats, policy: Floats, start_terms: Floats, node_terms: Floats
    ) -> float:
        """Return the expected sum of per-decision terms, with occupancy from `policy`."""
        policy_solution = chain.mdp_solver.evaluate_policy(policy)
        occupancy = policy_solution.compute_occupancy(
            query_points.propagate_occupancy(
                start_probabilities[:, None] * start_policy, policy_solution
            ),
            np.zeros((1, *log_weights.shape)),
        )
        start_sum = start_probabilities @ start_terms.sum(axis=1)
        return max(float(start_sum + np.vdot(occupancy, node_terms.sum(axis=2))), 0.0)

    p, q = (
        (first_at_start.probabilities, first.policy_solution.policy),
        (second_at_start.probabilities, second.policy_solution.policy),
    )
    log_ratios = (
        first_at_start.log_densities - second_at_start.log_densities,
        _compute_node_log_densities(first) - _compute_node_log_densities(second),
    )
    overlap = [np.sqrt(u * v) for u, v in zip(p, q, strict=True)]
    squared_differences = [(np.sqrt(u) - np.sqrt(v)) ** 2 for u, v in zip(p, q, strict=True)]
    return Divergences(
        compute_expected_sum(*p, p[0] * log_ratios[0], p[1] * log_ratios[1]),
        compute_expected_sum(*q, -q[0] * log_ratios[0], -q[1] * log_ratios[1]),
        compute_expected_sum(
            overlap[0], overlap[1], squared_differences[0], squared_differences[1]
        ),
    )


def _validate_solution(spec: ContinuousSpec, solution: object, name: str) -> ContinuousSolution:
    """Return `solution` if its policy is valid under `spec`."""
    if (
        not isinstance(solution, ContinuousSolution)
        or solution.spec.policy_signature != spec.policy_signature
    ):
        raise InputError(
            f"{name} must be a theta, or a fit or solution of a Continuous model with the same "
            "state dimension, actions and horizon."
        )
    return solution


def _solve_on_shared_mesh(
    reference: ContinuousSolution, solution: ContinuousSolution
) -> ContinuousSolution:
    """Return `solution` on the mesh of `reference`, reusing its tables if the simulators match."""
    is_same_simulator = solution.spec.simulator is reference.spec.simulator
    return ContinuousSolution(
        reference.spec.with_discount(solution.spec.discount)
        if is_same_simulator
        else solution.spec.with_mesh(reference.chain.mesh),
        solution.theta,
    )


def _compute_node_log_densities(solution: ContinuousSolution) -> Floats:
    """Return the log densities at the nodes, which stay exact where probabilities underflow."""
    chain, values = solution.chain, solution.policy_solution.values
    next_values = values if chain.horizon is None else np.pad(values[1:], [(0, 1), (0, 0)])
    expected_next_values = chain.discount * (chain.transitions @ next_values.T).T
    rewards = chain.features.compute_rewards(solution.theta)
    return (
        rewards
        + expected_next_values.reshape(solution.policy_solution.policy.shape)
        - values[..., None]
    )


def create_plot_builders(solution: ContinuousSolution, observed: Episodes) -> PlotBuilders:
    """Return the plots that compare the `observed` episodes with the policy of `solution`."""
    decisions = solution.spec.extract_decisions(observed)
    nonempty = np.flatnonzero(observed.weights * observed.lengths)

    def plot_trajectories(episodes: int = 20) -> PlotSpec:
        episode_count = validate_integer(episodes, "episodes", minimum=1)
        rng, curves = np.random.default_rng(0), []
        spans = [slice(*decisions.offsets[index : index + 2]) for index in nonempty[:episode_count]]
        first_rows = [rows.start for rows in spans]
        max_length = max(rows.stop - rows.start for rows in spans)
        paths, _, lengths, _ = solution.simulate_rollouts(
            decisions.states[first_rows], decisions.steps[first_rows], max_length, rng
        )
        for rows, path, length in zip(spans, paths, lengths, strict=True):
            steps = decisions.steps[rows.start] + decisions.elapsed_steps[rows]
            curves.append(("demonstrated", steps, decisions.states[rows]))
            curves.append(("fitted policy", steps[:length], path[: min(length, len(steps))]))

        def plot_coordinate(axis: int) -> CurvePlot:
            lines = [Curve(name, steps, states[:, axis]) for name, steps, states in curves]
            return CurvePlot(f"State coordinate {axis}", "step", f"state[{axis}]", lines)

        return MultiPanelPlot(
            "Trajectories", list(map(plot_coordinate, range(decisions.states.shape[1])))
        )

    def plot_actions() -> PlotSpec:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(decisions.weights))[
            :_MAX_PLOT_POINTS
        ]
        means = solution.compute_mean_actions(decisions.states[rows], decisions.steps[rows])
        labels = "the fitted policy's mean", "demonstrated"
        panels = [
            ScatterPlot(
                f"Action coordinate {axis}", *labels, means[:, axis], decisions.actions[rows, axis]
            )
            for axis in range(means.shape[1])
        ]
        return MultiPanelPlot("Actions", panels)

    return {"trajectories": plot_trajectories, "actions": plot_actions}
