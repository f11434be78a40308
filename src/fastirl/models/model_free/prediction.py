"""Predictions at the observed decisions, since without dynamics no other state is known."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.prediction import ChoiceCounts, Jvp, KeyColumns, Outcomes
from fastirl.data.episodes import Episodes
from fastirl.models.model_free.logit import center_over_actions
from fastirl.models.model_free.sample import flatten_decisions
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.models.model_free.values import ContinuationValues, compute_regressors
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Array, Floats


class DecisionOutcomes(Outcomes):
    """Tables with one row for each decision and action."""

    def __init__(
        self,
        spec: ModelFreeSpec,
        values: ContinuationValues | None,
        episodes: Episodes,
        theta: Floats,
        compute_policy_variances: Callable[[Floats], Floats],
    ) -> None:
        self.ranges = {"policy": "probability", "rewards": "real"}
        self._spec, self._values, self._episodes, self._theta = spec, values, episodes, theta
        self._decisions = flatten_decisions(spec, episodes)
        self._compute_policy_variances = compute_policy_variances

    @cached_property
    def _regressors(self) -> Floats:
        decisions = self._decisions
        return compute_regressors(self._spec, self._values, decisions.states, decisions.steps)

    @cached_property
    def _reward_features(self) -> Floats:
        return self._spec.compute_features(self._decisions.states) * self._spec.temperature

    @cached_property
    def _policy(self) -> Floats:
        values = np.tensordot(np.append(self._theta, 1.0), self._regressors, 1)
        return np.exp(compute_log_softmax(values))

    @override
    def get_keys(self, name: str) -> KeyColumns:
        decisions, labels, count = self._decisions, self._episodes.names, len(self._spec.actions)
        indices = decisions.episode_indices
        return {
            "episode": (indices if labels is None else labels[indices]).repeat(count),
            "step": decisions.steps.repeat(count),
            "action": np.tile(self._action_labels, len(indices)),
        }

    @override
    def compute_values(self, name: str) -> Floats:
        if name == "policy":
            return self._policy.T.ravel()
        return np.tensordot(self._theta, self._reward_features, 1).T.ravel()

    @override
    def get_jvp(self, name: str) -> Jvp:
        def compute_jvp(directions: Floats) -> Iterable[Floats]:
            if name == "policy":
                jacobian = center_over_actions(self._regressors[:-1], self._policy) * self._policy
            else:
                jacobian = self._reward_features
            return (np.tensordot(direction, jacobian, 1).T.ravel() for direction in directions.T)

        return compute_jvp

    @override
    def compute_first_stage_variances(self, name: str) -> Floats | None:
        if name != "policy" or self._values is None:
            return None
        return self._compute_policy_variances(self._policy).T.ravel()

    def count_choices(self) -> ChoiceCounts:
        """Return the observed and expected count of each action at each step."""
        decisions, count = self._decisions, len(self._spec.actions)
        weights = self._episodes.weights[decisions.episode_indices]
        is_included = weights > 0
        steps, groups = np.unique(decisions.steps[is_included], return_inverse=True)
        weights, policy = weights[is_included], self._policy[:, is_included]
        cells = groups * count + decisions.actions[is_included]
        return ChoiceCounts(
            {"step": steps.repeat(count), "action": np.tile(self._action_labels, len(steps))},
            np.bincount(cells, weights, len(steps) * count),
            np.column_stack([np.bincount(groups, weights * row) for row in policy]).ravel(),
        )

    @property
    def _action_labels(self) -> Array:
        actions = self._spec.actions
        if actions.shape[1] == 1:
            return actions[:, 0]
        return np.fromiter(map(tuple, actions.tolist()), object, len(actions))
