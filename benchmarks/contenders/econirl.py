"""econirl, at the fastest settings that were found to give an accurate estimate."""

import jax.numpy as jnp
import numpy as np
from econirl.core.types import DDCProblem, Panel, Trajectory
from econirl.datasets.rust_bus import rust_bus_reward_spec
from econirl.estimation.mce_irl import MCEIRLEstimator
from econirl.estimation.nfxp import NFXPEstimator
from econirl.estimators import TDCCP
from econirl.preferences.reward import LinearReward

from benchmarks.contenders import Fitter
from benchmarks.problem import BenchmarkProblem


def prepare_minmax(problem: BenchmarkProblem) -> Fitter:
    features = problem.mdp.features
    names = [f"x{column}" for column in range(features.shape[1])]
    reward = LinearReward(jnp.asarray(features), names, n_actions=problem.mdp.shape[1])
    panel, ddc_problem, transitions = _build_inputs(problem)

    def fit_theta() -> np.ndarray:
        estimator = MCEIRLEstimator(compute_se=False, outer_tol=1e-4)
        return np.asarray(estimator.estimate(panel, reward, ddc_problem, transitions).parameters)

    return fit_theta


def prepare_bus(problem: BenchmarkProblem) -> Fitter:
    utility = rust_bus_reward_spec(problem.mdp.shape[0]).to_linear_utility()
    panel, ddc_problem, transitions = _build_inputs(problem)

    def fit_theta() -> np.ndarray:
        estimator = NFXPEstimator(
            inner_solver="nk", inner_tol=1e-3, outer_tol=1e-9, compute_hessian=False
        )
        costs = estimator.estimate(panel, utility, ddc_problem, transitions).parameters
        return np.asarray(costs) * [1000, 1]  # Rust's theta11 is in thousandths

    return fit_theta


def prepare_tdccp(problem: BenchmarkProblem) -> Fitter:
    panel, state_count = _build_inputs(problem)[0], problem.mdp.shape[0]

    def fit_theta() -> np.ndarray:
        utility = rust_bus_reward_spec(state_count)
        estimator = TDCCP(state_count, discount=problem.mdp.discount, utility=utility, seed=0)
        return np.asarray(estimator.fit(panel).coef_) * [1000, 1]

    return fit_theta


def _build_inputs(problem: BenchmarkProblem) -> tuple[Panel, DDCProblem, jnp.ndarray]:
    mdp = problem.mdp
    episodes = zip(problem.state_sequences, problem.actions, strict=True)
    return (
        Panel([Trajectory(states[:-1], actions, states[1:]) for states, actions in episodes]),
        DDCProblem(*mdp.shape, discount_factor=mdp.discount, num_periods=mdp.horizon),
        jnp.asarray(mdp.to_dense_transitions().transpose(1, 0, 2)),
    )
