"""seals environments and imitation trajectories, checked against those libraries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastirl

mce_irl = pytest.importorskip("imitation.algorithms.mce_irl")
rollout = pytest.importorskip("imitation.data.rollout")
base_envs = pytest.importorskip("seals.base_envs")
cliff_world = pytest.importorskip("seals.diagnostics.cliff_world")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")


@pytest.fixture
def env():
    env = cliff_world.CliffWorldEnv(width=5, height=3, horizon=6, use_xy_obs=True)
    env.reset(seed=0)
    return env


def test_from_seals_matches_imitation_soft_values(env):
    values, _, policy = mce_irl.mce_partition_fh(env)
    solution = fastirl.Tabular.from_seals(env).solve([1])
    assert_allclose(solution.values, values)
    assert_allclose(solution.policy, policy, atol=1e-12)


@pytest.mark.parametrize("axis_count", [2, 3])
def test_from_seals_reads_every_reward_shape(env, axis_count):
    rewards = np.broadcast_to(env.reward_matrix, env.transition_matrix.shape[:axis_count][::-1]).T
    other_env = base_envs.TabularModelMDP(
        transition_matrix=env.transition_matrix, reward_matrix=rewards, horizon=6
    )
    expected = mce_irl.mce_partition_fh(env)[0]
    assert_allclose(fastirl.Tabular.from_seals(other_env).solve([1]).values, expected)


def test_from_imitation_recovers_the_expert_reward(env):
    rng = np.random.default_rng(0)
    policy = mce_irl.mce_partition_fh(env, reward=env.reward_matrix / 5)[2]
    expert = mce_irl.TabularPolicy(env.state_space, env.action_space, policy, rng)
    envs = vec_env.DummyVecEnv([lambda: base_envs.ExposePOMDPStateWrapper(env)])
    trajectories = rollout.generate_trajectories(expert, envs, rollout.make_min_episodes(300), rng)
    data = fastirl.Demonstrations.from_imitation(trajectories)
    fit = fastirl.fit(fastirl.Tabular.from_seals(env), data)
    assert abs(fit.theta["reward"] - 0.2) < 4 * fit.se["reward"] < 0.1


def test_from_imitation_decodes_observation_vectors(env):
    envs, rng = vec_env.DummyVecEnv([lambda: env]), np.random.default_rng(0)
    trajectories = rollout.generate_trajectories(None, envs, rollout.make_min_episodes(20), rng)
    data = fastirl.Demonstrations.from_imitation(trajectories, observations=env.observation_matrix)
    expected = [trajectory.obs for trajectory in trajectories]
    assert_array_equal(env.observation_matrix[data.states], expected)
