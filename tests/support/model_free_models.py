"""A small chain with known transitions, observed as vectors with an irrelevant column."""

import numpy as np

from fastirl import Demonstrations, ModelFree, Tabular

THETA = {"level": 1.5, "effort": -0.7}
STATE_COUNT = 6


def compute_features(states, actions):
    return {"level": states[:, 0] / 5, "effort": actions[:, 0]}


def make_transitions(hazard=0.0):
    """Action 1 tends to move up and action 0 down. The last state is terminal."""
    transitions = np.zeros((STATE_COUNT + 1, 2, STATE_COUNT + 1))
    for state in range(STATE_COUNT):
        survival = 1 - hazard * (1 - state / 5)
        for action, rise in enumerate([0.2, 0.8]):
            transitions[state, action, min(state + 1, STATE_COUNT - 1)] += survival * rise
            transitions[state, action, max(state - 1, 0)] += survival * (1 - rise)
            transitions[state, action, -1] = 1 - survival
    transitions[-1, :, -1] = 1
    return transitions


def make_tabular(transitions, **options):
    states, actions = np.indices((STATE_COUNT + 1, 2))
    features = {"level": states / 5 * (states < 6), "effort": actions * (states < 6)}
    start = np.append(np.full(STATE_COUNT, 1 / STATE_COUNT), 0)
    return Tabular(transitions, features, terminal=[STATE_COUNT], start=start, **options)


def simulate_chain(count=300, hazard=0.0, seed=0, steps=6, **options):
    """Return a model-free model, its episodes, and the same episodes as indices."""
    options = options or {"discount": 0.9}
    solution = make_tabular(make_transitions(hazard), **options).solve(THETA)
    indexed, rng = solution.simulate(count, steps=steps, seed=seed), np.random.default_rng(seed)
    states = [np.column_stack([path, rng.normal(size=len(path))]) for path in indexed.states]
    terminated = [path[-1] == STATE_COUNT for path in indexed.states]
    data = Demonstrations(states, indexed.actions, terminated=terminated)
    return ModelFree(compute_features, actions=[0, 1], **options), data, indexed


def build_table(data):
    """Return the episodes with the columns x and noise, and text labels as actions."""
    table = data.to_table()
    table[["x", "noise"]] = table.pop("state").tolist()
    table["action"] = table["action"].map({0: "rest", 1: "work"})
    return table
