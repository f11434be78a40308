"""The linear system I - discount * P_policy, which replaces a sweep when the horizon is infinite.

If episodes never terminate, the matrix has the eigenvalue 1 - discount for the vector of ones, and
is nearly singular as the discount approaches 1. Adding `discount` to the column of one reference
state moves that eigenvalue to 1 and leaves the others unchanged (Wielandt deflation). The solution
then holds relative values: the values minus a constant.

The system is solved by dense LU, sparse LU or iteration, according to its size and connectivity.
"""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Literal, override

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from fastirl.mdp import memory_checks, reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.iterative_solvers import BufferedMatvec, solve_iteratively
from fastirl.mdp.layout import CsrTransitions, IndexArray, StateSchedule
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import aligned_zeros
from fastirl.utils.arrays import Array, Floats, Ints
lazy from fastirl.numerics.sparse_lu import (
    compute_elimination_ranks,
    factorize_sparse_lu,
    translate_superlu_errors,
)

type Transpose = Literal["N", "T"]

_MAX_SMALL_SYSTEM_SIZE = 150
_MAX_DENSE_FALLBACK_SIZE = 6000


class LinearSolver(ABC):
    """A solver for the linear system of one policy."""

    @abstractmethod
    def solve(self, rhs: Floats, trans: Transpose = "N") -> Floats:
        """Solve for `rhs`, (S,) or (S, k); with `trans="T"`, solve the transposed system."""


class PolicyLinearSystem:
    """Builds solvers for the system over `states`; other states have identity rows."""

    def __init__(
        self, dynamics: Dynamics, states: IndexArray, discount: float, reference_state: int | None
    ) -> None:
        self.transitions, self.states = dynamics.transitions, states
        self.discount, self.reference_state = discount, reference_state
        self.state_count = size = len(dynamics.is_nonterminal)
        schedule = StateSchedule(states, np.zeros(1, np.int64), np.full(1, len(states)))
        self.sweep_runner = SweepRunner(dynamics, schedule, discount)
        self._state_offsets = self.transitions.offsets[:: dynamics.space.shape[2]]
        self.last_occupancy_solve: tuple[Floats, Floats] = np.zeros(0), np.zeros(0)
        self.is_small = size <= _MAX_SMALL_SYSTEM_SIZE
        # A dense factorization is cubic in the size, so a large system must be denser to merit it.
        min_density = max(size, 1000) / 20_000
        self.is_dense = self.is_small or len(self.transitions.values) > min_density * size**2
        if self.is_dense:
            memory_checks.check_dense_system_memory(size)
        # Wide search frontiers predict fill-in, but also fast mixing, which suits iteration.
        frontiers = (
            reachability.find_reachable_nodes(
                self._state_offsets, self.transitions.columns, np.arange(size) == probe
            )[1]
            for probe in states[np.linspace(0, len(states) - 1, 5).astype(int)]
        )
        self.is_iterative = (
            not self.is_dense
            and size > 600
            and any(frontier_size > 4 * np.sqrt(size) for frontier_size in frontiers)
        )

    def build_solver(self, policy: Floats) -> LinearSolver | None:
        """Return the solver for a (1, S, A) policy, or None if the system is singular."""
        return (
            _KrylovSolver(self, policy.copy()) if self.is_iterative else self.factorize_lu(policy)
        )

    def factorize_lu(self, policy: Floats) -> LinearSolver | None:
        """Return the LU factorization for a (1, S, A) policy, or None if it is singular."""
        data_indices, constant_data, pattern = self._matrix_layout
        data = constant_data.copy()
        _subtract_policy_transitions(
            self.states, self.transitions, data_indices, self.discount, policy, data
        )
        if pattern is None:
            return _factorize_dense_lu(data.reshape(self.state_count, self.state_count).T)
        ranks, *indices = pattern
        try:
            return _SparseLuSolver(
                sparse.csc_array((data, *indices), (self.state_count,) * 2), ranks
            )
        except np.linalg.LinAlgError:
            return None

    def build_matvec(self, policy: Floats, trans: Transpose, width: int) -> BufferedMatvec:
        """Return the product of the identity minus the system matrix with `width` columns."""
        reference_state, buffers = self.reference_state, aligned_zeros(2, self.state_count, width)
        zero_rewards, operand = aligned_zeros(1, self.state_count, 1, width), buffers[1]

        def multiply_forward() -> tuple[Floats, Floats]:
            self.sweep_runner.compute_value_jvp(policy, zero_rewards, buffers)
            row_offset = (
                np.zeros(width)
                if reference_state is None
                else self.discount * operand[reference_state]
            )
            buffers[0, self._inactive_states] = row_offset
            return buffers[0], row_offset

        def multiply_transpose() -> tuple[Floats, Floats]:
            product = self.sweep_runner.compute_next_occupancy(policy, operand)
            if reference_state is not None:
                product[reference_state] -= self.discount * (self._active_indicator @ operand)
            return product, np.zeros(width)

        return BufferedMatvec(operand, multiply_transpose if trans == "T" else multiply_forward)

    @cached_property
    def _inactive_states(self) -> Ints:
        return np.flatnonzero(self._active_indicator == 0)

    @cached_property
    def _active_indicator(self) -> Floats:
        return np.bincount(self.states, minlength=self.state_count).astype(float)

    @cached_property
    def _matrix_layout(self) -> tuple[Ints, Floats, tuple[Array, ...] | None]:
        """Each transition's index in the matrix data, the constant data, and any CSC pattern."""
        size, heads = self.state_count, self.transitions.columns
        tails = np.repeat(np.arange(size), np.diff(self._state_offsets))
        is_dense = self.is_dense or (self.is_iterative and size <= _MAX_DENSE_FALLBACK_SIZE)
        ranks = np.arange(size) if is_dense else self._compute_elimination_ranks(tails, heads)
        # Keys are in column-major order, as LAPACK and SuperLU store entries.
        keys, diagonal = ranks[heads] * size + ranks[tails], np.arange(size) * (size + 1)
        reference_keys = (
            keys[:0]
            if self.reference_state is None
            else ranks[self.reference_state] * size + ranks[self.states]
        )
        entry_count, pattern = size * size, None
        if not is_dense:
            unique_keys, data_indices = np.unique(
                np.concatenate([keys, diagonal, reference_keys]), return_inverse=True
            )
            keys, diagonal, reference_keys = np.split(data_indices, [len(keys), len(keys) + size])
            column_offsets = np.searchsorted(unique_keys, np.arange(size + 1) * size)
            entry_count = len(unique_keys)
            pattern = ranks, (unique_keys % size).astype(np.int32), column_offsets.astype(np.int32)
        constant_data = np.zeros(entry_count)
        constant_data[diagonal] = 1.0
        constant_data[reference_keys] += self.discount
        return keys, constant_data, pattern

    def _compute_elimination_ranks(self, tails: Ints, heads: IndexArray) -> Ints:
        """Return each state's elimination rank. Hubs, which slow the ordering, are ranked last."""
        degrees = np.bincount(heads, minlength=self.state_count) + np.diff(self._state_offsets)
        is_hub = degrees > 10 * max(np.sqrt(self.state_count), degrees.mean())
        is_hub[[] if self.reference_state is None else self.reference_state] = True
        is_kept = ~(is_hub[tails] | is_hub[heads])
        ranks = compute_elimination_ranks(self.state_count, tails[is_kept], heads[is_kept])
        return np.argsort(np.argsort(ranks + self.state_count * is_hub))


