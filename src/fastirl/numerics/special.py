"""exp and log for kernels. Unlike calls to the C library, loops over these vectorize.

exp(x) = 2^k exp(r), where x = k log(2) + r and |r| <= log(2) / 2, with a Taylor series for exp(r).
log(x) = k log(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^k m and sqrt(1/2) <= m < sqrt(2).
Both are accurate to a few units in the last place.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types

from fastirl.numerics.jit import inline_kernel
from fastirl.numerics.simd import Lowering, intrinsic

_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it leaves the nearest integer in the lowest bits
_LOG2_HIGH = 0.6931471803691238  # its product with any exponent is exact
_LOG2_LOW = 1.9082149292705877e-10
_EXP_COEFFICIENTS = np.array([1 / math.factorial(power) for power in range(13, -1, -1)])
_ATANH_COEFFICIENTS = np.array([2 / power for power in range(21, 0, -2)])
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@intrinsic
def _bitcast_to_int(_: object, value: types.Float) -> Lowering:
    return types.int64(types.float64), lambda _, builder, __, arguments: builder.bitcast(
        arguments[0], ir.IntType(64)
    )


@intrinsic
def _bitcast_to_float(_: object, bits: types.Integer) -> Lowering:
    return types.float64(types.int64), lambda _, builder, __, arguments: builder.bitcast(
        arguments[0], ir.DoubleType()
    )


@inline_kernel
def exp_nonpositive(x: float) -> float:
    """Return exp(x) for x <= 0, -inf included. Results below 1e-304 become 0."""
    shifted = x * 1.4426950408889634 + _ROUNDING_SHIFT
    exponent = shifted - _ROUNDING_SHIFT
    remainder = x - exponent * _LOG2_HIGH - exponent * _LOG2_LOW
    series = 0.0
    for term in range(14):
        series = series * remainder + _EXP_COEFFICIENTS[term]
    return (
        0.0 if x < -700.0 else series * _bitcast_to_float((_bitcast_to_int(shifted) + 1023) << 52)
    )


@inline_kernel
def log_positive(x: float) -> float:
    """Return log(x) for a finite x above 1e-307."""
    exponent = (_bitcast_to_int(x) - _SQRT_HALF_BITS) >> 52
    mantissa = _bitcast_to_float(_bitcast_to_int(x) - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for term in range(11):
        series = series * (ratio * ratio) + _ATANH_COEFFICIENTS[term]
    return np.int32(exponent) * math.log(2.0) + ratio * series
