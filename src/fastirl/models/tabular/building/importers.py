"""Specs from the models of Gymnasium, seals, QuantEcon and pymdptoolbox, by duck typing."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.mdp.reachability import find_reachable_nodes
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.building.arrays import validate_horizon
from fastirl.models.tabular.building.assembly import assemble_spec, build_allowed_mask
from fastirl.models.tabular.building.environments import (
    apply_reward_wrappers,
    check_not_overridden,
    read_seals_start,
    read_seals_termination,
)
from fastirl.models.tabular.options import FeatureSource, ImportOptions, check_option_names
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries
from fastirl.utils.arrays import Array, Bools, Floats, find_first_true, validate_numeric
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.environments import get_discrete_values
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels, to_python_label
from fastirl.utils.typing import Label


def build_from_gymnasium(
    env: object, features: FeatureSource | None, options: ImportOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_gymnasium` documents."""
    base_env, table = _read_gymnasium_table(env)
    states = _order_keys(table, base_env, "observation_space")
    actions = _order_keys((key for row in table.values() for key in row), base_env, "action_space")
    state_indices = {state: index for index, state in enumerate(states)}
    entries = [
        (row, probability, state_indices.get(next_state, -1), reward, is_terminated)
        for row, (state, action) in enumerate(product(states, actions))
        for probability, next_state, reward, is_terminated in table[state].get(action, ())
        if probability != 0
    ]
    rows, probabilities, next_states, rewards, flags = map(np.array, zip(*entries, strict=True))
    if next_states.min() < 0:
        state, action = divmod(rows[next_states.argmin()], len(actions))
        raise InputError(
            f"env.unwrapped.P[{states[state]!r}][{actions[action]!r}] leads to a state that is not "
            "a key of P. Add that state to P, with no actions if it is terminal."
        )
    start = getattr(base_env, "initial_state_distrib", None)
    rewards = apply_reward_wrappers(env, rewards.astype(float))
    transitions = TransitionEntries(rows, next_states, probabilities.astype(float), rewards=rewards)
    is_terminal = _infer_terminal_states(
        flags.astype(bool), transitions, states, len(actions), start
    )
    is_listed = np.array([[action in table[state] for action in actions] for state in states])
    options = ImportOptions(start=start, states=states, actions=actions) | options
    return _build_imported_spec(
        transitions,
        is_listed.shape,
        features,
        options,
        is_terminal,
        is_listed | is_terminal[:, None],
    )


