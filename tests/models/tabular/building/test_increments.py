"""Increment distributions: censoring at the ends of the state range, and grouping by column."""

import itertools

import numpy as np
import pandas as pd
import pytest
from estimated_models import get_transitions
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import softmax

import fastirl
from fastirl import Demonstrations, InputError, Tabular
from fastirl.base.error_sources import reestimate_dynamics
from fastirl.data.grouping import group_by_cluster
from fastirl.models.tabular.building.homogeneity import compute_homogeneity_p_value
from fastirl.models.tabular.building.observations import TransitionObservations

BUS_OPTIONS = {
    "features": {"RC": "-decision", "upkeep": "-0.001 * state * (1 - decision)"},
    "episode": "bus",
    "step": "month",
    "action": "decision",
    "structure": {0: "increment", 1: "reset"},
    "states": range(90),
    "discount": 0.9999,
}
ROUTE_OPTIONS = {
    "features": {"constant": "keep", "wear": "keep * mileage"},
    "state": ["mileage", "route"],
    "action": "keep",
    "structure": {0: "reset", 1: "increment"},
    "discount": 0.95,
}
ROUTE_THETA = np.array([4.0, -0.15])
WALK_OPTIONS = {
    "features": {"level": "state", "action": "action", "successor": "action * next_state"},
    "structure": "increment",
    "states": 5,
    "discount": 0.9,
}
WALK_INCREMENTS = np.array([-2, -1, 0, 1, 3])


def get_transition_row(model, state, action):
    """Return P(next state | state, action) as a dict without zeros."""
    row = get_transitions(model)[model.states.find_indices([state])[0], action]
    return {model.states[index]: row[index] for index in np.flatnonzero(row)}


def read_bus_table_with_unrecorded_reset():
    """One replacement of bus 5305 is recoded as 0, so one increment is -77 bins."""
    table = pd.read_csv(fastirl.datasets.folder("bus") / "bus.csv")
    table.loc[table.query("decision == 1")["state"].idxmax(), "decision"] = 0
    return table


@pytest.mark.parametrize("shared", [True, False])
def test_unrecorded_reset_does_not_dominate_the_increments(shared):
    table = read_bus_table_with_unrecorded_reset()
    model = Tabular.from_demonstrations(table, shared=shared, **BUS_OPTIONS)
    assert "from 8,156 observations" in model.estimation_note
    assert "increments range from -77 to 2" in model.estimation_note
    assert get_transition_row(model, 80, 0)[3] == pytest.approx(1 / 8156, rel=0.1)
    assert_allclose(fastirl.fit(model, model.demonstrations).theta, [9.6365, 2.5399], rtol=0.1)


@pytest.mark.parametrize("has_zero_weight", [False, True])
def test_unrecorded_reset_that_contradicts_the_increment_column_is_rejected(has_zero_weight):
    table = read_bus_table_with_unrecorded_reset()
    table["count"] = np.where(has_zero_weight & (table["bus"] == 4403), 0, 1)
    with pytest.raises(InputError, match=r"episode 5305, step \d+, action 0 leads from state 77"):
        Tabular.from_demonstrations(table, increment="increment", weight="count", **BUS_OPTIONS)


def simulate_walks(episode_count, seed=0):
    """Return random walks on 0..4 that often stop at either end, with random actions."""
    rng = np.random.default_rng(seed)
    states = [rng.integers(5, size=episode_count)]
    for _ in range(6):
        increments = rng.choice(WALK_INCREMENTS, episode_count, p=[0.1, 0.3, 0.2, 0.25, 0.15])
        states.append(np.clip(states[-1] + increments, 0, 4))
    return Demonstrations(np.transpose(states), rng.integers(2, size=(episode_count, 6)))


def test_censored_increments_maximize_likelihood():
    data = simulate_walks(200)
    counts = np.zeros((5, 5))
    np.add.at(counts, (data.states[:, :-1], data.states[:, 1:]), 1)
    support = np.arange(-2, 4)

    def build_matrix(logits):
        matrix = np.zeros((5, 5))
        for state in range(5):
            np.add.at(matrix[state], np.clip(state + support, 0, 4), softmax(logits))
        return matrix

    def compute_loss(logits):
        return -counts[counts > 0] @ np.log(build_matrix(logits)[counts > 0])

    expected = build_matrix(minimize(compute_loss, np.zeros(6), tol=1e-8).x)
    model = Tabular.from_demonstrations(data, shared=True, **WALK_OPTIONS)
    assert "from 1,200 observations" in model.estimation_note
    assert_allclose(get_transitions(model)[:, 0], expected, atol=1e-5)


