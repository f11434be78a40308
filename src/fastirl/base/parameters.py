"""Validation of the user's coefficients."""

from typing import Any

import numpy as np

from fastirl.base.feature_basis import check_same_basis
from fastirl.utils.arrays import Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError


def validate_theta(theta: Any, names: tuple[str, ...]) -> Floats:
    """Return the user's coefficients as a new array in the order of the features.

    Parameters
    ----------
    theta : (d,) array, dict or Series
        A dict, or a Series with named entries, is matched by name.
    names : tuple of str
        The names of the d features.

    Returns
    -------
    (d,) array
        Finite floats.
    """
    if hasattr(type(theta), "theta"):
        raise InputError(f"theta is a {type(theta).__name__}. Give its coefficients: `.theta`.")
    if hasattr(theta, "keys"):
        check_same_basis(names, theta.keys())
        by_name = {str(key): value for key, value in theta.items()}
        if set(by_name) == set(names):
            theta = [by_name[name] for name in names]
        elif list(theta.keys()) == list(range(len(names))):
            theta = list(by_name.values())
        elif set(by_name) == {*names, "discount"}:
            raise InputError(
                "theta includes an estimated discount. Use the fit's `solution`, or its `model` "
                "with `theta.drop('discount')`."
            )
        else:
            raise InputError(
                f"theta names {', '.join(by_name)}, but the features are {', '.join(names)}. "
                "Give one coefficient for each."
            )
    values = np.atleast_1d(validate_numeric(theta, "theta")).astype(float)
    if values.shape != (len(names),):
        raise InputError(
            f"theta has shape {values.shape}. Give one coefficient for each of the {len(names)} "
            "features."
        )
    if not np.isfinite(values).all():
        (index,) = find_first_true(~np.isfinite(values))
        raise InputError(
            f"theta is {values[index]} for feature {names[index]!r}. Give a finite number."
        )
    return values


def make_unique_name(name: str, names: tuple[str, ...]) -> str:
    """Return `name`, with underscores added until it is none of `names`."""
    while name in names:
        name += "_"
    return name
