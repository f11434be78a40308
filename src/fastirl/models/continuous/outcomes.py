"""The tables of `predict`, `rewards` and `counterfactual` for a continuous model."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.prediction import Jvp, KeyColumns, Outcomes, ValueRange
from fastirl.models.continuous.episodes import ObservedPoints
from fastirl.models.continuous.loss import MeshFeatures
from fastirl.models.continuous.mesh_selection import build_alternative_meshes
from fastirl.models.continuous.simulator import flatten_state_actions
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError


class ContinuousOutcomes(Outcomes):
    """The policy and reward at the observed decisions, and expected totals from the start.

    The policy is each discrete action's probability, or the mean of a continuous action. The reward
    is that of each discrete action, or of the observed continuous one.
    """

    def __init__(self, solution: ContinuousSolution, observed: ObservedPoints) -> None:
        self._solution, self._spec, self._observed = solution, solution.spec, observed
        actions = solution.spec.actions
        self._actions = None if isinstance(actions, Box) else actions
        ranges: dict[str, ValueRange] = {"policy": "real", "totals": "real", "welfare": "real"}
        if self._actions is not None:
            ranges |= {"policy": "probability", "shares": "probability"}
        if self._actions is not None or observed.actions.shape[1] == len(actions):
            ranges["rewards"] = "real"
        self.ranges: Mapping[str, ValueRange] = ranges

    @override
    def get_keys(self, name: str) -> KeyColumns:
        if name in ("totals", "welfare"):
            return (
                {"feature": np.array(self._spec.simulator.names, object)}
                if name == "totals"
                else {}
            )
        if self._actions is None:
            choices = {"coordinate": np.arange(self._spec.action_dimension)}
            choices = choices if name == "policy" else {}
        elif self._actions.shape[1] == 1:
            choices = {"action": self._actions[:, 0]}
        else:
            choices = {"action": np.fromiter(map(tuple, self._actions.tolist()), object)}
        if name == "shares":
            return choices
        observed, count = self._observed, max(map(len, choices.values()), default=1)
        return {
            "episode": observed.episode_labels.repeat(count),
            "step": (observed.times + observed.origin).repeat(count),
        } | {key: np.tile(column, len(observed.times)) for key, column in choices.items()}

    @override
    def compute_values(self, name: str) -> Floats:
        match name:
            case "policy":
                return self._policy[0]
            case "rewards":
                return self._features @ self._solution.theta
            case "totals":
                return self._solution.gradient
            case "shares":
                return self._shares[0]
            case _:
                return np.array([self._solution.objective])

    @override
    def get_jvp(self, name: str) -> Jvp:
        return lambda directions: (self._get_jacobian(name) @ directions).T

    @override
    def get_adapted_solution(self) -> ContinuousSolution:
        return self._solution

    @override
    def build_alternatives(self) -> list[Outcomes]:
        return self._alternatives

    @cached_property
    def _alternatives(self) -> list[Outcomes]:
        theta, alternatives = self._solution.theta, list[Outcomes]()
        with suppress(InputError):  # the values diverge on another mesh
            for mesh in build_alternative_meshes(self._spec, theta):
                solution = ContinuousSolution(self._spec.with_mesh(mesh), theta)
                _ = solution.policy_solution
                alternatives.append(ContinuousOutcomes(solution, self._observed))
        return alternatives or [_UnreliableOutcomes(self._solution, self._observed)]

    def _get_jacobian(self, name: str) -> Floats:
        match name:
            case "policy":
                return self._policy[1]
            case "rewards":
                return self._features
            case "totals":
                return self._solution.hessian
            case "shares":
                return self._shares[1]
            case _:
                return self._solution.gradient[None]

    @cached_property
    def _features(self) -> Floats:
        """(n, d): the features of each row of the rewards."""
        states, actions = self._observed.states, self._observed.actions[:, None]
        if self._actions is not None:
            actions = np.broadcast_to(self._actions, (len(states), *self._actions.shape))
        return self._spec.simulator.compute_features(*flatten_state_actions(states, actions))

    @cached_property
    def _policy(self) -> tuple[Floats, Floats]:
        """The rows of the policy, (n,), and their derivatives in theta, (n, d)."""
        solution, chain, values, jacobians = self._solution, self._solution.chain, [], []
        steps = self._observed.times * (self._spec.horizon is not None)
        for batch in solution.split_rows(self._observed.states, steps):
            points = chain.build_query_points(*batch)
            nodes = solution.policy_solution
            probabilities = points.compute_policy(
                nodes, points.features @ solution.theta
            ).probabilities
            advantages, _ = MeshFeatures.from_chain(chain, points).compute_advantages(
                nodes, probabilities
            )
            jacobian = probabilities[..., None] * advantages
            if self._actions is None:
                probabilities = np.vecmat(probabilities, points.actions)
                jacobian = points.actions.swapaxes(1, 2) @ jacobian
            values.append(probabilities.ravel())
            jacobians.append(jacobian.reshape(probabilities.size, -1))
        return np.concatenate(values), np.concatenate(jacobians)

    @cached_property
    def _shares(self) -> tuple[Floats, Floats]:
        """Each action's share, (A,), and its derivative, from features that count the actions."""
        spec, theta, choices = self._spec, self._solution.theta, self._actions
        assert choices is not None

        def compute_features(states: Floats, actions: Array) -> Floats:
            indicators = (actions[:, None] == choices).all(axis=2)
            return np.hstack([spec.simulator.compute_features(states, actions), indicators])

        extended = ContinuousSolution(
            spec.with_simulator(spec.simulator.with_features(compute_features)),
            np.pad(theta, (0, len(choices))),
        )
        counts = extended.gradient[len(theta) :]
        jacobian = extended.hessian[len(theta) :, : len(theta)] / counts.sum()
        shares = counts / counts.sum()
        return shares.clip(0, 1), jacobian - np.outer(shares, jacobian.sum(axis=0))


class _UnreliableOutcomes(ContinuousOutcomes):
    """The alternative to a solution whose error is unknown. Rewards need no solution."""

    @override
    def compute_values(self, name: str) -> Floats:
        values = super().compute_values(name)
        return values if name == "rewards" else np.full_like(values, np.nan)
