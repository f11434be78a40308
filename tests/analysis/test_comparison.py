"""`compare` and `identify`, on tabular, pooled, network and user-defined models."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from corridor_models import MISSPECIFIED_POLICY, UNIFORM_START, make_corridor_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import softmax
from small_models import (
    CORRIDOR_THETA,
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_waiting_model,
    simulate_corridor_episodes,
)
from trajectory_distributions import (
    UNDISCOUNTED_KINDS,
    compute_divergences,
    compute_soft_policy,
    generate_cases,
    make_random_policy,
    to_library_shape,
)

import fastirl
from fastirl import Demonstrations, theory
from fastirl.base.model import Model, ModelTags
from fastirl.base.solution import DeterministicSolution, DifferentiableSolution

UNIFORM_POLICY = np.full((5, 2), 0.5)


def compare_policies(model, first, second):
    """Return the KL divergence, reverse KL divergence and Hellinger distance from `compare`."""
    comparison = fastirl.compare(model, first, second)
    return [comparison.kl, comparison.reverse_kl, comparison.hellinger]


@given(generate_cases(), st.booleans())
def test_compare_matches_enumeration(case, with_zeros):
    problem, rng = case
    model = problem.build_model()
    first, second = (make_random_policy(problem, rng, with_zeros=with_zeros) for _ in range(2))
    expected = compute_divergences(problem, first, second)
    assert_allclose(compare_policies(model, first, second), expected)
    expected = compute_divergences(problem, first, compute_soft_policy(problem, problem.theta))
    assert_allclose(compare_policies(model, first, problem.theta), expected)


def test_compare_is_accurate_for_nearly_equal_and_nearly_deterministic_policies():
    model, direction = make_corridor_model(), np.array([1.0, -2.0, 0.5])
    curvature = direction @ model.solve(CORRIDOR_THETA).hessian @ direction
    divergences = compare_policies(model, CORRIDOR_THETA, CORRIDOR_THETA + 1e-9 * direction)
    assert_allclose(np.array(divergences) / 1e-18 / curvature, [0.5, 0.5, 0.25], 1e-4)
    # The probabilities of action 0 underflow.
    assert_allclose(fastirl.compare(model, [0, 0, 0], [0, 0, 5000]).kl, 6 * (2500 - np.log(2)))


def test_compare_accepts_fits_of_other_models_and_objects_with_a_policy():
    transitions, features = make_corridor_arrays()
    model, data = make_corridor_model(start=None), simulate_corridor_episodes(200, 6)
    other_model = fastirl.Tabular(transitions, {"right": features["right"]}, discount=0.8)
    other_fit = fastirl.fit(other_model, data)
    model_with_start = make_corridor_model(start=np.bincount(data.states[:, 0]) / 200)
    policy = MISSPECIFIED_POLICY
    expected = compare_policies(model_with_start, policy, other_fit.solution.policy)
    assert_allclose(compare_policies(model, SimpleNamespace(policy=policy), other_fit), expected)
    assert_allclose(compare_policies(model_with_start, policy, other_fit.solution), expected)
    with assert_input_error("where episodes begin"):
        fastirl.compare(model, policy, UNIFORM_POLICY)


def test_compare_aligns_states_and_actions_by_label():
    transitions, features = make_corridor_arrays()
    model = make_corridor_model(states=list("abcde"), actions=["left", "right"])
    reversed_model = fastirl.Tabular(
        transitions[::-1, ::-1, ::-1],
        {name: np.flip(values) for name, values in features.items()},
        horizon=6,
        states=list("edcba"),
        actions=["right", "left"],
    )
    actual = compare_policies(model, CORRIDOR_THETA, reversed_model.solve(CORRIDOR_THETA))
    assert_allclose(actual, [0, 0, 0])
    with assert_input_error("no state 'a'"):
        fastirl.compare(model, UNIFORM_POLICY, make_corridor_model().solve(CORRIDOR_THETA))


def test_compare_accepts_labeled_dataframes_and_sparse_arrays():
    model = make_corridor_model(states=[*"vwxyz"], actions=["left", "right"])
    frame = pd.DataFrame(MISSPECIFIED_POLICY, [*"vwxyz"], ["left", "right"]).iloc[::-1, ::-1]
    expected_values = theory.optimise(model, MISSPECIFIED_POLICY).values
    for table in (frame, sparse.csr_array(MISSPECIFIED_POLICY)):
        assert_allclose(compare_policies(model, table, MISSPECIFIED_POLICY), [0, 0, 0])
        assert_allclose(theory.optimise(model, table).values, expected_values)


def test_compare_accepts_feature_names_that_equal_attribute_names():
    transitions, features = make_corridor_arrays()
    names = ["policy", "theta", "demonstrations"]
    renamed_features = dict(zip(names, features.values(), strict=True))
    model = fastirl.Tabular(transitions, renamed_features, horizon=6, start=UNIFORM_START)
    theta = pd.Series(CORRIDOR_THETA, names)[::-1]
    assert_allclose(fastirl.compare(model, theta, CORRIDOR_THETA).kl, 0.0)
    assert_allclose(theory.suboptimality(model, theta, theta), 0.0)


def test_compare_gives_maximal_divergence_between_improper_and_proper_policies():
    model = make_waiting_model(start=[1, 0])
    improper_policy, proper_policy = [[1, 0], [0, 0]], [[0.5, 0.5], [0, 0]]
    assert_allclose(compare_policies(model, improper_policy, proper_policy), [np.inf, np.inf, 2.0])
    with assert_input_error("never end"):
        fastirl.compare(model, improper_policy, improper_policy)


def test_compare_ignores_unreachable_cycles():
    model = fastirl.Tabular(
        [[2, 1], [1, 2], [2, 2]], np.eye(3)[:, :1], terminal=[2], start=[1, 0, 0]
    )
    exit_policy = [[1, 0], [1, 0], [0, 0]]
    assert_allclose(fastirl.compare(model, exit_policy, [[0.5, 0.5], [0, 1], [0, 0]]).kl, np.log(2))
    assert_allclose(theory.feature_covariance(model, exit_policy).total, [[0.0]])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (UNIFORM_POLICY[:4], r"shape \(4, 2\).*\(5, 2\) or \(6, 5, 2\)"),
        (
            np.where(np.arange(5)[:, None] == 3, 0.4, 0.5).repeat(2, 1),
            "sum to 0.8, not 1, in state 3",
        ),
        (np.tile([1.5, -0.5], (5, 1)), "-0.5 to state 0, action 1"),
        (np.tile([np.nan, 0.5], (6, 5, 1)), "nan to state 0, action 0, step 0"),
        (UNIFORM_POLICY, "state 4, action 1.*not allowed"),
        ([1.0, 2.0], "each of the 3 features"),
        ("left", "real numbers"),
    ],
)
def test_compare_rejects_invalid_policy_with_its_location(policy, message):
    model = make_corridor_model(allowed=np.arange(10).reshape(5, 2) < 9)
    with assert_input_error(message):
        fastirl.compare(model, CORRIDOR_THETA, policy)


def test_compare_on_road_network_sums_over_routes():
    links = {"link": [1, 2], "from_node": ["A", "A"], "to_node": ["B", "B"], "km": [1, 2]}
    model = fastirl.RoadNetwork(links, features=["km"])
    demand = {"origin": ["A"], "destination": ["B"], "trips": [50]}
    fit = fastirl.fit(model, model.solve([-1.0]).simulate(demand, seed=0))
    p, q = softmax(fit.theta["km"] * np.array([1, 2])), np.array([0.5, 0.5])
    expected = [p @ np.log(p / q), q @ np.log(q / p), ((p**0.5 - q**0.5) ** 2).sum()]
    assert_allclose(compare_policies(model, fit, [0.0]), expected)


# User-defined models


class MinimalModel(Model):
    """A wrapper that implements only the abstract methods of `Model`, and no capability."""

    def __init__(self, model):
        self.names, self.model = model.names, model

    @property
    def tags(self):
        return ModelTags(temperature=self.model.temperature)

    def build_loss(self, episodes, method):
        return self.model.build_loss(episodes, method)

    def solve(self, theta):
        return self.model.solve(theta)

    def format_description(self):
        return self.model.format_description()


def test_model_without_capabilities_supports_solution_based_analyses():
    model, data = make_corridor_model(temperature=0.7), simulate_corridor_episodes(50, 6)
    minimal_model, other_theta = MinimalModel(model), np.ones(3)
    actual = fastirl.compare(minimal_model, CORRIDOR_THETA, other_theta)
    expected = fastirl.compare(model, CORRIDOR_THETA, other_theta)
    assert_allclose([actual.kl, actual.reverse_kl], [expected.kl, expected.reverse_kl])
    for function, arguments in [
        (theory.hessian_norm, (CORRIDOR_THETA, other_theta)),
        (theory.bregman, (CORRIDOR_THETA, other_theta)),
        (theory.minmax_loss, (data, other_theta)),
        (theory.scores, (data, other_theta)),
    ]:
        assert_allclose(function(minimal_model, *arguments), function(model, *arguments))
    actual_plan = fastirl.plan(fastirl.fit(minimal_model, data), excess_kl=1e-3)
    assert actual_plan.episodes == fastirl.plan(fastirl.fit(model, data), excess_kl=1e-3).episodes
    with assert_input_error("MinimalModel.*table of all states.*hellinger"):
        _ = actual.hellinger
    with assert_input_error("compare.*table of all states"):
        fastirl.compare(minimal_model, UNIFORM_POLICY, other_theta)
    with assert_input_error("identify.*`identification` of a fit"):
        fastirl.identify(minimal_model)
    with assert_input_error("from_policy"):
        Demonstrations.from_policy(minimal_model, other_theta)


def test_compare_computes_hellinger_distance_from_deterministic_start_values():
    start = np.array([0.5, 0, 0.2, 0.3, 0])
    model = fastirl.Tabular(*make_corridor_arrays(slip=0), horizon=4, start=start, temperature=0.7)

    class DeterministicCorridorSolution(DifferentiableSolution, DeterministicSolution):
        objective = gradient = hessian = None

        def __init__(self, theta):
            solution = model.solve(theta)
            self.objective, self.gradient = solution.objective, solution.gradient
            self.start_values = solution.values[0]

        def compute_start_values(self):
            return start, self.start_values

    minimal_model = MinimalModel(model)
    minimal_model.solve = DeterministicCorridorSolution
    expected = compare_policies(model, CORRIDOR_THETA, np.ones(3))
    assert_allclose(compare_policies(minimal_model, CORRIDOR_THETA, np.ones(3)), expected)


# Pooled models


def fit_pooled_corridors(**options):
    """Return two models, their data sets (300 and 100 episodes) and the pooled fit."""
    transitions, features = make_corridor_arrays(slip=0.3)
    models = {
        "full": make_corridor_model(**options),
        "reduced": fastirl.Tabular(
            transitions, {"right": features["right"]}, horizon=6, start=UNIFORM_START
        ),
    }
    data_sets = {
        "reduced": simulate_corridor_episodes(100, 6, seed=1),
        "full": simulate_corridor_episodes(300, 6),
    }
    return models, data_sets, fastirl.fit(fastirl.Pooled(models), data_sets)


def test_compare_weights_pooled_models_by_episode_count():
    models, _, fit = fit_pooled_corridors()
    theta, other_theta = fit.theta.to_numpy(), np.array([1.0, 0.0, -1.0])
    divergences = [
        compare_policies(models["full"], theta, other_theta),
        compare_policies(models["reduced"], theta[2:], other_theta[2:]),
    ]
    expected = np.array([0.75, 0.25]) @ divergences
    assert_allclose(compare_policies(fit.model, fit, other_theta), expected)
    for policy in (theta, fit.solution):
        actual = compare_policies(fit.model, policy, other_theta)
        assert_allclose(actual, np.mean(divergences, axis=0))


def test_pooled_model_supports_likelihood_loss_and_rejects_single_model_functions():
    models, data_sets, fit = fit_pooled_corridors(reference=[1, 3], temperature=2)
    losses = [
        theory.likelihood_loss(model, data_sets[key], fit.theta[[*model.names]])
        for key, model in models.items()
    ]
    expected = np.array([0.75, 0.25]) @ losses
    assert_allclose(theory.likelihood_loss(fit.model, data_sets, fit), expected)
    for function, arguments in [
        (theory.minmax_loss, (data_sets, fit)),
        (theory.residual, (data_sets, fit)),
        (theory.bregman, (fit, fit)),
        (theory.hessian_norm, (fit, fit.theta)),
        (theory.effective_dimension, (fit,)),
        (theory.dikin_radius, (fit,)),
        (fastirl.clone, (data_sets,)),
    ]:
        with assert_input_error(f"`{function.__name__}` is of one model"):
            function(fit.model, *arguments)


# Identification


@given(generate_cases((*UNDISCOUNTED_KINDS, "terminal")))
def test_identify_returns_hessian_null_space_at_any_theta(case):
    problem, rng = case
    potential = rng.normal(size=problem.allowed.shape[:2])
    zero_reward = to_library_shape(problem, 0.0 * problem.allowed)
    shaping = theory.shape(problem.build_model(), zero_reward, potential)
    features = to_library_shape(problem, problem.features)
    redundant_feature = (3 * features[..., 0] + shaping)[..., None]
    model = problem.build_model(
        features=np.concatenate([features, redundant_feature], -1), names=None, on_arrival=()
    )
    identification = fastirl.identify(model)
    hessian = model.solve(rng.uniform(-1, 1, len(model.names))).hessian
    assert identification.rank == np.linalg.matrix_rank(hessian, 1e-12) < len(model.names)
    assert_allclose(hessian @ identification.null, 0 * identification.null)


def test_identify_uses_only_states_reachable_from_start():
    assert fastirl.identify(make_corridor_model(horizon=2, start=None)).rank == 3
    identification = fastirl.identify(make_corridor_model(horizon=2, start=np.eye(5)[0]))
    assert identification.rank == 2
    assert "moving middle changes no behavior" in str(identification)
