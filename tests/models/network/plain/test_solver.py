"""The sparse factorization and the route solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln

from fastirl.models.network.plain import solver
from fastirl.models.network.plain.factorization import FactorizationFailure, factorize_system
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.kernels import BLOCK_WIDTH


@pytest.mark.parametrize("density", [0.02, 0.05, 0.5])
def test_factorization_solves_system_at_any_fill_in(density):
    rng, size = np.random.default_rng(0), 200
    tails, heads = rng.integers(size, size=(2, int(density * size**2)))
    graph = DirectedGraph.from_edges(size, tails, heads)[0]
    weights = rng.random(len(tails))
    weights /= np.abs(np.linalg.eigvals(graph.to_matrix(weights).toarray())).max()
    system = np.eye(size) - 0.99 * graph.to_matrix(weights).toarray()
    factors = factorize_system(graph, np.log(0.99 * weights))
    right_hand_sides = rng.random((size, BLOCK_WIDTH))
    for transposed, matrix in ((False, system), (True, system.T)):
        actual = right_hand_sides.copy()
        factors.solve(actual, transposed=transposed)
        assert_allclose(actual, np.linalg.solve(matrix, right_hand_sides), rtol=1e-10)
    assert factorize_system(graph, np.log(1.01 * weights)) is FactorizationFailure.DIVERGENT


def test_solver_handles_route_count_beyond_float_range():
    """A directed grid has (2n choose n) routes of equal length, here about 1e314."""
    side = 526
    cells = np.arange(side * side).reshape(side, side)
    tails = np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()]
    heads = np.r_[cells[:, 1:].ravel(), cells[1:].ravel()]
    graph, _ = DirectedGraph.from_edges(side * side, tails, heads)
    (block,) = solver.group_by_destination(
        [cells[-1, -1:]], cells[0, :1], np.array([0]), np.array([0])
    )
    values, _ = solver.RouteSolver.from_rewards(
        graph, np.zeros(len(tails)), True
    ).compute_values_and_flows(block, np.ones(1))
    assert values[0] == pytest.approx(gammaln(2 * side - 1) - 2 * gammaln(side), rel=1e-12)
