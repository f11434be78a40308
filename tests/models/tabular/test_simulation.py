"""Simulated episodes follow the solution's trajectory distribution and terminate correctly."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from continuous_models import make_linear_model
from enumeration import (
    FINITE_HORIZON_KINDS,
    INFINITE_HORIZON_KINDS,
    ReferenceEpisode,
    generate_problems,
    get_at_step,
)
from hypothesis import given
from quadratic_models import make_point_mass_model
from scipy import stats
from small_models import (
    CORRIDOR_THETA,
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_model,
    parametrize_methods,
)

import fastirl
from fastirl import Tabular


def make_corridor_model(**timing):
    return Tabular(*make_corridor_arrays(), start=np.full(5, 0.2), **timing)


def list_episodes(demonstrations):
    pairs = zip(demonstrations.states, demonstrations.actions, strict=True)
    return [
        ReferenceEpisode(tuple(states.tolist()), tuple(actions.tolist()))
        for states, actions in pairs
    ]


def assert_drawn_from(distribution, demonstrations):
    """Assert that no trajectory is impossible, and none implausibly frequent or rare."""
    counts = Counter(tuple(episode.list_decisions()) for episode in list_episodes(demonstrations))
    assert set(counts) <= set(distribution)
    observed_counts = np.array([counts[trajectory] for trajectory in distribution])
    binomial = stats.binom(len(demonstrations), np.minimum(list(distribution.values()), 1))
    assert np.minimum(binomial.cdf(observed_counts), binomial.sf(observed_counts - 1)).min() > 1e-8


@given(generate_problems(FINITE_HORIZON_KINDS, start=True))
def test_simulate_matches_enumerated_distribution(problem):
    distribution = problem.compute_trajectory_distribution(
        [stage.policy for stage in problem.solve(problem.theta)]
    )
    assert_drawn_from(
        distribution, problem.build_model().solve(problem.theta).simulate(3000, seed=0)
    )


@given(generate_problems(INFINITE_HORIZON_KINDS, start=True))
def test_simulate_does_not_terminate_by_discount(problem):
    (stage,) = problem.solve(problem.theta)
    simulated = problem.build_model().solve(problem.theta).simulate(3000, seed=0, steps=2)
    problem.horizon = 2
    assert_drawn_from(problem.compute_trajectory_distribution([stage.policy]), simulated)


@given(generate_problems(start=True))
def test_simulate_includes_final_state_where_defined(problem):
    simulated = problem.build_model().solve(problem.theta).simulate(20, seed=0, steps=5)
    transitions = problem.arguments["transitions"]
    for states, actions, _ in list_episodes(simulated):
        last_step = len(actions) - 1
        is_undefined = isinstance(transitions, list) and last_step == len(transitions)
        assert len(states) == len(actions) + (not is_undefined)
        if not is_undefined:
            assert (
                get_at_step(problem.transitions, last_step)[
                    states[last_step], actions[last_step], states[-1]
                ]
                > 0
            )
        assert problem.terminal[states[-1]] or len(actions) == (problem.horizon or 5)


def test_simulate_runs_until_terminal_state():
    simulated = make_waiting_model(start=[1, 0]).solve([np.log(0.99)]).simulate(2000, seed=0)
    assert all(states[-1] == 1 and not states[:-1].any() for states in simulated.states)
    lengths = [len(actions) for actions in simulated.actions]
    assert abs(np.mean(lengths) - 100) < 4 * 100 / np.sqrt(2000)
    assert max(lengths) > 500


@pytest.mark.parametrize(("steps", "length"), [(None, 6), (4, 4), (9, 6)])
def test_simulate_truncates_at_steps_or_horizon(steps, length):
    simulated = (
        make_corridor_model(horizon=6).solve(CORRIDOR_THETA).simulate(7, seed=0, steps=steps)
    )
    assert (simulated.states.shape, simulated.actions.shape) == ((7, length + 1), (7, length))


def test_simulate_is_determined_by_seed():
    solution = make_corridor_model(horizon=6).solve(CORRIDOR_THETA)
    first, other_seed, same_seed = (
        list_episodes(solution.simulate(30, seed=seed)) for seed in (1, 2, 1)
    )
    assert first == same_seed
    assert first != other_seed


def test_simulate_requires_steps_for_infinite_horizon():
    with assert_input_error("steps"):
        make_corridor_model(discount=0.9).solve(CORRIDOR_THETA).simulate(5, seed=0)


def test_simulate_requires_steps_for_absorbing_nonterminal_state():
    successors = np.array([[1, 2], [1, 1], [2, 2]])
    model = Tabular(successors, np.ones((3, 1)), discount=0.5, terminal=[2], start=[1, 0, 0])
    with assert_input_error("steps"):
        model.solve([0.0]).simulate(50, seed=0)


@pytest.mark.parametrize(
    ("name", "value"), [("episodes", 0), ("episodes", -1), ("episodes", 2.5), ("steps", 0)]
)
def test_simulate_rejects_invalid_counts(name, value):
    with assert_input_error(name):
        make_corridor_model(horizon=6).solve(CORRIDOR_THETA).simulate(
            **{"episodes": 5, name: value}, seed=0
        )


def test_simulate_and_objective_require_start_distribution():
    solution = Tabular(*make_corridor_arrays(), horizon=6).solve(CORRIDOR_THETA)
    with assert_input_error("start"):
        solution.simulate(5, seed=0)
    with assert_input_error("start"):
        _ = solution.objective


def test_fit_solution_uses_empirical_start_distribution():
    demonstrations = make_one_step_episodes([0, 0, 2, 2], [0, 1, 0, 1], weights=[1, 1, 3, 3])
    solution = fastirl.fit(make_one_step_model([[[0], [1]]] * 3), demonstrations).solution
    assert_allclose(solution.occupancy.sum(axis=2), [[0.25, 0, 0.75]])
    distribution = {
        ((0, state, action),): start_probability / 2
        for state, start_probability in [(0, 0.25), (2, 0.75)]
        for action in (0, 1)
    }
    assert_drawn_from(distribution, solution.simulate(2000, seed=0))


@parametrize_methods
@pytest.mark.parametrize("timing", [{"horizon": 10}, {"horizon": 20}, {"discount": 0.8}], ids=str)
def test_fit_recovers_theta_from_simulated_episodes(method, timing):
    model = make_corridor_model(temperature=0.7, **timing)
    simulated = model.solve(CORRIDOR_THETA).simulate(20_000, seed=0, steps=10)
    fit = fastirl.fit(model, simulated, method=method)
    assert (4 * fit.se < abs(CORRIDOR_THETA)).all()
    assert (abs(fit.theta - CORRIDOR_THETA) < 4 * fit.se).all()


@pytest.mark.parametrize("seed", [-1, 0.5, "one"])
def test_seeded_functions_reject_invalid_seed(seed):
    model = make_corridor_model(horizon=3)
    demonstrations = model.solve(CORRIDOR_THETA).simulate(40, seed=0)
    fit = fastirl.fit(model, demonstrations)
    town, trips = fastirl.datasets.town(4, trips=30)
    for function in (
        partial(fit.solution.simulate, 5),
        partial(fastirl.fit(town, trips).solution.simulate, 5),
        partial(make_point_mass_model().solve([1, 1, 1]).simulate, 5),
        partial(make_linear_model(resolution=9).solve([1, 1, 1]).simulate, 5),
        partial(fastirl.Sampled({"heads": [0, 1] * 20}).solve([0]).simulate, 5),
        partial(fastirl.theory.simulate, model, CORRIDOR_THETA, 5),
        partial(fastirl.Policy, fit),
        partial(fastirl.fit, model, demonstrations),
        partial(fastirl.hold_out, demonstrations),
        partial(fastirl.datasets.town, 4),
        partial(fit.derived, "right"),
        fit.counterfactual,
        fit.cross_validate,
        fit.certificate,
    ):
        with assert_input_error("seed must be an integer"):
            function(seed=seed)
