"""Restart rules and the final rank test, on problems that undamped steps do not solve."""

import numpy as np
import pytest
from scipy import sparse

import fastirl
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.problem import Problem


def build_per_state_problem(side, episode_count, seed, *, slip=0.2, discount=None, **options):
    """Return a grid with one feature per state, and episodes that start in one corner."""
    state_count = side**2
    cells = np.column_stack(np.divmod(np.arange(state_count), side))
    displacements = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
    successors = np.clip(cells + displacements[:, None], 0, side - 1) @ [side, 1]
    move_probabilities = (1 - slip) * np.eye(4) + slip / 4
    transitions = np.einsum("ab,bsx->sax", move_probabilities, np.eye(state_count)[successors])
    reward = -3 * np.linalg.norm(cells / (side - 1) - 0.7, axis=1, keepdims=True)
    timing = {"horizon": 25} if discount is None else {"discount": discount}
    expert = fastirl.Tabular(transitions, reward, start=np.eye(state_count)[0], **timing)
    demonstrations = expert.solve([1]).simulate(episode_count, seed=seed, steps=25)
    model = fastirl.Tabular(transitions, sparse.eye_array(state_count), **timing)
    return Problem(model, demonstrations, "mle", **options)


# The statuses are those of release 0.1.0.
@pytest.mark.parametrize(
    ("side", "episode_count", "seed", "options", "expected_status"),
    [
        (6, 10, 0, {}, "converged"),
        (8, 100, 1, {}, "converged"),
        (8, 100, 2, {}, "converged"),
        (8, 10, 0, {}, "unbounded"),
        (8, 10, 1, {}, "unbounded"),
        (8, 10, 2, {}, "unbounded"),
        (10, 10, 1, {}, "unbounded"),
        (10, 100, 0, {}, "unbounded"),
        (10, 100, 1, {}, "unbounded"),
        (10, 100, 2, {}, "unbounded"),
        (10, 10, 1, {"discount": 0.9}, "unbounded"),
        (10, 10, 2, {"discount": 0.9, "slip": 0}, "unbounded"),
    ],
)
def test_per_state_fit_has_expected_status(side, episode_count, seed, options, expected_status):
    estimate = estimate_parameters(build_per_state_problem(side, episode_count, seed, **options))
    assert estimate.status == expected_status


@pytest.mark.parametrize(("side", "episode_count", "seed"), [(8, 10, 2), (10, 100, 1)])
def test_rank_test_counts_directions_with_negligible_information(side, episode_count, seed):
    problem = build_per_state_problem(side, episode_count, seed)
    estimate = estimate_parameters(problem)
    assert estimate.restart_names[0] == "restart_with_damping"
    # An indicator has scale 1, so one decision per feature is the identity in the units of theta.
    information = problem.build_loss().evaluate(estimate.theta).information
    null_count = side**2 - len(estimate.optimum.z)
    negligible_count = np.count_nonzero(np.linalg.eigvalsh(information) < 1e-6) - null_count
    assert 0 < negligible_count <= estimate.optimum.zero_curvature_directions.shape[1]


def test_alternative_start_is_restarted_with_damping():
    names = estimate_parameters(build_per_state_problem(10, 10, 2, penalty=1e-6)).restart_names
    assert "restart_with_damping" in names[names.index("start_from_other_basins") :]


def test_well_specified_fit_needs_no_restart():
    model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=1)
    choices = fastirl.Demonstrations([[0], [0]], [[0], [1]], weights=[30, 10])
    estimate = estimate_parameters(Problem(model, choices, "mle"))
    assert (estimate.status, estimate.restart_names) == ("converged", ())
    assert estimate.theta == pytest.approx([np.log(3)])
