"""imitation with its defaults, and its two kernels driven by L-BFGS-B, which is much faster."""

import numpy as np
import torch
from imitation.algorithms.mce_irl import MCEIRL, mce_occupancy_measures, mce_partition_fh
from imitation.rewards.reward_nets import BasicRewardNet
from seals.base_envs import TabularModelPOMDP

from benchmarks.contenders import Fitter
from benchmarks.problem import BenchmarkMdp, BenchmarkProblem, Floats
from benchmarks.scipy_baseline import build_linear_loss, minimize_lbfgs


class SparseTransitions:
    """Implements the kernels' `T @ v` and `e @ T[:, a, :]` from CSR: not a documented input."""

    def __init__(self, mdp: BenchmarkMdp) -> None:
        state_count, action_count = mdp.shape
        self.shape = state_count, action_count, state_count
        self.matrix = mdp.transitions
        self.by_action = [_TransposedTransitions(mdp, action) for action in range(action_count)]

    def __matmul__(self, value: Floats) -> Floats:
        return (self.matrix @ value).reshape(self.shape[:2])

    def __getitem__(self, index: tuple[slice, int, slice]) -> "_TransposedTransitions":
        return self.by_action[index[1]]


class _TransposedTransitions:
    """One action's matrix, transposed once: SciPy would transpose it for each `e @ matrix`."""

    __array_ufunc__ = None  # makes NumPy defer to __rmatmul__

    def __init__(self, mdp: BenchmarkMdp, action: int) -> None:
        self.transposed = mdp.transitions[action :: mdp.shape[1]].T.tocsr()

    def __rmatmul__(self, occupancy: Floats) -> Floats:
        return self.transposed @ occupancy


def prepare_default(problem: BenchmarkProblem) -> Fitter:
    environment = build_environment(problem, problem.mdp.to_dense_transitions())
    # MCEIRL counts the final state, which has no reward, so its estimating equation differs.
    mean_visits = problem.compute_mean_visits(np.s_[:])

    def fit_theta() -> Floats:
        torch.manual_seed(0)
        reward = BasicRewardNet(
            environment.observation_space, environment.action_space, use_action=False, hid_sizes=[]
        )
        MCEIRL(
            mean_visits, environment, reward, np.random.default_rng(0), log_interval=None
        ).train()
        weights, _bias = reward.parameters()
        return weights.detach().numpy()[0]

    return fit_theta


def prepare_sparse_kernels(problem: BenchmarkProblem) -> Fitter:
    environment = build_environment(problem, SparseTransitions(problem.mdp))
    features, horizon = problem.mdp.features, problem.actions.shape[1]
    start = problem.compute_mean_visits(np.s_[:1])
    observed_counts = problem.compute_mean_visits(np.s_[:-1])

    def solve_mdp(reward: Floats) -> tuple[float, Floats]:
        values, _, policy = mce_partition_fh(environment, reward=reward)
        step_occupancy, _ = mce_occupancy_measures(environment, reward=reward, pi=policy)
        return start @ values[0] / horizon, step_occupancy[:-1].sum(axis=0) / horizon

    return lambda: minimize_lbfgs(
        build_linear_loss(solve_mdp, features, observed_counts / horizon), features.shape[1]
    )


def build_environment(
    problem: BenchmarkProblem, transitions: Floats | SparseTransitions
) -> TabularModelPOMDP:
    return TabularModelPOMDP(
        transition_matrix=transitions,
        observation_matrix=problem.mdp.features,
        reward_matrix=np.zeros(problem.mdp.shape[0]),
        horizon=problem.mdp.horizon,
        initial_state_dist=problem.compute_mean_visits(np.s_[:1]),
    )
