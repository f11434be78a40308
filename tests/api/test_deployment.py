"""`Policy`, `Reward` and `reward_wrapper` across families, on single observations and batches."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose

import fastirl
from fastirl import InputError, LinearQuadratic, Policy, Reward, Tabular


def fit_quadratic(state_count=2, control_count=2, **options):
    rng = np.random.default_rng(0)
    model = LinearQuadratic(
        0.4 * rng.normal(size=(state_count, state_count)),
        rng.normal(size=(state_count, control_count)),
        LinearQuadratic.costs(state_count, control_count),
        start=(np.zeros(state_count), 1.0),
        temperature=2.0,
        **options,
    )
    theta = np.linspace(1, 2, state_count + control_count)
    return fastirl.fit(model, model.solve(theta).simulate(50, seed=0, steps=4))


def fit_two_rooms(gain):
    features = {"second": [[0, gain], [0, gain]]}
    return Tabular([[0, 1], [1, 0]], features, discount=0.5, actions=["stay", "move"], start=[1, 0])


@pytest.mark.parametrize("options", [{"horizon": 4}, {"discount": 0.9}])
def test_quadratic_policy_samples_from_the_solution(options):
    fit, state, step = fit_quadratic(**options), np.array([1.0, -2.0]), 2
    gaussian, index = fit.solution.policy, step if "horizon" in options else ...
    mean = gaussian.gain[index] @ state + gaussian.intercept[index]
    assert_allclose(Policy(fit, greedy=True)(state, step), mean, strict=True)
    controls = Policy(fit, seed=0)(np.tile(state, (40_000, 1)), step)
    assert_allclose(controls.mean(axis=0), mean, atol=0.02)
    assert_allclose(np.cov(controls.T), gaussian.covariance[index], atol=0.02)
    with pytest.raises(InputError, match="actions are continuous"):
        Policy(fit).probabilities(state, step)


def test_quadratic_reward_is_the_weighted_sum_of_squares():
    fit = fit_quadratic(discount=0.9)
    pairs = np.random.default_rng(1).normal(size=(5, 4))
    expected, reward = -(pairs**2) @ fit.theta.to_numpy(), Reward(fit)
    assert_allclose(reward(pairs[:, :2], pairs[:, 2:]), expected)
    assert reward(pairs[0, :2], pairs[0, 2:]) == pytest.approx(expected[0])
    assert reward(pairs[0, :2], pairs[:, 2:]).shape == (5,)
    with pytest.raises(InputError, match="5 states and 3 actions"):
        reward(pairs[:, :2], pairs[:3, 2:])
    with pytest.raises(InputError, match=r"state has shape \(3,\)"):
        reward(pairs[0, :3], pairs[0, 2:])


def test_array_observations_select_tuple_states():
    features, states = {"move": [[0, 1], [0, 3]]}, [(0, 1), (1, 0)]
    solution = Tabular([[0, 1], [1, 0]], features, discount=0.5, states=states).solve([1])
    policy = Policy(solution)
    assert_allclose(policy.probabilities(np.array(states)), solution.policy, strict=True)
    assert_allclose(policy.probabilities(np.array([1, 0])), solution.policy[1], strict=True)
    assert Reward(solution)(np.array([1, 0]), 1) == pytest.approx(3)
    with pytest.raises(InputError, match="is empty"):
        Reward(solution)([], 1)


def test_scalar_states_form_a_batch():
    policy = Policy(fit_quadratic(1, 1, discount=0.9), greedy=True)
    assert policy(2.0).shape == policy([2.0]).shape == (1,)
    assert_allclose(policy([2.0, 3.0]), [policy(2.0), policy(3.0)])


def test_pooled_policy_requires_the_model_as_a_condition():
    models = {"weak": fit_two_rooms(1), "strong": fit_two_rooms(3)}
    episodes = {name: m.solve([0.5]).simulate(30, seed=0, steps=5) for name, m in models.items()}
    fit = fastirl.fit(fastirl.Pooled(models), episodes)
    conditions = {"model": "strong"}
    assert Reward(fit, conditions=conditions)(0, "move") == pytest.approx(3 * fit.theta["second"])
    probabilities = Policy(fit, conditions=conditions).probabilities(0)
    assert probabilities[1] == pytest.approx(1 / (1 + np.exp(-3 * fit.theta["second"])))
    for invalid, message in [
        (None, "depends on 'model'"),
        ({"model": "strng"}, "no model 'strng'"),
        ({"model": "weak", "age": 3}, "conditions has 'age'"),
    ]:
        with pytest.raises(InputError, match=message):
            Policy(fit, conditions=invalid)


def test_sampled_fit_has_no_policy_to_deploy():
    draws = np.random.default_rng(0).normal(size=(500, 1))
    model = fastirl.Sampled(draws)
    with pytest.raises(InputError, match=r"Sampled model has no policy .* `fit.predict"):
        Policy(fastirl.fit(model, model.demonstrations(draws[:30])))


def test_reward_wrapper_evaluates_the_observation_before_the_step():
    fit = fit_quadratic(3, 1, horizon=4)
    env = fit.reward_wrapper(gymnasium.make("Pendulum-v1"))
    observation, _ = env.reset(seed=0)
    for step in range(4):
        expected = -(np.append(observation, 0.5) ** 2) @ fit.theta.to_numpy()
        observation, reward, _, truncated, _ = env.step(np.array([0.5]))
        assert (reward, truncated) == (pytest.approx(expected), step == 3)
    with pytest.raises(InputError, match="states have 3 coordinates"):
        fit.reward_wrapper(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_vector_reward_wrapper_follows_each_episode(mode):
    fit = fit_quadratic(3, 1, horizon=4)
    options = {"max_episode_steps": 4, "vector_kwargs": {"autoreset_mode": mode, "copy": False}}
    env = fit.reward_wrapper(gymnasium.make_vec("Pendulum-v1", 2, **options))
    observations, _ = env.reset(seed=0)
    actions, has_ended = np.array([[0.5], [-1.0]]), np.zeros(2, bool)
    for _ in range(11):
        expected = -(np.hstack([observations, actions]) ** 2) @ fit.theta.to_numpy()
        expected[has_ended & (mode is AutoresetMode.NEXT_STEP)] = 0
        observations, rewards, _, has_ended, info = env.step(actions)
        assert_allclose(rewards, expected)
        assert (info["original_reward"] <= 0).all()
        if mode is AutoresetMode.DISABLED and has_ended.any():
            observations, _ = env.reset(options={"reset_mask": has_ended})


def test_transition_table_is_wrapped_before_vectorizing():
    goal = {"goal": np.eye(16)[14]}
    model = Tabular.from_gymnasium(gymnasium.make("FrozenLake-v1"), goal, discount=0.9)
    fit = fastirl.fit(model, model.solve([1.0]).simulate(30, seed=0, steps=20))
    with pytest.raises(InputError, match=r"wrappers=\[fit.reward_wrapper\]"):
        fit.reward_wrapper(gymnasium.make_vec("FrozenLake-v1", 2))
    env = gymnasium.make_vec("FrozenLake-v1", 2, wrappers=[fit.reward_wrapper])
    env.reset(seed=0)
    assert "original_reward" in env.step(np.array([0, 1]))[4]


@pytest.mark.parametrize("options", [{}, {"drive_on": False}, {"scale": ["minutes"]}])
def test_route_policy_multiplies_to_the_probability_of_a_route(options):
    links = {
        "link": ["high", "low", "mill", "quay", "spur", "back"],
        "from_node": ["home", "home", "bridge", "bridge", "bridge", "work"],
        "to_node": ["work", "bridge", "work", "home", "farm", "bridge"],
        "minutes": [3.0, 1.0, 1.5, 1.0, 1.0, 0.5],
    }
    network = fastirl.RoadNetwork(links, features=["minutes"], temperature=2.0, **options)
    solution = network.solve([-2.5, 0.2][: len(network.names)])
    pair = {"origin": "home", "destination": "work"}
    policy, route = Policy(solution, seed=0, conditions=pair), ["low", "quay", "low", "mill"]
    probabilities = policy.probabilities([None, *route])
    columns = [*map(links["link"].index, route), -1]
    expected = solution.probabilities([route]).item()
    assert probabilities[range(5), columns].prod() == pytest.approx(expected)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert Policy(solution, greedy=True, conditions=pair)("mill") is None
    assert set(policy(["low"] * 50)) == {"mill", "quay"}
    with pytest.raises(InputError, match="'spur' is on no route"):
        policy("spur")

    reward = Reward(solution, conditions=pair)
    assert_allclose(reward([None, "low", "mill"], ["low", "mill", None]), [-2.5, -3.75, 0])
    with pytest.raises(InputError, match="from 'low' to 'high'"):
        reward("low", "high")
