"""The backward recursion that evaluates quadratic features under a policy, one per SIMD lane.

Each step computes Q = F + A' V A, and then V = [I; K]' Q [I; K] for the gain K. A form is a padded
square matrix whose entries are vectors of features, so that products need no transposes. Only
one triangle of a symmetric form is computed.
"""

import numpy as np

from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    aligned_zeros,
    load_vector,
    store_vector,
    zero_vector,
)
from fastirl.utils.arrays import Floats

# Products are computed in square tiles of this size, which fit in the registers.
_TILE_SIZE = 3


def evaluate_quadratic_features(
    transitions: Floats,
    gains: Floats,
    covariance_factors: Floats,
    features: Floats,
    successor_features: Floats,
) -> tuple[Floats, Floats]:
    """Fill `successor_features`, (T + 1 or 1, k, d, k), backward from its last entry.

    `transitions` is (T or 1, k, p), `gains` is (T, m, k), `covariance_factors` is (T, m, m), and
    `features` is (T or 1, p, d, p). Return the whitened control rows of each feature's Q: the
    linear terms, (T, m, k, d), and the quadratic terms, (T, m, m, d).
    """
    (step_count, m, k), feature_count = gains.shape, features.shape[2]
    padded_size = -(-(k + m) // _TILE_SIZE) * _TILE_SIZE
    padded = np.zeros((len(transitions), k, padded_size))
    padded[:, :, : k + m] = transitions
    terms = np.empty((step_count, m, k, feature_count)), np.empty((step_count, m, m, feature_count))
    arrays = map(np.ascontiguousarray, (gains, covariance_factors, features))
    _run_backward_sweep(
        padded,
        *arrays,
        successor_features,
        *terms,
        *aligned_zeros(3, padded_size, padded_size, LANE_COUNT),
    )
    return terms


@kernel
def _run_backward_sweep(
    transitions: Floats,
    gains: Floats,
    covariance_factors: Floats,
    features: Floats,
    successor_features: Floats,
    linear_terms: Floats,
    quadratic_terms: Floats,
    feature_forms: Floats,
    partial: Floats,
    q: Floats,
) -> None:
    """Run the recursion. The state block of `q` holds the next step's value."""
    step_count, m, k = gains.shape
    for first_feature in range(0, features.shape[2], LANE_COUNT):
        _gather_forms(successor_features[-1], first_feature, q)
        for t in range(step_count - 1, -1, -1):
            if t == step_count - 1 or len(features) > 1:
                _gather_forms(features[min(t, len(features) - 1)], first_feature, feature_forms)
            transition = transitions[min(t, len(transitions) - 1)]
            _multiply_tiles(transition, q, partial, feature_forms, False)
            _multiply_tiles(transition, partial, q, feature_forms, True)
            _substitute_gain(gains[t], q, partial)
            _write_whitened_rows(
                covariance_factors[t], partial, 2.0, linear_terms[t], first_feature
            )
            for u in range(m):
                for v in range(m):
                    entry = zero_vector()
                    for w in range(m):
                        entry = add_scaled(
                            entry,
                            covariance_factors[t, w, v],
                            load_vector(q, _get_flat_index(q, k + u, k + w)),
                        )
                    store_vector(partial, _get_flat_index(partial, u, v), entry)
            _write_whitened_rows(
                covariance_factors[t], partial, 1.0, quadratic_terms[t], first_feature
            )
            if t == 0 or len(successor_features) > 1:
                for i in range(k):
                    for lane in range(min(LANE_COUNT, successor_features.shape[2] - first_feature)):
                        for j in range(k):
                            successor_features[t, i, first_feature + lane, j] = q[i, j, lane]


@inline_kernel
def _get_flat_index(form: Floats, row: int, column: int) -> int:
    return (row * len(form) + column) * LANE_COUNT


@inline_kernel
def _gather_forms(forms: Floats, first_feature: int, form: Floats) -> None:
    """Copy one lane-width of features from (p, d, p) `forms` into `form`."""
    for i in range(len(forms)):
        for j in range(len(forms)):
            store_vector(form, _get_flat_index(form, i, j), zero_vector())
            for lane in range(min(LANE_COUNT, forms.shape[1] - first_feature)):
                form[i, j, lane] = forms[i, first_feature + lane, j]


@inline_kernel
def _multiply_tiles(
    transition: Floats, form: Floats, out: Floats, feature_forms: Floats, is_final: bool
) -> None:
    """Write transition' form' for the state rows; if `is_final`, all rows plus `feature_forms`."""
    k, padded_size = transition.shape
    for i in range(0, padded_size, _TILE_SIZE):
        for j in range(0, i + 1 if is_final else k, _TILE_SIZE):
            a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = zero_vector()
            for r in range(k):
                x, y = (
                    load_vector(form, _get_flat_index(form, j, r)),
                    load_vector(form, _get_flat_index(form, j + 1, r)),
                )
                z = load_vector(form, _get_flat_index(form, j + 2, r))
                a, b, c = transition[r, i], transition[r, i + 1], transition[r, i + 2]
                a0, a1, a2 = add_scaled(a0, a, x), add_scaled(a1, a, y), add_scaled(a2, a, z)
                b0, b1, b2 = add_scaled(b0, b, x), add_scaled(b1, b, y), add_scaled(b2, b, z)
                c0, c1, c2 = add_scaled(c0, c, x), add_scaled(c1, c, y), add_scaled(c2, c, z)
            _store_entry(out, i, j, a0, feature_forms, is_final)
            _store_entry(out, i, j + 1, a1, feature_forms, is_final)
            _store_entry(out, i, j + 2, a2, feature_forms, is_final)
            _store_entry(out, i + 1, j, b0, feature_forms, is_final)
            _store_entry(out, i + 1, j + 1, b1, feature_forms, is_final)
            _store_entry(out, i + 1, j + 2, b2, feature_forms, is_final)
            _store_entry(out, i + 2, j, c0, feature_forms, is_final)
            _store_entry(out, i + 2, j + 1, c1, feature_forms, is_final)
            _store_entry(out, i + 2, j + 2, c2, feature_forms, is_final)


@inline_kernel
def _store_entry(
    out: Floats, i: int, j: int, entry: Floats, feature_forms: Floats, is_final: bool
) -> None:
    """Store `entry`; if `is_final`, add `feature_forms` and mirror it across the diagonal."""
    if is_final:
        entry = add_scaled(
            entry, 1.0, load_vector(feature_forms, _get_flat_index(feature_forms, i, j))
        )
        store_vector(out, _get_flat_index(out, j, i), entry)
    store_vector(out, _get_flat_index(out, i, j), entry)


@inline_kernel
def _substitute_gain(gain: Floats, q: Floats, half_gradient: Floats) -> None:
    """Write half of dQ/du at the mean control to `half_gradient`, and the value to `q`."""
    m, k = gain.shape
    for u in range(m):
        for j in range(k):
            entry = load_vector(q, _get_flat_index(q, k + u, j))
            for v in range(m):
                entry = add_scaled(
                    entry, gain[v, j], load_vector(q, _get_flat_index(q, k + u, k + v))
                )
            store_vector(half_gradient, _get_flat_index(half_gradient, u, j), entry)
    for i in range(k):
        for j in range(i + 1):
            entry, other = load_vector(q, _get_flat_index(q, i, j)), zero_vector()
            for u in range(m):
                entry = add_scaled(
                    entry,
                    gain[u, i],
                    load_vector(half_gradient, _get_flat_index(half_gradient, u, j)),
                )
                other = add_scaled(other, gain[u, j], load_vector(q, _get_flat_index(q, k + u, i)))
            entry = add_scaled(entry, 1.0, other)
            store_vector(q, _get_flat_index(q, i, j), entry)
            store_vector(q, _get_flat_index(q, j, i), entry)


@inline_kernel
def _write_whitened_rows(
    covariance_factor: Floats, rows: Floats, factor: float, out: Floats, first_feature: int
) -> None:
    """Write factor * covariance_factor' rows to `out`. The last of `rows` is scratch space."""
    m, column_count, feature_count = out.shape
    for u in range(m):
        for j in range(column_count):
            entry = zero_vector()
            for v in range(m):
                entry = add_scaled(
                    entry,
                    factor * covariance_factor[v, u],
                    load_vector(rows, _get_flat_index(rows, v, j)),
                )
            if first_feature + LANE_COUNT <= feature_count:
                store_vector(out, (u * column_count + j) * feature_count + first_feature, entry)
            else:
                store_vector(rows, _get_flat_index(rows, len(rows) - 1, 0), entry)
                for lane in range(feature_count - first_feature):
                    out[u, j, first_feature + lane] = rows[-1, 0, lane]
