"""Plots of a tabular model's reward, value and policy: heatmaps on a grid, otherwise curves."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.plot_specs import Curve, CurvePlot, Heatmap, PlotSpec
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils import memory
from fastirl.utils.arrays import Bools, Floats, Ints, validate_integer, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label

_GRID_FORMAT_HINT = (
    "Give (rows, columns) for states in row-major order, or each state's row and column."
)
# Integer pairs that would leave a heatmap emptier than this are identifiers, not coordinates.
_MAX_CELLS_PER_STATE = 20


class StatePlotBuilder:
    """Builds the plots of a spec at `theta`, (d,).

    Each method takes the `step` to show and the `grid`: (rows, columns), or each state's row and
    column, (S, 2). State labels such as (2, 5) imply a grid.
    """

    def __init__(self, spec: TabularSpec, theta: Floats) -> None:
        self.spec, self.theta, self.dynamics, self.space = spec, theta, spec.dynamics, spec.space

    def build_reward_plot(self, *, grid: ArrayLike | None = None, step: int = 0) -> PlotSpec:
        """Return the reward by state, or by state and action."""
        cells, step = self._resolve_grid_cells(grid), self._validate_step(step)
        is_allowed, title = self._get_allowed_mask(step), self._format_title("Reward", step)
        if cells is None:
            rewards = np.where(is_allowed, self._compute_rewards(self.theta, step), np.nan)
            return self._build_curve_plot(title, "reward", rewards, self.space.actions)
        # An arrival feature is drawn in the cell of the next state, such as a goal.
        arrivals, decision_theta = self.spec.next_state_features, self.theta.copy()
        decision_theta[list(arrivals)] = 0.0
        rewards = np.where(is_allowed, self._compute_rewards(decision_theta, step), 0.0)
        means = rewards.sum(axis=1) / np.maximum(is_allowed.sum(axis=1), 1)
        varies_by_action = not np.allclose(rewards, means[:, None] * is_allowed)
        means += sum(self.theta[index] * values for index, values in arrivals.items())
        values = means if arrivals else np.where(self.dynamics.is_nonterminal, means, np.nan)
        label = "mean over actions" if varies_by_action else "reward"
        return _build_heatmap(title, cells, values, label)

    def build_value_plot(self, *, grid: ArrayLike | None = None, step: int = 0) -> PlotSpec:
        """Return the soft value by state."""
        cells, step = self._resolve_grid_cells(grid), self._validate_step(step)
        title, values = self._format_title("Value", step), self._get_values(step)
        if cells is None:
            return self._build_curve_plot(title, "soft value", values[:, None], [""])
        return _build_heatmap(title, cells, values, "soft value")

    def build_policy_plot(self, *, grid: ArrayLike | None = None, step: int = 0) -> PlotSpec:
        """Return the action probabilities, as arrows if the actions have directions on a grid."""
        cells, step = self._resolve_grid_cells(grid), self._validate_step(step)
        policy = self._solution.policy.reshape(self.space.shape)[step]
        title = self._format_title("Policy", step)
        if cells is None or not (directions := self._compute_action_directions(cells)).any():
            probabilities = np.where(self._get_allowed_mask(step), policy, np.nan)
            return self._build_curve_plot(title, "probability", probabilities, self.space.actions)
        title += ": arrow length is action probability"
        arrows = policy[..., None] * directions
        return _build_heatmap(title, cells, self._get_values(step), "soft value", arrows)

    @cached_property
    def _solution(self) -> Solution:
        return Solution(self.spec, self.theta)

    def _get_values(self, step: int) -> Floats:
        values = self._solution.values.reshape(self.space.shape[:2])[step]
        return np.where(self.dynamics.is_nonterminal, values, np.nan)

    def _get_allowed_mask(self, step: int) -> Bools:
        return np.broadcast_to(self.dynamics.is_allowed, self.space.shape)[step]

    def _compute_rewards(self, theta: Floats, step: int) -> Floats:
        """Return the rewards at one step, (S, A), in the user's units."""
        spec, dynamics = self.spec, self.dynamics
        table = spec.features.compute_rewards(theta) + dynamics.scaled_reward_offset
        scaled = np.broadcast_to(table - dynamics.log_reference, self.space.shape)[step]
        return dynamics.temperature * (scaled + spec.feature_offsets[step] @ theta)

    def _validate_step(self, step: int) -> int:
        step_count = self.space.shape[0]
        if validate_integer(step, "step", minimum=0) >= step_count:
            raise InputError(f"step is {step}, but this model's last is {step_count - 1}.")
        return int(step)

    def _format_title(self, subject: str, step: int) -> str:
        return f"{subject} at step {step}" if self.space.shape[0] > 1 else subject

    def _build_curve_plot(
        self, title: str, y_label: str, table: Floats, names: Iterable[Label]
    ) -> CurvePlot:
        """Return a curve for each column of `table`. Only numeric states are joined by a line."""
        states = self.space.states
        is_numeric = all(type(state) in (int, float) for state in states)
        x = np.array(states.values, float) if is_numeric else np.arange(len(states))
        order, style = np.argsort(x), "line" if is_numeric else "dots"
        curves = [
            Curve(str(name), x[order], column[order], style=style)
            for name, column in zip(names, table.T, strict=True)
        ]
        tick_labels = None if is_numeric else [*map(str, states)]
        return CurvePlot(title, "state", y_label, curves, tick_labels=tick_labels)

    def _resolve_grid_cells(self, grid: ArrayLike | None) -> Ints | None:
        """Return each state's row and column, or None if the states have no layout."""
        states = self.space.states
        if grid is None:
            if not all(type(s) is tuple and [*map(type, s)] == [int, int] for s in states):
                return None
            cell_count = np.prod(np.ptp(np.array(states.values, float), 0) + 1)
            is_compact = cell_count <= _MAX_CELLS_PER_STATE * len(states)
            return np.array(states.values, np.int64) if is_compact else None
        array = validate_numeric(grid, "grid")
        if array.shape not in ((2,), (len(states), 2)) or array.dtype.kind not in "iu":
            raise InputError(
                f"grid has shape {array.shape} and type {array.dtype}. {_GRID_FORMAT_HINT}"
            )
        if array.ndim == 2:
            if len(np.unique(array, axis=0)) < len(array):
                raise InputError("grid puts two states in one cell. Give each a distinct cell.")
            return array.astype(np.int64)
        _, column_count = shape = int(array[0]), int(array[1])
        cell_count = shape[0] * shape[1]
        # Terminal states after the last cell need no cell.
        if min(shape) < 1 or self.dynamics.is_nonterminal[cell_count:].any():
            raise InputError(f"grid {shape} has too few cells for the states. {_GRID_FORMAT_HINT}")
        if cell_count > len(states):
            raise InputError(f"grid {shape} has more cells than states. {_GRID_FORMAT_HINT}")
        return np.column_stack(np.divmod(np.arange(cell_count), column_count))

    def _compute_action_directions(self, cells: Ints) -> Floats:
        """Return each action's mean direction on the grid, (A, 2); 0 if it has none."""
        _, state_count, action_count = self.space.shape
        entries = to_scipy_csr(self.dynamics.transitions, state_count).tocoo()
        states, actions = np.divmod(entries.row % (state_count * action_count), action_count)
        on_grid = np.flatnonzero(np.maximum(states, entries.col) < len(cells))
        displacements = cells[entries.col[on_grid]] - cells[states[on_grid]]
        # A jump to a distant cell, such as a reset, does not indicate a direction.
        weights = entries.data[on_grid] * (np.abs(displacements).max(axis=1) == 1)
        actions = actions[on_grid]
        totals = np.column_stack(
            [np.bincount(actions, weights * axis, action_count) for axis in displacements.T]
        )
        # Walls and transition noise bias the mean, so round it to the nearest of eight directions.
        norms = np.abs(totals).max(axis=1, keepdims=True)
        has_direction = norms > 0.05 * np.bincount(actions, weights, action_count)[:, None]
        directions = np.round(totals / np.where(has_direction, norms, np.inf))
        return directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1)


def _build_heatmap(
    title: str, cells: Ints, values: Floats, label: str, arrows: Floats | None = None
) -> Heatmap:
    """Return a heatmap of `values`, (S,), with any `arrows`, (S, A, 2)."""
    top, left = corner = cells.min(axis=0)
    arrows = None if arrows is None else _scatter_to_grid(arrows, cells - corner)
    return Heatmap(
        title, _scatter_to_grid(values, cells - corner), label, arrows, (int(top), int(left))
    )


def _scatter_to_grid(by_state: Floats, cells: Ints) -> Floats:
    """Return an (S, ...) array as (rows, columns, ...), with NaN in the empty cells."""
    row_count, column_count = (int(last) + 1 for last in cells.max(axis=0))
    remedy = "Give a `grid` whose rows and columns count 0, 1, 2, ..."
    memory.check_memory(64 * row_count * column_count * by_state[0].size, "This heatmap", remedy)
    table = np.full((row_count, column_count, *by_state.shape[1:]), np.nan)
    table[cells[:, 0], cells[:, 1]] = by_state[: len(cells)]
    return table