class _DenseLuSolver(LinearSolver):
    """LAPACK's LU factors."""

    def __init__(self, factors: Floats, pivots: Array) -> None:
        self.factors, self.pivots = factors, pivots

    @override
    def solve(self, rhs: Floats, trans: Transpose = "N") -> Floats:
        # SciPy shifts the pivots in place while it solves, so threads must not share them.
        pivots = self.pivots.copy()
        return lapack.dgetrs(self.factors, pivots, rhs, trans=trans == "T")[0]  # ty: ignore[missing-attribute]


def _factorize_dense_lu(matrix: Floats) -> LinearSolver | None:
    *factors, zero_pivot = lapack.dgetrf(matrix, overwrite_a=True)  # ty: ignore[missing-attribute]
    return None if zero_pivot else _DenseLuSolver(*factors)


class _SparseLuSolver(LinearSolver):
    """SuperLU's factors of the system with state s permuted to index `ranks[s]`."""

    def __init__(self, matrix: sparse.csc_array, ranks: Ints) -> None:
        self.matrix, self.ranks = matrix, ranks
        self.factors = factorize_sparse_lu(matrix, "NATURAL", 0.1)

    @override
    def solve(self, rhs: Floats, trans: Transpose = "N") -> Floats:
        permuted = np.empty(rhs.shape, order="F")
        permuted[self.ranks] = rhs
        with translate_superlu_errors(len(permuted)):
            return self.factors.solve(permuted, trans)[self.ranks]

    def __reduce__(self) -> tuple[type[_SparseLuSolver], tuple[sparse.csc_array, Ints]]:
        return _SparseLuSolver, (self.matrix, self.ranks)  # SuperLU's factors cannot be pickled


class _KrylovSolver(LinearSolver):
    """Iterates to the accuracy of a direct solve, and factorizes only if the iteration stalls."""

    def __init__(self, linear_system: PolicyLinearSystem, policy: Floats) -> None:
        self.linear_system, self.policy = linear_system, policy
        self._has_stalled = False

    @override
    def solve(self, rhs: Floats, trans: Transpose = "N") -> Floats:
        linear_system, solution = self.linear_system, None
        # A fit solves for the same sources under converging policies, so warm starts help.
        is_occupancy = trans == "T" and rhs.ndim == 1
        if not self._has_stalled:
            build_matvec, initial_guess = (
                partial(linear_system.build_matvec, self.policy, trans),
                None,
            )
            if is_occupancy and np.array_equal(rhs, linear_system.last_occupancy_solve[0]):
                initial_guess = linear_system.last_occupancy_solve[1]
            solution = solve_iteratively(
                build_matvec, rhs, initial_guess, may_be_singular=linear_system.discount == 1
            )
        if solution is not None:
            if is_occupancy and np.isfinite(solution).all():
                linear_system.last_occupancy_solve = rhs.copy(), solution.copy()
            return solution
        self._has_stalled = True
        direct = self._direct_solver
        return np.full(rhs.shape, np.nan) if direct is None else direct.solve(rhs, trans)

    @cached_property
    def _direct_solver(self) -> LinearSolver | None:
        return self.linear_system.factorize_lu(self.policy)


@kernel
def _subtract_policy_transitions(
    states: IndexArray,
    transitions: CsrTransitions,
    data_indices: Ints,
    discount: float,
    policy: Floats,
    data: Floats,
) -> None:
    """Subtract discount * P_policy from `data` in place; transition k maps to `data_indices[k]`."""
    action_count = policy.shape[2]
    for state in states:
        for action in range(action_count):
            row, weight = state * action_count + action, discount * policy[0, state, action]
            for k in range(transitions.offsets[row], transitions.offsets[row + 1]):
                data[data_indices[k]] -= weight * transitions.values[k]
