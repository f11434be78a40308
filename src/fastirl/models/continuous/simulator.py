"""The user's `step`, `features` and `terminal` functions, with validation of every output."""

import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.feature_functions import (
    FeatureFunction,
    accepts_arguments,
    infer_names,
    tabulate_features,
    validate_names,
)
from fastirl.data.vectors import format_vector
from fastirl.models.continuous.noise import StratifiedGenerator
from fastirl.utils.arrays import Array, Bools, Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError


class Transitions(NamedTuple):
    """Next states, (..., dim), and whether each one ends the episode, (...)."""

    states: Floats
    is_terminated: Bools


type StepFunction = Callable[[Floats, Array, np.random.Generator], ArrayLike | Transitions]
type TerminalFunction = Callable[[Floats], ArrayLike]

# Smaller batches are padded, so that the generator can identify the row axis by its length.
_MIN_BATCH_ROWS = 67
_FINITE_DOMAIN = (
    "within the bounds, edges included, and wherever `step` leads: correct it, or narrow the "
    "bounds and clip the states in `step`"
)


def flatten_state_actions(states: Floats, actions: Array) -> tuple[Floats, Array]:
    """Return (m * B, dim) states and (m * B, k) actions, from (m, dim) and (m, B, k) arrays."""
    return np.repeat(states, actions.shape[1], axis=0), actions.reshape(-1, actions.shape[2])


class Simulator:
    """The user's functions. The constructor calls them on sample points to classify the noise."""

    def __init__(
        self,
        step: StepFunction,
        features: FeatureFunction,
        terminal: TerminalFunction | None,
        names: Iterable[str] | None,
        states: Floats,
        actions: Array,
    ) -> None:
        _check_signature(step, "step", "states, actions, rng")
        _check_signature(features, "features", "states, actions")
        if terminal is not None:
            _check_signature(terminal, "terminal", "states")
        self.step, self.features, self.terminal = step, features, terminal
        self.can_terminate = terminal is not None or isinstance(
            step(states.copy(), actions.copy(), np.random.default_rng(0)), Transitions
        )
        self.names = (
            infer_names(features, states, actions) if names is None else validate_names(names)
        )
        self.has_explicit_names, self._sample_points = names is not None, (states, actions)
        self.compute_features(states, actions)
        counting_rng = StratifiedGenerator([0], 0, 2, len(states), 0)
        self.simulate_step(states, actions, counting_rng)
        self.normal_count = counting_rng.normal_count
        generators = [
            StratifiedGenerator([0], 0, 2, len(states), self.normal_count) for _ in range(2)
        ]
        first, second = (self.simulate_step(states, actions, rng).states for rng in generators)
        differs = ~np.isclose(first, second)
        if differs.any():
            location = _format_state_action(states, actions, find_first_true(differs))
            raise InputError(
                f"step returned two different results for {location} with the same generator. "
                "Draw all noise from its `rng` argument, and keep no state."
            )
        self.has_non_gaussian_noise = generators[0].has_non_gaussian_noise
        if self.has_non_gaussian_noise:
            self._check_independent_noise(states, actions)

    def with_features(self, features: FeatureFunction) -> Simulator:
        """Return this simulator with other `features`."""
        return Simulator(self.step, features, self.terminal, None, *self._sample_points)

    def get_draw_count(self, refinement: float) -> int:
        """Return the calls to `step` per transition; `refinement` is 1 at mesh level 0."""
        if not (self.normal_count or self.has_non_gaussian_noise):
            return 1
        if self.can_terminate:  # the integrand is then discontinuous
            return 2 * max(round(8 * refinement**3), self.normal_count)
        return 2 * round(
            refinement
            * max(8 * refinement if self.has_non_gaussian_noise else 3, self.normal_count)
        )

    def simulate_step(
        self, states: Floats, actions: Array, rng: np.random.Generator
    ) -> Transitions:
        """Return one transition for each row. `step` receives copies, which it may modify."""
        output, is_terminated = self.step(states.copy(), actions.copy(), rng), False
        if isinstance(output, Transitions):
            output, is_terminated = output
        next_states = _validate_next_states(output, states, actions)
        return Transitions(next_states, self.find_terminal(next_states) | is_terminated)

    def find_terminal(self, states: Floats) -> Bools:
        """Return whether `terminal` holds for each of the (m, dim) `states`."""
        if self.terminal is None or not len(states):
            return np.zeros(len(states), bool)
        output = np.asarray(self.terminal(states.copy()))
        if output.dtype != bool or output.shape not in ((len(states),), (len(states), 1)):
            raise InputError(
                f"terminal returned {output.dtype} values of shape {output.shape} for "
                f"{len(states)} states. It must return one boolean per row, as "
                "`lambda states: states[:, 0] > 1` does."
            )
        return output.ravel()

    def sample_transitions(
        self, states: Floats, actions: Array, draw_count: int, seed: list[int]
    ) -> Transitions:
        """Return equally likely transitions, (m * B, draw_count), for (m, B, k) `actions`."""
        if not self.has_non_gaussian_noise:
            return self._sample_stratified(
                *flatten_state_actions(states, actions), draw_count, seed
            )
        # Use common random numbers across a state's actions, or noise would bias their advantages.
        draws = [
            self._sample_stratified(states, column, draw_count, seed)
            for column in actions.swapaxes(0, 1)
        ]
        next_states, is_terminated = (np.stack(part, axis=1) for part in zip(*draws, strict=True))
        return Transitions(
            next_states.reshape(-1, draw_count, states.shape[1]),
            is_terminated.reshape(-1, draw_count),
        )

    def _check_independent_noise(self, states: Floats, actions: Array) -> None:
        """Raise `InputError` if two copies of a row always receive the same noise."""
        duplicated = np.vstack([states, states]), np.vstack([actions, actions])
        next_states = [
            self.simulate_step(*duplicated, np.random.default_rng(seed)).states for seed in range(4)
        ]
        outcomes = np.reshape(next_states, (4, 2, *states.shape))
        is_equal = np.isclose(outcomes[:, 0], outcomes[:, 1]).all(axis=(0, 1))
        is_shared = is_equal & ~np.isclose(outcomes[:, 0], outcomes[0, 0]).all(axis=0)
        if is_shared.any():
            location = _format_state_action(states, actions, find_first_true(np.asarray(is_shared)))
            raise InputError(
                f"step gives {location} the same noise as every other row. Draw for each row, as "
                "rng.normal(0, 0.1, size=states.shape) does."
            )

    def _sample_stratified(
        self, states: Floats, actions: Array, draw_count: int, seed: list[int]
    ) -> Transitions:
        """Return (m, draw_count) transitions, with one call to `step` per draw."""
        row_count = len(states)
        if row_count < _MIN_BATCH_ROWS and draw_count > 1:
            padded = np.arange(_MIN_BATCH_ROWS) % row_count
            states, actions = states[padded], actions[padded]
        draws = np.empty((row_count, draw_count, states.shape[1]))
        is_terminated = np.empty((row_count, draw_count), bool)
        for index in range(draw_count):
            rng = StratifiedGenerator(
                seed, index, max(draw_count, 2), len(states), self.normal_count
            )
            draws[:, index], is_terminated[:, index] = (
                part[:row_count] for part in self.simulate_step(states, actions, rng)
            )
            if draw_count == 1 and (rng.normal_count or rng.has_non_gaussian_noise):
                raise InputError(
                    "step draws noise for some batches of states and not for others. Draw it in "
                    "every call, for every row, and multiply it by 0 where there is none."
                )
        return Transitions(draws, is_terminated)

    def compute_features(self, states: Floats, actions: Array) -> Floats:
        """Return the features, (m, d), of (m, dim) `states` and (m, k) `actions`."""
        table = tabulate_features(self.features, self.names, states, actions, _FINITE_DOMAIN)
        return np.ascontiguousarray(table.T)


