"""The public class of the model-free family."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.diagnostics import SummaryNotes
from fastirl.base.feature_basis import (
    FormulaFeatures,
    attach_basis,
    find_basis_conflict,
    list_bases,
    merge_bases,
)
from fastirl.base.fitted_basis import BasisErrors, FittedBasis
from fastirl.base.loss import Method
from fastirl.base.model import Capability, Model, ModelTags
from fastirl.base.parameters import make_unique_name, validate_theta
from fastirl.base.prediction import (
    ChoiceCounting,
    ChoiceCounts,
    Discounting,
    Prediction,
)
from fastirl.data.episodes import Episodes
from fastirl.data.feature_functions import FeatureFunction
from fastirl.demonstrations import Demonstrations
from fastirl.models.model_free import inputs
from fastirl.models.model_free.features import BasisFunction, Features
from fastirl.models.model_free.first_stage import (
    FirstStageFit,
    compute_digest,
    compute_policy_variances,
    fit_first_stage,
)
from fastirl.models.model_free.formulas import ExpressionFunction
from fastirl.models.model_free.loss import ModelFreeLoss
from fastirl.models.model_free.notes import format_notes
from fastirl.models.model_free.prediction import DecisionOutcomes
from fastirl.models.model_free.sample import flatten_decisions
from fastirl.models.model_free.serialization import decode_first_stage, encode_first_stage
from fastirl.models.model_free.solution import ModelFreeSolution
from fastirl.models.model_free.values import ContinuationValues, compute_regressors
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label, TableLike, ThetaLike
lazy from fastirl.data.tables import TableOptions

_COUNTERFACTUAL_MESSAGE = (
    "A counterfactual needs the dynamics, and a ModelFree model has none: its continuation values "
    "hold only near the observed behavior. With a simulator, solve a Continuous model that has the "
    "same features at the changed `fit.theta`, or train an agent on `fit.reward_wrapper(env)`."
)


class ModelFree(
    Model,
    Serializable,
    FittedBasis,
    FormulaFeatures,
    Prediction,
    ChoiceCounting,
    SummaryNotes,
):
    """A decision problem with real-valued states, discrete actions and unknown dynamics.

    `fit` estimates the value of the next state by temporal differences, on a basis that grows
    until further terms do not matter. The standard errors include the transitions and the basis.

    Parameters
    ----------
    features : function, str or dict
        `features(states, actions)` takes (m, dim) and (m, k) arrays, and returns an (m, d) array
        or a dict from name to (m,) array. If the state's columns have names, it may also be a
        formula over them and `action`, or a dict from name to expression.
    actions : (A,) or (A, k) array, or list of labels
        The actions, all of which are available in every state.
    discount : float
        From 0 to 1. A discount of 1 needs a horizon, or episodes that terminate.
    horizon : int, optional
        The number of decisions; by default unlimited.
    basis : "auto" or function
        `basis(states)` returns an (m, K) array, whose columns get separate coefficients for each
        action. It may also take the actions. A constant, and terms in the time, are added.
    temperature : float
        The scale of the noise in choices, in units of reward.
    names : sequence of str, optional
        Names for the columns of an array of features; by default x0, x1, ...
    state_names : sequence of str, optional
        Names for the state's columns; by default those of the table that was read.

    Examples
    --------
    >>> import fastirl
    >>> model = ModelFree(lambda s, a: {"gain": s[:, 0] * a[:, 0]}, actions=[0, 1], discount=0)
    >>> data = Demonstrations([[[2.0]], [[2.0]]], [[1], [0]], weights=[30, 10])
    >>> fastirl.fit(model, data).theta.round(4).to_dict()
    {'gain': 0.5493}
    """

    demonstrations: Demonstrations
    """The episodes that `from_demonstrations` read."""

    def __init__(
        self,
        features: inputs.FeaturesLike,
        *,
        actions: ArrayLike | Sequence[Label],
        discount: float = 1.0,
        horizon: int | None = None,
        basis: str | BasisFunction = "auto",
        temperature: float = 1.0,
        names: Iterable[str] | None = None,
        state_names: Iterable[str] | None = None,
    ) -> None:
        self._source = features
        self._spec = inputs.build_spec(
            features, actions, discount, horizon, basis, temperature, names, state_names
        )
        self._first_stage: FirstStageFit | None = None
        self._observed_episodes: Episodes | None = None

    @classmethod
    def from_demonstrations(
        cls,
        demonstrations: Demonstrations | TableLike,
        features: inputs.FeaturesLike,
        *,
        actions: ArrayLike | Sequence[Label] | None = None,
        discount: float = 1.0,
        horizon: int | None = None,
        basis: str | BasisFunction = "auto",
        temperature: float = 1.0,
        names: Iterable[str] | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Build a model for some episodes, which become its `demonstrations`.

        Parameters
        ----------
        demonstrations : Demonstrations, path or data frame
            A table has one row for each decision.
        features, discount, horizon, basis, temperature, names
            As in the constructor. Text refers to the action by the name of its column.
        actions : array or list, optional
            By default, those observed.
        **options
            As in `Demonstrations.from_table`, such as `state=["position", "velocity"]`. For a
            `Demonstrations`, only `state` and `action`, which name its columns.

        Returns
        -------
        ModelFree
        """
        data = inputs.read_demonstrations(demonstrations, options)
        model = cls(
            features,
            actions=inputs.list_observed_actions(data) if actions is None else actions,
            discount=discount,
            horizon=horizon,
            basis=basis,
            temperature=temperature,
            names=names,
            state_names=options.get("state"),
        )
        if "action" in options:
            model._spec = inputs.name_action_columns(model._spec, options["action"])
        model._spec, model.demonstrations = inputs.resolve_spec(model._spec, features, data), data
        return model

    @cached_property
    @override
    def names(self) -> tuple[str, ...]:
        """The names of the features."""
        features = self._spec.features
        if features is not None and (
            names := features.names or features.probe_names(self._spec.actions)
        ):
            return names
        raise InputError(
            "The names of these features depend on the state's columns, which the model has not "
            "seen. Build it with ModelFree.from_demonstrations, or use a fit's `model`."
        )

    @property
    def features(self) -> FeatureFunction:
        """The features as a function of states and actions, also if they were given as text."""
        assert self.names and self._spec.features
        return self._spec.features.function

    @property
    @override
    def tags(self) -> ModelTags:
        spec = self._spec
        return ModelTags(
            temperature=spec.temperature,
            discount=spec.discount,
            horizon=spec.horizon,
            allows_censoring=True,
            has_transitions=not spec.is_myopic,
            has_estimated_transitions=not spec.is_myopic,
            certificate_unsupported_reason="it needs known dynamics, and a ModelFree has none",
            counterfactual_unsupported_message=_COUNTERFACTUAL_MESSAGE,
        )

    def __repr__(self) -> str:
        return f"ModelFree({self.format_description()})"

    @override
    def format_description(self) -> str:
        spec = self._spec
        parts = [
            format_count(spec.state_dimension, "state column") if spec.state_dimension else "",
            format_count(len(spec.actions), "action"),
            "unknown dynamics",
            f"horizon {spec.horizon}" if spec.horizon else "",
            f"discount {spec.discount:g}",
            f"temperature {spec.temperature:g}",
        ]
        return ", ".join(filter(None, parts))

    @override
    def solve(self, theta: ThetaLike) -> ModelFreeSolution:
        """Return the policy and the reward of a fitted model, `fit.model`.

        Parameters
        ----------
        theta : (d,) array, or mapping from feature name to coefficient
            Near the estimate, since later choices are taken to follow the fitted policy.

        Returns
        -------
        ModelFreeSolution
        """
        return ModelFreeSolution(self._spec, self._get_values(), validate_theta(theta, self.names))

    @override
    def fit_basis(self, episodes: Episodes) -> Self:
        spec, stage = inputs.resolve_spec(self._spec, self._source, episodes), self._first_stage
        if spec.is_myopic:
            return self if spec is self._spec else self._replace(_spec=spec)
        decisions, fixed = flatten_decisions(spec, episodes), None
        if stage and stage.digest == compute_digest(episodes, decisions):
            if stage.has_weights(episodes):
                return self
            # A bootstrap's duplicates would make noise look significant, so it keeps the terms.
            fixed = stage.values if (episodes.weights >= 2 * stage.weights).any() else None
        return self._replace(
            _spec=spec, _first_stage=fit_first_stage(spec, episodes, decisions, fixed)
        )

    @override
    def get_basis_errors(self) -> BasisErrors | None:
        return None if self._first_stage is None else self._first_stage.errors

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> ModelFreeLoss:
        if method != "mle":
            raise InputError(
                "Min-Max needs the value of each first state under other policies, which a "
                "ModelFree model cannot estimate without dynamics. Use method='mle'."
            )
        model = self if self._is_fitted else self.fit_basis(episodes)
        spec, stage = model._spec, model._first_stage
        decisions, scores = flatten_decisions(spec, episodes), None
        if stage and stage.digest == compute_digest(episodes, decisions):
            scores = stage.transition_scores
        regressors = compute_regressors(
            spec, model._get_values(), decisions.states, decisions.steps
        )
        theta = stage.theta if stage else np.zeros(len(model.names))
        return ModelFreeLoss(
            episodes, decisions.actions, regressors, scores, spec.temperature, theta
        )

    @override
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        bases = [merge_bases(list_bases(model.names)) for model in models]
        common = merge_bases(bases)
        if key := next(filter(None, (find_basis_conflict(common, basis) for basis in bases)), None):
            raise InputError(
                f"The formula's {key} has other parameters in each model, because each derived "
                "them from its own episodes. Write them as numbers, as in I((x - 2) / 5)."
            )
        return list(models)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        return (
            self
            if self._observed_episodes is episodes
            else self._replace(_observed_episodes=episodes)
        )

    @override
    def with_step_constant(self) -> Self | None:
        stage, features = self._first_stage, self._spec.features
        if not (stage and stage.lacks_constant and features):
            return None
        names = (*self.names, make_unique_name("constant", self.names))
        extended = Features(partial(inputs.append_constant, features), names)
        return self._replace(_spec=replace(self._spec, features=extended), _first_stage=None)

    @override
    def compute_outcomes(self, theta: Floats) -> DecisionOutcomes:
        if self._observed_episodes is None:
            raise InputError("A ModelFree model predicts at observed states. Use `fit.predict()`.")
        return self._build_outcomes(self._observed_episodes, theta)

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        return self._build_outcomes(episodes, theta).count_choices()

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        values = self._get_values()
        return [] if values is None else format_notes(self._spec, values, episodes)

    @override
    def require_capability[C: Capability](self, kind: type[C]) -> C:
        if issubclass(kind, Discounting):
            raise InputError(
                "A ModelFree model cannot estimate its discount, because each discount needs its "
                "own basis. Fit it at several discounts, and compare their `cross_validate()`."
            )
        return super().require_capability(kind)

    @override
    def definition(self) -> dict[str, Any]:
        spec, function = self._spec, self.features
        return {
            "features": function.sources if isinstance(function, ExpressionFunction) else function,
            "actions": spec.actions,
            "discount": spec.discount,
            "horizon": spec.horizon,
            "basis": spec.basis or "auto",
            "temperature": spec.temperature,
            "names": list(self.names),
            "formula_basis": merge_bases(list_bases(self.names)),
            "state_names": spec.state_names,
            "action_names": spec.action_names,
            "state_dimension": spec.state_dimension,
            "first_stage": self._first_stage and encode_first_stage(self._first_stage),
        }

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        arguments, source = dict(definition), definition["features"]
        if isinstance(source, str):
            raise InputError("features is a formula, which is never evaluated from a file.")
        formula_basis = arguments.pop("formula_basis")
        names = attach_basis(arguments.pop("names"), formula_basis)
        action_names, stage = arguments.pop("action_names"), arguments.pop("first_stage")
        dimension = arguments.pop("state_dimension")
        model = cls(**arguments)
        spec = inputs.name_action_columns(model._spec, action_names)
        function = (
            ExpressionFunction(source, inputs.get_columns(spec), formula_basis)
            if isinstance(source, Mapping)
            else source
        )
        model._spec = replace(spec, features=Features(function, names), state_dimension=dimension)
        model._first_stage = stage and decode_first_stage(stage)
        return model

    @property
    def _is_fitted(self) -> bool:
        spec = self._spec
        is_resolved = bool(spec.features and spec.features.names and spec.state_dimension)
        return is_resolved and (spec.is_myopic or self._first_stage is not None)

    def _get_values(self) -> ContinuationValues | None:
        if not self._is_fitted:
            raise InputError(
                "A ModelFree model has no dynamics, so it has a policy only once it is fitted to "
                "episodes. Use the `model` or the `solution` of a fit."
            )
        return None if self._first_stage is None else self._first_stage.values

    def _build_outcomes(self, episodes: Episodes, theta: Floats) -> DecisionOutcomes:
        values = self._get_values()
        compute_variances = partial(compute_policy_variances, self._spec, values, episodes)
        return DecisionOutcomes(self._spec, values, episodes, theta, compute_variances)

    def _replace(self, **attributes: object) -> Self:
        other = copy.copy(self)
        other.__dict__.pop("names", None)
        other.__dict__.update(attributes)
        return other
