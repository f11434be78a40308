"""SIMD vectors of float64, for kernels that process several features in one sweep.

Numba does not keep a short row of unknown length in registers, so rows are padded to a multiple
of `LANE_COUNT` and handled as LLVM vectors, which compile to native instructions. An
`index` is a flat index into a C-ordered float64 array, and is not checked.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel.manager import DataModelManager
from numba.core.typing import Signature
from numba.extending import models, register_model

from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.utils.arrays import Floats

LANE_COUNT = 8
# Tuples whose length is a vector width: the `like` argument of `load_vector_like` and others.
SCALAR_LANES, HALF_LANES, FULL_LANES, DOUBLE_LANES = (
    (0,) * count for count in (1, LANE_COUNT // 2, LANE_COUNT, 2 * LANE_COUNT)
)

type Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]
"""Generates the LLVM instructions of an intrinsic and returns its result."""
type Lowering = tuple[Signature, Emitter]
"""The result of an intrinsic's definition: its signature and its code generator."""


def intrinsic(definition: Callable[..., Lowering]) -> Callable[..., Any]:
    """Define a Numba intrinsic. Kernels call it with values and without the typing context."""
    return extending.intrinsic(definition)


def round_up_to_lanes(count: int) -> int:
    """Round `count` up to a positive multiple of `LANE_COUNT`."""
    return max(-(-count // LANE_COUNT), 1) * LANE_COUNT


def select_lanes(count: int) -> tuple[int, ...]:
    """Return the fastest vector width, as a `like` tuple, for rows of `count` padded columns."""
    if count <= len(HALF_LANES):
        return HALF_LANES
    return FULL_LANES if round_up_to_lanes(count) % len(DOUBLE_LANES) else DOUBLE_LANES


def aligned_zeros(*shape: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    return _allocate_aligned(np.zeros, shape)


def aligned_empty(*shape: int) -> Floats:
    """Return an uninitialized array that starts on a cache line."""
    return _allocate_aligned(np.empty, shape)


def _allocate_aligned(allocate: Callable[[int], Floats], shape: tuple[int, ...]) -> Floats:
    size = math.prod(shape)
    buffer = allocate(size + LANE_COUNT)
    offset = -(buffer.__array_interface__["data"][0] // 8) % LANE_COUNT
    return buffer[offset : offset + size].reshape(shape)


class VectorType(types.Type):
    """The Numba type of a vector of `count` float64 lanes."""

    def __init__(self, count: int = LANE_COUNT) -> None:
        self.count = count
        super().__init__(f"Lanes{count}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.DoubleType(), numba_type.count))


_DEFAULT_VECTOR_TYPE = VectorType()


def _emit_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Sequence[ir.Value],
    pointee_type: ir.Type,
) -> ir.Instruction:
    """Return a pointer to element `arguments[1]` of the array `arguments[0]`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), pointee_type.as_pointer())


def _emit_load(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    vector_type = context.get_value_type(signature.return_type)
    return builder.load(_emit_address(context, builder, signature, arguments, vector_type), align=8)


def _emit_zeros(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    return context.get_value_type(signature.return_type)(None)


@intrinsic
def load_vector(_: object, array: types.Array, index: types.Integer) -> Lowering:
    """Load `LANE_COUNT` lanes from `array`, starting at `index`."""
    return _DEFAULT_VECTOR_TYPE(array, types.intp), _emit_load


@intrinsic
def load_vector_like(
    _: object, array: types.Array, index: types.Integer, like: types.UniTuple
) -> Lowering:
    """Load `len(like)` lanes, so that one kernel compiles for several widths."""
    return VectorType(like.count)(array, types.intp, like), _emit_load


@intrinsic
def store_vector(
    _: object, array: types.Array, index: types.Integer, vector: VectorType
) -> Lowering:
    """Store `vector` in `array`, starting at `index`."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> None:
        address = _emit_address(
            context, builder, signature, arguments, context.get_value_type(signature.args[2])
        )
        builder.store(arguments[2], address, align=8)

    return types.void(array, types.intp, vector), emit


def _make_prefetch_emitter(locality: int) -> Emitter:
    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> None:
        address = _emit_address(context, builder, signature, arguments, ir.IntType(8))
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(locality), int32(1)])  # a read of data

    return emit


@intrinsic
def prefetch(_: object, array: types.Array, index: types.Integer) -> Lowering:
    """Prefetch the cache line at `index`, which may be outside `array`."""
    return types.void(array, types.intp), _make_prefetch_emitter(3)


@intrinsic
def prefetch_nontemporal(_: object, array: types.Array, index: types.Integer) -> Lowering:
    """Prefetch a cache line that is read once, without evicting others."""
    return types.void(array, types.intp), _make_prefetch_emitter(0)


@intrinsic
def zero_vector(_: object) -> Lowering:
    """Return `LANE_COUNT` zero lanes."""
    return _DEFAULT_VECTOR_TYPE(), _emit_zeros


@intrinsic
def zero_vector_like(_: object, like: types.UniTuple) -> Lowering:
    """Return `len(like)` zero lanes."""
    return VectorType(like.count)(like), _emit_zeros


def emit_broadcast(builder: ir.IRBuilder, vector_type: ir.VectorType, number: ir.Value) -> ir.Value:
    """Within an emitter, return a vector with `number` in every lane."""
    int32 = ir.IntType(32)
    vector = builder.insert_element(vector_type(ir.Undefined), number, int32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(int32, vector_type.count)(None))


@intrinsic
def broadcast_like(_: object, number: types.Float, like: types.UniTuple) -> Lowering:
    """Return `len(like)` lanes that each hold `number`."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        return emit_broadcast(builder, context.get_value_type(signature.return_type), arguments[0])

    return VectorType(like.count)(types.float64, like), emit


@intrinsic
def get_first_lane(_: object, vector: VectorType) -> Lowering:
    """Return lane 0 of `vector`."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.extract_element(arguments[0], ir.IntType(32)(0))

    return types.float64(vector), emit


@intrinsic
def add_scaled(_: object, total: VectorType, factor: types.Float, vector: VectorType) -> Lowering:
    """Return total + factor * vector."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        vector_type = context.get_value_type(signature.return_type)
        factors = emit_broadcast(builder, vector_type, arguments[1])
        multiply_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector_type, [vector_type] * 3),
            f"llvm.fmuladd.v{vector_type.count}f64",
        )
        return builder.call(multiply_add, [factors, arguments[2], arguments[0]])

    return total(total, types.float64, vector), emit


@intrinsic
def multiply_lanes(_: object, left: VectorType, right: VectorType) -> Lowering:
    """Return the elementwise product of two vectors."""
    return left(left, left), lambda _, builder, __, arguments: builder.fmul(*arguments)


@intrinsic
def sum_lanes(_: object, vector: VectorType) -> Lowering:
    """Return the sum of the lanes, whose count must be a multiple of `LANE_COUNT`."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        int32, value = ir.IntType(32), arguments[0]
        mask_type = ir.VectorType(int32, LANE_COUNT)
        blocks = (
            mask_type([*range(start, start + LANE_COUNT)])
            for start in range(0, vector.count, LANE_COUNT)
        )
        total = reduce(
            builder.fadd, [builder.shuffle_vector(value, value, block) for block in blocks]
        )
        for stride in (4, 2, 1):
            permutation = mask_type([lane ^ stride for lane in range(LANE_COUNT)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, permutation))
        return builder.extract_element(total, int32(0))

    return types.float64(vector), emit


@intrinsic
def has_nonzero_lane(_: object, vector: VectorType) -> Lowering:
    """Return whether some lane is not zero."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        differs = builder.fcmp_unordered(
            "!=", arguments[0], context.get_value_type(signature.args[0])(None)
        )
        mask = builder.bitcast(differs, ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(_DEFAULT_VECTOR_TYPE), emit


@inline_kernel
def accumulate_gram(
    rows: Floats, weights: Floats, row_count: int, gram: Floats, offset: int
) -> None:
    """Add the sum of weights[r] * outer(rows[r], rows[r]) over r < `row_count` to `gram`.

    `rows` is (n, width), and the (width, width) matrix starts at flat index `offset`. Blocks below
    the diagonal are not written; `symmetrize_gram` fills them.
    """
    width = rows.shape[1]
    for first_row in range(0, width, LANE_COUNT):
        for first_column in range(first_row, width, LANE_COUNT):
            g0 = g1 = g2 = g3 = g4 = g5 = g6 = g7 = zero_vector()
            for row in range(row_count):
                weighted = add_scaled(
                    zero_vector(), weights[row], load_vector(rows, row * width + first_column)
                )
                g0 = add_scaled(g0, rows[row, first_row], weighted)
                g1 = add_scaled(g1, rows[row, first_row + 1], weighted)
                g2 = add_scaled(g2, rows[row, first_row + 2], weighted)
                g3 = add_scaled(g3, rows[row, first_row + 3], weighted)
                g4 = add_scaled(g4, rows[row, first_row + 4], weighted)
                g5 = add_scaled(g5, rows[row, first_row + 5], weighted)
                g6 = add_scaled(g6, rows[row, first_row + 6], weighted)
                g7 = add_scaled(g7, rows[row, first_row + 7], weighted)
            index = offset + first_row * width + first_column
            for gram_row in (g0, g1, g2, g3, g4, g5, g6, g7):
                store_vector(gram, index, add_scaled(load_vector(gram, index), 1.0, gram_row))
                index += width


def compute_column_max_abs(table: Floats) -> Floats:
    """Return the largest absolute value of each column of `table`, (n, d), as (d,)."""
    width, blocked_count = table.shape[1], len(table) // 64 * 64
    # NumPy reduces narrow rows slowly, so 64 rows are viewed as one.
    blocks = table[:blocked_count].reshape(-1, 64 * width)
    maxima = np.maximum(blocks.max(axis=0, initial=0.0), -blocks.min(axis=0, initial=0.0))
    return np.vstack([maxima.reshape(64, width), np.abs(table[blocked_count:])]).max(axis=0)


def symmetrize_gram(gram: Floats, count: int) -> Floats:
    """Return the symmetric (..., count, count) part of sums from `accumulate_gram`."""
    if count > LANE_COUNT:
        _mirror_upper_triangle(gram.reshape(-1, *gram.shape[-2:]))
    return gram[..., :count, :count]


@kernel
def _mirror_upper_triangle(matrices: Floats) -> None:
    for matrix in matrices:
        for row in range(len(matrix)):
            for column in range(row):
                matrix[row, column] = matrix[column, row]