def _check_signature(function: Callable[..., object], name: str, arguments: str) -> None:
    """Raise `InputError` unless `function` accepts the positional `arguments`."""
    if not accepts_arguments(function, len(arguments.split()), follow_wrapped=False):
        description = f"is a {type(function).__name__}"
        if callable(function):
            description = f"takes {inspect.signature(function, follow_wrapped=False)}"
        raise InputError(
            f"{name} {description}. Give a function {name}({arguments}) of arrays with one row "
            "for each state."
        )


def _validate_next_states(output: ArrayLike, states: Floats, actions: Array) -> Floats:
    """Return the `output` of `step` as a finite array with the shape of `states`."""
    output = validate_numeric(output, "The result of step")
    if output.shape == (len(states),) and states.shape[1] == 1:
        output = output[:, None]
    if output.shape != states.shape:
        raise InputError(
            f"step returned shape {output.shape} for {len(states)} rows, the first of them "
            f"{_format_state_action(states, actions, (0,))}. It must return {states.shape}: one "
            "row per state."
        )
    if not np.isfinite(output).all():
        row = find_first_true(~np.isfinite(output))
        raise InputError(
            f"step returned {format_vector(output[row[0]])} for "
            f"{_format_state_action(states, actions, row)}. It must be finite {_FINITE_DOMAIN}."
        )
    return output.astype(float, copy=False)


def _format_state_action(states: Floats, actions: Array, index: tuple[int, ...]) -> str:
    return f"state {format_vector(states[index[0]])} and action {format_vector(actions[index[0]])}"
