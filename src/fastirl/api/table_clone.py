"""Behavioral cloning by a table of action frequencies.

Each probability is (count + smoothing) / its sum over the allowed actions, with cluster-robust
errors and Wilson score intervals.
"""

from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fastirl.base.agent import Agent, Conditions, DeployableSolution, check_conditions
from fastirl.base.behavior import require_finite_mdp
from fastirl.base.model import Model
from fastirl.base.solution import TrainedModel
from fastirl.data.grouping import group_by_cluster
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.inference.intervals import compute_critical_value
from fastirl.models.tabular.agent import TabularAgent
from fastirl.models.tabular.model import Tabular
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count


class TableClone(TrainedModel, DeployableSolution):
    """The observed action frequencies in each state; uniform in an unobserved state."""

    model: Model
    demonstrations: Demonstrations

    def __init__(
        self, model: Model, demonstrations: Demonstrations, by_step: bool, smoothing: float
    ) -> None:
        self.model, self.demonstrations = model, demonstrations
        self.by_step, self.smoothing = by_step, smoothing
        self._mdp = require_finite_mdp(model, "clone")
        self._shape = ((self._mdp.horizon or 1) if by_step else 1, *self._mdp.is_allowed.shape[1:])
        self._episode_indices, self._cell_indices = self._compute_decision_indices(
            demonstrations, by_step
        )
        weights = demonstrations.weights[self._episode_indices]
        counts = np.bincount(self._cell_indices, weights, int(np.prod(self._shape)))
        self._counts = counts.reshape(self._shape)

    def __repr__(self) -> str:
        return (
            f"<Clone: a table from {format_count(self.demonstrations.sample_size[1], 'decision')}>"
        )

    @cached_property
    def unseen(self) -> Bools:
        """(T, S) or (S,): the nonterminal states in which no decision was observed."""
        is_allowed = self._mdp.is_allowed
        return self._broadcast_to_horizon(
            is_allowed.any(axis=2) & ~(self._counts * is_allowed).any(axis=2)
        )

    @cached_property
    def policy(self) -> Floats:
        """(T, S, A) or (S, A): the probability of each action."""
        is_allowed = self._mdp.is_allowed
        smoothed = (self._counts + self.smoothing) * is_allowed
        smoothed = np.where(smoothed.any(axis=2, keepdims=True), smoothed, is_allowed)
        totals = smoothed.sum(axis=2, keepdims=True)
        return self._broadcast_to_horizon(smoothed / np.where(totals > 0, totals, 1.0))

    @cached_property
    def se(self) -> Floats:
        """(T, S, A) or (S, A): the cluster-robust standard error of each observed frequency.

        It is infinite in a state with fewer than two clusters. It is 0 for a frequency of 0 or 1,
        whose uncertainty only `conf_int` shows.
        """
        _, variance, unit_count = self._frequency_statistics
        return self._expand_observed_rows(
            np.where(unit_count > 1, np.sqrt(variance), np.inf), np.inf, 0.0
        )

    def conf_int(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Return Wilson score intervals, at each frequency's effective sample size.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        lower, upper : (T, S, A) or (S, A) arrays
        """
        frequencies, variance, unit_count = self._frequency_statistics
        sample_size = np.broadcast_to(unit_count, frequencies.shape).copy()
        np.divide(
            frequencies * (1 - frequencies), variance, out=sample_size, where=variance > 1e-14
        )
        sample_size = np.minimum(sample_size, self._count_effective_decisions()[:, None])
        z_squared = compute_critical_value(level, np.inf) ** 2
        center = (sample_size * frequencies + z_squared / 2) / (sample_size + z_squared)
        half_width = np.sqrt(
            z_squared * (sample_size * frequencies * (1 - frequencies) + z_squared / 4)
        ) / (sample_size + z_squared)
        lower, upper = np.clip([center - half_width, center + half_width], 0.0, 1.0)
        is_allowed = self._mdp.is_allowed
        return (
            self._expand_observed_rows(lower, 0.0, is_allowed),
            self._expand_observed_rows(upper, 1.0, is_allowed),
        )

    def score(self, demonstrations: Demonstrations) -> float:
        """Return the log-likelihood of `demonstrations` per decision.

        Parameters
        ----------
        demonstrations : Demonstrations

        Returns
        -------
        float
            In nats; -inf if an observed action has probability 0.
        """
        validate_demonstrations(demonstrations)
        episode, cell = self._compute_decision_indices(demonstrations, by_step=True)
        weights = demonstrations.weights[episode]
        with np.errstate(divide="ignore"):
            log_probabilities = np.log(self.policy.take(cell[weights > 0]))
        return float(weights[weights > 0] @ log_probabilities) / demonstrations.decisions

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        check_conditions(conditions)
        if not isinstance(self.model, Tabular):
            raise InputError("Only the clone of a Tabular model can be deployed. Read `policy`.")
        return TabularAgent(self.model.spec, np.zeros(len(self.model.names)), self.policy)

    def summary(self) -> str:
        """Describe the table and its coverage of the reachable states.

        Returns
        -------
        str
        """
        mdp = require_finite_mdp(self.model, "clone", self)
        reachable = mdp.is_reachable.reshape(self.unseen.shape)
        zero_count = int(((self.policy == 0) & self._broadcast_to_horizon(mdp.is_allowed)).sum())
        lines = [
            f"Behavioral cloning by a table for each {'step and ' * self.by_step}state: "
            f"{format_count(self.demonstrations.sample_size[1], 'decision')}",
            f"Unobserved: {(self.unseen & reachable).sum():,} of the {reachable.sum():,} reachable "
            f"{'steps and ' * (mdp.horizon is not None)}states. There, all allowed actions "
            "have equal probability.",
        ]
        if zero_count:
            lines.append(
                f"The probability is 0 for {format_count(zero_count, 'allowed choice')} that the "
                "data lack, so the score and the KL can be infinite; "
                "`smoothing` prevents that."
            )
        return "\n".join(lines)

    @cached_property
    def _has_alternative(self) -> Bools:
        is_allowed = self._mdp.is_allowed
        return is_allowed & (is_allowed.sum(axis=2, keepdims=True) > 1)

    @cached_property
    def _observed_rows(self) -> tuple[Ints, Floats]:
        """The flat indices of the k observed (step, state) rows, and their counts, (k, A)."""
        action_count = self._shape[2]
        rows = np.flatnonzero(np.bincount(self._cell_indices // action_count))
        return rows, self._counts.reshape(-1, action_count)[rows]

    def _count_effective_decisions(self) -> Floats:
        """Return each observed row's decision count; Kish's effective count if sampled."""
        rows, counts = self._observed_rows
        totals = counts.sum(axis=1)
        weights = self.demonstrations.variance_weights[self._episode_indices]
        variances = np.bincount(self._cell_indices // self._shape[2], weights)[rows]
        return np.divide(totals**2, variances, out=np.zeros(len(rows)), where=variances > 0)

    def _expand_observed_rows(
        self, observed: Floats, unobserved_value: float, without_choice: Bools | float
    ) -> Floats:
        """Return a full table from values for `_observed_rows`, and fill values for the rest."""
        table = np.full(self._shape, unobserved_value)
        table.reshape(-1, self._shape[2])[self._observed_rows[0]] = observed
        return self._broadcast_to_horizon(np.where(self._has_alternative, table, without_choice))

    @cached_property
    def _frequency_statistics(self) -> tuple[Floats, Floats, Floats]:
        """For observed rows: frequencies and variances, (k, A), and sampling units, (k, 1)."""
        if self.demonstrations.is_population:
            raise InputError("Population data are not a sample: the frequencies have no errors.")
        sampling_units, action_count = group_by_cluster(self.demonstrations), self._shape[2]
        groups, multiplicities = sampling_units.groups, sampling_units.multiplicities
        rows, counts = self._observed_rows
        compact_rows = np.zeros(rows[-1] + 1, np.int64)
        compact_rows[rows] = np.arange(len(rows))
        row, action = np.divmod(self._cell_indices, action_count)
        unit_episodes = sparse.csr_array(
            (groups.segment_weights, groups.segment_episodes, groups.offsets),
            (len(multiplicities), len(self.demonstrations)),
        )
        episode_counts = sparse.csr_array(
            (
                np.ones(len(self._cell_indices)),
                (self._episode_indices, compact_rows[row] * action_count + action),
            ),
            (len(self.demonstrations), counts.size),
        )
        # For each unit, y counts the decisions in a cell and n those in the cell's row.
        unit_counts = sparse.coo_array(unit_episodes @ episode_counts)
        unit, cell = unit_counts.coords
        weighted_counts = multiplicities[unit] * unit_counts.data
        _, first, unit_row = np.unique(
            unit.astype(np.int64) * counts.size + cell // action_count,
            return_index=True,
            return_inverse=True,
        )
        unit_row_counts = np.bincount(unit_row, unit_counts.data)

        def sum_by_cell(values: Floats) -> Floats:
            return np.bincount(cell, values, counts.size).astype(float).reshape(counts.shape)

        cross_products = sum_by_cell(weighted_counts * unit_row_counts[unit_row])
        unit_count = np.bincount(
            cell[first] // action_count, multiplicities[unit[first]], len(rows)
        )
        unit_count = unit_count.astype(float)[:, None]
        row_totals = np.maximum(counts.sum(axis=1, keepdims=True), 1e-100)
        frequencies = counts / row_totals
        # The sum over units of (y - frequency * n)^2, expanded to keep it sparse.
        squares = sum_by_cell(weighted_counts * unit_counts.data) - 2 * frequencies * cross_products
        squares += frequencies**2 * cross_products.sum(axis=1, keepdims=True)
        variance = (
            np.maximum(squares, 0) / row_totals**2 * unit_count / np.maximum(unit_count - 1, 1)
        )
        return frequencies, variance, unit_count

    def _compute_decision_indices(
        self, demonstrations: Demonstrations, by_step: bool
    ) -> tuple[Ints, Ints]:
        """Return each decision's episode, and its index in the flattened table."""
        decisions = self._mdp.index_decisions(demonstrations)
        _, state_count, action_count = self._shape
        rows = decisions.step * by_step * state_count + decisions.state
        return decisions.episode, rows * action_count + decisions.action

    def _broadcast_to_horizon[T: np.generic](self, table: NDArray[T]) -> NDArray[T]:
        horizon = self._mdp.horizon
        if not horizon:
            return table[0]
        return table if len(table) == horizon else table.repeat(horizon, axis=0)
