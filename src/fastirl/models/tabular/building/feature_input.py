"""Conversion of features, in any form that `Tabular` takes, to validated, centered `Features`."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.base.loss import MAX_DENSE_PARAMETERS
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features, check_feature_memory
from fastirl.mdp.layout import CsrTransitions
from fastirl.mdp.space import MdpSpace, reduce_mask_to_shape, validate_finite_table
from fastirl.mdp.transitions import to_scipy_csr, validate_sparse_matrix
from fastirl.models.tabular.options import is_data_frame
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

MAX_FEATURES = 20_000


def can_center_features(dynamics: Dynamics) -> bool:
    """Return whether a constant reward leaves behavior unchanged: it cannot favor continuing."""
    return not dynamics.can_terminate or dynamics.discount == 0 or dynamics.space.horizon == 1


class FeatureInput:
    """The user's features during validation: a `dense_array`, a `sparse_matrix`, or `columns`."""

    def __init__(self, features: Any, names: Iterable[Label] | None, space: MdpSpace) -> None:
        self.space = space
        self.dense_array: Array | None = None
        self.sparse_matrix: sparse.csr_array | None = None
        self.columns: dict[int, Array] = {}
        self.arrival_features: dict[int, Floats | None] = {}
        if is_data_frame(features):
            features = {name: features[name] for name in features.columns}
        if sparse.issparse(features):
            matrix = validate_sparse_matrix(features, "features")
            self.sparse_matrix, count = self._expand_to_pairs(matrix), matrix.shape[1]
        elif isinstance(features, Mapping):
            if names is not None:
                raise InputError("These features already have names. Omit `names`.")
            names, count = list(features), len(features)
            for index, name in enumerate(names):
                self.columns[index] = space.validate_table(features[name], f"Feature {name!r}")
        else:
            self.dense_array = space.validate_table(features, "features", trailing_axis="d")
            count = self.dense_array.shape[3]
        if not 0 < count <= MAX_FEATURES:
            raise InputError(f"There are {count:,} features. Give from 1 to {MAX_FEATURES:,}.")
        if names is None:
            names = [f"x{index}" for index in range(count)]
        names = [names] if isinstance(names, str) else names
        self.names = tuple(map(str, Labels.from_names(names, count, "features")))

    def average_over_next_state(self, names: Iterable[Label], transitions: CsrTransitions) -> None:
        """Replace each named state feature by its expectation over the next state."""
        _, state_count, action_count = self.space.shape
        matrix = to_scipy_csr(transitions, state_count)
        is_entered = np.bincount(transitions.columns, minlength=state_count)[None, :, None] > 0
        for index in {self._resolve_feature_index(name) for name in names}:
            column = self._extract_column(index)
            self.arrival_features[index] = column[0, :, 0].astype(float)
            column = self._validate_finite(column, is_entered, index)
            if (column != column[:1, :, :1]).any():
                raise InputError(
                    f"Feature {self.names[index]!r} is in `on_arrival` but depends on the action "
                    "or the step. An arrival feature must depend on the state alone."
                )
            self.columns[index] = (matrix @ column[0, :, 0]).reshape(-1, state_count, action_count)

    def build_features(self, dynamics: Dynamics) -> tuple[Features, Floats]:
        """Return the features, 0 where not allowed, and their offsets, (T, d), over temperature.

        An offset is subtracted only from a feature that has one sign throughout a step.
        """
        features = self._assemble_features()
        offsets = np.zeros((self.space.shape[0], features.feature_count))
        is_nonzero_at_terminal, marks_terminal = _find_terminal_features(
            features.unpadded_dense, dynamics.is_nonterminal
        )
        self._normalize_dense(features.unpadded_dense, dynamics, offsets)
        if (matrix := features.sparse_matrix) is not None:
            shape = (features.sparse_step_count, *features.state_action_shape)
            rows = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
            steps, states, _ = np.unravel_index(rows, shape)
            is_terminal_entry = ~dynamics.is_nonterminal[states] & (np.abs(matrix.data) > 0)
            is_nonzero_at_terminal[matrix.indices[is_terminal_entry]] = True
            is_used = np.broadcast_to(reduce_mask_to_shape(dynamics.is_allowed, shape), shape)
            matrix.data[~is_used.ravel()[rows]] = 0.0
            if not np.isfinite(matrix.data).all():
                index = matrix.indices[find_first_true(~np.isfinite(matrix.data))]
                column = matrix[:, [index]].toarray().reshape(shape)
                self._validate_finite(column, dynamics.is_allowed, index)
            if can_center_features(dynamics):
                offsets += _center_sparse_features(matrix, steps, is_used.sum(axis=(1, 2)))
            matrix.data = np.divide(matrix.data, dynamics.temperature)
            matrix.eliminate_zeros()

        has_no_effect = marks_terminal | (
            is_nonzero_at_terminal & (features.max_abs_values == 0) & ~offsets.any(axis=0)
        )
        if has_no_effect.any():
            name = self.names[find_first_true(has_no_effect)[0]]
            raise InputError(
                f"Feature {name!r} is non-zero only at terminal states, up to a constant. They "
                "have no decisions, so it would never enter the reward. To evaluate it at the "
                f"next state, pass on_arrival=[{name!r}]."
            )
        return features, offsets / dynamics.temperature

    def _normalize_dense(self, table: Floats, dynamics: Dynamics, offsets: Floats) -> None:
        """Mask, center and scale a (T, S, A, d) table in place, and add to `offsets`."""
        is_used = reduce_mask_to_shape(dynamics.is_allowed, table.shape)
        is_used = np.broadcast_to(is_used, table.shape[:3])
        table[~is_used] = 0.0
        if not np.isfinite(table).all():
            index = find_first_true(~np.isfinite(table))[3]
            self._validate_finite(table[..., index], dynamics.is_allowed, index)
        if can_center_features(dynamics):
            where = True if is_used.all() else is_used[..., None]
            low = table.min(axis=(1, 2), where=where, initial=np.inf)
            high = table.max(axis=(1, 2), where=where, initial=-np.inf)
            nearest_to_zero = np.clip(0.0, low, high)
            np.subtract(table, nearest_to_zero[:, None, None], out=table, where=where)
            offsets += nearest_to_zero
        table /= dynamics.temperature

    def _validate_finite(self, column: Array, is_used: Bools, index: int) -> Array:
        """Return a (T, S, A) feature with 0 where it is unused; raise if it is not finite."""
        return validate_finite_table(column, is_used, self.space, f"Feature {self.names[index]!r}")

    def _expand_to_pairs(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return an (S, d) or (S*A, d) matrix as the latter."""
        _, state_count, action_count = self.space.shape
        if matrix.shape[0] == state_count * action_count:
            return matrix
        if matrix.shape[0] == state_count:
            return matrix[np.repeat(np.arange(state_count), action_count)]
        raise InputError(
            f"features has shape {matrix.shape}. A sparse matrix must have "
            f"{state_count * action_count} rows, with row s * {action_count} + a for state s and "
            "action a, or one for each state."
        )

    def _resolve_feature_index(self, name: Label) -> int:
        """Return the index of an entry of `on_arrival`."""
        if str(name) in self.names:
            return self.names.index(str(name))
        if isinstance(name, bool | np.bool_):
            raise InputError("on_arrival holds True or False. List the features by name instead.")
        if isinstance(name, Integral) and 0 <= int(name) < len(self.names):
            return int(name)
        suggestion = Labels(self.names).format_suggestion(name)
        raise InputError(f"on_arrival names {name!r}, which is not a feature.{suggestion}")

    def _extract_column(self, index: int) -> Array:
        """Move one feature to `columns`, and return it as a (T, S, A) table."""
        if self.dense_array is not None:
            self.columns = dict(enumerate(np.moveaxis(self.dense_array, -1, 0)))
            self.dense_array = None
        if (matrix := self.sparse_matrix) is not None:
            self.columns[index] = matrix[:, [index]].toarray().reshape(1, *self.space.shape[1:])
            matrix.data[matrix.indices == index] = 0.0
        return self.columns[index]

    def _assemble_features(self) -> Features:
        """Return the features, each stored in the dense or the sparse part."""
        pair_shape, count = self.space.shape[1:], len(self.names)
        if (table := self.dense_array) is not None:
            is_wide = count > MAX_DENSE_PARAMETERS and len(table) == 1
            if not (is_wide and _is_mostly_zero(table, pair_shape)):
                return Features.from_arrays(table, None, pair_shape)
            matrix = self._expand_to_pairs(sparse.csr_array(table.reshape(-1, count)).astype(float))
            return Features.from_arrays(np.zeros((1, 1, 1, count)), matrix, pair_shape)
        columns, matrix = dict(self.columns), self.sparse_matrix
        time_varying = [index for index, column in columns.items() if len(column) > 1]
        if matrix is not None or 0 < len(time_varying) < count / 2:
            # Storing these columns in the sparse part keeps the dense part small.
            indices = time_varying if matrix is None else list(columns)
            sparse_columns = {index: columns.pop(index) for index in indices}
            matrix = _add_sparse_columns(matrix, sparse_columns, pair_shape, count)
        shape = np.broadcast_shapes((1, 1, 1), *(column.shape for column in columns.values()))
        features = Features.from_arrays(np.broadcast_to(0.0, (*shape, count)), matrix, pair_shape)
        for index, column in columns.items():
            features.dense[..., index] = column
        return features


def _find_terminal_features(table: Floats, is_nonterminal: Bools) -> tuple[Bools, Bools]:
    """Return which of the d features are nonzero at a terminal state, and which vary only there."""
    if table.shape[1] != len(is_nonterminal) or is_nonterminal.all():
        return np.zeros(table.shape[3], bool), np.zeros(table.shape[3], bool)
    terminal, nonterminal = table[:, ~is_nonterminal], table[:, is_nonterminal]
    # A constant over the nonterminal states must not mask a reward for reaching a goal.
    constant, is_nonzero = nonterminal[0, 0, 0], np.abs(terminal) > 0
    differs = (is_nonzero & (terminal != constant)).any(axis=(0, 1, 2))
    return is_nonzero.any(axis=(0, 1, 2)), differs & (nonterminal == constant).all(axis=(0, 1, 2))


def _is_mostly_zero(table: Array, pair_shape: tuple[int, int]) -> bool:
    """Return whether a (1, S, A or 1, d) table is sparse enough for a CSR matrix to be faster."""
    entry_count = np.count_nonzero(table) * pair_shape[1] // table.shape[2]
    return table.shape[1] == pair_shape[0] and entry_count < table.size / 10


def _add_sparse_columns(
    matrix: sparse.csr_array | None,
    columns: dict[int, Array],
    pair_shape: tuple[int, int],
    feature_count: int,
) -> sparse.csr_array | None:
    """Return `matrix`, (S*A, d), plus the (T or 1, S, A) tables in `columns`."""
    if not columns:
        return matrix
    shape = (max(len(column) for column in columns.values()), *pair_shape)
    check_feature_memory(6 * len(columns) * shape[0] * shape[1] * shape[2])
    block = np.stack([np.broadcast_to(column, shape).ravel() for column in columns.values()], 1)
    selection = sparse.eye_array(feature_count).tocsr()[list(columns)]
    added = sparse.csr_array(block.astype(float)) @ selection
    return added if matrix is None else added + sparse.vstack([matrix] * shape[0], format="csr")


def _center_sparse_features(matrix: sparse.csr_array, steps: Ints, pair_counts: Ints) -> Floats:
    """Center in place each feature that is nonzero at all `pair_counts[t]` pairs of a step t."""
    feature_count, is_nonzero = matrix.shape[1], matrix.data != 0
    keys, values = (steps * feature_count + matrix.indices)[is_nonzero], matrix.data[is_nonzero]
    size = len(pair_counts) * feature_count
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    np.minimum.at(low, keys, values)
    np.maximum.at(high, keys, values)
    is_full = np.bincount(keys, minlength=size) == np.repeat(pair_counts, feature_count)
    offsets = np.where(is_full, np.clip(0.0, low, high), 0.0)
    matrix.data[is_nonzero] -= offsets[keys]
    return offsets.reshape(-1, feature_count)
