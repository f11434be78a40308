"""The vector exp and log against NumPy."""

import numpy as np
from numpy.testing import assert_allclose

from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import LANE_COUNT, load_vector, store_vector
from fastirl.numerics.simd_math import exp_lanes, log_lanes


@kernel
def apply_exp_and_log(exponents, numbers):
    for index in range(0, len(exponents), LANE_COUNT):
        store_vector(exponents, index, exp_lanes(load_vector(exponents, index)))
        store_vector(numbers, index, log_lanes(load_vector(numbers, index)))


def test_exp_and_log_are_accurate_over_their_ranges():
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.uniform(-707, 708, 4000), rng.normal(0, 1e-3, 4000), [0] * 8])
    numbers = np.exp(exponents)
    actual_exps, actual_logs = exponents.copy(), numbers.copy()
    apply_exp_and_log(actual_exps, actual_logs)
    assert_allclose(actual_exps, numbers, rtol=1e-15)
    assert_allclose(actual_logs, np.log(numbers), rtol=1e-15)


def test_exp_saturates_outside_its_range():
    exponents = np.array([-np.inf, -1e30, -709, 710, 1e30, np.inf, np.nan, 0])
    apply_exp_and_log(exponents, np.ones(8))
    np.testing.assert_array_equal(exponents, [0, 0, 0, np.inf, np.inf, np.inf, np.nan, 1])
