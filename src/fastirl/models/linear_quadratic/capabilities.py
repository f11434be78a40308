"""Predictions, summary notes and plots of a linear-quadratic model."""

from collections.abc import Mapping
from typing import override

import numpy as np

from fastirl.base.diagnostics import PlotBuilders
from fastirl.base.plot_specs import Curve, CurvePlot, MultiPanelPlot, ScatterPlot
from fastirl.base.prediction import Jvp, KeyColumns, Outcomes, ValueRange
from fastirl.data.episodes import Episodes
from fastirl.data.horizons import is_observed_from_start
from fastirl.data.vectors import validate_vectors
from fastirl.models.linear_quadratic.episodes import CenteredDecisions
from fastirl.models.linear_quadratic.solution import QuadraticSolution
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.models.linear_quadratic.system import Gaussian
from fastirl.utils.arrays import Floats, Ints

_MAX_PANELS, _MAX_CURVES, _MAX_PLOT_POINTS = 12, 20, 2000


class QuadraticOutcomes(Outcomes):
    """The policy's coefficients, each feature's expected total, and the soft value of the start."""

    ranges: Mapping[str, ValueRange] = frozendict(policy="real", totals="real", welfare="real")

    def __init__(self, spec: QuadraticSpec, theta: Floats) -> None:
        self._spec, self.solution = spec, QuadraticSolution(spec, theta)

    @override
    def get_keys(self, name: str) -> KeyColumns:
        spec = self._spec
        if name != "policy":
            return {"feature": np.array(spec.feature_names, object)} if name == "totals" else {}
        terms = np.array([*spec.state_names, "(intercept)", "(sd)"], object)
        step, control, term = np.indices(
            (spec.system.step_count, len(spec.control_names), len(terms))
        )
        keys = {
            "control": np.array(spec.control_names, object)[control.ravel()],
            "term": terms[term.ravel()],
        }
        return keys if spec.horizon is None else {"step": step.ravel(), **keys}

    @override
    def compute_values(self, name: str) -> Floats:
        if name != "policy":
            return (
                self.solution.gradient if name == "totals" else np.array([self.solution.objective])
            )
        controller = self.solution.controller
        return np.dstack(
            [controller.gains, np.linalg.norm(controller.covariance_factors, axis=2)]
        ).ravel()

    @override
    def get_jvp(self, name: str) -> Jvp | None:
        if name != "welfare":
            return None
        return lambda directions: (self.solution.gradient @ directions)[:, None]


def estimate_start(spec: QuadraticSpec, episodes: Episodes) -> Gaussian | None:
    """Return the Gaussian with the moments of the observed first states; None if there are none."""
    is_initial = is_observed_from_start(episodes, spec.horizon)
    if not is_initial.any():
        return None
    sequences, weights = episodes.state_sequences, episodes.weights[is_initial]
    states = validate_vectors(sequences, len(spec.state_names), "state")
    first_states = states[sequences.offsets[:-1][is_initial]]
    deviations, probabilities = first_states - first_states[0], weights / weights.sum()
    deviations -= (mean := probabilities @ deviations)
    return Gaussian(first_states[0] + mean, (deviations.T * probabilities) @ deviations)


def compute_control_residuals(
    spec: QuadraticSpec, episodes: Episodes, theta: Floats
) -> tuple[Floats, Ints]:
    """Return each control minus its mean under `theta`, (N, m), and its step, (N,)."""
    decisions = CenteredDecisions(episodes, spec.system, 1.0)
    gains, residuals = QuadraticSolution(spec, theta).controller.gains, decisions.actions.copy()
    for step, block in decisions.iter_step_blocks(np.arange(len(residuals))):
        states = decisions.states[decisions.state_indices[block]]
        residuals[block] -= states @ gains[step, :, :-1].T + gains[step, :, -1]
    return residuals, decisions.steps


def format_noise_notes(spec: QuadraticSpec, episodes: Episodes) -> list[str]:
    """Return a note if the observed transition residuals clearly disagree with the model."""
    decisions = CenteredDecisions(episodes, spec.system, 1.0)
    system, transition_indices = decisions.system, decisions.transition_indices
    if not len(transition_indices):
        return []
    if not spec.is_noise_specified:
        return _format_predictable_residual_notes(spec, decisions)
    observed_variances, model_variances = np.zeros((2, system.augmented_state_size))
    total = decisions.weights[transition_indices].sum()
    for step, indices, expected in decisions.iter_expected_transitions():
        weights = decisions.weights[indices] / total
        observed_variances += (
            weights
            @ (decisions.get_augmented_states(decisions.state_indices[indices] + 1) - expected) ** 2
        )
        model_variances += (
            weights.sum() * system.broadcast_to_steps(system.noise_covariances)[step].diagonal()
        )
    rounding = (1e-4 * decisions.coordinate_scales[: system.augmented_state_size]) ** 2
    log_ratios = np.abs(np.log((observed_variances + rounding) / (model_variances + rounding)))
    worst = int(log_ratios.argmax())
    if log_ratios[worst] < 0.2 + 8 * np.sqrt(2 / len(transition_indices)):
        return []
    return [
        f"The observed transitions do not match the model: {spec.state_names[worst]} deviates "
        f"from A x + B u by {np.sqrt(observed_variances[worst]):.3g} (root mean square), but "
        f"`noise` implies {np.sqrt(model_variances[worst]):.3g}. If A or B is wrong, so are the "
        "coefficients. A wrong `noise` biases Min-Max, values and simulation, but not the "
        "likelihood."
    ]