def test_censored_score_matches_finite_difference():
    data = simulate_walks(60)

    def evaluate_loss(weights):
        reweighted = data.with_weights(weights)
        model = Tabular.from_demonstrations(reweighted, **WALK_OPTIONS)
        return model.build_loss(reweighted, "mle").evaluate(np.array([0.4, -0.3, 0.2]))

    scores = evaluate_loss(data.weights).compute_scores(
        group_by_cluster(data).groups, with_information=False
    )[0]
    direction = np.random.default_rng(1).normal(size=len(data))
    upper, lower = (
        evaluate_loss(1 + step_size * direction).gradient for step_size in (1e-5, -1e-5)
    )
    assert_allclose(direction @ scores, (lower - upper) / 2e-5, rtol=1e-6)


def test_censored_transition_keeps_probability_in_resample_without_exact_support():
    data = Demonstrations([[0, 3], [2, 4], [1, 1]], [[0]] * 3)
    model = Tabular.from_demonstrations(data, "state", structure="increment", discount=0.9)
    resampled = reestimate_dynamics(model, data.with_weights([0, 1, 1]))
    assert get_transition_row(resampled, 0, 0) == pytest.approx({0: 0.5, 3: 0.5})


def test_censored_model_is_reestimated_identically_after_loading(tmp_path):
    data = simulate_walks(100)
    fit = fastirl.fit(Tabular.from_demonstrations(data, **WALK_OPTIONS), data)
    fit.save(tmp_path / "walk.fit")
    loaded = fastirl.load(tmp_path / "walk.fit")
    assert_allclose(fastirl.fit(loaded.model, loaded.demonstrations).se, fit.se)


def test_two_level_state_with_increments_of_both_signs_is_rejected():
    data = Demonstrations([[0, 0, 0, 1, 1, 0]], [[0] * 5])
    with pytest.raises(InputError, match=r"episode 0, step 1.*Make the action 'free'"):
        Tabular.from_demonstrations(data, "state", structure="increment", discount=0.9)
    model = Tabular.from_demonstrations(data, "state", structure="free", discount=0.9)
    assert_allclose(get_transitions(model)[:, 0], [[2 / 3, 1 / 3], [1 / 2, 1 / 2]])


def simulate_routes(increment_probabilities, state_count=60, discount=0.95):
    """Return 500 buses per route over 30 steps: `keep` adds an increment, else mileage is 0."""
    rng, states, tables = np.random.default_rng(0), np.arange(state_count), []
    for route, probabilities in enumerate(increment_probabilities):
        successors = np.minimum(states[:, None] + np.arange(len(probabilities)), state_count - 1)
        values = np.zeros(state_count)
        for _ in range(500):
            rewards = ROUTE_THETA[0] + ROUTE_THETA[1] * states
            keep_values = rewards + discount * values[successors] @ probabilities
            values = np.logaddexp(keep_values, discount * values[0])
        mileage, buses = np.zeros(500, int), 500 * route + np.arange(500)
        for step in range(30):
            keep = (rng.random(500) < np.exp(keep_values - values)[mileage]).astype(int)
            columns = {"episode": buses, "step": step, "mileage": mileage, "route": route}
            tables.append(pd.DataFrame(columns | {"keep": keep}))
            increments = rng.choice(len(probabilities), 500, p=probabilities)
            mileage = keep * successors[mileage, increments]
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("by", [None, "route", ["route"]])
def test_increments_that_differ_by_state_column_are_not_pooled(by):
    table = simulate_routes([[0.7, 0.3], [0, 0, 0, 0.5, 0.5]])
    states = list(itertools.product(range(60), range(2)))
    model = Tabular.from_demonstrations(table, states=states, by=by, **ROUTE_OPTIONS)
    assert "of action 1 is estimated separately by route" in model.estimation_note
    fit = fastirl.fit(model, model.demonstrations)
    assert (fit.se < 0.05 * np.abs(ROUTE_THETA)).all()
    assert (np.abs(fit.theta - ROUTE_THETA) < 3 * fit.se).all()


def test_increments_are_pooled_over_irrelevant_columns():
    table = simulate_routes([[0.7, 0.3], [0.2, 0.8]])
    table["depot"] = table["episode"] % 3
    options = ROUTE_OPTIONS | {"state": ["mileage", "depot", "route"]}
    model = Tabular.from_demonstrations(table, **options)
    assert "of action 0 is pooled over depot, route" in model.estimation_note
    assert "of action 1 is estimated separately by route," in model.estimation_note
    probabilities = [get_transition_row(model, (0, depot, 1), 1)[1, depot, 1] for depot in range(3)]
    assert probabilities[0] == probabilities[1] == probabilities[2] == pytest.approx(0.8, abs=0.02)


