"""A solution's policy and reward as functions of observations, for `Policy` and `Reward`.

An agent takes states and actions as users and environments give them, singly or in batches, and
always returns a batch. The caller validates `step`, which is 0 without a horizon.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, TypeIs, override

import numpy as np

from fastirl.data.vectors import validate_points
from fastirl.utils.arrays import Array, Floats, Ints, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

type Conditions = Mapping[str, Label]
"""What is constant within an episode and is not in the state, such as a trait or a destination."""


class Agent(ABC):
    """The behavior at one theta."""

    horizon: int | None
    """The number of decisions; None if behavior does not depend on the step."""

    @abstractmethod
    def is_batch(self, states: object) -> bool:
        """Return whether `states` is a batch of n states, and not a single one."""

    @abstractmethod
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Array:
        """Return n actions: sampled with `rng` or, if that is None, the most probable."""

    @abstractmethod
    def compute_rewards(self, states: object, actions: object, step: int) -> Floats:
        """Return the n rewards, in units of reward."""

    def compute_probabilities(self, states: object, step: int) -> Floats:
        """Return the probability of each of the model's A actions, (n, A)."""
        raise InputError(
            "The actions are continuous, so they have a density and no probabilities. Call the "
            "policy to sample one, or see `fit.solution`."
        )


class VectorAgent(Agent):
    """An agent whose states are vectors of numbers."""

    state_dimension: int
    state_names: tuple[str, ...] | None = None
    """The coordinates' names, by which a data frame, a row of one or a dict is read."""

    @override
    def is_batch(self, states: object) -> bool:
        array = validate_numeric(self._select_columns(states), "state")
        return array.ndim > 1 or (self.state_dimension == 1 and array.size > 1)

    def validate_states(self, states: object) -> Floats:
        """Return one state or several as an (n, state_dimension) array."""
        return validate_points(self._select_columns(states), self.state_dimension, "state")

    def validate_pairs(
        self, states: object, actions: object, action_dimension: int
    ) -> tuple[Floats, Floats]:
        """Return (n, state_dimension) states and (n, action_dimension) actions."""
        return broadcast_pairs(
            self.validate_states(states), validate_points(actions, action_dimension, "action")
        )

    def _select_columns(self, states: Any) -> object:
        """Return `states` in the order of `state_names` if it has any of them, or else as it is."""
        names = self.state_names or ()
        labels = states.keys() if hasattr(states, "keys") else getattr(states, "columns", ())
        if not any(name in labels for name in names):
            return states
        if missing := [name for name in names if name not in labels]:
            raise InputError(f"state has no column {missing[0]!r}. Give all of {list(names)}.")
        columns = [validate_numeric(states[name], f"Column {name!r}") for name in names]
        if len({column.shape for column in columns}) > 1:
            raise InputError(
                "The columns of state differ in length. Give one value for each state."
            )
        return np.stack(columns, axis=-1)


class DiscreteVectorAgent(VectorAgent):
    """An agent with vector states and a finite set of actions. Implement its probabilities."""

    actions: Array
    """(A,) numbers or labels, or (A, k) vectors."""

    @override
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Array:
        return self.actions[select_indices(self.compute_probabilities(states, step), rng)]


class DeployableSolution(ABC):
    """A solution that enables `Policy`, `Reward` and `reward_wrapper`."""

    @abstractmethod
    def build_agent(self, conditions: Conditions) -> Agent:
        """Return the behavior under `conditions`; check their names with `check_conditions`."""


def build_agent(solution: object, conditions: Conditions, model_name: str) -> Agent:
    """Return the agent of any family's `solution`, or raise `InputError` if it has none."""
    if not isinstance(solution, DeployableSolution):
        raise InputError(
            f"A {model_name} model has no policy over states and actions to deploy. Use "
            "`fit.predict()` and `fit.rewards()`."
        )
    return solution.build_agent(conditions)


def check_conditions(conditions: Conditions, names: Iterable[str] = ()) -> None:
    """Raise `InputError` unless `conditions` has exactly the keys `names`."""
    names = list(names)
    if missing := [name for name in names if name not in conditions]:
        raise InputError(
            f"This model's behavior depends on {missing[0]!r}. Give its value, as in "
            f"conditions={{{missing[0]!r}: ...}}."
        )
    if unknown := [name for name in conditions if name not in names]:
        raise InputError(
            f"conditions has {unknown[0]!r}, on which this model's behavior does not depend. "
            "Leave it out."
        )


def select_member(conditions: Conditions, name: str, labels: Labels) -> tuple[int, Conditions]:
    """Return the index in `labels` of the condition `name`, and the other conditions."""
    others = {key: value for key, value in conditions.items() if key != name}
    check_conditions(conditions, [name, *others])
    return int(find_label_indices([conditions[name]], labels, name)[0]), others


def select_indices(probabilities: Floats, rng: np.random.Generator | None) -> Ints:
    """Return a column for each row of (n, A) `probabilities`: sampled, or the largest."""
    if rng is not None:  # argmax of p / Exp(1) samples from p (the Gumbel-max trick)
        probabilities = probabilities / rng.exponential(size=probabilities.shape)
    return probabilities.argmax(axis=1)


def broadcast_pairs(states: Array, actions: Array) -> tuple[Array, Array]:
    """Return batches of equal length; a batch of one is repeated."""
    if len(states) != len(actions) and 1 not in (len(states), len(actions)):
        raise InputError(
            f"There are {len(states)} states and {len(actions)} actions. The counts must be "
            "equal, or one of them must be 1."
        )
    if not len(states) or not len(actions):
        raise InputError("The batch of states or actions is empty. Give at least one of each.")
    rows = np.arange(max(len(states), len(actions)))
    return states[rows % len(states)], actions[rows % len(actions)]


def is_label_batch(labels: object) -> TypeIs[list[Label] | Array]:
    """Return whether `labels` is a list or any library's array, and not a single label."""
    return isinstance(labels, list) or getattr(labels, "ndim", 0) > 0


def find_label_indices(value: object, labels: Labels, kind: str) -> Ints:
    """Return the indices in `labels` of one label or a batch; `kind` names them in messages."""
    return labels.require_indices(
        value if is_label_batch(value) else [value],
        lambda label: f"The model has no {kind} {label!r}.",
        "Correct it.",
    )
