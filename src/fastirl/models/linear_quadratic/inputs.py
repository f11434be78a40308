"""Validation of the arguments of `LinearQuadratic`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastirl.models.linear_quadratic.system import Gaussian
from fastirl.utils.arrays import Floats, find_first_true, validate_integer, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

type CoordinateNames = int | Iterable[str]
"""The names of the coordinates, or their count."""


def validate_finite_array(values: ArrayLike, name: str) -> Floats:
    """Return a copy of `values` as finite floats."""
    array = validate_numeric(values, name).astype(float)
    if not np.isfinite(array).all():
        index = find_first_true(~np.isfinite(array))
        raise InputError(f"{name} is {array[index]} at {list(index)}. Give finite numbers.")
    return array


def validate_per_step(
    values: ArrayLike,
    name: str,
    shape: tuple[int, ...],
    horizon: int | None,
    *,
    is_transition: bool = False,
) -> Floats:
    """Return `values` as a (horizon or 1, *shape) array.

    If `is_transition`, the last step may be omitted, because no decision follows it.
    """
    array = validate_finite_array(values, name)
    if array.shape == shape or (array.ndim == 0 and np.prod(shape) == 1):
        return array.reshape(1, *shape)
    if array.shape[1:] == shape and horizon is not None:
        if len(array) == horizon:
            return array
        if is_transition and len(array) == horizon - 1 > 0:
            return np.concatenate([array, array[-1:]])
    remedy = ". Only a model with a horizon can vary with time"
    if horizon is not None:
        remedy = f", or {(horizon, *shape)} if it varies with time"
    raise InputError(f"{name} has shape {array.shape}. Give it the shape {shape}{remedy}.")


def validate_control_matrix(B: ArrayLike) -> Floats:
    """Return `B` as floats; an (n,) vector becomes (n, 1)."""
    b = validate_finite_array(B, "B")
    return b[:, None] if b.ndim == 1 else b


def infer_dimensions(A: ArrayLike, B: ArrayLike) -> tuple[int, int]:
    """Return the numbers of states and of controls."""
    a, b = validate_finite_array(A, "A"), validate_finite_array(B, "B")
    if 1 in (a.ndim, b.ndim) or 0 in (a.size, b.size) or a.shape[-2:-1] != a.shape[-1:]:
        raise InputError(
            f"A has shape {a.shape} and B {b.shape}. With n states and m controls, give A the "
            "shape (n, n) and B the shape (n, m), with a leading step axis if they vary with time."
        )
    return a.shape[-1] if a.ndim else 1, b.shape[-1] if b.ndim else 1


def validate_covariance(values: ArrayLike, name: str, size: int, horizon: int | None) -> Floats:
    """Return (T or 1, size, size) covariances. A number or a vector holds variances."""
    array = validate_finite_array(values, name)
    array = array * np.eye(size) if array.shape in ((), (size,)) else array
    array = validate_symmetric(
        validate_per_step(array, name, (size, size), horizon, is_transition=True), name
    )
    scales = np.sqrt(np.abs(array.diagonal(axis1=1, axis2=2)))[..., None]
    scales = np.where(scales > 0, scales, 1e-8 * scales.max() or 1.0)
    min_eigenvalues = np.linalg.eigvalsh(array / scales / scales.mT)[:, 0]
    if min_eigenvalues.min() < -1e-9:
        step = int(min_eigenvalues.argmin())
        location = f" at step {step}" if len(array) > 1 else ""
        raise InputError(
            f"{name} is not a covariance{location}: it has the negative eigenvalue "
            f"{np.linalg.eigvalsh(array[step])[0]:.3g}. Give a positive semidefinite matrix."
        )
    return array


def validate_symmetric(array: Floats, name: str) -> Floats:
    """Return a (T, size, size) `array` symmetrized, if it is symmetric to rounding error."""
    asymmetry = np.abs(array - array.mT)
    if asymmetry.max() > 1e-9 * np.abs(array).max():
        step, i, j = find_first_true(asymmetry == asymmetry.max())
        location = f" at step {step}" if len(array) > 1 else ""
        raise InputError(
            f"{name} is not symmetric{location}: it is {array[step, i, j]:g} at [{i}, {j}] and "
            f"{array[step, j, i]:g} at [{j}, {i}]. Correct it, or give (M + M.T) / 2."
        )
    return (array + array.mT) / 2


def validate_start(start: Sequence[ArrayLike], state_count: int) -> Gaussian:
    """Return the Gaussian that the pair (mean, covariance) describes."""
    is_pair = isinstance(start, tuple | list) and len(start) == 2
    if not is_pair or start[1] is None or (state_count > 1 and np.isscalar(start[0])):
        raise InputError("start must be a pair: (mean, covariance). For a fixed state x, (x, 0).")
    mean = validate_finite_array(start[0], "The mean of start")
    if mean.size != state_count:
        raise InputError(
            f"The mean in start = (mean, covariance) has shape {mean.shape}. "
            f"Give it ({state_count},)."
        )
    mean = mean.ravel()
    return Gaussian(
        mean, validate_covariance(start[1], "The covariance of start", state_count, None)[0]
    )


def validate_quadratic_form(
    values: ArrayLike, name: str, state_count: int, control_count: int, horizon: int | None
) -> Floats:
    """Return (T or 1, p, p) matrices in z = (x, u, 1)."""
    size = state_count + control_count + 1
    if np.shape(validate_finite_array(values, name))[-2:] == (size - 1, size - 1):
        raise InputError(
            f"{name} has no row and column for the constant in z = (x, u, 1). Add zeros for it: "
            "np.pad(M, (0, 1))."
        )
    return validate_symmetric(validate_per_step(values, name, (size, size), horizon), name)


def validate_feature_forms(
    features: Mapping[str, ArrayLike], state_count: int, control_count: int, horizon: int | None
) -> dict[str, Floats]:
    """Return the (T or 1, p, p) form of each feature, by name."""
    if not isinstance(features, Mapping) or not features:
        raise InputError(
            "features must be a dict from name to a symmetric matrix M, for the feature z' M z "
            "with z = (x, u, 1). LinearQuadratic.costs makes the usual ones."
        )
    return {
        str(name): validate_quadratic_form(
            features[key], f"Feature {name!r}", state_count, control_count, horizon
        )
        for name, key in zip(
            Labels.from_names(features, len(features), "features"), features, strict=True
        )
    }


def move_constant_before_controls(forms: Floats, state_count: int) -> Floats:
    """Reorder the last two axes from (x, u, 1) to (x, 1, u)."""
    size = forms.shape[-1]
    order = np.r_[:state_count, size - 1, state_count : size - 1]
    return forms[..., order[:, None], order]


def resolve_coordinate_names(
    names_or_count: CoordinateNames | None, prefix: str, count: int | None, kind: str
) -> tuple[str, ...]:
    """Return the user's names, or `prefix` followed by 0, 1, ..."""
    if isinstance(names_or_count, str):
        raise InputError(f"{kind} is the text {names_or_count!r}. Give a list of names.")
    if not np.iterable(names_or_count):
        return tuple(
            f"{prefix}{i}"
            for i in range(validate_integer(count or names_or_count, kind, minimum=1))
        )
    names = list(names_or_count)
    return tuple(map(str, Labels.from_names(names, count or len(names), kind)))


def build_diagonal_costs(
    states: CoordinateNames, controls: CoordinateNames, target: ArrayLike | None
) -> dict[str, Floats]:
    """Return the forms of -(x_i - target_i)^2 and -u_j^2, by coordinate name."""
    states = resolve_coordinate_names(states, "x", None, "states")
    names = (*states, *resolve_coordinate_names(controls, "u", None, "controls"))
    Labels.from_names(names, len(names), "coordinates")
    targets = (
        np.zeros(len(states))
        if target is None
        else np.atleast_1d(validate_finite_array(target, "target"))
    )
    if targets.ndim > 2 or targets.shape[-1] != len(states):
        raise InputError(
            f"target has shape {targets.shape}. Give one entry for each of the {len(states)} "
            "states, or a row of them for each step."
        )
    costs = {}
    for i, name in enumerate(names):
        offset = targets[..., i] if i < len(states) else np.zeros(())
        deviation = np.zeros((*offset.shape, len(names) + 1))
        deviation[..., i], deviation[..., -1] = 1.0, -offset
        costs[name] = 0.0 - deviation[..., :, None] * deviation[..., None, :]
    return costs
