"""The public class of the continuous family."""

import copy
from collections.abc import Iterable
from typing import Any, Self, override

from numpy.typing import ArrayLike

from fastirl.base.diagnostics import (
    Divergences,
    Identifiability,
    PlotBuilders,
    Plotting,
    PolicyComparison,
)
from fastirl.base.error_sources import MeshAssessment, Refinement
from fastirl.base.loss import Method, RankAnalysis
from fastirl.base.model import Model, ModelTags
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import Discounting, Modification, Prediction
from fastirl.base.rewards import NonlinearReward, RewardFunction, RewardMesh
from fastirl.base.transition_check import TransitionCheck, TransitionMismatch
from fastirl.data.episodes import Episodes
from fastirl.data.feature_functions import FeatureFunction
from fastirl.models.continuous import (
    mesh_selection,
    mesh_serialization,
    meshing,
    residuals,
    reward_refinement,
    transition_check,
)
from fastirl.models.continuous.capabilities import (
    analyze_rank,
    compute_trajectory_divergences,
    create_plot_builders,
)
from fastirl.models.continuous.definition import (
    build_scenario_spec,
    build_spec,
    change_arguments,
    get_arguments,
    resolve_environment,
    validate_discount,
)
from fastirl.models.continuous.diagnostics import VisitedPoints
from fastirl.models.continuous.environments import StateSetter
from fastirl.models.continuous.episodes import ObservedPoints
from fastirl.models.continuous.loss import (
    ContinuousLoss,
    QueryCache,
    build_loss,
)
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.outcomes import ContinuousOutcomes
from fastirl.models.continuous.reward_loss import ContinuousRewardLoss
from fastirl.models.continuous.simulator import StepFunction, TerminalFunction
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spaces import (
    Bounds,
    Box,
    StartDistribution,
    StartFunction,
)
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import ThetaLike


