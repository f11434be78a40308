"""Matrix-free solution of x = b + M x, for systems whose LU factors would fill in.

The Neumann series b + M b + M^2 b + ... is summed while it contracts quickly. Otherwise, restarted
BiCGSTAB and then GCROT(m, k) refine the partial sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, bicgstab, gcrotmk

from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    load_vector_like,
    multiply_lanes,
    select_lanes,
    store_vector,
    zero_vector_like,
)
from fastirl.utils.arrays import Floats

# Fixed-point iterations that contract at this rate match Krylov iterations, at lower cost.
MAX_CONTRACTION_RATE = 0.8
# The squared relative norm below which a term is lost in the rounding of the sum.
_SQUARED_TERM_TOLERANCE = 1e-28


class BufferedMatvec(NamedTuple):
    """A product with M: `apply` returns a table and a row whose difference is M @ `operand`."""

    operand: Floats
    apply: Callable[[], tuple[Floats, Floats]]


def solve_iteratively(
    build_matvec: Callable[[int], BufferedMatvec],
    rhs: Floats,
    initial_guess: Floats | None,
    *,
    may_be_singular: bool,
) -> Floats | None:
    """Solve for each column of `rhs`, (S,) or (S, k); return None if the iteration stalls.

    `build_matvec` returns the product for a given number of columns. With `may_be_singular`, a
    solution that diverges along a null vector is returned as NaN.
    """
    columns = rhs.reshape(len(rhs), -1)
    solutions, first = np.zeros(columns.shape), 0
    if initial_guess is not None:
        solutions[:] = initial_guess.reshape(columns.shape)
    while first < columns.shape[1]:
        remaining = min(columns.shape[1] - first, 2 * LANE_COUNT)
        width = 1 if remaining == 1 else len(select_lanes(max(remaining, LANE_COUNT)))
        rhs_block, solution_block = (
            columns[:, first : first + width],
            solutions[:, first : first + width],
        )
        if not _sum_neumann_series(build_matvec(width), rhs_block, solution_block):
            matrix = _build_linear_operator(build_matvec(1))
            for j in range(rhs_block.shape[1]):
                solution = _refine_with_krylov(
                    matrix, rhs_block[:, j], solution_block[:, j], may_be_singular
                )
                if solution is None:
                    return None
                solution_block[:, j] = solution
        first += width
    return solutions.reshape(rhs.shape)


def _sum_neumann_series(matvec: BufferedMatvec, rhs: Floats, solution: Floats) -> bool:
    """Add terms to `solution` while the series contracts quickly; return whether it converged."""
    term, column_count, squared_norms = matvec.operand, rhs.shape[1], [np.inf] * 3
    total, squares = np.zeros(term.shape), np.zeros(term.shape[1])
    scales = 1 / np.maximum(np.einsum("ij,ij->j", rhs, rhs), 1e-300)
    residual = rhs
    if solution.any():
        term[:, :column_count] = solution
        residual = rhs - solution + np.subtract(*matvec.apply())[:, :column_count]
        # Discard a guess that is worse than zero: its rounding error could swamp the solution.
        if np.vdot(residual, residual) > np.vdot(rhs, rhs):
            solution[:], residual = 0.0, rhs
    term[:, :column_count] = residual
    squared_norms.append(np.einsum("ij,ij->j", residual, residual) @ scales)
    while _SQUARED_TERM_TOLERANCE < squared_norms[-1] < squared_norms[-4] * MAX_CONTRACTION_RATE**6:
        _advance_neumann_series(*matvec.apply(), term, total, squares, (0,) * len(squares))
        squared_norms.append(squares[:column_count] @ scales)
    solution += total[:, :column_count]
    return squared_norms[-1] <= _SQUARED_TERM_TOLERANCE


@kernel
def _advance_neumann_series(
    product: Floats, row_offset: Floats, term: Floats, total: Floats, squares: Floats, lanes: tuple
) -> None:
    """Add `term` to `total`, replace it by the next term, and write that term's squared norms."""
    sums, offset_vector = zero_vector_like(lanes), load_vector_like(row_offset, 0, lanes)
    for index in range(0, term.size, len(lanes)):
        store_vector(
            total,
            index,
            add_scaled(
                load_vector_like(total, index, lanes), 1.0, load_vector_like(term, index, lanes)
            ),
        )
        next_term = add_scaled(load_vector_like(product, index, lanes), -1.0, offset_vector)
        store_vector(term, index, next_term)
        sums = add_scaled(sums, 1.0, multiply_lanes(next_term, next_term))
    store_vector(squares, 0, sums)


def _build_linear_operator(matvec: BufferedMatvec) -> LinearOperator:
    """Return I - M as a SciPy operator."""

    def multiply_vector(vector: Floats) -> Floats:
        matvec.operand[:, 0] = vector
        return vector - np.subtract(*matvec.apply())[:, 0]

    return LinearOperator((len(matvec.operand),) * 2, multiply_vector, dtype=float)  # ty: ignore[parameter-already-assigned]


def _refine_with_krylov(
    matrix: LinearOperator, rhs: Floats, solution: Floats, may_be_singular: bool
) -> Floats | None:
    """Refine `solution` with restarts, since one long run drifts from its true residual."""
    residual = rhs - matrix @ solution
    residual_norm, rhs_norm = np.abs(residual).max(), np.abs(rhs).max()
    for method, max_iterations in [(bicgstab, 200)] * 4 + [(gcrotmk, 20)] * 4:
        if residual_norm <= 4e-15 * (rhs_norm + np.abs(solution).max()):
            return solution
        with np.errstate(all="ignore"):
            trial = (
                solution
                + residual_norm
                * method(matrix, residual / residual_norm, rtol=3e-8, maxiter=max_iterations)[0]
            )
            trial_residual = rhs - matrix @ trial
        # A residual-minimizing method grows this large only along a null vector.
        if may_be_singular and method is gcrotmk and not np.abs(trial).max() < 1e12 * rhs_norm:
            return np.full(len(rhs), np.nan)
        if np.abs(trial_residual).max() < residual_norm:
            solution, residual, residual_norm = trial, trial_residual, np.abs(trial_residual).max()
    return solution if residual_norm <= 1e-13 * (rhs_norm + np.abs(solution).max()) else None
