"""Benchmark problems, generated from fixed seeds without fastirl."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from benchmarks import ROOT, reference
from benchmarks.problem import BenchmarkMdp, BenchmarkProblem, Floats, Ints

BUS_DATA_PATH = ROOT / "src/fastirl/datasets/data/bus/bus.csv"
GRID_DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
EPISODE_COUNT = 1000
FEATURE_COUNT = 8


def make_grid_problem(side: int) -> BenchmarkProblem:
    """Stay or move on a stochastic grid, from its center; features are independent normals."""
    rng = np.random.default_rng(side)
    features = rng.normal(size=(side**2, FEATURE_COUNT))
    mdp = BenchmarkMdp(
        make_grid_transitions(side, ((0, 0), *GRID_DIRECTIONS)), features, horizon=2 * side
    )
    policy = reference.solve_mdp(mdp, rng.normal(scale=0.2, size=FEATURE_COUNT)).policy
    center = side // 2 * (side + 1)
    return simulate_problem(mdp, policy, np.full(EPISODE_COUNT, center), rng)


def load_bus_problem() -> BenchmarkProblem:
    """Group 4 of Rust (1987): keep or replace an engine. The coefficients are theta11 and RC."""
    months = pd.read_csv(BUS_DATA_PATH).query("group == 4 and month > 0")
    states, actions = (
        months.pivot(index="bus", columns="month", values=column).to_numpy(int, copy=True)
        for column in ("state", "decision")
    )
    mileage = np.arange(90)
    post_decision_mileage = np.column_stack([mileage, 0 * mileage])
    successors = np.minimum(post_decision_mileage[..., None] + np.arange(3), mileage[-1])
    probabilities = np.bincount(months["increment"].astype(int)) / len(months)
    features = np.zeros((len(mileage), 2, 2))
    features[:, 0, 0], features[:, 1, 1] = -0.001 * mileage, -1
    mdp = BenchmarkMdp(
        _build_transition_matrix(successors, probabilities), features, horizon=None, discount=0.9999
    )
    # The final state of each bus is unrecorded, and no contender's estimate depends on it.
    state_sequences = np.column_stack([states, states[:, -1]])
    return BenchmarkProblem(mdp, state_sequences, np.ascontiguousarray(actions))


def make_grid_transitions(side: int, directions: Sequence[tuple[int, int]]) -> csr_array:
    """With probability 0.2 a uniform draw replaces the chosen move. Moves are clipped at edges."""
    cells = np.indices((side, side)).reshape(2, -1, 1)
    rows, columns = np.clip(cells + np.transpose(directions)[:, None], 0, side - 1)
    probabilities = 0.8 * np.eye(len(directions)) + 0.2 / len(directions)
    return _build_transition_matrix((rows * side + columns)[:, None], probabilities)


def simulate_problem(
    mdp: BenchmarkMdp, policy: Floats, starts: Ints, rng: np.random.Generator
) -> BenchmarkProblem:
    """Simulate one episode from each start state, under a (T, S, A) policy."""
    action_count = mdp.shape[1]
    state_sequences, actions = [starts], []
    for step_policy in policy:
        actions.append(_sample_columns(csr_array(step_policy), state_sequences[-1], rng))
        state_sequences.append(
            _sample_columns(mdp.transitions, state_sequences[-1] * action_count + actions[-1], rng)
        )
    return BenchmarkProblem(mdp, np.column_stack(state_sequences), np.column_stack(actions))


def _build_transition_matrix(successors: Ints, probabilities: Floats) -> csr_array:
    """Build the (S * A, S) matrix from arrays that broadcast to (S, A, k), summing duplicates."""
    successors, probabilities = np.broadcast_arrays(successors, probabilities)
    state_count, action_count, outcome_count = successors.shape
    pair_indices = np.arange(state_count * action_count).repeat(outcome_count)
    shape = state_count * action_count, state_count
    return csr_array((probabilities.ravel(), (pair_indices, successors.ravel())), shape=shape)


def _sample_columns(distributions: csr_array, rows: Ints, rng: np.random.Generator) -> Ints:
    """Sample a column for each of `rows`. Row r spans r to r + 1 in the cumulative sum."""
    entries = np.searchsorted(distributions.data.cumsum(), rows + rng.random(len(rows)))
    entries = entries.clip(distributions.indptr[rows], distributions.indptr[rows + 1] - 1)
    return distributions.indices[entries].astype(np.int64)
