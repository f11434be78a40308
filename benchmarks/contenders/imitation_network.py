"""Train imitation's MCEIRL on a saved problem; print each step's time and held-out score."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from imitation.algorithms.mce_irl import MCEIRL
from imitation.rewards.reward_nets import BasicRewardNet

from benchmarks import reference
from benchmarks.contenders.imitation import build_environment
from benchmarks.neural_network import HELD_OUT_COUNT, make_seeded_network
from benchmarks.problem import BenchmarkProblem, Floats

problem = BenchmarkProblem.load(Path(sys.argv[1]))
training_problem = replace(
    problem,
    state_sequences=problem.state_sequences[:-HELD_OUT_COUNT],
    actions=problem.actions[:-HELD_OUT_COUNT],
)
environment = build_environment(training_problem, problem.mdp.to_dense_transitions())
network = BasicRewardNet(environment.observation_space, environment.action_space, use_action=False)
network.mlp = torch.nn.Sequential(make_seeded_network(), torch.nn.Flatten(0))
learner = MCEIRL(
    training_problem.compute_mean_visits(np.s_[:]),
    environment,
    network,
    np.random.default_rng(0),
    log_interval=None,
)

seconds, rewards = [], []


def record_step(*_: object) -> None:
    seconds.append(time.perf_counter() - start_time)
    with torch.no_grad():
        rewards.append(network.mlp(torch.tensor(problem.mdp.features).float()).numpy())


def compute_held_out_score(reward: Floats) -> float:
    mdp = replace(problem.mdp, features=reward[:, None].astype(float))
    policy = reference.solve_mdp(mdp, np.ones(1)).policy
    held_out_indices = (
        np.arange(len(policy)),
        problem.states[-HELD_OUT_COUNT:],
        problem.actions[-HELD_OUT_COUNT:],
    )
    return float(np.log(policy[held_out_indices]).mean())


learner.optimizer.register_step_post_hook(record_step)
start_time = time.perf_counter()
learner.train()
print(json.dumps([seconds, [compute_held_out_score(reward) for reward in rewards]]))
