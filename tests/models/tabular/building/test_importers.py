"""Models and episodes imported from other libraries, checked against those libraries."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from rollouts import generate_rollouts
from scipy import sparse

import fastirl
from fastirl import Demonstrations, InputError, Tabular

# Approximates the hard maximum that the other libraries compute.
NEAR_ZERO_TEMPERATURE = 1e-7


@pytest.fixture
def make_env():
    return pytest.importorskip("gymnasium").make


def build_square_problem():
    """Return transitions and rewards with S = A, so the shape does not determine the layout."""
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(3), (3, 3)), rng.normal(size=(3, 3, 3))


@pytest.mark.parametrize(
    ("name", "expected"), [("FrozenLake-v1", 7.889571), ("CliffWalkingSlippery-v1", -2.449761)]
)
def test_from_gymnasium_matches_toy_text_values(make_env, name, expected):
    model = Tabular.from_gymnasium(make_env(name), discount=0.9)
    assert model.solve([1]).objective == approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"is_rainy": True}])
def test_from_gymnasium_taxi_expected_return_matches_rollouts(make_env, options):
    env = make_env("Taxi-v4", **options)
    model = Tabular.from_gymnasium(env)
    assert ((model.start > 0).sum(), (~model.dynamics.is_nonterminal).sum(), model.horizon) == (
        300,
        4,
        None,
    )
    solution, rng = model.solve([5]), np.random.default_rng(0)
    episodes = list(
        generate_rollouts(env, lambda state, _: rng.choice(6, p=solution.policy[state]), 200)
    )
    returns = [sum(episode[2]) for episode in episodes]
    assert np.mean(returns) == approx(solution.gradient[0], abs=4 * np.std(returns) / 200**0.5)
    model.build_loss(Demonstrations(*list(zip(*episodes, strict=True))[:2]), "mle")


def test_from_gymnasium_rejects_missing_or_inexact_transition_table(make_env):
    with pytest.raises(InputError, match="from_demonstrations"):
        Tabular.from_gymnasium(make_env("Blackjack-v1"), discount=0.9)
    with pytest.raises(InputError, match="fickle"):
        Tabular.from_gymnasium(make_env("Taxi-v4", fickle_passenger=True), discount=0.9)
    table = {0: {0: [(0.5, 0, 0, False), (0.5, 0, 0, True)]}}
    with pytest.raises(InputError, match="state 0 sometimes ends"):
        mock_env = SimpleNamespace(P=table, initial_state_distrib=[1])
        Tabular.from_gymnasium(SimpleNamespace(unwrapped=mock_env), discount=0.9)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_from_minari_dataset_matches_rollouts(make_env, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, rng = make_env("FrozenLake-v1", max_episode_steps=5), np.random.default_rng(0)
    episodes = list(generate_rollouts(env, lambda *_: rng.integers(4), 12))
    fields = "observations", "actions", "rewards", "terminations", "truncations"
    buffers = [
        EpisodeBuffer(**dict(zip(fields, map(np.array, episode), strict=True)))
        for episode in episodes
    ]
    minari.create_dataset_from_buffers("lake/random-v0", buffers, env=env, data_format="arrow")
    dataset = minari.load_dataset("lake/random-v0")
    data = Demonstrations.from_minari(dataset)
    assert [episode.tolist() for episode in data.states] == [episode[0] for episode in episodes]
    assert [episode.tolist() for episode in data.actions] == [episode[1] for episode in episodes]
    assert Demonstrations.from_minari(dataset[0]).decisions == len(episodes[0][1])
    fit = fastirl.fit(Tabular.from_gymnasium(env, {"down": "action == 1"}, discount=0.9), data)
    assert fit.status == "converged"


@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
def test_from_quantecon_matches_quantecon_values(form):
    markov = pytest.importorskip("quantecon.markov")
    transitions, rewards = build_square_problem()
    rewards = rewards[..., 0]
    rewards[1, rewards[1].argmax()] = -np.inf
    if form == "product":
        problem = markov.DiscreteDP(rewards, transitions, 0.9)
    else:
        pairs = np.nonzero(rewards > -np.inf)
        rows = sparse.csr_matrix(transitions[pairs]) if "sparse" in form else transitions[pairs]
        problem = markov.DiscreteDP(rewards[pairs], rows, 0.9, *pairs)
    solution = Tabular.from_quantecon(problem, temperature=NEAR_ZERO_TEMPERATURE).solve([1])
    assert solution.values == approx(problem.solve().v, abs=1e-5)
    assert (solution.policy[rewards == -np.inf] == 0).all()


@pytest.mark.parametrize("form", ["by state", "by pair", "by transition", "sparse"])
def test_from_mdptoolbox_matches_policy_iteration(form):
    mdp = pytest.importorskip("mdptoolbox.mdp")
    transitions, transition_rewards = build_square_problem()
    rewards = {"by state": transition_rewards[0, 0], "by pair": transition_rewards[0]}.get(
        form, transition_rewards
    )
    # With S = A, mdptoolbox's input validation rejects a reward vector.
    reference_rewards = np.tile(rewards[:, None], 3) if rewards.ndim == 1 else rewards
    reference_solver = mdp.PolicyIteration(transitions, reference_rewards, 0.9)
    reference_solver.run()
    if form == "sparse":
        transitions, rewards = (
            [*map(sparse.csr_matrix, array)] for array in (transitions, rewards)
        )
    model = Tabular.from_mdptoolbox(
        transitions, rewards=rewards, discount=0.9, temperature=NEAR_ZERO_TEMPERATURE
    )
    assert model.solve([1]).values == approx(reference_solver.V, abs=1e-5)


def test_from_mdptoolbox_rejects_state_first_layout():
    with pytest.raises(InputError, match="goes to Tabular itself"):
        Tabular.from_mdptoolbox(np.full((3, 2, 3), 1 / 3), "state", discount=0.9)
