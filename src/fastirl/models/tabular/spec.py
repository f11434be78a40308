"""The frozen, validated data of a tabular model.

Every module of the family takes and returns a `TabularSpec`; `Tabular` is a thin wrapper of one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastirl.base.feature_basis import Basis
from fastirl.demonstrations import Demonstrations
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries
from fastirl.utils.arrays import Bools, Floats


@dataclass(frozen=True)
class FormulaSource:
    """The inputs for evaluating a formula on another basis. They are never saved."""

    text: str
    state_columns: StateColumns
    transitions: TransitionEntries | None
    """Stored only if the formula reads their `reward`; otherwise the model's are used."""
    basis: Basis


class UnknownTransitions(NamedTuple):
    """The pairs whose transitions are placeholders. Episodes must not be able to reach them."""

    mask: Bools
    """(T or 1, S, A)."""
    message: str
    """The cause and the remedy; it completes "Episodes can reach this pair, but ..."."""


class FirstStageEstimate(NamedTuple):
    """The sample from which the transitions were estimated, and the estimate."""

    episodes: Demonstrations
    frequencies: TransitionFrequencies
    note: str
    """How the transitions were estimated, for the summary."""

    def count_factor_outcomes(self) -> tuple[TransitionFrequencies, Floats]:
        """Return the independent multinomials, and the number of observations of each outcome."""
        episodes = self.episodes
        if episodes.weight_type == "sampling":
            episodes = episodes.with_weights(1.0 * (episodes.weights > 0))
        return self.frequencies.split_factors(self.frequencies.count_outcomes(episodes))


@dataclass(frozen=True, eq=False, repr=False)
class TabularSpec:
    """Dynamics over S states and A actions, and d features. T is 1 without a horizon.

    The user's features equal `temperature * (features + feature_offsets)`.
    """

    dynamics: Dynamics
    features: Features
    feature_offsets: Floats
    """(T, d): the constants that centering subtracted from `features`."""
    names: tuple[str, ...]
    start: Floats | None = None
    """(S,): the distribution of the first state."""
    arrival_features: Mapping[int, Floats | None] = frozendict()
    """The features that are expectations over the next state, by index, which must be recomputed
    for other transitions: their values by next state, (S,), or None if they depend on more."""
    formula: FormulaSource | None = None
    unknown_transitions: UnknownTransitions | None = None
    first_stage: FirstStageEstimate | None = None
    """Present while the transitions are exactly the estimated frequencies."""
    demonstrations: Demonstrations | None = None
    """The episodes that `from_demonstrations` read. Unlike `first_stage`, changes keep them."""

    @property
    def space(self) -> MdpSpace:
        """The labels of the states and actions, and the horizon."""
        return self.dynamics.space

    @property
    def temperature(self) -> float:
        """The scale of the choice noise, in units of reward."""
        return self.dynamics.temperature

    @property
    def policy_depends_on_transitions(self) -> bool:
        """False at horizon 1 or discount 0, unless a feature depends on the next state."""
        has_lookahead = self.dynamics.discount > 0 and self.space.horizon != 1
        return has_lookahead or bool(self.arrival_features)

    @property
    def next_state_features(self) -> dict[int, Floats]:
        """The values, (S,), of the features that depend on the next state alone, by index."""
        return {
            index: values for index, values in self.arrival_features.items() if values is not None
        }

    @property
    def has_time_varying_offsets(self) -> bool:
        """Whether `feature_offsets` differs between steps."""
        return bool((self.feature_offsets != self.feature_offsets[0]).any())

    @property
    def has_time_varying_features(self) -> bool:
        """Whether the user's features differ between steps."""
        return self.features.step_count > 1 or self.has_time_varying_offsets

    def export_feature(self, index: int) -> Floats:
        """Return one feature in the user's units, (T or 1, S, A)."""
        features, offsets = self.features, self.feature_offsets[:, index]
        pair_shape = features.state_action_shape
        offsets = offsets if np.ptp(offsets) else offsets[:1]
        column = features.dense[..., index] + offsets[:, None, None]
        if features.sparse_matrix is not None:
            column = column + features.sparse_matrix[:, [index]].toarray().reshape(-1, *pair_shape)
        column = column[:1] if (column == column[0]).all() else column
        return self.temperature * np.broadcast_to(column, (len(column), *pair_shape))

    def with_reward_table(self, scaled_rewards: Floats) -> Self:
        """Return the spec with one feature: rewards / temperature, (T or 1, S, A or 1)."""
        pair_shape = self.features.state_action_shape
        return replace(
            self,
            features=Features.from_arrays(scaled_rewards[..., None], None, pair_shape),
            feature_offsets=np.zeros((len(self.feature_offsets), 1)),
            names=("reward",),
            arrival_features={},
            formula=None,
        )