def build_transition_table(transitions):
    """Return one episode for each (mileage, route, keep, next mileage, count)."""
    table = pd.DataFrame(transitions, columns=["mileage", "route", "keep", "next_mileage", "count"])
    return table.assign(episode=table.index, step=0, next_route=table["route"])


@pytest.mark.parametrize("shared", [False, True])
def test_resets_that_differ_by_state_column_are_not_pooled(shared):
    transitions = [(0, 0, 1, 0, 50), (0, 1, 1, 3, 50), (3, 0, 0, 0, 50), (4, 1, 0, 3, 50)]
    table = build_transition_table(transitions)
    model = Tabular.from_demonstrations(table, weight="count", shared=shared, **ROUTE_OPTIONS)
    assert get_transition_row(model, (2, 0), 0) == {(0, 0): 1}
    assert get_transition_row(model, (2, 1), 0) == {(3, 1): 1}


def test_increments_that_differ_only_by_an_interaction_are_not_pooled():
    transitions = [(0, route, 1, route in (1, 2), 50) for route in range(4)]
    table = build_transition_table(transitions).eval("depot = route // 2").eval("route = route % 2")
    table = table.assign(next_route=table["route"], next_depot=table["depot"])
    options = {"state": ["mileage", "route", "depot"], "action": "keep", "discount": 0.9}
    model = Tabular.from_demonstrations(
        table.astype(int), "mileage", weight="count", structure="increment", **options
    )
    assert get_transition_row(model, (0, 1, 0), 0) == {(1, 1, 0): 1}


def test_increment_column_is_estimated_separately_for_bus_groups_that_differ():
    options = {"state": ["state", "group"], "states": None, "where": "group > 2 and month > 0"}
    model = Tabular.from_demonstrations(
        fastirl.datasets.folder("bus") / "bus.csv", increment="increment", **BUS_OPTIONS | options
    )
    # Rust's Table VI, group 4.
    expected = {(0, 4): 0.3919, (1, 4): 0.5953, (2, 4): 0.0128}
    assert get_transition_row(model, (0, 4), 0) == pytest.approx(expected, abs=1e-4)


def test_group_without_transitions_is_rejected_unless_pooled():
    table = build_transition_table([(0, 0, 1, 1, 5), (0, 1, 1, 1, 5), (1, 0, 0, 0, 5)])
    with pytest.raises(InputError, match=r"action 0, but .* by=\[\] assumes one distribution"):
        Tabular.from_demonstrations(table, weight="count", by="route", **ROUTE_OPTIONS)
    model = Tabular.from_demonstrations(table, weight="count", by=[], **ROUTE_OPTIONS)
    assert get_transition_row(model, (1, 1), 0) == {(0, 1): 1}


@pytest.mark.parametrize("by", ["mileage", "depot"])
def test_by_rejects_increment_column_and_unknown_column(by):
    with pytest.raises(InputError, match=rf"by names '{by}'.*\['route'\]"):
        Tabular.from_demonstrations(
            build_transition_table([(0, 0, 1, 1, 1), (1, 0, 0, 0, 1)]), by=by, **ROUTE_OPTIONS
        )


def test_homogeneity_test_ignores_the_scale_of_sampling_weights():
    table = build_transition_table([(0, 0, 1, 1, 1e6), (0, 1, 1, 2, 2e6), (1, 0, 0, 0, 1e6)])
    model = Tabular.from_demonstrations(
        table, weight="count", weight_type="sampling", **ROUTE_OPTIONS
    )
    assert "separately" not in model.estimation_note


@pytest.mark.parametrize(("group_count", "transition_count"), [(2, 400), (100, 400)])
def test_homogeneity_test_controls_type_i_error(group_count, transition_count):
    rng, is_bound = np.random.default_rng(0), np.zeros(transition_count, bool)
    p_values = []
    for _ in range(150):
        values = rng.choice(4, transition_count, p=[0.5, 0.4, 0.09, 0.01])
        observations = TransitionObservations(0 * values, values, is_bound, is_bound)
        groups = rng.integers(group_count, size=transition_count)
        p_values.append(
            compute_homogeneity_p_value(observations, np.ones(transition_count), groups)
        )
    assert np.mean(np.less(p_values, 0.1)) <= 0.17
