"""Resolution of a behavior argument: a theta, a fit, a solution, a clone or a policy array.

`tool` is the name of the calling public function, and `name` that of its parameter, for messages.
"""

from typing import Any

from fastirl.base.finite_mdp import (
    FiniteMdp,
    MarkovPolicy,
    Tabulation,
    format_missing_finite_mdp_message,
)
from fastirl.base.model import Model, ModelPool
from fastirl.base.solution import DifferentiableSolution, SolvedModel, TrainedModel
from fastirl.utils.arrays import validate_numeric
from fastirl.utils.exceptions import InputError


def check_model(model: object) -> None:
    """Raise `InputError` unless `model` is a `Model`."""
    if not isinstance(model, Model):
        has_model = _has_static_attribute(model, "model")  # also true of any family's solution
        remedy = "its `model`" if has_model else "a model, such as a Tabular"
        raise InputError(f"model is a {type(model).__name__}. Give {remedy}.")


def validate_single_model[M: Model](model: M, tool: str) -> M:
    """Return `model`, unless it is a pool, whose models differ in states and temperature."""
    if isinstance(model, ModelPool):
        name = type(model).__name__
        raise InputError(f"`{tool}` is of one model. Call it on each of this {name}'s `models`.")
    check_model(model)
    return model


def has_theta(value: object) -> bool:
    """Return whether `value` has a `theta` attribute, as the solutions of any family may."""
    return _has_static_attribute(value, "theta")


def is_theta(value: object, name: str) -> bool:
    """Return whether `value` is coefficients: named ones, or numbers on at most one axis."""
    if hasattr(value, "keys"):  # a dict or a Series, but not a data frame
        return not hasattr(value, "columns")
    # A policy may be any object with a `policy` array, or a sparse matrix.
    is_policy = _has_static_attribute(value, "policy") or _has_static_attribute(value, "toarray")
    if isinstance(value, SolvedModel) or is_policy or has_theta(value):
        return False
    return validate_numeric(value, name).ndim <= 1


def _has_static_attribute(value: object, name: str) -> bool:
    """Test for an attribute without computing it, or mistaking a label of a Series for it."""
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


def apply_observed_start[M: Model](model: M, *behaviors: object) -> M:
    """Return `model`; if it has no start, with that of the first fit or clone in `behaviors`."""
    check_model(model)
    for behavior in behaviors:
        if isinstance(behavior, TrainedModel):
            return model.with_observed_start(behavior.demonstrations)
    return model


def require_finite_mdp(model: Model, tool: str, *behaviors: object) -> FiniteMdp:
    """Return the finite MDP of `apply_observed_start(model, *behaviors)`, or raise `InputError`."""
    model = apply_observed_start(validate_single_model(model, tool), *behaviors)
    if (tabulation := model.get_capability(Tabulation)) is None:
        message = format_missing_finite_mdp_message(tool)
        raise InputError(f"A {type(model).__name__} model {message}")
    return tabulation.process()


def resolve_solution(model: Model, behavior: Any, name: str) -> Any:
    """Return the solution for a theta or a fit, and any other behavior unchanged."""
    if isinstance(behavior, SolvedModel):
        return behavior.solution
    return model.solve(behavior) if is_theta(behavior, name) else behavior


def resolve_policy(model: Model, mdp: FiniteMdp, behavior: object, name: str) -> MarkovPolicy:
    """Return any behavior as a policy of `mdp`, the finite MDP of `model`."""
    return mdp.validate_policy(resolve_solution(model, behavior, name), name)


def resolve_theta(behavior: Any) -> Any:
    """Return the coefficients of a fit or a solution, and any other behavior unchanged."""
    # A clone's coefficients are not those of a reward.
    is_solution = has_theta(behavior) and not isinstance(behavior, TrainedModel)
    return behavior.theta if isinstance(behavior, SolvedModel) or is_solution else behavior


def solve_with_derivatives(model: Model, theta: object, tool: str) -> DifferentiableSolution:
    """Return the solution, with J* and its derivatives, at the coefficients of a theta or a fit."""
    model = apply_observed_start(validate_single_model(model, tool), theta)
    solution = model.solve(resolve_theta(theta))
    if not isinstance(solution, DifferentiableSolution):
        raise InputError(
            f"A {type(model).__name__} model does not give J* and its derivatives, which `{tool}` "
            "needs."
        )
    return solution