def build_from_seals(
    env: Any, features: FeatureSource | None, options: ImportOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_seals` documents."""
    base_env = getattr(env, "unwrapped", env)
    if not hasattr(base_env, "transition_matrix"):
        raise InputError(f"{env} has no transition_matrix. Give one of seals' tabular models.")
    check_not_overridden(base_env, "seals", "transition", "reward", "step", "reset")
    state_count, action_count, _ = base_env.transition_matrix.shape
    shape = state_count, action_count
    transitions = TransitionEntries.from_matrix(base_env.transition_matrix.reshape(-1, state_count))
    rewards = _gather_rewards(base_env.reward_matrix, transitions, shape)
    transitions = transitions._replace(rewards=apply_reward_wrappers(env, rewards))
    is_terminal, horizon = read_seals_termination(base_env)
    options = ImportOptions(horizon=horizon) | options
    if "start" not in options:
        options["start"] = start = read_seals_start(base_env)
        if start[is_terminal].any():
            raise InputError(
                f"The initial state {find_first_true(is_terminal & (start > 0))[0]} is terminal, "
                "but seals allows one action there. Give the environment a non-terminal initial "
                "state."
            )
    return _build_imported_spec(transitions, shape, features, options, is_terminal)


def build_from_quantecon(
    problem: Any, features: FeatureSource | None, options: ImportOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_quantecon` documents."""
    if not all(hasattr(problem, name) for name in ("R", "Q", "beta", "s_indices")):
        raise InputError(f"Give a DiscreteDP, not a {type(problem).__name__}.")
    state_count, rewards = problem.num_states, np.ravel(problem.R).astype(float)
    states = _read_quantecon_labels(problem, "state_values")
    actions = _read_quantecon_labels(problem, "action_values")
    if problem.s_indices is None:
        action_count, pairs = problem.R.shape[1], np.arange(len(rewards))
    else:
        action_count = int(problem.a_indices.max()) + 1 if actions is None else len(actions)
        pairs = problem.s_indices.astype(np.int64) * action_count + problem.a_indices
    entries = TransitionEntries.from_matrix(problem.Q.reshape(-1, state_count))
    transitions = entries._replace(rows=pairs[entries.rows], rewards=rewards[entries.rows])
    is_available = np.zeros((state_count, action_count), bool)
    is_available.flat[pairs] = rewards > -np.inf
    options = ImportOptions(discount=problem.beta, states=states, actions=actions) | options
    return _build_imported_spec(
        transitions, is_available.shape, features, options, is_available=is_available
    )


def build_from_mdptoolbox(
    transitions: object, features: FeatureSource | None, rewards: Any, options: ImportOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_mdptoolbox` documents."""
    matrix, action_count = _stack_action_matrices(transitions, "transitions")
    entries, shape = TransitionEntries.from_matrix(matrix), (matrix.shape[1], action_count)
    if rewards is not None and np.ndim(rewards[0]) == 2:
        reward_matrix, _ = _stack_action_matrices(rewards, "rewards")
        if reward_matrix.shape != matrix.shape:
            raise InputError("rewards by transition must be (A, S, S), as the transitions are.")
        entries = entries._replace(rewards=reward_matrix[entries.rows, entries.next_states])
    elif rewards is not None:
        entries = entries._replace(rewards=_gather_rewards(rewards, entries, shape))
    return _build_imported_spec(entries, shape, features, options)


def _read_gymnasium_table(env: object) -> tuple[object, dict[Label, Mapping[Label, Any]]]:
    """Return the unwrapped environment, and its table `P` as nested dicts."""
    base_env = getattr(env, "unwrapped", None)
    table = getattr(base_env, "P", None)
    if isinstance(env, str):
        raise InputError(f"Give the environment itself: gymnasium.make({env!r}).")
    if table is None:
        raise InputError(
            f"{env} has no table `env.unwrapped.P` of its transitions. Give a toy-text "
            "environment, or estimate the transitions from its episodes with "
            "Tabular.from_demonstrations."
        )
    if getattr(base_env, "fickle_passenger", False) and getattr(base_env, "fickle_probability", 1):
        raise InputError(
            "The fickle passenger's change of destination is not in this environment's table. Make "
            "it with fickle_passenger=False, or use Tabular.from_demonstrations."
        )
    check_not_overridden(base_env, "gymnasium.envs", "step", "reset")
    return base_env, {state: _to_dict(row) for state, row in _to_dict(table).items()}


def _to_dict[Value](table: Mapping[Label, Value] | Sequence[Value]) -> Mapping[Label, Value]:
    """Return a sequence as a dict by index, and a dict unchanged."""
    return table if isinstance(table, Mapping) else dict(enumerate(table))


def _order_keys(keys: Iterable[Label], env: object, space_name: str) -> Sequence[Label]:
    """Return the distinct keys of `env.P`: integers in ascending order, others in table order."""
    labels = [*dict.fromkeys(map(to_python_label, keys))]
    values = get_discrete_values(space := getattr(env, space_name, None))
    if values is not None and (invalid := [label for label in labels if label not in values]):
        raise InputError(
            f"env.unwrapped.P has the key {invalid[0]!r}, which is not in the {space_name} "
            f"{space}. Index P by the values of that space."
        )
    integers = [label for label in labels if type(label) is int]
    return _compact_labels(sorted(integers) if len(integers) == len(labels) else labels)


def _compact_labels(labels: Sequence[Label]) -> Sequence[Label]:
    """Return the labels 0, 1, ... as a range, which `Labels` treats as indices."""
    return range(len(labels)) if labels == [*range(len(labels))] else labels


def _read_quantecon_labels(problem: object, attribute: str) -> Sequence[Label] | None:
    """Return `state_values` or `action_values` as labels. Rows of several values become tuples."""
    values: Array | None = getattr(problem, attribute, None)
    if values is None:
        return None
    rows = values.reshape(len(values), -1).tolist()
    return _compact_labels([row[0] if len(row) == 1 else tuple(row) for row in rows])


def _stack_action_matrices(matrices: Any, name: str) -> tuple[sparse.csr_array, int]:
    """Return the user's (S, S) matrix for each action as one (S*A, S) matrix, and A."""
    blocks = [
        matrix if sparse.issparse(matrix) else validate_numeric(matrix, name) for matrix in matrices
    ]
    shapes = {block.shape for block in blocks}
    if len(shapes) != 1 or blocks[0].ndim != 2 or blocks[0].shape[0] != blocks[0].shape[1]:
        raise InputError(
            f"{name} must hold an (S, S) matrix for each action, but its parts have the shapes "
            f"{sorted(shapes)}. An (S, A, S) array goes to Tabular itself."
        )
    order = np.arange(len(blocks) * blocks[0].shape[0]).reshape(len(blocks), -1).T.ravel()
    stacked = sparse.vstack([sparse.csr_array(block, dtype=float) for block in blocks], "csr")
    return stacked[order], len(blocks)


def _gather_rewards(rewards: object, entries: TransitionEntries, shape: tuple[int, int]) -> Floats:
    """Return the reward of each entry, from an (S,), (S, A) or (S, A, S) array."""
    table, full_shape = validate_numeric(rewards, "rewards"), (*shape, shape[0])
    if not table.ndim or table.shape != full_shape[: table.ndim]:
        raise InputError(f"rewards has shape {table.shape}. Give {shape[:1]} or {shape}.")
    indices = *np.divmod(entries.rows, shape[1]), entries.next_states
    return table[indices[: table.ndim]].astype(float)


def _infer_terminal_states(
    is_terminated: Bools,
    transitions: TransitionEntries,
    states: Sequence[Label],
    action_count: int,
    start: Array | None,
) -> Bools:
    """Return the terminal states, (S,), from the termination flag of each transition.

    Only reachable transitions count: Taxi enters its terminal states without the flag, but only
    from states that no episode reaches.
    """
    sources, next_states = transitions.rows // action_count, transitions.next_states
    is_terminal = np.zeros(len(states), bool)
    is_terminal[next_states[is_terminated]] = True
    offsets = np.searchsorted(sources[~is_terminated], np.arange(len(states) + 1))
    is_reachable = find_reachable_nodes(
        offsets.astype(np.uint32),
        next_states[~is_terminated].astype(np.uint32),
        ~is_terminal if start is None else np.asarray(start) > 0,
    )[0]
    is_ambiguous = is_reachable[sources] & is_terminated & is_reachable[next_states]
    if is_ambiguous.any():
        raise InputError(
            f"Entering state {states[next_states[is_ambiguous][0]]!r} sometimes ends the episode "
            "and sometimes does not. Make the terminating transitions lead to a separate state."
        )
    return is_terminal & ~is_reachable


def _build_imported_spec(
    transitions: TransitionEntries,
    shape: tuple[int, ...],
    features: FeatureSource | None,
    options: ImportOptions,
    is_terminal: Bools | bool = False,
    is_available: Bools | bool = True,
) -> TabularSpec:
    """Return the spec with the library's masks, (S,) and (S, A), combined with the options."""
    check_option_names(options, ImportOptions.__optional_keys__)
    if features is None:
        if transitions.rewards is None:
            raise InputError("The model has no reward. Give `features`, or `rewards`.")
        features = {"reward": "reward"}
    space = MdpSpace(
        horizon=validate_horizon(options.get("horizon")),
        states=Labels.from_names(options.get("states"), shape[0], "states"),
        actions=Labels.from_names(options.get("actions"), shape[1], "actions"),
    )
    columns = StateColumns(
        space,
        validate_column_names(options.get("state", "state")),
        options.get("action", "action"),
        options.get("step", "step"),
    )
    return assemble_spec(
        columns,
        transitions,
        features,
        columns.resolve_terminal(options.get("terminal")) | is_terminal,
        build_allowed_mask(options.get("allowed"), columns) & is_available,
        options,
        names=options.get("names"),
    )[0]
