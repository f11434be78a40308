"""The public class of the linear-quadratic family."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.conventions import require_start
from fastirl.base.diagnostics import (
    Divergences,
    Identifiability,
    PlotBuilders,
    Plotting,
    PolicyComparison,
    SummaryNotes,
)
from fastirl.base.loss import Method, RankAnalysis
from fastirl.base.model import Capability, Model, ModelTags
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import Discounting, Modification, Prediction
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations, PooledDemonstrations, to_demonstrations
from fastirl.models.linear_quadratic import capabilities, divergences, inputs, riccati
from fastirl.models.linear_quadratic.controllers import GaussianController
from fastirl.models.linear_quadratic.first_stage import QuadraticFirstStage
from fastirl.models.linear_quadratic.loss import QuadraticLoss, build_loss
from fastirl.models.linear_quadratic.rank_analysis import analyze_system_rank
from fastirl.models.linear_quadratic.regression import DynamicsEstimate
from fastirl.models.linear_quadratic.solution import GaussianPolicy, QuadraticSolution
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.models.linear_quadratic.system import LinearSystem
from fastirl.utils.arrays import Floats, validate_integer, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.memory import check_memory
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import ThetaLike

_DYNAMICS_ARGUMENTS = frozenset({"A", "B", "drift", "noise"})


class LinearQuadratic(
    Model,
    Serializable,
    Prediction,
    Modification,
    Discounting,
    SummaryNotes,
    Plotting,
    Identifiability,
    PolicyComparison,
):
    """Linear dynamics, and a reward that is linear in d quadratic features. It is solved exactly.

    With n states x and m controls u, the next state is `A x + B u + drift` plus Gaussian noise.
    The policy is Gaussian, and its density is with respect to Lebesgue measure. With a horizon,
    any matrix may have a leading axis with one entry per step.

    Parameters
    ----------
    A, B : (n, n) and (n, m) arrays
        With one control, B may be (n,).
    features : dict from name to a symmetric (n + m + 1, n + m + 1) matrix M
        The feature is z' M z, with z = (x, u, 1). `LinearQuadratic.costs` makes the usual ones.
    horizon : int, optional
        The number of decisions. Without one, give `discount < 1`.
    discount : float
    noise : (n, n) covariance, (n,) variances, or one variance for all, optional
        The likelihood does not depend on it; Min-Max, values and simulation do.
    start : (mean, covariance), optional
        The Gaussian distribution of the first state. By default, fits use the observed ones.
    temperature : float
        The scale of the noise in controls, in units of reward.
    drift : (n,) array, optional
    offset : matrix shaped like one feature, optional
        A known part of the reward.
    states, controls : sequences of names, optional

    Notes
    -----
    Time-varying `A`, `B`, `drift` and `noise` may omit the last step. The noise covariance may be
    singular, and `start=(x, 0)` is a fixed state. Min-Max rejects a state that is impossible under
    `noise` and `start`. The certificate does not apply, since the features are unbounded.

    Examples
    --------
    >>> model = LinearQuadratic([[1.0]], [[1.0]], LinearQuadratic.costs(1, 1), horizon=2)
    >>> model.solve({"x0": 3.0, "u0": 1.0}).policy.gain[0]
    array([[-0.75]])
    """

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        features: Mapping[str, ArrayLike],
        *,
        horizon: int | None = None,
        discount: float = 1.0,
        noise: ArrayLike | None = None,
        start: Sequence[ArrayLike] | None = None,
        temperature: float = 1.0,
        drift: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        states: Iterable[str] | None = None,
        controls: Iterable[str] | None = None,
    ) -> None:
        self.horizon = horizon = (
            None if horizon is None else validate_integer(horizon, "horizon", minimum=1)
        )
        self.discount = validate_number(discount, "discount", minimum=0, maximum=1)
        self.temperature = validate_number(temperature, "temperature", minimum=0, exclusive=True)
        if horizon is None and self.discount > 1 - 1e-9:
            raise InputError(
                "Episodes do not terminate, so give a `horizon` or a `discount` below 1."
            )
        B = inputs.validate_control_matrix(B)
        n, m = inputs.infer_dimensions(A, B)
        self.states = inputs.resolve_coordinate_names(states, "x", n, "states")
        self.controls = inputs.resolve_coordinate_names(controls, "u", m, "controls")
        start_distribution = None if start is None else inputs.validate_start(start, n)
        forms = inputs.validate_feature_forms(features, n, m, horizon)
        self.names = tuple(forms)
        size, feature_step_count = n + m + 1, max(map(len, forms.values()))
        value_count = (horizon or 1) * size * (12 * size + 4 * m * len(forms))
        check_memory(
            8 * (value_count + 4 * feature_step_count * len(forms) * size**2),
            "This model",
            "Use fewer steps.",
        )

        drift = np.zeros(n) if drift is None else drift
        parts = (A, "A", (n, n)), (drift, "drift", (n,)), (B, "B", (n, m))
        a, c, b = (inputs.validate_per_step(*part, horizon, is_transition=True) for part in parts)
        transitions = np.zeros((max(len(a), len(b), len(c)), n + 1, size))
        (
            transitions[:, :n, :n],
            transitions[:, :n, n],
            transitions[:, :n, n + 1 :],
            transitions[:, n, n],
        ) = a, c, b, 1.0
        is_noise_specified, noise = noise is not None, 0.0 if noise is None else noise
        noise_covariances = inputs.validate_covariance(noise, "noise", n, horizon)
        offset = np.zeros((size, size)) if offset is None else offset
        offset_forms = inputs.validate_quadratic_form(offset, "offset", n, m, horizon)
        stacked = np.array(np.broadcast_arrays(*forms.values()))
        system = LinearSystem(
            transitions,
            np.pad(noise_covariances, [(0, 0), (0, 1), (0, 1)]),
            inputs.move_constant_before_controls(stacked / self.temperature, n)
            .transpose(1, 2, 0, 3)
            .copy(),
            inputs.move_constant_before_controls(offset_forms / self.temperature, n).copy(),
            horizon,
            self.discount,
        )
        arrays = {"A": A, "B": B, "noise": noise, "drift": drift, "offset": offset}
        self._input_arrays = {name: np.array(value, float) for name, value in arrays.items()}
        self._feature_forms = {
            name: form[0] if len(form) == 1 else form for name, form in forms.items()
        }
        time_varying = [
            array
            for name, array in self._input_arrays.items()
            if array.ndim == 3 - (name == "drift")
        ]
        self._spec = QuadraticSpec(
            system,
            start_distribution,
            self.temperature,
            self.names,
            self.states,
            self.controls,
            stabilizing_controller=None
            if horizon
            else riccati.build_baseline_controller(system, np.ones(size)),
            has_final_transition=all(len(array) == horizon for array in time_varying),
            is_noise_specified=is_noise_specified,
        )

    @classmethod
    def from_demonstrations(
        cls,
        demonstrations: Demonstrations,
        features: Mapping[str, ArrayLike],
        *,
        horizon: int | None = None,
        discount: float = 1.0,
        start: Sequence[ArrayLike] | None = None,
        temperature: float = 1.0,
        offset: ArrayLike | None = None,
        states: Iterable[str] | None = None,
        controls: Iterable[str] | None = None,
    ) -> Self:
        """Estimate time-invariant `A`, `B`, `drift` and `noise` by weighted least squares.

        The standard errors of a fit include the sampling error of these estimates.

        Parameters
        ----------
        demonstrations : Demonstrations
            Every observed transition is used, including one to a final state.
        features, horizon, discount, start, temperature, offset, states, controls
            As for `LinearQuadratic`.

        Returns
        -------
        LinearQuadratic
            Its `definition()` holds the estimates.

        Raises
        ------
        InputError
            If there are too few transitions, or the states and controls are collinear.
        """
        estimate = _estimate_dynamics(demonstrations)
        model = cls(
            **estimate.compute_model_arguments(),
            features=features,
            horizon=horizon,
            discount=discount,
            start=start,
            temperature=temperature,
            offset=offset,
            states=states,
            controls=controls,
        )
        return model._with_estimate(estimate)

    @staticmethod
    def costs(
        states: inputs.CoordinateNames,
        controls: inputs.CoordinateNames,
        *,
        target: ArrayLike | None = None,
    ) -> dict[str, Floats]:
        """Return the features -(x_i - target_i)^2 and -u_j^2, whose coefficients are cost weights.

        Parameters
        ----------
        states, controls : int, or sequence of names
            Each feature takes its coordinate's name: by default x0, x1, ... and u0, u1, ...
        target : (n,) or (horizon, n) array, optional
            The target of each state; by default 0.

        Returns
        -------
        dict
            From name to an (n + m + 1, n + m + 1) matrix, with a leading step axis for a
            time-varying target.
        """
        return inputs.build_diagonal_costs(states, controls, target)

    @property
    @override
    def tags(self) -> ModelTags:
        is_estimated = self._spec.dynamics_estimate is not None
        return ModelTags(
            temperature=self.temperature,
            discount=self.discount,
            horizon=self.horizon,
            allows_censoring=True,
            has_start=self._spec.start is not None,
            has_estimated_transitions=is_estimated,
            transition_note="A, B, drift and noise are least-squares estimates." * is_estimated,
            prediction_column="coefficient",
            domain_boundary_message=(
                "the loss decreases all the way to rewards under which the value is infinite. "
                "Either the expert does not stabilize the state, or too little of each episode was "
                "observed to show that every control has a cost. Check A, B, the features and the "
                "horizon, or give more steps."
            ),
            certificate_unsupported_reason=(
                "it does not apply to a LinearQuadratic model, whose features are unbounded"
            ),
        )

    def __repr__(self) -> str:
        return f"LinearQuadratic({len(self.names)} features, {self.format_description()})"

    @override
    def format_description(self) -> str:
        horizon = "no horizon" if self.horizon is None else f"horizon {self.horizon}"
        return (
            f"Linear dynamics in {format_count(len(self.states), 'state')} and "
            f"{format_count(len(self.controls), 'control')}, {horizon}, "
            f"discount {self.discount:.12g}, temperature {self.temperature:g}"
        )

    @override
    def solve(self, theta: ThetaLike) -> QuadraticSolution:
        """Return the soft-optimal policy and values.

        Parameters
        ----------
        theta : (d,) array, or mapping from feature name to coefficient

        Returns
        -------
        QuadraticSolution

        Raises
        ------
        InputError
            If the value is infinite at `theta`.
        """
        return QuadraticSolution(self._spec, validate_theta(theta, self.names))

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> QuadraticLoss:
        return build_loss(self._spec, episodes, method)

    @override
    def get_capability[C: Capability](self, kind: type[C]) -> C | None:
        if (estimate := self._spec.dynamics_estimate) is not None:
            capability = QuadraticFirstStage(self, self._spec, estimate, self._with_dynamics)
            if isinstance(capability, kind):
                return capability
        return super().get_capability(kind)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        start = self._spec.start or capabilities.estimate_start(self._spec, episodes)
        return (
            self
            if start is self._spec.start
            else self._with_spec(copy.replace(self._spec, start=start))
        )

    @override
    def analyze_rank(self) -> RankAnalysis:
        return analyze_system_rank(self._spec.system, self._spec.start)

    @override
    def compute_divergences(self, a: object, b: object) -> Divergences:
        first, second = self._validate_controller(a, "a"), self._validate_controller(b, "b")
        start = require_start(self._spec.start)
        return Divergences(
            divergences.compute_kl(first, second, start),
            divergences.compute_kl(second, first, start),
            divergences.compute_squared_hellinger(first, second, start),
        )

    @override
    def compute_outcomes(self, theta: Floats) -> capabilities.QuadraticOutcomes:
        return capabilities.QuadraticOutcomes(self._spec, theta)

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        return capabilities.format_noise_notes(self._spec, episodes)

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        spec = self.with_observed_start(episodes)._spec
        return capabilities.create_plot_builders(spec, episodes, theta)

    @override
    def definition(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, including any estimated dynamics."""
        estimate = self._spec.dynamics_estimate
        sample = {} if estimate is None else {"estimated_from": estimate.episodes}
        return self._get_arguments() | sample

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        model = cls(**{key: definition[key] for key in definition if key != "estimated_from"})
        if "estimated_from" not in definition:
            return model
        return model._with_dynamics(_estimate_dynamics(definition["estimated_from"]), None)

    def _get_arguments(self) -> dict[str, Any]:
        """Return the arguments of the constructor."""
        return self._input_arrays | {
            "noise": self._input_arrays["noise"] if self._spec.is_noise_specified else None,
            "features": dict(self._feature_forms),
            "horizon": self.horizon,
            "discount": self.discount,
            "start": None if self._spec.start is None else tuple(self._spec.start),
            "temperature": self.temperature,
            "states": self.states,
            "controls": self.controls,
        }

    @override
    def changed(self, **changes: Any) -> Self:
        """Return a model with some arguments replaced.

        Parameters
        ----------
        **changes
            Any arguments of `LinearQuadratic`. `features` affects only those that it names.
            If `A`, `B`, `drift` or `noise` changes, all four are treated as known.

        Returns
        -------
        LinearQuadratic
        """
        definition = self._get_arguments()
        for name in changes.keys() - definition.keys():
            raise InputError(f"{name!r} cannot be changed. Choose from {', '.join(definition)}.")
        if isinstance(changes.get("features"), Mapping):
            changes["features"] = self._feature_forms | {
                str(name): form for name, form in changes["features"].items()
            }
        model = type(self)(**definition | changes)
        if changes.keys() & _DYNAMICS_ARGUMENTS:
            return model
        return model._with_estimate(self._spec.dynamics_estimate)

    @override
    def with_discount(self, discount: float) -> Self:
        return self.changed(discount=discount)

    def _with_dynamics(self, estimate: DynamicsEstimate, perturbation: Floats | None) -> Self:
        """Return this model with the dynamics of `estimate`, after any `perturbation`."""
        model = self.changed(**estimate.compute_model_arguments(perturbation))
        return model._with_estimate(estimate)

    def _with_estimate(self, estimate: DynamicsEstimate | None) -> Self:
        """Return this model with `estimate` recorded as the source of its dynamics."""
        return self._with_spec(copy.replace(self._spec, dynamics_estimate=estimate))

    def _with_spec(self, spec: QuadraticSpec) -> Self:
        """Return this model with `spec`, without repeating the constructor's validation."""
        other = copy.copy(self)
        other._spec = spec
        return other

    def _validate_controller(self, behavior: object, name: str) -> GaussianController:
        """Return the controller of a solution or a policy, under this model's dynamics."""
        policy = behavior.policy if isinstance(behavior, QuadraticSolution) else behavior
        n, m = len(self.states), len(self.controls)
        if not isinstance(policy, GaussianPolicy):
            raise InputError(
                f"{name} is a {type(behavior).__name__}. Give a theta, or the fit, solution or "
                "policy of a LinearQuadratic model."
            )
        parts = (policy.gain, (m, n)), (policy.intercept, (m,)), (policy.covariance, (m, m))
        gain, intercept, covariance = (
            self._spec.system.broadcast_to_steps(
                inputs.validate_per_step(value, f"The policy {name}", shape, self.horizon)
            )
            for value, shape in parts
        )
        precision_factors = np.linalg.inv(np.linalg.cholesky(covariance))
        return GaussianController(
            self._spec.system, np.dstack([gain, intercept]), precision_factors
        )


def _estimate_dynamics(demonstrations: object) -> DynamicsEstimate:
    """Validate the user's `demonstrations`, and regress their next states."""
    episodes = to_demonstrations(demonstrations)
    if isinstance(episodes, PooledDemonstrations):
        raise InputError(
            f"demonstrations holds {len(episodes.sets):,} sets. Put the episodes in one set, or "
            "call from_demonstrations for each and fit Pooled([model, ...])."
        )
    return DynamicsEstimate.from_episodes(episodes)
