"""Standard errors and cross-validation folds are invariant to the order of episodes."""

import numpy as np
import pytest
from estimated_models import (
    TRANSITION_EXPRESSION,
    build_two_state_model,
    simulate_two_state_episodes,
)
from pytest import approx

import fastirl
from fastirl import Demonstrations, Tabular


@pytest.mark.parametrize("options", [{}, {"errors": "bootstrap", "draws": 20}])
def test_errors_and_folds_are_invariant_to_episode_order(options):
    data = simulate_two_state_episodes(60)
    order = np.random.default_rng(0).permutation(60)
    shuffled = Demonstrations(data.states[order], data.actions[order])
    results = []
    for transition_data, fit_data in ((data, data), (shuffled, shuffled), (data, shuffled)):
        model = Tabular.from_demonstrations(transition_data, TRANSITION_EXPRESSION, discount=0.9)
        fit = fastirl.fit(model, fit_data, **options)
        results.append([*fit.se, *fit.cross_validate(3).table["score"]])
    assert results[1] == approx(results[0]) and results[2] == approx(results[0])


def test_pooled_bootstrap_is_invariant_to_episode_order():
    data, model, results = (
        simulate_two_state_episodes(30),
        build_two_state_model(TRANSITION_EXPRESSION),
        [],
    )
    for order in (slice(None), slice(None, None, -1)):
        samples = [Demonstrations(data.states[order], data.actions[order]), data]
        results.append(
            fastirl.fit(fastirl.Pooled([model] * 2), samples, errors="bootstrap", draws=20).se
        )
    assert results[0].tolist() == approx(results[1].tolist())