def _format_predictable_residual_notes(
    spec: QuadraticSpec, decisions: CenteredDecisions
) -> list[str]:
    """Return a note if a regression on z explains residuals, which noise of any size would not."""
    scales, k = decisions.coordinate_scales, decisions.augmented_state_size
    size, moments = len(scales), np.zeros((len(scales) + k,) * 2)
    total = decisions.weights[decisions.transition_indices].sum()
    squared_shares = np.sum((decisions.weights[decisions.transition_indices] / total) ** 2)
    for _, indices, expected in decisions.iter_expected_transitions():
        residuals = decisions.get_augmented_states(decisions.state_indices[indices] + 1) - expected
        rows = np.hstack([decisions.get_pairs(indices) / scales, residuals / scales[:k]])
        moments += (rows.T * (decisions.weights[indices] / total)) @ rows
    cross_moments = moments[:size, size:]
    slopes = np.linalg.lstsq(moments[:size, :size], cross_moments)[0]
    fractions = (slopes * cross_moments).sum(axis=0) / (moments.diagonal()[size:] + 1e-8)
    worst = int(fractions.argmax())
    # Under correct dynamics, fraction / squared_shares is about chi-squared(size).
    if fractions[worst] < 0.05 + (size + 8 * np.sqrt(2 * size)) * squared_shares:
        return []
    return [
        f"The observed transitions do not match the model: the state and the control explain "
        f"{fractions[worst]:.0%} of the squared deviation of {spec.state_names[worst]} from "
        "A x + B u + drift. If A or B is wrong, so are the coefficients. "
        "LinearQuadratic.from_demonstrations estimates them."
    ]


def create_plot_builders(spec: QuadraticSpec, episodes: Episodes, theta: Floats) -> PlotBuilders:
    """Return the plots of the policy at `theta`, (d,). Simulated paths need `spec.start`."""
    nonempty = np.flatnonzero(episodes.weights * episodes.lengths)

    def plot_trajectories(*, seed: int = 0) -> MultiPanelPlot:
        selected = nonempty[np.unique(np.linspace(0, len(nonempty) - 1, _MAX_CURVES).astype(int))]
        first_steps = episodes.first_step[selected] * bool(spec.horizon)
        sources: dict[str, tuple[Episodes, Ints, Ints]] = {
            "observed": (episodes, selected, first_steps)
        }
        if spec.start is not None:
            length = int((first_steps + episodes.lengths[selected]).max())
            simulated = QuadraticSolution(spec, theta).simulate(
                len(selected), seed=seed, steps=length
            )
            sources["simulated"] = simulated, np.arange(len(selected)), 0 * first_steps
        panels = []
        for i, name in enumerate(spec.state_names[:_MAX_PANELS]):
            curves = []
            for label, (source, indices, start_steps) in sources.items():
                states, offsets = source.state_sequences.entries, source.state_sequences.offsets
                for index, start_step in zip(indices, start_steps, strict=True):
                    y = states.reshape(len(states), -1)[offsets[index] : offsets[index + 1], i]
                    curves.append(Curve(label, start_step + np.arange(len(y)), y))
            panels.append(CurvePlot(name, "step", "", curves))
        return MultiPanelPlot("Observed and simulated states", panels)

    def plot_controls() -> MultiPanelPlot:
        weighted_rows = np.flatnonzero(episodes.weights.repeat(episodes.lengths))
        rows = weighted_rows[:: 1 + len(weighted_rows) // _MAX_PLOT_POINTS]
        residuals = compute_control_residuals(spec, episodes, theta)[0][rows]
        observed = episodes.action_sequences.entries[rows].reshape(residuals.shape)
        panels = [
            ScatterPlot(
                name, "predicted mean", "observed", observed[:, i] - residuals[:, i], observed[:, i]
            )
            for i, name in enumerate(spec.control_names[:_MAX_PANELS])
        ]
        return MultiPanelPlot("Controls", panels)

    def plot_policy() -> MultiPanelPlot:
        gains, panels = QuadraticSolution(spec, theta).controller.gains, []
        for i, control in enumerate(spec.control_names[:_MAX_PANELS]):
            if spec.horizon is None:
                curves = [
                    Curve("", np.arange(len(spec.state_names)), gains[0, i, :-1], style="dots")
                ]
                panels.append(CurvePlot(control, "", "gain", curves, tick_labels=spec.state_names))
            else:
                steps, states = np.arange(len(gains)), enumerate(spec.state_names[:_MAX_PANELS])
                curves = [Curve(name, steps, gains[:, i, j]) for j, name in states]
                panels.append(CurvePlot(control, "step", "gain", curves))
        return MultiPanelPlot("Feedback gains", panels)

    return {"trajectories": plot_trajectories, "controls": plot_controls, "policy": plot_policy}
