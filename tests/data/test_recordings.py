"""Termination flags, tuple observations and offset spaces in Minari and imitation recordings."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import fastirl
from fastirl import Demonstrations, InputError, Tabular

CARD_FEATURES = {"stop": "action == 0", "stop_total": "(action == 0) * state"}
BLACKJACK_OPTIONS = {
    "features": {"stick": "action == 0", "stick_total": "(action == 0) * total"},
    "state": ["total", "dealer", "ace"],
    "unseen": "stay",
    "discount": 0.95,
}


def build_episode(observations, actions, *, is_terminated=True):
    """Return a mock of Minari's EpisodeData."""
    is_last = np.arange(len(actions)) == len(actions) - 1
    return SimpleNamespace(
        observations=np.array(observations),
        actions=np.array(actions),
        terminations=is_last & is_terminated,
    )


def simulate_card_episodes():
    """As in Blackjack, action 0 terminates and repeats the observation; 1 adds 1 or 2, up to 5."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(400):
        observations, actions = [rng.integers(3)], []
        while observations[-1] != 5 and (not actions or actions[-1] == 1):
            total = observations[-1]
            actions.append(int(rng.random() < expit(2 - 0.8 * total)))
            observations.append(min(total + actions[-1] * rng.integers(1, 3), 5))
        episodes.append(build_episode(observations, actions))
    return episodes


def build_estimated_model(data):
    return Tabular.from_demonstrations(data, CARD_FEATURES, discount=0.95, terminal=[5])


def build_known_model(_):
    rule = [(0.5, f"min(state + {card}, 5) if action == 1 else 5") for card in (1, 2)]
    return Tabular.from_rule(rule, CARD_FEATURES, actions=2, states=6, discount=0.95, terminal=[5])


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("build_model", [build_estimated_model, build_known_model])
def test_minari_termination_is_not_estimated_as_a_self_loop(build_model, method):
    def estimate_theta(data):
        return fastirl.fit(build_model(data), data, method=method).theta

    episodes = simulate_card_episodes()
    with pytest.raises(InputError, match=r"episode \d+, step \d, .*terminat.*terminal_state="):
        estimate_theta(Demonstrations.from_minari(episodes))
    states = [[*episode.observations[:-1], 5] for episode in episodes]
    expected = estimate_theta(Demonstrations(states, [episode.actions for episode in episodes]))
    actual = estimate_theta(Demonstrations.from_minari(episodes, terminal_state=5))
    assert_allclose(actual, expected)


def test_minari_terminal_states_are_inferred_for_estimated_transitions():
    episodes = [build_episode([0, 0, 1], [0, 1]), build_episode([0, 0], [0], is_terminated=False)]
    data = Demonstrations.from_minari(episodes)
    model = Tabular.from_demonstrations(data, {"wait": "action == 0"}, unseen="stay")
    assert fastirl.fit(model, data).theta["wait"] == pytest.approx(np.log(2 / 3))


def test_minari_termination_in_nonterminal_model_state_is_rejected():
    data = Demonstrations.from_minari([build_episode([0, 0, 0, 1], [0, 0, 1])])
    arguments = [[0, 1], [1, 1]], {"wait": [[1, 0], [0, 0]]}
    with pytest.raises(InputError, match=r"terminated in state 1.*list it in `terminal`"):
        fastirl.fit(Tabular(*arguments, discount=0.9), data)
    fit = fastirl.fit(Tabular(*arguments, terminal=[1]), data)
    assert fit.theta["wait"] == pytest.approx(np.log(2 / 3))


def test_minari_termination_at_the_horizon_needs_no_terminal_state():
    data = Demonstrations.from_minari([build_episode([0] * 4, [0, 1, 1])])
    model = Tabular.from_demonstrations(data, "action", horizon=3)
    assert fastirl.fit(model, data).theta["action"] == pytest.approx(np.log(2))


def test_minari_termination_before_the_last_step_is_rejected():
    episode = build_episode([0] * 4, [0, 1, 1])
    episode.terminations[1] = True
    with pytest.raises(InputError, match="`terminations` is true at step 1"):
        Demonstrations.from_minari([episode])


def test_minari_terminations_round_trip(tmp_path):
    data = Demonstrations.from_minari(simulate_card_episodes(), terminal_state=5)
    fastirl.fit(build_estimated_model(data), data).save(tmp_path / "cards.fit")
    assert fastirl.load(tmp_path / "cards.fit").demonstrations.terminated.all()


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create_dataset(episodes, **spaces):
        buffers = [
            EpisodeBuffer(
                **vars(episode),
                rewards=np.zeros(len(episode.actions)),
                truncations=np.zeros(len(episode.actions), bool),
            )
            for episode in episodes
        ]
        minari.create_dataset_from_buffers("test/data-v0", buffers, data_format="arrow", **spaces)
        return minari.load_dataset("test/data-v0")

    return create_dataset


def simulate_blackjack():
    """Return the environment, 300 episodes, and theta from the same episodes with tuple labels."""
    env, rng = pytest.importorskip("gymnasium").make("Blackjack-v1"), np.random.default_rng(0)
    episodes, state_sequences = [], []
    for seed in range(300):
        observations, actions, is_terminated = [env.reset(seed=seed)[0]], [], False
        while not is_terminated:
            actions.append(int(rng.random() < expit(8 - 0.5 * observations[-1][0])))
            observation, _, is_terminated, *_ = env.step(actions[-1])
            observations.append(observation)
        episodes.append(build_episode(observations, actions))
        state_sequences.append(np.fromiter([*observations[:-1], (0, 0, 0)], object))
    data = Demonstrations(state_sequences, [episode.actions for episode in episodes])
    model = Tabular.from_demonstrations(data, terminal=[(0, 0, 0)], **BLACKJACK_OPTIONS)
    return env, episodes, fastirl.fit(model, data).theta


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_blackjack_dataset_has_tuple_states(create_dataset):
    env, episodes, expected = simulate_blackjack()
    for episode in episodes:
        episode.observations = tuple(episode.observations.T)
    dataset = create_dataset(episodes, env=env)
    with pytest.raises(InputError, match="terminal_state="):
        Tabular.from_demonstrations(Demonstrations.from_minari(dataset), **BLACKJACK_OPTIONS)
    data = Demonstrations.from_minari(dataset, terminal_state=(0, 0, 0))
    model = Tabular.from_demonstrations(data, **BLACKJACK_OPTIONS)
    assert_allclose(fastirl.fit(model, data).theta, expected)


def test_imitation_blackjack_trajectories_have_tuple_states(tmp_path):
    _, episodes, expected = simulate_blackjack()
    trajectories = [
        SimpleNamespace(obs=episode.observations, acts=episode.actions, terminal=True)
        for episode in episodes
    ]
    with pytest.raises(InputError, match=r"terminal_state has shape \(\)"):
        Demonstrations.from_imitation(trajectories, terminal_state=0)
    with pytest.raises(InputError, match="terminal_state="):
        Tabular.from_demonstrations(
            Demonstrations.from_imitation(trajectories), **BLACKJACK_OPTIONS
        )
    data = Demonstrations.from_imitation(trajectories, terminal_state=(0, 0, 0))
    fit = fastirl.fit(Tabular.from_demonstrations(data, **BLACKJACK_OPTIONS), data)
    assert_allclose(fit.theta, expected)
    fit.save(tmp_path / "blackjack.fit")
    assert fastirl.load(tmp_path / "blackjack.fit").summary() == fit.summary()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", [-1, 0, 4])
def test_minari_discrete_spaces_give_the_labels(create_dataset, start):
    spaces = pytest.importorskip("gymnasium").spaces
    episodes = [build_episode([start, start + 1], [start + action]) for action in (0, 0, 1)]
    dataset = create_dataset(
        episodes,
        observation_space=spaces.Discrete(2, start=start),
        action_space=spaces.Discrete(3, start=start),
    )
    data = Demonstrations.from_minari(dataset)
    for features in ({"x": f"action == {start}"}, {"x": [[1, 0, 0]] * 2}):
        model = Tabular.from_demonstrations(data, features, horizon=1)
        assert list(model.states) == [start, start + 1]
        assert list(model.actions) == [start, start + 1, start + 2]
        assert fastirl.fit(model, data).theta["x"] == pytest.approx(np.log(4))


def test_imitation_flags_give_terminal_states_but_not_at_the_time_limit():
    # Action 1 terminates in state 1, and the time limit is 2 steps.
    trajectories = [
        SimpleNamespace(obs=np.array([0, *actions]), acts=np.array(actions), terminal=True)
        for actions in ([1], [0, 1], [0, 0], [0, 0])
    ]
    data, features = Demonstrations.from_imitation(trajectories), {"stop": "action == 1"}
    estimated_model = Tabular.from_demonstrations(data, features, discount=0.9)
    known_model = Tabular([[0, 1], [1, 1]], {"stop": [[0, 1], [0, 0]]}, terminal=[1], discount=0.9)
    assert_allclose(fastirl.fit(estimated_model, data).theta, fastirl.fit(known_model, data).theta)


def test_imitation_flags_round_trip(tmp_path):
    trajectories = [
        SimpleNamespace(obs=np.array([0, *actions]), acts=np.array(actions), terminal=True)
        for actions in ([1], [0, 1], [0, 0], [0, 0])
    ]

    def fit_estimated_model(data):
        model = Tabular.from_demonstrations(data, {"stop": "action == 1"}, discount=0.9)
        return fastirl.fit(model, data)

    fit = fit_estimated_model(Demonstrations.from_imitation(trajectories))
    fit.save(tmp_path / "imitation.fit")
    loaded = fastirl.load(tmp_path / "imitation.fit")
    assert loaded.summary() == fit.summary()
    assert_allclose(fit_estimated_model(loaded.demonstrations).theta, fit.theta)


def test_imitation_terminal_state_skips_truncated_trajectories():
    trajectories = [
        SimpleNamespace(obs=[0, 0], acts=[0], terminal=True, infos=[{"TimeLimit.truncated": flag}])
        for flag in (False, True)
    ]
    data = Demonstrations.from_imitation(trajectories, terminal_state=1)
    assert data.to_table().state.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("start", [-1, 4])
def test_imitation_values_with_an_offset_are_labels(start):
    trajectory = SimpleNamespace(obs=np.full(4, start), acts=start + np.array([0, 1, 1]))
    data = Demonstrations.from_imitation([trajectory])
    labels = {"states": [start], "actions": [start, start + 1]}
    known_model = Tabular([[0, 0]], {"action": [[0, 1]]}, discount=0.9, **labels)
    for model in (known_model, Tabular.from_demonstrations(data, "action", discount=0.9)):
        assert fastirl.fit(model, data).theta["action"] == pytest.approx(np.log(2))


def test_from_imitation_rejects_unmatched_and_ambiguous_observations():
    episode = SimpleNamespace(obs=np.array([[0.0, 1], [1, 0]]), acts=np.array([0]))
    assert Demonstrations.from_imitation([episode], observations=np.eye(2)).states.tolist() == [
        [1, 0]
    ]
    for table, message in [
        ([[0, 1], [2, 0]], "step 1.*no row"),
        ([[0, 1]] * 2 + [[1, 0]], "several"),
    ]:
        with pytest.raises(InputError, match=message):
            Demonstrations.from_imitation([episode], observations=table)
    with pytest.raises(InputError, match="Give Minari episodes"):
        Demonstrations.from_minari([episode])
