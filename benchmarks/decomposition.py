"""Recursive logit by the published decomposition method, with SciPy alone.

Each evaluation makes one `splu` of I - M, solves it for all destinations and once more, transposed,
for the gradient. Its arrays come from fastirl's loss object, so both solve the same problem.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import splu


def _concatenate_block_indices(block_indices: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    columns = [lanes + 16 * index for index, (_, lanes) in enumerate(block_indices)]
    return np.concatenate([states for states, _ in block_indices]), np.concatenate(columns)


class DecompositionSolver:
    def __init__(self, loss: Any, *, is_tuned: bool = False) -> None:
        """Solve 512 destinations per batch or, if `is_tuned`, 16, which fit in the cache."""
        graph = loss.subnetwork.graph
        self.state_count, self.tails, self.heads = graph.state_count, graph.tails, graph.heads
        self.features = loss.features
        self.observed_feature_totals = loss.features @ loss.edge_counts
        blocks, blocks_per_batch = loss.subnetwork.blocks, 1 if is_tuned else 32
        self.batches, self.trip_weights = [], loss.trip_weights
        for first_block in range(0, len(blocks), blocks_per_batch):
            batch_blocks = blocks[first_block : first_block + blocks_per_batch]
            terminals = _concatenate_block_indices([block.stops for block in batch_blocks])
            starts = _concatenate_block_indices([block.starts for block in batch_blocks])
            trip_indices = np.concatenate([block.trip_indices for block in batch_blocks])
            self.batches.append((terminals, starts, loss.trip_weights[trip_indices]))

    def compute_value_and_gradient(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss per trip and its gradient."""
        weights = np.exp(theta @ self.features)
        matrix = sparse.csc_array(
            (weights, (self.tails, self.heads)), (self.state_count, self.state_count)
        )
        factors = splu(sparse.eye_array(self.state_count, format="csc") - matrix)
        value_sum, flows = 0.0, np.zeros(len(weights))
        for terminals, starts, trip_weights in self.batches:
            right_hand_sides = np.zeros((self.state_count, terminals[1].max() + 1), order="F")
            right_hand_sides[terminals] = 1.0
            exp_values = factors.solve(right_hand_sides)
            if not (exp_values[starts] > 0).all():
                return 1e10, np.zeros(len(theta))
            value_sum += trip_weights @ np.log(exp_values[starts])
            right_hand_sides[terminals] = 0.0
            np.add.at(right_hand_sides, starts, trip_weights / exp_values[starts])
            adjoint = np.ascontiguousarray(factors.solve(right_hand_sides, trans="T"))
            flows += np.einsum(
                "ij,ij->i", adjoint[self.tails], np.ascontiguousarray(exp_values)[self.heads]
            )
        total_weight = self.trip_weights.sum()
        gradient = self.features @ (weights * flows) - self.observed_feature_totals
        value = value_sum - theta @ self.observed_feature_totals
        return value / total_weight, gradient / total_weight

    def fit_theta(self) -> np.ndarray:
        start, options = np.full(len(self.features), -1.5), {"gtol": 1e-6, "ftol": 0}
        return minimize(
            self.compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options=options
        ).x