class Continuous(
    Model,
    Serializable,
    Discounting,
    Prediction,
    Modification,
    Plotting,
    Identifiability,
    PolicyComparison,
    Refinement,
    NonlinearReward,
    RewardMesh,
    TransitionCheck,
):
    """A decision problem with continuous states, any simulator and a reward linear in features.

    Values are interpolated on a grid or, from four dimensions, fitted by regression. `fit` refines
    the approximation until its error is small, and includes the rest in the standard errors.

    Parameters
    ----------
    step : function
        `step(states, actions, rng)` takes (m, dim) and (m, k) arrays and returns the next states.
        It draws any noise from `rng`, a NumPy generator.
    features : function
        `features(states, actions)` returns an (m, d) array, or a dict from name to (m,) array.
    state_bounds : (low, high)
        The region that the nodes cover. States are not clipped to it.
    action_bounds : (low, high)
        The box of possible actions, with Lebesgue measure as the reference measure.
    actions : (A,) or (A, k) array
        A finite set of actions, in place of `action_bounds`.
    horizon : int, optional
        The number of decisions. Without it, `discount` must be below 1.
    discount : float
        From 0 to 1.
    terminal : function, optional
        `terminal(states)` returns (m,) booleans: whether entering each state ends the episode.
    start : state, (m, dim) array of equally likely states, or function `start(m, rng)`, optional
        Without it, fits use the observed first states.
    temperature : float
        The scale of the noise in choices, in units of reward.
    resolution : int, optional
        Interpolate on this many nodes per state axis; above four dimensions, the total number.
    budget : float
        The maximum number of multiplications in one backward pass. Memory is up to 3 bytes each.
    names : sequence of str, optional
        Names for the columns of an array of features; by default x0, x1, ...
    subjective_dynamics : bool
        Whether `step` is the agent's belief, which the observed transitions may contradict.
        By default, `fit` raises `InputError` if a contradiction materially changes the estimate.

    Notes
    -----
    An episode has terminated if its final state is terminal or it is flagged. An action outside
    `action_bounds` is rejected. Gaussian noise is integrated with its exact mean and covariance,
    and other common distributions are stratified; the rest use Monte Carlo, which needs a finer
    mesh. Without a horizon, fitted values can diverge; the result is then the last basis that did
    not or, in four dimensions, a grid. With `resolution` or a neural reward, more than four
    dimensions use scattered nodes.

    `Fit.counterfactual` can change `step` or `env`, `features`, `terminal`, `actions`, the bounds,
    `horizon`, `discount`, `start`, `temperature` and `budget`. Its tables are "policy", "rewards",
    "welfare", "totals" and, for discrete actions, "shares".

    Examples
    --------
    >>> model = Continuous(
    ...     lambda x, u, rng: x + u,
    ...     lambda x, u: {"effort": u[:, 0] ** 2},
    ...     state_bounds=([-9], [9]),
    ...     action_bounds=([-6], [6]),
    ...     horizon=1,
    ... )
    >>> model.solve([-0.5]).density([0.0], [0.0]).round(3)
    array([0.399])
    """

    def __init__(
        self,
        step: StepFunction,
        features: FeatureFunction,
        *,
        state_bounds: Bounds,
        action_bounds: Bounds | None = None,
        actions: ArrayLike | None = None,
        horizon: int | None = None,
        discount: float = 1.0,
        terminal: TerminalFunction | None = None,
        start: ArrayLike | StartFunction | None = None,
        temperature: float = 1.0,
        resolution: int | None = None,
        budget: float = 1e9,
        names: Iterable[str] | None = None,
        subjective_dynamics: bool = False,
    ) -> None:
        self._set_spec(
            build_spec(
                *(step, features, state_bounds, action_bounds, actions, horizon, discount),
                *(terminal, start, temperature, resolution, budget, names, subjective_dynamics),
            )
        )
        self._query_cache = QueryCache()
        # For a counterfactual, a list that receives the spec with a mesh for its first theta.
        self._scenario_specs: list[ContinuousSpec] | None = None

    @classmethod
    def from_gymnasium(
        cls,
        env: object,
        features: FeatureFunction,
        *,
        set_state: StateSetter | None = None,
        **options: object,
    ) -> Self:
        """Use a Gymnasium environment as the simulator, with its observation as the state.

        Parameters
        ----------
        env : gymnasium.Env
            With a `Box` of observations, and `Discrete` or `Box` actions. It gives the bounds, the
            start and the terminations. Its own reward is not used.
        features : function
            As in `Continuous`.
        set_state : function, optional
            `set_state(env, observation)` writes the state into the unwrapped environment. It is
            not needed for the classic control tasks, or where `env.state` is the observation.
        **options
            Those of `Continuous`. Without `horizon` or `discount`, the horizon is the time limit.

        Returns
        -------
        Continuous

        Raises
        ------
        InputError
            If setting the state does not reproduce the environment's own transitions.
        """
        if not options.keys() & {"horizon", "discount"}:
            options["horizon"] = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        arguments = {"env": env, "set_state": set_state, "features": features, **options}
        return cls(**resolve_environment(arguments))

    @property
    @override
    def tags(self) -> ModelTags:
        return ModelTags(
            temperature=self.temperature,
            discount=self.discount,
            horizon=self.horizon,
            allows_censoring=True,
            has_start=self._spec.start is not None,
            prediction_column="mean_action"
            if isinstance(self._spec.actions, Box)
            else "probability",
        )

    def __repr__(self) -> str:
        return (
            f"Continuous({format_count(len(self.names), 'feature')}, {self.format_description()})"
        )

    @override
    def format_description(self) -> str:
        parts = [
            format_count(len(self._spec.state_bounds), "state dimension"),
            "no horizon" if self.horizon is None else f"horizon {self.horizon}",
            *[f"discount {self.discount:g}"] * (self.discount < 1),
            f"temperature {self.temperature:g}",
        ]
        text = ", ".join(parts)
        return text if self.mesh is None else f"{text}; {self.mesh}"

    @property
    def discount(self) -> float:
        """The factor on the value of the next state."""
        return self._spec.discount

    @property
    def mesh(self) -> Mesh | None:
        """The mesh of a fitted model, `fit.model`; otherwise None."""
        return self._spec.mesh

    @override
    def solve(self, theta: ThetaLike) -> ContinuousSolution:
        """Return the soft-optimal policy and values.

        Parameters
        ----------
        theta : (d,) array, or mapping from feature name to coefficient

        Returns
        -------
        ContinuousSolution
            On this model's mesh, or else on one that is selected for `theta`.
        """
        spec, theta = self._spec, validate_theta(theta, self.names)
        if self._scenario_specs:
            return ContinuousSolution(self._scenario_specs[0].with_discount(spec.discount), theta)
        if spec.mesh is None:
            spec = spec.with_mesh(mesh_selection.build_mesh_for_policies(spec, [(spec, theta)]))
        elif self._scenario_specs is not None:
            spec = spec.with_mesh(mesh_selection.adapt_to_policy(spec, theta))
        if self._scenario_specs is not None:
            self._scenario_specs.append(spec)
        return ContinuousSolution(spec, theta)

    @override
    def compute_outcomes(self, theta: Floats) -> ContinuousOutcomes:
        solution, observed = self.solve(theta), self._spec.observed
        theta = solution.theta
        if observed is None:
            raise InputError("Predictions are made at observed states. Use a fit's `predict`.")
        if self._scenario_specs is None and self.mesh:  # theta may be far from the estimate
            mesh = mesh_selection.adapt_to_policy(solution.spec, theta)
            solution = ContinuousSolution(solution.spec.with_mesh(mesh), theta)
        return ContinuousOutcomes(solution, observed)

    @override
    def changed(self, **changes: Any) -> Self:
        model = type(self)(**change_arguments(self._spec, changes))
        if "start" not in changes and "env" not in changes:  # keeps the start's weights
            model = model._with_spec(copy.replace(model._spec, start=self._spec.start))
        return model._as_scenario_of(self._spec)

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        if not isinstance(fitted, Continuous) or fitted._spec.simulator is self._spec.simulator:
            return self.with_observed_start(episodes)
        return self._as_scenario_of(fitted.with_observed_start(episodes)._spec)

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> ContinuousLoss:
        if self.mesh is None:
            mesh = mesh_selection.build_default_mesh(self._spec, self._extract_visited(episodes))
            return self.with_mesh(mesh).build_loss(episodes, method)
        return build_loss(self._spec, episodes, method, self._query_cache)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        spec, decisions = self._spec, self._spec.extract_decisions(episodes)
        if spec.observed is None:
            spec = copy.replace(spec, observed=ObservedPoints.from_decisions(episodes, decisions))
        is_initial = decisions.is_from_start & (decisions.weights > 0)
        if spec.start is not None or not is_initial.any():
            return self._with_spec(spec)
        states, weights = decisions.states[is_initial], decisions.weights[is_initial]
        start = StartDistribution(states, len(spec.state_bounds), weights / weights.sum())
        return self._with_spec(copy.replace(spec, start=start))

    def with_mesh(self, mesh: Mesh) -> Self:
        # Pins the mesh, so that `solve` and `compare` do not select one.
        return self._with_spec(self._spec.with_mesh(mesh))

    @property
    @override
    def is_adaptive(self) -> bool:
        return self._spec.is_adaptive

    @property
    @override
    def needs_estimate(self) -> bool:
        return self._spec.has_fitted_values

    @override
    def build_initial_mesh(self, episodes: Episodes) -> Self:
        return self.with_mesh(
            mesh_selection.build_initial_mesh(self._spec, self._extract_visited(episodes))
        )

    @override
    def assess_mesh(self, episodes: Episodes, theta: Floats | None) -> MeshAssessment:
        def measure_residual(theta: Floats) -> residuals.ResidualSizes:
            return residuals.measure_residuals(self.build_loss(episodes, "mle").evaluate(theta))

        observed = self._extract_visited(episodes)
        mesh, spacing, fault, remark = mesh_selection.assess_mesh(
            self._spec, observed, theta, measure_residual
        )
        next_model = None if mesh is None else self.with_mesh(mesh)
        return MeshAssessment(next_model, spacing, fault, remark)

    @override
    def estimate_gradient_error(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> Floats | None:
        if not self._spec.has_fitted_values:
            return None
        evaluation = self.build_loss(episodes, method).evaluate(theta)
        return residuals.estimate_gradient_error(episodes, evaluation)

    @override
    def estimate_transition_mismatches(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> list[TransitionMismatch]:
        spec = self._spec
        if not spec.discount or (spec.has_subjective_dynamics and method == "mle"):
            return []
        evaluation = self.build_loss(episodes, method).evaluate(theta)
        return transition_check.estimate_transition_mismatches(spec, episodes, evaluation, theta)

    @override
    def with_default_mesh(self, episodes: Episodes) -> Self:
        visited = self._extract_visited(episodes)
        # A basis that was selected for a linear reward does not suit a flexible one.
        mesh = None if self._spec.has_fitted_values else self.mesh
        return self.with_mesh(mesh or meshing.build_default_mesh(self._spec, visited))

    @override
    def refine_for_reward(
        self, reward: RewardFunction, episodes: Episodes
    ) -> tuple[Self | None, str]:
        reward_spec = self.with_reward(reward)._spec
        mesh, fault = reward_refinement.refine_for_reward(self._spec, reward_spec, episodes)
        return None if mesh is None else self.with_mesh(mesh), fault

    @override
    def build_reward_loss(self, episodes: Episodes, method: Method) -> ContinuousRewardLoss:
        return self.with_default_mesh(episodes).build_loss(episodes, method).reward_loss

    @override
    def without_lookahead(self) -> Self:
        return self.with_discount(0.0)

    @override
    def with_discount(self, discount: float) -> Self:
        return self._with_spec(self._spec.with_discount(validate_discount(discount, self.horizon)))

    @override
    def with_reward(self, reward: RewardFunction) -> Self:
        original = self._spec.simulator

        def compute_reward(states: Floats, actions: Array) -> dict[str, Floats]:
            return {"reward": reward(original.compute_features(states, actions))}

        return self._with_spec(self._spec.with_simulator(original.with_features(compute_reward)))

    @override
    def analyze_rank(self) -> RankAnalysis:
        return analyze_rank(self._spec)

    @override
    def compute_divergences(self, a: object, b: object) -> Divergences:
        return compute_trajectory_divergences(self._spec, a, b)

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        return create_plot_builders(self.solve(theta), episodes)

    @override
    def definition(self) -> dict[str, Any]:
        mesh = self.mesh and mesh_serialization.serialize_mesh(self.mesh)
        return get_arguments(self._spec) | {"mesh": mesh}

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        keys = definition.keys() - {"mesh", "myopic"}
        model = cls(**resolve_environment({key: definition[key] for key in keys}))
        model = model.without_lookahead() if definition.get("myopic") else model
        if definition["mesh"] is None:
            return model
        mesh = mesh_serialization.deserialize_mesh(definition["mesh"], model._spec)
        return model.with_mesh(mesh_selection.validate_mesh_cost(model._spec, mesh))

    def _as_scenario_of(self, fitted: ContinuousSpec) -> Self:
        """Return this model with the decisions of `fitted`, and any usable start and grid."""
        scenario = self._with_spec(build_scenario_spec(self._spec, fitted))
        scenario._scenario_specs = [] if fitted.observed else None
        return scenario

    def _extract_visited(self, episodes: Episodes) -> VisitedPoints:
        """Return the decisions of positive weight in `episodes`."""
        return VisitedPoints.from_decisions(self._spec.extract_decisions(episodes))

    def _with_spec(self, spec: ContinuousSpec) -> Self:
        """Return this model with `spec`, without repeating the constructor's validation."""
        if spec is self._spec:
            return self
        other = copy.copy(self)
        other._set_spec(spec)
        if spec.mesh is not self.mesh or spec.simulator is not self._spec.simulator:
            other._query_cache, other._scenario_specs = QueryCache(), None
        return other

    def _set_spec(self, spec: ContinuousSpec) -> None:
        self._spec, self.names = spec, spec.simulator.names
        self.horizon, self.temperature = spec.horizon, spec.temperature
