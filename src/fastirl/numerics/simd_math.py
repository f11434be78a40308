"""Arithmetic operators, masks, `exp` and `log` for the vectors of `simd`.

Importing this module lets a kernel apply +, -, * and / to two vectors of one width, or to a vector
and a float. A mask is an integer whose bit i belongs to lane i.
"""

import math
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, type_callable

from fastirl.numerics.simd import Emitter, Lowering, VectorType, emit_broadcast, intrinsic

# log(2) in two parts, of which the first has so few bits that its integer multiples are exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds to an integer, which the low bits of the sum then hold.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_CONTRACT = ("contract",)


def _make_emitter(function: Callable[..., ir.Value]) -> Emitter:
    """Return the emitter of `function(builder, *arguments)`."""
    return lambda _, builder, __, arguments: function(builder, *arguments)


def _register_operator(instruction: str, *functions: Callable[..., object]) -> None:
    """Compile each of `functions` to the LLVM `instruction`."""

    def infer_type(left: types.Type, right: types.Type) -> VectorType | None:
        vector, other = (left, right) if isinstance(left, VectorType) else (right, left)
        is_supported = isinstance(vector, VectorType) and other in (vector, types.float64)
        return vector if is_supported else None

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        vector_type = context.get_value_type(signature.return_type)
        operands = (
            value if isinstance(kind, VectorType) else emit_broadcast(builder, vector_type, value)
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, instruction)(*operands, flags=_CONTRACT)

    for function in functions:
        type_callable(function)(lambda _: infer_type)
        lower_builtin(function, VectorType, VectorType)(emit)
        lower_builtin(function, VectorType, types.float64)(emit)
        lower_builtin(function, types.float64, VectorType)(emit)


_register_operator("fadd", operator.add, operator.iadd)
_register_operator("fsub", operator.sub, operator.isub)
_register_operator("fmul", operator.mul, operator.imul)
_register_operator("fdiv", operator.truediv)


@intrinsic
def find_greater_lanes(_: object, left: VectorType, right: VectorType) -> Lowering:
    """Return the mask of the lanes in which left > right; a NaN compares as false."""

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        is_greater = builder.fcmp_ordered(">", first, second)
        return builder.zext(builder.bitcast(is_greater, ir.IntType(left.count)), ir.IntType(64))

    return types.int64(left, left), _make_emitter(emit)


@intrinsic
def select_by_mask(
    _: object, mask: types.Integer, if_set: VectorType, if_clear: VectorType
) -> Lowering:
    """Return `if_set` in the lanes of `mask`, and `if_clear` in the others."""

    def emit(builder: ir.IRBuilder, bits: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
        bits = builder.trunc(bits, ir.IntType(if_set.count))
        condition = builder.bitcast(bits, ir.VectorType(ir.IntType(1), if_set.count))
        return builder.select(condition, first, second)

    return if_set(types.int64, if_set, if_set), _make_emitter(emit)


@intrinsic
def max_lanes(_: object, left: VectorType, right: VectorType) -> Lowering:
    """Return the elementwise maximum; `right` where either is NaN."""

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", first, second), first, second)

    return left(left, left), _make_emitter(emit)


def _emit_polynomial(
    builder: ir.IRBuilder, x: ir.Instruction, coefficients: list[float]
) -> ir.Value:
    """Return the sum of coefficients[k] * x**k, by Horner's method."""
    total = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        product = builder.fmul(total, x, flags=_CONTRACT)
        total = builder.fadd(product, x.type(coefficient), flags=_CONTRACT)
    return total


@intrinsic
def exp_lanes(_: object, vector: VectorType) -> Lowering:
    """Return exp(vector) to a few ulps; 0 below -708, and infinity above 709.

    With x = n log(2) + r and |r| <= log(2) / 2, it is 2**n times a Taylor polynomial in r.
    """

    def emit(builder: ir.IRBuilder, x: ir.Instruction) -> ir.Value:
        real, integer = x.type, ir.VectorType(ir.IntType(64), vector.count)
        shifted = builder.fadd(builder.fmul(x, real(1 / math.log(2))), real(_ROUNDING_SHIFT))
        exponent, remainder = builder.fsub(shifted, real(_ROUNDING_SHIFT)), x
        for part in (_LOG_2_HIGH, _LOG_2_LOW):
            product = builder.fmul(exponent, real(part), flags=_CONTRACT)
            remainder = builder.fsub(remainder, product, flags=_CONTRACT)
        series = _emit_polynomial(builder, remainder, [1 / math.factorial(k) for k in range(13)])
        biased = builder.add(builder.bitcast(shifted, integer), integer(_EXPONENT_BIAS))
        power = builder.bitcast(builder.shl(biased, integer(_MANTISSA_BITS)), real)
        result = builder.fmul(series, power)
        result = builder.select(builder.fcmp_ordered("<", x, real(-708.0)), real(0.0), result)
        return builder.select(builder.fcmp_ordered(">", x, real(709.0)), real(math.inf), result)

    return vector(vector), _make_emitter(emit)


@intrinsic
def log_lanes(_: object, vector: VectorType) -> Lowering:
    """Return log(vector) to a few ulps, for positive, finite and normal lanes.

    With x = 2**n m and m between sqrt(1/2) and sqrt(2), it is n log(2) + 2 atanh((m-1) / (m+1)).
    """

    def emit(builder: ir.IRBuilder, x: ir.Instruction) -> ir.Value:
        real, integer = x.type, ir.VectorType(ir.IntType(64), vector.count)
        bits, shift = builder.bitcast(x, integer), integer(_MANTISSA_BITS)
        exponent = builder.ashr(builder.sub(bits, integer(_SQRT_HALF_BITS)), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), real)
        ratio = builder.fdiv(builder.fsub(mantissa, real(1.0)), builder.fadd(mantissa, real(1.0)))
        coefficients = [2 / (2 * k + 1) for k in range(10)]
        series = _emit_polynomial(builder, builder.fmul(ratio, ratio), coefficients)
        # AVX2 converts only 32-bit integers to floats.
        exponent = builder.trunc(exponent, ir.VectorType(ir.IntType(32), vector.count))
        scaled = builder.fmul(builder.sitofp(exponent, real), real(math.log(2)))
        return builder.fadd(scaled, builder.fmul(ratio, series))

    return vector(vector), _make_emitter(emit)
