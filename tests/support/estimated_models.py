"""Helpers for tests of tabular builders and estimated transitions."""

import pandas as pd

from fastirl import Tabular


def get_transitions(model):
    """Return the dense transition probabilities, with shape (S, A, S)."""
    shape = len(model.states), len(model.actions), -1
    return model.definition()["transitions"].toarray().reshape(shape)


TRANSITION_TABLE = pd.DataFrame(
    [
        ("a", "go", "b", 0.7),
        ("a", "go", "a", 0.3),
        ("a", "stay", "a", 1.0),
        ("b", "go", "a", 1.0),
        ("b", "stay", "b", 1.0),
    ],
    columns=["state", "action", "next_state", "probability"],
)
TRANSITION_EXPRESSION = {"x": "state == 'a' and next_state == 'b'"}


def build_two_state_model(features, **options):
    """Return the discounted model with the known transitions of `TRANSITION_TABLE`."""
    return Tabular.from_tables(TRANSITION_TABLE, features, **{"discount": 0.9, **options})


def simulate_two_state_episodes(episode_count=200):
    """Return six-step episodes of the two-state model at theta = 2."""
    solution = build_two_state_model(TRANSITION_EXPRESSION, start="a").solve([2.0])
    return solution.simulate(episode_count, seed=0, steps=6)
