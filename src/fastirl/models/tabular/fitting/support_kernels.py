"""Kernels that find the observed steps to which a model assigns probability 0."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.layout import (
    CsrTransitions,
    IndexedEpisodes,
    count_uniform_episodes,
    get_compact_offset,
    locate_episode,
)
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import LANE_COUNT, emit_broadcast, intrinsic
from fastirl.utils.arrays import Bools, Ints

_ONE, _LANE_COUNT_UINT = np.uint64(1), np.uint64(LANE_COUNT)


def find_impossible_steps(episodes: IndexedEpisodes, dynamics: Dynamics) -> Ints:
    """Return (2,): the number of impossible steps, and the index of the first among the actions."""
    violations = np.zeros(2, np.int64)
    has_mask = not dynamics.is_allowed.all()
    _count_impossible_steps(
        episodes,
        dynamics.transitions,
        dynamics.is_allowed,
        has_mask,
        not dynamics.has_empirical_transitions,
        violations,
    )
    return violations


@kernel
def _count_impossible_steps(
    episodes: IndexedEpisodes,
    transitions: CsrTransitions,
    is_allowed: Bools,
    has_mask: bool,
    checks_successors: bool,
    violations: Ints,
) -> None:
    action_count, batch_size = np.uint64(is_allowed.shape[2]), count_uniform_episodes(episodes)
    for episode in range(0, episodes.episode_count, batch_size):
        state_offset, action_offset, length, step = locate_episode(episodes, episode)
        state_span = get_compact_offset(episodes.state_offsets, episode + 1) - state_offset
        checked_count = state_span - 1 if checks_successors else 0
        for _ in range(batch_size):
            for k in range(length):
                index, t = np.uint64(state_offset + k), step + k * episodes.time_stride
                state, action = (
                    episodes.states[index],
                    episodes.actions[np.uint64(action_offset + k)],
                )
                row = np.uint64(t * transitions.stride) + state * action_count + action
                if (
                    has_mask
                    and not is_allowed[np.uint64(min(t, len(is_allowed) - 1)), state, action]
                ) or (
                    k < checked_count
                    and not _is_possible_successor(transitions, row, episodes.states[index + _ONE])
                ):
                    violations[1] = violations[1] if violations[0] else action_offset + k
                    violations[0] += 1
            state_offset += state_span
            action_offset += length


@inline_kernel
def _is_possible_successor(transitions: CsrTransitions, row: np.uint64, target: np.uint32) -> bool:
    """Binary-search `row` for `target`. An empty row, as at the last step, accepts any state."""
    low, count = np.uint64(transitions.offsets[row]), np.uint64(transitions.offsets[row + _ONE])
    count -= low
    while count > _LANE_COUNT_UINT:
        half = count >> _ONE
        low += half * np.uint64(transitions.columns[low + half] <= target)
        count -= half
    return _contains_column(target, transitions.columns, low, count) | (count == 0)


@intrinsic
def _contains_column(
    _: object, target: types.Type, columns: types.Array, first: types.Type, count: types.Type
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Compare `target` with up to `LANE_COUNT` columns at once; a short loop would mispredict."""

    def emit_comparison(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        word_type = ir.IntType(32)
        vector_type = ir.VectorType(word_type, LANE_COUNT)
        array = context.make_array(signature.args[1])(context, builder, arguments[1])
        address = builder.bitcast(builder.gep(array.data, [arguments[2]]), vector_type.as_pointer())
        limit = emit_broadcast(builder, vector_type, builder.trunc(arguments[3], word_type))
        mask = builder.icmp_unsigned("<", vector_type(list(range(LANE_COUNT))), limit)
        function_type = ir.FunctionType(
            vector_type, [address.type, word_type, mask.type, vector_type]
        )
        name = f"llvm.masked.load.v{LANE_COUNT}i32.p0"
        load = cgutils.get_or_insert_function(builder.module, function_type, name)
        loaded = builder.call(load, [address, word_type(4), mask, vector_type(None)])
        targets = emit_broadcast(builder, vector_type, arguments[0])
        equal = builder.and_(builder.icmp_unsigned("==", loaded, targets), mask)
        bits = builder.bitcast(equal, ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(types.uint32, columns, types.uint64, types.uint64), emit_comparison
