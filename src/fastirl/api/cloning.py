"""Behavioral cloning: estimation of the policy directly, without a reward or the dynamics.

A clone is a table of action frequencies, or the fit of a model with discount 0.
"""

from dataclasses import dataclass
from typing import Any, cast, override

import pandas as pd

from fastirl.api.fitting import fit
from fastirl.api.myopic_models import build_vector_model, has_real_values
from fastirl.api.result import Fit
from fastirl.api.table_clone import TableClone
from fastirl.base.agent import Agent, Conditions, DeployableSolution, build_agent
from fastirl.base.behavior import require_finite_mdp, validate_single_model
from fastirl.base.model import Model
from fastirl.base.solution import TrainedModel
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.models.tabular.cloning import build_myopic_spec
from fastirl.models.tabular.model import Tabular
from fastirl.utils.arrays import Floats, validate_number, validate_option
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count


def clone(
    model: Model | Demonstrations | None = None,
    demonstrations: Demonstrations | None = None,
    *,
    kind: str | None = None,
    by_step: bool | None = None,
    smoothing: float = 0.0,
    features: Any = None,
    penalty: float = 0.0,
) -> TableClone | LinearClone:
    """Estimate the policy directly, without the dynamics. `compare` accepts the result.

    Parameters
    ----------
    model : Tabular, optional
        Without one, as in `clone(demonstrations)`, the states and actions are those observed.
    demonstrations : Demonstrations
    kind : "table" or "linear", optional
        The observed action frequencies in each state, or a policy that is linear in features:
        a softmax or, for continuous actions, a Gaussian. By default a table, unless the states
        are real numbers or vectors.
    by_step : bool, optional
        For a table: estimate each step separately. By default, true if the model has a horizon.
    smoothing : float
        For a table: a pseudocount added to every allowed action. With 0, an unobserved action
        in an observed state has probability 0.
    features : optional
        For a softmax: in any form that `Tabular` takes; by default the model's. A feature of
        the state alone gets one coefficient for each action but the first. For real-valued
        states, as in `ModelFree`; by default the state's columns.
    penalty : float
        For a softmax: as in `fit`.

    Returns
    -------
    TableClone or LinearClone
        Its `policy` is (T, S, A), or (S, A) without a horizon.

    Notes
    -----
    The transitions only validate the demonstrations. A softmax has the model's temperature,
    reference and offset, and an intercept for each action but the first. It may have no finite
    estimate if an action is never observed; `penalty` gives one.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0], [0, 0]], {"first": [[1, 0], [1, 0]]}, discount=0.9)
    >>> fastirl.clone(model, fastirl.Demonstrations([[0, 0, 0, 0]], [[0, 0, 1, 0]])).policy
    array([[0.75, 0.25],
           [0.5 , 0.5 ]])
    """
    if demonstrations is None and not isinstance(model, Model):
        model, demonstrations = None, model
    if model is not None:
        model = validate_single_model(cast(Model, model), "clone")
    demonstrations = validate_demonstrations(demonstrations)
    states = demonstrations.state_sequences
    has_vectors = not isinstance(model, Tabular) and (
        states.entries.ndim > 1 or has_real_values(states)
    )
    default_kind = "linear" if has_vectors else "table"
    kind = default_kind if kind is None else validate_option(kind, "kind", ("table", "linear"))
    if kind == "linear" and (by_step is not None or smoothing):
        raise InputError("`by_step` and `smoothing` are for kind='table'. Leave them out.")
    if has_vectors:
        if model is not None or kind == "table":
            raise InputError(
                "The states are real-valued, so there is no table of them. Call "
                "clone(demonstrations), without a model or `kind`."
            )
        model = build_vector_model(demonstrations, features)
        return LinearClone(model, fit(model, demonstrations, penalty=penalty))
    if model is None:
        if kind == "linear" and features is None:
            raise InputError(
                "Labeled states have no coordinates. Give `features`, such as a formula."
            )
        model = _build_observed_model(demonstrations, features, by_step=bool(by_step))
        features = None if kind == "linear" else features
    horizon = require_finite_mdp(model, "clone").horizon
    if kind == "linear":
        if not isinstance(model, Tabular):
            raise InputError(f"kind='linear' needs a Tabular model, not a {type(model).__name__}.")
        myopic_model = Tabular.from_spec(build_myopic_spec(model.spec, features))
        return LinearClone(model, fit(myopic_model, demonstrations, penalty=penalty))
    if features is not None or penalty:
        raise InputError("`features` and `penalty` are for a softmax. Add kind='linear'.")
    if by_step and horizon is None:
        raise InputError("A model with no horizon has no steps. Leave out `by_step`.")
    by_step = horizon is not None if by_step is None else bool(by_step)
    return TableClone(
        model, demonstrations, by_step, validate_number(smoothing, "smoothing", minimum=0)
    )


def _build_observed_model(demonstrations: Demonstrations, features: Any, *, by_step: bool) -> Model:
    """Return a model of the observed states and actions, which needs no transitions."""
    horizon = int((demonstrations.first_step + demonstrations.lengths).max()) if by_step else None
    features = "C(action)" if features is None else features
    return Tabular.from_demonstrations(demonstrations, features, discount=0.0, horizon=horizon)


@dataclass(frozen=True, repr=False)
class LinearClone(TrainedModel, DeployableSolution):
    """A policy that is linear in features. `fit` is that of the model with discount 0."""

    model: Model
    fit: Fit

    def __repr__(self) -> str:
        return f"<Clone: a linear policy with {format_count(len(self.theta), 'coefficient')}>"

    @property
    def demonstrations(self) -> Episodes:
        """The training data."""
        return self.fit.demonstrations

    @property
    def policy(self) -> Floats:
        """(T, S, A) or (S, A): the probability of each action. A Gaussian has its controller."""
        if not hasattr(self.fit.solution, "policy"):
            raise AttributeError(
                "The states are real-valued, so the policy is not a table. Use "
                "fastirl.Policy(clone).probabilities(states)."
            )
        return self.fit.solution.policy

    @property
    def theta(self) -> pd.Series:
        """(d,): the coefficients of the logits."""
        return self.fit.theta

    @property
    def se(self) -> pd.Series:
        """(d,): their standard errors."""
        return self.fit.se

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Return each coefficient's confidence interval.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        DataFrame
            One row per coefficient, with the columns `lower` and `upper`.
        """
        return self.fit.conf_int(level)

    def score(self, demonstrations: Demonstrations) -> float:
        """Return the log-likelihood of `demonstrations` per decision.

        Parameters
        ----------
        demonstrations : Demonstrations

        Returns
        -------
        float
            In nats.
        """
        return self.fit.score(demonstrations)

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        return build_agent(self.fit.solution, conditions, type(self.model).__name__)

    def summary(self) -> str:
        """Describe the fit.

        Returns
        -------
        str
        """
        return (
            "Behavioral cloning by a linear policy; the coefficients are not a reward.\n"
            "The same formula is extrapolated to unobserved states.\n\n" + self.fit.summary()
        )
